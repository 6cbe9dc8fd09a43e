local needs = require "tests.support.needs"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local shrink = require "vea.check.shrink"
local vea = require "vea"
local worker = require "vea.check.worker"

--- Checks "pipelined" on the CPU against the model of "reference", with a mock in the workers.
local function check_with(mock, groups, more, variant)
    local real = worker.program
    worker.program = { real[1], "-e", ('dofile("tests/check/mocks.lua").%s()'):format(mock) }
    local settings = { device = "cpu", model = "reference", groups = groups, timeout = 60 }
    settings.save = scratch.file("failure.safetensors")
    local ok, result =
        pcall(vea.check, variant or "pipelined", options.merge(settings, more or {}))
    worker.program = real
    return ok and result or error(result, 0)
end

local function verdicts(check)
    local list = {}
    for index, case in ipairs(check.cases) do
        list[index] = case.verdict
    end
    return table.concat(list, " ")
end

describe("vea.check on the CPU", function()
    it("passes a model, lists its known limits, and says that the kernel did not run", function()
        local check = vea.check("reference", { device = "cpu", timeout = 120, save = false })
        assert(check.ok, tostring(check))
        assert.equal(10, check.counts.limit)
        assert.equal(26, check.counts.unsupported)
        for _, words in ipairs { "fp16_overflow", "lost_probability", "The kernel itself did not run" } do
            assert.matches(words, tostring(check), 1, true)
        end
    end)

    it("compares values where the model has another arithmetic", function()
        local groups = { "shapes", "masks", "padding", "scales", "guards" }
        local check =
            vea.check("hopper", { device = "cpu", model = "reference", groups = groups, save = false })
        assert(check.ok, tostring(check))
        assert.matches("values were compared, not bits", tostring(check), 1, true)
    end)

    it("tries every field and option that a variant takes, and lists the others", function()
        local settings =
            { device = "cpu", groups = { "fields", "options", "crossed", "guards" }, save = false }
        local check, names = vea.check("hopper", settings), {}
        assert(check.ok, tostring(check))
        for index, case in ipairs(check.cases) do
            names[index] = case.name
        end
        local features = require("vea.attention.variants").find("hopper").features
        features.guard = nil -- the check is of one kernel, on inputs
        features.fast_cap = nil -- no option: it comes with `softcap`
        for feature in pairs(features) do
            assert.matches(" " .. feature:gsub("cu_seqlens", "packed"), table.concat(names, "\n"), 1, true)
        end
        settings.groups = { "fields", "heads" }
        check = vea.check("reference", settings)
        assert.equal(6, #check.cases)
        assert.matches(
            "It does not take balance, bias, block_mask, cu_seqlens, mask,",
            tostring(check),
            1,
            true
        )
    end)

    it("shrinks a failure to the field and the option that it needs", function()
        local check = check_with(
            "wrong_with_window_and_splits",
            { "crossed" },
            { model = "hopper", seed = 0 },
            "hopper"
        )
        assert.matches("^1 x 1, head size 1, window [-%d]+ [-%d]+, splits = %w+$", check.failure.name)
        assert.equal("with `window`", check.failure.when)
        assert.is_not_nil(vea.load_run(check.failure.path).window)
    end)

    it("checks a recipe, and a variant with no model, by the spread of its error", function()
        local settings =
            { device = "cpu", model = false, groups = { "precision", "relations" }, save = false }
        assert.is_true(vea.check("hopper", settings).ok)
        settings.bits = 16
        assert.matches("16 bits allow 0.02", vea.check("hopper", settings).failure.message, 1, true)
        local result = program.lua [[
            local recipe = vea.recipe { q = "int8", k = "int8", p = "e4m3", v = "e4m3" }
            print(vea.check(recipe, { groups = { "precision", "fields" }, save = false }))]]
        assert.matches("passed, 29 cases", result.stdout, 1, true)
    end)

    it("holds a recipe to its own bits", function()
        local result = program.run { "check", "kivi2", "--groups", "precision,heads", "--save", "false" }
        assert.equal(0, result.status, result.stdout)
        assert.matches("Held to 2 bits", result.stdout, 1, true)
    end)

    it("names the first wrong checkpoint, shrinks the shape, and saves a run that shows it", function()
        local check = check_with("wrong_ro", { "heads" })
        local failure = check.failure
        assert.equal("wrong wrong wrong passed wrong passed", verdicts(check))
        assert.is_false(check.ok)
        assert.equal("17 x 65, head size 1", failure.name)
        assert.matches("first wrong checkpoint: ro", tostring(check), 1, true)
        local saved = vea.load_run(failure.path)
        local divergence = vea.first_divergence(
            saved,
            vea.run("reference", saved.inputs, { device = "cpu", capture = true })
        )
        assert.same({ "ro", 1, 16 }, { divergence.checkpoint, divergence.tile, divergence.row })
    end)

    it("says when a failure happens", function()
        local failure = check_with("wrong_in_later_ragged_heads", { "heads" }).failure
        assert.equal("from the second KV head on, when the keys are not a multiple of 64", failure.when)
        assert.equal("1 x 1, head size 1, 2 heads on 2", failure.name)
    end)

    it("leaves out the checkpoints that a kernel does not record", function()
        local check = check_with("records_only_m", { "heads" })
        assert(check.ok, tostring(check))
        assert.same({ "m" }, check.cases[1].recorded)
    end)

    it("holds a kernel with no model to FP64", function()
        local check = check_with("shrinks_the_output", { "heads" }, { model = false, save = false })
        assert.matches("a gain", check.failure.cause)
        assert.is_nil(check.failure.path)
    end)

    it("catches results that change from run to run", function()
        local check = check_with("drifts", { "repeat" })
        assert.matches("run 2 of the same inputs", check.failure.message, 1, true)
    end)

    it("catches stores outside out and lse", function()
        local before, past =
            check_with("writes_before_out", { "guards" }), check_with("writes_past_lse", { "guards" })
        assert.equal(5, before.counts.wrong)
        assert.matches(
            "outside out, the first at batch 0, head 0, row -1, channel 0",
            before.failure.message,
            1,
            true
        )
        assert.equal(4, past.counts.wrong)
        assert.matches("outside lse, the first at element 1 of 1", past.failure.message, 1, true)
    end)

    it("goes on after a worker dies, and saves the inputs that killed it", function()
        local check = check_with("dies_on_groups_of_heads", { "heads" })
        assert.equal("passed fault passed passed passed passed", verdicts(check))
        assert.equal("its process ended with signal 9: last words", check.cases[2].message)
        assert.same({ 2, 1 }, { check.failure.shape.heads, check.failure.shape.q_len })
        assert.equal(2, vea.load_run(check.failure.path).inputs.sizes.heads)
        assert.matches("with the model's output", tostring(check), 1, true)
    end)

    it("starts a new worker when a fault leaves the device useless", function()
        local check = check_with("poisons_the_device", { "heads" }, { save = false })
        assert.equal("fault passed passed passed passed passed", verdicts(check))
        assert.equal("an illegal memory access", check.cases[1].message)
    end)

    it("goes on to the next group after a hang", function()
        needs.plain_build()
        local check = check_with("hangs_on_three_heads", { "heads", "padding" }, { timeout = 2 })
        assert.equal("hang" .. (" not run"):rep(5) .. (" passed"):rep(6), verdicts(check))
        assert.equal("hang", check.failure.verdict)
    end)

    it("leaves a group after two faults, for the next", function()
        local check = check_with("always_dies", { "heads", "padding" })
        assert.equal(("fault fault" .. (" not run"):rep(4)):rep(2, " "), verdicts(check))
        assert.equal("1 x 1, head size 1", check.failure.name)
    end)

    it("says before the work that a failure could not be saved", function()
        local save = scratch.folder() .. "/no/such.safetensors"
        raises("there is no folder", check_with, "wrong_ro", { "heads" }, { save = save })
    end)

    it("refuses what it cannot do", function()
        raises("no driver", check_with, "cannot_start", { "heads" })
        raises("did you mean 'hopper'", vea.check, "hoper")
        raises("unknown variant", vea.check, "hopper", { model = "other" })
        raises('did you mean "masks"', vea.check, "hopper", { groups = { "mask" } })
        raises("groups is empty", vea.check, "hopper", { groups = {} })
        raises("must end in .safetensors", vea.check, "hopper", { save = "x.npz" })
    end)

    it("is a command", function()
        local folder = scratch.folder()
        local words = { "check", "reference", "hopper", "--device", "cpu", "--groups", "heads,padding" }
        local result = program.run(words, { folder = folder })
        assert.equal(0, result.status, result.stderr)
        assert.matches("check of hopper on the CPU model: passed, 12 cases", result.stdout, 1, true)
        assert.is_false(paths.exists(folder .. "/hopper-failure.safetensors"))
    end)
end)

describe("shrinking", function()
    it("keeps what a failure needs, and nothing else", function()
        local shape = { batch = 3, heads = 6, kv_heads = 2, q_len = 300, kv_len = 270, head_dim = 128 }
        shape.layout, shape.causal, shape.kv_lens = "bnhd", "top_left", { 270, 0, 131 }
        local smallest = shrink.smallest(shape, function(candidate)
            vea.generate(candidate)
            return candidate.causal
                and candidate.kv_lens
                and math.min(unpack(candidate.kv_lens)) == 0
                and candidate.q_len > 128
        end)
        local wanted = { batch = 1, heads = 1, kv_heads = 1, q_len = 129, kv_len = 1, head_dim = 1 }
        wanted.layout, wanted.causal, wanted.kv_lens = "bhnd", "top_left", { 0 }
        assert.same(wanted, smallest)
    end)
end)
