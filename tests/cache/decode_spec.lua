local bits = require "tests.support.bits"
local needs = require "tests.support.needs"
local options = require "vea.base.options"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local support = require "tests.cache.support"
local vea = require "vea"

local function problem_with(given)
    local usual = { heads = 4, kv_heads = 2, q_len = 150, kv_len = 400, head_dim = 32, dtype = "bf16" }
    return vea.generate(options.merge(usual, { causal = "bottom_right" }, given or {}))
end

local function decode(problem, given)
    return vea.attention(problem, options.merge({ variant = "decode", device = "cpu" }, given or {}))
end

local PATTERNS = {
    ["top left"] = { causal = "top_left" },
    ["ragged lengths"] = { batch = 3, kv_lens = { 400, 0, 210 }, q_lens = { 70, 5, 150 }, layout = "bnhd" },
    ["more queries than keys, with sinks"] = {
        batch = 2,
        kv_lens = { 400, 30 },
        q_lens = { 9, 140 },
        sinks = { 0, 1, 2, -1 },
    },
    ["a window, a cap and v_dim"] = { window = { 100, -1 }, softcap = 2, v_dim = 20, dtype = "f16" },
    ["a window that hides later keys"] = { causal = false, window = { -1, 0 }, dtype = "f32" },
    ["one query with no mask"] = { causal = false, q_len = 1, dtype = "f64" },
}

describe('the variant "decode"', function()
    for _, name in ipairs(options.names(PATTERNS)) do
        support.on_both(it, "runs " .. name, function(device)
            local problem = problem_with(PATTERNS[name])
            local want = problem:exact()
            for _, chunk in ipairs { 64, 37, not problem.window and "stored" or nil } do
                local run = decode(problem, { bits = 16, chunk = chunk, device = device })
                vea.expect(run.out, want.out, { rel_l1 = support.BOUND })
                vea.expect(run.lse:maximum(-1e4), want.lse:maximum(-1e4), { max_abs = 2e-3 })
            end
        end)
    end

    it("has the bits of a cache that decodes token by token, with chunk = 1", function()
        local problem = problem_with { q_len = 6, kv_len = 195 }
        local run, cache = decode(problem, { bits = 4, chunk = 1 }), support.cache { batch = 1 }
        cache:append(problem.k:slice(2, 0, 189), problem.v:slice(2, 0, 189))
        for row = 0, 5 do
            local k, v = problem.k:slice(2, 189 + row, 190 + row), problem.v:slice(2, 189 + row, 190 + row)
            local out = cache:attention(problem.q:slice(2, row, row + 1), k, v, { splits = 1 }).out
            bits.expect_same(run.out:slice(2, row, row + 1), out, "row " .. row)
        end
    end)

    it("gives a part the bits that it has in the whole", function()
        local problem = problem_with { batch = 2, kv_lens = { 400, 300 }, sinks = { 0, 1, 2, 3 } }
        for _, splits in ipairs { 1, 3, "auto" } do
            local only = { batch = 1, head = 3, rows = { 70, 130 } }
            local part = decode(problem, { splits = splits, only = only })
            local whole = decode(problem, { splits = splits })
            bits.expect_same(part.out[0][0], whole.out[1][3]:slice(0, 70, 130), "splits " .. splits)
        end
    end)

    it("splits its error into K's, V's and the kernel's", function()
        local problem = problem_with { kv_len = 700, heads = 2, kv_heads = 1 }
        for exact, widths in pairs { v = { 4, 16 }, k = { 16, 4 } } do
            local budget = decode(problem, { bits = widths }):error_budget()
            local coded = exact == "k" and "v" or "k"
            assert.same({ "k", "v", "kernel", "output" }, budget.stages)
            assert.same({ coded, 0 }, { budget.largest, budget.unexplained.rel_l1 })
            assert.is_true(budget[exact].rel_l1 < 1e-12)
            assert.near(budget.total.rel_l1, budget[coded].rel_l1, 1e-3)
            assert.is_true(budget.kernel.rel_l1 > 0 and budget.kernel.rel_l1 < 1e-3, budget.kernel.rel_l1)
        end
    end)

    it("diagnoses too few bits, and tries more", function()
        local problem = problem_with { heads = 1, kv_heads = 1, q_len = 64, kv_len = 700, scale = 1 }
        local found = decode(problem, { bits = 4 }):diagnose()
        assert.same({ 1, "far_off", "k" }, { #found, found[1].code, found[1].stage })
        assert.matches("With bits = 8 ", found[1].remedy)
        assert.equal(0, #decode(problem):diagnose())
    end)

    it("refuses by name what a cache cannot express", function()
        raises("'decode' takes causal problems only", decode, problem_with { causal = false })
        raises("more queries than keys", decode, problem_with { causal = "top_left", kv_len = 9 })
        raises("does not take bias", decode, problem_with { bias = vea.zeros { 1, 1, 150, 400 } })
        raises("has no checkpoint qk", decode, problem_with(), { capture = { names = { "qk" } } })
        raises("bits must be", decode, problem_with(), { bits = 2 })
        raises("times one step, of up to 64 queries", vea.bench, "decode", problem_with())
    end)

    it("is replayed by a process that has not used it, and is not listed there", function()
        local path = scratch.folder() .. "/run.safetensors"
        decode(problem_with { q_len = 70 }, { bits = { 8, 4 }, splits = 2 }):save(path)
        local code = 'print(table.concat(vea.variants(), " "), vea.replay(%q).divergence)'
        local result = program.run { "-e", code:format(path) }
        assert.equal("reference pipelined hopper hopper_qk16\tnil\n", result.stdout, result.stderr)
    end)

    support.on_both(it, "passes vea check, at the bits that it is held to #large", function(device)
        needs.plain_build()
        local groups = { "precision", "masks", "padding", "relations" }
        local check = vea.check("decode", { bits = 4, device = device, groups = groups, save = false })
        assert.is_true(check.ok, tostring(check))
        assert.near(0.14, tonumber(tostring(check):match("values is ([%d.]+), of")), 0.03)
    end)

    it("is judged by a report, which advises more bits where they are needed", function()
        local path = scratch.folder() .. "/qkv.safetensors"
        local problem = problem_with { heads = 1, kv_heads = 1, q_len = 64, kv_len = 700 }
        vea.save(path, { q = problem.q * 4, k = problem.k, v = problem.v })
        local result = program.run { "report", path, "--causal", "bottom_right", "--bits", "4,8", "--check" }
        assert.equal(1, result.status, result.stderr)
        assert.matches("With decode (bits = { 4, 8 })", result.stdout, 1, true)
        assert.matches("KVCache(batch, kv_heads, head_dim, bits=(8, 8))", result.stdout, 1, true)
    end)

    it("is timed by vea bench #gpu #timed", function()
        needs.gpu("decode")
        local result = program.run { "bench", "--bits=8,4", "--length=1", "--kv-length=900", "--seconds=0.1" }
        assert.equal(0, result.status, result.stderr)
        assert.matches("decode +0%.%d+ +%- +%- +%- +%d", result.stdout)
    end)

    it("times a step again and again in a cache of one size #gpu #timed", function()
        needs.gpu("decode")
        local problem = problem_with({ batch = 2, q_len = 1, kv_len = 4096, window = { 3000, 0 } }):to("cuda")
        for _, l2 in ipairs { "hot", "cold" } do
            local timing = vea.bench("decode", problem, { bits = 4, samples = 20, seconds = 0.05, l2 = l2 })
            assert.equal(20, timing.samples)
            assert.is_true(timing.median_us > 0 and timing.tops > 0)
        end
    end)
end)
