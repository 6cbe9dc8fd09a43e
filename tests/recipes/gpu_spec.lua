local core = require "vea.base.core"
local draws = require "tests.support.draws"
local json = require "vea.base.json"
local merge = require("vea.base.options").merge
local needs = require "tests.support.needs"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local search = require "vea.compare.search"
local support = require "tests.recipes.support"
local vea = require "vea"

--- Fails unless the two lie within FP64's own error, and have their NaNs and infinities in the same places.
local function expect_close(got, want, label)
    got, want = got:to("cpu"):to("f64"), want:to("f64")
    local statistics = want:statistics()
    local largest = statistics.max == statistics.max and math.max(statistics.max, -statistics.min) or 0
    local count, at = search.differences(got, want, vea.tensor(1e-9 * largest):expand(want.shape))
    if count > 0 then
        error(
            ("%s: %d differ, first at %s: %.17g for %.17g"):format(
                label,
                count,
                json.encode(at),
                got[at],
                want[at]
            )
        )
    end
end

local function expect_agreement(fields, problem, given, label)
    local on_cpu = support.run(fields, problem, given)
    local on_gpu = support.run(fields, problem:to("cuda"), merge(given, { device = "cuda" }))
    label = ("%s\n%s\n%s\n"):format(label, vea.describe_recipe(on_cpu.variant), problem)
    assert.same({ "cuda", "cuda", on_cpu.out.dtype }, { on_gpu.device, on_gpu.out.device, on_gpu.out.dtype })
    for _, name in
        ipairs(given.capture and { "qk", "m", "rescale", "d", "p", "pv", "ro", "reciprocal" } or {})
    do
        expect_close(on_gpu.checkpoints[name], on_cpu.checkpoints[name], label .. name)
    end
    expect_close(on_gpu.out, on_cpu.out, label .. "out")
    expect_close(on_gpu.lse, on_cpu.lse, label .. "lse")
    assert.equal(on_cpu.skipped, on_gpu.skipped, label)
    if not (problem.softcap or problem.sinks) then
        assert.equal(0, (search.differences(on_gpu.out:to("cpu"), on_cpu.out)), label .. "the bits of out")
    end
end

describe("a recipe on the GPU #gpu", function()
    teardown(support.forget_recipes)

    it("agrees with the CPU, for random recipes and problems", function()
        needs.gpu(vea.recipe {})
        for seed = 1, 200 do
            local draw = draws.new(seed)
            local problem =
                vea.generate(draws.pattern_options(draw, { q_len = 150, kv_len = 300, head_dim = 140 }))
            local from = draw(0, problem.sizes.q_len - 1)
            local only = draw(0, 2) == 0
                and {
                    head = draw(0, problem.sizes.heads - 1),
                    rows = { from, draw(from + 1, problem.sizes.q_len) },
                }
            expect_agreement(
                support.draw_fields(draw),
                problem,
                { only = only or nil, capture = draw(0, 2) == 0 },
                "seed " .. seed
            )
        end
    end)

    for tag, sizes in pairs {
        caches = { seeds = 200, q_len = 100, kv_len = 300, head_dim = 70 },
        slabs = { seeds = 30, q_len = 20, kv_len = 5000, head_dim = 20 },
        small = { seeds = 16, q_len = 20, kv_len = 150, head_dim = 12 },
    } do
        it("agrees with it for random recipes of caches #" .. tag, function()
            needs.gpu(vea.recipe {})
            for seed = 1, sizes.seeds do
                local draw = draws.new(seed)
                local problem = vea.generate(draws.pattern_options(draw, sizes))
                local fields = support.draw_cache_fields(draw, problem.sizes.head_dim)
                expect_agreement(fields, problem, { capture = draw(0, 2) == 0 }, "seed " .. seed)
            end
        end)
    end

    it("agrees with it for each ready recipe, the largest tile and more heads than a batch holds", function()
        needs.gpu(vea.recipe {})
        local layer = vea.load_problems("experiments/data/smollm2-135m.safetensors")[2].problem
        for name in pairs(vea.recipes) do
            expect_agreement({ base = vea.recipes[name] }, layer, { only = { head = 4 } }, name)
        end
        expect_agreement(
            { base = "sage3", tile_keys = 1024 },
            vea.generate { q_len = 20, kv_len = 2100 },
            {},
            "tile"
        )
        expect_agreement(
            { base = "sage3" },
            vea.generate { batch = 200, heads = 3, q_len = 3, kv_len = 9, head_dim = 16 },
            {},
            "heads"
        )
    end)

    -- The GPU holds about 2,048 keys at a time.
    it("agrees with it across slabs of keys, for random recipes and problems #slabs", function()
        needs.gpu(vea.recipe {})
        for seed = 1, 60 do
            local draw = draws.new(seed)
            local given = draws.pattern_options(draw, { q_len = 20, kv_len = 7000, head_dim = 20 })
            local options = { capture = draw(0, 2) == 0 }
            expect_agreement(support.draw_fields(draw), vea.generate(given), options, "seed " .. seed)
        end
    end)

    it("agrees with it where blocks, sums and sequences end at a slab or span two #slabs #small", function()
        needs.gpu(vea.recipe {})
        local spanning = { format = "int4", block = { 24, 4 }, interleave = { 4, 2 } }
        local recipes = {
            { base = "sage3", smooth_q = 16 },
            { k = spanning, v = spanning, balance = true, rotate = true, smooth_v = true, output = "bf16" },
            { p = { format = "e4m3", block = { 4, 0 } }, v = "mxfp4", smooth_k = true, maximum = "tile" },
            { base = "nvfp4", tile_keys = 45, accumulate = { format = "f16", step = 16, flush = 1600 } },
        }
        for index, fields in ipairs(recipes) do
            local problem = vea.generate {
                kind = "outliers",
                batch = 3,
                q_len = 19,
                kv_len = 4200,
                head_dim = 8,
                kv_lens = { 2048, 2049, 4200 },
                causal = "bottom_right",
                window = index % 2 == 0 and { 2100, 0 } or nil,
            }
            expect_agreement(fields, problem, { only = { rows = { 9, 19 } } }, "recipe " .. index)
        end
    end)

    it("needs no more memory for ten times the keys", function()
        needs.gpu(vea.recipe {})
        local fp4, bytes = { base = "nvfp4", smooth_q = true, smooth_k = true, rotate = true }, {}
        for index, keys in ipairs { 2048, 20480 } do
            local problem = vea.generate { heads = 2, q_len = 16, kv_len = keys, head_dim = 32 }
            support.run(fp4, problem, { device = "cuda" })
            bytes[index] = tonumber(core.C.vea_last_workspace_bytes())
        end
        assert.is_true(bytes[1] > 0)
        assert.equal(bytes[1], bytes[2])
    end)

    it("gives the CPU's bits, so that a saved run replays on either", function()
        needs.gpu(vea.recipe {})
        local problem = vea.generate { heads = 2, q_len = 100, kv_len = 300, causal = "bottom_right" }
        for _, name in ipairs { "sage3", "fa3", vea.recipes.hopper } do
            local on_gpu = vea.attention(problem, { variant = name, device = "cuda", capture = true })
            assert.is_nil(
                vea.first_divergence(
                    on_gpu,
                    vea.attention(problem, { variant = name, device = "cpu", capture = true })
                )
            )
        end
    end)

    it("refuses a NaN by its place, and leaves to the CPU what it cannot do", function()
        needs.gpu(vea.recipe {})
        local problem = vea.generate { q_len = 9, kv_len = 20, head_dim = 8 }
        local spoiled = problem:with { v = problem.v:clone():set(0, 0, 7, 5, 0 / 0) }
        raises(
            "v has a NaN or infinity at batch 0, head 0, row 7, channel 5",
            support.run,
            {},
            spoiled,
            { device = "cuda" }
        )
        raises("tile_keys may be up to 1024", support.run, { tile_keys = 2048 }, problem, { device = "cuda" })
        assert.equal("cpu", support.run({ tile_keys = 2048 }, problem, { device = "auto" }).device)
        assert.equal("cuda", support.run({}, problem, { device = "auto" }).device)
    end)

    it("runs from its PTX, as FP64 attention and the copies do", function()
        needs.gpu(vea.recipe {})
        if require("ffi").string(core.C.vea_built_gpus()) == "90a" then
            needs.skip("needs a build with PTX, as VEA_GPUS=all gives")
        end
        local result = program.lua(
            [[
            local problem = vea.generate { heads = 2, kv_len = 300, causal = "bottom_right", device = "cuda" }
            local recipe = vea.recipe { base = "sage2_int4", rotate = true, balance = true, output = "f32" }
            local outs, truths = {}, {}
            for _, device in ipairs { "cuda", "cpu" } do
                outs[device] = vea.attention(problem, { variant = recipe, device = device }).out
                truths[device] = problem:exact({ device = device }).out
            end
            vea.expect(outs.cuda, outs.cpu, { rel_l1 = 1e-9 })
            vea.expect(truths.cuda, truths.cpu, { rel_l1 = 1e-12 })
            vea.expect(problem.k:transpose(2, 3):contiguous(), problem.k:to("cpu"):transpose(2, 3))
        ]],
            { env = { CUDA_FORCE_PTX_JIT = "1" } }
        )
        assert.equal(0, result.status, result.stderr)
    end)
end)
