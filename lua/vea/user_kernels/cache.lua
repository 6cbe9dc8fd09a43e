--- The folder of compiled kernels. An entry is named after a digest of what made it, appears by one rename
--- and never changes, so any number of processes may share it.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local files = require "vea.base.files"
local paths = require "vea.base.paths"
local process = require "vea.base.process"

local M = {}

---@param name string
---@param suffix string
---@return string?
local function from_variable(name, suffix)
    local value = os.getenv(name) or ""
    return value ~= "" and paths.absolute(value) .. suffix or nil
end

--- Where an entry is, or would be.
---@param name string
---@return string
function M.path(name)
    local root = from_variable("VEA_CACHE", "")
        or from_variable("XDG_CACHE_HOME", "/vea")
        or from_variable("HOME", "/.cache/vea")
        or errors.raise("set VEA_CACHE or HOME, to say where compiled kernels go")
    return root .. "/kernels/" .. name
end

--- 128 bits of the SHA-256 of these texts, in hexadecimal.
---@param texts string[]
---@return string
function M.digest(texts)
    local framed = {}
    for index, text in ipairs(texts) do
        framed[index] = #text .. ":" .. text
    end
    return process.output({ "sha256sum" }, { input = table.concat(framed) }):sub(1, 32)
end

--- Adds an entry, and gives its path. `fill(folder)` writes the files, and then gives the entry's name.
---@param fill fun(folder: string): string
---@return string
function M.add(fill)
    local pattern = M.path("unfinished-XXXXXX")
    local name = ffi.new("char[?]", #pattern + 1, pattern)
    local parent = paths.folder_of(pattern)
    if not pcall(files.make_folder, parent) or core.C.vea_make_temporary_folder(name) ~= core.C.VEA_OK then
        errors.raise("cannot write in %s: set VEA_CACHE to a folder for compiled kernels", parent)
    end
    local folder = ffi.string(name)
    local ok, result = pcall(fill, folder)
    if ok then
        os.rename(folder, M.path(result))
    end
    files.remove(folder) -- still there after an error, or if another process was faster
    if not ok then
        error(result, 0)
    elseif not paths.exists(M.path(result)) then
        errors.raise("cannot store %s", M.path(result))
    end
    return M.path(result)
end

return M
