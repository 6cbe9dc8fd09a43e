--- Errors with a direction, which rounding lacks: a gain of the output, or a temperature of the logits.

local causes = require "vea.check.causes"
local options = require "vea.base.options"
local spread = require "vea.check.spread"

local M = {}

--- What truncating casts to bf16 can do to the value of one key, and to a sum of many.
local LEAST_GAIN, LEAST_BIAS = 0.007, 0.012

--- Rounding that leaves half of a value is no rounding.
local MOST_BIAS = 0.45

local STEP, MOST_STEPS = 2 ^ -10, 8

--- How much bias comes with rounding of this size, by chance in so many rows and by shrinking towards 0.
---@param noise number
---@param rows integer
---@return number
local function explained(noise, rows)
    return math.min(noise * (0.4 + 1.2 / math.sqrt(rows)) + noise ^ 2, MOST_BIAS)
end

--- The outcome if rows that each hold one key's value have a gain; otherwise nil.
---@param found { gain: number, rest: number, needle: any }
---@param rows integer
---@param tolerance vea.Tolerance
---@return vea.CheckOutcome?
function M.of_lookups(found, rows, tolerance)
    local amount = math.abs(found.gain - 1)
    if amount ~= amount or amount <= LEAST_GAIN then
        return nil
    end
    -- Only V's rounding shows here, which is most of the kernel's noise or all of it.
    local noise = math.max(0.6 * tolerance:noise(), math.min(found.rest, tolerance:noise()))
    local message = ("where one key has all the weight, the output is %.3f times its value"):format(
        found.gain
    )
    local severity = amount / math.max(LEAST_GAIN, explained(noise, 1))
    local outcome = { verdict = "wrong", message = message, severity = severity, needle = found.needle }
    if severity > 1 then
        return options.merge(outcome, { clue = causes.gain })
    elseif amount > explained(noise, rows) then
        return options.merge(outcome, { cause = causes.gain, needs_many_rows = true })
    end
end

--- The outcome if much of the output is lost or gained, where all keys have one value and so no rounding of
--- their weights can matter; otherwise nil.
---@param truth vea.Truth
---@param errors vea.Tensor
---@return vea.CheckOutcome?
function M.of_equal_values(truth, errors)
    local amount = spread.along(truth, errors, truth.out)
    if math.abs(amount) > MOST_BIAS then
        local message = ("all keys have one value, and the output is %.3f times that"):format(1 + amount)
        return { verdict = "wrong", message = message, severity = math.abs(amount) / MOST_BIAS }
    end
end

--- The factor of the logits that explains the output best, and the errors that are left.
---@param problem vea.Problem
---@param truth vea.Truth
---@param out vea.Tensor
---@return number factor, vea.Tensor rest
local function fit_temperature(problem, truth, out)
    local function out_at(factor)
        return problem:with({ scale = problem.scale * factor }):exact({ device = "cpu" }).out
    end
    local factor, fitted = 1, truth.out
    for _ = 1, MOST_STEPS do
        local slope = (out_at(factor * (1 + STEP)) - fitted) / STEP
        local amount = spread.along(truth, spread.errors(truth, out, fitted), slope)
        factor = factor * math.exp(math.max(-0.7, math.min(amount, 0.7)))
        fitted = out_at(factor)
        if math.abs(amount) < 0.05 then
            break
        end
    end
    return factor, spread.errors(truth, out, fitted)
end

--- The outcome if the errors on N(0, 1) values are mostly a gain or a temperature; otherwise nil.
---@param problem vea.Problem
---@param truth vea.Truth
---@param out vea.Tensor
---@param tolerance vea.Tolerance
---@return vea.CheckOutcome?
function M.of_plain(problem, truth, out, tolerance)
    local errors = spread.errors(truth, out)
    local size, rows, best = spread.size(errors), out:numel() / out.shape[4], nil
    if not (size > LEAST_BIAS / 2 and size < math.huge) then
        return nil
    end
    local gain = 1 + spread.along(truth, errors, truth.out)
    for _, fit in ipairs {
        { "output is", causes.gain, gain, spread.errors(truth, out, truth.out * gain) },
        { "logits are", causes.temperature, fit_temperature(problem, truth, out) },
    } do
        local words, cause, factor, rest = fit[1], fit[2], fit[3], spread.size(fit[4])
        local noise = math.min(tolerance:noise(), tolerance:bound())
        local is_all = rest < math.max(0.4 * size, 1.5 * noise)
        local is_bias = math.abs(factor - 1) > math.max(LEAST_BIAS, explained(noise, rows))
        if is_bias and is_all and rest < (best and best.rest or math.huge) then
            local message = ("its %s %.3f times the right size throughout"):format(words, factor)
            best = { rest = rest, outcome = { verdict = "wrong", message = message, cause = cause } }
        end
    end
    return best and best.outcome
end

return M
