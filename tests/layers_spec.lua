local files = require "vea.base.files"
local lfs = require "lfs"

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

local function each_file(path, visit)
    if lfs.attributes(path, "mode") ~= "directory" then
        return visit(path)
    end
    for _, name in ipairs(files.list(path)) do
        each_file(path .. "/" .. name, visit)
    end
end

describe("each folder uses only those below it in docs/architecture.md:", function()
    for root, use in pairs { core = '#include "([%w_]+)/', ["lua/vea"] = 'require[ (]*"vea%.([%w_]+)' } do
        it(root, function()
            local rows, wrong, downward = rows_of(root), {}, 0
            each_file(root, function(path)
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
