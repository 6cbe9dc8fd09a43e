--- The Lua object that owns a vea_tensor. The other modules of this folder give it its methods.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local kinds = require "vea.tensors.kinds"
local new_table = require "table.new"

local C = core.C
local new_struct, release = ffi.typeof("vea_tensor"), C.vea_tensor_release

--- The fields are copies for the user to read: the methods trust the struct alone.
---@class vea.Tensor
---@field shape integer[]
---@field dtype string
---@field device string
---@field source? table a file that is read on demand; gets `source:prepare(struct)` before data is touched
---@field [integer|table] any a part of it: see indexing.lua
---@operator add(vea.Tensor|number): vea.Tensor
---@operator sub(vea.Tensor|number): vea.Tensor
---@operator mul(vea.Tensor|number): vea.Tensor
---@operator div(vea.Tensor|number): vea.Tensor
---@operator pow(vea.Tensor|number): vea.Tensor
---@operator unm: vea.Tensor
local Tensor = { __name = "tensor" }

local M = { Tensor = Tensor }

local new_sizes, HOST = ffi.typeof("int64_t[?]"), kinds.device("cpu")

local STRUCT = {} -- a key that no user can spell

local LEAST_SLACK, MOST_SLACK = 2 ^ 25, 2 ^ 30
local bytes_kept = 0

--- Lua's collector does not see the core's memory, so run it whenever that has doubled.
local function pace_collector()
    local bytes = tonumber(C.vea_tensor_bytes_in_use()) --[[@as number]]
    bytes_kept = math.min(bytes_kept, bytes)
    if bytes > bytes_kept + math.min(math.max(bytes_kept, LEAST_SLACK), MOST_SLACK) then
        collectgarbage()
        bytes_kept = tonumber(C.vea_tensor_bytes_in_use()) --[[@as number]]
    end
end

--- The first entries of a C array.
---@param array any
---@param count integer
---@return integer[]
function M.numbers(array, count)
    local numbers = new_table(count, 0)
    for index = 1, count do
        numbers[index] = tonumber(array[index - 1])
    end
    return numbers
end

--- The shape of a vea_tensor.
---@param struct any
---@return integer[]
function M.shape_of(struct)
    return M.numbers(struct.shape, struct.rank)
end

--- A tensor that owns `struct` itself, and its reference.
---@param struct any a vea_tensor that nothing else uses
---@param shape? integer[] its shape, if that is at hand
---@return vea.Tensor
function M.own(struct, shape)
    return setmetatable({
        [STRUCT] = ffi.gc(struct, release),
        shape = shape or M.shape_of(struct),
        dtype = kinds.dtype_name(struct.dtype),
        device = kinds.device_name(struct.device),
    }, Tensor)
end

--- A tensor with a reference of its own to what `struct` views; nil if that is absent.
---@param struct any a vea_tensor
---@return vea.Tensor
function M.share(struct)
    if struct.dtype == C.VEA_ABSENT then
        return nil ---@diagnostic disable-line: return-type-mismatch
    end
    C.vea_tensor_retain(struct)
    return M.own(new_struct(struct))
end

--- A tensor that takes over the reference in `struct`, which is zeroed; nil if that is absent.
---@param struct any a vea_tensor
---@return vea.Tensor
function M.adopt(struct)
    local tensor = M.share(struct)
    C.vea_tensor_release(struct)
    pace_collector()
    return tensor
end

--- Whether `value` is a tensor, live or freed.
---@param value any
---@return boolean
function M.is(value)
    return type(value) == "table" and rawget(value, STRUCT) ~= nil
end

--- The vea_tensor, for its shape and strides alone.
---@param tensor any
---@param label? string names the value in an error
---@return any
function M.layout(tensor, label)
    local struct = type(tensor) == "table" and rawget(tensor, STRUCT)
    if not struct then
        local hint = label and "" or " (call methods with a colon: t:get(0))"
        errors.raise("%s must be a tensor, not %s%s", label or "self", errors.show(tensor), hint)
    elseif struct.dtype == C.VEA_ABSENT then
        errors.raise("%s has been freed", label or "the tensor")
    end
    return struct
end

--- The vea_tensor, with its data ready. The data lives while this struct or the tensor is referenced.
---@param tensor any
---@param label? string names the value in an error
---@return any
function M.struct(tensor, label)
    local struct = M.layout(tensor, label)
    if tensor.source then
        tensor.source:prepare(struct)
    end
    return struct
end

--- A tensor of zeros, from arguments that are already checked.
---@param shape integer[]
---@param dtype any a vea_dtype
---@param device? any a vea_device; the CPU unless given
---@return vea.Tensor
function M.new(shape, dtype, device)
    local struct, sizes = new_struct(), new_sizes(#shape + 1, shape)
    core.call("vea_tensor_new", dtype, device or HOST, #shape, sizes, struct)
    local tensor = M.own(struct)
    pace_collector()
    return tensor
end

--- Lets go of the memory now rather than at a collection. Views keep it alive and stay valid; any other
--- use of this tensor is an error.
function Tensor:free()
    if not M.is(self) then
        M.layout(self)
    end
    C.vea_tensor_release(rawget(self, STRUCT))
    self.source = nil
end

return M
