local bare = require "tests.support.bare"
local draws = require "tests.support.draws"
local options = require "vea.base.options"
local vea = require "vea"

local function head(given)
    return vea.generate(options.merge({ head_dim = 64 }, given))
end

local function column(...)
    return vea.tensor({ ... }):reshape { 1, 1, -1, 1 }
end

local function scale_rows(tensor, from, to, factor)
    local rows = tensor:slice(2, from, to)
    rows:copy(rows * factor)
end

local function finding(run, code)
    local findings = run:diagnose()
    for _, found in ipairs(findings) do
        if found.code == code then
            return found
        end
    end
    error(("no %s in: %s"):format(code, findings))
end

--- The error that a finding's head has with one setting changed.
local function tried(found, name)
    for _, remedy in ipairs(found.remedies) do
        if next(remedy.changes) == name and not next(remedy.changes, name) then
            return remedy.rel_l1
        end
    end
end

local function error_of(problem, settings, rows)
    local out, truth = bare.attention(problem, settings).out, problem:exact().out
    rows = rows or { 0, problem.sizes.q_len }
    return vea.compare(out:slice(2, unpack(rows)), truth:slice(2, unpack(rows))).rel_l1
end

--- Key 0 lies so many nats above the rest, and has no value.
local function sink_with_no_value(nats)
    local problem = head { q_len = 128, kv_len = 128, causal = true }
    problem.q:select(3, 0):fill(8)
    problem.k:select(3, 0):fill(0)
    problem.k:select(2, 0):fill(0):set(0, 0, 0, nats)
    problem.v:select(2, 0):fill(0)
    return problem
end

describe("one key that sets K's scale", function()
    local later =
        vea.problem { q = column(1, 1, 1), k = column(0, 3, 1e4), v = column(0, 1, 0), causal = true }
    local opposed = head { q_len = 1, kv_len = 128 }
    opposed.k:slice(2, 5, 6):copy(opposed.q * (-8000 / (opposed.q * opposed.q):sum()))

    it("is named by each INT8 variant", function()
        for _, variant in ipairs { "pipelined", "hopper" } do
            for problem, key in pairs { [later] = 2, [opposed] = 5 } do
                local found = finding(bare.attention(problem, { variant = variant }), "coarse_scores")
                assert.equal(key, found.key)
                assert.matches(("key %d lies .* instead of"):format(key), found.message)
            end
        end
    end)

    it("does no harm to hopper_qk16", function()
        assert.near(0.953, bare.attention(later, { variant = "hopper_qk16" }).out:get(0, 0, 1, 0), 0.01)
        assert.is_true(error_of(opposed, { variant = "hopper_qk16" }) <= 0.07)
    end)

    it("makes the remedies try switching a setting off", function()
        local count = 0
        for _, remedy in ipairs(bare.attention(opposed):error_budget().remedies) do
            assert.near(error_of(opposed, remedy.changes), remedy.rel_l1, 1e-12)
            count = count + (remedy.changes.smooth_k == false and 1 or 0)
        end
        assert.equal(1, count)
    end)
end)

describe("run:diagnose names the cause of", function()
    it("rows whose V is tiny beside that of later keys, and advises nothing that is in use", function()
        for length, first_large in pairs { [512] = 256, [128] = 127 } do
            local problem = head { q_len = length, kv_len = length, causal = true }
            scale_rows(problem.v, first_large, length, 1e6)
            local run = bare.attention(problem)
            local found = finding(run, "v_underflow")
            assert.is_true(found.rows[2] <= first_large and found.rel_l1 > 0.3)
            assert.is_nil(found.remedy:find("v_range", 1, true))
            assert.matches(length == 512 and "one_pass = true" or "guard = true", found.remedy)
            assert.matches("the total hides that rows", run:error_budget().note)
        end
    end)

    it("probabilities that are lost beside a key with no value, as the budget does", function()
        for _, nats in ipairs { 14, 11, 25 } do
            local run = bare.attention(sink_with_no_value(nats))
            finding(run, "lost_probability")
            local budget = run:error_budget()
            assert.same({ "p", "lost_probability" }, { budget.largest, budget.cause })
            assert.is_nil(budget.advice:find("fraction"))
        end
    end)

    it("a v_range that clips", function()
        for _, v_range in ipairs { 1000, 700, 1e5 } do
            local findings = bare.attention(head {}, { v_range = v_range }):diagnose()
            assert.same({ 1, "v_clipping" }, { #findings, findings[1].code }, v_range)
            assert.is_true(tried(findings[1], "v_range") < 0.05)
        end
    end)

    it("a mean of V that is larger than the output", function()
        local problem = sink_with_no_value(30)
        problem.v:copy(problem.v + 1):select(2, 0):fill(0.02)
        local found = finding(bare.attention(problem, { smooth_v = true }), "v_smoothing")
        assert.is_true(tried(found, "smooth_v") < 0.05)
    end)

    it("terms that cancel", function()
        local problem = head { kv_len = 64 }
        problem.v:slice(2, 32):copy(problem.v:slice(2, 0, 32) * -1)
        finding(bare.attention(problem:with { q = problem.q / 20 }), "cancellation")
    end)

    it("logits too large for FP32, with the variant that takes them", function()
        local problem = vea.problem { q = column(133120), k = column(133120, -133120), v = column(1, 1) }
        assert.equal(1, bare.attention(problem, { variant = "hopper_qk16" }).out:get(0, 0, 0, 0))
        local run = bare.attention(problem)
        assert.is_true(
            run.out:get(0, 0, 0, 0) == 1 or finding(run, "nonfinite").remedy:find("hopper_qk16") ~= nil
        )
    end)

    it("an output that is not its model's, as the budget does", function()
        local run = bare.attention(head {})
        assert.equal(0, run:error_budget().unexplained.max_abs)
        run.out:copy(run.out * 1.2)
        local budget = run:error_budget()
        assert.same({ "unexplained", "hopper", {} }, { budget.largest, budget.model, budget.remedies })
        assert.near(0.2, budget.unexplained.rel_l1, 0.01)
        assert.matches("most from unexplained.*not the kernel that ran.*\n  unexplained ", tostring(budget))
        assert.matches("first_divergence", finding(run, "unexplained").remedy)
    end)
end)

describe("on seeded hostile inputs", function()
    local FACTORS = { 0, 1e-6, 0.01, -1, 10, 300, 1e4, 1e7 }
    local SETTINGS = {
        { variant = "pipelined" },
        { variant = "pipelined", v_range = 20 },
        { variant = "hopper" },
        { variant = "hopper", smooth_v = true, smooth_k = false },
        { variant = "hopper", balance = true, rotate = true, smooth_q = true },
        { variant = "hopper", one_pass = true },
        { variant = "hopper", one_pass = true, guard = true },
        { variant = "hopper", v_range = 900, k_clip = 0.5 },
        { variant = "hopper_qk16" },
        { variant = "hopper_qk16", smooth_v = true, out_dtype = "f16" },
    }

    --- Scales or shifts some rows or channels of one tensor.
    local function bend(draw, problem)
        local tensor = problem[draw { "q", "k", "k", "v", "v" }]
        for _, axis in ipairs(draw { { 2 }, { 2 }, { 3 }, { 2, 3 }, {} }) do
            local size = tensor.shape[axis + 1]
            local from = draw { 0, size - 1, draw(0, size - 1) }
            tensor = tensor:slice(axis, from, draw { from + 1, size, draw(from + 1, size) })
        end
        tensor:copy(draw(0, 2) == 0 and tensor + draw(FACTORS) or tensor * draw(FACTORS))
    end

    --- Whether the head is off by over 0.2, eight rows by over 0.3, or one row by over 0.5.
    local function is_far_off(out, truth)
        local differences = (out - truth):abs():sum(3):reshape { -1 }
        local sizes, count = truth:abs():sum(3):reshape { -1 }, out.shape[3]
        for length, limit in pairs { [1] = 0.5, [8] = 0.3, [count] = 0.2 } do
            for from = 0, count - length do
                local size = sizes:slice(0, from, from + length):sum() + 1e-30
                local is_near = differences:slice(0, from, from + length):sum() <= limit * size
                if not is_near then
                    return true
                end
            end
        end
        return false
    end

    it("no output that is far off goes without a finding, or is called safe", function()
        local far = 0
        for seed = 1, tonumber(os.getenv("VEA_SEEDS")) or 100 do
            local draw = draws.new(seed)
            local problem = vea.generate {
                kind = draw(require("vea.attention.generate").kinds),
                seed = seed,
                q_len = draw { 1, 20, 90 },
                kv_len = draw { 3, 90, 260 },
                head_dim = draw { 16, 40 },
                causal = draw { false, "top_left", "bottom_right" },
            }
            for _ = 1, draw(1, 3) do
                bend(draw, problem)
            end
            local settings = bare.options(options.merge(draw(SETTINGS), { device = "cpu" }))
            local run = bare.attention(problem, settings)
            local findings = run:diagnose()
            if is_far_off(run.out, problem:exact().out) then
                far = far + 1
                assert.is_true(#findings > 0, seed)
                if seed % 5 == 0 and not settings.out_dtype then
                    local report = vea.report({ { name = "a", problem = problem } }, settings)
                    assert.is_true(not report.safe and #report.layers[1].findings > 0, seed)
                end
            end
        end
        assert.is_true(far >= 20, far)
    end)
end)
