--- Any Lua value as a vea_field, the form in which the core checks recipes and roundings.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"

local C = core.C

local M = {}

--- No field of a recipe is deeper or longer, and a table that holds itself must end somewhere.
local DEEPEST, LONGEST = 3, 1024

local ODD_TABLE = "a table that mixes names with a list, or is too large"

--- What each struct points to, which must live as long as it does.
local pointees = setmetatable({}, { __mode = "k" })

---@param value any
---@return boolean
local function is_c_string(value)
    return type(value) == "string" and not value:find("\0", 1, true)
end

--- The keys of a plain array or of a plain table of names; nil for any other value.
---@param value any
---@return any[]?
local function keys_of(value)
    if type(value) ~= "table" or getmetatable(value) then
        return nil
    end
    local keys, names, is_array = {}, 0, true
    for key in pairs(value) do
        keys[#keys + 1], names = key, names + (is_c_string(key) and 1 or 0)
        is_array = is_array and value[#keys] ~= nil
    end
    if #keys <= LONGEST and (is_array or names == #keys) then
        table.sort(keys)
        return keys
    end
end

---@param field any a vea_field
---@param value any
---@param depth integer
---@param kept any[]
local function fill(field, value, depth, kept)
    local kind, keys = type(value), depth < DEEPEST and keys_of(value)
    if kind == "boolean" or kind == "number" then
        field.kind = kind == "number" and C.VEA_FIELD_NUMBER or C.VEA_FIELD_BOOLEAN
        field.number = value == true and 1 or value or 0
    elseif kind == "function" then
        field.kind = C.VEA_FIELD_FUNCTION
    elseif keys then
        local items = ffi.new("vea_field[?]", #keys) --[[@as any]]
        kept[#kept + 1] = { items, keys }
        field.kind, field.items, field.count =
            keys[1] == 1 and C.VEA_FIELD_LIST or C.VEA_FIELD_TABLE, items, #keys
        for index, key in ipairs(keys) do
            items[index - 1].name = type(key) == "string" and key or nil
            fill(items[index - 1], value[key], depth + 1, kept)
        end
    else
        local is_plain = kind == "table" and not getmetatable(value)
        kept[#kept + 1] = is_c_string(value) and value or is_plain and ODD_TABLE or errors.show(value)
        field.kind, field.text = is_c_string(value) and C.VEA_FIELD_TEXT or C.VEA_FIELD_OTHER, kept[#kept]
    end
end

---@param value any
---@return any a vea_field
function M.struct(value)
    local field = ffi.new("vea_field")
    pointees[field] = {}
    fill(field, value, 0, pointees[field])
    return field
end

--- Has the core check and describe a value. A refusal starts with the caller's name.
---@param kind "rounding"|"recipe"
---@param value any
---@param columns integer
---@param caller string
---@return any a vea_rounding_info or vea_recipe_info
function M.describe(kind, value, columns, caller)
    local info = ffi.new(("vea_%s_info"):format(kind))
    if C[("vea_%s_describe"):format(kind)](M.struct(value), columns, info) ~= C.VEA_OK then
        errors.raise("%s: %s", caller, ffi.string(C.vea_last_error()))
    end
    return info
end

return M
