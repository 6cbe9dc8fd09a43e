--- Replaces `next` and `pairs`, to keep LuaJIT from its own form of a loop over a table. Once compiled, that
--- form can end early with a stale key, as in Debian 12's build, and it serves only the built-in `next`.

local builtin_next, builtin_pairs = next, pairs

---@param map table
---@param key any
---@return any key
---@return any value
local function plain_next(map, key)
    return builtin_next(map, key)
end

---@param map table
---@return function, table, any
local function plain_pairs(map)
    if type(map) ~= "table" then
        return builtin_pairs(map) -- a tail call, so that its error names the caller's line
    end
    local step, state, first = builtin_pairs(map)
    return step == builtin_next and plain_next or step, state, first
end

rawset(_G, "next", plain_next)
rawset(_G, "pairs", plain_pairs)
