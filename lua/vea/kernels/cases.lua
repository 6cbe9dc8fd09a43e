--- The cases of `vea check`. Each is plain data, so that it can go to a child process and be shrunk.

local hard_cases = require "vea.hard_cases"
local options = require "vea.base.options"
local variants = require "vea.attention.variants"

---@class vea.CheckCase
---@field group string
---@field name string
---@field shape? table<string, any> for `vea.generate`
---@field quantize? table<string, any>
---@field margin? integer of a guard case: the channels on each side of `out`
---@field without_lse? boolean of a guard case
---@field hard? integer its place among the hard cases, which have no `shape`

local M = {}

--- In the order in which they run.
M.groups = { "shapes", "masks", "heads", "padding", "scales", "guards", "repeat", "hard" }

local LENGTHS = {
    { 128, 256 },
    { 1, 1 },
    { 1, 63 },
    { 2, 64 },
    { 15, 65 },
    { 17, 127 },
    { 33, 128 },
    { 63, 129 },
    { 64, 191 },
    { 65, 193 },
    { 127, 2 },
    { 129, 257 },
    { 193, 385 },
    { 257, 17 },
    { 1, 1100 },
}
local HEAD_SIZES = { 1, 7, 32, 40, 63, 64, 65, 96, 127, 128, 129, 200, 256 }
local MASKED_LENGTHS = { { 1, 1 }, { 1, 200 }, { 128, 128 }, { 300, 300 }, { 70, 391 }, { 391, 70 } }

--- A shape in words.
---@param shape table<string, any>
---@return string
function M.describe(shape)
    local words = { ("%d x %d, head size %d"):format(shape.q_len, shape.kv_len, shape.head_dim) }
    words[#words + 1] = shape.batch > 1 and "batch " .. shape.batch or nil
    words[#words + 1] = shape.heads > 1 and ("%d heads on %d"):format(shape.heads, shape.kv_heads) or nil
    words[#words + 1] = shape.causal or nil
    words[#words + 1] = shape.kv_lens and "kv_lens " .. table.concat(shape.kv_lens, " ") or nil
    words[#words + 1] = shape.layout ~= "bhnd" and shape.layout or nil
    return table.concat(words, ", ")
end

--- A case with this shape, named after it.
---@param case table<string, any>
---@param shape table<string, any>
---@return vea.CheckCase
function M.with_shape(case, shape)
    local words = { M.describe(shape) }
    for _, name in ipairs(options.names(case.quantize or {})) do
        words[#words + 1] = ("%s = %s"):format(name, case.quantize[name])
    end
    words[#words + 1] = case.margin and "margin " .. case.margin or nil
    words[#words + 1] = case.without_lse and "no lse" or nil
    return options.merge(case, { shape = shape, name = table.concat(words, ", ") })
end

---@param add fun(group: string, shape: table, more?: table)
---@param most integer the largest head size
local function add_edges(add, most)
    for _, lengths in ipairs(LENGTHS) do
        add("shapes", { q_len = lengths[1], kv_len = lengths[2] })
    end
    for _, head_dim in ipairs(HEAD_SIZES) do
        if head_dim <= most then
            add("shapes", { head_dim = head_dim })
        end
    end
    for _, causal in ipairs { "top_left", "bottom_right" } do
        for _, lengths in ipairs(MASKED_LENGTHS) do
            add("masks", { q_len = lengths[1], kv_len = lengths[2], causal = causal })
        end
    end
    add("heads", { heads = 3, kv_heads = 3 })
    add("heads", { heads = 6, kv_heads = 2, layout = "bnhd" })
    add("heads", { batch = 3, heads = 2, causal = "top_left", q_len = 130 })
    add("heads", { batch = 2, heads = 14, kv_heads = 2, q_len = 3 })
    for _, causal in ipairs { false, "top_left", "bottom_right" } do
        add(
            "padding",
            { batch = 5, heads = 2, kv_len = 270, kv_lens = { 270, 0, 1, 128, 131 }, causal = causal }
        )
    end
end

---@param add fun(group: string, shape: table, more?: table)
---@param geometry? table<string, any> of a variant whose granularities to try
local function add_settings(add, geometry)
    local grouped = { batch = 2, heads = 4, kv_heads = 2 }
    add("scales", grouped, { quantize = { smooth_k = false } })
    add(
        "scales",
        options.merge(grouped, { causal = "bottom_right", kv_len = 50 }),
        { quantize = { smooth_v = true } }
    )
    for code, granularity in ipairs(require("vea.attention.fields").granularities) do
        if geometry and geometry.struct.q_groups[code].span > 0 then
            add("scales", grouped, { quantize = { granularity = granularity } })
        end
    end
    add("guards", grouped, { margin = 0 })
    add("guards", { q_len = 1, head_dim = 40 }, { margin = 8 })
    add("guards", { q_len = 129, head_dim = 37, heads = 2 }, { margin = 1 })
    add("guards", { q_len = 200, kv_len = 30, causal = "bottom_right" }, { margin = 2 })
    add("guards", { batch = 2, kv_lens = { 0, 90 } }, { margin = 8, without_lse = true })
    -- More blocks than a GPU holds at once, and blocks of unequal length, so that races show.
    add("repeat", { batch = 2, heads = 48, kv_heads = 6, q_len = 300, kv_len = 450, causal = "bottom_right" })
end

--- The cases for a variant, by group.
---@param variant string
---@param model string|false
---@return vea.CheckCase[]
function M.list(variant, model)
    local own, other, cases = variants.find(variant), variants.find(model or variant), {}
    local most = math.min(own.max_head_dim, other.max_head_dim)
    local usual =
        { batch = 1, heads = 1, kv_heads = 1, q_len = 70, kv_len = 150, head_dim = math.min(most, 128) }
    local function add(group, shape, more)
        local whole = options.merge(usual, { layout = "bhnd", seed = #cases }, shape)
        cases[#cases + 1] = M.with_shape(options.merge({ group = group }, more or {}), whole)
    end
    add_edges(add, most)
    add_settings(add, own.arithmetic == other.arithmetic and variants.geometry(variant, most) or nil)
    for index, case in ipairs(hard_cases.cases) do
        cases[#cases + 1] = { group = "hard", name = case.name, hard = index }
    end
    return cases
end

return M
