local devices = require "tests.support.devices"
local draws = require "tests.support.draws"
local engine = require "vea.recipes.engine"
local merge = require("vea.base.options").merge
local needs = require "tests.support.needs"
local pattern = require "vea.attention.pattern"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local support = require "tests.recipes.support"
local vea = require "vea"

local SMALL = { q_len = 70, kv_len = 300, head_dim = 40 }

local function expect_exact(run, problem)
    local exact = problem:exact { device = "cpu" }
    for _, name in ipairs { "out", "lse" } do
        local statistics = exact[name]:statistics()
        local largest = exact[name]:numel() > statistics.infinities
                and math.max(-statistics.min, statistics.max)
            or 0
        vea.expect(run[name], exact[name], { max_abs = 1e-12 * math.max(largest, 1) })
    end
end

local function power_of_two(exp, x)
    if not exp or exp == "exact" then
        return x:exp2()
    elseif exp == "linear" then
        return power_of_two({ 1, 1 }, x + 0.75) / 1.75
    end
    local whole, value = x:maximum(-2000):floor(), 0
    for degree, coefficient in ipairs(exp) do
        value = value + coefficient * (x:maximum(-2000) - whole) ^ (degree - 1)
    end
    return whole:exp2() * value
end

--- One scale for the whole head is that of its largest P, which an extra row of ones gives to each tile.
local function round_p(p, rounding)
    local function is_whole(block)
        return block and block[1] == 0 and block[2] == 0
    end
    local has_ones = is_whole(rounding.block) or is_whole(rounding.outer) or rounding.format == "nvfp4"
    return has_ones
            and vea.cat({ p, p[{ { 0, 1 } }] * 0 + 1 }):fake_quantize(rounding):slice(0, 0, p.shape[1])
        or p:fake_quantize(rounding)
end

--- The online softmax of docs/recipes.md, for matrices of logits and values.
local function by_definition(fields, logits, v)
    local accumulate, keys = fields.accumulate or {}, logits.shape[2]
    local top = vea.zeros({ logits.shape[1], 1 }, { dtype = "f64" }):fill(-1e300)
    local reference, denominator, total, partial = top, 0, 0, 0
    for first = 0, keys - 1, fields.tile_keys do
        local last = math.min(first + fields.tile_keys, keys)
        local tile, before = logits:slice(1, first, last), reference
        local tile_top = tile:max(1, { keep = true })
        top = top:maximum(tile_top)
        reference = fields.maximum == "tile" and vea.where(tile_top:gt(-math.huge), tile_top, before) or top
        local rescale, p =
            (before - reference):exp(), power_of_two(fields.exp, (tile - reference) / math.log(2))
        local rounded = fields.p and round_p(p, fields.p) or p
        denominator = denominator * rescale
            + (fields.denominator == "rounded" and rounded or p):sum(1, { keep = true })
        total, partial = total * rescale, partial * rescale
        local from, flush = first, accumulate.flush or fields.tile_keys
        for key = first + 1, last do
            if key == last or key % (accumulate.step or math.huge) == 0 then
                partial = partial + rounded:slice(1, from - first, key - first):matmul(v:slice(0, from, key))
                if accumulate.format then
                    partial = partial:fake_quantize {
                        format = accumulate.format,
                        scale = "none",
                        rounding = accumulate.rounding,
                    }
                end
                if flush > 0 and key % flush == 0 then
                    total, partial = total + partial, 0
                end
                from = key
            end
        end
    end
    return (total + partial) / denominator
end

describe("a recipe", function()
    teardown(support.forget_recipes)

    it("that rounds nothing equals exact to 1e-12, on every kind of problem", function()
        for seed = 1, 120 do
            local draw = draws.new(seed)
            local problem = vea.generate(draws.pattern_options(draw, SMALL))
            local fields = seed % 3 == 0 and {}
                or seed % 3 == 1 and support.draw_fields(draw)
                or support.draw_cache_fields(draw, problem.sizes.head_dim)
            for _, name in ipairs { "q", "k", "p", "v", "exp", "accumulate", "output", "skip" } do
                fields[name] = nil
            end
            local run = support.run(fields, problem)
            assert.equal("f64", run.out.dtype)
            expect_exact(run, problem)
        end
    end)

    it("that rounds only Q, K and V equals exact on the rounded tensors", function()
        for seed = 1, 40 do
            local draw = draws.new(seed)
            local given =
                merge(draws.problem_options(draw, SMALL), { layout = "bhnd", causal = false, dtype = "f64" })
            given.kv_lens = nil
            local problem, fields, rounded = vea.generate(given), { tile_keys = draw { 7, 48, 128 } }, {}
            for _, name in ipairs { "q", "k", "v" } do
                local is_standard_v = name == "v" and seed % 2 == 0
                local modes = { "nearest", "zero", not is_standard_v and "stochastic" or nil }
                repeat
                    fields[name] = support.draw_rounding(draw, modes)
                until name ~= "v" or (fields.v.format:find("fp") ~= nil) == is_standard_v
                local dims = is_standard_v and { 2, 3 } or { 2, 2 }
                rounded[name] =
                    problem[name]:transpose(unpack(dims)):fake_quantize(fields[name]):transpose(unpack(dims))
            end
            expect_exact(support.run(fields, problem), problem:with(rounded))
        end
    end)

    it("has the softmax, P and sums of its definition", function()
        for seed = 1, 120 do
            local draw = draws.new(seed)
            local fields = support.draw_softmax(draw, { "nearest", "zero" })
            local sizes =
                { q_len = draw(1, 60), kv_len = draw(60, 230), head_dim = draw(1, 20), v_dim = draw(1, 9) }
            local causal = draw { false, "bottom_right" }
            local problem =
                vea.generate(merge(sizes, { seed = seed, dtype = "f64", causal = causal, scale = 0.7 }))
            local seen = pattern.tiles(problem, 1, 1)[0][0]
            local logits =
                vea.where(seen, problem.q[0][0]:matmul(problem.k[0][0]:transpose(0, 1)) * 0.7, -math.huge)
            local want = by_definition(fields, logits, problem.v[0][0])
            vea.expect(support.run(fields, problem).out[0][0], want, { max_abs = 1e-11 })
        end
    end)

    it("takes out the means, evens out Q against K, and spreads an outlier", function()
        local problem =
            vea.generate { heads = 2, kv_heads = 1, q_len = 64, kv_len = 50, head_dim = 32, dtype = "f64" }
        local uneven =
            problem:with { q = (problem.q + 3) * (vea.arange(32) + 1), k = problem.k - 5, v = problem.v + 2 }
        local changed =
            engine.operands({ smooth_q = 32, smooth_k = true, smooth_v = true, balance = true }, uneven)
        for _, block in ipairs { changed.q:slice(2, 0, 32), changed.q:slice(2, 32), changed.k, changed.v } do
            vea.expect(block:mean(2), 0, { max_abs = 1e-12 })
        end
        vea.expect((changed.q[0] ^ 2):mean(0):mean(0), (changed.k[0][0] ^ 2):mean(0), { rel_l1 = 0.002 })
        local spike = vea.zeros(problem.q.shape, { dtype = "f64" })
        spike[{ {}, {}, {}, 5 }] = 1
        vea.expect(
            engine.operands({ rotate = true }, problem:with { q = spike }).q:abs(),
            32 ^ -0.5,
            { max_abs = 1e-15 }
        )
    end)

    it("gives the same bits on any path and threads, for any part, with or without a capture", function()
        for seed = 1, 60 do
            local draw = draws.new(seed)
            local problem =
                vea.generate(draws.pattern_options(draw, { q_len = 150, kv_len = 150, head_dim = 12 }))
            local sizes = problem.sizes
            local fields = seed % 2 == 0 and support.draw_fields(draw)
                or support.draw_cache_fields(draw, sizes.head_dim)
            local whole = support.run(fields, problem)
            local from, head = draw(0, sizes.q_len - 1), draw(0, sizes.heads - 1)
            local only = { head = head, rows = { from, draw(from + 1, sizes.q_len) } }
            local part = devices.with_cpu({ path = draw(vea.cpu().paths), threads = draw(1, 3) }, function()
                return support.run(fields, problem, { only = only, capture = draw { false, true } })
            end)
            local index = { {}, { head, head + 1 }, only.rows }
            vea.expect(part.lse, whole.lse[index])
            vea.expect(part.out, whole.out[problem.layout == "bhnd" and index or { {}, index[3], index[2] }])
        end
    end)

    -- Scales near 1 take a faster way, in FP32.
    it("rounds a tensor alike at any magnitude, ties included", function()
        local ties = (vea.randn({ 64, 64 }, { dtype = "f64" }) * 16):round():clamp(-28, 28) / 4
        for _, tensor in ipairs { ties, vea.randn({ 64, 70 }, { dtype = "f64" }) ^ 9 } do
            for _, rounding in ipairs { "nvfp4", "e5m2", "int4", "uint24", { format = "e2m1", range = 8 } } do
                local want = tensor:fake_quantize(rounding)
                for _, power in ipairs { -400, -130, -80, -70, 70, 80, 120, 400 } do
                    local got = (tensor * 2 ^ power):fake_quantize(rounding) / 2 ^ power
                    vea.expect(got:bits(), want:bits())
                end
            end
        end
    end)

    it("is not moved by hidden keys, padded queries or other packed sequences", function()
        for seed = 1, 20 do
            local draw = draws.new(seed)
            local fields = support.draw_fields(draw)
            local mask = vea.arange(90):ge(17):reshape { 1, 1, 1, 90 }
            local problem = vea.generate {
                q_len = 50,
                kv_len = 90,
                head_dim = 16,
                q_lens = { 41 },
                kv_lens = { 80 },
                mask = mask,
            }
            local spoiled = { q = problem.q:clone(), k = problem.k:clone(), v = problem.v:clone() }
            spoiled.q[{ 0, 0, { 41, 50 } }], spoiled.k[{ 0, 0, { 0, 17 } }], spoiled.v[{ 0, 0, { 80, 90 } }] =
                0 / 0, 1e30, 0 / 0
            vea.expect(support.run(fields, problem:with(spoiled)).out, support.run(fields, problem).out)

            local packed = vea.generate {
                q_len = 50,
                kv_len = 90,
                head_dim = 16,
                cu_seqlens_q = { 0, 13, 50 },
                cu_seqlens_k = { 0, 21, 90 },
            }
            local alone = vea.problem {
                q = packed.q:slice(2, 13),
                k = packed.k:slice(2, 21),
                v = packed.v:slice(2, 21),
            }
            for _, name in ipairs { "q", "k", "p", "v", "accumulate" } do
                fields[name] = fields[name] and merge(fields[name], { rounding = "nearest" })
            end
            vea.expect(support.run(fields, packed).out:slice(2, 13), support.run(fields, alone).out)
        end
    end)

    it("captures a history that leads to its result", function()
        local problem =
            vea.generate { heads = 2, q_len = 40, kv_len = 100, head_dim = 8, causal = "bottom_right" }
        local fields = { p = "e4m3", smooth_k = true, smooth_v = true, tile_keys = 32, maximum = "tile" }
        local run = support.run(merge(fields, { denominator = "rounded" }), problem, { capture = true })
        local seen, tight = run.checkpoints, { max_abs = 1e-12 }
        local logits = problem.q:to("f64"):matmul(problem.k:transpose(2, 3)) * problem.scale
        vea.expect(
            seen.qk[{ {}, {}, 1 }][{ {}, {}, { 3, 40 } }],
            logits[{ {}, {}, { 3, 40 }, { 32, 64 } }],
            tight
        )
        vea.expect(seen.m[{ {}, {}, 1 }] * math.log(2), seen.qk[{ {}, {}, 1 }]:max(3), tight)
        vea.expect(seen.p[{ {}, {}, 1 }]:max(3), 1, { max_abs = 1e-7 })
        local rescale = seen.rescale[{ {}, {}, 2 }]:reshape { 1, 2, 40, 1 }
        vea.expect(
            seen.d[{ {}, {}, 2 }],
            seen.d[{ {}, {}, 1 }] * rescale + seen.p[{ {}, {}, 2 }]:sum(3, { keep = true }),
            tight
        )
        vea.expect(
            seen.ro[{ {}, {}, 2 }],
            seen.ro[{ {}, {}, 1 }] * rescale + seen.pv[{ {}, {}, 2 }],
            { rel_l1 = 1e-14 }
        )
        vea.expect(run.out, seen.ro[{ {}, {}, 3 }] * seen.reciprocal:reshape { 1, 2, 40, 1 }, tight)
    end)

    it("rounds its output once, into the dtype of that format", function()
        local problem = vea.generate { q_len = 9, kv_len = 20, head_dim = 8, layout = "bnhd", heads = 2 }
        local exact = support.run({}, problem).out
        for format, dtype in pairs { bf16 = "bf16", e4m3 = "e4m3", f32 = "f32", e3m4 = "f32" } do
            local out = support.run({ output = format }, problem).out
            assert.equal(dtype, out.dtype)
            vea.expect(out, exact:fake_quantize { format = format, scale = "none" })
        end
        local by_head = { format = "int4", scale = "f32" }
        vea.expect(
            support.run({ output = by_head }, problem).out:transpose(1, 2),
            exact:transpose(1, 2):fake_quantize(by_head)
        )
        local large = problem:with { v = problem.v * 0 + 1e6 }
        vea.expect(support.run({}, large, { out_dtype = "f16" }).out, 65504)
    end)

    it("refuses a NaN or infinity that a row would see, by its place", function()
        local problem =
            vea.generate { batch = 2, heads = 2, q_len = 9, kv_len = 20, head_dim = 8, layout = "bnhd" }
        for name, value in pairs { q = 0 / 0, k = math.huge, v = -math.huge } do
            local spoiled = problem:with { [name] = problem[name]:clone():set(1, 7, 0, 5, value) }
            local message = name .. " has a NaN or infinity at batch 1, head 0, row 7, channel 5"
            raises(message, support.run, { v = "e4m3", smooth_k = true }, spoiled)
        end
    end)

    it("needs no more memory for ten times the keys", function()
        needs.plain_build()
        local result = program.lua [[
            local function peak()
                return require("vea.base.files").read("/proc/self/status"):match("VmHWM:%s*(%d+)") / 1024
            end
            vea.cpu { threads = 2 }
            local fp4 = vea.recipe { base = "nvfp4", smooth_q = true, smooth_k = true, rotate = true }
            local keys = vea.randn({ 1, 1, 200000, 64 }, { dtype = "bf16" })
            for _, count in ipairs { 20000, 200000 } do
                local kv = keys:slice(2, 0, count)
                local problem = vea.problem { q = keys:slice(2, 0, 16), k = kv, v = kv }
                vea.attention(problem, { variant = fp4, device = "cpu" })
                print(peak())
            end]]
        local short, long = result.stdout:match("^(%S+)\n(%S+)\n$")
        assert.is_true(long - short < 1, result.stdout .. result.stderr)
    end)
end)
