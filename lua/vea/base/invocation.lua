--- What this process was given: its code, its flags, and the files that it has read. Sweeps check them.

local errors = require "vea.base.errors"
local paths = require "vea.base.paths"

---@class vea.FileUse
---@field path string as it was given
---@field absolute string
---@field is_write? boolean

---@class vea.Chunk
---@field name string
---@field text string

local M = {}

--- The -e strings, the script and what was typed at the prompt, in their order.
---@type vea.Chunk[]
M.chunks = {}

--- The Lua files that those have loaded, named by their paths.
---@type vea.Chunk[]
M.modules = {}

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

--- Whether `--NAME` is among them.
---@param name string
---@return boolean
function M.has_flag(name)
    for _, word in ipairs(M.words()) do
        if word == "--" .. name then
            return true
        end
    end
    return false
end

---@param path string
function M.note_read(path)
    table.insert(M.uses, { path = path, absolute = paths.absolute(path) })
end

---@param path string
function M.note_written(path)
    table.insert(M.uses, { path = path, absolute = paths.absolute(path), is_write = true })
end

--- Sees each file that `require`, `dofile` or `loadfile` compiles. vea's own modules are bytecode.
---@param prototype any
local function note_module(prototype)
    local info = require("jit.util").funcinfo(prototype)
    local is_another_file = info.linedefined == 0 and info.source ~= M.chunks[#M.chunks].name
    local path = is_another_file and info.source:gsub("^@%./", "@"):match("^@(.*)")
    local file = path and require("lfs").attributes(path, "mode") == "file" and io.open(path, "rb")
    if file then
        table.insert(M.modules, { name = path, text = file:read("*a") })
        file:close()
    end
end

--- Notes the user's code before it runs. A line that is typed again, as after Ctrl-C, counts once.
---@param name string the chunk's
---@param text string
function M.note_chunk(name, text)
    if text ~= (M.chunks[#M.chunks] or {}).text then
        table.insert(M.chunks, { name = name, text = text })
    end
    jit.attach(note_module, "bc") ---@diagnostic disable-line: undefined-field
end

--- As if the process had been given nothing.
function M.forget()
    _G.arg, M.flags, M.uses, M.modules = {}, nil, {}, {}
end

return M
