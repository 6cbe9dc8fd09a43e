local bits = require "tests.support.bits"
local draws = require "tests.support.draws"
local gpu_cases = require "tests.support.gpu_cases"
local merge = require("vea.base.options").merge
local needs = require "tests.support.needs"
local quantizers = require "tests.support.quantizers"
local stream = require "tests.support.stream"
local vea = require "vea"

--- Scales a few stretches of rows or channels, each in one head, so that blocks differ in precision.
local function disturb(problem, draw)
    local is_f16 = problem.q.dtype == "f16"
    for _ = 1, draw(1, 4) do
        local name = draw { "q", "q", "k", "v", "v" }
        local tensor = problem.layout == "bnhd" and problem[name]:transpose(1, 2) or problem[name]
        local head = tensor[draw(0, tensor.shape[1] - 1)][draw(0, tensor.shape[2] - 1)]
        local axis = draw { 0, 0, 0, 1 }
        local length = head.shape[axis + 1]
        local from = draw(0, length - 1)
        local stretch = head:slice(axis, from, math.min(from + draw { 1, 1, 5, 100 }, length))
        stretch:copy(stretch * draw { 1e-4, 8, is_f16 and 8 or 300, is_f16 and 1e-3 or 1e5 })
    end
    if draw(1, 10) == 1 then
        problem[draw { "q", "q", "v" }]:fill(0.5)
    elseif draw(1, 5) == 1 then -- values that cancel
        local axis = problem.layout == "bnhd" and 1 or 2
        local shape = { unpack(problem.v.shape) }
        shape[axis + 1] = 1
        problem.q:copy(problem.q * draw { 0.1, 0.3, 0.5 })
        problem.v:copy(problem.v - problem.v:mean(axis):reshape(shape))
    elseif draw(1, 4) == 1 then -- rows that are nearly alike
        problem.q:copy(problem.q * draw { 0.3, 0.4, 0.5, 0.6 })
    end
    return problem
end

local function mixed_case(variant, seed)
    local problem, quantizer, settings, draw = gpu_cases.random(variant, seed)
    return disturb(gpu_cases.without_f64(problem), draw), quantizer, settings, draw
end

for _, variant in ipairs { "hopper", "hopper_qk16" } do
    describe(variant .. " with the guard #gpu #guard", function()
        it("makes its model's choices, and has its checkpoints and bits", function()
            needs.gpu(variant)
            local mixed_runs = 0
            local seeds = gpu_cases.for_each_seed(function(seed)
                local problem, quantizer, settings = mixed_case(variant, seed)
                local function attend(device, capture)
                    local more = { variant = variant, device = device, capture = capture }
                    return vea.attention(problem, merge(merge(quantizer, settings), more))
                end
                local model = attend("cpu", true)
                for _, capture in ipairs { false, true } do
                    local run, label = attend("cuda", capture), ("%s, capture %s"):format(problem, capture)
                    bits.expect_same(run.reasons, model.reasons, label .. ": reasons")
                    for _, name in ipairs(capture and gpu_cases.checkpoints or {}) do
                        local got, want = run.checkpoints[name], model.checkpoints[name]
                        bits.expect_same(got, want, label .. ": " .. name)
                    end
                    bits.expect_same(run.out, model.out, label .. ": out")
                    vea.expect(run.lse, model.lse, { rel_l1 = 1e-6 })
                end
                mixed_runs = mixed_runs + (model.precision.full % 1 > 0 and 1 or 0)
            end)
            assert.is_true(mixed_runs >= math.floor(seeds / 20))
        end)

        it("gives its model's bits in one call on a stream", function()
            needs.gpu(variant)
            gpu_cases.for_each_seed(function(seed)
                local problem, quantizer, settings, draw = mixed_case(variant, seed)
                settings.quantizer, settings.lse = quantizer, draw(1, 3) == 1
                local want = stream.attend(variant, problem, settings)
                quantizers.each(seed, function()
                    local got = stream.attend(variant, problem:to("cuda"), settings)
                    bits.expect_same(got, want, tostring(problem))
                end)
            end)
        end)

        it("gives its model's bits where a value is not finite, or a team shares a block", function()
            needs.gpu(variant)
            for seed, dtype in ipairs { "bf16", "f16", "f32" } do
                local draw = draws.new(seed)
                local sizes = { q_len = 70, kv_len = 1300, head_dim = 72, v_dim = 200, dtype = dtype }
                local problem = vea.generate(merge(sizes, { heads = 4, causal = "bottom_right" }))
                problem.q[0][3]:copy(problem.q[0][3] * 0.01)
                for head, name in ipairs { "q", "k", "v" } do
                    local length = problem[name].shape[3]
                    for _, value in ipairs { math.huge, -math.huge, 0 / 0 } do
                        problem[name]:set(0, head - 1, length - draw(1, 40), draw(0, 71), value)
                    end
                end
                local want = stream.attend(variant, problem, {})
                bits.expect_same(stream.attend(variant, problem:to("cuda"), {}), want, tostring(problem))
            end
        end)

        it("makes its model's choices where values repeat", function()
            needs.gpu(variant)
            for seed, dtype in ipairs { "bf16", "f16", "f32" } do
                local sizes = { heads = 24, q_len = 64, kv_len = 600, head_dim = 64 }
                local problem = vea.generate(merge(sizes, { dtype = dtype, seed = seed }))
                problem.q:copy(problem.q * 0.55)
                for head = 0, 23 do
                    local v, period = problem.v[0][head], ({ 40, 60, 100, 150, 200, 300 })[head % 6 + 1]
                    v:reshape({ -1, period, 64 }):copy(v:slice(0, 0, period) * 1)
                end
                if seed == 2 then
                    problem.mask = (vea.arange(600) - 300):abs():gt(90):reshape { 1, 1, 1, 600 }
                end
                local full = vea.attention(problem, { variant = variant, splits = 1 }).precision.full
                assert.is_true(full > 0 and full < 1, full)
                local want = stream.attend(variant, problem, { splits = 1 })
                for _, blocks in ipairs { 0, 1 } do
                    quantizers.in_attention(blocks, function()
                        local got = stream.attend(variant, problem:to("cuda"), { splits = 1 })
                        bits.expect_same(got, want, tostring(problem))
                    end)
                end
            end
        end)

        it("makes its model's choices in blocks that lie near its limits", function()
            needs.gpu(variant)
            for seed, head_dim in ipairs { 24, 64, 128, 256 } do
                local heads, sizes = 24, { q_len = 110 + 10 * seed, kv_len = 300, head_dim = head_dim }
                local problem = vea.generate(merge(sizes, { heads = heads, dtype = "bf16", seed = seed }))
                for head = 0, heads - 1 do
                    problem.q[0][head]:copy(problem.q[0][head] * (0.3 + head / 80))
                end
                for _, splits in ipairs { 1, 2 } do
                    local function attend(device)
                        return vea.attention(problem, { variant = variant, device = device, splits = splits })
                    end
                    local run, model = attend "cuda", attend "cpu"
                    assert.near(0.5, model.precision.full, 0.4)
                    bits.expect_same(run.reasons, model.reasons, tostring(problem))
                    bits.expect_same(run.out, model.out, tostring(problem))
                end
            end
        end)

        it("repeats its model's bits where the launches overlap #large", function()
            needs.gpu(variant)
            for seed, shape in ipairs {
                { 48, 48, 600, 600, 128 },
                { 64, 16, 2, 2000, 64 },
                { 24, 2, 7, 2000, 128 },
                { 16, 8, 40, 2000, 64 },
                { 40, 20, 300, 900, 64 },
            } do
                local heads, kv_heads, queries, keys, head_dim = unpack(shape)
                local problem = vea.generate {
                    heads = heads,
                    kv_heads = kv_heads,
                    q_len = queries,
                    kv_len = keys,
                    head_dim = head_dim,
                    causal = "bottom_right",
                    dtype = "bf16",
                }
                local draw = draws.new(seed)
                for head = 0, kv_heads - 1, 3 do -- the screen flags these
                    problem.k[0][head]:copy(problem.k[0][head] * 5)
                    disturb(problem, draw)
                end
                for _, splits in ipairs { 1, 3 } do
                    local want = stream.attend(variant, problem, { splits = splits })
                    local on_gpu = problem:to("cuda")
                    for _ = 1, 3 do
                        quantizers.each(seed, function()
                            local got = stream.attend(variant, on_gpu, { splits = splits })
                            bits.expect_same(got, want, tostring(problem))
                        end)
                    end
                end
            end
        end)
    end)
end
