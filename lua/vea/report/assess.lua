--- Surveys a recording, holds it to the bound, and looks closely at its worst heads.

local errors = require "vea.base.errors"
local options = require "vea.base.options"
local plans = require "vea.report.plan"
local progress = require "vea.base.progress"
local recordings = require "vea.report.recording"
local severity = require("vea.compare.stretches").severity
local survey = require "vea.report.survey"

---@class vea.LayerReport: vea.LayerError, vea.Origin
---@field name string
---@field calls string[] their names
---@field plain table<string, number> the error of its worst head in plain bf16 and f16
---@field safe boolean
---@field findings vea.Finding[]
---@field met_by string[] the names of the settings under which it is within the bound

---@class vea.SettingReport: vea.Setting
---@field rel_l1 number the mean of the layers that it can take
---@field worst number the error of its worst head
---@field unsafe string[] the layers over the bound, and those that it cannot take
---@field skip string[] the same, and the layers that were not judged

---@class vea.HeadReport
---@field layer string
---@field call string
---@field batch integer
---@field head integer
---@field rel_l1 number
---@field safe boolean
---@field worst_rows vea.CallStretch
---@field by_rows boolean whether those are what puts it over the bound; the budget is then theirs
---@field budget vea.Budget
---@field findings vea.Finding[]
---@field rows integer[]
---@field difference vea.Tensor the output minus FP64's, [row, channel]

local M = {}

--- False for NaN.
---@param found vea.LayerError?
---@param bound number
---@return boolean
local function is_within(found, bound)
    return found ~= nil and found.score <= bound
end

--- Surveys each layer, and gives those that could be judged and those that could not.
---@param recording vea.Recording
---@param job vea.ReportJob
---@param step fun(note: string)
---@return table[] surveyed, { name: string, reason: string }[] unjudged
local function survey_layers(recording, job, step)
    local surveyed, unjudged = {}, options.merge(recording.flagged)
    for _, layer in ipairs(recording.layers) do
        local found, reason = survey.measure(layer.calls, job, function(call)
            step(call.name)
        end)
        surveyed[#surveyed + 1] = found and options.merge(layer, found)
        unjudged[#unjudged + 1] = reason and { name = layer.name, reason = reason }
    end
    if #surveyed == 0 then
        errors.raise("no layer can be judged; %s: %s", unjudged[#unjudged].name, unjudged[#unjudged].reason)
    end
    return surveyed, unjudged
end

---@param setting vea.Setting|{ name: string }
---@param key integer|string its place among the job's settings, or a plain dtype
---@param surveyed table[]
---@param unjudged { name: string }[]
---@param bound number
---@return vea.SettingReport? nil if it can take no layer
local function judge_setting(setting, key, surveyed, unjudged, bound)
    local judged, sum, count = options.merge(setting, { worst = 0, unsafe = {} }), 0, 0
    local is_skipped = {}
    for _, layer in ipairs(surveyed) do
        local found = layer.errors[key]
        if found then
            sum, count = sum + found.rel_l1, count + 1
            judged.worst = math.max(judged.worst, severity(found.worst.rel_l1))
        end
        if not is_within(found, bound) then
            judged.unsafe[#judged.unsafe + 1], is_skipped[layer.name] = layer.name, true
        end
    end
    judged.rel_l1, judged.skip = sum / count, options.merge(judged.unsafe)
    for _, call in ipairs(unjudged) do
        local name = recordings.layer_of(call.name)
        judged.skip[#judged.skip + 1], is_skipped[name] = not is_skipped[name] and name or nil, true
    end
    return count > 0 and judged or nil
end

---@param layer table
---@param recording vea.Recording
---@param job vea.ReportJob
---@return vea.LayerReport
local function judge_layer(layer, recording, job)
    local met_by, plain, calls = {}, {}, {}
    for index, setting in ipairs(job.settings) do
        met_by[#met_by + 1] = is_within(layer.errors[index], job.bound) and setting.name or nil
    end
    for _, dtype in ipairs(survey.plain_dtypes) do
        plain[dtype] = layer.errors[dtype].worst.rel_l1
    end
    for index, call in ipairs(layer.calls) do
        calls[index] = call.name
    end
    for _, head in ipairs(layer.errors[1].heads) do
        head.safe = head.score <= job.bound
    end
    return options.merge(layer.errors[1], recording.origins[layer.name], {
        name = layer.name,
        calls = calls,
        safe = is_within(layer.errors[1], job.bound),
        findings = layer.findings,
        met_by = met_by,
        plain = plain,
    })
end

--- Whether a head is over the bound in one call or run of rows, though not as a whole.
---@param found vea.HeadError
---@param bound number
---@return boolean
local function is_over_by_rows(found, bound)
    return found.score > bound and found.rel_l1 <= bound
end

--- The heads to look at, the worst first, each as { layer, found }. Heads of one layer tend to share a
--- cause, so every layer over the bound gets a place before any gets a second.
---@param surveyed table[]
---@param count integer
---@param bound number
---@return table[]
local function choose_heads(surveyed, count, bound)
    local entries = {}
    for _, layer in ipairs(surveyed) do
        local lead
        for _, found in ipairs(layer.errors[1].heads) do
            local size = is_over_by_rows(found, bound) and found.score or severity(found.rel_l1)
            entries[#entries + 1] =
                { layer = layer, found = found, size = size, leads = false, place = #entries }
            lead = lead and lead.size >= size and lead or entries[#entries]
        end
        lead.leads = lead.size > bound
    end
    local function is_worse(a, b)
        return a.size > b.size or a.size == b.size and a.place < b.place
    end
    table.sort(entries, function(a, b)
        return a.leads and not b.leads or a.leads == b.leads and is_worse(a, b)
    end)
    local chosen = { unpack(entries, 1, math.min(count, #entries)) }
    table.sort(chosen, is_worse)
    return chosen
end

---@param layer table
---@param found vea.HeadError
---@param job vea.ReportJob
---@return vea.HeadReport
local function examine(layer, found, job)
    local by_rows = is_over_by_rows(found, job.bound)
    local call = layer.calls[by_rows and found.worst_rows.call or found.call]
    local run = assert(survey.run(call.problem, job.settings[1], job, found))
    local place = { batch = found.batch, head = found.head, rows = run.computed.rows }
    local truth = call.problem:exact(options.merge(place, { device = job.device })).out
    local difference = survey.by_head(run.out, call.problem) - survey.by_head(truth, call.problem)
    return options.merge(place, {
        layer = layer.name,
        call = call.name,
        rel_l1 = found.rel_l1,
        safe = found.score <= job.bound,
        worst_rows = options.merge(found.worst_rows, { call = layer.calls[found.worst_rows.call].name }),
        by_rows = by_rows,
        budget = run:error_budget { rows = by_rows and found.worst_rows.rows or nil },
        findings = run:diagnose(),
        difference = difference:select(0, 0):select(0, 0),
    })
end

--- The measured fields of a report.
---@param recording vea.Recording
---@param job vea.ReportJob
---@param head_count integer how many heads to examine
---@return table<string, any>
function M.assess(recording, job, head_count)
    local total, done = recording.call_count + head_count, 0
    local bar = progress.new(total)
    local function step(note)
        bar.show(done, note)
        done = done + 1
    end
    local surveyed, unjudged = survey_layers(recording, job, step)
    local fields = { layers = {}, settings = {}, plain = {}, worst_heads = {}, unjudged = unjudged }
    fields.gpu, fields.plan = surveyed[1].gpu, plans.make(recording, surveyed, unjudged, job)
    for index, layer in ipairs(surveyed) do
        fields.layers[index] = judge_layer(layer, recording, job)
    end
    for index, setting in ipairs(job.settings) do
        fields.settings[#fields.settings + 1] = judge_setting(setting, index, surveyed, unjudged, job.bound)
    end
    for index, dtype in ipairs(survey.plain_dtypes) do
        fields.plain[index] = judge_setting({ name = "plain " .. dtype }, dtype, surveyed, {}, job.bound)
    end
    for index, entry in ipairs(choose_heads(surveyed, head_count, job.bound)) do
        step(("%s, head %d"):format(entry.layer.name, entry.found.head))
        fields.worst_heads[index] = examine(entry.layer, entry.found, job)
    end
    bar.clear()
    return fields
end

return M
