--- What the judge does with one case of a kernel that has no bit-exact model.

local compare = require("vea.compare.metrics").compare
local fields = require "vea.attention.fields"
local hard_cases = require "vea.hard_cases"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local relations = require "vea.check.blackbox.relations"
local samples = require "vea.check.blackbox.samples"
local spread = require "vea.check.blackbox.spread"
local tolerant_cases = require "vea.check.blackbox.cases"

--- A kernel as the judge sees it.
---@class vea.BlackBox
---@field attend fun(problem: vea.Problem): table<string, any> a vea.Attended, or a failure with a `verdict`
---@field forget fun() after it, the kernel has never been called
---@field takes table<string, boolean> as for `crossing.shape`
---@field dtype string
---@field bits integer

---@class vea.Judge
---@field box vea.BlackBox
---@field like? vea.BlackBox whose error it should have
---@field head_dim integer
---@field seed integer
---@field own table<string, number|false> its error with no edge in sight, by kind of values
---@field of_like table<string, number|false>
local Judge = {}
Judge.__index = Judge

local M = {}

--- By bits: the most error on N(0, 1) values, in the unit of spread.lua.
local BOUNDS = { [4] = 0.4, [8] = 0.1, [16] = 0.02 }
local OTHER_VALUES, TIMES_LIKE = 1.5, 1.5

--- A case is held to this many times the kernel's own error, which counts as at least that of bf16 logits.
local TIMES_OWN, LEAST_OWN = 2.5, 0.008

--- An error in one direction is no rounding if it has half the bound, or if it is nearly all the error.
local SYSTEMATIC_BOUNDS, LEAST_SYSTEMATIC, SYSTEMATIC_SHARE = 0.5, 0.012, 0.85

local MOST_HARD_ROWS, MOST_HARD_SCORES, LARGEST_F16 = 16, 2 ^ 20, 65504

--- A failure of the kernel ends a trial, as an error that holds the outcome.
---@param box vea.BlackBox
---@param problem vea.Problem
---@return vea.Attended
local function attend(box, problem)
    local result = box.attend(problem)
    return result.verdict and error({ verdict = result.verdict, message = result.message }) or result
end

---@param work fun(): any
---@return any
local function caught(work)
    local ok, result = pcall(work)
    return (ok or type(result) == "table") and result or error(result, 0)
end

--- A kernel's error on the plain shape; false if it gives none.
---@param box vea.BlackBox
---@param values string
---@return number|false
function Judge:measure(box, values)
    local shape = tolerant_cases.plain_shape(self.head_dim, values ~= "normal" and values or nil)
    local problem, size = samples.of(options.merge(shape, { seed = self.seed }), self.box.dtype)
    local result = box.attend(problem)
    if result.verdict then
        return false
    end
    local truth = spread.truth(problem, size)
    local worst = spread.worst_head(spread.errors(truth, result.out))
    return worst < math.huge and worst
end

---@param known table<string, number|false>
---@param box vea.BlackBox
---@param values string
---@return number|false
function Judge:measured(known, box, values)
    for _, kind in ipairs { "normal", values } do
        if known[kind] == nil then
            known[kind] = self:measure(box, kind)
        end
    end
    return known.normal and known[values] and math.max(known.normal, known[values], LEAST_OWN)
end

--- The most error that `bits`, or the variant that the kernel is like, allows.
---@param values string
---@return number
function Judge:bound(values)
    local of_like = self.like and self:measured(self.of_like, self.like, values)
    return of_like and TIMES_LIKE * of_like
        or BOUNDS[self.box.bits] * (values == "normal" and 1 or OTHER_VALUES)
end

--- The size that rounding may have on a kind of values.
---@param values? string
---@return number
function Judge:level(values)
    if samples.is_far[values] then
        return math.max(BOUNDS[self.box.bits], self:bound("normal"))
    end
    local own = self:measured(self.own, self.box, values or "normal")
    return math.min(OTHER_VALUES * self:bound(values or "normal"), own and TIMES_OWN * own or math.huge)
end

--- The size of the error, and whether it has a direction.
---@param problem vea.Problem
---@param truth vea.Truth
---@param errors vea.Tensor
---@return string?
function Judge:imprecision(problem, truth, errors)
    local size, bound, step = spread.worst_head(errors), self:bound("normal"), 2 ^ -10
    local sharper = problem:with({ scale = problem.scale * (1 + step) }):exact({ device = "cpu" }).out
    if size > bound then
        local what = self.like and "the variant that it is like allows" or self.box.bits .. " bits allow"
        return ("its error on N(0, 1) values is %.3g, and %s %.3g"):format(size, what, bound)
    end
    local directions = { { "output is", truth.out }, { "logits are", (sharper - truth.out) / step } }
    for _, direction in ipairs(directions) do
        local amount, share = spread.along(truth, errors, direction[2])
        local least = share > SYSTEMATIC_SHARE and LEAST_SYSTEMATIC
            or SYSTEMATIC_BOUNDS * BOUNDS[self.box.bits]
        if math.abs(amount) > least then
            return ("its %s %.3f times the right size throughout"):format(direction[1], 1 + amount)
        end
    end
end

---@param case vea.CheckCase
---@return vea.CheckOutcome
function Judge:try_shape(case)
    local shape = case.shape --[[@as vea.Shape]]
    local problem, size = samples.of(shape, self.box.dtype)
    if case.is_primed then
        attend(self.box, relations.other(problem))
    end
    local result = attend(self.box, problem)
    local truth, level = spread.truth(problem, size), self:level(shape.values)
    local errors, relation = spread.errors(truth, result.out), relations.all[case.relation]
    local excess = spread.excess(truth, errors, level)
    if excess.message and spread.has_blind_nans(truth, result.out) and errors:statistics().nans > 0 then
        return { verdict = "weakness", message = "the NaN of a row that sees no key reaches other rows" }
    end
    if not excess.message and result.lse and not samples.is_far[shape.values] then
        excess = spread.lse_excess(truth, result.lse, level) or excess
    end
    if case.is_precision then
        excess.message = self:imprecision(problem, truth, errors) or excess.message
    end
    if relation and not excess.message then
        local again = relation.again(problem, result, function(other)
            return attend(self.box, other)
        end)
        if not again then
            return { verdict = "unsupported", message = "it returns no `lse`" }
        end
        excess = spread.excess(truth, spread.errors(truth, again, result.out), math.sqrt(2) * level)
        excess.message = excess.message and relation.broken .. ": " .. excess.message
    end
    return options.merge(excess, { verdict = excess.message and "wrong" or "passed" })
end

--- A hard case's problem in a dtype, with few rows if it is large. nil if the dtype cannot hold it.
---@param case vea.CheckCase
---@param dtype string
---@return vea.Problem?
function M.hard_problem(case, dtype)
    local problem, changes = hard_cases.cases[case.hard].build(), {}
    local sizes = problem.sizes
    for _, name in ipairs { "q", "k", "v", "bias" } do
        changes[name] = problem[name] and problem[name]:to(dtype)
        local range = dtype == "f16" and changes[name] and problem[name]:statistics()
        if range and math.max(range.max, -range.min) > LARGEST_F16 then
            return nil
        end
    end
    local has_equal_rows = not problem.causal
        and not pattern.features(problem)[1]
        and problem.layout == "bhnd"
    if has_equal_rows and sizes.q_len * sizes.kv_len > MOST_HARD_SCORES then
        changes.q = changes.q:slice(2, 0, math.min(sizes.q_len, MOST_HARD_ROWS))
    end
    return problem:with(changes)
end

--- The truth is that of the inputs as the kernel got them. To miss it is a weakness, and no bug.
---@param case vea.CheckCase
---@return vea.CheckOutcome
function Judge:try_hard(case)
    local problem = M.hard_problem(case, self.box.dtype)
    if not problem then
        return { verdict = "unsupported", message = "f16 cannot hold the values" }
    end
    local result = self.box.attend(problem)
    if result.verdict then
        local is_refusal = result.verdict == "raised" or result.verdict == "malformed"
        return { verdict = is_refusal and "weakness" or result.verdict, message = result.message }
    end
    local found = compare(result.out, fields.by_head(problem:exact({ device = "cpu" }).out, problem.layout))
    if found.rel_l1 <= math.max(BOUNDS[self.box.bits], self:bound("normal")) then
        return { verdict = "passed" }
    end
    local message = found.nonfinite > 0 and ("%d values are NaN or infinite"):format(found.nonfinite)
        or found.rel_l1 < math.huge and ("rel_l1 is %.3g"):format(found.rel_l1)
        or ("it is off by %.3g where the result is 0"):format(found.max_abs)
    return { verdict = "weakness", message = message }
end

--- Tries a case.
---@param case vea.CheckCase
---@return vea.CheckOutcome
function Judge:try(case)
    local outcome = caught(function()
        return case.hard and self:try_hard(case) or self:try_shape(case)
    end)
    -- No keyword says whether a function takes a V of another head size.
    if
        case.shape
        and case.shape.v_dim
        and (outcome.verdict == "raised" or outcome.verdict == "malformed")
    then
        return { verdict = "unsupported", message = "it does not take a V with a head size of its own" }
    end
    return outcome
end

--- A judge of one kernel, at a head size that the kernel takes.
---@param box vea.BlackBox
---@param like? vea.BlackBox
---@param head_dim integer
---@param seed integer
---@return vea.Judge
function M.judge(box, like, head_dim, seed)
    return setmetatable(
        { box = box, like = like, head_dim = head_dim, seed = seed, own = {}, of_like = {} },
        Judge
    )
end

return M
