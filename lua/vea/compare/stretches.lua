--- Judging an output by runs of adjacent rows, which a head's mean error can hide. To keep them apart from
--- the runs of a variant, the code calls them stretches.

---@class vea.Stretch
---@field rows integer[]
---@field rel_l1 number
---@field allowance number how many times the bound it may be off

--- For each row of a head, the sums over its channels of |output - truth| and of |truth|.
---@class vea.RowSums
---@field differences number[]
---@field sizes number[]
---@field channels integer

local M = {}

--- The rel-L1 from which a head is far off, unless a report is given another.
M.bound = 0.1

--- Fewer rows have a larger error by chance. Of half a million, healthy models reach 0.41 in one row, and
--- 0.17 in eight.
local LEVELS = { { rows = 64, allowance = 1.5 }, { rows = 8, allowance = 2.5 }, { rows = 1, allowance = 5 } }

--- A narrower row may cancel to nothing by chance, so it counts as a part of one.
M.row_channels = 16

--- A row this small is zero in FP32 but for the name.
local NEGLIGIBLE = 1e-30

--- A value for ranking errors, in which NaN is the worst.
---@param rel_l1 number
---@return number
function M.severity(rel_l1)
    return rel_l1 == rel_l1 and rel_l1 or math.huge
end

--- The bound that a stretch would just meet.
---@param stretch { rel_l1: number, allowance: number }
---@return number
function M.score(stretch)
    return M.severity(stretch.rel_l1) / stretch.allowance
end

---@param difference number
---@param size number
---@return number
function M.ratio(difference, size)
    return difference == 0 and 0 or difference / size
end

--- The sums of each head, by batch entry and head from 1.
---@param out vea.Tensor [batch, head, row, channel], on the CPU
---@param truth vea.Tensor likewise
---@param sizes? number[][][] `M.sizes(truth)`, if that is at hand
---@return vea.RowSums[][]
function M.sums(out, truth, sizes)
    local all = M.sizes(out - truth) --[[@as any]]
    sizes = sizes or M.sizes(truth)
    for batch, heads in ipairs(all) do
        for head, differences in ipairs(heads) do
            heads[head] = { differences = differences, sizes = sizes[batch][head], channels = truth.shape[4] }
        end
    end
    return all
end

---@param tensor vea.Tensor [batch, head, row, channel]
---@return number[][][]
function M.sizes(tensor)
    return tensor:abs():sum(3):totable()
end

--- The sums over a range of rows, and how many of the rows hold anything.
---@param sums vea.RowSums
---@param from? integer
---@param to? integer
---@return number difference, number size, integer count
function M.total(sums, from, to)
    local difference, size, count = 0, 0, 0
    for row = (from or 0) + 1, to or #sums.sizes do
        difference, size = difference + sums.differences[row], size + sums.sizes[row]
        count = count + (sums.sizes[row] > 0 and 1 or 0)
    end
    return difference, size, count
end

--- All the rows as one stretch. From 64 rows on it is held to the bound; 8 rows may have twice that, and one
--- row four times.
---@param sums vea.RowSums
---@return vea.Stretch
function M.whole(sums)
    local difference, size, count = M.total(sums)
    local rows = math.max(count, 1) * math.min(sums.channels / M.row_channels, 1)
    local allowance = rows >= 64 and 1 or 4 / rows ^ (1 / 3)
    return { rows = { 0, #sums.sizes }, rel_l1 = M.ratio(difference, size), allowance = allowance }
end

--- The stretch with the highest score, counting `worst` too. Among equals, the first of the longest.
---@param sums vea.RowSums
---@param worst vea.Stretch
---@return vea.Stretch
function M.worst(sums, worst)
    local count, highest = #sums.sizes, M.score(worst)
    for _, level in ipairs(LEVELS) do
        local length = level.rows * math.ceil(M.row_channels / sums.channels)
        local step = math.ceil(length / 8)
        for start = 0, length <= count and count - length + step - 1 or -1, step do
            local from = math.min(start, count - length)
            local difference, size, filled = M.total(sums, from, from + length)
            local rel_l1 = M.ratio(difference, size + NEGLIGIBLE)
            -- Padding makes a stretch shorter than it looks, and a lower level judges what is left.
            local counts = level.rows == 1 or 2 * filled > length
            if counts and M.severity(rel_l1) / level.allowance > highest then
                worst = { rows = { from, from + length }, rel_l1 = rel_l1, allowance = level.allowance }
                highest = M.score(worst)
            end
        end
    end
    return worst
end

--- Such as "row 3" or "rows 0 to 63".
---@param rows integer[]
---@return string
function M.describe(rows)
    return rows[2] == rows[1] + 1 and ("row %d"):format(rows[1])
        or ("rows %d to %d"):format(rows[1], rows[2] - 1)
end

return M
