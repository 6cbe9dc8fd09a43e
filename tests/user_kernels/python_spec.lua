local callables = require "tests.support.callables"
local draws = require "tests.support.draws"
local files = require "vea.base.files"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local KERNELS, MISHAPS = "tests/check/python/kernels.py", "tests/check/python/mishaps.py"
local check, it_calls = callables.check, callables.needing(it)

describe("a Python function as a variant", function()
    after_each(callables.forget)

    it_calls("gets every field of a problem with its meaning", function()
        local variant = vea.kernel(KERNELS .. ":full", { dtype = "f64" })
        local crossing, draw = require "vea.check.crossing", draws.new(1)
        local takes = require("vea.base.options").merge(crossing.always, crossing.by_feature)
        for seed = 1, 40 do
            local shape = crossing.shape(crossing.drawer(seed), takes, draw(1, 9))
            local problem = require("vea.check.shapes").problem(shape, "f64")
            local run, exact = vea.attention(problem, { variant = variant, device = "cpu" }), problem:exact()
            assert(
                vea.compare(run.out, exact.out).max_abs < 1e-10,
                require("vea.check.shapes").describe(shape)
            )
            vea.expect(run.lse, exact.lse, { max_abs = 1e-5 })
        end
    end)

    it_calls("gets only the keywords that it needs, and the caller's strides, in one process", function()
        local variant = vea.kernel(MISHAPS .. ":tells", { dtype = "f32" })
        local function told(shape)
            local problem =
                vea.generate(require("vea.base.options").merge({ heads = 2, head_dim = 8 }, shape))
            local out = vea.attention(problem, { variant = variant, device = "cpu" }).out
            return out:reshape({ -1 }):slice(0, 0, 6):totable(), out:get(0, 0, 0, 6)
        end
        local plain, process = told {}
        assert.same({ 0, 0, 0, 0, 4, 8 }, plain)
        assert.same(
            { { 1, 1, 1, 0, 4, 8 }, process },
            { told { causal = "top_left", scale = 1, kv_heads = 1 } }
        )
        assert.same({ { 0, 0, 0, 1, 4, 16 }, process }, { told { causal = "bottom_right", layout = "bnhd" } })
        assert.is_nil(require("vea.attention.variants").find(variant).features.splits)
        raises("it has no keyword `softcap`", told, { softcap = 3 })
    end)

    it_calls("gets a whole scale or cap as a float, and counts as integers", function()
        local problem = vea.generate { head_dim = 8, scale = 2, softcap = 30, window = { 3, 0 } }
        local settings = { variant = vea.kernel(MISHAPS .. ":typed"), device = "cpu", splits = 2 }
        vea.expect(vea.attention(problem, settings).out, 60)
    end)

    it_calls("has a budget, a diagnosis and a saved run, and goes into a sweep", function()
        local problem, variant = vea.generate { head_dim = 64 }, vea.kernel(KERNELS)
        local run = vea.attention(problem, { variant = variant })
        local budget = run:error_budget()
        assert.near(0.04, budget.total.rel_l1, 0.01)
        assert.near(0.003, budget.cast.rel_l1, 0.002)
        assert.same({}, { unpack(run:diagnose()) })
        local path = scratch.file("run.safetensors")
        vea.expect(vea.load_run(run:save(path) and path).out, run.out)
        local broken = vea.attention(problem, { variant = vea.kernel(KERNELS .. ":bug_missed_rescale") })
        assert.is_not_nil(broken:diagnose()[1])
        local results = vea.sweep {
            axes = { { variant = { variant, "hopper" } } },
            run = function(point, truth)
                return vea.compare(vea.attention(problem, point).out, truth(problem).out)
            end,
        }
        assert.near(results[2].rel_l1, results[1].rel_l1, 0.005)
    end)

    it_calls("comes from a path with quotes and spaces, and is read again after an edit", function()
        local path = scratch.folder() .. [[/it's "a" $(kernel).py]]
        local problem = vea.generate { q_len = 1, kv_len = 1, head_dim = 1 }
        for value = 1, 2 do
            files.write_atomic(path, ("def attention(q, k, v): return q * 0 + %d\n"):format(value))
            local variant = vea.kernel(path)
            assert.equal([[it's "a" $(kernel)]], variant)
            vea.expect(vea.attention(problem, { variant = variant }).out, value)
        end
    end)

    it_calls("comes from a file with a BOM, CRLF and blank lines", function()
        local source = "\239\187\191\r\ndef attention(q, k, v):\r\n\r\n    return q * 0 + 3\r\n"
        local variant = vea.kernel(scratch.file("k.py", source))
        vea.expect(vea.attention(vea.generate { q_len = 1 }, { variant = variant }).out, 3)
    end)

    it_calls("gives one clear error for what is missing or malformed", function()
        raises("cannot read", vea.kernel, "no/such.py")
        raises("it has no function 'other' (it has attention, mishaps", vea.kernel, MISHAPS .. ":other")
        raises("cannot be called as f(q, k, v)", vea.kernel, MISHAPS .. ":two_arguments")
        raises("No module named 'no_such' (k.py, line 1)", vea.kernel, scratch.file("k.py", "import no_such"))
        raises("k.py is UTF-16 text", vea.kernel, scratch.file("k.py", "\255\254#\0"))
        raises("SyntaxError", vea.kernel, scratch.file("k.py", "def attention("))
        raises("bits must be 2, 3, 4, 8 or 16", vea.kernel, MISHAPS, { bits = 7 })
        raises('unknown option "threads"', vea.kernel, MISHAPS, { threads = 32 })
        raises("`out` is NoneType", check, MISHAPS .. ":no_result")
        raises("`out` is a tensor of torch.int32", check, MISHAPS .. ":integers")
        raises("[1, 128, 3, 64], and must have [1, 3, 128, 64]", check, MISHAPS .. ":transposed")
        raises("`lse` has the shape [3]", check, MISHAPS .. ":flat_lse")
        raises(
            "ended with status 3",
            vea.attention,
            vea.generate(),
            { variant = vea.kernel(MISHAPS .. ":exits") }
        )
        raises("no bits to hold to a model", check, MISHAPS, nil, { model = "hopper" })

        local folder = scratch.folder()
        files.write_atomic(folder .. "/torch.py", "raise ImportError('no torch here')")
        for wanted, env in pairs {
            ["cannot find the program /no/python"] = { VEA_PYTHON = "/no/python" },
            ["true ended without an answer"] = { VEA_PYTHON = "true" },
            ["cannot import PyTorch (no torch here)"] = { PYTHONPATH = folder },
        } do
            local result = program.run({ "check", MISHAPS }, { env = env })
            assert.equal(1, result.status)
            assert.matches(wanted, result.stderr:match("^vea: [^\n]*\n$"), 1, true)
        end
    end)
end)
