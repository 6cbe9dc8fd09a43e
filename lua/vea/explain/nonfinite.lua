--- The findings that start from a NaN or an infinity: `fp16_overflow` and `nonfinite`.

local arithmetics = require "vea.explain.arithmetics"
local checkpoints = require "vea.attention.checkpoints"
local create = require "vea.tensors.create"
local options = require "vea.base.options"
local search = require "vea.compare.search"
local subject = require "vea.attention.subject"
local trials = require "vea.explain.trials"

local M = {}

local CAPTURED = { "qk", "m", "rescale", "d", "p", "pv", "ro", "reciprocal" }
local RESULTS = { "out", "lse" }
local CAPTURE_BYTES = 2 ^ 24

local STEPS = {}
for step, name in ipairs(checkpoints.values) do
    STEPS[name] = step
end

--- The first NaN or infinity in a head's rows. Hidden keys, and rows that see no key, hold theirs by right.
---@param run vea.Run
---@param place vea.HeadRows
---@param names string[]
---@return table<string, any>? coordinates with the `value`, and the `count` in that checkpoint
local function first_in(run, place, names)
    local values = {}
    for _, name in ipairs(names) do
        local tensor, part = checkpoints.find(run, name)
        if tensor then
            local placed = search.place(name, tensor, run.layout, part)
            local head =
                { { place.batch, place.batch + 1 }, { place.head, place.head + 1 }, [4] = place.rows }
            local region = search.overlap({ placed }, head)
            values[name] = region and { search.narrow(placed, region) }
        end
    end
    local hit = search.first(values, { run }, false, function(name, where, tensor)
        -- A recipe's maximum is -inf until its row has seen a key.
        return search.nonfinite(tensor, name == "qk" or name == "m" and not run.inputs, where)
    end)
    return hit
        and options.merge(search.coordinates(hit), {
            value = search.element(values[hit.name][1], hit.at):get(),
            count = hit.counts[hit.name],
        })
end

--- Whether a head's V holds a NaN, which reaches `pv` as an overflow does.
---@param run vea.Run
---@param place { batch: integer, head: integer }
---@return boolean
local function v_holds_nan(run, place)
    local v = run.inputs.v:select(0, place.batch)
    return search.nonfinite(v:select(run.layout == "bnhd" and 1 or 0, subject.kv_head(run, place.head))) > 0
end

--- Whether one place in the checkpoints, if there is one, comes before another in the flow of data.
---@param place? table<string, any>
---@param other? table<string, any>
---@return boolean
function M.is_earlier(place, other)
    local function rank(where)
        return { where.tile or math.huge, STEPS[where.checkpoint] }
    end
    return place ~= nil and (other == nil or search.is_before(rank(place), rank(other)))
end

--- Runs a head's rows again, a few at a time. Each find leaves fewer tiles worth capturing.
---@param run vea.Run
---@param place vea.HeadRows
---@param from integer the first row whose results are spoilt
---@return table<string, any>?
local function first_in_reruns(run, place, from)
    local tile_bytes = 5 * run.geometry.tile_keys + 8 * run.sizes.v_dim
    local found, tiles = nil, checkpoints.whole(run).tiles
    while from < place.rows[2] do
        local to = math.min(from + math.ceil(CAPTURE_BYTES / (tiles[2] * tile_bytes)), place.rows[2])
        local rows = options.merge(place, { rows = { from, to } })
        local here = first_in(run, rows, RESULTS)
            and first_in(trials.recapture(run, rows, { names = CAPTURED, tiles = tiles }), rows, CAPTURED)
        found, from = M.is_earlier(here, found) and here or found, to
        tiles = found and found.tile and { 0, found.tile + 1 } or tiles
    end
    return found
end

--- The cause of a head's NaNs and infinities, as the start of a finding; nil if it has none.
---@param run vea.Run
---@param place vea.HeadRows
---@param under_floor boolean whether `score_floor` already explains a row whose denominator is 0
---@return table<string, any>?
function M.examine(run, place, under_floor)
    local in_results, found = first_in(run, place, RESULTS), first_in(run, place, CAPTURED)
    local in_rerun = run.inputs and in_results and first_in_reruns(run, place, in_results.row)
    found = in_rerun and not M.is_earlier(found, in_rerun) and in_rerun or found or in_results
    if not found or under_floor and found.checkpoint == "reciprocal" then
        return nil
    end
    local can_overflow = arithmetics.of(run).safe_v_range and found.checkpoint == "pv"
    local overflowed = can_overflow
        and (math.abs(found.value) == math.huge or in_rerun and not v_holds_nan(run, place))
    found.code = overflowed and "fp16_overflow" or "nonfinite"
    found.size = in_results and in_results.count or 0
    found.count = found.size
    return found
end

--- The largest e4m3 value at which V's range leaves these heads finite, found by running them again. Without
--- the floats it is the range that is safe for any data.
---@param run vea.Run
---@param places vea.HeadRows[]
---@return number
function M.largest_safe_v_range(run, places)
    local code = create.zeros({ 1 }, { dtype = "e4m3" })
    local function code_of(value)
        return code:fill(value):bits():get(0)
    end
    local function value_of(bits)
        code:bits():fill(bits)
        return code:get(0)
    end
    local always, settings = code_of(arithmetics.of(run).safe_v_range), run.options
    if not (run.problem and settings) then
        return value_of(always)
    end
    local largest = code_of(settings.v_range)
    for _, place in ipairs(places) do
        local function nonfinite_at(bits)
            return (search.nonfinite(trials.output_with(run, place, { v_range = value_of(bits) })))
        end
        local from_other_causes, safe, unsafe, trial = nonfinite_at(always), always, largest + 1, largest
        while unsafe > safe + 1 do
            if nonfinite_at(trial) > from_other_causes then
                unsafe = trial
            else
                safe = trial
            end
            trial = math.floor((safe + unsafe) / 2)
        end
        largest = safe
    end
    return value_of(largest)
end

return M
