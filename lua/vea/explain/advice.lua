--- What would lower a run's error, in words. All of it was tried.

local arithmetics = require "vea.explain.arithmetics"
local search = require "vea.compare.search"
local stretches = require "vea.compare.stretches"
local trials = require "vea.explain.trials"

local severity = stretches.severity

local M = {}

--- A change counts as help if it takes at least this share off the error.
local WORTHWHILE = 0.1

--- A change that costs less is preferred to the best, if its error is at most this many times as large.
local AS_GOOD = 1.15

local FP64_ERROR = 1e-13

local LEAVE_IT = "leave this layer to PyTorch, in its own dtype"

--- These replace a stage's hint once the cause is known.
local CAUSES = {
    lost_probability = "small probabilities that carry the output round to zero in FP8 (lost_probability)",
    v_underflow = "larger values set V's scale, and these fall under FP8's range (v_underflow)",
    v_clipping = "a v_range above 448 clips the largest values (v_clipping)",
    v_smoothing = "V's mean is larger than the output, and FP8 rounds relative to it (v_smoothing)",
    cancellation = "the terms of each sum cancel, so three fraction bits do not suffice (cancellation)",
}

--- The cheapest of the remedies whose `field` is at most `limit`: a default if one will do, or else the best.
---@param remedies vea.Remedy[]
---@param field "rel_l1"|"score"
---@param limit number
---@return vea.Remedy?
local function cheapest(remedies, field, limit)
    local chosen, least = nil, { math.huge }
    for _, remedy in ipairs(remedies) do
        local rank = { remedy.cost, remedy.restores and 0 or 1, severity(remedy[field]) }
        if rank[3] <= limit and search.is_before(rank, least) then
            chosen, least = remedy, rank
        end
    end
    return chosen
end

--- Of the remedies with a rel-L1 under `ceiling`, the cheapest that is about as good as the best.
---@param remedies vea.Remedy[]
---@param field "rel_l1"|"score" by which they are good
---@param ceiling number
---@return vea.Remedy?
local function advised(remedies, field, ceiling)
    local helpful, least = {}, math.huge
    for _, remedy in ipairs(remedies) do
        if severity(remedy.rel_l1) < ceiling then
            helpful[#helpful + 1], least = remedy, math.min(least, remedy[field])
        end
    end
    return cheapest(helpful, field, AS_GOOD * least)
end

---@param value number
---@return string
local function percent(value)
    local format = value >= 1 and "%.0f%%" or "%.1f%%"
    return severity(value) < math.huge and format:format(100 * value) or "not finite"
end

--- What to do about a finding.
---@param remedies vea.Remedy[] tried on its head
---@param stretch vea.Stretch the rows whose error they give
---@param where string those rows in words
---@return string words, boolean helps
function M.for_finding(remedies, stretch, where)
    local bound, now = stretches.bound, percent(stretch.rel_l1)
    local is_harmless = stretches.score(stretch) <= bound
    local gain = is_harmless and WORTHWHILE / 2 or WORTHWHILE
    local best = advised(remedies, "score", (1 - gain) * severity(stretch.rel_l1))
    if not best then
        local outcome = is_harmless and "does much better" or "helps: " .. LEAVE_IT
        return ("The error of %s is %s, and no setting that was tried %s"):format(where, now, outcome), false
    end
    local words = ("With %s the error of %s is %s instead of %s"):format(
        trials.show(best.changes),
        where,
        percent(best.rel_l1),
        now
    )
    local cheaper = not is_harmless and cheapest(remedies, "score", bound)
    if best.score > bound then
        words = ("%s; but no setting that was tried brings all of the head near FP64, so %s"):format(
            words,
            LEAVE_IT
        )
    elseif cheaper and (cheaper.cost < best.cost or cheaper.restores and not best.restores) then
        words = ("%s; %s %s, and gives %s"):format(
            words,
            trials.show(cheaper.changes),
            cheaper.cost < best.cost and "costs less" or "is the default",
            percent(cheaper.rel_l1)
        )
    end
    return words, true
end

--- What can be said of an error that no stage accounts for.
---@param run vea.Run
---@param differs? boolean whether the run's bits are not those of its model
---@return string
function M.unexplained(run, differs)
    if arithmetics.of(run).like then
        return "The kernel is further off than the variant that it should be like: run vea check on it"
    elseif differs then
        return "The run differs from its model: find the place with vea.first_divergence"
    elseif run.inputs and run.arithmetic then
        return "The model gives the same bits, so it comes from FP32 itself, as it does when logits are huge"
    end
    return "This variant does not state its roundings: give it a `like`, or run vea check on it"
end

--- The last line of a budget.
---@param budget vea.Budget
---@param run vea.Run
---@param source vea.Run whose stages the budget has
---@param differs boolean
---@return string
function M.for_budget(budget, run, source, differs)
    if budget.total.rel_l1 < FP64_ERROR then
        return "The output is exact."
    elseif budget.largest == "unexplained" then
        return ("No stage explains the total. %s."):format(M.unexplained(run, differs))
    end
    local hint = CAUSES[budget.cause]
        or (arithmetics.of(source).hints or {})[budget.largest]
        or budget.largest == "output"
            and ("the others are below the rounding to %s"):format(run.out.dtype)
    local worst = budget.worst_head
    local best = advised(budget.remedies, "rel_l1", (1 - WORTHWHILE) * severity(worst.total.rel_l1))
    local opening = ("The largest stage is %s%s."):format(
        budget.largest,
        hint and (CAUSES[budget.cause] or not best) and ": " .. hint:gsub("%.$", "") or ""
    )
    if best then
        local gain =
            "%s %s would help most: it takes rel_l1 from %.3g to %.3g in the worst head (batch %d, head %d)."
        return gain:format(
            opening,
            trials.show(best.changes),
            worst.total.rel_l1,
            best.rel_l1,
            worst.batch,
            worst.head
        )
    end
    local outcome = " %d other settings were tried on the worst head, and none lowers its error by a tenth."
    return opening .. (budget.remedies[1] and outcome:format(#budget.remedies) or "")
end

return M
