local files = require "vea.base.files"
local json = require "vea.base.json"
local needs = require "tests.support.needs"
local options = require "vea.base.options"
local process = require "vea.base.process"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local recordings = require "tests.report.recordings"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local layer, CPU = recordings.layer, { device = "cpu" }

local function report_of(source, given)
    return vea.report(source, options.merge(CPU, { worst_heads = 1 }, given or {}))
end

local function setting_named(report, name)
    for _, setting in ipairs(report.settings) do
        if setting.name == name then
            return setting
        end
    end
end

describe("vea.report", function()
    it("gives each head the error that vea.compare gives it, in both layouts", function()
        for _, layout in ipairs { "bhnd", "bnhd" } do
            local problem = layer { batch = 2, layout = layout, kind = "outliers", kv_lens = { 96, 50 } }
            local found = report_of({ { name = "a", problem = problem } }, { bound = 1 }).layers[1]
            local out, truth = vea.attention(problem, CPU).out, problem:exact().out
            assert.near(vea.compare(out, truth).rel_l1, found.rel_l1, 1e-12)
            assert.equal(8, #found.heads)
            for _, head in ipairs(found.heads) do
                local function part(tensor)
                    return tensor:select(0, head.batch):select(layout == "bhnd" and 0 or 1, head.head)
                end
                assert.near(vea.compare(part(out), part(truth)).rel_l1, head.rel_l1, 1e-12)
                assert.is_true(head.rel_l1 <= found.worst.rel_l1)
            end
        end
    end)

    it("calls healthy layers safe", function()
        local report =
            report_of(recordings.save { ["layers.0"] = layer(), ["layers.1"] = layer { seed = 1 } })
        assert.same({ true, {}, {} }, { report.safe, report.skip, report.layers[2].findings })
        assert.equal(report.settings[1], report.best)
        assert.matches('^Safe in all 2 .*CPU model.*swap%("hopper"%):$', tostring(report))
    end)

    it("finds the one bad head, with its stage and its finding", function()
        local report = report_of(recordings.with_coarse_head(), recordings.bare)
        local worst = report.worst_heads[1]
        assert.same({ false, { "layers.10" }, { "layers.10" } }, { report.safe, report.unsafe, report.skip })
        assert.same({ "layers.10", 2, "coarse_scores" }, { worst.layer, worst.head, worst.findings[1].code })
        assert.matches("^[qk]$", worst.budget.largest)
        assert.near(worst.rel_l1, worst.budget.total.rel_l1, 1e-12)
        assert.matches(
            "^hopper;.*balance = true, guard = false;.*hopper_qk16",
            table.concat(report.layers[3].met_by, ";")
        )
        assert.equal("hopper", report.best.name)
        local line = 'swap("hopper", skip=["layers.10"], quantizer=vea_torch.Quantizer(guard=False)):'
        assert.matches(line, tostring(report), 1, true)
    end)

    it("calls that head safe with the guard, and says what precision it took", function()
        local report = report_of(recordings.with_coarse_head())
        assert.same(
            { true, 1, 0.5 },
            { report.safe, report.layers[1].precision.int8, report.layers[3].precision.int8 }
        )
        assert.matches("Precision: 83.3% INT8", tostring(report), 1, true)
        assert.matches("Precision: 83.3% INT8", files.read(recordings.page_of(report)), 1, true)
    end)

    it("holds to the bound exactly", function()
        local source = { { name = "a", problem = layer() } }
        local worst = report_of(source).worst_heads[1].rel_l1
        assert.is_true(report_of(source, { bound = worst }).safe)
        assert.is_false(report_of(source, { bound = worst * (1 - 1e-9) }).safe)
    end)

    it("names the settings that meet the bound, and they do", function()
        local problem = layer()
        problem = problem:with { k = problem.k + 300 }
        local report = report_of({ { name = "a", problem = problem } }, { smooth_k = false, guard = false })
        assert.same({ "a" }, report.unsafe)
        assert.equal("k_bias", report.layers[1].findings[1].code)
        assert.same({ {}, "hopper" }, { report.best.unsafe, report.best.name })
        for _, setting in ipairs(report.settings) do
            local run =
                vea.attention(problem, options.merge(setting.options, CPU, { variant = setting.variant }))
            assert.near(run:error_budget().worst_head.total.rel_l1, setting.worst, 1e-12)
            local is_bare = setting.options.smooth_k == false and setting.options.guard == false
            assert.equal(is_bare, #setting.unsafe == 1, setting.name)
        end
    end)

    it("takes a result that is not finite for unsafe, and an exact zero for safe", function()
        local problem = layer()
        local source = {
            { name = "zero", problem = problem:with { v = problem.v * 0 } },
            { name = "uniform", problem = problem:with { q = problem.q * 0, v = problem.v * 0 + 1 } },
        }
        local report = report_of(source, { variant = "pipelined", v_range = 8 })
        assert.same({ { "uniform" }, 0 }, { report.unsafe, report.layers[1].rel_l1 })
        assert.equal("pipelined", report.best.name)
        assert.equal("fp16_overflow", report.worst_heads[1].findings[1].code)
        assert.matches("uniform, head 0 +non%-finite +accumulate +fp16_overflow", tostring(report))
        assert.matches("non-finite", files.read(recordings.page_of(report)), 1, true)
    end)

    it("gives every layer over the bound a place among the worst heads", function()
        local source = {}
        for index, factor in ipairs { 1000, 1, 60 } do
            local problem = layer { seed = index }
            source[index] = { name = "n" .. index, problem = problem:with { k = problem.k + factor } }
        end
        local heads = report_of(source, { smooth_k = false, guard = false, worst_heads = 3 }).worst_heads
        assert.same({ 3, "n1", "n1", "n3" }, { #heads, heads[1].layer, heads[2].layer, heads[3].layer })
    end)

    it("pools the steps of a layer, and can keep to the last rows", function()
        local first, step = layer(), layer { q_len = 1, seed = 5, kind = "peaked" }
        local path = recordings.save { ["layers.3"] = first, ["layers.3.step.1"] = step }
        local report, difference, size = report_of(path, { last_rows = 8 }), 0, 0
        for problem, from in pairs { [first] = 56, [step] = 0 } do
            local truth = problem:exact().out:slice(2, from)
            difference = difference + (vea.attention(problem, CPU).out:slice(2, from) - truth):abs():sum()
            size = size + truth:abs():sum()
        end
        assert.same({ 1, "layers.3" }, { #report.layers, report.layers[1].name })
        assert.near(difference / size, report.layers[1].rel_l1, 1e-12)
        assert.matches("last 8 rows", tostring(report))
    end)

    it("never calls a model safe that it could judge only in part", function()
        local broken = layer()
        broken.v:set(0, 1, 2, 3, 0 / 0)
        local layers = { ["layers.0"] = layer(), ["layers.1"] = broken, ["layers.2"] = layer() }
        local report = report_of(recordings.save(layers, { ["layers.2.unsupported"] = "a sliding window" }))
        assert.same({ false, {}, { "layers.2", "layers.1" } }, { report.safe, report.unsafe, report.skip })
        assert.matches("2 more could not be judged.*sliding window.*layers.1: .*[Nn]a[Nn]", tostring(report))
        assert.matches("a sliding window", files.read(recordings.page_of(report)), 1, true)
        raises("no layer can be judged", report_of, { { name = "a", problem = broken } })
    end)

    it("leaves out the variants that cannot take the head size", function()
        local report = report_of { { name = "a", problem = layer { head_dim = 160 } } }
        assert.is_true(report.safe)
        assert.is_nil(setting_named(report, "pipelined"))
    end)

    it("refuses wrong arguments", function()
        raises('did you mean "bound"', report_of, "x.npz", { bounds = 1 })
        raises("a list of { name", report_of, layer())
        raises("describes a file", report_of, { { name = "a", problem = layer() } }, { causal = true })
        raises("unknown variant", report_of, "x.npz", { variant = "hoper" })
    end)

    it("gives the figures of the CPU model on a GPU #gpu", function()
        needs.gpu("hopper")
        local path = recordings.with_coarse_head()
        local on_gpu, on_cpu = vea.report(path, { device = "cuda" }), report_of(path)
        assert.matches(on_gpu.gpu.name, tostring(on_gpu), 1, true)
        for index, setting in ipairs(on_cpu.settings) do
            assert.near(setting.worst, setting_named(on_gpu, setting.name).worst, 1e-9, index)
        end
    end)
end)

describe("vea report", function()
    it("prints the summary and writes each file; --check sets the status", function()
        local path, folder = recordings.with_coarse_head(), scratch.folder()
        local result = program.run(
            { "report", path, "--no-guard", "-o", "r.html", "-o", "r.json", "-o", "r.csv" },
            { folder = folder }
        )
        assert.equal(0, result.status, result.stderr)
        assert.matches("^Not safe in 1 of 3 layers.*layers.10, head 2", result.stdout)
        local figures = json.decode(files.read(folder .. "/r.json"))
        assert.same({ "vea-report", 1, { "layers.10" } }, { figures.format, figures.version, figures.skip })
        assert.equal(figures.worst_heads[1].rel_l1, figures.layers[3].heads[3].rel_l1)
        assert.matches(
            "\nlayers.10,0,2,[%d.]+,false\nlayers.10,0,3,[%d.]+,true\n$",
            files.read(folder .. "/r.csv")
        )
        assert.equal(1, program.run({ "report", path, "--no-guard", "--check" }).status)
        assert.equal(0, program.run({ "report", path, "--check" }).status)
    end)

    it("passes its flags on", function()
        local flags = "--variant pipelined --smooth-v --no-smooth-k --v-range 2 --q-clip 1.5 --bound 0.5"
        local result = program.shell(('"$VEA" report %s %s'):format(recordings.save { a = layer() }, flags))
        local quantizer = "Quantizer(q_clip=1.5, smooth_k=False, smooth_v=True, v_range=2)"
        assert.matches(
            ('swap("pipelined", quantizer=vea_torch.%s)'):format(quantizer),
            result.stdout,
            1,
            true
        )
        assert.matches("The bound is 50%.", result.stdout, 1, true)
    end)

    it("takes --one-pass and --no-one-pass", function()
        local path = recordings.save { a = layer() }
        for flag, one_pass in pairs { ["--one-pass"] = true, ["--no-one-pass"] = false } do
            local want = tostring(vea.report(path, { one_pass = one_pass, device = "cpu" }))
            assert.matches(want, program.run({ "report", path, flag, "--device", "cpu" }).stdout, 1, true)
        end
    end)

    it("refuses wrong usage and wrong files before any work", function()
        local path = recordings.save { a = layer() }
        for _, case in ipairs {
            { 2, "give one recording" },
            { 2, "--bound", path, "--bound", "tight" },
            { 2, "--bound must be", path, "--bound", "0" },
            { 1, "missing.npz", "missing.npz" },
            { 1, ".html, .json or .csv", path, "-o", "report.pdf" },
            { 1, "no folder", path, "-o", scratch.folder() .. "/not/here.html" },
        } do
            local result = program.run { "report", unpack(case, 3) }
            assert.same({ case[1], "" }, { result.status, result.stdout }, case[2])
            assert.matches(case[2], result.stderr, 1, true)
        end
    end)

    it("prints a line that PyTorch runs, and that leaves the unsafe layer alone", function()
        needs.plain_build()
        needs.python("torch")
        local line = tostring(report_of(recordings.with_coarse_head(), { guard = false })):match("[^\n]*$")
        local script = ([[
import torch, vea_torch
x = torch.randn(1, 1, 8, 16)
%s as report:
    for _ in range(12):
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
print(report.to_vea, report.to_pytorch)]]):format(line:match("with .*%)"))
        local result = process.run({ "python3", "-W", "error::UserWarning", "-c", script }, {
            env = { PYTHONPATH = "python:" .. (os.getenv("PYTHONPATH") or "") },
        })
        assert.equal("11 1\n", result.stdout, result.stderr)
    end)
end)
