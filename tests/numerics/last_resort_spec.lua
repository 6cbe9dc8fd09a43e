local devices = require "tests.support.devices"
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

    devices.on_vector_paths(it, "gives the plain path's bits, on values of every size", function(path)
        local before = vea.cpu().path
        finally(function()
            vea.cpu { path = before }
        end)
        for dtype, octaves in pairs { f32 = 20, bf16 = 20, f16 = 3 } do
            local problem = vea.generate(options.merge(SIZES, { dtype = dtype, q_len = 3 }))
            local v = problem.v * (vea.randn(problem.v.shape, { seed = 1 }) * octaves):exp2()
            problem = problem:with { v = v:to(dtype), scale = 2 }
            vea.cpu { path = "plain" }
            local wanted = attend(problem):bytes()
            vea.cpu { path = path }
            assert.equal(wanted, attend(problem):bytes())
        end
    end)

    it("gives bf16 values the same bits as f32, whose later parts are zeros", function()
        local narrow = vea.generate(options.merge(SIZES, { dtype = "bf16" }))
        local wide = narrow:with { q = narrow.q:to("f32"), k = narrow.k:to("f32"), v = narrow.v:to("f32") }
        assert.equal(attend(narrow):bytes(), attend(wide):bytes())
    end)
end)
