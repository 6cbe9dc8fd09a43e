--- The stored form of a sweep: a header with the grid, and the rows. In JSON Lines each is a line; in JSON
--- the header has the rows as a field.

local errors = require "vea.base.errors"
local files = require "vea.base.files"
local json = require "vea.base.json"
local options = require "vea.base.options"
local grids = require "vea.sweeps.grid"
local text = require "vea.base.text"

local M = {}

local FORMAT, VERSION = "vea-sweep", 1
local MOST_BYTES = 1e9
local NOT_A_SWEEP = "%s does not hold a sweep's results, as --results and --json write them"
local HEADER_START, HEADER_MARK = '{"axes":[', '"format":"' .. FORMAT .. '"'
local NONFINITE = { nan = 0 / 0, inf = math.huge, ["-inf"] = -math.huge }

---@param grid vea.Grid
---@return table<string, any>
local function header_of(grid)
    local points = {}
    for index, point in ipairs(grid.points) do
        points[index] = {}
        for position, axis in ipairs(grid.axes) do
            points[index][position] = point[axis]
        end
    end
    return {
        format = FORMAT,
        version = VERSION,
        axes = grid.axes,
        columns = grid.columns or {},
        settings = json.object(options.merge(grid.settings or {})),
        inputs = grid.inputs and json.object(options.merge(grid.inputs)),
        code = grid.code and json.object(options.merge(grid.code)),
        points = points,
    }
end

--- JSON has no NaN or infinity: they are null, and `_nonfinite` says which each was.
---@param row vea.Row
---@return table<string, any>
local function fields_of(row)
    local fields = options.merge(row)
    for name, value in pairs(row) do
        if type(value) == "number" and (value ~= value or math.abs(value) == math.huge) then
            fields._nonfinite = fields._nonfinite or {}
            fields._nonfinite[name] = text.exact(value)
        end
    end
    return fields
end

--- A row as one line.
---@param row vea.Row
---@return string
function M.encode_row(row)
    return json.encode(fields_of(row))
end

--- A whole file of JSON Lines.
---@param grid vea.Grid
---@param rows vea.Row[]
---@return string
function M.encode_lines(grid, rows)
    local lines = { json.encode(header_of(grid)) }
    for index, row in ipairs(rows) do
        lines[index + 1] = M.encode_row(row)
    end
    return table.concat(lines, "\n") .. "\n"
end

--- A whole file of JSON.
---@param grid vea.Grid
---@param rows vea.Row[]
---@return string
function M.encode_document(grid, rows)
    local entries = {}
    for index, row in ipairs(rows) do
        entries[index] = fields_of(row)
    end
    return json.encode_with_list(header_of(grid), "rows", entries)
end

---@param value any
---@return boolean
local function is_scalar(value)
    return type(value) ~= "table" and value ~= nil and value ~= json.null
end

---@param value any
---@return boolean
local function is_string(value)
    return type(value) == "string"
end

--- Whether a value is an array, or with `key_type` "string" an object, of entries that all pass a test.
---@param value any
---@param key_type "number"|"string"
---@param test fun(entry: any): boolean
---@return boolean
local function all(value, key_type, test)
    if type(value) ~= "table" then
        return false
    end
    for key, entry in pairs(value) do
        if type(key) ~= key_type or not test(entry) then
            return false
        end
    end
    return true
end

---@param header any
---@param path string
---@return vea.Grid
local function decode_header(header, path)
    if type(header) ~= "table" or header.format ~= FORMAT then
        errors.raise(NOT_A_SWEEP, path)
    elseif type(header.version) == "number" and header.version > VERSION then
        local message = "%s has version %s of the sweep format, and this vea reads up to %d: update vea"
        errors.raise(message, path, header.version, VERSION)
    end
    local sound = header.version == VERSION
        and all(header.axes, "number", is_string)
        and all(header.columns, "number", is_string)
        and all(header.settings, "string", is_scalar)
        and all(header.inputs or {}, "string", is_string)
        and all(header.code or {}, "string", is_string)
        and all(header.points, "number", function(point)
            return all(point, "number", is_scalar) and #point == #header.axes
        end)
    if not sound then
        errors.raise("%s is damaged: its header does not describe a sweep", path)
    end
    local grid = { axes = header.axes, columns = header.columns, settings = header.settings, points = {} }
    grid.inputs, grid.code = header.inputs, header.code
    for index, values in ipairs(header.points) do
        grid.points[index] = {}
        for position, axis in ipairs(grid.axes) do
            grid.points[index][axis] = values[position]
        end
    end
    return grid
end

--- Other programs write null for a number that JSON lacks.
---@param value any
---@return any
local function null_as_nan(value)
    for index, element in ipairs(type(value) == "table" and value or {}) do
        value[index] = element == json.null and 0 / 0 or element
    end
    return value == json.null and 0 / 0 or value
end

---@param fields any
---@return vea.Row?
local function decode_row(fields)
    if type(fields) ~= "table" or not all(fields._nonfinite or {}, "string", is_string) then
        return nil
    end
    local row = {}
    for name, value in pairs(fields) do
        row[name] = null_as_nan(value)
    end
    if fields.failure == json.null then
        row.failure = nil
    end
    for name, spelling in pairs(fields._nonfinite or {}) do
        row[name] = NONFINITE[spelling] or json.null
    end
    row._nonfinite = nil
    local sound = all(row, "string", function(value)
        return is_scalar(value) or all(value, "number", is_scalar)
    end)
    return sound and (row.failure == nil or is_string(row.failure)) and row or nil
end

--- A file's text. One of another kind, which may be huge, is refused from its start.
---@param path string
---@return string
function M.read(path)
    return files.read_text(path, function(start, size)
        if start ~= "" and not start:find("^%s*{") then
            errors.raise(NOT_A_SWEEP, path)
        elseif size > MOST_BYTES then
            local message = "%s has %.0f bytes, and the limit for a sweep's results is %.0f"
            errors.raise(message, path, size, MOST_BYTES)
        end
    end)
end

--- The texts of the files that `cat` joined into this one. An empty file, which a shard leaves if it is
--- killed as it begins, has none.
---@param source string
---@return string[]
function M.parts(source)
    local parts, from, seen = {}, 1, false
    local start = source:find(HEADER_START, 1, true)
    while start do
        local following = source:find(HEADER_START, start + 1, true)
        local line = source:sub(start, following or -1):match("^[^\n]*")
        if line:find(HEADER_MARK, 1, true) then
            if seen then
                parts[#parts + 1], from = source:sub(from, start - 1):gsub(files.BOM .. "%s*$", ""), start
            end
            seen = true
        end
        start = following
    end
    parts[#parts + 1] = source ~= "" and source:sub(from) or nil
    return parts
end

--- Reads either form. A last line that a kill cut short is left out; any other fault is an error.
---@param source string
---@param path string for messages
---@return vea.Grid
---@return vea.Row[]
function M.decode(source, path)
    if M.parts(source)[2] then
        errors.raise(
            "%s holds several files of results, as `cat` joins them: `vea merge` makes one of it",
            path
        )
    end
    local first_line, rest = source:match("^%s*([^\n]*)\n?(.*)$")
    local header, problem = json.decode(first_line)
    if header == nil then
        rest, header, problem = "", json.decode(source)
    end
    if header == nil and source:find('"' .. FORMAT .. '"', 1, true) then
        errors.raise("%s is damaged: it is not JSON (%s)", path, problem)
    end
    local grid, entries = decode_header(header, path), header.rows or {}
    if type(entries) ~= "table" or next(entries) and not entries[1] then
        errors.raise("%s is damaged: its rows are not an array", path)
    end
    for line, ending in rest:gmatch("([^\n]+)(\n?)") do
        entries[#entries + 1] = line:find("%S") and (json.decode(line) or ending ~= "" and json.null) or nil
    end
    local keys, rows = grids.keys(grid), {}
    for index, fields in ipairs(entries) do
        rows[index] = decode_row(fields)
        if fields == json.null then
            errors.raise("%s is damaged: its row %d is not JSON", path, index)
        elseif type(fields) == "table" and fields.format == FORMAT and type(fields.axes) == "table" then
            errors.raise("%s is damaged: its row %d is the header of another sweep", path, index)
        elseif not rows[index] then
            local message = "%s is damaged: its row %d is not made of numbers, strings, booleans and arrays"
            errors.raise(message, path, index)
        elseif not keys[grids.key(grid.axes, rows[index])] then
            errors.raise("%s is damaged: its row %d is not one of its points", path, index)
        end
    end
    return grid, rows
end

return M
