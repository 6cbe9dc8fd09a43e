-- How far V's range can grow before the FP16 sums of P x V overflow, and what the diagnosis says then.
local flags = require "vea.shell.flags"
local vea = require "vea"

local args = flags.parser("Find where FP16 sums overflow.", { "input", "device", "sweep" }):parse()

local names, problems = {}, {}
if not args.input then
    local normal = vea.generate {}
    -- The worst case is equal weights on equal values: a tile sums to 448 x 64 x v_range.
    names, problems = { "uniform", "normal" }, { normal = normal }
    problems.uniform = normal:with { q = normal.q * 0, v = normal.v / 64 + 1 }
end
for _, input in ipairs(flags.problems(args)) do -- without --input, three layers of a real model
    names[#names + 1], problems[input.name] = input.name, input.problem
end

local function attend(point)
    local options = { variant = point.variant, v_range = point.v_range, device = args.device, guard = false }
    return vea.attention(problems[point.input], options)
end

-- FP16 and FP32 partial sums; but pipelined takes only the problems that reference does.
local function variants_at(point)
    return vea.variants(problems[point.input])[1] == "reference" and { "pipelined", "hopper" } or { "hopper" }
end

local results = vea.sweep {
    axes = {
        { input = names },
        { variant = variants_at },
        { v_range = { 1, 2.25, 2.5, 4, 8, 16, 32, 64, 448 } },
    },
    run = function(point, truth)
        local run = attend(point)
        return vea.compare(run.out, truth(run.problem).out)
    end,
    ignore = { "--only" }, -- which changes no row
}

local function cell(row)
    return row.nonfinite > 0 and "INF" or ("%.1f"):format(100 * row.rel_l1)
end
print("Error against FP64 (rel-L1, in %); INF where the output is not finite\n")
print(results:pivot { rows = { "variant", "v_range" }, columns = "input", value = cell })
flags.save(args, results, { x = "v_range", y = "rel_l1", panel = "variant", log_x = true })

local overflows = results:filter(function(row)
    return not row.failure and row.nonfinite > 0
end)
local last = overflows:filter({ input = overflows[1] and overflows[#overflows].input })[1]
if last then
    print(("\n%s with %s and v_range %g:\n"):format(last.input, last.variant, last.v_range))
    print(attend(last):diagnose())
end
os.exit(results:failures()[1] and 1 or 0)
