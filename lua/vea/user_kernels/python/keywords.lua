--- A problem as the arguments of a Python function.

local create = require "vea.tensors.create"
local dense_mask = require "vea.user_kernels.dense_mask"
local fields = require "vea.attention.fields"
local json = require "vea.base.json"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local problems = require "vea.attention.problem"
local tensors = require "vea.tensors.tensor"

local M = {}

local PASSED_AS_THEY_ARE =
    { "window", "softcap", "sinks", "block_mask", "kv_lens", "q_lens", "cu_seqlens_q", "cu_seqlens_k" }
local USUAL_BLOCK_SIZE = table.concat(pattern.default_block_size, " ")

--- A view that spans more than this many times its elements goes as a contiguous copy.
local MOST_GAPS = 16

--- Whether both causal alignments mean the same.
---@param problem vea.Problem
---@return boolean
local function is_square(problem)
    for batch = 0, problem.sizes.batch - 1 do
        for _, sequence in ipairs(pattern.sequences(problem, batch)) do
            if sequence.rows[2] - sequence.rows[1] ~= sequence.keys[2] - sequence.keys[1] then
                return false
            end
        end
    end
    return true
end

--- As in PyTorch, `is_causal` means "top_left", and never comes with an `attn_mask`.
---@param problem vea.Problem
---@return boolean
local function folds_causal(problem)
    local has_tensor = problem.mask or problem.bias
    return problem.causal
            and (has_tensor or problem.causal == "bottom_right" and not is_square(problem))
            and true
        or false
end

--- The causal mask and `mask` as one tensor, with the window if "top_left" aligned that.
---@param problem vea.Problem
---@return vea.Tensor
local function folded_mask(problem)
    local sizes, shape = problem.sizes, problem.mask and problem.mask.shape or { 1, 1 }
    local batch = (problem.kv_lens or problem.q_lens) and sizes.batch or shape[1]
    local zero = create.zeros({ 1 }, { device = problem.q.device })
    local keys = zero:expand { batch, 1, sizes.kv_len, 1 }
    local folded = { causal = 1, mask = 1, kv_lens = 1, q_lens = 1, cu_seqlens_q = 1, cu_seqlens_k = 1 }
    folded.window = problem.causal == "top_left" and 1 or nil
    local stand_in = { q = zero:expand { batch, shape[2], sizes.q_len, 1 }, k = keys, v = keys }
    return dense_mask.of(problems.problem(options.merge(options.pick(problem, folded), stand_in)))
end

--- The keywords that a problem needs. `attn_mask` is true here: `M.request` makes the tensor.
---@param problem vea.Problem
---@return table<string, any>
function M.needed(problem)
    local sizes, needed, is_folded = problem.sizes, {}, folds_causal(problem)
    for _, name in ipairs(PASSED_AS_THEY_ARE) do
        needed[name] = problem[name]
    end
    if is_folded and problem.causal == "top_left" then
        needed.window = nil
    end
    if
        problem.block_mask
        and problem.block_size
        and table.concat(problem.block_size, " ") ~= USUAL_BLOCK_SIZE
    then
        needed.block_size = problem.block_size
    end
    needed.is_causal = problem.causal and not is_folded or nil
    needed.attn_mask = (is_folded or problem.mask or problem.bias) and true or nil
    needed.enable_gqa = sizes.heads ~= sizes.kv_heads or nil
    needed.scale = math.abs(problem.scale * math.sqrt(sizes.head_dim) - 1) > 1e-12 and problem.scale or nil
    return needed
end

--- The strides that a tensor has, if a tensor of its own can have them too.
---@param tensor vea.Tensor
---@return integer[]?
local function distinct_strides(tensor)
    local struct, strides, order, extent = tensors.layout(tensor), {}, { 1, 2, 3, 4 }, 1
    for dim = 1, 4 do
        strides[dim] = tonumber(struct.stride[dim - 1])
    end
    table.sort(order, function(a, b)
        return strides[a] < strides[b]
    end)
    for _, dim in ipairs(order) do
        if tensor.shape[dim] > 1 and strides[dim] < extent then
            return nil
        end
        extent = extent + (tensor.shape[dim] - 1) * strides[dim]
    end
    return extent <= MOST_GAPS * tensor:numel() + 2 ^ 20 and strides or nil
end

--- One of Q, K and V: its values without the axes that are broadcast, and its strides.
---@param problem vea.Problem
---@param name string
---@param dtype string
---@return table<string, any>
local function operand(problem, name, dtype)
    local whole = fields.by_head(problem[name], problem.layout)
    local values = whole
    for dim = 0, 3 do
        values = tensors.layout(values).stride[dim] == 0 and values:slice(dim, 0, 1) or values
    end
    local shape = values.shape
    local strides = distinct_strides(values)
        or { shape[2] * shape[3] * shape[4], shape[3] * shape[4], shape[4], 1 }
    return { name = name, values = values:to(dtype), strides = strides, expanded = whole.shape }
end

--- The arguments of a call, as a request to host.py.
---@param problem vea.Problem
---@param dtype string of Q, K, V and the bias
---@param needed table<string, any>
---@return table<string, any>
function M.request(problem, dtype, needed)
    local entries =
        { operand(problem, "q", dtype), operand(problem, "k", dtype), operand(problem, "v", dtype) }
    local values, plain = options.merge(needed), json.object()
    values.attn_mask = folds_causal(problem) and folded_mask(problem) or problem.mask
    values.bias = problem.bias and problem.bias:to(dtype)
    for name, value in pairs(values) do
        if tensors.is(value) then
            entries[#entries + 1] = { name = name, values = value }
        else
            plain[name] = value
        end
    end
    local sizes = problem.sizes
    local out_shape = { sizes.batch, sizes.heads, sizes.q_len, sizes.v_dim }
    return { tensors = entries, keywords = plain, positional = { "q", "k", "v" }, out_shape = out_shape }
end

return M
