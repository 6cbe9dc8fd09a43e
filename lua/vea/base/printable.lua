--- Makes a class safe to give to string.format's %s.
---
--- LuaJIT's string.format goes on writing to its shared buffer after a __tostring. If that left text there,
--- and a collection then shrank the buffer, it writes past the end. So every class with a __tostring has this
--- guard.

local M = {}

local function empty_shared_buffer()
    return (string.format(""))
end

jit.off(empty_shared_buffer) -- or the call would be optimised away

---@param class table
function M.guard(class)
    local describe = class.__tostring
    function class.__tostring(self)
        local shown = describe(self)
        empty_shared_buffer()
        return shown
    end
end

return M
