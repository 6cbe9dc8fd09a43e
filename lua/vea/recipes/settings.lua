--- The options of a run that change a recipe: those of the kernels' quantizer that have a meaning for it.

local errors = require "vea.base.errors"
local fields_module = require "vea.recipes.fields"
local options = require "vea.base.options"

local M = {}

local SWITCHES = { "smooth_q", "smooth_k", "smooth_v", "balance", "rotate", "rotate_v" }

--- Each of these sets the `range` of a rounding that has a scale.
local RANGES = { q_clip = "q", k_clip = "k", v_range = "v" }

--- What a block's largest magnitude becomes; nil where there is no scale.
---@param info any a vea_rounding_info
---@return number?
local function range_of(info)
    return info.range > 0 and info.range or nil
end

--- Rules for the options that a recipe takes, with its own values as their defaults.
---@param fields vea.RecipeFields
---@return table<string, vea.Rule>
function M.schema(fields)
    local schema, info = {}, fields_module.describe(fields)
    for _, name in ipairs(SWITCHES) do
        schema[name] = { type = "boolean", default = fields[name] ~= nil }
    end
    for name, operand in pairs(RANGES) do
        local range = range_of(info[operand])
        schema[name] = range and { type = "number", above = 0, default = operand == "v" and range or 1 }
    end
    return schema
end

--- The fields that a run has, with its options.
---@param fields vea.RecipeFields
---@param settings table<string, any>
---@param out_dtype? string
---@return vea.RecipeFields
function M.applied(fields, settings, out_dtype)
    local changed, info = options.merge(fields), fields_module.describe(fields)
    for _, name in ipairs(SWITCHES) do
        if settings[name] ~= nil then
            changed[name] = settings[name] and (fields[name] or true)
        end
    end
    for name, operand in pairs(RANGES) do
        local own = settings[name] and range_of(info[operand])
        local range = own and (operand == "v" and settings[name] or own / settings[name])
        changed[operand] = range ~= own and options.merge(fields[operand], { range = range })
            or fields[operand]
    end
    if out_dtype and fields.output and fields.output.format ~= out_dtype then
        local format = type(fields.output.format) == "string" and fields.output.format or "a codebook"
        errors.raise("out_dtype is %s, but the recipe's output is %s", out_dtype, format)
    end
    changed.output = fields.output or out_dtype
    return fields_module.check(changed, "the recipe, with the run's options")
end

return M
