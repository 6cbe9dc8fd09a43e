--- A pattern says which keys a row sees, and what its logits are. Problems, inputs and runs all hold its
--- fields, and every list of them comes from the schema here.

local core = require "vea.base.core"
local ffi = require "ffi"
local options = require "vea.base.options"
local selection = require "vea.attention.selection"
local tensors = require "vea.tensors.tensor"

---@class vea.Sizes
---@field batch integer
---@field heads integer
---@field kv_heads integer
---@field q_len integer
---@field kv_len integer
---@field head_dim integer
---@field v_dim integer

--- A problem, inputs or a run.
---@class vea.Patterned
---@field sizes vea.Sizes
---@field layout string
---@field causal string|false
---@field scale number
---@field kv_lens? vea.Tensor
---@field q_lens? vea.Tensor
---@field cu_seqlens_q? vea.Tensor
---@field cu_seqlens_k? vea.Tensor
---@field window? integer[]
---@field mask? vea.Tensor
---@field bias? vea.Tensor
---@field block_mask? vea.Tensor
---@field block_size? integer[]
---@field softcap? number
---@field sinks? vea.Tensor

--- A batch entry or a packed sequence, without its padding, in the coordinates of the tensors.
---@class vea.Sequence
---@field index integer
---@field rows integer[]
---@field keys integer[]

---@class vea.PatternRule: vea.Rule
---@field feature? string what a variant must take for it
---@field axes? string[] for a field that is kept as a tensor, its first axes
---@field dtype? string of the tensor that an array becomes
---@field pair? string[] for a field of two numbers, their names
---@field each? vea.Rule for each number of an array

local M = {}

-- These rules only see that a value fits its C type, where 0 may mean none. The core checks the rest.
local LARGEST = 2 ^ 31 - 1
local INT32 = { type = "integer", min = -LARGEST, max = LARGEST }
local SIZE = { type = "integer", min = 1, max = LARGEST }
local NUMBER = { type = "number", one_of = { -math.huge } }
local BY_HEAD = { "batch", "head" }
local OFFSETS = { type = "table|tensor", feature = "cu_seqlens", axes = {}, dtype = "i32", each = INT32 }
local CAUSAL = { [false] = "VEA_NOT_CAUSAL", top_left = "VEA_TOP_LEFT", bottom_right = "VEA_BOTTOM_RIGHT" }

---@type table<string, vea.PatternRule>
M.schema = {
    causal = { one_of = { false, true, "top_left", "bottom_right" }, default = false },
    scale = { type = "number" },
    kv_lens = { type = "table|tensor", axes = { "batch" }, dtype = "i32", each = INT32 },
    q_lens = { type = "table|tensor", feature = "q_lens", axes = { "batch" }, dtype = "i32", each = INT32 },
    cu_seqlens_q = OFFSETS,
    cu_seqlens_k = OFFSETS,
    window = { type = "table", feature = "window", pair = { "left", "right" }, each = INT32 },
    mask = { type = "tensor", feature = "mask", axes = BY_HEAD },
    bias = { type = "tensor", feature = "bias", axes = BY_HEAD },
    block_mask = { type = "tensor", feature = "block_mask", axes = BY_HEAD },
    block_size = { type = "table", pair = { "rows", "keys" }, each = SIZE },
    softcap = { type = "number", above = 0, feature = "softcap" },
    sinks = { type = "table|tensor", feature = "sinks", axes = { "head" }, dtype = "f32", each = NUMBER },
}

--- The rows and keys of a block of `block_mask`, unless `block_size` is given.
M.default_block_size = { core.C.VEA_DEFAULT_BLOCK_ROWS, core.C.VEA_DEFAULT_BLOCK_KEYS }

--- The features of the fields that are there, as a sorted list.
---@param present table<string, any>
---@param v_dim boolean
---@return string[]
local function features_of(present, v_dim)
    local needed = { v_dim = v_dim or nil }
    for name, rule in pairs(M.schema) do
        if rule.feature and present[name] then
            needed[rule.feature] = true
        end
    end
    return options.names(needed)
end

--- All that a problem may need of a variant.
M.feature_names = features_of(M.schema, true)

--- The fields that are kept as tensors.
---@type string[]
M.tensor_names = {}
for _, name in ipairs(options.names(M.schema)) do
    M.tensor_names[#M.tensor_names + 1] = M.schema[name].axes and name
end

---@param holder vea.Patterned
---@return table<string, any>
function M.of(holder)
    return options.pick(holder, M.schema)
end

--- What a variant must be able to do for this pattern and these sizes.
---@param holder vea.Patterned
---@return string[]
function M.features(holder)
    return features_of(holder, holder.sizes.v_dim ~= holder.sizes.head_dim)
end

--- The fields of one batch entry and some of its heads, as those of a problem of its own.
---@param holder vea.Patterned
---@param batch integer
---@param head integer
---@param count? integer of the heads: 1 unless given
---@return table<string, any>
function M.of_head(holder, batch, head, count)
    local fields, place = M.of(holder), { batch = { batch, batch + 1 }, head = { head, head + (count or 1) } }
    for _, name in ipairs(M.tensor_names) do
        for index, axis in ipairs(fields[name] and M.schema[name].axes or {}) do
            if place[axis] and fields[name].shape[index] > 1 then
                fields[name] = fields[name]:slice(index - 1, unpack(place[axis]))
            end
        end
    end
    return fields
end

--- The vea_pattern of fields that are checked and settled. It borrows their tensors.
---@param settled table<string, any>
---@param caller string
---@return any
function M.fill(settled, caller)
    local struct = core.struct("vea_pattern")
    for _, name in ipairs(M.tensor_names) do
        if settled[name] then
            struct[name] = tensors.struct(settled[name], caller .. ": " .. name)
        end
    end
    struct.causal = CAUSAL[settled.causal] or CAUSAL.top_left
    struct.scale, struct.softcap = settled.scale or 1, settled.softcap or 0
    struct.windowed = settled.window ~= nil
    struct.window_left, struct.window_right = unpack(settled.window or { 0, 0 })
    struct.block_rows, struct.block_keys = unpack(settled.block_size or { 0, 0 })
    return struct
end

--- The vea_pattern and the vea_sizes. They borrow the holder's tensors.
---@param holder vea.Patterned
---@return any pattern, any sizes
function M.struct(holder)
    local struct = M.fill(options.check(M.of(holder), M.schema, "the pattern"), "the pattern")
    local sizes, offsets = core.struct("vea_sizes", holder.sizes), holder.cu_seqlens_q
    sizes.v_dim, sizes.sequences = holder.sizes.v_dim, offsets and offsets.shape[1] - 1 or sizes.batch
    return struct, sizes
end

--- How many of the offsets, which rise, are at most `row`.
---@param offsets vea.Tensor
---@param row integer
---@return integer
local function count_up_to(offsets, row)
    local low, high = 0, offsets.shape[1]
    while low < high do
        local middle = math.floor((low + high) / 2)
        if offsets:get(middle) <= row then
            low = middle + 1
        else
            high = middle
        end
    end
    return low
end

--- A batch entry's sequences; with `rows`, those that have some of them.
---@param holder vea.Patterned
---@param batch integer
---@param rows? integer[]
---@return vea.Sequence[]
function M.sequences(holder, batch, rows)
    local sizes, row_offsets, key_offsets = holder.sizes, holder.cu_seqlens_q, holder.cu_seqlens_k
    local first, last = 0, row_offsets and row_offsets.shape[1] - 1 or 1
    if rows and row_offsets then
        first, last =
            math.max(count_up_to(row_offsets, rows[1]) - 1, 0),
            math.min(count_up_to(row_offsets, rows[2] - 1), last)
    end
    local function bounds(offsets, counts, length)
        return offsets and offsets:slice(0, first, last + 1):totable()
            or { 0, counts and counts:get(batch) or length }
    end
    local row_bounds = bounds(row_offsets, holder.q_lens, sizes.q_len)
    local key_bounds, list = bounds(key_offsets, holder.kv_lens, sizes.kv_len), {}
    for at = 1, #row_bounds - 1 do
        local from, to = row_bounds[at], row_bounds[at + 1]
        if not rows or math.max(from, rows[1]) < math.min(to, rows[2]) then
            local keys = { key_bounds[at], key_bounds[at + 1] }
            list[#list + 1] = { index = batch + first + at - 1, rows = { from, to }, keys = keys }
        end
    end
    return list
end

--- The sequence of a row; nil for a padded query.
---@param holder vea.Patterned
---@param batch integer
---@param row integer
---@return vea.Sequence?
function M.sequence_of(holder, batch, row)
    return M.sequences(holder, batch, { row, row + 1 })[1]
end

--- u8 [batch, head, row, tile], on the CPU: the vea_tile_kind of each row's block. Blocks and tiles count
--- from the start of their sequence. With sizes of 1 it says which keys are seen.
---@param holder vea.Patterned
---@param block_rows integer
---@param tile_keys integer
---@param part? table<string, any> `batch`, `head`, `rows` and `tiles`
---@return vea.Tensor
function M.tiles(holder, block_rows, tile_keys, part)
    local struct, sizes = M.struct(holder)
    local kinds, only = ffi.new("vea_tensor"), selection.struct(part or {}, "the tiles")
    block_rows = options.value(block_rows, SIZE, "block_rows")
    core.call(
        "vea_pattern_tiles",
        struct,
        sizes,
        block_rows,
        options.value(tile_keys, SIZE, "tile_keys"),
        only,
        kinds
    )
    return tensors.adopt(kinds)
end

--- u8 [batch, KV heads, keys], on the CPU: 1 where some row sees the key.
---@param holder vea.Patterned
---@return vea.Tensor
function M.live_keys(holder)
    local struct, sizes = M.struct(holder)
    local live = ffi.new("vea_tensor")
    core.call("vea_pattern_live_keys", struct, sizes, live)
    return tensors.adopt(live)
end

--- How many scores are seen, over all heads. A causal diagonal counts half.
---@param holder vea.Patterned
---@return number
function M.seen_scores(holder)
    local struct, sizes = M.struct(holder)
    local count = ffi.new("double[1]")
    core.call("vea_count_scores", struct, sizes, count)
    return count[0]
end

---@param one vea.Tensor
---@param other vea.Tensor
---@return boolean
local function has_same_bits(one, other)
    local left, right, matches = one:to("cpu"), other:to("cpu"), ffi.new("vea_matches") --[[@as any]]
    core.call("vea_find_differences", tensors.struct(left), tensors.struct(right), nil, nil, matches)
    return matches.count == 0
end

--- Whether two values of a field are the same. A NaN equals a NaN, since hidden keys may hold one.
---@param one any
---@param other any
---@return boolean
local function is_same(one, other)
    if tensors.is(one) and tensors.is(other) then
        return one.dtype == other.dtype
            and tensors.shape_text(one.shape) == tensors.shape_text(other.shape)
            and has_same_bits(one, other)
    elseif type(one) == "table" and type(other) == "table" then
        return tensors.is(one) == tensors.is(other) and table.concat(one, " ") == table.concat(other, " ")
    end
    return one == other
end

--- The first field in which two patterns differ.
---@param one table<string, any>
---@param other table<string, any>
---@param schema? table<string, any> other fields to compare
---@return string?
function M.difference(one, other, schema)
    for _, name in ipairs(options.names(schema or M.schema)) do
        if not is_same(one[name], other[name]) then
            return name
        end
    end
end

return M
