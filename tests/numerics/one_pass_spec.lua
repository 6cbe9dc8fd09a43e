local bits = require "tests.support.bits"
local options = require "vea.base.options"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local stream = require "tests.support.stream"
local vea = require "vea"

local function is_nan(x)
    return x ~= x
end

local function scale_keys(tensor, from, to, factor)
    local keys = tensor:slice(2, from, to)
    keys:copy(keys * factor)
end

for _, variant in ipairs { "hopper", "hopper_qk16" } do
    local function attend(problem, settings)
        local usual = { variant = variant, device = "cpu", one_pass = true, out_dtype = "f32" }
        return vea.attention(problem, options.merge(usual, settings or {}))
    end

    local function error_of(problem, settings)
        return vea.compare(attend(problem, settings).out, problem:exact().out).rel_l1
    end

    describe(variant .. " in one pass", function()
        it("adds under 5% to the mean error of real heads", function()
            for _, name in ipairs { "smollm2-135m", "pythia-160m" } do
                local totals = { [true] = 0, [false] = 0 }
                for _, layer in ipairs(vea.load_problems("experiments/data/" .. name .. ".safetensors")) do
                    local exact = layer.problem:exact().out
                    for one_pass, total in pairs(totals) do
                        -- The guard would give the two different rows in FP32.
                        local out = attend(layer.problem, { one_pass = one_pass, guard = false }).out
                        for head = 0, layer.problem.sizes.heads - 1 do
                            total = total + vea.compare(out:select(1, head), exact:select(1, head)).rel_l1
                        end
                        totals[one_pass] = total
                    end
                end
                assert.is_true(totals[true] < 1.05 * totals[false], name)
            end
        end)

        it("takes a bias out of K and V, however few keys are live", function()
            for _, live in ipairs { 1000, 30, 2 } do
                local mask = vea.zeros({ 1, 1, 1, 1000 }, { dtype = "u8" })
                mask:slice(3, 0, live - 1):fill(1)
                mask:set(0, 0, 0, 999, 1)
                local problem = vea.generate { kv_len = 1000, head_dim = 64, mask = mask }
                local biased = problem:with { k = problem.k + 300, v = problem.v + 300 }
                local out = attend(biased, { smooth_v = true }).out
                vea.expect(out - 300, problem:exact().out, { rel_l1 = 0.06 })
            end
        end)

        it("follows V wherever its size lies, also across tiles of zeros", function()
            local cases = { { 1e-20, 1e-20, 0, 1e-20 }, { 0, 1e-25, 1, 1e20 }, { 1e20, 0, 0, 1e-20 } }
            for splits = 1, 2 do
                for _, sizes in ipairs(cases) do
                    local problem = vea.generate { q_len = 64, kv_len = 512, head_dim = 32, dtype = "f32" }
                    for tile, size in ipairs(sizes) do
                        scale_keys(problem.v, 128 * (tile - 1), 128 * tile, size)
                    end
                    assert.is_true(error_of(problem, { splits = splits }) < 0.05)
                end
            end
        end)

        it("is not misled by a channel that is empty in most keys", function()
            local problem = vea.generate { kv_len = 700, head_dim = 32 }
            problem.v:select(3, 5):fill(0):set(0, 0, 333, 50)
            assert.is_true(error_of(problem) < 0.05)
        end)

        it("refuses a NaN in any key, and on a stream passes it to the rows that visit its tile", function()
            for _, case in ipairs { { "k", 0 / 0 }, { "k", 1 / 0 }, { "v", 0 / 0 }, { "v", -1 / 0 } } do
                local problem = vea.generate { q_len = 256, kv_len = 256, causal = true, dtype = "f32" }
                problem[case[1]]:set(0, 0, 131, 3, case[2])
                raises("at [0, 0, 131, 3]", problem.quantize, problem, variant, { one_pass = true })
                for splits = 1, 2 do
                    local call =
                        { quantizer = { one_pass = true, guard = false }, lse = true, splits = splits }
                    local out, lse = stream.attend(variant, problem, call)
                    assert.equal(out:numel() / 2, out:slice(2, 128, 256):statistics().nans)
                    assert.is_true(is_nan(lse:get(0, 0, 200)) and out:slice(2, 0, 128):abs():max() < 9)
                end
            end
        end)

        it("is saved whole, with the option on or off", function()
            local problem, path = vea.generate { kv_len = 300 }, scratch.file "run.safetensors"
            for _, one_pass in ipairs { true, false } do
                local run = attend(problem, { one_pass = one_pass }):save(path)
                local loaded = vea.load_run(path)
                assert.is_nil(vea.replay(path, { device = "cpu" }).divergence)
                bits.expect_same_inputs(problem:quantize(variant, loaded.options), run.inputs, "inputs")
            end
        end)

        it("gives inputs that stand for the problem, with one scale of V a tile", function()
            local problem = vea.generate { heads = 2, kv_len = 300 }
            scale_keys(problem.v, 128, 256, 100)
            local inputs = problem:quantize(variant, { one_pass = true })
            assert.same({ 1, 2, 3 }, inputs.v_tile_scale.shape)
            vea.expect(inputs:exact().out, problem:exact().out, { rel_l1 = 0.04 })
            local too_many = inputs:with { v_tile_scale = vea.zeros { 1, 2, 12 } }
            raises("one for each 128 keys", vea.run, variant, too_many)
        end)
    end)
end

describe("one_pass", function()
    it("samples K out of step with a period of 64 keys, as the rows of an image have", function()
        local problem = vea.generate { kv_len = 2048, head_dim = 16 }
        for key = 0, 2047 do
            problem.k:set(0, 0, key, 0, 100 * math.cos(2 * math.pi * key / 64))
        end
        local function step(one_pass)
            return problem:quantize("hopper", { one_pass = one_pass }).k_scale:max()
        end
        assert.is_true(step(true) < 1.1 * step(false))
    end)

    it("is the default of the Hopper variants, and the prototype's variants refuse it", function()
        local problem = vea.generate {}
        assert.is_true(problem:quantize("hopper_qk16").options.one_pass)
        assert.is_true(problem:quantize("hopper").options.one_pass)
        assert.is_nil(problem:quantize("hopper", { one_pass = false }).v_tile_scale)
        raises("does not take one_pass", problem.quantize, problem, "pipelined", { one_pass = true })
        local inputs = problem:quantize("pipelined")
        raises("does not take one_pass", vea.run, "pipelined", inputs:with { v_tile_scale = inputs.k_scale })
    end)
end)
