--- A recipe without each field that should lower its error, so that the budget can say what it buys.

local fields_module = require "vea.recipes.fields"
local options = require "vea.base.options"

local M = {}

--- Each gives a rounding without its field, or nil if it has none.
---@type table<string, fun(rounding: table, info: any): table?>
local OF_A_ROUNDING = {}

function OF_A_ROUNDING.zero(rounding, info)
    local bits = type(rounding.format) == "string" and rounding.format:match("^uint(%d+)$")
    local signed = bits == "1" and { -1, 1 } or bits and "int" .. bits
    return info.has_zero and options.merge(rounding, { format = signed, zero = false }) or nil
end

--- In its place come as many levels, equally spaced.
function OF_A_ROUNDING.codebook(rounding)
    local format, levels, count, low, high = rounding.format, {}, 16, -1, 1
    if type(format) == "table" then
        count, low, high = #format, math.min(unpack(format)), math.max(unpack(format))
    elseif format ~= "nf4" then
        return nil
    end
    for index = 1, count do
        levels[index] = low + (high - low) * (index - 1) / (count - 1)
    end
    return options.merge(rounding, { format = levels })
end

function OF_A_ROUNDING.outliers(rounding)
    return rounding.outliers and options.merge(rounding, { outliers = false }) or nil
end

--- By the name of the field that each lacks.
---@param fields vea.RecipeFields
---@return table<string, vea.RecipeFields>
function M.of(fields)
    local ablations, info = {}, fields_module.describe(fields)
    for name, without in pairs(OF_A_ROUNDING) do
        for _, operand in ipairs(fields_module.operands) do
            local changed = type(fields[operand]) == "table" and without(fields[operand], info[operand])
            ablations[name] = changed and options.merge(ablations[name] or fields, { [operand] = changed })
                or ablations[name]
        end
    end
    for _, name in ipairs { "exact", "before_rope", "rotate_v" } do
        if fields[name] then
            ablations[name] = options.merge(fields)
            ablations[name][name] = nil
        end
    end
    return ablations
end

return M
