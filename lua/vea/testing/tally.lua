--- How `vea test` reports: a line a file, then skips and failures, then `N passed, N failed, N skipped`.

local options = require "vea.base.options"

local M = { nothing_ran = false }

---@param outcomes table[]
local function print_skips(outcomes)
    local counts = {}
    for _, outcome in ipairs(outcomes) do
        local reason = tostring(outcome.message or outcome.name):gsub("^[^\n]-:%d+: ", "")
        counts[reason] = (counts[reason] or 0) + 1
    end
    for _, reason in ipairs(options.names(counts)) do
        print(("skipped %d: %s"):format(counts[reason], reason))
    end
end

---@param outcomes table[]
local function print_failures(outcomes)
    for _, outcome in ipairs(outcomes) do
        local message = outcome.message
        print(("\nFAILED: %s"):format(outcome.name))
        print(type(message) == "string" and message or require("pl.pretty").write(message))
        if outcome.isError and outcome.trace and outcome.trace.traceback then
            print((outcome.trace.traceback:gsub("^%s+", ""):gsub("%s+$", "")))
        end
    end
end

--- A busted output handler.
---@return table
function M.handler()
    local busted = require "busted"
    local handler = require "busted.outputHandlers.base"()
    local marks = { success = ".", pending = "s" }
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
        local passed, failed = handler.successesCount, #handler.failures + #handler.errors
        print_skips(handler.pendings)
        print_failures(handler.failures)
        print_failures(handler.errors)
        M.nothing_ran = passed + failed + handler.pendingsCount == 0
        print(("\n%d passed, %d failed, %d skipped"):format(passed, failed, handler.pendingsCount))
    end)
    return handler
end

return M
