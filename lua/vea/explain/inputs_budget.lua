--- `vea.error_budget`: the budget of someone else's quantized inputs and result, which no variant need run.

local compare = require("vea.compare.metrics").compare
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local printable = require "vea.base.printable"
local scales = require "vea.attention.scales"
local text = require "vea.base.text"

local M = {}

local CALLER = "vea.error_budget"
local SCHEMA = { problem = { type = "problem" }, out = { type = "tensor" } }
local STAGES = { "q", "k", "v", "kernel" }

local Budget = { __name = "budget" }

---@param self table<string, any>
---@return string
function Budget.__tostring(self)
    local rows = {}
    for _, stage in ipairs { "q", "k", "v", "kernel", "total" } do
        rows[#rows + 1] = self[stage]
            and { stage, self[stage].rel_l1, stage == self.largest and "largest" or nil }
    end
    return "error budget of the inputs\n"
        .. text.table(rows, { header = { "stage", "rel_l1" }, indent = "  " })
end

printable.guard(Budget)

---@param inputs vea.Inputs
---@param problem vea.Problem
local function check_origin(inputs, problem)
    local field = pattern.difference(inputs, problem) or inputs.layout ~= problem.layout and "layout"
    for _, size in ipairs { "batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "v_dim" } do
        field = field or inputs.sizes[size] ~= problem.sizes[size] and size
    end
    local shows_k_mean = inputs.lse_offset and (problem.softcap or problem.sinks)
    if field then
        errors.raise("%s: the problem and the inputs differ in %s", CALLER, field)
    elseif inputs.balance or inputs.rotated or inputs.q_mean or inputs.key_offset or shows_k_mean then
        errors.raise("%s: Q and K were changed before they were rounded: take run:error_budget()", CALLER)
    end
end

--- The error of quantized inputs with scales in any blocks, by stage, each as from `vea.compare`, and the
--- `largest` stage. Give one or both of these:
---   problem  the floats that they came from, for `q`, `k` and `v`: FP64 attention with that one quantized
---   out      a kernel's result, for `kernel`: its error against `inputs:exact()`
--- `total` is the error of `out`, or else of the inputs, against the problem.
---@param inputs vea.Inputs
---@param given? { problem: vea.Problem?, out: vea.Tensor? }
---@return table<string, any>
function M.error_budget(inputs, given)
    options.value(inputs, { type = "inputs" }, CALLER .. ": the inputs")
    local settings, budget = options.check(given, SCHEMA, CALLER), {}
    local problem = settings.problem or inputs.problem
    if not (problem or settings.out) then
        errors.raise("%s needs the `problem` that the inputs came from, or a kernel's `out`", CALLER)
    elseif problem then
        check_origin(inputs, problem)
    end
    local ideal = inputs:exact().out
    budget.kernel = settings.out and compare(settings.out, ideal)
    budget.total = budget.kernel
    if problem then
        local truth, values = problem:exact().out, scales.values(inputs)
        for name, tensor in pairs(values) do
            local alone = { q = problem.q:to("f64"), k = problem.k:to("f64"), v = problem.v:to("f64") }
            alone[name] = fields.by_head(tensor, problem.layout):to(problem.q.device)
            budget[name] = compare(problem:with(alone):exact().out, truth)
        end
        budget.total = compare(settings.out or ideal, truth)
    end
    for _, stage in ipairs(STAGES) do
        local size = budget[stage] and budget[stage].rel_l1
        if size and (not budget.largest or size ~= size or size > budget[budget.largest].rel_l1) then
            budget.largest = stage
        end
    end
    return setmetatable(budget, Budget)
end

return M
