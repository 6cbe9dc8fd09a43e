--- Reads the `---` comment above a function from its source.

local arity = require "vea.base.arity"
local files = require "vea.base.files"
local resources = require "vea.base.resources"

local M = {}

---@class vea.DocComment
---@field signature string such as "slice(dim, from, to)"
---@field text string[] the lines of the description
---@field tags string[] the parameters and results, without their "@"

---@param path string
---@return string?
local function source_text(path)
    local ok, text = pcall(function()
        return resources.read(path) or files.read_text(path)
    end)
    return ok and text or nil
end

--- The comment of a function, vea's or the user's; nil if its source cannot be had.
---@param subject function
---@return vea.DocComment?
function M.read(subject)
    local info = debug.getinfo(arity.unguarded(subject), "S")
    local text = info.source:find("^@") and source_text(info.source:sub(2))
    local lines = {}
    for line in ((text or "") .. "\n"):gmatch("[ \t]*([^\r\n]*)\r?\n") do
        lines[#lines + 1] = line
    end
    local header = text and lines[info.linedefined]
    if not header then
        return nil
    end
    local name = header:match("function%s+[%w_.:]-([%w_]+)%s*%(") or header:match("([%w_]+)%s*=%s*function")
    local comment = { signature = (name or "") .. (header:match("function.-(%b())") or "(...)") }
    -- In the source `options` is a module, so the table of options goes by another name there.
    comment.signature = comment.signature:gsub("%f[%w_]given%f[^%w_]", "options")
    comment.text, comment.tags = {}, {}
    local first = info.linedefined
    while first > 1 and lines[first - 1]:find("^%-%-%-") do
        first = first - 1
    end
    for number = first, info.linedefined - 1 do
        local tag, rest = lines[number]:match("^%-%-%-@(%a+)%s*(.*)")
        if tag == "param" then
            table.insert(comment.tags, (rest:gsub("^given%f[^%w_]", "options"):gsub("%s+", ": ", 1)))
        elseif tag == "return" then
            table.insert(comment.tags, "returns " .. rest)
        elseif not tag then
            table.insert(comment.text, (lines[number]:gsub("^%-%-%- ?", "")))
        end
    end
    return comment
end

return M
