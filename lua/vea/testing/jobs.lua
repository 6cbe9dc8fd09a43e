--- `vea test --jobs`: runs each file of specs in a process of its own, several at a time.

local files = require "vea.base.files"
local lfs = require "lfs"
local paths = require "vea.base.paths"
local process = require "vea.base.process"

local M = {}

-- xargs adds a file of specs and the name for its results. The output is held back, so that lines stay whole.
local RUN_ONE = [[
results=${*: -1}
"$0" test "${@:1:$#-1}" -Xoutput "$results" >"$results.log" 2>&1 </dev/null
echo $? >"$results.status"
cat "$results.log"
]]

---@param path string
---@param found string[]
local function find_specs(path, found)
    if lfs.attributes(path, "mode") ~= "directory" then
        return table.insert(found, path)
    end
    for _, name in ipairs(files.list(path)) do
        if name:find("_spec%.lua$") or lfs.attributes(path .. "/" .. name, "mode") == "directory" then
            find_specs(path .. "/" .. name, found)
        end
    end
end

--- A process can also fail by crashing, before its specs are done or after.
---@param spec string
---@param results string
---@return vea.Outcomes
local function read_outcomes(spec, results)
    local is_done, status = paths.exists(results), tonumber(files.read(results .. ".status"))
    local outcomes = is_done and require("string.buffer").decode(files.read(results)) --[[@as vea.Outcomes]]
        or { passed = 0, skips = {}, failures = {} }
    if not is_done or status ~= 0 and #outcomes.failures == 0 then
        local report = ("%s\nits process ended with status %d:\n"):format(spec, status)
        table.insert(outcomes.failures, report .. files.read(results .. ".log"))
    end
    return outcomes
end

---@param count integer how many at a time
---@param places string[] files and folders
---@param flags string[] busted's
---@return vea.Outcomes
function M.run(count, places, flags)
    local specs, total = {}, { passed = 0, skips = {}, failures = {} }
    for _, place in ipairs(places) do
        find_specs((place:gsub("/+$", "")), specs)
    end
    files.with_temporary_folder(function(folder)
        local input = {}
        for index, spec in ipairs(specs) do
            input[index] = ("%s\0%s/%d\0"):format(spec, folder, index)
        end
        local words = { "xargs", "-0rn2", "-P" .. count, "bash", "-c", RUN_ONE, paths.program() }
        table.move(flags, 1, #flags, #words + 1, words)
        -- Threads that spin while they wait made some specs seven times as costly on shared cores.
        local env = { OMP_WAIT_POLICY = "passive" }
        process.run(words, { input = table.concat(input), env = env, show = true })
        for index, spec in ipairs(specs) do
            local outcomes = read_outcomes(spec, folder .. "/" .. index)
            total.passed = total.passed + outcomes.passed
            table.move(outcomes.skips, 1, #outcomes.skips, #total.skips + 1, total.skips)
            table.move(outcomes.failures, 1, #outcomes.failures, #total.failures + 1, total.failures)
        end
    end)
    return total
end

return M
