local bits = require "tests.support.bits"
local devices = require "tests.support.devices"
local draws = require "tests.support.draws"
local json = require "vea.base.json"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local FIXTURES = "tests/fixtures/runs"

local function saved(run)
    local path = scratch.file "run.safetensors"
    run:save(path)
    return path
end

local function small_run(variant)
    local problem = vea.generate { heads = 2, q_len = 20, kv_len = 140, head_dim = 16 }
    return vea.attention(problem, { variant = variant or "pipelined", device = "cpu", capture = true })
end

--- A saved run, after `change(record, tensors, metadata)`.
local function tampered(change)
    local path = saved(small_run())
    local tensors, metadata = vea.load(path)
    local record, before = json.decode(metadata.run), metadata.run
    change(record, tensors, metadata)
    metadata.run = metadata.run == before and json.encode(record) or metadata.run
    os.remove(path) -- the change may make it another kind of file
    vea.save(path, tensors, { metadata = metadata })
    return path
end

describe("a saved run", function()
    for _, variant in ipairs { "reference", "pipelined", "hopper" } do
        devices.on_both(
            it,
            "of " .. variant .. " comes back whole, and replays on the model",
            variant,
            function(device)
                for seed = 1, 6 do
                    local draw = draws.new(seed)
                    local problem = vea.generate(
                        draws.problem_options(draw, { q_len = 150, kv_len = 300, head_dim = 48 })
                    )
                    local rows = { draw(0, problem.sizes.q_len - 1), problem.sizes.q_len }
                    local run = vea.attention(problem, {
                        variant = variant,
                        device = device,
                        smooth_v = seed % 2 == 0,
                        only = seed % 3 == 0 and { rows = rows } or nil,
                        capture = seed > 1 and { head = 0, rows = rows },
                    })
                    local path = saved(run)
                    local loaded, again = vea.load_run(path), vea.replay(path, { device = "cpu" })
                    assert.same({ variant, device, "cpu" }, { loaded.variant, loaded.device, again.device })
                    assert.same(
                        { run.inputs.options, run.captured },
                        { again.inputs.options, again.captured }
                    )
                    assert.equal(run.inputs.scale, loaded.problem.scale)
                    bits.expect_same(loaded.problem.k, problem.k, "the problem's k")
                    bits.expect_same(again.out, run.out, "out")
                    assert.is_nil(again.divergence)
                    assert.is_nil(vea.first_divergence(run, loaded))
                    assert.is_nil(vea.first_divergence(run, (vea.load(path))))
                end
            end
        )
    end

    it("can be explained as the run itself can", function()
        local run = small_run()
        local loaded = vea.load_run(saved(run))
        assert.equal(tostring(run:error_budget()), tostring(loaded:error_budget()))
        assert.equal(tostring(run:trace()), tostring(loaded:trace()))
    end)

    it("may have no problem, and a scale that is not finite", function()
        local inputs = small_run().inputs:with {}
        inputs.v_scale:set(0, 1, 3, 0 / 0)
        local again = vea.replay(saved(vea.run("reference", inputs)))
        assert.is_nil(again.problem)
        assert.is_nil(again.divergence)
        assert.equal("nonfinite", again:diagnose()[1].code)
    end)

    it("names its format, version, GPU, compiler and vea", function()
        local _, metadata = vea.load(saved(small_run()))
        assert.same(
            { "vea-run", "1", "none (the CPU model)" },
            { metadata.format, metadata.version, metadata.gpu }
        )
        assert.matches("nvcc", metadata.compiler)
        assert.matches(vea.version, metadata.vea, 1, true)
    end)

    it("of a kernel that is not here replays on its arithmetic's model, and says so", function()
        local result = program.run {
            "replay",
            "--device",
            "cpu",
            tampered(function(record)
                record.variant, record.later_field = "theirs\27[2J", 1
            end),
        }
        assert.equal(0, result.status)
        assert.matches("is not here: using reference", result.stderr)
        assert.is_nil((result.stdout .. result.stderr):find "\27")
    end)

    it("gets the variant's default for an option that it lacks", function()
        local path = tampered(function(record)
            record.quantized.options.v_range = nil
        end)
        assert.equal(2.25, vea.load_run(path).inputs.options.v_range)
    end)

    it("needs a path that ends in .safetensors", function()
        raises(".safetensors", small_run().save, small_run(), scratch.file "run.npz")
    end)
end)

describe("a run recorded on a GPU", function()
    teardown(require("tests.recipes.support").forget_recipes)

    for name in pairs(require "tests.support.gpu_fixtures") do
        it("replays bit for bit on the model: " .. name, function()
            local path = FIXTURES .. "/" .. name
            local recorded = vea.load_run(path)
            assert.equal("cuda", recorded.device)
            assert.is_nil(vea.replay(path, { device = "cpu" }).divergence)
            if name:find "clocks" or name:find "packed" then
                assert.matches(recorded.gpu.name, tostring(recorded:timeline()), 1, true)
            end
        end)
    end
end)

describe("a file that is not a sound run", function()
    local function setting(...)
        local keys, value = { ... }, select(-1, ...)
        return function(record)
            for index = 1, #keys - 2 do
                record = record[keys[index]]
            end
            record[keys[#keys - 1]] = value
        end
    end
    local function replacing(name, tensor)
        return function(_, tensors)
            tensors[name] = tensor
        end
    end
    local function marked(key, value)
        return function(_, _, metadata)
            metadata[key] = value
        end
    end
    for text, change in pairs {
        ["is not a saved run"] = marked("format", "other"),
        ["get a newer vea"] = marked("version", "3"),
        ["with no `requires`"] = marked("version", "2"),
        ['requires "alibi"'] = marked("requires", "sinks,alibi"),
        ['the field "dilation"'] = setting("inputs", "dilation", 2),
        ['the option "dither"'] = setting("quantized", "options", "dither", true),
        ['the tensor "slopes"'] = replacing("slopes", vea.zeros { 2 }),
        ["not a JSON object"] = marked("run", "[[[["),
        ["no variant here has its arithmetic"] = setting("arithmetic", "future"),
        ["the GPU must be a table"] = setting("device", "cuda"),
        ["layout must be"] = setting("inputs", "layout", "dnhb"),
        ["rows must lie from 0 to 20"] = setting("captured", "rows", { 0, 2 ^ 30 }),
        ["block_rows must be"] = setting("geometry", "block_rows", 0),
        ["a clock role must be a string"] = setting("geometry", "clock_roles", { {} }),
        ["v_range must be"] = setting("quantized", "options", "v_range", "large"),
        ["out is missing"] = replacing("out", nil),
        ["ro is f32 [1], and must be f32 [1, 2, 3, 20, 16]"] = replacing("ro", vea.zeros { 1 }),
        ["k has dtype f32"] = replacing("k", vea.zeros { 1, 2, 140, 16 }),
        ["different sizes"] = replacing("problem.q", vea.zeros { 1, 2, 21, 16 }),
        ["do not suit"] = replacing("q_scale", vea.zeros { 1, 2, 9 }),
    } do
        it("is refused with: " .. text, function()
            local path = tampered(change)
            assert.matches(path, raises(text, vea.load_run, path), 1, true)
        end)
    end
end)

describe("the commands", function()
    local wrong = tampered(function(_, tensors)
        tensors.rescale:set(0, 1, 2, 17, 0.123)
    end)

    it("`vea replay` exits with 0 for the same bits, and with 1 and the place for others", function()
        local same = program.run { "replay", saved(small_run()), "--device", "cpu" }
        assert.same({ 0, "" }, { same.status, same.stderr })
        assert.matches("replayed as a run of pipelined on the CPU model\nno divergence", same.stdout)
        local other = program.run { "replay", wrong }
        assert.equal(1, other.status)
        assert.matches("in rescale at batch 0, head 1, tile 2, row 17", other.stdout)
    end)

    it("vea.replay reports a difference too", function()
        local result = program.lua(("print(vea.replay(%q).divergence.row)"):format(wrong))
        assert.equal("17\n", result.stdout)
        assert.matches("the replay differs", result.stderr)
    end)

    it("`vea diff` takes runs of any variants, and plain files", function()
        local run, plain = small_run(), scratch.file "dump.npz"
        local path = saved(run)
        assert.matches("same bits", program.run({ "diff", path, saved(small_run "reference") }).stdout)
        assert.matches(
            "within what rounding explains",
            program.run({ "diff", path, saved(small_run "hopper") }).stdout
        )
        vea.save(plain, { rescale = run.checkpoints.rescale })
        assert.equal(0, program.run({ "diff", path, plain }).status)
        local result = program.run { "diff", plain, wrong }
        assert.equal(1, result.status)
        assert.matches("row 17\n  held by block 0, QK warp 0, lane 4, register 2", result.stdout)
        assert.matches("missing.npz", program.run({ "diff", path, "missing.npz" }).stderr)
    end)
end)
