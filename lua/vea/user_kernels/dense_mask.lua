--- A problem's whole mask as a tensor.

local pattern = require "vea.attention.pattern"

local M = {}

--- u8 [batch, head, row, key], 0 where hidden. Unlike a pattern's tiles, packed keys lie where they do in K.
---@param problem vea.Problem
---@param head? integer only this one
---@return vea.Tensor
function M.of(problem, head)
    local tiles = pattern.tiles(problem, 1, 1, { head = head })
    if not problem.cu_seqlens_q then
        return tiles
    end
    local placed = tiles:clone():fill(0)
    for _, sequence in ipairs(pattern.sequences(problem, 0)) do
        local rows, keys = sequence.rows, sequence.keys
        local own = tiles:slice(2, unpack(rows)):slice(3, 0, keys[2] - keys[1])
        placed:slice(2, unpack(rows)):slice(3, unpack(keys)):copy(own)
    end
    return placed
end

return M
