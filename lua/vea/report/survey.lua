--- Measures one layer under every setting.

local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local interrupt = require "vea.base.interrupt"
local runs = require "vea.runs.run"
local severity = require("vea.explain.advice").severity

---@alias vea.Call { name: string, problem: vea.Problem }

--- A head's error over all the calls of its layer.
---@class vea.HeadError
---@field batch integer
---@field head integer
---@field rel_l1 number
---@field call integer the call that adds most to it

---@class vea.LayerError
---@field rel_l1 number of the whole layer
---@field heads vea.HeadError[]
---@field worst vea.HeadError

---@class vea.ReportPlan
---@field settings vea.Setting[] the first is the one to judge
---@field device string
---@field last_rows? integer

local M = {}

--- The selection of query rows that is measured.
---@param problem vea.Problem
---@param plan vea.ReportPlan
---@return integer[]
function M.rows(problem, plan)
    local count = problem.sizes.q_len
    return { math.max(count - (plan.last_rows or count), 0), count }
end

--- An output as [batch, head, row, channel], on the CPU.
---@param out vea.Tensor
---@param problem vea.Problem
---@return vea.Tensor
function M.by_head(out, problem)
    return fields.by_head(out, problem.layout):to("cpu")
end

--- Runs one setting; or gives nil and the reason why the quantizer refuses the call.
---@param problem vea.Problem
---@param setting vea.Setting
---@param plan vea.ReportPlan
---@param only? table<string, any> a head, if not all
---@return vea.Run?, string?
function M.run(problem, setting, plan, only)
    local ok, inputs = pcall(problem.quantize, problem, setting.variant, setting.options)
    if ok then
        local part = { batch = only and only.batch, head = only and only.head, rows = M.rows(problem, plan) }
        return runs.run(setting.variant, inputs, { device = plan.device, only = part }), nil
    elseif interrupt.pressed() then
        error(inputs, 0)
    end
    return nil, errors.cause(inputs)
end

---@param tensor vea.Tensor [batch, head, row, channel]
---@return number[][]
local function head_sums(tensor)
    return tensor:abs():sum(3):sum(2):totable()
end

---@param difference number
---@param size number
---@return number
local function ratio(difference, size)
    return difference == 0 and 0 or difference / size
end

--- Adds a call's sums to those of its layer, which are kept by batch entry and head.
---@param tally table[][]
---@param call integer
---@param differences number[][]
---@param sizes number[][]
local function add_call(tally, call, differences, sizes)
    for batch, heads in ipairs(differences) do
        tally[batch] = tally[batch] or {}
        for head, difference in ipairs(heads) do
            local sums = tally[batch][head] or { difference = 0, size = 0, most = -1 }
            sums.difference, sums.size = sums.difference + difference, sums.size + sizes[batch][head]
            if severity(difference) > sums.most then
                sums.call, sums.most = call, severity(difference)
            end
            tally[batch][head] = sums
        end
    end
end

---@param tally table[][]
---@return vea.LayerError
local function conclude(tally)
    local heads, worst, difference, size = {}, nil, 0, 0
    for batch, row in ipairs(tally) do
        for head, sums in ipairs(row) do
            local rel_l1 = ratio(sums.difference, sums.size)
            heads[#heads + 1] = { batch = batch - 1, head = head - 1, rel_l1 = rel_l1, call = sums.call }
            worst = worst and severity(worst.rel_l1) >= severity(rel_l1) and worst or heads[#heads]
            difference, size = difference + sums.difference, size + sums.size
        end
    end
    return { rel_l1 = ratio(difference, size), heads = heads, worst = worst }
end

--- Keeps each code's finding from the first call that has it.
---@param findings vea.Finding[]
---@param run vea.Run
local function add_findings(findings, run)
    for _, finding in ipairs(run:diagnose()) do
        local is_new = true
        for _, known in ipairs(findings) do
            is_new = is_new and known.code ~= finding.code
        end
        findings[#findings + 1] = is_new and finding or nil
    end
end

---@class vea.LayerSurvey
---@field errors table<integer, vea.LayerError> by setting; none where a setting cannot take the layer
---@field findings vea.Finding[] of the first setting
---@field gpu? vea.Gpu that ran the first setting

--- Gives nil and the reason if the first setting cannot take the layer.
---@param calls vea.Call[]
---@param plan vea.ReportPlan
---@param before_call fun(call: vea.Call)
---@return vea.LayerSurvey?, string?
function M.measure(calls, plan, before_call)
    local survey, tallies, refused = { errors = {}, findings = {} }, {}, {}
    for number, call in ipairs(calls) do
        before_call(call)
        local problem = call.problem
        local judged, reason = M.run(problem, plan.settings[1], plan)
        if not judged then
            return nil, reason
        end
        survey.gpu = judged.gpu
        add_findings(survey.findings, judged)
        local truth = problem:exact { rows = judged.computed.rows, device = plan.device }.out
        truth = M.by_head(truth, problem)
        local sizes = head_sums(truth)
        for index, setting in ipairs(plan.settings) do
            local run = index == 1 and judged or M.run(problem, setting, plan)
            tallies[index], refused[index] = tallies[index] or {}, refused[index] or not run
            if run then
                add_call(tallies[index], number, head_sums(M.by_head(run.out, problem) - truth), sizes)
            end
        end
    end
    for index, tally in ipairs(tallies) do
        survey.errors[index] = not refused[index] and conclude(tally) or nil
    end
    return survey
end

return M
