--- Trials of a variant of the core, in a child process: after a kernel's fault, CUDA is of no more use.

local blackbox_trial = require "vea.check.blackbox.trial"
local boxes = require "vea.check.blackbox.boxes"
local channels = require "vea.user_kernels.channel"
local compile = require "vea.user_kernels.compile"
local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local exact_trial = require "vea.check.exact.trial"
local ffi = require "ffi"
local files = require "vea.base.files"
local paths = require "vea.base.paths"

--- The parent's side. It starts a child when it has none.
---@class vea.Worker: vea.Trial
---@field job vea.CheckJob
---@field log string the path of the child's stderr
---@field channel? vea.Channel
---@field pid integer
local Worker = {}
Worker.__index = Worker

local M = {}

--- The words that start a child, before its own.
M.program = { paths.program() }

local START_SECONDS, SCORES_PER_TIMEOUT, HARD_TIMEOUTS = 600, 2 ^ 20, 16

--- Raises if the device does not work, as after a fault. The first call starts CUDA.
---@param device string
local function touch(device)
    create.zeros({ 1 }, { device = device }):get(0)
end

--- The child's side: takes a job from stdin, and then answers each request until there are no more.
function M.serve()
    local channel = channels.new(0)
    local job = assert(channel:receive()).job
    if job.kernel then
        compile.register(job.kernel)
    end
    touch(job.device)
    channel:send {}
    local blackbox = blackbox_trial.new(job, boxes.of(job.variant, job.device, job.timeout))
    for request in channel.receive, channel do
        local trial = request.case.is_exact and exact_trial.new(job) or blackbox
        local ok, outcome = pcall(trial[request.method], trial, request.case, request.path, request.is_own)
        outcome = ok and (outcome or {}) or { verdict = "raised", message = errors.text(outcome) }
        if outcome.message and not pcall(touch, job.device) then
            outcome = { verdict = "fault", message = outcome.message:gsub("%. A kernel faulted.*", "") }
        end
        channel:send { outcome = outcome }
    end
end

--- Ends the child, and says how it ended.
---@return string?
function Worker:forget()
    if self.channel then
        local ended = ffi.new("vea_child_result") --[[@as any]]
        core.C.vea_stop_server(self.pid, ended)
        self.channel:close()
        self.channel = nil
        local how = ended.signal ~= 0 and "signal " .. ended.signal or "status " .. ended.status
        local last_words = files.read(self.log):match("([^\n]+)%s*$")
        return "its process ended with " .. how .. (last_words and ": " .. last_words or "")
    end
end

function Worker:start()
    local words = { unpack(M.program) }
    words[#words + 1] = "-e"
    words[#words + 1] = 'require("vea.check.worker").serve()'
    assert(io.open(self.log, "w")):close()
    local descriptor, pid = channels.start(words, self.log)
    self.channel, self.pid = channels.new(descriptor), pid
    if not self.channel:ask({ job = self.job }, START_SECONDS) then
        errors.raise("vea.check cannot start on %s: %s", self.job.device, self:forget())
    end
end

--- A case's timeout grows with its size. A hard case is built in the child, and may be large.
---@param case vea.CheckCase
---@return integer
local function timeouts_of(case)
    local shape = case.shape
    return shape and math.ceil(shape.batch * shape.heads * shape.q_len * shape.kv_len / SCORES_PER_TIMEOUT)
        or HARD_TIMEOUTS
end

--- The outcome of a request to the child.
---@param request table<string, any>
---@return vea.CheckOutcome
function Worker:ask(request)
    if not self.channel then
        self:start()
    end
    local reply = self.channel:ask(request, self.job.timeout * timeouts_of(request.case))
    if reply and reply.outcome.verdict ~= "fault" then
        return reply.outcome
    end
    local is_late, ending = self.channel.is_late, self:forget()
    return reply and reply.outcome
        or is_late and channels.hang(self.job.timeout)
        or { verdict = "fault", message = ending }
end

--- Tries a case.
---@param case vea.CheckCase
---@return vea.CheckOutcome
function Worker:try(case)
    return self:ask { method = "try", case = case }
end

--- Saves a run of a case: the kernel's own, or a model's if the kernel gives none.
---@param case vea.CheckCase
---@param path string
---@param is_own boolean
function Worker:save(case, path, is_own)
    local outcome = self:ask { method = "save", case = case, path = path, is_own = is_own }
    if outcome.verdict then
        errors.raise("%s", outcome.message)
    end
end

--- Gives `work` a trial whose cases run in a child, and ends that child afterwards.
---@generic T
---@param job vea.CheckJob
---@param work fun(trial: vea.Trial): T
---@return T
function M.with(job, work)
    return files.with_temporary_folder(function(folder)
        local worker = setmetatable({ job = job, log = folder .. "/stderr" }, Worker)
        local ok, result = pcall(work, worker)
        worker:forget()
        return ok and result or error(result, 0)
    end)
end

return M
