--- The tokens that a cache's sequence was given, on the host, from which a run's problem is made on demand.
--- A history never changes. Each append or crop makes a new one that shares the old one's pieces, so a run
--- keeps its own at no cost.

local create = require "vea.tensors.create"
local pages = require "vea.cache.pages"

--- Tokens that cover whatever earlier pieces have from their position on.
---@class vea.Piece
---@field from integer
---@field k vea.Tensor [KV head, token, channel]
---@field v vea.Tensor
---@field earlier? vea.Piece
---@field is_copy? boolean of a full page, whose codes are still those of the earlier pieces

---@class vea.History
---@field length integer
---@field peak integer the greatest length that it has had
---@field last? vea.Piece

local M = {}

---@type vea.History
M.empty = { length = 0, peak = 0 }

---@param history vea.History
---@param k vea.Tensor [KV head, token, channel], which nobody will change
---@param v vea.Tensor
---@return vea.History
function M.appended(history, k, v)
    local length = history.length + k.shape[2]
    local last = { from = history.length, k = k, v = v, earlier = history.last }
    return { length = length, peak = math.max(history.peak, length), last = last }
end

--- Whether a crop to `length` may make exact copies from codes.
---@param history vea.History
---@param length integer
---@return boolean
function M.is_deep(history, length)
    return length > 0 and length < history.length and length < history.peak - pages.RECENT
end

---@param history vea.History
---@param length integer
---@return vea.History
function M.cropped(history, length)
    local last = history.last
    while last and last.from >= length do
        last = last.earlier
    end
    return last and { length = length, peak = history.peak, last = last } or M.empty
end

--- After a deep crop, the values that the cache has kept take the place of its exact tokens.
---@param history vea.History
---@param k vea.Tensor [KV head, token, channel], as the cache shows them
---@param v vea.Tensor
---@param format vea.CacheFormat
---@return vea.History
function M.with_kept_values(history, k, v, format)
    local length, last = history.length, history.last
    local first_shown = length - 1 - pages.RECENT - (format.window or length)
    for start = pages.coded(length), length - 1, pages.PAGE do
        local from, to = math.max(start, first_shown), math.min(start + pages.PAGE, length)
        local function kept(values)
            return values:slice(1, from, to):to("cpu"):to(format.dtype):clone()
        end
        last = { from = from, k = kept(k), v = kept(v), earlier = last, is_copy = to == start + pages.PAGE }
    end
    return { length = length, peak = history.peak, last = last }
end

--- K and V, [batch, KV head, token, channel], that give an empty cache what a step read.
---@param histories vea.History[] after the step
---@param stored integer[] the lengths before it
---@param like vea.Problem whose k and v have the shapes
---@return vea.Tensor k, vea.Tensor v
function M.tokens(histories, stored, like)
    local k = create.zeros(like.k.shape, { dtype = like.k.dtype })
    local v = create.zeros(like.v.shape, { dtype = like.v.dtype })
    for index, history in ipairs(histories) do
        local piece, limit, coded = history.last, history.length, pages.coded(history.length, stored[index])
        while piece do
            local from, to = piece.from, piece.from + piece.k.shape[2]
            if from < limit and not (piece.is_copy and to <= math.min(limit, coded)) then
                k[index - 1]:slice(1, from, limit):copy(piece.k:slice(1, 0, limit - from))
                v[index - 1]:slice(1, from, limit):copy(piece.v:slice(1, 0, limit - from))
                limit = from
            end
            piece = piece.earlier
        end
    end
    return k, v
end

return M
