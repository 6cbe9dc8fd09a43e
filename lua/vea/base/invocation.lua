--- What this process was given: its parsed flags, and the files that it has read. Sweeps depend on both.

local errors = require "vea.base.errors"
local paths = require "vea.base.paths"

---@class vea.FileUse
---@field path string as it was given
---@field absolute string
---@field is_write? boolean

local M = {}

--- What the script's parser found, if it has one.
---@type table<string, any>?
M.flags = nil

--- The reads and writes of tensor files and kernels, in their order.
---@type vea.FileUse[]
M.uses = {}

--- The words after the script's name.
---@return string[]
function M.words()
    return type(_G.arg) == "table" and _G.arg or {}
end

--- The value of `--NAME` among them, whether or not the script has a parser.
---@param name string
---@return string?
function M.flag(name)
    local words, value = M.words(), nil
    for index, word in ipairs(words) do
        if word == "--" .. name then
            value = words[index + 1] or errors.usage("--%s needs a value", name)
        end
        value = tostring(word):match("^%-%-" .. name .. "=(.*)") or value
    end
    return value
end

---@param path string
function M.note_read(path)
    table.insert(M.uses, { path = path, absolute = paths.absolute(path) })
end

---@param path string
function M.note_written(path)
    table.insert(M.uses, { path = path, absolute = paths.absolute(path), is_write = true })
end

--- As if the process had been given nothing.
function M.forget()
    _G.arg, M.flags, M.uses = {}, nil, {}
end

return M
