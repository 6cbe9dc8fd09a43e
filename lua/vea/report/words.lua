--- What a report says, in the sentences that the terminal and the page share.

local plans = require "vea.report.plan"
local precision = require "vea.attention.precision"
local recordings = require "vea.report.recording"
local json = require "vea.base.json"
local settings = require "vea.report.settings"
local stretches = require "vea.compare.stretches"
local text = require "vea.base.text"
local variants = require "vea.attention.variants"

local M = {}

local MOST_NAMES = 6
local NOTABLE_SHARE = 0.01

---@param value number
---@return string
function M.percent(value)
    if value ~= value or value == math.huge then
        return "non-finite"
    end
    local format = value >= 1 and "%.0f%%" or value >= 0.001 and "%.1f%%" or value == 0 and "0%%" or "<0.1%%"
    return value >= 10 and ">999%" or format:format(100 * value)
end

--- Joins neighbours that differ only in their first number, by one: "layers.[4-11].attention".
---@param names string[]
---@return string[] joined, integer[] counts of the names in each
local function join_ranges(names)
    local joined, counts, first, last = {}, {}, nil, nil
    for _, name in ipairs(names) do
        local before, number, after = name:match("^(.-%.)(%d+)(.*)$")
        if number and last and name == ("%s%d%s"):format(last.before, last.number + 1, last.after) then
            joined[#joined], counts[#counts] =
                ("%s[%s-%s]%s"):format(before, first, number, after), counts[#counts] + 1
        else
            joined[#joined + 1], counts[#counts + 1], first = name, 1, number
        end
        last = number and { before = before, number = tonumber(number), after = after }
    end
    return joined, counts
end

--- A few names in full. More are joined into ranges, and then cut short.
---@param names string[]
---@return string
function M.some(names)
    if #names <= MOST_NAMES then
        return table.concat(names, ", ")
    end
    local joined, counts = join_ranges(names)
    local rest = 0
    for index = MOST_NAMES + 1, #counts do
        rest = rest + counts[index]
    end
    return table.concat(joined, ", ", 1, math.min(#joined, MOST_NAMES))
        .. (rest > 0 and (" and %d more"):format(rest) or "")
end

--- The same for layers, by the paths of their modules where those are known.
---@param report vea.Report
---@param names string[]
---@return string
function M.layers(report, names)
    local labels = {}
    for index, name in ipairs(names) do
        labels[index] = recordings.label(report._recording, name)
    end
    return M.some(labels)
end

--- Such as "rows 0 to 63", or "layers.3.step.7" for a call of one row.
---@param stretch vea.CallStretch
---@param call string the name of its call
---@param layer string
---@return string
function M.rows(stretch, call, layer)
    if stretch.steps then
        return ("%d steps around %s"):format(stretch.steps, call)
    end
    local rows = stretches.describe(stretch.rows)
    return call == layer and rows or ("%s of %s"):format(rows, call)
end

--- The bound, in all its digits.
---@param report vea.Report
---@return string
function M.bound(report)
    return ("%g%%"):format(100 * report.bound)
end

--- Such as "head 3", or "batch 1, head 3" past the first batch entry.
---@param place { batch: integer, head: integer }
---@return string
function M.head(place)
    return ("%shead %d"):format(place.batch > 0 and ("batch %d, "):format(place.batch) or "", place.head)
end

--- A setting's name, as part of a sentence.
---@param setting vea.Setting
---@return string
function M.setting(setting)
    return next(setting.options) and (setting.name:gsub(", (.*)", " (%1)")) or setting.name .. "'s defaults"
end

--- Whether a setting meets the bound.
---@param setting vea.SettingReport
---@return string
function M.verdict(setting)
    return #setting.unsafe == 0 and "met" or "missed in " .. text.counted(#setting.unsafe, "layer")
end

--- The answer in a few words.
---@param report vea.Report
---@return string
function M.headline(report)
    local layers = text.counted(#report.layers, "layer")
    local rest = report.unjudged[1] and ("; %d more could not be judged"):format(#report.unjudged)
    local unseen = report._recording.unseen[1] and "; other attention was not seen" or ""
    if #report.unsafe > 0 then
        return ("Not safe in %d of %s%s"):format(#report.unsafe, layers, rest or "")
    elseif rest then
        return "Within the bound in " .. layers .. rest
    end
    return #report.layers == 1 and "Safe in the one recorded layer" .. unseen
        or ("Safe in all %d recorded layers%s"):format(#report.layers, unseen)
end

--- The figure behind the answer.
---@param report vea.Report
---@return string
function M.reason(report)
    local worst = report.worst_heads[1]
    local function off_by(value)
        local size = M.percent(value)
        return size == "non-finite" and "its error is not finite" or size .. " from FP64"
    end
    local opening = ("With %s, the worst head is %s, %s"):format(
        M.setting(report.settings[1]),
        worst.layer,
        M.head(worst)
    )
    if not worst.by_rows then
        return ("%s: %s. The bound is %s."):format(opening, off_by(worst.rel_l1), M.bound(report))
    end
    local rows = worst.worst_rows
    return ("%s: %s in %s, though %s in all. The bound is %s, and %s for so few rows."):format(
        opening,
        off_by(rows.rel_l1),
        M.rows(rows, rows.call --[[@as string]], worst.layer),
        M.percent(worst.rel_l1),
        M.bound(report),
        M.percent(rows.allowance * report.bound)
    )
end

--- Which precision the judged setting's work had, on average over the layers; nil if it does not say.
---@param report vea.Report
---@return string?
function M.precision(report)
    local mean, in_fp32 = { int8 = 0, qk16 = 0, full = 0 }, {}
    for _, layer in ipairs(report.layers) do
        if not layer.precision then
            return nil
        end
        for name, share in pairs(layer.precision) do
            mean[name] = mean[name] + share / #report.layers
        end
        in_fp32[#in_fp32 + 1] = layer.precision.full > NOTABLE_SHARE and layer.name or nil
    end
    local slow = in_fp32[1] and " FP32 is slow, and is needed in " .. M.layers(report, in_fp32) .. "." or ""
    return ("Precision: %s.%s"):format(precision.describe(mean), slow)
end

--- What computed the figures, and for which rows.
---@param report vea.Report
---@return string
function M.method(report)
    local rows = report.last_rows
        and (", on the last %s of each call"):format(text.counted(report.last_rows, "row"))
    local is_model = variants.find(report.settings[1].variant).handle
    return "computed on "
        .. (report.gpu and report.gpu.name or is_model and "the CPU model" or "the CPU")
        .. (rows or "")
end

--- A plan's settings, each with its layers, in the order of their first layers.
---@param plan vea.Plan
---@return { name: string, layers: string[] }[]
function M.plan_groups(plan)
    local groups, by_name = {}, {}
    for _, entry in ipairs(plan.layers) do
        local name = entry.variant == plans.pytorch and "PyTorch"
            or settings.short_name(entry.variant, entry.options)
        by_name[name] = by_name[name] or { name = name, layers = {} }
        groups[#groups + 1] = not by_name[name].layers[1] and by_name[name] or nil
        table.insert(by_name[name].layers, entry.name)
    end
    return groups
end

--- The ways to use the result, the best first.
---@param report vea.Report
---@return { words: string, code: string }[]
function M.steps(report)
    local judged, best, steps = report.settings[1], report.best, {}
    local function offer(words, setting)
        local skip = {}
        for index, name in ipairs(setting.skip) do
            skip[index] = recordings.address(report._recording, name)
        end
        steps[#steps + 1] = { words = words, code = settings.as_python(setting, skip) }
    end
    if report._plan_path or not report.safe and M.plan_groups(report.plan)[2] then
        local path = report._plan_path or "plan.json"
        local words = "The plan gives each layer its cheapest safe setting%s:"
        steps[1] = {
            words = words:format(report._plan_path and "" or ", and --plan plan.json writes it"),
            code = ("with vea_torch.swap(plan=%s):"):format(json.encode(path)),
        }
    end
    if best ~= judged then
        local outcome = #best.skip == 0 and "every layer meets the bound"
            or ("only %s must stay with PyTorch"):format(text.counted(#best.skip, "layer"))
        offer(("With %s, %s:"):format(M.setting(best), outcome), best)
    end
    if #judged.unsafe < #report.layers then
        local opening = #steps > 0 and "Or keep the setting, and leave " or "Leave "
        local layers = text.counted(#judged.skip, "layer")
        local whole = #steps > 0 and "Or use one setting for all layers:" or "To use it in PyTorch:"
        offer(#judged.skip == 0 and whole or opening .. layers .. " to PyTorch:", judged)
    elseif #steps == 0 then
        offer("No setting brings a layer within the bound, so all of them stay with PyTorch:", judged)
    end
    return steps
end

return M
