--- The values and strides of the cases' problems. Each kind of values makes some bugs large, and keeps the
--- logits' spread near 1, where every arithmetic has its usual error.

local create = require "vea.tensors.create"
local dense_mask = require "vea.user_kernels.dense_mask"
local fields = require "vea.attention.fields"
local lookups = require "vea.check.lookups"
local shapes = require "vea.check.shapes"

--- Q, K and V as [batch, head, row, channel], and the `size` that V has about, which broadcasts to it.
---@alias vea.SampleTensors table<string, vea.Tensor>

---@class vea.Sample
---@field problem vea.Problem
---@field size vea.Tensor what V is about
---@field lookups? vea.Lookup[]

local M = {}

local NEEDLE_NATS, FAR_NATS, STAIRS = 4.5, 150, 7
local HEAD_SIZES, RUN_SIZES = { 1, 0.45, 0.7 }, { 0.6, 0.45, 1, 0.8, 0.5, 0.7, 0.55 }

--- A factor for each head and row (or channel) of a tensor.
---@param tensor vea.Tensor
---@param dim integer 2 for rows and 3 for channels
---@param factor_at fun(head: integer, index: integer): number
---@return vea.Tensor
local function profile(tensor, dim, factor_at)
    local shape, values = { tensor.shape[1], tensor.shape[2], 1, 1 }, {}
    shape[dim + 1] = tensor.shape[dim + 1]
    for head = 0, shape[1] * shape[2] - 1 do
        for index = 0, shape[dim + 1] - 1 do
            values[#values + 1] = factor_at(head, index)
        end
    end
    return create.tensor(values):reshape(shape)
end

---@param sizes number[]
---@param index number
---@return number
local function cycle(sizes, index)
    return sizes[math.floor(index) % #sizes + 1]
end

--- Logits far from 0 cost a low-bit kernel its accuracy, so keys that compete get the same V.
---@param t vea.SampleTensors
---@param problem vea.Problem
---@param nats_at fun(key: integer): number
local function far_logits(t, problem, nats_at)
    local root = math.sqrt(problem.sizes.head_dim)
    t.q = t.q / 4 + 2
    t.k = t.k / 4 + profile(t.k, 2, function(_, key)
        return nats_at(key) / (2 * root)
    end)
    t.size = profile(t.v, 3, function(head, channel)
        return cycle(RUN_SIZES, head + channel)
    end)
    t.v = t.v * 0 + t.size
end

--- The keys that a row is pointed at: one beside an edge of what it sees, on each side, and one that sweeps.
---@param seen string a byte for each key
---@param row integer
---@return integer[]
local function needles_of(seen, row)
    local first, last = seen:find("[^%z]"), select(2, seen:find(".*[^%z]"))
    if not first then
        return {}
    end
    local sweep = last - 1 - row * 37 % (last - first + 1)
    if row % 3 == 2 then
        return { first - 1, sweep, first > 1 and first - 2 or nil }
    end
    return { last - 1, sweep, last < #seen and last or nil }
end

---@type table<string, fun(t: vea.SampleTensors, problem: vea.Problem)>
local VALUES = {
    -- A scale from the wrong head, tile or channel is far off.
    uneven = function(t, problem)
        local group = problem.sizes.heads / problem.sizes.kv_heads
        t.q = t.q
            * profile(t.q, 2, function(head, row)
                return 1.5 * cycle(RUN_SIZES, row / 32 + 2 * head) / cycle(HEAD_SIZES, head / group)
            end)
        t.k = t.k
            * profile(t.k, 2, function(head, key)
                return 1.3 * cycle(HEAD_SIZES, head) * cycle(RUN_SIZES, key / 64 + head)
            end)
        t.size = profile(t.v, 2, function(head, key)
            return 16 * math.sqrt(cycle(HEAD_SIZES, head + 1) * cycle(RUN_SIZES, key / 64 + 3))
        end) * profile(t.v, 3, function(_, channel)
            return cycle({ 1, 0.6, 0.8 }, channel)
        end)
        t.v = t.v * t.size
    end,
    -- One key that is wrongly seen or missed takes much of a row's weight.
    needles = function(t, problem)
        local sizes = problem.sizes
        local seen, weight = dense_mask.of(problem, 0):bytes(), NEEDLE_NATS / math.sqrt(sizes.head_dim)
        local picked = create.zeros { sizes.batch, 1, sizes.q_len, sizes.kv_len }
        for index = 0, sizes.batch * sizes.q_len - 1 do
            local batch, row = math.floor(index / sizes.q_len), index % sizes.q_len
            for _, key in
                ipairs(needles_of(seen:sub(index * sizes.kv_len + 1, (index + 1) * sizes.kv_len), row))
            do
                picked:set(batch, 0, row, key, weight)
            end
        end
        local by_group = { sizes.batch, sizes.kv_heads, sizes.heads / sizes.kv_heads, -1 }
        local sums = picked:matmul(t.k):reshape { sizes.batch, sizes.kv_heads, 1, -1 }
        t.q = (t.q:contiguous():reshape(by_group) / 2 + sums):reshape(t.q.shape)
    end,
    -- Every logit is below that of a key of zeros, and a mean that is taken out must come back.
    offset = function(t, problem)
        local mean = 2 * problem.sizes.head_dim ^ -0.25
        t.q, t.k, t.v = t.q * 0.8 + mean, t.k * 0.8 - mean, t.v + 0.5
    end,
    -- The maximum rises in every tile.
    rising = function(t, problem)
        local sizes = problem.sizes
        t.q = t.q * 0.8 + 0.6
        t.k = t.k * 0.8
            + profile(t.k, 2, function(_, key)
                return 10 * (key / sizes.kv_len - 0.5) / math.sqrt(sizes.head_dim)
            end)
    end,
    high = function(t, problem)
        far_logits(t, problem, function()
            return FAR_NATS
        end)
    end,
    low = function(t, problem)
        far_logits(t, problem, function()
            return -FAR_NATS
        end)
    end,
    -- Only the highest stair that a row sees counts, and V changes its sign with each.
    steep = function(t, problem)
        local function stair(key)
            return math.floor(STAIRS * key / problem.sizes.kv_len)
        end
        far_logits(t, problem, function(key)
            return FAR_NATS * (2 * stair(key) / (STAIRS - 1) - 1)
        end)
        t.v = t.v * profile(t.v, 2, function(_, key)
            return (-1) ^ stair(key)
        end)
    end,
}

--- The values on which neither the kernel's own error nor its `lse` says anything.
M.is_far = { high = true, low = true, steep = true }

--- The tensor as a corner of one that is larger along an axis.
---@param tensor vea.Tensor
---@param dim integer
---@param size integer
---@return vea.Tensor
local function within(tensor, dim, size)
    local shape = { unpack(tensor.shape) }
    shape[dim + 1] = size
    return create.zeros(shape, { dtype = tensor.dtype }):slice(dim, 0, tensor.shape[dim + 1]):copy(tensor)
end

--- Each lays out one of Q, K and V as some model does.
---@type table<string, fun(tensor: vea.Tensor, name: string): vea.Tensor>
local STRIDES = {
    fused = function(tensor) -- cut from one projection, [batch, row, 3 * heads, channel]
        return within(tensor:transpose(1, 2), 2, 3 * tensor.shape[2]):transpose(1, 2)
    end,
    cache = function(tensor, name)
        return name == "q" and tensor or within(tensor, 2, tensor.shape[3] + 48)
    end,
    mixed = function(tensor, name)
        return name == "q" and within(tensor, 3, tensor.shape[4] + 16)
            or name == "v" and tensor:transpose(1, 2):contiguous():transpose(1, 2)
            or tensor
    end,
    transposed = function(tensor, name)
        return name == "q" and tensor or tensor:transpose(2, 3):contiguous():transpose(2, 3)
    end,
}

--- Gives every sequence the first one's keys, in the pages that all of them fill.
---@param t vea.SampleTensors
---@param shape vea.Shape
local function share_pages(t, shape)
    local shortest = math.min(unpack(shape.kv_lens or { shape.kv_len }))
    for _, name in ipairs(shortest >= shape.page_size and { "k", "v" } or {}) do
        local pages = t[name]:slice(2, 0, shortest - shortest % shape.page_size)
        pages:copy(pages:slice(0, 0, 1):clone():expand(pages.shape))
    end
end

--- The problem of a shape in a dtype.
---@param shape vea.Shape
---@param dtype string
---@return vea.Sample
function M.of(shape, dtype)
    local problem, t = shapes.problem(shape, dtype), { size = create.tensor(1) }
    for _, name in ipairs { "q", "k", "v" } do
        t[name] = fields.by_head(problem[name], problem.layout)
    end
    if shape.shared then
        share_pages(t, shape)
    end
    local planted
    if shape.values == "lookups" then
        planted = lookups.plant(t, problem.sizes, dense_mask.of(problem, 0):bytes(), shape.needle)
    elseif shape.values then
        VALUES[shape.values](t, problem)
    end
    t.q = shape.scale and t.q * shapes.q_factor(shape) or t.q
    local changes = {}
    for _, name in ipairs { "q", "k", "v" } do
        local tensor = t[name]:to(dtype)
        changes[name] = shape.strides
                and fields.by_head(STRIDES[shape.strides](tensor:contiguous(), name), shape.layout)
            or fields.by_head(tensor, shape.layout):contiguous()
    end
    return { problem = problem:with(changes), size = t.size, lookups = planted }
end

return M
