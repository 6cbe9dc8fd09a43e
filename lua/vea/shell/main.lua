--- The command line: a command, a script, a string of code or the REPL.

require "vea.base.traversal" -- first, before any loop runs

local chunks = require "vea.shell.chunks"
local errors = require "vea.base.errors"
local failure = require "vea.shell.failure"
local invocation = require "vea.base.invocation"
local paths = require "vea.base.paths"

local M = {}

local COMMANDS = "vea.commands."

local USAGE = [[
vea: a workbench for low-bit attention kernels (INT8 QK, FP8 PV), scripted in Lua.

Usage:
  vea SCRIPT [ARGS]      run a Lua script; - reads it from the standard input
  vea -e CODE            run a string of Lua, with `vea` as a global
  vea                    the REPL; help() lists every call
  vea -i SCRIPT [ARGS]   run a script, then the REPL with the script's variables
  vea COMMAND [ARGS]     one of the commands below; each takes --help
  vea --version

Commands:
%s

To begin:
  vea experiments/sweep_scales.lua    how the error moves with the scales; needs no GPU
  vea info                            the GPU, the driver and the kernel variants

Exit status: 0 success, 1 an error or a failed bound, 2 wrong usage.
VEA_TRACEBACK=1 adds the stack to an error.]]

---@return string[]
local function command_names()
    local names = require("vea.base.resources").modules(COMMANDS)
    for index, module in ipairs(names) do
        names[index] = module:sub(#COMMANDS + 1)
    end
    return names
end

local function print_usage()
    local lines = command_names()
    for index, name in ipairs(lines) do
        lines[index] = ("  %-9s %s"):format(name, require(COMMANDS .. name).summary)
    end
    print(USAGE:format(table.concat(lines, "\n")))
end

local function print_version()
    local version = require "vea.base.version"
    print(("vea %s (commit %s)"):format(version.version, version.commit))
end

---@param name string
---@param words string[]
---@return integer?
local function run_command(name, words)
    local command = require(COMMANDS .. name)
    if command.raw then
        return command.run(words)
    end
    local parser = require("vea.shell.flags").parser(command.summary, command.common_flags, name)
    if command.configure then
        command.configure(parser)
    end
    return command.run(parser:parse(words), parser)
end

---@param path string
---@return string
local function read_script(path)
    local files = require "vea.base.files" -- it loads the core, which `vea -e` starts without
    if path == "-" then
        return files.text_of(io.stdin:read("*a"), "the standard input")
    elseif not paths.exists(path) and not path:find("[./]") then
        local hint = require("vea.base.options").suggest(path, command_names())
        errors.usage("%s is neither a script nor a command%s", errors.show(path), hint)
    end
    path = paths.or_shipped(path)
    files.declare_input(path)
    return files.read_text(path)
end

--- The flags before the script's name.
---@param args string[]
---@return { strings: string[], interactive: boolean?, answer: function? } flags
---@return integer next_word
local function read_flags(args)
    local answers = { ["-h"] = print_usage, ["--help"] = print_usage, ["--version"] = print_version }
    local flags, index = { strings = {} }, 1
    while args[index] and args[index]:find("^%-.") and not flags.answer do
        local flag = args[index]
        index = index + 1
        if flag == "--" then
            break
        elseif flag == "-i" then
            flags.interactive = true
        elseif flag == "-e" then
            table.insert(flags.strings, args[index] or errors.usage("-e needs the code to run"))
            index = index + 1
        else
            flags.answer = answers[flag]
                or errors.usage("unknown flag %s (see vea --help)", errors.show(flag))
        end
    end
    return flags, index
end

---@param args string[]
---@return integer?
local function dispatch(args)
    if args[1] and package.preload[COMMANDS .. args[1]] then
        return run_command(args[1], { unpack(args, 2) })
    elseif args[1] == "help" then
        return dispatch(args[2] and { args[2], "--help" } or { "--help" })
    end
    local flags, index = read_flags(args)
    if flags.answer then
        return flags.answer()
    end
    local script = args[index]
    local repl = (flags.interactive or not script and not flags.strings[1]) and require "vea.shell.repl"
        or nil
    local function run(source, name, arguments)
        invocation.note_chunk(name, source)
        local chunk, problem = chunks.statements(source, name, repl ~= nil)
        if not chunk then
            error(problem, 0)
        elseif repl then
            repl.run_first(chunk, arguments)
        else
            chunk(unpack(arguments))
        end
    end
    _G.arg = { [0] = script, unpack(args, index + 1) }
    if repl then
        repl.prepare()
    end
    for _, code in ipairs(flags.strings) do
        _G.vea = require "vea"
        run(code, "=(command line)", {})
    end
    if script then
        run(read_script(script), script == "-" and "=stdin" or "@" .. script, _G.arg)
    end
    return repl and repl.run()
end

--- Runs the program, and gives its exit status.
---@param args string[]
---@return integer
function M.main(args)
    -- With LuaJIT's default room, a long run fills it and compiles everything anew, again and again.
    jit.opt.start("maxtrace=8000", "maxmcode=16384", "sizemcode=256")
    local status = 1
    local ok, result = xpcall(dispatch, function(caught)
        status = errors.kind(caught) == "usage" and 2 or 1
        return failure.explain(caught)
    end, args)
    if ok then
        return result or 0
    end
    failure.report(tostring(result))
    return status
end

return M
