--- The last lines of a report: what a kernel was held to, and what was not checked.

local checkpoints = require "vea.attention.checkpoints"
local exact_cases = require "vea.check.exact.cases"
local variants = require "vea.attention.variants"

local M = {}

--- The checkpoints that no case recorded; none if no case says.
---@param results vea.CheckResult[]
---@return string
local function unrecorded(results)
    local seen, missing = nil, {}
    for _, result in ipairs(results) do
        seen = seen or result.recorded and {}
        for _, name in ipairs(result.recorded or {}) do
            seen[name] = true
        end
    end
    for _, name in ipairs(seen and checkpoints.names or {}) do
        missing[#missing + 1] = not seen[name] and name or nil
    end
    return table.concat(missing, ", ")
end

--- For a variant of the core.
---@param job vea.CheckJob
---@param results vea.CheckResult[]
---@param reason? string why there is no GPU for it
---@return string[]
function M.of_core(job, results, reason)
    local notes = {}
    if job.device == "cpu" then
        notes[1] = ("The kernel itself did not run (%s)."):format(reason or "the device is the CPU")
        notes[2] = results[1] and "Checked: its CPU model, on the groups above."
            or "Checked: that it compiles, in all three builds."
        notes[3] = "Not checked: its bits, its stores, its repeatability, and whether it faults or hangs."
    elseif not job.model then
        notes[1] = "Its bits were not held to a model."
    elseif unrecorded(results) ~= "" then
        notes[1] = ("It does not record %s, so an error there shows only later."):format(unrecorded(results))
    end
    if job.model and variants.find(job.model).arithmetic ~= variants.find(job.variant).arithmetic then
        local note = "'%s' has another arithmetic, so values were compared, not bits."
        notes[#notes + 1] = note:format(job.model)
    end
    local lacking = table.concat(exact_cases.lacking(job.variant), ", ")
    notes[#notes + 1] = lacking ~= "" and ("It does not take %s."):format(lacking) or nil
    return notes
end

--- For a Python function or a recipe.
---@param job vea.CheckJob
---@param trial vea.BlackBoxTrial
---@param results vea.CheckResult[]
---@return string[]
function M.of_black_box(job, trial, results)
    local held, fit = job.like and ("the error of '%s'"):format(job.like) or job.bits .. " bits", job.fit
    local notes =
        { ("Held to %s, from %s inputs."):format(held, fit.takes.descales and "e4m3" or trial.box.dtype) }
    if results[1] and results[1].error then
        local note = " Its error on N(0, 1) values is %.2g, of %.2g allowed."
        notes[1] = notes[1] .. note:format(results[1].error, trial.tolerance:bound())
    end
    local queries = fit.most_queries == 1 and "one query" or ("at most %s queries"):format(fit.most_queries)
    notes[#notes + 1] = fit.most_queries and ("The cases had %s, as it takes no more."):format(queries)
    notes[#notes + 1] = fit.causal and "Every case was causal, as it takes no others."
    return notes
end

return M
