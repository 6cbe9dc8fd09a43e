--- The names of users' kernels.

local json = require "vea.base.json"
local paths = require "vea.base.paths"
local variants = require "vea.attention.variants"

local M = {}

--- Each name's file and options, which tell a kernel that is loaded again from another of the same name.
---@type table<string, string>
local origins = {}

--- The name that is `wanted`; or else the file's with a suffix, and a number if some other variant has that.
---@param path string
---@param suffix string
---@param settings table what sets it apart from other kernels of that file
---@param wanted? string
---@return string
function M.choose(path, suffix, settings, wanted)
    local origin, taken = json.encode { paths.absolute(path), settings }, {}
    for _, name in ipairs(wanted and {} or variants.variants()) do
        taken[name] = origins[name] ~= origin
    end
    local stem = wanted or paths.base_name(path):gsub("(.)%.[^.]*$", "%1") .. suffix
    local name, count = stem, 1
    while taken[name] do
        count = count + 1
        name = stem .. "#" .. count
    end
    origins[name] = origin
    return name
end

return M
