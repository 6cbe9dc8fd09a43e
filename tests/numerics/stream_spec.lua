local bits = require "tests.support.bits"
local stream = require "tests.support.stream"
local vea = require "vea"

describe("one call from floats, on the model,", function()
    local sizes =
        { batch = 2, heads = 4, kv_heads = 2, q_len = 40, kv_len = 300, head_dim = 64, kv_lens = { 300, 99 } }

    for _, variant in ipairs { "pipelined", "hopper", "hopper_qk16" } do
        it("gives the bits of a run of " .. variant .. ", also from K and V that were kept", function()
            for _, dtype in ipairs { "bf16", "f32" } do
                sizes.dtype = dtype
                local problem = vea.generate(sizes)
                local want = vea.attention(problem, { variant = variant, device = "cpu" })
                for _, keeps_kv in ipairs { false, true } do
                    local out, lse = stream.attend(variant, problem, { lse = true, keeps_kv = keeps_kv })
                    bits.expect_same(out, want.out, "out")
                    bits.expect_same(lse, want.lse, "lse")
                end
            end
        end)
    end
end)
