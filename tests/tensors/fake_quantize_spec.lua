local devices = require "tests.support.devices"
local draws = require "tests.support.draws"
local needs = require "tests.support.needs"
local process = require "vea.base.process"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local function oracle(library)
    needs.python("numpy", library)
    local path = scratch.file("oracle.npz")
    local result = process.run { "python3", "tests/tensors/oracles.py", library, path }
    assert.equal(0, result.status, result.stderr)
    return (vea.load(path))
end

local function rounded(values, rounding)
    return vea.tensor(values, { dtype = "f64" }):fake_quantize(rounding):totable()
end

local function unscaled(format, mode)
    return { format = format, scale = "none", rounding = mode }
end

--- For each element of a matrix, the largest magnitude of those that share its scale.
local function largest_by_block(matrix, block, interleave)
    local ways, run = unpack(interleave or { 1, 1 })
    local values, largest, names = matrix:totable(), {}, {}
    for row, line in ipairs(values) do
        names[row] = {}
        for column, value in ipairs(line) do
            local name = ("%d %d %d"):format(
                block[1] > 0 and (row - 1) / block[1] or 0,
                block[2] > 0 and (column - 1) / block[2] or 0,
                math.floor((row - 1) / run) % ways
            )
            names[row][column], largest[name] = name, math.max(largest[name] or 0, math.abs(value))
        end
    end
    for _, line in ipairs(names) do
        for column, name in ipairs(line) do
            line[column] = largest[name]
        end
    end
    return vea.tensor(names)
end

--- A scaled rounding of an f32 matrix, in FP32 arithmetic. `top` is the format's largest value.
local function by_definition(matrix, rounding, top)
    local largest = largest_by_block(matrix, rounding.block, rounding.interleave)
    local scale = largest / (rounding.range or top)
    if rounding.scale == "e8m0" then
        scale = (largest:log2():floor() - math.floor(math.log(rounding.range or top, 2))):exp2()
    elseif rounding.scale == "e4m3" then
        local outer = rounding.outer
                and largest_by_block(matrix, rounding.outer) / ((rounding.range or top) * 448)
            or 1
        scale = (scale / outer):to("e4m3") * outer
    end
    return (matrix / vea.where(scale, scale, 1)):fake_quantize(unscaled(rounding.format)) * scale
end

describe("fake_quantize", function()
    it("equals ml_dtypes on every value and tie of each format", function()
        local theirs, count = oracle("ml_dtypes"), 0
        for name, values in pairs(theirs) do
            if not name:find("%.") then
                local is_integer = name:find("int")
                local got, want =
                    values:fake_quantize(unscaled(name, is_integer and "zero")), theirs[name .. ".rounded"]
                vea.expect(is_integer and got or got:bits(), is_integer and want or want:bits())
                count = count + 1
            end
        end
        assert.equal(12, count)
    end)

    it("equals torchao on MXFP8, MXFP4 and NVFP4", function()
        local theirs = oracle("torchao")
        for _, name in ipairs { "mxfp8", "mxfp4", "nvfp4" } do
            vea.expect(theirs[name]:fake_quantize(name), theirs[name .. ".rounded"])
            assert.is_true(vea.compare(theirs[name .. ".rounded"], theirs[name]).rel_l1 > 0.01)
        end
    end)

    it("saturates each format at its largest value, and keeps a NaN", function()
        local largest = { e4m3 = 448, e5m2 = 57344, f16 = 65504, e2m1 = 6, e2m3 = 7.5, e3m2 = 28, e3m4 = 31 }
        largest.int4, largest.int8, largest.int32, largest.e1m2, largest.e3m0 = 7, 127, 2 ^ 31 - 1, 3.5, 16
        for format, top in pairs(largest) do
            assert.same({ top, -top, top }, rounded({ 1e30, -1e30, math.huge }, unscaled(format)))
        end
        assert.same({ 0, 15 }, rounded({ -3, 99 }, unscaled("uint4")))
        local with_nan = rounded({ 0 / 0, 3.5, -math.huge, 1 }, "int4")
        assert.same({ true, 3.5, -3.5, 1 }, { with_nan[1] ~= with_nan[1], unpack(with_nan, 2) })
        local all_ones = vea.tensor({ -1 }, { dtype = "i64" }):view("f64")
        assert.equal(1, all_ones:fake_quantize("nvfp4"):statistics().nans)
        assert.equal(
            0,
            vea.tensor({ 3.4e38 }):fake_quantize({ format = "int4", scale = "bf16" }):statistics().infinities
        )
    end)

    it("gives unsigned formats a zero point, and takes codebooks and outliers", function()
        assert.same({ -3, -1, 1, 3 }, rounded({ -3, -1, 1, 3 }, "uint4"))
        assert.same({ 0, 0, 1, 3 }, rounded({ -3, -1, 1, 3 }, { format = "uint4", zero = false }))
        assert.same({ 5, 5 }, rounded({ 5, 5 }, "uint2"))
        assert.same({ -4, -1, 1, 4 }, rounded({ -4, -2, 0.1, 3 }, { 1, 0.25, -0.25, -1 }))
        assert.same({ 3, -99, 1, -2 }, rounded({ 3, -99, 1.2, -1.6 }, { format = "int3", outliers = 0.01 }))
        local ends = rounded({ 0 / 0, -math.huge, 2, 8, math.huge }, { format = "uint2" })
        assert.same({ true, 2, 2, 8, 8 }, { ends[1] ~= ends[1], unpack(ends, 2) })
        local stochastic = { format = { -1, 0.25, 1 }, scale = "none", rounding = "stochastic" }
        assert.near(0.5, vea.zeros({ 40000 }):fill(0.5):fake_quantize(stochastic):mean(), 0.01)
    end)

    it("rounds ties to even, or toward zero, once from FP64", function()
        assert.same({ 0, 2, 2, -2, 3 }, rounded({ 0.5, 1.5, 2.5, -2.5, 2.5 + 2 ^ -40 }, unscaled("int4")))
        assert.same({ 0, 1.5, -4 }, rounded({ 0.49, 1.99, -5.9 }, unscaled("e2m1", "zero")))
    end)

    it("scales by blocks as defined, with short last blocks", function()
        local draw = draws.new(3)
        for seed = 1, 150 do
            local format, top =
                unpack(draw { { "e4m3", 448 }, { "e2m1", 6 }, { "int4", 7 }, { "int8", 127 } })
            local block = { draw { 0, 1, 3, 8 }, draw { 0, 1, 5, 16 } }
            local rounding =
                { format = format, block = block, scale = draw { "f32", "e8m0", "e4m3", "e4m3" } }
            rounding.range = draw(0, 3) == 0 and draw { 0.5, 2.25, 600 } or nil
            rounding.interleave = block[1] % 8 == 0 and draw { false, { 2, 2 }, { 8, 1 } } or nil
            if rounding.scale == "e4m3" and draw(0, 2) > 0 then
                rounding.outer = { block[1] * draw(0, 2), block[2] * draw(0, 3) }
            end
            local shape = { 2, draw(1, 40), draw(1, 40) }
            local tensor = vea.randn(shape, { seed = seed })
                * (vea.randn(shape, { seed = -seed + 999 }) * 2):exp()
            tensor = draw(0, 1) == 0 and tensor or tensor:transpose(1, 2)
            local got = tensor:fake_quantize(rounding)
            for index = 0, 1 do
                vea.expect(got[index], by_definition(tensor[index], rounding, top))
            end
        end
    end)

    it("has blocks that span the slabs of a large tensor, and takes any rank and dtype", function()
        local tall = vea.randn({ 3000, 24 }, { seed = 4 })
        for _, block in ipairs { { 0, 1 }, { 7, 8 }, { 2999, 0 } } do
            local rounding = { format = "int4", block = block }
            vea.expect(tall:fake_quantize(rounding), by_definition(tall, rounding, 7))
        end
        local many = tall:reshape { 1000, 3, 24 }
        vea.expect(many:fake_quantize("mxfp4"):reshape(tall.shape), tall:fake_quantize("mxfp4"))
        assert.same({ 6, 1, 0 }, vea.tensor({ 6, 1, 0 }, { dtype = "i8" }):fake_quantize("e2m1"):totable())
        assert.equal(3, vea.tensor(3.3):fake_quantize(unscaled("e2m1")):get())
        assert.same({ 0, 4 }, vea.zeros({ 0, 4 }):fake_quantize("nvfp4").shape)
        assert.equal(0, vea.zeros({ 2, 40 }):fake_quantize("nvfp4"):abs():max())
        local dtypes =
            { tall:to("bf16"):fake_quantize("int4").dtype, tall:to("f64"):fake_quantize("bf16").dtype }
        assert.same({ "f32", "f64", "f64" }, { dtypes[1], dtypes[2], tall:fake_quantize("int32").dtype })
    end)

    it("rounds stochastically with no bias, to the two neighbours", function()
        local count, rounding = 200000, unscaled("e2m1", "stochastic")
        for value, neighbours in pairs { [0.1] = { 0, 0.5 }, [2.75] = { 2, 3 }, [-4.2] = { -6, -4 } } do
            local got, low, high =
                vea.zeros({ count }):fill(value):fake_quantize(rounding), unpack(neighbours)
            assert.same(neighbours, { got:min(), got:max() })
            assert.near(value, got:mean(), 4 * math.sqrt((value - low) * (high - value) / count))
        end
        vea.expect(vea.zeros({ count }):fill(1.5):fake_quantize(rounding), 1.5)
    end)

    it("draws anew for each seed, and for each tensor under one seed", function()
        local function errors_of(value, seed)
            local rounding = { format = "int4", scale = "none", rounding = "stochastic", seed = seed }
            return vea.zeros({ 40000 }):fill(value):fake_quantize(rounding) - value
        end
        vea.expect(errors_of(0.5, 1), errors_of(0.5, 1))
        assert.near(0, vea.compare(errors_of(0.5, 1), errors_of(0.5, 2)).cosine, 0.02)
        assert.near(0, vea.compare(errors_of(0.5, 1), errors_of(1.5, 1)).cosine, 0.02)
    end)

    it("gives the same bits on every vector path and thread count", function()
        local tensor = vea.randn({ 3, 700, 100 }, { seed = 5 })
        local function results()
            local stochastic = tensor:fake_quantize { format = "nvfp4", rounding = "stochastic", seed = 7 }
            return stochastic:bytes() .. tensor:fake_quantize({ format = "e5m2", block = { 0, 1 } }):bytes()
        end
        local want = devices.with_cpu({ path = "plain", threads = 1 }, results)
        for _, path in ipairs(vea.cpu().paths) do
            assert.is_true(want == devices.with_cpu({ path = path, threads = 3 }, results), path)
        end
    end)

    it("refuses a wrong rounding with one clear error", function()
        local tensor = vea.zeros { 2, 2 }
        for message, rounding in pairs {
            ['unknown format "fp4" (choose from'] = "fp4",
            ['unknown format "e4m3fn"'] = "e4m3fn",
            ['unknown format "int1"'] = "int1",
            ['unknown format "e0m3"'] = "e0m3",
            ['unknown format "int99999999999"'] = "int99999999999",
            ['scale must be f32, e8m0, none, or a float format such as e4m3, not "int8"'] = {
                format = "e2m1",
                scale = "int8",
            },
            ["block must be two integers from 0 to 2^30, { rows, columns }, not [16]"] = {
                format = "e2m1",
                block = { 16 },
            },
            ["{ rows, columns }, not 16"] = { format = "e2m1", block = 16 },
            ["outer must be two integers"] = { format = "e2m1", outer = { 1, 1, 1 } },
            ["not [-1, 1]"] = { format = "e2m1", block = { -1, 1 } },
            ['block describes a scale, but scale is "none"'] = { format = "f16", block = { 1, 0 } },
            ['needs a scale such as "e4m3"'] = { format = "e2m1", outer = { 0, 0 } },
            ["must hold whole blocks of { 1, 16 }"] = { format = "nvfp4", outer = { 1, 24 } },
            ['"mxfp4" fixes the block and the scale'] = { format = "mxfp4", block = { 1, 16 } },
            ['a seed needs rounding = "stochastic"'] = { format = "e4m3", seed = 1 },
            ["divides the block's 12 rows"] = { format = "int8", block = { 12, 0 }, interleave = { 4, 2 } },
            ['unknown field "blocks"; did you mean "block"?'] = { format = "int8", blocks = { 1, 0 } },
            ["the codebook has 1 twice"] = { 1, -1, 1 },
            ["a codebook of 2 to 256 finite numbers, not [0, inf]"] = { format = { 0, math.huge } },
            ["outliers must be a number from 0 to 1, not 2"] = { format = "int4", outliers = 2 },
            ["zero must be true or false, not 8"] = { format = "uint4", zero = 8 },
            ["a zero point does not go with an e8m0 scale"] = { format = "uint4", scale = "e8m0" },
            ["does not go with outliers"] = { format = "nvfp4", outliers = 0.1 },
            ['"q4_0" fixes the block and the scale; to choose rounding'] = {
                format = "q4_0",
                rounding = "zero",
            },
            ["the rounding must be a format, a codebook or a table of fields, not a tensor"] = tensor,
            ["format must be a string"] = { block = { 1, 0 } },
        } do
            assert.not_matches("\n", raises(message, tensor.fake_quantize, tensor, rounding))
        end
    end)
end)
