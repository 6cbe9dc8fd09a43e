--- What the core's analyses take: one head of a run at a time.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local inputs_module = require "vea.attention.inputs"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local precision = require "vea.attention.precision"
local problem_module = require "vea.attention.problem"
local selection = require "vea.attention.selection"
local variants = require "vea.attention.variants"

--- Some rows of one head.
---@class vea.HeadRows
---@field batch integer
---@field head integer
---@field rows integer[]

local M = {}

--- Keeps the structs that a subject points to alive for as long as the subject is.
local pointees = setmetatable({}, { __mode = "k" })

--- The name of a variant here that has the run's arithmetic: its own, unless that came from someone's file.
---@param run table
---@return string?
function M.variant_for(run)
    return (variants.of_run(run) or {}).name
end

--- A vea_subject. Keep the run alive while it is in use. A run with no inputs gives its problem alone.
--- The rows must have one precision.
---@param run vea.Run|{ problem: vea.Problem }
---@param place vea.HeadRows
---@return any
function M.new(run, place)
    run = precision.view(run --[[@as vea.Run]], place)
    local inputs = run.inputs and inputs_module.struct(run.inputs, "run.inputs")
    local problem = run.problem and problem_module.struct(run.problem, "run.problem")
    local subject = core.struct("vea_subject", {
        variant = inputs and variants.find(M.variant_for(run) or run.variant).handle,
        inputs = inputs,
        problem = problem,
        batch = place.batch,
        head = place.head,
        rows = place.rows,
    })
    pointees[subject] = { inputs, problem }
    return subject
end

--- The selection of a place.
---@param place vea.HeadRows
---@return table<string, integer[]>
function M.part(place)
    return {
        batch = { place.batch, place.batch + 1 },
        head = { place.head, place.head + 1 },
        rows = place.rows,
    }
end

--- The tile of a variant or a dump that states none.
M.usual_tile_keys = 128

---@param run vea.Run
---@return integer
function M.tile_keys(run)
    return run.geometry and run.geometry.tile_keys or M.usual_tile_keys
end

--- Such as "hopper on the CPU model".
---@param run vea.Run
---@return string
function M.origin(run)
    local place = run.gpu and run.gpu.name or run.inputs and "the CPU model" or "the CPU"
    return ("%s on %s"):format(run.variant, place)
end

--- The KV head that a head reads.
---@param run vea.Run
---@param head integer
---@return integer
function M.kv_head(run, head)
    return math.floor(head / (run.sizes.heads / run.sizes.kv_heads))
end

---@param tensor? vea.Tensor [entries, heads, count], or flat
---@param entries integer
---@param heads integer
---@param entry integer
---@param head integer
---@return vea.Tensor? values on the CPU, in FP64
local function of_head(tensor, entries, heads, entry, head)
    return tensor
        and tensor:reshape({ entries, heads, -1 }):select(0, entry):select(0, head):to("cpu"):to("f64")
end

--- The v_scale or v_mean of a head in one sequence; nil if the run has none.
---@param run vea.Run
---@param name "v_scale"|"v_mean"
---@param sequence { index: integer }
---@param head integer
---@return vea.Tensor?
function M.v_factors(run, name, sequence, head)
    local count = run.cu_seqlens_q and run.cu_seqlens_q:numel() - 1 or run.sizes.batch
    local tensor = run.inputs and run.inputs[name]
    return of_head(tensor, count, run.sizes.kv_heads, sequence.index, M.kv_head(run, head))
end

--- What smoothing K took from the checkpoints of some rows, as [row, 1]. Under a cap the kernel adds it back.
---@param run vea.Run
---@param place vea.HeadRows
---@return vea.Tensor?
function M.lse_offset(run, place)
    if run.reasons then
        local function of_part(view, part)
            return M.lse_offset(view, part)
                or create.zeros({ part.rows[2] - part.rows[1], 1 }, { dtype = "f64" })
        end
        return (precision.joined(run, place, 0, of_part))
    end
    local tensor = not run.softcap and run.inputs and run.inputs.lse_offset or nil
    local offsets = of_head(tensor, run.sizes.batch, run.sizes.heads, place.batch, place.head)
    return offsets and offsets:slice(0, place.rows[1], place.rows[2]):reshape { -1, 1 }
end

--- The ranges that checked options select, which must lie in what the run computed.
---@param run vea.Run
---@param given table<string, any>
---@param caller string
---@return table<string, integer[]>
function M.select(run, given, caller)
    local asked, part = selection.table(selection.struct(given, caller)), {}
    for _, axis in ipairs(options.names(selection.schema)) do
        local range, limits = given[axis] and asked[axis] or run.computed[axis], run.computed[axis]
        if range[1] < limits[1] or range[2] > limits[2] then
            local message = "%s: %s %d to %d is outside the run's %d to %d (a range leaves out its end)"
            errors.raise(message, caller, axis, range[1], range[2], limits[1], limits[2])
        end
        part[axis] = range
    end
    return part
end

--- Iterates over the batch entries and heads of a selection.
---@param part table<string, integer[]>
---@return fun(): integer?, integer
function M.heads(part)
    local batch, head = part.batch[1], part.head[1] - 1
    return function()
        head = head + 1
        if head == part.head[2] then
            batch, head = batch + 1, part.head[1]
        end
        return batch < part.batch[2] and batch or nil, head
    end
end

--- The view of `run.out` for a selection, as [batch, head, row, channel].
---@param run vea.Run
---@param part table<string, integer[]>
---@return vea.Tensor
function M.out(run, part)
    local out = fields.by_head(run.out, run.layout)
    for dim, axis in ipairs { "batch", "head", "rows" } do
        out = out:slice(dim - 1, part[axis][1] - run.computed[axis][1], part[axis][2] - run.computed[axis][1])
    end
    return out
end

--- The view of one head, [1, 1, row, channel].
---@param tensor vea.Tensor [batch, head, row, channel] of a selection
---@param part table<string, integer[]>
---@param place { batch: integer, head: integer }
---@return vea.Tensor
function M.head_of(tensor, part, place)
    local batch, head = place.batch - part.batch[1], place.head - part.head[1]
    return tensor:slice(0, batch, batch + 1):slice(1, head, head + 1)
end

--- The heads of the run's problem that share a KV head, which the quantizer sees together, as a problem of
--- their own in the layout "bhnd"; and the place of `head` among them.
---@param run vea.Run
---@param batch integer
---@param head integer
---@return vea.Problem, integer
function M.group(run, batch, head)
    local problem, kv_head, count =
        assert(run.problem), M.kv_head(run, head), run.sizes.heads / run.sizes.kv_heads
    local changes =
        options.merge(pattern.of_head(problem, batch, kv_head * count, count), { layout = "bhnd" })
    for name, size in pairs { q = count, k = 1, v = 1 } do
        local tensor = fields.by_head(problem[name], problem.layout)
        changes[name] = tensor:slice(0, batch, batch + 1):slice(1, kv_head * size, (kv_head + 1) * size)
    end
    return problem:with(changes), head % count
end

return M
