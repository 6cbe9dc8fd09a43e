-- How the error of INT8/FP8 attention moves with its scales. Copy this file to start an experiment.
local flags = require "vea.shell.flags"
local known = require "vea.attention.variants"
local vea = require "vea"

local parser = flags.parser("Sweep the scales, and measure the error.", { "input", "device", "sweep" })
parser:option("--bound", "The rel-L1 error allowed at the safe settings (with --input: 0.1).", nil, tonumber)
parser:option("--variant", [[Another variant, a ready recipe, or a recipe's fields: '{ q = "int4" }'.]])
local args = parser:parse()

-- One knob turns at a time. The error must stay within its bound from `safe[1]` to `safe[2]`.
local knobs = {
    magnitude = { values = { 0.0625, 0.25, 1, 4, 16 }, safe = { 0, 1 } },
    q_clip = { values = { 0.25, 0.5, 0.75, 1, 2, 8 }, safe = { 1, 1 } },
    k_clip = { values = { 0.25, 0.5, 0.75, 1, 2, 8 }, safe = { 1, 1 } },
    v_range = { values = { 0.01, 0.1, 1, 2.25, 2.5, 8, 32, 448 }, safe = { 1, 2.25 } },
}

local names, problems, bounds, runs = {}, {}, {}, {} -- `vea -i` leaves these to look at
local function add_input(name, problem, bound)
    names[#names + 1], problems[name] = name, problem
    bounds[name] = args.bound or args.variant and math.huge or bound
end
if not args.input then
    for _, kind in ipairs { "normal", "outliers", "peaked", "sink" } do
        add_input(kind, vea.generate { kind = kind }, kind == "outliers" and 0.1 or 0.05)
    end
    local normal = problems.normal -- with equal weights on equal values, sums grow as fast as they can
    add_input("uniform", normal:with { q = normal.q * 0, v = normal.v / 64 + 1 }, 0.05)
end
for _, input in ipairs(flags.problems(args)) do -- without --input, three layers of a real model
    add_input(input.name, input.problem, args.input and 0.1 or 0.05)
end

-- reference and pipelined must agree bit for bit, but they take fewer problems than hopper does.
local variants, turned = { "reference", "pipelined" }, { "magnitude", "q_clip", "k_clip", "v_range" }
if args.variant then
    variants, turned = { flags.variant(args.variant) }, { "magnitude" }
    local probe = vea.generate { q_len = 1, kv_len = 1, head_dim = 16 }
    for _, knob in ipairs { "q_clip", "k_clip", "v_range" } do
        local tried = { variant = variants[1], [knob] = 2, device = args.device }
        turned[#turned + 1] = pcall(vea.attention, probe, tried) and knob or nil
    end
    -- What is safe for it is not known, so --bound holds only at its own settings.
    local own, ranges = known.find(variants[1]).defaults.v_range or 1, knobs.v_range.values
    knobs.magnitude.safe, knobs.v_range.safe = { 1, 1 }, { own, own }
    local at = 1
    while ranges[at] and ranges[at] < own do
        at = at + 1
    end
    if ranges[at] ~= own then
        table.insert(ranges, at, own)
    end
end
for _, name in ipairs(names) do
    local reason = variants[2] and known.lacks("pipelined", problems[name])
    if reason then
        print(("Using hopper: %s, which %s has.\n"):format(reason, name))
        variants, knobs.v_range.safe[2] = { "hopper" }, 448
    end
end
for _, name in ipairs(names) do
    runs[name] = vea.attention(problems[name], { variant = variants[#variants], device = args.device })
end

local function measure(point, truth)
    local problem, options, value = problems[point.input], {}, point.value
    if point.knob == "magnitude" then
        problem = problem:with { q = problem.q * value, k = problem.k * value, v = problem.v * value }
    else
        options[point.knob] = value
    end
    options.variant, options.device = point.variant, args.device
    if not args.variant then
        options.guard = false -- it would hide what the knobs do
    end
    local run = vea.attention(problem, options)
    local row, safe = vea.compare(run.out, truth(problem).out), knobs[point.knob].safe
    row.note = value >= safe[1] and value <= safe[2] and (args.variant and "own" or "safe") or ""
    if point.variant == variants[2] then
        row.agrees = not vea.first_divergence(run, vea.run("reference", run.inputs, { device = args.device }))
    end
    return row
end

local results = vea.sweep {
    axes = {
        { input = names },
        { variant = variants },
        { knob = turned },
        { value = function(point) return knobs[point.knob].values end },
    },
    run = measure,
    columns = { "rel_l1", "cosine", "max_abs", "rmse", "nonfinite", "agrees" },
    ignore = { "--bound", "--only" }, -- these change no row; a resume notices every other flag and file
}

-- The variants must agree, so the table shows one. A shard may hold points of only the other.
local shown = results:filter { variant = variants[#variants] }
shown = shown[1] and shown or results
local function cell(row)
    return row.nonfinite > 0 and "INF" or ("%.1f"):format(100 * row.rel_l1)
end
print(("Error against FP64 (rel-L1, in %%), computed on %s\n"):format(runs[names[1]].device))
print(shown:pivot { rows = { "knob", "value", "note" }, columns = "input", value = cell })
print [[

magnitude       multiplies Q, K and V: the larger the logits, the more one INT8 step matters
q_clip, k_clip  where INT8 ends, relative to the largest value: below 1 clips, above 1 wastes steps
v_range         what V's largest value becomes in FP8: too small and the others underflow
INF             the output is not finite: above v_range 2.25, pipelined's FP16 sums of P x V can overflow
]]
flags.save(args, results, function()
    return shown:plot { x = "value", y = "rel_l1", panel = "knob", log_x = true, log_y = true, width = 900 }
end)

local faults = results:filter(function(row)
    local within_bound = not row.failure and (row.note == "" or row.rel_l1 <= bounds[row.input])
    return not within_bound or row.agrees == false
end)
if faults[1] then
    local columns = { "input", "variant", "knob", "value", "rel_l1", variants[2] and "agrees" }
    io.stderr:write("FAILED: these points are over their bound, or the variants differ there:\n")
    io.stderr:write(faults:select(columns):text(), "\n")
    os.exit(1)
end
local agreed = #results:filter(function(row) return row.agrees end)
local agreement = ("; pipelined and reference gave the same bits all %d times"):format(agreed)
if args.bound or not args.variant then
    print(("Within bounds where safe%s."):format(variants[2] and agreement or ""))
end
