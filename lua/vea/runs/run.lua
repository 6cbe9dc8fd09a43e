--- Runs: `vea.run`, `vea.attention` and the object that they give. Its methods load at first use.

local arity = require "vea.base.arity"
local checkpoints = require "vea.attention.checkpoints"
local launch = require "vea.attention.launch"
local options = require "vea.base.options"
local precision = require "vea.attention.precision"
local printable = require "vea.base.printable"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"
local variants = require "vea.attention.variants"

---@class vea.RunFields: vea.Patterned
---@field out vea.Tensor in the layout of q
---@field lse vea.Tensor [batch, head, row]; a registered variant may give none
---@field variant string
---@field arithmetic? string variants with the same one give the same bits
---@field device string where it ran: "cpu" means the model
---@field gpu? table the GPU that it ran on
---@field inputs vea.Inputs nil for a registered variant
---@field options? table<string, any> those of the quantizer, or of a registered variant
---@field precision? vea.Shares of the work, by precision; nil for a registered variant
---@field reasons? vea.Tensor with the guard: u8 [batch, head, row], not 0 where a row got more bits
---@field out_dtype? string
---@field splits? integer|string
---@field problem? vea.Problem
---@field checkpoints table<string, vea.Tensor>
---@field computed table<string, integer[]> the part of the problem that `out` and `lse` cover
---@field captured table<string, integer[]> the part that the checkpoints cover
---@field geometry table
---@field skipped? number the share of the visible tiles that a recipe's `skip` left out
---@field clock_overhead? number what capturing clocks costs, once a timeline has measured it
---@field saved? table<string, any> of a loaded run: its file's path, and the versions that made it
---@field divergence? vea.Divergence of a replay: where it first differs from what was saved

---@class vea.Run: vea.RunFields
local Run = { __name = "run" }
Run.__index = Run

local M = {}

local VARIANT = { type = "string" }

--- Gives the fields of a run their methods.
---@param fields vea.RunFields
---@return vea.Run
function M.new(fields)
    return setmetatable(fields, Run) --[[@as vea.Run]]
end

--- Runs a variant on quantized inputs. Options:
---   device   "cuda" (an error without a suitable GPU), "cpu" (the model), or "auto", the default
---   capture  true for every checkpoint, or `{ names, batch, head, rows, tiles }` for some of them
---   only     `{ batch, head, rows }`: the part of the output that is wanted
---   into     a tensor, on any device, that receives the output
---   out_dtype  "bf16" (the default), "f16" or "f32"
---   splits   into how many parts the keys are cut, or "auto"
--- An axis that `capture` leaves out follows `only`. The run has these fields:
---   out, lse             the output in the layout of q, and f32 [batch, head, row] for the unsmoothed scores
---   checkpoints          by name. Reading one that was not captured is an error
---   variant, arithmetic  variants with the same `arithmetic` give the same bits
---   device, gpu          "cpu" means the model, which has no `gpu`
---   inputs, problem      a run of a recipe or a Python function has no `inputs`
---   options, splits      the quantizer's settings, and the count of parts
---   precision            `{ int8, qk16, full }`, the shares of the work that the guard gave each
---   computed, captured   the selections, as ranges of `batch`, `head`, `rows` and `tiles`
---   geometry             `block_rows`, `warp_rows`, `tile_keys`, `d_parts`, `padded_dim` and `clock_roles`
---@param variant string
---@param inputs vea.Inputs
---@param given? table<string, any>
---@return vea.Run
function M.run(variant, inputs, given)
    options.value(variant, { type = "string" }, "vea.run: the variant")
    return M.new(launch.launch(variant, inputs, options.check(given, launch.schema, "vea.run"), "vea.run"))
end

--- Quantizes a problem, on its own device, and runs it. It takes the options of `problem:quantize` and of
--- `vea.run`, and `variant`, which is "hopper" by default.
---@param problem vea.Problem
---@param given? table<string, any>
---@return vea.Run
function M.attention(problem, given)
    options.value(problem, { type = "problem" }, "vea.attention: the problem")
    given = options.value(given, { type = "table", default = {} }, "vea.attention: the options")
    local named = given.variant == nil and variants.default() or given.variant
    local variant = variants.find(options.value(named, VARIANT, "vea.attention: variant"))
    local schema = options.merge(variant.options, launch.schema, { variant = VARIANT })
    local settings = options.check(given, schema, "vea.attention")
    return M.new(launch.attend(variant.name, problem, settings, "vea.attention"))
end

--- The rows that the guard gave more bits: a list of `{ batch, head, rows, precision, reason }`, which prints
--- as a table. `run.precision` has the shares of the work.
---@return vea.PrecisionPart[]
function Run:promoted()
    return precision.promoted(options.receiver(self, "run", "run:promoted"), self.computed)
end

--- The `qk` checkpoint in nats, whatever the tile: f32, of the same shape, on the CPU, -inf at hidden keys.
--- These are the logits of the smoothed K; `inputs.lse_offset` holds what smoothing took from each row.
---@return vea.Tensor
function Run:logits()
    return require("vea.attention.logits").of_run(options.receiver(self, "run", "run:logits"))
end

--- A captured checkpoint without the tiles that the run skipped, which hold NaN: [count, column], in the
--- checkpoint's order, on the CPU. Take it for `vea.compare` and for reductions: `run:visited("m"):max()`.
---@param name string
---@return vea.Tensor
function Run:visited(name)
    return require("vea.attention.visits").values(options.receiver(self, "run", "run:visited"), name)
end

--- The captured checkpoints as the kernel's threads hold them, on the CPU: [tile, warp, lane, registers...].
--- If the capture covers several blocks or heads, the axes [batch, head, block] come first.
--- `block` then counts from the first captured row's. Rows outside the capture and channels past the head
--- size hold all-ones bytes. `warp` counts within a role. Lane 4g + l of a warp holds the rows warp_rows *
--- warp + 16f + 8s + g, where s is 0 or 1. After [tile, warp, lane], the axes are:
---   qk, ro         f32 [f, n, 8]: element 4h + 2s + b is column 16n + 8h + 2l + b
---   pv             i32 [f, n, 4]: those eight as FP16 pairs, the even one low. In "hopper" it is like `ro`
---   p              i32 [f, n, 4]: byte 2h + b of word 2a + s is column 32n + 16a + 8h + 2l + b
---   m, rescale, d  f32 [f, s]. Four lanes share a value, but lane l has part l of a `d` with four parts
---   reciprocal     the same, with no tile axis
--- `clocks` and `loader_clocks` are i64 [tile, slot, 2], for the computing warps and for the loaders.
---@return table<string, vea.Tensor>
function Run:fragments()
    return require("vea.attention.fragments").of_run(options.receiver(self, "run", "run:fragments"))
end

--- The error against FP64, by stage: `q`, `k`, `p`, `v`, `accumulate`, `output`, `unexplained` and `total`,
--- each as from `vea.compare`; the same for its `heads`; the `largest` stage; and `advice` that was tried.
--- Options: `batch`, `head` and `rows` select a part. It needs no capture.
--- The result also has these fields:
---   stages      the names of the stages
---   worst_head  one of `heads`, each `{ batch, head, q, ..., total, largest }`
---   remedies    `{ changes, rel_l1 }` for other options and variants, run on the worst head, the best first
---   promoted    the rows that the guard gave more bits. Their stages are those of their own precision
---   model       set if the stages describe a model whose bits the kernel may not have
---   against     "problem", or without one "dequantized inputs"
---@param given? table<string, any>
---@return vea.Budget
function Run:error_budget(given)
    return require("vea.explain.budget").of_run(options.receiver(self, "run", "run:error_budget"), given)
end

--- What went wrong: a list of `{ code, message, remedy, size, batch, head, ... }`, empty when all is well.
--- Options: `batch`, `head` and `rows` select a part. It needs no capture.
--- Each code comes at most once, at its worst place, with the `rel_l1` of its `rows` and all the `heads` that
--- have it. `size` is, by code:
---   fp16_overflow, nonfinite  how many outputs are spoilt
---   score_floor               the row's largest logit
---   v_clipping, v_underflow   the channel's rel-L1. For the second, `key` holds its largest value
---   lost_probability          the share of the row's softmax mass
---   k_bias                    K's mean as a share of a key's largest magnitude
---   coarse_scores             the shift. `key` is set if one key lies 8 times as far out as the median
--- The shift is sqrt(8) times the Hellinger distance by which rounding Q and K moves the softmax, as a root
--- mean square over the rows. In "reference" and "pipelined", coarse_scores also reports a logit past 363,000
--- nats, where rounding `m` costs 2%, and `size` is then FP32's step.
--- v_underflow leaves out a channel's outliers. They lie within a factor of 16 of its largest value, and are
--- at most a quarter of the keys, or an eighth with `smooth_v`. With no problem, each value is taken to have
--- lain at a random place in its quantization step.
---@param given? table<string, any>
---@return vea.Finding[]
function Run:diagnose(given)
    return require("vea.explain.diagnosis").of_run(options.receiver(self, "run", "run:diagnose"), given)
end

--- The history of one output element, tile by tile, beside the FP64 values. Print it, or read its `tiles`.
--- Options: `batch`, `head`, `row` and `channel`, each the first unless given. With none of them it takes the
--- element with the largest error. It needs no capture.
--- Each of `tiles` is `{ tile, keys, m, rescale, d, pv, ro, out, exact }`, and with splits it has its `part`.
---@param given? table<string, integer>
---@return vea.Trace
function Run:trace(given)
    return require("vea.explain.trace").of_run(options.receiver(self, "run", "run:trace"), given)
end

--- Where one block's time went, from the `clocks` checkpoint of a run on a GPU. Print it, or `save` it as a
--- picture or a Chrome trace. Options: `batch`, `head` and `block` (the last, unless given), and
--- `measure_overhead` (true), which times the kernel with and without clocks.
--- `timeline:picture()` and `timeline:chrome_trace()` give what `save` writes. Times are in cycles:
---   roles         `{ name, warps, busy, waiting, tiles }`, as means over the role's warps
---   tracks        each warp's `spans` of `{ tile, start, finish }`
---   cycles        the block's whole time
---   limiting      the role that is busy longest
---   overlap       the share of the other computing roles' work that runs beside the busiest one's
---   hidden_loads  the share of the loading that runs beside computation
---   overhead      how much slower the kernel is with clocks
--- "hopper" also shows the warpgroups that share the SM. "pipelined" shows one warp of each pair, and a
--- loader's span there covers issuing a tile's copies, not their arrival.
---@param given? table<string, any>
---@return vea.Timeline
function Run:timeline(given)
    return require("vea.explain.timeline").of_run(options.receiver(self, "run", "run:timeline"), given)
end

--- Writes the run, with its inputs, its problem and its checkpoints, to one .safetensors file, and returns
--- the run. `vea.load_run` reads it, and `vea.replay` runs it again.
---@param path string
---@return vea.Run
function Run:save(path)
    require("vea.runs.writer").write(options.receiver(self, "run", "run:save"), path)
    return self
end

--- The axes on which a selection is narrower than the problem.
---@param run vea.Run
---@param part table<string, integer[]>
---@return string
local function describe_part(run, part)
    local whole, words = checkpoints.whole(run), {}
    for _, axis in ipairs { "batch", "head", "rows", "tiles" } do
        local from, to = unpack(part[axis])
        if from ~= 0 or to ~= whole[axis][2] then
            words[#words + 1] = to == from + 1 and ("%s %d"):format(axis:gsub("s$", ""), from)
                or ("%s {%d, %d}"):format(axis, from, to)
        end
    end
    return #words > 0 and ", for " .. table.concat(words, ", ") or ""
end

---@return string
function Run:__tostring()
    local place = self.device ~= "cpu" and ("%s (%s)"):format(self.gpu.name, self.device)
        or self.inputs and "the CPU model"
        or "the CPU"
    local function form(name)
        local tensor = self[name] --[[@as vea.Tensor]]
        return ("%s: %s %s"):format(name, tensor.dtype, tensors.shape_text(tensor.shape))
    end
    local lines = {
        text.printable(
            ("run: %s on %s%s"):format(self.variant, place, self.saved and ", from " .. self.saved.path or "")
        ),
        "  " .. tostring(self.inputs or self.problem):gsub("\n", "\n  "),
        "  " .. form("out") .. (self.lse and ", " .. form("lse") or "") .. describe_part(self, self.computed),
        "  "
            .. tostring(self.checkpoints):match("^[^\n]*")
            .. (next(self.checkpoints) and describe_part(self, self.captured) or ""),
    }
    lines[#lines + 1] = self.reasons and "  precision: " .. precision.describe(self.precision)
    return table.concat(lines, "\n")
end

printable.guard(Run)

arity.guard(Run, "run:")

return M
