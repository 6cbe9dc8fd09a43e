--- What bad calls are made of: sound objects of each kind, and values that are wrong somewhere.

local ffi = require "ffi"
local options = require "vea.base.options"
local vea = require "vea"

local M = {}

--- Makers of fresh, sound values. The files that they name are in the working folder.
M.sound = {}
local sound = M.sound

function sound.tensor()
    return vea.randn({ 2, 3, 4 }, { seed = 1 })
end

function sound.problem()
    return vea.generate { heads = 2, kv_heads = 1, q_len = 5, kv_len = 70, head_dim = 8, seed = 1 }
end

--- The fields of a problem with all that can stand together.
function sound.masked_fields()
    local problem, flags = sound.problem(), vea.zeros({ 1, 2, 5, 70 }, { dtype = "u8" }):fill(1)
    local given = { q = problem.q, k = problem.k, v = problem.v:slice(3, 0, 5), mask = flags, softcap = 9 }
    given.bias, given.sinks, given.q_lens = vea.zeros { 1, 1, 5, 70 }, vea.zeros { 2 }, { 4 }
    given.window, given.block_mask, given.block_size = { 30, -1 }, flags:slice(3, 0, 7), { 1, 10 }
    return given
end

function sound.inputs()
    return sound.problem():quantize("reference")
end

function sound.run()
    return vea.run("reference", sound.inputs(), { device = "cpu", capture = true })
end

function sound.cache()
    local problem = sound.problem()
    local format = { batch = 1, kv_heads = 1, head_dim = 8, max_tokens = 300, bits = 4, dtype = "f32" }
    return vea.cache(format):append(problem.k, problem.v):append(problem.k, problem.v)
end

function sound.point(point)
    return { error = tonumber(point.size) }
end

function sound.results()
    return vea.sweep { axes = { { kind = { "a", "b" } }, { size = { 1, 2 } } }, run = sound.point }
end

function sound.picture()
    return vea.heatmap(sound.tensor())
end

function M.write_files()
    local problem = sound.problem()
    vea.save("qkv.safetensors", { q = problem.q, k = problem.k, v = problem.v })
    vea.save("tensor.npy", sound.tensor())
    vea.save("tensor.bin", sound.tensor())
    sound.run():save("run.safetensors")
    sound.results():save("rows.jsonl")
end

local NUMBERS = {
    -1, 0, 1, 2, 3, 64, 0.5, -0.5, 0 / 0, math.huge, -math.huge, 1e-320, 1e308,
    2 ^ 31 - 1, 2 ^ 31, -2 ^ 31, 2 ^ 32, 2 ^ 32 + 1, 2 ^ 53, 2 ^ 63, 2 ^ 64,
}

local STRINGS = {
    "", ".", "x", "%s%n%", "a\0b", "\255\27[", ("long"):rep(2000), "1", "f64", "e4m3", "i64", "cpu", "cuda",
    "cuda:99", "bnhd", "bottom_right", "thread", "qk", "size", "reference", "hopper", "missing/x.npy",
    "tensor.npy", "qkv.safetensors", "rows.jsonl", "new.npz", "new.png", "new.csv",
}

local OTHERS = { tostring, io.stdin, 1ULL, ffi.new("void *"), coroutine.create(next) }

local DTYPES = require("vea.tensors.tensor").dtype_names

local function any_of(list)
    return list[math.random(#list)]
end

--- A tensor that is odd in shape, dtype, strides, values or lifetime, and otherwise like `like`.
local function odd_tensor(like)
    local tensor = (like and pcall(like.numel, like) and like or sound.tensor()):clone()
    local dim, last = math.random(0, math.max(#tensor.shape - 1, 0)), #tensor.shape - 1
    local changes = {
        function() return tensor:to(any_of(DTYPES)) end,
        function() return tensor:slice(dim, 0, 0) end,
        function() return tensor:slice(dim, 1) end,
        function() return tensor:select(dim, 0) end,
        function() return tensor:transpose(dim, last) end,
        function() return tensor:transpose(dim, last):clone():transpose(dim, last) end,
        function() return tensor:slice(dim, 0, 1):expand(tensor.shape) end,
        function() return tensor:reshape { -1 } end,
        function() return tensor:copy(vea.tensor(any_of(NUMBERS), { dtype = "f64" })) end,
        function() return tensor:bits():fill(127):view(tensor.dtype) end,
        function()
            local ones = ("\255"):rep(#tensor:bytes()) -- as floats, NaNs that LuaJIT would take for nil
            return require("tests.support.bits").from_bytes(ones, tensor.dtype, tensor.shape)
        end,
        function() return vea.tensor(-1, { dtype = "i64" }):view("f64"):expand(tensor.shape):clone() end,
        function() return vea.zeros { 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2 } end,
        function() return vea.zeros { 2 ^ 40, 0 } end,
        function() return vea.tensor(1) end,
        function() return vea.load("tensor.npy") end,
        function()
            local view = tensor:slice(dim, 0)
            tensor:free()
            return view
        end,
        function()
            tensor:free()
            return tensor
        end,
    }
    local ok, changed = pcall(any_of(changes))
    return ok and changed or tensor
end

local function odd_table()
    local cycle = {}
    cycle[1] = cycle
    return any_of {
        {}, cycle, { {} }, { any_of(NUMBERS) }, { any_of(NUMBERS), any_of(NUMBERS) }, { 0, 1 }, { 1, nil, 3 },
        { any_of(STRINGS) }, { [any_of(STRINGS)] = any_of(NUMBERS) }, { [true] = 1 }, { odd_tensor() },
        { rows = { any_of(NUMBERS), any_of(NUMBERS) } }, { x = odd_tensor() }, { qk = odd_tensor() },
        { names = { any_of(STRINGS) }, tiles = any_of(NUMBERS) },
    }
end

--- Any value at all; more often than not, one of the same type as `like`.
function M.wrong(like)
    local makers = {
        number = function() return any_of(NUMBERS) end,
        string = function() return any_of(STRINGS) end,
        boolean = function() return math.random(2) == 1 end,
        tensor = function() return odd_tensor(require("vea.tensors.tensor").is(like) and like or nil) end,
        table = odd_table,
        object = function() return sound[any_of { "problem", "inputs", "run", "results" }]() end,
        other = function() return any_of(OTHERS) end,
        none = function() return nil end,
    }
    local kind = require("vea.tensors.tensor").is(like) and "tensor" or type(like)
    return (math.random(3) > 1 and makers[kind] or makers[any_of(options.names(makers))])()
end

M.any_of = any_of

return M
