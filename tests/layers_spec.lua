local files = require "vea.base.files"
local imports = require "tests.support.imports"
local paths = require "vea.base.paths"
local scratch = require "tests.support.scratch"

--- Each folder's row in the table under a heading of docs/architecture.md.
local function rows_of(root)
    local section = files.read("docs/architecture.md"):match("\n## `" .. root .. "/`\n(.-)\n## ")
    local rows, count = {}, 0
    for cell in section:gmatch("\n| (`.-) |") do
        count = count + 1
        for folder in cell:gmatch("`([%w_]+)/`") do
            rows[folder] = count
        end
    end
    return rows
end

describe("each folder uses only those below it in docs/architecture.md:", function()
    for root, use in pairs { core = '#include "([%w_]+)/', ["lua/vea"] = 'require[ (]*"vea%.([%w_]+)' } do
        it(root, function()
            local rows, wrong, downward = rows_of(root), {}, 0
            imports.each_file(root, function(path)
                local folder = path:match("^" .. root .. "/([%w_]+)/")
                if not folder or folder == "vea" then
                    return
                end
                assert(rows[folder], folder .. " is not in the table")
                for used in files.read(path):gmatch(use) do
                    if rows[used] and rows[used] > rows[folder] then
                        downward = downward + 1
                    elseif rows[used] and used ~= folder then
                        table.insert(wrong, path .. " uses " .. used)
                    end
                end
            end)
            assert.same({}, wrong)
            assert.is_true(downward > 10)
        end)
    end
end)

describe("no circle of imports", function()
    for _, folder in ipairs { "core", "kernels", "lua", "python" } do
        it("is in " .. folder, function()
            local graph, count = imports.graph(".", folder), 0
            for _, used in pairs(graph) do
                count = count + (next(used) and 1 or 0)
            end
            assert.is_true(count > 20)
            assert.equal("", table.concat(imports.circles(graph), "\n"))
        end)
    end

    it("escapes the search, in any language", function()
        local root = scratch.folder()
        for name, text in pairs {
            ["core/a/x.c"] = '#include "a/x.h"\n#include "y.h"',
            ["core/a/x.h"] = "",
            ["core/a/y.h"] = '#include "a/x.h"',
            ["kernels/x.cuh"] = '#include "b/y.cuh"',
            ["kernels/b/y.cuh"] = '#include "x.cuh"',
            ["lua/v/init.lua"] = 'local x = require "v.x"',
            ["lua/v/x.lua"] = 'return function() require("v").go() end',
            ["python/v/__init__.py"] = "from . import (\n    b,\n    x as z,\n)",
            ["python/v/x.py"] = "def go():\n    import v.c.y",
            ["python/v/c/y.py"] = "from .. import name",
        } do
            files.make_folder(paths.folder_of(root .. "/" .. name))
            files.write_atomic(root .. "/" .. name, text)
        end
        for folder, circle in pairs {
            core = "core/a/x -> core/a/y -> core/a/x",
            kernels = "kernels/b/y.cuh -> kernels/x.cuh -> kernels/b/y.cuh",
            lua = "lua/v/init.lua -> lua/v/x.lua -> lua/v/init.lua",
            python = "python/v/__init__.py -> python/v/x.py -> python/v/c/y.py -> python/v/__init__.py",
        } do
            assert.same({ circle }, imports.circles(imports.graph(root, folder)))
        end
    end)
end)
