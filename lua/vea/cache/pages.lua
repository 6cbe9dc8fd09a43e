--- The core's cache on a tensor's memory. Every call waits for the device, and raises what that has refused.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local launch = require "vea.attention.launch"
local options = require "vea.base.options"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"

local C = core.C

---@class vea.CacheFormat
---@field batch integer
---@field kv_heads integer
---@field head_dim integer
---@field v_dim integer
---@field max_tokens integer
---@field total_tokens? integer
---@field bits integer[] of K and of V
---@field dtype string
---@field window? integer
---@field device string

--- Its tensors may be on any device.
---@class vea.CacheStep
---@field q? vea.Tensor
---@field k? vea.Tensor
---@field v? vea.Tensor
---@field lens? integer[]
---@field sinks? vea.Tensor
---@field scale? number
---@field softcap? number
---@field splits? integer|string
---@field out_dtype? string

---@class vea.Pages
---@field format vea.CacheFormat
---@field struct any the vea_kv_cache
---@field memory vea.Tensor
local Pages = {}
Pages.__index = Pages

local M = {}

--- The tokens of a page, and how many must follow it before it is read as codes.
M.PAGE, M.RECENT = C.VEA_KV_PAGE_TOKENS, 64

--- The largest head size.
M.MOST_DIM = 256

M.dtypes = { "bf16", "f16", "f32" }

--- The rule for the option `bits`. `M.widths` checks a pair.
M.bits_rule = { type = "table", one_of = { 4, 8, 16 } }

local LEAST_ARCHITECTURE, ROW_BYTES = 80, 256

--- The bits of K and of V.
---@param bits integer|integer[]
---@param label string
---@return integer[]
function M.widths(bits, label)
    local pair, rule = type(bits) == "table" and bits or { bits, bits }, { one_of = M.bits_rule.one_of }
    for place in pairs(pair) do
        if place ~= 1 and place ~= 2 then
            errors.raise("%s must be 4, 8 or 16, or a pair of those for K and V", label)
        end
    end
    return { options.value(pair[1], rule, label .. " of K"), options.value(pair[2], rule, label .. " of V") }
end

--- How many of a sequence's first tokens are read as codes, in a step that finds `stored` of them there.
---@param length integer with the step's own tokens
---@param stored? integer
---@return integer
function M.coded(length, stored)
    return math.floor(math.max(math.min(length - M.RECENT, stored or length), 0) / M.PAGE) * M.PAGE
end

--- Whether a GPU runs the cache's kernels, and if not, why.
---@param index integer
---@return boolean ok, string? reason, boolean? bits_checked
function M.gpu_support(index)
    local gpus, reason = variants.gpus()
    local gpu = gpus[index + 1]
    if not gpu then
        return false, reason or ("there is no GPU %d"):format(index)
    elseif gpu.architecture < LEAST_ARCHITECTURE then
        return false, ("a cache needs sm_%d or later, not sm_%d"):format(LEAST_ARCHITECTURE, gpu.architecture)
    end
    return true, nil, gpu.architecture == 90
end

--- The device's full name. "auto" is the GPU that `home` names, or else the first, or else the CPU.
---@param wanted string
---@param home string
---@param caller string
---@return string device, vea.Gpu? gpu
function M.choose_device(wanted, home, caller)
    local name = wanted ~= "auto" and wanted or home == "cpu" and "cuda" or home
    local device = tensors.device(name, caller .. ": device") --[[@as any]]
    if device.kind == C.VEA_CPU then
        return "cpu"
    end
    local ok, reason = M.gpu_support(device.index)
    if not ok and wanted ~= "auto" then
        errors.raise("%s: %s", caller, reason)
    end
    return ok and tensors.device_name(device) or "cpu", ok and variants.gpus()[device.index + 1] or nil
end

--- Zeroed memory for a vea_buffer. It comes in rows, since one axis of a tensor has a limit.
---@param buffer any
---@param device string
---@return vea.Tensor
local function allocate(buffer, device)
    local shape = { math.ceil(tonumber(buffer.bytes) / ROW_BYTES), ROW_BYTES }
    local memory = create.zeros(shape, { dtype = "u8", device = device })
    buffer.data = tensors.struct(memory).data
    return memory
end

--- Those of a vea_kv_cache that is filled in.
---@param struct any
---@param format vea.CacheFormat
---@param memory? vea.Tensor what the struct points into
---@return vea.Pages
function M.on(struct, format, memory)
    return setmetatable({ format = format, struct = struct, memory = memory }, Pages)
end

---@param format vea.CacheFormat
---@return vea.Pages
function M.new(format)
    local struct = core.struct("vea_kv_cache", {
        device = tensors.device(format.device),
        dtype = tensors.dtype_code(format.dtype),
        batch = format.batch,
        kv_heads = format.kv_heads,
        head_dim = format.head_dim,
        v_dim = format.v_dim,
        k_bits = format.bits[1],
        v_bits = format.bits[2],
        max_tokens = format.max_tokens,
        windowed = format.window ~= nil,
        window = format.window,
    })
    local buffer = core.struct("vea_buffer")
    core.call("vea_kv_place", struct, format.total_tokens or 0, buffer)
    local memory = allocate(buffer, format.device)
    core.call("vea_kv_place", struct, format.total_tokens or 0, buffer)
    return M.on(struct, format, memory)
end

--- A contiguous tensor on the cache's device.
---@param shape integer[]
---@param dtype string
---@return vea.Tensor
function Pages:zeros(shape, dtype)
    return create.zeros(shape, { dtype = dtype, device = self.format.device })
end

---@param numbers integer[]
---@return vea.Tensor
function Pages:integers(numbers)
    return create.tensor(numbers, { dtype = "i32", device = self.format.device })
end

--- The vea_kv_step, and by name the tensors that it borrows.
---@param step vea.CacheStep
---@return any struct, table<string, vea.Tensor> borrowed
function Pages:describe(step)
    local format, borrowed = self.format, { lens = step.lens and self:integers(step.lens) }
    for name, dtype in pairs { q = format.dtype, k = format.dtype, v = format.dtype, sinks = "f32" } do
        borrowed[name] = step[name] and self:zeros(step[name].shape, dtype):copy(step[name])
    end
    if step.q then
        local batch, heads, rows = unpack(step.q.shape)
        borrowed.out = self:zeros({ batch, heads, rows, format.v_dim }, step.out_dtype or format.dtype)
        borrowed.lse = self:zeros({ batch, heads, rows }, "f32")
    end
    local struct = core.struct("vea_kv_step", {
        scale = step.scale,
        softcap = step.softcap,
        splits = launch.result_fields(step).splits,
        all_or_nothing = true,
    })
    for name, tensor in pairs(borrowed) do
        struct[name] = tensors.struct(tensor)
    end
    local bytes = ffi.new("size_t[1]")
    core.call("vea_kv_step_workspace", self.struct, struct, bytes)
    struct.workspace.bytes = bytes[0]
    borrowed.workspace = allocate(struct.workspace, format.device)
    return struct, borrowed
end

function Pages:wait()
    core.call("vea_kv_check", self.struct, nil, nil)
end

--- Appends k and v, if they are given, and attends with q, if that is.
---@param step vea.CacheStep
---@return vea.Tensor out, vea.Tensor lse
function Pages:step(step)
    local struct, borrowed = self:describe(step)
    core.call("vea_kv_run_step", self.struct, struct)
    self:wait()
    borrowed.workspace:free()
    return borrowed.out, borrowed.lse
end

---@param name "crop"|"reorder"
---@param numbers integer[]
function Pages:change(name, numbers)
    local tensor = self:integers(numbers)
    core.call("vea_kv_" .. name, self.struct, tensors.struct(tensor), nil)
    self:wait()
    tensor:free()
end

--- The first `length` tokens of K and V, as attention reads them.
---@param length integer
---@return vea.Tensor k, vea.Tensor v
function Pages:values(length)
    local format = self.format
    local k = self:zeros({ format.batch, format.kv_heads, length, format.head_dim }, "f32")
    local v = self:zeros({ format.batch, format.kv_heads, length, format.v_dim }, "f32")
    if length > 0 then
        core.call("vea_kv_values", self.struct, tensors.struct(k), tensors.struct(v), nil)
        self:wait()
    end
    return k, v
end

--- K's or V's part of a full page.
---@param place { batch: integer, kv_head: integer, page: integer }
---@param of_v boolean
---@return vea.PageCodes
function Pages:codes(place, of_v)
    local found = core.struct("vea_kv_codes")
    core.call("vea_kv_page", self.struct, place.batch, place.kv_head, place.page, of_v, found)
    local codes = tensors.adopt(found.codes)
    local steps, centres = tensors.adopt(found.steps), tensors.adopt(found.centres)
    if not steps then
        local bits = codes + codes:lt(0):to("f64") * 2 ^ 16
        return { codes = bits:to("u16"):view(self.format.dtype) }
    end
    local shape = of_v and { -1, 1 } or { 1, -1 }
    return { codes = codes, steps = steps:reshape(shape), centres = centres:reshape(shape) }
end

return M
