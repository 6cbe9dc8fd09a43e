--- One step of a user's cache, as a run of the variant "decode". Its problem is made when first asked for.

local checkpoints = require "vea.attention.checkpoints"
local create = require "vea.tensors.create"
local decode = require "vea.cache.decode"
local fields = require "vea.attention.fields"
local history = require "vea.cache.history"
local options = require "vea.base.options"
local pages_module = require "vea.cache.pages"
local problems = require "vea.attention.problem"
local printable = require "vea.base.printable"
local runs = require "vea.runs.run"

local M = {}

local Run = getmetatable(runs.new({} --[[@as any]]))

local StepRun = { __name = Run.__name, __tostring = Run.__tostring, methods = Run }
printable.guard(StepRun)

---@param run table<string, any>
---@param name any
---@return any
function StepRun.__index(run, name)
    if name ~= "problem" then
        return Run[name]
    end
    run.problem, run._make_problem = run._make_problem(), nil
    return run.problem
end

--- The step's problem, with a K and a V of zeros that take no memory.
---@param format vea.CacheFormat
---@param step table<string, any>
---@param histories vea.History[]
---@return vea.Problem
local function outline(format, step, histories)
    local lengths, longest, is_ragged, is_padded = {}, 1, false, false
    for index, each in ipairs(histories) do
        lengths[index], longest = each.length, math.max(longest, each.length)
        is_padded = is_padded or step.lens[index] < step.q.shape[3]
    end
    for _, length in ipairs(lengths) do
        is_ragged = is_ragged or length < longest
    end
    local function zeros(channels)
        local row = create.zeros({ channels }, { dtype = format.dtype })
        return row:expand { format.batch, format.kv_heads, longest, channels }
    end
    local sinks = step.sinks
    return problems.problem {
        q = step.q,
        k = zeros(format.head_dim),
        v = zeros(format.v_dim),
        causal = "bottom_right",
        kv_lens = is_ragged and lengths or nil,
        q_lens = is_padded and step.lens or nil,
        window = format.window and { format.window, 0 },
        scale = step.scale,
        softcap = step.softcap,
        sinks = getmetatable(sinks) and sinks:to("cpu"):clone() or sinks,
    }
end

--- Runs a step.
---@param pages vea.Pages
---@param step table<string, any> a vea.CacheStep, whose tensors nobody will change
---@param histories vea.History[] as they are after it
---@param stored integer[] the lengths before it
---@return vea.Run
function M.run(pages, step, histories, stored)
    local format, problem = pages.format, outline(pages.format, step, histories)
    local run = options.merge(fields.inherited(problem), {
        variant = decode.name,
        arithmetic = decode.arithmetic,
        options = {
            bits = format.bits[1] == format.bits[2] and format.bits[1] or { unpack(format.bits) },
            chunk = step.k and problem.sizes.q_len or "stored",
        },
        splits = step.splits,
        out_dtype = step.out_dtype,
        checkpoints = checkpoints.guarded {},
    })
    run.device, run.gpu = pages_module.choose_device(format.device, "cpu", "cache:attention")
    run.computed, run.captured = checkpoints.whole(run), checkpoints.whole(run)
    run.out, run.lse = pages:step(options.merge(step, { scale = problem.scale, sinks = problem.sinks }))
    function run._make_problem()
        local k, v = history.tokens(histories, stored, problem)
        return problem:with { k = k, v = v }
    end
    return setmetatable(run, StepRun) --[[@as vea.Run]]
end

return M
