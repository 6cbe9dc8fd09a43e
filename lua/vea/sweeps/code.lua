--- The code that a sweep's rows come from: the script, the Lua files that it loads, and vea's version.

local checksums = require "vea.sweeps.checksums"
local invocation = require "vea.base.invocation"
local options = require "vea.base.options"
local version = require "vea.base.version"

local M = {}

--- The line at which a chunk is running, if it is.
---@param name string
---@return integer?
local function running_line(name)
    for level = 2, math.huge do
        local frame = debug.getinfo(level, "Sl")
        if not frame or frame.what == "main" and frame.source == name then
            return frame and frame.currentline
        end
    end
end

--- A chunk's text to the end of its running statement. The rest, such as a plot, cannot change a row.
---@param chunk vea.Chunk
---@return string
local function text_so_far(chunk)
    local first, lines = running_line(chunk.name) or math.huge, {}
    for line in chunk.text:gmatch("([^\n]*)\n") do
        lines[#lines + 1] = line
        if #lines >= first and loadstring(table.concat(lines, "\n"), "=") then
            return table.concat(lines, "\n")
        end
    end
    return chunk.text
end

--- The axes may gain values, so the field that lists them is left out.
---@param text string
---@param axis string the name of one of them
---@return string
local function without_axes(text, axis)
    return (
        text:gsub("([{,]%s*axes%s*=%s*)(%b{})", function(field, axes)
            return axes:find(axis, 1, true) and loadstring("return " .. axes, "=") and field
        end)
    )
end

--- Fills `grid.code`. Gives a function that adds the files loaded since, and says if there were any.
---@param grid vea.Grid
---@param ignored table<string, boolean>
---@return fun(): boolean
function M.watch(grid, ignored)
    local texts, seen = {}, 0
    for index, chunk in ipairs(invocation.chunks) do
        local text = index == #invocation.chunks and text_so_far(chunk) or chunk.text
        texts[index] = without_axes(text, grid.axes[1])
    end
    local script = checksums.of_text(table.concat(texts, "\n"))
    grid.code = { ["vea's version"] = version.version, ["the script"] = script }
    local function catch_up()
        local has_new = false
        for index = seen + 1, #invocation.modules do
            local module = invocation.modules[index]
            if not (grid.code[module.name] or ignored[module.name]) then
                grid.code[module.name], has_new = checksums.of_text(module.text), true
            end
        end
        seen = #invocation.modules
        return has_new
    end
    catch_up()
    return catch_up
end

--- What has changed since the rows in `path` were made; nil if nothing has. The grid gains the files
--- that only those rows' points have loaded.
---@param earlier vea.Grid
---@param grid vea.Grid
---@param path string
---@return string?
function M.change(earlier, grid, path)
    if not earlier.code then
        return checksums.newer_file({ invocation.words()[0] or "", unpack(options.names(grid.code)) }, path)
    end
    local now, changed = checksums.set_of(grid.code), nil
    for _, name in ipairs(options.names(earlier.code)) do
        if not now[earlier.code[name]] then
            grid.code[name] = grid.code[name] or checksums.of_file(name)
            changed = changed or grid.code[name] ~= earlier.code[name] and name or nil
        end
    end
    return changed
end

--- What differs between the code of two parts of a sweep; nil if nothing does.
---@param one vea.Grid
---@param other vea.Grid
---@return string?
function M.difference(one, other)
    for _, name in ipairs(options.names(one.code or {})) do
        if other.code and other.code[name] and other.code[name] ~= one.code[name] then
            return name
        end
    end
end

return M
