--- The file that a sweep adds each row to, and resumes from.

local code = require "vea.sweeps.code"
local dependencies = require "vea.sweeps.dependencies"
local errors = require "vea.base.errors"
local files = require "vea.base.files"
local lfs = require "lfs"
local lock = require "vea.sweeps.lock"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local grids = require "vea.sweeps.grid"
local printable = require("vea.base.text").printable
local stored = require "vea.sweeps.stored"

---@class vea.Journal
---@field rows table<string, vea.Row> by key: what earlier runs finished, and what this one has added
---@field grid vea.Grid
---@field keeps_rows boolean whether or not the code has changed
---@field path string
---@field file? file* holds the lock
---@field inode? integer
---@field size? integer
local Journal = {}
Journal.__index = Journal

local M = {}

--- The first of the paths for the numbers from 1 at which there is no file.
---@param path_for fun(number: integer): string
---@return string
local function free_path(path_for)
    local number = 1
    while paths.exists(path_for(number)) do
        number = number + 1
    end
    return path_for(number)
end

--- Keeps a copy of rows that will be made again. Its name ends otherwise, so that `*.jsonl` leaves it out.
---@param path string
---@param text string
---@param changed string
local function set_aside(path, text, changed)
    local copy = free_path(function(number)
        return path .. ".old" .. number
    end)
    files.write_atomic(copy, text, "sweep")
    local message = "%s has changed since %s was written, so every point runs again. The old rows are in %s: "
        .. "if they are still right, move that back and give --keep-rows"
    errors.notice(message, printable(changed), path, copy)
end

--- The finished rows in the file, unless other code made them. Failed points are left out, and so run again.
---@param path string
---@return table<string, vea.Row>
function Journal:recover(path)
    local grid, text, finished = self.grid, stored.read(path), {}
    if text == "" then
        return finished
    end
    local earlier, rows = stored.decode(text, path)
    local difference, keys = grids.difference(earlier, grid), grids.keys(grid)
    for _, row in ipairs(rows) do
        local key = grids.key(earlier.axes, row)
        difference = difference or not keys[key] and ("it has the point %s"):format(key) or nil
        finished[key] = not row.failure and row or nil
    end
    difference = difference or dependencies.change(earlier, grid, path)
    if difference then
        errors.raise("%s holds another sweep: %s. Remove it, or choose another file", path, difference)
    end
    local changed = code.change(earlier, grid, path)
    if changed and next(finished) and not self.keeps_rows then
        set_aside(path, text, changed)
        return {}
    end
    return finished
end

--- Writes the header and every row, and holds the file for more.
---@param path string
function Journal:write(path)
    self:close()
    files.write_atomic(path, stored.encode_lines(self.grid, grids.in_order(self.grid, self.rows)), "sweep")
    self.file, self.path = lock.open(path), paths.absolute(path)
    self.inode, self.size = lfs.attributes(path, "ino"), lfs.attributes(path, "size")
    self.grid.journal = self.path
end

--- Takes a file over, with the rows that it has. It is written anew, for the grid may have grown, and a kill
--- may have left half a line.
---@param path string
function Journal:take(path)
    self:close()
    lock.open(path):close()
    self.rows = options.merge(self:recover(path), self.rows)
    files.declare_output(path, "sweep", "--results")
    self:write(path)
end

--- Whether something has replaced, moved or cut the file, as `sed -i` and `mv` do.
---@return boolean
function Journal:is_disturbed()
    local now = lfs.attributes(self.path)
    return not now or now.mode == "file" and (now.ino ~= self.inode or now.size ~= self.size)
end

--- Writes every row again: to the same path, or beside it if that now holds something else.
function Journal:restore()
    local path = self.path
    if pcall(self.take, self, path) then
        return errors.notice("%s changed under the sweep, which has written its rows there again", path)
    end
    self:take(free_path(function(number)
        return paths.labelled(path, "kept" .. number)
    end))
    errors.notice("something else took the place of %s, so the sweep's rows are in %s", path, self.path)
end

---@param row vea.Row
---@param has_new_inputs? boolean which the header must name before the row is stored
function Journal:add(row, has_new_inputs)
    self.rows[grids.key(self.grid.axes, row)] = row
    if self:is_disturbed() then
        return self:restore()
    elseif has_new_inputs then
        return self:write(self.path)
    end
    local line = stored.encode_row(row) .. "\n"
    local written, problem = self.file:write(line)
    if written then
        written, problem = self.file:flush()
    end
    if not written then
        errors.raise("cannot write the results to %s: %s", self.path, problem)
    end
    self.size = self.size + #line
    if self:is_disturbed() then -- during the write, which may have been the last
        self:restore()
    end
end

function Journal:close()
    if self.file then
        self.file:close()
        self.file = nil
    end
end

--- Opens or starts the file. Its sweep must be this one, though the axes may have gained values.
---@param path string
---@param grid vea.Grid
---@param keeps_rows boolean
---@return vea.Journal
function M.open(path, grid, keeps_rows)
    local journal = setmetatable({ grid = grid, rows = {}, keeps_rows = keeps_rows }, Journal)
    journal:take(path)
    return journal
end

return M
