local files = require "vea.base.files"
local lfs = require "lfs"
local paths = require "vea.base.paths"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local problem = vea.generate { heads = 1, q_len = 16, kv_len = 16, head_dim = 16 }
local QKV = { q = problem.q, k = problem.k, v = problem.v }

local function sweep(shard)
    return vea.sweep { axes = { x = { 1, 2, 3, 4 } }, shard = shard, run = function(point)
        return { y = point.x }
    end }
end

local function save_tensors(format)
    return function(path)
        vea.save(path, QKV, { metadata = { format = format, version = 1, layout = "bhnd" } })
    end
end

local function save_text(text)
    return function(path)
        files.write_atomic(path, text)
    end
end

local function method(name, make)
    local made
    return function(path)
        made = made or make()
        made[name](made, path)
    end
end

local function report()
    return vea.report({ { name = "one", problem = problem } }, { device = "cpu" })
end

local function chart()
    return sweep():plot()
end

--- One writer of each kind, by the name of its file.
local WRITERS = {
    ["tensors.safetensors"] = save_tensors(nil),
    ["recording.safetensors"] = save_tensors("vea-recording"),
    ["run.safetensors"] = method("save", function()
        return vea.attention(problem, { device = "cpu" })
    end),
    ["tensors.npz"] = save_tensors(nil),
    ["tensor.npy"] = function(path)
        vea.save(path, problem.q)
    end,
    ["tensor.bin"] = function(path)
        vea.save(path, problem.q)
    end,
    ["rows.json"] = method("save", sweep),
    ["rows.csv"] = method("save", sweep),
    ["report.json"] = method("save", report),
    ["report.html"] = method("save", report),
    ["plan.json"] = method("save_plan", report),
    ["chart.png"] = method("save", chart),
    ["chart.svg"] = method("save", chart),
}

local OTHERS = {
    ["weights.safetensors"] = save_tensors("pt"),
    ["pytorch_model.bin"] = save_text("PK\3\4" .. ("\0"):rep(22) .. "\16\0\0\0archive/data.pkl"),
    ["config.json"] = save_text('{"model_type": "gpt2", "plan": {"format": "vea-plan"}}'),
    ["index.html"] = save_text("<!DOCTYPE html><p>mine"),
    ["notes.txt"] = save_text("One, two.\nThree, four.\n"),
    ["kernel.py"] = save_text("def attention(q, k, v):\n    return v\n"),
}

local function make(folder, name)
    (WRITERS[name] or OTHERS[name])(folder .. "/" .. name)
    return folder .. "/" .. name
end

local function contents(folder)
    local texts = {}
    for _, name in ipairs(files.list(folder)) do
        texts[name] = files.read(folder .. "/" .. name)
    end
    return texts
end

describe("a save", function()
    it("replaces a file of its own kind or an empty one, and no other, whatever its name", function()
        local folder, victims = scratch.folder(), {}
        for _, writers in ipairs { WRITERS, OTHERS } do
            for name in pairs(writers) do
                victims[name] = make(folder, name)
            end
        end
        local before = contents(folder)
        for name, write in pairs(WRITERS) do
            for victim, path in pairs(victims) do
                local link = scratch.file(name)
                assert(lfs.link(path, link, true))
                if victim == name then
                    write(link)
                else
                    raises(": it holds ", write, link)
                end
            end
            local empty = scratch.file(name, "")
            write(empty)
            assert.equal(#before[name], #files.read(empty))
        end
        assert.same(before, contents(folder))
    end)

    for _, extension in ipairs { "safetensors", "npz" } do
        it("knows weights that have no metadata by their names, in a ." .. extension, function()
            local path = scratch.folder() .. "/model." .. extension
            vea.save(path, QKV)
            vea.save(path, { other = problem.q })
            for _, name in ipairs { "wte.weight", "h.0.attn.weight" } do
                vea.save(path, { ["h.0.attn.bias"] = problem.k, [name] = problem.q })
            end
            local before = files.read(path)
            raises("it holds a model's weights", vea.save, path, QKV)
            raises("it holds a model's weights", vea.save, path, problem.q)
            assert.equal(before, files.read(path))
        end)
    end

    it("knows its CSV under any name, and a plan that an editor has reformatted", function()
        local rows = scratch.file("rows.txt")
        sweep():save(rows, { format = "csv" }):save(rows, { format = "csv" })
        local plan = scratch.file("plan.json", '\239\187\191{\r\n "layers": [{}],\r\n "format" : "vea-plan"}')
        assert.same({ "csv", "plan" }, { files.kind(rows), files.kind(plan) })
    end)

    it("leaves the file of a running sweep alone", function()
        local path, refusals = scratch.file("rows.json"), {}
        vea.sweep { axes = { x = { 1, 2 } }, results = path, run = function(point)
            if point.x == 2 then
                local loaded = vea.load_results(path)
                refusals[1] = select(2, pcall(loaded.save, loaded, path))
                local input = make(scratch.folder(), "tensors.npz")
                refusals[2] = program.run({ "report", input, "-o", path }).stderr
            end
        end }
        assert.matches("a sweep is still writing", refusals[1])
        assert.matches("a sweep is still writing", refusals[2])
        assert.equal(2, #vea.load_results(path))
    end)

    it("of a shard does not replace the file that it resumed from", function()
        local path = scratch.file("rows.jsonl")
        sweep():save(path)
        local part = vea.sweep { axes = { x = { 1, 2, 3, 4 } }, shard = "0/4", results = path, run = print }
        raises("this sweep resumes from it", part.save, part, path)
        assert.equal(4, #vea.load_results(path))
    end)
end)

local SWEEP_OUTPUTS = { ["--csv"] = "csv", ["--json"] = "json", ["--results"] = "jsonl", ["--plot"] = "svg" }

--- Each command's words, the files among them that it reads, and each output flag's extension.
local COMMANDS = {
    {
        words = { "report", "recording.safetensors" },
        inputs = { "recording.safetensors" },
        outputs = { ["-o"] = "json", ["--output"] = "html", ["--plan"] = "json" },
    },
    { words = { "merge", "rows.json" }, inputs = { "rows.json" }, outputs = { ["-o"] = "json" } },
    { words = { "check", "kernel.py" }, inputs = { "kernel.py" }, outputs = { ["--save"] = "safetensors" } },
}
for _, name in ipairs(files.list(paths.experiments())) do
    local script = paths.experiments() .. "/" .. name
    local groups = paths.extension(name) == "lua" and files.read(script):match("flags%.parser(%b())") or ""
    if groups:find('"sweep"') then
        local input = groups:find('"input"') and "recording.safetensors" or nil
        local words = { script, input and "--input", input }
        table.insert(COMMANDS, { words = words, inputs = { input }, outputs = SWEEP_OUTPUTS })
    end
end

--- Ways to name a file of the folder. The links have the extension that the flag wants.
local function spellings(folder, name, extension)
    local links = scratch.folder()
    assert(lfs.link(folder .. "/" .. name, links .. "/soft." .. extension, true))
    assert(lfs.link(folder, links .. "/folder", true))
    local has_hard = lfs.link(folder .. "/" .. name, links .. "/hard." .. extension)
    return {
        "./" .. name,
        folder .. "/" .. name,
        links .. "/soft." .. extension,
        links .. "/folder/../" .. paths.base_name(folder) .. "/" .. name,
        has_hard and links .. "/hard." .. extension or nil,
    }
end

describe("every output flag is refused before the work", function()
    for _, command in ipairs(COMMANDS) do
        local function refused(folder, cause, ...)
            local before, words = contents(folder), { unpack(command.words) }
            for _, word in ipairs { ... } do
                table.insert(words, word)
            end
            local result = program.run(words, { folder = folder })
            local line = table.concat(words, " ") .. "\n" .. result.stderr
            assert.is_true(result.status == 1 or result.status == 2, line)
            local has_wrong_extension = line:find("is saved as") or line:find("takes a .png")
            assert.truthy(result.stderr:find(cause) or has_wrong_extension, line)
            assert.equal("", result.stdout, line)
            assert.same(before, contents(folder), line)
        end

        it("if it names an input or another output of " .. paths.base_name(command.words[1]), function()
            local folder = scratch.folder()
            for _, input in ipairs(command.inputs) do
                make(folder, input)
            end
            for flag, extension in pairs(command.outputs) do
                for _, input in ipairs(command.inputs) do
                    for _, path in ipairs(spellings(folder, input, extension)) do
                        refused(folder, "it is an input of this command", flag, path)
                    end
                end
                for other, other_extension in pairs(command.outputs) do
                    local name = "out." .. other_extension
                    for _, path in ipairs(other ~= flag and spellings(folder, name, extension) or {}) do
                        refused(folder, "name the same file", other, name, flag, path)
                    end
                end
            end
        end)
    end

    it("if it names the script, or a run that the overlap experiment reads", function()
        local script = scratch.file("own.lua", 'require("vea.shell.flags").parser("", { "sweep" }):parse()')
        assert.matches("is an input", program.run({ script, "--csv", script }).stderr)
        local folder = scratch.folder()
        assert(os.rename(make(folder, "run.safetensors"), folder .. "/hopper.safetensors"))
        local words = { paths.experiments() .. "/overlap.lua", "hopper.safetensors", "--save", folder }
        assert.matches("is an input", program.run(words, { folder = folder }).stderr)
    end)
end)

describe("vea merge", function()
    it("loses no row when a glob makes the first part its output, and still replaces its own", function()
        local folder = scratch.folder()
        for index = 0, 3 do
            sweep(index .. "/4"):save(("%s/part%d.jsonl"):format(folder, index))
        end
        local before = contents(folder)
        local result = program.shell('"$VEA" merge -o part*.jsonl', { folder = folder })
        assert.matches("part0.jsonl: its row at x = 1 is not in the parts", result.stderr)
        assert.same({ 1, before }, { result.status, contents(folder) })
        local twice = '"$VEA" merge part[01].jsonl -o all.jsonl; "$VEA" merge part*.jsonl -o all.jsonl'
        assert.equal(0, program.shell(twice, { folder = folder }).status)
        assert.equal(4, #vea.load_results(folder .. "/all.jsonl"))
    end)
end)
