--- The cases for a kernel that has no bit-exact model.

local cases = require "vea.check.cases"
local crossing = require "vea.check.crossing"
local options = require "vea.base.options"

local M = {}

local CROSSED_CASES = 36
local LENGTHS = {
    { 1, 1 },
    { 1, 63 },
    { 2, 2 },
    { 15, 65 },
    { 17, 127 },
    { 64, 64 },
    { 63, 129 },
    { 65, 193 },
    { 129, 257 },
    { 257, 17 },
}
local LONG = { { 3, 1100 }, { 1, 4200 }, { 1030, 130 } }
local MASKED_LENGTHS = { { 1, 1 }, { 1, 200 }, { 128, 128 }, { 290, 290 }, { 70, 291 }, { 200, 70 } }
local HEAD_SIZES = { 16, 32, 40, 64, 72, 80, 96, 128, 160, 256 }
local THREE_HEADS, GROUPED = { heads = 3, kv_heads = 3 }, { batch = 2, heads = 4, kv_heads = 2 }

--- The shape on which a kernel's own rounding error is measured: it has no edge, and heads of each size.
---@param head_dim integer
---@param values? string
---@return vea.Shape
function M.plain_shape(head_dim, values)
    local shape =
        { batch = 1, q_len = 128, kv_len = 256, head_dim = head_dim, layout = "bhnd", values = values }
    return options.merge(shape, THREE_HEADS)
end

---@param add vea.AddCase
local function add_edges(add)
    for _, lengths in ipairs(LENGTHS) do
        add("shapes", { q_len = lengths[1], kv_len = lengths[2], values = "needles" })
    end
    for _, keys in ipairs { 33, 127, 255 } do
        add("shapes", { q_len = 20, kv_len = keys, values = "offset" })
    end
    for _, head_dim in ipairs(HEAD_SIZES) do
        add("shapes", { head_dim = head_dim, heads = 2, kv_heads = 2, q_len = 40 })
    end
    for _, lengths in ipairs(LONG) do
        add("shapes", { q_len = lengths[1], kv_len = lengths[2], heads = 2, kv_heads = 2, values = "uneven" })
    end
    for _, causal in ipairs { "top_left", "bottom_right" } do
        for _, lengths in ipairs(MASKED_LENGTHS) do
            if causal == "top_left" or lengths[1] ~= lengths[2] then
                add("masks", { q_len = lengths[1], kv_len = lengths[2], causal = causal, values = "needles" })
            end
        end
    end
    add("masks", { q_len = 1030, kv_len = 1030, causal = "top_left", values = "needles" })
    for _, shape in ipairs {
        THREE_HEADS,
        options.merge(THREE_HEADS, { kv_len = 290, q_len = 130 }),
        { batch = 3 },
        { heads = 4, kv_heads = 2 },
        { batch = 2, heads = 3, kv_heads = 1, q_len = 33 },
        { batch = 2, heads = 14, kv_heads = 2, q_len = 1 },
        { batch = 5, heads = 9, kv_heads = 9, q_len = 9, kv_len = 40 },
    } do
        add("heads", options.merge(shape, { values = "uneven" }))
    end
    for _, causal in ipairs { false, "top_left", "bottom_right" } do
        add(
            "padding",
            { batch = 4, kv_len = 270, kv_lens = { 270, 1, 128, 131 }, causal = causal, values = "needles" }
        )
    end
end

---@param add vea.AddCase
local function add_settings(add)
    local both = { batch = 2, heads = 2, kv_heads = 2, q_len = 40 }
    add("strides", options.merge(both, { layout = "bnhd" }))
    for _, strides in ipairs { "fused", "cache", "mixed", "transposed" } do
        add("strides", options.merge(both, { strides = strides }))
    end
    for _, scale in ipairs { 0.03, 0.15, 1 } do
        add("logits", { scale = scale })
    end
    for _, values in ipairs { "rising", "high", "low", "steep" } do
        add("logits", { values = values, kv_len = 290 })
    end
    for _, values in ipairs { "rising", "low", "steep" } do
        add("logits", { values = values, causal = "top_left", q_len = 150 })
    end
    for _, case in ipairs {
        { "a head alone", options.merge(both, { values = "uneven" }) },
        { "a head alone", options.merge(GROUPED, { causal = "top_left", q_len = 70, kv_len = 70 }) },
        { "hidden keys changed", { causal = "top_left", values = "needles" } },
        { "hidden keys changed", options.merge(both, { mask = "left" }) },
        { "hidden keys changed", options.merge(both, { kv_lens = { 65, 127 } }) },
        { "keys permuted", { kv_len = 290, values = "rising" } },
        { "V doubled", { values = "offset" } },
        { "Q and K traded", {} },
        { "halves merged", { kv_len = 290, values = "rising" } },
    } do
        add("relations", case[2], { relation = case[1] })
    end
    add("repeat", both, { is_primed = true })
    add("repeat", { causal = "top_left", q_len = 128, kv_len = 128 }, { is_primed = true })
    add("repeat", { q_len = 130 }, { relation = "called again" })
end

--- The cases, by group, but for the hard ones.
---@param takes table<string, boolean> as for `crossing.shape`
---@param head_dim integer one that the kernel takes
---@param seed integer
---@return vea.CheckCase[]
function M.list(takes, head_dim, seed)
    local list, add = cases.collector(head_dim, seed, { is_tolerant = true })
    add("precision", M.plain_shape(head_dim), { is_precision = true })
    add_edges(add)
    add_settings(add)
    for _, feature in ipairs(options.names(crossing.by_feature)) do
        for _, shape in ipairs(crossing.by_feature[feature]) do
            add("fields", options.merge(shape, { values = not shape.bias and "needles" }))
        end
    end
    local draw = crossing.drawer(seed)
    for _ = 1, CROSSED_CASES do
        local shape = crossing.shape(draw, takes, draw { head_dim, head_dim, 64, 128, draw(HEAD_SIZES) })
        shape.values = draw { "uneven", "uneven", "needles", "needles", "offset", "rising" }
        shape.strides = shape.layout == "bhnd" and draw { false, false, "fused", "cache", "mixed" }
        add("crossed", shape)
    end
    return list
end

return M
