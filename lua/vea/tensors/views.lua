--- Tensor methods that give another look at the same memory.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local kinds = require "vea.tensors.kinds"
local object = require "vea.tensors.object"
local options = require "vea.base.options"
local shapes = require "vea.tensors.shapes"

local C = core.C
local new_struct, bytes_type = ffi.typeof("vea_tensor"), ffi.typeof("char *")

---@class vea.Tensor
local Tensor = object.Tensor

local M = {}

local LARGEST_COUNT, INTEGER = 2 ^ 50, { type = "integer" }

---@param tensor vea.Tensor
---@return integer[] shape
---@return integer[] strides
local function geometry(tensor)
    local struct = object.layout(tensor)
    return object.shape_of(struct), object.numbers(struct.stride, struct.rank)
end

---@param tensor vea.Tensor
---@param shape integer[]
---@param strides integer[]
---@param offset? integer in elements
---@param dtype? integer
---@return vea.Tensor
local function view_of(tensor, shape, strides, offset, dtype)
    local struct = new_struct(object.layout(tensor)) --[[@as any]]
    local room, sizes, steps = 1, struct.shape, struct.stride
    struct.rank = #shape
    for index, size in ipairs(shape) do
        room = room * math.max(size, 1)
        sizes[index - 1], steps[index - 1], shape[index] = size, strides[index], math.abs(size) -- never -0
    end
    if room > LARGEST_COUNT then
        errors.raise("shape %s is too large for any memory", shapes.text(shape))
    elseif offset and shapes.count(shape) > 0 then
        struct.data = ffi.cast(bytes_type, struct.data) + offset * C.vea_dtype_size(struct.dtype)
    end
    struct.dtype = dtype or struct.dtype
    C.vea_tensor_retain(struct)
    local view = object.own(struct, shape)
    view.source = tensor.source
    return view
end

--- Checks a dimension's number, and gives its index in the shape.
---@param shape integer[]
---@param dim any
---@param caller string
---@return integer
function M.dimension(shape, dim, caller)
    options.value(dim, INTEGER, caller .. ": the dimension")
    if dim < 0 or dim >= #shape then
        errors.raise("%s: shape %s has no dimension %.0f (0 is first)", caller, shapes.text(shape), dim)
    end
    return dim + 1
end

--- The view of one element.
---@param tensor vea.Tensor
---@param offset integer
---@return vea.Tensor
function M.element(tensor, offset)
    return view_of(tensor, {}, {}, offset)
end

--- The number of elements.
---@return integer
function Tensor:numel()
    return shapes.count(object.shape_of(object.layout(self)))
end

--- The view of coordinates `from` up to but not including `to` of dimension `dim`.
---@param dim integer
---@param from integer
---@param to? integer the end of the dimension, unless given
---@return vea.Tensor
function Tensor:slice(dim, from, to)
    local shape, strides = geometry(self)
    local index = M.dimension(shape, dim, "slice")
    options.value(from, INTEGER, "slice: from")
    to = options.value(to, { type = "integer", default = shape[index] }, "slice: to")
    if from < 0 or to < from or to > shape[index] then
        errors.raise("slice: the range %.0f to %.0f is out of range for dimension %d of shape %s",
            from, to, dim, shapes.text(shape))
    end
    shape[index] = to - from
    return view_of(self, shape, strides, from * strides[index])
end

--- The view at one coordinate of dimension `dim`, without that dimension.
---@param dim integer
---@param coordinate integer
---@return vea.Tensor
function Tensor:select(dim, coordinate)
    local shape, strides = geometry(self)
    local index = M.dimension(shape, dim, "select")
    options.value(coordinate, { type = "integer", min = 0, max = shape[index] - 1 }, "select: the coordinate")
    table.remove(shape, index)
    return view_of(self, shape, strides, coordinate * table.remove(strides, index))
end

--- The view with two dimensions swapped.
---@param a integer
---@param b integer
---@return vea.Tensor
function Tensor:transpose(a, b)
    local shape, strides = geometry(self)
    a, b = M.dimension(shape, a, "transpose"), M.dimension(shape, b, "transpose")
    shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
    return view_of(self, shape, strides)
end

--- The view whose dimensions are this tensor's in the given order, such as `{0, 2, 1, 3}`.
---@param order integer[]
---@return vea.Tensor
function Tensor:permute(order)
    local shape, strides = geometry(self)
    local new_shape, new_strides, seen = {}, {}, {}
    order = shapes.check(order, "permute: the order")
    for index = 1, math.max(#shape, #order) do
        local dim = order[index]
        if not dim or dim >= #shape or seen[dim] then
            errors.raise("permute: %s must name each of %d dimensions once", shapes.text(order), #shape)
        end
        seen[dim], new_shape[index], new_strides[index] = true, shape[dim + 1], strides[dim + 1]
    end
    return view_of(self, new_shape, new_strides)
end

--- The view that repeats this tensor to `shape`, as broadcasting does. It takes no memory.
---@param shape integer[]
---@return vea.Tensor
function Tensor:expand(shape)
    local own_shape, own_strides = geometry(self)
    local strides = {}
    shape = shapes.check(shape, "expand: the shape")
    if shapes.text(shapes.broadcast(own_shape, shape)) ~= shapes.text(shape) then
        errors.raise("expand: shape %s does not broadcast to %s", shapes.text(own_shape), shapes.text(shape))
    end
    for index, size in ipairs(shape) do
        local own = index - #shape + #own_shape
        strides[index] = own_shape[own] == size and own_strides[own] or 0
    end
    return view_of(self, shape, strides)
end

--- The strides with which the same memory has the shape `wanted`, if there are any. From the last
--- dimension on, new dimensions are cut from a run of evenly spaced elements, which takes in old
--- dimensions while they continue it.
---@param shape integer[]
---@param strides integer[]
---@param wanted integer[]
---@return integer[]?
local function strides_for(shape, strides, wanted)
    local result, old, left, step = {}, #shape, 1, 1
    local is_empty = shapes.count(shape) == 0
    for index = #wanted, 1, -1 do
        while not is_empty and left % wanted[index] ~= 0 do
            if left == 1 then
                step = strides[old]
            elseif shape[old] ~= 1 and strides[old] ~= step * left then
                return nil
            end
            left, old = left * shape[old], old - 1
        end
        result[index] = is_empty and 1 or step
        left, step = left / wanted[index], step * wanted[index]
    end
    return result
end

--- The same elements, in row-major order, in another shape. One size may be -1, for whatever is left.
--- It is a view where the strides allow one, as they do for any contiguous tensor, and otherwise a copy.
---@param shape integer[]
---@return vea.Tensor
function Tensor:reshape(shape)
    local own_shape, own_strides = geometry(self)
    local wanted, count = shapes.check(shape, "reshape: the shape", -1), shapes.count(own_shape)
    for index, size in ipairs(wanted) do
        if size == -1 and shapes.count(wanted) < 0 then
            wanted[index] = math.floor(count / -shapes.count(wanted))
            break
        end
    end
    if shapes.count(wanted) ~= count or math.min(0, unpack(wanted)) < 0 then
        errors.raise("reshape: shape %s has %.0f elements, which do not make shape %s",
            shapes.text(own_shape), count, shapes.text(shape))
    end
    local strides = strides_for(own_shape, own_strides, wanted)
    return strides and view_of(self, wanted, strides) or self:clone():reshape(wanted)
end

--- The view that reads the same bits as another dtype of the same size.
---@param dtype string
---@return vea.Tensor
function Tensor:view(dtype)
    local own, code = object.layout(self).dtype, kinds.dtype_code(dtype, "view: the dtype")
    if C.vea_dtype_size(own) ~= C.vea_dtype_size(code) then
        errors.raise("view: %s and %s differ in size; to convert, use to()", kinds.dtype_name(own), dtype)
    end
    local shape, strides = geometry(self)
    return view_of(self, shape, strides, nil, code)
end

local BITS_BY_SIZE = { "u8", "u16", [4] = "u32", [8] = "i64" }

--- The view of the elements' bits as integers: u8, u16, u32 or i64, by their size.
---@return vea.Tensor
function Tensor:bits()
    return Tensor.view(self, BITS_BY_SIZE[C.vea_dtype_size(object.layout(self).dtype)])
end

--- Whether the elements lie side by side in row-major order.
---@return boolean
function Tensor:is_contiguous()
    local shape, strides = geometry(self)
    local expected = 1
    for index = #shape, 1, -1 do
        if shape[index] ~= 1 and strides[index] ~= expected then
            return shapes.count(shape) == 0
        end
        expected = expected * shape[index]
    end
    return true
end

return M
