local files = require "vea.base.files"
local needs = require "tests.support.needs"
local program = require "tests.support.program"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local function run(name, ...)
    local result = program.run({ "experiments/" .. name .. ".lua", ... }, { folder = scratch.folder() })
    assert.equal(0, result.status, result.stderr)
    return result.stdout
end

--- The rows of an experiment that sweeps, and what it printed. It must also draw them.
local function sweep(name, ...)
    local folder = scratch.folder()
    local printed = run(name, "--json", folder .. "/rows.json", "--plot", folder .. "/plot.svg", ...)
    assert.matches("<polyline", files.read(folder .. "/plot.svg"))
    local results = vea.load_results(folder .. "/rows.json")
    return function(point)
        return results:filter(point)[1]
    end, printed
end

describe("experiments/", function()
    it("compare_variants.lua measures every variant, and finds that they agree", function()
        needs.plain_build()
        local row, printed = sweep("compare_variants")
        for _, input in ipairs { "normal", "sink", "layers.14" } do
            local reference = row { input = input, variant = "reference" }
            assert.equal(reference.rel_l1, row({ input = input, variant = "pipelined" }).rel_l1)
            assert.near(0.03, reference.rel_l1, 0.015)
            -- hopper keeps the first key's V exactly, and a sink has nearly all the weight there.
            local usual = input == "sink" and 0.002 or 0.03
            assert.near(usual, row({ input = input, variant = "hopper" }).rel_l1, usual / 2)
        end
        assert.matches("each variant has the bits of reference", printed)
    end)

    it("sweep_cache_bits.lua shows what each width costs K and V, and names the cheapest", function()
        local row, printed = sweep("sweep_cache_bits", "--only", "layers.14")
        local four, eight = row { k_bits = 4, v_bits = 4 }, row { k_bits = 8, v_bits = 8 }
        assert.near(16, four.k / eight.k, 4)
        assert.near(16, four.v / eight.v, 4)
        assert.equal(four.k, row({ k_bits = 4, v_bits = 16 }).k)
        assert.matches("layers.14: bits = { 8, 8 }", printed, 1, true)
    end)

    it("find_bug.lua locates each planted bug", function()
        for seed = 1, 3 do
            local printed = run("find_bug", "--seed", tostring(seed))
            assert.matches(
                "in qk at batch 0, head 0, tile 2,.*in pv at .*in ro at batch 0, head 0, tile 1,",
                printed
            )
            local place = printed:match("%(at (.-)%)")
            assert.matches(("in p at batch 0, head 0, %s "):format(place), printed, 1, true)
        end
    end)

    it("fp16_overflow.lua overflows just above the default range, and never with FP32 sums", function()
        needs.plain_build()
        local row, printed = sweep("fp16_overflow")
        assert.equal(0, row({ input = "uniform", variant = "pipelined", v_range = 2.25 }).nonfinite)
        assert.is_true(row({ input = "uniform", variant = "pipelined", v_range = 2.5 }).nonfinite > 0)
        assert.equal(0, row({ input = "uniform", variant = "hopper", v_range = 448 }).nonfinite)
        assert.matches("fp16_overflow: .*Quantize with v_range = ", printed)
    end)

    it("long_context.lua shows the probability that pipelined loses behind a sink", function()
        needs.plain_build()
        local row = sweep("long_context", "--longest", "65536")
        local pipelined = row { kind = "sink", keys = 65536, variant = "pipelined" }
        local hopper = row { kind = "sink", keys = 65536, variant = "hopper" }
        assert.same({ "lost_probability", "" }, { pipelined.findings, hopper.findings })
        assert.is_true(hopper.rel_l1 < pipelined.rel_l1)
        assert.equal("", row({ kind = "normal", keys = 65536, variant = "pipelined" }).findings)
    end)

    it("sparsity.lua shows that blocks chosen by score lose less than a window, and skip tiles", function()
        local row = sweep("sparsity", "--only", "layers.14", "--device", "cpu")
        local dense = row { pattern = "window", kept = 1 }
        local window, blocks =
            row { pattern = "window", kept = 0.25 }, row { pattern = "blocks", kept = 0.25 }
        assert.is_true(dense.total < blocks.total and blocks.total < window.total)
        assert.is_true(window.rounding < 0.06 and blocks.rounding < 0.06)
        assert.is_true(window.tiles < 0.7 * dense.tiles and blocks.tiles < 0.7 * dense.tiles)
    end)

    it("smoothing.lua shows that each setting moves its own stage", function()
        needs.plain_build()
        local row = sweep("smoothing")
        local function at(smooth, granularity)
            return row { input = "layers.14", smooth = smooth, granularity = granularity }
        end
        assert.is_true(at("k", "warp").k < 0.8 * at("none", "warp").k)
        assert.is_true(at("k", "thread").q < 0.9 * at("k", "block").q)
        assert.equal(at("none", "block").v, at("k", "thread").v)
        assert.is_true(math.abs(at("k and v", "warp").v / at("k", "warp").v - 1) > 0.02)
    end)

    it("take the user's own file", function()
        local path, problem =
            scratch.file("mine.npz"), vea.generate { q_len = 20, kv_len = 70, head_dim = 16 }
        vea.save(path, { q = problem.q, k = problem.k, v = problem.v })
        for _, name in ipairs { "compare_variants", "fp16_overflow", "smoothing" } do
            local printed = run(name, "--input", path, "--layout", "bhnd")
            assert.is_true(printed:find("mine") and not printed:find("layers") or false, printed)
        end
    end)

    it("overlap.lua reads saved runs, and says that fresh clocks need a GPU", function()
        local saved = vea.attention(vea.generate { kv_len = 128 }, { variant = "reference", device = "cpu" })
        local roles = saved.geometry.clock_roles
        local clocks = vea.zeros({ 1, 1, 1, 2, #roles, 2 }, { dtype = "i64" }):fill(-1)
        for slot, role in ipairs(roles) do
            for tile = 0, role == "load" and -1 or 1 do
                local start = 100 * tile + (role == "pv" and 100 or 0)
                clocks:set(0, 0, 0, tile, slot - 1, 0, start):set(0, 0, 0, tile, slot - 1, 1, start + 100)
            end
        end
        saved.checkpoints.clocks = clocks
        local path, folder = scratch.file("run.safetensors"), scratch.folder() .. "/new"
        saved:save(path)
        assert.matches("\nreference +150 +50%%", run("overlap", path, "--save", folder))
        assert.same({ "reference.json", "reference.png", "reference.safetensors" }, files.list(folder))

        local result = program.run({ "experiments/overlap.lua" }, { env = { CUDA_VISIBLE_DEVICES = "" } })
        assert.equal(1, result.status)
        assert.matches("fresh clocks need a GPU", result.stderr)
    end)

    it("overlap.lua shows more overlap in pipelined than in reference #gpu", function()
        needs.gpu("hopper")
        local printed = run("overlap")
        local function overlap(variant)
            return tonumber(printed:match("\n" .. variant .. " +%d+ +(%d+)%%"))
        end
        assert.is_true(overlap("pipelined") > overlap("reference") and overlap("hopper") > 0, printed)
    end)

    it("are all in the index", function()
        local index = files.read("docs/experiments.md")
        for _, folder in ipairs { "experiments", "benchmarks" } do
            for _, name in ipairs(files.list(folder)) do
                local is_script = name:find("%.lua$") or name:find("%.py$")
                assert.is_truthy(not is_script or index:find(name, 1, true), name)
            end
        end
    end)
end)
