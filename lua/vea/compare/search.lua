--- Finding the first of something in a run's values, in data-flow order.

local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local ffi = require "ffi"
local fields = require "vea.attention.fields"
local pattern = require "vea.attention.pattern"
local tensors = require "vea.tensors.tensor"
local visits = require "vea.attention.visits"

--- A tensor as [batch, head, tile, row, column], and the problem's coordinates of its corner.
---@class vea.Placed
---@field tensor vea.Tensor
---@field origin integer[]

--- A range for each of those five axes, in the problem's coordinates.
---@alias vea.Region integer[][]

---@class vea.Hit
---@field name string
---@field at integer[] batch, head, tile, row, column
---@field counts table<string, integer> all the hits in each value

local M = {}

local TILE_FIRST = { 2, 0, 1, 3, 4 }

--- The count and the first coordinate that a search in the core gives.
---@param name string
---@param rank integer
---@param ... any
---@return integer, integer[]
local function call(name, rank, ...)
    local matches = ffi.new("vea_matches") --[[@as any]]
    local first, arguments = {}, { ... }
    local count = select("#", ...) + 1
    arguments[count] = matches
    core.call(name, unpack(arguments, 1, count))
    for dim = 1, rank do
        first[dim] = tonumber(matches.first[dim - 1])
    end
    return tonumber(matches.count) or 0, first
end

--- How many elements differ, in their bits or by more than `tolerance`, and the first.
---@param a vea.Tensor
---@param b vea.Tensor
---@param tolerance? vea.Tensor
---@param where? vea.Tensor 0 at the elements to leave out; it is broadcast
---@return integer count, integer[] first
function M.differences(a, b, tolerance, where)
    a, b, where = a:to("cpu"), b:to("cpu"), where and where:expand(a.shape)
    local limits, mask = tolerance and tensors.struct(tolerance), where and tensors.struct(where)
    return call("vea_find_differences", #a.shape, tensors.struct(a), tensors.struct(b), limits, mask)
end

--- How many elements are NaN or infinite, and the first.
---@param tensor vea.Tensor
---@param allow_minus_infinity? boolean
---@param where? vea.Tensor as for `differences`
---@return integer count, integer[] first
function M.nonfinite(tensor, allow_minus_infinity, where)
    tensor, where = tensor:to("cpu"), where and where:expand(tensor.shape)
    local mask = where and tensors.struct(where)
    return call(
        "vea_find_nonfinite",
        #tensor.shape,
        tensors.struct(tensor),
        allow_minus_infinity or false,
        mask
    )
end

--- Places a checkpoint, `out` or `lse` that covers the selection `part`.
---@param name string
---@param tensor vea.Tensor
---@param layout string
---@param part? table<string, integer[]> from the problem's corner, unless given
---@return vea.Placed
function M.place(name, tensor, layout, part)
    tensor = name == "out" and fields.by_head(tensor, layout) or tensor
    local shape, is_per_tile = { unpack(tensor.shape) }, checkpoints.per_tile[name]
    if not is_per_tile then
        table.insert(shape, 3, 1)
    end
    shape[5] = shape[5] or 1
    local origin = part
        and { part.batch[1], part.head[1], is_per_tile and part.tiles[1] or 0, part.rows[1], 0 }
    return { tensor = tensor:reshape(shape), origin = origin or { 0, 0, 0, 0, 0 } }
end

--- The region that all of them cover; nil if there is none.
---@param all vea.Placed[]
---@param limits? vea.Region on some of the axes
---@return vea.Region?
function M.overlap(all, limits)
    local region = {}
    for dim = 1, 5 do
        local from, to = unpack(limits and limits[dim] or { 0, math.huge })
        for _, placed in ipairs(all) do
            from = math.max(from, placed.origin[dim])
            to = math.min(to, placed.origin[dim] + placed.tensor.shape[dim])
        end
        if from >= to then
            return nil
        end
        region[dim] = { from, to }
    end
    return region
end

--- The part that lies in a region.
---@param placed vea.Placed
---@param region vea.Region
---@return vea.Placed
function M.narrow(placed, region)
    local tensor, origin = placed.tensor, {}
    for dim, range in ipairs(region) do
        tensor = tensor:slice(dim - 1, range[1] - placed.origin[dim], range[2] - placed.origin[dim])
        origin[dim] = range[1]
    end
    return { tensor = tensor, origin = origin }
end

--- The view of one element.
---@param placed vea.Placed
---@param at integer[]
---@return vea.Tensor
function M.element(placed, at)
    local tensor = placed.tensor
    for dim, coordinate in ipairs(at) do
        tensor = tensor:select(0, coordinate - placed.origin[dim])
    end
    return tensor
end

--- Whether one list of numbers sorts before another.
---@param a number[]
---@param b number[]
---@return boolean
function M.is_before(a, b)
    for index, value in ipairs(a) do
        if value ~= b[index] then
            return value < b[index]
        end
    end
    return false
end

--- Which elements of a region count, as [batch, head, tile, row, 1]; nil if all do.
---@param runs vea.Run[] the tiles that any of these skips do not
---@param name string
---@param region vea.Region
---@param keyless boolean whether rows that see no key do
---@return vea.Tensor?
local function counted(runs, name, region, keyless)
    local part, where = { batch = region[1], head = region[2], rows = region[4] }, nil
    if not keyless then
        where = pattern.tiles(runs[1], 1, runs[1].sizes.kv_len, part):slice(3, 0, 1)
    end
    for _, run in ipairs(checkpoints.per_tile[name] and runs or {}) do
        part.tiles = region[3]
        where = visits.tiles(run, part) * (where or 1)
    end
    local shape = where and where.shape
    return where and where:transpose(2, 3):reshape { shape[1], shape[2], shape[4], shape[3], 1 }
end

--- The first hit of `test`: by tile, then by value, then by batch entry, head, row and column.
---@param values table<string, vea.Placed[]> for each name, the tensors that `test` takes
---@param runs vea.Run[] the tiles that these skip are left out
---@param keyless boolean whether rows that see no key count
---@param test fun(name: string, where: vea.Tensor?, ...: vea.Tensor): integer, integer[]
---@return vea.Hit?
function M.first(values, runs, keyless, test)
    local hit, least, counts = nil, { math.huge }, {}
    for step, name in ipairs(checkpoints.values) do
        local region = values[name] and M.overlap(values[name])
        if region then
            local operands, where = {}, counted(runs, name, region, keyless)
            for index, placed in ipairs(values[name]) do
                operands[index] = M.narrow(placed, region).tensor:permute(TILE_FIRST)
            end
            local count, first = test(name, where and where:permute(TILE_FIRST), unpack(operands))
            local at = {}
            for index, dim in ipairs(TILE_FIRST) do
                at[dim + 1] = first[index] + region[dim + 1][1]
            end
            local rank = { checkpoints.per_tile[name] and at[3] or 2 ^ 31, step, unpack(at) }
            counts[name] = count > 0 and count or nil
            if count > 0 and M.is_before(rank, least) then
                hit, least = { name = name, at = at, counts = counts }, rank
            end
        end
    end
    return hit
end

--- A hit's coordinates by name: `tile` and `column` only where the value has such an axis.
---@param hit vea.Hit
---@return table<string, any>
function M.coordinates(hit)
    local name, at = hit.name, hit.at
    local has_no_columns = name == "m" or name == "rescale" or name == "reciprocal" or name == "lse"
    return {
        checkpoint = name,
        batch = at[1],
        head = at[2],
        tile = checkpoints.per_tile[name] and at[3] or nil,
        row = at[4],
        column = not has_no_columns and at[5] or nil,
    }
end

--- Coordinates in words, such as "batch 0, head 2, row 17".
---@param place table<string, any>
---@param axes? string[]
---@return string
function M.describe(place, axes)
    local words = {}
    for _, axis in ipairs(axes or { "batch", "head", "tile", "row", "column", "channel" }) do
        words[#words + 1] = place[axis] and ("%s %d"):format(axis, place[axis]) or nil
    end
    return table.concat(words, ", ")
end

return M
