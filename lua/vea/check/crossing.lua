--- Shapes that cross the edges with each other, and those for each field of a problem.

local options = require "vea.base.options"
local shapes = require "vea.check.shapes"

local M = {}

local Q_LENS = { 1, 3, 17, 33, 64, 65, 100, 129, 150 }
local KV_LENS = { 17, 63, 65, 100, 127, 128, 129, 150, 193, 255, 257, 290 }
local HEADS =
    { { 1, 2, 2 }, { 1, 3, 3 }, { 2, 1, 1 }, { 2, 2, 2 }, { 1, 4, 2 }, { 2, 2, 1 }, { 1, 6, 2 }, { 2, 4, 2 } }
local BATCHED = { batch = 2, heads = 2, kv_heads = 2 }

--- What every variant of the core takes.
M.always = { top_left = true, bottom_right = true, grouped = true, kv_lens = true, scale = true }

--- By feature, as a variant states them: the settings of a shape that try it.
---@type table<string, table<string, any>[]>
M.by_feature = {
    window = {
        { window = { 40, 0 }, q_len = 200, kv_len = 200 },
        { window = { 0, 0 } },
        { window = { 17, 30 }, q_len = 130, kv_len = 290 },
        { window = { -1, 5 }, q_len = 150, kv_len = 70 },
        { window = { 128, -1 }, causal = "top_left", q_len = 290, kv_len = 290 },
    },
    mask = {
        { mask = "qk", q_len = 150, kv_len = 290 },
        options.merge(BATCHED, { mask = "bhqk" }),
        options.merge(BATCHED, { mask = "left", kv_len = 290 }),
        options.merge(BATCHED, { mask = "hk", causal = "bottom_right" }),
    },
    bias = {
        { bias = "qk" },
        options.merge(BATCHED, { bias = "hqk-", kv_len = 257 }),
        options.merge(BATCHED, { bias = "bk" }),
    },
    block_mask = {
        { block_mask = "qk", q_len = 200, kv_len = 290 },
        options.merge(BATCHED, { block_mask = "bhqk", block_size = { 16, 48 } }),
    },
    q_lens = {
        { batch = 4, q_len = 130, q_lens = { 130, 65, 0, 1 } },
        { batch = 2, q_lens = { 33, 70 }, kv_lens = { 150, 129 }, causal = "bottom_right" },
    },
    cu_seqlens = {
        { packed = { { 70, 130 }, { 1, 17 }, { 65, 128 } }, heads = 2, kv_heads = 2 },
        { packed = { { 33, 33 }, { 0, 0 }, { 129, 129 }, { 64, 64 } }, causal = "top_left" },
        { packed = { { 5, 140 }, { 0, 9 }, { 40, 0 }, { 70, 30 } }, causal = "bottom_right" },
    },
    softcap = { { softcap = 1.5 }, { softcap = 30, causal = "top_left", q_len = 150 } },
    sinks = {
        { sinks = true, heads = 3, kv_heads = 3, batch = 2 },
        { sinks = true, q_len = 150, kv_len = 70, causal = "bottom_right" },
    },
    v_dim = {
        { v_dim = 32, heads = 2, kv_heads = 2 },
        { head_dim = 192, v_dim = 128 },
        { head_dim = 64, v_dim = 128 },
    },
}

--- `draw(list)` gives one of its elements, and `draw(n)` is true once in n times.
---@param seed integer
---@return fun(from: any): any
function M.drawer(seed)
    local state = (seed % 2 ^ 20 * 7919 + 104729) % 2147483646 + 1
    return function(from)
        state = state * 48271 % 2147483647
        local number = math.floor(state / 128)
        return type(from) == "table" and from[number % #from + 1]
            or type(from) == "number" and number % from == 0
    end
end

---@param draw fun(from: any): any
---@param batch integer
---@param most integer
---@return integer[]
local function lengths(draw, batch, most)
    local list = {}
    for entry = 1, batch do
        list[entry] = math.ceil(most * draw { 0.1, 0.45, 0.7, 1 })
    end
    return list
end

--- A shape with ragged lengths, several heads and any of the fields that a kernel takes.
---@param draw fun(from: any): any
---@param takes table<string, boolean> its features, and some of `M.always`
---@param head_dim integer
---@return table<string, any>
function M.shape(draw, takes, head_dim)
    local shape = { q_len = draw(Q_LENS), kv_len = draw(KV_LENS), head_dim = head_dim }
    shape.batch, shape.heads, shape.kv_heads = unpack(draw(HEADS))
    shape.heads = takes.grouped and shape.heads or shape.kv_heads
    shape.layout = draw { "bhnd", "bhnd", "bnhd" }
    local causal = draw { "none", "none", "top_left", "top_left", "bottom_right" }
    shape.causal = takes[causal] and causal
    shape.q_len = causal == "top_left" and draw(2) and shape.kv_len or shape.q_len
    for _, field in ipairs {
        { "scale", 3, draw { 0.05, 0.3, 1 } },
        { "kv_lens", 4, lengths(draw, shape.batch, shape.kv_len) },
        { "q_lens", 6, lengths(draw, shape.batch, shape.q_len) },
        { "window", 4, { draw { -1, 0, 31, 64, 100 }, draw { -1, 0, 0, 20 } } },
        { "mask", 6, draw { "qk", "bhqk", "left", "bk", "hqk" } },
        { "bias", 6, draw { "qk", "bhqk-", "hk", "bqk" } },
        { "block_mask", 8, draw { "qk", "bqk", "hqk" } },
        { "softcap", 5, draw { 1.5, 4, 50 } },
        { "sinks", 5, true },
        { "v_dim", 8, draw { 32, math.min(head_dim, 64) } },
    } do
        shape[field[1]] = draw(field[2]) and takes[field[1]] and field[3]
    end
    if draw(6) and takes.cu_seqlens then
        local packed = {}
        for index = 1, draw { 2, 3 } do
            local keys = draw { 1, 17, 64, 65, 97 }
            packed[index] = { draw { keys, keys, 1, 33 }, keys }
        end
        local none = { kv_lens = false, q_lens = false, mask = false, bias = false, block_mask = false }
        shape = options.merge(shape, none, { packed = packed })
    end
    return shapes.changed(shape, {})
end

return M
