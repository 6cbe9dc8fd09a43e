--- The read-evaluate-print loop, on a terminal or a pipe.

local chunks = require "vea.shell.chunks"
local failure = require "vea.shell.failure"
local files = require "vea.base.files"
local help = require "vea.shell.help"
local interrupt = require "vea.base.interrupt"
local invocation = require "vea.base.invocation"
local pretty = require "vea.base.pretty"
local terminal = require "vea.base.terminal"

local M = {}

--- Sets up the globals. Call it before any of the user's code runs, so that Ctrl-C can stop that too.
function M.prepare()
    jit.off()
    jit.flush()
    _G.vea = require "vea"
    _G.help = help.help
end

---@param ... any
local function print_values(...)
    local count, shown = select("#", ...), { ... }
    if count == 0 then
        return
    end
    for index = 1, count do
        -- The module loads its names at first use, so as a table it would show only some.
        local is_module = rawequal(shown[index], package.loaded.vea)
        shown[index] = is_module and help.text() or pretty.show(shown[index])
    end
    _G._ = ...
    local on_one_line = table.concat(shown, "\t")
    print(on_one_line:find("\n") and table.concat(shown, "\n") or on_one_line)
end

--- Reports an error, and quotes the line that it names unless that is the one just typed.
---@param message string
---@param lines string[] all input so far
---@param first_line integer where the failing input began
local function report(message, lines, first_line)
    if not message:find("^[^\n]-:%d+: ") or message:find("^lua/vea/") then
        -- A call in tail position leaves no frame of the user's on the stack.
        message = ("stdin:%d: %s"):format(first_line, message)
    end
    local number = tonumber(message:match("^stdin:(%d+):"))
    if lines[number] and (number ~= first_line or first_line < #lines) then
        message = ("%s\n%5d | %s"):format(message, number, lines[number])
    end
    failure.report(message)
end

--- Runs a script or a -e string ahead of the prompt, and leaves its variables there however it ends.
---@param chunk function
---@param arguments string[]
function M.run_first(chunk, arguments)
    local exit, left = os.exit, {}
    rawset(os, "exit", function()
        error(left)
    end)
    local ok, message = interrupt.protect(function()
        chunk(unpack(arguments))
    end, function(caught)
        chunks.keep_locals(chunk)
        return not rawequal(caught, left) and failure.explain(caught)
    end)
    rawset(os, "exit", exit)
    if not ok and message then
        failure.report(message)
    end
end

--- Whether a line is `exit` or `quit`, with or without parentheses, and the user has no such variable.
---@param line string
---@return boolean
local function asks_to_leave(line)
    local word = line:match("^%s*(%a+)[()%s]*$")
    return (word == "exit" or word == "quit") and rawget(_G, word) == nil
end

---@param read fun(prompt: string): string|false|nil
local function loop(read)
    local lines, first_line = {}, 1
    local problem
    while true do
        io.flush()
        local line = read(first_line > #lines and "vea> " or "...> ")
        if line == nil or line and first_line > #lines and asks_to_leave(line) then
            break
        end
        local chunk, unfinished
        problem = nil
        if line then
            lines[#lines + 1] = line
            chunk, problem, unfinished = chunks.input(table.concat(lines, "\n", first_line), first_line)
        end
        if chunk then
            invocation.note_chunk("the prompt", table.concat(lines, "\n", first_line))
            local ok, message = interrupt.protect(function()
                print_values(chunk())
            end, failure.explain)
            problem = not ok and message or nil
        end
        if not unfinished then
            if problem then
                report(problem, lines, first_line)
            end
            first_line, problem = #lines + 1, nil
        end
    end
    if problem then
        report(problem, lines, first_line)
    end
end

--- Reads and runs input until it ends.
function M.run()
    if not terminal.columns("stdin") then
        return loop(function()
            local line = io.stdin:read("*l")
            return line and files.text_of(line, "the standard input")
        end)
    elseif not terminal.columns("stdout") then
        return loop(function(prompt)
            io.stderr:write(prompt)
            return io.stdin:read("*l")
        end)
    end
    local editor = require "vea.shell.editor"
    print(("vea %s. help() lists the calls, Tab completes, Ctrl-D leaves."):format(require("vea").version))
    loop(editor.open())
    editor.close()
end

return M
