local files = require "vea.base.files"
local from_bytes = require("tests.support.bits").from_bytes
local needs = require "tests.support.needs"
local process = require "vea.base.process"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local INF, NAN = math.huge, 0 / 0

local FORMATS = {
    f16 = { bits = "u16", fraction = 10, bias = 15, largest = 0x7bff, sign = 0x8000 },
    bf16 = { bits = "u16", fraction = 7, bias = 127, largest = 0x7f7f, sign = 0x8000 },
    e4m3 = { bits = "u8", fraction = 3, bias = 7, largest = 0x7e, sign = 0x80, saturates = true },
    e5m2 = { bits = "u8", fraction = 2, bias = 15, largest = 0x7b, sign = 0x80 },
}

local function value_of(format, code)
    local exponent, fraction = math.floor(code / 2 ^ format.fraction), code % 2 ^ format.fraction
    local significand = fraction / 2 ^ format.fraction + math.min(exponent, 1)
    return significand * 2 ^ (math.max(exponent, 1) - format.bias)
end

local function converted(values, from, to)
    return vea.tensor(values, { dtype = from }):to(to)
end

describe("conversions", function()
    for name, format in pairs(FORMATS) do
        it("read every finite " .. name .. " code", function()
            local codes, values = {}, {}
            for code = 0, format.largest do
                codes[code + 1], values[code + 1] = code, value_of(format, code)
            end
            local positive = vea.tensor(codes, { dtype = format.bits })
            local want = vea.tensor(values, { dtype = "f64" })
            vea.expect(positive:view(name):to("f64"):bits(), want:bits())
            vea.expect((positive + format.sign):to(format.bits):view(name):to("f64"):bits(), (-want):bits())
        end)

        it("round to " .. name .. " once, on both sides of every tie", function()
            for source, nudge in pairs { f32 = 2 ^ -23, f64 = 2 ^ -52 } do
                local values, codes = {}, {}
                for code = 0, format.largest do
                    local tie = (value_of(format, code) + value_of(format, code + 1)) / 2
                    local step = math.max(tie, 2 ^ -126) * nudge
                    for offset, want in pairs { [-step] = code, [0] = code + code % 2, [step] = code + 1 } do
                        values[#values + 1] = tie + offset
                        codes[#codes + 1] = format.saturates and math.min(want, format.largest) or want
                    end
                end
                local want = vea.tensor(codes, { dtype = "i32" })
                vea.expect(converted(values, source, name):bits(), want)
                vea.expect((-vea.tensor(values, { dtype = source })):to(name):bits(), want + format.sign)
            end
        end)

        it("keep NaN and treat infinity as " .. name .. " must", function()
            local top = format.saturates and 448 or INF
            assert.same({ top, -top, top, 0 }, converted({ INF, -INF, 1e300, 1e-300 }, "f64", name):totable())
            assert.same({ format.sign - 1 }, converted({ NAN }, "f32", name):bits():totable())
            assert.equal(1, converted({ NAN }, "f64", name):statistics().nans)
        end)
    end

    it("give Lua a plain NaN, whatever its payload", function()
        for dtype, size in pairs { f64 = 8, f32 = 4, f16 = 2, bf16 = 2, e4m3 = 1, e5m2 = 1 } do
            -- In FP64 these are LuaJIT's tags of nil, a table and a string.
            for _, tag in ipairs { "\255", "\250", "\253" } do
                local bytes = size < 4 and ("\255"):rep(size) or ("\255"):rep(size - 2) .. tag .. "\255"
                local t = from_bytes(bytes, dtype, { 1 })
                local found = vea.compare(t, t:to("f64"))
                local values = { t:get(0), t:totable()[1], t:sum(), t:max(), t:statistics().mean,
                    found.cosine, found.rel_l1, found.rmse, found.max_abs }
                for index = 1, 9 do
                    assert.equal("nan", ("%g"):format(values[index]))
                end
            end
        end
    end)

    it("round and saturate integers", function()
        local values = { -1e30, -128.5, -1.5, -0.5, 0.5, 2.5, 127.5, 1e30, NAN }
        assert.same({ -128, -128, -2, 0, 0, 2, 127, 127, 0 }, converted(values, "f64", "i8"):totable())
        assert.same({ 0, 0, 0, 0, 0, 2, 128, 255, 0 }, converted(values, "f32", "u8"):totable())
        assert.same({ 0, 0, 0, 0, 0, 2, 128, 2 ^ 32 - 1, 0 }, converted(values, "f64", "u32"):totable())
        assert.same({ -2 ^ 31, 2 ^ 31 - 1 }, converted({ -INF, INF }, "f32", "i32"):totable())
        assert.matches("%-9223372036854775808 +9223372036854775807",
            tostring(converted({ -INF, INF }, "f32", "i64")))
    end)

    it("round a large i64 once", function()
        local just_above_a_tie = vea.tensor({ 2 ^ 60 + 2 ^ 36 }, { dtype = "i64" }) + 1
        assert.equal(2 ^ 60 + 2 ^ 37, just_above_a_tie:to("f32"):get(0))
        assert.equal(-2 ^ 60 - 2 ^ 37, (-just_above_a_tie):to("f32"):get(0))
    end)

    it("carry small integers between all dtypes, from and into strided views", function()
        local dtypes, want = require("vea.tensors.tensor").dtype_names, { { 0, 2, 4 }, { 1, 3, 7 } }
        for _, from in ipairs(dtypes) do
            local source = vea.tensor({ { 0, 1 }, { 2, 3 }, { 4, 7 } }, { dtype = from }):transpose(0, 1)
            for _, to in ipairs(dtypes) do
                assert.same(want, source:to(to):totable())
                assert.same(want, vea.zeros({ 3, 2 }, { dtype = to }):transpose(0, 1):copy(source):totable())
            end
        end
    end)

    it("refuse a number that an integer tensor cannot hold", function()
        local codes = vea.zeros({ 1 }, { dtype = "i8" })
        raises("set: 128 is out of range for i8", codes.set, codes, 0, 128)
        raises("fill: nan is out of range for i8", codes.fill, codes, NAN)
        raises("-1 is out of range for u32", vea.tensor, { -1 }, { dtype = "u32" })
    end)

    it("agree with NumPy and ml_dtypes on random bits", function()
        needs.python("numpy", "ml_dtypes")
        local folder = scratch.folder()
        local result = process.run({ "python3", "-" }, { folder = folder, input = [[
import ml_dtypes, numpy
values = numpy.random.default_rng(1).integers(0, 2**32, 1_000_000, dtype="u4").view("f4")
values = values[~numpy.isnan(values)]
values.tofile("f32")
values.astype("f2").tofile("f16")
values.astype(ml_dtypes.bfloat16).tofile("bf16")
values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).tofile("e4m3")
values.astype(ml_dtypes.float8_e5m2).tofile("e5m2")
]] })
        assert.equal(0, result.status, result.stderr)
        local bytes = files.read(folder .. "/f32")
        local values = from_bytes(bytes, "f32", { #bytes / 4 })
        for name, format in pairs(FORMATS) do
            local want = from_bytes(files.read(folder .. "/" .. name), format.bits, values.shape)
            vea.expect(values:to(name):bits(), want)
        end
    end)
end)
