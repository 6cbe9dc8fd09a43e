--- vea_attention, as PyTorch calls it: on the problem's device, with a workspace that holds rubbish.

local core = require "vea.base.core"
local ffi = require "ffi"
local problems = require "vea.attention.problem"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"
local vea = require "vea"

local M = {}

local function rubbish(bytes, device)
    return vea.zeros({ tonumber(bytes) + 1 }, { dtype = "u8", device = device }):fill(255)
end

local function keep_kv(handle, problem, options)
    local keys = vea.problem {
        q = problem.k,
        k = problem.k,
        v = problem.v,
        layout = problem.layout,
        kv_lens = problem.kv_lens,
    }
    local kept = ffi.new("vea_buffer")
    core.call("vea_keep_kv", handle, problems.struct(keys), options, kept, nil)
    local memory = rubbish(kept.bytes, problem.q.device)
    kept.data = tensors.struct(memory).data
    core.call("vea_keep_kv", handle, problems.struct(keys), options, kept, nil)
    return kept, memory
end

--- Gives `out`, `lse` and the workspace. `given` has `quantizer` (its options), `out_dtype`, `splits` (-1 is
--- automatic), `lse` and `keeps_kv` (booleans), and `spoil`, which may change the tensors once Lua has
--- checked them.
function M.attend(variant, problem, given)
    local device, sizes, handle = problem.q.device, problem.sizes, variants.find(variant).handle
    local struct, options = problems.struct(problem), problems.quantize_options(variant, given.quantizer)
    local shape = { problem.q.shape[1], problem.q.shape[2], problem.q.shape[3], sizes.v_dim }
    local out = vea.zeros(shape, { dtype = given.out_dtype or "bf16", device = device }):fill(7)
    local lse = given.lse
            and vea.zeros({ sizes.batch, sizes.heads, sizes.q_len }, { device = device }):fill(7)
        or nil
    local call = core.struct("vea_attention_call", { out = tensors.struct(out), splits = given.splits })
    call.lse = lse and tensors.struct(lse) or call.lse
    local held = { struct }
    if given.keeps_kv then
        call.kept_kv, held.kept = keep_kv(handle, problem, options)
    end
    local bytes = ffi.new("size_t[1]")
    core.call("vea_attention_workspace", handle, struct, options, call, bytes)
    held.workspace = rubbish(bytes[0], device)
    call.workspace.data, call.workspace.bytes = tensors.struct(held.workspace).data, bytes[0]
    if given.spoil then
        given.spoil()
    end
    core.call("vea_attention", handle, struct, options, call)
    held.workspace:get(0) -- waits for the kernels, and keeps their memory until then
    return out, lse, held.workspace
end

return M
