--- A report as one HTML page, which loads nothing and has no script.

local budgets = require "vea.explain.budget"
local cache_bits = require "vea.report.cache_bits"
local coverage = require "vea.report.coverage"
local fields = require "vea.attention.fields"
local heatmap = require("vea.pictures.heatmap").heatmap
local html = require "vea.report.html"
local json = require "vea.base.json"
local kernels = require "vea.user_kernels.load"
local layers = require "vea.report.page_layers"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local recordings = require "vea.report.recording"
local resources = require "vea.base.resources"
local settings = require "vea.report.settings"
local severity = require("vea.compare.stretches").severity
local variants = require "vea.attention.variants"
local version = require "vea.base.version"
local words = require "vea.report.words"

local tags = html.tags

local M = {}

local OPENING = [[
<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
]]

local ROW_NAMES = { unexplained = "Unexplained", total = "Total" }

--- A bar of `value` on a scale that ends at `longest`, with a mark at `limit` if that is given.
---@param value number
---@param longest number
---@param class string
---@param limit? number
---@return vea.Markup
local function bar(value, longest, class, limit)
    local function share(size)
        return ("%.1f%%"):format(
            size >= longest and size > 0 and 100 or size > 0 and 100 * size / longest or 0
        )
    end
    return tags.td {
        class = "track",
        tags.div {
            tags.i { class = class, style = "width:" .. share(severity(value)) },
            limit and tags.b { style = "left:" .. share(limit) },
        },
    }
end

---@param id string
---@param title string
---@param lead string
---@param content any
---@return vea.Markup
local function section(id, title, lead, content)
    return tags.section { id = id, tags.h2(title), tags.p { class = "lead", lead }, content }
end

---@param report vea.Report
---@return string
local function subject(report)
    return report._recording.metadata.model or report.path and paths.base_name(report.path) or "these layers"
end

---@param report vea.Report
---@return vea.Markup
local function answer(report)
    local steps = {}
    for index, step in ipairs(words.steps(report)) do
        steps[index] = { tags.p(step.words), html.code { step.code, "    output = model(tokens)" } }
    end
    return tags.section {
        class = "answer " .. (report.safe and "good" or report.unsafe[1] and "bad" or "warn"),
        tags.h2 { id = "verdict", words.headline(report) },
        tags.p { class = "reason", words.reason(report) },
        tags.p { words.precision(report) },
        steps,
    }
end

---@param report vea.Report
---@return vea.Markup
local function settings_table(report)
    local rows = {}
    local all = { unpack(report.settings) }
    for _, plain in ipairs(report.plain) do
        all[#all + 1] = plain
    end
    for index, setting in ipairs(all) do
        local class = #setting.unsafe == 0 and "good" or "bad"
        local note = index == 1 and "judged here"
            or setting == report.best and "best"
            or not setting.variant and "for comparison"
        rows[index] = tags.tr {
            tags.td { tags.code(setting.name), note and tags.span { class = "tag", note } },
            tags.td { class = "number", words.percent(setting.rel_l1) },
            tags.td { class = "number", words.percent(setting.worst) },
            bar(setting.worst, 2 * report.bound, class, report.bound),
            tags.td {
                title = table.concat(setting.unsafe, ", "),
                tags.span { class = "tag " .. class, words.verdict(setting) },
            },
        }
    end
    local header = tags.tr {
        tags.th "Setting",
        tags.th { class = "number", "Mean layer" },
        tags.th { class = "number", "Worst head" },
        tags.th "",
        tags.th("Bound of " .. words.bound(report)),
    }
    return tags.div { class = "scroll", tags.table { class = "list", tags.thead(header), tags.tbody(rows) } }
end

---@param finding vea.Finding
---@return table
local function finding_words(finding)
    return { tags.span { class = "tag warn", finding.code }, finding.message }
end

---@param budget vea.Budget
---@return vea.Markup
local function budget_table(budget)
    local longest = math.max(severity(budget.total.rel_l1), severity(budget[budget.largest].rel_l1))
    local rows = {}
    for index, stage in ipairs(budgets.rows(budget)) do
        rows[index] = tags.tr {
            class = stage == "total" and "total",
            tags.td(budget.labels[stage] or ROW_NAMES[stage] or stage),
            tags.td { class = "number", words.percent(budget[stage].rel_l1) },
            bar(budget[stage].rel_l1, longest, stage == budget.largest and "largest" or "plain"),
        }
    end
    return tags.table { class = "budget", tags.tbody(rows) }
end

--- The lines that bring a head's run into the REPL.
---@param report vea.Report
---@param head vea.HeadReport
---@return vea.Markup?
local function repl_lines(report, head)
    if not report.path then
        return nil
    end
    local has_others = report._recording.call_count + #report._recording.flagged > 1
    local reading = options.merge(report._reading, { only = has_others and head.call or nil })
    local setting = report.settings[1]
    local judged = options.merge(setting.options, { variant = setting.variant })
    local path = json.encode(report.path)
    local rows = head.by_rows and (", rows = { %d, %d }"):format(unpack(head.worst_rows.rows)) or ""
    local lines = {
        ("problem = vea.load_problems(%s, %s)[1].problem"):format(path, settings.as_lua(reading)),
        ("run = vea.attention(problem, %s)"):format(settings.as_lua(judged)),
        ("run:error_budget { batch = %d, head = %d%s }"):format(head.batch, head.head, rows),
    }
    if kernels.language(assert(setting.word)) then
        table.insert(lines, 1, ("vea.kernel(%s)"):format(json.encode(setting.word)))
    elseif
        variants.find(setting.variant).kind == "recipe" and not setting.variant:find(setting.word, 1, true)
    then
        table.insert(lines, 1, "vea.recipe " .. variants.find(setting.variant).summary)
    end
    return tags.details { tags.summary "Open it in the REPL", html.code(lines) }
end

---@param report vea.Report
---@param head vea.HeadReport
---@param rank integer
---@return vea.Markup
local function card(report, head, rank)
    local findings = {}
    for index, finding in ipairs(head.findings) do
        findings[index] = tags.p(finding_words(finding))
    end
    local picture = heatmap(head.difference, {
        title = "Output minus FP64",
        x_label = "channel",
        y_label = head.rows[1] > 0 and "row after " .. head.rows[1] or "row",
        width = 520,
        height = 230,
    })
    local class, rows = head.safe and "good" or "bad", head.worst_rows
    local where = words.rows(rows, rows.call --[[@as string]], head.layer)
    return tags.article {
        id = layers.card_id(rank),
        tags.h3 {
            ("%s, %s"):format(head.layer, words.head(head)),
            tags.span { class = head.by_rows and "tag" or "tag " .. class, words.percent(head.rel_l1) },
            head.by_rows
                and tags.span { class = "tag bad", ("%s in %s"):format(words.percent(rows.rel_l1), where) },
            not head.by_rows
                and head.call ~= head.layer
                and tags.span { class = "tag", "below: the call " .. head.call },
        },
        tags.div { class = "pair", budget_table(head.budget), tags.figure(html.trusted(picture:svg())) },
        head.budget.note and tags.p("Note: " .. head.budget.note .. "."),
        tags.p(head.budget.advice),
        findings,
        repl_lines(report, head),
    }
end

--- A table of things to say about layers; nil if there is nothing.
---@param entries { [1]: string, [2]: any }[]
---@return vea.Markup?
local function remarks(entries)
    local rows = {}
    for index, entry in ipairs(entries) do
        rows[index] = tags.tr { tags.th { scope = "row", entry[1] }, tags.td { entry[2] } }
    end
    return rows[1] and tags.table { class = "list remarks", tags.tbody(rows) }
end

---@param report vea.Report
---@return vea.Markup?
local function plan_table(report)
    local rows = {}
    for index, group in ipairs(words.plan_groups(report.plan)) do
        local labels = {}
        for at, name in ipairs(group.layers) do
            labels[at] = recordings.label(report._recording, name)
        end
        rows[index] =
            { group.name, #labels == #report.plan.layers and "every layer" or table.concat(labels, ", ") }
    end
    return remarks(rows)
end

---@param report vea.Report
---@return vea.Markup?
local function cache_section(report)
    local function row(tag, cells)
        local parts = {}
        for index, cell in ipairs(cells) do
            parts[index] = tag { class = index > 1 and "number", cell }
        end
        return tags.tr(parts)
    end
    local rows = {}
    for index, cells in ipairs(cache_bits.rows(report.cache)) do
        rows[index] = row(tags.td, cells)
    end
    local bound = words.percent(cache_bits.bound)
    local lead = ("As vea_torch.Cache chooses: the fewest that keep the last rows within %s."):format(bound)
    local list = tags.table { class = "list", tags.thead(row(tags.th, cache_bits.header)), tags.tbody(rows) }
    return rows[1] and section("cache", "Bits for a KV cache", lead, list)
end

---@param report vea.Report
---@return table
local function findings_sections(report)
    local found, unjudged, unseen = {}, {}, {}
    for index, sentence in ipairs(report.not_seen) do
        unseen[index] = tags.li(sentence)
    end
    for _, layer in ipairs(report.layers) do
        for _, finding in ipairs(layer.findings) do
            local call = finding.call ~= layer.name and (", in " .. finding.call) or ""
            found[#found + 1] =
                { recordings.label(report._recording, layer.name) .. call, finding_words(finding) }
        end
    end
    for index, call in ipairs(report.unjudged) do
        unjudged[index] = { call.name, call.reason }
    end
    local lead = found[1] and "Known hazards, each at its worst place. On other inputs they may cost more."
        or "No layer shows a known hazard, such as an overflow, lost probabilities or coarse scores."
    return {
        section("findings", "Findings", lead, remarks(found)),
        unjudged[1]
            and section("unjudged", "Not judged", "Nothing is known of these calls.", remarks(unjudged)),
        section(
            "unseen",
            "What was not seen",
            coverage.seen(report) or "The verdict holds for the recorded calls.",
            tags.ul(unseen)
        ),
    }
end

---@param report vea.Report
---@return vea.Markup
local function about(report)
    local recording, rows = report._recording, {}
    local first = recording.layers[1].calls[1]
    local function add(name, value)
        rows[#rows + 1] = value and { name, value }
    end
    add("File", report.path)
    add("Text", recording.metadata.text)
    add("Calls", recording.call_count)
    add("First call", fields.describe(first.problem))
    add("Made by", ("vea %s, %s"):format(version.version, words.method(report)))
    local lead = "An error is rel-L1: the summed distance of a head's output from FP64 attention on the same"
        .. " tensors, over the summed size of that output. N(0,1) data gives about 4%. The verdict holds for"
        .. " the recorded inputs, so record ones like those you serve, and confirm it on your own task."
    return section("about", "About these figures", lead, remarks(rows))
end

--- The text of the page.
---@param report vea.Report
---@return string
function M.write(report)
    local cards = {}
    for rank, head in ipairs(report.worst_heads) do
        cards[rank] = card(report, head, rank)
    end
    local main = tags.main {
        tags.header {
            tags.p { class = "brand", "vea report" },
            tags.h1 { "Is low-bit attention safe for ", tags.em(subject(report)), "?" },
        },
        answer(report),
        section("layers", "Error by layer and head", "With " .. words.setting(report.settings[1]) .. ".", {
            #report.layers > 1 and layers.chart(report),
            layers.table(report),
        }),
        section("plan", "The plan", "Each layer's cheapest safe setting.", plan_table(report)),
        section(
            "settings",
            "Settings that meet the bound",
            "A setting meets the bound if every head does, in every call and every run of rows.",
            settings_table(report)
        ),
        section(
            "heads",
            "The worst heads",
            "Each bar is the error of one stage alone, with all others in FP64. Errors partly cancel, so"
                .. " they do not add up to the total.",
            cards
        ),
        cache_section(report),
        findings_sections(report),
        about(report),
    }
    local style = tags.style(html.trusted(assert(resources.read("lua/vea/report/page.css"))))
    local title = tags.title(("%s: %s"):format(subject(report), words.headline(report)))
    return ("%s%s</head>\n%s</html>\n"):format(
        OPENING,
        html.render { title, style },
        html.render(tags.body(main))
    )
end

return M
