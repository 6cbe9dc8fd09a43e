--- New tensors.

local access = require "vea.tensors.access"
local arity = require "vea.base.arity"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local object = require "vea.tensors.object"
local options = require "vea.base.options"
local shapes = require "vea.tensors.shapes"
local tensors = require "vea.tensors.tensor"

local C = core.C

local M = {}

local PLACEMENT = {
    dtype = { one_of = tensors.dtype_names, default = "f32" },
    device = { type = "string", default = "cpu" },
}
local RANDOM = options.merge(PLACEMENT, {
    seed = { type = "integer", min = 0 },
    stream = { type = "integer", min = 0 },
})

---@param shape any
---@param settings table
---@param caller string
---@return vea.Tensor
local function allocate(shape, settings, caller)
    local device = tensors.device(settings.device, caller .. ": device")
    shape = shapes.check(shape, caller .. ": the shape")
    return object.new(shape, tensors.dtype_code(settings.dtype), device)
end

--- A tensor of zeros. Options: `dtype` ("f32") and `device` ("cpu").
---@param shape integer[]
---@param settings? { dtype?: string, device?: string }
---@return vea.Tensor
function M.zeros(shape, settings)
    return allocate(shape, options.check(settings, PLACEMENT, "vea.zeros"), "vea.zeros")
end

local unseeded_calls = 0

---@param name string "randn" or "rand"
---@param shape any
---@param settings any
---@return vea.Tensor
local function draw(name, shape, settings)
    local checked = options.check(settings, RANDOM, "vea." .. name)
    local result = allocate(shape, checked, "vea." .. name)
    local on_host = checked.device == "cpu" and result or M.zeros(shape, { dtype = checked.dtype })
    unseeded_calls = unseeded_calls + (checked.seed and 0 or 1)
    local seed = checked.seed or ffi.new("uint64_t", 2 ^ 63) + unseeded_calls -- above every user's seed
    core.call("vea_tensor_" .. name, object.struct(on_host), seed, checked.stream or 0)
    if on_host ~= result then
        result:copy(on_host)
        on_host:free()
    end
    return result
end

--- A tensor of N(0,1) values, drawn in FP32 and rounded to the dtype. A `seed` gives the same values on
--- every machine, and each `stream` of it (0 unless given) other ones. With no seed every call gives new
--- values, in the same order each time that the program runs. Also takes `dtype` and `device`.
--- Each value depends only on the seed, the stream and its place in row-major order. They come from
--- Philox4x32-10, by Box-Muller.
---@param shape integer[]
---@param settings? { seed?: integer, stream?: integer, dtype?: string, device?: string }
---@return vea.Tensor
function M.randn(shape, settings)
    return draw("randn", shape, settings)
end

--- A tensor of uniform values in [0, 1), with the options of `vea.randn`. They are multiples of 2^-24, so a
--- dtype narrower than f32 may round some to 1.
---@param shape integer[]
---@param settings? { seed?: integer, stream?: integer, dtype?: string, device?: string }
---@return vea.Tensor
function M.rand(shape, settings)
    return draw("rand", shape, settings)
end

--- The vector 0, 1, ..., count - 1. Options: `dtype` ("f32") and `device` ("cpu").
---@param count integer
---@param settings? { dtype?: string, device?: string }
---@return vea.Tensor
function M.arange(count, settings)
    local checked = options.check(settings, PLACEMENT, "vea.arange")
    options.value(count, { type = "integer", min = 0 }, "vea.arange: the count")
    access.check_number(math.max(count - 1, 0), checked.dtype, "vea.arange")
    local doubles = object.new({ count }, C.VEA_F64)
    local values = ffi.cast("double *", object.layout(doubles).data)
    for index = 0, count - 1 do
        values[index] = index
    end
    return allocate({ count }, checked, "vea.arange"):copy(doubles)
end

--- The shape that the first entries suggest.
---@param nested any
---@return integer[]
local function first_sizes(nested)
    local shape = {}
    while type(nested) == "table" do
        if #shape == shapes.MAX_RANK then
            errors.raise("vea.tensor: the tables nest deeper than %d dimensions", shapes.MAX_RANK)
        end
        shape[#shape + 1], nested = #nested, rawget(nested, 1)
    end
    return shape
end

--- A tensor from nested Lua arrays of numbers, or a 0-d one from a number. Values are rounded to the dtype.
--- Options: `dtype` ("f32") and `device` ("cpu").
--- Writing a Lua number that an integer dtype cannot hold is an error. Only reading into Lua numbers rounds
--- an i64 beyond 2^53. `t[i]` and `t[{ i, { from, to }, {} }]` are views, which can be assigned. A tensor has
--- `shape`, `dtype` and `device`, and up to 16 dimensions.
--- The operators + - * / ^ and the methods take tensors and numbers. Their results have these dtypes:
---   u8          comparisons
---   the same    rounding, -t or abs of floats, and choosing among tensors of one dtype
---   i64         + - * -t, abs and choosing, of integers. These are exact, and an overflow is an error
---   f64         anything else with an f64, i32, u32 or i64 tensor, and sums and matmul of integers
---   f32         anything else, rounded once
---@param nested table|number
---@param settings? { dtype?: string, device?: string }
---@return vea.Tensor
function M.tensor(nested, settings)
    local checked = options.check(settings, PLACEMENT, "vea.tensor")
    if type(nested) ~= "number" then
        options.value(nested, { type = "table|number" }, "vea.tensor: the values")
    end
    local shape = first_sizes(nested)
    local doubles = object.new(shape, C.VEA_F64)
    local values, place = ffi.cast("double *", object.layout(doubles).data), 0
    local function flatten(entry, index)
        if index > #shape then
            access.check_number(entry, checked.dtype, "vea.tensor")
            values[place], place = entry, place + 1
        elseif type(entry) ~= "table" or #entry ~= shape[index] or next(entry) ~= nil and #entry == 0 then
            errors.raise("vea.tensor: ragged arrays: dimension %d needs an array of %d, as in shape %s",
                index - 1, shape[index], shapes.text(shape))
        else
            for at = 1, shape[index] do
                flatten(entry[at], index + 1)
            end
        end
    end
    flatten(nested, 1)
    local result = allocate(shape, checked, "vea.tensor"):copy(doubles)
    doubles:free()
    return result
end

arity.guard(M, "vea.")

return M
