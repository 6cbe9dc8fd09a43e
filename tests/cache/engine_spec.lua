-- The C call on a caller's own pool and table, held to the bits of a cache that hands out its own pages.

local bits = require "tests.support.bits"
local engines = require "tests.cache.engine"
local ffi = require "ffi"
local options = require "vea.base.options"
local support = require "tests.cache.support"
local tensors = require "vea.tensors.tensor"
local vea = require "vea"

local on_both = support.on_both

ffi.cdef [[
void *engine_spec_map(void *address, size_t bytes, int protection, int flags, int file, long at) asm("mmap");
int engine_spec_unmap(void *address, size_t bytes) asm("munmap");
]]

-- PROT_READ | PROT_WRITE, and MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE.
local READ_AND_WRITE, SPARSE = 0x3, 0x4022

--- An engine with a shuffled pool, and a managed cache of the same format.
local function twins(device, given, free, pool)
    math.randomseed(1)
    local cache = support.cache(options.merge({ batch = 3, max_tokens = 768, device = device }, given or {}))
    return engines.new(cache, free or engines.shuffled(20), pool), cache
end

local function drawn_step(cache, lens, seed)
    local k, v, q = support.tokens(cache, math.max(1, unpack(lens)), seed)
    return { q = q, k = k, v = v, lens = lens }
end

--- Runs one step on both, and gives the engine's result, which must have the cache's bits.
local function step_both(engine, cache, step, label)
    local got = engine:run(step)
    assert.is_nil(got.refusal)
    support.expect_same_results(got, cache:attention(step.q, step.k, step.v, { lens = step.lens }), label)
    assert.same(cache.lengths:totable(), engine.lengths:totable())
    return got
end

local function decode_both(engine, cache, lens, seed)
    return step_both(engine:list(lens), cache, drawn_step(cache, lens, seed), "step " .. seed)
end

--- Runs a step that sequence 1 must refuse alone, and checks the others against the managed cache.
local function expect_refused(engine, cache, step)
    local got, lens = engine:run(step), { step.lens[1], 0, step.lens[3] }
    local want = cache:attention(step.q, step.k, step.v, { lens = lens, splits = step.splits })
    assert.matches("sequence 1 has .* outside the cache", got.refusal)
    assert.is_true(got.out[1]:statistics().nans > 0)
    bits.expect_same(got.out[0], want.out[0], "sequence 0")
    bits.expect_same(got.out[2], want.out[2], "sequence 2")
    assert.same({}, engine:overrun())
end

describe("a serving engine's cache", function()
    for _, format in ipairs {
        { bits = 4, dtype = "bf16" },
        { bits = { 16, 8 }, dtype = "f16", head_dim = 72 },
        { bits = { 8, 16 }, dtype = "f32", head_dim = 5 },
    } do
        on_both(it, "has shuffled pages, moving rows and stale NaNs, in " .. format.dtype, function(device)
            local engine, cache = twins(device, format)
            for seed, lens in ipairs {
                { 300, 1, 127 },
                { 1, 1, 1 },
                { 64, 7, 1 },
                { 1, 63, 64 },
                { 200, 130, 3 },
                { 1, 1, 1 },
            } do
                local got, order = decode_both(engine, cache, lens, seed), engines.shuffled(3)
                assert.equal(0, got.out:statistics().nans)
                engine:reorder(order)
                cache:reorder(order)
            end
            assert.same({}, engine:overrun())
        end)
    end

    on_both(it, "ignores a spare page after a length that ends on a page", function(device)
        local engine, cache = twins(device)
        decode_both(engine, cache, { 128, 256, 127 }, 1)
        decode_both(engine, cache, { 0, 0, 1 }, 2)
        local q = drawn_step(cache, { 1, 1, 1 }, 3).q
        assert.equal(0, step_both(engine:list { 1, 1, 1 }, cache, { q = q }).out:statistics().nans)
        assert.same({ 2, 3 }, { #engine.rows[1].pages, #engine.rows[2].pages })
        decode_both(engine, cache, { 1, 1, 1 }, 4)
    end)

    on_both(it, "gives rows of length 0 zeros, and never reads their entries", function(device)
        local engine, cache = twins(device)
        decode_both(engine, cache, { 0, 200, 0 }, 1)
        local q = drawn_step(cache, { 1, 1, 1 }, 2).q
        local got = step_both(engine:list { 0, 0, 0 }, cache, { q = q })
        assert.same({ 0, 0 }, { got.out[0]:abs():max(), got.out[2]:abs():max() })
        assert.equal(-math.huge, got.lse[0]:max())
        assert.is_true(got.out[1]:abs():max() > 0)
    end)

    on_both(it, "refuses an append that outruns the table, and changes nothing", function(device)
        local engine, cache = twins(device)
        decode_both(engine, cache, { 10, 760, 10 }, 1)
        local before = engine:list({ 0, 0, 0 }):snapshot()
        local got = engine:run(drawn_step(cache, { 0, 9, 0 }, 2))
        assert.matches("sequence 1 would pass max_tokens, 768", got.refusal)
        assert.equal(got.out[1]:numel(), got.out[1]:statistics().nans)
        assert.is_true(require("luassert.util").deepcompare(before, engine:snapshot()))
        decode_both(engine, cache, { 8, 8, 8 }, 3)
    end)

    on_both(it, "refuses a page, a copy or a length outside the cache, in its row alone", function(device)
        for _, wrong in ipairs { -1, 20, 2 ^ 31 - 1, -2 ^ 31 } do
            local engine, cache = twins(device)
            decode_both(engine, cache, { 200, 384, 5 }, 1)
            local lens, pages = { 2, 2, 2 }, engine.rows[2].pages
            local step = options.merge(drawn_step(cache, lens, 2), { splits = 2 })
            local reading = { q = step.q, lens = lens, splits = 2 }

            engine:list(lens).table:set(engine.width + 3, wrong) -- the page that the append opens
            expect_refused(engine, cache, step)
            engine:list(lens).copy_of:set(pages[4], wrong)
            expect_refused(engine, cache, step)
            assert.same({ 204, 384, 9 }, engine.lengths:totable())

            engine:list(lens).table:set(engine.width + 1, wrong) -- a coded page
            expect_refused(engine, cache, reading)
            engine:list(lens).copy_of:set(pages[3], wrong)
            expect_refused(engine, cache, reading)
            engine:list(lens).lengths:set(1, wrong == 20 and 769 or wrong)
            expect_refused(engine, cache, step)
        end
    end)

    on_both(it, "reaches pages past 2^31 and 2^32 bytes #large", function(device)
        local kept = {}
        local function pool(bytes)
            assert.is_true(bytes > 2 ^ 32)
            if device ~= "cpu" then
                local shape = { math.ceil(bytes / 256), 256 }
                kept[#kept + 1] = vea.zeros(shape, { dtype = "u8", device = device })
                return tensors.struct(kept[#kept]).data
            end
            local address = ffi.C.engine_spec_map(nil, bytes, READ_AND_WRITE, SPARSE, -1, 0)
            assert.not_equal(-1, tonumber(ffi.cast("intptr_t", address)))
            kept[#kept + 1] = { free = function() ffi.C.engine_spec_unmap(address, bytes) end }
            return address
        end
        finally(function()
            for _, memory in ipairs(kept) do
                memory:free()
            end
        end)
        -- A page of two heads has 66,048 bytes.
        local free = { 0, 32513, 32514, 40000, 65027, 65028, 66000 }
        local engine, cache = twins(device, { batch = 1, head_dim = 128, bits = 16 }, free, pool)
        decode_both(engine, cache, { 60 }, 1)
        local k, v = support.tokens(cache, 700, 2)
        assert.is_nil(engine:list({ 700 }):run({ k = k, v = v }).refusal)
        decode_both(engine, cache:append(k, v), { 1 }, 3)
    end)
end)
