-- The ready recipes of kernels on real tensors, as error against bits; and three claims of SageAttention.
local flags = require "vea.shell.flags"
local vea = require "vea"

local parser = flags.parser("Compare the ready recipes.", { "input", "device", "sweep" })
local args = parser:parse()

-- Each line of the chart, from the fewest bits to the most. vea-compare-caches has the recipes for caches.
local lines = {
    { "sage3", "sage2_int4", "sage2_int8", "sage1" },
    { "mxfp4", "nvfp4", "mxfp8" },
    { "fa3", "fa4" },
    { "hopper", "hopper_qk16" },
    { "pipelined" },
    { "fa3_plain" },
    { "fa3_blocks" },
    { "fa3_rotated" },
}

-- In each claim, the paper finds that `better` has less error than the same recipe with `changes`.
local claims = {
    {
        "smoothing Q and K helps INT4",
        better = "sage2_int4",
        changes = { smooth_q = false, smooth_k = false },
    },
    {
        "NVFP4 beats MXFP4",
        better = "sage3",
        changes = { q = "mxfp4", k = "mxfp4", p = "mxfp4", v = "mxfp4" },
    },
    {
        "two-level P beats direct",
        better = "sage3",
        changes = { p = { format = "e2m1", block = { 1, 16 }, scale = "e4m3" } },
    },
}

local names, variants = {}, {}
for _, line in ipairs(lines) do
    for _, name in ipairs(line) do
        names[#names + 1], variants[name] = name, vea.recipes[name]
    end
end
table.sort(names)
local ready = { unpack(names) }
for _, claim in ipairs(claims) do
    claim.changes.base = claim.better
    names[#names + 1], variants[claim[1]] = claim[1], vea.recipe(claim.changes)
end

local samples, layers = {}, {}
for index, sample in ipairs(flags.samples(args)) do -- without --input, some heads of two real models
    samples[index], layers[sample.name] = sample.name, sample.problems
end

-- The mean over the heads, and the worst, of each head's rel-L1.
local function measure(point, truth)
    local variant, errors = variants[point.recipe], {}
    for _, layer in ipairs(layers[point.sample]) do
        local problem = layer.problem
        local want = truth(problem).out:to("cpu")
        local got = vea.attention(problem, { variant = variant, device = args.device }).out:to("cpu")
        local rows = problem.layout == "bhnd" and 2 or 1
        local function l1(tensor)
            return tensor:abs():sum(3):sum(rows):reshape { -1 }
        end
        errors[#errors + 1] = l1(got - want) / l1(want):maximum(1e-300)
    end
    local all, bits = vea.cat(errors), vea.describe_recipe(variant).bits
    return { bits = (bits.q + bits.k + bits.p + bits.v) / 4, rel_l1 = all:mean(), worst = all:max() }
end

local results = vea.sweep {
    axes = { { sample = samples }, { recipe = names } },
    run = measure,
}
local function row_of(sample, recipe) -- a shard or a failure leaves some out
    local row = results:filter({ sample = sample, recipe = recipe })[1]
    return row and not row.failure and row or { bits = 8, rel_l1 = 0 / 0 }
end

local function cell(row)
    return ("%.1f (%.1f)"):format(100 * row.rel_l1, 100 * row.worst)
end
local by_bits = results:filter({ recipe = ready }):sort("bits")
print("Error against FP64 (rel-L1, in %): the mean head (the worst head)")
print("Bits: the mean for an element of Q, K, P and V, with their scales\n")
print(by_bits:pivot { rows = { "recipe", "bits" }, columns = "sample", value = cell })
for _, claim in ipairs(claims) do
    print(("\nThe claim that %s:"):format(claim[1]))
    for _, sample in ipairs(samples) do
        local with, without = row_of(sample, claim.better).rel_l1, row_of(sample, claim[1]).rel_l1
        local verdict = with < without and "holds"
            or with >= without and "does not hold"
            or "was not measured"
        print(("  %s on %s: %.2f%% against %.2f%%"):format(verdict, sample, 100 * with, 100 * without))
    end
end

flags.save(args, results, function()
    local panels = {}
    for index, sample in ipairs(samples) do
        panels[index] = { title = sample, series = {} }
        for _, line in ipairs(lines) do
            local series = { name = table.concat(line, ", "), x = {}, y = {} }
            for at, recipe in ipairs(line) do
                series.x[at], series.y[at] = row_of(sample, recipe).bits, row_of(sample, recipe).rel_l1
            end
            table.insert(panels[index].series, series)
        end
    end
    return vea.chart {
        panels = panels,
        x_label = "bits",
        y_label = "rel-L1",
        log_y = true,
        width = 900,
        height = 480,
    }
end)
os.exit(results:failures()[1] and 1 or 0)
