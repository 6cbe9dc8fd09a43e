--- What the guard decided: which rows of a run got which precision, and why. Each row has the bits of a run
--- without the guard, so the analyses take a mixed run apart into those.

local combining = require "vea.tensors.combining"
local core = require "vea.base.core"
local ffi = require "ffi"
local options = require "vea.base.options"
local variants = require "vea.attention.variants"

---@alias vea.Shares { int8: number, qk16: number, full: number }

--- Adjacent rows of one head that had one precision for one reason.
---@class vea.PrecisionPart: vea.HeadRows
---@field precision string "int8", "qk16" or "full"
---@field reason? string why that is more than the variant's own

local C = core.C

local M = {}

--- In the order of vea_precision.
M.names = { "int8", "qk16", "full" }

--- Each precision in words.
M.labels = { int8 = "INT8", qk16 = "16-bit Q and K", full = "FP32" }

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
        words[#words + 1] = shares[name] > 0 and ("%.3g%% %s"):format(100 * shares[name], M.labels[name]) or nil
    end
    return table.concat(words, ", ")
end

--- The parts of some rows of one head of a run that has inputs.
---@param run vea.Run
---@param place vea.HeadRows
---@return vea.PrecisionPart[]
function M.parts(run, place)
    local from, to = unpack(place.rows)
    local corner, parts = run.computed, {}
    local reasons = run.reasons
        and run.reasons[place.batch - corner.batch[1]][place.head - corner.head[1]]
            :slice(0, from - corner.rows[1], to - corner.rows[1])
            :bytes()
    for row = from, to - 1 do
        local bits = reasons and reasons:byte(row - from + 1) or 0
        local name, last = C.vea_reason_name(bits), parts[#parts]
        local reason = name ~= nil and ffi.string(name) or nil
        if last and last.reason == reason then
            last.rows[2] = row + 1
        else
            local precision = M.names[tonumber(C.vea_precision_for(bits, run.inputs.q.dtype == "i8")) + 1]
            parts[#parts + 1] = options.merge(place, { rows = { row, row + 1 }, precision = precision, reason = reason })
        end
    end
    return parts
end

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

--- The run as the analyses must see its rows of one precision. In FP32 nothing is quantized, so it has no
--- inputs.
---@param run vea.Run
---@param precision string
---@return vea.Run
local function view_at(run, precision)
    local view = options.merge(run)
    view.reasons = nil
    if precision == "full" then
        view.inputs, view.arithmetic, view.splits = nil, "full", nil
    elseif precision == "qk16" and run.inputs.q.dtype == "i8" then
        view.inputs, view.variant, view.arithmetic = widened(run), WIDE, variants.find(WIDE).arithmetic
    end
    return view
end

--- Iterates over the pieces of a place that each have one precision: the view of the run, and the piece.
---@param run vea.Run
---@param place vea.HeadRows
---@return fun(): vea.Run?, vea.HeadRows
function M.pieces(run, place)
    local parts, index = run.reasons and M.parts(run, place) or { place }, 0
    return function()
        index = index + 1
        local part = parts[index] --[[@as any]]
        return part and (run.reasons and view_at(run, part.precision) or run), part
    end
end

--- Joins the tensors that `make` gives for each piece of a place, along their axis of rows.
---@param run vea.Run
---@param place vea.HeadRows
---@param axis integer
---@param make fun(view: vea.Run, piece: vea.HeadRows): vea.Tensor, ...
---@return vea.Tensor ...
function M.joined(run, place, axis, make)
    local columns = {}
    for view, piece in M.pieces(run, place) do
        for index, tensor in ipairs { make(view, piece) } do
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
