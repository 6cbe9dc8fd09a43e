local bits = require "tests.support.bits"
local draws = require "tests.support.draws"
local gpu_cases = require "tests.support.gpu_cases"
local merge = require("vea.base.options").merge
local needs = require "tests.support.needs"
local quantizers = require "tests.support.quantizers"
local raises = require "tests.support.raises"
local stream = require "tests.support.stream"
local vea = require "vea"

local function generate(sizes)
    return vea.generate(merge({ dtype = "bf16" }, sizes))
end

for _, variant in ipairs { "hopper", "hopper_qk16" } do
    describe(variant .. " in one launch #gpu #short", function()
        --- With so many blocks in a job, for each of `counts`. "" leaves the choice to the core.
        local function expect_model(problem, counts, settings)
            settings = settings or {}
            local want, on_gpu = stream.attend(variant, problem, settings), problem:to("cuda")
            for _, blocks in ipairs(counts) do
                quantizers.in_attention(blocks, function()
                    local got, _, workspace = stream.attend(variant, on_gpu, settings)
                    bits.expect_same(got, want, tostring(problem))
                    assert.equal(255, workspace:slice(0, 0, 256):min(), "another kernel made codes")
                end)
            end
        end

        it("equals its model on random shapes, bands and options", function()
            needs.gpu(variant)
            gpu_cases.for_each_seed(function(seed)
                local draw = draws.new(seed)
                local kv_heads, queries = draw(1, 3), draw(16, 330)
                local band = draw { "none", "none", "top_left", "bottom_right", "window" }
                local keys = band == "none" and draw(3, 700)
                    or band == "bottom_right" and queries + draw(0, 400)
                    or queries
                local head_dim = draw { 64, 64, 128, 128, 40, 72 }
                local problem = generate {
                    seed = seed,
                    batch = draw(1, 2),
                    heads = kv_heads * draw { 1, 1, 2, 3 },
                    kv_heads = kv_heads,
                    q_len = queries,
                    kv_len = keys,
                    head_dim = head_dim,
                    v_dim = draw { head_dim, head_dim, 32 },
                    causal = (band == "top_left" or band == "bottom_right") and band or nil,
                    window = band == "window" and { draw(0, 150), draw(0, 50) } or nil,
                    dtype = draw { "bf16", "f16" },
                    layout = draw { "bhnd", "bnhd" },
                }
                problem.q:copy(problem.q * draw { 1, 1, 1, 1.6, 4, 1e-3 })
                local quantizer = { guard = draw(1, 4) > 1, smooth_k = draw(1, 4) > 1 }
                quantizer.granularity = variant == "hopper" and draw { "thread", "thread", "warp" } or nil
                local settings = { quantizer = quantizer, out_dtype = draw { "bf16", "f16" }, splits = 1 }
                expect_model(problem, { draw(1, 3), draw(4, 8) }, settings)
            end)
        end)

        it("is the default for a small call", function()
            needs.gpu(variant)
            expect_model(generate { heads = 2, q_len = 64, kv_len = 64, head_dim = 64 }, { "" })
        end)

        it("redoes the blocks that fail late, among many jobs", function()
            needs.gpu(variant)
            for _, head_dim in ipairs { 64, 128 } do
                local problem =
                    generate { batch = 5, heads = 30, q_len = 130, kv_len = 140, head_dim = head_dim }
                for head = 0, 149, 7 do
                    local row = problem.q[{ head % 5, head % 30, 3 * head % 130 }]
                    row:copy(row * 50)
                end
                problem.v:select(1, 4):slice(1, 0, 1):fill(1e6)
                expect_model(problem, { 1, 2, 4 })
            end
        end)

        it("sends on to FP32 a lone block, and a head whose sample has few values", function()
            needs.gpu(variant)
            local sizes = { batch = 5, heads = 30, q_len = 130, kv_len = 140, head_dim = 64 }
            local flat, repeated = generate(sizes), generate(sizes)
            local rows = flat.q[{ 4, 29 }]:slice(0, 64, 128)
            rows:copy(rows * 1e-3)
            repeated.v[{ 2, 7 }]:fill(1)
            expect_model(flat, { 1, 2, 4 })
            expect_model(repeated, { 1, 4 })
        end)

        it("takes more jobs than its thread blocks have bits for", function()
            needs.gpu(variant)
            local multiprocessors = require("vea.attention.variants").gpus()[1].multiprocessors
            local sizes = { batch = 33, heads = multiprocessors, q_len = 16, kv_len = 20, head_dim = 16 }
            expect_model(generate(sizes), { 1 })
        end)

        it("follows tiles of V whose sizes lie far apart", function()
            needs.gpu(variant)
            local problem = generate { q_len = 640, kv_len = 640, window = { 200, 0 } }
            for tile, size in ipairs { 1e-25, 1e20, 0, 1e-3, 1 } do
                local values = problem.v:slice(2, 128 * (tile - 1), 128 * tile)
                values:copy(values * size)
            end
            expect_model(problem, { 3 })
            expect_model(problem, { 3 }, { quantizer = { guard = false } })
        end)

        it("makes NaN of the rows that its model does", function()
            needs.gpu(variant)
            -- Key 0 is one of those that give a mean.
            for _, case in ipairs { { "q", 150 }, { "k", 150 }, { "k", 0 }, { "v", 150 }, { "v", 0 } } do
                for _, value in ipairs { 0 / 0, math.huge } do
                    local problem = generate { heads = 2, q_len = 300, kv_len = 300, causal = true }
                    problem[case[1]]:set(0, 1, case[2], 3, value)
                    expect_model(problem, { 2 })
                    expect_model(problem, { 2 }, { quantizer = { guard = false } })
                end
            end
        end)

        it("refuses a count of blocks that a job cannot have", function()
            needs.gpu(variant)
            quantizers.in_attention(9, function()
                raises("VEA_SHORT_BLOCKS must be", stream.attend, variant, generate { device = "cuda" }, {})
            end)
        end)
    end)
end
