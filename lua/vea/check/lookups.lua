--- Values on which each row gives all its weight to one key, its needle, and would give it to a hidden key
--- beside those that it sees. Any rounding of K and V still finds the needle, so these cases need
--- little tolerance, and a wrong row shows which key it read.

local create = require "vea.tensors.create"
local fields = require "vea.attention.fields"

--- A row, and the keys that matter to it, all counted from 0.
---@class vea.Lookup
---@field batch integer
---@field head integer
---@field row integer
---@field needle "first"|"last"|integer
---@field key integer the needle's
---@field first integer the first key that the row sees
---@field last integer

local M = {}

local NEEDLE_NATS, DECOY_NATS = 32, 40

--- The keys that no row looks for take turns at so many directions, and at their opposites.
local COMMON = 8

--- A row has lost its needle if it holds less than this much of the needle's value.
local LEAST_FOUND = 0.45

--- Orthogonal rows of 1 and -1, as many as the largest power of two in `channels`, padded with zeros.
---@param channels integer
---@return vea.Tensor
local function hadamard(channels)
    local size, matrix = 1, create.zeros { channels, channels }
    matrix:set(0, 0, 1)
    while 2 * size <= channels do
        local top, bottom = matrix:slice(0, 0, size), matrix:slice(0, size, 2 * size)
        local corner = top:slice(1, 0, size)
        top:slice(1, size, 2 * size):copy(corner)
        bottom:slice(1, 0, size):copy(corner)
        bottom:slice(1, size, 2 * size):copy(-corner)
        size = 2 * size
    end
    return matrix:slice(0, 0, size)
end

--- What a row looks for: by turns its last key, its first, and one between.
---@param seen string a byte for each key
---@param turn integer
---@param wanted? "first"|"last"|integer
---@return table<string, any>?
local function aim(seen, turn, wanted)
    local first, last = seen:find("[^%z]"), select(2, seen:find(".*[^%z]"))
    if not first then
        return nil
    end
    first, last = first - 1, last - 1
    local between = first + math.floor((turn * 0.618 + 0.3) % 1 * (last - first + 1))
    local needle = wanted or ({ "last", "first", "last", between })[turn % 4 + 1]
    local key = tonumber(needle) or needle == "first" and first or last
    key = math.max(first, math.min(key, last))
    needle = key == last and "last" or key == first and "first" or key
    return { needle = needle, key = key, first = first, last = last }
end

--- Sets Q, K and V, and gives the rows that have a needle. Each key that a row points at has a direction of
--- its own, so a row has none once those run out.
---@param t vea.SampleTensors
---@param sizes vea.Sizes
---@param seen string a byte for each batch entry, row and key
---@param wanted? "first"|"last"|integer
---@return vea.Lookup[]
function M.plant(t, sizes, seen, wanted)
    local directions, keys, lookups = hadamard(sizes.head_dim), sizes.kv_len, {}
    local count, root = directions.shape[1], math.sqrt(sizes.head_dim)
    local q = create.zeros { sizes.batch, sizes.heads, sizes.q_len, count }
    local k = create.zeros { sizes.batch, 1, keys, count }
    for batch = 0, sizes.batch - 1 do
        local own, used, keys_of_batch = {}, COMMON, k:select(0, batch):select(0, 0)
        for index = 0, sizes.heads * sizes.q_len - 1 do
            local head, row = index % sizes.heads, math.floor(index / sizes.heads)
            local start = (batch * sizes.q_len + row) * keys
            local turn = head + (sizes.heads + 1) * row + (head > 0 and 2 * batch or 0)
            local lookup = used + 3 <= count and aim(seen:sub(start + 1, start + keys), turn, wanted)
            if lookup then
                lookup.batch, lookup.head, lookup.row, lookups[#lookups + 1] = batch, head, row, lookup
                for _, key in ipairs { lookup.key, lookup.first - 1, lookup.last + 1 } do
                    if key >= 0 and key < keys then
                        own[key], used = own[key] or used, own[key] and used or used + 1
                        local nats = key == lookup.key and NEEDLE_NATS or DECOY_NATS
                        q:set(batch, head, row, own[key], nats * root / count)
                    end
                end
            end
        end
        for key = 0, keys - 1 do
            keys_of_batch:set(
                key,
                own[key] or key % COMMON,
                own[key] and 1 or (-1) ^ math.floor(key / COMMON)
            )
        end
    end
    -- Each KV head turns the directions by signs of its own.
    local signs = t.k:slice(2, 0, 1):gt(0):to("f32") * 2 - 1
    local grouped = { sizes.batch, sizes.kv_heads, -1, sizes.head_dim }
    t.q = (q:matmul(directions):reshape(grouped) * signs):reshape(t.q.shape)
    t.k = k:matmul(directions) * signs
    t.v = t.v:tanh() * 1.6 -- with no outlier, even three levels keep most of a value
    return lookups
end

--- Which key's value a row holds, if any.
---@param problem vea.Problem
---@param row vea.Tensor
---@return integer? batch, integer? kv_head, integer? key
local function source_of(problem, row)
    local difference = fields.by_head(problem.v, problem.layout) - row
    local distances = (difference * difference):mean(3)
    if distances:min() < 0.4 * (row * row):mean() then
        return unpack(distances:coordinates(distances:argmin()))
    end
end

--- What a row did in place of finding its needle, and what that suggests.
---@param problem vea.Problem
---@param lookup vea.Lookup
---@param row vea.Tensor
---@return string what, string clue
local function describe_loss(problem, lookup, row)
    local batch, kv_head, key = source_of(problem, row)
    local length = problem.kv_lens and problem.kv_lens:get(lookup.batch) or problem.sizes.kv_len
    local own_head = math.floor(lookup.head * problem.sizes.kv_heads / problem.sizes.heads)
    if key and batch ~= lookup.batch then
        return ("has a value of sequence %d"):format(batch), "it reads another sequence"
    elseif key and kv_head ~= own_head then
        return ("has a value of KV head %d"):format(kv_head), "it reads another KV head"
    elseif key == lookup.last + 1 and key == length then
        return ("has the value of slot %d, past the length"):format(key),
            "it reads stale slots past a sequence's length"
    elseif key == lookup.last + 1 or key == lookup.first - 1 then
        return ("has the value of key %d, which is hidden from it"):format(key), "it reads a hidden key"
    end
    local which = type(lookup.needle) == "string" and "the " .. lookup.needle .. " key" or "keys"
    return key and ("has the value of key %d"):format(key) or "misses it", "it leaves out " .. which
end

--- The outcome for the first row that has lost its needle; otherwise nil, and the gain that the rows have.
---@param problem vea.Problem
---@param lookups vea.Lookup[]
---@param want vea.Tensor
---@param out vea.Tensor
---@return vea.CheckOutcome? lost, { gain: number, rest: number, needle: any }? found
function M.inspect(problem, lookups, want, out)
    local gains = (out * want):sum(3) / (want * want):sum(3)
    local rest = out - want * gains:reshape { out.shape[1], out.shape[2], -1, 1 }
    rest = (rest * rest):sum(3) / (want * want):sum(3)
    local sum, squares, worst, needle, lost, heads = 0, 0, -1, nil, nil, {}
    for head = 1, out.shape[1] * out.shape[2] do
        heads[head] = false
    end
    for _, lookup in ipairs(lookups) do
        local gain = gains:get(lookup.batch, lookup.head, lookup.row)
        if gain < LEAST_FOUND then
            lost, heads[lookup.batch * out.shape[2] + lookup.head + 1] = lost or lookup, true
        end
        sum, squares = sum + gain, squares + rest:get(lookup.batch, lookup.head, lookup.row)
        if math.abs(gain - 1) > worst then
            worst, needle = math.abs(gain - 1), lookup.needle
        end
    end
    if not lost then
        return nil, { gain = sum / #lookups, rest = math.sqrt(squares / #lookups), needle = needle }
    end
    local what, clue =
        describe_loss(problem, lost, out:select(0, lost.batch):select(0, lost.head):select(0, lost.row))
    local message = "in batch %d, head %d, row %d must give all its weight to key %d, and %s"
    message = message:format(lost.batch, lost.head, lost.row, lost.key, what)
    return { verdict = "wrong", message = message, clue = clue, needle = lost.needle, heads = heads }
end

return M
