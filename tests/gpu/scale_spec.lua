local bits = require "tests.support.bits"
local draws = require "tests.support.draws"
local needs = require "tests.support.needs"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local vea = require "vea"

describe("large problems #gpu", function()
    it("are right at the far end of a tensor of more than 2^31 elements", function()
        needs.gpu "hopper"
        local batch, heads, length = 65, 256, 1024
        local t, last = {}, {}
        for seed, name in ipairs { "q", "k", "v" } do
            -- Only the last batch entry differs, so an offset that wraps reads other numbers.
            local function entry(stream)
                return vea.randn({ 1, heads, length, 128 }, { seed = seed, stream = stream, dtype = "bf16" })
            end
            t[name] = vea.zeros({ batch, heads, length, 128 }, { dtype = "bf16", device = "cuda" })
            t[name]:copy(entry(0):to "cuda")
            last[name] = entry(1)
            t[name]:slice(0, batch - 1, batch):copy(last[name])
            last[name] = last[name]:slice(1, heads - 1, heads)
        end
        assert.is_true(t.q:numel() > 2 ^ 31)
        for _, variant in ipairs { "hopper", "pipelined" } do
            local out = vea.attention(vea.problem(t), { variant = variant }).out
            local model = vea.attention(vea.problem(last), { variant = variant, device = "cpu" })
            bits.expect_same(out:slice(0, batch - 1, batch):slice(1, heads - 1, heads), model.out, variant)
            collectgarbage()
        end
    end)

    it("can be checked by sampling at length 100,000", function()
        needs.gpu "hopper"
        local problem =
            vea.generate { q_len = 1e5, kv_len = 1e5, causal = true, dtype = "bf16", device = "cuda" }
        local inputs, part = problem:quantize "hopper", { rows = { 99900, 1e5 } }
        local function run(device)
            return vea.run(
                "hopper",
                inputs,
                { device = device, only = part, capture = { tiles = { 770, 782 } } }
            )
        end
        local got = run "cuda"
        assert.is_nil(vea.first_divergence(got, run "cpu"))
        vea.expect(got.out, problem:exact(part).out, { rel_l1 = 0.045 })
    end)

    it("say how to select less when a capture cannot fit, and the GPU lives on", function()
        needs.gpu()
        local inputs = vea.generate { q_len = 2 ^ 19, kv_len = 2 ^ 19, head_dim = 1 }:quantize "pipelined"
        raises("Select less", vea.run, "pipelined", inputs, { device = "cuda", capture = true })
        assert.equal(0, vea.zeros({ 4 }, { device = "cuda" }):sum())
    end)
end)

describe("FP64 attention on the GPU #gpu", function()
    it("agrees with the CPU's to 1e-12 #shapes", function()
        needs.gpu()
        for seed = 1, math.min(40, tonumber(os.getenv "VEA_TEST_SHAPES") or 40) do
            local problem = vea.generate(
                draws.problem_options(draws.new(seed), { q_len = 200, kv_len = 400, head_dim = 300 })
            )
            local got, want = problem:exact { device = "cuda" }, problem:exact { device = "cpu" }
            vea.expect(got.out, want.out, { max_abs = 1e-12 })
            vea.expect(got.lse, want.lse, { max_abs = 1e-12 })
        end
    end)
end)

describe("vea.bench #gpu", function()
    it("finds that the pipeline pays, and that quantization and capture cost time", function()
        needs.gpu()
        for _, shape in ipairs { {}, { batch = 4, heads = 32, q_len = 1024, kv_len = 1024 } } do
            local problem = vea.generate(shape):to "cuda"
            local inputs = problem:quantize "pipelined"
            local function time(variant, subject, capture)
                return vea.bench(variant, subject, { seconds = 0.05, capture = capture }).median_us
            end
            local pipelined = time("pipelined", inputs)
            assert.is_true(pipelined < time("reference", inputs))
            assert.is_true(pipelined < time("pipelined", problem))
            assert.is_true(pipelined < time("pipelined", inputs, true))
        end
    end)

    it("as a command leaves out the variants that do not take the head size", function()
        needs.gpu "hopper"
        local function bench(flags)
            return program.shell('"$VEA" bench --batch 1 --heads 1 --length 256 --seconds 0.01 ' .. flags)
        end
        local wide = bench "--head-dim 256"
        assert.same({ 0, "hopper" }, { wide.status, wide.stdout:match("\nN%(0,1%) +(%a+)[^\n]*\n$") })
        assert.is_nil(wide.stdout:find("pipelined"))
        for _, refused in ipairs { bench "--head-dim 257", bench "--head-dim 256 pipelined" } do
            assert.equal(1, refused.status)
            assert.matches("head size", refused.stderr)
        end
    end)

    it("counts half of the square under a causal mask", function()
        needs.gpu()
        local inputs = vea.generate { heads = 2, q_len = 512, kv_len = 512, causal = true }
            :quantize "pipelined"
        local timing = vea.bench("pipelined", inputs, { l2 = "cold", samples = 7 })
        assert.equal(7, timing.samples)
        assert.near(2 * 2 * 512 * 512 * 128, timing.tops * timing.median_us * 1e6, 1)
        assert.is_true(timing.min_us <= timing.median_us and timing.median_us <= timing.max_us)
    end)
end)
