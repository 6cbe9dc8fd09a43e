--- An open tensor file: what it holds, and its tensors one by one.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local invocation = require "vea.base.invocation"
local paths = require "vea.base.paths"
local tensors = require "vea.tensors.tensor"

local C = core.C

---@class vea.FileEntry
---@field index integer
---@field name string
---@field stored_type string
---@field dtype string? nil where vea has none for the stored type
---@field dtype_assumed boolean
---@field element_bytes integer
---@field shape integer[]
---@field bytes integer
---@field column_major boolean
---@field big_endian boolean
---@field compressed boolean

---@class vea.File
---@field path string
---@field format "safetensors"|"npy"|"npz"|"raw"
---@field bytes integer
---@field entries vea.FileEntry[] in the file's order
---@field by_name table<string, vea.FileEntry>
---@field metadata table<string, string>
---@field handle any
local File = {}
File.__index = File

local M = {}

local FORMAT_NAMES = {
    [C.VEA_SAFETENSORS] = "safetensors",
    [C.VEA_NPY] = "npy",
    [C.VEA_NPZ] = "npz",
    [C.VEA_RAW] = "raw",
}

--- Integers of these types often carry the bits of floats that the program which saved them lacks.
local CARRIERS = { u8 = true, u16 = true, i16 = true }

---@param index integer
---@param entry any
---@return vea.FileEntry
local function describe_entry(index, entry)
    local shape = {}
    for axis = 1, entry.rank do
        shape[axis] = tonumber(entry.shape[axis - 1])
    end
    return {
        index = index,
        name = ffi.string(entry.name),
        stored_type = ffi.string(entry.stored_type),
        dtype = entry.dtype ~= C.VEA_ABSENT and tensors.dtype_name(entry.dtype) or nil,
        dtype_assumed = entry.dtype_assumed,
        element_bytes = entry.element_bytes,
        shape = shape,
        bytes = tonumber(entry.bytes),
        column_major = entry.column_major,
        big_endian = entry.big_endian,
        compressed = entry.compressed,
    }
end

---@param path string
---@param handle any
---@return vea.File
local function describe(path, handle)
    local info = C.vea_file_describe(handle)
    local file = { path = path, handle = handle, entries = {}, by_name = {}, metadata = {} }
    file.format, file.bytes = FORMAT_NAMES[tonumber(info.format)], tonumber(info.bytes)
    for index = 0, info.entry_count - 1 do
        local entry = describe_entry(index, C.vea_file_entry_at(handle, index))
        file.entries[index + 1], file.by_name[entry.name] = entry, entry
    end
    for index = 0, info.metadata_count - 1 do
        file.metadata[ffi.string(info.metadata[index].key)] = ffi.string(info.metadata[index].value)
    end
    return setmetatable(file, File)
end

--- Opens a file, calls `use` with it, and closes it whatever happens.
---@param path string
---@param use fun(file: vea.File): any, any
---@param raw? { layout: any, offset: integer } for a dump with no header
---@return any, any
function M.with(path, use, raw)
    path = paths.or_shipped(path)
    local handle = ffi.new("vea_file *[1]")
    if raw then
        core.call("vea_file_open_raw", path, raw.layout, raw.offset, handle)
    else
        core.call("vea_file_open", path, handle)
    end
    invocation.note_read(path)
    local ok, first, second = pcall(function()
        return use(describe(path, handle[0]))
    end)
    C.vea_file_close(handle[0])
    if not ok then
        error(first, 0)
    end
    return first, second
end

--- The dtype that an option asks of an entry: one by name, or one for all entries that are only bits.
---@param entry vea.FileEntry
---@param dtype string|table<string, string>|nil
---@return string?
function File:dtype_asked(entry, dtype)
    if type(dtype) ~= "string" then
        return dtype and dtype[entry.name]
    end
    local only_bits = entry.dtype_assumed or CARRIERS[entry.stored_type]
    local same_size = entry.element_bytes == C.vea_dtype_size(tensors.dtype_code(dtype))
    return (self.format == "npy" or only_bits and same_size) and dtype or nil
end

--- Makes the tensor of an entry.
---@param entry vea.FileEntry
---@param dtype? string|table<string, string> as `vea.load` takes it
---@return vea.Tensor
function File:read(entry, dtype)
    local as = self:dtype_asked(entry, dtype)
    if entry.dtype_assumed and entry.dtype == "e4m3" and not as then
        errors.notice(
            "%s does not say which 8-bit type it holds; taking it for e4m3 (see `dtype`)",
            self.path
        )
    end
    local struct, link = ffi.new("vea_tensor"), ffi.new("vea_file_link *[1]")
    core.call(
        "vea_file_read",
        self.handle,
        entry.index,
        as and tensors.dtype_code(as) or C.VEA_ABSENT,
        struct,
        link
    )
    local tensor = tensors.adopt(struct) --[[@as vea.Tensor]]
    if link[0] ~= nil then
        tensor.source = {
            prepare = function(_, view)
                core.call("vea_file_prepare", link[0], view)
            end,
        }
    end
    return tensor
end

return M
