--- `vea test`: runs the specs with the embedded busted.

local errors = require "vea.base.errors"
local lfs = require "lfs"
local paths = require "vea.base.paths"

local M = { summary = "run the tests; takes paths, and busted's flags such as --tags", raw = true }

local USAGE = [[
Usage: vea test [FLAGS] [PATH...]

Runs the specs of a checkout: those under each PATH, or all.
   --jobs N              Run each file in a process of its own, N at a time.
It also takes busted's flags, such as:
   --tags TAGS           Only tests with one of these #tags, such as gpu.
   --exclude-tags TAGS   No tests with these.
   --filter PATTERN      Only tests whose names match this Lua pattern.
   --list                Name the tests, and run none.
   --no-keep-going       Stop at the first failure.]]

local TAKES_A_VALUE = " -e -o -p -t -f -m -r -Xoutput -Xhelper --output --pattern --exclude-pattern --tags "
    .. "--exclude-tags --filter --filter-out --name --seed --repeat --lang --helper --lpath --run "
local NEEDS_ONE_PROCESS = " -l -o -p -Xoutput --list --output --pattern --no-keep-going --repeat "

--- Sorts the words into files or folders of specs, busted's flags, and the value of --jobs.
---@param args string[]
---@param root string
---@return string[] places, string[] flags, integer? jobs
local function parse(args, root)
    local places, flags, jobs = {}, {}, nil
    for index, word in ipairs(args) do
        local previous = args[index - 1] or ""
        if word:find("^%-%-jobs") then
            local value = word == "--jobs" and args[index + 1] or word:match("^%-%-jobs=(.*)") or ""
            jobs = tonumber(value:match("^[1-9]%d?%d?$")) or errors.usage("--jobs must be from 1 to 999")
        elseif word:find("^%-") or TAKES_A_VALUE:find(" " .. previous .. " ", 1, true) then
            table.insert(flags, word)
        elseif previous ~= "--jobs" then
            local is_from_here = lfs.currentdir() ~= root and paths.exists(word)
            table.insert(places, is_from_here and paths.absolute(word) or word)
        end
    end
    for _, flag in ipairs(jobs and flags or {}) do
        if NEEDS_ONE_PROCESS:find(" " .. flag:gsub("=.*", "") .. " ", 1, true) then
            errors.usage("--jobs does not go with %s", flag)
        end
    end
    return places[1] and places or { "tests" }, flags, jobs
end

--- Runs the command, and gives its exit status.
---@param args string[]
---@return integer
function M.run(args)
    if args[1] == "--help" or args[1] == "-h" then
        print(USAGE)
        return 0
    end
    local root = paths.checkout() or errors.raise("vea test needs a checkout: run ./vea test in one")
    ---@cast root string
    local places, flags, jobs = parse(args, root)
    local tally = require "vea.testing.tally"
    assert(lfs.chdir(root))
    if jobs then
        local outcomes = require("vea.testing.jobs").run(jobs, places, flags)
        tally.summarize(outcomes)
        return (tally.nothing_ran or outcomes.failures[1]) and 1 or 0
    end

    -- Without insulation modules load once, as they do for users, so all specs share one tensor type.
    _G.arg = { "--no-auto-insulate", "--lazy", unpack(flags) }
    table.move(places, 1, #places, #_G.arg + 1, _G.arg)
    -- The system's modules would hide one that the program lacks, until it is copied to another machine.
    package.path, package.cpath = root .. "/?.lua", ""

    -- Notices would bury the report. The specs that look for one run the program as a child.
    rawset(errors, "notice", function() end)

    package.loaded["busted.outputHandlers.tally"] = tally.handler
    -- busted leaves with the count of failures, which wraps at 256, by an exit or an error of its own.
    require("busted.compatibility").exit = function(status)
        os.exit(status == 0 and 0 or 1, true)
    end
    require "busted.runner" { standalone = false, output = "tally" }
    return tally.nothing_ran and 1 or 0
end

return M
