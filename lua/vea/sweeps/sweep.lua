--- Runs a function over every point of named axes.

local code = require "vea.sweeps.code"
local dependencies = require "vea.sweeps.dependencies"
local errors = require "vea.base.errors"
local interrupt = require "vea.base.interrupt"
local invocation = require "vea.base.invocation"
local journals = require "vea.sweeps.journal"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local grids = require "vea.sweeps.grid"
local progress = require "vea.base.progress"
local results = require "vea.sweeps.results"
local shards = require "vea.sweeps.shards"
local truths = require "vea.sweeps.truth"

local M = {}

local SCHEMA = {
    axes = { type = "table", required = true },
    run = { type = "function", required = true },
    columns = { type = "table" },
    settings = { type = "table" },
    ignore = { type = "table" },
    results = { type = "string", one_of = { false } },
    keep_rows = { type = "boolean" },
    shard = { type = "string", one_of = { false } },
}
local DEEPEST = 4

local sweeps_on_flag = 0

---@param chosen string|false|nil
---@return vea.Shard
local function choose_shard(chosen)
    local text = chosen == nil and invocation.flag("shard") or chosen
    local shard, problem
    if text then
        shard, problem = shards.parse(text)
        if problem and chosen then
            errors.raise("vea.sweep: shard %s", problem)
        elseif problem then
            errors.usage("--shard %s", problem)
        end
    elseif chosen == nil then
        shard = shards.from_slurm(os.getenv)
        if shard then
            errors.notice("running shard %d/%d, as the Slurm job array says", shard.index, shard.count)
        end
    end
    return shard or { index = 0, count = 1 }
end

--- A script's second sweep under `--results a.jsonl` writes a.2.jsonl, and so on.
---@return string?
local function results_path_from_flag()
    local path = invocation.flag("results")
    sweeps_on_flag = sweeps_on_flag + 1
    return path and sweeps_on_flag > 1 and paths.labelled(path, sweeps_on_flag) or path
end

--- Puts a measurement into the row. An inner table's fields become columns such as `total.rel_l1`.
---@param row vea.Row
---@param name string
---@param value any
---@param depth integer
local function record(row, name, value, depth)
    local metatable = getmetatable(value)
    local is_tensor = type(metatable) == "table" and metatable.__name == "tensor"
    if type(value) == "table" and not is_tensor and depth < DEEPEST then
        if depth > 0 and value[1] ~= nil then
            row[name] = {}
            for index, element in ipairs(value) do
                row[name][index] = options.value(element, grids.SCALAR, "an element of the result " .. name)
            end
            return
        end
        for key, inner in pairs(value) do
            if type(key) ~= "string" then
                errors.raise("a point's result must have names for keys, not %s", errors.show(key))
            elseif not key:find("^_") then
                record(row, depth > 0 and name .. "." .. key or key, inner, depth + 1)
            end
        end
    elseif type(value) ~= "number" and type(value) ~= "string" and type(value) ~= "boolean" then
        errors.raise(
            "the result %s must be a number, a string or a boolean, not %s",
            name,
            errors.show(value)
        )
    elseif row[name] ~= nil and row[name] ~= value then
        errors.raise("the result %s has the name of an axis", name)
    else
        row[name] = value
    end
end

---@param point vea.Row
---@param run function
---@param truth function
---@return vea.Row
local function measure(point, run, truth)
    local ok, outcome = pcall(function()
        local row, measured = options.merge(point), run(options.merge(point), truth)
        record(row, "value", measured == nil and {} or measured, 0)
        row.failure = row.failure and tostring(row.failure) or nil
        return row
    end)
    if not ok and interrupt.pressed() then
        error(outcome, 0)
    end
    return ok and outcome or options.merge(point, { failure = tostring(outcome) })
end

--- Records the data and the code in the grid. Gives a function that adds more, and says if there was any.
---@param grid vea.Grid
---@param ignored table<string, boolean>
---@return fun(): boolean
local function watch_sources(grid, ignored)
    local add_inputs, add_code = dependencies.watch(grid, ignored), code.watch(grid, ignored)
    return function()
        local has_new_inputs = add_inputs()
        return add_code() or has_new_inputs
    end
end

---@param grid vea.Grid
---@param shard vea.Shard
---@param run function
---@param journal vea.Journal?
---@param watch? fun(): boolean
---@return vea.Row[]
local function run_points(grid, shard, run, journal, watch)
    local rows, waiting = {}, {}
    for position, point in ipairs(grid.points) do
        if shards.has(shard, position) then
            local finished = journal and journal.rows[grids.key(grid.axes, point)]
            rows[#rows + 1] = finished or point
            waiting[#waiting + 1] = not finished and #rows or nil
        end
    end
    local done_before = #rows - #waiting
    if done_before > 0 then
        errors.notice("resuming: %d of %d points are done", done_before, #rows)
    end
    local bar, truth = progress.new(#rows, done_before), truths.new()
    local ok, problem = pcall(function()
        for count, index in ipairs(waiting) do
            bar.show(done_before + count - 1, grids.key(grid.axes, rows[index]))
            rows[index] = measure(rows[index], run, truth)
            local has_new_inputs = watch and watch()
            if journal then
                journal:add(rows[index], has_new_inputs)
            end
        end
    end)
    bar.clear()
    if journal then
        journal:close()
    end
    return ok and rows or error(problem, 0)
end

--- Runs a function at every point of some axes, and returns the results: an array with a row for each point.
--- `axes`: such as `{ { kind = {"flat", "sink"} }, { v_range = {1, 2} } }`; the last changes fastest. In
---   place of its values an axis may have a function, which gives them for the point so far.
--- `run(point, truth)`: returns a table of measurements. `truth(problem)` is `problem:exact()`, computed once
---   for equal problems. An error becomes the row's `failure`, and the sweep goes on.
--- `results`: a JSON Lines file that gets each row as it comes, and that the sweep resumes from.
--- `shard`: "I/N", to run only part I (from 0) of N. These two default to the script's --results and --shard,
---   and the shard then to a Slurm job array's; false turns that off.
--- Resuming and merging refuse rows that were made with other flags, or from files with other contents.
--- If the code has changed, a resumed sweep runs every point again. `keep_rows`, by default --keep-rows, says
---   that the finished rows are still right.
--- `settings`: whatever else the rows depend on, by name. `ignore`: flags and files that they do not.
--- `columns`: the measurements to put first.
--- Values are numbers, strings or booleans. An inner table of measurements becomes columns such as
--- `total.rel_l1`. `truth` keeps about 1 GiB of results, so put the axis that changes a large problem first,
--- and do not write into what it returns. The results also have `axes` and `columns`.
---@param given table
---@return vea.Results
function M.sweep(given)
    local settings = options.check(given, SCHEMA, "vea.sweep")
    local grid = grids.make(settings.axes)
    local ignored = {}
    for _, name in pairs(settings.ignore or {}) do
        ignored[options.value(name, { type = "string" }, "vea.sweep: an entry of ignore")] = true
    end
    grid.settings, grid.columns = dependencies.flags(ignored), {}
    for name, value in pairs(settings.settings or {}) do
        options.value(name, { type = "string" }, "vea.sweep: the name of a setting")
        grid.settings[name] = options.value(value, grids.SCALAR, "vea.sweep: the setting " .. name)
    end
    for index, name in ipairs(settings.columns or {}) do
        grid.columns[index] = options.value(name, { type = "string" }, "vea.sweep: the name of a column")
    end
    local shard = choose_shard(settings.shard)
    local path = settings.results == nil and results_path_from_flag() or settings.results
    -- A checksum reads all of a file, so it is taken only for rows that may be resumed or merged.
    local is_kept = path or shard.count > 1 or invocation.flag("json")
    local watch = is_kept and watch_sources(grid, ignored) or nil
    local keeps_rows = settings.keep_rows or settings.keep_rows == nil and invocation.has_flag("keep-rows")
    local journal = path and journals.open(path, grid, keeps_rows) or nil
    local found = results.new(grid, run_points(grid, shard, settings.run, journal, watch))
    local failures = found:failures()
    if failures[1] then
        local place = grids.key(grid.axes, failures[1])
        errors.notice(
            "%d of %d points failed; first at %s: %s",
            #failures,
            #found,
            place,
            failures[1].failure
        )
    end
    return found
end

return M
