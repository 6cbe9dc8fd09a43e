local bare = require "tests.support.bare"
local files = require "vea.base.files"
local needs = require "tests.support.needs"
local program = require "tests.support.program"
local scratch = require "tests.support.scratch"
local support = require "tests.recipes.support"
local vea = require "vea"

local function experiment(name, ...)
    local folder = scratch.folder()
    local result = program.run({ "experiments/" .. name .. ".lua", ... }, { folder = folder })
    assert.equal(0, result.status, result.stderr .. result.stdout)
    return result.stdout, folder
end

describe("the ready recipes", function()
    teardown(support.forget_recipes)

    it("of vea's own variants are within 5% of their models' error, on each real sample", function()
        for _, sample in ipairs { "smollm2-135m", "pythia-160m" } do
            local sums = {}
            for _, layer in ipairs(vea.load_problems("experiments/data/" .. sample .. ".safetensors")) do
                local truth = layer.problem:exact({ device = "cpu" }).out
                for _, name in ipairs { "pipelined", "hopper", "hopper_qk16" } do
                    for _, variant in ipairs { name, vea.recipes[name] } do
                        local given = { variant = variant, device = "cpu" }
                        local out =
                            vea.attention(layer.problem, variant == name and bare.options(given) or given).out
                        for head = 0, layer.problem.sizes.heads - 1 do
                            sums[variant] = (sums[variant] or 0)
                                + vea.compare(out[0][head], truth[0][head]).rel_l1
                        end
                    end
                end
            end
            for _, name in ipairs { "pipelined", "hopper", "hopper_qk16" } do
                assert.near(1, sums[vea.recipes[name]] / sums[name], 0.05, name .. " on " .. sample)
            end
        end
    end)

    it("give FlashAttention-3's published errors within 30%", function()
        needs.plain_build()
        local printed = experiment("fa3_errors", "--rows", "2048", "--heads", "1", "--plot", "a.svg")
        assert.matches("4 of 4 are within 30%%", printed)
    end)

    it("of kernels are all in the chart of error against bits, and keep SageAttention's orders", function()
        local sample = require("vea.base.paths").absolute("experiments/data/smollm2-135m.safetensors")
        local printed, folder =
            experiment("compare_recipes", "--input", sample, "--only", "layers.14", "--plot", "a.svg")
        assert.equal(3, select(2, printed:gsub("\n  holds on ", "")))
        for name, variant in pairs(vea.recipes) do
            if vea.describe_recipe(variant).fields.q then
                assert.matches("\n" .. name .. " ", printed)
                assert.matches("[> ]" .. name .. "[,<]", files.read(folder .. "/a.svg"))
            end
        end
    end)

    it("are searched for the cheapest that meets a bound", function()
        local bits = {}
        for index, bound in ipairs { "0.05", "0.2" } do
            local printed = experiment("cheapest_recipe", "--only", "layers.14", "--bound", bound)
            local found, worst = printed:match("^([%d.]+) bits, and ([%d.]+) in the worst of 9 heads")
            assert.is_true(tonumber(worst) <= tonumber(bound))
            bits[index] = tonumber(found)
        end
        assert.is_true(bits[2] < bits[1])
        assert.equal(1, program.run({ "experiments/cheapest_recipe.lua", "--bound", "1e-9" }).status)
    end)

    it("are timed beside the same arithmetic in PyTorch, whose output they match", function()
        needs.python("torch", "safetensors")
        local script = require("vea.base.paths").absolute("benchmarks/recipes.lua")
        local words = { script, "--length", "256", "--heads", "1", "--repeats", "1" }
        local result = program.run(words, { folder = scratch.folder() })
        assert.matches("fp4 differs from PyTorch by ", result.stdout .. result.stderr)
    end)
end)
