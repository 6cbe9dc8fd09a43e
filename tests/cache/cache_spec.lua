local bits = require "tests.support.bits"
local options = require "vea.base.options"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local support = require "tests.cache.support"
local vea = require "vea"

local fill, step, tokens, on_both = support.fill, support.step, support.tokens, support.on_both

--- The run's problem, run again from an empty cache.
local function again(run)
    local settings = { variant = "decode", device = run.device, splits = run.splits }
    return vea.attention(run.problem, options.merge(run.options, settings))
end

describe("vea.cache", function()
    on_both(it, "attends to its values", function(device)
        local cache = support.cache { device = device, v_dim = 24, bits = { 8, 4 } }
        fill(cache, 500, 1, { 500, 140 })
        local run = step(cache, 3, 2, { lens = { 3, 2 }, softcap = 5, scale = 0.3, sinks = { 0, 1, -1, 2 } })
        assert.same({ 503, 142 }, cache.lengths:totable())
        assert.equal(cache.device, run.out.device)
        local k, v = cache:values()
        local read = { q = run.problem.q:to("f32"), k = k:to("cpu"), v = v:to("cpu") }
        local want = run.problem:with(read):exact()
        vea.expect(run.out, want.out, { rel_l1 = support.BOUND })
        vea.expect(run.lse[0], want.lse[0], { max_abs = 2e-3 })
    end)

    it("takes lens in place of the options", function()
        local cache = support.cache()
        local k, v, q = tokens(cache, 3, 1)
        cache:append(k, v, { 3, 1 }):append(k, v, 2)
        cache:attention(q, k, v, vea.tensor({ 0, 2 }, { dtype = "i32" }))
        assert.same({ 5, 5 }, cache.lengths:totable())
        raises("unknown option 1", cache.attention, cache, q, k, v, { 1, 1, scale = 1 })
    end)

    it("takes the options right after q, and gives an empty sequence zeros", function()
        local cache = support.cache()
        local _, _, q = tokens(cache, 1, 1)
        assert.equal(0, cache:attention(q).out:abs():max())
        fill(cache, 9, 1, vea.tensor({ 0, 9 }, { dtype = "i32" }))
        local run = cache:attention(q, { out_dtype = "f32", splits = 2 })
        assert.same({ "f32", 0, -math.huge }, { run.out.dtype, run.out[0]:abs():max(), run.lse[0]:max() })
        vea.expect(run.out, run.problem:exact().out, { rel_l1 = support.BOUND })
    end)

    it("makes no problem until one is asked for, and a run stays right whatever changes", function()
        local cache = support.cache()
        local k, v, q = tokens(cache, 400, 1)
        local given = { k = k:clone(), v = v:clone() }
        local run = cache:append(k, v):attention(q:slice(2, 399, 400))
        assert.is_nil(rawget(run, "problem"))
        for _, tensor in ipairs { q, k, v } do
            tensor:fill(0 / 0)
        end
        fill(cache:reorder({ 1, 1 }):crop(100), 300, 2)
        bits.expect_same(run.problem.k, given.k, "k")
        bits.expect_same(run.problem.v, given.v, "v")
        support.expect_same_results(again(run), run)
    end)

    for seed = 1, 3 do
        it("gives runs whose problems have their bits, after random changes, seed " .. seed, function()
            math.randomseed(seed)
            local dtype = ({ "bf16", "f16", "f32" })[seed % 3 + 1]
            local cache = support.cache { kv_heads = 1, head_dim = 8, max_tokens = 9000, dtype = dtype }
            local runs = {}
            for turn = 1, 30 do
                local lengths, count = cache.lengths:totable(), ({ 1, 5, 64, 70, 200 })[math.random(5)]
                local lens, kind = { count, math.random(0, count) }, math.random(8)
                if kind <= 2 then
                    local depth = kind == 1 and 64 or 200
                    for index, length in ipairs(lengths) do
                        lengths[index] = math.max(length - math.random(0, depth), 0)
                    end
                    cache:crop(lengths)
                elseif kind == 3 then
                    cache:reorder { math.random(0, 1), math.random(0, 1) }
                end
                local k, v, q = tokens(cache, count, turn)
                runs[turn] = kind == 4 and cache:attention(q, { lens = lens })
                    or cache:attention(q, k, v, { lens = lens })
            end
            for turn, run in ipairs(runs) do
                support.expect_same_results(again(run), run, "turn " .. turn)
            end
        end)
    end

    it("gives a run that prints, explains itself, and is saved and replayed", function()
        local run = step(fill(support.cache { bits = { 4, 8 }, window = 400 }, 700, 1), 2, 2)
        assert.matches("^run: decode on the CPU.*2 queries, 702 keys.*window { 400, 0 }", tostring(run))
        local budget = run:error_budget()
        assert.equal("k", budget.largest)
        assert.equal(0, budget.unexplained.rel_l1)
        assert.matches("bits = .* would help most", budget.advice)
        local path = scratch.folder() .. "/step.safetensors"
        run:save(path)
        assert.same({ 4, 8 }, vea.load_run(path).options.bits)
        assert.is_nil(vea.replay(path).divergence)
    end)

    on_both(it, "shows a page's codes, steps and centres", function(device)
        local cache = fill(support.cache { device = device, bits = { 4, 8 } }, 330, 1)
        local page, k, v = cache:page { batch = 1, kv_head = 1, page = 1 }, cache:values()
        for side, values in pairs { [page.k] = k, [page.v] = v } do
            local decoded = ((side.codes + side.centres) * side.steps):to("f32")
            bits.expect_same(decoded, values[1][1]:slice(0, 128, 256), "the page")
        end
        assert.same({ -8, 7, { 1, 32 } }, { page.k.codes:min(), page.k.codes:max(), page.k.steps.shape })
        assert.same({ -128, 127, { 128, 1 } }, { page.v.codes:min(), page.v.codes:max(), page.v.steps.shape })
        raises("has 2 full pages", cache.page, cache, { page = 2 })

        local wide = fill(support.cache { device = device, bits = 16, dtype = "f16" }, 256, 1)
        bits.expect_same(wide:page({ page = 1 }).k.codes, tokens(wide, 256, 1)[0][0]:slice(0, 128), "floats")
    end)

    it("takes under 30% of bf16's bytes at 4 bits", function()
        local cache = support.cache { batch = 1, kv_heads = 1, head_dim = 128, max_tokens = 32768 }
        local share = cache.nbytes / (2 * 32768 * 128 * 2)
        assert.is_true(share > 0.25 and share < 0.3, share)
        assert.matches("K in 4 bits and V in 4, 0 of 32768 tokens", tostring(cache))
    end)

    on_both(it, "refuses what does not fit, and changes nothing", function(device)
        for cause, limit in pairs { max_tokens = { max_tokens = 300 }, pool = { total_tokens = 400 } } do
            local cache = fill(support.cache(options.merge(limit, { device = device })), 200, 1)
            local before = cache:values()
            raises(cause, fill, cache, 400, 2, { 1, 400 })
            raises(cause, step, cache, 400, 2)
            raises("cannot crop sequence 1", cache.crop, cache, { 5, 201 })
            raises("sinks", step, cache, 1, 2, { sinks = { 1 } })
            bits.expect_same(cache:values(), before, "k")
            local run = step(cache, 1, 3)
            assert.same({ 201, 201 }, cache.lengths:totable())
            support.expect_same_results(again(run), run)
        end
    end)

    it("names what is wrong with a call", function()
        for cause, given in pairs {
            ["bits must be"] = { bits = 5 },
            ["bits of V must be"] = { bits = { 8, 3 } },
            ["a pair of those"] = { bits = { 8, 4, 4 } },
            ["head_dim must be from 1 to 256"] = { head_dim = 257 },
            ["dtype must be"] = { dtype = "f64" },
            ['unknown option "windows"'] = { windows = 5 },
        } do
            raises(cause, support.cache, given)
        end
        raises("bits must be", vea.cache, { batch = 1, kv_heads = 1, head_dim = 8 })
        local cache = support.cache()
        local k, v, q = tokens(cache, 3, 1)
        raises("k is f32 [2, 2, 3, 32], and this cache takes bf16 [2,", cache.append, cache, k:to("f32"), v)
        raises("v must be a tensor", cache.attention, cache, q, k)
        raises("lens of sequence 1 must be", cache.append, cache, k, v, { lens = { 1, 4 } })
        raises("a number for each of the 2 sequences, not 3", cache.crop, cache, { 0, 0, 0 })
        raises("the index of sequence 0 must be an integer from 0 to 1", cache.reorder, cache, { 2, 0 })
        raises("heads", cache.attention, cache, q:slice(1, 0, 3))
    end)
end)
