--- The checkpoints: their names and shapes, and which of their tiles a run has filled.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local printable = require "vea.base.printable"
local tensors = require "vea.tensors.tensor"

local C = core.C

local M = {}

--- In data-flow order, and in that of vea_checkpoint.
---@type string[]
M.names = {}
local CODES = {}
for code = 0, C.VEA_CHECKPOINT_COUNT - 1 do
    M.names[code + 1] = ffi.string(C.vea_checkpoint_name(code))
    CODES[M.names[code + 1]] = code
end

--- What a run computes, in data-flow order: the checkpoints but for the clocks, and then the results.
M.values = { "qk", "m", "rescale", "d", "p", "pv", "ro", "reciprocal", "out", "lse" }

--- The most that a user's kernel, or a saved run, may have.
M.most_clock_slots = 256

--- The values that have a tile axis.
M.per_tile = { qk = true, m = true, rescale = true, d = true, p = true, pv = true, ro = true }

--- The vea_checkpoint of a name.
---@param name any
---@param label string
---@return integer
function M.code(name, label)
    if not CODES[name] then
        local hint = options.suggest(name, M.names)
        errors.raise("%s: there is no checkpoint %s%s", label, errors.show(name), hint)
    end
    return CODES[name]
end

local Checkpoints = { __name = "checkpoints" }

function Checkpoints.__index(_, name)
    M.code(name, "run.checkpoints")
    errors.raise(
        'checkpoint "%s" was not captured: run with capture = true or capture = { names = { "%s" } }%s',
        name,
        name,
        name == "clocks" and ", and on a GPU, since the CPU model has no clocks" or ""
    )
end

function Checkpoints:__tostring()
    local names, lines = {}, {}
    for _, name in ipairs(M.names) do
        local tensor = rawget(self, name)
        if tensors.is(tensor) then
            names[#names + 1] = name
            lines[#lines + 1] = ("\n  %-11s %-4s %s"):format(
                name,
                tensor.dtype,
                tensors.shape_text(tensor.shape)
            )
        end
    end
    return "checkpoints: " .. (#names > 0 and table.concat(names, ", ") or "none") .. table.concat(lines)
end

printable.guard(Checkpoints)

--- The same table, in which reading a name that is missing is now an error.
---@param captured table<string, vea.Tensor>
---@return table<string, vea.Tensor>
function M.guarded(captured)
    return setmetatable(captured, Checkpoints)
end

--- A checkpoint, `out` or `lse` of a run, and the selection that it covers; nil if it was not captured.
---@param run vea.Run
---@param name string
---@return vea.Tensor? tensor, table<string, integer[]> selection
function M.find(run, name)
    if name == "out" or name == "lse" then
        return run[name], run.computed
    end
    return rawget(run.checkpoints, name), run.captured
end

---@param range integer[]
---@return integer
local function length(range)
    return range[2] - range[1]
end

--- Where a row lies if each sequence starts a block of its own, as packed ones do.
---@param run vea.Run
---@param row integer
---@return integer
function M.slot(run, row)
    local sequence, size = run.cu_seqlens_q and pattern.sequence_of(run, 0, row), run.geometry.block_rows
    if not sequence or size == 1 then
        return row
    end
    return (math.floor(sequence.rows[1] / size) + sequence.index) * size + row - sequence.rows[1]
end

--- The blocks that meet a range of rows, as a range.
---@param run vea.Run
---@param rows integer[]
---@return integer[]
function M.block_range(run, rows)
    local size = run.geometry.block_rows
    return { math.floor(M.slot(run, rows[1]) / size), math.floor(M.slot(run, rows[2] - 1) / size) + 1 }
end

--- The blocks that `clocks` holds for a range of rows. Of packed sequences it holds them all.
---@param run vea.Run
---@param rows integer[]
---@return integer[]
function M.clock_blocks(run, rows)
    local offsets = run.cu_seqlens_q --[[@as vea.Tensor?]]
    return offsets and { 0, math.floor(run.sizes.q_len / run.geometry.block_rows) + offsets:numel() - 1 }
        or M.block_range(run, rows)
end

--- The dtype and shape that a checkpoint, `out`, `lse` or `reasons` has for a selection of a run's problem.
---@param run vea.Run
---@param name string
---@param part table<string, integer[]>
---@return string dtype, integer[] shape
function M.form(run, name, part)
    local geometry, channels = run.geometry, run.sizes.v_dim
    local batch = length(part.batch)
    local heads = length(part.head)
    local tiles = length(part.tiles)
    local rows = length(part.rows)
    if name == "clocks" then
        local blocks = length(M.clock_blocks(run, part.rows))
        return "i64", { batch, heads, blocks, tiles, #geometry.clock_roles, 2 }
    elseif name == "out" then
        local shape = run.layout == "bnhd" and { batch, rows, heads, channels }
        return run.out_dtype or "bf16", shape or { batch, heads, rows, channels }
    elseif not M.per_tile[name] then
        return name == "reasons" and "u8" or "f32", { batch, heads, rows }
    end
    local keys = geometry.tile_keys
    local columns = { qk = keys, p = keys, d = geometry.d_parts, pv = channels, ro = channels }
    return name == "p" and "e4m3" or name == "pv" and geometry.pv_dtype or "f32",
        { batch, heads, tiles, rows, columns[name] }
end

local FLOATS = { f64 = true, f32 = true, f16 = true, bf16 = true, e4m3 = true, e5m2 = true }

--- The tensor, if it has the form of that result or checkpoint of the run. Where the run has no inputs, any
--- float dtype will do that was not asked for by name.
---@param run vea.Run
---@param name string
---@param tensor? vea.Tensor
---@param prefix string starts the message
---@return vea.Tensor
function M.checked(run, name, tensor, prefix)
    local dtype, shape = M.form(run, name, CODES[name] and run.captured or run.computed)
    local given = tensors.is(tensor) and tensor --[[@as vea.Tensor]]
    if not run.inputs and name ~= "clocks" and not (name == "out" and run.out_dtype) then
        dtype = given and FLOATS[given.dtype] and given.dtype or "floats"
    end
    local wanted = ("%s %s"):format(dtype, tensors.shape_text(shape))
    local found = given and ("%s %s"):format(given.dtype, tensors.shape_text(given.shape)) or "missing"
    if found ~= wanted then
        errors.raise("%s%s is %s, and must be %s", prefix, name, found, wanted)
    end
    return tensor --[[@as vea.Tensor]]
end

--- The selection that covers all of a run's problem.
---@param run vea.Run
---@return table<string, integer[]>
function M.whole(run)
    local sizes = run.sizes
    return {
        batch = { 0, sizes.batch },
        head = { 0, sizes.heads },
        rows = { 0, sizes.q_len },
        tiles = { 0, run.geometry and math.ceil(sizes.kv_len / run.geometry.tile_keys) or 1 },
    }
end

return M
