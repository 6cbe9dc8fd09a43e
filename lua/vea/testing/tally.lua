--- How `vea test` reports: a line a file, then skips and failures, then `N passed, N failed, N skipped`.

local files = require "vea.base.files"
local options = require "vea.base.options"

---@class vea.Outcomes
---@field passed integer
---@field skips string[] the reason of each
---@field failures string[] the report of each

local M = { nothing_ran = false }

---@param failure table
---@return string
local function report_of(failure)
    local message = failure.message
    message = type(message) == "string" and message or require("pl.pretty").write(message)
    local lines = { failure.name, message }
    if failure.isError and failure.trace and failure.trace.traceback then
        lines[3] = failure.trace.traceback:match("^%s*(.-)%s*$")
    end
    return table.concat(lines, "\n")
end

---@param handler table
---@return vea.Outcomes
local function outcomes_of(handler)
    local outcomes = { passed = handler.successesCount, skips = {}, failures = {} }
    for index, skip in ipairs(handler.pendings) do
        outcomes.skips[index] = tostring(skip.message or skip.name):gsub("^[^\n]-:%d+: ", "")
    end
    for _, failures in ipairs { handler.failures, handler.errors } do
        for _, failure in ipairs(failures) do
            table.insert(outcomes.failures, report_of(failure))
        end
    end
    return outcomes
end

--- Prints the end of the report.
---@param outcomes vea.Outcomes
function M.summarize(outcomes)
    local counts = {}
    for _, reason in ipairs(outcomes.skips) do
        counts[reason] = (counts[reason] or 0) + 1
    end
    for _, reason in ipairs(options.names(counts)) do
        print(("skipped %d: %s"):format(counts[reason], reason))
    end
    for _, report in ipairs(outcomes.failures) do
        print("\nFAILED: " .. report)
    end
    M.nothing_ran = outcomes.passed + #outcomes.failures + #outcomes.skips == 0
    print(("\n%d passed, %d failed, %d skipped"):format(outcomes.passed, #outcomes.failures, #outcomes.skips))
end

--- A busted output handler. With `-Xoutput PATH`, the outcomes go to that file in place of a summary.
---@param settings table
---@return table
function M.handler(settings)
    local busted = require "busted"
    local handler = require "busted.outputHandlers.base"()
    local marks, path = { success = ".", pending = "s" }, settings.arguments[1]
    local function on(event, action)
        busted.subscribe(event, function(...)
            action(...)
            io.flush()
            return nil, true
        end)
    end
    on({ "file", "start" }, function(file)
        io.write(file.name, " ")
    end)
    on({ "test", "start" }, require("vea.base.invocation").forget) -- or a sweep would depend on earlier tests
    on({ "test", "end" }, function(_, _, status)
        io.write(marks[status] or "F")
    end)
    on({ "file", "end" }, function(file)
        io.write((" %.1f s\n"):format(file.duration or 0))
    end)
    on({ "suite", "end" }, function()
        if path then
            files.write_atomic(path, require("string.buffer").encode(outcomes_of(handler)))
        else
            M.summarize(outcomes_of(handler))
        end
    end)
    return handler
end

return M
