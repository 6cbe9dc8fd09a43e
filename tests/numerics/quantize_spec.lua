local bits = require "tests.support.bits"
local devices = require "tests.support.devices"
local draws = require "tests.support.draws"
local ffi = require "ffi"
local raises = require "tests.support.raises"
local vea = require "vea"

-- The quantizers as the comments of core/quantize/ state them, on Lua arrays of one head's rows.

local rounder = ffi.new("float[1]")
local function f32(x)
    rounder[0] = x
    return rounder[0]
end

local function channel_mean(rows, channel)
    local total = 0
    for first = 1, #rows, 512 do
        local chunk = 0
        for strand = 0, 15 do
            local sum = 0
            for j = first + strand, math.min(first + 511, #rows), 16 do
                sum = f32(sum + rows[j][channel])
            end
            chunk = f32(chunk + sum)
        end
        total = f32(total + chunk)
    end
    return f32(total / #rows)
end

local function subtract_means(rows)
    local means = {}
    for channel = 1, #rows[1] do
        means[channel] = channel_mean(rows, channel)
        for _, row in ipairs(rows) do
            row[channel] = f32(row[channel] - means[channel])
        end
    end
    return means
end

local function dot_in_tree(row, means, first, count)
    if count > 8 then
        local half = count / 2
        return f32(dot_in_tree(row, means, first, half) + dot_in_tree(row, means, first + half, half))
    end
    local sum = 0
    for channel = first, math.min(first + 7, #row) do
        sum = f32(row[channel] * means[channel] + sum)
    end
    return sum
end

local function to_int8(rows, groups, clip)
    local function group_of(i)
        return math.floor((i - 1) / groups.span) * groups.ways
            + math.floor((i - 1) / groups.run) % groups.ways
            + 1
    end
    local tops, scales = {}, {}
    for i, row in ipairs(rows) do
        tops[group_of(i)] = math.max(tops[group_of(i)] or 0, math.max(unpack(row)), -math.min(unpack(row)))
    end
    for group = 1, math.ceil(#rows / groups.span) * groups.ways do
        tops[group] = math.max(f32(f32(clip) * (tops[group] or 0)), f32(1e-30))
        scales[group] = tops[group] / 127
    end
    for i, row in ipairs(rows) do
        for channel, x in ipairs(row) do
            row[channel] = math.max(-127, math.min(127, f32(x * f32(127 / tops[group_of(i)]))))
        end
    end
    return vea.tensor(rows):to("i8"), vea.tensor(scales)
end

local function to_e4m3(rows, range)
    local scales = {}
    for channel = 1, #rows[1] do
        local top = f32(1e-30)
        for _, row in ipairs(rows) do
            top = math.max(top, math.abs(row[channel]))
        end
        scales[channel] = top / f32(range)
        for _, row in ipairs(rows) do
            row[channel] = row[channel] * f32(f32(range) / top)
        end
    end
    return vea.tensor(rows):to("e4m3"), vea.tensor(scales)
end

local function first_head(tensor)
    return tensor:select(0, 0):select(0, 0)
end

local function expect_as_stated(problem, inputs)
    local settings, want = inputs.options, {}
    local q, k, v =
        first_head(problem.q):totable(), first_head(problem.k):totable(), first_head(problem.v):totable()
    if settings.smooth_k then
        local means, offsets = subtract_means(k), {}
        for i, row in ipairs(q) do
            offsets[i] = f32(problem.scale) * dot_in_tree(row, means, 1, 256)
        end
        want.lse_offset = vea.tensor(offsets)
    end
    want.v_mean = settings.smooth_v and vea.tensor(subtract_means(v)) or nil
    want.q, want.q_scale = to_int8(q, inputs.q_groups, settings.q_clip)
    want.k, want.k_scale = to_int8(k, inputs.k_groups, settings.k_clip)
    want.v, want.v_scale = to_e4m3(v, settings.v_range)
    for name, tensor in pairs(want) do
        bits.expect_same(first_head(inputs[name]), tensor, name)
    end
    assert.equal(settings.smooth_k, inputs.lse_offset ~= nil)
    assert.equal(settings.smooth_v, inputs.v_mean ~= nil)
end

local function random_settings(draw, variant)
    if variant == "hopper_qk16" then
        return {
            v_range = draw { 2.25, 448 },
            smooth_k = draw { true, false },
            smooth_v = draw { true, false },
        }
    end
    return {
        v_range = draw { 2.25, 0.3, 448 },
        q_clip = draw { 1, 0.4, 3 },
        k_clip = draw { 1, 0.7, 1.1 },
        smooth_k = draw { true, false },
        smooth_v = draw { true, false },
        granularity = variant == "hopper" and draw { "block", "warp", "thread" } or nil,
    }
end

describe("problem:quantize", function()
    it("has the prototype's defaults and groups for reference and pipelined", function()
        for _, variant in ipairs { "reference", "pipelined" } do
            local problem = vea.generate { q_len = 65, kv_len = 129, heads = 4, kv_heads = 2 }
            local inputs = problem:quantize(variant)
            assert.same({
                v_range = 2.25,
                q_clip = 1,
                k_clip = 1,
                smooth_k = true,
                smooth_v = false,
                granularity = "warp",
            }, inputs.options)
            assert.same({ { 1, 4, 3 }, { 1, 2, 3 } }, { inputs.q_scale.shape, inputs.k_scale.shape })
            assert.same({ { span = 32, ways = 1, run = 1 }, 64 }, { inputs.q_groups, inputs.k_groups.span })
            assert.equal(problem, inputs.problem)
        end
    end)

    it("rounds ties to even, and clips at 127", function()
        local row = vea.tensor { { { { 254, 0.5, 1.5, 2.5, -0.5, -1.5, 126.5, -200 } } } }
        local inputs = vea.problem({ q = row, k = row, v = row }):quantize("reference", { q_clip = 0.5 })
        assert.same({ 127, 0, 2, 2, 0, -2, 126, -127 }, inputs.q:totable()[1][1][1])
        assert.equal(1, inputs.q_scale:get(0, 0, 0))
    end)

    for _, variant in ipairs { "reference", "pipelined", "hopper" } do
        it("gives the bits that the docs state: " .. variant, function()
            local draw = draws.new(3)
            for _ = 1, 12 do
                local problem = vea.generate {
                    kind = "outliers",
                    seed = draw(0, 99),
                    q_len = draw(1, 300),
                    kv_len = draw(1, 1600),
                    head_dim = draw(1, 40),
                }
                local settings = random_settings(draw, variant)
                settings.one_pass = false
                expect_as_stated(problem, problem:quantize(variant, settings))
            end
        end)
    end

    for _, variant in ipairs(devices.built_in) do
        it("treats each head and batch entry as a problem of its own: " .. variant, function()
            local problem = vea.generate { batch = 2, heads = 4, kv_heads = 2, kv_len = 600, head_dim = 24 }
            local function last(tensor)
                return tensor:slice(0, 1, 2):slice(1, tensor.shape[2] - 1, tensor.shape[2])
            end
            local settings = { smooth_k = true, smooth_v = true }
            local whole = problem:quantize(variant, settings)
            local alone = vea.problem { q = last(problem.q), k = last(problem.k), v = last(problem.v) }
            alone = alone:quantize(variant, settings)
            for _, name in ipairs(bits.input_tensors) do
                if whole[name] or alone[name] then
                    bits.expect_same(last(whole[name]), alone[name], name)
                end
            end
        end)

        it("ignores whatever the padding holds: " .. variant, function()
            local padded = vea.generate { kv_len = 700, kv_lens = { 530 }, head_dim = 32 }
            local cut =
                vea.problem { q = padded.q, k = padded.k:slice(2, 0, 530), v = padded.v:slice(2, 0, 530) }
            padded.k:slice(2, 530, 700):fill(0 / 0)
            padded.v:slice(2, 530, 700):fill(1e30)
            local settings = { variant = variant, device = "cpu", smooth_v = true, splits = 1 }
            local got, want = vea.attention(padded, settings), vea.attention(cut, settings)
            vea.expect(got.out, want.out)
            vea.expect(got.lse, want.lse)
        end)

        devices.on_vector_paths(it, "gives the plain path's bits: " .. variant, function(path)
            local draw = draws.new(4)
            for _ = 1, 15 do
                local made = draws.problem_options(draw, { q_len = 200, kv_len = 1200, head_dim = 128 })
                local settings = random_settings(draw, variant)
                local function quantize()
                    return vea.generate(made):quantize(variant, settings)
                end
                bits.expect_same_inputs(
                    devices.with_cpu({ path = path, threads = draw(1, 5) }, quantize),
                    devices.with_cpu({ path = "plain", threads = 1 }, quantize),
                    path
                )
            end
        end)
    end

    for _, variant in ipairs { "hopper", "hopper_qk16" } do
        devices.on_vector_paths(
            it,
            "gives the plain path's bits with every field: " .. variant,
            function(path)
                for seed = 1, tonumber(os.getenv("VEA_SEEDS")) or 20 do
                    local draw = draws.new(seed)
                    local problem = vea.generate(
                        draws.pattern_options(draw, { q_len = 150, kv_len = 700, head_dim = 80 })
                    )
                    local settings = draws.newer_options(draw, variant)
                    local function quantize()
                        return problem:quantize(variant, settings)
                    end
                    bits.expect_same_inputs(
                        devices.with_cpu({ path = path, threads = draw(1, 5) }, quantize),
                        devices.with_cpu({ path = "plain", threads = 1 }, quantize),
                        "seed " .. seed
                    )
                end
            end
        )
    end

    it("names the first non-finite value, in the tensor's own layout", function()
        local problem = vea.generate { heads = 3, kv_len = 2000, head_dim = 8, layout = "bnhd" }
        problem.k:set(0, 1900, 0, 0, 0 / 0)
        problem.k:set(0, 700, 2, 5, -math.huge)
        raises("k has a non-finite value, -inf, at [0, 700, 2, 5]", problem.quantize, problem, "reference")
    end)

    it("refuses finite values that overflow FP32 on the way", function()
        local problem = vea.generate {}
        problem.k:fill(3e38)
        raises("FP32", problem.quantize, problem, "reference")
    end)

    it("refuses bad options", function()
        local problem = vea.generate {}
        raises('did you mean "v_range"', problem.quantize, problem, "reference", { vrange = 2 })
        raises(
            "q_clip is 0, and must be positive",
            problem.quantize,
            problem,
            "reference",
            { q_clip = 0 }
        )
        raises("smooth_k must be a boolean", problem.quantize, problem, "reference", { smooth_k = 1 })
        raises("granularity", problem.quantize, problem, "reference", { granularity = "thread" })
        raises("pipelined", problem.quantize, problem, "pipelind")
        raises("must be a problem", problem.quantize, "reference")
    end)
end)
