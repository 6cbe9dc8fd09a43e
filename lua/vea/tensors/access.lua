--- Tensor methods that read, write, copy and convert elements.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local kinds = require "vea.tensors.kinds"
local object = require "vea.tensors.object"
local options = require "vea.base.options"
local shapes = require "vea.tensors.shapes"
local views = require "vea.tensors.views"

local C = core.C

---@class vea.Tensor
local Tensor = object.Tensor

local M = {}

local LARGEST_TABLE, LARGEST_STRING = 2 ^ 26, 2 ^ 30
local TARGET = { one_of = { "cpu", "cuda", unpack(kinds.dtype_names) } }

-- One Lua number and one element, as tensors that are lent to the core.
local number = ffi.new("double[1]")
local number_tensor = ffi.new("vea_tensor", { data = number, dtype = C.VEA_F64 })
local element_tensor = ffi.new("vea_tensor") --[[@as any]]

--- Refuses what is not a number, or is one that an integer dtype would turn into quite another.
---@param value any
---@param dtype string
---@param caller string
function M.check_number(value, dtype, caller)
    local range = kinds.integer_ranges[dtype]
    if type(value) ~= "number" then
        errors.raise("%s: a value must be a number, not %s", caller, errors.show(value))
    elseif range and not (value >= range[1] - 0.5 and value < range[2] - 0.5) then
        errors.raise("%s: %s is out of range for %s", caller, tostring(value), dtype)
    end
end

--- Points element_tensor at the element with the first `count` arguments as its coordinates.
---@param tensor vea.Tensor
---@param caller string
---@param count integer
---@param coordinates any[]
local function locate(tensor, caller, count, coordinates)
    local struct, offset = object.layout(tensor), 0
    if count ~= struct.rank then
        errors.raise("%s: shape %s takes %d coordinates, not %d",
            caller, shapes.text(object.shape_of(struct)), struct.rank, math.max(count, 0))
    end
    for dim = 0, count - 1 do
        local at = coordinates[dim + 1]
        if type(at) ~= "number" or at ~= math.floor(at) then
            errors.raise("%s: a coordinate must be an integer, not %s", caller, errors.show(at))
        elseif at < 0 or at >= tonumber(struct.shape[dim]) then
            errors.raise("%s: coordinate %.0f is out of range for dimension %d of shape %s (0 is first)",
                caller, at, dim, shapes.text(object.shape_of(struct)))
        end
        offset = offset + at * tonumber(struct.stride[dim])
    end
    if tensor.source then
        object.struct(views.element(tensor, offset))
    end
    element_tensor.data = ffi.cast("char *", struct.data) + offset * C.vea_dtype_size(struct.dtype)
    element_tensor.dtype, element_tensor.device = struct.dtype, struct.device
end

--- The element at the given coordinates, which count from 0, as a Lua number.
---@param ... integer
---@return number
function Tensor:get(...)
    locate(self, "get", select("#", ...), { ... })
    core.check(C.vea_tensor_read(element_tensor, number))
    object.layout(self) -- keeps the memory alive up to here
    return number[0]
end

--- Sets one element: `t:set(i, j, value)`. The value is rounded to the dtype. Returns the tensor.
---@param ... number
---@return vea.Tensor
function Tensor:set(...)
    local arguments, count = { ... }, select("#", ...)
    locate(self, "set", count - 1, arguments)
    M.check_number(arguments[count], kinds.dtype_name(element_tensor.dtype), "set")
    number[0] = arguments[count]
    core.check(C.vea_tensor_copy(element_tensor, number_tensor))
    return self
end

--- Sets every element to `value`. Returns the tensor.
---@param value number
---@return vea.Tensor
function Tensor:fill(value)
    local struct = object.struct(self)
    M.check_number(value, kinds.dtype_name(struct.dtype), "fill")
    number[0] = value
    core.call("vea_tensor_copy", struct, number_tensor)
    return self
end

--- Copies `source` into this tensor, from any device and dtype, with broadcasting. Returns the tensor.
---@param source vea.Tensor
---@return vea.Tensor
function Tensor:copy(source)
    core.call("vea_tensor_copy", object.struct(self), object.struct(source, "copy: the source"))
    return self
end

--- A new contiguous tensor with the same elements.
---@param tensor vea.Tensor
---@param dtype any a vea_dtype
---@param device any a vea_device
---@return vea.Tensor
local function copy_as(tensor, dtype, device)
    return object.new(object.shape_of(object.layout(tensor)), dtype, device):copy(tensor)
end

--- A contiguous copy, on the same device.
---@return vea.Tensor
function Tensor:clone()
    local struct = object.layout(self)
    return copy_as(self, struct.dtype, struct.device)
end

--- The tensor in another dtype or on another device; a view of it, if it is so already. A conversion rounds
--- once, to nearest even. e4m3 and the integers saturate, and the integers take NaN as 0.
---@param target string a dtype, "cpu", "cuda" or "cuda:N"
---@return vea.Tensor
function Tensor:to(target)
    local struct = object.layout(self)
    local dtype, device = struct.dtype, struct.device
    if kinds.is_device(target) then
        device = kinds.device(target)
    else
        dtype = kinds.dtype_code(options.value(target, TARGET, "to: the dtype or device"))
    end
    if dtype == struct.dtype and kinds.device_name(device) == kinds.device_name(struct.device) then
        return self:view(kinds.dtype_name(dtype))
    end
    return copy_as(self, dtype, device)
end

--- A view of the tensor if it is contiguous, and otherwise a copy that is.
---@return vea.Tensor
function Tensor:contiguous()
    local dtype = kinds.dtype_name(object.layout(self).dtype)
    return self:is_contiguous() and self:view(dtype) or self:clone()
end

--- The elements as nested Lua arrays, which count from 1 as Lua's do. A 0-d tensor gives a number.
--- It takes up to 2^26 elements.
---@return any
function Tensor:totable()
    local shape, entries = object.shape_of(object.layout(self)), 1
    for _, size in ipairs(shape) do
        entries = entries * size
        if entries > LARGEST_TABLE then
            errors.raise("totable: shape %s is too large for Lua tables; slice it first", shapes.text(shape))
        end
    end
    local doubles = object.new(shape, C.VEA_F64)
    local values, place = ffi.cast("double *", object.layout(doubles).data), 0
    core.call("vea_tensor_read", object.struct(self), values)
    local function nest(index)
        local array = {}
        for at = 1, shape[index] do
            if index < #shape then
                array[at] = nest(index + 1)
            else
                array[at] = values[place + at - 1]
            end
        end
        place = place + (index == #shape and #array or 0)
        return array
    end
    local result = #shape == 0 and values[0] or nest(1)
    doubles:free()
    return result
end

--- The elements' bytes in row-major order, as a string.
--- It gives up to 1 GiB.
---@return string
function Tensor:bytes()
    local size = Tensor.numel(self) * C.vea_dtype_size(object.layout(self).dtype)
    if size > LARGEST_STRING then
        errors.raise("bytes: %.0f bytes are too many for a Lua string; slice the tensor first", size)
    end
    local flat = self:to("cpu"):contiguous()
    local bytes = size > 0 and ffi.string(object.struct(flat).data, size) or ""
    flat:free()
    return bytes
end

return M
