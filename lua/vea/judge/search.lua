--- Finding the first of something in a run's values, in data-flow order.

local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local ffi = require "ffi"
local fields = require "vea.attention.fields"
local tensors = require "vea.tensors.tensor"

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
---@return integer count, integer[] first
function M.differences(a, b, tolerance)
    local limits = tolerance and tensors.struct(tolerance)
    return call(
        "vea_find_differences",
        #a.shape,
        tensors.struct(a:to("cpu")),
        tensors.struct(b:to("cpu")),
        limits
    )
end

--- How many elements are NaN or infinite, and the first.
---@param tensor vea.Tensor
---@param allow_minus_infinity? boolean
---@return integer count, integer[] first
function M.nonfinite(tensor, allow_minus_infinity)
    return call(
        "vea_find_nonfinite",
        #tensor.shape,
        tensors.struct(tensor:to("cpu")),
        allow_minus_infinity or false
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

--- The parts of a region in which all the runs have visited the tiles.
---@param runs vea.Run[]
---@param name string
---@param region vea.Region
---@param keyless boolean whether rows that see no key count
---@return vea.Region[]
local function visited_parts(runs, name, region, keyless)
    local parts = {}
    for batch = region[1][1], region[1][2] - 1 do
        local first_row = keyless and 0 or checkpoints.first_row_with_keys(runs[1], batch)
        local rows = { math.max(region[4][1], first_row), region[4][2] }
        for _, span in ipairs(checkpoints.spans(checkpoints.per_tile[name] and runs or {}, batch, rows)) do
            local tiles = { region[3][1], math.min(region[3][2], unpack(span.visited)) }
            parts[#parts + 1] = tiles[1] < tiles[2]
                    and { { batch, batch + 1 }, region[2], tiles, span.rows, region[5] }
                or nil
        end
    end
    return parts
end

--- The first hit of `test`: by tile, then by value, then by batch entry, head, row and column.
---@param values table<string, vea.Placed[]> for each name, the tensors that `test` takes
---@param runs vea.Run[] the tiles that these skip are left out
---@param keyless boolean whether rows that see no key count
---@param test fun(name: string, ...: vea.Tensor): integer, integer[]
---@return vea.Hit?
function M.first(values, runs, keyless, test)
    local hit, least, counts = nil, { math.huge }, {}
    for step, name in ipairs(checkpoints.values) do
        local region = values[name] and M.overlap(values[name])
        for _, part in ipairs(region and visited_parts(runs, name, region, keyless) or {}) do
            local operands = {}
            for index, placed in ipairs(values[name]) do
                operands[index] = M.narrow(placed, part).tensor:transpose(1, 2)
            end
            local count, at = test(name, unpack(operands))
            at[2], at[3] = at[3], at[2]
            for dim, range in ipairs(part) do
                at[dim] = at[dim] + range[1]
            end
            local rank = { checkpoints.per_tile[name] and at[3] or 2 ^ 31, step, unpack(at) }
            if count > 0 then
                counts[name] = (counts[name] or 0) + count
                if M.is_before(rank, least) then
                    hit, least = { name = name, at = at, counts = counts }, rank
                end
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
