--- File names, and where the program and its data are.

local lfs = require "lfs"

local M = {}

--- The folder that holds `path`.
---@param path string
---@return string
function M.folder_of(path)
    local folder = path:match("^(.*)/[^/]*$")
    return folder == "" and "/" or folder or "."
end

--- The last part of `path`.
---@param path string
---@return string
function M.base_name(path)
    return path:match("[^/]*$")
end

--- The extension in lower case and without its dot, or "".
---@param path string
---@return string
function M.extension(path)
    return (path:match("%.([^./]*)$") or ""):lower()
end

--- `path` with a label before its extension: a.2.jsonl for a.jsonl and 2.
---@param path string
---@param label string|integer
---@return string
function M.labelled(path, label)
    local stem, extension = path:match("^(.*)(%.[^./]*)$")
    return ("%s.%s%s"):format(stem or path, label, extension or "")
end

--- `path`, made independent of the working folder.
---@param path string
---@return string
function M.absolute(path)
    return path:find("^/") and path or lfs.currentdir() .. "/" .. path
end

--- Whether there is a file or folder at `path`.
---@param path string
---@return boolean
function M.exists(path)
    return lfs.attributes(path, "mode") ~= nil
end

--- The running executable.
---@return string
function M.program()
    return require("vea.embedded").program
end

--- The checkout that the running program was built in, if it still stands there.
---@return string?
function M.checkout()
    local root = M.program():match("^(.*)/build/vea$") or M.program():match("^(.*)/build/sanitize/vea$")
    return root and M.exists(root .. "/premake5.lua") and root or nil
end

--- The folder of the experiments: the checkout's, or PREFIX/share/vea/experiments once installed.
---@return string
function M.experiments()
    return (M.checkout() or M.folder_of(M.folder_of(M.program())) .. "/share/vea") .. "/experiments"
end

--- A path under experiments/ or benchmarks/ that is not here means vea's own, so that the manual's examples
--- work in any folder.
---@param path string
---@return string
function M.or_shipped(path)
    local shipped = (path:find("^experiments/") or path:find("^benchmarks/"))
        and M.folder_of(M.experiments()) .. "/" .. path
    return shipped and not M.exists(path) and M.exists(shipped) and shipped or path
end

return M
