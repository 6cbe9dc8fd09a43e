--- Running a recipe's fields on a problem, in the core. The roundings that are Lua functions are done here.

local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local field = require "vea.base.field"
local fields_module = require "vea.recipes.fields"
local object = require "vea.tensors.object"
local problems = require "vea.attention.problem"
local selection = require "vea.attention.selection"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"

local C = core.C

---@class vea.RecipeRequest
---@field device string
---@field computed table
---@field captured? table
---@field names? string[] of the checkpoints
---@field left_exact? table<string, boolean> the stages to switch off

local M = {}

--- Whether a GPU runs the recipe, and if not, why.
---@param fields vea.RecipeFields
---@param gpu integer
---@return boolean ok, string? reason
function M.gpu_support(fields, gpu)
    local name = fields_module.first_function(fields)
    if name then
        return false, ("the recipe's %s is a Lua function, which runs on the CPU only"):format(name)
    elseif C.vea_recipe_supports(field.struct(fields), gpu) ~= C.VEA_OK then
        return false, ffi.string(C.vea_last_error())
    end
    return true
end

---@param fields vea.RecipeFields
---@param problem vea.Problem
---@param wanted string
---@return any a vea_device
local function choose_device(fields, problem, wanted)
    local home = problem.q.device
    local name = wanted ~= "auto" and wanted or home == "cpu" and "cuda" or home
    local device = tensors.device(name) --[[@as any]]
    if device.kind == C.VEA_CPU then
        return device
    end
    local ok, reason = M.gpu_support(fields, device.index)
    return ok and device or wanted == "auto" and tensors.device("cpu") or errors.raise("%s", reason)
end

--- What a function makes of a tensor.
---@param fields vea.RecipeFields
---@param name string
---@param tensor vea.Tensor
---@return vea.Tensor
local function apply(fields, name, tensor)
    local shape = tensors.shape_text(tensor.shape)
    local rounded = fields[name](tensor)
    local found = tensors.is(rounded) and tensors.shape_text(tensors.shape_of(tensors.layout(rounded)))
    if found ~= shape then
        errors.raise(
            "the recipe's function for %s must return a tensor of the shape that it is given, %s, not %s",
            name,
            shape,
            found or errors.show(rounded)
        )
    end
    return rounded:to("cpu")
end

--- Q, K and V as a recipe's roundings get them, f64 [batch, head, row, channel].
---@param fields vea.RecipeFields
---@param problem vea.Problem
---@return table<string, vea.Tensor>
function M.operands(fields, problem)
    local made = { q = ffi.new("vea_tensor"), k = ffi.new("vea_tensor"), v = ffi.new("vea_tensor") }
    core.call(
        "vea_recipe_operands",
        field.struct(fields),
        problems.struct(problem),
        false,
        made.q,
        made.k,
        made.v
    )
    return { q = tensors.adopt(made.q), k = tensors.adopt(made.k), v = tensors.adopt(made.v) }
end

--- Calls the core, which calls the function for P on each tile. An error in that is raised here.
---@param fields vea.RecipeFields
---@param problem vea.Problem
---@param call any a vea_recipe_options
---@param result any a vea_run_result
local function run_with_p_function(fields, problem, call, result)
    local failure
    local function round(p)
        local tile = object.share(p[0])
        tile:copy(apply(fields, "p", tile:clone()))
    end
    local callback = ffi.cast("vea_p_function", function(_, p)
        local ok, caught = pcall(round, p)
        failure = not ok and { caught } or nil
        return ok
    end) --[[@as any]]
    call.p_function = callback
    local status = C.vea_recipe_run(field.struct(fields), problems.struct(problem), call, result)
    callback:free()
    if failure then
        error(failure[1], 0)
    end
    core.check(status)
end
jit.off(run_with_p_function) -- C may not call back into Lua from compiled code

--- The fields that a registered variant's function returns.
---@param fields vea.RecipeFields
---@param problem vea.Problem
---@param request vea.RecipeRequest
---@return table<string, any>
function M.run(fields, problem, request)
    local device = choose_device(fields, problem, request.device)
    local call = core.struct("vea_recipe_options", {
        device = device,
        only = selection.struct(request.computed, "only"),
        capture_selection = selection.struct(request.captured or {}, "capture"),
    })
    for _, name in ipairs(request.names or {}) do
        call.capture = bit.bor(call.capture, bit.lshift(1, checkpoints.code(name, "capture")))
    end
    local left_exact, skipped = request.left_exact or {}, ffi.new("double[1]") --[[@as any]]
    for stage in pairs(left_exact) do
        call.left_exact = bit.bor(call.left_exact, C["VEA_RECIPE_" .. stage:upper()] --[[@as integer]])
    end
    call.skipped = skipped
    local function is_function(name)
        return type(fields[name]) == "function" and not left_exact[name]
    end
    local operands
    for _, name in ipairs { "q", "k", "v" } do
        if is_function(name) then
            operands = operands or M.operands(fields, problem)
            call[name] = tensors.struct(operands[name]:copy(apply(fields, name, operands[name]:clone())))
        end
    end
    local result = ffi.new("vea_run_result") --[[@as any]]
    if is_function("p") then
        run_with_p_function(fields, problem, call, result)
    else
        core.call("vea_recipe_run", field.struct(fields), problems.struct(problem), call, result)
    end
    for _, operand in pairs(operands or {}) do
        operand:free()
    end

    local captured = {}
    for code, name in ipairs(checkpoints.names) do
        captured[name] = tensors.adopt(result.checkpoints[code - 1])
    end
    return {
        out = tensors.adopt(result.out),
        lse = tensors.adopt(result.lse),
        checkpoints = captured,
        skipped = fields.skip and skipped[0],
        device = tensors.device_name(device),
        gpu = device.kind ~= C.VEA_CPU and variants.gpus()[device.index + 1] or nil,
    }
end

return M
