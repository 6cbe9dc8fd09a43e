--- Seeded problems. Each kind starts from N(0, 1) tensors and bends them toward one trait of real models.

local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local problems = require "vea.attention.problem"
local tensors = require "vea.tensors.tensor"

local M = {}

--- A vector along the last axis, or along the one before it, ready to broadcast.
---@param count integer
---@param axis "channels"|"rows"
---@param value_at fun(index: integer): number
---@return vea.Tensor
local function profile(count, axis, value_at)
    local values = {}
    for index = 0, count - 1 do
        values[index + 1] = value_at(index)
    end
    return create.tensor(values):reshape(axis == "rows" and { count, 1 } or { count })
end

--- 1 in one channel of every 64, and 0 in the others.
---@param head_dim integer
---@param first integer
---@return vea.Tensor
local function every_64th(head_dim, first)
    return profile(head_dim, "channels", function(channel)
        return channel % 64 == first % head_dim and 1 or 0
    end)
end

--- Adds about `nats_at(j)` to key j's logits, through a direction that all queries share.
---@param t table<string, vea.Tensor>
---@param sizes vea.Sizes
---@param nats_at fun(key: integer): number
local function lift_logits(t, sizes, nats_at)
    t.q = t.q + 1
    t.k = t.k + profile(sizes.kv_len, "rows", nats_at) / math.sqrt(sizes.head_dim)
end

--- Each changes the `q`, `k` and `v` of its first argument. Only arithmetic that IEEE 754 fixes may be used:
--- math.log, for one, differs between machines.
---@type table<string, fun(t: table<string, vea.Tensor>, sizes: vea.Sizes)>
local KINDS = {
    normal = function() end,
    outliers = function(t, sizes)
        local large_in_k = every_64th(sizes.head_dim, 22)
        t.q = t.q * (every_64th(sizes.head_dim, 5) * 7 + 1)
        t.k = t.k * (large_in_k * 7 + 1) + large_in_k * 16
        t.v = t.v * (every_64th(sizes.v_dim, 47) * 7 + 1)
    end,
    peaked = function(t)
        t.q = t.q * 4
    end,
    flat = function(t)
        t.q = t.q / 64
    end,
    sink = function(t, sizes)
        local _, bits = math.frexp(sizes.kv_len)
        lift_logits(t, sizes, function(key)
            return key == 0 and 0.7 * bits + 3 or 0
        end)
    end,
    rising = function(t, sizes)
        local slope = math.min(3 / 64, 96 / sizes.kv_len)
        lift_logits(t, sizes, function(key)
            return slope * key
        end)
    end,
}

---@param default integer?
---@return vea.Rule
local function size(default)
    return { type = "integer", min = 1, max = 2 ^ 31 - 1, default = default }
end

--- The names of the kinds.
M.kinds = options.names(KINDS)

local SCHEMA = options.merge(fields.setting_schema, {
    kind = { one_of = M.kinds, default = "normal" },
    seed = { type = "integer", min = 0, default = 0 },
    batch = size(1),
    heads = size(1),
    kv_heads = size(nil),
    q_len = size(128),
    kv_len = size(192),
    head_dim = size(128),
    v_dim = size(nil),
    dtype = { one_of = { "f32", "bf16", "f16", "f64" }, default = "f32" },
    device = { type = "string", default = "cpu" },
})

--- A seeded problem, the same on every machine.
--- `kind`: "normal" (the default), "outliers" (a few large channels), "peaked", "flat", "sink" (the first key
--- takes most of the attention) or "rising" (the logits grow along the keys).
--- `batch`, `heads`, `kv_heads`, `q_len`, `kv_len`, `head_dim`: 1, 1, `heads`, 128, 192 and 128 by default.
--- `v_dim`: V's head size, if it differs.
--- `seed`: 0 by default. `dtype`: "f32" by default. `device`: "cpu" by default.
--- `layout`, `causal`, `scale` and the fields that hide keys or change logits are as in `vea.problem`.
--- The kinds differ from N(0,1) as follows. "sink" and "rising" add 1 to Q, and a constant to each key.
---   outliers  one channel in 64 is 8 times as large, another one in each tensor. K's also has a mean of 16
---   peaked    Q is 4 times as large, so a few keys dominate
---   flat      Q is 64 times smaller, so all keys weigh alike
---   sink      the first key's logit rises by 3 nats, plus 0.7 for each bit of the key count
---   rising    the logits rise by 3 nats every 64 keys, and by at most 96 in all
---@param given? table<string, any>
---@return vea.Problem
function M.generate(given)
    local checked = options.check(given, SCHEMA, "vea.generate")
    checked.kv_heads, checked.v_dim = checked.kv_heads or checked.heads, checked.v_dim or checked.head_dim
    if checked.heads % checked.kv_heads ~= 0 then
        local format = "vea.generate: heads (%d) must be a multiple of kv_heads (%d)"
        errors.raise(format, checked.heads, checked.kv_heads)
    end

    local t = {}
    for index, name in ipairs { "q", "k", "v" } do
        local heads, rows = checked.kv_heads, checked.kv_len
        if name == "q" then
            heads, rows = checked.heads, checked.q_len
        end
        local shape = { checked.batch, heads, rows, name == "v" and checked.v_dim or checked.head_dim }
        t[name] = create.randn(shape, { seed = checked.seed, stream = index })
    end
    KINDS[checked.kind](t, checked)
    for name, tensor in pairs(t) do
        local laid_out = fields.by_head(tensor, checked.layout)
        t[name] = laid_out:to(checked.dtype):contiguous():to(checked.device)
    end
    for name, value in pairs(options.pick(checked, fields.setting_schema)) do
        t[name] = tensors.is(value) and value:to(checked.device) or value
    end
    return problems.problem(t)
end

return M
