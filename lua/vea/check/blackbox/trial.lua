--- The black-box verdict on one case: is the kernel's error more than its rounding explains?

local bias = require "vea.check.blackbox.bias"
local causes = require "vea.check.causes"
local cases = require "vea.check.cases"
local compare = require("vea.compare.metrics").compare
local fields = require "vea.attention.fields"
local hard_cases = require "vea.hard_cases"
local lookups = require "vea.check.lookups"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local relations = require "vea.check.blackbox.relations"
local samples = require "vea.check.samples"
local spread = require "vea.check.spread"
local tolerances = require "vea.check.blackbox.tolerance"

---@class vea.BlackBoxTrial: vea.Trial
---@field job vea.CheckJob
---@field box vea.BlackBox
---@field tolerance vea.Tolerance
local Trial = {}
Trial.__index = Trial

local M = {}

local MOST_HARD_ROWS, MOST_HARD_SCORES, LARGEST_F16 = 16, 2 ^ 20, 65504
local IS_REFUSAL = { raised = true, malformed = true }

--- Failures that say more than any other, the more so the higher their rank.
local RANKS = { coarse = 1, lost = 2, bias = 3 }

--- A failure of the kernel ends a trial, as an error that holds the outcome.
---@param problem vea.Problem
---@param shape vea.Shape
---@return vea.Attended
function Trial:attend(problem, shape)
    local result = self.box.attend(problem, shape)
    return result.verdict and error(options.pick(result, { verdict = 1, message = 1, cause = 1 })) or result
end

--- Holds the error on N(0, 1) values to the kernel's bits.
---@param problem vea.Problem
---@param truth vea.Truth
---@param out vea.Tensor
---@return vea.CheckOutcome?
function Trial:imprecision(problem, truth, out)
    local biased, size =
        bias.of_plain(problem, truth, out, self.tolerance), spread.size(spread.errors(truth, out))
    if biased then
        return options.merge(biased, { rank = RANKS.bias, needs_many_rows = true })
    elseif size > self.tolerance:bound() then
        local what = self.job.like and "the variant that it is like allows" or self.job.bits .. " bits allow"
        local message = ("its error on N(0, 1) values is %.3g, and %s %.3g"):format(
            size,
            what,
            self.tolerance:bound()
        )
        local coarse = { cause = causes.coarse, rank = RANKS.coarse, needs_many_rows = true }
        return options.merge(
            { verdict = "wrong", message = message },
            size < 2 * self.tolerance:noise() and coarse or {}
        )
    end
end

--- The outcome if a paged kernel gives an empty sequence anything but zeros.
---@param shape vea.Shape
---@param out vea.Tensor
---@return vea.CheckOutcome?
local function nonzero_when_empty(shape, out)
    for sequence, length in ipairs(shape.page_size and shape.kv_lens or {}) do
        local largest = length == 0 and out:select(0, sequence - 1):abs():max() or 0
        if largest ~= 0 then
            local message = ("sequence %d is empty, and its result has %.3g"):format(sequence - 1, largest)
            return {
                verdict = "wrong",
                message = message,
                cause = causes.empty,
                when = "when a sequence is empty",
            }
        end
    end
end

--- The outcome if a row has lost its needle, or the rows have a gain.
---@param sample vea.Sample
---@param truth vea.Truth
---@param out vea.Tensor
---@return vea.CheckOutcome?
function Trial:wrong_lookup(sample, truth, out)
    local lost, found = lookups.inspect(sample.problem, sample.lookups, truth.out, out)
    return lost and options.merge(lost, { rank = RANKS.lost })
        or found and bias.of_lookups(found, #sample.lookups, self.tolerance)
end

--- What `test` finds at the level of the kernel's rounding, which is measured only if the least is too low.
---@param values? string
---@param test fun(level: number): vea.CheckOutcome?
---@return vea.CheckOutcome?
function Trial:at_level(values, test)
    local is_measured = self.tolerance.measured[values or "normal"]
    return (is_measured or test(tolerances.least_level)) and test(self.tolerance:level(values))
end

--- The outcome if a relation between calls does not hold.
---@param case vea.CheckCase
---@param problem vea.Problem
---@param truth vea.Truth
---@param result vea.Attended
---@return vea.CheckOutcome?
function Trial:broken_relation(case, problem, truth, result)
    local relation, shape = relations.all[case.relation], case.shape --[[@as vea.Shape]]
    local again = relation.again(problem, result, function(other)
        return self:attend(other, shape)
    end)
    if not again then
        return { verdict = "unsupported", message = "it returns no `lse`" }
    end
    local found = self:at_level(shape.values, function(level)
        return spread.excess(truth, spread.errors(truth, again, result.out), math.sqrt(2) * level)
    end)
    return found and options.merge(found, { message = relation.broken .. ": " .. found.message })
end

---@param case vea.CheckCase
---@return vea.CheckOutcome
function Trial:try_shape(case)
    local shape = case.shape --[[@as vea.Shape]]
    local sample = samples.of(shape, self.box.dtype)
    local problem = self.box.fed(sample.problem, shape)
    sample.problem = problem
    if case.after then
        self:attend(relations.other(problem, case.after), shape)
    end
    local result, truth = self:attend(problem, shape), spread.truth(problem, sample.size)
    local errors, has_plain_logits =
        spread.errors(truth, result.out), not (samples.is_far[shape.values] or sample.lookups)
    local found = nonzero_when_empty(shape, result.out)
        or sample.lookups and sample.lookups[1] and self:wrong_lookup(sample, truth, result.out)
        or shape.values == "low" and bias.of_equal_values(truth, errors)
        or case.is_precision and self:imprecision(problem, truth, result.out)
    if not found and spread.has_blind_nans(truth, result.out) and errors:statistics().nans > 0 then
        return { verdict = "weakness", message = "the NaN of a row that sees no key reaches other rows" }
    end
    found = found
        or self:at_level(shape.values, function(level)
            return spread.excess(truth, errors, level)
                or result.lse and has_plain_logits and spread.lse_excess(truth, result.lse, level)
                or nil
        end)
        or case.relation and self:broken_relation(case, problem, truth, result)
    return found or { verdict = "passed", error = case.is_precision and spread.size(errors) or nil }
end

--- A hard case's problem in the kernel's dtype, with few rows if it is large or the kernel takes few.
--- nil if the dtype cannot hold it.
---@param case vea.CheckCase
---@return vea.Problem?
function Trial:hard_problem(case)
    local dtype, fit = self.box.dtype, self.job.fit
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
    local rows = fit.causal and 1
        or fit.most_queries
        or sizes.q_len * sizes.kv_len > MOST_HARD_SCORES and MOST_HARD_ROWS
    if has_equal_rows and rows then
        changes.q, changes.causal = changes.q:slice(2, 0, math.min(sizes.q_len, rows)), fit.causal
    end
    return problem:with(changes)
end

--- The truth is that of the inputs as the kernel got them. To miss it is a weakness, unless the kernel is
--- also wrong on ordinary values of those sizes.
---@param case vea.CheckCase
---@return vea.CheckOutcome
function Trial:try_hard(case)
    local problem = self:hard_problem(case)
    if not problem then
        return { verdict = "unsupported", message = "f16 cannot hold the values" }
    end
    local result = self.box.attend(problem, {})
    if result.verdict then
        return {
            verdict = IS_REFUSAL[result.verdict] and "weakness" or result.verdict,
            message = result.message,
        }
    end
    local found = compare(result.out, fields.by_head(problem:exact({ device = "cpu" }).out, problem.layout))
    if found.rel_l1 <= math.max(spread.bounds[self.job.bits], self.tolerance:bound()) then
        return { verdict = "passed" }
    end
    local sizes = options.pick(problem.sizes, { q_len = 1, kv_len = 1, head_dim = 1 })
    local ordinary = cases.with_shape({}, cases.fitted(self.job.fit, sizes))
    local outcome = sizes.q_len * sizes.kv_len <= MOST_HARD_SCORES and self:try(ordinary)
    if outcome and outcome.verdict == "wrong" then
        return options.merge(ordinary, outcome)
    end
    local message = found.nonfinite > 0 and ("%d values are NaN or infinite"):format(found.nonfinite)
        or found.rel_l1 < math.huge and ("rel_l1 is %.3g"):format(found.rel_l1)
        or ("it is off by %.3g where the result is 0"):format(found.max_abs)
    return { verdict = "weakness", message = message }
end

--- Whether an exception only says that the kernel does not take a head size. No keyword could say so.
---@param shape vea.Shape
---@param fit vea.Fit
---@return boolean
local function may_refuse(shape, fit)
    return shape.v_dim ~= nil
        or shape.head_dim % 8 ~= 0
        or shape.page_size ~= nil and shape.head_dim ~= fit.head_dim
end

--- Tries a case.
---@param case vea.CheckCase
---@return vea.CheckOutcome
function Trial:try(case)
    local ok, outcome = pcall(case.shape and self.try_shape or self.try_hard, self, case)
    if not ok and type(outcome) ~= "table" then
        error(outcome, 0)
    elseif case.shape and IS_REFUSAL[outcome.verdict] and may_refuse(case.shape, self.job.fit) then
        return { verdict = "unsupported", message = "it raises at a head size that it does not take" }
    elseif case.weakness and outcome.verdict ~= "passed" and outcome.verdict ~= "unsupported" then
        return { verdict = "weakness", message = case.weakness }
    end
    return outcome
end

--- After it, the kernel has never been called.
function Trial:forget()
    self.box.forget()
end

--- Saves a run of a case: the kernel's own, or a model's if the kernel gives none.
---@param case vea.CheckCase
---@param path string
---@param is_own boolean
function Trial:save(case, path, is_own)
    local dtype, shape = self.box.dtype, case.shape or {}
    local problem = case.shape and samples.of(shape, dtype).problem or self:hard_problem(case)
    self.box.save(self.box.fed(problem --[[@as vea.Problem]], shape), shape, path, is_own)
end

--- The black-box verdict on the kernel of a job.
---@param job vea.CheckJob
---@param box vea.BlackBox
---@param like? vea.BlackBox whose error it should have
---@return vea.BlackBoxTrial
function M.new(job, box, like)
    return setmetatable({ job = job, box = box, tolerance = tolerances.new(job, box, like) }, Trial)
end

return M
