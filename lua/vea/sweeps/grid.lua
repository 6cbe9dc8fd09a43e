--- A sweep's grid: its axes, and every point along them.

local errors = require "vea.base.errors"
local options = require "vea.base.options"
local text = require "vea.base.text"

---@alias vea.Scalar number|string|boolean
---@alias vea.Row table<string, any> a point's place on each axis, and what was measured there

---@class vea.Grid
---@field axes string[]
---@field points vea.Row[] in the order that they run
---@field settings? table<string, vea.Scalar> what else the results depend on
---@field inputs? table<string, string> the checksum of each file that they depend on, if that was recorded
---@field read? table<string, string> those of them that vea read before the sweep started
---@field code? table<string, string> the same for the code that made them
---@field columns? string[] the measurements that come first
---@field journal? string the file that a running or finished sweep wrote its rows to

local M = { SCALAR = { type = "number|string|boolean" } }

local MOST_POINTS = 1e6

--- A value as text that tells it from every other.
---@param value any
---@return string
function M.spell(value)
    if type(value) == "table" then
        local parts = {}
        for index, part in ipairs(value) do
            parts[index] = M.spell(part)
        end
        return "{" .. table.concat(parts, ", ") .. "}"
    elseif type(value) == "number" then
        return text.exact(value == 0 and 0 or value)
    end
    return type(value) == "string" and '"' .. text.printable((value:gsub('["\\]', "\\%0"))) .. '"'
        or tostring(value)
end

--- Names a point, for messages and as a key: `kind = "flat", v_range = 2`.
---@param names string[]
---@param row vea.Row
---@return string
function M.key(names, row)
    local parts = {}
    for index, name in ipairs(names) do
        parts[index] = text.brief(name) .. " = " .. M.spell(row[name])
    end
    return table.concat(parts, ", ")
end

--- The axes as `{ name, values }`: those in the array part in their order, then the named ones sorted.
---@param given table
---@return { name: string, values: table|function }[]
local function list_axes(given)
    local axes, named, seen = {}, options.merge(given), {}
    local function add(name, values)
        if type(name) ~= "string" then
            errors.raise("vea.sweep: write axes as { { kind = {...} }, { v_range = {...} } }")
        elseif seen[name] or name == "failure" or name:find("^_") then
            errors.raise("vea.sweep: the axis name %s is taken", errors.show(name))
        end
        seen[name] = options.value(values, { type = "table|function" }, "vea.sweep: the axis " .. name)
        axes[#axes + 1] = { name = name, values = values }
    end
    for index, entry in ipairs(given) do
        local name = type(entry) == "table" and next(entry)
        add(name and next(entry, name) == nil and name, name and entry[name])
        named[index] = nil
    end
    for name in pairs(named) do
        if type(name) ~= "string" then
            add(name)
        end
    end
    for _, name in ipairs(options.names(named)) do
        add(name, named[name])
    end
    return axes[1] and axes or errors.raise("vea.sweep: there must be at least one axis")
end

--- An axis's values at a point.
---@param axis { name: string, values: table|function }
---@param point vea.Row
---@return vea.Scalar[]
local function values_at(axis, point)
    local values = type(axis.values) == "function" and axis.values(options.merge(point)) or axis.values
    if type(values) ~= "table" or values[1] == nil then
        errors.raise("vea.sweep: the axis %s needs an array of one or more values", axis.name)
    end
    return values --[[@as table]]
end

--- Calls `visit` with the point and each of an axis's values.
---@param axis { name: string }
---@param values vea.Scalar[]
---@param point vea.Row
---@param visit fun(point: vea.Row)
local function extend(axis, values, point, visit)
    local label, seen = "vea.sweep: a value of the axis " .. axis.name, {}
    for index = 1, table.maxn(values) do
        local value = options.value(values[index], M.SCALAR, label)
        if seen[value] then
            errors.raise("vea.sweep: the axis %s has %s twice", axis.name, errors.show(value))
        end
        seen[value] = true
        visit(options.merge(point, { [axis.name] = value }))
    end
end

--- Every combination of the axes' values, the last axis changing fastest. An axis that is a function gives
--- its values for the point so far.
---@param given table
---@return vea.Grid
function M.make(given)
    local axes, names, last_function = list_axes(given), {}, 1
    for index, axis in ipairs(axes) do
        names[index], last_function = axis.name, type(axis.values) == "function" and index or last_function
    end
    local points_per_value = 1
    for index = last_function + 1, #axes do
        points_per_value = points_per_value * #values_at(axes[index], {})
    end

    -- The points are counted before they are made, so that too many are refused at once.
    local branches, count = {}, 0
    local function find_branches(depth, point)
        local values = values_at(axes[depth], point)
        if depth < last_function then
            return extend(axes[depth], values, point, function(longer)
                find_branches(depth + 1, longer)
            end)
        end
        count = count + #values * points_per_value
        if count > MOST_POINTS then
            errors.raise("vea.sweep: the axes make more than %d points", MOST_POINTS)
        end
        branches[#branches + 1] = { point = point, values = options.merge(values) }
    end
    find_branches(1, {})

    local points = {}
    local function add_points(depth, point, values)
        if not axes[depth] then
            points[#points + 1] = point
            return
        end
        extend(axes[depth], values or axes[depth].values, point, function(longer)
            add_points(depth + 1, longer)
        end)
    end
    for _, branch in ipairs(branches) do
        add_points(last_function, branch.point, branch.values)
    end
    return { axes = names, points = points }
end

--- Why rows of one grid cannot stand beside those of another; nil if they can.
---@param one vea.Grid
---@param other vea.Grid
---@return string?
function M.difference(one, other)
    local axes, other_axes = table.concat(one.axes, ", "), table.concat(other.axes, ", ")
    if axes ~= other_axes then
        return ("its axes are %s, not %s"):format(axes, other_axes)
    end
    local inputs, other_inputs = one.inputs or {}, other.inputs or {}
    for _, path in ipairs(options.names(inputs)) do
        if other_inputs[path] and other_inputs[path] ~= inputs[path] then
            return ("its input %s had other contents"):format(text.printable(path))
        end
    end
    local settings, other_settings = one.settings or {}, other.settings or {}
    for _, name in ipairs(options.names(options.merge(settings, other_settings))) do
        local value, other_value = M.spell(settings[name]), M.spell(other_settings[name])
        local checksum = inputs[settings[name]] -- two paths may lead to the same contents
        if value ~= other_value and not (checksum and checksum == other_inputs[other_settings[name]]) then
            return ("its %s is %s, not %s"):format(text.printable(name), value, other_value)
        end
    end
end

--- The set of a grid's keys.
---@param grid vea.Grid
---@return table<string, boolean>
function M.keys(grid)
    local keys = {}
    for _, point in ipairs(grid.points) do
        keys[M.key(grid.axes, point)] = true
    end
    return keys
end

--- Rows that are given by key, in the grid's order.
---@param grid vea.Grid
---@param by_key table<string, vea.Row>
---@return vea.Row[]
function M.in_order(grid, by_key)
    local rows = {}
    for _, point in ipairs(grid.points) do
        rows[#rows + 1] = by_key[M.key(grid.axes, point)]
    end
    return rows
end

--- The names in any row: the axes, the grid's columns, the others sorted, and `failure` last.
---@param grid vea.Grid
---@param rows vea.Row[]
---@return string[]
function M.columns(grid, rows)
    local unplaced, names = {}, {}
    for _, row in ipairs(rows) do
        for name in pairs(row) do
            unplaced[name] = true
        end
    end
    local failed = unplaced.failure
    unplaced.failure = nil
    for _, name in ipairs(grid.axes) do
        unplaced[name] = true
    end
    for _, group in ipairs { grid.axes, grid.columns or {}, options.names(unplaced) } do
        for _, name in ipairs(group) do
            names[#names + 1], unplaced[name] = unplaced[name] and name, nil
        end
    end
    names[#names + 1] = failed and "failure"
    return names
end

return M
