--- Holding one head's values to tolerances, and keeping the first that lies outside.

local core = require "vea.base.core"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local search = require "vea.compare.search"
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"

--- For some rows of one head. A step is so many keys; the last entry of `out` and `lse` is for the end.
---@class vea.Tolerances
---@field out vea.Tensor [step, row, channel]
---@field lse vea.Tensor [step, row, 1]; 0 while a row has seen no key
---@field maxima vea.Tensor likewise
---@field logits? vea.Tensor [row, key] for the keys of the steps; 0 where hidden
---@field firm? vea.Tensor likewise: 0 where a kernel may hide a key for its low bias
---@field true_logits? vea.Tensor likewise: the first side's

--- The first value that lies outside its tolerance.
---@class vea.Outside
---@field found? table its place
---@field elements vea.Tensor[]
---@field counts table<string, integer>
---@field run vea.Patterned
---@field rank number[]
local Outside = {}
Outside.__index = Outside

local M = {}

--- What the roundings of a kernel with so many bits do, as in vea_agreement. With 8, P and V are e4m3 on both
--- sides, and Q and K are e4m3, which MXFP8 also clips, or INT8 with one scale a head.
local NOISE = {
    [2] = { qk_noise = 0.7, qk_floor = 1 / math.sqrt(12), pv_noise = 1, pv_error = 1 },
    [3] = { qk_noise = 0.3, qk_floor = 1 / 3 / math.sqrt(12), pv_noise = 0.5, pv_error = 2 ^ -1 },
    [4] = { qk_noise = 0.15, qk_floor = 1 / 7 / math.sqrt(12), pv_noise = 0.25, pv_error = 2 ^ -2 },
    [8] = { qk_noise = 0.036, qk_floor = 1 / 127 / math.sqrt(12), pv_noise = 2 * 0.027, pv_error = 2 ^ -4 },
    [16] = { qk_noise = 0.002, qk_floor = 0, pv_noise = 2 * 0.002, pv_error = 2 ^ -7 },
}

--- The qk_noise of summing 16-bit products in FP32. Sums of INT8 products are exact.
local FP32_SUMS = 2 ^ -19

--- The precisions that a kernel can be held to.
M.bits = { 2, 3, 4, 8, 16 }

local ORDER = { logits = 1, m = 2, maxima = 2, partial_out = 2, running_lse = 2, out = 3, lse = 4 }

--- The values that can lie outside a tolerance and are not checkpoints, in data-flow order.
M.names = { "logits", "maxima", "partial_out", "running_lse" }

---@class vea.ToleranceRequest
---@field bits integer
---@field knows_qk boolean whether the sides' inputs show how their Q and K were rounded
---@field step_keys integer
---@field steps integer[]
---@field with_logits boolean

--- How far two sides may lie apart. Each is a run, or has a run's `problem` alone.
---@param a table
---@param b table
---@param place vea.HeadRows
---@param request vea.ToleranceRequest
---@return vea.Tolerances
function M.find(a, b, place, request)
    local noise = options.merge(NOISE[request.bits])
    if request.knows_qk then
        local is_whole = a.inputs.q.dtype == "i8" and b.inputs.q.dtype == "i8"
        noise.qk_noise, noise.qk_floor = is_whole and 0 or FP32_SUMS, 0
    end
    local struct = core.struct("vea_agreement", options.merge(noise, { with_logits = request.with_logits }))
    struct.tolerances.step_keys, struct.tolerances.steps = request.step_keys, request.steps
    core.call("vea_agreement_tolerances", subject.new(a, place), subject.new(b, place), struct)
    local out = tensors.adopt(struct.tolerances.out)
    return {
        out = out,
        lse = tensors.adopt(struct.tolerances.lse):reshape { out.shape[1], -1, 1 },
        maxima = tensors.adopt(struct.top_tolerances):reshape { out.shape[1], -1, 1 },
        logits = tensors.adopt(struct.logit_tolerances),
        firm = tensors.adopt(struct.firm),
        true_logits = tensors.adopt(struct.logits),
    }
end

---@param run vea.Patterned
---@return vea.Outside
function M.first_outside(run)
    return setmetatable({ run = run, elements = {}, counts = {}, rank = { math.huge } }, Outside)
end

--- Compares two tensors [row, column]. `corner` is the place of their first element: its `batch`, `head` and
--- `row`; `column = 0` if they have channels; for logits, their first `key` and the `tile_keys`; and for a
--- partial result, its `tile` and how many `keys` it covers.
---@param name string
---@param sides vea.Tensor[]
---@param tolerance vea.Tensor
---@param corner table<string, integer>
---@param where? vea.Tensor 0 at the elements to leave out
function Outside:check(name, sides, tolerance, corner, where)
    local count, at = search.differences(sides[1], sides[2], tolerance, where)
    if count == 0 then
        return
    end
    local place = options.merge(corner, { checkpoint = name, counts = self.counts })
    place.row, place.column, place.tolerance =
        place.row + at[1], place.column and at[2], tolerance:get(unpack(at))
    if place.key then
        local key, size, sequence =
            place.key + at[2], place.tile_keys, pattern.sequence_of(self.run, place.batch, place.row)
        place.tile, place.column, place.tile_keys = math.floor(key / size), key % size, nil
        place.key = key + (sequence and sequence.keys[1] or 0)
    end
    self.counts[name] = (self.counts[name] or 0) + count
    local step = name == "partial_out" and 1 or name == "running_lse" and 2 or 0
    local rank = { ORDER[name], place.keys or 0, step, place.batch, place.head, place.row }
    if search.is_before(rank, self.rank) then
        self.found, self.rank = place, rank
        for index, side in ipairs(sides) do
            self.elements[index] = side:select(0, at[1]):select(0, at[2])
        end
    end
end

return M
