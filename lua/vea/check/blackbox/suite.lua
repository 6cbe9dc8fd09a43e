--- `vea check` for a kernel that has no bit-exact model.

local boxes = require "vea.check.blackbox.boxes"
local cases = require "vea.check.cases"
local conditions = require "vea.check.conditions"
local errors = require "vea.base.errors"
local options = require "vea.base.options"
local runs = require "vea.runs.run"
local samples = require "vea.check.blackbox.samples"
local shapes = require "vea.check.shapes"
local shrink = require "vea.check.shrink"
local summary = require "vea.check.summary"
local tolerant_cases = require "vea.check.blackbox.cases"
local trials = require "vea.check.blackbox.trials"
local variants = require "vea.attention.variants"

local M = {}

local HEAD_SIZES = { 64, 128, 32, 256, 16, 96, 80 }
local ORDINALS = { "second", "third", "fourth", "fifth", "sixth" }

--- A failure that is barely one would show its conditions by chance, so shrinking keeps this severity.
local CLEAR, FEW_KEYS = 2.5, 300

--- Each hang costs a timeout, and each fault a start of CUDA. These many end a group, or the shrinking.
local MOST_IN_A_GROUP, MOST_IN_SHRINKING = { hang = 1, fault = 2 }, { hang = 2, fault = 12 }

--- The first head size that the kernel takes. Raises if what it returns is no result at all.
---@param box vea.BlackBox
---@param name string
---@return integer
local function usual_head_dim(box, name)
    for _, head_dim in ipairs(HEAD_SIZES) do
        local result = box.attend((samples.of(tolerant_cases.plain_shape(head_dim), box.dtype)))
        if result.verdict == "malformed" then
            errors.raise("'%s' gives no result that can be checked: %s", name, result.message)
        elseif result.verdict ~= "unsupported" then
            return head_dim
        end
    end
    return HEAD_SIZES[1]
end

--- Where among more heads a failure lies.
---@param judge vea.Judge
---@param case vea.CheckCase
---@param plain vea.Shape
---@return string?
local function place_of(judge, case, plain)
    if plain.batch * plain.heads == 1 or plain.packed then
        return nil
    end
    local group = plain.heads / plain.kv_heads
    local kv_heads = plain.kv_heads > 1 and math.max(plain.kv_heads, 3) or 1
    local wider = shapes.changed(plain, { kv_heads = kv_heads, heads = kv_heads * group })
    local outcome = judge:try(cases.with_shape(case, wider))
    local wrong = {}
    for head, is_wrong in ipairs(outcome.heads or {}) do
        wrong[#wrong + 1] = is_wrong and head - 1 or nil
    end
    local first, all = wrong[1], wider.batch * wider.heads
    if not first or first == 0 then
        return wider.batch > 1 and "in a batch"
            or wider.heads == wider.kv_heads and "with several heads"
            or nil
    end
    for _, unit in ipairs { { "batch entry", wider.heads }, { "KV head", group }, { "head", 1 } } do
        local ordinal = ORDINALS[first / unit[2]]
        if ordinal and #wrong > (all - first) / 2 and (unit[1] ~= "head" or #wrong == all - first) then
            return ("from the %s %s on"):format(ordinal, unit[1])
        end
    end
    return ("in query head%s %s of %d"):format(wrong[2] and "s" or "", table.concat(wrong, ", "), all)
end

--- The smallest failure that can be found from this one, and `when` it happens.
---@param judge vea.Judge
---@param failure vea.CheckResult
---@return vea.CheckResult
local function shrunk(judge, failure)
    local case, smallest, when = options.merge(failure, { message = false, heads = false }), failure, nil
    local crashes, is_exhausted = { hang = 0, fault = 0 }, false
    local least_severity = math.min(CLEAR, 0.8 * (failure.severity or CLEAR))
    local function outcome_at(shape)
        local outcome = not is_exhausted and judge:try(cases.with_shape(case, shape)) or {}
        if crashes[outcome.verdict] then
            crashes[outcome.verdict] = crashes[outcome.verdict] + 1
            is_exhausted = crashes[outcome.verdict] >= MOST_IN_SHRINKING[outcome.verdict]
        end
        return outcome
    end
    local function fails(shape)
        return outcome_at(shape).verdict == failure.verdict
    end
    local function fails_and_is_kept(shape)
        local outcome = outcome_at(shape)
        local is_kept = outcome.verdict == failure.verdict and (outcome.severity or CLEAR) >= least_severity
        smallest = is_kept and options.merge(cases.with_shape(case, shape), outcome) or smallest
        return is_kept
    end
    if failure.verdict == "wrong" then
        judge.box.forget()
        case.is_primed = nil
        if not fails(case.shape) then
            case.is_primed, when = true, "after an earlier call: it keeps state, or is not repeatable"
        end
    end
    local plain = shrink.plainest(case.shape, fails_and_is_kept)
    if not when then
        when = conditions.joined(
            failure.verdict == "wrong" and place_of(judge, case, plain) or nil,
            conditions.of(plain, fails, judge.head_dim)
        )
        when = not is_exhausted and when or nil
    end
    shrink.smallest(plain, fails_and_is_kept, shrink.least_judged_head_dim)
    return options.merge(smallest, { when = when })
end

--- The failure to shrink: the first that is clear and short, or else the clearest. If none stands far above
--- an error of precision, that is their cause.
---@param results vea.CheckResult[]
---@return vea.CheckResult?
local function clearest(results)
    local chosen, best, of_precision, worst = nil, -1, nil, 0
    for _, result in ipairs(summary.failures(results)) do
        local clarity = math.min(result.severity or math.huge, 2 * CLEAR)
        local is_short = result.shape and result.shape.kv_len < FEW_KEYS
        local score = (result.is_precision or not result.shape) and 0
            or clarity + (is_short and 2 * CLEAR or 0)
        of_precision, worst = of_precision or result.is_precision and result, math.max(worst, clarity)
        if score > best then
            chosen, best = result, score
        end
    end
    return of_precision
            and worst < math.min(2 * CLEAR, CLEAR * math.max(of_precision.severity or 1, 1))
            and of_precision
        or chosen
end

--- Saves the kernel's run of a failing case, or the default variant's CPU model's if the kernel gives none.
---@param job vea.CheckJob
---@param failure vea.CheckResult
---@param dtype string
---@param path string
local function save(job, failure, dtype, path)
    local is_own = failure.verdict == "wrong"
    local ok, problem = pcall(function()
        local problem = failure.shape and samples.of(failure.shape, dtype)
            or trials.hard_problem(failure, dtype)
        local settings = is_own and { variant = job.variant, device = job.device }
            or { variant = "hopper", device = "cpu" }
        runs.attention(problem --[[@as vea.Problem]], settings):save(path)
    end)
    failure.path, failure.is_model_saved = ok and path or nil, ok and not is_own
    failure.unsaved = not ok and tostring(problem) or nil
end

--- Runs the cases of some groups. The first failure is shrunk, and saved unless `job.save` is false.
---@param job vea.CheckJob
---@return vea.CheckResult[] results, vea.CheckResult? failure, string[] notes
function M.run(job)
    local box, like = boxes.of(job.variant, job.device, job.timeout), job.like
    box.bits = job.bits or box.bits
    local like_box = like and boxes.of(like, variants.find(like).handle and "cpu" or "auto", job.timeout)
    local judge = trials.judge(box, like_box, usual_head_dim(box, job.variant), job.seed)
    local results, counts, stopped = {}, {}, {}
    for _, case in ipairs(cases.with_hard_cases(tolerant_cases.list(box.takes, judge.head_dim, job.seed))) do
        if job.groups[case.group] then
            local result =
                options.merge(case, stopped[case.group] and { verdict = "not run" } or judge:try(case))
            local key = case.group .. result.verdict
            results[#results + 1], counts[key] = result, (counts[key] or 0) + 1
            stopped[case.group] = stopped[case.group] or counts[key] == MOST_IN_A_GROUP[result.verdict]
        end
    end
    local failure = clearest(results)
    failure = failure
        and (failure.shape and not failure.is_precision and shrunk(judge, failure) or options.merge(failure))
    if failure and job.save then
        save(job, failure, box.dtype, job.save)
    end
    local own, held = judge.own.normal, like and ("the error of '%s'"):format(like) or box.bits .. " bits"
    local measured = own
        and (" Its own error on N(0, 1) values is %.2g, of %.2g allowed."):format(own, judge:bound("normal"))
    return results, failure, { ("Held to %s, from %s inputs.%s"):format(held, box.dtype, measured or "") }
end

return M
