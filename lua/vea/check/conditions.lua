--- When a kernel fails and why, found by changing one thing in a failing shape at a time.

local causes = require "vea.check.causes"
local lengths = require "vea.check.lengths"
local shapes = require "vea.check.shapes"

--- The result of a shape if it fails as the first did, and its verdict.
---@alias vea.FailureAt fun(shape: vea.Shape): vea.CheckResult?, string?

--- Words for a condition, and its likely cause. `is_edge` marks one that a clue goes before.
---@alias vea.Condition { [1]: string, [2]: string?, is_edge: boolean? }

local M = {}

local ORDINALS = { "second", "third", "fourth", "fifth", "sixth" }

--- The condition if another page size is right, both at the same length and at as many pages.
---@param shape vea.Shape
---@param failure_at vea.FailureAt
---@param fit vea.Fit
---@return vea.Condition?
local function of_page_size(shape, failure_at, fit)
    local own = shape.page_size --[[@as integer]]
    local other = fit.page_sizes[own == fit.page_sizes[1] and 2 or 1]
    if other and other > 1 and shape.values == "lookups" and not shape.kv_lens then
        local keys = math.floor(shape.kv_len / own) * other + math.min(shape.kv_len % own, other - 1)
        local fails = failure_at(shapes.changed(shape, { page_size = other }))
            or keys < 5000 and failure_at(shapes.changed(shape, { page_size = other, kv_len = keys }))
        return not fails and { ("at page size %d"):format(own), causes.page_size } or nil
    end
end

--- Where among more heads a failure lies.
---@param shape vea.Shape
---@param failure_at vea.FailureAt
---@return string?
local function place_of(shape, failure_at)
    local group = shape.heads / shape.kv_heads
    local kv_heads = shape.kv_heads > 1 and math.max(shape.kv_heads, 3) or 1
    local wider = shapes.changed(shape, { kv_heads = kv_heads, heads = kv_heads * group })
    local known, wrong = (failure_at(wider) or {}).heads or {}, {}
    for head, is_wrong in ipairs(known) do
        wrong[#wrong + 1] = is_wrong and head - 1 or nil
    end
    local first = wrong[1]
    if not first or first == 0 then
        return wider.batch > 1 and "in a batch" or group == 1 and "with several heads" or nil
    end
    for _, unit in ipairs { { "batch entry", wider.heads }, { "KV head", group }, { "head", 1 } } do
        local ordinal, rest = ORDINALS[first / unit[2]], #known - first
        if ordinal and #wrong > rest / 2 and (unit[1] ~= "head" or #wrong == rest) then
            return ("from the %s %s on"):format(ordinal, unit[1])
        end
    end
    return ("in query head%s %s of %d"):format(
        wrong[2] and "s" or "",
        table.concat(wrong, ", "),
        wider.batch * wider.heads
    )
end

--- The conditions on fields, values and heads: those that even the smallest failure has.
---@param shape vea.Shape
---@param smallest vea.Shape
---@param failure_at vea.FailureAt
---@return vea.Condition[]
local function of_traits(shape, smallest, failure_at)
    local found = {}
    local function needs(name)
        local without = smallest[name] and shapes.changed(shape, { [name] = false })
        local is_hidden = without and without.values == "lookups" -- they show only what a row looks for
        return without
            and not failure_at(without)
            and not (is_hidden and failure_at(shapes.changed(without, { values = false })))
    end
    for _, field in ipairs(causes.fields) do
        local name = field[1]
        local is_needed = needs(name) or name == "strides" and smallest.layout ~= "bhnd"
        found[#found + 1] = is_needed
                and {
                    field[2] or ("with `%s`"):format(name),
                    field[3] or ("`%s` is ignored or misread"):format(name),
                }
            or nil
    end
    if smallest.batch * smallest.heads > 1 and not shape.packed then
        local place, is_grouped = place_of(shape, failure_at), smallest.heads > smallest.kv_heads
        found[#found + 1] = is_grouped and { "with grouped heads", causes.grouped } or nil
        found[#found + 1] = place and { place, smallest.batch > 1 and causes.batch or causes.heads }
    end
    found[#found + 1] = causes.values[smallest.values] and needs("values") and causes.values[smallest.values]
        or nil
    return found
end

---@param shape vea.Shape
---@param smallest vea.Shape
---@param failure_at vea.FailureAt
---@param fit vea.Fit
---@return vea.Condition[]
local function all_of(shape, smallest, failure_at, fit)
    local found = of_traits(shape, smallest, failure_at)
    if
        shape.head_dim ~= fit.head_dim and not failure_at(shapes.changed(shape, { head_dim = fit.head_dim }))
    then
        found[#found + 1] = { ("at head size %d"):format(shape.head_dim), causes.head_dim }
    end
    if shape.page_size then
        found[#found + 1] = smallest.q_len > 1 and { "with several queries", causes.queries } or nil
        found[#found + 1] = of_page_size(shape, failure_at, fit)
    end
    local is_aligned = (shape.causal or shape.window) and shape.q_len ~= shape.kv_len
    if shape.packed or shape.kv_lens or is_aligned and shape.page_size then
        return found
    elseif is_aligned and not failure_at(shapes.changed(shape, { q_len = shape.kv_len })) then
        found[#found + 1] = { "when there are not as many queries as keys" }
        return found
    end
    found[#found + 1] = lengths.condition(shape, "kv_len", failure_at)
    found[#found + 1] = not (shape.page_size or fit.most_queries)
            and lengths.condition(shape, "q_len", failure_at)
        or nil
    return found
end

--- What a row's loss or gain suggests, once it is known whether a row at the other end has it too.
---@param plain vea.CheckResult
---@param failure_at vea.FailureAt
---@return string?
local function clue_of(plain, failure_at)
    local shape, clue = plain.shape, plain.clue --[[@as any]]
    if not (shape and shape.needle and clue) then
        return clue
    end
    local tile = shape.page_size or 128
    local longer = shapes.changed(shape, { kv_len = math.max(shape.kv_len, 2 * tile + shape.kv_len % tile) })
    if failure_at(shapes.changed(longer, { needle = shape.needle == "first" and "last" or "first" })) then
        return clue:find("^it leaves out") and causes.misplaced or clue
    end
    return clue == causes.gain and shape.needle == "last" and failure_at(longer) and causes.last_gain or clue
end

--- The conditions of a failure in words, and its likely cause.
---@param plain vea.CheckResult a failure from `shrink.plainest`
---@param smallest vea.Shape from `shrink.smallest`
---@param failure_at vea.FailureAt
---@param fit vea.Fit
---@return string? when, string? cause
function M.of(plain, smallest, failure_at, fit)
    local phrases, cause, clue = {}, nil, clue_of(plain, failure_at)
    for index, condition in ipairs(all_of(plain.shape, smallest, failure_at, fit)) do
        phrases[index] = condition[1]
        cause = cause or condition.is_edge and clue and clue .. ", at " .. condition[2] or condition[2]
    end
    return phrases[1] and table.concat(phrases, ", "), cause or clue
end

return M
