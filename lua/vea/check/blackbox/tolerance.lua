--- How much error a kernel's rounding explains, in the unit of spread.lua.
---
--- A kernel runs a problem and its twin, in which pairs of channels are mixed and the logits have moved a
--- little. A wrong index, mask or scale gives both the same error, but they round differently. So the
--- difference between the two errors is rounding alone, and a bug cannot widen the tolerance.

local blackbox_cases = require "vea.check.blackbox.cases"
local cases = require "vea.check.cases"
local create = require "vea.tensors.create"
local options = require "vea.base.options"
local paged_cases = require "vea.check.blackbox.paged_cases"
local samples = require "vea.check.samples"
local spread = require "vea.check.spread"

---@class vea.Tolerance
---@field job vea.CheckJob
---@field box vea.BlackBox
---@field like? vea.BlackBox whose error it should have
---@field measured table<string, table<string, number>> by kind of values: its `noise`, and `like`'s error
local Tolerance = {}
Tolerance.__index = Tolerance

local M = {}

--- The bound is this many times wider on values that are not N(0, 1), or than the error of `like`.
local OTHER_VALUES, TIMES_LIKE = 1.5, 1.5

--- A case is held to this many times the kernel's noise, which counts as at least that of bf16 logits.
local TIMES_NOISE, LEAST_NOISE = 2.5, 0.008

--- The level to which every kernel is entitled.
M.least_level = TIMES_NOISE * LEAST_NOISE

--- Enough to change how P is rounded.
local TWIN_NATS = 0.12

--- The first that the kernel takes is used. Many keys keep a cache's exact recent ones from hiding its noise.
local KEYS = { 768, 256, 64 }

--- Each pair of channels turned by 45 degrees and mirrored, which is its own inverse.
---@param tensor vea.Tensor
---@return vea.Tensor
local function mixed(tensor)
    local halves, result = tensor.shape[4] / 2, create.zeros(tensor.shape, { dtype = "f64" })
    local low, high = tensor:slice(3, 0, halves), tensor:slice(3, halves)
    result:slice(3, 0, halves):copy((low + high) / math.sqrt(2))
    result:slice(3, halves):copy((low - high) / math.sqrt(2))
    return result
end

--- The root mean square of the median channel, which a bug in a few channels leaves alone.
---@param errors vea.Tensor
---@return number?
local function median_channel(errors)
    local squares = (errors * errors):reshape({ -1, errors.shape[4] }):mean(0)
    if squares:sum() < math.huge then
        local sorted = squares:totable()
        table.sort(sorted)
        return math.sqrt(sorted[math.ceil(#sorted / 2)])
    end
end

--- The kernel's noise and the error of `like` on a shape; nil if the kernel gives no result.
---@param shape vea.Shape
---@return table<string, number>?
function Tolerance:measure(shape)
    local box, sample = self.box, samples.of(shape, self.box.dtype)
    local problem = box.fed(sample.problem, shape)
    local q = problem.q + create.randn(problem.q.shape) * TWIN_NATS
    local twin = box.fed(problem:with { q = mixed(q), k = mixed(problem.k), v = mixed(problem.v) }, shape)
    local out = box.attend(problem, shape).out
    local twin_out = out and box.attend(twin, shape).out
    if not twin_out then
        return nil
    end
    local truth = spread.truth(problem, sample.size)
    local twin_error = mixed(twin_out - twin:exact({ device = "cpu" }).out)
    local whole = median_channel(spread.errors(truth, out))
    local apart = median_channel(spread.errors(truth, out - twin_error) / math.sqrt(2))
    -- Moving the logits also changes a bug's error a little, which is taken out again.
    local noise = whole and apart and math.sqrt(math.max(apart ^ 2 - (TWIN_NATS * whole) ^ 2, 0))
    local of_like = self.like and self.like.attend(problem, shape).out
    return noise and { noise = noise, like = of_like and spread.size(spread.errors(truth, of_like)) }
end

--- The largest of what the plain shapes give, with values of a kind.
---@param values string
---@return table<string, number>
function Tolerance:measure_all(values)
    local fit, largest = self.job.fit, { noise = LEAST_NOISE }
    local more = { seed = self.job.seed, values = values ~= "normal" and values }
    for index = (fit.page_sizes or fit.most_queries == 1) and 2 or 1, 2 do
        for _, keys in ipairs(KEYS) do
            local plain = fit.page_sizes and paged_cases.plain_shape(fit.page_sizes, keys)
                or blackbox_cases.plain_shapes(keys)[index]
            local found = self:measure(cases.fitted(fit, options.merge(plain, more)))
            for name, size in pairs(found or {}) do
                largest[name] = math.max(largest[name] or LEAST_NOISE, size)
            end
            if found then
                break
            end
        end
    end
    return largest
end

--- The kernel's "noise", or the error of "like", on a kind of values or on N(0, 1), whichever is more.
---@param name string
---@param values? string
---@return number?
function Tolerance:size_of(name, values)
    local size
    for _, kind in ipairs { "normal", values ~= "lookups" and values or nil } do
        self.measured[kind] = self.measured[kind] or self:measure_all(kind)
        size = self.measured[kind][name] and math.max(size or 0, self.measured[kind][name]) or size
    end
    return size
end

--- What the kernel's rounding amounts to.
---@param values? string
---@return number
function Tolerance:noise(values)
    return self:size_of("noise", values) --[[@as number]]
end

--- The most error that `bits`, or the variant that the kernel is like, allows.
---@param values? string
---@return number
function Tolerance:bound(values)
    local of_like = self.like and self:size_of("like", values)
    return of_like and TIMES_LIKE * of_like or spread.bounds[self.job.bits] * (values and OTHER_VALUES or 1)
end

--- The size that rounding may have in a case.
---@param values? string
---@return number
function Tolerance:level(values)
    if samples.is_far[values] then
        return math.max(spread.bounds[self.job.bits], self:bound())
    end
    local of_like = self.like and self:size_of("like", values) or 0
    return math.min(OTHER_VALUES * self:bound(values), TIMES_NOISE * math.max(self:noise(values), of_like))
end

--- The tolerance of one kernel. It calls the kernel only when a case needs more than the least level.
---@param job vea.CheckJob
---@param box vea.BlackBox
---@param like? vea.BlackBox
---@return vea.Tolerance
function M.new(job, box, like)
    return setmetatable({ job = job, box = box, like = like, measured = {} }, Tolerance)
end

return M
