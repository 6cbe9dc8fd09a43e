--- The result of `vea check` as text.

local cases = require "vea.check.cases"
local options = require "vea.base.options"
local text = require "vea.base.text"
local verdicts = require "vea.check.verdicts"

local M = {}

local MOST_LISTED = 3

---@param check vea.Check
---@return string
local function tally(check)
    local columns, rows = {}, {}
    for _, verdict in ipairs(verdicts.names) do
        columns[#columns + 1] = (check.counts[verdict] > 0 or verdict == "passed") and verdict or nil
    end
    for _, group in ipairs(cases.groups) do
        local row = { group } ---@type any[]
        local counts = {}
        for _, result in ipairs(check.cases) do
            if result.group == group then
                counts[result.verdict] = (counts[result.verdict] or 0) + 1
            end
        end
        for index, verdict in ipairs(columns) do
            row[index + 1] = counts[verdict] or 0
        end
        rows[#rows + 1] = next(counts) and row or nil
    end
    return text.table(rows, { header = { "group", unpack(columns) }, indent = "  " })
end

---@param check vea.Check
---@param lines string[]
local function add_limits(check, lines)
    local by_finding = {}
    for _, result in ipairs(check.cases) do
        if result.finding then
            by_finding[result.finding] = (by_finding[result.finding] or "") .. "\n    " .. result.name
        end
    end
    lines[#lines + 1] = next(by_finding)
            and "\nKnown limits of this arithmetic, as run:diagnose() names them:"
        or nil
    for _, finding in ipairs(options.names(by_finding)) do
        lines[#lines + 1] = "  " .. finding .. by_finding[finding]
    end
end

--- The hard cases that a kernel with no model misses.
---@param check vea.Check
---@param lines string[]
local function add_weaknesses(check, lines)
    lines[#lines + 1] = check.counts.weakness > 0
            and "\nWeaknesses on hard inputs, which do not fail the check:"
        or nil
    for _, result in ipairs(check.cases) do
        lines[#lines + 1] = result.verdict == "weakness"
                and ("  %s: %s"):format(result.name, result.message:match("^[^\n]*"))
            or nil
    end
end

--- The cases that the kernel does not take, by the reason.
---@param check vea.Check
---@param lines string[]
local function add_untested(check, lines)
    local reasons = {}
    for _, result in ipairs(check.cases) do
        if result.verdict == "unsupported" and result.message then
            local reason = result.message:match("^[^\n]*")
            reasons[reason] = reasons[reason] or {}
            table.insert(reasons[reason], result.name)
        end
    end
    lines[#lines + 1] = next(reasons) and "\nNot tested:" or nil
    for _, reason in ipairs(options.names(reasons)) do
        local names = reasons[reason]
        lines[#lines + 1] = ("  %s: %s, such as %s"):format(reason, text.counted(#names, "case"), names[1])
    end
end

--- The first few failures of each kind, and every fault and hang.
---@param check vea.Check
---@param lines string[]
local function add_failures(check, lines)
    local listed, more = {}, 0
    lines[#lines + 1] = "\nFailures:"
    for _, result in ipairs(verdicts.failures(check.cases)) do
        local verdict = result.verdict
        listed[verdict] = (listed[verdict] or 0) + 1
        if verdict == "fault" or verdict == "hang" or listed[verdict] <= MOST_LISTED then
            lines[#lines + 1] = ("  %s in %s: %s"):format(verdict, result.group, result.name)
            lines[#lines + 1] = "    " .. result.message:match("^[^\n]*")
        else
            more = more + 1
        end
    end
    lines[#lines + 1] = more > 0 and ("  and %d more wrong"):format(more) or nil
end

---@param failure vea.CheckResult
---@param lines string[]
local function add_smallest(failure, lines)
    lines[#lines + 1] = ("\nThe smallest failure found (%s): %s"):format(failure.verdict, failure.name)
    lines[#lines + 1] = "  " .. failure.message:gsub("\n", "\n  ")
    lines[#lines + 1] = failure.when and "  it fails " .. failure.when or nil
    lines[#lines + 1] = failure.cause and "  likely cause: " .. failure.cause or nil
    lines[#lines + 1] = failure.verdict == "raised"
            and "  if a Python function is not meant to take this, let it raise NotImplementedError"
        or nil
    lines[#lines + 1] = failure.checkpoint and "  first wrong checkpoint: " .. failure.checkpoint or nil
    if failure.is_model_saved then
        lines[#lines + 1] = ("  saved as %s, with the model's output, since the kernel gave none"):format(
            failure.path
        )
    elseif failure.path then
        lines[#lines + 1] = ("  saved as %s, for `vea replay` and vea.load_run"):format(failure.path)
    elseif failure.unsaved then
        lines[#lines + 1] = "  not saved: " .. failure.unsaved
    end
end

--- The whole report. Its first line gives the verdict.
---@param check vea.Check
---@return string
function M.text(check)
    local counts, failed = check.counts, #verdicts.failures(check.cases)
    local verdict = check.ok and ("passed, %d cases"):format(counts.passed + counts.limit + counts.weakness)
        or failed > 0 and ("FAILED %d of %d cases"):format(failed, #check.cases)
        or "inconclusive"
    local place = check.cases[1] and " on " .. check.place or ""
    local lines = { ("check of %s%s: %s"):format(check.variant, place, verdict) }
    lines[#lines + 1] = check.reason and ("Too little was checked: %s."):format(check.reason)
    lines[#lines + 1] = check.cases[1] and tally(check)
    add_limits(check, lines)
    add_weaknesses(check, lines)
    add_untested(check, lines)
    if check.failure then
        add_failures(check, lines)
        add_smallest(check.failure, lines)
    end
    lines[#lines + 1] = check.notes[1] and "\n" .. table.concat(check.notes, "\n")
    return (table.concat(lines, "\n"):gsub("[^\n]+", text.printable))
end

return M
