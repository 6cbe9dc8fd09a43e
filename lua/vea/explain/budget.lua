--- The error budget: a run's error against FP64, stage by stage.

local advice = require "vea.explain.advice"
local arithmetics = require "vea.explain.arithmetics"
local compare = require "vea.judge.compare"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local selection = require "vea.attention.selection"
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"

---@class vea.Stages
---@field q vea.Comparison
---@field k vea.Comparison
---@field p vea.Comparison
---@field v vea.Comparison
---@field accumulate vea.Comparison
---@field output vea.Comparison
---@field total vea.Comparison
---@field largest string the stage with the largest rel-L1

---@class vea.HeadBudget: vea.Stages
---@field batch integer
---@field head integer

---@class vea.Budget: vea.Stages
---@field heads vea.HeadBudget[]
---@field worst_head vea.HeadBudget
---@field remedies vea.Remedy[]
---@field advice string
---@field against string "problem" or "dequantized inputs"
---@field note? string
local Budget = { __name = "budget" }

local M = {}

--- In data-flow order.
M.stages = { "q", "k", "p", "v", "accumulate", "output" }

local COLUMNS = { unpack(M.stages) }
COLUMNS[#COLUMNS + 1] = "total"

local MOST_HEADS_SHOWN, BAR_WIDTH = 8, 24
local NO_PROBLEM = "these inputs lead back to no problem, so the error is measured against the"
    .. " dequantized inputs, and q, k and v are 0"

--- The output with one stage switched on, [batch, head, row, channel].
---@param run vea.Run
---@param part table<string, integer[]>
---@param stage string
---@param truth vea.Tensor
---@return vea.Tensor
local function output_of(run, part, stage, truth)
    if stage == "total" then
        return subject.out(run, part):to("cpu")
    elseif stage == "output" then
        return truth:to("bf16")
    elseif stage == "accumulate" then
        return truth
            + arithmetics.gather(run, part, function(place)
                local added = ffi.new("vea_tensor")
                core.call(
                    "vea_accumulation_error",
                    subject.new(run, place.batch, place.head, place.rows),
                    added
                )
                return tensors.adopt(added)
            end)
    elseif stage ~= "p" and not run.problem then
        return truth
    end
    return arithmetics.gather(run, part, function(place)
        return (arithmetics.attend(run, place, stage))
    end)
end

---@param stages vea.Stages
---@return string largest, number sum
local function weigh_stages(stages)
    local largest, sum = M.stages[1], 0
    for _, stage in ipairs(M.stages) do
        local size = advice.severity(stages[stage].rel_l1)
        largest, sum = size > advice.severity(stages[largest].rel_l1) and stage or largest, sum + size
    end
    return largest, sum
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
        local mine, theirs = advice.severity(a.total.rel_l1), advice.severity(b.total.rel_l1)
        return mine > theirs
            or mine == theirs and (a.batch < b.batch or a.batch == b.batch and a.head < b.head)
    end)
    return heads
end

---@param run vea.Run
---@param given? table<string, any>
---@return vea.Budget
function M.of_run(run, given)
    local part =
        subject.select(run, options.check(given, selection.schema, "run:error_budget"), "run:error_budget")
    local budget = { heads = {}, against = run.problem and "problem" or "dequantized inputs" } ---@type any
    if not run.problem then
        budget.note = NO_PROBLEM
        errors.notice("run:error_budget: %s", NO_PROBLEM)
    end
    for batch, head in subject.heads(part) do
        table.insert(budget.heads, { batch = batch, head = head })
    end
    local function head_of(tensor, entry)
        local batch, head = entry.batch - part.batch[1], entry.head - part.head[1]
        return tensor:slice(0, batch, batch + 1):slice(1, head, head + 1)
    end
    local function measure(got, want)
        local layout = run.inputs.layout
        return compare.compare(fields.by_head(got, layout), fields.by_head(want, layout))
    end

    local truth = arithmetics.truth(run, part)
    for _, stage in ipairs(COLUMNS) do
        local output = output_of(run, part, stage, truth)
        budget[stage] = measure(output, truth)
        for _, entry in ipairs(budget.heads) do
            entry[stage] = measure(head_of(output, entry), head_of(truth, entry))
        end
    end
    for _, entry in ipairs(budget.heads) do
        entry.largest = weigh_stages(entry)
    end

    local worst, largest, stage_sum = ranked_heads(budget)[1], weigh_stages(budget)
    local place = { batch = worst.batch, head = worst.head, rows = part.rows }
    budget.largest = largest
    budget.worst_head = worst
    budget.remedies = advice.remedies(run, place, head_of(truth, worst))
    budget.advice = advice.words(budget, stage_sum)
    return setmetatable(budget, Budget)
end

---@param budget vea.Budget
---@return string
local function stage_table(budget)
    local rows = {}
    local longest =
        math.max(advice.severity(budget.total.rel_l1), advice.severity(budget[budget.largest].rel_l1))
    for index, stage in ipairs(COLUMNS) do
        local found = budget[stage]
        local size = advice.severity(found.rel_l1)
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
        for _, stage in ipairs(COLUMNS) do
            table.insert(rows[index], ("%.4f"):format(heads[index][stage].rel_l1))
        end
    end
    return ("rel_l1 of the worst %d of %d heads:\n"):format(#rows, #heads)
        .. text.table(rows, { header = { "batch", "head", unpack(COLUMNS) }, indent = "  " })
end

---@return string
function Budget:__tostring()
    local lines =
        { ("error budget: rel_l1 %.4g against FP64, most from %s"):format(self.total.rel_l1, self.largest) }
    lines[#lines + 1] = self.note and "Note: " .. self.note .. "."
    lines[#lines + 1] = stage_table(self)
    lines[#lines + 1] = #self.heads > 1 and head_table(self) or nil
    lines[#lines + 1] = self.advice
    return table.concat(lines, "\n")
end

return M
