local draws = require "tests.support.draws"
local files = require "vea.base.files"
local needs = require "tests.support.needs"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local registered = require "vea.attention.registered"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local KERNELS, MISHAPS = "tests/check/python/kernels.py", "tests/check/python/mishaps.py"

local function check(word, groups, more)
    local settings = { groups = groups, save = false, device = "cpu" }
    return vea.check(word, require("vea.base.options").merge(settings, more or {}))
end

--- Later specs run every variant.
local function forget_callables()
    for name, callable in pairs(require("vea.user_kernels.python.callable").registered) do
        callable:forget()
        require("vea.user_kernels.python.callable").registered[name] = nil
    end
    for index = #registered.list, 1, -1 do
        if registered.list[index].kind == "callable" then
            table.remove(registered.list, index)
        end
    end
end

--- `it`, for specs that need PyTorch and perhaps more. A `before_each` cannot skip.
local function needing(more)
    return function(name, spec)
        it(name, function()
            needs.python("torch")
            more()
            spec()
        end)
    end
end
local it_calls, it_judges = needing(function() end), needing(needs.plain_build)

describe("a Python function", function()
    after_each(forget_callables)

    describe("as a variant", function()
        it_calls("gets every field of a problem with its meaning", function()
            local variant = vea.kernel(KERNELS .. ":full", { dtype = "f64" })
            local crossing, draw = require "vea.check.crossing", draws.new(1)
            local takes = require("vea.base.options").merge(crossing.always, crossing.by_feature)
            for seed = 1, 40 do
                local shape = crossing.shape(crossing.drawer(seed), takes, draw(1, 9))
                local problem = require("vea.check.shapes").problem(shape, "f64")
                local run, exact =
                    vea.attention(problem, { variant = variant, device = "cpu" }), problem:exact()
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
            assert.same(
                { { 0, 0, 0, 1, 4, 16 }, process },
                { told { causal = "bottom_right", layout = "bnhd" } }
            )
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
            raises(
                "No module named 'no_such' (k.py, line 1)",
                vea.kernel,
                scratch.file("k.py", "import no_such")
            )
            raises("k.py is UTF-16 text", vea.kernel, scratch.file("k.py", "\255\254#\0"))
            raises("SyntaxError", vea.kernel, scratch.file("k.py", "def attention("))
            raises("bits must be 4, 8 or 16", vea.kernel, MISHAPS, { bits = 7 })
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

    describe("in vea check", function()
        for bug, wanted in pairs {
            scale_stride = { "heads", "from the second KV head on, when the keys are not a multiple of 64" },
            v_scale_of_first_entry = { "heads", "from the second batch entry on" },
            wrong_kv_head = { "heads", "with grouped heads" },
            tail_not_masked = { "shapes", "when the keys are not a multiple of 64" },
            last_key_dropped = { "heads", "when the keys are not a multiple of 64" },
            last_row_unwritten = { "strides", "when the queries are not a multiple of 64" },
            missed_rescale = { "logits", "with more than 64 keys" },
            diagonal = { "masks", "under a causal mask" },
            late_diagonal = { "masks", "with more than 128 queries" },
            alignment = { "masks", "when there are not as many queries as keys" },
            mask_of_first_head = { "fields", "from the second KV head on" },
            scale_ignored = { "logits", "when `scale` is given" },
            scale_of_padded_size = { "shapes", "at head size" },
            channels_dropped = { "shapes", "at head size" },
            maximum_from_zero = { "logits", "when the logits rise steeply" },
            strides_ignored = { "strides", "when the tensors are not contiguous" },
            stale_cache = { "repeat", "it keeps state" },
            input_changed = { "strides", "it changed its input k" },
            channels_swapped = { "shapes", "channels 30 to 31 are off" },
            lse_without_mean = { "relations", "`lse` is" },
            temperature = { "precision", "8 bits allow 0.1" },
        } do
            it_judges("fails for the bug " .. bug, function()
                local result = check(KERNELS .. ":bug_" .. bug, { wanted[1] })
                assert.is_false(result.ok)
                assert.is_true(result.failure.shape.kv_len < 300)
                assert.matches(wanted[2], tostring(result):match("The smallest failure.*"), 1, true)
            end)
        end

        it_judges("passes right kernels of any arithmetic", function()
            local groups = { unpack(require("vea.check.cases").groups) }
            assert.equal("hard", table.remove(groups))
            for _, name in ipairs { "bf16", "int8_fp8", "fp8" } do
                for seed = 1, tonumber(os.getenv("VEA_SEEDS")) or 1 do
                    local result = check(KERNELS .. ":" .. name, groups, { seed = seed })
                    assert(result.ok and result.counts.passed > 100, tostring(result))
                end
            end
        end)

        it_judges("holds a kernel to its bits, or to the variant that it is like", function()
            local function passes(name, settings)
                return check(vea.kernel(KERNELS .. ":" .. name, settings), { "precision" }).ok
            end
            assert.same({ true, false }, { passes("bf16", { bits = 16 }), passes("fp8", { bits = 16 }) })
            assert.same({ true, false }, { passes("int4", { bits = 4 }), passes("int4", {}) })
            local like = vea.kernel(KERNELS .. ":bf16")
            assert.same(
                { true, false },
                { passes("int8_fp8", { like = "hopper" }), passes("int8_fp8", { like = like }) }
            )
            assert.matches(
                "1.030 times the right size",
                check(MISHAPS .. ":too_large", { "precision" }).failure.message
            )
            assert.matches(
                "overwrote the result",
                check(MISHAPS .. ":one_buffer", { "repeat" }).failure.message
            )
        end)

        it_judges("reports an exception, a crash and a hang, and goes on", function()
            local path = scratch.file("failure.safetensors")
            local words =
                { "check", MISHAPS .. ":mishaps", "--groups", "shapes,heads,strides", "--device", "cpu" }
            local result = program.run { words[1], "--timeout", "2", "--save", path, unpack(words, 2) }
            assert.equal(1, result.status, result.stderr)
            for _, wanted in ipairs {
                "raised in shapes: 1 x 63[^\n]*\n +it raised ValueError: no 63 keys %(mishaps.py, line %d+%)",
                "fault in shapes: 15 x 65[^\n]*\n +its process ended with signal 11",
                "hang in heads: [^\n]*batch 3",
                "\n +strides +5 ",
            } do
                assert.matches(wanted, result.stdout)
            end
            assert.is_nil(result.stdout:find("a kernel's print"))
            assert.equal(63, vea.load_run(path).sizes.kv_len)
        end)

        it_judges("lists what it could not test, and passes nothing that it did not", function()
            local result = check(MISHAPS .. ":only_128", { "shapes", "masks" })
            assert(result.ok, tostring(result))
            assert.matches(
                "Not tested:.*no keyword `is_causal`: 7 cases.*only head size 128",
                tostring(result)
            )
            result = check(MISHAPS .. ":takes_nothing", { "strides" })
            assert.is_false(result.ok)
            assert.matches("NOT CHECKED", tostring(result))
        end)

        it_judges("lists weaknesses apart, against the truth of the inputs as they were fed", function()
            local hard_cases = require "vea.hard_cases"
            local all, some = hard_cases.cases, {}
            for _, case in ipairs(all) do
                some[#some + 1] = (case.name:find("^K bias of %-3000") or case.name:find("^dead")) and case
                    or nil
            end
            hard_cases.cases = some
            finally(function()
                hard_cases.cases = all
            end)
            assert.equal(3, check(KERNELS .. ":bf16", { "hard" }, { bits = 16 }).counts.passed)
            local result = check(KERNELS .. ":fp8", { "hard" })
            assert.is_true(result.ok)
            assert.matches("Weaknesses on hard inputs[^\n]*\n  K bias of %-3000: rel_l1 is", tostring(result))
        end)

        it_judges("stands beside the variants in the table of the field", function()
            local result =
                program.run { "benchmarks/field.lua", "sdpa_math", "sage", "hopper", "--groups", "strides" }
            assert.equal(0, result.status, result.stderr)
            assert.matches("\n| sdpa_math | 5 / 0 / 0 | 0 / 0 / 0 | 0.00%d | 0.00%d |", result.stdout)
            assert.matches("\n| hopper | 5 / 0 / 0 | 0 / 0 / 0 | 0.0[34]%d |", result.stdout)
            assert.matches("sage did not run: [^\n]*sageattention is not installed", result.stdout)
        end)

        it_judges(
            "passes what `vea new --triton` writes, and catches a wrong stride of its scales",
            function()
                needs.python("triton")
                local path = scratch.folder() .. "/mine.py"
                assert.equal(0, program.run({ "new", path:sub(1, -4), "--triton" }).status)
                local groups = { "precision", "strides" }
                local result = vea.check(path, { groups = groups, save = false, timeout = 300 })
                assert(result.ok, tostring(result))
                local source =
                    files.read(path):gsub("KScale %+ kv_head %* tiles", "KScale + kv_head * (keys // TILE)")
                files.write_atomic(path, source)
                local problem = require("vea.check.blackbox.samples").of({
                    batch = 1,
                    heads = 2,
                    kv_heads = 2,
                    q_len = 8,
                    kv_len = 100,
                    head_dim = 64,
                    layout = "bhnd",
                    values = "uneven",
                }, "bf16")
                local out, exact =
                    vea.attention(problem, { variant = vea.kernel(path) }).out, problem:exact().out
                vea.expect(out:select(1, 0), exact:select(1, 0), { rel_l1 = 0.06 })
                assert.is_true(vea.compare(out:select(1, 1), exact:select(1, 1)).rel_l1 > 0.2)
            end
        )
    end)
end)
