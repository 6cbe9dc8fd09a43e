-- What a sliding window and a block mask cost in error, and what they save in time, on real tensors.
local flags = require "vea.shell.flags"
local vea = require "vea"

local parser = flags.parser("Sweep window size and block sparsity.", { "input", "device", "sweep" })
parser:option("--variant", "The variant to run.", "hopper")
parser:option("--stretch", "Time with each token repeated N times: 64 on a GPU, else 4.", nil, tonumber)
parser:option("--masks", "Draw each point's mask, for the first input, into this folder."):argname("FOLDER")
local args = parser:parse()

local BLOCK = 16 -- tokens; stretched, a block covers whole tiles
local names, problems = {}, {}
for index, input in ipairs(flags.problems(args)) do -- without --input, three layers of a real model
    names[index], problems[input.name] = input.name, input.problem
end

local PATTERNS, SHARES = { "window", "blocks" }, { 1, 0.5, 0.25, 0.125 }
local function mask_path(pattern, kept)
    return ("%s/%s-%g.png"):format(args.masks, pattern, kept)
end
for _, pattern in ipairs(args.masks and PATTERNS or {}) do
    for _, kept in ipairs(SHARES) do
        require("vea.base.files").declare_output(mask_path(pattern, kept), "png", "--masks")
    end
end

local function by_head(problem, name)
    return problem.layout == "bnhd" and problem[name]:transpose(1, 2) or problem[name]
end

-- A block of rows keeps the first key block and its own, and then those with the highest q . k between block
-- means, up to a share of those that it could see.
local function best_blocks(problem, share)
    local sizes, q, k = problem.sizes, by_head(problem, "q"):to("f32"), by_head(problem, "k"):to("f32")
    local down, across = math.ceil(sizes.q_len / BLOCK), math.ceil(sizes.kv_len / BLOCK)
    local function mean(tensor, block)
        return tensor:slice(2, block * BLOCK, math.min((block + 1) * BLOCK, tensor.shape[3])):mean(2)
    end
    local mask = vea.zeros({ sizes.batch, sizes.heads, down, across }, { dtype = "u8" })
    for row = 0, down - 1 do
        local own = problem.causal == "top_left" and row or row + across - down
        local last, scores = problem.causal and math.min(own, across - 1) or across - 1, {}
        local grouped = mean(q, row):reshape { sizes.batch, sizes.kv_heads, -1, sizes.head_dim }
        for block = 0, last do
            local keys = mean(k, block):reshape { sizes.batch, sizes.kv_heads, 1, sizes.head_dim }
            scores[block] = (grouped * keys):sum(3):reshape({ -1 }):totable()
        end
        for head = 0, sizes.batch * sizes.heads - 1 do
            local order = {}
            for block = 0, last do
                order[block + 1] =
                    { block, (block == 0 or block == own) and 1e300 or scores[block][head + 1] }
            end
            table.sort(order, function(a, b)
                return a[2] > b[2]
            end)
            for rank = 1, math.min(math.max(math.ceil(share * #order), 2), #order) do
                mask:set(math.floor(head / sizes.heads), head % sizes.heads, row, order[rank][1], 1)
            end
        end
    end
    return mask
end

-- The pattern's fields when each token stands `times` times.
local function pattern_of(point, times)
    local problem = problems[point.input]
    if point.kept == 1 then
        return {}
    elseif point.pattern == "window" then
        local reach = math.ceil(point.kept * problem.sizes.kv_len * times / (problem.causal and 1 or 2))
        return { window = { reach - 1, reach - 1 } }
    end
    return { block_mask = best_blocks(problem, point.kept), block_size = { BLOCK * times, BLOCK * times } }
end

local function stretched(problem, times)
    local fields = { causal = problem.causal, scale = problem.scale }
    for _, name in ipairs { "q", "k", "v" } do
        local tensor = by_head(problem, name)
        local batch, heads, rows, channels = unpack(tensor.shape)
        tensor = tensor:contiguous():reshape { batch, heads, rows, 1, channels }
        fields[name] = tensor:expand({ batch, heads, rows, times, channels }):clone()
        fields[name] = fields[name]:reshape { batch, heads, rows * times, channels }
    end
    return vea.problem(fields)
end

local on_gpu
local function milliseconds(problem)
    if on_gpu then
        return vea.bench(args.variant, problem:to("cuda"):quantize(args.variant)).median_us / 1000
    end
    local inputs = problem:quantize(args.variant)
    local started = os.clock()
    vea.run(args.variant, inputs, { device = "cpu" })
    return 1000 * (os.clock() - started)
end

local function measure(point, truth)
    local dense = problems[point.input]
    local sparse = dense:with(pattern_of(point, 1))
    local run = vea.attention(sparse, { variant = args.variant, device = args.device })
    on_gpu = run.gpu ~= nil
    local times = args.stretch or on_gpu and 64 or 4
    local long = stretched(dense, times):with(pattern_of(point, times))
    local picture = vea.mask_picture(long, { variant = args.variant })
    if args.masks and point.input == names[1] then
        picture:save(mask_path(point.pattern, point.kept))
    end
    local visited = picture.tiles.full + picture.tiles.partial
    return {
        total = vea.compare(run.out, truth(dense).out).rel_l1,
        rounding = vea.compare(run.out, truth(sparse).out).rel_l1,
        tiles = visited / (visited + picture.tiles.skipped),
        ms = milliseconds(long),
    }
end

local gpu = args.device ~= "cpu" and vea.gpus()[1]
local results = vea.sweep {
    axes = { { input = names }, { pattern = PATTERNS }, { kept = SHARES } },
    run = measure,
    columns = { "total", "rounding", "tiles", "ms" },
    settings = { gpu = gpu and gpu.name or nil }, -- the times depend on it
    ignore = { "--only", "--masks" },
}

local function cell(row)
    return ("%.1f (%.1f) %3.0f%% %.3g ms"):format(
        100 * row.total,
        100 * row.rounding,
        100 * row.tiles,
        row.ms
    )
end
print("Rel-L1 in % against dense FP64 (against FP64 with the same mask), tiles visited, and time\n")
print(results:pivot { rows = { "pattern", "kept" }, columns = "input", value = cell })
print(
    ([[

kept  the share of the keys that the window spans, or of the visible blocks that the block mask keeps
The tiles (of the first head) and the kernel's time, %s, are those of
the input with each token repeated, and with no mask of its own but a causal one.]]):format(
        on_gpu and "on the GPU" or "on the CPU model"
    )
)
flags.save(args, results, { x = "kept", y = "total", panel = "pattern", log_x = true, log_y = true })
os.exit(results:failures()[1] and 1 or 0)
