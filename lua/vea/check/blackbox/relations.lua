--- What must hold between two calls of any attention kernel, within its rounding.

local pattern = require "vea.attention.pattern"

--- A kernel's result, as [batch, head, row, channel].
---@alias vea.Attended { out: vea.Tensor, lse: vea.Tensor? }

---@alias vea.Attend fun(problem: vea.Problem): vea.Attended

--- From a problem in the layout "bhnd" and its result, by other calls, an output that must be the same;
--- nil if the kernel gives too little for that.
---@alias vea.Relation fun(problem: vea.Problem, first: vea.Attended, attend: vea.Attend): vea.Tensor?

local M = {}

--- Other values of the same size: each channel moves by one, and changes its sign.
---@param tensor vea.Tensor
---@return vea.Tensor
local function other_values(tensor)
    local other, last = -tensor, tensor.shape[4] - 1
    if last > 0 then
        other:slice(3, 1):copy(other:slice(3, 0, last))
    end
    return other
end

--- The first third of the keys comes last.
---@param tensor vea.Tensor
---@return vea.Tensor
local function rotated(tensor)
    local keys, result = tensor.shape[3], tensor:clone()
    local cut = math.floor(keys / 3)
    if cut > 0 then
        result:slice(2, 0, keys - cut):copy(tensor:slice(2, cut))
        result:slice(2, keys - cut):copy(tensor:slice(2, 0, cut))
    end
    return result
end

--- For each relation, what it says when it is broken, and how to try it.
---@type table<string, { broken: string, again: vea.Relation }>
M.all = {}

M.all["a head alone"] = {
    broken = "a head alone gives another result than in its batch",
    again = function(problem, first, attend)
        local sizes, out = problem.sizes, first.out:clone()
        for batch = 0, sizes.batch - 1 do
            for head = 0, sizes.heads - 1 do
                local fields, kv_head =
                    pattern.of_head(problem, batch, head), math.floor(head * sizes.kv_heads / sizes.heads)
                for name, index in pairs { q = head, k = kv_head, v = kv_head } do
                    fields[name] = problem[name]:slice(0, batch, batch + 1):slice(1, index, index + 1):clone()
                end
                out:select(0, batch)
                    :select(0, head)
                    :copy(attend(problem:with(fields)).out:select(0, 0):select(0, 0))
            end
        end
        return out
    end,
}

M.all["hidden keys changed"] = {
    broken = "keys that no row sees change the result",
    again = function(problem, _, attend)
        local live = pattern.live_keys(problem)
        live = live:reshape { live.shape[1], live.shape[2], -1, 1 }
        local changes = {}
        for name, factor in pairs { k = 1, v = 1.5 } do
            local tensor = problem[name]
            changes[name] = (tensor * live + other_values(tensor) * (1 - live) * factor):to(tensor.dtype)
        end
        return attend(problem:with(changes)).out
    end,
}

M.all["keys permuted"] = {
    broken = "the order of the keys changes the result",
    again = function(problem, _, attend)
        return attend(problem:with { k = rotated(problem.k), v = rotated(problem.v) }).out
    end,
}

M.all["V doubled"] = {
    broken = "twice V does not give twice the result",
    again = function(problem, _, attend)
        return attend(problem:with { v = (problem.v * 2):to(problem.v.dtype) }).out / 2
    end,
}

M.all["Q and K traded"] = {
    broken = "16 Q and K / 16 give another result than Q and K",
    again = function(problem, _, attend)
        local dtype = problem.q.dtype
        return attend(problem:with { q = (problem.q * 16):to(dtype), k = (problem.k / 16):to(dtype) }).out
    end,
}

M.all["halves merged"] = {
    broken = "two halves of the keys, merged by `lse`, do not give the whole",
    again = function(problem, first, attend)
        local keys, halves = problem.sizes.kv_len, {}
        if not first.lse or keys < 2 then
            return first.lse and first.out
        end
        for index, range in ipairs { { 0, math.floor(keys / 2) }, { math.floor(keys / 2), keys } } do
            local k, v = problem.k:slice(2, unpack(range)), problem.v:slice(2, unpack(range))
            halves[index] = attend(problem:with { k = k:clone(), v = v:clone() })
        end
        local odds = (halves[2].lse - halves[1].lse):exp()
        odds = odds:reshape { odds.shape[1], odds.shape[2], -1, 1 }
        return (halves[1].out + halves[2].out * odds) / (odds + 1)
    end,
}

local FACTORS = { larger = { q = 8, k = 8, v = 64 }, smaller = { q = 1 / 8, k = 1 / 8, v = 1 / 64 } }

--- A problem of the same shape with other values and lengths: what an earlier call may have left behind.
---@param problem vea.Problem
---@param kind string "larger" or "smaller"
---@return vea.Problem
function M.other(problem, kind)
    local changes = { kv_lens = problem.kv_lens and (problem.kv_lens / 2):ceil():to("i32") }
    for name, factor in pairs(FACTORS[kind]) do
        changes[name] = (other_values(problem[name]) * factor):to(problem[name].dtype)
    end
    return problem:with(changes)
end

M.all["called again"] = {
    broken = "the same inputs give another result after another call",
    again = function(problem, _, attend)
        attend(M.other(problem, "larger"))
        return attend(problem).out
    end,
}

return M
