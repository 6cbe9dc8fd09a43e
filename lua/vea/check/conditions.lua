--- When a kernel fails, in the user's terms: found by changing one thing in a failing shape at a time.

local shapes = require "vea.check.shapes"

local M = {}

local TILES, FAR = { 2, 4, 8, 16, 32, 64, 128, 256 }, 200
local NOUNS = { kv_len = "keys", q_len = "queries" }
local PHRASES = {
    causal = "under a causal mask",
    scale = "when `scale` is given",
    strides = "when the tensors are not contiguous",
    v_dim = "when V has a head size of its own",
    packed = "with packed sequences",
}
local VALUES = {
    uneven = "when magnitudes differ between heads and tiles",
    offset = "when Q, K and V have means",
    rising = "when the logits rise along the keys",
    high = "when the logits are large",
    low = "when the logits are very negative",
    steep = "when the logits rise steeply along the keys",
}

--- The least odd multiple of `tile` from `length` on.
---@param tile integer
---@param length integer
---@return integer
local function odd_multiple(tile, length)
    return (2 * math.ceil((length / tile - 1) / 2) + 1) * tile
end

---@param shape vea.Shape
---@param axis string
---@param fails fun(shape: vea.Shape): boolean
---@return string?
local function length_condition(shape, axis, fails)
    local length = shape[axis]
    local function fails_at(size)
        return size == length or fails(shapes.changed(shape, { [axis] = size }))
    end
    for _, tile in ipairs(TILES) do
        local far = odd_multiple(tile, FAR)
        if
            not (
                length % tile == 0
                or fails_at(odd_multiple(tile, length))
                or fails_at(far)
                or fails_at(2 * tile)
            )
        then
            local is_ragged = length > tile or fails_at(tile + tile / 2) or fails_at(tile + 1)
            return is_ragged and ("when the %s are not a multiple of %d"):format(NOUNS[axis], tile) or nil
        end
    end
    local most = 2 ^ math.ceil(math.log(length, 2) - 1)
    while most >= 16 and fails_at(most) do
        most = most / 2
    end
    local holds = most >= 16 and not fails_at(most - 1)
    return holds and ("with more than %d %s"):format(most, NOUNS[axis]) or nil
end

--- The conditions of a failure, as phrases.
---@param shape vea.Shape one that fails, from `shrink.plainest`
---@param fails fun(shape: vea.Shape): boolean
---@param usual_head_dim integer
---@return string[]
function M.of(shape, fails, usual_head_dim)
    local phrases = {}
    for _, name in ipairs(shapes.optional) do
        if shape[name] and not fails(shapes.changed(shape, { [name] = false })) then
            phrases[#phrases + 1] = name == "values" and VALUES[shape.values]
                or name ~= "values" and (PHRASES[name] or ("with `%s`"):format(name))
                or nil
        end
    end
    phrases[#phrases + 1] = shape.layout ~= "bhnd" and PHRASES.strides or nil
    phrases[#phrases + 1] = shape.heads > shape.kv_heads and "with grouped heads" or nil
    if
        shape.head_dim ~= usual_head_dim and not fails(shapes.changed(shape, { head_dim = usual_head_dim }))
    then
        phrases[#phrases + 1] = ("at head size %d"):format(shape.head_dim)
    end
    if shape.packed then
        return phrases
    end
    local is_aligned = (shape.causal or shape.window) and shape.q_len ~= shape.kv_len
    if is_aligned and not fails(shapes.changed(shape, { q_len = shape.kv_len })) then
        phrases[#phrases + 1] = "when there are not as many queries as keys"
        return phrases
    end
    phrases[#phrases + 1] = length_condition(shape, "kv_len", fails)
    phrases[#phrases + 1] = length_condition(shape, "q_len", fails)
    return phrases
end

--- The phrases as one, after where the failure lies; nil if there is nothing to say.
---@param place string?
---@param phrases string[]
---@return string?
function M.joined(place, phrases)
    local all = place and { place, unpack(phrases) } or phrases
    return all[1] and table.concat(all, ", ")
end

return M
