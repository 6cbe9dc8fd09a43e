-- Times the NVFP4 recipe beside `exact`, and on the CPU beside the same arithmetic in PyTorch.
local files = require "vea.base.files"
local flags = require "vea.shell.flags"
local paths = require "vea.base.paths"
local process = require "vea.base.process"
local text = require "vea.base.text"
local vea = require "vea"

local parser = flags.parser("Time the NVFP4 recipe beside exact and PyTorch.")
parser:option("--device", "On the CPU it takes the CPU time of one thread.", "cpu"):choices { "cpu", "cuda" }
parser:option("--path", "The vector path; by default the best. PyTorch keeps to AVX2 under avx2.")
    :choices(vea.cpu().paths)
parser:option("--length", "Queries and keys.", "2048", tonumber)
parser:option("--heads", "Heads.", "8", tonumber)
parser:option("--repeats", "Each time is the best of so many, taken by turns.", "5", tonumber)
local args = parser:parse()

local HERE = paths.experiments() .. "/../benchmarks"
local best_times = dofile(HERE .. "/timer.lua")
local on_cpu = args.device == "cpu"
local fp4 = vea.recipe {
    name = "fp4",
    q = "nvfp4",
    k = "nvfp4",
    v = "nvfp4",
    p = { format = "nvfp4", outer = { 1, 0 } },
    smooth_q = true,
    smooth_k = true,
}
local problem =
    vea.generate { heads = args.heads, q_len = args.length, kv_len = args.length, device = args.device }
vea.cpu { threads = on_cpu and 1 or nil, path = args.path }

local function run(variant, device)
    local where = { variant = variant, device = device }
    return variant and vea.attention(problem, where).out or problem:exact(where).out
end

local names, best, other = {}, {}, nil
local function keep(name, seconds)
    names[#names + 1] = not best[name] and name or nil
    best[name] = math.min(best[name] or math.huge, seconds)
end

local function time_pytorch(folder)
    local stored, out = folder .. "/qkv.safetensors", folder .. "/out.npy"
    vea.save(stored, { q = problem.q, k = problem.k, v = problem.v })
    local avx2 = { ATEN_CPU_CAPABILITY = "avx2", MKL_ENABLE_INSTRUCTIONS = "AVX2" }
    local printed = process.output(
        { "python3", HERE .. "/yardsticks/torch_nvfp4.py", stored, out },
        { env = args.path == "avx2" and avx2 or nil }
    )
    local in_fp64, in_fp32 = printed:match("(%S+)\n(%S+)")
    keep("fp4 in PyTorch, FP64", tonumber(in_fp64))
    keep("fp4 in PyTorch, FP32", tonumber(in_fp32))
    other = vea.load(out):clone()
end

for _ = 1, args.repeats do
    for _, name in ipairs {
        "exact",
        fp4,
        vea.recipe { name = "empty" },
        vea.recipes.sage2_int8,
        vea.recipes.fa3,
    } do
        local times = best_times(function()
            run(name ~= "exact" and name or nil, args.device)
        end, 1)
        keep(name, on_cpu and times.cpu or times.wall)
    end
    if on_cpu then
        files.with_temporary_folder(time_pytorch)
    end
end

-- FP32 moves a few values across a tie.
local difference =
    vea.expect(run(fp4, args.device), other or run(fp4, "cpu"), { rel_l1 = on_cpu and 1e-3 or 1e-9 })

local rows = {}
for index, name in ipairs(names) do
    rows[index] = { name, 1e3 * best[name], best[name] / best.exact }
end
local place = on_cpu and "one thread, " .. vea.cpu().path or vea.gpus()[1].name
print(("%d heads, length %d, head size 128, on %s"):format(args.heads, args.length, place))
print(text.table(rows, { header = { "", "ms", "of exact's time" } }))
print(("fp4 differs from %s by %.2g rel-L1"):format(on_cpu and "PyTorch" or "the CPU", difference.rel_l1))
