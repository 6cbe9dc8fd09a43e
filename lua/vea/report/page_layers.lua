--- The page's error by layer and head: a chart, and a table of coloured cells.

local chart = require("vea.pictures.chart").chart
local colors = require "vea.pictures.colors"
local html = require "vea.report.html"
local options = require "vea.base.options"
local severity = require("vea.compare.stretches").severity
local words = require "vea.report.words"

local tags = html.tags

local M = {}

--- The colour jumps at the bound, so that no head over it can pass for one under it.
local WITHIN, OVER = { 0xf7fafc, 0xe4eef6, 0xb4d2e8, 0x6ea8d4 }, { 0xd9480f, 0xa31629, 0x4d0a1e }
local KEY = " % from FP64. A framed head has a card below, and a star marks one that is over the bound in"
    .. " some rows. Under bf16 and f16 is the worst head of plain attention in that dtype."
local DARKEST_AT = 4 -- times the bound
local MOST_HEADS_WITH_FIGURES = 24

---@param rel_l1 number
---@param bound number
---@return string
local function cell_style(rel_l1, bound)
    local share = severity(rel_l1) / bound
    if share <= 1 then
        return ("background:#%06x"):format(colors.along(WITHIN, share))
    end
    return ("background:#%06x;color:#fff"):format(colors.along(OVER, math.log(share, DARKEST_AT)))
end

--- What a head's colour stands for: its error, unless a run of its rows puts it over the bound.
---@param found vea.HeadError
---@param bound number
---@return number
local function shown(found, bound)
    return (found.safe or severity(found.rel_l1) > bound) and severity(found.rel_l1) or found.score
end

--- Each head's worst batch entry.
---@param layer vea.LayerReport
---@param bound number
---@return vea.HeadError[]
local function worst_by_head(layer, bound)
    local heads = {}
    for _, found in ipairs(layer.heads) do
        local known = heads[found.head + 1]
        heads[found.head + 1] = known and shown(known, bound) >= shown(found, bound) and known or found
    end
    return heads
end

--- Names such as "model.decoder.layers.3.attention" differ only in the middle, which is all that fits. Where
--- every name is the same text around its own number, this gives "layers.3" and 3; otherwise the names twice.
---@param report vea.Report
---@return string[] labels, (string|number)[] places along the chart
local function short_names(report)
    local names, labels, numbers, frames = {}, {}, {}, {}
    for index, layer in ipairs(report.layers) do
        local before, label, number, after = layer.name:match("^(%D-)([%a_]*%.?(%d+))(.*)$")
        names[index], labels[index], numbers[index] = layer.name, label, tonumber(number or "")
        frames[label and before .. label:gsub("%d", "") .. "0" .. after or layer.name] = true
    end
    if #options.names(frames) == 1 and #numbers == #names then
        return labels, numbers
    end
    return names, names
end

--- The id of a worst head's card.
---@param rank integer
---@return string
function M.card_id(rank)
    return "worst-" .. rank
end

---@param report vea.Report
---@param layer vea.LayerReport
---@param found vea.HeadError
---@return vea.Markup
local function cell(report, layer, found)
    local size, rows = words.percent(found.rel_l1), found.worst_rows
    local by_rows = not found.safe and found.rel_l1 <= report.bound
    local content = tags.span { size == "non-finite" and "∞" or (size:gsub("%%", "")), by_rows and "*" }
    for rank, head in ipairs(report.worst_heads) do
        if head.layer == layer.name and head.head == found.head and head.batch == found.batch then
            content = tags.a { href = "#" .. M.card_id(rank), content }
        end
    end
    local where = words.rows(rows, layer.calls[rows.call], layer.name)
    local tip = ("%s, %s: %s; %s in %s"):format(
        layer.name,
        words.head(found),
        size,
        words.percent(rows.rel_l1),
        where
    )
    return tags.td {
        class = "cell",
        style = cell_style(shown(found, report.bound), report.bound),
        title = tip,
        content,
    }
end

---@param layer vea.LayerReport
---@return table
local function notes(layer)
    local list = {}
    if not layer.safe then
        local tip = layer.met_by[1] and "Met by: " .. table.concat(layer.met_by, "; ")
            or "No setting meets it."
        list[1] = tags.span { class = "tag bad", title = tip, "over the bound" }
    end
    for _, finding in ipairs(layer.findings) do
        list[#list + 1] =
            tags.a { class = "tag warn", href = "#findings", title = finding.message, finding.code }
    end
    return list
end

---@param report vea.Report
---@return vea.Markup
local function legend(report)
    local swatches = {}
    for index, share in ipairs { 0, 0.25, 0.5, 0.75, 1, 1.25, 2, DARKEST_AT } do
        local label = ("%.3g"):format(100 * share * report.bound)
        swatches[index] =
            tags.span { class = "swatch", style = cell_style(share * report.bound, report.bound), label }
    end
    return tags.p {
        class = "legend",
        swatches,
        KEY,
    }
end

--- A row for each layer, and a column for each head.
---@param report vea.Report
---@return table
function M.table(report)
    local by_layer, head_count, labels = {}, 0, short_names(report)
    for index, layer in ipairs(report.layers) do
        by_layer[index] = worst_by_head(layer, report.bound)
        head_count = math.max(head_count, #by_layer[index])
    end
    local is_dense, numbers, rows = head_count > MOST_HEADS_WITH_FIGURES, {}, {}
    for head = 0, head_count - 1, is_dense and 4 or 1 do
        numbers[#numbers + 1] =
            tags.th { class = "head", colspan = is_dense and math.min(4, head_count - head), head }
    end
    for index, layer in ipairs(report.layers) do
        local cells = {}
        for head = 1, head_count do
            cells[head] = by_layer[index][head] and cell(report, layer, by_layer[index][head]) or tags.td ""
        end
        rows[index] = tags.tr {
            tags.th { class = "name", scope = "row", title = layer.module or layer.name, labels[index] },
            cells,
            tags.td { class = "number", words.percent(layer.rel_l1) },
            tags.td { class = "number plain", words.percent(layer.plain.bf16) },
            tags.td { class = "number plain", words.percent(layer.plain.f16) },
            tags.td { class = "notes", notes(layer) },
        }
    end
    local titles = { tags.th { class = "number", "layer" } }
    for index, dtype in ipairs { "bf16", "f16" } do
        titles[index + 1] = tags.th { class = "number", title = "The worst head in plain " .. dtype, dtype }
    end
    local header = tags.tr { tags.th "head", numbers, titles, tags.th "" }
    local grid =
        tags.table { class = is_dense and "grid dense" or "grid", tags.thead(header), tags.tbody(rows) }
    return { tags.div { class = "scroll", grid }, legend(report) }
end

--- The worst head and the whole of each layer, against the bound.
---@param report vea.Report
---@return vea.Markup
function M.chart(report)
    local worst, whole, largest = {}, {}, 0
    for index, layer in ipairs(report.layers) do
        worst[index], whole[index] = 100 * layer.worst.rel_l1, 100 * layer.rel_l1
        largest = layer.worst.rel_l1 > largest and layer.worst.rel_l1 or largest
    end
    local _, x = short_names(report)
    local picture = chart {
        series = { { name = "worst head", x = x, y = worst }, { name = "whole layer", x = x, y = whole } },
        limit = 100 * report.bound,
        log_y = largest > DARKEST_AT * report.bound,
        x_label = "layer",
        y_label = "% from FP64",
        width = 980,
        height = 250,
    }
    return tags.figure(html.trusted(picture:svg()))
end

return M
