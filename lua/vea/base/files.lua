--- Whole files and folders.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local lfs = require "lfs"
local options = require "vea.base.options"
local paths = require "vea.base.paths"

local C = core.C

local M = { BOM = "\239\187\191" }

local START_BYTES = 4096

--- A file's contents. `check` sees its start and size first, and may raise.
---@param path string
---@param check? fun(start: string, size: integer)
---@return string
function M.read(path, check)
    local file, problem = io.open(options.value(path, { type = "string" }, "the path"), "rb")
    if not file then
        errors.raise("cannot read %s", problem)
    end
    ---@cast file -nil
    local start = check and file:read(START_BYTES) or ""
    if check then
        local ok, refusal = pcall(check, start, lfs.attributes(path, "size") or 0)
        if not ok then
            file:close()
            error(refusal, 0)
        end
    end
    local rest, failure = file:read("*a")
    file:close()
    return start .. (rest or errors.raise("cannot read %s: %s", path, failure))
end

--- A user's UTF-8 text, without the byte order mark that some editors add.
---@param bytes string
---@param name string for the message
---@return string
function M.text_of(bytes, name)
    if bytes:find("^[\254\255]") then -- LuaJIT, nvcc and Python refuse it too, but do not name the cause
        errors.raise("%s is UTF-16 text: save it as UTF-8", name)
    end
    return (bytes:gsub("^" .. M.BOM, ""))
end

--- `read` for a file of such text.
---@param path string
---@param check? fun(start: string, size: integer)
---@return string
function M.read_text(path, check)
    local bytes = M.read(path, check and function(start, size)
        check(M.text_of(start, path), size)
    end)
    return M.text_of(bytes, path)
end

--- Replaces a file at once, under the rule of core/vea/output.h. A failure, a full disk or a kill leaves the
--- old one whole.
---@param path string
---@param contents string
---@param kind? string what they are, such as "csv"; none for a private file of vea's
function M.write_atomic(path, contents, kind)
    local file, size = ffi.new("vea_atomic_file *[1]"), #contents
    core.call("vea_atomic_open", options.value(path, { type = "string" }, "the path"), kind, file)
    core.check(C.vea_atomic_close(file[0], C.vea_atomic_write(file[0], contents, size)))
end

--- Names a file that the command reads, or a folder of .npy files. No output may then replace it.
---@param path string
function M.declare_input(path)
    core.call("vea_declare_input", path)
    for _, name in ipairs(lfs.attributes(path, "mode") == "directory" and M.list(path) or {}) do
        if paths.extension(name) == "npy" then
            core.call("vea_declare_input", path .. "/" .. name)
        end
    end
end

--- Names a file that the command will write, after its inputs and before its work. Raises if the write would
--- be refused, or if another flag names the same file.
---@param path string
---@param kind string
---@param flag string for the message
function M.declare_output(path, kind, flag)
    core.call("vea_declare_output", path, kind, flag)
end

--- What a file holds, such as "recording", or "other"; nil if it is absent or empty.
---@param path string
---@return string?
function M.kind(path)
    local kind = C.vea_file_kind(path)
    return kind ~= nil and ffi.string(kind) or nil
end

--- Whether two paths lead to one file.
---@param path string
---@param other string
---@return boolean
function M.same(path, other)
    return C.vea_same_file(path, other)
end

--- Makes a folder, and those above it that are missing.
---@param path string
function M.make_folder(path)
    if not paths.exists(path) and paths.folder_of(path) ~= path then
        M.make_folder(paths.folder_of(path))
    end
    local _, problem = lfs.mkdir(path)
    if lfs.attributes(path, "mode") ~= "directory" then
        errors.raise("cannot make the folder %s: %s", path, problem)
    end
end

--- The sorted names in a folder.
---@param folder string
---@return string[]
function M.list(folder)
    local names = {}
    for name in lfs.dir(folder) do
        if name ~= "." and name ~= ".." then
            names[#names + 1] = name
        end
    end
    table.sort(names)
    return names
end

--- Removes a file, or a folder with all that it holds. Links are not followed.
---@param path string
function M.remove(path)
    if lfs.symlinkattributes(path, "mode") == "directory" then
        for _, name in ipairs(M.list(path)) do
            M.remove(path .. "/" .. name)
        end
    end
    os.remove(path)
end

--- Makes a private folder under $TMPDIR, for the caller to remove.
---@return string
function M.temporary_folder()
    local parent = os.getenv("TMPDIR") or ""
    local pattern = paths.absolute(parent == "" and "/tmp" or parent) .. "/vea-XXXXXX"
    local name = ffi.new("char[?]", #pattern + 1, pattern)
    core.call("vea_make_temporary_folder", name)
    return ffi.string(name)
end

--- Calls `action(folder)` with a temporary folder, removes that whatever happens, and gives the result.
---@param action fun(folder: string): ...
---@return any
function M.with_temporary_folder(action)
    local folder = M.temporary_folder()
    local ok, result = pcall(action, folder)
    M.remove(folder)
    if not ok then
        error(result, 0)
    end
    return result
end

return M
