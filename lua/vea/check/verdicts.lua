--- The verdicts of cases, and the verdict of a whole check.

local options = require "vea.base.options"

local M = {}

--- Those of a case, in the order of the report's columns.
M.names = {
    "passed",
    "limit",
    "weakness",
    "unsupported",
    "wrong",
    "raised",
    "malformed",
    "fault",
    "hang",
    "not run",
}

local IS_FAILURE = { wrong = true, raised = true, malformed = true, fault = true, hang = true }

--- A check passes only if this share ran of the ordinary cases in each of its main groups.
local IS_MAIN, LEAST_SHARE =
    { precision = true, shapes = true, heads = true, lengths = true, pages = true }, 2 / 3

--- The results that fail a check.
---@param results vea.CheckResult[]
---@return vea.CheckResult[]
function M.failures(results)
    local failures = {}
    for _, result in ipairs(results) do
        failures[#failures + 1] = IS_FAILURE[result.verdict] and result or nil
    end
    return failures
end

--- How many cases have each verdict.
---@param results vea.CheckResult[]
---@return table<string, integer>
function M.counts(results)
    local counts = {}
    for _, verdict in ipairs(M.names) do
        counts[verdict] = 0
    end
    for _, result in ipairs(results) do
        counts[result.verdict] = counts[result.verdict] + 1
    end
    return counts
end

--- Whether a shape asks for nothing that a kernel may well do without.
---@param shape vea.Shape
---@param fit vea.Fit
---@return boolean
local function is_ordinary(shape, fit)
    local has_page_size = not fit.page_sizes
    for _, size in ipairs(fit.page_sizes or {}) do
        has_page_size = has_page_size or size == shape.page_size
    end
    local is_plain = shape.heads == shape.kv_heads and shape.causal == fit.causal
    return has_page_size and is_plain and shape.head_dim == fit.head_dim
end

--- "passed", "failed" or "inconclusive", and for the last, why.
---@param results vea.CheckResult[]
---@param fit vea.Fit
---@return string verdict, string? reason
function M.of_check(results, fit)
    local counts, ordinary, refused, short = M.counts(results), {}, {}, {}
    if M.failures(results)[1] then
        return "failed"
    elseif counts.passed + counts.limit + counts.weakness == 0 then
        return "inconclusive", "no case ran"
    end
    for _, result in ipairs(results) do
        local group = result.group
        if IS_MAIN[group] and is_ordinary(result.shape, fit) then
            ordinary[group] = (ordinary[group] or 0) + 1
            refused[group] = (refused[group] or 0) + (result.verdict == "unsupported" and 1 or 0)
        end
    end
    for _, group in ipairs(options.names(ordinary)) do
        if ordinary[group] - refused[group] < LEAST_SHARE * ordinary[group] then
            short[#short + 1] = ("%s (%d of %d)"):format(group, refused[group], ordinary[group])
        end
    end
    return short[1] and "inconclusive" or "passed",
        short[1] and "it refused ordinary cases in " .. table.concat(short, ", ")
end

return M
