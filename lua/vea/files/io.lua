--- Loading and saving tensors.

local arity = require "vea.base.arity"
local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local files = require "vea.files.file"
local invocation = require "vea.base.invocation"
local names = require "vea.files.names"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"

local C = core.C

local M = {}

local PATH = { type = "string" }
local DTYPE = { one_of = tensors.dtype_names }

local LOAD_OPTIONS = { names = { type = "table" }, dtype = { type = "table", one_of = tensors.dtype_names } }

local RAW_OPTIONS = {
    dtype = { one_of = tensors.dtype_names, required = true },
    shape = { type = "table", required = true },
    offset = { type = "integer", min = 0, default = 0 },
    order = { one_of = { "C", "F" }, default = "C" },
    big_endian = { type = "boolean", default = false },
}

local SAVE_OPTIONS =
    { metadata = { type = "table", default = {} }, compress = { type = "boolean", default = false } }

---@type table<string, any>
local FORMATS =
    { safetensors = C.VEA_SAFETENSORS, npy = C.VEA_NPY, npz = C.VEA_NPZ, bin = C.VEA_RAW, raw = C.VEA_RAW }

---@param file vea.File
---@param name any
---@return vea.FileEntry
local function entry_named(file, name)
    local entry = file.by_name[name]
    if not entry then
        local all = options.names(file.by_name)
        errors.raise("%s has no tensor %s: it holds %s", file.path, errors.show(name), names.some(all))
    end
    return entry
end

--- Asks for the memory of all compressed tensors at once, so that too much is refused before any is unpacked.
---@param file vea.File
local function check_room(file)
    local bytes = 0
    for _, entry in ipairs(file.entries) do
        bytes = bytes + (entry.compressed and entry.dtype and entry.bytes or 0)
    end
    local ok, room = pcall(create.zeros, { bytes }, { dtype = "u8" })
    if not ok then
        errors.raise(
            "%s unpacks to %s (%.0f bytes), and there is not that much memory: the option `names` loads less",
            file.path,
            text.bytes(bytes),
            bytes
        )
    end
    room:free()
end

--- Leaves out what vea has no dtype for, unless it is all there is. Asking for it is then an error.
---@param file vea.File
---@param dtype string|table<string, string>|nil
---@return table<string, vea.Tensor>
local function read_all(file, dtype)
    check_room(file)
    local loaded, left_out = {}, {}
    for _, entry in ipairs(file.entries) do
        if entry.dtype or file:dtype_asked(entry, dtype) then
            loaded[entry.name] = file:read(entry, dtype)
        else
            left_out[entry.name] = text.printable(entry.stored_type)
        end
    end
    if not next(left_out) then
        return loaded
    elseif not next(loaded) then
        file:read(file.entries[1])
    end
    local path = file.path
    errors.notice("%s: leaving out %s, for which vea has no dtype", path, names.some(options.names(left_out)))
    return setmetatable(loaded, {
        __index = function(_, name)
            if left_out[name] then
                errors.raise(
                    "%s: %s holds %s, for which vea has no dtype",
                    path,
                    errors.show(name),
                    left_out[name]
                )
            end
        end,
    })
end

--- Loads a safetensors or .npz file as a table from name to tensor, or a .npy file as its one tensor.
--- The second result is the metadata, a table of strings. A large file is mapped, and read as it is used.
--- Options:
---   names  a list of the tensors to load; all by default
---   dtype  takes stored bits for another dtype of their size: `{ v = "e5m2" }` by name, or "bf16" for a
---          .npy file's tensor and for every u8, u16, i16 or untyped tensor of that size
--- The format is told from the contents. vea's own dtypes load unchanged. bool loads as u8, int16 as i32,
--- uint64 as i64 if it fits, and e4m3fnuz, e5m2fnuz and e8m0 as f32. Complex numbers, FP4, FP6, strings,
--- dates, records and objects are left out with a notice.
--- NumPy does not name the types of ml_dtypes in a file, so V2 is taken for bf16, f1 for e5m2, and V1, with a
--- notice, for e4m3. A .npy file may have version 1.0 to 3.0, and any order; of arrays saved one after
--- another, the first is read. In a .npz file, a 0-d string is a metadata value. A member's CRC is checked
--- unless the member is mapped, and deflated members are unpacked at once.
--- Writing to a loaded tensor never changes the file. A mapped file may be deleted or replaced by a rename.
--- If it is truncated, a call that is under way reads NaN for what was cut off.
---@param path string
---@param given? { names?: string[], dtype?: string|table<string, string> }
---@return table<string, vea.Tensor>|vea.Tensor tensors
---@return table<string, string> metadata
function M.load(path, given)
    options.value(path, PATH, "vea.load: the path")
    local chosen = options.check(given, LOAD_OPTIONS, "vea.load")
    return files.with(path, function(file)
        for name, dtype in pairs(type(chosen.dtype) == "table" and chosen.dtype or {}) do
            options.value(
                dtype,
                DTYPE,
                "vea.load: the dtype of " .. errors.show(entry_named(file, name).name)
            )
        end
        local loaded = chosen.names and {} or read_all(file, chosen.dtype)
        for _, name in pairs(chosen.names or {}) do
            loaded[name] = file:read(entry_named(file, name), chosen.dtype)
        end
        return file.format == "npy" and loaded[file.entries[1].name] or loaded,
            arity.incidental(file.metadata)
    end)
end

--- Loads a dump with no header, such as fwrite or NumPy's tofile makes. It must fit the shape exactly.
--- Options:
---   dtype, shape  required; one size may be -1, for what the file's length implies
---   offset        bytes to skip first
---   order         "C" (the default), or "F" for column-major
---   big_endian    false by default
---@param path string
---@param given { dtype: string, shape: integer[], offset?: integer, order?: "C"|"F", big_endian?: boolean }
---@return vea.Tensor
function M.load_raw(path, given)
    options.value(path, PATH, "vea.load_raw: the path")
    local chosen = options.check(given, RAW_OPTIONS, "vea.load_raw")
    local layout = ffi.new("vea_file_entry", {
        dtype = tensors.dtype_code(chosen.dtype),
        column_major = chosen.order == "F",
        big_endian = chosen.big_endian,
    }) --[[@as any]]
    for _ in pairs(chosen.shape) do
        layout.rank = layout.rank + 1
    end
    options.value(layout.rank, { type = "integer", max = tonumber(C.VEA_MAX_RANK) }, "vea.load_raw: the rank")
    for axis = 1, layout.rank do
        layout.shape[axis - 1] = options.value(
            chosen.shape[axis],
            { type = "integer", min = -1 },
            "vea.load_raw: a size in the shape"
        )
    end
    return (
        files.with(path, function(file)
            return file:read(file.entries[1])
        end, { layout = layout, offset = chosen.offset })
    )
end

---@param map table
---@param what string
---@return string[]
local function sorted_names(map, what)
    for name in pairs(map) do
        options.value(name, { type = "string" }, "vea.save: the name of " .. what)
    end
    return options.names(map)
end

---@param path string
---@return integer
local function format_of(path)
    local format = FORMATS[paths.extension(path)]
    if not format then
        errors.raise(
            "vea.save: the extension of %s names no format%s",
            errors.show(path),
            options.suggest(paths.extension(path), options.names(FORMATS))
        )
    end
    return format
end

--- Saves a table from name to tensor, in the format that the extension names: .safetensors or .npz; or one
--- tensor as .npy, or as bare bytes in .bin or .raw. The file is replaced whole or not at all.
--- Options:
---   metadata  a table from name to string, number or boolean; all are saved as strings
---   compress  deflates a .npz file
--- In NumPy files, bf16 is written as V2, and FP8 as a record of one byte that names the type. There,
--- `np.load(path).view(ml_dtypes.bfloat16)` and the like give them back.
---@param path string
---@param named table<string, vea.Tensor>|vea.Tensor
---@param given? { metadata?: table<string, string|number|boolean>, compress?: boolean }
function M.save(path, named, given)
    options.value(path, PATH, "vea.save: the path")
    options.value(named, { type = "table|tensor" }, "vea.save: what is saved")
    local chosen = options.check(given, SAVE_OPTIONS, "vea.save")
    local format = format_of(path)
    if tensors.is(named) then
        named = { [format == C.VEA_NPZ and "arr_0" or "tensor"] = named }
    end

    local tensor_names, keys =
        sorted_names(named, "a tensor"), sorted_names(chosen.metadata, "a metadata value")
    local list, pairs_list = ffi.new("vea_named_tensor[?]", #tensor_names), ffi.new("vea_metadata[?]", #keys)
    for index, name in ipairs(tensor_names) do
        list[index - 1].name = name
        list[index - 1].tensor = tensors.struct(named[name], "vea.save: " .. errors.show(name))
    end
    local values = {} -- keeps the strings alive for C
    for index, key in ipairs(keys) do
        local value = chosen.metadata[key]
        options.value(
            value,
            { type = "string|number|boolean" },
            "vea.save: the metadata's " .. errors.show(key)
        )
        values[index] = type(value) == "number" and text.exact(value) or tostring(value)
        pairs_list[index - 1].key, pairs_list[index - 1].value = key, values[index]
    end
    local contents =
        ffi.new("vea_file_contents", { format, list, #tensor_names, pairs_list, #keys, chosen.compress })
    core.call("vea_file_write", path, contents)
    invocation.note_written(path)
end

jit.off(M.save) -- a trace could drop the locals that own what C is reading

return M
