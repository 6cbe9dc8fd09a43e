--- What `vea check` does with one case of a variant of the core.

local arithmetics = require "vea.explain.arithmetics"
local checkpoints = require "vea.attention.checkpoints"
local errors = require "vea.base.errors"
local expect = require("vea.compare.metrics").expect
local first_divergence = require("vea.compare.divergence").first_divergence
local guards = require "vea.check.exact.guards"
local hard_cases = require "vea.hard_cases"
local options = require "vea.base.options"
local runs = require "vea.runs.run"
local samples = require "vea.check.blackbox.samples"
local shapes = require "vea.check.shapes"

--- What is checked, and against what.
---@class vea.CheckSubject
---@field variant string
---@field model string|false the variant whose CPU model gives the right bits
---@field device string

---@class vea.CheckOutcome
---@field verdict string one of summary.lua's
---@field message? string
---@field checkpoint? string the first that is wrong
---@field head? integer where that is
---@field heads? boolean[] which are wrong, if the judge found it
---@field severity? number likewise, its error over what rounding explains
---@field finding? string of a known limit
---@field recorded? string[] the checkpoints that the kernel wrote

local M = {}

local GPU_ROUNDS, MOST_CAPTURED_SCORES = 20, 2 ^ 20

--- For N(0, 1) tensors. Rounding P and V each moves an element by up to a sixteenth of the largest value; the
--- mean error, near 0.04, says little of a few elements.
local WORST_SHARE, WORST_LSE, WORST_MEAN, ENOUGH_ELEMENTS = 0.15, 0.25, 0.06, 1000

--- A case's problem.
---@param case vea.CheckCase
---@return vea.Problem
function M.problem(case)
    if case.is_tolerant then
        return (samples.of(case.shape, "bf16"))
    elseif case.hard then
        return hard_cases.cases[case.hard].build()
    end
    local problem = shapes.problem(case.shape)
    return problem:with { q = problem.q * shapes.q_factor(case.shape) }
end

--- How many scores a problem has.
---@param problem vea.Problem
---@return integer
function M.scores(problem)
    local sizes = problem.sizes
    return sizes.batch * sizes.heads * sizes.q_len * sizes.kv_len
end

---@param variant string
---@param inputs vea.Inputs
---@param case vea.CheckCase
---@param settings table<string, any>
---@return vea.Run
local function run_of(variant, inputs, case, settings)
    return runs.run(variant, inputs, options.merge(case.run or {}, settings))
end

--- A run of a case, with the checkpoints that the kernel records, unless they would be large.
---@param variant string
---@param device string
---@param case vea.CheckCase
---@param problem vea.Problem
---@return vea.Run
function M.captured_run(variant, device, case, problem)
    local inputs =
        problem:quantize(variant, case.hard and hard_cases.cases[case.hard].options or case.quantize)
    local capture = M.scores(problem) <= MOST_CAPTURED_SCORES or case.capture and { names = case.capture }
    local run = run_of(variant, inputs, case, { device = device, capture = capture })
    for name, tensor in pairs(run.checkpoints) do
        local values = tensor:to("cpu")
        run.checkpoints[name] = values:bytes():find("[^\255]") and values or nil
    end
    return run
end

--- The outcome for two results that differ; nil if they do not.
---@param what string
---@param got vea.Run|table<string, vea.Tensor>
---@param want vea.Run
---@return vea.CheckOutcome?
local function difference(what, got, want)
    local found = first_divergence(got, want)
    return found
        and {
            verdict = "wrong",
            checkpoint = found.checkpoint,
            head = found.head,
            message = what .. ": " .. found.message,
        }
end

--- With no GPU a variant is its model, and comparing the two would show nothing.
---@param subject vea.CheckSubject
---@return boolean
local function compares_bits(subject)
    return subject.model and (subject.device ~= "cpu" or subject.model ~= subject.variant)
end

---@param subject vea.CheckSubject
---@param case vea.CheckCase
---@param run vea.Run
---@return vea.CheckOutcome?
local function against_model(subject, case, run)
    if not compares_bits(subject) then
        return nil
    end
    local model = M.captured_run(subject.model --[[@as string]], "cpu", case, run.problem)
    return difference("it differs from the model", run, model)
end

---@param run vea.Run
local function expect_accurate(run)
    local exact = run.problem:exact { device = "cpu" }
    expect(run.out, exact.out, { max_abs = WORST_SHARE * run.problem.v:abs():max() })
    if run.out:numel() >= ENOUGH_ELEMENTS then
        expect(run.out, exact.out, { rel_l1 = WORST_MEAN })
    end
    expect(run.lse, exact.lse, { max_abs = WORST_LSE })
end

--- Every build against the model and against FP64.
---@param subject vea.CheckSubject
---@param case vea.CheckCase
---@param problem vea.Problem
---@return vea.CheckOutcome
local function try_shape(subject, case, problem)
    local run = M.captured_run(subject.variant, subject.device, case, problem)
    local outcome = against_model(subject, case, run)
    for _, build in ipairs { { "plain", false }, { "clocks", { names = { "clocks" } } } } do
        if not outcome and subject.device ~= "cpu" then
            local other =
                run_of(subject.variant, run.inputs, case, { device = subject.device, capture = build[2] })
            outcome = difference(
                ("its %s build (a) differs from its capture build (b)"):format(build[1]),
                other,
                run
            )
        end
    end
    if not outcome then
        expect_accurate(run)
    end
    return options.merge(outcome or { verdict = "passed" }, { recorded = options.names(run.checkpoints) })
end

---@param subject vea.CheckSubject
---@param case vea.CheckCase
---@param problem vea.Problem
---@return vea.CheckOutcome
local function try_guards(subject, case, problem)
    problem = problem:to(subject.device)
    local framed = guards.run(subject.variant, problem, case)
    local free = run_of(
        subject.variant,
        problem:quantize(subject.variant, case.quantize),
        case,
        { device = subject.device }
    )
    return difference("its output between guard bands (a) is not its usual one (b)", framed, free)
        or { verdict = "passed" }
end

---@param subject vea.CheckSubject
---@param case vea.CheckCase
---@param problem vea.Problem
---@return vea.CheckOutcome
local function try_repeat(subject, case, problem)
    local inputs = problem:quantize(subject.variant):to(subject.device)
    local first = runs.run(subject.variant, inputs, { device = subject.device })
    for round = 2, subject.device == "cpu" and 2 or GPU_ROUNDS do
        local again = runs.run(subject.variant, inputs, { device = subject.device })
        if again.out:bytes() ~= first.out:bytes() or again.lse:bytes() ~= first.lse:bytes() then
            local what = ("run %d of the same inputs (a) differs from the first (b)"):format(round)
            return {
                verdict = "wrong",
                message = (difference(what, again, first) or { message = what }).message,
            }
        end
    end
    first = case.capture and M.captured_run(subject.variant, subject.device, case, problem) or first
    return against_model(subject, case, first) or { verdict = "passed" }
end

--- Where its arithmetic has a known limit, a kernel may give that limit's value or the right one.
---@param subject vea.CheckSubject
---@param case vea.CheckCase
---@param problem vea.Problem
---@return vea.CheckOutcome
local function try_hard(subject, case, problem)
    local hard = options.merge(hard_cases.cases[case.hard], {
        build = function()
            return problem
        end,
    })
    local settings = { device = subject.device }
    if hard.limit and (arithmetics.of_variant(subject.variant).limits or {})[hard.limit.finding] then
        if pcall(hard_cases.judge, hard, subject.variant, settings) then
            return { verdict = "limit", finding = hard.limit.finding }
        end
        hard.limit = nil
    end
    local _, verdict = hard_cases.judge(hard, subject.variant, settings)
    return { verdict = verdict == "right" and "passed" or verdict }
end

local TRIALS = { guards = try_guards, ["repeat"] = try_repeat, hard = try_hard }

--- Tries a case. An error, a fault's too, gives the verdict "wrong".
---@param subject vea.CheckSubject
---@param case vea.CheckCase
---@param problem vea.Problem
---@return vea.CheckOutcome
function M.try(subject, case, problem)
    local ok, outcome = pcall(TRIALS[case.group] or try_shape, subject, case, problem)
    if ok then
        return outcome
    end
    local message = errors.kind(outcome) and errors.cause(outcome) or tostring(outcome)
    return { verdict = "wrong", message = message }
end

--- The checkpoints that none of these outcomes recorded; none if no outcome says.
---@param outcomes vea.CheckOutcome[]
---@return string[]
function M.unrecorded(outcomes)
    local seen, missing = nil, {}
    for _, outcome in ipairs(outcomes) do
        seen = seen or outcome.recorded and {}
        for _, name in ipairs(outcome.recorded or {}) do
            seen[name] = true
        end
    end
    for _, name in ipairs(seen and checkpoints.names or {}) do
        missing[#missing + 1] = not seen[name] and name or nil
    end
    return missing
end

return M
