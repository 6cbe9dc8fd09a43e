--- A recipe as plain data, which a saved run keeps. A Lua function cannot be kept, so a token stands for it.

local errors = require "vea.base.errors"
local fields_module = require "vea.recipes.fields"
local options = require "vea.base.options"

local M = {}

local VERSION = 2

--- From function to token, and from token to function.
local known = {}

---@param rounder function
---@param token string
---@return function
local function remember(rounder, token)
    known[rounder], known[token] = token, rounder
    return rounder
end

--- No other process makes the same token.
---@param rounder function
---@return string
local function token_of(rounder)
    if not known[rounder] then
        remember(rounder, ("%s at %d"):format(tostring(rounder), os.time()))
    end
    return known[rounder]
end

---@param fields vea.RecipeFields
---@return table<string, any>
function M.of(fields)
    local definition = options.merge(fields)
    for _, name in ipairs(fields_module.operands) do
        if type(fields[name]) == "function" then
            definition[name] = { lua = token_of(fields[name]) }
        end
    end
    return definition
end

--- What a run keeps. The version tells which defaults its fields rest on.
---@param fields vea.RecipeFields
---@return table<string, any>
function M.stored(fields)
    return options.merge(M.of(fields), { version = VERSION })
end

--- Spells out the defaults of vea 0.2, whose definitions have no version, where they differ from today's.
---@param fields table
---@param smooths_q boolean
local function pin_first_defaults(fields, smooths_q)
    for _, name in ipairs(fields_module.roundings) do
        local rounding = fields[name]
        if type(rounding) == "table" and tostring(rounding.format):find("^uint") then
            fields[name] = options.merge(rounding, { zero = false })
        end
    end
    fields.smooth_q_keys = smooths_q and "unrounded" or nil
end

--- The fields of a definition, which may come from a stranger.
---@param definition any
---@param settings? table<string, any> the options of the run that it comes from
---@return vea.RecipeFields
function M.fields(definition, settings)
    local fields = options.merge(options.value(definition, { type = "table" }, "its recipe"))
    if fields.version == nil then
        pin_first_defaults(fields, fields.smooth_q or (settings or {}).smooth_q)
    elseif fields.version ~= VERSION then
        errors.raise("its recipe has the version %s: get a newer vea", errors.show(fields.version))
    end
    fields.version = nil
    for _, name in ipairs(fields_module.operands) do
        local token = type(fields[name]) == "table" and fields[name].lua
        local function missing()
            errors.raise(
                "the %s of this run's recipe was a Lua function, which a file cannot hold: define the recipe"
                    .. " again, and run it on run.problem",
                name
            )
        end
        fields[name] = type(token) == "string" and (known[token] or remember(missing, token)) or fields[name]
    end
    return fields_module.check(fields, "its recipe")
end

return M
