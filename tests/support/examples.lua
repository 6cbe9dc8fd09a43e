--- Finds the examples in a page of the manual, and runs them. docs/development.md has the conventions.

local files = require "vea.base.files"
local lfs = require "lfs"
local paths = require "vea.base.paths"
local program = require "tests.support.program"
local scratch = require "tests.support.scratch"

local M = {}

local RUNNABLE = { lua = true, sh = true, python = true }
local NOTES = { needs = true, exits = true, file = true, output = true }
local SEPARATOR = "\n\30"

-- A bare `vea test` is the run that is under way, so one spec stands for it.
local LAUNCHER = [[
#!/bin/sh
[ "$*" = test ] && set -- test tests/base/text_spec.lua
exec "$VEA" "$@"
]]

-- As pip writes it.
local PYTHON_COMMAND = "#!/usr/bin/env python3\nimport vea_program\nvea_program.%s()\n"

--- The fenced blocks of a page, as { line, language, code } with the notes in the comments above each.
function M.parse(text, page)
    local blocks, notes, open, number = {}, {}, nil, 0
    for line in text:gmatch("([^\n]*)\n?") do
        number = number + 1
        local indent, language = line:match("^(%s*)```(%S*)%s*$")
        local note, value = line:match("^%s*<!%-%- (%a+):? ?(.-) ?%-%->%s*$")
        if open and indent then
            blocks[#blocks + 1], open = open, nil
        elseif open then
            open.code = open.code .. line:sub(open.indent + 1) .. "\n"
        elseif indent then
            open, notes = notes, {}
            open.line, open.language, open.indent, open.code = number, language, #indent, ""
            local known = RUNNABLE[language] or language == "text" or open.file
            assert(known, ("%s:%d: no test can run a '%s' block"):format(page, number, language))
        elseif note then
            assert(NOTES[note], ("%s:%d: unknown note '%s'"):format(page, number, note))
            notes[note] = value
        else
            assert(not next(notes), ("%s:%d: a note must stand right above its block"):format(page, number))
        end
    end
    assert(not open, page .. ": a block is not closed")
    return blocks
end

--- Whether running the page does anything with a block.
function M.is_step(block)
    return RUNNABLE[block.language] or block.file ~= nil
end

--- Adjacent Python blocks become one, so that they share variables and import PyTorch once.
local function steps_of(blocks)
    local steps = {}
    for _, block in ipairs(blocks) do
        local last = steps[#steps]
        if block.output then
            table.insert(assert(last, "an output needs an example above it").outputs, block)
        elseif block.language == "python" and not block.file and last and last.is_python then
            last.code = last.code .. block.code
        elseif M.is_step(block) then
            local step = { outputs = {}, is_python = block.language == "python" and not block.file }
            steps[#steps + 1] = setmetatable(step, { __index = block })
        end
    end
    return steps
end

local function one_line(text)
    return (("%q"):format(text):gsub("\\\n", "\\n"))
end

--- One Lua chunk, in which each block keeps its line numbers in the page.
local function chunk_of(steps)
    local pieces, lines = { "local _examples = ... " }, 1
    for _, step in ipairs(steps) do
        local action = "\n" .. step.code
        if step.file then
            action = ("_examples.write(%q, %s)"):format(step.file, one_line(step.code))
        elseif step.language ~= "lua" then
            action = ("_examples.%s(%s, %d)"):format(step.language, one_line(step.code), step.exits or 0)
        end
        pieces[#pieces + 1] = ("\n"):rep(step.line - lines) .. "_examples.begin(); " .. action
        lines = step.line + select(2, action:gsub("\n", ""))
    end
    return table.concat(pieces)
end

local DRIVER = [[
local examples = { write = require("vea.base.files").write_atomic }
local function run(words, status)
    local result = require("vea.base.process").run(words, { show = true })
    if result.status ~= status then
        error(("the example exited with %%d"):format(result.status), 3)
    end
end
function examples.begin() io.write(%q); io.flush() end
function examples.sh(code, status) run({ "bash", "-e", "-o", "pipefail", "-c", code }, status) end
function examples.python(code, status) run({ "python3", "-c", code }, status) end
assert(loadstring(%q, %q))(examples)
]]

--- A folder that looks like a checkout to an example, but takes what it writes.
local function make_folder()
    local folder, root = scratch.folder(), lfs.currentdir()
    for _, name in ipairs { "benchmarks", "experiments", "kernels", "tests", "core", "build" } do
        assert(lfs.link(root .. "/" .. name, folder .. "/" .. name, true))
    end
    files.write_atomic(folder .. "/vea", LAUNCHER)
    for _, name in ipairs { "record", "perplexity", "compare_caches" } do
        files.write_atomic(folder .. "/vea-" .. name:gsub("_", "-"), PYTHON_COMMAND:format(name))
    end
    assert(program.shell("chmod +x vea*", { folder = folder }).status == 0)
    return folder
end

local function squeezed(text)
    return (text:gsub("%s+", " "):match("^ ?(.-) ?$"))
end

--- The shown lines must be printed in their order. Spacing may differ, and `...` stands for what is left out.
local function expect_output(printed, shown, page)
    local haystack, at = squeezed(printed), 1
    for piece in shown.code:gsub("%.%.%.", "\0"):gmatch("[^%z]+") do
        local _, last = haystack:find(squeezed(piece), at, true)
        local message = "%s:%d: the example does not print\n%s\nbut\n%s"
        at = 1 + (last or error(message:format(page, shown.line, piece, printed), 0))
    end
end

--- Runs blocks in order in a new folder, and raises if one fails or prints something else than is shown.
function M.run(blocks, page)
    local steps = steps_of(blocks)
    local driver = scratch.file("page.lua", DRIVER:format(SEPARATOR, chunk_of(steps), "@" .. page))
    local folder = make_folder()
    local env = {
        DRIVER = driver,
        PATH = folder .. ":" .. os.getenv("PATH"),
        PYTHONPATH = paths.checkout() .. "/python:" .. (os.getenv("PYTHONPATH") or ""),
        VEA_HISTORY = "",
    }
    local result = program.shell('"$VEA" "$DRIVER" 2>&1', { folder = folder, env = env, timeout = 900 })
    local printed = {}
    for part in result.stdout:gmatch("\30([^\30]*)") do
        printed[#printed + 1] = part
    end
    if result.status ~= 0 or #printed < #steps then
        local line = steps[math.max(#printed, 1)].line
        error(("%s:%d: the example failed:\n%s"):format(page, line, printed[#printed] or result.stdout), 0)
    end
    for index, step in ipairs(steps) do
        for _, shown in ipairs(step.outputs) do
            expect_output(printed[index], shown, page)
        end
    end
end

return M
