--- A run's output with one stage of its arithmetic switched on, and all others in FP64.

local arithmetics = require "vea.explain.arithmetics"
local compare = require("vea.compare.metrics").compare
local core = require "vea.base.core"
local create = require "vea.tensors.create"
local ffi = require "ffi"
local fields = require "vea.attention.fields"
local launch = require "vea.attention.launch"
local precision = require "vea.attention.precision"
local search = require "vea.compare.search"
local severity = require("vea.compare.stretches").severity
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"

--- One head's outputs, each [1, 1, row, channel].
---@class vea.StagedHead
---@field names string[] the stages, in data-flow order
---@field outputs table<string, vea.Tensor> by stage, and for "unexplained" and "total"
---@field source vea.Run whose stages they are
---@field differs boolean whether that is a model, which does not give this run's bits

local M = {}

--- Independent errors add up to less than their sum, so a total this far above it has another cause.
local BEYOND_THE_SUM, OUTPUT_ROUNDING = 3, 2 ^ -8

local F16_LARGEST = 65504

--- The run's vea_p_rounding. Without one, P is measured from the running maximum.
---@param run vea.Run
---@return any
function M.rounding(run)
    return (ffi.new("vea_p_rounding", arithmetics.of(run).rounding or {}))
end

--- One head in FP64: after each of some tiles, as if there were no others, and then after the last of them.
--- With no tiles, after all the keys.
---@param run vea.Run
---@param place vea.HeadRows
---@param switches string[] the roundings that happen, as in vea_error_stage
---@param tiles? integer[]
---@return vea.Tensor out, vea.Tensor lse, vea.Tensor m
function M.attend(run, place, switches, tiles)
    if run.reasons then
        return precision.joined(run, place, 1, function(view, part)
            return M.attend(view, part, view.inputs and switches or {}, tiles)
        end)
    end
    local head, m, mask = subject.new(run, place), ffi.new("vea_tensor"), 0
    local history = ffi.new("vea_history", { subject.tile_keys(run), tiles or { 0, 0 } }) --[[@as any]]
    head.tiles = history.steps
    for _, name in ipairs(switches) do
        mask = mask + core.C["VEA_STAGE_" .. name:upper()]
    end
    core.call("vea_attend_with_stages", head, mask, M.rounding(run), history, m)
    return tensors.adopt(history.out), tensors.adopt(history.lse), tensors.adopt(m)
end

--- The FP64 output of a selection, [batch, head, row, channel]: of the problem, or else of the inputs.
---@param run vea.Run
---@param part table<string, integer[]>
---@return vea.Tensor
function M.truth(run, part)
    if run.problem then
        return fields.by_head(run.problem:exact(part).out:to("cpu"), run.problem.layout)
    end
    local all = create.zeros(subject.out(run, part).shape, { dtype = "f64" })
    for batch, head in subject.heads(part) do
        local out = M.attend(run, { batch = batch, head = head, rows = part.rows }, {})
        all:select(0, batch - part.batch[1]):select(0, head - part.head[1]):copy(out:select(0, 0))
    end
    return all
end

--- What the sums of P times V add to some rows of one precision. In FP32, that is all of their error but
--- for the output's rounding.
---@param run vea.Run
---@param place vea.HeadRows
---@param whole vea.Run of which `run` is the view
---@return vea.Tensor
local function accumulation_error(run, place, whole)
    if not run.inputs then
        local settings = { device = "cpu", only = subject.part(place), out_dtype = "f32" }
        local out = launch.again(whole, settings).out:reshape { -1, run.sizes.v_dim }
        return out - M.attend(run, place, {}):select(0, 0)
    end
    local added = ffi.new("vea_tensor")
    core.call("vea_accumulation_error", subject.new(run, place), added)
    return tensors.adopt(added)
end

---@param run vea.Run
---@param place vea.HeadRows
---@param stage string
---@param truth vea.Tensor
---@return vea.Tensor
local function output_with(run, place, stage, truth)
    local traits = arithmetics.of(run)
    if traits.staged and (stage ~= "output" or traits.stages[#traits.stages] == stage) then
        return traits.staged(run, place, stage, truth):reshape(truth.shape)
    elseif stage == "output" then
        local saturates = run.inputs and run.out.dtype == "f16"
        return (saturates and truth:clamp(-F16_LARGEST, F16_LARGEST) or truth):to(run.out.dtype)
    elseif stage == "accumulate" then
        return truth + precision.joined(run, place, 0, function(view, part)
            return accumulation_error(view, part, run)
        end)
    elseif stage ~= "p" and not run.problem then
        return truth
    end
    return M.attend(run, place, { stage }):reshape(truth.shape)
end

--- The run whose stages stand in for a selection of this one: that of the variant that it is `like`, or of
--- its own model on the CPU. With neither, the run itself.
---@param run vea.Run
---@param part table<string, integer[]>
---@return vea.Run
function M.source(run, part)
    local like, settings = arithmetics.of(run).like, { device = "cpu", only = part }
    if like and not variants.lacks(like, run) then
        return launch.attend(like, assert(run.problem), settings, "run:error_budget")
    end
    return run.arithmetic and variants.of_run(run) and launch.again(run, settings) or run
end

--- The names of a run's stages, which always end with "output".
---@param run vea.Run
---@return string[]
function M.names(run)
    local traits = arithmetics.of(run)
    local names = { unpack((run.inputs or traits.staged) and traits.stages or {}) }
    names[#names + (names[#names] == "output" and 0 or 1)] = "output"
    return names
end

--- The truth, plus the part of the run's error that the stages do not account for.
---@param run vea.Run
---@param place vea.HeadRows
---@param head vea.StagedHead
---@param truth vea.Tensor
---@return vea.Tensor
local function unexplained(run, place, head, truth)
    local out, sum, squares = head.outputs.total, 0, 0
    for _, name in ipairs(head.names) do
        local size = severity(compare(head.outputs[name], truth).rel_l1)
        sum, squares = sum + size, squares + size * size
    end
    local total = severity(compare(out, truth).rel_l1)
    local model = head.source ~= run and subject.out(head.source, subject.part(place)):to("cpu")
    head.differs = model and (model.dtype ~= out.dtype or search.differences(out, model) > 0)
    if model and not head.differs then
        return total > BEYOND_THE_SUM * sum + OUTPUT_ROUNDING and out or truth
    elseif model and head.source.arithmetic == run.arithmetic then
        return truth + (out:to("f64") - model)
    end
    -- Where no bits were promised, only the errors' sizes can be compared. Independent ones add as squares.
    local expected = model and severity(compare(model, truth).rel_l1) or math.sqrt(squares)
    return total <= expected and truth or truth + (out - truth) * math.sqrt(1 - (expected / total) ^ 2)
end

--- Every stage of one head.
---@param run vea.Run
---@param place vea.HeadRows
---@param truth vea.Tensor [1, 1, row, channel]
---@param source? vea.Run `M.source` of a selection that holds the place, if that is at hand
---@return vea.StagedHead
function M.of_head(run, place, truth, source)
    local part = subject.part(place)
    source = source or M.source(run, part)
    local outputs = { total = subject.out(run, part):to("cpu") }
    local head = { names = M.names(source), outputs = outputs, source = source, differs = false }
    for _, name in ipairs(head.names) do
        outputs[name] = output_with(source, place, name, truth)
    end
    outputs.unexplained = unexplained(run, place, head, truth)
    return head
end

--- The first of the largest rows of a budget.
---@param names string[]
---@param errors table<string, vea.Comparison> by stage, and for "unexplained"
---@return string
function M.largest(names, errors)
    local largest = names[1]
    for index = 2, #names + 1 do
        local name = names[index] or "unexplained"
        largest = severity(errors[name].rel_l1) > severity(errors[largest].rel_l1) and name or largest
    end
    return largest
end

return M
