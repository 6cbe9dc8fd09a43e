--- At which counts of keys or queries a kernel fails.

local shapes = require "vea.check.shapes"

local M = {}

local TILES, FAR = { 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024 }, 200
local NOUNS = { kv_len = "keys", q_len = "queries" }

--- The least odd multiple of `tile` from `length` on.
---@param tile integer
---@param length integer
---@return integer
local function odd_multiple(tile, length)
    return (2 * math.ceil((length / tile - 1) / 2) + 1) * tile
end

--- The condition if it fails at lengths that recur, and not at the next one.
---@param length integer
---@param fails_at fun(length: integer): boolean
---@param noun string
---@param page_size? integer
---@return vea.Condition?
local function periodic(length, fails_at, noun, page_size)
    if fails_at(length + 1) or length > 1 and fails_at(length - 1) then
        return nil
    end
    for _, tile in ipairs(TILES) do
        if length % tile <= 1 and fails_at(length + tile) then
            local unit, is_whole = tile == page_size and "page" or "tile", length % tile == 0
            local phrase = is_whole and "when the %s are a multiple of %d"
                or "when the %s are 1 past a multiple of %d"
            local cause = is_whole and "a length that ends exactly on a %s" or "a last %s of one key"
            return { phrase:format(noun, tile), cause:format(unit), is_edge = true }
        end
    end
end

--- The condition if it fails unless the length is a multiple of some tile.
---@param length integer
---@param fails_at fun(length: integer): boolean
---@param noun string
---@param page_size? integer
---@return vea.Condition?
local function ragged(length, fails_at, noun, page_size)
    for _, tile in ipairs { unpack(TILES, 1, 8) } do
        local is_right_when_whole = length % tile ~= 0
            and not (
                fails_at(odd_multiple(tile, length))
                or fails_at(odd_multiple(tile, FAR))
                or fails_at(2 * tile)
            )
        if is_right_when_whole then
            local is_ragged = length > tile or fails_at(tile + tile / 2) or fails_at(tile + 1)
            local cause = "a last, partly filled " .. (tile == page_size and "page" or "tile")
            return is_ragged
                    and { ("when the %s are not a multiple of %d"):format(noun, tile), cause, is_edge = true }
                or nil
        end
    end
end

--- The condition if it fails only past some length.
---@param length integer
---@param fails_at fun(length: integer): boolean
---@param noun string
---@return vea.Condition?
local function long(length, fails_at, noun)
    local most = 2 ^ math.ceil(math.log(length, 2) - 1)
    while most >= 16 and fails_at(most) do
        most = most / 2
    end
    local cause =
        "tiles, pages or splits past %d %s are missed, misplaced, or merged without the right rescaling"
    return most >= 16
            and not fails_at(most - 1)
            and { ("with more than %d %s"):format(most, noun), cause:format(most, noun) }
        or nil
end

--- The condition on "kv_len" or "q_len", if there is a simple one.
---@param shape vea.Shape
---@param axis string
---@param failure_at vea.FailureAt
---@return vea.Condition?
function M.condition(shape, axis, failure_at)
    local known = { [shape[axis]] = true }
    local function fails_at(length)
        if known[length] == nil then
            -- A refusal does not show that a length is right.
            local failure, verdict = failure_at(shapes.changed(shape, { [axis] = length }))
            known[length] = failure ~= nil or verdict == "unsupported"
        end
        return known[length]
    end
    return periodic(shape[axis], fails_at, NOUNS[axis], shape.page_size)
        or ragged(shape[axis], fails_at, NOUNS[axis], shape.page_size)
        or long(shape[axis], fails_at, NOUNS[axis])
end

return M
