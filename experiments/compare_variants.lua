-- Every variant's bare arithmetic on the same inputs: its error against FP64, and whether it agrees with the
-- first, which is `reference` if that takes the problem.
local flags = require "vea.shell.flags"
local vea = require "vea"

local args = flags.parser("Compare the variants.", { "input", "device", "sweep" }):parse()

local names, problems = {}, {}
for _, kind in ipairs(args.input and {} or { "normal", "outliers", "peaked", "flat", "sink", "rising" }) do
    names[#names + 1], problems[kind] = kind, vea.generate { kind = kind, kv_len = 512 }
end
for _, input in ipairs(flags.problems(args)) do -- without --input, three layers of a real model
    names[#names + 1], problems[input.name] = input.name, input.problem
end

local function measure(point, truth)
    local problem = problems[point.input]
    local run = vea.attention(problem, { variant = point.variant, device = args.device, guard = false })
    local row = vea.compare(run.out, truth(problem).out)

    -- Variants of one arithmetic must give the same bits, and others agree within what rounding explains.
    local sample = { batch = 0, head = 0, rows = { 0, math.min(problem.sizes.q_len, 128) } }
    local function captured(variant)
        local options = { variant = variant, device = args.device, guard = false, capture = sample }
        return vea.attention(problem, options)
    end
    local divergence = vea.first_divergence(captured(point.variant), captured(vea.variants(problem)[1]))
    row.divergence = divergence and divergence.message
    row.median_us = run.gpu and vea.bench(point.variant, run.inputs).median_us
    return row
end

local results = vea.sweep {
    axes = {
        { input = names },
        {
            variant = function(point)
                return vea.variants(problems[point.input])
            end,
        },
    },
    run = measure,
    ignore = { "--only" }, -- which changes no row
}

local function percent(row)
    return ("%.2f"):format(100 * row.rel_l1)
end
print("Error against FP64 (rel-L1, in %)\n")
print(results:pivot { rows = "input", columns = "variant", value = percent })
if results[1] and results[1].median_us then
    print("\nTime of the kernel, in microseconds\n")
    print(results:pivot { rows = "input", columns = "variant", value = "median_us" })
end
flags.save(args, results, { x = "input", y = "rel_l1" })

local faults = results:filter(function(row)
    return row.failure or row.divergence
end)
for _, row in ipairs(faults) do
    io.stderr:write(("FAILED: %s on %s: %s\n"):format(row.variant, row.input, row.failure or row.divergence))
end
if faults[1] then
    os.exit(1)
end
local first = results[1] and vea.variants(problems[results[1].input])[1] or "reference"
print(("\nAt every checkpoint, each variant has the bits of %s, or agrees within rounding."):format(first))
