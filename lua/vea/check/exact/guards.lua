--- Runs a variant with `out` and `lse` inside bands of a known value. It goes through vea_attention, as
--- PyTorch does, since only that takes the caller's `lse`, or none.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local problems = require "vea.attention.problem"
local search = require "vea.compare.search"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"
local variants = require "vea.attention.variants"

local M = {}

--- A band is as tall as the most that a block can overshoot.
local BAND_ROWS, MARK = 256, -12288

---@param shape integer[]
---@param dtype string
---@param device string
---@return vea.Tensor
local function marked(shape, dtype, device)
    return create.zeros(shape, { dtype = dtype, device = device }):fill(MARK)
end

---@param variant string
---@param problem vea.Problem
---@param case vea.CheckCase
---@param out vea.Tensor
---@param lse? vea.Tensor
local function attend(variant, problem, case, out, lse)
    local handle, bytes, splits = variants.find(variant).handle, ffi.new("size_t[1]"), (case.run or {}).splits
    local struct, settings = problems.struct(problem), problems.quantize_options(variant, case.quantize)
    settings.guard = false -- the result is compared with a run on inputs
    local call = core.struct("vea_attention_call")
    call.out, call.lse = tensors.struct(out), lse and tensors.struct(lse) or call.lse
    call.splits = splits == "auto" and core.C.VEA_SPLITS_AUTO or splits or 0
    core.call("vea_attention_workspace", handle, struct, settings, call, bytes)
    -- A caller's workspace holds anything.
    local workspace = create
        .zeros({ tonumber(bytes[0]) + 1 }, { dtype = "u8", device = out.device })
        :fill(255)
    call.workspace.data, call.workspace.bytes = tensors.struct(workspace).data, bytes[0]
    core.call("vea_attention", handle, struct, settings, call)
    workspace:get(0) -- waits for the kernel, and keeps its workspace until then
end

--- A copy of the inside of a canvas. Raises if anything else of it has changed.
---@param canvas vea.Tensor
---@param inside vea.Tensor
---@param describe fun(at: integer[]): string
---@return vea.Tensor
local function unframed(canvas, inside, describe)
    local result = inside:clone():to("cpu")
    inside:fill(MARK)
    local count, at = search.differences(canvas, marked(canvas.shape, canvas.dtype, "cpu"))
    if count > 0 then
        errors.raise("it wrote %s outside %s", text.counted(count, "value"), describe(at))
    end
    return result
end

--- What a variant writes for a problem in the layout "bhnd", on the problem's device. Raises if it writes
--- outside its outputs. An element that it leaves alone keeps a value that no result has.
---@param variant string
---@param problem vea.Problem
---@param case vea.CheckCase
---@return { out: vea.Tensor, lse: vea.Tensor? }
function M.run(variant, problem, case)
    local margin, with_lse, dtype =
        case.margin or 0, not case.without_lse, (case.run or {}).out_dtype or "bf16"
    local sizes, device = problem.sizes, problem.q.device
    local batch, heads, rows, channels = sizes.batch, sizes.heads, sizes.q_len, sizes.v_dim
    local out_canvas = marked({ batch, heads, rows + 2 * BAND_ROWS, channels + 2 * margin }, dtype, device)
    local out = out_canvas:slice(2, BAND_ROWS, BAND_ROWS + rows):slice(3, margin, margin + channels)
    local count = batch * heads * rows
    local lse_canvas = marked({ count + 2 * BAND_ROWS }, "f32", device)
    local lse = lse_canvas:slice(0, BAND_ROWS, BAND_ROWS + count):reshape { batch, heads, rows }
    attend(variant, problem, case, out, with_lse and lse or nil)
    return {
        out = unframed(out_canvas, out, function(at)
            local place = { batch = at[1], head = at[2], row = at[3] - BAND_ROWS, channel = at[4] - margin }
            return "out, the first at " .. search.describe(place)
        end),
        lse = with_lse and unframed(lse_canvas, lse, function(at)
            return ("lse, the first at element %d of %d"):format(at[1] - BAND_ROWS, count)
        end) or nil,
    }
end

return M
