--- What heat maps and histograms need to know of a tensor before they draw it.

local colors = require "vea.pictures.colors"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local options = require "vea.base.options"
local tensors = require "vea.tensors.tensor"

---@class vea.ValueStatistics
---@field tensor vea.Tensor on the host, and without dimensions of size 1
---@field low number of the finite values; 0 if there is none
---@field high number
---@field least_size number the smallest magnitude above zero; infinite if there is none
---@field finite integer
---@field marks vea.LegendEntry[] a legend for the non-finite values
---@field title string

local M = {}

--- The options that say which values to draw.
M.schema = { minus = { type = "tensor" }, range = { type = "table" } }

--- Checks the tensor and the options in `schema`, and summarizes the values.
---@param tensor any
---@param settings table<string, any>
---@param caller string
---@return vea.ValueStatistics
function M.of(tensor, settings, caller)
    options.value(tensor, { type = "tensor" }, caller .. ": the first argument")
    local shape = tensors.shape_text(tensor.shape)
    local title = ("%s %s"):format(settings.minus and "difference" or tensor.dtype, shape)
    if tensor:numel() == 0 then
        errors.raise("%s: the tensor is empty, with shape %s", caller, shape)
    end
    if settings.range then
        local low = options.value(settings.range[1], { type = "number" }, caller .. ": the range's start")
        options.value(settings.range[2], { type = "number", above = low }, caller .. ": the range's end")
    end
    tensor = tensor.device == "cpu" and tensor or tensor:to("cpu")
    if settings.minus then
        tensor = tensor:to("f64") - settings.minus:to("cpu")
    end
    for dim = #tensor.shape - 1, 0, -1 do
        tensor = tensor.shape[dim + 1] == 1 and tensor:select(dim, 0) or tensor
    end
    tensor = #tensor.shape == 0 and tensor:reshape { 1 } or tensor

    local counts = ffi.new("vea_value_statistics") --[[@as table]]
    core.call("vea_picture_statistics", tensors.struct(tensor), counts)
    local marks = {}
    for _, mark in ipairs(colors.nonfinite) do
        local name = ("%s (%d)"):format(mark.name, tonumber(counts[mark.kind]))
        marks[#marks + 1] = counts[mark.kind] > 0 and options.merge(mark, { name = name }) or nil
    end
    return {
        tensor = tensor,
        low = counts.finite > 0 and counts.low or 0,
        high = counts.finite > 0 and counts.high or 0,
        least_size = counts.least_size,
        finite = tonumber(counts.finite),
        marks = marks,
        title = settings.title or title,
    }
end

return M
