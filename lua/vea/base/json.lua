--- JSON. jansson reads it; the writing is here, because numbers must be both short and exact.

local errors = require "vea.base.errors"
local text = require "vea.base.text"

local M = {}

--- What null is read as, and what is written as null. Not a table, which a reader might take and fill.
M.null = newproxy(true)
getmetatable(M.null).__name = "null"

local Object = {}

--- Marks a table as an object, so that it is written as {} when it is empty.
---@param map? table
---@return table
function M.object(map)
    return setmetatable(map or {}, Object)
end

local DEEPEST = 100
local ESCAPES = { ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }

---@param value string
---@return string
local function quoted(value)
    return '"' .. text.valid_utf8(value):gsub('[%c"\\]', function(character)
        return ESCAPES[character] or ("\\u%04x"):format(character:byte())
    end) .. '"'
end

---@param value any
---@param depth integer
---@return string
local function encode(value, depth)
    local kind = type(value)
    if kind == "string" then
        return quoted(value)
    elseif kind == "number" then
        return math.abs(value) < math.huge and text.exact(value) or "null"
    elseif kind == "boolean" then
        return tostring(value)
    elseif value == nil or value == M.null then
        return "null"
    elseif kind ~= "table" or depth > DEEPEST then
        errors.raise("cannot write %s as JSON", kind == "table" and "so deep a nest" or errors.show(value))
    end
    local keys, parts = {}, {}
    for key in pairs(value) do
        if type(key) ~= "string" and type(key) ~= "number" then
            errors.raise("cannot write %s as a JSON key", errors.show(key))
        end
        keys[#keys + 1] = key
    end
    if #keys == #value and getmetatable(value) ~= Object then
        for index = 1, #value do
            parts[index] = encode(value[index], depth + 1)
        end
        return "[" .. table.concat(parts, ",") .. "]"
    end
    table.sort(keys, function(a, b)
        return tostring(a) < tostring(b)
    end)
    for index, key in ipairs(keys) do
        parts[index] = quoted(tostring(key)) .. ":" .. encode(value[key], depth + 1)
    end
    return "{" .. table.concat(parts, ",") .. "}"
end

--- One line of JSON, with sorted keys and numbers that read back exactly. NaN and infinities become null.
---@param value any
---@return string
function M.encode(value)
    return encode(value, 0)
end

--- A file's text: an object whose last field is a list with a line for each entry, for people to read.
---@param fields table<string, any> the other fields; at least one
---@param name string
---@param list any[]
---@return string
function M.encode_with_list(fields, name, list)
    local lines = {}
    for index, entry in ipairs(list) do
        lines[index] = M.encode(entry)
    end
    return ("%s,%s:[\n%s\n]}\n"):format(M.encode(fields):sub(1, -2), quoted(name), table.concat(lines, ",\n"))
end

--- The value that a JSON text holds, or nil and what is wrong. Duplicate keys are wrong.
---@param source string
---@return any
---@return string? problem
function M.decode(source)
    return require "vea.jansson"(source, M.null)
end

return M
