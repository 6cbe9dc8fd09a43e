--- A report's figures for other programs.

local budgets = require "vea.explain.budget"
local csv = require "vea.sweeps.csv"
local json = require "vea.base.json"
local options = require "vea.base.options"
local version = require "vea.base.version"

local M = {}

local FORMAT, FORMAT_VERSION = "vea-report", 1

--- Copies the named fields of each entry of a list, and those that `more` gives for it.
---@param list table[]
---@param names string separated by spaces
---@param more? fun(entry: table): table
---@return table[]
local function extract(list, names, more)
    local copies = {}
    for index, entry in ipairs(list) do
        copies[index] = more and more(entry) or {}
        for name in names:gmatch("%S+") do
            copies[index][name] = entry[name]
        end
    end
    return copies
end

---@param holder { findings: vea.Finding[] }
---@return table[]
local function findings_of(holder)
    return extract(holder.findings, "code message size call batch head rows rel_l1 key")
end

---@param report vea.Report
---@return string
function M.json(report)
    local of_layers = "name module model safe rel_l1 met_by plain precision"
    local layers = extract(report.layers, of_layers, function(layer)
        local heads = extract(layer.heads, "batch head rel_l1 safe", function(head)
            local rows = head.worst_rows
            return { worst_rows = options.merge(rows, { call = layer.calls[rows.call] }) }
        end)
        return { heads = heads, findings = findings_of(layer) }
    end)
    local settings = extract(report.settings, "name variant rel_l1 worst unsafe skip", function(setting)
        return { options = json.object(options.merge(setting.options)) }
    end)
    local heads = extract(report.worst_heads, "layer call batch head rel_l1 safe worst_rows", function(head)
        local budget = {}
        for _, stage in ipairs(budgets.rows(head.budget)) do
            budget[stage] = head.budget[stage].rel_l1
        end
        return { budget = budget, advice = head.budget.advice, findings = findings_of(head) }
    end)
    local whole = extract({ report }, "path bound last_rows safe unsafe skip unjudged not_seen plan cache")[1]
    return json.encode(options.merge(whole, {
        format = FORMAT,
        version = FORMAT_VERSION,
        vea = version.version,
        gpu = report.gpu and report.gpu.name,
        best = report.best.name,
        layers = layers,
        settings = settings,
        plain = extract(report.plain, "name rel_l1 worst unsafe"),
        worst_heads = heads,
    })) .. "\n"
end

--- A row for each head.
---@param report vea.Report
---@return string
function M.csv(report)
    local rows = {}
    for _, layer in ipairs(report.layers) do
        for _, head in ipairs(layer.heads) do
            rows[#rows + 1] = options.merge(head, { layer = layer.name })
        end
    end
    return csv.encode({ "layer", "batch", "head", "rel_l1", "safe" }, rows)
end

return M
