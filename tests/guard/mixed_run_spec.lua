local bits = require "tests.support.bits"
local cases = require "tests.guard.cases"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local INT8, QK16, FULL = { head = 0, row = 200 }, { head = 0, row = 100 }, { head = 1, row = 100 }

describe("a run of mixed precision", function()
    local problem = cases.mixed()
    local run = vea.attention(problem, { capture = true, out_dtype = "f32" })

    it("has in each block the checkpoints of the arithmetic that gave its result", function()
        bits.expect_same(run.out, vea.attention(problem, { out_dtype = "f32" }).out, "out")
        for variant, rows in pairs { hopper = { 128, 256 }, hopper_qk16 = { 64, 128 } } do
            local alone =
                vea.attention(problem, { variant = variant, guard = false, splits = 1, capture = true })
            for _, name in ipairs { "qk", "m", "rescale", "d", "p", "pv", "ro" } do
                local place = { 0, 0, {}, rows }
                bits.expect_same(run.checkpoints[name][place], alone.checkpoints[name][place], name)
            end
        end
        local totals = run.checkpoints.ro[{ 0, 1, 0, FULL.row }] / run.checkpoints.d:get(0, 1, 0, FULL.row, 0)
        vea.expect(totals, run.out[{ 0, 1, FULL.row }], { rel_l1 = 1e-6 })
    end)

    it("gives its logits in nats, as exact as each precision is", function()
        local logits = run:logits()
        for place, most in pairs { [INT8] = 0.1, [QK16] = 1e-4, [FULL] = 1e-4 } do
            local keys = problem.k[{ 0, place.head, { 0, 100 } }]:to("f64")
            local truth = (keys * problem.q[{ 0, place.head, place.row }]):sum(1) * problem.scale
            local off = logits[{ 0, place.head, 0, place.row, { 0, 100 } }] - truth
            assert.is_true((off - off:mean()):abs():max() < most) -- smoothing moves a whole row
        end
    end)

    it("has a budget whose stages follow each row's precision", function()
        local whole = run:error_budget()
        assert.same({ 0, 2 }, { whole.unexplained.rel_l1, #whole.promoted })
        assert.matches("16%-bit Q and K +the logits are too large for INT8", tostring(whole))
        local function of(place)
            return run:error_budget { head = place.head, rows = place.row }
        end
        assert.is_true(of(INT8).q.rel_l1 > 1e-3 and of(INT8).v.rel_l1 > 1e-3)
        assert.is_true(of(QK16).q.rel_l1 < 1e-9 and of(QK16).v.rel_l1 > 1e-3)
        assert.is_true(of(FULL).v.rel_l1 < 1e-9 and of(FULL).total.rel_l1 < 1e-5)
        for _, remedy in ipairs(whole.remedies) do
            assert.is_nil(remedy.changes.guard)
        end
    end)

    it("has no findings, and its diagnosis says what the guard did", function()
        local findings = run:diagnose()
        assert.equal(0, #findings)
        assert.matches("^no findings.*FP32 +the result is too small", tostring(findings))
        local unguarded = vea.attention(problem, { guard = false }):diagnose()
        assert.matches("guard = true", unguarded[1].remedy)
    end)

    it("traces a row of each precision", function()
        for name, place in pairs { int8 = INT8, qk16 = QK16, full = FULL } do
            local trace = run:trace(place)
            local last = trace.tiles[#trace.tiles]
            assert.equal(name, trace.precision)
            assert.near(trace.out, last.out, 1e-5 * math.abs(trace.out))
            assert.near(last.exact.m, last.m, name == "full" and 1e-4 or 0.5)
        end
    end)

    it("agrees within tolerances with a run that has other precisions", function()
        local other =
            vea.attention(problem, { variant = "hopper_qk16", capture = true, out_dtype = "f32", splits = 1 })
        assert.is_nil(vea.first_divergence(run, other))
        other.checkpoints.qk:set(0, 1, 0, FULL.row, 3, 1000)
        local found = vea.first_divergence(run, other)
        assert.same({ "logits", 1, FULL.row }, { found.checkpoint, found.head, found.row })
    end)

    it("is saved whole, and replays to its bits", function()
        local path = scratch.file "run.safetensors"
        local loaded = vea.load_run(run:save(path) and path)
        assert.same({ run.precision, run.options }, { loaded.precision, loaded.options })
        assert.equal(tostring(run:error_budget()), tostring(loaded:error_budget()))
        assert.is_nil(vea.replay(path, { device = "cpu" }).divergence)
        local named, metadata = vea.load(path)
        assert.matches("guard", metadata.requires)
        named.reasons = nil
        local broken = scratch.file "broken.safetensors"
        vea.save(broken, named, { metadata = metadata })
        raises("reasons is missing", vea.load_run, broken)
    end)
end)
