-- How many bits a KV cache needs, layer by layer, on a real model's tensors.
local flags = require "vea.shell.flags"
local vea = require "vea"

local parser = flags.parser("Sweep a KV cache's bits against its error.", { "input", "device", "sweep" })
parser:option("--bound", "The rel-L1 error that each head may have.", "0.03"):argname("X"):convert(tonumber)
local args = parser:parse()

local names, problems = {}, {}
for index, input in ipairs(flags.problems(args)) do -- without --input, three layers of a real model
    names[index], problems[input.name] = input.name, input.problem
end

-- Early rows read few codes or none, so only the last are measured.
local LAST_ROWS = 64

local function measure(point)
    local problem, bits = problems[point.input], { point.k_bits, point.v_bits }
    local only = { rows = { math.max(problem.sizes.q_len - LAST_ROWS, 0), problem.sizes.q_len } }
    local run = vea.attention(problem, { variant = "decode", bits = bits, only = only, device = args.device })
    local budget = run:error_budget()
    local row = { bits = (bits[1] + bits[2]) / 2, worst_head = budget.worst_head.total.rel_l1 }
    for _, stage in ipairs { "k", "v", "kernel", "total" } do
        row[stage] = budget[stage].rel_l1
    end
    return row
end

local results = vea.sweep {
    axes = { { input = names }, { k_bits = { 4, 8, 16 } }, { v_bits = { 4, 8, 16 } } },
    run = measure,
    ignore = { "--only", "--bound" }, -- which change no row
}

local function cell(row)
    return ("%.2f (%.2f %.2f)"):format(100 * row.worst_head, 100 * row.k, 100 * row.v)
end
print("Error of the last queries (rel-L1, in %): the worst head (all heads, from K and from V)\n")
print(results:pivot { rows = { "k_bits", "v_bits" }, columns = "input", value = cell })

print(("\nThe fewest bits that keep every head within %g:"):format(args.bound))
for _, name in ipairs(names) do
    local within = results:filter(function(row)
        return row.input == name and not row.failure and row.worst_head <= args.bound
    end)
    local best = within[1] and within:sort({ "bits", "worst_head" })[1]
    local choice = best and ("bits = { %d, %d }"):format(best.k_bits, best.v_bits)
    print(("  %s: %s"):format(name, choice or "none"))
end
flags.save(args, results, { x = "k_bits", y = "worst_head", panel = "input" })
os.exit(results:failures()[1] and 1 or 0)
