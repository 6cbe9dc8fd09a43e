local bare = require "tests.support.bare"
local draws = require "tests.support.draws"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local stages = require "vea.explain.stages"
local subject = require "vea.attention.subject"
local vea = require "vea"

local MOST = { q_len = 100, kv_len = 300, head_dim = 48 }
local SETTINGS = {
    { variant = "hopper" },
    { variant = "hopper_qk16" },
    { variant = "hopper", balance = true, rotate = true, smooth_v = true },
    { variant = "hopper", smooth_q = true, q_granularity = "row", splits = 2 },
    { variant = "hopper_qk16", smooth_v = true, splits = 3 },
    { variant = "hopper", smooth_q = true, balance = true, rotate = true },
}

--- A problem with any fields, and means in Q, K and V for the smoothing to take out; and a setting.
local function drawn(seed)
    local given = draws.pattern_options(draws.new(seed), MOST)
    local problem =
        vea.generate(options.merge(given, { kind = "normal", head_dim = math.max(given.head_dim, 16) }))
    problem = problem:with { q = problem.q + 0.5, k = problem.k + 2, v = problem.v + 1 }
    local common = { device = "cpu", out_dtype = "f32", one_pass = seed % 5 == 0 or nil }
    return problem, options.merge(SETTINGS[seed % #SETTINGS + 1], common)
end

local function last_head(run)
    return { batch = run.sizes.batch - 1, head = run.sizes.heads - 1, rows = { 0, run.sizes.q_len } }
end

--- The same problem with NaN in the keys that no row sees, and in the padded queries.
local function spoilt(problem)
    local copies, live = {}, pattern.live_keys(problem):totable()
    for _, name in ipairs { "q", "k", "v" } do
        copies[name] = problem[name]:clone()
        local by_head = fields.by_head(copies[name], problem.layout)
        for batch = 0, problem.sizes.batch - 1 do
            if name == "q" and problem.q_lens then
                by_head:select(0, batch):slice(1, problem.q_lens:get(batch)):fill(0 / 0)
            end
            for head, keys in ipairs(name ~= "q" and live[batch + 1] or {}) do
                for key, is_live in ipairs(keys) do
                    if is_live == 0 then
                        by_head:select(0, batch):select(0, head - 1):select(0, key - 1):fill(0 / 0)
                    end
                end
            end
        end
    end
    return problem:with(copies)
end

describe("on seeded problems with any fields,", function()
    it("the stages give FP64 with none switched on, and the run with all", function()
        for seed = 1, 60 do
            local problem, settings = drawn(seed)
            local run = vea.attention(problem, settings)
            local place = last_head(run)
            local exact, got = problem:exact(subject.part(place)), subject.out(run, subject.part(place))
            local out, lse = stages.attend(run, place, {})
            vea.expect(out:reshape(exact.out.shape), exact.out, { max_abs = 1e-10 })
            vea.expect(lse:reshape(exact.lse.shape), exact.lse, { max_abs = 1e-10 })
            out, lse = stages.attend(run, place, { "q", "k", "p", "v" })
            vea.expect(out:reshape(got.shape), got, { rel_l1 = 1e-3 })
            vea.expect(
                lse:select(0, 0),
                run.lse:select(0, place.batch):select(0, place.head),
                { max_abs = 0.02 }
            )
        end
    end)

    it("the budget's stages add up, nothing is found, and what is hidden changes no word", function()
        for seed = 61, 72 do
            local problem, settings = drawn(seed)
            local run, other = vea.attention(problem, settings), vea.attention(spoilt(problem), settings)
            local budget, squares = run:error_budget(), 0
            for _, stage in ipairs(budget.stages) do
                squares = squares + budget[stage].rmse ^ 2
            end
            assert.near(budget.total.rmse, math.sqrt(squares), 0.25 * budget.total.rmse + 1e-7, seed)
            assert.is_true(budget.accumulate.rel_l1 < 1e-3 and budget.unexplained.rel_l1 == 0, seed)
            assert.equal(tostring(budget), tostring(other:error_budget()), seed)
            assert.equal(tostring(run:trace()), tostring(other:trace()), seed)
            assert.equal(0, #other:diagnose(), seed)
        end
    end)

    it("a trace follows the kernel through the tiles that its row sees", function()
        local count = 0
        for seed = 85, 130 do
            local problem, settings = drawn(seed)
            local run = vea.attention(problem, settings)
            local place = last_head(run)
            local trace = run:trace {
                batch = place.batch,
                head = place.head,
                row = draws.new(seed)(0, place.rows[2] - 1),
            }
            local exact = fields.by_head(problem:exact().out, problem.layout)
            assert.near(exact:get(trace.batch, trace.head, trace.row, 0), trace.exact, 1e-10, seed)
            for _, entry in ipairs(trace.tiles) do
                assert.near(entry.exact.m, entry.m, 0.2, seed)
                assert.near(entry.exact.d, entry.d, 0.15 * entry.exact.d, seed)
                assert.near(entry.exact.out, entry.out, 0.2, seed)
                count = count + 1
            end
        end
        assert.is_true(count > 30)
    end)

    it("two arithmetics agree in their logits, partial results and output", function()
        for seed = 131, 154 do
            local problem, settings = drawn(seed)
            local a = vea.attention(spoilt(problem), options.merge(settings, { capture = true }))
            local other = settings.variant == "hopper" and "hopper_qk16" or "hopper"
            local b =
                vea.attention(a.problem, { variant = other, capture = true, splits = 1, device = "cpu" })
            assert.equal("nil", tostring(vea.first_divergence(a, b)), seed)
        end
    end)
end)

describe("in a packed problem with a window,", function()
    local problem = vea.generate {
        q_len = 400,
        kv_len = 500,
        head_dim = 32,
        cu_seqlens_q = { 0, 30, 400 },
        cu_seqlens_k = { 0, 50, 500 },
        causal = "bottom_right",
        window = { 40, 0 },
    }
    local function captured(variant)
        return vea.attention(problem, { variant = variant, capture = true, splits = 1, device = "cpu" })
    end

    it("a divergence leaves out skipped tiles, and counts its key as the tensors do", function()
        local good, bad = captured "hopper", captured "hopper"
        bad.checkpoints.m:set(0, 0, 0, 399, 1)
        assert.is_nil(vea.first_divergence(good, bad))
        bad.checkpoints.qk:set(0, 0, 3, 399, 60, 1e5)
        for _, other in ipairs { good, captured "hopper_qk16" } do
            local found = vea.first_divergence(other, bad)
            assert.same({ 3, 399, 60, 50 + 3 * 128 + 60 }, { found.tile, found.row, found.column, found.key })
        end
    end)

    it("a trace names the keys of each tile", function()
        local tiles = captured("hopper"):trace({ row = 30 + 190 }).tiles
        assert.same({ 2, { 280, 306 }, { 306, 321 } }, { #tiles, tiles[1].keys, tiles[2].keys })
    end)

    it("a finding names a key as the tensors do, and only for the rows of its sequence", function()
        local v = problem.v:clone()
        v:set(0, 0, 300, 3, 1e7)
        local run = bare.attention(problem:with { v = v })
        local found = run:diagnose()[1]
        assert.same({ "v_underflow", 300, 3 }, { found.code, found.key, found.channel })
        assert.equal(0, #run:diagnose { rows = { 0, 30 } })
    end)
end)
