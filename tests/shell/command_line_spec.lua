local program = require "tests.support.program"
local resources = require "vea.base.resources"
local scratch = require "tests.support.scratch"

local function fails(status, message, words, settings)
    local result = program.run(words, settings)
    assert.equal(status, result.status, result.stderr)
    assert.matches(message, result.stderr, 1, true)
    assert.matches("^vea: [^\n]*\n$", result.stderr)
end

describe("the command line", function()
    it("runs a script with its arguments", function()
        local script = scratch.file("a b.lua", "#!/usr/bin/env vea\nprint(arg[0], #arg, ...)")
        assert.equal(script .. "\t2\t-e\tx y\n", program.run({ script, "-e", "x y" }).stdout)
    end)

    it("runs strings in order, with vea as a global", function()
        assert.equal("2\n", program.run({ "-e", "x = vea.zeros {2}", "-e", "print(x.shape[1])" }).stdout)
    end)

    it("runs the standard input as a script, which an error ends", function()
        fails(1, "stdin:2: no", { "-" }, { input = "\nerror('no')\nprint('on')" })
    end)

    it("runs a script with a BOM and CRLF, and names UTF-16", function()
        local marked = scratch.file("a.lua", "\239\187\191#!/usr/bin/env vea\r\nprint(1)\r\n")
        assert.equal("1\n", program.run({ marked }).stdout)
        local wide = scratch.file("a.lua", "\255\254{\0")
        assert.matches("is UTF-16 text", program.run({ wide }).stderr, 1, true)
        assert.matches("is UTF-16 text", program.run({ "merge", wide }).stderr, 1, true)
        for _, words in ipairs { { "-" }, {} } do
            assert.equal("1\n", program.run(words, { input = "\239\187\191\r\n\r\nprint(1)\r\n" }).stdout)
            assert.matches("input is UTF%-16", program.run(words, { input = "\255\254{\0" }).stderr)
        end
    end)

    it("passes on a script's exit status", function()
        assert.equal(7, program.lua("os.exit(7)").status)
    end)

    it("reports an error in one line, at the user's line", function()
        local script =
            scratch.file("mistake.lua", 'local vea = require "vea"\n\nvea.randn({2}, { sead = 1 })\n')
        fails(1, 'mistake.lua:3: vea.randn: unknown option "sead"; did you mean "seed"?', { script })
        fails(1, "(command line):2: bare", { "-e", "\nerror('bare', 0)" })
        fails(1, "(command line):1: an error was raised with a table", { "-e", "error {}" })
        fails(1, "(command line):1: unexpected symbol", { "-e", "x = = 1" })
        fails(1, "stack overflow", { "-e", "local function f() return 1 + f() end f()" })
        fails(1, "missing.lua: No such file", { "missing.lua" })
        fails(1, "Is a directory", { scratch.folder() })
    end)

    it("adds the stack on request", function()
        local result = program.lua("error('deep')", { env = { VEA_TRACEBACK = "1" } })
        assert.matches("deep\nstack traceback:", result.stderr)
    end)

    it("exits with 2 on wrong usage", function()
        fails(2, 'unknown flag "--frobnicate"', { "--frobnicate" })
        fails(2, "-e needs the code", { "-e" })
        fails(2, 'did you mean "merge"?', { "mrege" })
        fails(2, "missing argument 'parts' (see vea merge --help)", { "merge" })
        fails(2, "did you mean '--output'?", { "merge", "--outpt", "x" })
    end)

    it("lists every command, and each explains itself", function()
        local usage = program.run({ "--help" }).stdout
        for _, module in ipairs(resources.modules("vea.commands.")) do
            local name = module:match("[^.]*$")
            assert.matches("\n  " .. name .. " +%a", usage)
            local result = program.run { name, "--help" }
            assert.equal(0, result.status, name)
            assert.matches("Usage", result.stdout)
        end
    end)

    it("names its version and commit", function()
        assert.matches("^vea %d+%.%d+%.%d+ %(commit %S+%)\n$", program.run({ "--version" }).stdout)
    end)
end)

describe("the common flags", function()
    local flags = require "vea.shell.flags"
    local function causal(...)
        return flags.parser("", { "input" }):parse({ ... }).causal
    end

    it("take --causal with or without an alignment", function()
        assert.is_nil(causal())
        assert.is_true(causal("--causal", "--layout", "bnhd"))
        assert.equal("bottom_right", causal("--causal", "bottom_right"))
        assert.is_false(causal("--causal=false"))
        assert.error_matches(function()
            causal("--causal", "left")
        end, "top_left, bottom_right or false, not 'left'")
    end)

    it("refuse to describe an input that is not given", function()
        assert.error_matches(function()
            flags.problems { causal = true }
        end, "causal describes the file of %-%-input")
    end)
end)
