local program = require "tests.support.program"

describe("a loop over a table", function()
    it("never takes LuaJIT's own form, whose compiled code can lose keys", function()
        local result = program.lua [[
            local map, sum = { 1, 2, a = 3, b = 4 }, 0
            for key, value in pairs(map) do
                map[key], sum = nil, sum + value
            end
            print(sum, next(map), debug.getinfo((pairs(map))).what, debug.getinfo(next).what)
        ]]
        assert.equal("10\tnil\tLua\tLua\n", result.stdout)
    end)

    it("names the user's line if it is given no table", function()
        local result = program.lua "\nfor _ in pairs(nil) do end"
        assert.matches(":2: bad argument #1 .*table expected", result.stderr)
    end)
end)
