--- The cases for a variant of the core, which is held to a model's bits.

local cases = require "vea.check.cases"
local crossing = require "vea.check.crossing"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local variants = require "vea.attention.variants"

local M = {}

local CROSSED_CASES = 40
local GROUPED = { batch = 2, heads = 4, kv_heads = 2 }

--- By feature, the options of the quantizer or of a run that try it.
local OPTIONS = {
    q_granularity = { { quantize = { q_granularity = "row" } } },
    balance = { { quantize = { balance = true } } },
    rotate = { { quantize = { rotate = true } } },
    smooth_q = { { quantize = { smooth_q = true } } },
    one_pass = { { quantize = { one_pass = true } }, { quantize = { one_pass = false } } },
    out_dtype = { { run = { out_dtype = "f16" } }, { run = { out_dtype = "f32" } } },
    splits = { { run = { splits = 2 } }, { run = { splits = 5 } }, { run = { splits = "auto" } } },
}

---@param add vea.AddCase
---@param geometry? table<string, any> of a variant whose granularities to try
local function add_settings(add, geometry)
    add("shapes", { head_dim = 1 })
    for _, causal in ipairs { false, "top_left", "bottom_right" } do
        add("padding", { batch = 3, heads = 2, kv_lens = { 150, 0, 65 }, causal = causal })
    end
    add("scales", GROUPED, { quantize = { smooth_k = false } })
    local blind_rows = options.merge(GROUPED, { causal = "bottom_right", kv_len = 50 })
    add("scales", blind_rows, { quantize = { smooth_v = true } })
    for code, granularity in ipairs(fields.granularities) do
        if geometry and geometry.struct.q_groups[code].span > 0 then
            add("scales", GROUPED, { quantize = { granularity = granularity } })
        end
    end
    add("guards", GROUPED, { margin = 0 })
    add("guards", { q_len = 1, head_dim = 40 }, { margin = 8 })
    add("guards", { q_len = 129, head_dim = 37, heads = 2 }, { margin = 1 })
    add("guards", { q_len = 200, kv_len = 30, causal = "bottom_right" }, { margin = 2 })
    add("guards", { batch = 2, kv_lens = { 0, 90 } }, { margin = 8, without_lse = true })
    -- More blocks than a GPU holds at once, and blocks of unequal length, so that races show.
    add("repeat", { batch = 2, heads = 48, kv_heads = 6, q_len = 300, kv_len = 450, causal = "bottom_right" })
    -- A persistent kernel takes several blocks in turn, and must record each in its own place.
    local many_blocks = { heads = 96, kv_heads = 96, q_len = 256, kv_len = 130 }
    add("repeat", many_blocks, { capture = { "m", "reciprocal" } })
end

--- Each option alone. Fields and options also run between guard bands, as a call from PyTorch goes.
---@param add vea.AddCase
---@param takes table<string, boolean>
local function add_features(add, takes)
    for _, feature in ipairs(options.names(crossing.by_feature)) do
        for index = 1, takes[feature] and 2 or 0 do
            add("guards", crossing.by_feature[feature][index], { margin = 8 * (index - 1) })
        end
    end
    local long = options.merge(GROUPED, { kv_len = 400 })
    for _, feature in ipairs(options.names(OPTIONS)) do
        for _, settings in ipairs(takes[feature] and OPTIONS[feature] or {}) do
            add("options", long, settings)
            add("options", { q_len = 2, kv_len = 1100, head_dim = 40, causal = "bottom_right" }, settings)
            add("guards", long, options.merge(settings, { margin = 1 }))
        end
    end
end

---@param add vea.AddCase
---@param fit vea.Fit
---@param seed integer
local function add_crossed(add, fit, seed)
    local draw = crossing.drawer(seed)
    for _ = 1, CROSSED_CASES do
        local more = {}
        for _, feature in ipairs(options.names(OPTIONS)) do
            for kind, settings in pairs(draw(4) and fit.takes[feature] and draw(OPTIONS[feature]) or {}) do
                more[kind] = options.merge(more[kind] or {}, settings)
            end
        end
        local head_dim = math.min(fit.most_head_dim, draw { 40, 64, 96, 128, 128, 256 })
        add("crossed", crossing.shape(draw, fit.takes, head_dim), more)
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

--- What both a variant and its model take.
---@param job vea.CheckJob
---@return vea.Fit
function M.fit(job)
    local own, model = variants.find(job.variant), variants.find(job.model or job.variant)
    local most, takes = math.min(own.max_head_dim, model.max_head_dim), options.merge(crossing.always)
    for feature in pairs(own.features) do
        takes[feature] = model.features[feature]
    end
    return { takes = takes, head_dim = math.min(most, 128), most_head_dim = most }
end

--- The cases, of which the hard ones come last.
---@param job vea.CheckJob
---@return vea.CheckCase[]
function M.list(job)
    local fit, own = job.fit, variants.find(job.variant)
    local has_its_scales = own.arithmetic == variants.find(job.model or job.variant).arithmetic
    local list, add = cases.collector(fit, job.seed, true)
    cases.add_edges(add, fit.takes)
    add_settings(add, has_its_scales and variants.geometry(job.variant, fit.most_head_dim) or nil)
    add_features(add, fit.takes)
    add_crossed(add, fit, job.seed)
    return cases.with_hard_cases(list, true)
end

return M
