--- What the guard decided: which rows of a run got which precision, and why. Each row has the bits of a run
--- without the guard, so the analyses take a mixed run apart into those.

local combining = require "vea.tensors.combining"
local core = require "vea.base.core"
local ffi = require "ffi"
local options = require "vea.base.options"
local printable = require "vea.base.printable"
local text = require "vea.base.text"
local variants = require "vea.attention.variants"

---@alias vea.Shares { int8: number, qk16: number, full: number }

--- Adjacent rows of one head that had one precision for one reason.
---@class vea.PrecisionPart: vea.HeadRows
---@field precision? string "int8", "qk16" or "full"
---@field reason? string why that is more than the variant's own

local C = core.C

local M = {}

--- In the order of vea_precision.
M.names = { "int8", "qk16", "full" }

--- Each precision in words.
M.labels = { int8 = "INT8", qk16 = "16-bit Q and K", full = "FP32" }

local REASONS = {
    large_logits = "the logits are too large for INT8",
    alike_channels = "the channels of Q or K are copies of each other, so their roundings add up",
    huge_logits = "the logits are too large for 16 bits",
    small_result = "the result is too small beside V for FP8",
    few_numbers = "there are too few numbers for errors to average out",
}

local WIDE = "hopper_qk16"

--- The shares of a vea_run_result.
---@param struct any
---@return vea.Shares
function M.shares(struct)
    local shares = {}
    for index, name in ipairs(M.names) do
        shares[name] = struct.precision[index - 1]
    end
    return shares
end

--- The shares of a run on these inputs that has no guard.
---@param inputs vea.Inputs
---@return vea.Shares
function M.unguarded(inputs)
    local int8 = inputs.q.dtype == "i8" and 1 or 0
    return { int8 = int8, qk16 = 1 - int8, full = 0 }
end

--- Such as "75% INT8, 25% 16-bit Q and K".
---@param shares vea.Shares
---@return string
function M.describe(shares)
    local words = {}
    for _, name in ipairs(M.names) do
        words[#words + 1] = shares[name] > 0 and ("%.3g%% %s"):format(100 * shares[name], M.labels[name])
            or nil
    end
    return table.concat(words, ", ")
end

--- Cuts some rows of one head where their precision changes. Without the guard that is nowhere.
---@param run vea.Run
---@param place vea.HeadRows
---@return vea.PrecisionPart[]
function M.parts(run, place)
    if not run.reasons then
        return { place }
    end
    local from, to = unpack(place.rows)
    local corner, parts = run.computed, {}
    local of_head = run.reasons[place.batch - corner.batch[1]][place.head - corner.head[1]]
    local reasons = of_head:slice(0, from - corner.rows[1], to - corner.rows[1]):bytes()
    for row = from, to - 1 do
        local bits = reasons:byte(row - from + 1)
        local name, last = C.vea_reason_name(bits), parts[#parts]
        local reason = name ~= nil and ffi.string(name) or nil
        if last and last.reason == reason then
            last.rows[2] = row + 1
        else
            local precision = M.names[tonumber(C.vea_precision_for(bits, run.inputs.q.dtype == "i8")) + 1]
            parts[#parts + 1] =
                options.merge(place, { rows = { row, row + 1 }, precision = precision, reason = reason })
        end
    end
    return parts
end

--- Whether the guard gave any row more bits.
---@param run vea.Run
---@return boolean
function M.is_mixed(run)
    return run.reasons ~= nil and run.reasons:max() > 0
end

local Promoted = { __name = "promoted" }
local MOST_SHOWN = 12

--- The parts of a selection that got more bits than the variant's own.
---@param run vea.Run
---@param selection table<string, integer[]>
---@return vea.PrecisionPart[]
function M.promoted(run, selection)
    local list = {}
    for batch = selection.batch[1], selection.batch[2] - 1 do
        for head = selection.head[1], selection.head[2] - 1 do
            for _, part in ipairs(M.parts(run, { batch = batch, head = head, rows = selection.rows })) do
                list[#list + 1] = part.reason and part
            end
        end
    end
    return setmetatable(list, Promoted)
end

---@param list vea.PrecisionPart[]
---@return string
function Promoted.__tostring(list)
    local rows = {}
    for index = 1, math.min(#list, MOST_SHOWN) do
        local part = list[index]
        local range = ("%d to %d"):format(part.rows[1], part.rows[2] - 1)
        rows[index] = { part.batch, part.head, range, M.labels[part.precision], REASONS[part.reason] }
    end
    local header = { "batch", "head", "rows", "precision", "why" }
    return #list == 0 and "The guard gave no rows more bits."
        or "The guard gave these rows more bits:\n"
            .. text.table(rows, { header = header, align = "rrlll", indent = "  " })
            .. (#list > #rows and ("\n  and %d more"):format(#list - #rows) or "")
end

printable.guard(Promoted)

--- For each run's inputs, those of its 16-bit blocks.
local wide_inputs = setmetatable({}, { __mode = "k" })

--- Q and K as the 16-bit kernel had them, with the run's own V.
---@param run vea.Run
---@return vea.Inputs
local function widened(run)
    if not wide_inputs[run.inputs] then
        local inputs = assert(run.problem):quantize(WIDE, options.pick(run.options, { smooth_k = true }))
        for _, name in ipairs { "v", "v_scale", "v_mean", "v_tile_scale" } do
            inputs[name] = run.inputs[name] and run.inputs[name]:to(inputs.q.device)
        end
        wide_inputs[run.inputs] = inputs
    end
    return wide_inputs[run.inputs]
end

--- The run as the analyses must see some rows that have one precision. In FP32 nothing is quantized, so it
--- then has no inputs.
---@param run vea.Run
---@param place vea.HeadRows
---@return vea.Run
function M.view(run, place)
    if not run.reasons then
        return run
    end
    local view, first_row = options.merge(run), { place.rows[1], place.rows[1] + 1 }
    local precision = M.parts(run, options.merge(place, { rows = first_row }))[1].precision
    view.reasons = nil
    if precision == "full" then
        view.inputs, view.arithmetic, view.splits = nil, "full", nil
    elseif precision == "qk16" and run.inputs.q.dtype == "i8" then
        view.inputs, view.variant, view.arithmetic = widened(run), WIDE, variants.find(WIDE).arithmetic
    end
    return view
end

--- Joins the tensors that `make` gives for each part of a place, along their axis of rows.
---@param run vea.Run
---@param place vea.HeadRows
---@param axis integer
---@param make fun(view: vea.Run, part: vea.HeadRows): vea.Tensor, ...
---@return vea.Tensor ...
function M.joined(run, place, axis, make)
    local columns = {}
    for _, part in ipairs(M.parts(run, place)) do
        for index, tensor in ipairs { make(M.view(run, part), part) } do
            columns[index] = columns[index] or {}
            table.insert(columns[index], tensor)
        end
    end
    for index, tensors in ipairs(columns) do
        columns[index] = tensors[2] and combining.cat(tensors, axis) or tensors[1]
    end
    return unpack(columns)
end

return M
