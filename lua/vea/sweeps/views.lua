--- Ways to show a sweep's rows: as a list, as a table of one measurement, and as a chart.

local errors = require "vea.base.errors"
local options = require "vea.base.options"
local grids = require "vea.sweeps.grid"
local terminal = require "vea.base.terminal"
local text = require "vea.base.text"

local M = {}

local PIVOT_WIDTH = 120
local SMALL_TABLE_CELLS, CELLS_PER_VALUE = 1e6, 100
local COLUMNS = { type = "string|table", required = true }

--- One column's name or an array of them, as a checked array.
---@param results vea.Results
---@param given any
---@param caller string
---@return string[]
function M.column_names(results, given, caller)
    options.value(given, COLUMNS, caller .. ": the column")
    local names, known, all = {}, {}, grids.columns(results._grid, results)
    for _, list in ipairs { all, results.columns, results._grid.columns or {}, { "failure" } } do
        for _, name in ipairs(list) do
            known[name] = true
        end
    end
    local measured = false
    for _, row in ipairs(results) do
        measured = measured or not row.failure
    end
    for index, name in ipairs(type(given) == "table" and given or { given }) do
        -- Where every point failed, or a shard got none, any name may be a measurement.
        if not known[name] and (measured or type(name) ~= "string") then
            errors.raise("%s: there is no column %s%s", caller, errors.show(name), options.suggest(name, all))
        end
        names[index] = name
    end
    return names
end

--- The order of a column's values: numbers, then all else by its spelling, then NaN and nil.
---@param a any
---@param b any
---@return boolean
function M.precedes(a, b)
    local function rank(value)
        return (value == nil or value ~= value) and 3 or type(value) == "number" and 1 or 2
    end
    if rank(a) ~= rank(b) or rank(a) == 3 then
        return rank(a) < rank(b)
    end
    return rank(a) == 1 and a < b or rank(a) == 2 and grids.spell(a) < grids.spell(b)
end

---@param value any
---@return any
local function cell(value)
    return type(value) == "table" and grids.spell(value) or value
end

--- Refuses a large table of nearly all blanks: rows that each have columns of their own make one, of any
--- size, from a small file.
---@param results vea.Results
---@param line_count integer
function M.check_fullness(results, line_count)
    local cells = line_count * #results.columns
    if cells <= SMALL_TABLE_CELLS then
        return
    end
    local values = 0
    for _, row in ipairs(results) do
        for _ in pairs(row) do
            values = values + 1
        end
    end
    if cells > CELLS_PER_VALUE * values then
        errors.raise(
            "a table of %d rows and %d columns would be over 99%% blank: select columns, or save JSON",
            line_count,
            #results.columns
        )
    end
end

--- The rows under their columns' names; past `most`, only the first and last.
---@param results vea.Results
---@param most integer
---@return string
function M.listing(results, most)
    M.check_fullness(results, math.min(most, #results))
    local lines, left_out = {}, #results - most
    for index, row in ipairs(results) do
        if index <= most / 2 or index > most / 2 + left_out then
            local cells = {}
            for column, name in ipairs(results.columns) do
                cells[column] = cell(row[name])
            end
            lines[#lines + 1] = cells
        end
    end
    local note = left_out > 0 and ("\n(%d rows in the middle are left out; :text() has all)"):format(left_out)
    return text.table(lines, { header = results.columns }) .. (note or "")
end

--- Groups rows by their values in some columns, in the order that these first appear.
---@param rows vea.Row[]
---@param names string[]
---@return vea.Row[][]
local function group(rows, names)
    local groups, by_key = {}, {}
    for _, row in ipairs(rows) do
        local key = grids.key(names, row)
        if not by_key[key] then
            by_key[key] = {}
            groups[#groups + 1] = by_key[key]
        end
        table.insert(by_key[key], row)
    end
    return groups
end

--- A table in as many blocks as its width needs, each starting with the columns that label the lines.
---@param header string[]
---@param lines any[][]
---@param label_sides string "l" or "r" for each column of labels
---@param width integer
---@return string
local function wrapped(header, lines, label_sides, width)
    local function block(first, last)
        local function cut(line)
            local cells = { unpack(line, 1, #label_sides) }
            for column = first, last do
                cells[#label_sides + column - first + 1] = line[column]
            end
            return cells
        end
        local rows = {}
        for index, line in ipairs(lines) do
            rows[index] = cut(line)
        end
        return text.table(rows, { header = cut(header), align = label_sides .. ("r"):rep(#header) })
    end
    local blocks, first = {}, #label_sides + 1
    repeat
        local last = math.min(first, #header)
        while last < #header and text.width(block(first, last + 1):match("^[^\n]*")) <= width do
            last = last + 1
        end
        blocks[#blocks + 1], first = block(first, last), last + 1
    until first > #header
    return table.concat(blocks, "\n\n")
end

--- See `results:pivot`.
---@param results vea.Results
---@param given any
---@param caller string
---@return string
function M.pivot(results, given, caller)
    local settings = options.check(given, {
        rows = COLUMNS,
        columns = { type = "string", required = true },
        value = { type = "string|function", required = true },
        width = { type = "integer", min = 1 },
    }, caller)
    local down, across = M.column_names(results, settings.rows, caller), settings.columns
    local header, places, lines, value = { unpack(down) }, {}, {}, settings.value
    M.column_names(results, { across, type(value) == "string" and value or nil }, caller)
    for _, rows in ipairs(group(results, { across })) do
        header[#header + 1] = tostring(cell(rows[1][across]))
        places[grids.spell(rows[1][across])] = #header
    end
    local groups = group(results, down)
    for index, rows in ipairs(groups) do
        local line, repeated = {}, index > 1
        for column, name in ipairs(down) do
            repeated = repeated and column < #down and groups[index - 1][1][name] == rows[1][name]
            line[column] = repeated and "" or cell(rows[1][name])
        end
        local filled = {}
        for _, row in ipairs(rows) do
            local place = places[grids.spell(row[across])]
            if filled[place] then
                local where = grids.key(down, row) .. ", " .. grids.key({ across }, row)
                errors.raise("%s: several rows have %s; filter them first, or add to `rows`", caller, where)
            end
            filled[place] = true
            if row.failure then
                line[place] = "failed"
            elseif type(value) == "function" then
                line[place] = cell(value(row))
            else
                line[place] = cell(row[value])
            end
        end
        lines[index] = line
    end
    local align = ""
    for _, name in ipairs(down) do
        align = align .. (results[1] and type(results[1][name]) == "string" and "l" or "r")
    end
    return wrapped(header, lines, align, settings.width or terminal.columns("stdout") or PIVOT_WIDTH)
end

--- The columns to plot when none is chosen: the last axis of numbers, and the first measured number.
---@param results vea.Results
---@return string x
---@return string? y
local function default_columns(results)
    local x, y, is_axis = results.axes[#results.axes], nil, {}
    for _, axis in ipairs(results.axes) do
        is_axis[axis] = true
        x = type(results[1][axis]) == "number" and #group(results, { axis }) > 1 and axis or x
    end
    for _, name in ipairs(results.columns) do
        for _, row in ipairs(results) do
            y = y or not is_axis[name] and type(row[name]) == "number" and name or nil
        end
    end
    return x, y
end

---@param row vea.Row
---@param names string[]
---@return string?
local function line_name(row, names)
    local parts = {}
    for index, name in ipairs(names) do
        parts[index] = type(row[name]) == "string" and row[name] or grids.key({ name }, row)
    end
    return parts[1] and table.concat(parts, ", ")
end

--- The column itself if it is an axis. Otherwise the axis that it changes most with.
---@param results vea.Results
---@param column string
---@param panel? string
---@return string?
local function axis_behind(results, column, panel)
    local best, most = nil, 1
    for _, axis in ipairs(results.axes) do
        if axis == column then
            return axis
        end
        local others = {}
        for _, other in ipairs(results.axes) do
            others[#others + 1] = other ~= axis and other or nil
        end
        local points_on_a_line = #group(results, { column, unpack(others) }) / #group(results, others)
        if axis ~= panel and points_on_a_line > most then
            best, most = axis, points_on_a_line
        end
    end
    return best
end

--- See `results:plot`.
---@param results vea.Results
---@param given any
---@param caller string
---@return vea.Picture
function M.plot(results, given, caller)
    local charts, column = require "vea.pictures.chart", { type = "string" }
    local schema = options.merge(charts.schema, { x = column, y = column, panel = column })
    local settings = options.check(given, schema, caller)
    if not results[1] then
        errors.raise("%s: there are no rows to plot", caller)
    end
    local x, y = default_columns(results)
    x, y = settings.x or x, settings.y or y or errors.raise("%s: no measurement is a number", caller)
    M.column_names(results, { x, y, settings.panel }, caller)

    -- A measured x changes along some axis, so the lines run along that one.
    local along, by, panels = axis_behind(results, x, settings.panel), {}, {}
    for _, axis in ipairs(results.axes) do
        by[#by + 1] = axis ~= along and axis ~= settings.panel and #group(results, { axis }) > 1 and axis
            or nil
    end
    for index, rows in ipairs(group(results, { settings.panel })) do
        panels[index] = { title = line_name(rows[1], { settings.panel }), series = {} }
        for number, line in ipairs(group(rows, by)) do
            local series = { name = line_name(line[1], by), x = {}, y = {} }
            if type(line[1][x]) == "number" then
                table.sort(line, function(a, b)
                    return M.precedes(a[x], b[x])
                end)
            end
            for _, row in ipairs(line) do
                if row[x] ~= nil then
                    table.insert(series.x, row[x])
                    table.insert(series.y, row[y] == nil and 0 / 0 or row[y])
                end
            end
            panels[index].series[number] = series
        end
    end
    local labels = { x_label = x, y_label = y, panels = panels }
    return charts.chart(options.merge(labels, options.pick(settings, charts.schema)))
end

return M
