--- Loaded into the workers of `vea check`, where each mock makes "pipelined" misbehave on the CPU.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local ffi = require "ffi"
local runs = require "vea.runs.run"

local M = {}

local function after_each_run(action)
    local real = runs.run
    runs.run = function(variant, inputs, settings)
        local run = real(variant, inputs, settings)
        if variant == "pipelined" then
            action(run, inputs.sizes)
        end
        return run
    end
end

local function after_each_attention(action)
    local real = core.call
    core.call = function(name, ...)
        real(name, ...)
        if name == "vea_attention" then
            action((select(4, ...)))
        end
    end
end

local function abort()
    ffi.cdef "int raise(int signal);"
    io.stdout:write("a kernel's printf, with no line end")
    io.stderr:write("last words\n")
    ffi.C.raise(9)
end

--- `ro` is wrong in the second tile, from 17 queries on.
function M.wrong_ro()
    after_each_run(function(run, sizes)
        if sizes.kv_len > 64 and sizes.q_len > 16 and rawget(run.checkpoints, "ro") then
            run.checkpoints.ro:set(0, 0, 1, 16, 0, 12345)
        end
    end)
end

function M.records_only_m()
    after_each_run(function(run)
        for name, tensor in pairs(run.checkpoints) do
            if name ~= "m" then
                tensor:bits():fill(({ u8 = 0xff, u16 = 0xffff, u32 = 0xffffffff })[tensor:bits().dtype])
            end
        end
    end)
end

function M.shrinks_the_output()
    local real = runs.attention
    runs.attention = function(...)
        local run = real(...)
        run.out:copy(run.out * 0.75)
        return run
    end
end

function M.wrong_with_window_and_splits()
    local real = runs.run
    runs.run = function(variant, inputs, settings)
        local run = real(variant, inputs, settings)
        if inputs.window and settings.splits then
            run.out:fill(1000)
        end
        return run
    end
end

--- As a stride of K's scales that is rounded down would do.
function M.wrong_in_later_ragged_heads()
    after_each_run(function(run, sizes)
        if sizes.kv_heads > 1 and sizes.kv_len % 64 ~= 0 and rawget(run.checkpoints, "m") then
            run.checkpoints.m:slice(1, sizes.heads / sizes.kv_heads):fill(5)
        end
    end)
end

function M.drifts()
    local count = 0
    after_each_run(function(run)
        count = count + 1
        run.out:set(0, 0, 0, 0, count)
    end)
end

function M.dies_on_groups_of_heads()
    after_each_run(function(_, sizes)
        if sizes.heads > sizes.kv_heads and sizes.batch == 1 then
            abort()
        end
    end)
end

function M.always_dies()
    after_each_run(abort)
end

--- As after a GPU's fault, the process lives and every later call fails.
function M.poisons_the_device()
    after_each_run(function(_, sizes)
        if sizes.kv_heads == 3 then
            create.zeros = function()
                error("an illegal memory access", 0)
            end
            create.zeros()
        end
    end)
end

function M.hangs_on_three_heads()
    after_each_run(function(_, sizes)
        if sizes.heads == 3 and sizes.q_len == 70 and sizes.kv_len == 150 and sizes.head_dim == 128 then
            require("system").sleep(20)
        end
    end)
end

function M.writes_before_out()
    after_each_attention(function(call)
        ffi.cast("uint16_t *", call.out.data)[-call.out.stride[2]] = 0
    end)
end

function M.writes_past_lse()
    after_each_attention(function(call)
        if call.lse.data ~= nil then
            ffi.cast("float *", call.lse.data)[call.lse.shape[0] * call.lse.stride[0]] = 0
        end
    end)
end

function M.cannot_start()
    error("no driver", 0)
end

return M
