--- Any variant as the judge sees it: something that gives a problem's result, or says why not.

local callables = require "vea.user_kernels.python.callable"
local crossing = require "vea.check.crossing"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local runs = require "vea.runs.run"
local variants = require "vea.attention.variants"

local M = {}

local SCORES_PER_TIMEOUT = 2 ^ 22

--- The keyword that each trait of a shape needs, where that has another name.
local KEYWORDS = {
    top_left = "is_causal",
    bottom_right = "attn_mask",
    mask = "attn_mask",
    bias = "attn_mask",
    grouped = "enable_gqa",
    cu_seqlens = "cu_seqlens_q",
}

---@param callable vea.Callable
---@param device string
---@param timeout integer
---@return vea.BlackBox
local function of_callable(callable, device, timeout)
    local box = { dtype = callable.dtype, bits = callable.bits, takes = options.merge(callable.keywords) }
    for trait, keyword in pairs(KEYWORDS) do
        box.takes[trait] = callable.keywords[keyword]
    end
    function box.attend(problem)
        local sizes = problem.sizes
        local seconds = timeout
            * math.ceil(sizes.batch * sizes.heads * sizes.q_len * sizes.kv_len / SCORES_PER_TIMEOUT)
        local reply =
            callable:ask(problem, { ["do"] = "call", device = device, timeout = seconds, watch = true })
        return reply.effects and reply.effects[1] and { verdict = "wrong", message = reply.effects[1] }
            or reply
    end
    function box.forget()
        callable:forget()
    end
    return box
end

--- A variant on a device. A Python function has hung after `timeout` seconds.
---@param name string
---@param device string
---@param timeout integer
---@return vea.BlackBox
function M.of(name, device, timeout)
    if callables.registered[name] then
        return of_callable(callables.registered[name], device, timeout)
    end
    local variant = variants.find(name)
    local box =
        { dtype = "bf16", takes = options.merge(variant.features, crossing.always), forget = function() end }
    box.bits = require("vea.explain.arithmetics").of_variant(name).bits or 8
    function box.attend(problem)
        local reason = variants.lacks(name, problem)
        if reason then
            return { verdict = "unsupported", message = reason }
        end
        local ok, run = pcall(runs.attention, problem, { variant = name, device = device })
        if not ok then
            return { verdict = "raised", message = errors.cause(run) }
        end
        local out = fields.by_head(run.out:to("cpu"), problem.layout)
        return { out = out, lse = run.lse and run.lse:to("cpu") }
    end
    return box
end

return M
