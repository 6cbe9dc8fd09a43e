--- Lining up the values of two runs, or tables of tensors, so that their bits can be compared.

local checkpoints = require "vea.attention.checkpoints"
local errors = require "vea.base.errors"
local fragments = require "vea.attention.fragments"
local search = require "vea.compare.search"
local tensors = require "vea.tensors.tensor"

local M = {}

local CALLER = "vea.first_divergence"
local RANKS = { qk = 5, m = 4, rescale = 4, d = 5, p = 5, pv = 5, ro = 5, reciprocal = 3, out = 4, lse = 3 }
local IS_SHARED_BY_LANES = { m = true, rescale = true, d = true, reciprocal = true }
local IS_RAW_BITS = { u8 = true, i8 = true, u16 = true, u32 = true, i32 = true }

--- Whether a side is a run.
---@param side any
---@return boolean
function M.is_run(side)
    return (getmetatable(side) or {}).__name == "run"
end

--- A table's tensor covers what the run beside it covers, or else the whole problem.
---@param name string
---@param tensor vea.Tensor
---@param run vea.Run
---@return table<string, integer[]>
local function part_by_shape(name, tensor, run)
    local _, own = checkpoints.find(run, name)
    local function shape_for(part)
        return tensors.shape_text((select(2, checkpoints.form(run, name, part))))
    end
    local shape = tensors.shape_text(tensor.shape)
    local part = shape == shape_for(own) and own or checkpoints.whole(run)
    if shape ~= shape_for(part) then
        errors.raise(
            "%s: %s has shape %s in the table and %s in the run",
            CALLER,
            name,
            shape,
            shape_for(own)
        )
    end
    return part
end

--- Fragments cover whole blocks and padded channels, but no less than the run beside them.
---@param name string
---@param by_row vea.Tensor
---@param run? vea.Run
---@return vea.Placed
local function place_fragments(name, by_row, run)
    if not run then
        return { tensor = by_row, origin = { 0, 0, 0, 0, 0 } }
    end
    local own = search.place(name, run.checkpoints[name], "bhnd", run.captured)
    local origin = { unpack(own.origin) }
    origin[4] = origin[4] - origin[4] % run.geometry.block_rows
    for dim = 1, 5 do
        if origin[dim] + by_row.shape[dim] < own.origin[dim] + own.tensor.shape[dim] then
            errors.raise("%s: the fragments of %s cover less than the run's capture", CALLER, name)
        end
    end
    return { tensor = by_row, origin = origin }
end

---@param name string
---@param side table
---@param run? vea.Run the other side, if that is a run
---@param layout string
---@return vea.Placed
local function place(name, side, run, layout)
    if M.is_run(side) then
        local tensor, part = checkpoints.find(side, name)
        tensors.layout(tensor, ("%s: %s"):format(CALLER, name))
        return search.place(name, tensor --[[@as vea.Tensor]], side.layout, part)
    end
    local tensor = rawget(side, name)
    tensors.layout(tensor, ("%s: %s"):format(CALLER, name))
    local by_row = fragments.by_row(name, tensor)
    if by_row then
        return place_fragments(name, by_row, run)
    elseif run then
        return search.place(name, tensor, run.layout, part_by_shape(name, tensor, run))
    elseif #tensor.shape ~= RANKS[name] then
        local shape = tensors.shape_text(tensor.shape)
        errors.raise("%s: %s has shape %s, and should have %d dimensions", CALLER, name, shape, RANKS[name])
    end
    return search.place(name, tensor, layout)
end

--- Reads raw bits as the other side's dtype, and repeats a value that the other side has once for each lane.
---@param name string
---@param pair vea.Placed[]
---@param same_shape boolean whether nothing but their shapes says that they cover the same
local function reconcile(name, pair, same_shape)
    for index, placed in ipairs(pair) do
        local tensor, other = placed.tensor, pair[3 - index].tensor
        if IS_RAW_BITS[tensor.dtype] and tensor:bits().dtype == other:bits().dtype then
            tensor = tensor:view(other.dtype)
        end
        local shape = { unpack(tensor.shape) }
        shape[5] = IS_SHARED_BY_LANES[name] and shape[5] == 1 and other.shape[5] or shape[5]
        placed.tensor = tensor:expand(shape)
    end
    local a, b = pair[1].tensor, pair[2].tensor
    local a_shape, b_shape = tensors.shape_text(a.shape), tensors.shape_text(b.shape)
    if a.dtype ~= b.dtype then
        errors.raise("%s: %s is %s on one side and %s on the other", CALLER, name, a.dtype, b.dtype)
    elseif same_shape and a_shape ~= b_shape then
        local message = "%s: the shapes of %s differ: as [batch, head, tile, row, column] they are %s and %s"
        errors.raise(message, CALLER, name, a_shape, b_shape)
    end
end

---@param side table
---@param name string
---@return boolean
local function has(side, name)
    if M.is_run(side) then
        return checkpoints.find(side, name) ~= nil
    end
    return rawget(side, name) ~= nil
end

--- Refuses two runs that cannot have come from one problem.
---@param a vea.Run
---@param b vea.Run
function M.check_sizes(a, b)
    for _, size in ipairs { "batch", "head_dim", "heads", "kv_len", "q_len", "v_dim" } do
        local mine, theirs = a.sizes[size], b.sizes[size]
        if mine ~= theirs then
            errors.raise("%s: the runs' shapes differ: %s is %d and %d", CALLER, size, mine, theirs)
        end
    end
end

--- The values that both sides hold, each as a pair.
---@param a table
---@param b table
---@param layout string of `out`, where neither side is a run
---@return table<string, vea.Placed[]>
function M.line_up(a, b, layout)
    local run, values = M.is_run(a) and a or M.is_run(b) and b or nil, {}
    for _, name in ipairs(checkpoints.values) do
        if has(a, name) and has(b, name) then
            local pair = { place(name, a, run, layout), place(name, b, run, layout) }
            reconcile(name, pair, not run)
            values[name] = search.overlap(pair) and pair
        end
    end
    if next(values) == nil then
        local names = table.concat(checkpoints.values, ", ")
        errors.raise("%s: the two sides have nothing in common to compare (of %s)", CALLER, names)
    end
    return values
end

return M
