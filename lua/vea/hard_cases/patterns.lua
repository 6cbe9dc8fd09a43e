--- The hard cases of windows, masks, biases, padding, packed sequences, caps and sinks.

local create = require "vea.tensors.create"
local expect = require("vea.compare.metrics").expect
local options = require "vea.base.options"
local parts = require "vea.hard_cases.parts"

local built, times, near, accurate = parts.built, parts.times, parts.near, parts.accurate
local cases, family = parts.collection()

local QUERIES, KEYS, NAN = 128, 320, 0 / 0

--- A tensor [1, 1, rows, keys] of a mask or a bias.
---@param rows integer
---@param keys integer
---@param dtype string
---@param value_at fun(row: integer, key: integer): number
---@return vea.Tensor
local function grid(rows, keys, dtype, value_at)
    local values = {}
    for row = 0, rows - 1 do
        values[row + 1] = {}
        for key = 0, keys - 1 do
            values[row + 1][key + 1] = value_at(row, key)
        end
    end
    return create.tensor({ { values } }, { dtype = dtype })
end

--- A builder of QUERIES by KEYS, with fields whose tensors are made when the case is.
---@param make fun(): table<string, any>
---@param replacements? table<string, any> as for `parts.built`
---@return fun(): vea.Problem
local function with_fields(make, replacements)
    return function()
        return built(options.merge({ q_len = QUERIES, kv_len = KEYS }, make()), replacements)()
    end
end

--- Fills a range of the rows of Q, K or V.
---@param from integer
---@param to integer
---@param value number
---@return fun(tensor: vea.Tensor): vea.Tensor
local function spoil(from, to, value)
    return function(tensor)
        local copy = tensor:clone()
        copy:slice(2, from, to):fill(value)
        return copy
    end
end

--- Accurate, and with the bits that zeros in a range of keys give.
---@param from integer
---@param to integer
---@return vea.HardCheck
local function ignores_keys(from, to)
    return function(run, problem, again)
        local clear = spoil(from, to, 0)
        expect(run.out:bits(), again(problem:with { k = clear(problem.k), v = clear(problem.v) }).out:bits())
        accurate(run, problem, again)
    end
end

-- ---- What is hidden affects nothing ----

family("keys past the diagonal hold %g", { { 1e6 }, { NAN } }, function(value)
    local garbage = spoil(64, 256, value)
    local function biased(k)
        return garbage(k + 100)
    end
    local build = built({ q_len = 64, kv_len = 256, causal = "top_left" }, { k = biased, v = garbage })
    return { build = build, check = ignores_keys(64, 256) }
end)

family("left padding of %d keys that hold %g", { { 5, 1e6 }, { 200, NAN } }, function(count, value)
    local function fields()
        local mask = grid(1, KEYS, "u8", function(_, key)
            return key < count and 0 or 1
        end)
        return { mask = mask }
    end
    local garbage = spoil(0, count, value)
    return { build = with_fields(fields, { k = garbage, v = garbage }), check = ignores_keys(0, count) }
end)

family("padded queries from %d on hold %g", { { 120, 1e6 }, { 33, NAN } }, function(count, value)
    local function check(run, problem, again)
        parts.sees_nothing(run, count, QUERIES)
        accurate(run, problem, again)
    end
    return { build = built({ q_lens = { count } }, { q = spoil(count, QUERIES, value) }), check = check }
end)

family(
    "packed sequences beside one of %g, causal %s",
    { { 1e4, false }, { -300, "bottom_right" } },
    function(value, causal)
        local sizes = { q_len = 200, kv_len = 400, causal = causal }
        sizes.cu_seqlens_q, sizes.cu_seqlens_k = { 0, 70, 70, 71, 200 }, { 0, 130, 135, 170, 400 }
        local loud = spoil(130, 170, value)
        local function check(run, problem)
            local truth = problem:exact({ device = "cpu" }).out
            for _, rows in ipairs { { 0, 70 }, { 70, 71 }, { 71, 200 } } do
                expect(run.out:slice(2, unpack(rows)), truth:slice(2, unpack(rows)), { rel_l1 = 0.05 })
            end
        end
        return { build = built(sizes, { q = spoil(70, 71, value), k = loud, v = loud }), check = check }
    end
)

-- ---- Edges ----

family(
    "window of %d to the left and %d to the right",
    { { 0, 0 }, { 3, 1 }, { 128, 0 } },
    function(left, right)
        -- Channel c marks the keys that are c modulo 128, so one key too many or too few shows.
        local function marks(v)
            return grid(KEYS, v.shape[4], "f32", function(key, channel)
                return key % 128 == channel and 1 or 0
            end)
        end
        local sizes = { kv_len = KEYS, window = { left, right } }
        return {
            build = built(sizes, { q = 0, v = marks }),
            check = parts.against_fp64 { max_abs = 0.07 / (left + right + 1) },
        }
    end
)

family("rows whose first %d keys are masked, and one with no key", { { 128 }, { 300 } }, function(count)
    local function fields()
        local mask = grid(QUERIES, KEYS, "u8", function(row, key)
            return (row == 7 or row % 2 == 0 and key < count) and 0 or 1
        end)
        return { mask = mask }
    end
    local function check(run, problem, again)
        parts.sees_nothing(run, 7, 8)
        accurate(run, problem, again)
    end
    return { build = with_fields(fields), check = check }
end)

family("block mask of %d rows by %d keys", { { 64, 128 }, { 24, 50 } }, function(rows, keys)
    local function fields()
        local blocks = grid(math.ceil(QUERIES / rows), math.ceil(KEYS / keys), "u8", function(row, key)
            return (row + key) % 2
        end)
        return { block_mask = blocks, block_size = { rows, keys } }
    end
    return { build = with_fields(fields), check = accurate }
end)

family("V's head size %d beside %d", { { 128, 192 }, { 72, 32 } }, function(v_dim, head_dim)
    return { build = built { head_dim = head_dim, v_dim = v_dim }, check = accurate }
end)

-- ---- Logits ----

family("bias of %g on some keys, and on all of one row's", { { -10000 }, { -65504 } }, function(low)
    local function fields()
        local bias = grid(QUERIES, KEYS, "f32", function(row, key)
            return (row == 100 or key >= 100) and low or 0
        end)
        return { bias = bias }
    end
    local function check(run, problem, again)
        local truth = problem:exact({ device = "cpu" }).out
        expect(run.out:select(2, 100), truth:select(2, 100), { rel_l1 = 0.07 })
        accurate(run, problem, again)
    end
    return { build = with_fields(fields), check = check }
end)

family("bias that falls %g nats a key", { { 0.5 }, { -0.05 } }, function(slope)
    local function fields()
        local bias = grid(QUERIES, KEYS, "f32", function(row, key)
            return -slope * math.abs(row + KEYS - QUERIES - key)
        end)
        return { bias = bias }
    end
    return { build = with_fields(fields), check = accurate }
end)

-- Smoothing K moves a row's scores, and a cap is not blind to that as the softmax is.
family("cap of %g with a K bias of %g", { { 5, 4 }, { 50, 30 } }, function(cap, bias)
    return { build = built({ softcap = cap }, { k = times(1, bias) }), check = accurate }
end)

family(
    "sink logit that takes %g of each row, smooth_v %s",
    { { 0.5, false }, { 0.9, true } },
    function(share, smooth)
        local function fields()
            return { sinks = create.tensor { math.log(KEYS * share / (1 - share)) } }
        end
        return {
            build = with_fields(fields, { q = 0, v = 1 }),
            options = { smooth_v = smooth },
            check = near(1 - share, 0.04 * (1 - share)),
        }
    end
)

return cases
