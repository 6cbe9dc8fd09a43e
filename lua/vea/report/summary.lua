--- A report for the terminal.

local cache_bits = require "vea.report.cache_bits"
local coverage = require "vea.report.coverage"
local text = require "vea.base.text"
local words = require "vea.report.words"

local M = {}

local MOST_UNJUDGED = 5

---@param findings vea.Finding[]
---@return string
local function codes(findings)
    local list = {}
    for index, finding in ipairs(findings) do
        list[index] = finding.code
    end
    return table.concat(list, ", ")
end

---@param report vea.Report
---@return string
local function heads(report)
    local rows = {}
    for index, head in ipairs(report.worst_heads) do
        local place = ("%s, %s"):format(head.layer, words.head(head))
        local stretch = head.worst_rows
        local where = head.by_rows
            and ("%s in %s"):format(
                words.percent(stretch.rel_l1),
                words.rows(stretch, stretch.call --[[@as string]], head.layer)
            )
        rows[index] =
            { place, words.percent(head.rel_l1), head.budget.largest, codes(head.findings), where or nil }
    end
    return text.table(
        rows,
        { header = { "worst heads", "rel_l1", "most from", "findings" }, align = "lrlll" }
    )
end

---@param report vea.Report
---@return string
local function settings(report)
    local rows = {}
    for _, list in ipairs { report.settings, report.plain } do
        for _, setting in ipairs(list) do
            rows[#rows + 1] = {
                setting.name,
                words.percent(setting.rel_l1),
                words.percent(setting.worst),
                words.verdict(setting),
            }
        end
    end
    return text.table(rows, { header = { "setting", "mean", "worst head", "bound" }, align = "lrrl" })
end

---@param report vea.Report
---@return string
local function plan(report)
    local rows = {}
    for index, group in ipairs(words.plan_groups(report.plan)) do
        rows[index] = { group.name, words.some(group.layers) }
    end
    return text.table(rows, { header = { "plan", "layers" }, align = "ll" })
end

---@param report vea.Report
---@return string?
local function remarks(report)
    local lines, layers_by_code, order = {}, {}, {}
    lines[1] = report.unsafe[1] and "Over the bound: " .. words.layers(report, report.unsafe)
    lines[#lines + 1] = words.precision(report)
    for _, layer in ipairs(report.layers) do
        for _, finding in ipairs(layer.findings) do
            order[#order + 1] = not layers_by_code[finding.code] and finding.code or nil
            layers_by_code[finding.code] = layers_by_code[finding.code] or {}
            table.insert(layers_by_code[finding.code], layer.name)
        end
    end
    for _, code in ipairs(order) do
        lines[#lines + 1] = ("Finding %s: %s"):format(code, words.layers(report, layers_by_code[code]))
    end
    for index, call in ipairs(report.unjudged) do
        if index > MOST_UNJUDGED then
            lines[#lines + 1] = ("Not judged: %d more"):format(#report.unjudged - MOST_UNJUDGED)
            break
        end
        lines[#lines + 1] = ("Not judged: %s: %s"):format(call.name, call.reason)
    end
    lines[#lines + 1] = coverage.seen(report)
    for _, sentence in ipairs(report.not_seen) do
        lines[#lines + 1] = "Not seen: " .. sentence
    end
    return lines[1] and table.concat(lines, "\n")
end

---@param report vea.Report
---@return string
function M.write(report)
    local opening = ("%s (%s)\n%s"):format(words.headline(report), words.method(report), words.reason(report))
    local parts = { opening, remarks(report) }
    parts[#parts + 1] = heads(report)
    parts[#parts + 1] = settings(report)
    parts[#parts + 1] = (report._plan_path or not report.safe) and plan(report) or nil
    parts[#parts + 1] = report.cache[1]
        and text.table(cache_bits.rows(report.cache), { header = cache_bits.header, align = "lrrrrr" })
    for _, step in ipairs(words.steps(report)) do
        parts[#parts + 1] = ("%s\n  %s"):format(step.words, step.code)
    end
    return table.concat(parts, "\n\n")
end

return M
