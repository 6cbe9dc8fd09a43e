--- The timer of the benchmarks that are in Lua. vea.bench times what runs on a GPU.

local system = require "system"

---@alias Times { wall: number, cpu: number }

--- The least seconds of wall time and of processor time that `action` takes.
---@param action fun(): any
---@param repeats integer
---@return Times
return function(action, repeats)
    local best = { wall = math.huge, cpu = math.huge }
    for _ = 1, repeats do
        collectgarbage()
        local wall, cpu = system.monotime(), os.clock()
        action()
        best.wall = math.min(best.wall, system.monotime() - wall)
        best.cpu = math.min(best.cpu, os.clock() - cpu)
    end
    return best
end
