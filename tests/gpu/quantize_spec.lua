local bits = require "tests.support.bits"
local draws = require "tests.support.draws"
local needs = require "tests.support.needs"
local raises = require "tests.support.raises"
local vea = require "vea"

local SHAPES = tonumber(os.getenv "VEA_TEST_SHAPES") or 200

local function expect_same_inputs(got, want, label)
    bits.expect_same_inputs(got, want, label)
    for _, name in ipairs(bits.input_tensors) do
        if got[name] then
            assert.equal("cuda", got[name].device)
        end
    end
end

describe("the GPU's quantizer #gpu", function()
    it("gives the CPU's bits on random problems and options #shapes", function()
        needs.gpu()
        for seed = 1, SHAPES do
            local draw = draws.new(seed)
            local variant = draw { "pipelined", "hopper", "hopper" }
            local most = variant == "hopper" and 256 or 128
            local shape = draws.problem_options(draw, { q_len = 300, kv_len = 1300, head_dim = most })
            shape.head_dim = draw { shape.head_dim, 64, 72, 128, most }
            local problem = vea.generate(shape)
            local settings = {
                smooth_k = draw { true, false },
                smooth_v = draw { true, false },
                q_clip = draw { 1, 0.7, 1.3 },
                k_clip = draw { 1, 0.5, 2 },
                v_range = draw { 2.25, 448, 600 },
                granularity = variant == "hopper" and draw { "block", "warp", "thread" } or nil,
            }
            local label = ("seed %d, %s"):format(seed, problem)
            expect_same_inputs(
                problem:to("cuda"):quantize(variant, settings),
                problem:quantize(variant, settings),
                label
            )
        end
    end)

    it("reads strided and misaligned views #shapes", function()
        needs.gpu()
        local function views(device)
            local wide = vea.randn({ 2, 150, 3, 200 }, { seed = 5, dtype = "bf16", device = device })
                :transpose(1, 2)
            local turned = vea.randn({ 2, 3, 64, 150 }, { seed = 6, dtype = "bf16", device = device })
                :transpose(2, 3)
            return vea.problem { q = wide:slice(3, 8, 72), k = wide:slice(3, 73, 137), v = turned }
        end
        expect_same_inputs(views("cuda"):quantize "hopper", views("cpu"):quantize "hopper", "views")
    end)

    it("refuses a NaN or infinity with its place, but not in the padding", function()
        needs.gpu()
        for _, name in ipairs { "q", "k", "v" } do
            for _, value in ipairs { 0 / 0, -math.huge } do
                local problem = vea.generate { dtype = "bf16", device = "cuda", kv_lens = { 150 } }
                if name ~= "q" then
                    problem[name]:set(0, 0, 150, 3, value)
                    vea.expect(vea.attention(problem).out, problem:exact().out, { rel_l1 = 0.05 })
                end
                problem[name]:set(0, 0, 77, 3, value)
                raises("77, 3", problem.quantize, problem, "hopper", { smooth_k = false })
            end
        end
    end)
end)
