--- Running a variant that Lua added: what its function is given, and the checks of what it gives back.

local checkpoints = require "vea.attention.checkpoints"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local problems = require "vea.attention.problem"
local selection = require "vea.attention.selection"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"

local M = {}

local RESULT_SCHEMA = {
    out = { type = "tensor", required = true },
    lse = { type = "tensor" },
    checkpoints = { type = "table", default = {} },
    device = { type = "string", default = "cpu" },
    gpu = { type = "table" },
    skipped = { type = "number" },
}

--- `out` or `lse` for the part that is wanted, from a tensor of that part or of the whole problem.
---@param run vea.Run
---@param name string
---@param tensor vea.Tensor
---@return vea.Tensor
local function wanted_part(run, name, tensor)
    local _, whole = checkpoints.form(run, name, checkpoints.whole(run))
    if tensors.shape_text(tensor.shape) ~= tensors.shape_text(whole) then
        return tensor
    end
    local layout = name == "out" and run.layout or "bhnd"
    tensor = fields.by_head(tensor, layout)
    for dim, axis in ipairs { "batch", "head", "rows" } do
        tensor = tensor:slice(dim - 1, unpack(run.computed[axis]))
    end
    return fields.by_head(tensor, layout)
end

---@param into vea.Tensor
---@param out vea.Tensor
---@param caller string
---@return vea.Tensor
local function deliver(into, out, caller)
    local function form(tensor)
        return ("%s %s"):format(tensor.dtype, tensors.shape_text(tensor.shape))
    end
    if form(into) ~= form(out) then
        errors.raise("%s: into is %s, and must be %s", caller, form(into), form(out))
    end
    return into:copy(out)
end

--- The fields of a run.
---@param variant vea.Variant
---@param problem vea.Problem
---@param own table<string, any> the variant's options
---@param request vea.Request
---@param caller string
---@return vea.Run
function M.run(variant, problem, own, request, caller)
    problems.struct(problem, caller .. ": the problem")
    variants.require_features(variant.name, problem, caller)
    local run =
        options.merge(fields.inherited(problem), options.pick(request, { out_dtype = 1, splits = 1 }), {
            variant = variant.name,
            arithmetic = variant.arithmetic,
            problem = problem,
            options = own,
            geometry = variants.geometry(variant.name, problem.sizes.head_dim, problem.sizes.v_dim),
        })
    run.computed = selection.within(request.only, checkpoints.whole(run), caller .. ": only")
    run.captured = selection.within(request.window, run.computed, caller .. ": capture")

    local label = ("the result of '%s'"):format(variant.name)
    local result = variant.run(problem, {
        device = request.device,
        options = options.merge(own),
        out_dtype = request.out_dtype,
        splits = request.splits,
        computed = options.pick(run.computed, selection.schema),
        captured = options.merge(run.captured),
        names = request.names,
    })
    result = options.check(result, RESULT_SCHEMA, label)
    run.device, run.gpu, run.skipped = result.device, result.gpu, result.skipped
    if run.device ~= "cpu" and type((run.gpu or {}).name) ~= "string" then
        errors.raise("%s comes from %s, and must name its gpu", label, run.device)
    end
    for _, name in ipairs { "out", "lse" } do
        local part = result[name] and wanted_part(run, name, result[name])
        run[name] = part and checkpoints.checked(run, name, part, label .. ": ")
    end
    local captured = {}
    for _, name in ipairs(request.names) do
        captured[name] = checkpoints.checked(run, name, result.checkpoints[name], label .. ": ")
    end
    run.checkpoints = checkpoints.guarded(captured)
    run.out = request.into and deliver(request.into, run.out, caller) or run.out
    return run
end

return M
