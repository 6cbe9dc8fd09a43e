local callables = require "tests.support.callables"
local files = require "vea.base.files"
local needs = require "tests.support.needs"
local program = require "tests.support.program"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local KERNELS, MISHAPS = "tests/check/python/kernels.py", "tests/check/python/mishaps.py"
local DECODE = "tests/check/python/decode.py"
local check, it_checks = callables.check, callables.needing(it, needs.plain_build)

describe("vea check of a Python function", function()
    after_each(callables.forget)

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
        channels_swapped = { "shapes", "a few channels are misplaced" },
        lse_without_mean = { "relations", "`lse` is" },
        temperature = { "precision", "a wrong scale of the logits" },
    } do
        it_checks("fails for the bug " .. bug, function()
            local result = check(KERNELS .. ":bug_" .. bug, { wanted[1] })
            assert.is_false(result.ok)
            assert(result.failure.shape.kv_len < 300 or result.failure.is_precision, tostring(result))
            assert.matches(wanted[2], tostring(result):match("The smallest failure.*"), 1, true)
        end)
    end

    for bug, wanted in pairs {
        one_with_last_key_at_16 = {
            "shapes",
            "leaves out the last key, at a length that ends exactly on a tile",
        },
        one_with_stale_slot = { "shapes", "a last, partly filled tile" },
        one_with_last_page_scale = { "heads", "the last page or tile has a wrong scale" },
        one_with_denominator = { "precision", "a gain" },
        any_with_last_key_at_256 = { "shapes", "leaves out the last key" },
        any_with_last_channel = { "shapes", "the last channels of such a head size" },
        any_with_small_denominator = { "precision", "a gain", bits = 16 },
    } do
        it_checks("names the cause of " .. bug, function()
            local result = check(DECODE .. ":" .. bug, { wanted[1] }, { bits = wanted.bits })
            assert.equal("failed", result.verdict)
            assert.matches(wanted[2], result.failure.cause, 1, true)
        end)
    end

    it_checks("gives a kernel with a bug no more tolerance than a right one", function()
        local function level(name)
            local job =
                { variant = vea.kernel(DECODE .. ":" .. name), device = "cpu", timeout = 60, seed = 0 }
            job.bits = 8
            return require("vea.check.blackbox").prepare(job).tolerance:level("needles")
        end
        assert.near(level("any"), level("any_with_last_key_at_256"), 0.005)
    end)

    it_checks("runs the main groups with one query, and is inconclusive if it cannot run them", function()
        local result = check(DECODE .. ":one", { "precision", "heads" })
        assert(result.ok and result.counts.passed == 10, tostring(result))
        local ran = program.run { "check", DECODE .. ":whole_tiles", "--groups", "precision,strides,heads" }
        assert.equal(1, ran.status)
        assert.matches("^[^\n]*: inconclusive\n[^\n]*refused ordinary cases in heads", ran.stdout)
    end)

    it_checks("takes a file or a recipe for --like, and false for --save", function()
        local folder, path = scratch.folder(), require("vea.base.paths").absolute(KERNELS)
        local words = { "check", path, "--groups", "precision", "--save", "false", "--like", path .. ":bf16" }
        local ran = program.run(words, { folder = folder })
        assert.matches("the variant that it is like allows", ran.stdout, 1, true)
        assert.same({}, files.list(folder))
        local recipe = '{ q = "int8", k = "int8", p = "e4m3", v = "e4m3" }'
        assert.is_true(check(vea.kernel(KERNELS, { like = recipe }), { "precision" }).ok)
    end)

    it_checks("passes right kernels of any arithmetic", function()
        local groups = { unpack(require("vea.check.cases").groups) }
        assert.equal("hard", table.remove(groups))
        for name, bits in pairs { bf16 = 16, int8_fp8 = 8, fp8 = 8, int2 = 2 } do
            for seed = 1, tonumber(os.getenv("VEA_SEEDS")) or 1 do
                local result = check(KERNELS .. ":" .. name, groups, { seed = seed, bits = bits })
                assert(result.ok and result.counts.passed > 100, tostring(result))
            end
        end
    end)

    it_checks("holds a kernel to its bits, or to the variant that it is like", function()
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
        assert.matches("overwrote the result", check(MISHAPS .. ":one_buffer", { "repeat" }).failure.message)
    end)

    it_checks("reports an exception, a crash and a hang, and goes on", function()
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

    it_checks("lists what it could not test, and passes nothing that it did not", function()
        local result = check(MISHAPS .. ":only_128", { "shapes", "masks" })
        assert(result.ok, tostring(result))
        assert.matches("Not tested:.*no keyword `is_causal`: 8 cases.*only head size 128", tostring(result))
        result = check(MISHAPS .. ":takes_nothing", { "strides" })
        assert.is_false(result.ok)
        assert.matches("inconclusive", tostring(result))
    end)

    it_checks("lists weaknesses apart, against the truth of the inputs as they were fed", function()
        local hard_cases = require "vea.hard_cases"
        local all, some = hard_cases.cases, {}
        for _, case in ipairs(all) do
            some[#some + 1] = (case.name:find("^K bias of %-3000") or case.name:find("^dead")) and case or nil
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

    it_checks("fails a miss on a hard case that ordinary values of its sizes show too", function()
        local hard_cases = require "vea.hard_cases"
        local all = hard_cases.cases
        finally(function()
            hard_cases.cases = all
        end)
        local function build()
            return vea.generate { q_len = 4, kv_len = 9, head_dim = 3 }
        end
        hard_cases.cases = { { name = "three channels", build = build } }
        assert.equal(
            "at head size 3",
            check(DECODE .. ":any_with_last_channel_of_3", { "hard" }).failure.when
        )
    end)

    it_checks("stands beside the variants in the table of the field", function()
        local result =
            program.run { "benchmarks/field.lua", "sdpa_math", "sage", "hopper", "--groups", "strides" }
        assert.equal(0, result.status, result.stderr)
        assert.matches("\n| sdpa_math | 5 / 0 / 0 | 0 / 0 / 0 | 0.00%d | 0.00%d |", result.stdout)
        assert.matches("\n| hopper | 5 / 0 / 0 | 0 / 0 / 0 | 0.0[34]%d |", result.stdout)
        assert.matches("sage did not run: [^\n]*sageattention is not installed", result.stdout)
    end)

    it_checks("passes what `vea new --triton` writes, and catches a wrong stride of its scales", function()
        needs.python("triton")
        local path = scratch.folder() .. "/mine.py"
        assert.equal(0, program.run({ "new", path:sub(1, -4), "--triton" }).status)
        local groups = { "precision", "strides" }
        local result = vea.check(path, { groups = groups, save = false, timeout = 300 })
        assert(result.ok, tostring(result))
        local source =
            files.read(path):gsub("KScale %+ kv_head %* tiles", "KScale + kv_head * (keys // TILE)")
        files.write_atomic(path, source)
        local problem = require("vea.check.samples").of({
            batch = 1,
            heads = 2,
            kv_heads = 2,
            q_len = 8,
            kv_len = 100,
            head_dim = 64,
            layout = "bhnd",
            values = "uneven",
        }, "bf16").problem
        local out, exact = vea.attention(problem, { variant = vea.kernel(path) }).out, problem:exact().out
        vea.expect(out:select(1, 0), exact:select(1, 0), { rel_l1 = 0.06 })
        assert.is_true(vea.compare(out:select(1, 1), exact:select(1, 1)).rel_l1 > 0.2)
    end)
end)
