--- `vea bench`: times variants on the GPU, after checking what they compute.

local M = {
    summary = "time variants on the GPU, alone and with quantization",
    common_flags = { "input" },
}

local HEADER =
    { "problem", "variant", "rel_l1", "kernel us", "spread", "TOPS", "quantized us", "spread", "TOPS" }
local CHECKED_ROWS, WORST_RIGHT_ERROR = 128, 0.5

--- Declares the command's arguments.
---@param parser any
function M.configure(parser)
    parser:argument("variant", "Variants, or .cu files. Default: all that can run it."):args("*")
    for _, size in ipairs {
        { "--batch", "Batch entries of the generated problem.", "4" },
        { "--heads", "Its query heads.", "32" },
        { "--kv-heads", "Its KV heads. Default: as many." },
        { "--length", "Its queries.", "4096" },
        { "--kv-length", "Its keys. Default: as many." },
        { "--head-dim", "Its head size.", "128" },
        { "--seconds", "The most time to sample each figure for.", "0.5" },
    } do
        parser:option(size[1], size[2], size[3]):argname("N"):convert(tonumber)
    end
    parser:option("--l2", "A cold L2 is emptied before each launch.", "hot"):choices { "hot", "cold" }
end

---@param args table<string, any>
---@return { name: string, problem: vea.Problem }[]
local function problems_of(args)
    if args.input then
        return require("vea.shell.flags").problems(args)
    end
    local problem = require("vea.attention.generate").generate {
        batch = args.batch,
        heads = args.heads,
        kv_heads = args.kv_heads,
        q_len = args.length,
        kv_len = args.kv_length or args.length,
        head_dim = args.head_dim,
        causal = args.causal,
        layout = args.layout,
        dtype = "bf16",
    }
    print(problem)
    return { { name = "N(0,1)", problem = problem } }
end

--- The variants that are named, or else all that run on this GPU and take this head size.
---@param named string[]
---@param head_dim integer
---@return string[]
local function variants_for(named, head_dim)
    if named[1] then
        return named
    end
    local variants, names = require "vea.attention.variants", {}
    for _, name in ipairs(variants.variants()) do
        if variants.gpu_support(name) and head_dim <= variants.find(name).max_head_dim then
            table.insert(names, name)
        end
    end
    return names[1] and names or { variants.default() } -- which then says why it cannot
end

--- The error of the last rows of the last head, so that a wrong kernel's speed is not taken for a result.
---@param variant string
---@param inputs vea.Inputs
---@return number
local function sampled_error(variant, inputs)
    local sizes = inputs.sizes
    local rows = { math.max(0, sizes.q_len - CHECKED_ROWS), sizes.q_len }
    local part = { batch = sizes.batch - 1, head = sizes.heads - 1, rows = rows }
    local run = require("vea.runs.run").run(variant, inputs, { device = "cuda", only = part })
    return require("vea.judge.compare").compare(run.out, inputs.problem:exact(part).out).rel_l1
end

--- Runs the command.
---@param args table<string, any>
---@return integer
function M.run(args)
    local variants, bench = require "vea.attention.variants", require("vea.attention.bench").bench
    local named, rows, status = {}, {}, 0
    for index, word in ipairs(args.variant) do
        local is_source = require("vea.base.paths").extension(word) == "cu"
        named[index] = is_source and require("vea.kernels.compile").kernel(word) or word
    end
    local gpu = variants.gpus()[variants.gpu_ordinal("cuda", "vea bench") + 1]
    for _, entry in ipairs(problems_of(args)) do
        local problem = entry.problem:to "cuda"
        for _, variant in ipairs(variants_for(named, problem.sizes.head_dim)) do
            local inputs = problem:quantize(variant)
            local row = { entry.name, variant, sampled_error(variant, inputs) }
            status = row[3] < WORST_RIGHT_ERROR and status or 1
            for _, subject in ipairs { inputs, problem } do
                local timing = bench(variant, subject, { l2 = args.l2, seconds = args.seconds })
                table.insert(row, ("%.1f"):format(timing.median_us))
                table.insert(row, ("%.1f%%"):format(100 * timing.spread))
                table.insert(row, ("%.1f"):format(timing.tops))
            end
            table.insert(rows, row)
        end
    end
    print(("%s, %s L2; medians"):format(gpu.name, args.l2))
    print(require("vea.base.text").table(rows, { header = HEADER, align = "llrrrrrrr" }))
    if status ~= 0 then
        require("vea.base.errors").notice(
            "an output is wrong (rel_l1 is not under %g): run `vea check`",
            WORST_RIGHT_ERROR
        )
    end
    return status
end

return M
