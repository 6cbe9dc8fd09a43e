--- Seeded random choices, apart from math.random's shared state.

local M = {}

--- `draw(low, high)` gives an integer, both ends included; `draw(list)` gives an element.
function M.new(seed)
    local state = seed * 7919 % 2147483646 + 1
    local function draw(low, high)
        if type(low) == "table" then
            return low[draw(1, #low)]
        end
        state = state * 48271 % 2147483647
        return low + math.floor(state / 128) % (high - low + 1)
    end
    return draw
end

--- Options of vea.generate for a small problem of any kind, shape, layout and mask.
function M.problem_options(draw, most)
    local kv_heads, batch, kv_len = draw(1, 2), draw(1, 2), draw(1, most.kv_len)
    return {
        kind = draw(require("vea.attention.generate").kinds),
        seed = draw(0, 1e6),
        batch = batch,
        heads = kv_heads * draw(1, 2),
        kv_heads = kv_heads,
        q_len = draw(1, most.q_len),
        kv_len = kv_len,
        head_dim = draw(1, most.head_dim),
        layout = draw { "bhnd", "bnhd" },
        causal = draw { false, "top_left", "bottom_right" },
        dtype = draw { "f32", "bf16", "f16", "f64" },
        kv_lens = draw(0, 2) == 0 and { draw(0, kv_len), batch == 2 and draw(0, kv_len) or nil } or nil,
    }
end

--- A tensor whose elements come from `value()`.
local function filled(shape, dtype, value)
    local values, count = {}, 1
    for _, size in ipairs(shape) do
        count = count * size
    end
    for index = 1, count do
        values[index] = value(index - 1)
    end
    return require("vea").tensor(values, { dtype = dtype }):reshape(shape)
end

--- A mask or a bias, with some axes of size 1. It hides keys at random, in runs, or whole rows at a time.
local function draw_scores(draw, sizes, dtype, seen, hidden)
    local shape = { sizes.batch, sizes.heads, sizes.q_len, sizes.kv_len }
    for axis, odds in ipairs { 1, 1, 2, 9 } do
        shape[axis] = draw(0, odds) == 0 and 1 or shape[axis]
    end
    local run, percent = draw { 1, 1, 37, 150, shape[4] }, draw { 0, 10, 50, 90 }
    local padding, is_hidden = draw { 0, 0, draw(0, shape[4] - 1) }, false
    return filled(shape, dtype, function(index)
        if index % shape[4] % run == 0 then
            is_hidden = draw(1, 100) <= percent
        end
        return (is_hidden or index % shape[4] < padding) and hidden() or seen()
    end)
end

local function draw_offsets(draw, count, length)
    local offsets = { 0, length }
    for index = 3, count + 1 do
        offsets[index] = draw { draw(0, length), draw(0, length), draw(0, length), offsets[index - 1] }
    end
    table.sort(offsets)
    return offsets
end

local function draw_counts(draw, count, length)
    local counts = {}
    for index = 1, count do
        counts[index] = draw { 0, length, draw(0, length), draw(1, length), draw(1, length), draw(1, length) }
    end
    return counts
end

local function add_masks(draw, given, sometimes)
    given.kv_lens = sometimes() and draw_counts(draw, given.batch, given.kv_len) or nil
    given.q_lens = sometimes() and draw_counts(draw, given.batch, given.q_len) or nil
    if sometimes() then
        local function flag()
            return draw { 1, 1, 255 }
        end
        given.mask = draw_scores(draw, given, "u8", flag, function()
            return 0
        end)
    end
    if sometimes() then
        local hiding, step = draw { -math.huge, -math.huge, -10000 }, draw { 0, 1 / 64, 1 / 64 }
        local function small()
            return draw(-128, 128) * step
        end
        given.bias = draw_scores(draw, given, draw { "f32", "f16", "bf16" }, small, function()
            return hiding
        end)
    end
    if sometimes() then
        given.block_size = draw { false, { 64, 128 }, { 128, 64 }, { draw(1, 70), draw(1, 140) } } or nil
        local rows, keys = unpack(given.block_size or { 64, 128 })
        local shape = { draw { 1, given.batch }, draw { 1, given.heads } }
        shape[3], shape[4] = math.ceil(given.q_len / rows), math.ceil(given.kv_len / keys)
        given.block_mask = filled(shape, "u8", function()
            return draw { 0, 1, 1 }
        end)
    end
end

--- The same, with each of a problem's other fields in about one of three: broadcast axes, odd block sizes,
--- empty sequences, rows that see nothing, and -inf and -10000 in the bias. Only the Hopper variants take it.
function M.pattern_options(draw, most)
    local given = M.problem_options(draw, most)
    local function sometimes()
        return draw(1, 3) == 1
    end
    given.v_dim = sometimes() and draw(1, most.head_dim) or nil
    given.softcap = sometimes() and draw { 0.5, 5, 50 } or nil
    if sometimes() then
        local function reach()
            return draw { -1, 0, draw(0, 20), draw(0, given.kv_len), draw(0, given.kv_len) }
        end
        given.window = { reach(), reach() }
    end
    given.sinks = sometimes() and filled({ given.heads }, "f32", function()
        return draw(-16, 32) / 4
    end) or nil
    if draw(1, 4) == 1 then
        local count = draw(1, 5)
        given.batch, given.kv_lens = 1, nil
        given.cu_seqlens_q = draw_offsets(draw, count, given.q_len)
        given.cu_seqlens_k = draw_offsets(draw, count, given.kv_len)
    else
        add_masks(draw, given, sometimes)
    end
    return given
end

--- Quantizer options for a Hopper variant, with those that only `hopper` takes.
function M.newer_options(draw, variant)
    local settings = { smooth_k = draw { true, true, false }, smooth_v = draw { true, false } }
    for _, name in ipairs(variant == "hopper" and { "balance", "rotate", "smooth_q" } or {}) do
        settings[name] = draw { true, false }
    end
    settings.q_granularity = variant == "hopper" and draw { false, "row", "row", "block" } or nil
    settings.one_pass = draw { true, false }
    return settings
end

return M
