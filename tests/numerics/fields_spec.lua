local bits = require "tests.support.bits"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local raises = require "tests.support.raises"
local truths = require "vea.sweeps.truth"
local vea = require "vea"
local visits = require "vea.attention.visits"

local SIZES = { heads = 2, q_len = 70, kv_len = 140, head_dim = 8 }

local function problem_with(given)
    return vea.generate(options.merge(SIZES, given))
end

local function ones(shape)
    return vea.zeros(shape, { dtype = "u8" }):fill(1)
end

--- A value of each feature's fields.
local function features()
    return {
        window = { window = { 5, 0 } },
        mask = { mask = ones({ 1, 1, 1, 140 }):set(0, 0, 0, 3, 0) },
        bias = { bias = vea.randn({ 1, 2, 70, 1 }, { seed = 1 }) * vea.randn({ 140 }, { seed = 2 }) },
        block_mask = { block_mask = ones({ 1, 1, 2, 2 }):set(0, 0, 1, 0, 0) },
        q_lens = { q_lens = { 9 } },
        cu_seqlens = { cu_seqlens_q = { 0, 30, 70 }, cu_seqlens_k = { 0, 50, 140 } },
        softcap = { softcap = 2 },
        sinks = { sinks = { 1, 2 } },
        v_dim = { v_dim = 5 },
    }
end

describe("a problem's fields", function()
    it("are read back, pass to its inputs and runs, and are printed", function()
        for feature, given in pairs(features()) do
            local problem = problem_with(given)
            local run = vea.attention(problem:to("cpu"), { variant = "hopper", device = "cpu" })
            for _, holder in ipairs { run, run.inputs, run.inputs:with {}, problem:with {} } do
                assert.same({ feature }, pattern.features(holder))
                assert.is_nil(pattern.difference(holder, problem))
            end
            assert.not_equal(tostring(problem_with {}), tostring(problem))
        end
        local problem =
            problem_with { window = { -1, 3 }, block_mask = ones { 1, 2, 2, 2 }, sinks = { 1, 2 } }
        assert.same(
            { { -1, 3 }, { 64, 128 }, { 1, 2 } },
            { problem.window, problem.block_size, problem.sinks:totable() }
        )
        assert.matches("window { -1, 3 }, block_mask [1, 2, 2, 2]", tostring(problem), 1, true)
        assert.same({ 8, 5 }, { problem.sizes.v_dim, problem_with({ v_dim = 5 }).sizes.v_dim })
    end)

    it("are removed by false", function()
        for _, given in pairs(features()) do
            local removals = {}
            for name in pairs(given) do
                removals[name] = false
            end
            if not given.v_dim then
                assert.is_nil(pattern.difference(problem_with(given):with(removals), problem_with {}))
            end
        end
    end)

    it("each get a truth of their own in a sweep, also after a change in place", function()
        local truth = truths.new()
        local plain = truth(problem_with {})
        for feature, given in pairs(features()) do
            local problem = problem_with(given)
            assert.not_equal(plain, truth(problem), feature)
            assert.equal(truth(problem), truth(problem_with(given)), feature)
        end
        local masked = problem_with(features().mask)
        masked.mask:set(0, 0, 0, 9, 0)
        bits.expect_same(truth(masked).out, masked:exact().out, "after a change of the mask")
    end)

    it("are refused by name by reference and pipelined, as are the newer options", function()
        for _, variant in ipairs { "reference", "pipelined" } do
            local inputs = problem_with({}):quantize(variant)
            for feature, given in pairs(features()) do
                local message = raises(feature, vea.attention, problem_with(given), { variant = variant })
                assert.matches(variant, message)
                assert.same({ "hopper", "hopper_qk16" }, { unpack(vea.variants(problem_with(given)), 1, 2) })
                if feature ~= "v_dim" and feature ~= "cu_seqlens" then
                    raises(feature, vea.run, variant, inputs:with(given))
                end
            end
            local newer = { q_granularity = "row", balance = true, rotate = true, smooth_q = true }
            for name, value in pairs(options.merge(newer, { out_dtype = "f32", splits = 2 })) do
                raises(name, vea.attention, problem_with {}, { variant = variant, [name] = value })
            end
        end
    end)

    it("take causal = true only where every sequence has as many keys as queries", function()
        assert.equal("top_left", problem_with({ causal = true, q_lens = { 9 }, kv_lens = { 9 } }).causal)
        local packed =
            { causal = true, kv_len = 70, cu_seqlens_q = { 0, 30, 70 }, cu_seqlens_k = { 0, 31, 70 } }
        raises("ambiguous with 30 queries and 31 keys", problem_with, packed)
    end)

    local function offsets(q, k)
        return { cu_seqlens_q = q, cu_seqlens_k = k or { 0, 50, 140 } }
    end
    for _, case in ipairs {
        { "mask", { mask = ones { 1, 1, 70, 139 } } },
        { "mask", { mask = ones { 70, 140 } } },
        { "mask", { mask = vea.zeros { 1, 1, 70, 140 } } },
        { "bias", { bias = vea.zeros { 1, 3, 1, 1 } } },
        { "bias", { bias = ones { 1, 1, 1, 1 } } },
        { "bias", { bias = vea.zeros({ 1, 1, 1, 140 }):set(0, 0, 0, 7, 0 / 0) } },
        { "bias", { bias = vea.zeros({ 1, 1, 1, 140 }):set(0, 0, 0, 7, math.huge) } },
        { "block_mask", { block_mask = ones { 1, 1, 2, 1 } } },
        { "block_size is given without a block_mask", { block_size = { 8, 8 } } },
        { "block_size's keys must be", { block_mask = ones { 1, 1, 2, 2 }, block_size = { 64, 0 } } },
        { "window must be a table", { window = 5 } },
        { "window must be an array of two integers, { left, right }", { window = { left = 1, right = 1 } } },
        { "window is {-2, 0}", { window = { -2, 0 } } },
        { "q_lens[0] is 71, and must be from 0 to the query length, 70", { q_lens = { 71 } } },
        { "one value for each batch entry", { q_lens = { 1, 1 } } },
        { "cu_seqlens_q", offsets { 0, 71, 70 } },
        { "cu_seqlens_q", offsets { 0, 30, 69 } },
        { "cu_seqlens_q", offsets { 1, 30, 70 } },
        { "cu_seqlens_q's offset 1 must be an integer", offsets { 0, 0.5, 70 } },
        { "cu_seqlens_k", offsets({ 0, 70 }) },
        { "cu_seqlens_k", { cu_seqlens_q = { 0, 70 } } },
        { "batch", options.merge(offsets { 0, 30, 70 }, { batch = 2 }) },
        { "kv_lens", options.merge(offsets { 0, 30, 70 }, { kv_lens = { 9 } }) },
        { "softcap must be a finite number above 0", { softcap = 0 } },
        { "softcap must be a finite number above 0", { softcap = 0 / 0 } },
        { "sinks", { sinks = { 1 } } },
        { "sinks of head 1", { sinks = { 1, math.huge } } },
        { "sinks", { sinks = vea.tensor { 1, 0 / 0 } } },
    } do
        it("give one clear error: " .. case[1], function()
            assert.is_nil(raises(case[1], problem_with, case[2]):find("\n"))
        end)
    end
end)

describe("the tiles of a run", function()
    local function capture(given)
        return vea.attention(problem_with(given), { variant = "hopper", device = "cpu", capture = true })
    end

    it("that it visits are those whose checkpoints are filled", function()
        local run = capture { q_len = 128, kv_len = 500, window = { 100, 0 }, q_lens = { 100 } }
        assert.same({ 0, 0, 2, 2 }, visits.tiles(run, { head = 1, rows = 70 }):reshape({ 4 }):totable())
        local m = run.checkpoints.m:select(0, 0):select(0, 1):select(1, 70):totable()
        assert.same({ false, false, true, true }, { m[1] == m[1], m[2] == m[2], m[3] == m[3], m[4] == m[4] })
        assert.same({ { 370, 471 } }, visits.seen_keys(run, 0, 1, 70))
    end)

    it("are held by threads from the start of each packed sequence", function()
        local run = capture(features().cu_seqlens)
        local held, ro = run:fragments().ro, run.checkpoints.ro
        assert.same({ 1, 2, 2 }, { unpack(held.shape, 1, 3) })
        assert.equal(ro:get(0, 1, 0, 30 + 17, 2), held:get(0, 1, 1, 0, 1, 5, 0, 0, 0))
    end)
end)
