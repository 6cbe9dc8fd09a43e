--- Timing a variant on the GPU.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local inputs_module = require "vea.attention.inputs"
local launch = require "vea.attention.launch"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local printable = require "vea.base.printable"
local problem_module = require "vea.attention.problem"
local variants = require "vea.attention.variants"

---@class vea.Timing
---@field variant string
---@field median_us number
---@field min_us number
---@field max_us number
---@field spread number the interquartile range over the median
---@field tops number
---@field samples integer
---@field l2 string
---@field with_quantization boolean
---@field gpu string
local Timing = { __name = "timing" }

local M = {}

local SCHEMA = options.merge(launch.result_schema, {
    l2 = { one_of = { "hot", "cold" }, default = "hot" },
    capture = { type = "boolean|table", default = false },
    samples = { type = "integer", min = 1, max = 10000 },
    seconds = { type = "number", above = 0, max = 3600 },
    device = { type = "string", default = "cuda" },
})
local FIGURES = { median_us = 1, min_us = 1, max_us = 1, spread = 1, tops = 1, samples = 1 }

---@return string
function Timing:__tostring()
    return ("%s%s on %s: %.2f us, %.1f TOPS (median of %d, spread %.1f%%, %s L2)"):format(
        self.variant,
        self.with_quantization and " with quantization" or "",
        self.gpu,
        self.median_us,
        self.tops,
        self.samples,
        100 * self.spread,
        self.l2
    )
end

printable.guard(Timing)

---@param variant vea.Variant
---@param subject vea.Inputs|vea.Problem
---@param checked table<string, any>
---@param own table<string, any> the quantizer's options
---@return table<string, any>
local function time_in_core(variant, subject, checked, own)
    local settings = options.merge(launch.result_fields(checked), {
        capture = launch.capture_request(variant, checked.capture, "vea.bench"),
        gpu = variants.gpu_ordinal(checked.device, "vea.bench"),
        cold_l2 = checked.l2 == "cold",
        samples = checked.samples,
        seconds = checked.seconds,
    })
    local struct, timing = core.struct("vea_bench_options", settings), ffi.new("vea_timing")
    if getmetatable(subject).__name == "problem" then
        local quantize = problem_module.quantize_options(variant.name, own, "vea.bench")
        local problem = problem_module.struct(subject --[[@as any]])
        core.call("vea_bench_attention", variant.handle, problem, quantize, struct, timing)
    else
        core.call("vea_bench", variant.handle, inputs_module.struct(subject --[[@as any]]), struct, timing)
    end
    return options.merge(
        options.pick(timing --[[@as any]], FIGURES),
        { gpu = variants.gpus()[settings.gpu + 1].name }
    )
end

---@param variant vea.Variant
---@param problem vea.Problem
---@param checked table<string, any>
---@param own table<string, any>
---@return table<string, any>
local function time_registered(variant, problem, checked, own)
    if not variant.bench or checked.capture then
        local what = checked.capture and " with capture" or ""
        errors.raise("vea.bench: '%s' is a %s, which cannot be timed%s", variant.name, variant.kind, what)
    end
    problem_module.struct(problem)
    variants.require_features(variant.name, problem, "vea.bench")
    local timing = variant.bench(problem, options.merge(options.pick(checked, SCHEMA), { options = own }))
    local sizes = problem.sizes
    local operations = 2 * pattern.seen_scores(problem) * (sizes.head_dim + sizes.v_dim)
    return options.merge({ tops = operations / timing.median_us / 1e6 }, timing)
end

--- Times a variant on the GPU with CUDA events: `{ median_us, min_us, max_us, spread, tops, samples }`.
--- Given inputs, it times the kernel alone. Given a problem, it times quantization and the kernel, and also
--- takes the options of `problem:quantize`.
--- `l2`: "hot" (the default), or "cold" to empty the cache before each launch.
--- `capture`: true or `{ names = {...} }`, to time what capturing costs.
--- `seconds` (0.5) bounds the sampling, which stops once the median is steady; `samples` fixes its count.
--- `out_dtype` and `splits` are as in `vea.run`, but `splits` is "auto" where the variant takes that.
--- `device`: "cuda" or "cuda:N".
--- `spread` is the interquartile range over the median. `tops` counts the diagonal of a causal mask as half.
---@param variant string
---@param subject vea.Inputs|vea.Problem
---@param given? table<string, any>
---@return vea.Timing
function M.bench(variant, subject, given)
    options.value(subject, { type = "inputs|problem" }, "vea.bench: the inputs")
    local quantizes = getmetatable(subject).__name == "problem"
    local found = quantizes and variants.find(variant) or variants.quantizing(variant, "vea.bench")
    local checked =
        options.check(given, options.merge(quantizes and found.options or {}, SCHEMA), "vea.bench")
    if type(checked.capture) == "table" then
        options.check(checked.capture, { names = { type = "table" } }, "vea.bench: capture")
    end
    checked.splits = checked.splits or found.features.splits and "auto" or nil
    variants.require_options(found, checked, "vea.bench")
    local time = found.handle and time_in_core or time_registered
    local timing =
        time(found, subject --[[@as any]], checked, options.pick(checked, found.options))
    local labels = { variant = variant, l2 = checked.l2, with_quantization = quantizes }
    return setmetatable(options.merge(timing, labels), Timing)
end

return M
