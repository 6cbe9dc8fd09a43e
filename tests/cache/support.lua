--- What the cache's specs share.

local bits = require "tests.support.bits"
local needs = require "tests.support.needs"
local options = require "vea.base.options"
local vea = require "vea"

local M = {}

--- Of rel-L1, from FP64 attention over what the kernel reads.
M.BOUND = 0.006

--- `body(device)` runs on the CPU model, and, tagged #gpu, on the GPU. `it` is the spec's own.
function M.on_both(it, name, body)
    it(name .. ", on the model", function()
        body("cpu")
    end)
    it(name .. ", on the GPU #gpu", function()
        needs.gpu("decode")
        body("cuda")
    end)
end

function M.cache(given)
    local usual = { batch = 2, kv_heads = 2, head_dim = 32, max_tokens = 1000, bits = 4, device = "cpu" }
    return vea.cache(options.merge(usual, given or {}))
end

--- Seeded k and v of `count` tokens that a cache takes, and q with `group` (2) heads for each of its own.
function M.tokens(format, count, seed, group)
    local function draw(stream, heads, channels)
        local shape = { format.batch, heads, count, channels }
        return vea.randn(shape, { seed = seed, stream = stream, dtype = format.dtype })
    end
    return draw(0, format.kv_heads, format.head_dim),
        draw(1, format.kv_heads, format.v_dim),
        draw(2, (group or 2) * format.kv_heads, format.head_dim)
end

--- Appends seeded tokens.
function M.fill(cache, count, seed, lens)
    local k, v = M.tokens(cache, count, seed)
    return cache:append(k, v, { lens = lens })
end

--- One step on seeded tokens.
function M.step(cache, count, seed, given)
    local k, v, q = M.tokens(cache, count, seed)
    return cache:attention(q, k, v, given)
end

function M.expect_same_results(got, want, label)
    bits.expect_same(got.out, want.out, (label or "the") .. " out")
    bits.expect_same(got.lse, want.lse, (label or "the") .. " lse")
end

return M
