local files = require "vea.base.files"
local process = require "vea.base.process"
local program = require "tests.support.program"

describe("an object given to string.format", function()
    it("does not spoil the heap when a collection falls in its __tostring", function()
        local result = program.lua [[
            local Long = {}
            function Long:__tostring()
                local shown = ("%s"):format(("x"):rep(self.length))
                for _ = 1, 6 do
                    collectgarbage()
                end
                return shown
            end
            require("vea.base.printable").guard(Long)
            local total = 0
            for length = 101, 400 do
                total = total + #("%s%s"):format(setmetatable({ length = length }, Long), ("y"):rep(40))
            end
            print(total)
        ]]
        assert.equal("87150\n", result.stdout)
    end)

    it("is guarded, whatever its class", function()
        local paths = process.output { "grep", "-rlE", "__tostring(\\(| =)", "lua" }
        assert.matches("printing.lua", paths)
        for path in paths:gmatch("[^\n]+") do
            local source = files.read(path)
            local _, defined = source:gsub("__tostring ?[(=]", "")
            local _, guarded = source:gsub("printable%.guard%(", "")
            assert.equal(path:find("printable.lua$") and 0 or defined, guarded, path)
        end
    end)
end)
