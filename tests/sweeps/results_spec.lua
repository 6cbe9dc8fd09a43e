local files = require "vea.base.files"
local json = require "vea.base.json"
local needs = require "tests.support.needs"
local process = require "vea.base.process"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local function sample()
    local errors = { flat = { 0.5, 0 / 0, 0.1 }, ["=1+1"] = { 0.1 + 0.2, -math.huge, 0.1 } }
    return vea.sweep {
        axes = { { kind = { "flat", "=1+1" } }, { step = { 1, 2, 3 } } },
        run = function(point)
            return { error = errors[point.kind][point.step] }
        end,
    }
end

local function saved(results, name)
    local path = scratch.file(name)
    results:save(path)
    return path
end

describe("a sweep's results", function()
    it("load the same with a BOM, CRLF and blank lines", function()
        for _, name in ipairs { "a.jsonl", "a.json" } do
            local clean = saved(sample(), name)
            local edited = "\239\187\191\r\n" .. files.read(clean):gsub("\n", "\r\n  \r\n")
            assert.equal(vea.load_results(clean):text(), vea.load_results(scratch.file(name, edited)):text())
            local joined = program.run { "merge", scratch.file(name, edited .. edited) }
            assert.equal(sample():text() .. "\n", joined.stdout, joined.stderr)
        end
    end)

    it("name the place where an edit broke their JSON", function()
        local edited = files.read(saved(sample(), "a.json")):gsub("\n%]}", ",\n]}")
        raises("it is not JSON (unexpected token near ']'", vea.load_results, scratch.file("a.json", edited))
    end)

    it("that `cat` joined are named as such, and merged", function()
        local flat, other = sample():filter { kind = "flat" }, sample():filter { kind = "=1+1" }
        local killed = files.read(saved(other, "a.jsonl")) .. '{"error":0.'
        local path = scratch.file("all.jsonl", killed .. files.read(saved(flat, "b.json")))
        raises("as `cat` joins them", vea.load_results, path)
        assert.equal(sample():text() .. "\n", program.run({ "merge", path }).stdout)
    end)

    it("take no header for a row, and no two rows for a header", function()
        local header =
            '"axes":[],"columns":[],"format":"vea-sweep","points":[[]],"settings":{},"version":1}\n'
        local joined = scratch.file("joined.jsonl", '{"a":1,' .. header .. "{" .. header)
        raises("row 1 is the header of another sweep", vea.load_results, joined)
        local single = scratch.file("single.jsonl", "{" .. header .. '{"axes":[1]}\n{"format":"vea-sweep"}\n')
        assert.equal(2, #vea.load_results(single))
    end)

    it("never replace the file of a sweep that is running", function()
        local path, merged = scratch.file "t.jsonl", nil
        vea.sweep {
            axes = { x = { 1, 2, 3 } },
            results = path,
            run = function(point)
                merged = point.x == 2 and program.run { "merge", path, "-o", path } or merged
            end,
        }
        assert.equal(1, merged.status)
        assert.matches("a sweep is still writing", merged.stderr)
        assert.equal(3, #vea.load_results(path))
    end)

    it("print as a table", function()
        assert.equal(
            "kind  step  error\nflat     1    0.5\n=1+1     1    0.3",
            tostring(sample():filter { step = 1 })
        )
        assert.equal("step\n   2\n   2", sample():filter({ step = 2 }):select({ "step" }):text())
    end)

    it("filter by values, lists of values or a function", function()
        assert.same({ 0.5, 0.1 }, sample():filter({ kind = "flat", step = { 1, 3 } }):column("error"))
        assert.same(
            { 1, 1 },
            sample()
                :filter(function(row)
                    return row.error > 0.2
                end)
                :column("step")
        )
        raises('no column "knid"; did you mean "kind"?', sample().filter, sample(), { knid = "flat" })
    end)

    it("sort stably, with NaN as the largest", function()
        local sorted = sample():sort("error")
        assert.same({ 2, 3, 3, 1, 1, 2 }, sorted:column("step"))
        assert.same({ "=1+1", "flat", "=1+1", "=1+1", "flat", "flat" }, sorted:column("kind"))
        assert.same({ 2, 1, 1, 3, 3, 2 }, sample():sort("error", { descending = true }):column("step"))
        assert.same({ 2, 3, 1, 3, 1, 2 }, sample():sort({ "kind", "error" }):column("step"))
    end)

    it("pivot, and refuse to hide one row behind another", function()
        local results = sample()
        local table = results:pivot { rows = "kind", columns = "step", value = "error" }
        assert.equal("kind    1     2    3\nflat  0.5   nan  0.1\n=1+1  0.3  -inf  0.1", table)
        local narrow = results:pivot { rows = "kind", columns = "step", value = "error", width = 15 }
        assert.equal(
            "kind    1     2\nflat  0.5   nan\n=1+1  0.3  -inf\n\nkind    3\nflat  0.1\n=1+1  0.1",
            narrow
        )
        raises("several rows have", results.pivot, results, { rows = {}, columns = "step", value = "error" })
    end)

    it("plot a line for each value of the other axes", function()
        local text = sample():plot():text()
        assert.matches("● flat   ■ =1+1   × not finite", text, 1, true)
        assert.matches("^ +error\n.*\n +step\n", text)
    end)

    it("plot a measured column along the axis that it changes with", function()
        local function measure(point)
            return { bits = point.format ~= "c" and point.format:byte() or nil, error = 1 }
        end
        local formats = { format = { "b", "a", "c", "d" } }
        assert.not_matches(
            "■",
            vea.sweep({ axes = formats, run = measure }):plot({ x = "bits", y = "error" }):text()
        )
        local results = vea.sweep { axes = { formats, { kind = { "one", "two" } } }, run = measure }
        assert.matches("● one   ■ two$", results:plot({ x = "bits", y = "error" }):text())
    end)

    it("save as CSV in full precision, where a formula stays text", function()
        assert.equal(
            "kind,step,error\n'=1+1,1,0.30000000000000004\n'=1+1,2,-inf\n'=1+1,3,0.1\n",
            files.read(saved(sample():filter { kind = "=1+1" }, "a.CSV"))
        )
        local odd = vea.sweep { axes = { ["@name"] = { 'a,"b"\n', " +1", "-x" } }, run = function() end }
        assert.equal('\'@name\n"a,""b""\n"\n\' +1\n\'-x\n', files.read(saved(odd, "b.csv")))
    end)

    it("come back the same from JSON and JSON Lines", function()
        local csv = files.read(saved(sample(), "a.csv"))
        for _, name in ipairs { "a.json", "a.jsonl" } do
            assert.equal(csv, files.read(saved(vea.load_results(saved(sample(), name)), "b.csv")))
        end
    end)

    it("are strict JSON to another reader", function()
        needs.python("json")
        local reader = [[
import json, sys
def strict(text): return json.loads(text, parse_constant=lambda name: sys.exit(name))
document, lines = strict(open(sys.argv[1]).read()), [strict(line) for line in open(sys.argv[2])]
assert document["rows"] == lines[1:]
print(lines[0]["format"], lines[0]["version"], len(lines), lines[4]["error"], lines[2]["error"])]]
        local result =
            process.run { "python3", "-c", reader, saved(sample(), "a.json"), saved(sample(), "a.jsonl") }
        assert.equal("vea-sweep 1 7 0.30000000000000004 None\n", result.stdout .. result.stderr)
    end)

    it("refuse a newer or damaged file", function()
        local text = files.read(saved(sample(), "a.jsonl"))
        for message, change in pairs {
            ["has version 2 of the sweep format"] = { '"version":1', '"version":2' },
            ["its header does not describe"] = { '"axes":%[', '"axes":[1,' },
            ["its rows are not an array"] = { '"version":1', '"rows":null,"version":1' },
            ["rows are not an array"] = { '"version":1', '"rows":{"step":1},"version":1' },
            ["its row 1 is not"] = { '"error":0.5', '"error":' },
            ["its row 2 is not"] = { '"nan"', '"nun"' },
            ["its row 3 is not"] = { '"step":3', '"step":4' },
            ["its row 4 is not"] = { '"error":0.30+4', '"failure":false' },
            ["does not hold a sweep's results"] = { "^.*$", ("["):rep(1e5) },
        } do
            raises(message, vea.load_results, scratch.file("b.jsonl", (text:gsub(unpack(change)))))
        end
    end)

    it("made to blow up are merged or refused within a second under a 1 GB cap", function()
        needs.plain_build()
        local function sweep_file(axis, row_of)
            local points, rows = {}, {}
            for index = 1, 20000 do
                points[index], rows[index] = { index }, row_of(index)
            end
            local header = { format = "vea-sweep", version = 1, axes = { axis }, columns = {} }
            header.settings, header.points, header.rows = json.object(), points, rows
            return scratch.file("bomb.json", json.encode(header))
        end
        local long, huge = ("a"):rep(1e5), scratch.file("huge.json", "{")
        assert.equal(0, program.shell("truncate -s 3G " .. huge).status)
        for path, message in pairs {
            ["/dev/zero"] = "does not hold a sweep's results",
            [huge] = "the limit for a sweep's results is 1000000000",
            [sweep_file(long, function() end)] = "20000 missing points",
            [sweep_file("x", function(x)
                return { x = x, ["y" .. x] = 1 }
            end)] = "20000 rows and 20001 columns would be over 99% blank",
            [sweep_file("x", function(x)
                return { x = x, failure = x == 1 and long or nil, y = x == 2 and long or "b" }
            end)] = "1 failed point",
        } do
            local result = program.shell('ulimit -v 1000000; ulimit -t 2; "$VEA" merge ' .. path)
            assert.matches(message, result.stderr, 1, true)
            assert.equal(1, result.status)
        end
    end)

    it("cannot drive the terminal through a name or a failure", function()
        local path = scratch.file("odd.jsonl")
        local function run(point)
            return { failure = point["\27x"] == 1 and "\27[2J" or nil }
        end
        local quiet = stub(require "vea.base.errors", "notice")
        vea.sweep { axes = { ["\27x"] = { 1, 2, 3 } }, run = run, results = path, shard = "0/2" }
        quiet:revert()
        local result = program.run { "merge", path }
        assert.matches("\\x1bx = 1: \\x1b[2J", result.stderr, 1, true)
        assert.is_nil((result.stdout .. result.stderr):find("\27"))
        local results = vea.load_results(path)
        raises("choose from \\x1bx", results.sort, results, "none of them")
    end)
end)
