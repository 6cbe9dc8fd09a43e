--- How a tensor prints: whole if it is small, and otherwise its corners under a line of statistics.

local ffi = require "ffi"
local kinds = require "vea.tensors.kinds"
local object = require "vea.tensors.object"
local printable = require "vea.base.printable"
local shapes = require "vea.tensors.shapes"

---@class vea.Tensor
local Tensor = object.Tensor

local MOST_COLUMNS, MOST_ROWS, MOST_MATRICES = 8, 12, 4
local LARGEST_SCAN = 2 ^ 28 -- beyond it, printing would read a whole mapped file or copy it off the GPU
local DIGITS = { f64 = 8, f32 = 6, f16 = 5, bf16 = 4, e4m3 = 4, e5m2 = 5 }
local GAP = -1

--- All coordinates of a dimension, or those at its ends with GAP between them.
---@param size integer
---@param most integer
---@param edge integer
---@return integer[]
local function shown_coordinates(size, most, edge)
    local shown = {}
    for index = 1, size <= most and size or 2 * edge + 1 do
        local at_start = size <= most or index <= edge
        shown[index] = at_start and index - 1 or index == edge + 1 and GAP or size - 2 * edge - 2 + index
    end
    return shown
end

---@param matrix vea.Tensor
---@param row integer
---@param column integer
---@return string
local function element_text(matrix, row, column)
    local dtype = matrix.dtype
    if dtype == "i64" then -- a Lua number would lose its last digits
        local integer = ffi.new("int64_t[1]")
        ffi.copy(integer, matrix:select(0, row):select(0, column):bytes(), 8)
        return (tostring(integer[0]):gsub("LL$", ""))
    end
    return (DIGITS[dtype] and "%." .. DIGITS[dtype] .. "g" or "%.0f"):format(matrix:get(row, column))
end

---@param matrix vea.Tensor
---@param lines string[]
local function add_matrix(matrix, lines)
    local rows, width = {}, 0
    for index, row in ipairs(shown_coordinates(matrix.shape[1], MOST_ROWS, 3)) do
        rows[index] = {}
        for place, column in ipairs(shown_coordinates(matrix.shape[2], MOST_COLUMNS, 3)) do
            local text = (row == GAP or column == GAP) and "..." or element_text(matrix, row, column)
            rows[index][place], width = text, math.max(width, #text)
        end
    end
    for _, cells in ipairs(rows) do
        lines[#lines + 1] = ("  %" .. width .. "s"):rep(#cells):format(unpack(cells))
    end
end

---@param tensor vea.Tensor
---@return string
local function statistics_line(tensor)
    local found = tensor:statistics()
    return ("min %.6g  max %.6g  mean %.6g"):format(found.min, found.max, found.mean)
        .. (found.nans > 0 and ("  NaN: %.0f"):format(found.nans) or "")
        .. (found.infinities > 0 and ("  infinite: %.0f"):format(found.infinities) or "")
end

function Tensor:__tostring()
    local is_live, struct = pcall(object.layout, self)
    if not is_live then
        return "tensor (freed)"
    end
    local shape, count = object.shape_of(struct), self:numel()
    local dtype, device = kinds.dtype_name(struct.dtype), kinds.device_name(struct.device)
    local lines = { ("tensor %s %s on %s"):format(dtype, shapes.text(shape), device) }
    if count == 0 then
        return lines[1]
    end
    local tensor = #shape < 2 and self:expand { 1, count } or self:expand(shape)
    local leading = { unpack(tensor.shape) }
    local columns, rows = table.remove(leading), table.remove(leading)
    local matrices = shapes.count(leading)
    if (columns > MOST_COLUMNS or rows > MOST_ROWS or matrices > MOST_MATRICES) and count <= LARGEST_SCAN then
        lines[2] = statistics_line(tensor)
    end
    for _, place in ipairs(shown_coordinates(matrices, MOST_MATRICES, 1)) do
        if place == GAP then
            lines[#lines + 1] = "..."
        else
            local matrix, coordinates = tensor, shapes.coordinates(leading, place)
            for _, coordinate in ipairs(coordinates) do
                matrix = matrix:select(0, coordinate)
            end
            lines[#lines + 1] = matrices > 1 and shapes.text(coordinates):sub(1, -2) .. ", :, :]" or nil
            add_matrix(matrix, lines)
        end
    end
    return table.concat(lines, "\n")
end

printable.guard(Tensor)
