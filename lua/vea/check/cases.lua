--- The cases of `vea check`. Each is plain data, so that it can go to a child process and be shrunk.

local crossing = require "vea.check.crossing"
local hard_cases = require "vea.hard_cases"
local options = require "vea.base.options"
local shapes = require "vea.check.shapes"
local variants = require "vea.attention.variants"

---@class vea.CheckCase
---@field group string
---@field name string
---@field shape? vea.Shape
---@field quantize? table<string, any>
---@field run? table<string, any> `out_dtype` and `splits`
---@field capture? string[] of a repeated case: checkpoints that are small enough to compare
---@field margin? integer of a guard case: the channels on each side of `out`
---@field without_lse? boolean of a guard case
---@field hard? integer its place among the hard cases, which have no `shape`
---@field is_tolerant? boolean it is for the judge that needs no model, as are those with the fields below
---@field is_precision? boolean it holds the error to the kernel's bits
---@field is_primed? boolean a call with other values comes first
---@field relation? string

---@alias vea.AddCase fun(group: string, shape: table, more?: table)

local M = {}

--- In the order in which they are listed.
M.groups = {
    "precision",
    "shapes",
    "masks",
    "heads",
    "padding",
    "strides",
    "logits",
    "scales",
    "fields",
    "options",
    "crossed",
    "relations",
    "guards",
    "repeat",
    "hard",
}

local CROSSED_CASES = 40

--- By feature, the options of the quantizer or of a run that try it.
local OPTIONS = {
    q_granularity = { { quantize = { q_granularity = "row" } } },
    balance = { { quantize = { balance = true } } },
    rotate = { { quantize = { rotate = true } } },
    smooth_q = { { quantize = { smooth_q = true } } },
    one_pass = { { quantize = { one_pass = true } } },
    out_dtype = { { run = { out_dtype = "f16" } }, { run = { out_dtype = "f32" } } },
    splits = { { run = { splits = 2 } }, { run = { splits = 5 } }, { run = { splits = "auto" } } },
}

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

--- A case with this shape, named after it.
---@param case table<string, any>
---@param shape table<string, any>
---@return vea.CheckCase
function M.with_shape(case, shape)
    local words = { shapes.describe(shape) }
    local settings = options.merge(case.quantize or {}, case.run or {})
    for _, name in ipairs(options.names(settings)) do
        words[#words + 1] = ("%s = %s"):format(name, settings[name])
    end
    words[#words + 1] = case.relation
    words[#words + 1] = case.is_primed and "after other values" or nil
    words[#words + 1] = case.margin and "margin " .. case.margin or nil
    words[#words + 1] = case.without_lse and "no lse" or nil
    return options.merge(case, { shape = shape, name = table.concat(words, ", ") })
end

--- An empty list of cases, and the function that adds one from what its shape has of its own.
---@param head_dim integer
---@param seed integer
---@param common? table<string, any> fields of every case
---@return vea.CheckCase[] list, vea.AddCase add
function M.collector(head_dim, seed, common)
    local list = {}
    local usual =
        { batch = 1, heads = 1, kv_heads = 1, q_len = 70, kv_len = 150, head_dim = head_dim, layout = "bhnd" }
    return list,
        function(group, shape, more)
            local whole = shapes.changed(usual, options.merge({ seed = 1000 * seed + #list }, shape))
            list[#list + 1] = M.with_shape(options.merge({ group = group }, common or {}, more or {}), whole)
        end
end

--- The list, with the hard cases at its end.
---@param list vea.CheckCase[]
---@return vea.CheckCase[]
function M.with_hard_cases(list)
    for index, case in ipairs(hard_cases.cases) do
        list[#list + 1] = { group = "hard", name = case.name, hard = index }
    end
    return list
end

---@param add vea.AddCase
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

---@param add vea.AddCase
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
    -- A persistent kernel takes several blocks in turn, and must record each in its own place.
    add(
        "repeat",
        { heads = 96, kv_heads = 96, q_len = 256, kv_len = 130 },
        { capture = { "m", "reciprocal" } }
    )
end

--- Each feature alone, and between guard bands, where a call goes the way of PyTorch's.
---@param add vea.AddCase
---@param takes table<string, boolean>
---@param most integer the largest head size
local function add_features(add, takes, most)
    for _, feature in ipairs(options.names(crossing.by_feature)) do
        for index, shape in ipairs(takes[feature] and crossing.by_feature[feature] or {}) do
            if math.max(shape.head_dim or 0, shape.v_dim or 0) <= most then
                add("fields", shape)
                if index <= 2 then
                    add("guards", shape, { margin = 8 * (index - 1) })
                end
            end
        end
    end
    local grouped = { batch = 2, heads = 4, kv_heads = 2, kv_len = 400 }
    for _, feature in ipairs(options.names(OPTIONS)) do
        for _, settings in ipairs(takes[feature] and OPTIONS[feature] or {}) do
            add("options", grouped, settings)
            add("options", { q_len = 2, kv_len = 1100, head_dim = 40, causal = "bottom_right" }, settings)
            add("guards", grouped, options.merge(settings, { margin = 1 }))
        end
    end
end

---@param add vea.AddCase
---@param takes table<string, boolean>
---@param most integer
---@param seed integer
local function add_crossed(add, takes, most, seed)
    local draw = crossing.drawer(seed)
    for _ = 1, CROSSED_CASES do
        local more = {}
        for _, feature in ipairs(options.names(OPTIONS)) do
            for kind, settings in pairs(draw(4) and takes[feature] and draw(OPTIONS[feature]) or {}) do
                more[kind] = options.merge(more[kind] or {}, settings)
            end
        end
        add("crossed", crossing.shape(draw, takes, math.min(most, draw { 40, 64, 96, 128, 128, 256 })), more)
    end
end

--- The features of fields and options that a variant lacks.
---@param variant string
---@return string[]
function M.lacking(variant)
    local features, names = variants.find(variant).features, {}
    for _, name in ipairs(options.names(options.merge(crossing.by_feature, OPTIONS))) do
        names[#names + 1] = not features[name] and name or nil
    end
    return names
end

--- The cases for a variant of the core, of all that both it and its model take.
---@param variant string
---@param model string|false
---@param seed integer
---@return vea.CheckCase[]
function M.list(variant, model, seed)
    local own, other = variants.find(variant), variants.find(model or variant)
    local most, takes = math.min(own.max_head_dim, other.max_head_dim), options.merge(crossing.always)
    for feature in pairs(own.features) do
        takes[feature] = other.features[feature]
    end
    local list, add = M.collector(math.min(most, 128), seed)
    add_edges(add, most)
    add_settings(add, own.arithmetic == other.arithmetic and variants.geometry(variant, most) or nil)
    add_features(add, takes, most)
    add_crossed(add, takes, most, seed)
    return M.with_hard_cases(list)
end

return M
