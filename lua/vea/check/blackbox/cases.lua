--- The cases for a function of Q, K and V that has no bit-exact model.

local cases = require "vea.check.cases"
local crossing = require "vea.check.crossing"
local options = require "vea.base.options"

local M = {}

local CROSSED_CASES = 36
local LOOKED_UP = { 2, 15, 16, 17, 32, 48, 64, 65, 96, 128, 192, 255, 256, 257, 384, 512, 1024, 2048, 2049 }
local LONG = { { 3, 1100 }, { 1, 4200 }, { 1030, 130 } }
local TWO_HEADS, GROUPED = { heads = 2, kv_heads = 2 }, { batch = 2, heads = 4, kv_heads = 2 }

--- The shapes on which a kernel's error is measured: one of many queries, and one of a single query, for
--- which a kernel may have another arithmetic.
---@param keys integer
---@return table<string, any>[]
function M.plain_shapes(keys)
    return {
        { heads = 2, kv_heads = 2, batch = 2, q_len = 24, kv_len = keys },
        { heads = 4, kv_heads = 4, batch = 3, q_len = 1, kv_len = keys },
    }
end

--- Lookups come first, since their failures say the most.
---@param add vea.AddCase
local function add_lookups(add)
    local function look_up(group, shape)
        add(group, options.merge(TWO_HEADS, { q_len = 3, values = "lookups" }, shape))
    end
    look_up("precision", { batch = 4, heads = 8, kv_heads = 8, kv_len = 100 })
    for _, keys in ipairs(LOOKED_UP) do
        look_up("shapes", { kv_len = keys })
    end
    look_up("masks", { causal = "top_left", q_len = 40, kv_len = 40 })
    look_up("masks", { causal = "bottom_right", q_len = 20, kv_len = 140 })
    look_up("heads", { batch = 2 })
    look_up("heads", GROUPED)
    look_up("padding", { batch = 3, kv_lens = { 64, 65, 127 } })
    look_up("logits", { scale = 2 })
end

--- Adds logits that rise, or lie far from 0.
---@param add vea.AddCase
---@param shape table<string, any>
---@param bits integer
function M.add_far_logits(add, shape, bits)
    -- K in 2 or 3 bits cannot tell the steps of "steep" apart.
    for _, values in ipairs { "rising", "high", "low", bits >= 4 and "steep" or nil } do
        add("logits", options.merge(shape, { values = values }))
    end
end

---@param add vea.AddCase
---@param bits integer
local function add_values(add, bits)
    for _, keys in ipairs { 33, 127, 255 } do
        add("shapes", { q_len = 20, kv_len = keys, values = "offset" })
    end
    for _, lengths in ipairs(LONG) do
        add(
            "shapes",
            options.merge(TWO_HEADS, { q_len = lengths[1], kv_len = lengths[2], values = "uneven" })
        )
    end
    add("masks", { q_len = 1030, kv_len = 1030, causal = "top_left", values = "needles" })
    for _, scale in ipairs { 0.03, 0.15, 1 } do
        add("logits", { scale = scale })
    end
    M.add_far_logits(add, { kv_len = 290 }, bits)
    M.add_far_logits(add, { causal = "top_left", q_len = 150 }, bits)
end

---@param add vea.AddCase
---@param fit vea.Fit
local function add_calls(add, fit)
    -- Under a causal mask, only the last query sees the keys in any order.
    local any_order = { kv_len = 290, values = "rising", q_len = fit.causal and 1 or nil }
    local both = { batch = 2, heads = 2, kv_heads = 2, q_len = 40 }
    add("strides", options.merge(both, { layout = "bnhd" }))
    for _, strides in ipairs { "fused", "cache", "mixed", "transposed" } do
        add("strides", options.merge(both, { strides = strides }))
    end
    for _, case in ipairs {
        { "a head alone", options.merge(both, { values = "uneven" }) },
        { "a head alone", options.merge(GROUPED, { causal = "top_left", q_len = 70, kv_len = 70 }) },
        { "hidden keys changed", { causal = "top_left", values = "needles" } },
        { "hidden keys changed", options.merge(both, { mask = "left" }) },
        { "hidden keys changed", options.merge(both, { kv_lens = { 65, 127 } }) },
        { "keys permuted", any_order },
        { "V doubled", { values = "offset" } },
        { "Q and K traded", {} },
        { "halves merged", any_order },
    } do
        add("relations", case[2], { relation = case[1] })
    end
    add("repeat", both, { after = "larger" })
    add("repeat", { causal = "top_left", q_len = 128, kv_len = 128 }, { after = "larger" })
    add("repeat", { q_len = 50 }, { after = "smaller" })
    add("repeat", { q_len = 130 }, { relation = "called again" })
end

--- The cases, but for the hard ones.
---@param job vea.CheckJob
---@return vea.CheckCase[]
function M.list(job)
    local fit = job.fit
    local list, add = cases.collector(fit, job.seed)
    for _, shape in ipairs(M.plain_shapes(512)) do
        add("precision", shape, { is_precision = true })
    end
    add_lookups(add)
    cases.add_edges(add, crossing.by_feature)
    add_values(add, job.bits)
    add_calls(add, fit)
    local draw = crossing.drawer(job.seed)
    for _ = 1, CROSSED_CASES do
        local head_dim = draw { fit.head_dim, fit.head_dim, 64, 128, draw { 16, 32, 40, 72, 96, 160, 256 } }
        local shape = crossing.shape(draw, fit.takes, head_dim)
        shape.values = draw { "uneven", "uneven", "needles", "needles", "offset", "rising" }
        shape.strides = shape.layout == "bhnd" and draw { false, false, "fused", "cache", "mixed" }
        add("crossed", shape)
    end
    return list
end

return M
