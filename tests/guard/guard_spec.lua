local bits = require "tests.support.bits"
local cases = require "tests.guard.cases"
local devices = require "tests.support.devices"
local draws = require "tests.support.draws"
local options = require "vea.base.options"
local raises = require "tests.support.raises"
local stream = require "tests.support.stream"
local vea = require "vea"

local function share_of(run)
    local shares = run.precision
    assert.near(1, shares.int8 + shares.qk16 + shares.full, 1e-12)
    return shares
end

for _, variant in ipairs { "hopper", "hopper_qk16" } do
    describe("with its defaults, " .. variant, function()
        for _, case in ipairs(cases.list) do
            devices.on_both(it, "is right for " .. case.name, variant, function(device)
                local settings = options.merge(case.options or {}, { variant = variant, device = device })
                assert.is_true(cases.is_right(case, vea.attention(case.problem, settings).out))
            end)
        end

        devices.on_both(it, "keeps a NaN from the rows that do not see it", variant, function(device)
            for _, name in ipairs { "k", "v" } do
                local problem = vea.generate { q_len = 256, kv_len = 256, head_dim = 64, causal = true }
                local truth = problem:exact().out
                problem[name]:select(2, 255):fill(0 / 0)
                local out = stream.attend(variant, problem:to(device), {}):to("cpu")
                vea.expect(out:slice(2, 0, 255), truth:slice(2, 0, 255), { rel_l1 = 0.07 })
                assert.equal(64, out:select(2, 255):statistics().nans)
            end
        end)

        it("has every head of the recorded models within 0.045", function()
            for _, name in ipairs { "smollm2-135m", "pythia-160m" } do
                for _, layer in ipairs(vea.load_problems("experiments/data/" .. name .. ".safetensors")) do
                    local out, truth =
                        vea.attention(layer.problem, { variant = variant }).out, layer.problem:exact().out
                    for head = 0, layer.problem.sizes.heads - 1 do
                        vea.expect(out:select(1, head), truth:select(1, head), { rel_l1 = 0.045 })
                    end
                end
            end
        end)
    end)
end

describe("the guard", function()
    it("is what puts those cases right", function()
        local wrong = 0
        for _, case in ipairs(cases.list) do
            local run = vea.attention(case.problem, options.merge(case.options or {}, { guard = false }))
            wrong = wrong + (cases.is_right(case, run.out) and 0 or 1)
        end
        assert.is_true(wrong >= #cases.list - 1, wrong)
    end)

    it("leaves N(0,1) in INT8, with the bits that it has without the guard", function()
        for _, head_dim in ipairs { 32, 64, 128, 256 } do
            local problem = vea.generate {
                heads = 2,
                q_len = 512,
                kv_len = 512,
                head_dim = head_dim,
                causal = head_dim > 64,
            }
            local run = vea.attention(problem)
            assert.same({ int8 = 1, qk16 = 0, full = 0 }, share_of(run))
            bits.expect_same(run.out, vea.attention(problem, { guard = false }).out, "out")
        end
    end)

    it("does not run on inputs, or for a variant that lacks it", function()
        local problem = cases.mixed()
        local run = vea.run("hopper", problem:quantize())
        assert.same({ 1, false, {} }, { share_of(run).int8, run.options.guard, { unpack(run:promoted()) } })
        assert.equal(1, share_of(vea.attention(problem, { variant = "hopper_qk16", guard = false })).qk16)
        raises("does not take guard", vea.attention, problem, { variant = "pipelined", guard = true })
    end)

    it("gives each row the bits of a run without it, and says which and why", function()
        local problem = cases.mixed()
        local run, found = vea.attention(problem), {}
        for index, part in ipairs(run:promoted()) do
            found[index] = { part.head, part.rows, part.precision, part.reason }
        end
        assert.same(
            { { 0, { 64, 128 }, "qk16", "large_logits" }, { 1, { 0, 128 }, "full", "small_result" } },
            found
        )
        assert.is_true(share_of(run).int8 > 0.7 and run.precision.qk16 > 0 and run.precision.full > 0)
        assert.matches("precision: .*INT8, .*16%-bit Q and K, .*FP32", tostring(run))
        for variant, rows in pairs { hopper = { 128, 256 }, hopper_qk16 = { 64, 128 } } do
            local alone = vea.attention(problem, { variant = variant, guard = false, splits = 1 })
            bits.expect_same(run.out[{ 0, 0, rows }], alone.out[{ 0, 0, rows }], variant)
        end
        local first_rows = { 0, 1, { 0, 128 } }
        local wide = vea.attention(problem, { out_dtype = "f32" }).out
        vea.expect(wide[first_rows], problem:exact().out[first_rows], { rel_l1 = 1e-5 })
    end)

    it("decides for whole blocks, whatever rows are asked for", function()
        local problem = cases.mixed()
        local whole = vea.attention(problem)
        for _, rows in ipairs { { 64, 65 }, { 120, 140 } } do
            local part = vea.attention(problem, { only = { head = 0, rows = rows } })
            bits.expect_same(part.out[0][0], whole.out[{ 0, 0, rows }], "out")
            bits.expect_same(part.reasons[0][0], whole.reasons[{ 0, 0, rows }], "reasons")
        end
    end)

    it("gives a short last block the last resort if the one before it has that", function()
        local problem = vea.generate { q_len = 131, kv_len = 256, head_dim = 64, dtype = "bf16" }
        assert.equal(1, vea.attention(problem).precision.int8)
        problem.q:slice(2, 64, 128):copy(problem.q:slice(2, 64, 65) * 1)
        local whole, last = vea.attention(problem), vea.attention(problem, { only = { rows = { 129, 131 } } })
        assert.same({ 64, 131 }, whole:promoted()[1].rows)
        bits.expect_same(last.out, whole.out:slice(2, 129), "out")
        bits.expect_same(last.reasons, whole.reasons:slice(2, 129), "reasons")
    end)

    it("gives a sequence the same bits alone, in a batch and packed", function()
        local problem, other = cases.mixed(), cases.mixed()
        local alone, fields = vea.attention(problem).out, {}
        local function joined(dim, more)
            for _, name in ipairs { "q", "k", "v" } do
                fields[name] = vea.cat({ (other[name] * 50):to(other[name].dtype), problem[name] }, dim)
            end
            return vea.attention(problem:with(options.merge(fields, more)), { splits = 1 }).out
        end
        bits.expect_same(
            joined(0, { kv_lens = { 100, 256 }, causal = "top_left" }):slice(0, 1),
            alone,
            "in a batch"
        )
        local offsets = { 0, 256, 512 }
        bits.expect_same(
            joined(2, { cu_seqlens_q = offsets, cu_seqlens_k = offsets }):slice(2, 256),
            alone,
            "packed"
        )
    end)

    it("gives the same bits on a stream, from kept K and V, and on each vector path", function()
        for seed = 1, 16 do
            local draw = draws.new(seed)
            local given = draws.pattern_options(draw, { q_len = 200, kv_len = 300, head_dim = 64 })
            given.dtype = draw { "f32", "bf16" }
            local problem = vea.generate(given)
            for _, name in ipairs { "q", "v" } do
                local from = draw(0, problem[name].shape[3] - 1)
                problem[name]:slice(2, from):copy(problem[name]:slice(2, from) * draw { 1, 30, 1e5 })
            end
            local run = vea.attention(problem, { device = "cpu", splits = seed % 3 + 1 })
            local function on_stream()
                return { stream.attend("hopper", problem, { lse = true, splits = seed % 3 + 1 }) }
            end
            local out, lse = unpack(devices.with_cpu({ path = seed % 4 == 0 and "plain" or nil }, on_stream))
            bits.expect_same(out, run.out, "out")
            bits.expect_same(lse, run.lse, "lse")
        end
        local problem = cases.mixed():with { causal = false }
        bits.expect_same(
            stream.attend("hopper", problem, { keeps_kv = true }),
            vea.attention(problem).out,
            "kept"
        )
    end)
end)
