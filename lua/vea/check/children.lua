--- The parent's side of `vea check`: starts workers, and starts another when a kernel has killed one.

local errors = require "vea.base.errors"
local json = require "vea.base.json"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local process = require "vea.base.process"
local trials = require "vea.check.exact.trials"
local worker = require "vea.check.worker"

--- A case and its outcome. Of a shrunk failure, `path` is the saved run.
---@class vea.CheckResult: vea.CheckCase, vea.CheckOutcome
---@field kept? boolean of a step in shrinking: it failed as the original did
---@field when? string the conditions of a shrunk failure, in words
---@field path? string
---@field is_model_saved? boolean the file holds the model's run, since the kernel gave none
---@field unsaved? string why there is no file

local M = {}

--- The words that start a worker, before its own.
M.program = { paths.program() }

local SIGALRM, WORKER_TIMEOUTS = 14, 600

--- Each fault costs a start of CUDA, and each hang a timeout too.
local MOST_CRASHES_IN_A_GROUP, SHRINKING_WORKERS = 2, { wrong = 4, fault = 4, hang = 2 }
local IS_CRASH = { fault = true, hang = true }

---@param job vea.CheckJob
---@param ended vea.ProcessResult
---@return vea.CheckOutcome
local function cause_of_death(job, ended)
    if ended.timed_out or ended.signal == SIGALRM then
        return {
            verdict = "hang",
            message = ("it did not finish within the timeout of %d s"):format(job.timeout),
        }
    end
    local how = ended.signal and "signal " .. ended.signal or "status " .. ended.status
    local last_words = ended.stderr:match("([^\n]+)%s*$")
    return {
        verdict = "fault",
        message = "its process ended with " .. how .. (last_words and ": " .. last_words or ""),
    }
end

--- Has one worker do a job, as far as it gets.
---@param job vea.CheckJob
---@return vea.CheckResult[] results
---@return boolean saved
---@return string? when
local function run_worker(job)
    local words = { unpack(M.program) }
    words[#words + 1] = "-e"
    words[#words + 1] = 'require("vea.check.worker").serve()'
    local ended = process.run(words, { input = json.encode(job), timeout = job.timeout * WORKER_TIMEOUTS })
    local results, running, saved, when = {}, nil, false, nil
    for line in ended.stdout:gmatch("\n" .. worker.mark:gsub("%p", "%%%0") .. "([^\n]*)") do
        local event = json.decode(line) or {}
        if event.ended then
            results[#results + 1] = options.merge(running, event.ended)
        elseif event.kept then
            results[#results].kept = true
        end
        running, saved, when = event.started, event.saved or saved, event.when or when
    end
    if running then
        results[#results + 1] = options.merge(running, cause_of_death(job, ended))
    elseif job.cases and #results == 0 then
        errors.raise("vea.check cannot start on %s: %s", job.device, cause_of_death(job, ended).message)
    end
    return results, saved, when
end

--- Tries all the cases, but for the rest of a group in which the kernel keeps faulting or hanging.
---@param job vea.CheckJob
---@param cases vea.CheckCase[]
---@return vea.CheckResult[]
function M.try_all(job, cases)
    local results, crashes = {}, {}
    while #results < #cases do
        local case = cases[#results + 1]
        if crashes[case.group] == MOST_CRASHES_IN_A_GROUP then
            results[#results + 1] = options.merge(case, { verdict = "not run" })
        else
            for _, result in
                ipairs((run_worker(options.merge(job, { cases = { unpack(cases, #results + 1) } }))))
            do
                results[#results + 1] = result
                crashes[result.group] = (crashes[result.group] or 0) + (IS_CRASH[result.verdict] and 1 or 0)
            end
        end
    end
    return results
end

--- The smallest failure that can be found from this one, saved to `path` unless that is false.
---@param job vea.CheckJob
---@param failure vea.CheckResult
---@param path string|false
---@return vea.CheckResult
function M.shrink(job, failure, path)
    local workers = 0
    local results, saved, when
    repeat
        local goal = options.merge(failure)
        goal.message, goal.kept = nil, nil
        results, saved, when = run_worker(options.merge(job, { shrink = goal, save = path }))
        workers = workers + 1
        local last = results[#results]
        for _, result in ipairs(results) do
            failure = (result.kept or IS_CRASH[result.verdict]) and result or failure
        end
    until not (last and IS_CRASH[last.verdict]) or workers >= SHRINKING_WORKERS[failure.verdict]

    failure = options.merge(failure, { when = when })
    if path and not saved then
        local ok, problem = pcall(function()
            local model = job.kernel and job.kernel.like or job.variant
            trials.captured_run(model, "cpu", failure, trials.problem(failure)):save(path)
        end)
        saved, failure.is_model_saved, failure.unsaved = ok, ok, not ok and tostring(problem) or nil
    end
    failure.path = saved and path or nil
    return failure
end

return M
