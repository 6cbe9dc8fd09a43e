--- How far one tensor is from another.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local options = require "vea.base.options"
local printable = require "vea.base.printable"
local shapes = require "vea.tensors.shapes"
local tensors = require "vea.tensors.tensor"

local M = {}

---@class vea.Comparison
---@field cosine number
---@field rel_l1 number
---@field rmse number
---@field max_abs number
---@field worst integer[]
---@field differing integer
---@field nonfinite integer

local Comparison = { __name = "comparison" }

function Comparison:__tostring()
    return ("cosine %.6f  rel_l1 %.4g  rmse %.4g  "):format(self.cosine, self.rel_l1, self.rmse)
        .. ("max_abs %.4g at %s  "):format(self.max_abs, shapes.text(self.worst))
        .. ("differing %.0f  nonfinite %.0f"):format(self.differing, self.nonfinite)
end

printable.guard(Comparison)

--- The Lua form of a vea_comparison of tensors of that shape.
---@param found any
---@param shape integer[]
---@return vea.Comparison
local function from_struct(found, shape)
    return setmetatable({
        cosine = found.cosine,
        rel_l1 = found.rel_l1,
        rmse = found.rmse,
        max_abs = found.max_abs,
        worst = shapes.count(shape) > 0 and shapes.coordinates(shape, tonumber(found.worst) or 0) or {},
        differing = tonumber(found.differing),
        nonfinite = tonumber(found.nonfinite),
    }, Comparison)
end

---@param got vea.Tensor
---@param want vea.Tensor|number
---@param caller string
---@return vea.Comparison
---@return vea.Tensor want
local function measure(got, want, caller)
    local shape = tensors.shape_of(tensors.layout(got, caller .. ": got"))
    if type(want) == "number" then
        want = create.tensor(want, { dtype = "f64" }):expand(shape)
    end
    tensors.layout(want, caller .. ": want")
    local found = ffi.new("vea_comparison")
    core.call("vea_tensor_compare", tensors.struct(got:to("cpu")), tensors.struct(want:to("cpu")), found)
    return from_struct(found, shape), want
end

--- Compares tensors of one shape, of any dtypes and devices, in FP64. `want` may also be a number. Gives
---   cosine     of the angle between them
---   rel_l1     the sum of |got - want| over the sum of |want|
---   rmse       the root of the mean squared difference
---   max_abs    the largest difference, and `worst`, its coordinates
---   differing  how many elements differ in value; a NaN differs from everything
---   nonfinite  how many places hold a NaN, or an infinity that the other side does not match
--- Equal tensors give cosine 1 and errors 0, with matching infinities too. Any NaN makes the metrics NaN.
---@param got vea.Tensor
---@param want vea.Tensor|number
---@return vea.Comparison
function M.compare(got, want)
    return (measure(got, want, "vea.compare"))
end

local METRICS = { "nonfinite", "cosine", "rel_l1", "rmse", "max_abs", "differing" }
local BOUNDS = {}
for _, metric in ipairs(METRICS) do
    BOUNDS[metric] = { type = "number", one_of = { math.huge, -math.huge } }
end

--- Raises unless `got` is within the bounds of `want`, and names the metric, the bound and the worst place.
--- `cosine` is a lower bound; `rel_l1`, `rmse`, `max_abs`, `differing` and `nonfinite` are upper bounds.
--- A NaN on either side fails them all. With no `bounds` the values must be equal. Returns the comparison.
---@param got vea.Tensor
---@param want vea.Tensor|number
---@param bounds? table<string, number>
---@return vea.Comparison
function M.expect(got, want, bounds)
    bounds = options.check(bounds == nil and { differing = 0 } or bounds, BOUNDS, "vea.expect")
    if next(bounds) == nil then
        errors.raise("vea.expect: give at least one bound (choose from %s)", table.concat(METRICS, ", "))
    end
    local found, wanted = measure(got, want, "vea.expect")
    local has_nan, failures = found.max_abs ~= found.max_abs, {}
    for _, metric in ipairs(METRICS) do
        local bound, value, is_lower = bounds[metric], found[metric], metric == "cosine"
        if bound and (has_nan or not (is_lower and value >= bound or not is_lower and value <= bound)) then
            local failure = "%s is %.9g, and must be at %s %.9g"
            failures[#failures + 1] = failure:format(metric, value, is_lower and "least" or "most", bound)
        end
    end
    if #failures > 0 then
        local place = got:numel() == 0 and "" or ("; worst at %s: got %.9g, want %.9g"):format(
            shapes.text(found.worst), got:get(unpack(found.worst)), wanted:get(unpack(found.worst)))
        errors.raise("vea.expect: %s%s%s", table.concat(failures, "; "), place,
            has_nan and " (NaN fails every bound)" or "")
    end
    return found
end

return M
