--- Any variant as a black box: something that gives a problem's result, or says why not.

local callables = require "vea.user_kernels.python.callable"
local crossing = require "vea.check.crossing"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local io_module = require "vea.files.io"
local json = require "vea.base.json"
local options = require "vea.base.options"
local paged = require "vea.user_kernels.python.paged"
local runs = require "vea.runs.run"
local variants = require "vea.attention.variants"

--- A case's shape says how a paged kernel's cache lies in memory.
---@class vea.BlackBox
---@field dtype string of its Q
---@field takes table<string, boolean> as for `crossing.shape`
---@field is_paged? boolean
---@field fed fun(problem: vea.Problem, shape: table): vea.Problem with the values that the kernel gets
---@field attend fun(problem: vea.Problem, shape: table): table<string, any> a vea.Attended, or a `verdict`
---@field save fun(problem: vea.Problem, shape: table, path: string, is_own: boolean)
---@field forget fun() after it, the kernel has never been called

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

---@param problem vea.Problem
---@param settings table<string, any>
---@param path string
---@param is_own boolean
local function save_run(problem, settings, path, is_own)
    runs.attention(problem, is_own and settings or { device = "cpu" }):save(path)
end

--- Adds the arguments of a paged kernel to a saved run, so that Python can call the kernel with them.
---@param path string
---@param problem vea.Problem
---@param callable vea.Callable
---@param paging table<string, any>
local function add_arguments(path, problem, callable, paging)
    local named, metadata = io_module.load(path)
    for name, tensor in pairs(paged.tensors(problem, callable, paging)) do
        named["arguments." .. name] = tensor
    end
    local keywords = json.encode(json.object(paged.needed(problem, callable.keywords)))
    io_module.save(path, named, { metadata = options.merge(metadata, { arguments = keywords }) })
end

---@param callable vea.Callable
---@param device string
---@param timeout integer
---@return vea.BlackBox
local function of_callable(callable, device, timeout)
    local box = { dtype = callable:q_dtype(), takes = options.merge(callable.keywords) }
    box.is_paged, box.takes.descales = callable.page_table and true, callable.dtype == "e4m3"
    for trait, keyword in pairs(KEYWORDS) do
        box.takes[trait] = callable.keywords[keyword]
    end
    local function paging(shape)
        local given = options.merge({ shuffled = false, descales = false }, options.pick(shape, paged.schema))
        return box.is_paged and options.check(given, paged.schema, "vea.check") or {}
    end
    function box.fed(problem, shape)
        return callable:fed(problem, paging(shape))
    end
    function box.attend(problem, shape)
        local sizes = problem.sizes
        local scores = sizes.batch * sizes.heads * sizes.q_len * sizes.kv_len
        local request = { ["do"] = "call", device = device, watch = true, options = paging(shape) }
        request.timeout = timeout * math.ceil(scores / SCORES_PER_TIMEOUT)
        local reply = callable:ask(problem, request)
        local effect = reply.effects and reply.effects[1]
        return effect
                and { verdict = "wrong", message = effect, cause = "a write to memory that is not its own" }
            or reply
    end
    function box.save(problem, shape, path, is_own)
        save_run(
            problem,
            options.merge(paging(shape), { variant = callable.name, device = device }),
            path,
            is_own
        )
        if box.is_paged then
            add_arguments(path, problem, callable, paging(shape))
        end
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
---@param bits? integer for a variant with that option
---@return vea.BlackBox
function M.of(name, device, timeout, bits)
    if callables.registered[name] then
        return of_callable(callables.registered[name], device, timeout)
    end
    local box = { dtype = "bf16", takes = options.merge(variants.find(name).features, crossing.always) }
    local settings = { variant = name, device = device, bits = variants.find(name).options.bits and bits }
    function box.fed(problem)
        return problem:with { q = problem.q:to("bf16"), k = problem.k:to("bf16"), v = problem.v:to("bf16") }
    end
    function box.attend(problem)
        local reason = variants.lacks(name, problem)
        if reason then
            return { verdict = "unsupported", message = reason }
        end
        local ok, run = pcall(runs.attention, problem, settings)
        if not ok then
            return { verdict = "raised", message = errors.cause(run) }
        end
        local out = fields.by_head(run.out:to("cpu"), problem.layout)
        return { out = out, lse = run.lse and run.lse:to("cpu") }
    end
    function box.save(problem, _, path, is_own)
        save_run(problem, settings, path, is_own)
    end
    function box.forget() end
    return box
end

return M
