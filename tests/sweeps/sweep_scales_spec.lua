local files = require "vea.base.files"
local needs = require "tests.support.needs"
local paths = require "vea.base.paths"
local program = require "tests.support.program"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local SCRIPT = "experiments/sweep_scales.lua"

describe(SCRIPT, function()
    local folder
    local function sweep(...)
        return program.run({ SCRIPT, ... }, { folder = folder })
    end
    local function own_problem(options)
        local problem = vea.generate(options)
        vea.save(folder .. "/own.npz", { q = problem.q, k = problem.k, v = problem.v })
        return problem
    end
    before_each(function()
        folder = scratch.folder()
    end)

    it("runs generated inputs and the real sample, and shows where FP16 overflows", function()
        needs.plain_build()
        local result = sweep("--device", "cpu", "--json", "a.json", "--csv", "a.csv", "--plot", "a.svg")
        assert.same({ 0, "" }, { result.status, result.stderr })
        assert.matches("normal +outliers .* layers%.29\n", result.stdout)
        assert.matches("\n +2%.5 +[%d. ]+ INF [%d. ]+\n", result.stdout)
        assert.matches("^input,variant,knob,value,rel_l1,", files.read(folder .. "/a.csv"))
        assert.matches(">layers.14</text>", files.read(folder .. "/a.svg"))

        local results = vea.load_results(folder .. "/a.json")
        for _, row in ipairs(results) do
            assert.is_true(row.nonfinite == 0 or row.knob == "v_range" and row.value > 2.25)
        end
        local problem = vea.generate { kind = "sink" }
        local run = vea.attention(problem, { variant = "reference", device = "cpu", k_clip = 0.5 })
        local row = results:filter({ input = "sink", variant = "reference", knob = "k_clip", value = 0.5 })[1]
        assert.near(vea.compare(run.out, problem:exact().out).rel_l1, row.rel_l1, 1e-12)
    end)

    it("takes the user's tensors, with their layout and mask", function()
        local problem =
            own_problem { heads = 2, q_len = 20, kv_len = 70, layout = "bnhd", causal = "bottom_right" }
        local result =
            sweep("--input", "own.npz", "--layout", "bnhd", "--causal", "bottom_right", "--json", "a.json")
        assert.equal(0, result.status, result.stderr)
        local row = vea.load_results(folder .. "/a.json"):filter({ knob = "magnitude", value = 1 })[1]
        local run = vea.attention(problem, { variant = "reference", device = "cpu" })
        assert.near(vea.compare(run.out, problem:exact().out).rel_l1, row.rel_l1, 1e-12)
    end)

    it("takes hopper for a left-padded batch, and says why", function()
        local layer = vea.load_problems("experiments/data/smollm2-135m.safetensors")[2].problem
        local named = { ["layers.0.mask"] = vea.zeros({ 2, 1, 1, 100 }, { dtype = "u8" }):fill(1) }
        named["layers.0.mask"]:select(0, 1):slice(2, 0, 37):fill(0)
        for _, name in ipairs { "q", "k", "v" } do
            local shape = { 2, layer[name].shape[2], 100, 64 }
            named["layers.0." .. name] = layer[name]:slice(2, 0, 100):expand(shape)
        end
        local metadata = { format = "vea-recording", version = 2, requires = "mask", layout = "bhnd" }
        metadata["layers.0.mask"] = "top_left"
        vea.save(folder .. "/padded.safetensors", named, { metadata = metadata })
        local result = sweep("--input", "padded.safetensors", "--device", "cpu")
        assert.equal(0, result.status, result.stderr)
        assert.matches("^Using hopper: 'pipelined' does not take mask, which layers.0 has", result.stdout)
    end)

    it("takes any variant or recipe, and turns the knobs that it has", function()
        local problem = own_problem { q_len = 16, kv_len = 40 }
        local function rows_of(variant)
            local words = { "--input", "own.npz", "--layout", "bhnd", "--device", "cpu", "--json", "a.json" }
            local result = sweep("--variant", variant, unpack(words))
            assert.equal(0, result.status, result.stderr)
            return vea.load_results(folder .. "/a.json")
        end
        local row = rows_of("hopper"):filter({ knob = "v_range", value = 448 })[1]
        local run = vea.attention(problem, { variant = "hopper", device = "cpu" })
        assert.near(vea.compare(run.out, problem:exact().out).rel_l1, row.rel_l1, 1e-12)
        assert.equal(0, #rows_of("hopper_qk16"):filter { knob = "q_clip" })
        assert.same({ 1, 1, 1, 6 }, rows_of("sage3"):filter({ note = "own" }):column("value"))
        local clipped = rows_of('{ k = "int8" }'):filter({ knob = "k_clip" }):column("rel_l1")
        assert.is_true(clipped[1] > 10 * clipped[4] and clipped[6] > 4 * clipped[4])
        assert.matches('needs quotes, as in "int8"', sweep("--variant", "{ k = int8 }").stderr)
    end)

    it("exits with 1 when a bound fails, and still writes its files", function()
        own_problem { q_len = 16, kv_len = 16 }
        local result = sweep("--input", "own.npz", "--layout", "bhnd", "--bound", "0.001", "--csv", "a.csv")
        assert.equal(1, result.status)
        assert.matches("FAILED.*reference +q_clip +1 +0%.0", result.stderr)
        assert.is_true(paths.exists(folder .. "/a.csv"))
    end)

    it("exits with 1 when the variants differ", function()
        own_problem { q_len = 16, kv_len = 16 }
        local plant = [[
            local run = vea.run
            function vea.run(variant, ...)
                local made = run(variant, ...)
                local bits = made.out:bits()
                bits:set(0, 0, 3, 5, bit.bxor(bits:get(0, 0, 3, 5), variant == "reference" and 1 or 0))
                return made
            end]]
        local result = program.run(
            { "-e", plant, SCRIPT, "--input", "own.npz", "--layout", "bhnd" },
            { folder = folder }
        )
        assert.equal(1, result.status)
        assert.matches("FAILED.*pipelined .* false", result.stderr)
    end)

    it("refuses bad input at once, in one line", function()
        vea.save(
            folder .. "/nan.npz",
            { q = vea.zeros { 4, 8 } / 0, k = vea.zeros { 4, 8 }, v = vea.zeros { 4, 8 } }
        )
        for cause, words in pairs {
            ["absent.npz"] = { "--input", "absent.npz" },
            ["[Nn]a[Nn]"] = { "--input", "nan.npz" },
            ["no folder absent"] = { "--csv", "absent/a.csv" },
            ["%.png or %.svg"] = { "--plot", "a.jpg" },
        } do
            local result = sweep("--device", "cpu", unpack(words))
            assert.not_equal(0, result.status)
            assert.matches("^vea: [^\n]*" .. cause .. "[^\n]*\n$", result.stderr)
        end
    end)

    it("finds the sample beside itself when the program was copied, and takes one layer", function()
        local line = 'cp "$VEA" vea && ./vea "$SCRIPT" --only layers.14 --shard 49/50'
        local result = program.shell(line, { folder = folder, env = { SCRIPT = paths.absolute(SCRIPT) } })
        assert.equal(0, result.status, result.stderr)
        assert.matches("uniform +layers%.14\n", result.stdout)
    end)

    it("runs a shard, and leaves its runs under -i", function()
        local input = "#results, runs.normal.out.shape, results[1].value"
        local result = program.run({ "-i", SCRIPT, "--shard", "1/100" }, { input = input })
        assert.matches("\n4\t{ 1, 1, 128, 128 }\t0.25\n$", result.stdout)
    end)

    it("gives the CPU model's figures on the GPU #gpu", function()
        needs.gpu("pipelined")
        for _, device in ipairs { "cuda", "cpu" } do
            local result = sweep("--device", device, "--csv", device .. ".csv")
            assert.equal(0, result.status, result.stderr)
            assert.matches("computed on " .. device, result.stdout)
        end
        assert.equal(files.read(folder .. "/cpu.csv"), files.read(folder .. "/cuda.csv"))
    end)
end)
