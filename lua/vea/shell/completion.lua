--- What Tab offers. It follows fields and indices, and never calls a function.

local files = require "vea.base.files"
local lfs = require "lfs"
local members = require "vea.shell.members"

local M = {}

local KEYWORDS = "and break do else elseif end false for function if in local nil not or repeat return then "
    .. "true until while"

--- The value of a path such as `runs[1].checkpoints`.
---@param path string
---@return any
local function follow(path)
    local value = _G
    for step in path:gsub("%[", "."):gmatch("[^.%]]+") do
        value = members.get(value, tonumber(step) or step:match("^[\"'](.*).$") or step)
    end
    return value
end

--- The text of a string that is still open at the end of the line.
---@param line string
---@return string?
local function open_string(line)
    local quote, start
    for position, character in line:gsub("\\.", "__"):gmatch("()([\"'])") do
        if not quote then
            quote, start = character, position
        elseif character == quote then
            quote = nil
        end
    end
    return quote and line:sub(start + 1)
end

---@param folder string
---@return string[]
local function files_in(folder)
    local is_folder, all = pcall(files.list, folder .. ".")
    local names = {}
    for _, name in ipairs(is_folder and all or {}) do
        local suffix = lfs.attributes(folder .. name, "mode") == "directory" and "/" or ""
        names[#names + 1] = not name:find("^%.") and not name:find("%c") and name .. suffix or nil
    end
    return names
end

--- The word under the cursor, and all that may stand in its place.
---@param line string
---@return string, string[]
local function candidates(line)
    local text = open_string(line)
    if text then
        local folder, word = text:match("^(.-)([^/]*)$")
        return word, files_in(folder)
    end
    local head, word = line:match("^(.-)([%w_]*)$")
    if head:find("[.:]$") and not head:find("%.%.$") then
        local path = head:sub(1, -2):match("[%w_.%[%]\"']*$"):gsub("^.*%.%.", "")
        local list = head:find(":$") and members.functions or members.names
        local after_call = not path:find("^[%a_]")
        return word, after_call and {} or list(follow(path))
    end
    local names = members.names(_G)
    for keyword in KEYWORDS:gmatch("%S+") do
        names[#names + 1] = keyword
    end
    return word, names
end

--- Completes the text left of the cursor: global names, fields, methods, and file names inside a string.
---@param line string
---@return string addition what all matches agree on
---@return string[] matches
function M.complete(line)
    if line:find("^%s*$") then
        return "    ", {}
    end
    local word, names = candidates(line)
    local matches = {}
    for _, name in ipairs(names) do
        matches[#matches + 1] = name:sub(1, #word) == word and name or nil
    end
    table.sort(matches)
    local common, last = matches[1] or "", matches[#matches] or ""
    while last:sub(1, #common) ~= common do
        common = common:match("^(.*)[^\128-\191]") or ""
    end
    return common:sub(#word + 1), matches
end

return M
