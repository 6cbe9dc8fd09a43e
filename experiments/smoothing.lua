-- What smoothing and the granularity of the scales buy on a real model's tensors, stage by stage.
local flags = require "vea.shell.flags"
local vea = require "vea"

local args = flags.parser("Try smoothing and granularities.", { "input", "device", "sweep" }):parse()

local names, problems = {}, {}
for index, input in ipairs(flags.problems(args)) do -- without --input, three layers of a real model
    names[index], problems[input.name] = input.name, input.problem
end

local function measure(point)
    local run = vea.attention(problems[point.input], {
        variant = "hopper",
        guard = false, -- which would take these heads out of INT8
        smooth_k = point.smooth:find("k") ~= nil,
        smooth_v = point.smooth:find("v") ~= nil,
        granularity = point.granularity,
        device = args.device,
    })
    local budget, row = run:error_budget(), {}
    for _, stage in ipairs { "q", "k", "v", "total" } do
        row[stage] = budget[stage].rel_l1
    end
    return row
end

local results = vea.sweep {
    axes = {
        { input = names },
        { smooth = { "none", "k", "k and v" } },
        { granularity = { "block", "warp", "thread" } },
    },
    run = measure,
    ignore = { "--only" }, -- which changes no row
}

local function cell(row)
    return ("%.1f (%.1f %.1f %.1f)"):format(100 * row.total, 100 * row.q, 100 * row.k, 100 * row.v)
end
print("Error of hopper against FP64 (rel-L1, in %): total (from Q, from K, from V)\n")
print(results:pivot { rows = { "smooth", "granularity" }, columns = "input", value = cell })
flags.save(args, results, { x = "granularity", y = "total", panel = "input" })
os.exit(results:failures()[1] and 1 or 0)
