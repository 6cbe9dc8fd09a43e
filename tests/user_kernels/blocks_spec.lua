local draws = require "tests.support.draws"
local raises = require "tests.support.raises"
local vea = require "vea"

--- Another library's quantizer: the fields of its inputs, and the problem that they stand for.
local function quantized(problem, blocks)
    local given, values = { q_block = blocks.q, k_block = blocks.k, causal = problem.causal }, {}
    for name, rows in pairs(blocks) do
        local floats = problem[name]
        local scales = vea.zeros { floats.shape[1], floats.shape[2], math.ceil(floats.shape[3] / rows), 1 }
        given[name], values[name] = floats:to("i8"), floats:to("f64")
        for block = 0, scales.shape[3] - 1 do
            local from, to = block * rows, math.min((block + 1) * rows, floats.shape[3])
            local own = floats:slice(2, from, to)
            local scale = scales
                :slice(2, block, block + 1)
                :copy(own:abs():max(3, { keep = true }):max(2, { keep = true }) / 127)
            values[name]
                :slice(2, from, to)
                :copy(given[name]:slice(2, from, to):copy(own / scale):to("f64") * scale)
        end
        given[name .. "_scale"] = scales:select(3, 0)
    end
    given.v, given.v_scale = (problem.v * 64):to("e4m3"), vea.zeros({ 2, 2, 32 }):fill(1 / 64)
    values.v = given.v:to("f64") / 64
    return given, problem:with(values)
end

describe("inputs with scales in blocks of any size", function()
    local problem =
        vea.generate { batch = 2, heads = 4, kv_heads = 2, q_len = 70, kv_len = 300, head_dim = 32 }

    it("have the exact result of the values that they stand for", function()
        for _, blocks in ipairs { { q = 1, k = 1 }, { q = 24, k = 100 }, { q = 1000, k = 1000 } } do
            local given, values = quantized(problem, blocks)
            vea.expect(vea.inputs(given):exact().out, values:exact().out, { max_abs = 1e-12 })
            vea.expect(vea.inputs(given):exact().lse, values:exact().lse, { max_abs = 1e-12 })
        end
    end)

    it("have a budget that tells the tensors from the kernel", function()
        local given, values = quantized(problem, { q = 24, k = 100 })
        local inputs, out = vea.inputs(given), values:exact().out
        local budget = vea.error_budget(inputs, { problem = problem, out = out:to("bf16") })
        assert.equal("v", budget.largest)
        local alone = problem:with { q = problem.q:to("f64"), k = values.k, v = problem.v:to("f64") }
        assert.near(vea.compare(alone:exact().out, problem:exact().out).rel_l1, budget.k.rel_l1, 1e-9)
        assert.near(0.0014, budget.kernel.rel_l1, 0.0005)
        assert.matches(
            "kernel +0.2 +largest",
            tostring(vea.error_budget(inputs, { problem = problem, out = out * 1.2 }))
        )
        raises("needs the `problem`", vea.error_budget, inputs)
        raises(
            "differ in causal",
            vea.error_budget,
            inputs,
            { problem = problem:with { causal = "top_left" } }
        )
    end)

    it("run on a variant whose groups lie inside theirs", function()
        local inputs = vea.inputs((quantized(problem, { q = 24, k = 256 })))
        local run = vea.run("hopper", inputs, { device = "cpu" })
        vea.expect(run.out, inputs:exact().out, { rel_l1 = 0.04 })
        assert.near(0.025, run:error_budget().total.rel_l1, 0.015)
        raises(
            "do not suit 'hopper'",
            vea.run,
            "hopper",
            vea.inputs((quantized(problem, { q = 24, k = 100 })))
        )
    end)

    it("are refused with another count of scales", function()
        local given = quantized(problem, { q = 24, k = 100 })
        given.k_block = 64
        raises("k_scale must have 2 x 2 x 5 scales, not 12", vea.inputs, given)
    end)
end)

describe("inputs:exact", function()
    it("undoes every option of the quantizer, on any pattern", function()
        local draw = draws.new(14)
        for _ = 1, 20 do
            local problem =
                vea.generate(draws.pattern_options(draw, { q_len = 90, kv_len = 200, head_dim = 40 }))
            local variant = draw { "hopper", "hopper", "hopper_qk16" }
            local on = variant == "hopper" and draw { "smooth_q", "balance", "rotate" } or "smooth_v"
            local inputs = problem:quantize(variant, { [on] = true, smooth_v = true })
            local run, exact = vea.run(variant, inputs, { device = "cpu" }), inputs:exact { device = "cpu" }
            vea.expect(run.out, exact.out, { rel_l1 = 0.04 })
            vea.expect(run.lse, exact.lse, { max_abs = 0.07 })
        end
    end)
end)
