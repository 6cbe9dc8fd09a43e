--- The file that a sweep adds each row to, and resumes from.

local errors = require "vea.base.errors"
local ffi = require "ffi"
local files = require "vea.base.files"
local lfs = require "lfs"
local plans = require "vea.sweeps.plan"
local stored = require "vea.sweeps.stored"
local system = require "system"

ffi.cdef "int fileno(void *file); int flock(int descriptor, int operation);"

local LOCK_EXCLUSIVE_NOW = 2 + 4
local WOULD_BLOCK = 11
local LOCK_PATIENCE_SECONDS = 2 -- a killed process holds its lock for a moment longer

---@class vea.Journal
---@field rows table<string, vea.Row> what earlier runs finished, by key
---@field add fun(row: vea.Row)
---@field close fun()

local M = {}

--- Opens the file for appending. The lock ends with the process, however that ends.
---@param path string
---@return file*
local function open_locked(path)
    local file, problem = io.open(path, "ab")
    if not file then
        errors.raise("cannot write the results to %s", problem)
    end
    ---@cast file file*
    local deadline = system.monotime() + LOCK_PATIENCE_SECONDS
    -- Some cluster file systems have no locks, and fail with another error.
    while ffi.C.flock(ffi.C.fileno(file), LOCK_EXCLUSIVE_NOW) ~= 0 and ffi.errno() == WOULD_BLOCK do
        if system.monotime() > deadline then
            file:close()
            errors.raise("another sweep is writing %s; give each shard a file of its own", path)
        end
        system.sleep(0.02)
    end
    return file
end

--- The finished rows in the file. Failed points are left out, so that they run again.
---@param path string
---@param plan vea.Plan
---@return table<string, vea.Row>
local function recover(path, plan)
    local text, finished = stored.read(path), {}
    if text == "" then
        return finished
    end
    local earlier, rows = stored.decode(text, path)
    local difference, keys = plans.difference(earlier, plan), plans.keys(plan)
    for _, row in ipairs(rows) do
        local key = plans.key(earlier.axes, row)
        difference = difference or not keys[key] and ("it has the point %s"):format(key) or nil
        finished[key] = not row.failure and row or nil
    end
    if difference then
        errors.raise("%s holds another sweep: %s. Remove it, or choose another file", path, difference)
    end
    return finished
end

--- Opens or starts the file. Its sweep must be this one, though the axes may have gained values.
---@param path string
---@param plan vea.Plan
---@return vea.Journal
function M.open(path, plan)
    local inode, old_file = lfs.attributes(path, "ino"), open_locked(path)
    if lfs.attributes(path, "ino") ~= inode then
        old_file:close() -- the file is new, or another sweep replaced the one that we locked
        return M.open(path, plan)
    end
    local ok, rows = pcall(function()
        local rows = recover(path, plan)
        -- Written anew, for the plan may have grown, and a kill may have left half a line.
        files.write_atomic(path, stored.encode_lines(plan, plans.in_order(plan, rows)))
        return rows
    end)
    old_file:close()
    if not ok then
        error(rows, 0)
    end
    local file, journal = open_locked(path), { rows = rows }
    function journal.add(row)
        local written, problem = file:write(stored.encode_row(row), "\n")
        if written then
            written, problem = file:flush()
        end
        if not written then
            errors.raise("cannot write the results to %s: %s", path, problem)
        end
    end
    function journal.close()
        file:close()
    end
    return journal
end

return M
