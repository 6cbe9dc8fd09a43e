--- Tells rounding from a bug by how an error is spread.
---
--- Rounding a logit, a weight p or a value v moves an output by a share of sqrt(sum of p^2 v^2), or of the
--- output itself. In that unit, rounding has about one size in every head, row and channel, whatever the
--- shape and the mask; a bug stands out somewhere.

local causes = require "vea.check.causes"
local compare = require("vea.compare.metrics").compare
local create = require "vea.tensors.create"
local fields = require "vea.attention.fields"
local search = require "vea.compare.search"

--- FP64 attention, as [batch, head, row, channel].
---@class vea.Truth
---@field out vea.Tensor
---@field lse vea.Tensor
---@field unit vea.Tensor of each element's error
---@field blind integer[][] `{ batch, head, from, to }`: the rows that see no key, which are not judged
---@field keys integer

local M = {}

--- By bits: the most error on N(0, 1) values.
M.bounds = { [2] = 1.6, [3] = 0.8, [4] = 0.4, [8] = 0.1, [16] = 0.02 }

local RUN_ROWS, WORST_ELEMENT, LSE_LEVELS, LSE_ROUNDING = 16, 8, 4, 2 ^ -8
local MOST_SEVERE = 10

--- How far above its level the error of so many rows, or of one channel of them, may lie by chance.
---@param rows integer
---@return number
local function row_margin(rows)
    return 1 + 3 / math.sqrt(rows)
end

---@param rows integer
---@return number
local function channel_margin(rows)
    return 1.4 + 6 / math.sqrt(rows)
end

--- Sets the rows that see no key, in a tensor of the caller's own.
---@param truth vea.Truth
---@param tensor vea.Tensor
---@param value number
---@return vea.Tensor
local function blanked(truth, tensor, value)
    for _, run in ipairs(truth.blind) do
        tensor:select(0, run[1]):select(0, run[2]):slice(0, run[3], run[4]):fill(value)
    end
    return tensor
end

--- The truth of a problem. Attention with every logit doubled gives the sums of p^2.
---@param problem vea.Problem
---@param size? vea.Tensor what V is about, as [batch, head, key, channel] or broadcast to that; 1 by default
---@return vea.Truth
function M.truth(problem, size)
    local layout, exact = problem.layout, problem:exact { device = "cpu" }
    local squares = (size and size * size or create.tensor(1)):expand(fields.by_head(problem.v, layout).shape)
    local doubled = { v = fields.by_head(squares, layout), scale = 2 * problem.scale }
    for _, name in ipairs { "softcap", "bias", "sinks" } do
        doubled[name] = problem[name] and problem[name] * 2
    end
    local squared = problem:with(doubled):exact { device = "cpu" }
    local out, weighed = fields.by_head(exact.out, layout), fields.by_head(squared.out, layout)
    local truth = { out = out, lse = exact.lse, blind = {}, keys = problem.sizes.kv_len }
    for batch, heads in ipairs(weighed:select(3, 0):totable()) do
        for head, rows in ipairs(heads) do
            for row, value in ipairs(rows) do
                if value == 0 and rows[row - 1] == 0 then
                    truth.blind[#truth.blind][4] = row
                elseif value == 0 then
                    truth.blind[#truth.blind + 1] = { batch - 1, head - 1, row - 1, row }
                end
            end
        end
    end
    local share = (squared.lse - exact.lse * 2):exp():reshape { out.shape[1], out.shape[2], -1, 1 }
    truth.unit = blanked(truth, ((weighed * share + out * out) / 2):sqrt(), 1)
    return truth
end

--- The error of `out` in its unit, and 0 in the rows that see no key.
---@param truth vea.Truth
---@param out vea.Tensor
---@param against? vea.Tensor in place of FP64's
---@return vea.Tensor
function M.errors(truth, out, against)
    return blanked(truth, (out - (against or truth.out)) / truth.unit, 0)
end

--- Whether a row that sees no key is NaN, as a plain softmax makes it.
---@param truth vea.Truth
---@param out vea.Tensor
---@return boolean
function M.has_blind_nans(truth, out)
    local run = truth.blind[1]
    local value = run and out:get(run[1], run[2], run[3], 0)
    return value ~= value
end

--- The outcome unless each row that sees no key has zeros, and the `lse` of FP64.
---@param truth vea.Truth
---@param out vea.Tensor
---@param lse vea.Tensor
---@return vea.CheckOutcome?
function M.seeing_blind(truth, out, lse)
    for _, run in ipairs(truth.blind) do
        local function part(tensor)
            return tensor:select(0, run[1]):select(0, run[2]):slice(0, run[3], run[4])
        end
        if part(out):abs():max() ~= 0 or compare(part(lse), part(truth.lse)).max_abs > LSE_ROUNDING then
            local place = search.describe { batch = run[1], head = run[2], row = run[3] }
            return {
                verdict = "wrong",
                message = ("from %s on, rows see no key, and have a result"):format(place),
            }
        end
    end
end

--- The root mean square.
---@param errors vea.Tensor
---@return number
function M.size(errors)
    return math.sqrt((errors * errors):mean())
end

--- The places of the mean squares that are over a limit, from 0, and the largest root.
---@param squares number[]
---@param limit number
---@return integer[] places, number largest
local function over(squares, limit)
    local places, largest = {}, 0
    for place, square in ipairs(squares) do
        places[#places + 1] = square > limit ^ 2 and place - 1 or nil
        largest = math.max(largest, square)
    end
    return places, math.sqrt(largest)
end

---@param noun string
---@param places integer[]
---@return string
local function listed(noun, places)
    local first, last = places[1] or 0, places[#places] or 0
    return first == last and ("%s %d is"):format(noun, first)
        or last - first + 1 == #places and ("%ss %d to %d are"):format(noun, first, last)
        or ("%d %ss from %d to %d are"):format(#places, noun, first, last)
end

--- The parts of one head that are held to a limit, as `{ words, error, limit }`, the most telling first.
---@param errors vea.Tensor [row, channel]
---@param level number
---@param keys integer
---@return any[][]
local function parts_of(errors, level, keys)
    local squares = errors * errors
    local rows, runs, total, count = squares:mean(1):totable(), {}, 0, 0
    for row, square in ipairs(rows) do
        local run = math.ceil(row / RUN_ROWS)
        runs[run] = (runs[run] or 0) + square / RUN_ROWS
        total, count = total + square, count + (square > 0 and 1 or 0)
    end
    count = math.max(count, 1)
    local channels = (squares:sum(0) / count):totable()
    -- Where logits are off by a nat, a key's weight now and then grows many times over.
    local rare = level * math.max(level, 1)
    local row_limit, run_limit = rare * row_margin(1), level * row_margin(RUN_ROWS)
    local channel_limit = level * channel_margin(math.min(count, keys))
    local bad_rows, worst_row = over(rows, row_limit)
    local bad_runs, worst_run = over(runs, run_limit)
    local bad_channels, worst_channel = over(channels, channel_limit)
    local at, last_row =
        squares:coordinates(squares:argmax()), math.min(((bad_runs[#bad_runs] or 0) + 1) * RUN_ROWS, #rows)
    local of_rows = { listed("row", bad_rows), worst_row, row_limit }
    local of_channels = { listed("channel", bad_channels), worst_channel, channel_limit }
    local parts = {
        { "the output is", math.sqrt(total / count), level * row_margin(count) },
        of_rows,
        { ("rows %d to %d are"):format((bad_runs[1] or 0) * RUN_ROWS, last_row - 1), worst_run, run_limit },
        of_channels,
        {
            ("row %d, channel %d is"):format(unpack(at)),
            math.abs(errors:get(unpack(at))),
            WORST_ELEMENT * rare,
        },
    }
    -- Rows or channels are named first where the others are sound.
    if #over(rows, 2 * level) < 0.8 * count then
        table.insert(parts, 1, of_rows)
    end
    if #over(channels, 1.5 * level) <= #channels / 2 and #bad_rows ~= 1 then
        table.insert(parts, 1, of_channels)
    end
    return parts
end

---@param errors vea.Tensor [row, channel]
---@param level number
---@param keys integer
---@return number severity, string? message
local function excess_of_head(errors, level, keys)
    local count, at = search.nonfinite(errors)
    if count > 0 then
        return MOST_SEVERE, ("%d values are NaN or infinite, the first in row %d"):format(count, at[1])
    end
    local severity, message = 0, nil
    for _, part in ipairs(parts_of(errors, level, keys)) do
        severity = math.max(severity, part[2] / part[3])
        message = message
            or severity > 1 and ("%s off by %.3g, where rounding explains %.3g"):format(unpack(part))
            or nil
    end
    return math.min(severity, MOST_SEVERE), message
end

--- Whether nearly all of the error lies in an eighth of the channels.
---@param errors vea.Tensor
---@return boolean
local function is_in_few_channels(errors)
    local squares = (errors * errors):reshape({ -1, errors.shape[4] }):sum(0)
    local sorted, few = squares:totable(), 0
    if #sorted < 16 or search.nonfinite(squares) > 0 then
        return false
    end
    table.sort(sorted)
    for place = #sorted - math.floor(#sorted / 8) + 1, #sorted do
        few = few + sorted[place]
    end
    return few > 0.8 * squares:sum()
end

--- The outcome if something stands out above the level of rounding.
---@param truth vea.Truth
---@param errors vea.Tensor
---@param level number
---@return vea.CheckOutcome?
function M.excess(truth, errors, level)
    local found, batches, heads = { verdict = "wrong", severity = 0, heads = {} }, unpack(errors.shape)
    for batch = 0, batches - 1 do
        for head = 0, heads - 1 do
            local severity, message =
                excess_of_head(errors:select(0, batch):select(0, head), level, truth.keys)
            local place = batches * heads > 1 and ("in batch %d, head %d, "):format(batch, head) or ""
            found.severity, found.message =
                math.max(found.severity, severity), found.message or message and place .. message
            found.heads[#found.heads + 1] = message ~= nil
        end
    end
    found.clue = found.message and is_in_few_channels(errors) and causes.channels or nil
    return found.message and found
end

--- The same for `lse`; nil if it is right.
---@param truth vea.Truth
---@param lse vea.Tensor
---@param level number
---@return vea.CheckOutcome?
function M.lse_excess(truth, lse, level)
    local got, want = blanked(truth, lse:to("f64"):clone(), 0), blanked(truth, truth.lse:clone(), 0)
    local ratios = (got - want):abs() / (want:abs() * LSE_ROUNDING + LSE_LEVELS * level)
    local at, worst = ratios:coordinates(ratios:argmax()), ratios:max()
    if worst <= 1 then
        return nil
    end
    local place = search.describe { batch = at[1], head = at[2], row = at[3] }
    local message = "at %s, `lse` is %.4g, and must be %.4g (the natural logarithm of the sum of exp(logit))"
    return {
        verdict = "wrong",
        cause = "a wrong `lse`, though the output is right",
        message = message:format(place, got:get(unpack(at)), want:get(unpack(at))),
        severity = worst < MOST_SEVERE and worst or MOST_SEVERE,
    }
end

--- How much of `direction` the errors hold.
---@param truth vea.Truth
---@param errors vea.Tensor
---@param direction vea.Tensor a change of the output
---@return number
function M.along(truth, errors, direction)
    local scaled = blanked(truth, direction / truth.unit, 0)
    return (errors * scaled):sum() / (scaled * scaled):sum()
end

return M
