--- A build step: packs what the program embeds into FOLDER/resources.bin, indexed by FOLDER/resources.c.
--- Run from the checkout's root as `luajit core/program/embed.lua FOLDER`.

local lfs = require "lfs"

local LIBRARY_FOLDER = "/usr/share/lua/5.1/"
local LIBRARIES = {
    "argparse.lua", "busted", "busted.lua", "cliargs", "cliargs.lua", "dkjson.lua", "luassert",
    "mediator.lua", "pl", "say", "system", "term",
}

---@type table<string, string>
local resources = {}

---@param path string
---@return string?
local function read(path)
    local file = io.open(path, "rb")
    if file then
        local text = file:read("*a")
        file:close()
        return text
    end
end

--- An unchanged file keeps its date, which spares the link.
---@param path string
---@param text string
local function write_if_changed(path, text)
    if read(path) ~= text then
        local file = assert(io.open(path, "wb"))
        assert(file:write(text))
        assert(file:close())
    end
end

--- The file itself, or all that are under a folder, in order.
---@param path string
---@param found? string[]
---@return string[]
local function files_under(path, found)
    found = found or {}
    if lfs.attributes(path, "mode") ~= "directory" then
        found[#found + 1] = path
        return found
    end
    for name in lfs.dir(path) do
        if name:find("^[%w_].*[%w]$") then
            files_under(path .. "/" .. name, found)
        end
    end
    table.sort(found)
    return found
end

---@param path string
---@param folder string where module names start
---@param shown_as string the file's name in tracebacks
local function add_module(path, folder, shown_as)
    local chunk, problem = loadstring(assert(read(path), "cannot read " .. path), "@" .. shown_as)
    if not chunk then
        io.stderr:write(problem, "\n")
        os.exit(1)
    end
    local module = path:sub(#folder + 1):gsub("%.lua$", ""):gsub("/", ".")
    resources["bytecode/" .. module] = string.dump(chunk)
    -- As on package.path, NAME/init.lua is also NAME, unless there is a NAME.lua.
    local short = "bytecode/" .. module:gsub("%.init$", "")
    resources[short] = resources[short] or resources["bytecode/" .. module]
end

--- A header as the FFI can read it.
---@param path string
---@return string
local function declarations_of(path)
    return (("\n" .. read(path)):gsub("\n#[^\n]*", "\n"))
end

for _, path in ipairs(files_under("lua")) do
    resources[path] = read(path)
    if path:find("%.lua$") then
        add_module(path, "lua/", path)
    end
end

for _, library in ipairs(LIBRARIES) do
    for _, path in ipairs(files_under(LIBRARY_FOLDER .. library)) do
        if path:find("%.lua$") then
            add_module(path, LIBRARY_FOLDER, path:sub(#LIBRARY_FOLDER + 1))
        end
    end
end

for _, path in ipairs(files_under("kernels")) do
    local is_header = path:find("%.cuh$") or path:find("%.h$")
    if is_header or path:find("^kernels/templates/") or path:find("^kernels/sm90/") then
        resources[path] = read(path)
    end
end

local declarations = {}
for part in assert(read("core/vea.h")):gmatch('#include "([^"]+)"') do
    declarations[#declarations + 1] = declarations_of("core/" .. part)
end
for _, path in ipairs(files_under("core")) do
    if path:find("%.ffi%.h$") then
        declarations[#declarations + 1] = declarations_of(path)
    end
end
resources.declarations = table.concat(declarations)
require("ffi").cdef(resources.declarations) -- a header that the FFI cannot read fails the build

local git = assert(io.popen("test -e .git && git describe --always --dirty --exclude='*' 2>/dev/null"))
resources.commit = git:read("*l") or "unknown"
git:close()

local names = {}
for name in pairs(resources) do
    names[#names + 1] = name
end
table.sort(names)

local contents, rows, offset = {}, {}, 0
for index, name in ipairs(names) do
    contents[index] = resources[name]
    rows[index] = ("    {%q, vea_resource_bytes + %d, %d},\n"):format(name, offset, #contents[index])
    offset = offset + #contents[index]
end

local folder, bytes = arg[1], table.concat(contents)
lfs.mkdir(folder)
if read(folder .. "/resources.bin") ~= bytes then
    os.remove(folder .. "/resources.c") -- make does not see the dependency on the bytes
end
write_if_changed(folder .. "/resources.bin", bytes)
write_if_changed(folder .. "/resources.c", ([[
#include "embed.h"
#include "program/resources.h"
VEA_EMBED(vea_resource_bytes, "embedded/resources.bin");
const size_t vea_resource_count = %d;
const vea_resource vea_resources[] = {
%s};
]]):format(#names, table.concat(rows)))
