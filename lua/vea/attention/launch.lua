--- Running a variant: the options of a run, the choice of device, and the record of what came back.

local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local fields = require "vea.attention.fields"
local inputs_module = require "vea.attention.inputs"
local launch_registered = require "vea.attention.launch_registered"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local precision = require "vea.attention.precision"
local problems = require "vea.attention.problem"
local selection = require "vea.attention.selection"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"

local C = core.C

local M = {}

--- Rules for the options that change a run's bits, which timing takes too.
---@type table<string, vea.Rule>
M.result_schema = {
    out_dtype = { one_of = { "bf16", "f16", "f32" } },
    splits = { type = "integer", min = 1, max = tonumber(C.VEA_MAX_SPLITS), one_of = { "auto" } },
}

--- Rules for the options of a run.
---@type table<string, vea.Rule>
M.schema = options.merge(M.result_schema, {
    device = { type = "string", default = "auto" },
    capture = { type = "boolean|table", default = false },
    only = { type = "table" },
    into = { type = "tensor" },
})

local CAPTURE_SCHEMA = options.merge(selection.tile_schema, { names = { type = "table" } })

local has_announced_model = false

--- Keeps the structs that a call points to alive for as long as the call is.
local pointees = setmetatable({}, { __mode = "k" })

--- The device that "auto" means: the GPU that holds the inputs, or else the first, or else the model.
---@param variant string
---@param home string
---@return string
local function automatic_device(variant, home)
    local device = tensors.device(home) --[[@as any]]
    local supported, reason = variants.gpu_support(variant, device.index)
    if not supported and not has_announced_model then
        has_announced_model = true
        errors.notice("using the CPU model, which gives the GPU's bits: %s", reason)
    end
    return not supported and "cpu" or home == "cpu" and "cuda" or home
end

--- What the option `capture` asks of a variant: the bit mask, the vea_selection and the names.
---@param variant vea.Variant
---@param capture boolean|table|nil
---@param caller string
---@return integer mask, ffi.cdata* window, string[] names
function M.capture_request(variant, capture, caller)
    local label = caller .. ": capture"
    if type(capture) == "table" and capture[1] ~= nil then
        errors.raise(
            "%s takes its list under `names`, as in capture = { names = { %s } }",
            label,
            errors.show(capture[1])
        )
    end
    local checked = options.check(type(capture) == "table" and capture or nil, CAPTURE_SCHEMA, label)
    local offered, mask, names = {}, 0, {}
    for _, name in ipairs(variant.checkpoints) do
        offered[name] = true
    end
    for _, name in pairs(capture and (checked.names or variant.checkpoints) or {}) do
        mask, names[#names + 1] = bit.bor(mask, bit.lshift(1, checkpoints.code(name, label))), name
        if not offered[name] then
            local all = variant.checkpoints[1] and table.concat(variant.checkpoints, ", ") or "none"
            errors.raise("%s: '%s' has no checkpoint %s; it has %s", label, variant.name, name, all)
        end
    end
    return mask, selection.struct(checked, label), names
end

--- The fields `out_dtype` and `splits` of the core's structs.
---@param settings table<string, any>
---@return table<string, any>
function M.result_fields(settings)
    return {
        out_dtype = settings.out_dtype and tensors.dtype_code(settings.out_dtype),
        splits = settings.splits == "auto" and C.VEA_SPLITS_AUTO or settings.splits,
    }
end

--- How many parts a run has; nil if that is 1, and the variant's default.
---@param variant vea.Variant
---@param inputs vea.Inputs
---@param splits integer
---@return integer?
local function resolved_splits(variant, inputs, splits)
    local struct, sizes = pattern.struct(inputs)
    local parts = ffi.new("int32_t[1]")
    core.call("vea_resolve_splits", variant.handle, struct, sizes, splits, parts)
    return (parts[0] ~= 1 or variant.default_splits ~= 1) and parts[0] or nil
end

--- The options of a run, checked against what the variant can do.
---@class vea.Request
---@field device string
---@field only ffi.cdata* a vea_selection
---@field capture integer a bit mask
---@field window ffi.cdata* the vea_selection to capture
---@field names string[] of the checkpoints
---@field into? vea.Tensor
---@field out_dtype? string
---@field splits? integer|string

---@param variant vea.Variant
---@param settings table<string, any>
---@param caller string
---@return vea.Request
local function request_of(variant, settings, caller)
    local request, label = options.pick(settings, M.schema), caller .. ": only"
    request.capture, request.window, request.names = M.capture_request(variant, settings.capture, caller)
    request.only = selection.struct(options.check(settings.only, selection.schema, label), label)
    request.device = request.device or "auto"
    if not request.device:find("^cuda:") then
        options.value(request.device, { one_of = { "auto", "cpu", "cuda" } }, caller .. ": device")
    end
    variants.require_options(variant, request, caller)
    return request
end

--- The fields of a run on quantized inputs, from options that were checked against the schema.
---@param variant string
---@param inputs vea.Inputs
---@param settings table<string, any>
---@param caller string
---@param guarded? boolean whether the guard runs, on the problem that the inputs were made from
---@return vea.Run
function M.launch(variant, inputs, settings, caller, guarded)
    local found = variants.quantizing(variant, caller)
    if getmetatable(inputs) and getmetatable(inputs).__name == "problem" then
        errors.raise(
            "%s takes quantized inputs: pass problem:quantize(variant), or call vea.attention",
            caller
        )
    end
    local struct = inputs_module.struct(inputs, caller .. ": the inputs")
    if inputs.k_groups and not inputs.granularity and not variants.lacks(variant, inputs) then
        local geometry = variants.geometry(variant, inputs.sizes.head_dim, inputs.sizes.v_dim)
        inputs = inputs_module.fitted(inputs, geometry.struct, found.features.q_granularity)
        struct = inputs_module.struct(inputs)
    end
    local request = request_of(found, settings, caller)
    local device = request.device == "auto" and automatic_device(variant, inputs.q.device) or request.device
    local chosen = tensors.device(device, caller .. ": device") --[[@as any]]
    local call = core.struct(
        "vea_run_options",
        options.merge(M.result_fields(request), {
            device = chosen,
            capture = request.capture,
            capture_selection = request.window,
            only = request.only,
            into = request.into and tensors.struct(request.into, caller .. ": into"),
        })
    )
    local own = inputs.options
        and options.merge(inputs.options, { guard = found.features.guard and guarded == true })
    if guarded then
        pointees[call] =
            { problems.struct(assert(inputs.problem)), (problems.quantize_options(variant, own)) }
        call.problem, call.quantized_with = unpack(pointees[call])
    end
    local result = ffi.new("vea_run_result") --[[@as any]]
    core.call("vea_run", found.handle, struct, call, result)
    local out, captured = tensors.adopt(result.out), {}
    for code, name in ipairs(checkpoints.names) do
        captured[name] = tensors.adopt(result.checkpoints[code - 1])
    end
    return options.merge(fields.inherited(inputs), {
        variant = variant,
        arithmetic = found.arithmetic,
        device = tensors.device_name(chosen),
        gpu = chosen.kind ~= C.VEA_CPU and variants.gpus()[chosen.index + 1] or nil,
        inputs = inputs,
        problem = inputs.problem,
        options = own,
        precision = precision.shares(result),
        reasons = tensors.adopt(result.reasons),
        out_dtype = request.out_dtype ~= "bf16" and request.out_dtype or nil,
        splits = resolved_splits(found, inputs, call.splits),
        out = settings.into or out,
        lse = tensors.adopt(result.lse),
        checkpoints = checkpoints.guarded(captured),
        computed = selection.table(result.computed),
        captured = selection.table(result.captured),
        geometry = variants.geometry(variant, inputs.sizes.head_dim, inputs.sizes.v_dim),
    })
end

--- The fields of a run of any variant on a problem. `settings` has a run's options and the variant's own.
---@param variant string
---@param problem vea.Problem
---@param settings table<string, any>
---@param caller string
---@return vea.Run
function M.attend(variant, problem, settings, caller)
    local found = variants.find(variant)
    local own = options.pick(settings, found.options)
    if found.handle then
        local inputs = problem:quantize(variant, own)
        return M.launch(variant, inputs, settings, caller, options.merge(found.defaults, own).guard)
    end
    own = options.check(own, found.options, caller)
    return launch_registered.run(found, problem, own, request_of(found, settings, caller), caller)
end

--- The fields of the same run made again, with the device and the selections of `settings`.
---@param run vea.Run
---@param settings table<string, any>
---@param variant? string in place of the run's
---@return vea.Run
function M.again(run, settings, variant)
    variant = variant or (variants.of_run(run) or {}).name or run.variant
    settings = options.merge(options.pick(run, M.result_schema), settings)
    if run.inputs then
        return M.launch(variant, run.inputs, settings, "vea.run", run.reasons ~= nil)
    end
    return M.attend(variant, run.problem, options.merge(run.options or {}, settings), "vea.attention")
end

return M
