-- vea tests/fuzz/fuzz_reader.lua TARGET FLAG...: runs libFuzzer on one of readers.lua, for tests/fuzz/run.

local fields = require "tests.fuzz.fields"
local fuzz = require "lua_driver"
local scratch = require "tests.support.scratch"

local reader = assert(require("tests.fuzz.readers")[arg[1]], "there is no such target")
local words = { unpack(arg, 2) }
for _, seed in ipairs(reader.seeds()) do
    words[#words + 1] = scratch.file("seed", seed):match("(.*)/")
end

jit.off() -- compiled code calls no hooks
jit.flush()
fuzz(reader.exercise, fields.mutate, unpack(words))
