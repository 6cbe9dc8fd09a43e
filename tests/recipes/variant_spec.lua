local files = require "vea.base.files"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local support = require "tests.recipes.support"
local vea = require "vea"

local FP4 = { base = "nvfp4", smooth_q = true, smooth_k = true }

local function small()
    return vea.generate { heads = 2, q_len = 48, kv_len = 200, head_dim = 32, causal = "bottom_right" }
end

describe("vea.recipe", function()
    teardown(support.forget_recipes)

    it("names equal fields alike, and copies them", function()
        local fields = { q = { format = "int4", block = { 1, 0 } }, tile_keys = 128, rotate = false }
        local name = vea.recipe(fields)
        assert.equal(name, vea.recipe { q = { format = "int4", block = { 1, 0 } } })
        fields.q.block[1] = 4
        assert.not_equal(name, vea.recipe(fields))
        assert.same({ q = { format = "int4", block = { 1, 0 } } }, vea.describe_recipe(name).fields)
        assert.same({ q = 5, k = 64, p = 64, v = 64 }, vea.describe_recipe(name, { head_dim = 32 }).bits)
        local source = tostring(vea.describe_recipe("sage2_int4")):match("vea%.recipe (.*)")
        assert.equal(
            vea.recipe { base = "sage2_int4" },
            vea.recipe(assert(loadstring("return " .. source))())
        )
    end)

    it("replaces a recipe of the same name, whose runs keep their own arithmetic", function()
        local run = support.run({ name = "mine", v = "int4" }, small())
        assert.equal("mine", vea.recipe { name = "mine", q = "int4" })
        assert.equal("v", run:error_budget().largest)
        assert.equal("q", vea.attention(small(), { variant = "mine" }):error_budget().largest)
        local ready = vea.describe_recipe(vea.recipes.nvfp4).fields
        vea.recipe { name = "nvfp4", q = "int8" }
        assert.same(ready, vea.describe_recipe(vea.recipes.nvfp4).fields)
        support.forget_recipes()
    end)

    it("lists a ready one among the variants only once it is used", function()
        local before = #vea.variants()
        assert.equal("recipes.fa4", vea.recipes.fa4)
        assert.equal(before, #vea.variants())
        assert.equal(vea.recipes.fa4, vea.attention(small(), { variant = "fa4", device = "cpu" }).variant)
        assert.equal(before + 1, #vea.variants())
    end)

    it("takes the quantizer's options where they have a meaning", function()
        local problem, int8 = small(), { format = "int8", block = { 1, 0 } }
        local run = support.run(
            { q = int8, v = "e4m3", smooth_k = true },
            problem,
            { q_clip = 0.5, v_range = 2, smooth_k = false, rotate = true }
        )
        local same = {
            q = { format = "int8", block = { 1, 0 }, range = 254 },
            v = { format = "e4m3", range = 2 },
            rotate = true,
        }
        vea.expect(run.out, support.run(same, problem).out)
        raises('unknown option "k_clip"', support.run, { k = "bf16" }, problem, { k_clip = 2 })
        raises("does not take splits", support.run, {}, problem, { splits = 2 })
        raises(
            "out_dtype is f16, but the recipe's output is bf16",
            support.run,
            { output = "bf16" },
            problem,
            { out_dtype = "f16" }
        )
    end)

    it("refuses wrong fields with one clear error", function()
        for message, fields in pairs {
            ['vea.recipe: v: unknown format "fp4"'] = { v = "fp4" },
            ["vea.recipe: k: block must be two integers"] = { k = { format = "int4", block = { 1, 1, 16 } } },
            ['unknown field "smoth_k"; did you mean "smooth_k"?'] = { smoth_k = true },
            ["step must be from 1 to the tile's 32 keys"] = {
                tile_keys = 32,
                accumulate = { format = "f16", step = 64 },
            },
            ["flush = 48 must be a multiple of the step, 32"] = {
                accumulate = { format = "f16", flush = 48 },
            },
            ["accumulate takes a format with no scale"] = { accumulate = "nvfp4" },
            ["output must be a format, a codebook or a table of fields, not a function"] = { output = print },
            ["a multiple of 16, not 24"] = { smooth_q = 24 },
            ["or from 1 to 32 finite coefficients"] = { exp = {} },
            ["value of 2^0, must be positive"] = { exp = { 0, 1 } },
            ["tile_keys must be an integer from 1 to 65536"] = { tile_keys = 0 },
            ['exact: unknown field "last"'] = { exact = { last = 1 } },
            ["with recent none would ever be rounded"] = { k = "int4", exact = { recent = 8 } },
            ["before_rope: dims must be even, not 3"] = { before_rope = { dims = 3 } },
            ["skip: threshold must be a number from 0 to 1, not 2"] = { skip = { threshold = 2 } },
            ["not a table that mixes names with a list"] = { k = { "int4", block = { 1, 0 } } },
            ["need blocks within a row"] = { p = "nf4" },
            ["the name 'hopper' is taken"] = { name = "hopper" },
            ['does not start with "recipes."'] = { name = "recipes.sage3" },
            ["'hopper' is not a recipe; vea.recipes.hopper imitates it"] = { base = "hopper" },
        } do
            assert.not_matches("\n", raises(message, vea.recipe, fields))
        end
        raises("did you mean 'sage2_int4'?", vea.attention, small(), { variant = "sage2-int4" })
    end)
end)

describe("a recipe with Lua functions", function()
    teardown(support.forget_recipes)

    local function rounding_to(rounding)
        return function(tensor)
            return tensor:fake_quantize(rounding)
        end
    end

    it("gives what the same roundings give", function()
        local problem, p = small():with { kv_lens = { 170 } }, { format = "nvfp4", outer = { 1, 0 } }
        local v = { format = "int4", block = { 0, 1 } }
        local shared =
            vea.recipe { smooth_q = true, smooth_k = true, smooth_v = true, rotate = true, tile_keys = 48 }
        local functions = {
            base = shared,
            q = rounding_to "mxfp4",
            k = rounding_to "nvfp4",
            p = rounding_to(p),
            v = rounding_to(v),
        }
        local run = support.run(functions, problem, { device = "auto" })
        local want = support.run({ base = shared, q = "mxfp4", k = "nvfp4", p = p, v = v }, problem)
        vea.expect(run.out, want.out)
        assert.equal(want:error_budget().p.rel_l1, run:error_budget().p.rel_l1)
    end)

    it("gets one clear error for a wrong result, and passes its own errors on", function()
        local function first_row(tensor)
            return tensor[0]
        end
        local message = "function for %s must return a tensor of the shape that it is given, %s"
        raises(
            message:format("k", "[1, 2, 200, 32], not [2, 200, 32]"),
            support.run,
            { k = first_row },
            small()
        )
        raises(message:format("p", "[16, 128], not [128]"), support.run, { p = first_row }, small())
        raises("not nil", support.run, { v = function() end }, small())
        local threads = vea.cpu().threads
        raises("my own", support.run, {
            p = function()
                error("my own")
            end,
        }, small())
        assert.equal(threads, vea.cpu().threads)
    end)

    it("says that it can go neither to a GPU nor through a file", function()
        local fields, path = { name = "own", p = rounding_to "e4m3" }, scratch.file("run.safetensors")
        raises(
            "the recipe's p is a Lua function, which runs on the CPU only",
            support.run,
            fields,
            small(),
            { device = "cuda" }
        )
        assert.is_nil(vea.describe_recipe("own").python)
        support.run(fields, small()):save(path)
        assert.is_nil(vea.replay(path).divergence)
        local result = program.run { "replay", path }
        assert.equal(1, result.status)
        assert.matches(
            "the p of this run's recipe was a Lua function, which a file cannot hold",
            result.stderr
        )
    end)
end)

describe("the run of a recipe", function()
    teardown(support.forget_recipes)

    it("has a budget in which each rounding shows in its own stage alone", function()
        local stages =
            { q = "int4", k = "int4", p = "e2m1", v = "int4", accumulate = "e5m2", output = "e4m3" }
        for stage, format in pairs(stages) do
            local budget = support.run({ [stage] = format, smooth_k = true }, small()):error_budget()
            assert.equal(stage, budget.largest)
            assert.near(budget.total.rel_l1, budget[stage].rel_l1, 1e-12)
            for other in pairs(stages) do
                assert.is_true(other == stage or budget[other].rel_l1 == 0, other)
            end
        end
        assert.equal("p", support.run({ exp = "linear" }, small()):error_budget().largest)
    end)

    it("is diagnosed, with a remedy that was tried", function()
        local problem = small()
        local fields = { q = "int8", k = "int8" }
        assert.same({}, { unpack(support.run(fields, problem):diagnose()) })
        local finding = support.run(fields, problem:with { k = problem.k + 200 }):diagnose()[1]
        assert.equal("k", finding.stage)
        assert.matches("smooth_k = true", finding.remedy)
    end)

    it("is traced tile by tile, beside FP64", function()
        local run = support.run({ v = "e4m3", smooth_v = true, smooth_k = true, tile_keys = 64 }, small())
        local trace = run:trace { head = 1, row = 47, channel = 3 }
        assert.equal(4, #trace.tiles)
        assert.near(run.out[{ 0, 1, 47, 3 }], trace.tiles[4].out, 1e-12)
        for _, tile in ipairs(trace.tiles) do
            assert.near(tile.exact.m, tile.m, 1e-9)
            assert.near(tile.exact.out, tile.out, 0.05)
        end
    end)

    it("first diverges from another in the stage where they differ", function()
        local problem = small()
        local function captured(fields)
            return support.run(fields, problem, { capture = true })
        end
        assert.is_nil(vea.first_divergence(captured(FP4), captured(FP4)))
        assert.equal(
            "p",
            vea.first_divergence(captured { base = "fa3" }, captured { base = "fa3", p = "e5m2" }).checkpoint
        )
        local kernel = vea.attention(problem, { variant = "hopper", device = "cpu", capture = true })
        assert.is_nil(vea.first_divergence(kernel, captured { base = vea.recipes.hopper }))
        local logits = captured({}):logits()
        vea.expect(
            logits[{ 0, 0, 0, 47 }],
            problem.k[0][0]:matmul(problem.q[{ 0, 0, 47 }])[{ { 0, 128 } }] * problem.scale,
            { max_abs = 1e-5 }
        )
    end)

    it("is saved with its recipe, and replays in a process that never defined it", function()
        local path, problem = scratch.file("run.safetensors"), small():with { window = { 50, 0 } }
        local fields =
            { name = "kept", base = "sage2_int4", p = { format = "e4m3", rounding = "stochastic", seed = 2 } }
        local run = support.run(fields, problem, { capture = true, k_clip = 0.9 }):save(path)
        local result = program.run { "replay", path, "--device", "cpu" }
        assert.equal(0, result.status, result.stderr .. result.stdout)
        vea.recipe { name = "kept", q = "int8" }
        vea.expect(vea.replay(path, { device = "cpu" }).out, run.out)
        assert.same({ q = { format = "int8" } }, vea.describe_recipe("kept").fields)
    end)

    it("is judged by vea report", function()
        local folder, problem = scratch.folder(), small()
        vea.save(
            folder .. "/qkv.safetensors",
            { q = problem.q, k = problem.k, v = problem.v },
            { metadata = { layout = "bhnd" } }
        )
        local result = program.run(
            { "report", "qkv.safetensors", "--variant", "sage2_int8", "-o", "page.html" },
            { folder = folder }
        )
        assert.equal(0, result.status, result.stderr)
        assert.matches("sage2_int8", result.stdout)
        assert.matches("Q in int8", files.read(folder .. "/page.html"))
        local report = vea.report(folder .. "/qkv.safetensors", { variant = vea.recipe(FP4) })
        assert.is_false(report.layers[1].safe)
    end)
end)
