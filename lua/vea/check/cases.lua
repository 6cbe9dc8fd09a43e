--- The cases that both verdicts of `vea check` take. Each is plain data, so that it can go to a child process
--- and be shrunk.

local crossing = require "vea.check.crossing"
local hard_cases = require "vea.hard_cases"
local options = require "vea.base.options"
local shapes = require "vea.check.shapes"

---@class vea.CheckCase
---@field group string
---@field name string
---@field shape? vea.Shape
---@field hard? integer its place among the hard cases, which have no `shape`
---@field is_exact? boolean it is held to a model's bits, and may have the fields down to `without_lse`
---@field quantize? table<string, any>
---@field run? table<string, any> `out_dtype` and `splits`
---@field capture? string[] of a repeated case: checkpoints that are small enough to compare
---@field margin? integer of a guard case: the channels on each side of `out`
---@field without_lse? boolean of a guard case
---@field is_precision? boolean it holds the error to the kernel's bits
---@field after? string a call with "larger" or "smaller" values comes first
---@field relation? string
---@field weakness? string to fail it is only a weakness, and this is what that says

--- What a kernel takes, as far as that decides its cases.
---@class vea.Fit
---@field takes table<string, boolean> as for `crossing.shape`
---@field head_dim integer the usual one
---@field most_head_dim integer
---@field most_queries? integer
---@field causal? string if it takes nothing else
---@field page_sizes? integer[] of a paged kernel, the usual one first

---@alias vea.AddCase fun(group: string, shape: table, more?: table)

local M = {}

--- In the order in which they are listed.
M.groups = {
    "precision",
    "lengths",
    "pages",
    "stale",
    "empty",
    "queries",
    "windows",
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

--- The fields of a case that has a shape, which its result has too.
M.fields = {
    group = true,
    name = true,
    shape = true,
    is_exact = true,
    quantize = true,
    run = true,
    capture = true,
    margin = true,
    without_lse = true,
    is_precision = true,
    after = true,
    relation = true,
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
local HEAD_SIZES = { 7, 16, 32, 36, 40, 63, 64, 65, 72, 80, 96, 127, 128, 129, 160, 200, 256 }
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
    words[#words + 1] = case.after and ("after %s values"):format(case.after)
    words[#words + 1] = case.margin and "margin " .. case.margin or nil
    words[#words + 1] = case.without_lse and "no lse" or nil
    return options.merge(case, { shape = shape, name = table.concat(words, ", ") })
end

--- A whole shape that a kernel takes, from what it has of its own.
---@param fit vea.Fit
---@param own table<string, any>
---@return vea.Shape
function M.fitted(fit, own)
    local usual = { batch = 1, heads = 1, kv_heads = 1, q_len = 70, kv_len = 150, layout = "bhnd" }
    usual.head_dim = fit.head_dim
    local shape = options.merge(usual, own)
    shape.causal = shape.causal or fit.causal
    return shapes.changed(shape, { q_len = math.min(shape.q_len, fit.most_queries or math.huge) })
end

--- An empty list of cases, and the function that adds one. Bits show a bug on any values, so an exact case
--- does without special ones.
---@param fit vea.Fit
---@param seed integer
---@param is_exact? boolean
---@return vea.CheckCase[] list, vea.AddCase add
function M.collector(fit, seed, is_exact)
    local list = {}
    return list,
        function(group, own, more)
            local plain = is_exact and { values = false, strides = false } or {}
            local shape = M.fitted(fit, options.merge({ seed = 1000 * seed + #list }, own, plain))
            if math.max(shape.head_dim, shape.v_dim or 0) <= fit.most_head_dim then
                local case = options.merge({ group = group, is_exact = is_exact }, more or {})
                list[#list + 1] = M.with_shape(case, shape)
            end
        end
end

--- Adds the edges of lengths, head sizes, causal masks, heads and padding, and each field alone.
---@param add vea.AddCase
---@param fields table<string, any> those to try
function M.add_edges(add, fields)
    for _, lengths in ipairs(LENGTHS) do
        add("shapes", { q_len = lengths[1], kv_len = lengths[2], values = "needles" })
    end
    for _, head_dim in ipairs(HEAD_SIZES) do
        add("shapes", { head_dim = head_dim, heads = 2, kv_heads = 2, q_len = 40 })
    end
    for _, causal in ipairs { "top_left", "bottom_right" } do
        for _, lengths in ipairs(MASKED_LENGTHS) do
            local keys = lengths[2] + (causal == "bottom_right" and lengths[1] == lengths[2] and 1 or 0)
            add("masks", { q_len = lengths[1], kv_len = keys, causal = causal, values = "needles" })
        end
    end
    for _, shape in ipairs {
        { heads = 3, kv_heads = 3 },
        { heads = 6, kv_heads = 2, layout = "bnhd" },
        { batch = 3, kv_len = 290, q_len = 130 },
        { batch = 2, heads = 14, kv_heads = 2, q_len = 1 },
        { batch = 2, heads = 3, causal = "top_left", q_len = 130 },
        { batch = 5, heads = 9, kv_heads = 9, q_len = 9, kv_len = 40 },
    } do
        add("heads", options.merge(shape, { values = "uneven" }))
    end
    for _, causal in ipairs { false, "top_left", "bottom_right" } do
        local padded = { batch = 4, kv_len = 270, kv_lens = { 270, 1, 128, 131 }, values = "needles" }
        add("padding", options.merge(padded, { causal = causal }))
    end
    for _, field in ipairs(options.names(crossing.by_feature)) do
        for _, shape in ipairs(fields[field] and crossing.by_feature[field] or {}) do
            add("fields", options.merge(shape, { values = not shape.bias and "needles" }))
        end
    end
end

--- The list, with the hard cases at its end.
---@param list vea.CheckCase[]
---@param is_exact? boolean
---@return vea.CheckCase[]
function M.with_hard_cases(list, is_exact)
    for index, case in ipairs(hard_cases.cases) do
        list[#list + 1] = { group = "hard", name = case.name, hard = index, is_exact = is_exact }
    end
    return list
end

return M
