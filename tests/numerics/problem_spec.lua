local bits = require "tests.support.bits"
local core = require "vea.base.core"
local generate = require "vea.attention.generate"
local options = require "vea.base.options"
local raises = require "tests.support.raises"
local vea = require "vea"

local function tensors(changes)
    local kv = vea.randn({ 2, 2, 10, 16 }, { seed = 1 })
    return options.merge({ q = vea.randn({ 2, 4, 10, 16 }, { seed = 2 }), k = kv, v = kv }, changes or {})
end

describe("vea.problem", function()
    it("has defaults, and its fields can be read back", function()
        local given = tensors()
        local problem = vea.problem(given)
        assert.equal(given.q, problem.q)
        assert.same({ "bhnd", false, 0.25 }, { problem.layout, problem.causal, problem.scale })
        assert.same(
            { batch = 2, heads = 4, kv_heads = 2, q_len = 10, kv_len = 10, head_dim = 16 },
            problem.sizes
        )
        assert.matches(
            "^problem: batch 2, 4 heads on 2 KV, 10 queries, 10 keys, head size 16",
            tostring(problem)
        )
        assert.same({ 3, 0 }, vea.problem(tensors { kv_lens = { 3, 0 } }).kv_lens:totable())
    end)

    it("takes causal = true only where both alignments mean the same", function()
        assert.equal("top_left", vea.problem(tensors { causal = true }).causal)
        raises(
            "ambiguous with 10 queries and 7 keys",
            vea.problem,
            tensors { causal = true, kv_lens = { 10, 7 } }
        )
    end)

    it("names what is wrong", function()
        raises("v must be a tensor, not nil", vea.problem, { q = tensors().q, k = tensors().k })
        raises('did you mean "causal"', vea.problem, tensors { casual = true })
        raises('did you mean "bnhd"', vea.problem, tensors { layout = "bnhw" })
        raises("scale is -1, and must be finite and not negative", vea.problem, tensors { scale = -1 })
        raises("[2, 2, 9, 16]", vea.problem, tensors { v = vea.zeros { 2, 2, 9, 16 } })
        raises("i8", vea.problem, tensors { q = vea.zeros({ 2, 4, 10, 16 }, { dtype = "i8" }) })
        raises("one value for each batch entry", vea.problem, tensors { kv_lens = { 3 } })
        raises("kv_lens[1] is 11, and must be from 0 to", vea.problem, tensors { kv_lens = { 3, 11 } })
        local negative = vea.tensor({ -1, 2 }, { dtype = "i32" })
        raises("from 0 to the key length, 10", vea.problem, tensors { kv_lens = negative })
    end)

    it("checks its fields again at each use", function()
        local problem = vea.problem(tensors())
        problem.q:free()
        raises("freed", problem.exact, problem)
        problem.q = 5
        raises("q must be a tensor", problem.quantize, problem, "reference")
    end)

    it("makes changed copies", function()
        local problem = vea.problem(tensors { causal = true })
        local changed = problem:with { causal = false, scale = 2 }
        assert.same({ false, 2, "top_left" }, { changed.causal, changed.scale, problem.causal })
        assert.equal(problem.k, changed.k)
    end)
end)

describe("vea.inputs", function()
    local made
    before_each(function()
        made = vea.generate({ heads = 2, kv_len = 70, head_dim = 32 }):quantize("reference")
    end)

    it("runs tensors that are already quantized, with flat scales too", function()
        local inputs = vea.inputs {
            q = made.q,
            k = made.k,
            v = made.v,
            q_scale = made.q_scale:reshape { 8 },
            k_scale = made.k_scale:reshape { 4 },
            v_scale = made.v_scale,
        }
        assert.is_nil(inputs.problem)
        assert.same({ false, 1 / math.sqrt(32) }, { inputs.v_packed, inputs.scale })
        local on_cpu = { device = "cpu" }
        vea.expect(vea.run("reference", inputs, on_cpu).out, vea.run("reference", made, on_cpu).out)
    end)

    it("refuses scales that are negative or not finite", function()
        for _, name in ipairs { "q_scale", "k_scale", "v_scale" } do
            for _, value in ipairs { -1e-9, math.huge, 0 / 0 } do
                local scales = made[name]:clone()
                scales:set(0, 0, 1, value)
                raises(
                    name .. " must be finite and not negative, but its element 1",
                    made.with,
                    made,
                    { [name] = scales }
                )
            end
        end
        raises("lse_offset must be finite", made.with, made, { lse_offset = made.lse_offset / 0 })
    end)

    it("refuses wrong dtypes and shapes", function()
        raises("i8", made.with, made, { q = made.q:to("f32") })
        raises("v_scale", made.with, made, { v_scale = made.v_scale:slice(2, 0, 31) })
        raises("span must be an integer", made.with, made, { q_groups = { span = 0, ways = 1, run = 1 } })
    end)
end)

describe("vea.generate", function()
    local function shares_of_first_key(problem)
        local logits = (problem.q * problem.k:slice(2, 0, 1)):sum(3) * problem.scale
        return (logits - problem:exact({ device = "cpu" }).lse):exp()
    end

    it("has the stated sizes by default", function()
        assert.same(
            { batch = 1, heads = 1, kv_heads = 1, q_len = 128, kv_len = 192, head_dim = 128 },
            vea.generate().sizes
        )
        assert.equal(3, vea.generate({ heads = 3 }).sizes.kv_heads)
    end)

    it("gives the same bits on every machine", function()
        local digests = {}
        for _, kind in ipairs(generate.kinds) do
            local problem = vea.generate { kind = kind, seed = 11, q_len = 70, kv_len = 70, head_dim = 64 }
            digests[kind] = bits.digest(problem.q + problem.k * problem.v)
        end
        assert.same({
            flat = "c18e587e6b8c655d",
            normal = "d53f5679b529b8a1",
            outliers = "ce2d6c59ce12b1e0",
            peaked = "400eb68afffb6140",
            rising = "55f299d402006dba",
            sink = "b9e32c2a8394c17b",
        }, digests)
    end)

    it("gives other values for each seed and tensor, and the same ones in either layout", function()
        local problem = vea.generate { seed = 1, heads = 2, kv_len = 128 }
        for _, other in ipairs { problem.k, problem.v, vea.generate({ seed = 2, heads = 2 }).q } do
            assert.is_true(math.abs(vea.compare(problem.q, other).cosine) < 0.03)
        end
        vea.expect(vea.generate({ seed = 1, heads = 2, layout = "bnhd" }).q:transpose(1, 2), problem.q)
    end)

    it("gives each kind its trait", function()
        local flat = shares_of_first_key(vea.generate { kind = "flat" })
        vea.expect(flat * 192, 1, { max_abs = 0.1 })
        assert.is_true(shares_of_first_key(vea.generate { kind = "sink", kv_len = 4096 }):mean() > 0.6)

        local peaked = vea.generate { kind = "peaked" }
        assert.is_true(peaked:exact().out:abs():mean() > 4 * vea.generate():exact().out:abs():mean())

        local outliers = vea.generate { kind = "outliers" }
        for _, name in ipairs { "q", "k", "v" } do
            local by_channel = outliers[name]:abs():mean(2)
            assert.is_true(by_channel:max() > 6 * by_channel:min())
        end

        local rising = vea.generate({ kind = "rising", kv_len = 512 }):quantize("reference")
        local m = vea.run("reference", rising, { device = "cpu", capture = true }).checkpoints.m
        assert.is_true((m:slice(2, 1, 8) - m:slice(2, 0, 7)):mean() > 3)
    end)

    it("refuses bad options", function()
        raises('did you mean "outliers"', vea.generate, { kind = "outlier" })
        raises("q_len must be an integer from 1", vea.generate, { q_len = 0 })
        raises("memory", vea.generate, { heads = 2 ^ 20, q_len = 2 ^ 20 })
    end)
end)

describe("the CPU's long loops", function()
    it("stop when they are interrupted", function()
        local problem = vea.generate {}
        local inputs = problem:quantize("reference")
        finally(function()
            core.C.vea_set_interrupt(false)
        end)
        core.C.vea_set_interrupt(true)
        raises("interrupted", problem.exact, problem, { device = "cpu" })
        raises("interrupted", problem.quantize, problem, "reference")
        raises("interrupted", vea.run, "reference", inputs, { device = "cpu" })
    end)

    it("refuse settings that cannot be", function()
        raises('did you mean "avx512"', vea.cpu, { path = "avx-512" })
        raises("threads must be from 1 to 1024", vea.cpu, { threads = 5000 })
    end)
end)
