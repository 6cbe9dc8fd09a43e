-- The error as the context grows, for a few queries that see all of it, as in decoding.
local flags = require "vea.shell.flags"
local vea = require "vea"

local parser = flags.parser("Measure the error at long contexts.", { "device", "sweep" })
parser:option("--longest", "The largest number of keys.", "262144", tonumber)
local args = parser:parse()

local lengths = { 256 }
while lengths[#lengths] * 4 <= args.longest do
    lengths[#lengths + 1] = lengths[#lengths] * 4
end

local function measure(point, truth)
    local problem = vea.generate { kind = point.kind, q_len = 16, kv_len = point.keys, head_dim = 64 }
    -- Values with a mean, as real ones have: lost probability then shows as lost output.
    problem = problem:with { v = problem.v + 1 }
    local run = vea.attention(problem, { variant = point.variant, device = args.device, guard = false })
    local row, codes = vea.compare(run.out, truth(problem).out), {}
    for index, finding in ipairs(run:diagnose()) do
        codes[index] = finding.code
    end
    row.findings = table.concat(codes, " ")
    return row
end

local results = vea.sweep {
    axes = { { kind = { "normal", "sink" } }, { keys = lengths }, { variant = { "pipelined", "hopper" } } },
    run = measure,
    ignore = { "--longest" }, -- which only adds points
}

local function cell(row)
    return ("%.2f %s"):format(100 * row.rel_l1, row.findings)
end
print("Error against FP64 (rel-L1, in %), and findings\n")
print(results:pivot { rows = { "kind", "keys" }, columns = "variant", value = cell })
print [[

Behind an attention sink, each of the other keys gets a probability that shrinks as they grow in number.
pipelined measures P from the running maximum, so these round to zero; hopper from each tile's own.]]
flags.save(args, results, { x = "keys", y = "rel_l1", panel = "kind", log_x = true, log_y = true })
os.exit(results:failures()[1] and 1 or 0)
