local bare = require "tests.support.bare"
local devices = require "tests.support.devices"
local draws = require "tests.support.draws"
local hard_cases = require "vea.hard_cases"
local needs = require "tests.support.needs"
local options = require "vea.base.options"
local vea = require "vea"

local function codes_of(findings)
    local codes = {}
    for index, finding in ipairs(findings) do
        codes[index] = finding.code
    end
    return codes
end

local function only_finding(run, code)
    local findings = run:diagnose()
    assert.same({ code }, codes_of(findings))
    return findings[1]
end

for _, variant in ipairs { "pipelined", "hopper", "hopper_qk16" } do
    describe("the diagnosis of " .. variant, function()
        for _, case in ipairs(hard_cases.cases) do
            local code = case.finding or variant == "pipelined" and case.limit and case.limit.finding
            if case.limit or case.finding and variant ~= "hopper_qk16" then
                devices.on_both(
                    it,
                    ("is %s for %s"):format(code or "empty", case.name),
                    variant,
                    function(device)
                        needs.plain_build_if_long(case)
                        local settings = options.merge(
                            { variant = variant, device = device, only = { rows = { 0, 16 } } },
                            case.options or {}
                        )
                        local findings = bare.attention(case.build(), settings):diagnose()
                        assert.same({ code or nil }, codes_of(findings))
                        assert.is_true(
                            not code or findings[1].message:find(findings[1].remedy, 1, true) ~= nil
                        )
                    end
                )
            end
        end

        it("is empty for N(0,1) data of any shape, with its floats or without", function()
            for seed = 1, 40 do
                local draw = draws.new(seed)
                local sizes =
                    draws.problem_options(draw, { q_len = 140, kv_len = draw { 4, 40, 600 }, head_dim = 128 })
                sizes.kind = "normal"
                local settings = { variant = variant, smooth_k = seed % 4 ~= 0, smooth_v = seed % 3 == 0 }
                local run =
                    vea.attention(vea.generate(sizes), options.merge(settings, { capture = seed % 2 == 0 }))
                assert.same({}, codes_of(run:diagnose()), seed)
                assert.equal("no findings", tostring(vea.run(variant, run.inputs:with {}):diagnose()), seed)
            end
        end)
    end)
end

describe("run:diagnose", function()
    local problem =
        vea.generate { batch = 2, heads = 4, kv_heads = 2, q_len = 70, kv_len = 300, head_dim = 32 }
    local function changed(name, change)
        local tensor = problem[name]:clone()
        change(tensor)
        return problem:with { [name] = tensor }
    end

    it("gives an overflow's first place, whatever was captured, and the largest safe v_range", function()
        local flat = changed("v", function(v)
            v:select(0, 1):select(0, 1):slice(0, 128, 192):select(1, 9):fill(8)
        end):with { q = problem.q * 0, causal = "bottom_right" }
        for _, capture in ipairs { false, true, { rows = 69 } } do
            local found = only_finding(
                vea.attention(flat, { variant = "pipelined", v_range = 3, capture = capture }),
                "fp16_overflow"
            )
            assert.same(
                { 1, 2, 2, 0, 9, 2.25 },
                { found.batch, found.head, found.tile, found.row, found.column, found.safe_v_range }
            )
            assert.equal(2, #found.heads)
        end

        local function overflows(v_range)
            return vea.attention(problem, { variant = "pipelined", v_range = v_range }):diagnose()[1]
        end
        local safe = overflows(448).safe_v_range
        assert.is_nil(overflows(safe))
        assert.is_not_nil(overflows(safe * 1.125))
    end)

    it("gives the row and the share of lost probability", function()
        local q, k = problem.q * 0, problem.k * 0
        q:set(1, 3, 41, 0, 1)
        k:select(2, 0):select(2, 0):fill(13.5 / problem.scale)
        local long = vea.zeros { 2, 2, 20000, 32 }
        long:slice(2, 0, 300):copy(k)
        local run = vea.attention(
            problem:with { q = q, k = long, v = long * 0 + 1 },
            { variant = "pipelined", smooth_k = false }
        )
        local found = only_finding(run, "lost_probability")
        assert.same({ 1, 3, 41, 1 }, { found.batch, found.head, found.row, found.count })
        assert.near(1 - 1 / (1 + 19999 * math.exp(-13.5)), found.size, 1e-6)
        assert.same({}, codes_of(run:diagnose { rows = { 0, 41 } }))
        assert.same({}, codes_of(run:diagnose { head = { 0, 3 } }))
    end)

    it("gives the channel and the key of an outlier in V, from packed V without floats too", function()
        local run = vea.attention(
            changed("v", function(v)
                v:set(0, 1, 200, 17, 3000)
            end),
            { variant = "pipelined" }
        )
        local padded = vea.zeros({ 2, 2, 320, 32 }, { dtype = "e4m3" })
        padded:slice(2, 0, 300):copy(run.inputs.v)
        local packed = padded
            :reshape({ 2, 2, 20, 2, 4, 2, 32 })
            :permute({ 0, 1, 6, 2, 4, 3, 5 })
            :reshape { 2, 2, 32, 320 }
        local alone = vea.run("pipelined", run.inputs:with { v = packed, v_packed = true })
        for _, subject in ipairs { run, alone } do
            local found = only_finding(subject, "v_underflow")
            assert.same(
                { 0, 2, 17, 200, 1 },
                { found.batch, found.head, found.channel, found.key, found.count }
            )
        end
    end)

    it("gives the channel of a bias in K, and is silent once smoothing takes it out", function()
        local biased = changed("k", function(k)
            local channel = k:select(0, 1):select(0, 0):select(1, 5)
            channel:copy(channel - 60)
        end)
        local found = only_finding(bare.attention(biased, { smooth_k = false }), "k_bias")
        assert.same({ 1, 5, 2 }, { found.batch, found.channel, #found.heads })
        assert.near(-60, found.mean, 0.5)
        assert.same({}, codes_of(bare.attention(biased):diagnose()))
    end)

    it("sizes coarse scores as the error that they cause", function()
        local run = bare.attention(problem, { q_clip = 24, k_clip = 24 })
        local found = only_finding(run, "coarse_scores")
        local budget = run:error_budget { batch = found.batch, head = found.head }
        assert.near(1, found.size / math.sqrt(budget.q.rel_l1 ^ 2 + budget.k.rel_l1 ^ 2), 0.15)
        assert.matches("q_clip = 1", found.remedy)
    end)

    it("gives the right value or a finding, however large the logits", function()
        for _, variant in ipairs { "pipelined", "hopper" } do
            for exponent = 10, 40, 0.37 do
                for _, sign in ipairs { 1, -1 } do
                    local one = vea.zeros({ 1, 1, 300, 16 }):fill(1)
                    local level =
                        vea.problem { q = one:slice(2, 0, 2), k = one * sign * 2 ^ exponent / 4, v = one }
                    local run = vea.attention(level, { variant = variant, smooth_k = false })
                    local is_right = vea.compare(run.out, 1).max_abs <= 0.04
                    assert.is_true(
                        is_right or exponent > 18 and #run:diagnose() > 0,
                        variant .. " " .. sign * exponent
                    )
                end
            end
        end
    end)

    for _, variant in ipairs { "pipelined", "hopper" } do
        devices.on_both(
            it,
            "finds any other NaN at the first checkpoint of " .. variant,
            variant,
            function(device)
                local inputs = problem:quantize(variant)
                inputs.v:set(1, 0, 290, 6, 0 / 0)
                local found = only_finding(vea.run(variant, inputs, { device = device }), "nonfinite")
                local tile = variant == "hopper" and 2 or 4
                assert.same(
                    { "pv", 1, 0, tile, 0, 6 },
                    { found.checkpoint, found.batch, found.head, found.tile, found.row, found.column }
                )
            end
        )
    end

    it("finds a NaN that only the run's own output or capture holds", function()
        local run = vea.attention(problem, { device = "cpu", capture = true })
        run.out:set(1, 2, 33, 4, math.huge)
        assert.matches(
            "inf first appears in out at batch 1, head 2, row 33, column 4",
            only_finding(run, "nonfinite").message
        )
        run.checkpoints.rescale:set(1, 2, 1, 33, 0 / 0)
        assert.matches(
            "NaN first appears in rescale at batch 1, head 2, tile 1, row 33",
            only_finding(run, "nonfinite").message
        )
    end)
end)
