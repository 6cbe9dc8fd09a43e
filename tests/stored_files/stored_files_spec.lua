local bits = require "tests.support.bits"
local files = require "vea.base.files"
local json = require "vea.base.json"
local options = require "vea.base.options"
local quantizer = require "vea.attention.quantizer"
local scratch = require "tests.support.scratch"
local variants = require "vea.attention.variants"
local vea = require "vea"

local ROOT = "tests/stored_files/"

local function read_json(path)
    return json.decode(files.read(path))
end

--- The options that each run had in the release's own process.
local SAGE = { v_range = 2.25, q_clip = 1, k_clip = 1, smooth_k = true, granularity = "warp" }
local HOPPER = options.merge(SAGE, { v_range = 448, granularity = "thread" })
local MADE_WITH = {
    ["0.1"] = { hopper = options.merge(HOPPER, { smooth_v = true }), pipelined = false },
    ["0.2"] = read_json(ROOT .. "0.2/options.json"),
}

local function switched_on(settings)
    local on = {}
    for name, value in pairs(settings) do
        on[name] = value or nil
    end
    return on
end

--- A release's settings as arguments for today's vea, whose other switches it did not have on.
local function as_arguments(settings)
    local arguments = options.merge(settings)
    for name, rule in pairs(quantizer.schema) do
        if rule.type == "boolean" then
            arguments[name] = settings[name] or false
        end
    end
    return arguments
end

--- Raises unless `got` has all that `want` has.
local function expect_within(got, want, label)
    if type(want) == "table" then
        assert.is_table(got, label)
        for key, value in pairs(want) do
            expect_within(got[key], value, label .. "." .. key)
        end
    else
        assert.equal(want, got, label)
    end
end

local function expect_run(path, made_with)
    local run = vea.load_run(path)
    assert.same(made_with and switched_on(made_with), run.options and switched_on(run.options) or false)
    assert.is_nil(vea.replay(path, { device = "cpu" }).divergence)
    assert.is_number(run:error_budget().total.rel_l1)
    return run
end

for _, release in ipairs(options.names(MADE_WITH)) do
    local folder = ROOT .. release .. "/"

    describe("a file of release " .. release .. " opens whole:", function()
        for name, made_with in pairs(MADE_WITH[release]) do
            it("the run " .. name .. ", which replays, and is saved with nothing lost", function()
                local path, copy = folder .. name .. "-run.safetensors", scratch.file "copy.safetensors"
                expect_run(path, made_with):save(copy)
                expect_run(copy, made_with)
                local before, old = vea.load(path)
                local after, new = vea.load(copy)
                for tensor_name, tensor in pairs(before) do
                    bits.expect_same(after[tensor_name], tensor, tensor_name)
                end
                old.run, new.run = json.decode(old.run), json.decode(new.run)
                if old.run.registered then -- a recipe may be spelled anew, and the replay has checked it
                    old.run.registered.definition, old.run.arithmetic = nil, nil
                end
                expect_within(new, old, "metadata")
            end)
        end

        for _, name in ipairs { "sweep.jsonl", "sweep.json" } do
            it(name, function()
                local rows = vea.load_results(folder .. name)
                assert.equal(4, #rows)
                local measured = { half = 1.125, limit = math.huge, where = { 1, 2 } }
                assert.same(options.merge(measured, { kind = "sink", v_range = 2.25 }), rows[4])
                assert.matches("a failure", rows[3].failure)
            end)
        end

        it("a sweep, which resumes at its failed point", function()
            local ran = {}
            vea.sweep {
                axes = { { kind = { "normal", "sink" } }, { v_range = { 1, 2.25 } } },
                settings = { seed = 3 },
                results = scratch.file("sweep.jsonl", files.read(folder .. "sweep.jsonl")),
                run = function(point)
                    table.insert(ran, point)
                end,
            }
            assert.same({ { kind = "sink", v_range = 1 } }, ran)
        end)

        it("a report's JSON, whose fields and errors today's report has with the same options", function()
            local path = scratch.file("report.json", files.read(folder .. "report.json"))
            local old, given = read_json(path), as_arguments(HOPPER)
            given.device, given.worst_heads = "cpu", 1
            vea.report(folder .. "recording.safetensors", given):save(path)
            local new = read_json(path)
            for name, value in pairs(old) do
                assert.equal(type(value), type(new[name]), name)
            end
            for place, head in ipairs(old.layers[1].heads) do
                assert.near(head.rel_l1, new.layers[1].heads[place].rel_l1, 1e-12)
            end
            assert.same({ #old.layers, old.safe, old.skip }, { #new.layers, new.safe, new.skip })
        end)
    end)
end

describe("an old run's options", function()
    for _, name in ipairs { "hopper", "hopper_large_logits", "hopper_qk16", "hopper_qk16_two_passes" } do
        it("make its bits again from its floats, whatever today's defaults: " .. name, function()
            local run = vea.load_run(("%s0.2/%s-run.safetensors"):format(ROOT, name))
            local given = options.merge(run.options, { variant = run.variant, splits = run.splits })
            given.device = "cpu"
            bits.expect_same(vea.attention(run.problem, given).out, run.out, name)
        end)
    end

    it("stay off when a switch becomes a default", function()
        local changed = options.merge(variants.find("hopper"))
        changed.defaults = options.merge(changed.defaults, { rotate = true })
        local of_run = stub(variants, "of_run", changed)
        local ok, run = pcall(vea.load_run, ROOT .. "0.2/hopper-run.safetensors")
        of_run:revert()
        assert.same({ true, false }, { ok, run.options.rotate })
    end)
end)

describe("a new file names every option:", function()
    local problem = vea.generate { heads = 1, q_len = 16, kv_len = 16, head_dim = 16 }
    local function expect_all(stored)
        for name in pairs(quantizer.schema) do
            assert.is_true(stored[name] ~= nil or name == "q_granularity", name) -- which follows granularity
        end
    end

    it("a saved run", function()
        local path = scratch.file "run.safetensors"
        vea.attention(problem, { device = "cpu", splits = 1 }):save(path)
        local record = json.decode(select(2, vea.load(path)).run)
        expect_all(record.quantized.options)
        assert.same({ 1, "bf16" }, { record.splits, record.out_dtype })
    end)

    it("a plan", function()
        local path = scratch.file "plan.json"
        vea.report({ { name = "layers.0", problem = problem } }, { device = "cpu" }):save_plan(path)
        expect_all(read_json(path).layers[1].options)
    end)
end)

describe("a recording opens whole:", function()
    it("of release 0.1", function()
        local calls, flagged = vea.load_problems(ROOT .. "0.1/recording.safetensors")
        local causal, padded = calls[1].problem, calls[2].problem
        assert.same({ 2, "top_left", 0.25 }, { #calls, causal.causal, causal.scale })
        assert.same({ false, 0.125, { 24, 17 } }, { padded.causal, padded.scale, padded.kv_lens:totable() })
        assert.same({ 1, "layers.2" }, { #flagged, flagged[1].name })
    end)

    it("of release 0.2, with a mask that two layers share and a bias", function()
        local path = ROOT .. "0.2/recording.safetensors"
        local calls, flagged = vea.load_problems(path)
        local stored, metadata = vea.load(path)
        assert.same({ "2", "bias,mask,shared" }, { metadata.version, metadata.requires })
        assert.same({ 4, "top_left", 0.5 }, { #calls, calls[1].problem.causal, calls[3].problem.scale })
        bits.expect_same(calls[3].problem.mask, stored["layers.1.mask"]:to("u8"), "the mask")
        bits.expect_same(calls[4].problem.bias, stored["layers.3.bias"], "the bias")
        assert.same({ 1, "layers.4" }, { #flagged, flagged[1].name })
    end)
end)
