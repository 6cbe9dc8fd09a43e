local bits = require "tests.support.bits"
local devices = require "tests.support.devices"
local vea = require "vea"
local visits = require "vea.attention.visits"

local function error_of(run, rows)
    return vea.compare(run.out:slice(2, 0, rows), run.problem:exact({ rows = { 0, rows } }).out).rel_l1
end

describe("what is hidden affects nothing:", function()
    for _, variant in ipairs(devices.built_in) do
        devices.on_both(
            it,
            "keys past the last row of a top_left mask, in " .. variant,
            variant,
            function(device)
                local plain = vea.generate { q_len = 64, kv_len = 256, head_dim = 64, causal = "top_left" }
                local function run_with(k_fill, v_fill)
                    local problem = plain:with { k = plain.k + 100, v = plain.v:clone() }
                    problem.k:slice(2, 64, 256):fill(k_fill)
                    problem.v:slice(2, 64, 256):fill(v_fill)
                    return vea.attention(problem:to(device), { variant = variant, device = device })
                end
                local run = run_with(0, 0)
                local cut =
                    run.problem:with { k = run.problem.k:slice(2, 0, 64), v = run.problem.v:slice(2, 0, 64) }
                local alone = vea.attention(cut, { variant = variant, device = device })
                assert.is_true(error_of(run, 64) <= math.min(1.05 * error_of(alone, 64), 0.04))
                for _, fills in ipairs { { 0 / 0, 0 / 0 }, { 0, 1e6 }, { math.huge, -math.huge } } do
                    bits.expect_same(run_with(unpack(fills)).out, run.out, "out")
                end
            end
        )
    end

    for _, variant in ipairs { "hopper", "hopper_qk16" } do
        it("a bias of -10000 or -65504 skips the tiles that a mask does, in " .. variant, function()
            local plain = vea.generate { q_len = 130, kv_len = 400, head_dim = 64 }
            local mask, settings = vea.zeros { 1, 1, 1, 400 }, { variant = variant, device = "cpu" }
            mask:slice(3, 0, 200):fill(1)
            local want = vea.attention(plain:with { mask = mask:to("u8") }, settings)
            for _, depth in ipairs { 10000, 65504, 3e38 } do
                local run = vea.attention(plain:with { bias = (mask - 1) * depth }, settings)
                assert.same(
                    { 0, 0 },
                    visits.tiles(run, { rows = 0, tiles = { 2, 4 } }):reshape({ 2 }):totable()
                )
                assert.is_true(error_of(run, 130) < 1.2 * error_of(want, 130))
            end
        end)
    end

    it("huge queries spoil no neighbour with q_granularity = 'row'", function()
        local problem = vea.generate { q_len = 1024, kv_len = 1016, head_dim = 64 }
        problem.q:slice(2, 1016, 1024):copy(problem.q:slice(2, 1016, 1024) * 1000)
        local part = { rows = { 1008, 1016 } }
        local function error_with(q_granularity)
            local settings = {
                variant = "hopper",
                device = "cpu",
                only = part,
                q_granularity = q_granularity,
                guard = false,
            }
            return vea.compare(vea.attention(problem, settings).out, problem:exact(part).out).rel_l1
        end
        assert.is_true(error_with("row") < 0.05 and error_with(nil) > 0.5)
    end)
end)
