--- The child process of `vea check`, in which the kernel runs. It reads one job from stdin, and says on
--- stdout when each case starts and how it ends, so that the parent knows which case killed it.

local cases = require "vea.check.cases"
local compile = require "vea.user_kernels.compile"
local conditions = require "vea.check.conditions"
local create = require "vea.tensors.create"
local ffi = require "ffi"
local json = require "vea.base.json"
local options = require "vea.base.options"
local shrink = require "vea.check.shrink"
local trials = require "vea.check.exact.trials"

ffi.cdef "unsigned alarm(unsigned seconds);"

--- `cases` to try in turn, or one that failed, to `shrink` and `save`.
---@class vea.CheckJob: vea.CheckSubject
---@field kernel? vea.Kernel
---@field timeout integer
---@field seed integer
---@field groups table<string, boolean>
---@field bits? integer
---@field like? string
---@field cases? vea.CheckCase[]
---@field shrink? vea.CheckCase|vea.CheckOutcome
---@field save? string|false

local M = {}

--- Starts the line of an event. A kernel's own printf goes to stdout too.
M.mark = "vea-check: "

--- A head size that every kernel takes, at which the judge measures a kernel's own error.
M.judged_head_dim = 64

local SCORES_PER_TIMEOUT = 2 ^ 20

---@param event table
local function tell(event)
    io.stdout:write("\n", M.mark, json.encode(event), "\n")
    io.stdout:flush()
end

--- Raises if the device does not work, as after a fault. The first call starts CUDA.
---@param device string
local function touch(device)
    create.zeros({ 1 }, { device = device }):get(0)
end

--- Nothing in a process can stop a wait for the GPU, so on a hang SIGALRM ends the process.
---@param job vea.CheckJob
---@param problem vea.Problem
---@param work fun(): any
---@return any
local function watched(job, problem, work)
    ffi.C.alarm(job.timeout * math.ceil(trials.scores(problem) / SCORES_PER_TIMEOUT))
    local result = work()
    ffi.C.alarm(0)
    return result
end

---@type vea.Judge?
local judge

---@param job vea.CheckJob
---@param case vea.CheckCase
---@return vea.CheckOutcome
local function judged(job, case)
    if not judge then
        local box = require("vea.check.blackbox.boxes").of(job.variant, job.device, job.timeout)
        box.bits = job.bits or box.bits
        judge = require("vea.check.blackbox.trials").judge(box, nil, M.judged_head_dim, job.seed)
    end
    local outcome = judge:try(case)
    return options.merge(outcome, { verdict = outcome.verdict == "raised" and "wrong" or nil })
end

---@param job vea.CheckJob
---@param case vea.CheckCase
---@return vea.CheckOutcome
local function attempt(job, case)
    local problem = trials.problem(case)
    tell { started = case }
    local outcome = watched(job, problem, function()
        return case.is_tolerant and judged(job, case) or trials.try(job, case, problem)
    end)
    if outcome.verdict == "wrong" and not pcall(touch, job.device) then
        local cause = (outcome.message or ""):gsub("%. A kernel faulted.*", "")
        tell { ended = { verdict = "fault", message = cause } }
        os.exit(0)
    end
    tell { ended = outcome }
    return outcome
end

--- A smaller case counts only if it fails in the same way. One that faults or hangs ends the process.
---@param job vea.CheckJob
---@return vea.CheckCase
local function shrunk(job)
    local failure = job.shrink --[[@as any]]
    local case = failure
    local function fails(candidate)
        local outcome = attempt(job, candidate)
        return outcome.verdict == failure.verdict and outcome.checkpoint == failure.checkpoint
    end
    local function is_kept(shape, changes)
        local candidate = cases.with_shape(options.merge(case, changes or {}), shape)
        if fails(candidate) then
            case = candidate
            tell { kept = true }
        end
        return case == candidate
    end
    for _, kind in ipairs { "quantize", "run" } do
        for _, name in ipairs(options.names(case[kind] or {})) do
            local fewer = options.merge(case[kind])
            fewer[name] = nil
            is_kept(case.shape, { [kind] = fewer })
        end
    end
    local plain = failure.verdict == "wrong" and shrink.plainest(case.shape, is_kept) or case.shape
    shrink.smallest(plain, is_kept, case.is_tolerant and shrink.least_judged_head_dim or nil)
    if failure.verdict == "wrong" then
        local phrases = conditions.of(plain, function(shape)
            return fails(cases.with_shape(case, shape))
        end, M.judged_head_dim)
        local head = attempt(job, cases.with_shape(case, plain)).head
        local kv_head = head and math.floor(head * plain.kv_heads / plain.heads)
        local place = kv_head == 1 and "from the second KV head on"
            or plain.kv_heads > 1 and "with several KV heads"
            or plain.batch > 1 and "in a batch"
            or nil
        tell { when = conditions.joined(place, phrases) }
    end
    return case
end

---@param job vea.CheckJob
local function shrink_and_save(job)
    local failure = job.shrink --[[@as any]]
    local case = failure.shape and not failure.is_precision and shrunk(job) or failure
    if job.save and failure.verdict == "wrong" then
        local problem = trials.problem(case)
        local saved = pcall(watched, job, problem, function()
            trials.captured_run(job.variant, job.device, case, problem):save(job.save --[[@as string]])
        end)
        tell { saved = saved }
    end
end

--- Does the job on stdin, and ends the process.
function M.serve()
    local job = assert(json.decode(io.stdin:read("*a")))
    if job.kernel then
        compile.register(job.kernel)
    end
    touch(job.device)
    for _, case in ipairs(job.cases or {}) do
        attempt(job, case)
    end
    if job.shrink then
        shrink_and_save(job)
    end
    os.exit(0)
end

return M
