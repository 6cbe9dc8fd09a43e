--- Measures one layer under every setting.

local diagnosis = require "vea.explain.diagnosis"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local interrupt = require "vea.base.interrupt"
local launch = require "vea.attention.launch"
local options = require "vea.base.options"
local runs = require "vea.runs.run"
local stretches = require "vea.compare.stretches"
local tallies = require "vea.report.tally"

---@alias vea.Call { name: string, problem: vea.Problem }

--- What a report is to measure.
---@class vea.ReportJob
---@field settings vea.Setting[] the first is the one to judge
---@field bound number
---@field device string
---@field last_rows? integer

local M = {}

--- The dtypes whose own error is shown beside the settings'.
M.plain_dtypes = { "bf16", "f16" }

--- The selection of query rows that is measured: with padding, from the last ones of the shortest entry.
---@param problem vea.Problem
---@param job vea.ReportJob
---@return integer[]
local function rows_of(problem, job)
    local count = problem.sizes.q_len
    local shortest = count
    for _, length in ipairs(problem.q_lens and problem.q_lens:totable() or {}) do
        shortest = length > 0 and math.min(shortest, length) or shortest
    end
    return { math.max(shortest - (job.last_rows or count), 0), count }
end

--- An output as [batch, head, row, channel], on the CPU.
---@param out vea.Tensor
---@param problem vea.Problem
---@return vea.Tensor
function M.by_head(out, problem)
    return fields.by_head(out, problem.layout):to("cpu")
end

--- Gives nil and the reason if `action` refuses its arguments.
---@param action function
---@param ... any
---@return any, string?
local function attempt(action, ...)
    local ok, result = pcall(action, ...)
    if ok then
        return result, nil
    elseif interrupt.pressed() then
        error(result, 0)
    end
    return nil, errors.cause(result)
end

--- Runs one setting; or gives nil and the reason why it does not take the call.
---@param problem vea.Problem
---@param setting vea.Setting
---@param job vea.ReportJob
---@param only? table<string, any> a head, if not all
---@return vea.Run?, string?
function M.run(problem, setting, job, only)
    local part = { batch = only and only.batch, head = only and only.head, rows = rows_of(problem, job) }
    local how = { device = job.device, only = part }
    local run, reason =
        attempt(launch.attend, setting.variant, problem, options.merge(setting.options, how), "vea.report")
    return run and runs.new(run), reason
end

--- Attention that rounds nothing but Q, K, V and its output to a dtype: the best that PyTorch does in it.
---@param problem vea.Problem
---@param dtype string
---@param truth vea.Tensor
---@param selection table<string, any>
---@return vea.Tensor
local function plain_output(problem, dtype, truth, selection)
    local q, k, v = problem.q, problem.k, problem.v
    if q.dtype ~= dtype or k.dtype ~= dtype or v.dtype ~= dtype then
        local rounded = problem:with { q = q:to(dtype), k = k:to(dtype), v = v:to(dtype) }
        truth = M.by_head(rounded:exact(selection).out, problem)
    end
    return truth:to(dtype)
end

---@class vea.LayerSurvey
---@field errors table<integer|string, vea.LayerError> by plain dtype, and by setting that takes the layer
---@field findings vea.Finding[] of the first setting, each with its `call`
---@field gpu? vea.Gpu that ran the first setting

--- Keeps each code's finding from the call in which it does most harm.
---@param kept table[] each { found, run }
---@param call string
---@param run vea.Run
---@param truth vea.Tensor
---@param is_one_of_many boolean
local function keep_findings(kept, call, run, truth, is_one_of_many)
    for _, found in ipairs(diagnosis.survey(run, run.computed, truth, is_one_of_many)) do
        local at = 1
        while kept[at] and kept[at].found.code ~= found.code do
            at = at + 1
        end
        if not kept[at] or stretches.score(found.stretch) > stretches.score(kept[at].found.stretch) then
            kept[at], found.call = { found = found, run = run }, call
        end
    end
end

--- Gives nil and the reason if the first setting cannot take the layer.
---@param calls vea.Call[]
---@param job vea.ReportJob
---@param before_call fun(call: vea.Call)
---@return vea.LayerSurvey?, string?
function M.measure(calls, job, before_call)
    local survey, by_setting, kept = { errors = {}, findings = {} }, {}, {}
    for number, call in ipairs(calls) do
        before_call(call)
        local problem = call.problem
        local judged, reason = M.run(problem, job.settings[1], job)
        if not judged then
            return nil, reason
        end
        local selection = { rows = judged.computed.rows, device = job.device }
        local truth = M.by_head(problem:exact(selection).out, problem)
        local sizes = stretches.sizes(truth)
        local function add(key, out)
            by_setting[key] = out ~= nil and by_setting[key] ~= false and (by_setting[key] or tallies.new())
            if by_setting[key] then
                by_setting[key]:add(number, stretches.sums(out, truth, sizes), selection.rows[1])
            end
        end
        survey.gpu = judged.gpu
        keep_findings(kept, call.name, judged, truth, #calls > 1)
        for index, setting in ipairs(job.settings) do
            local run = index == 1 and judged
                or by_setting[index] ~= false and M.run(problem, setting, job)
                or nil
            add(index, run and M.by_head(run.out, problem))
            if run and by_setting[index] then
                by_setting[index]:add_precision(run)
            end
        end
        for _, dtype in ipairs(M.plain_dtypes) do
            add(dtype, plain_output(problem, dtype, truth, selection))
        end
    end
    for key, tally in pairs(by_setting) do
        survey.errors[key] = tally and tally:conclude() or nil
    end
    for index, entry in ipairs(kept) do
        survey.findings[index] = diagnosis.complete(entry.found, entry.run)
    end
    return survey
end

return M
