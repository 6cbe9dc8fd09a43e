--- Seeded patterns of the kinds that real models have, for timing.

local create = require "vea.tensors.create"
local pattern = require "vea.attention.pattern"

local M = {}

local BLOCK_ROWS, BLOCK_KEYS = unpack(pattern.default_block_size)
local BLOCKS_ALIKE = 6 -- sparse attention chooses keys for runs of rows; 384 is a whole number of any job's

--- Seeded numbers that lie evenly between 0 and 1.
---@param count integer
---@return number[]
local function fractions(count)
    local values = create.randn({ count }, { seed = 0 }):totable()
    for index, value in ipairs(values) do
        values[index] = value * 1000 % 1
    end
    return values
end

--- A key-padding mask that hides a share of the keys, on the left.
---@param batch integer
---@param keys integer
---@param share number
---@return vea.Tensor
function M.left_padding(batch, keys, share)
    local mask = create.zeros({ batch, 1, 1, keys }, { dtype = "u8" })
    mask:slice(3, math.floor(share * keys), keys):fill(1)
    return mask
end

--- A block mask, of the default block size, that keeps a share of each row's key blocks, and at least one.
---@param rows integer
---@param keys integer
---@param share number
---@return vea.Tensor
function M.block_mask(rows, keys, share)
    local down, across = math.ceil(rows / BLOCK_ROWS), math.ceil(keys / BLOCK_KEYS)
    local mask, chances = create.zeros({ down, across }, { dtype = "u8" }), fractions(down * across)
    for first = 0, down - 1, BLOCKS_ALIKE do
        local run, left = mask:slice(0, first, math.min(first + BLOCKS_ALIKE, down)), share * across
        left = math.max(math.floor(left + 0.5), 1)
        for block = 0, across - 1 do
            if chances[first * across + block + 1] * (across - block) < left then
                run:select(1, block):fill(1)
                left = left - 1
            end
        end
    end
    return mask:reshape { 1, 1, down, across }
end

--- The offsets of packed sequences with lengths from `least` to `most`; the last may be shorter.
---@param length integer
---@param least integer
---@param most integer
---@return integer[]
function M.offsets(length, least, most)
    local offsets, chances = { 0 }, fractions(math.ceil(length / least))
    while offsets[#offsets] < length do
        local size = least + math.floor(chances[#offsets] * (most - least + 1))
        offsets[#offsets + 1] = math.min(offsets[#offsets] + size, length)
    end
    return offsets
end

return M
