--- Roundings: a format with its blocks and scales, as `fake_quantize` and recipes take them. The core knows
--- the formats, the defaults and what contradicts what; this checks the types.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local kinds = require "vea.tensors.kinds"
local object = require "vea.tensors.object"
local operands = require "vea.tensors.operands"
local options = require "vea.base.options"
local shapes = require "vea.tensors.shapes"

---@class vea.Rounding
---@field format string
---@field block? integer[]
---@field scale? string
---@field outer? integer[]
---@field interleave? integer[]
---@field range? number
---@field rounding? string
---@field seed? integer

---@class vea.Tensor
local Tensor = object.Tensor

local M = {}

local PAIRS = { block = "{ rows, columns }", outer = "{ rows, columns }", interleave = "{ ways, run }" }
local PAIR_ENTRY = { type = "integer", min = 0, max = 2 ^ 30 }

--- Rules for a rounding's fields.
---@type table<string, vea.Rule>
M.schema = {
    format = { type = "string", required = true },
    block = {},
    scale = { type = "string" },
    outer = {},
    interleave = {},
    range = { type = "number", above = 0 },
    rounding = { one_of = { "nearest", "zero", "stochastic" } },
    seed = { type = "integer", min = 0 },
}

--- A checked copy of a rounding, as a table.
---@param given any
---@param label string
---@param schema? table<string, vea.Rule> where it has other fields than the usual
---@return vea.Rounding
function M.check(given, label, schema)
    options.value(given, { type = "string|table" }, label)
    given = type(given) == "string" and { format = given } or given
    local rounding = options.check(given, schema or M.schema, label)
    for name, form in pairs(PAIRS) do
        local pair, place = rounding[name], ("%s: %s"):format(label, name)
        if pair ~= nil then
            rounding[name] = type(pair) == "table" and shapes.check(pair, place) or {}
            if #rounding[name] ~= 2 then
                local shown = type(pair) == "table" and shapes.text(pair) or errors.show(pair)
                errors.raise("%s must be two integers, %s, not %s", place, form, shown)
            end
            options.value(math.max(unpack(pair)), PAIR_ENTRY, place .. ": each entry")
        end
    end
    return rounding
end

--- The vea_rounding of a checked rounding. It borrows that table's strings.
---@param rounding vea.Rounding
---@return any
function M.struct(rounding)
    local struct = core.struct("vea_rounding", options.pick(rounding, M.schema))
    for _, name in ipairs { "block", "outer", "interleave", "seed" } do
        struct["has_" .. name] = rounding[name] ~= nil
    end
    return struct
end

--- The vea_rounding_info of a checked rounding.
---@param rounding vea.Rounding
---@param label string
---@return any
function M.describe(rounding, label)
    local info = core.struct("vea_rounding_info")
    core.call("vea_rounding_describe", M.struct(rounding), label, info)
    return info
end

--- The values that the elements would have in a low-bit format, as f32 (or f64, where f32 is too narrow).
--- `rounding` is a format such as "e4m3" or "int4", a standard ("mxfp8", "mxfp4" or "nvfp4"), or a table:
---   format     its name
---   block      `{ a, b }`: the elements of the last two axes that share a scale; 0, the default, is all
---   scale      "f32", "e8m0", "none", or a float format such as "e4m3"
---   outer      `{ a, b }`: larger blocks, whose f32 scale fits the others into their format
---   rounding   "nearest" (the default), "zero" or "stochastic", which takes a `seed`
--- docs/recipes.md has the rest.
---@param rounding string|vea.Rounding
---@return vea.Tensor
function Tensor:fake_quantize(rounding)
    local shape, mixture = object.shape_of(object.layout(self)), operands.mix({ self }, 1)
    local checked = M.check(rounding, "fake_quantize: the rounding")
    local is_wide = M.describe(checked, "fake_quantize").dtype == core.C.VEA_F64
    local result = object.new(shape, kinds.dtype_code(is_wide and "f64" or mixture.float))
    core.call("vea_tensor_fake_quantize", M.struct(checked), object.struct(result), operands.on_host(self))
    return operands.sent_back(result, mixture)
end

return M
