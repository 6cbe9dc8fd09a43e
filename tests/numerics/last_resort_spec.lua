local options = require "vea.base.options"
local vea = require "vea"

describe("the last resort's model", function()
    local function attend(problem)
        local run = vea.attention(problem, { device = "cpu", out_dtype = "f32" })
        assert.equal(1, run.precision.full)
        return run.out
    end
    local SIZES = { q_len = 20, kv_len = 150, head_dim = 72, v_dim = 8 }

    it("gives a few rows the bits that they have among many", function()
        for _, dtype in ipairs { "f32", "bf16", "f16" } do
            local problem = vea.generate(options.merge(SIZES, { dtype = dtype }))
            local few = problem:with { q = problem.q:slice(2, 0, 3) }
            assert.equal(attend(problem):slice(2, 0, 3):bytes(), attend(few):bytes())
        end
    end)

    it("gives bf16 values the same bits as f32, whose later parts are zeros", function()
        local narrow = vea.generate(options.merge(SIZES, { dtype = "bf16" }))
        local wide = narrow:with { q = narrow.q:to("f32"), k = narrow.k:to("f32"), v = narrow.v:to("f32") }
        assert.equal(attend(narrow):bytes(), attend(wide):bytes())
    end)
end)
