local files = require "vea.base.files"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

describe("a resumed sweep", function()
    local folder
    before_each(function()
        folder = scratch.folder()
    end)
    local function shell(line)
        return program.shell(line, { folder = folder, env = { EXPERIMENTS = paths.experiments() } })
    end
    local function save_input(name, seed)
        local problem = vea.generate { heads = 16, q_len = 16, kv_len = 16, head_dim = 16, seed = seed }
        vea.save(folder .. "/" .. name, { q = problem.q, k = problem.k, v = problem.v })
    end
    local function resumes(line)
        assert.matches("resuming: ", shell(line).stderr)
    end
    local function refuses(line, cause)
        local before, result = files.read(folder .. "/r.jsonl"), shell(line)
        assert.matches(cause, result.stderr, 1, true)
        assert.same({ 1, before }, { result.status, files.read(folder .. "/r.jsonl") })
    end
    local function write_script(before, measurement)
        local source = 'local vea = require "vea"\n%s\n'
            .. "vea.sweep { axes = { x = { 1, 2 } }, run = function(point) return { y = %s } end }"
        files.write_atomic(folder .. "/s.lua", source:format(before, measurement))
    end

    it("notices other values in --input, but not another path to it or an ignored flag", function()
        local line = '"$VEA" "$EXPERIMENTS/sweep_scales.lua" --layout bhnd --results r.jsonl --input '
        save_input("in.safetensors", 1)
        shell(line .. "in.safetensors")
        resumes(line .. '"$PWD/in.safetensors" --bound 0.2 --device cpu --csv a.csv')
        save_input("in.safetensors", 2)
        refuses(line .. '"$PWD/in.safetensors"', "in.safetensors had other contents")
    end)

    it("notices any flag, with no care of the script's", function()
        local line = '"$VEA" "$EXPERIMENTS/sparsity.lua" --input in.npz --results r.jsonl --layout '
        save_input("in.npz", 1)
        shell(line .. "bhnd")
        resumes(line .. "bhnd")
        refuses(line .. "bnhd", 'its layout is "bhnd", not "bnhd"')
    end)

    it("notices the arguments of a script with no parser, and the files that they name", function()
        write_script("", "io.open(arg[1]):read() .. arg[2]")
        files.write_atomic(folder .. "/gain.json", '{"gain": 1}')
        shell('"$VEA" s.lua gain.json 5 --results r.jsonl')
        resumes('"$VEA" s.lua gain.json 5 --results=r.jsonl')
        refuses('"$VEA" s.lua gain.json 6 --results r.jsonl', "its arguments")
        files.write_atomic(folder .. "/gain.json", '{"gain": 2}')
        refuses('"$VEA" s.lua gain.json 5 --results r.jsonl', "gain.json had other contents")
    end)

    it("notices a file that only a point reads, and not one that a point writes for itself", function()
        local line = '"$VEA" s.lua --results r.jsonl'
        write_script(
            'local function through(t, x) vea.save("own.npy", t * x) return vea.load("own.npy"):sum() end',
            'through(vea.load("in.npz").q, point.x)'
        )
        save_input("in.npz", 1)
        shell(line)
        resumes(line)
        resumes(line)
        save_input("in.npz", 2)
        refuses(line, "its input in.npz has changed")
    end)

    it("notices a file that joins or leaves a folder of inputs", function()
        local line = '"$VEA" s.lua --results r.jsonl'
        write_script('for n in require("lfs").dir(".") do local _ = n:find("npy$") and vea.load(n) end', "1")
        vea.save(folder .. "/q.npy", vea.tensor { 1 })
        shell(line)
        vea.save(folder .. "/mask.npy", vea.tensor { 0 })
        refuses(line, "it was made without the input mask.npy")
        refuses("rm q.npy; " .. line, "q.npy has changed or is gone")
    end)

    it("goes by dates where an earlier vea recorded no checksums", function()
        write_script('vea.load("in.npz")', "1")
        save_input("in.npz", 1)
        local line = '"$VEA" s.lua --results r.jsonl'
        local forget = [[sed -i 's/"inputs":{[^}]*},//' r.jsonl; ]]
        resumes(line .. "; " .. forget .. line)
        shell(forget .. "touch -d 2001-01-01 r.jsonl")
        refuses(line, "its input in.npz is newer than it")
    end)

    it("is not merged with a shard that read other values", function()
        write_script('vea.load("in.npz")', "1")
        for shard = 0, 1 do
            save_input("in.npz", shard)
            shell(('"$VEA" s.lua --shard %d/2 --results %d.jsonl'):format(shard, shard))
        end
        assert.matches("in.npz had other contents", shell('"$VEA" merge 0.jsonl 1.jsonl').stderr)
    end)
end)

describe("a sweep whose code has changed", function()
    local SCRIPT = [[
        local vea, gain = require "vea", 10
        local results = vea.sweep {
            axes = { { x = { 1, 2, 3 } } },
            run = function(point)
                io.write(point.x)
                assert(point.x ~= 2, "a bug")
                return { y = gain * point.x + (point.x == 3 and require "offset" or 0) }
            end,
        }
        io.write(":", results:column("y")[1])]]
    local folder
    local function run(words, settings)
        settings = options.merge({ folder = folder, env = { LUA_PATH = "./?.lua" } }, settings or {})
        return program.run(words, settings)
    end
    local function resume(...)
        return run { "s.lua", "--results", "r.jsonl", ... }
    end
    local function edit(old, new, name)
        local path = folder .. "/" .. (name or "s.lua")
        local text, count = files.read(path):gsub(old, new)
        assert.equal(1, count)
        files.write_atomic(path, text)
    end
    local function stored(name)
        return vea.load_results(folder .. "/" .. name):filter({ x = { 1, 3 } }):column("y")
    end
    before_each(function()
        folder = scratch.folder()
        files.write_atomic(folder .. "/s.lua", SCRIPT)
        files.write_atomic(folder .. "/offset.lua", "return 5")
        assert.equal("123:10", resume().stdout)
    end)

    it("runs every point again, and keeps each set of old rows", function()
        edit("10", "20")
        local result = resume()
        assert.equal("123:20", result.stdout)
        assert.matches("the script has changed.* r.jsonl.old1: .* %-%-keep%-rows", result.stderr)
        assert.equal("2:20", resume().stdout)
        edit("5", "6", "offset.lua") -- which only a finished point has loaded
        assert.matches("offset.lua has changed", resume().stderr)
        edit('version":"[^"]*', 'version":"0.0.1', "r.jsonl")
        assert.equal("123:20", resume().stdout)
        assert.same({ { 10, 35 }, { 20, 65 } }, { stored("r.jsonl.old1"), stored("r.jsonl.old2") })
        assert.same({ 20, 66 }, stored("r.jsonl"))
    end)

    it("runs only the failed points of a fixed script with --keep-rows, and then needs no flag", function()
        edit("~= 2", "~= 0")
        assert.equal("2:10", resume("--keep-rows").stdout)
        assert.equal(":10", resume().stdout)
        assert.is_false(paths.exists(folder .. "/r.jsonl.old1"))
        edit("5", "6", "offset.lua")
        assert.equal("123:10", resume().stdout)
    end)

    it("keeps its rows after an edit of its axes, or of what follows it", function()
        edit("1, 2, 3", "1, 2, 3, 4")
        edit('":"', '"="')
        assert.equal("24=10", resume().stdout)
    end)

    it("does not count a file that it is told to ignore", function()
        edit("run =", 'ignore = { "offset.lua" }, run =')
        os.remove(folder .. "/r.jsonl")
        resume()
        edit("5", "6", "offset.lua")
        assert.equal("2:10", resume().stdout)
    end)

    it("goes by dates where an earlier vea recorded no code", function()
        edit('"code":%b{},', "", "r.jsonl")
        assert.equal("2:10", resume().stdout)
        edit('"code":%b{},', "", "r.jsonl")
        assert(require("lfs").touch(folder .. "/r.jsonl", 1e9))
        assert.equal("123:10", resume().stdout)
    end)

    it("is not merged with a part from the old code", function()
        edit("10", "20")
        run { "s.lua", "--results", "part.jsonl", "--shard", "0/3" }
        local result = run { "merge", "r.jsonl", "part.jsonl" }
        assert.matches("the script differs between part.jsonl and the files before it", result.stderr)
    end)

    it("is noticed in -e and at the prompt too", function()
        local sweep = 'r = vea.sweep { axes = { x = { 1 } }, results = "e.jsonl", '
            .. "run = function() io.write(gain) return { y = gain } end }\n"
        local printed = ""
        for _, gain in ipairs { 1, 1, 2 } do
            printed = printed .. run({ "-e", ("gain = %d %s"):format(gain, sweep) }).stdout
        end
        local typed = "gain = 3\n" .. sweep .. sweep .. "gain = 4\n" .. sweep
        assert.same({ "12", "34" }, { printed, run({}, { input = typed }).stdout })
    end)
end)

describe("a sweep whose file is changed under it", function()
    local function disturbed_by(line)
        local folder = scratch.folder()
        vea.sweep { axes = { x = { 1, 2, 3, 4 } }, results = folder .. "/r.jsonl", run = function(point)
            assert(point.x ~= 3 or program.shell(line, { folder = folder }).status == 0)
            return { y = point.x }
        end }
        return folder
    end

    it("keeps every row", function()
        local lines = { "sed -i 2d r.jsonl", "mv r.jsonl away", "cp r.jsonl c; mv c r.jsonl", ": >r.jsonl" }
        for _, line in ipairs(lines) do
            assert.same({ 1, 2, 3, 4 }, vea.load_results(disturbed_by(line) .. "/r.jsonl"):column("y"), line)
        end
    end)

    it("keeps them beside a file of another kind that took its place", function()
        local folder = disturbed_by("echo notes >n; mv n r.jsonl")
        assert.equal("notes\n", files.read(folder .. "/r.jsonl"))
        assert.same({ 1, 2, 3, 4 }, vea.load_results(folder .. "/r.kept1.jsonl"):column("y"))
    end)
end)

describe("stored results", function()
    local function load_with(row)
        local header = '{"axes":["x"],"columns":[],"format":"vea-sweep","points":[[1]],"settings":{},'
        return vea.load_results(scratch.file("a.jsonl", header .. '"version":1}\n' .. row .. "\n"))
    end

    it("read null as NaN, and name a measurement that cannot be one", function()
        local row = load_with('{"x":1,"y":null,"z":[null],"failure":null}')[1]
        assert.same({ true, true }, { row.y ~= row.y, row.z[1] ~= row.z[1] })
        assert.is_nil(row.failure)
        raises("is not made of numbers", load_with, '{"x":1,"y":{"a":1}}')
    end)
end)

describe("a sweep of a billion points", function()
    it("is refused before they are made", function()
        local thousand = {}
        for index = 1, 1000 do
            thousand[index] = index
        end
        local function same()
            return thousand
        end
        for _, values in ipairs { thousand, same } do
            collectgarbage()
            collectgarbage("stop")
            local before = collectgarbage("count")
            local axes = { a = values, b = values, c = values }
            local _, problem = pcall(vea.sweep, { axes = axes, run = print })
            local kilobytes = collectgarbage("count") - before
            collectgarbage("restart")
            assert.matches("more than 1000000 points", problem)
            assert.is_true(kilobytes < 50000, kilobytes)
        end
    end)
end)
