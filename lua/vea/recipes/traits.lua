--- What the analyses know of a recipe: its precision, and its output with one stage switched on.

local ablations = require "vea.recipes.ablations"
local attention_fields = require "vea.attention.fields"
local engine = require "vea.recipes.engine"
local fields_module = require "vea.recipes.fields"
local options = require "vea.base.options"
local settings = require "vea.recipes.settings"

local M = {}

local HINTS = {
    q = "smaller blocks, smooth_q, balance or rotate make Q's steps finer",
    k = "smaller blocks, smooth_k, balance or rotate make K's steps finer",
    p = 'smaller blocks or maximum = "tile" keep small probabilities; denominator = "rounded" cancels a bias',
    v = "smaller blocks, smooth_v or rotate_v make V's steps finer",
    skip = "a lower threshold, or more rows in a block, skips fewer tiles",
    accumulate = "flush the accumulator more often, or give it more bits",
}

local CACHE_HINTS = {
    k = "smaller blocks, outliers, before_rope or more recent keys make K's error smaller",
    v = "smaller blocks, outliers, rotate_v or more recent keys make V's error smaller",
}

--- A cache rounds each token before it has seen the later ones, so it cannot have these.
local NOT_FOR_A_CACHE = { smooth_q = true, smooth_k = true, smooth_v = true, balance = true }

local STAGES = { "q", "k", "skip", "p", "v", "accumulate", "output" }

--- 2, 3, 4, 8 or 16: that of its narrowest operand. A function counts as 8.
---@param fields vea.RecipeFields
---@return integer
local function precision(fields)
    local info, least = fields_module.describe(fields), 16
    for _, name in ipairs(fields_module.operands) do
        least = math.min(least, info[name].element_bits > 0 and info[name].element_bits or 8)
    end
    return least < 3 and 2 or least < 4 and 3 or least < 8 and 4 or least < 16 and 8 or 16
end

--- Part of a run's problem under some fields, as f64 [batch, head, row, channel].
---@param fields vea.RecipeFields
---@param run vea.Run
---@param part table
---@param stages? string[] the only ones that are on
---@return vea.Tensor
local function output_of(fields, run, part, stages)
    local problem, left_exact = assert(run.problem), {}
    for _, stage in ipairs(stages and STAGES or {}) do
        left_exact[stage] = true
    end
    for _, stage in ipairs(stages or {}) do
        left_exact[stage] = nil
    end
    local device = problem.q.device == "cpu" and "cpu" or "auto"
    local out = engine.run(fields, problem, { device = device, computed = part, left_exact = left_exact }).out
    return attention_fields.by_head(out:to("cpu"):to("f64"), run.layout)
end

--- One head's output with one stage on. The accumulator's is what it adds to the rounded products' sums.
---@param fields vea.RecipeFields
---@param run vea.Run
---@param place vea.HeadRows
---@param stage string
---@param truth? vea.Tensor of that place
---@return vea.Tensor
local function staged(fields, run, place, stage, truth)
    local part = { batch = place.batch, head = place.head, rows = place.rows }
    local function output_with(...)
        return output_of(fields, run, part, { ... })[0][0]
    end
    local function exact()
        return truth and truth:reshape { place.rows[2] - place.rows[1], -1 }
            or attention_fields.by_head(assert(run.problem):exact(part).out:to("cpu"), run.layout)[0][0]
    end
    if not (fields[stage] or stage == "p" and fields.exp) then
        return exact()
    elseif stage == "accumulate" then
        return exact()
            + (
                output_with(stage, unpack(fields_module.operands))
                - output_with(unpack(fields_module.operands))
            )
    end
    return output_with(stage)
end

---@param fields vea.RecipeFields
---@return table<string, string>
local function labels_of(fields)
    local labels = { skip = "Skipped tiles", accumulate = "Summing" }
    for _, name in ipairs(fields_module.operands) do
        local format = type(fields[name]) == "table" and fields[name].format
        local how = type(format) == "string" and " in " .. format
            or format and " in a codebook"
            or fields[name] and " by its function"
            or ""
        labels[name] = name:upper() .. how .. (name == "p" and fields.exp and ", with its exp" or "")
    end
    return labels
end

---@param fields vea.RecipeFields
---@return vea.Traits
function M.of(fields)
    local function fields_of(run)
        return settings.applied(fields, run.options or {}, run.out_dtype)
    end
    return {
        bits = precision(fields),
        stages = fields.skip and STAGES or fields_module.roundings,
        staged = function(run, place, stage, truth)
            return staged(fields_of(run), run, place, stage, truth)
        end,
        without = function(run, part)
            local outputs = {}
            for name, others in pairs(ablations.of(fields_of(run))) do
                outputs[name] = output_of(others, run, part)
            end
            return outputs
        end,
        untried = (fields.exact or fields.before_rope) and NOT_FOR_A_CACHE or nil,
        labels = labels_of(fields),
        hints = fields.exact and options.merge(HINTS, CACHE_HINTS) or HINTS,
        python = fields_module.as_python(fields),
    }
end

return M
