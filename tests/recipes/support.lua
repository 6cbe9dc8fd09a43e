--- What the specs of recipes share.

local registered = require "vea.attention.registered"
local vea = require "vea"

local M = {}

--- All specs share one process, and others expect only the kernels among the variants.
function M.forget_recipes()
    for index = #registered.list, 1, -1 do
        if registered.list[index].kind == "recipe" then
            table.remove(registered.list, index)
        end
    end
end

--- The run of a recipe's fields, on the CPU unless the options say otherwise.
function M.run(fields, problem, given)
    local settings = { variant = vea.recipe(fields), device = "cpu" }
    return vea.attention(problem, require("vea.base.options").merge(settings, given or {}))
end

--- A rounding of any kind. `modes` are those that it may have.
function M.draw_rounding(draw, modes)
    local rounding = { format = draw { "e4m3", "e2m1", "int8", "e3m2", "bf16", "nvfp4", "mxfp8" } }
    rounding.rounding = draw(modes)
    if not rounding.format:find("^[bnm]") then
        rounding.block = { draw { 0, 1, 1, 4, 24 }, draw { 0, 1, 7, 16, 32 } }
        rounding.scale = draw { "f32", "e8m0", "e4m3" }
        rounding.interleave = rounding.block[1] == 24 and draw { false, { 4, 2 } } or nil
        if rounding.scale == "e4m3" then
            rounding.outer = { rounding.block[1] * draw(0, 2), rounding.block[2] * draw(0, 2) }
        end
    end
    return rounding
end

--- The fields of the softmax and its sums, each in about half of the draws.
function M.draw_softmax(draw, modes)
    local step = draw { 1, 5, 16, 32 }
    local flush = draw { false, 0, step, 3 * step, 16 * step } or nil
    return {
        p = draw(0, 3) > 0 and M.draw_rounding(draw, modes),
        tile_keys = draw { 32, 45, 64, 128, 200 },
        maximum = draw { "running", "tile" },
        exp = draw {
            "exact",
            "exact",
            "linear",
            { 1, 0.66, 0.33 },
            { 1, 0.69, 0.24, 0.06, 0.01, 0, 0, 0.001 },
        },
        denominator = draw { "exact", "rounded" },
        accumulate = draw(0, 1) == 0 and {
            format = draw { "f16", "e8m13", "bf16" },
            rounding = draw(modes),
            step = step,
            flush = flush,
        },
    }
end

--- A rounding with a zero point, a codebook, outliers or a cache's own rule. P's must keep within a row.
function M.draw_cache_rounding(draw, modes, within_a_row)
    if draw(0, 4) == 0 then
        return { format = draw { "q4_0", "q8_0", not within_a_row and "page4" or nil } }
    end
    local rounding = {
        format = draw { "uint2", "uint4", "int4", "e2m1", "nf4", { -1, -0.3, 0.2, 0.9 } },
        block = { within_a_row and 1 or draw { 1, 4, 24, 128 }, draw { 0, 1, 7, 32 } },
        scale = draw { "f32", "f16" },
        rounding = draw(modes),
        zero = draw { true, false },
        outliers = draw { false, 0.01, 0.2 } or nil,
    }
    rounding.interleave = rounding.block[1] == 24 and draw { false, { 4, 2 } } or nil
    rounding.measure = not rounding.zero and draw { false, false, "rms" } or nil
    if not (rounding.zero or rounding.outliers or rounding.measure or within_a_row) then
        rounding.scale, rounding.outer = "e4m3", { rounding.block[1] * draw(0, 2), 0 }
    end
    return rounding
end

--- Any recipe for a cache, for heads of an even size or not.
function M.draw_cache_fields(draw, head_dim)
    local modes, fields = { "nearest", "nearest", "zero", "stochastic" }, M.draw_fields(draw)
    fields.k, fields.v = M.draw_cache_rounding(draw, modes), M.draw_cache_rounding(draw, modes)
    for _, name in ipairs { "q", "p", "output" } do
        fields[name] = draw(0, 3) == 0 and M.draw_cache_rounding(draw, modes, name == "p") or fields[name]
    end
    fields.rotate_v = draw(0, 1) == 0
    fields.exact = draw(0, 2) > 0 and { first = draw(0, 5), recent = draw { 0, 1, 7, 64 } }
    fields.skip = draw(0, 1) == 0 and { threshold = draw { 0.1, 0.6, 1 }, rows = draw { 1, 3, 16, 40 } }
    fields.before_rope = head_dim > 1
        and draw(0, 1) == 0
        and { theta = 500, dims = 2 * draw(1, math.floor(head_dim / 2)), interleaved = draw { true, false } }
    return fields
end

--- Any other recipe.
function M.draw_fields(draw)
    local modes = { "nearest", "nearest", "zero", "stochastic" }
    local fields = M.draw_softmax(draw, modes)
    for _, name in ipairs { "q", "k", "v" } do
        fields[name] = draw(0, 3) > 0 and M.draw_rounding(draw, modes)
    end
    for _, name in ipairs { "smooth_k", "smooth_v", "balance", "rotate" } do
        fields[name] = draw(0, 1) == 0
    end
    fields.smooth_q = draw { false, false, true, 16, 48 }
    fields.output =
        draw { false, false, "bf16", { format = "int8", scale = "f32", block = { draw(0, 3), 8 } } }
    return fields
end

return M
