--- Adding up one setting's error over the calls of a layer, so that no call and no run of rows gets lost.

local stretches = require "vea.compare.stretches"

---@class vea.CallStretch: vea.Stretch
---@field call integer which of the layer's calls it lies in
---@field steps? integer if it runs through so many short calls; `call` is then the worst of them

--- A head's error over all the calls of its layer.
---@class vea.HeadError
---@field batch integer
---@field head integer
---@field rel_l1 number
---@field call integer the call that adds most to it
---@field worst_rows vea.CallStretch the call or the run of rows that comes nearest to its limit
---@field score number the lowest bound that it meets
---@field safe? boolean of the judged setting

---@class vea.LayerError
---@field rel_l1 number of the whole layer
---@field heads vea.HeadError[]
---@field worst vea.HeadError the one with the largest rel_l1
---@field score number the highest of its heads'
---@field precision? vea.Shares of its work

---@class vea.Tally
---@field entries table[][] by batch entry and head, from 1
---@field work table<string, number> by precision
local Tally = {}
Tally.__index = Tally

local M = {}

local severity, score = stretches.severity, stretches.score

--- Calls with fewer rows, as in decoding, also make runs of rows with the calls that follow.
local SHORT_CALL = 8

---@return vea.Tally
function M.new()
    return setmetatable({ entries = {}, work = {} }, Tally)
end

---@param entry table
---@param call integer
---@param sums vea.RowSums
---@param first_row integer
local function add_head(entry, call, sums, first_row)
    local difference, size = stretches.total(sums)
    entry.difference, entry.size = entry.difference + difference, entry.size + size
    if severity(difference) > entry.most then
        entry.call, entry.most = call, severity(difference)
    end
    local worst = stretches.worst(sums, stretches.whole(sums)) --[[@as vea.CallStretch]]
    worst.call, worst.rows = call, { first_row + worst.rows[1], first_row + worst.rows[2] }
    entry.worst = entry.worst and score(entry.worst) >= score(worst) and entry.worst or worst
    local short = entry.short
    for row = 1, #sums.sizes < SHORT_CALL and #sums.sizes or 0 do
        local at = #short.sizes + 1
        short.differences[at], short.sizes[at], short.calls[at] =
            sums.differences[row], sums.sizes[row], worst
    end
    short.channels = sums.channels
end

---@param call integer
---@param all_sums vea.RowSums[][]
---@param first_row integer
function Tally:add(call, all_sums, first_row)
    for batch, heads in ipairs(all_sums) do
        self.entries[batch] = self.entries[batch] or {}
        for head, sums in ipairs(heads) do
            local entry = self.entries[batch][head]
                or {
                    difference = 0,
                    size = 0,
                    most = -1,
                    short = { differences = {}, sizes = {}, calls = {} },
                }
            add_head(entry, call, sums, first_row)
            self.entries[batch][head] = entry
        end
    end
end

--- Adds a run's shares, weighted by its size.
---@param run vea.Run
function Tally:add_precision(run)
    local work = run.lse and run.lse:numel() * run.sizes.kv_len
    for name, share in pairs(run.precision or {}) do
        self.work[name] = (self.work[name] or 0) + share * work
    end
end

--- The worst stretch within a call, or one through several short calls if that is worse.
---@param entry table
---@return vea.CallStretch
local function worst_of(entry)
    local worst = stretches.worst(entry.short, entry.worst)
    if worst == entry.worst then
        return entry.worst
    end
    local calls, lead = entry.short.calls, nil
    for row = worst.rows[1] + 1, worst.rows[2] do
        lead = lead and score(lead) >= score(calls[row]) and lead or calls[row]
    end
    local steps = calls[worst.rows[2]].call - calls[worst.rows[1] + 1].call + 1
    return {
        call = lead.call,
        rows = lead.rows,
        steps = steps,
        rel_l1 = worst.rel_l1,
        allowance = worst.allowance,
    }
end

---@return vea.LayerError
function Tally:conclude()
    local layer, difference, size = { heads = {}, score = 0 }, 0, 0
    for batch, entries in ipairs(self.entries) do
        for head, entry in ipairs(entries) do
            local rel_l1, rows = stretches.ratio(entry.difference, entry.size), worst_of(entry)
            local found =
                { batch = batch - 1, head = head - 1, rel_l1 = rel_l1, call = entry.call, worst_rows = rows }
            found.score = math.max(severity(rel_l1), score(rows))
            layer.heads[#layer.heads + 1], layer.score = found, math.max(layer.score, found.score)
            layer.worst = layer.worst and severity(layer.worst.rel_l1) >= severity(rel_l1) and layer.worst
                or found
            difference, size = difference + entry.difference, size + entry.size
        end
    end
    layer.rel_l1 = stretches.ratio(difference, size)
    local work = self.work
    for name, amount in pairs(work) do
        layer.precision = layer.precision or {}
        layer.precision[name] = amount / (work.int8 + work.qk16 + work.full)
    end
    return layer
end

return M
