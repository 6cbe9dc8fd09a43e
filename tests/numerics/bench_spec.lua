local needs = require "tests.support.needs"
local program = require "tests.support.program"

describe("benchmarks/cpu.lua", function()
    it("holds the models and exact to NumPy, and times them", function()
        needs.python("numpy")
        local words = { "benchmarks/cpu.lua", "--length", "200", "--heads", "2", "--repeats", "1" }
        local result = program.run(words)
        assert.equal(0, result.status, result.stderr)
        for _, name in ipairs { "NumPy [^\n]-", "pipelined", "hopper", "exact" } do
            assert.matches("\n" .. name .. " +2 +%d", result.stdout)
        end
        assert.matches("ten times the keys", result.stdout)
    end)
end)

describe("vea bench", function()
    local command = require "vea.commands.bench"
    local pattern = require "vea.attention.pattern"
    local SMALL = { "--batch", "1", "--heads", "2", "--length", "2048", "--head-dim", "64" }

    local function generated(...)
        local parser, words = require("vea.shell.flags").parser("", command.common_flags), { ... }
        command.configure(parser)
        for _, word in ipairs(SMALL) do
            table.insert(words, word)
        end
        return command.generated(parser:parse(words))
    end

    local function share(...)
        return pattern.seen_scores(generated(...)) / (2 * 2048 ^ 2)
    end

    it("generates the patterns that its flags name", function()
        assert.same({ 1, 0.5 }, { share(), share("--causal") })
        assert.same({ 0.25, 0.75 }, { share("--block-mask", "0.25"), share("--padding", "0.25") })
        assert.near(0.5, share("--window=-1,0"), 1e-3)
        local offsets = generated("--packed", "100,300").cu_seqlens_k:totable()
        for index = 2, #offsets - 1 do
            assert.near(200, offsets[index] - offsets[index - 1], 100)
        end
        local all = generated("--softcap", "30", "--sinks", "--bias", "--v-dim", "32")
        assert.same({ "bias", "sinks", "softcap", "v_dim" }, pattern.features(all))
    end)

    it("refuses a flag that --input would override, and a malformed pair", function()
        assert.matches(
            "%-%-heads describes the gen",
            program.run({ "bench", "--input", "x", "--heads", "2" }).stderr
        )
        assert.matches("two integers with a comma", program.run({ "bench", "--window", "9" }).stderr)
    end)

    it("times the variants that take a pattern and its options #gpu", function()
        needs.gpu("hopper")
        local words = { "bench", "--window", "300,0", "--sinks", "--out-dtype", "f16", "--seconds", "0.02" }
        local result = program.run(table.move(SMALL, 1, #SMALL, #words + 1, words))
        assert.equal(0, result.status, result.stderr)
        assert.matches("hopper +0%.0.*hopper_qk16 +0%.0", result.stdout)
        assert.is_nil(result.stdout:find("pipelined"))
    end)
end)
