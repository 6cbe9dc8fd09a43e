--- Problems on which bare INT8 and FP8 arithmetic is far off, and what it means to get them right.

local vea = require "vea"

local M = {}

local TOKENS = 256

--- N(0,1) in bf16, 256 by 256 at head size 64. `change` may write to the tensors.
local function normal(given, change)
    local settings = { q_len = TOKENS, kv_len = TOKENS, head_dim = 64, dtype = "bf16" }
    for name, value in pairs(given) do
        settings[name] = value
    end
    local problem = vea.generate(settings)
    change(problem)
    return problem
end

local function scale_rows(tensor, from, to, factor)
    local rows = tensor:slice(2, from, to)
    rows:copy(rows * factor)
end

local function tiny(q, k, v, dtype)
    local function tensor(rows)
        return vea.tensor({ { rows } }, { dtype = dtype or "bf16" })
    end
    return vea.problem { q = tensor(q), k = tensor(k), v = tensor(v) }
end

--- A bias for each key, which is `low` on a range of them.
local function key_bias(from, to, low)
    local bias = vea.zeros { 1, 1, 1, TOKENS }
    bias:slice(3, from, to):fill(low)
    return bias
end

--- A causal mask as a bias, with 56 tokens of padding first. Their rows are `low` throughout.
local function padded_causal_bias(low, dtype)
    local index = vea.arange(TOKENS)
    local seen = index:le(index:reshape { TOKENS, 1 }) * index:ge(56)
    return vea.where(seen, 0, low):to(dtype):reshape { 1, 1, TOKENS, TOKENS }
end

--- Each has a `problem`. `value` is its right result, `rows` are those that count if not all do, and
--- `options` are for the run.
M.list = {}

local function case(name, fields)
    fields.name = name
    table.insert(M.list, fields)
end

case("a small channel of Q beside a large one", {
    problem = tiny({ { 300, 1 } }, { { 400, 0 }, { 400, 4 } }, { { 0, 0 }, { 1, 1 } }),
    value = { 0.944, 0.944 },
})
case("one key far below the others", {
    problem = tiny({ { 1 } }, { { 0 }, { 3 }, { -5000 } }, { { 0 }, { 1 }, { 0 } }),
    value = { 0.952 },
})
case("keys with a large mean, without smooth_k", {
    problem = tiny({ { 1 } }, { { 1000 }, { 1003 } }, { { 0 }, { 1 } }, "f32"),
    options = { smooth_k = false },
    value = { 0.953 },
})
case("later keys that are 100 times as large", {
    problem = normal({ causal = true }, function(p)
        scale_rows(p.k, 200, TOKENS, 100)
    end),
})
case("Q and K whose channels are all the same", {
    problem = normal({ head_dim = 128, causal = true, window = { 8, 0 } }, function(p)
        p.q:fill(1)
        p.k:copy(p.k:slice(3, 0, 1) * 3)
    end),
})
local function signs()
    local tensor = vea.zeros { TOKENS / 2, 2 }
    tensor:select(1, 0):fill(1)
    tensor:select(1, 1):fill(-1)
    return tensor:reshape { TOKENS, 1 }
end

case("values with no mean under nearly flat attention", {
    problem = normal({}, function(p)
        p.q:copy(p.q * 0.05)
        p.v:copy(p.v - p.v:mean(2):reshape { 1, 1, 1, -1 })
    end),
})
for q_factor, size in pairs { [0.05] = 3, [1] = 30 } do
    case(("values that alternate by %d, with Q times %g"):format(size, q_factor), {
        problem = normal({}, function(p)
            p.q:copy(p.q * q_factor)
            p.v:copy(p.v + signs() * size)
        end),
    })
end
for name, v_factor in pairs { ["flat attention"] = 1, ["flat attention over three large values"] = 1e4 } do
    case(name, {
        problem = normal({}, function(p)
            p.q:copy(p.q * 1e-3)
            scale_rows(p.v, 103, 106, v_factor)
        end),
    })
end
case("a key 14 nats above the rest, whose value is 0 in one channel", {
    problem = normal({ q_len = 128, kv_len = 128 }, function(p)
        p.q:select(3, 0):fill(8)
        p.k:select(3, 0):fill(0)
        p.k:select(2, 0):fill(0)
        p.k:set(0, 0, 0, 0, 14)
        p.v:set(0, 0, 0, 37, 0)
    end),
})
case("one query over many keys", { problem = normal({ q_len = 1, kv_len = 2000 }, function() end) })
for splits = 1, 2 do
    case(("three heavy keys that all rows share, in %d parts"):format(splits), {
        problem = normal({ bias = key_bias(126, 129, 10) }, function(p)
            p.q:copy(p.q * 0.05)
        end),
        options = { splits = splits },
    })
end
case("nearly flat attention under a mask that shows one key in 16", {
    problem = normal({ kv_len = 1024 }, function(p)
        p.q:copy(p.q * 0.1)
        p.mask = vea.zeros({ 1, 1, 1, 1024 }):gt(0)
        p.mask:reshape({ 64, 16 }):select(1, 0):fill(1)
    end),
})
case("one query repeated into a last block of 3 rows", {
    problem = normal({ q_len = 67 }, function(p)
        p.q:copy(p.q:slice(2, 0, 1) * 1)
    end),
})
case("four values that repeat over 2,048 keys", {
    problem = normal({ q_len = 64, kv_len = 2048 }, function(p)
        p.v:reshape({ 512, 4, 64 }):copy(p.v[0][0]:slice(0, 0, 4) * 1)
    end),
})
case("another document with 100 times the K and V", {
    problem = normal({}, function(p)
        scale_rows(p.k, 100, TOKENS, 100)
        scale_rows(p.v, 100, TOKENS, 100)
        local is_second = vea.arange(TOKENS):ge(100)
        p.mask = is_second:eq(is_second:reshape { TOKENS, 1 }):reshape { 1, 1, TOKENS, TOKENS }
    end),
})
case("Q and K times 10,000", {
    problem = normal({}, function(p)
        scale_rows(p.q, 0, TOKENS, 1e4)
        scale_rows(p.k, 0, TOKENS, 1e4)
    end),
})
case("a bias of -10,000 over large keys", {
    problem = normal({ bias = key_bias(200, TOKENS, -1e4) }, function(p)
        scale_rows(p.k, 200, TOKENS, 100)
    end),
})
case("a bias of -10,000 over large values", {
    problem = normal({ bias = key_bias(200, TOKENS, -1e4) }, function(p)
        scale_rows(p.v, 200, TOKENS, 1e4)
    end),
})
for name, bias in pairs {
    ["-1e9"] = padded_causal_bias(-1e9, "f32"),
    ["bf16's lowest"] = padded_causal_bias(-3.3895313892515355e38, "bf16"),
} do
    case(("padding with 100 times the K and V, under a dense mask of %s"):format(name), {
        problem = normal({ bias = bias }, function(p)
            scale_rows(p.k, 0, 56, 100)
            scale_rows(p.v, 0, 56, 100)
        end),
        rows = { 56, TOKENS },
    })
    case(("padding with 100,000 times the V, under a dense mask of %s"):format(name), {
        problem = normal({ bias = bias }, function(p)
            scale_rows(p.v, 0, 56, 1e5)
        end),
        rows = { 56, TOKENS },
    })
end
case("a first key of 4,096 that is 300 times as large", {
    problem = normal({ kv_len = 4096 }, function(p)
        scale_rows(p.k, 0, 1, 300)
    end),
})
case("two huge f32 keys under a bias of -1e8", {
    problem = normal({ dtype = "f32", bias = key_bias(1, 3, -1e8) }, function(p)
        scale_rows(p.k, 1, 3, 1e4)
    end),
})
case("a small channel of V beside a huge one", {
    problem = tiny({ { 0, 0 } }, { { 0, 0 }, { 0, 0 } }, { { 1e6, 1 }, { 1e6, 0.6 } }),
    value = { 1e6, 0.8 },
})
case("later values that are a million times as large", {
    problem = normal({ causal = true }, function(p)
        scale_rows(p.v, 200, TOKENS, 1e6)
    end),
})
case("a first key 12 nats above the rest, with no value", {
    problem = normal({ causal = true, q_len = 128, kv_len = 128 }, function(p)
        p.q:select(3, 0):fill(8)
        p.k:select(3, 0):fill(0)
        p.k:select(2, 0):fill(0)
        p.k:set(0, 0, 0, 0, 12)
        p.v:select(2, 0):fill(0)
    end),
})
case("a large value 11 nats below a value of 0", {
    problem = tiny({ { 1 } }, { { 11 }, { 0 } }, { { 0 }, { 1000 } }),
    value = { 0.0167 },
})
case("values of 1e30 in split keys", {
    problem = normal({ kv_len = 512 }, function(p)
        scale_rows(p.v, 0, 128, 1e30)
    end),
    options = { splits = 2 },
})

--- Head 0 needs 16-bit Q and K in rows 64 to 127, and head 1 gets FP32 in rows 0 to 127.
function M.mixed()
    return normal({ heads = 2, causal = true }, function(p)
        scale_rows(p.q:slice(1, 0, 1), 70, 71, 8)
        scale_rows(p.v:slice(1, 1, 2), 120, TOKENS, 1e5)
    end)
end

--- How far a result of one head is from FP64 once its channels have one size: in total, and in its worst row
--- and its worst channel.
function M.errors(out, problem, rows)
    local from, to = unpack(rows or { 0, problem.sizes.q_len })
    local truth = problem:exact().out[0][0]:slice(0, from, to)
    local units = truth:abs():mean(0):maximum(1e-300)
    local off, sizes = (out:to("cpu")[0][0]:slice(0, from, to) - truth):abs() / units, truth:abs() / units
    local function worst(axis)
        return (off:sum(axis) / sizes:sum(axis):maximum(1e-300)):max()
    end
    return off:sum() / sizes:sum(), worst(1), worst(0)
end

--- Whether a result is right, and its errors in words.
function M.is_right(found, out)
    local total, row, channel = M.errors(out, found.problem, found.rows)
    local is_right = total <= 0.07 and row <= 0.2 and channel <= 0.2
    for index, value in ipairs(found.value or {}) do
        is_right = is_right and math.abs(out:get(0, 0, 0, index - 1) - value) <= 0.02 * value
    end
    return is_right, ("%.3g in total, %.3g in a row, %.3g in a channel"):format(total, row, channel)
end

return M
