--- The error budget: a run's error against FP64, stage by stage.

local advice = require "vea.explain.advice"
local arithmetics = require "vea.explain.arithmetics"
local causes = require "vea.explain.causes"
local compare = require "vea.compare.metrics"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local precision = require "vea.attention.precision"
local printable = require "vea.base.printable"
local selection = require "vea.attention.selection"
local stages = require "vea.explain.stages"
local stretches = require "vea.compare.stretches"
local subject = require "vea.attention.subject"
local text = require "vea.base.text"
local trials = require "vea.explain.trials"

--- Each stage has a vea.Comparison under its name.
---@class vea.Stages
---@field unexplained vea.Comparison
---@field total vea.Comparison
---@field largest string the stage with the largest rel-L1, or "unexplained"
---@field [string] any

---@class vea.HeadBudget: vea.Stages
---@field batch integer
---@field head integer
---@field worst_rows vea.Stretch

---@class vea.Budget: vea.Stages
---@field stages string[] in data-flow order
---@field labels table<string, string> their names in a report
---@field heads vea.HeadBudget[]
---@field worst_head vea.HeadBudget
---@field promoted vea.PrecisionPart[] the rows that the guard gave more bits
---@field cause? string the code of a finding, if the worst head is far off
---@field without table<string, vea.Comparison> for a recipe: the total without each of its cache's fields
---@field remedies vea.Remedy[]
---@field advice string
---@field against string "problem" or "dequantized inputs"
---@field model? string the variant whose stages these are, if it does not give the run's bits
---@field note? string
local Budget = { __name = "budget" }

local M = {}

local severity = stretches.severity

local MOST_HEADS_SHOWN, BAR_WIDTH = 8, 24
local MIXED_LABELS = { q = "Rounding Q", k = "Rounding K" }
local NO_PROBLEM = "these inputs lead back to no problem, so the error is measured against the"
    .. " dequantized inputs, and q, k and v are 0"
local OF_A_MODEL = "the stages describe the model of %s, not the kernel that ran, whose bits differ"
local HIDDEN_ROWS =
    "the total hides that %s of batch %d, head %d %s off by %.3g; select rows = {%d, %d} there"

--- The rows of a budget: its stages, "unexplained" and "total".
---@param budget { stages: string[] }
---@return string[]
function M.rows(budget)
    local count = #budget.stages
    return options.merge(budget.stages, { [count + 1] = "unexplained", [count + 2] = "total" })
end

--- The heads, the one with the largest total first.
---@param budget vea.Budget
---@return vea.HeadBudget[]
local function ranked_heads(budget)
    local heads = {}
    for index, head in ipairs(budget.heads) do
        heads[index] = head
    end
    table.sort(heads, function(a, b)
        local mine, theirs = severity(a.total.rel_l1), severity(b.total.rel_l1)
        return mine > theirs
            or mine == theirs and (a.batch < b.batch or a.batch == b.batch and a.head < b.head)
    end)
    return heads
end

--- A word on the worst run of rows, if that is far off in a head that is not.
---@param budget vea.Budget
---@return string?
local function hidden_rows(budget)
    local found, highest = nil, stretches.bound
    for _, head in ipairs(budget.heads) do
        if head.total.rel_l1 <= stretches.bound and stretches.score(head.worst_rows) > highest then
            found, highest = head, stretches.score(head.worst_rows)
        end
    end
    if found then
        local rows, size = found.worst_rows.rows, found.worst_rows.rel_l1
        local verb = rows[2] == rows[1] + 1 and "is" or "are"
        return HIDDEN_ROWS:format(stretches.describe(rows), found.batch, found.head, verb, size, unpack(rows))
    end
end

--- Fills in each row of the budget and of its heads, and gives whether the run differs from its model.
---@param budget any
---@param run vea.Run
---@param source vea.Run
---@param part table<string, integer[]>
---@param truth vea.Tensor
---@return boolean
local function measure_stages(budget, run, source, part, truth)
    local function measure(got, want)
        return compare.compare(fields.by_head(got, run.layout), fields.by_head(want, run.layout))
    end
    local outputs, differs = {}, false
    for batch, head in subject.heads(part) do
        local entry = options.merge { batch = batch, head = head }
        local own_truth = subject.head_of(truth, part, entry)
        local staged = stages.of_head(run, options.merge(entry, { rows = part.rows }), own_truth, source)
        for name, output in pairs(staged.outputs) do
            outputs[name] = outputs[name] or create.zeros(truth.shape, { dtype = "f64" })
            subject.head_of(outputs[name], part, entry):copy(output)
            entry[name] = measure(output, own_truth)
        end
        entry.largest = stages.largest(budget.stages, entry)
        entry.worst_rows = trials.worst_stretch(staged.outputs.total, own_truth, part.rows[1])
        budget.heads[#budget.heads + 1], differs = entry, differs or staged.differs
    end
    for name, output in pairs(outputs) do
        budget[name] = measure(output, truth)
    end
    budget.largest = stages.largest(budget.stages, budget)
    return differs
end

---@param run vea.Run
---@param given? table<string, any>
---@return vea.Budget
function M.of_run(run, given)
    local part =
        subject.select(run, options.check(given, selection.schema, "run:error_budget"), "run:error_budget")
    local truth, source, notes = stages.truth(run, part), stages.source(run, part), {}
    local budget = { ---@type any
        stages = stages.names(source),
        labels = options.merge(
            { output = source.out.dtype .. " output" },
            arithmetics.of(source).labels or {},
            precision.is_mixed(source) and MIXED_LABELS or {}
        ),
        heads = {},
        without = {},
        promoted = precision.promoted(run, part),
        against = run.problem and "problem" or "dequantized inputs",
    }
    if not run.problem then
        notes[1] = NO_PROBLEM
        errors.notice("run:error_budget: %s", NO_PROBLEM)
    end
    local differs, without = measure_stages(budget, run, source, part, truth), arithmetics.of(source).without
    for name, output in pairs(without and without(source, part) or {}) do
        budget.without[name] =
            compare.compare(fields.by_head(output, run.layout), fields.by_head(truth, run.layout))
    end
    budget.model = differs and source.variant or nil
    notes[#notes + 1] = differs and OF_A_MODEL:format(text.printable(source.variant)) or nil
    notes[#notes + 1] = hidden_rows(budget)
    budget.note = notes[1] and table.concat(notes, "; ")

    local worst, largest = ranked_heads(budget)[1], budget.largest
    local place, own_truth =
        { batch = worst.batch, head = worst.head, rows = part.rows }, subject.head_of(truth, part, worst)
    budget.worst_head = worst
    if severity(worst[largest].rel_l1) > stretches.bound then
        budget.cause = causes.of_stage(source, place, own_truth, largest, worst[largest].rel_l1)
    end
    budget.remedies = largest == "unexplained" and differs and {} or trials.remedies(run, place, own_truth)
    budget.advice = advice.for_budget(budget, run, source, differs)
    return setmetatable(budget, Budget)
end

---@param budget vea.Budget
---@return string
local function stage_table(budget)
    local rows = {}
    local longest = math.max(severity(budget.total.rel_l1), severity(budget[budget.largest].rel_l1))
    for index, stage in ipairs(M.rows(budget)) do
        local found = budget[stage]
        local size = severity(found.rel_l1)
        local bar = ("#"):rep(
            size == 0 and 0 or size == longest and BAR_WIDTH or math.floor(BAR_WIDTH * size / longest + 0.5)
        )
        rows[index] = {
            stage,
            ("%.2e"):format(found.rel_l1),
            ("%.2e"):format(found.max_abs),
            ("%.6f"):format(found.cosine),
            bar,
        }
    end
    return text.table(
        rows,
        { header = { "stage", "rel_l1", "max_abs", "cosine" }, align = "lrrrl", indent = "  " }
    )
end

---@param budget vea.Budget
---@return string
local function head_table(budget)
    local heads, rows = ranked_heads(budget), {}
    for index = 1, math.min(#heads, MOST_HEADS_SHOWN) do
        rows[index] = { heads[index].batch, heads[index].head }
        for _, stage in ipairs(M.rows(budget)) do
            table.insert(rows[index], ("%.4f"):format(heads[index][stage].rel_l1))
        end
    end
    return ("rel_l1 of the worst %d of %d heads:\n"):format(#rows, #heads)
        .. text.table(rows, { header = { "batch", "head", unpack(M.rows(budget)) }, indent = "  " })
end

---@return string
function Budget:__tostring()
    local lines =
        { ("error budget: rel_l1 %.4g against FP64, most from %s"):format(self.total.rel_l1, self.largest) }
    lines[#lines + 1] = self.note and "Note: " .. self.note .. "."
    lines[#lines + 1] = stage_table(self)
    for _, name in ipairs(options.names(self.without)) do
        lines[#lines + 1] = ("  without %-12s %.2e"):format(name, self.without[name].rel_l1)
    end
    lines[#lines + 1] = #self.heads > 1 and head_table(self) or nil
    lines[#lines + 1] = self.promoted[1] and tostring(self.promoted)
    lines[#lines + 1] = self.advice
    return table.concat(lines, "\n")
end

printable.guard(Budget)

return M
