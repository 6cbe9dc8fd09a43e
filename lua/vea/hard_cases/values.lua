--- The hard cases that every variant takes: of values, lengths and shapes.

local expect = require("vea.compare.metrics").expect
local parts = require "vea.hard_cases.parts"

local built, times, near, only_at = parts.built, parts.times, parts.near, parts.only_at
local accurate = parts.accurate
local cases, family = parts.collection()

local UNSMOOTHED = { smooth_k = false }

-- ---- Degenerate values ----

family("dead channel %d of %d", { { 5, 128 }, { 71, 72 } }, function(channel, head_dim)
    local function kill(v)
        v:slice(3, channel, channel + 1):fill(0)
        return v
    end
    local function check(run, problem, again)
        expect(run.out:slice(3, channel, channel + 1), 0)
        accurate(run, problem, again)
    end
    return { build = built({ head_dim = head_dim }, { v = kill }), check = check }
end)

family("all zeros, %d keys", { { 192 }, { 1 } }, function(keys)
    return { build = built({ kv_len = keys }, { q = 0, k = 0, v = 0 }), check = near(0, 0) }
end)

family("constant V of %g, smoothed", { { 3 }, { -1000.1 } }, function(value)
    local check = parts.against_fp64 { rel_l1 = 0.02 }
    return { build = built({}, { v = value }), options = { smooth_v = true }, check = check }
end)

family("uniform attention over %d keys", { { 300 }, { 1029 } }, function(keys)
    local function check(run, problem)
        expect(run.out, problem.v:mean(2, { keep = true }):expand(run.out.shape), { max_abs = 0.04 })
        if run.lse then
            expect(run.lse, math.log(keys), { max_abs = 1e-3 })
        end
    end
    return { build = built({ kv_len = keys }, { q = 0, v = times(0.5, 1) }), check = check }
end)

family("scale 0, %d keys", { { 65 }, { 321 } }, function(keys)
    return { build = built({ kv_len = keys, scale = 0 }, { v = 1 }), check = near(1, 0.04) }
end)

-- ---- Masks and padding ----

family(
    "scores below the padding's: Q = %g, %d keys",
    { { 4, 65 }, { 16, 257 }, { 128, 1 } },
    function(q, keys)
        local build = built({ kv_len = keys }, { q = q, k = -q, v = 1 })
        return { build = build, options = UNSMOOTHED, check = near(1, 0.04) }
    end
)

family("very negative scores: Q = %g, %d keys", { { 256, 65 }, { 200, 100 } }, function(q, keys)
    return {
        build = built({ kv_len = keys }, { q = q, k = -q, v = 1 }),
        options = UNSMOOTHED,
        check = near(1, 0.04),
        limit = { finding = "score_floor", check = parts.all "nans" },
    }
end)

local ALIGNMENTS = { { "top_left", 2, 5 }, { "bottom_right", 2, 5 }, { "bottom_right", 131, 270 } }
family("%s mask, %d queries, %d keys", ALIGNMENTS, function(causal, queries, keys)
    local function check(run)
        for row = 0, queries - 1 do
            local last_key = causal == "top_left" and row or row + keys - queries
            expect(run.out:slice(2, row, row + 1), last_key / 2, { max_abs = 0.04 * last_key / 2 })
        end
    end
    local counting = parts.by_key(function(key)
        return key
    end)
    local sizes = { q_len = queries, kv_len = keys, causal = causal }
    return { build = built(sizes, { q = 0, v = counting }), check = check }
end)

family("rows with no key: %d queries, %d keys", { { 5, 2 }, { 400, 70 } }, function(queries, keys)
    local function check(run)
        parts.sees_nothing(run, 0, queries - keys)
        expect(run.out:slice(2, queries - keys, queries), 1, { max_abs = 0.04 })
    end
    local sizes = { q_len = queries, kv_len = keys, causal = "bottom_right" }
    return { build = built(sizes, { v = 1 }), check = check }
end)

-- ---- Long rows ----

family("long context: %d keys, head size %d", { { 2 ^ 18, 128 }, { 50002, 32 } }, function(keys, head_dim)
    local v = parts.by_key(function(key)
        return key < keys / 2 and 0.25 or 1
    end)
    return {
        build = built({ kv_len = keys, head_dim = head_dim }, { q = 0, v = v }),
        check = near(0.625, 0.04),
    }
end)

local SINKS = { { 65536, 13.5, 1 }, { 65536, 13.5, 0 }, { 30000, 13.25, 0 } }
family("sink: %d keys, the first %g nats up, its V = %g", SINKS, function(keys, nats, value)
    local share = 1 / (1 + (keys - 1) * math.exp(-nats))
    local tolerance = value == 0 and 0.02 or 0.04
    return {
        build = parts.with_logits({ kv_len = keys }, only_at(0, nats, 0), only_at(0, value, 1)),
        check = near(share * value + 1 - share, tolerance),
        limit = { finding = "lost_probability", check = near(share * value, 0.005) },
    }
end)

local STAIRS = { { 3, 64, 1024 }, { -24, 64, 1024 }, { 40, 100, 1000 }, { -100, 200, 700 } }
family("maxima that move %+g nats every %d keys, %d keys", STAIRS, function(nats, width, keys)
    local build = parts.with_logits({ kv_len = keys }, function(key)
        return nats * math.floor(key / width)
    end, function(key)
        return 1 + math.floor(key / width) % 2
    end)
    return { build = build, check = parts.against_fp64 { max_abs = 0.05 } }
end)

-- ---- Magnitudes ----

family("K bias of %g", { { 100 }, { -3000 } }, function(bias)
    return { build = built({}, { k = times(1, bias) }), check = accurate }
end)

family("K bias of %g, not smoothed", { { 100 } }, function(bias)
    local build, check = built({}, { k = times(1, bias) }), parts.against_fp64 { nonfinite = 0 }
    return { build = build, options = UNSMOOTHED, check = check, finding = "k_bias" }
end)

family("far-apart magnitudes: Q times %g", { { 1e-12 }, { 1e20 } }, function(factor)
    return { build = built({}, { q = times(factor), k = times(1 / factor) }), check = accurate }
end)

family("V outlier of %g at key %d", { { 4096, 0 }, { 4096, 100 }, { -16384, 191 } }, function(value, key)
    return {
        build = parts.with_logits({}, only_at(key, -30, 0), only_at(key, value, 1)),
        check = near(1, 0.07),
        limit = { finding = "v_underflow", check = near(0, 1e-6) },
    }
end)

family("huge scores: Q and K times %g", { { 100 }, { 200 } }, function(factor)
    local build = built({}, { q = times(factor), k = times(factor), v = 1 })
    return { build = build, check = near(1, 0.04), finding = "coarse_scores" }
end)

family("FP16 overflow at v_range %g", { { 2.5 }, { 448 } }, function(v_range)
    return {
        build = built({}, { q = 0, v = 1 }),
        options = { v_range = v_range },
        check = near(1, 0.04),
        limit = { finding = "fp16_overflow", check = parts.all "infinities" },
    }
end)

-- ---- Shapes ----

local lengths = {}
for _, queries in ipairs { 9, 129, 1001 } do
    for _, keys in ipairs { 1, 63, 64, 65, 127, 129, 257 } do
        lengths[#lengths + 1] = { queries, keys }
    end
end
family("ragged: %d queries, %d keys", lengths, function(queries, keys)
    return { build = built { q_len = queries, kv_len = keys }, check = accurate }
end)

family(
    "head size %d",
    { { 40 }, { 72 }, { 80 }, { 96 }, { 160 }, { 256 }, { 3 }, { 129 } },
    function(head_dim)
        return { build = built { head_dim = head_dim }, check = accurate }
    end
)

family("%d heads on %d, batch %d", { { 28, 4, 1 }, { 3, 1, 2 } }, function(heads, kv_heads, batch)
    return {
        build = built { batch = batch, heads = heads, kv_heads = kv_heads },
        check = parts.same_as_repeated,
    }
end)

family("split keys: %d, with K drifting by %g", { { 192, 0 }, { 333, 0.5 } }, function(keys, drift)
    local ramp = parts.by_key(function(key)
        return drift * key / keys
    end)
    local function drifting(k)
        return k + ramp(k)
    end
    local build = built({ kv_len = keys }, { k = drifting })
    return { build = build, options = { smooth_k = true }, check = parts.halves_merge, needs = "lse" }
end)

family("v_scale times %g", { { 2 }, { 1 / 1024 } }, function(factor)
    local function check(run, _, again)
        expect(again(run.inputs:with { v_scale = run.inputs.v_scale * factor }).out, run.out * factor)
    end
    return { build = built {}, check = check, needs = "inputs" }
end)

family("strided views, head size %d", { { 128 }, { 37 } }, function(head_dim)
    local function build()
        local wide = built { heads = 3, q_len = 140, kv_len = 200, head_dim = head_dim + 3 }()
        local k = wide.k:slice(3, 0, head_dim):transpose(2, 3):contiguous():transpose(2, 3)
        local v = wide.v:slice(3, 3, head_dim + 3):transpose(1, 2):contiguous():transpose(1, 2)
        return wide:with { q = wide.q:slice(2, 5, 133):slice(3, 1, head_dim + 1), k = k, v = v }
    end
    return { build = build, check = parts.same_as_copies }
end)

return cases
