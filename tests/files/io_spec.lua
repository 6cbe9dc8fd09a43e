local files = require "vea.base.files"
local json = require "vea.base.json"
local needs = require "tests.support.needs"
local program = require "tests.support.program"
local raises = require "tests.support.raises"
local samples = require "tests.files.samples"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local SIX = samples.floats { 1, 2, 3, 4, 5, 6 }
local TWO_BY_THREE = { { 1, 2, 3 }, { 4, 5, 6 } }

describe("vea.save and vea.load", function()
    for _, extension in ipairs { "safetensors", "NPZ" } do
        it("keep every dtype, views, odd shapes and metadata in ." .. extension, function()
            local base = vea.randn({ 3, 4, 5 }, { seed = 1 }):abs() * 20
            local saved = { ["ключ"] = base:transpose(0, 2):slice(0, 1, 4), [""] = vea.zeros { 0, 2 } }
            saved.scalar = base:select(0, 1):select(0, 1):select(0, 1)
            for _, dtype in ipairs(require("vea.tensors.tensor").dtype_names) do
                saved[dtype] = base:to(dtype)
            end
            local path = scratch.file("файл." .. extension)
            vea.save(path, saved, { metadata = { text = "😀\n", third = 1 / 3, flag = false } })
            local loaded, metadata = vea.load(path)
            for name, tensor in pairs(saved) do
                local got = loaded[name]
                assert.same(
                    { tensor.dtype, tensor.shape, tensor:bytes() },
                    { got.dtype, got.shape, got:bytes() }
                )
            end
            assert.same({ text = "😀\n", third = "0.3333333333333333", flag = "false" }, metadata)
        end)
    end

    it("keep a strided tensor that is written in pieces", function()
        local tensor, path = vea.randn({ 1, 1501, 3001 }, { seed = 2 }):transpose(1, 2), scratch.file("t.npy")
        vea.save(path, tensor)
        assert.equal(0, vea.compare(vea.load(path), tensor).differing)
    end)

    it("take any padding and spelling of a header", function()
        for padding = 0, 9 do
            local header = "{" .. samples.entry("x", "F32", "2,3", 0, 24) .. "}" .. (" "):rep(padding)
            local path = scratch.file("x.safetensors", samples.safetensors(header, SIX))
            assert.same(TWO_BY_THREE, vea.load(path).x:totable())
            header = [[{"shape":(2L,3L,),u'fortran_order':False,"descr":"=f4"}]] .. (" "):rep(padding)
            assert.same(TWO_BY_THREE, vea.load(scratch.file("x.npy", samples.npy(header, SIX))):totable())
        end
    end)

    it("take NumPy's other spellings of a type", function()
        for _, descr in ipairs { "float32", "<f", "f4" } do
            local path = scratch.file("x.npy", samples.npy(samples.npy_header(descr, "2, 3"), SIX))
            assert.same(TWO_BY_THREE, vea.load(path):totable())
        end
    end)

    it("tell the format from the contents, where a header's length looks like a pickle too", function()
        local header = ("{" .. samples.entry("x", "F32", "6", 0, 24) .. "}" .. (" "):rep(640)):sub(1, 640)
        assert.equal(6, vea.load(scratch.file("x.pt", samples.safetensors(header, SIX))).x:get(5))
    end)

    it("load some names, and take bits for another dtype", function()
        local path, x = scratch.file("bits.npz"), vea.tensor({ 1.5, -2 }, { dtype = "bf16" })
        vea.save(path, { a = x:bits(), b = x:to("e5m2"):bits(), c = x:to("f16") })
        local loaded = vea.load(path, { dtype = "bf16" })
        assert.same({ { 1.5, -2 }, "u8", "f16" }, { loaded.a:totable(), loaded.b.dtype, loaded.c.dtype })
        loaded = vea.load(path, { names = { "b" }, dtype = { b = "e5m2" } })
        assert.same({ 1.5, -2 }, loaded.b:totable())
        assert.is_nil(loaded.a)
        raises("their sizes differ", vea.load, path, { dtype = { a = "f32" } })
        raises('has no tensor "d": it holds "a", "b", "c"', vea.load, path, { names = { "d" } })
    end)

    it("refuse wrong calls, and leave no file", function()
        local folder, x = scratch.folder(), vea.zeros { 2 }
        raises("No such file", vea.load, folder .. "/missing.npy")
        raises("a directory", vea.load, folder)
        raises("the path must be a string", vea.load, nil)
        raises('did you mean "safetensors"', vea.save, folder .. "/x.safetensor", { x = x })
        raises("holds one tensor, not 2", vea.save, folder .. "/x.npy", { a = x, b = x })
        raises("holds no metadata", vea.save, folder .. "/x.npy", x, { metadata = { a = "b" } })
        raises('"a" must be a tensor', vea.save, folder .. "/x.npz", { a = 1 })
        raises("the name of a tensor must be a string", vea.save, folder .. "/x.npz", { x })
        raises("not valid UTF-8", vea.save, folder .. "/x.npz", { ["\255"] = x })
        raises("start with a slash", vea.save, folder .. "/x.npz", { ["/a"] = x })
        raises("too long", vea.save, folder .. "/x.npz", { [("n"):rep(70000)] = x })
        raises(
            "both a tensor and metadata",
            vea.save,
            folder .. "/x.npz",
            { a = x },
            { metadata = { a = 1 } }
        )
        raises("keeps the name", vea.save, folder .. "/x.safetensors", { __metadata__ = x })
        raises("only a .npz", vea.save, folder .. "/x.safetensors", { a = x }, { compress = true })
        raises("No such file", vea.save, folder .. "/none/x.npz", { a = x })
        assert.same({}, files.list(folder))
    end)

    for _, extension in ipairs { "safetensors", "npz", "npy" } do
        it("leave the old ." .. extension .. " whole when a save fails or is killed", function()
            local path = scratch.file("x." .. extension)
            vea.save(path, { x = vea.zeros { 1 } })
            local old = files.read(path)
            local env = { CODE = ("vea.save(%q, { x = vea.zeros { 100000 } })"):format(path) }
            local full = program.shell([[trap '' XFSZ; ulimit -f 100; "$VEA" -e "$CODE"]], { env = env })
            assert.matches("cannot write " .. path .. ": File too large", full.stderr, 1, true)
            local killed = program.shell([[ulimit -c 0; ulimit -f 100; "$VEA" -e "$CODE"]], { env = env })
            assert.not_equal(0, killed.status)
            assert.equal(old, files.read(path))
        end)
    end

    it("save tensors that are on a GPU #gpu", function()
        needs.gpu()
        local x, path = vea.randn({ 5, 7 }, { seed = 3 }), scratch.file("x.npy")
        vea.save(path, x:to("cuda"):transpose(0, 1))
        assert.equal(x:transpose(0, 1):bytes(), vea.load(path):bytes())
    end)
end)

describe("vea.load_raw", function()
    local function load(bytes, given)
        return vea.load_raw(scratch.file("dump", bytes), given):totable()
    end

    it("reads a dump in any order, after an offset", function()
        assert.same(TWO_BY_THREE, load(SIX, { dtype = "f32", shape = { 2, 3 } }))
        assert.same(TWO_BY_THREE, load("abc" .. SIX, { dtype = "f32", shape = { -1, 3 }, offset = 3 }))
        assert.same({ { 1, 3, 5 }, { 2, 4, 6 } }, load(SIX, { dtype = "f32", shape = { 2, 3 }, order = "F" }))
        assert.same(
            { 6, 5, 4, 3, 2, 1 },
            load(SIX:reverse(), { dtype = "f32", shape = { 6 }, big_endian = true })
        )
    end)

    it("refuses a shape that does not fit", function()
        raises("takes 20 bytes, but the file has 24", load, SIX, { dtype = "f32", shape = { 5 } })
        raises("a multiple of 16 bytes", load, SIX, { dtype = "f32", shape = { -1, 4 } })
        raises("but for one that is -1", load, SIX, { dtype = "f32", shape = { -1, -1 } })
        raises("overflows", load, SIX, { dtype = "f32", shape = { 2 ^ 40, 2 ^ 40 } })
        raises("lies outside", load, SIX, { dtype = "f32", shape = { 6 }, offset = 25 })
        raises("a size in the shape", load, SIX, { dtype = "f32", shape = { 1.5 } })
        raises("dtype must be", load, SIX, { shape = { 6 } })
    end)
end)

describe("vea inspect", function()
    it("lists tensors in natural order, and keeps a stranger's names from the terminal", function()
        local path, x = scratch.file("x.safetensors"), vea.tensor { 1, 0 / 0, 5 }
        vea.save(path, { ["l.10"] = x, ["l.2"] = x:to("bf16"), ["\27[2J"] = x }, { metadata = { k = "\27" } })
        local shown = program.run({ "inspect", "--stats", path }).stdout
        assert.matches("safetensors, 3 tensors", shown)
        assert.matches("l%.2 +bf16 +%[3%] +6 B +1 +5 +3 +1\n +l%.10 +f32", shown)
        assert.is_nil(shown:find("\27"))
        local data = json.decode(program.run({ "inspect", "--json", path }).stdout)
        assert.same(
            { "l.2", { 3 }, { k = "\27" } },
            { data.tensors[2].name, data.tensors[2].shape, data.metadata }
        )
    end)

    it("exits 1 with the cause for a bad file", function()
        local result = program.run { "inspect", scratch.file("x.npy", "") }
        assert.equal(1, result.status)
        assert.matches("x.npy: the file is empty", result.stderr)
    end)
end)
