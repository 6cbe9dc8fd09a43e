--- Which source file imports which. A C file and its header count as one, named by their common stem.

local files = require "vea.base.files"
local lfs = require "lfs"
local options = require "vea.base.options"
local paths = require "vea.base.paths"

local M = {}

function M.each_file(path, visit)
    if lfs.attributes(path, "mode") ~= "directory" then
        return visit(path)
    end
    for _, name in ipairs(files.list(path)) do
        M.each_file(path .. "/" .. name, visit)
    end
end

local function first_file(...)
    for _, path in ipairs { ... } do
        if lfs.attributes(path, "mode") == "file" then
            return path
        end
    end
end

local function in_c(path, text, root, add)
    for name in text:gmatch('#include "([^"]+)"') do
        local beside = paths.folder_of(path) .. "/" .. name
        add(first_file(beside, root .. "/core/" .. name, root .. "/kernels/" .. name))
    end
end

--- A `require` inside a function counts too.
local function in_lua(_, text, root, add)
    for name in text:gsub("\n *%-%-[^\n]*", ""):gmatch('require[ (]*"([%w_.]+)"') do
        local stem = root .. "/lua/" .. name:gsub("%.", "/")
        add(first_file(stem .. ".lua", stem .. "/init.lua"))
    end
end

local function in_python(path, text, root, add)
    local function find(dots, name)
        local folder = dots == "" and root .. "/python" or path
        for _ = 1, #dots do
            folder = paths.folder_of(folder)
        end
        local stem = (folder .. "/" .. name:gsub("%.", "/")):gsub("/+$", ""):gsub("//", "/")
        return first_file(stem .. ".py", stem .. "/__init__.py")
    end
    text = "\n" .. text:gsub('""".-"""', ""):gsub("import (%b())", function(names)
        return "import " .. names:gsub("\n", " ")
    end)
    for dots, module, names in text:gmatch("\n *from (%.*)([%w_.]*) import ([^\n#]+)") do
        for name in names:gsub(" as [%w_]+", ""):gmatch("[%w_]+") do
            add(find(dots, module .. "." .. name) or find(dots, module))
        end
    end
    for module in text:gmatch("\n *import ([%w_.]+)") do
        add(find("", module))
    end
end

local READERS = { c = in_c, h = in_c, cu = in_c, cuh = in_c, lua = in_lua, py = in_python }

--- For each source under a folder of the checkout at `root`, the set of those that it imports.
function M.graph(root, folder)
    local graph = {}
    local function name_of(path)
        return (path:sub(#root + 2):gsub("%.[ch]$", ""))
    end
    M.each_file(root .. "/" .. folder, function(path)
        local read, name = READERS[paths.extension(path)], name_of(path)
        if read then
            graph[name] = graph[name] or {}
            read(path, files.read(path), root, function(used)
                if used and name_of(used) ~= name then
                    graph[name][name_of(used)] = true
                end
            end)
        end
    end)
    return graph
end

--- Circles as "a -> b -> a": none only if the graph has none.
function M.circles(graph)
    local circles, trail, places, done = {}, {}, {}, {}
    local function visit(name)
        if places[name] then
            table.insert(circles, table.concat(trail, " -> ", places[name]) .. " -> " .. name)
        elseif not done[name] then
            table.insert(trail, name)
            places[name] = #trail
            for _, used in ipairs(options.names(graph[name] or {})) do
                visit(used)
            end
            places[name], done[name], trail[#trail] = nil, true, nil
        end
    end
    for _, name in ipairs(options.names(graph)) do
        visit(name)
    end
    return circles
end

return M
