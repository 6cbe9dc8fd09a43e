--- A recipe's fields: in the one form that names it, and as source text. The core checks them.

local ffi = require "ffi"
local field = require "vea.base.field"
local json = require "vea.base.json"
local options = require "vea.base.options"

--- Checked: each rounding is a table or a function, and what is false or at its default is left out.
---@alias vea.RecipeFields table<string, any>

local M = {}

--- What a Lua function may round.
M.operands = { "q", "k", "p", "v" }

--- What a rounding may.
M.roundings = { "q", "k", "p", "v", "accumulate", "output" }

local DEFAULTS =
    { tile_keys = 128, maximum = "running", exp = "exact", denominator = "exact", smooth_q_keys = "auto" }

---@param fields table
---@param head_dim? integer
---@param caller? string
---@return any a vea_recipe_info
function M.describe(fields, head_dim, caller)
    return field.describe("recipe", fields, head_dim or 1, caller or "the recipe")
end

--- The field through which a row depends on other rows or on later keys, if there is one.
---@param fields vea.RecipeFields
---@return string?
function M.looks_ahead(fields)
    local name = M.describe(fields).looks_ahead
    return name ~= nil and ffi.string(name) or nil
end

---@param value any
---@return any
local function copy(value)
    if type(value) ~= "table" then
        return value
    end
    local copied = {}
    for key, item in pairs(value) do
        copied[key] = copy(item)
    end
    return copied
end

--- A checked copy of a recipe's fields.
---@param given table
---@param caller string
---@return vea.RecipeFields
function M.check(given, caller)
    M.describe(given, 1, caller)
    local fields = {}
    for name, value in pairs(given) do
        fields[name] = value ~= DEFAULTS[name] and copy(value) or nil
    end
    for _, name in ipairs(M.roundings) do
        local value = fields[name]
        local is_format = type(value) == "string" or type(value) == "table" and value[1]
        fields[name] = is_format and { format = value } or value
    end
    return fields
end

--- The first field that is a Lua function, if any is.
---@param fields vea.RecipeFields
---@return string?
function M.first_function(fields)
    for _, name in ipairs(M.operands) do
        if type(fields[name]) == "function" then
            return name
        end
    end
end

--- How a language writes a table with names, an entry of one, an array, true and false.
local LUA = { map = "{ %s }", entry = "%s = %s", array = "{ %s }", [true] = "true", [false] = "false" }
local PYTHON = { map = "dict(%s)", entry = "%s=%s", array = "[%s]", [true] = "True", [false] = "False" }

--- A rounding's format comes first, and the rest by name.
---@param value any
---@param syntax table<string|boolean, string>
---@return string
local function spell(value, syntax)
    if type(value) ~= "table" then
        local word = type(value) == "boolean" and syntax[value] or type(value) == "function" and "function"
        return word or json.encode(value)
    elseif value.format and next(value, next(value)) == nil then
        return spell(value.format, syntax)
    end
    local parts = {}
    for index, entry in ipairs(value) do
        parts[index] = spell(entry, syntax)
    end
    for _, name in ipairs(value[1] and {} or options.names(value)) do
        local entry = syntax.entry:format(name, spell(value[name], syntax))
        table.insert(parts, name == "format" and 1 or #parts + 1, entry)
    end
    return (value[1] and syntax.array or syntax.map):format(table.concat(parts, ", "))
end

--- The fields as the table that `vea.recipe` takes.
---@param fields vea.RecipeFields
---@return string
function M.as_lua(fields)
    return next(fields) and spell(fields, LUA) or "{}"
end

--- The recipe as a Python expression; nil if it has a function.
---@param fields vea.RecipeFields
---@return string?
function M.as_python(fields)
    return not M.first_function(fields) and (spell(fields, PYTHON):gsub("^dict", "vea_torch.Recipe")) or nil
end

return M
