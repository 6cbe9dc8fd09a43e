--- The lock that a running sweep holds on its file. It ends with the process, however that ends.

local errors = require "vea.base.errors"
local ffi = require "ffi"
local lfs = require "lfs"
local system = require "system"

ffi.cdef "int fileno(void *file); int flock(int descriptor, int operation);"

local LOCK_EXCLUSIVE_NOW = 2 + 4
local WOULD_BLOCK = 11
local PATIENCE_SECONDS = 2 -- a killed process holds its lock for a moment longer

local M = {}

--- Opens a file for appending, and locks it until it is closed.
---@param path string
---@return file*
function M.open(path)
    local inode = lfs.attributes(path, "ino")
    local file, problem = io.open(path, "ab")
    if not file then
        errors.raise("cannot write the results to %s", problem)
    end
    ---@cast file file*
    local deadline = system.monotime() + PATIENCE_SECONDS
    -- Some cluster file systems have no locks, and fail with another error.
    while ffi.C.flock(ffi.C.fileno(file), LOCK_EXCLUSIVE_NOW) ~= 0 and ffi.errno() == WOULD_BLOCK do
        if system.monotime() > deadline then
            file:close()
            errors.raise("another sweep is writing %s; give each shard a file of its own", path)
        end
        system.sleep(0.02)
    end
    if lfs.attributes(path, "ino") ~= inode then
        file:close() -- the file is new, or another sweep replaced the one that we locked
        return M.open(path)
    end
    return file
end

return M
