--- The findings in words: what happened, and what to do about it.

local advice = require "vea.explain.advice"
local arithmetics = require "vea.explain.arithmetics"
local printable = require "vea.base.printable"
local search = require "vea.compare.search"
local stretches = require "vea.compare.stretches"
local text = require "vea.base.text"

---@class vea.Finding
---@field code string
---@field message string its place, its size and its remedy
---@field remedy string
---@field size number in the worst head; `run:diagnose` says of what
---@field count? integer the rows, channels or outputs that it affects in that head
---@field batch integer
---@field head integer
---@field rows integer[] the worst run of rows in that head, or all of them
---@field rel_l1 number of those rows
---@field remedies vea.Remedy[] what was tried on that head, with the error of those rows
---@field stage? string the largest there, if the finding comes from that and not from a survey
---@field heads vea.HeadRows[] all the heads that have it
---@field [string] any the rest of the place and of the figures
local Finding = { __name = "finding" }

local Findings = { __name = "findings" }

local M = {}

--- The gravest first.
M.codes = {
    "fp16_overflow",
    "score_floor",
    "nonfinite",
    "unexplained",
    "v_clipping",
    "v_underflow",
    "v_smoothing",
    "lost_probability",
    "k_bias",
    "coarse_scores",
    "cancellation",
    "far_off",
}

--- What a survey found, with `{field}` for a field of the finding.
local HAZARDS = {
    fp16_overflow = "an FP16 partial sum of P times V overflowed, first at {place}, and spoils"
        .. " {count output}",
    score_floor = "all the scores of {count row} lie under the floor of -5e6 at which the maximum starts, so"
        .. " the probabilities underflow; at {place} the largest logit is {size} nats",
    nonfinite = "{value} first appears in {checkpoint} at {place}, and spoils {count output}",
    v_clipping = "clipping at 448, the largest FP8 value, spoils {count channel} of V; at {place} it costs"
        .. " {size %}",
    v_underflow = "in {count channel} of V the ordinary values {are} lost in e4m3's lowest steps; at {place},"
        .. " key {key} is {ratio} times the rest, which are off by {size %}, and {flushed %} of the keys"
        .. " became zero",
    lost_probability = "in {count row} over 1% of the softmax mass rounds to zero in P; at {place} it is"
        .. " {size %}",
    k_bias = "K's mean uses up {size %} of K's range, and the softmax moves by {shift %}; at {place} the mean"
        .. " is {mean}",
    coarse_scores = "rounding Q and K moves the logits by {logit_noise} nats, and the softmax by {size %},"
        .. " most at {place}",
}
local HUGE_LOGITS = "the logits reach {logit} nats at {place}, where FP32's own steps are {size} nats"
local OUTLYING_KEY = "; key {key} lies {ratio} times as far out as the others, and sets their scale"

--- Why rows are far off, where no survey has said so.
local FAR_OFF = "the error is {size %} in {rows} of {head}: "
local CAUSES = {
    unexplained = "no rounding of this variant accounts for it",
    v_clipping = "clipping at 448, the largest FP8 value, cuts off the values of V that they read",
    v_underflow = "larger values elsewhere set V's scale, and those that they read are lost in e4m3's lowest"
        .. " steps",
    v_smoothing = "the output is much smaller than V's mean, and FP8 rounds V less that mean",
    lost_probability = "their output comes from keys whose probabilities are too small for FP8, and round to"
        .. " zero or close to it",
    coarse_scores = "rounding Q and K moves their logits",
    cancellation = "the terms of their sums cancel, so the three fraction bits of P and V do not suffice",
    far_off = "most of it comes from the stage {stage}",
}

--- Where nothing can be tried, because the floats are not at hand.
local UNTRIED = {
    score_floor = "quantize with smooth_k = true",
    v_clipping = "quantize with v_range = 448",
    v_underflow = "quantize with v_range = 448 and smooth_v = false",
    v_smoothing = "quantize with smooth_v = false",
    lost_probability = "run the dominant keys apart from the rest, and merge the two by their lse",
    k_bias = "quantize with smooth_k = true",
    coarse_scores = "give Q and K finer scales, or more bits",
}

local SUSPECTS = {
    qk = "Look at q_scale and k_scale: their product must be finite in FP32",
    m = "Look at q_scale, k_scale and scale: the logits must be finite in FP32",
    pv = "Look for a NaN in V, whose bits are 0x7f or 0xff",
    out = "Look at v_scale and v_mean, and hold the run to its CPU model with vea.first_divergence",
    lse = "Look at lse_offset",
}

---@param found vea.Finding
---@return string
local function what_happened(found)
    local what = found.stage and FAR_OFF .. CAUSES[found.code]
        or found.logit and HUGE_LOGITS
        or HAZARDS[found.code]
    return what .. (found.code == "coarse_scores" and found.key and OUTLYING_KEY or "")
end

---@param found vea.Finding
---@param run vea.Run
---@return string
local function what_to_do(found, run)
    local way_out = (arithmetics.of(run).limits or {})[found.code]
    local all = found.heads[1].rows
    local where = found.rows[2] - found.rows[1] == all[2] - all[1] and "this head" or "{rows}"
    local tried, helps = advice.for_finding(found.remedies, found.stretch, where)
    if found.code == "fp16_overflow" then
        local words = "Quantize with v_range = {safe_v_range}, the largest that is safe for %s data, or %s"
        return words:format(run.problem and "this" or "any", way_out)
    elseif found.code == "unexplained" then
        return advice.unexplained(run, found.differs) .. (helps and ". " .. tried or "")
    elseif found.code == "nonfinite" then
        local suspect = run.inputs and SUSPECTS[found.checkpoint]
            or "Follow that row with run:trace, and scale Q or K down if the logits are huge"
        local needs_a_change = helps and found.checkpoint ~= "out"
        return needs_a_change and ("%s. %s"):format(tried, suspect) or suspect
    elseif found.remedies[1] then
        return tried
    end
    local guess = way_out or UNTRIED[found.code] or "see run:error_budget()"
    return (run.problem and "There is no setting to try; " or "Without the floats nothing was tried; ")
        .. guess
end

--- Fills in `{place}`, `{field}`, `{field %}` and `{field noun}`.
---@param template string
---@param found vea.Finding
---@param run vea.Run
---@return string
local function fill(template, found, run)
    local phrases = {
        place = search.describe(found),
        head = search.describe(found, { "batch", "head" }),
        rows = stretches.describe(found.rows),
        are = run.problem and "are" or "may be",
    }
    local function field(name, unit)
        local value = phrases[name] or found[name] ---@type any
        if value ~= value then
            return "NaN"
        elseif unit ~= "" then
            return unit == "%" and ("%.1f%%"):format(100 * value) or text.counted(value, unit)
        end
        return type(value) == "number" and text.number(value) or value
    end
    return (template:gsub("{([%w_]+) ?([^}]*)}", field))
end

--- Gives a finding its words.
---@param found vea.Finding
---@param run vea.Run
---@return vea.Finding
function M.complete(found, run)
    local others = #found.heads > 1 and (" (%d heads have this)"):format(#found.heads) or ""
    found.remedy = fill(what_to_do(found, run), found, run) .. "."
    found.message = ("%s%s. %s"):format(fill(what_happened(found), found, run), others, found.remedy)
    found.stretch = nil
    return setmetatable(found, Finding)
end

--- What the guard did in the selection of each list of findings.
local promoted_in = setmetatable({}, { __mode = "k" })

--- Makes a list of findings print well.
---@param list vea.Finding[]
---@param promoted vea.PrecisionPart[]
---@return vea.Finding[]
function M.list(list, promoted)
    promoted_in[list] = promoted
    return setmetatable(list, Findings)
end

---@return string
function Finding:__tostring()
    return ("%s: %s"):format(self.code, self.message)
end

printable.guard(Finding)

---@param list vea.Finding[]
---@return string
function Findings.__tostring(list)
    local lines = { #list == 0 and "no findings" or text.counted(#list, "finding") }
    for index, finding in ipairs(list) do
        local what = finding.message:sub(1, -#finding.remedy - 2)
        lines[index + 1] = ("  %s: %s\n    %s"):format(finding.code, what, finding.remedy)
    end
    lines[#lines + 1] = promoted_in[list][1] and tostring(promoted_in[list])
    return table.concat(lines, "\n")
end

printable.guard(Findings)

return M
