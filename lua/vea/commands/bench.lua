--- `vea bench`: times variants on the GPU, after checking what they compute.

local errors = require "vea.base.errors"
local options = require "vea.base.options"

local M = {
    summary = "time variants on the GPU, alone and with quantization",
    common_flags = { "input" },
}

local HEADER =
    { "problem", "variant", "rel_l1", "kernel us", "spread", "TOPS", "quantized us", "spread", "TOPS" }
local CHECKED_ROWS, WORST_RIGHT_ERROR = 128, 0.5
local SHARE, LENGTH = { type = "number", min = 0, max = 1 }, { type = "integer", min = 1 }
local QUANTIZER =
    { q_granularity = true, balance = true, rotate = true, smooth_q = true, one_pass = true, guard = true }

---@param word string
---@return integer[]?, string?
local function pair(word)
    local first, second = word:match("^(%-?%d+),(%-?%d+)$")
    if not first then
        return nil, ("'%s' must be two integers with a comma between them"):format(word)
    end
    return { tonumber(first), tonumber(second) }
end

--- The flags of the generated problem: name, help, how to read the value, and what the help calls that.
local GENERATED = {
    { "batch", "Batch entries of the generated problem: 4, or 1 with --packed.", tonumber, "N" },
    { "heads", "Its query heads: 32.", tonumber, "N" },
    { "kv_heads", "Its KV heads: as many.", tonumber, "N" },
    { "length", "Its queries: 4096.", tonumber, "N" },
    { "kv_length", "Its keys: as many.", tonumber, "N" },
    { "head_dim", "Its head size: 128.", tonumber, "N" },
    { "v_dim", "V's head size: the same.", tonumber, "N" },
    { "window", "Keys seen before and after a row's own; --window=-1,9 has no left limit.", pair, "L,R" },
    { "packed", "Cut it into packed sequences of these lengths.", pair, "MIN,MAX" },
    { "padding", "Hide this share of the keys, on the left, with a mask.", tonumber, "SHARE" },
    { "block_mask", "Keep this share of the key blocks, with a block mask.", tonumber, "SHARE" },
    { "softcap", "Cap the logits.", tonumber, "C" },
    { "bias", "Add a bf16 bias for each query and key." },
    { "sinks", "Give each head a sink." },
}

---@param name string
---@return string
local function flag_of(name)
    return "--" .. name:gsub("_", "-")
end

--- Declares the command's arguments.
---@param parser any
function M.configure(parser)
    parser:argument("variant", "Variants, FILE.cu or FILE.py[:NAME]. Default: all that can run it."):args("*")
    for _, flag in ipairs(GENERATED) do
        if flag[3] then
            parser:option(flag_of(flag[1]), flag[2]):convert(flag[3]):argname(flag[4])
        else
            parser:flag(flag_of(flag[1]), flag[2])
        end
    end
    parser
        :option("--q-granularity", "Which queries share a scale.")
        :choices { "block", "warp", "thread", "row" }
    for _, name in ipairs { "balance", "rotate", "smooth_q", "one_pass" } do
        parser:flag(flag_of(name), ("Quantize with %s = true."):format(name))
    end
    parser
        :option("--bits", "The bits of the cache that `decode` reads: 4, 8 or 16, or K's and V's.")
        :argname("N[,N]")
        :convert(require("vea.shell.flags").cache_bits)
    parser:flag("--no-guard", "Time the bare arithmetic."):target("guard"):action("store_false")
    parser:option("--out-dtype", "The dtype of the result."):choices { "bf16", "f16", "f32" }
    parser
        :option("--splits", "The parts that the keys are cut into: auto, where the variant has splits.")
        :argname("N")
    parser
        :option("--seconds", "The most time to sample each figure for.", "0.5")
        :argname("N")
        :convert(tonumber)
    parser:option("--l2", "A cold L2 is emptied before each launch.", "hot"):choices { "hot", "cold" }
end

--- The problem that the flags describe, on the CPU.
---@param args table<string, any>
---@return vea.Problem
function M.generated(args)
    local workloads, create = require "vea.attention.workloads", require "vea.tensors.create"
    local plain = require("vea.attention.generate").generate {
        batch = args.batch or args.packed and 1 or 4,
        heads = args.heads or 32,
        kv_heads = args.kv_heads,
        q_len = args.length or 4096,
        kv_len = args.kv_length or args.length or 4096,
        head_dim = args.head_dim,
        v_dim = args.v_dim,
        layout = args.layout,
        dtype = "bf16",
    }
    local sizes, offsets = plain.sizes, nil
    local rows, keys = sizes.q_len, sizes.kv_len
    if args.packed then
        local least = options.value(args.packed[1], LENGTH, "--packed's MIN")
        local most = options.value(args.packed[2], { type = "integer", min = least }, "--packed's MAX")
        offsets = workloads.offsets(rows, least, most)
    end
    local padding = args.padding and options.value(args.padding, SHARE, "--padding")
    local kept = args.block_mask and options.value(args.block_mask, SHARE, "--block-mask")
    return plain:with {
        causal = args.causal,
        window = args.window,
        softcap = args.softcap,
        cu_seqlens_q = offsets,
        cu_seqlens_k = offsets,
        mask = padding and workloads.left_padding(sizes.batch, keys, padding),
        block_mask = kept and workloads.block_mask(rows, keys, kept),
        bias = args.bias and create.randn({ 1, 1, rows, keys }, { seed = 0, dtype = "bf16" }),
        sinks = args.sinks and create.randn({ sizes.heads }, { seed = 0 }),
    }
end

---@param args table<string, any>
---@return { name: string, problem: vea.Problem }[]
local function problems_of(args)
    if args.input then
        return require("vea.shell.flags").problems(args)
    end
    local problem = M.generated(args)
    print(problem)
    return { { name = "N(0,1)", problem = problem } }
end

--- The variants that are named, or else all that run on this GPU and take the problem and the options.
---@param named string[]
---@param problem vea.Problem
---@param asked table<string, any>
---@return string[]
local function variants_for(named, problem, asked)
    if named[1] or asked.bits then
        return named[1] and named or { "decode" }
    end
    local variants, names = require "vea.attention.variants", {}
    for _, name in ipairs(variants.variants(problem)) do
        local suits = variants.gpu_support(name)
        for option in pairs(asked) do
            suits = suits and variants.find(name).features[option]
        end
        names[#names + 1] = suits and name or nil
    end
    return names[1] and names or { variants.default() } -- which then says why it cannot
end

--- A row of the table. The error is that of the last rows of the last head, so that a wrong kernel's speed is
--- not taken for a result. A variant with no quantized inputs has the time of its whole call alone.
---@param variant vea.Variant
---@param problem vea.Problem
---@param asked table<string, any> options of `vea.attention`
---@param timing table<string, any> more options of `vea.bench`
---@return any[]
local function measure(variant, problem, asked, timing)
    local sizes, bench = problem.sizes, require("vea.attention.bench").bench
    local rows = { math.max(0, sizes.q_len - CHECKED_ROWS), sizes.q_len }
    local part = { batch = sizes.batch - 1, head = sizes.heads - 1, rows = rows }
    asked = options.merge({ splits = variant.features.splits and "auto" }, asked)
    local where = { variant = variant.name, device = "cuda", only = part }
    local run = require("vea.runs.run").attention(problem, options.merge(asked, where))
    local row =
        { variant.name, require("vea.compare.metrics").compare(run.out, problem:exact(part).out).rel_l1 }
    local alone = options.merge(timing, { splits = asked.splits, out_dtype = asked.out_dtype })
    for _, time in ipairs {
        run.inputs and bench(variant.name, run.inputs, alone) or false,
        bench(variant.name, problem, options.merge(asked, timing)),
    } do
        table.insert(row, time and ("%.1f"):format(time.median_us) or "-")
        table.insert(row, time and ("%.1f%%"):format(100 * time.spread) or "-")
        table.insert(row, time and ("%.1f"):format(time.tops) or "-")
    end
    return row
end

--- Runs the command.
---@param args table<string, any>
---@return integer
function M.run(args)
    for _, flag in ipairs(args.input and GENERATED or {}) do
        if args[flag[1]] then
            errors.usage("%s describes the generated problem, and --input gives another", flag_of(flag[1]))
        end
    end
    local variants, named, rows, status = require "vea.attention.variants", {}, {}, 0
    local asked = options.pick(args, QUANTIZER)
    asked.out_dtype, asked.splits = args.out_dtype, tonumber(args.splits) or args.splits
    asked.bits = args.bits
    for index, word in ipairs(args.variant) do
        named[index] = require("vea.user_kernels.load").variant(word)
    end
    local gpu = variants.gpus()[variants.gpu_ordinal("cuda", "vea bench") + 1]
    for _, entry in ipairs(problems_of(args)) do
        local problem = entry.problem:to "cuda"
        for _, name in ipairs(variants_for(named, problem, asked)) do
            local row = measure(variants.find(name), problem, asked, { l2 = args.l2, seconds = args.seconds })
            status = row[2] < WORST_RIGHT_ERROR and status or 1
            table.insert(rows, { entry.name, unpack(row) })
        end
    end
    print(("%s, %s L2; medians"):format(gpu.name, args.l2))
    print(require("vea.base.text").table(rows, { header = HEADER, align = "llrrrrrrr" }))
    if status ~= 0 then
        errors.notice("an output is wrong (rel_l1 is not under %g): run `vea check`", WORST_RIGHT_ERROR)
    end
    return status
end

return M
