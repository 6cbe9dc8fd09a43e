--- The plan: each layer's cheapest safe setting, which `vea_torch.swap` follows (docs/reports.md).

local json = require "vea.base.json"
local options = require "vea.base.options"
local recordings = require "vea.report.recording"
local search = require "vea.compare.search"
local settings = require "vea.report.settings"
local version = require "vea.base.version"

---@class vea.PlanEntry: vea.Origin
---@field name string
---@field variant string or "pytorch"
---@field options table<string, any> every one, since a default may change
---@field rel_l1? number of its worst head, under that setting
---@field reason? string why it stays with PyTorch

---@class vea.Plan
---@field format string
---@field version integer
---@field layers vea.PlanEntry[]

local M = {}

local FORMAT, FORMAT_VERSION = "vea-plan", 2

--- The variant of a layer that vea leaves alone.
M.pytorch = "pytorch"

---@param recording vea.Recording
---@param name string
---@param fields table<string, any>
---@return vea.PlanEntry
local function entry(recording, name, fields)
    local blank = { name = name, call = 1, variant = M.pytorch, options = json.object() }
    return options.merge(blank, recording.origins[name], fields)
end

--- Among settings of one cost, the one with the most room under the bound.
---@param layer vea.LayerSurvey
---@param job vea.ReportJob
---@return table<string, any>
local function choose(layer, job)
    local chosen, least = { reason = "no setting is within the bound" }, { math.huge }
    for index, setting in ipairs(job.settings) do
        local found = setting.is_planned and layer.errors[index]
        local rank = found and { settings.cost(setting, found.precision), found.score } or least
        if found and found.score <= job.bound and search.is_before(rank, least) then
            local given = json.object(options.merge(setting.all_options))
            chosen, least = { variant = setting.variant, options = given, rel_l1 = found.worst.rel_l1 }, rank
        end
    end
    return chosen
end

---@param recording vea.Recording
---@param surveyed table[] the layers, each with its vea.LayerSurvey
---@param unjudged { name: string, reason: string }[]
---@param job vea.ReportJob
---@return vea.Plan
function M.make(recording, surveyed, unjudged, job)
    local layers, places = {}, {}
    for index, layer in ipairs(surveyed) do
        local sizes = layer.calls[1].problem.sizes
        local shape = { heads = sizes.heads, kv_heads = sizes.kv_heads, head_dim = sizes.head_dim }
        layers[index], places[layer.name] =
            entry(recording, layer.name, options.merge(shape, choose(layer, job))), index
    end
    for _, call in ipairs(unjudged) do
        local name = recordings.layer_of(call.name)
        places[name] = places[name] or #layers + 1
        layers[places[name]] = entry(recording, name, { reason = "not judged: " .. call.reason })
    end
    return {
        format = FORMAT,
        version = FORMAT_VERSION,
        vea = version.version,
        bound = job.bound,
        recording = recording.path,
        layers = layers,
    }
end

--- The text of a plan's file, with a line for each layer, so that it can be read and edited.
---@param plan vea.Plan
---@return string
function M.encode(plan)
    local heading = options.merge(plan)
    heading.layers = nil
    return json.encode_with_list(heading, "layers", plan.layers)
end

return M
