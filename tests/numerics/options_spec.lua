local bits = require "tests.support.bits"
local options = require "vea.base.options"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local function attend(problem, settings)
    return vea.attention(
        problem,
        options.merge({ variant = "hopper", device = "cpu", guard = false }, settings)
    )
end

local function error_with(problem, settings)
    return vea.compare(attend(problem, settings).out, problem:exact().out).rel_l1
end

local function one_channel(value, others)
    return vea.zeros({ 64 }):fill(others):set(0, value)
end

describe("the quantizer's options", function()
    local plain = vea.generate { heads = 4, kv_heads = 2, head_dim = 64 }

    it("balance mends a channel that is large in Q and small in K", function()
        local problem = plain:with { q = plain.q * one_channel(300, 1), k = plain.k / one_channel(300, 1) }
        assert.is_true(error_with(problem, {}) > 0.3 and error_with(problem, { balance = true }) < 0.05)
    end)

    it("rotate spreads a channel that is large in K", function()
        local problem = plain:with { q = plain.q / one_channel(30, 1), k = plain.k * one_channel(30, 1) }
        assert.is_true(error_with(problem, { rotate = true }) < 0.7 * error_with(problem, {}))
    end)

    it("smooth_q mends a mean in Q, and keeps lse", function()
        local problem = plain:with { q = plain.q + one_channel(300, 0), k = plain.k / one_channel(100, 1) }
        assert.is_true(error_with(problem, {}) > 0.3 and error_with(problem, { smooth_q = true }) < 0.05)
        assert.is_true(
            vea.compare(attend(problem, { smooth_q = true }).lse, problem:exact().lse).max_abs < 0.1
        )
    end)

    it("are listed only where they are on, and make a saved run one of version 2", function()
        local path = scratch.file "run.safetensors"
        local all = { balance = true, rotate = true, smooth_q = true, one_pass = true, q_granularity = "row" }
        all.guard = true
        for name, value in pairs(all) do
            assert.equal(value, attend(plain, { [name] = value }):save(path).options[name])
            assert.matches(name, select(2, vea.load(path)).requires)
            assert.equal(value, vea.load_run(path).options[name])
        end
        assert.is_nil(
            attend(plain, { balance = false, one_pass = false }):save(path).options.balance
        )
        assert.equal("1", select(2, vea.load(path)).version)
    end)
end)

for _, variant in ipairs { "hopper", "hopper_qk16" } do
    describe("a run of " .. variant, function()
        it("rounds once to out_dtype, and f16 saturates", function()
            local problem = vea.generate { head_dim = 16 }
            problem = problem:with { v = problem.v * 4e5 }
            local wide = attend(problem, { variant = variant, out_dtype = "f32" }).out
            bits.expect_same(attend(problem, { variant = variant }).out, wide:to("bf16"), "bf16")
            local half = attend(problem, { variant = variant, out_dtype = "f16" }).out
            assert.same({ "f16", 65504, -65504 }, { half.dtype, half:max(), half:min() })
            local zero = vea.zeros({ 1, 1, 1, 1 }, { dtype = "f16" })
            local single = vea.problem { q = zero, k = zero, v = zero:clone():fill(65408) }
            assert.equal(65408, attend(single, { variant = variant, out_dtype = "f16" }).out:max())
            raises("f16", attend, problem, { variant = variant, out_dtype = "f16", into = wide })
        end)

        it("in splits differs by rounding alone, and records their count", function()
            local problem = vea.generate { heads = 4, kv_heads = 1, q_len = 1, kv_len = 5000, head_dim = 64 }
            local whole = attend(problem, { variant = variant, splits = 1, out_dtype = "f32" })
            for _, splits in ipairs { 2, 7, 256, "auto" } do
                local run = attend(problem, { variant = variant, splits = splits, out_dtype = "f32" })
                assert.is_true(run.splits > 1)
                vea.expect(run.out, whole.out, { rel_l1 = 1e-4 })
                vea.expect(run.lse, whole.lse, { max_abs = 1e-4 })
            end
            raises('splits must be an integer from 1 to 256 or "auto"', attend, problem, { splits = 0 })
        end)
    end)
end

describe("hopper_qk16", function()
    local QK16 = { variant = "hopper_qk16" }

    it("keeps the caller's 16-bit Q and K", function()
        for _, dtype in ipairs { "f16", "bf16" } do
            local problem = vea.generate { dtype = dtype }
            local inputs = problem:quantize("hopper_qk16")
            bits.expect_same(inputs.q, problem.q, "q")
            bits.expect_same(inputs.k, problem.k, "k")
            raises("hopper", vea.run, "hopper", inputs)
        end
        raises("hopper_qk16", vea.run, "hopper_qk16", vea.generate({}):quantize("hopper"))
    end)

    it("is within 0.04 in the mean over seeds of N(0,1) data", function()
        local total = 0
        for seed = 1, 8 do
            total = total + error_with(vea.generate { seed = seed, kv_len = 1024, dtype = "bf16" }, QK16)
        end
        assert.is_true(total / 8 <= 0.04)
    end)

    it("is within 0.04 on every head of the real samples", function()
        local heads = 0
        for _, name in ipairs { "smollm2-135m", "pythia-160m" } do
            for _, layer in ipairs(vea.load_problems("experiments/data/" .. name .. ".safetensors")) do
                local out, exact = attend(layer.problem, QK16).out, layer.problem:exact().out
                for head = 0, layer.problem.sizes.heads - 1 do
                    vea.expect(out:select(1, head), exact:select(1, head), { rel_l1 = 0.04 })
                    heads = heads + 1
                end
            end
        end
        assert.is_true(heads >= 30)
    end)

    it("moves earlier rows by at most 0.002 when later tokens are 100 times as large", function()
        for seed, dtype in ipairs { "bf16", "f16", "f32", "bf16", "f16", "f32" } do
            local given =
                { seed = seed, q_len = 400, kv_len = 400, head_dim = 64, causal = true, dtype = dtype }
            local before, after, kept = vea.generate(given), vea.generate(given), 61 * seed - 50
            for stream, name in ipairs { "q", "k", "v" } do
                local later = after[name]:slice(2, kept, 400)
                later:copy(vea.randn(later.shape, { seed = 99, stream = stream }) * 100)
            end
            local settings = options.merge(QK16, { only = { rows = { 0, kept } } })
            vea.expect(attend(after, settings).out, attend(before, settings).out, { rel_l1 = 0.002 })
        end
    end)
end)
