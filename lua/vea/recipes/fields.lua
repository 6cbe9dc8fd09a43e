--- A recipe's fields: their checks, and the same fields as a vea_recipe and as source text.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local json = require "vea.base.json"
local options = require "vea.base.options"
local rounding = require "vea.tensors.rounding"

local C = core.C

--- Checked: each rounding is a table or a function, and what is false or at its default is left out.
---@alias vea.RecipeFields table<string, any>

local M = {}

--- What a Lua function may round.
M.operands = { "q", "k", "p", "v" }

--- What a rounding may, in data-flow order.
M.stages = { "q", "k", "p", "v", "accumulate", "output" }

local SWITCH = { type = "boolean" }
local OPERAND = { type = "string|table|function", one_of = { false } }
local RESULT = { type = "string|table", one_of = { false } }
local KEYS = { type = "integer", min = 1, max = 2 ^ 30 }

---@type table<string, vea.Rule>
M.schema = {
    q = OPERAND,
    k = OPERAND,
    p = OPERAND,
    v = OPERAND,
    accumulate = RESULT,
    output = RESULT,
    smooth_q = options.merge(KEYS, { type = "boolean|integer" }),
    smooth_k = SWITCH,
    smooth_v = SWITCH,
    balance = SWITCH,
    rotate = SWITCH,
    tile_keys = options.merge(KEYS, { max = C.VEA_RECIPE_MAX_TILE_KEYS }),
    maximum = { one_of = { "running", "tile" } },
    exp = { type = "table", one_of = { "exact", "linear" } },
    denominator = { one_of = { "exact", "rounded" } },
}

M.defaults = { tile_keys = 128, maximum = "running", exp = "exact", denominator = "exact" }

local ACCUMULATE_SCHEMA = options.merge(
    options.pick(rounding.schema, { format = 1, scale = 1, rounding = 1, seed = 1 }),
    { step = KEYS, flush = options.merge(KEYS, { min = 0 }) }
)

---@param given table
---@param label string
---@return number[]
local function check_polynomial(given, label)
    local coefficients = {}
    for _ in pairs(given) do
        local index = #coefficients + 1
        coefficients[index] = options.value(given[index], { type = "number" }, label .. ": each coefficient")
    end
    if #coefficients == 0 or #coefficients > C.VEA_MAX_EXP_TERMS then
        errors.raise(
            "%s must have from 1 to %d coefficients, not %d",
            label,
            C.VEA_MAX_EXP_TERMS,
            #coefficients
        )
    end
    return coefficients
end

--- The structs that each vea_recipe points to.
local pointees = setmetatable({}, { __mode = "k" })

--- The vea_recipe, without the roundings that are functions. It borrows the fields' strings.
---@param fields vea.RecipeFields
---@return any
function M.struct(fields)
    local accumulate, polynomial = fields.accumulate or {}, type(fields.exp) == "table" and fields.exp or {}
    local struct = core.struct("vea_recipe", {
        smooth_q = fields.smooth_q ~= nil,
        q_mean_rows = tonumber(fields.smooth_q),
        smooth_k = fields.smooth_k,
        smooth_v = fields.smooth_v,
        balance = fields.balance,
        rotate = fields.rotate,
        tile_keys = fields.tile_keys,
        tile_maximum = fields.maximum == "tile",
        rounded_denominator = fields.denominator == "rounded",
        linear_exp = fields.exp == "linear",
        exp_terms = #polynomial,
        step = accumulate.step,
        flush = accumulate.flush == 0 and C.VEA_NEVER_FLUSH or accumulate.flush,
    })
    for index, coefficient in ipairs(polynomial) do
        struct.exp_polynomial[index - 1] = coefficient
    end
    pointees[struct] = { fields }
    for _, name in ipairs(M.stages) do
        if type(fields[name]) == "table" then
            pointees[struct][name] = rounding.struct(fields[name])
            struct[name] = pointees[struct][name]
        end
    end
    return struct
end

--- A checked copy of a recipe's fields.
---@param given table
---@param caller string
---@return vea.RecipeFields
function M.check(given, caller)
    local fields = options.check(given, M.schema, caller)
    for name, value in pairs(fields) do
        fields[name] = value ~= M.defaults[name] and value or nil
    end
    for _, name in ipairs(M.stages) do
        if fields[name] and type(fields[name]) ~= "function" then
            local schema = name == "accumulate" and ACCUMULATE_SCHEMA or nil
            fields[name] = rounding.check(fields[name], ("%s: %s"):format(caller, name), schema)
        end
    end
    if type(fields.exp) == "table" then
        fields.exp = check_polynomial(fields.exp, caller .. ": exp")
    end
    local ok, failure = pcall(core.call, "vea_recipe_check", M.struct(fields))
    if not ok then
        errors.raise("%s: %s", caller, errors.cause(failure))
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

--- How a language writes a table with names, an entry of one, an array, and true.
local LUA = { map = "{ %s }", entry = "%s = %s", array = "{ %s }", yes = "true" }
local PYTHON = { map = "dict(%s)", entry = "%s=%s", array = "[%s]", yes = "True" }

--- A rounding's format comes first, and the rest by name.
---@param value any
---@param syntax table<string, string>
---@return string
local function spell(value, syntax)
    if type(value) ~= "table" then
        return value == true and syntax.yes or type(value) == "function" and "function" or json.encode(value)
    elseif value.format and next(value, next(value)) == nil then
        return json.encode(value.format)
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
