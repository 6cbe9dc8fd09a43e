--- Diagnosis: surveys each head for known hazards, and finds the cause of whatever is far off besides.

local arithmetics = require "vea.explain.arithmetics"
local causes = require "vea.explain.causes"
local core = require "vea.base.core"
local ffi = require "ffi"
local findings = require "vea.explain.findings"
local nonfinite = require "vea.explain.nonfinite"
local options = require "vea.base.options"
local precision = require "vea.attention.precision"
local search = require "vea.compare.search"
local selection = require "vea.attention.selection"
local stages = require "vea.explain.stages"
local stretches = require "vea.compare.stretches"
local subject = require "vea.attention.subject"
local trials = require "vea.explain.trials"

local M = {}

local LOST_MASS = 0.01
local V_ERROR = 2 ^ -4 -- e4m3's normal values are never off by more
local K_MEAN_SHARE, K_BIAS_SHIFT = 0.5, 0.02
local COARSE_SHIFT, COARSE_NATS = 0.1, 1
local OUTLYING_KEY = 8 -- times the median key's distance from the centre

--- The hazards that account for each cause of rows that are far off, beside the one with its own code.
local ACCOUNTED_FOR_BY = {
    coarse_scores = { "k_bias" },
    v_smoothing = { "v_underflow" },
    unexplained = { "score_floor" },
}

--- The guard sees to these, so with it they are findings only in a head that is far off.
local GUARDED = { v_underflow = true, lost_probability = true, coarse_scores = true }

--- A NaN or infinity is reported where it first appears, and all else where it does most harm, or else
--- where it is largest.
---@param found table<string, any>
---@param other? table<string, any>
---@return boolean
local function takes_precedence(found, other)
    if found.checkpoint then
        return nonfinite.is_earlier(found, other)
    end
    local function rank(finding)
        local score = stretches.score(finding.stretch)
        return { score > stretches.bound and -score or 0, -stretches.severity(math.abs(finding.size)) }
    end
    return not other or search.is_before(rank(found), rank(other))
end

--- The logit under which the floor costs a row more than a nat. It bounds both the dequantized score and,
--- in log2 units, m.
---@param run vea.Run
---@return number
local function logit_floor(run)
    local floor, scale = arithmetics.of(run).score_floor, run.scale
    return floor and floor * math.min(scale, math.log(2)) - 1 or -math.huge
end

--- The hazards of one head: findings that have their figures, but no words yet.
---@param run vea.Run
---@param place vea.HeadRows
---@param survey any the vea_channel_survey of its KV head
---@return table[]
local function hazards(run, place, survey)
    local rows = ffi.new("vea_row_survey") --[[@as any]]
    local found = {}
    local lost_limit = arithmetics.of(run).rounding and LOST_MASS or math.huge
    core.call(
        "vea_survey_rows",
        subject.new(run, place),
        stages.rounding(run),
        lost_limit,
        logit_floor(run),
        rows
    )
    local function add_hazard(code, hazard, axis, figures)
        local common = { code = code, count = hazard.count, size = hazard.size, [axis] = hazard.worst }
        found[#found + 1] = hazard.count > 0 and options.merge(common, figures) or nil
    end
    add_hazard("score_floor", rows.under_floor, "row")
    add_hazard("lost_probability", rows.lost, "row")
    add_hazard("v_clipping", survey.v_clipped, "channel")
    add_hazard("v_underflow", survey.v_error, "channel", {
        key = survey.v_outlier,
        ratio = survey.v_ratio,
        flushed = survey.v_flushed,
    })

    local shift, noise, left_by_smoothing = rows.softmax_shift, rows.logit_noise, 1
    if survey.k_mean_share > K_MEAN_SHARE and shift > K_BIAS_SHIFT then
        left_by_smoothing = 1 - survey.k_mean_share
        local size, channel, mean = survey.k_mean_share, survey.k_channel, survey.k_mean
        found[#found + 1] = { code = "k_bias", size = size, channel = channel, mean = mean, shift = shift }
    end
    if shift * left_by_smoothing > COARSE_SHIFT or noise * left_by_smoothing > COARSE_NATS then
        found[#found + 1] =
            { code = "coarse_scores", size = shift, row = rows.most_shifted_row, logit_noise = noise }
    elseif
        rows.largest_top > (arithmetics.of(run).largest_logit or math.huge)
        and rows.under_floor.count == 0
    then
        local fp32_step = 2 ^ (math.floor(math.log(rows.largest_top / math.log(2), 2)) - 23) * math.log(2)
        found[#found + 1] =
            { code = "coarse_scores", size = fp32_step, row = rows.largest_top_row, logit = rows.largest_top }
    end
    return found
end

---@param found table[]
---@param codes string[]
---@return table? the first finding with one of the codes
local function among(found, codes)
    for _, code in ipairs(codes) do
        for _, finding in ipairs(found) do
            if finding.code == code then
                return finding
            end
        end
    end
end

--- Each hazard of one head, from the first of its parts that has it. FP32 has none.
---@param run vea.Run
---@param place vea.HeadRows
---@param survey any
---@param left_out table<string, boolean> by code
---@return table[]
local function hazards_of_parts(run, place, survey, left_out)
    local found = {}
    for _, part in ipairs(precision.parts(run, place)) do
        local view = precision.view(run, part)
        for _, hazard in ipairs(view.inputs and hazards(view, part, survey) or {}) do
            found[#found + 1] = not (left_out[hazard.code] or among(found, { hazard.code })) and hazard or nil
        end
    end
    return found
end

--- What is wrong with one head.
---@param run vea.Run
---@param place vea.HeadRows
---@param survey any nil if the run has no inputs
---@param truth vea.Tensor [1, 1, row, channel]
---@param as_one_call? boolean
---@return table[]
local function examine(run, place, survey, truth, as_one_call)
    local out = subject.out(run, subject.part(place)):to("cpu")
    local stretch = trials.worst_stretch(out, truth, place.rows[1], as_one_call)
    local is_near = stretches.score(stretch) <= stretches.bound
    local found = survey and hazards_of_parts(run, place, survey, run.reasons and is_near and GUARDED or {})
        or {}
    found[#found + 1] = nonfinite.examine(run, place, among(found, { "score_floor" }) ~= nil)
    local is_spoilt = found[1] and search.nonfinite(out) > 0
    if not is_near and not is_spoilt then
        local from, to = unpack(stretch.rows)
        local own_truth = truth:slice(2, from - place.rows[1], to - place.rows[1])
        local cause = causes.examine(run, options.merge(place, { rows = stretch.rows }), own_truth)
        local known = among(found, { cause.code, unpack(ACCOUNTED_FOR_BY[cause.code] or {}) })
        local is_huge = cause.code == "unexplained"
            and not cause.differs
            and among(found, { "coarse_scores" })
        found[#found + 1] = not (known or is_huge) and cause or nil
    end
    for _, finding in ipairs(found) do
        finding.batch, finding.head, finding.stretch = place.batch, place.head, stretch
        if finding.code == "coarse_scores" and survey.k_ratio > OUTLYING_KEY then
            finding.key, finding.ratio = survey.k_outlier, survey.k_ratio
        end
    end
    return found
end

--- The findings of a selection, with their figures. `M.complete` gives each its remedy and its words.
---@param run vea.Run
---@param part table<string, integer[]>
---@param truth? vea.Tensor of the selection, [batch, head, row, channel], if that is at hand
---@param as_one_call? boolean whether few rows may be further off, as in one of a layer's many calls
---@return table[]
function M.survey(run, part, truth, as_one_call)
    local worst, places = {}, {}
    local survey = run.inputs and core.struct("vea_channel_survey", {})
    for batch, head in subject.heads(part) do
        local place = { batch = batch, head = head, rows = part.rows }
        if
            survey and (head == part.head[1] or subject.kv_head(run, head) ~= subject.kv_head(run, head - 1))
        then
            core.call(
                "vea_survey_channels",
                subject.new(options.merge(run, { reasons = false }), place),
                V_ERROR,
                survey
            )
        end
        local own_truth = truth and subject.head_of(truth, part, place)
            or stages.truth(run, subject.part(place))
        for _, found in ipairs(examine(run, place, survey, own_truth, as_one_call)) do
            local code = found.code
            worst[code] = takes_precedence(found, worst[code]) and found or worst[code]
            places[code] = places[code] or {}
            table.insert(places[code], place)
        end
    end
    local list = {}
    for _, code in ipairs(findings.codes) do
        list[#list + 1] = worst[code] and options.merge(worst[code], { heads = places[code] })
    end
    return list
end

--- Tries the remedies on a finding's head, and gives it its words.
---@param found table
---@param run vea.Run
---@return vea.Finding
function M.complete(found, run)
    local place = { batch = found.batch, head = found.head, rows = found.heads[1].rows }
    found.rows, found.rel_l1, found.remedies = found.stretch.rows, found.stretch.rel_l1, {}
    if found.code == "fp16_overflow" then
        found.safe_v_range = nonfinite.largest_safe_v_range(run, found.heads)
    elseif not found.differs then
        found.remedies = trials.remedies(run, place, stages.truth(run, subject.part(place)), found.rows)
    end
    return findings.complete(found, run)
end

---@param run vea.Run
---@param given? table<string, any>
---@return vea.Finding[]
function M.of_run(run, given)
    local part = subject.select(run, options.check(given, selection.schema, "run:diagnose"), "run:diagnose")
    local list = M.survey(run, part)
    for _, found in ipairs(list) do
        M.complete(found, run)
    end
    return findings.list(list, precision.promoted(run, part))
end

return M
