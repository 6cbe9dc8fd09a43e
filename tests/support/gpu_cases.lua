--- Seeded problems on which the Hopper kernels are held to their models.

local draws = require "tests.support.draws"
local vea = require "vea"

local M = {}

-- These share the seeds among processes, for the slow sanitizers.
local FIRST, COUNT = tonumber(os.getenv "VEA_TEST_FIRST") or 1, tonumber(os.getenv "VEA_TEST_SHAPES") or 200
local HEAD_SIZES =
    { { 64, 64 }, { 128, 128 }, { 128, 128 }, { 192, 128 }, { 256, 256 }, { 72, 72 }, { 96, 40 } }

M.checkpoints = { "qk", "m", "rescale", "p", "pv", "d", "ro", "reciprocal" }

--- Any problem, on the CPU. Most have the dtypes and head sizes of the fast paths, and some have few queries.
function M.random(variant, seed)
    local draw = draws.new(seed)
    local most = { q_len = draw { 3, 20, 300, 300 }, kv_len = draw { 100, 700, 700, 1300 }, head_dim = 256 }
    local given = draws.pattern_options(draw, most)
    if seed % 4 > 0 then
        given.head_dim, given.v_dim = unpack(draw(HEAD_SIZES))
        given.dtype = draw { "bf16", "bf16", "f16" }
    end
    local quantizer = draws.newer_options(draw, variant)
    if seed % 3 == 0 then
        quantizer =
            { granularity = variant == "hopper" and draw { "block", "warp", "thread", "thread" } or nil }
    end
    local problem = vea.generate(given)
    return problem,
        quantizer,
        { out_dtype = draw { "bf16", "bf16", "f16", "f32" }, splits = draw { 1, 1, 1, 2, 5 } },
        draw
end

--- Reports every seed that fails, since one seldom shows the cause. Gives the count of seeds.
function M.for_each_seed(check)
    local failures = {}
    for seed = FIRST, FIRST + COUNT - 1 do
        local ok, message = pcall(check, seed)
        failures[#failures + 1] = not ok and ("seed %d: %s"):format(seed, message) or nil
    end
    assert(
        #failures == 0,
        ("%d seeds fail:\n%s"):format(#failures, table.concat(failures, "\n", 1, math.min(#failures, 12)))
    )
    return COUNT
end

--- A stream takes no f64.
function M.without_f64(problem)
    if problem.q.dtype ~= "f64" then
        return problem
    end
    return problem:with { q = problem.q:to "f32", k = problem.k:to "f32", v = problem.v:to "f32" }
end

return M
