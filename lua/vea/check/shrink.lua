--- From a shape on which a kernel fails to a small one on which it still does.

local json = require "vea.base.json"
local options = require "vea.base.options"
local shapes = require "vea.check.shapes"

local M = {}

local LENGTHS =
    { 1, 2, 16, 17, 32, 33, 64, 65, 128, 129, 192, 193, 256, 257, 512, 513, 1024, 1025, 2048, 2049 }
local HEAD_SIZES = { 1, 8, 16, 32, 64, 128 }
local ONE_HEAD = { batch = 1, heads = 1, kv_heads = 1, kv_lens = false, layout = "bhnd" }

--- Changes that leave the lengths and the head size, the boldest first.
---@param shape vea.Shape
---@return table[]
local function simpler_forms(shape)
    local list = { ONE_HEAD }
    for _, name in ipairs(shapes.optional) do
        list[#list + 1] = shape[name] ~= "lookups" and { [name] = false } or nil
    end
    local group = shape.heads / shape.kv_heads
    for _, changes in ipairs {
        { layout = "bhnd" },
        { heads = 1, kv_heads = 1 },
        { heads = math.min(group, 2), kv_heads = 1 },
        { heads = math.min(shape.kv_heads, 2), kv_heads = math.min(shape.kv_heads, 2) },
        { heads = math.min(shape.kv_heads, 2) * math.min(group, 2), kv_heads = math.min(shape.kv_heads, 2) },
        { batch = 1 },
        { batch = math.min(shape.batch, 2) },
    } do
        list[#list + 1] = changes
    end
    for entry = 1, (shape.kv_lens or shape.q_lens) and shape.batch or 0 do
        local kv_lens, q_lens =
            shape.kv_lens and { shape.kv_lens[entry] }, shape.q_lens and { shape.q_lens[entry] }
        local alone = kv_lens and { batch = 1, kv_len = kv_lens[1], kv_lens = false, q_lens = q_lens }
        list[#list + 1] = alone
        list[#list + 1] = alone and shape.page_size and options.merge(alone, { spare = true })
        list[#list + 1] = { batch = 1, kv_lens = kv_lens, q_lens = q_lens }
    end
    for index in ipairs(shape.packed and shape.packed[2] and shape.packed or {}) do
        local others = { unpack(shape.packed) }
        table.remove(others, index)
        list[#list + 1] = { packed = others }
    end
    return list
end

--- Changes that each make the shape no larger, the boldest first.
---@param shape vea.Shape
---@param least_head_dim integer
---@return table[]
local function simplifications(shape, least_head_dim)
    local head_dim = math.min(least_head_dim, shape.head_dim)
    local list = {
        options.merge(ONE_HEAD, { causal = false, q_len = 1, kv_len = 1, head_dim = head_dim }),
        options.merge(ONE_HEAD, { causal = false, q_len = 1, head_dim = head_dim }),
        unpack(simpler_forms(shape)),
    }
    for _, ladder in ipairs {
        { "q_len", LENGTHS, 1 },
        { "kv_len", LENGTHS, 1 },
        { "head_dim", HEAD_SIZES, head_dim },
    } do
        for _, size in ipairs(ladder[2]) do
            list[#list + 1] = size >= ladder[3] and size < shape[ladder[1]] and { [ladder[1]] = size } or nil
        end
    end
    return list
end

---@param shape vea.Shape
---@param fails fun(shape: vea.Shape): boolean
---@param changes_of fun(shape: vea.Shape): table[]
---@return vea.Shape
local function descend(shape, fails, changes_of)
    local tried = { [json.encode(shapes.changed(shape, {}))] = true }
    local function smaller()
        for _, changes in ipairs(changes_of(shape)) do
            local candidate = shapes.changed(shape, changes)
            local key = json.encode(candidate)
            if not tried[key] and candidate.q_len > 0 and candidate.kv_len > 0 then
                tried[key] = true
                if fails(candidate) then
                    return candidate
                end
            end
        end
    end
    for candidate in smaller do
        shape = candidate
    end
    return shape
end

--- A shape of the same lengths that fails, with no field or head that the failure can do without.
---@param shape vea.Shape one that fails
---@param fails fun(shape: vea.Shape): boolean
---@param fit vea.Fit
---@return vea.Shape
function M.plainest(shape, fails, fit)
    return descend(shape, fails, function(current)
        return { { page_size = fit.page_sizes and fit.page_sizes[1] }, unpack(simpler_forms(current)) }
    end)
end

--- A shape that fails, and of which no simplification does.
---@param shape vea.Shape one that fails
---@param fails fun(shape: vea.Shape): boolean
---@param least_head_dim? integer 1 unless given
---@return vea.Shape
function M.smallest(shape, fails, least_head_dim)
    return descend(shape, fails, function(current)
        return simplifications(current, least_head_dim or 1)
    end)
end

return M
