--- Why some rows are far off: from their largest stage to the code of a finding.

local compare = require("vea.compare.metrics").compare
local pattern = require "vea.attention.pattern"
local severity = require("vea.compare.stretches").severity
local stages = require "vea.explain.stages"
local subject = require "vea.attention.subject"
local trials = require "vea.explain.trials"

local M = {}

local E4M3_LARGEST = 448

--- V's mean is to blame if it is this many times the output.
local LARGE_MEAN = 2

--- For an error that comes from the three fraction bits of P or V.
---@param run vea.Run
---@param place vea.HeadRows
---@param truth vea.Tensor
---@return string
local function of_fraction(run, place, truth)
    local sequence = pattern.sequences(run, place.batch, place.rows)[1]
    local mean = sequence and subject.v_factors(run, "v_mean", sequence, place.head)
    return mean and mean:abs():mean() > LARGE_MEAN * truth:abs():mean() and "v_smoothing" or "cancellation"
end

--- The code for rows whose largest stage is known.
---@param run vea.Run
---@param place vea.HeadRows
---@param truth vea.Tensor [1, 1, row, channel]
---@param stage string
---@param size number that stage's rel-L1
---@return string
function M.of_stage(run, place, truth, stage, size)
    local function is_cured_in(out)
        return severity(compare(out:reshape(truth.shape), truth).rel_l1) < severity(size) / 2
    end
    if stage == "unexplained" then
        return stage
    elseif run.inputs and (stage == "q" or stage == "k") then
        return "coarse_scores"
    elseif not run.inputs or stage ~= "p" and stage ~= "v" then
        return "far_off"
    elseif not is_cured_in(stages.attend(run, place, { stage, "any_exponent" })) then
        return of_fraction(run, place, truth)
    elseif stage == "p" then
        return "lost_probability"
    end
    if run.options and run.options.v_range > E4M3_LARGEST then
        local unclipped, own = trials.run_with(run, place, { v_range = E4M3_LARGEST })
        return is_cured_in(stages.attend(unclipped, own, { "v" })) and "v_clipping" or "v_underflow"
    end
    return "v_underflow"
end

--- The start of a finding for rows that are far off.
---@param run vea.Run
---@param place vea.HeadRows
---@param truth vea.Tensor [1, 1, row, channel]
---@return table<string, any>
function M.examine(run, place, truth)
    local head, errors = stages.of_head(run, place, truth), {}
    for name, output in pairs(head.outputs) do
        errors[name] = compare(output, truth)
    end
    local stage, worst = stages.largest(head.names, errors), errors.total.worst
    return {
        code = M.of_stage(run, place, truth, stage, errors[stage].rel_l1),
        stage = stage,
        size = errors.total.rel_l1,
        row = place.rows[1] + worst[3],
        channel = worst[4],
        differs = head.differs or nil,
    }
end

return M
