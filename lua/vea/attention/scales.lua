--- The scales of inputs, whatever rows share them: their values, and the same in a kernel's groups.

local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local pattern = require "vea.attention.pattern"

local M = {}

local AXES = {
    q = { heads = "heads", length = "q_len", offsets = "cu_seqlens_q" },
    k = { heads = "kv_heads", length = "kv_len", offsets = "cu_seqlens_k" },
}

--- Each row's group, from 0, and how many groups a head has, as vea_groups defines them.
---@param inputs vea.Inputs
---@param name "q"|"k"
---@param groups table<string, integer>
---@return integer[] places, integer count
local function places_of(inputs, name, groups)
    local length, offsets, places = inputs.sizes[AXES[name].length], inputs[AXES[name].offsets], {}
    local starts, span, ways = offsets and offsets:totable() or { 0, length }, groups.span, groups.ways
    local has_spares = offsets and span > 1
    for sequence = 1, #starts - 1 do
        local first = has_spares and math.floor(starts[sequence] / span) + sequence - 1 or starts[sequence]
        for row = 0, starts[sequence + 1] - starts[sequence] - 1 do
            places[#places + 1] = (first + math.floor(row / span)) * ways
                + math.floor(row / groups.run) % ways
        end
    end
    return places, (has_spares and math.floor(length / span) + #starts - 1 or math.ceil(length / span)) * ways
end

--- A tensor of scales as [batch, head, group], on the CPU, and each row's group.
---@param inputs vea.Inputs
---@param name "q"|"k" whose groups they have
---@param field string
---@return vea.Tensor scales, integer[] places
function M.grouped(inputs, name, field)
    local groups, batch, heads = inputs[name .. "_groups"], inputs.sizes.batch, inputs.sizes[AXES[name].heads]
    if not groups then
        errors.raise("these inputs do not say which rows share a scale: give vea.inputs %s_block", name)
    end
    groups = field == "v_tile_scale" and { span = groups.span, ways = 1, run = 1 } or groups
    local places, count = places_of(inputs, name, groups)
    if inputs[field]:numel() ~= batch * heads * count then
        local message = "vea.inputs: with blocks of %d rows, %s must have %d x %d x %d scales, not %d"
        errors.raise(message, groups.span, field, batch, heads, count, inputs[field]:numel())
    end
    return inputs[field]:to("cpu"):reshape { batch, heads, count }, places
end

--- The scales in other groups; nil if one of those would need two.
---@param inputs vea.Inputs
---@param name "q"|"k"
---@param field string
---@param groups table<string, integer>
---@return vea.Tensor?
function M.regrouped(inputs, name, field, groups)
    local scales, old = M.grouped(inputs, name, field)
    local new, count = places_of(inputs, name, groups)
    local result, source = create.zeros { scales.shape[1], scales.shape[2], count }, {}
    for row, place in ipairs(new) do
        if not source[place] then
            source[place] = old[row]
            result:select(2, place):copy(scales:select(2, old[row]))
        elseif source[place] ~= old[row] then
            return nil
        end
    end
    return result
end

---@param inputs vea.Inputs
---@param name "q"|"k"
---@param field string
---@return vea.Tensor
local function by_row(inputs, name, field)
    local scales = M.regrouped(inputs, name, field, { span = 1, ways = 1, run = 1 }) --[[@as vea.Tensor]]
    return scales:reshape { scales.shape[1], scales.shape[2], -1, 1 }
end

--- V's codes as [batch, head, key, channel]. Packing puts key 8b + 2a + c of 16 at position 4a + 2b + c.
---@param inputs vea.Inputs
---@return vea.Tensor
local function v_codes(inputs)
    local v, sizes = inputs.v:to("cpu"), inputs.sizes
    if not inputs.v_packed then
        return fields.by_head(v, inputs.layout)
    end
    local runs =
        fields.by_head(v, inputs.layout):reshape { sizes.batch, sizes.kv_heads, sizes.v_dim, -1, 4, 2, 2 }
    local by_channel = runs:transpose(4, 5):reshape { sizes.batch, sizes.kv_heads, sizes.v_dim, -1 }
    return by_channel:slice(3, 0, sizes.kv_len):transpose(2, 3)
end

--- The values that the codes stand for: `q`, `k` and `v` in f64, as [batch, head, row, channel], on the CPU.
---@param inputs vea.Inputs
---@return table<string, vea.Tensor>
function M.values(inputs)
    local values, sizes = { v = v_codes(inputs):to("f64") }, inputs.sizes
    for name in pairs(AXES) do
        local codes = fields.by_head(inputs[name]:to("cpu"), inputs.layout):to("f64")
        values[name] = codes * by_row(inputs, name, name .. "_scale")
    end
    values.v = inputs.v_tile_scale and values.v * by_row(inputs, "k", "v_tile_scale") or values.v
    for batch = 0, sizes.batch - 1 do
        for _, sequence in ipairs(pattern.sequences(inputs, batch)) do
            local function own(tensor)
                return tensor
                    :to("cpu")
                    :reshape({ -1, sizes.kv_heads, 1, sizes.v_dim })
                    :select(0, sequence.index)
            end
            local v = values.v:select(0, batch):slice(1, unpack(sequence.keys))
            v:copy(v * own(inputs.v_scale) + (inputs.v_mean and own(inputs.v_mean) or 0))
        end
    end
    return values
end

--- The fields of a problem with the inputs' own logits. What smoothing took from a row's or a key's logits
--- comes back through one more channel of Q and K each.
---@param inputs vea.Inputs
---@return table<string, any>
function M.problem_fields(inputs)
    local values, sizes, given = M.values(inputs), inputs.sizes, pattern.of(inputs)
    local batch, heads, dim = sizes.batch, sizes.heads, sizes.head_dim
    for name, tensor in pairs(inputs.key_offset and { k = values.k, v = values.v } or {}) do
        local shape = { batch, sizes.kv_heads, heads / sizes.kv_heads, sizes.kv_len, tensor.shape[4] }
        values[name] = tensor
            :reshape({ batch, shape[2], 1, shape[4], -1 })
            :expand(shape)
            :reshape { batch, heads, shape[4], -1 }
    end
    values.q, given.scale = values.q * inputs.scale, 1
    for name, offset in pairs { q = { inputs.lse_offset, dim }, k = { inputs.key_offset, dim + 1 } } do
        local shape = values[name].shape
        local wider = create.zeros({ batch, shape[2], shape[3], dim + 2 }, { dtype = "f64" }):fill(1)
        wider:slice(3, 0, dim):copy(values[name])
        wider
            :select(3, offset[2])
            :copy(offset[1] and offset[1]:reshape { batch, heads, -1 } or create.tensor(0))
        values[name] = wider
    end
    for name, tensor in pairs(values) do
        given[name] = fields.by_head(tensor, inputs.layout):to(inputs.q.device)
    end
    given.layout = inputs.layout
    return given
end

return M
