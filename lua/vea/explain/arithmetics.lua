--- What the analyses must know of each arithmetic, and FP64 attention with chosen roundings.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local ffi = require "ffi"
local fields = require "vea.attention.fields"
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"

---@class vea.Arithmetic
---@field rounding table a vea_p_rounding
---@field score_floor? number the maximum that a row starts with
---@field largest_logit? number in nats: past it, the rounding of m can push P over 448 by 2% or more
---@field safe_v_range? number where partial sums can overflow: the V range at which none can

local M = {}

---@type table<string, vea.Arithmetic>
local ARITHMETICS = {
    prototype = {
        rounding = { offset = 8.807, window = 0 },
        score_floor = -5e6,
        safe_v_range = 2.25,
        largest_logit = 2 ^ 19 * math.log(2),
    },
    hopper = {
        rounding = { offset = math.log(448, 2), window = 32, from_logit = true, in_denominator = true },
    },
}

---@param run vea.Run
---@return vea.Arithmetic
function M.of(run)
    return assert(ARITHMETICS[run.arithmetic], "an arithmetic is missing from this table")
end

---@param run vea.Run
---@return any
function M.rounding(run)
    return (ffi.new("vea_p_rounding", M.of(run).rounding))
end

--- One head in FP64, after each of the first `tiles` tiles and then after the last key.
---@param run vea.Run
---@param place vea.HeadRows
---@param stage? "q"|"k"|"p"|"v" the one rounding that happens
---@param tiles? integer
---@return vea.Tensor out, vea.Tensor lse, vea.Tensor m
function M.attend(run, place, stage, tiles)
    local history = ffi.new("vea_history", { run.geometry.tile_keys, { 0, tiles or 0 } }) --[[@as any]]
    local stages, m = stage and core.C["VEA_STAGE_" .. stage:upper()] or 0, ffi.new("vea_tensor")
    local head = subject.new(run, place.batch, place.head, place.rows)
    core.call("vea_attend_with_stages", head, stages, M.rounding(run), history, m)
    return tensors.adopt(history.out), tensors.adopt(history.lse), tensors.adopt(m)
end

--- The FP64 output of a selection, [batch, head, row, channel]: of the problem, or else of the inputs.
---@param run vea.Run
---@param part table<string, integer[]>
---@return vea.Tensor
function M.truth(run, part)
    if run.problem then
        return fields.by_head(run.problem:exact(part).out:to("cpu"), run.problem.layout)
    end
    return M.gather(run, part, function(place)
        return (M.attend(run, place))
    end)
end

--- Puts each head's FP64 output into one tensor, [batch, head, row, channel].
---@param run vea.Run
---@param part table<string, integer[]>
---@param of_head fun(place: vea.HeadRows): vea.Tensor
---@return vea.Tensor
function M.gather(run, part, of_head)
    local all = create.zeros(subject.out(run, part).shape, { dtype = "f64" })
    for batch, head in subject.heads(part) do
        local target = all:select(0, batch - part.batch[1]):select(0, head - part.head[1])
        target:copy(of_head({ batch = batch, head = head, rows = part.rows }):reshape(target.shape))
    end
    return all
end

return M
