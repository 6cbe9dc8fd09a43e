--- Inputs on which low-bit attention kernels go wrong, with the right values (docs/kernels.md).

local arithmetics = require "vea.explain.arithmetics"
local launch = require "vea.attention.launch"
local options = require "vea.base.options"
local runs = require "vea.runs.run"
local search = require "vea.compare.search"
local variants = require "vea.attention.variants"

---@class vea.HardCase
---@field name string
---@field build fun(): vea.Problem
---@field options? table<string, any> for the quantizer; a variant takes those that it has
---@field check vea.HardCheck of the right value
---@field needs? "lse"|"inputs" a field of the run that the check cannot do without
---@field finding? string what `run:diagnose()` reports, for any variant with Q and K in INT8
---@field limit? { finding: string, check: vea.HardCheck } what an arithmetic with that limit gives instead

local M = {}

---@type vea.HardCase[]
M.cases = {}
for _, module in ipairs { "vea.hard_cases.values", "vea.hard_cases.patterns" } do
    for _, case in ipairs(require(module)) do
        M.cases[#M.cases + 1] = case
    end
end

--- The problem as a variant gets it, whose truth is the one that counts; nil if its values do not fit.
---@param problem vea.Problem
---@param dtype? string
---@return vea.Problem?
local function as_fed(problem, dtype)
    local changes = {}
    for _, name in ipairs(dtype and { "q", "k", "v" } or {}) do
        changes[name] = problem[name]:to(dtype)
        if search.nonfinite(changes[name]) > search.nonfinite(problem[name]) then
            return nil
        end
    end
    return dtype and problem:with(changes) or problem
end

--- Runs a case on a variant, and raises if the result is wrong. Otherwise gives the run, and the verdict:
--- "right", or "limit" where it is the wrong value that the variant's arithmetic is known to give.
--- A field or a head size that the variant does not take gives no run, and "unsupported".
---@param case vea.HardCase
---@param variant string
---@param run_options? table<string, any> for `vea.run`
---@return vea.Run? run, "right"|"limit"|"unsupported" verdict
function M.judge(case, variant, run_options)
    local traits, caller = arithmetics.of_variant(variant), "hard_cases.judge"
    local settings = options.merge(options.check(run_options, launch.schema, caller), case.options or {})
    local problem = as_fed(case.build(), traits.dtype)
    if not problem or variants.lacks(variant, problem) then
        return nil, "unsupported"
    end
    local function again(other)
        return other.quantize and runs.new(launch.attend(variant, other, settings, caller))
            or runs.run(variant, other, run_options)
    end
    local run = again(problem)
    if case.needs and not run[case.needs] then
        return nil, "unsupported"
    end
    local limit = case.limit and (traits.limits or {})[case.limit.finding] and case.limit
    local check = limit and limit.check or case.check
    check(run, problem, again)
    return run, limit and "limit" or "right"
end

return M
