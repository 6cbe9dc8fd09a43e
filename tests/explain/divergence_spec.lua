local draws = require "tests.support.draws"
local options = require "vea.base.options"
local raises = require "tests.support.raises"
local vea = require "vea"

local NAMES = { "qk", "m", "rescale", "d", "p", "pv", "ro", "reciprocal", "out" }
local SIZES = { batch = 2, heads = 2, q_len = 140, kv_len = 256, head_dim = 48 }

local function captured(variant, sizes, capture)
    return vea.attention(
        vea.generate(sizes or SIZES),
        { variant = variant, device = "cpu", capture = capture or true }
    )
end

local function flip(tensor, at, which)
    local bits, arguments = tensor:bits(), { unpack(at) }
    arguments[#at + 1] = bit.bxor(bits:get(unpack(at)), 2 ^ which) % 2 ^ 32
    bits:set(unpack(arguments))
end

local function drawn_place(draw, tensor)
    local at = {}
    for dim, size in ipairs(tensor.shape) do
        at[dim] = draw(0, size - 1)
    end
    return at
end

local function place_of(found)
    local at = {}
    for _, axis in ipairs { "batch", "head", "tile", "row", "column" } do
        at[#at + 1] = found[axis]
    end
    return at
end

for _, variant in ipairs { "reference", "pipelined", "hopper" } do
    describe("one flipped bit in a run of " .. variant, function()
        local good, bad = captured(variant), captured(variant)
        for seed, name in ipairs(NAMES) do
            it("is located in " .. name .. ", with the register that held it", function()
                local draw, tensor = draws.new(seed), name == "out" and bad.out or bad.checkpoints[name]
                for _ = 1, 3 do
                    local at, which = drawn_place(draw, tensor), draw(0, 2)
                    flip(tensor, at, which)
                    local found, held = vea.first_divergence(good, bad), bad:fragments()[name]
                    flip(tensor, at, which)
                    assert.same(
                        { name, at, 2 ^ which, 0 },
                        { found.checkpoint, place_of(found), found.ulps, found.more }
                    )
                    assert.equal(tensor:get(unpack(at)), found.a)
                    assert.equal(2 ^ which, bit.bxor(found.a_bits, found.b_bits))
                    if held then
                        held = held:select(0, found.batch):select(0, found.head):select(0, found.block)
                        held = (found.tile and held:select(0, found.tile) or held)
                            :select(0, found.warp)
                            :select(0, found.lane)
                        local word = held:bits():reshape({ -1 }):get(found.register)
                        local width = name == "p" and 8 or 16
                        assert.equal(
                            found.b_bits,
                            found.part and math.floor(word / 2 ^ (found.part * width)) % 2 ^ width or word
                        )
                    end
                end
            end)
        end
    end)
end

describe("vea.first_divergence", function()
    it("goes by tile, and within a tile by the flow of data", function()
        local good, bad = captured "pipelined", captured "reference"
        assert.is_nil(vea.first_divergence(good, bad))
        for _, step in ipairs {
            { "out", bad.out, { 0, 0, 0, 0 } },
            { "reciprocal", bad.checkpoints.reciprocal, { 0, 0, 5 } },
            { "qk", bad.checkpoints.qk, { 0, 0, 2, 0, 0 } },
            { "ro", bad.checkpoints.ro, { 0, 1, 1, 9, 9 } },
            { "d", bad.checkpoints.d, { 1, 1, 1, 139, 3 } },
        } do
            flip(step[2], step[3], 0)
            local found = vea.first_divergence(good, bad)
            assert.same({ step[1], step[3] }, { found.checkpoint, place_of(found) })
        end
        assert.matches(
            "4 more differ (in all: qk 1, d 1, ro 1, reciprocal 1, out 1)",
            tostring(vea.first_divergence(good, bad)),
            1,
            true
        )
    end)

    it("shows the place, the holder, the bits and the distance", function()
        local a =
            { ro = vea.zeros { 1, 1, 2, 128, 128 }, pv = vea.zeros({ 1, 1, 2, 128, 128 }, { dtype = "f16" }) }
        local b = { ro = a.ro, pv = a.pv:clone() }
        a.pv:set(0, 0, 1, 59, 45, 1)
        b.pv:set(0, 0, 1, 59, 45, 1 + 3 / 1024)
        assert.equal(
            "first divergence in pv at batch 0, head 0, tile 1, row 59, column 45\n"
                .. "  held by block 0, PV warp 1, lane 14, register 43, half 1\n"
                .. "  a = 1                0x3c00\n"
                .. "  b = 1.00292969       0x3c03\n"
                .. "  3 ULPs apart; no other value differs",
            tostring(vea.first_divergence(a, b))
        )
    end)

    it("takes any NaN for any other, but not for a number, nor 0 for -0", function()
        local function side(bits)
            return { reciprocal = vea.tensor({ { { bits } } }, { dtype = "u32" }):view "f32" }
        end
        assert.is_nil(vea.first_divergence(side(0x7fc00000), side(0xffffffff)))
        assert.matches("one is NaN", vea.first_divergence(side(0x7fc00000), side(0)).message)
        assert.equal(0x80000000, vea.first_divergence(side(0), side(0x80000000)).b_bits)
    end)

    it("gives the problem's coordinates for selections, and compares where they meet", function()
        local whole = captured "pipelined"
        local part =
            captured("pipelined", SIZES, { batch = 1, head = 1, rows = { 100, 140 }, tiles = { 2, 4 } })
        flip(part.checkpoints.p, { 0, 0, 1, 30, 7 }, 0)
        for _, other in ipairs { whole, whole.checkpoints, { p = whole.checkpoints.p:bits() } } do
            local found = vea.first_divergence(other, part)
            assert.same({ { 1, 1, 3, 130, 7 }, 199, 1 }, { place_of(found), found.key, found.block })
        end
    end)

    it("leaves out the tiles that a block skips, whatever they hold", function()
        local run = captured(
            "pipelined",
            { batch = 2, q_len = 256, kv_len = 256, causal = "top_left", kv_lens = { 256, 70 } }
        )
        local other = { m = run.checkpoints.m:clone() }
        assert.equal(0xffffffff, other.m:bits():get(0, 0, 2, 127))
        other.m:set(0, 0, 2, 127, 0):set(1, 0, 2, 255, 0)
        assert.is_nil(vea.first_divergence(run, other))
        other.m:set(0, 0, 2, 128, 0)
        assert.same({ 0, 0, 2, 128 }, place_of(vea.first_divergence(run, other)))
    end)

    it("reads fragments, down to one lane's copy of a shared value", function()
        local run = captured("pipelined", {})
        local held = run:fragments()
        flip(held.m, { 1, 2, 7, 1, 0 }, 0)
        for _, other in ipairs { run, run:fragments() } do
            local found = vea.first_divergence(other, held)
            assert.same(
                { { 0, 0, 1, 81 }, 2, 7, 2 },
                { place_of(found), found.warp, found.lane, found.register }
            )
        end
    end)

    it("allows nothing beside the lse of a row that sees no key", function()
        local problem = vea.generate { q_len = 5, kv_len = 2, head_dim = 8, causal = "bottom_right" }
        local good, bad = vea.attention(problem), vea.attention(problem)
        bad.lse:set(0, 0, 0, 3)
        local found = vea.first_divergence(good, bad)
        assert.same({ "lse", -math.huge, 3 }, { found.checkpoint, found.a, found.b })
        assert.is_nil(found.tolerance)
    end)

    it("holds lse to FP32's accuracy, and reads out in its layout", function()
        local sizes = options.merge(SIZES, { layout = "bnhd" })
        local good, bad = captured("hopper", sizes), captured("hopper", sizes)
        flip(bad.lse, { 1, 0, 3 }, 0)
        assert.is_nil(vea.first_divergence(good, bad))
        flip(bad.lse, { 1, 0, 3 }, 14)
        assert.equal("lse", vea.first_divergence(good, bad).checkpoint)
        flip(bad.out, { 0, 77, 1, 5 }, 0)
        assert.same({ 0, 1, 77, 5 }, place_of(vea.first_divergence(good, bad)))
    end)

    it("refuses what it cannot compare, rather than finding no divergence", function()
        local run = captured "pipelined"
        raises("nothing in common", vea.first_divergence, run, { q = run.inputs.q })
        raises(
            "q_len is 140 and 9",
            vea.first_divergence,
            run,
            captured("pipelined", options.merge(SIZES, { q_len = 9 }))
        )
        raises(
            "has shape [2, 2, 1, 140]",
            vea.first_divergence,
            run,
            { m = run.checkpoints.m:slice(2, 0, 1) }
        )
        raises(
            "shapes of m differ",
            vea.first_divergence,
            run.checkpoints,
            { m = run.checkpoints.m:slice(2, 0, 1) }
        )
        raises("f32 on one side and f64", vea.first_divergence, run, { m = run.checkpoints.m:to "f64" })
        raises("must be a tensor", vea.first_divergence, run, { m = 1 })
        raises("the second side", vea.first_divergence, run, run.out)
        raises("the first side", vea.first_divergence, nil, run)
    end)
end)
