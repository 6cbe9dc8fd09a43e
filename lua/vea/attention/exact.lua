--- FP64 attention, for `problem:exact` and `inputs:exact`.

local core = require "vea.base.core"
local ffi = require "ffi"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local selection = require "vea.attention.selection"
local tensors = require "vea.tensors.tensor"

local M = {}

local SCHEMA = options.merge(selection.schema, { device = { type = "string", default = "auto" } })

---@param problem table<string, any> a problem, or its fields
---@param given? table<string, any>
---@param caller string
---@return { out: vea.Tensor, lse: vea.Tensor }
function M.attend(problem, given, caller)
    local struct, checked = fields.settle(fields.problem_kind, problem), options.check(given, SCHEMA, caller)
    local home, device = problem.q.device, checked.device
    if device == "auto" then
        -- The GPUs that run an empty recipe are those that run FP64 attention.
        local has_gpu = core.C.vea_recipe_supports(require("vea.base.field").struct {}, 0) == core.C.VEA_OK
        device = home == "cpu" and has_gpu and "cuda" or home
    end
    local only = selection.struct(checked, caller)
    local out, lse = ffi.new("vea_tensor"), ffi.new("vea_tensor")
    core.call("vea_exact", struct, only, tensors.device(device), out, lse)
    local result = { out = tensors.adopt(out), lse = tensors.adopt(lse) }
    return { out = result.out:to(home), lse = result.lse:to(home) }
end

return M
