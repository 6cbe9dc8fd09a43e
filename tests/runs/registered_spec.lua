local program = require "tests.support.program"
local scratch = require "tests.support.scratch"

-- In a child, or the variant would join those that later specs run.
local PRELUDE = [[
local variants = require "vea.attention.variants"
local function refuses(text, ...)
    local ok, message = pcall(...)
    assert(not ok and message:find(text, 1, true), ("wanted %q, got %s"):format(text, tostring(message)))
end
local rounded = {
    name = "rounded",
    kind = "toy",
    arithmetic = "rounded",
    options = { gain = { type = "number", default = 1 } },
    checkpoints = { "reciprocal" },
    geometry = function() return { block_rows = 1, tile_keys = 32 } end,
    run = function(problem, request)
        local exact, part = problem:exact(), request.captured
        local lse = problem:exact({ batch = part.batch, head = part.head, rows = part.rows }).lse
        local out = (exact.out * request.options.gain):to("f16")
        return { out = out, lse = exact.lse, checkpoints = { reciprocal = (-lse):exp() } }
    end,
    bench = function(_, request)
        return { median_us = request.options.gain, spread = 0, samples = 1, gpu = "none" }
    end,
}
variants.register(rounded)
local problem = vea.generate { heads = 2, q_len = 10, kv_len = 70, head_dim = 8, layout = "bnhd" }
]]

local function passes(code, folder)
    local result = program.lua(PRELUDE .. code, { folder = folder or scratch.folder() })
    assert.equal(0, result.status, result.stderr)
end

describe("a variant that is a Lua function", function()
    it("is listed, runs with its own options, and serves `only`, `into` and `capture`", function()
        passes [[
            assert(vea.variants()[#vea.variants()] == "rounded")
            local only = { head = 1, rows = { 2, 7 } }
            local into = vea.zeros({ 1, 5, 1, 8 }, { dtype = "f16" })
            local settings = { variant = "rounded", gain = 2, only = only, into = into, capture = true }
            local run = vea.attention(problem, settings)
            vea.expect(into, problem:exact(only).out * 2, { rel_l1 = 1e-3 })
            assert(run.inputs == nil and run.sizes.kv_len == 70 and run.options.gain == 2)
            assert(run.lse.shape[3] == 5 and run.checkpoints.reciprocal.shape[3] == 5)
            assert(tostring(run):find("out: f16 [1, 5, 1, 8], lse: f64", 1, true))
            assert(vea.bench("rounded", problem, { gain = 4 }).tops == 4 * 2 * 10 * 70 * 8 / 4e6)
        ]]
    end)

    it("is saved as version 2, loads without the variant, and replays with it", function()
        local folder = scratch.folder()
        passes([[
            vea.attention(problem, { variant = "rounded", gain = 3, capture = true }):save("run.safetensors")
            local _, metadata = vea.load("run.safetensors")
            assert(metadata.version == "2" and metadata.requires == "registered")
            local again = vea.replay("run.safetensors")
            assert(again.options.gain == 3 and not again.divergence)
        ]], folder)
        local load = 'print(vea.load_run("run.safetensors").out.dtype) vea.replay("run.safetensors")'
        local alone = program.lua(load, { folder = folder })
        assert.equal("f16\n", alone.stdout)
        assert.matches('the variant "rounded" is not here', alone.stderr, 1, true)
    end)

    it("refuses what it does not state, and a result of the wrong form", function()
        passes [[
            local function attend(settings)
                settings.variant = "rounded"
                return vea.attention(problem, settings)
            end
            refuses('unknown option "smooth_v"', attend, { smooth_v = true })
            refuses("does not take out_dtype", attend, { out_dtype = "f32" })
            refuses("has no checkpoint qk; it has reciprocal", attend, { capture = { names = { "qk" } } })
            refuses("rows must lie from 0 to 10", attend, { only = { rows = { 5, 11 } } })
            refuses("into is f32", attend, { into = vea.zeros(problem.q.shape) })
            refuses("is a toy, which has no quantized inputs", problem.quantize, problem, "rounded")
            refuses("is a toy, which has no quantized inputs", vea.run, "rounded", problem:quantize())
            refuses("is taken by a kernel", variants.register, { name = "hopper", run = print })
            rounded.run = function() return { out = vea.zeros { 3 } } end
            variants.register(rounded)
            refuses("out is f32 [3], and must be f32 [1, 10, 2, 8]", attend, {})
            rounded.max_head_dim = 4
            variants.register(rounded)
            refuses("takes head sizes up to 4, not 8", attend, {})
        ]]
    end)
end)

describe("a variant's description", function()
    it("is each caller's own", function()
        local find = require("vea.attention.variants").find
        local changed = find("hopper")
        changed.name, changed.features.guard = nil, nil
        changed.defaults.guard, changed.checkpoints[1] = nil, nil
        local again = find("hopper")
        assert.same({ "hopper", true, true }, { again.name, again.features.guard, again.defaults.guard })
        assert.is_string(again.checkpoints[1])
    end)
end)
