--- The results of a sweep: an array of rows that prints, sorts, filters, plots and saves.

local arity = require "vea.base.arity"
local csv = require "vea.sweeps.csv"
local errors = require "vea.base.errors"
local files = require "vea.base.files"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local grids = require "vea.sweeps.grid"
local printable = require "vea.base.printable"
local stored = require "vea.sweeps.stored"
local views = require "vea.sweeps.views"

---@class vea.Results
---@field [integer] vea.Row
---@field axes string[]
---@field columns string[]
---@field _grid vea.Grid
local Results = { __name = "results table" }
Results.__index = Results

local M = {}

local ROWS_PRINTED = 200
local FORMATS = { "csv", "json", "jsonl" }

--- Results with these rows.
---@param grid vea.Grid
---@param rows vea.Row[]
---@param columns? string[] by default those that the rows have
---@return vea.Results
function M.new(grid, rows, columns)
    local results = { axes = grid.axes, columns = columns or grids.columns(grid, rows), _grid = grid }
    for index, row in ipairs(rows) do
        results[index] = row
    end
    return setmetatable(results, Results)
end

--- Reads the results that a sweep wrote as JSON or JSON Lines, even if it is unfinished.
---@param path string
---@return vea.Results
function M.load_results(path)
    return M.new(stored.decode(stored.read(path), path))
end

--- Checks the receiver of a method, and gives the name that starts the method's messages.
---@param self any
---@param method string
---@return string
local function enter(self, method)
    options.receiver(self, Results.__name, "results:" .. method)
    return "results:" .. method
end

--- The rows that match. `wanted` is a function of a row, or a table of values by column, such as
--- `{ kind = "flat", v_range = { 1, 2 } }`, in which an array allows any of its values.
---@param wanted table|fun(row: vea.Row): any
---@return vea.Results
function Results:filter(wanted)
    local caller = enter(self, "filter")
    local matches = options.value(wanted, { type = "table|function" }, caller .. ": the argument")
    if type(wanted) == "table" then
        for name in pairs(wanted) do
            views.column_names(self, { name }, caller)
        end
        function matches(row)
            for name, allowed in pairs(wanted) do
                local found = false
                for _, value in ipairs(type(allowed) == "table" and allowed or { allowed }) do
                    found = found or row[name] == value
                end
                if not found then
                    return false
                end
            end
            return true
        end
    end
    local rows = {}
    for _, row in ipairs(self) do
        rows[#rows + 1] = matches(row) and row or nil
    end
    return M.new(self._grid, rows, self.columns)
end

--- The rows of the points that failed; `failure` holds each one's error.
---@return vea.Results
function Results:failures()
    enter(self, "failures")
    return self:filter(function(row)
        return row.failure
    end)
end

--- The rows in the order of a column, or of an array of columns; equal rows keep their order.
--- NaN and missing values count as the largest. Option: `descending`.
---@param by string|string[]
---@param given? { descending: boolean? }
---@return vea.Results
function Results:sort(by, given)
    local caller = enter(self, "sort")
    local names = views.column_names(self, by, caller)
    local descending = options.check(given, { descending = { type = "boolean" } }, caller).descending
    local rows, places = {}, {}
    for index, row in ipairs(self) do
        rows[index], places[row] = row, index
    end
    table.sort(rows, function(a, b)
        for _, name in ipairs(names) do
            local rising, falling = views.precedes(a[name], b[name]), views.precedes(b[name], a[name])
            if rising or falling then
                return rising == not descending
            end
        end
        return places[a] < places[b]
    end)
    return M.new(self._grid, rows, self.columns)
end

--- The same rows, showing only these columns when printed or saved as CSV.
---@param names string[]
---@return vea.Results
function Results:select(names)
    local columns = views.column_names(self, names, enter(self, "select"))
    return M.new(self._grid, self, columns)
end

--- The values of one column as an array, with NaN where a row has none.
---@param name string
---@return any[]
function Results:column(name)
    views.column_names(self, { name or false }, enter(self, "column"))
    local values = {}
    for index, row in ipairs(self) do
        values[index] = row[name] == nil and 0 / 0 or row[name]
    end
    return values
end

--- Every row, as an aligned table. `print` shows the same, up to 200 rows.
---@return string
function Results:text()
    enter(self, "text")
    return views.listing(self, #self)
end

---@return string
function Results:__tostring()
    return views.listing(self, ROWS_PRINTED)
end

printable.guard(Results)

--- A table with one cell for each row, as text. `rows` (a column or an array of them) runs down and `columns`
--- across. `value` is the column to show, or a function from a row to its cell. Columns beyond `width`,
--- by default the terminal's, continue below.
---@param given table
---@return string
function Results:pivot(given)
    return views.pivot(self, given, enter(self, "pivot"))
end

--- A line chart of the results. `x` is a column, by default the last axis of numbers, and `y` a column, by
--- default the first measurement. Each combination of the other axes is a line; a measured `x`
--- stands for the axis that it changes with. `panel` names an axis whose values each get a chart.
--- Takes vea.chart's `log_x`, `log_y`, `limit`, `title`, labels and size.
---@param given? table
---@return vea.Picture
function Results:plot(given)
    return views.plot(self, given, enter(self, "plot"))
end

--- Writes the rows to a .csv, .json or .jsonl file, and returns the results. The last two can be loaded and
--- merged. Option: `format`, one of those three, whatever the extension.
---@param path string
---@param given? { format: "csv"|"json"|"jsonl"? }
---@return vea.Results
function Results:save(path, given)
    local caller = enter(self, "save")
    local extension = paths.extension(options.value(path, { type = "string" }, caller .. ": the path"))
    local format = options.check(given, { format = { one_of = FORMATS } }, caller).format
        or options.value(extension, { one_of = FORMATS }, "the extension of " .. path)
    if self._grid.journal and files.same(path, self._grid.journal) then
        errors.raise("cannot write %s: this sweep resumes from it. Choose another file", path)
    elseif format == "csv" then
        views.check_fullness(self, #self)
        files.write_atomic(path, csv.encode(self.columns, self), "csv")
    else
        local encode = format == "json" and stored.encode_document or stored.encode_lines
        files.write_atomic(path, encode(self._grid, self), "sweep")
    end
    return self
end

arity.guard(Results, "results:")

return M
