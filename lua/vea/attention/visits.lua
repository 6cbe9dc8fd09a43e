--- Which tiles a run's blocks visit, and which keys its rows see. Tiles and keys count from the first key
--- of their row's sequence.

local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local inputs_module = require "vea.attention.inputs"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local precision = require "vea.attention.precision"
local selection = require "vea.attention.selection"
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"

local M = {}

local SIZE = { type = "integer", min = 1 }

--- Under a bias, which tiles a block skips depends on its precision.
---@param run vea.Run
---@param given? table<string, any>
---@return vea.Tensor
local function of_mixed_run(run, given)
    local part = selection.within(selection.struct(given or {}, "the tiles"), run.computed, "the tiles")
    local _, shape = checkpoints.form(run, "m", part)
    local kinds = create.zeros({ shape[1], shape[2], shape[4], shape[3] }, { dtype = "u8" })
    local function of_part(view, place)
        return M.tiles(view, options.merge(part, subject.part(place)))
    end
    for batch, head in subject.heads(part) do
        local place = { batch = batch, head = head, rows = part.rows }
        subject.head_of(kinds, part, place):copy(precision.joined(run, place, 2, of_part))
    end
    return kinds
end

--- u8 [batch, head, row, tile], on the CPU: 0 where the row's block skips the tile.
---@param run vea.Run
---@param part? table<string, any> `batch`, `head`, `rows` and `tiles`
---@return vea.Tensor
function M.tiles(run, part)
    if run.bias and precision.is_mixed(run) then
        return of_mixed_run(run, part)
    end
    local variant, geometry, sizes = run.inputs and variants.of_run(run), run.geometry, run.sizes
    local known = variant and variants.geometry(variant.name, sizes.head_dim, sizes.v_dim) or {}
    if not variant or known.block_rows ~= geometry.block_rows then
        local block_rows = options.value(geometry.block_rows, SIZE, "run.geometry.block_rows")
        return pattern.tiles(run, block_rows, geometry.tile_keys, part)
    end
    local kinds, only = ffi.new("vea_tensor"), selection.struct(part or {}, "the tiles")
    core.call("vea_visited_tiles", variant.handle, inputs_module.struct(run.inputs), only, kinds)
    return tensors.adopt(kinds)
end

--- A captured checkpoint without the tiles that were skipped: [count, column], on the CPU.
---@param run vea.Run
---@param name string
---@return vea.Tensor
function M.values(run, name)
    local tensor = run.checkpoints[name]:to("cpu")
    if not checkpoints.per_tile[name] then
        errors.raise("run:visited: %s has no tiles to leave out", name)
    end
    local rows, kinds =
        tensor:reshape { -1, tensor.shape[5] or 1 }, M.tiles(run, run.captured):transpose(2, 3):bytes()
    local kept, count = create.zeros({ #kinds:gsub("%z", ""), rows.shape[2] }, { dtype = rows.dtype }), 0
    for from, to in kinds:gmatch("()%Z+()") do
        kept:slice(0, count, count + to - from):copy(rows:slice(0, from - 1, to - 1))
        count = count + to - from
    end
    return kept
end

--- The ranges of the keys that a row sees.
---@param holder vea.Patterned
---@param batch integer
---@param head integer
---@param row integer
---@return integer[][]
function M.seen_keys(holder, batch, head, row)
    local seen, ranges = pattern.tiles(holder, 1, 1, { batch = batch, head = head, rows = row }), {}
    for from, to in seen:bytes():gmatch("()%Z+()") do
        ranges[#ranges + 1] = { from - 1, to - 1 }
    end
    return ranges
end

return M
