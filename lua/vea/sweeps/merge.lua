--- Joins the parts of a sweep.

local code = require "vea.sweeps.code"
local errors = require "vea.base.errors"
local files = require "vea.base.files"
local options = require "vea.base.options"
local grids = require "vea.sweeps.grid"
local results = require "vea.sweeps.results"
local stored = require "vea.sweeps.stored"
local text = require "vea.base.text"

local M = {}

--- The first measurement on which two rows differ, if any.
---@param grid vea.Grid
---@param one { row: vea.Row, path: string }
---@param other { row: vea.Row, path: string }
---@return string?
local function disagreement(grid, one, other)
    for _, name in ipairs(grids.columns(grid, { one.row, other.row })) do
        local first, second = grids.spell(one.row[name]), grids.spell(other.row[name])
        if first ~= second then
            local shown = text.brief(name)
            return ("%s is %s in %s, and %s in %s"):format(shown, first, one.path, second, other.path)
        end
    end
end

--- A grid with the points of all the files, and all their rows.
---@param paths string[]
---@return vea.Grid
---@return { row: vea.Row, path: string }[]
local function read_parts(paths)
    local grid, points, known, entries = nil, {}, {}, {}
    for _, path in ipairs(paths) do
        for _, source in ipairs(stored.parts(stored.read(path))) do
            local part, rows = stored.decode(source, path)
            grid = grid
                or { axes = part.axes, settings = part.settings, columns = part.columns, points = points }
            local difference = grids.difference(part, grid)
            if difference then
                errors.raise("%s is from another sweep than the files before it: %s", path, difference)
            end
            local changed = code.difference(part, grid)
            if changed then
                local message = "%s differs between %s and the files before it. Run the older parts again, "
                    .. "with --keep-rows if their rows are still right"
                errors.raise(message, text.printable(changed), path)
            end
            grid.code = part.code and options.merge(part.code, grid.code or {}) or grid.code
            grid.inputs = part.inputs and options.merge(part.inputs, grid.inputs or {}) or grid.inputs
            for _, point in ipairs(part.points) do
                local key = grids.key(part.axes, point)
                points[#points + 1], known[key] = not known[key] and point or nil, true
            end
            for _, row in ipairs(rows) do
                entries[#entries + 1] = { row = row, path = path }
            end
        end
    end
    if not grid then
        errors.raise("there is nothing to merge: every file is empty")
    end
    ---@cast grid vea.Grid
    return grid, entries
end

--- Reads the files, which must be of one sweep. A finished row replaces a failed one. A point on which
--- two files disagree is left out.
---@param paths string[]
---@return vea.Results results
---@return table<"missing"|"conflicting"|"failed", string[]> gaps a line about each such point
function M.merge(paths)
    local grid, entries = read_parts(paths)
    local found, conflicts = {}, {}
    for _, entry in ipairs(entries) do
        local key = grids.key(grid.axes, entry.row)
        if not found[key] or found[key].row.failure then
            found[key] = entry
        elseif not entry.row.failure then
            conflicts[key] = conflicts[key] or disagreement(grid, found[key], entry)
        end
    end

    local rows, gaps = {}, { missing = {}, conflicting = {}, failed = {} }
    for _, point in ipairs(grid.points) do
        local key = grids.key(grid.axes, point)
        if conflicts[key] then
            table.insert(gaps.conflicting, key .. ": " .. conflicts[key])
        elseif not found[key] then
            table.insert(gaps.missing, key)
        else
            local row = found[key].row
            rows[#rows + 1] = row
            gaps.failed[#gaps.failed + 1] = row.failure and key .. ": " .. text.printable(row.failure)
        end
    end
    return results.new(grid, rows), gaps
end

--- Raises if a file holds a finished row that the results lack, as a part does after `-o part*.jsonl`.
---@param merged vea.Results
---@param path string
function M.check_keeps_rows(merged, path)
    if files.kind(path) ~= "sweep" then
        return
    end
    local kept, grid, entries = {}, read_parts { path }
    for _, row in ipairs(merged) do
        kept[grids.key(merged.axes, row)] = { row = row, path = "the parts" }
    end
    for _, entry in ipairs(entries) do
        local key = grids.key(grid.axes, entry.row)
        if not entry.row.failure and (not kept[key] or disagreement(grid, entry, kept[key])) then
            local message = "cannot write %s: its row at %s is not in the parts, and would be lost. "
                .. "Choose another file, or remove it first"
            errors.raise(message, path, key)
        end
    end
end

return M
