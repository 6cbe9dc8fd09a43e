--- The builders and checks that the hard cases are made of.

local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local expect = require("vea.compare.metrics").expect
local generate = require("vea.attention.generate").generate
local options = require "vea.base.options"

--- Raises if the run is wrong. `again` runs the same variant on another problem, or on inputs.
---@alias vea.HardCheck fun(run: vea.Run, problem: vea.Problem, again: fun(other: any): vea.Run)

local M = {}

-- ---- Building ----

--- A list of cases, and a function that adds one for each of some settings, named after them by a format.
--- `make` gives all of a case but the name.
---@return vea.HardCase[] cases, fun(name: string, settings: any[][], make: fun(...: any): table) family
function M.collection()
    local cases = {}
    return cases,
        function(name, settings, make)
            for _, values in ipairs(settings) do
                cases[#cases + 1] =
                    options.merge(make(unpack(values)), { name = name:format(unpack(values)) })
            end
        end
end

--- A builder of N(0,1) problems of these sizes, in which some of q, k and v are replaced: by a number, or by
--- a function of the random tensor.
---@param sizes table<string, any> as for `vea.generate`
---@param replacements? table<string, number|fun(random: vea.Tensor): vea.Tensor>
---@return fun(): vea.Problem
function M.built(sizes, replacements)
    return function()
        local problem, changes = generate(sizes), {}
        for name, new in pairs(replacements or {}) do
            local random = problem[name]
            changes[name] = type(new) == "number" and random:fill(new) or random:copy(new(random))
        end
        return problem:with(changes)
    end
end

--- Scales and shifts the random tensor.
---@param factor number
---@param offset? number
---@return fun(random: vea.Tensor): vea.Tensor
function M.times(factor, offset)
    return function(random)
        return random * factor + (offset or 0)
    end
end

--- Gives all channels of key j one value.
---@param value_of fun(key: integer): number
---@return fun(random: vea.Tensor): vea.Tensor
function M.by_key(value_of)
    return function(random)
        local values = {}
        for key = 0, random.shape[3] - 1 do
            values[key + 1] = value_of(key)
        end
        return create.tensor(values):reshape { #values, 1 }
    end
end

--- A builder in which every row has these logits, in nats, and these values.
---@param sizes table<string, any>
---@param logit_of fun(key: integer): number
---@param value_of fun(key: integer): number
---@return fun(): vea.Problem
function M.with_logits(sizes, logit_of, value_of)
    local k = M.by_key(function(key)
        return logit_of(key) / math.sqrt(sizes.head_dim or 128)
    end)
    return M.built(sizes, { q = 1, k = k, v = M.by_key(value_of) })
end

--- One value at one key, and another at all the rest.
---@param place integer
---@param there number
---@param elsewhere number
---@return fun(key: integer): number
function M.only_at(place, there, elsewhere)
    return function(key)
        return key == place and there or elsewhere
    end
end

-- ---- Checking ----

--- Every output is within `tolerance` of `value`.
---@param value number
---@param tolerance number
---@return vea.HardCheck
function M.near(value, tolerance)
    return function(run)
        expect(run.out, value, { max_abs = tolerance })
    end
end

--- The output is within these bounds of `vea.expect`.
---@param bounds table<string, number>
---@return vea.HardCheck
function M.against_fp64(bounds)
    return function(run, problem)
        expect(run.out, problem:exact({ device = "cpu" }).out, bounds)
    end
end

--- Within 0.05 rel-L1 of FP64.
M.accurate = M.against_fp64 { rel_l1 = 0.05 }

--- Raises unless a range of rows gives 0, with an `lse` of minus infinity.
---@param run vea.Run
---@param from integer
---@param to integer
function M.sees_nothing(run, from, to)
    expect(run.out:slice(2, from, to), 0)
    if run.lse then
        expect(run.lse:slice(2, from, to), -math.huge)
    end
end

--- Every output is NaN, or every output is infinite.
---@param kind "nans"|"infinities"
---@return vea.HardCheck
function M.all(kind)
    return function(run)
        local found, count = run.out:statistics()[kind], run.out:numel()
        if found ~= count then
            errors.raise("the output should be %d %s, but has %d", count, kind, found)
        end
    end
end

--- The two halves of the keys, run apart and merged by their `lse`, give the whole.
---@type vea.HardCheck
function M.halves_merge(_, problem, again)
    local keys, halves = problem.sizes.kv_len, {}
    local middle = math.floor(keys / 2)
    for index, range in ipairs { { 0, middle }, { middle, keys } } do
        local from, to = unpack(range)
        halves[index] =
            again(problem:with { k = problem.k:slice(2, from, to), v = problem.v:slice(2, from, to) })
    end
    local odds = (halves[2].lse - halves[1].lse):exp()
    odds = odds:reshape { odds.shape[1], odds.shape[2], odds.shape[3], 1 }
    local merged = (halves[1].out + halves[2].out * odds) / (odds + 1)
    expect(merged, problem:exact({ device = "cpu" }).out, { rel_l1 = 0.05 })
end

--- Grouped heads give what K and V, repeated for each query head, give.
---@type vea.HardCheck
function M.same_as_repeated(run, problem, again)
    local sizes, repeated = problem.sizes, {}
    local batch, keys, channels = sizes.batch, sizes.kv_len, sizes.head_dim
    for _, name in ipairs { "k", "v" } do
        repeated[name] = problem[name]
            :reshape({ batch, sizes.kv_heads, 1, keys, channels })
            :expand({ batch, sizes.kv_heads, sizes.heads / sizes.kv_heads, keys, channels })
            :contiguous()
            :reshape { batch, sizes.heads, keys, channels }
    end
    expect(run.out:bits(), again(problem:with(repeated)).out:bits())
    M.accurate(run, problem, again)
end

--- Views give the bits of contiguous copies.
---@type vea.HardCheck
function M.same_as_copies(run, problem, again)
    local copies = { q = problem.q:contiguous(), k = problem.k:contiguous(), v = problem.v:contiguous() }
    expect(run.out:bits(), again(problem:with(copies)).out:bits())
    M.accurate(run, problem, again)
end

return M
