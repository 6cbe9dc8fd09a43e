--- The names of dtypes and devices, and what the core calls them.

local core = require "vea.base.core"
local ffi = require "ffi"
local options = require "vea.base.options"

local C = core.C
local new_device = ffi.typeof("vea_device")

local M = {}

--- Every dtype, at the index of its vea_dtype.
---@type string[]
M.dtype_names = {}

---@type table<string, integer>
local codes = {}
for code = 1, C.VEA_U16 do
    M.dtype_names[code] = ffi.string(C.vea_dtype_name(code))
    codes[M.dtype_names[code]] = code
end

--- The lowest value of each integer dtype, and the first one that is too high.
---@type table<string, number[]>
M.integer_ranges = {
    i8 = { -2 ^ 7, 2 ^ 7 },
    u8 = { 0, 2 ^ 8 },
    u16 = { 0, 2 ^ 16 },
    i32 = { -2 ^ 31, 2 ^ 31 },
    u32 = { 0, 2 ^ 32 },
    i64 = { -2 ^ 63, 2 ^ 63 },
}

--- The vea_dtype of a name.
---@param name any
---@param label? string
---@return integer
function M.dtype_code(name, label)
    return codes[name] or options.value(name, { one_of = M.dtype_names }, label or "dtype")
end

--- The name of a vea_dtype.
---@param code any
---@return string
function M.dtype_name(code)
    return M.dtype_names[tonumber(code)]
end

--- Whether `name` is "cpu", "cuda" or "cuda:N".
---@param name any
---@return boolean
function M.is_device(name)
    return name == "cpu" or name == "cuda" or type(name) == "string" and name:find("^cuda:%d%d?%d?$") ~= nil
end

--- The vea_device of a name.
---@param name any
---@param label? string
---@return ffi.cdata*
function M.device(name, label)
    if not M.is_device(name) then
        options.value(name, { one_of = { "cpu", "cuda" } }, label or "device")
    end
    local is_cpu = name == "cpu"
    return new_device(is_cpu and C.VEA_CPU or C.VEA_CUDA, not is_cpu and tonumber(name:match("%d+")) or 0)
end

--- The name of a vea_device.
---@param device any
---@return string
function M.device_name(device)
    return device.kind == C.VEA_CPU and "cpu" or device.index == 0 and "cuda" or "cuda:" .. device.index
end

return M
