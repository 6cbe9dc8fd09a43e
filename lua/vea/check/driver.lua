--- Runs a kernel's cases, whichever verdict they get, and then shrinks, explains and saves one failure.

local cases = require "vea.check.cases"
local causes = require "vea.check.causes"
local conditions = require "vea.check.conditions"
local errors = require "vea.base.errors"
local options = require "vea.base.options"
local shapes = require "vea.check.shapes"
local shrink = require "vea.check.shrink"
local verdicts = require "vea.check.verdicts"

--- What is checked, and how. It is plain data.
---@class vea.CheckJob
---@field variant string
---@field device string
---@field bits integer
---@field timeout integer
---@field seed integer
---@field groups table<string, boolean>
---@field fit vea.Fit
---@field model? string|false the variant whose CPU model gives the right bits
---@field kernel? vea.Kernel
---@field like? string
---@field page_sizes? integer[] those to try
---@field save? string|false

--- Gives a case its verdict.
---@class vea.Trial
---@field try fun(self: any, case: vea.CheckCase): vea.CheckOutcome
---@field save fun(self: any, case: vea.CheckCase, path: string, is_own: boolean)
---@field forget fun(self: any) after it, the kernel has never been called

---@class vea.CheckOutcome
---@field verdict string one of verdicts.lua's
---@field message? string
---@field cause? string what is wrong, where the case alone shows that
---@field when? string likewise, the conditions of the failure
---@field clue? string what may be wrong, unless the conditions of the failure say more
---@field severity? number the error over what rounding explains
---@field needs_many_rows? boolean so that it cannot be shrunk
---@field rank? integer of a failure that says more than others
---@field checkpoint? string the first that is wrong
---@field heads? boolean[] which are wrong, counted through the batch, as far as that is known
---@field needle? string|integer of lookups: what the wrong row looked for
---@field error? number of a case of precision
---@field finding? string of a known limit
---@field recorded? string[] the checkpoints that the kernel wrote

--- A case and its outcome. Of the shrunk failure, `cause` is the likely one.
---@class vea.CheckResult: vea.CheckCase, vea.CheckOutcome
---@field path? string its saved run
---@field is_model_saved? boolean the file holds the model's run, since the kernel gave none
---@field unsaved? string why there is no file

local M = {}

--- A failure that is barely one would show its conditions by chance, so shrinking keeps this severity.
local CLEAR, BARELY, FEW_KEYS = 2.5, 1.25, 300

--- With fewer channels, a row's error is too much a matter of chance for the black-box verdict.
local LEAST_HEAD_DIM = 32

--- Each hang costs a timeout, and each fault a start of CUDA. These many end a group, or the shrinking.
local MOST_IN_A_GROUP, MOST_IN_SHRINKING = { hang = 1, fault = 2 }, { hang = 2, fault = 12 }

--- Tries the cases of the job's groups, but for the rest of a group in which the kernel keeps crashing.
---@param job vea.CheckJob
---@param trial vea.Trial
---@param list vea.CheckCase[]
---@return vea.CheckResult[]
local function try_all(job, trial, list)
    local results, counts, stopped = {}, {}, {}
    for _, case in ipairs(list) do
        if job.groups[case.group] then
            local result =
                options.merge(case, stopped[case.group] and { verdict = "not run" } or trial:try(case))
            local key = case.group .. result.verdict
            results[#results + 1], counts[key] = result, (counts[key] or 0) + 1
            stopped[case.group] = stopped[case.group] or counts[key] == MOST_IN_A_GROUP[result.verdict]
        end
    end
    return results
end

--- The failure to shrink: the one of the highest rank, or else the first that is clear and short.
---@param results vea.CheckResult[]
---@return vea.CheckResult?
local function clearest(results)
    local chosen, best = nil, -1
    for _, result in ipairs(verdicts.failures(results)) do
        local is_short = result.shape and result.shape.kv_len < FEW_KEYS
        local clarity = math.min(result.severity or math.huge, 2 * CLEAR) + (is_short and 2 * CLEAR or 0)
        local score = result.rank and 100 * result.rank or result.shape and clarity or 0
        if score > best then
            chosen, best = result, score
        end
    end
    return chosen
end

--- The failure as one of a kernel that keeps state; nil if a kernel that was never called fails too.
---@param trial vea.Trial
---@param case vea.CheckCase
---@param failure vea.CheckResult
---@return vea.CheckResult?
local function from_state(trial, case, failure)
    trial:forget()
    local is_repeat = case.relation == "called again"
    local alone = options.merge(case, { after = false, relation = not is_repeat and case.relation })
    local is_right_alone = trial:try(alone).verdict == "passed"
    return is_right_alone and options.merge(failure, { when = "after an earlier call", cause = causes.state })
        or nil
end

--- The smallest failure that can be found from this one, with its conditions and its likely cause.
---@param job vea.CheckJob
---@param trial vea.Trial
---@param case vea.CheckCase
---@param failure vea.CheckResult
---@return vea.CheckResult
local function shrunk(job, trial, case, failure)
    local smallest, crashes, is_exhausted = failure, { hang = 0, fault = 0 }, false
    local least_severity = math.min(CLEAR, 0.8 * (failure.severity or CLEAR))
    local function failure_at(shape, changes)
        local candidate = cases.with_shape(options.merge(case, changes or {}), shape)
        local outcome = not is_exhausted and trial:try(candidate) or {}
        if crashes[outcome.verdict] then
            crashes[outcome.verdict] = crashes[outcome.verdict] + 1
            is_exhausted = crashes[outcome.verdict] >= MOST_IN_SHRINKING[outcome.verdict]
        end
        local is_same = outcome.verdict == failure.verdict and outcome.checkpoint == failure.checkpoint
        return is_same and options.merge(candidate, outcome) or nil, outcome.verdict
    end
    local function is_kept(shape, changes)
        local found = failure_at(shape, changes)
        local is_clear = (found and found.severity or CLEAR) >= least_severity
        if found and is_clear and (smallest.needs_many_rows or not found.needs_many_rows) then
            smallest, case = found, options.merge(case, changes or {})
        end
        return found == smallest
    end
    for _, kind in ipairs { "quantize", "run" } do
        for _, name in ipairs(options.names(case[kind] or {})) do
            local fewer = options.merge(case[kind])
            fewer[name] = nil
            is_kept(case.shape, { [kind] = fewer })
        end
    end
    if failure.needle then -- so that a row looks for the same in a smaller shape
        is_kept(shapes.changed(case.shape, { needle = failure.needle }))
    end
    if smallest.needs_many_rows then
        return smallest
    end
    shrink.plainest(smallest.shape, is_kept, job.fit)
    local plain = smallest
    shrink.smallest(plain.shape, is_kept, case.is_exact and 1 or LEAST_HEAD_DIM)
    local when, cause = conditions.of(plain, smallest.shape, failure_at, job.fit)
    if cause and (plain.severity or CLEAR) < BARELY and not plain.needle then
        cause = cause .. " (uncertain, since the error is barely too large)"
    end
    return options.merge(not is_exhausted and { when = when, cause = cause } or {}, smallest)
end

--- The failure with all that can be found out about it.
---@param job vea.CheckJob
---@param trial vea.Trial
---@param failure vea.CheckResult one that has a shape
---@return vea.CheckResult
local function explained(job, trial, failure)
    local case = options.pick(failure, cases.fields)
    local may_be_state = failure.verdict == "wrong" and (not failure.cause or failure.needs_many_rows)
    return may_be_state and not case.is_exact and from_state(trial, case, failure)
        or shrunk(job, trial, options.merge(case, { is_precision = false }), failure)
end

--- Runs a job. One failure is shrunk, and saved unless `job.save` is false.
---@param job vea.CheckJob
---@param trial vea.Trial
---@param list vea.CheckCase[]
---@return { cases: vea.CheckResult[], failure: vea.CheckResult? }
function M.run(job, trial, list)
    local results = try_all(job, trial, list)
    local failure = clearest(results)
    failure = failure and options.merge(failure.shape and explained(job, trial, failure) or failure)
    if failure and job.save then
        local is_own = failure.verdict == "wrong"
        local ok, problem = pcall(trial.save, trial, failure, job.save, is_own)
        failure.path, failure.is_model_saved = ok and job.save or nil, ok and not is_own
        failure.unsaved = not ok and errors.text(problem) or nil
    end
    return { cases = results, failure = failure }
end

return M
