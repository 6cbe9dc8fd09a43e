--- The files that `vea new` writes.

local errors = require "vea.base.errors"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local resources = require "vea.base.resources"
local variants = require "vea.attention.variants"

local M = {}

--- The built-in variants whose own sources are a start, and their files.
local SOURCES = { hopper = "sm90/hopper.cu", hopper_qk16 = "sm90/hopper_qk16.cu" }

--- What `like` may be.
M.likes = { "reference", unpack(options.names(SOURCES)) }

local HEADER = [[
// A copy of `%s` to change, with its headers in a folder beside it. vea launches it as the original,
// so the sizes of sm90/shape.h stay. After a change, run `vea check` and `vea bench` on this file.
//
// vea: like = %s, launch = like
// vea: features = "%s"
//
]]

--- A variant's kernel, and the device headers of its folder that it includes, which go beside it.
---@param path string
---@param like string
---@return table<string, string>
local function copy_of(path, like)
    local folder, written = paths.base_name(path):gsub("%.%a+$", ""):gsub('[%c"\\]', "_") .. "-parts", {}
    local function copied(source, prefix)
        local text = resources.read("kernels/" .. source)
            or errors.raise("this program does not hold %s", source)
        ---@cast text string
        return (
            text:gsub('#include "sm90/([%w_]+%.cuh)"', function(name)
                local target = ("%s/%s/%s"):format(paths.folder_of(path), folder, name)
                written[target] = written[target] or copied("sm90/" .. name, "")
                return ('#include "%s%s"'):format(prefix, name)
            end)
        )
    end
    local taken = variants.find(like).features
    taken.guard = nil -- it needs the built-in kernels
    local features = table.concat(options.names(taken), ",")
    written[path] = HEADER:format(like, like, features) .. copied(SOURCES[like], folder .. "/")
    return written
end

--- The text of each file, by its path.
---@param path string of the kernel itself, which ends in .cu or .py
---@param like string
---@return table<string, string>
function M.files(path, like)
    return SOURCES[like] and copy_of(path, like)
        or { [path] = resources.read("kernels/templates/kernel." .. paths.extension(path)) }
end

return M
