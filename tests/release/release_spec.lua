local bits = require "tests.support.bits"
local files = require "vea.base.files"
local json = require "vea.base.json"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local FOLDER = "tests/release/files/"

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

describe("a file of the release opens whole:", function()
    for _, variant in ipairs { "hopper", "pipelined" } do
        it("a run of " .. variant .. ", which replays and is saved as it was", function()
            local path, copy = FOLDER .. variant .. "-run.safetensors", scratch.file "copy.safetensors"
            local run = vea.load_run(path):save(copy)
            assert.equal(variant == "hopper", run.problem ~= nil)
            assert.is_nil(vea.replay(path, { device = "cpu" }).divergence)
            assert.is_true(run:error_budget().total.rel_l1 < 0.06)
            local before, old = vea.load(path)
            local after, new = vea.load(copy)
            for name, tensor in pairs(before) do
                bits.expect_same(after[name], tensor, name)
            end
            old.run, new.run = json.decode(old.run), json.decode(new.run)
            expect_within(new, old, "metadata")
        end)
    end

    for _, name in ipairs { "sweep.jsonl", "sweep.json" } do
        it(name, function()
            local rows = vea.load_results(FOLDER .. name)
            assert.equal(4, #rows)
            local last = { kind = "sink", v_range = 2.25, half = 1.125, limit = math.huge, where = { 1, 2 } }
            assert.same(last, rows[4])
            assert.matches("a failure", rows[3].failure)
        end)
    end

    it("a sweep, which resumes at its failed point", function()
        local ran = {}
        vea.sweep {
            axes = { { kind = { "normal", "sink" } }, { v_range = { 1, 2.25 } } },
            settings = { seed = 3 },
            results = scratch.file("sweep.jsonl", files.read(FOLDER .. "sweep.jsonl")),
            run = function(point)
                table.insert(ran, point)
            end,
        }
        assert.same({ { kind = "sink", v_range = 1 } }, ran)
    end)

    it("a recording", function()
        local calls, flagged = vea.load_problems(FOLDER .. "recording.safetensors")
        local causal, padded = calls[1].problem, calls[2].problem
        assert.same({ 2, "top_left", 0.25 }, { #calls, causal.causal, causal.scale })
        assert.same({ false, 0.125, { 24, 17 } }, { padded.causal, padded.scale, padded.kv_lens:totable() })
        assert.same({ 1, "layers.2" }, { #flagged, flagged[1].name })
    end)

    it("a report's JSON, whose fields and errors today's report has", function()
        local path = scratch.file "report.json"
        vea.report(FOLDER .. "recording.safetensors", { device = "cpu" }):save(path)
        local old, new = json.decode(files.read(FOLDER .. "report.json")), json.decode(files.read(path))
        for name, value in pairs(old) do
            assert.equal(type(value), type(new[name]), name)
        end
        for index, layer in ipairs(old.layers) do
            for place, head in ipairs(layer.heads) do
                assert.near(head.rel_l1, new.layers[index].heads[place].rel_l1, 1e-12)
            end
        end
        assert.same({ 2, old.safe, old.skip }, { #old.layers, new.safe, new.skip })
    end)
end)
