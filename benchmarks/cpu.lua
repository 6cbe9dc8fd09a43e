-- Times the CPU models and FP64 attention beside NumPy's float64 attention.

local files = require "vea.base.files"
local json = require "vea.base.json"
local paths = require "vea.base.paths"
local process = require "vea.base.process"
local text = require "vea.base.text"
local vea = require "vea"

local parser = require("vea.shell.flags").parser("Times the CPU models and FP64 attention beside NumPy.")
parser:option("--length", "Queries and keys.", "2048", tonumber)
parser:option("--heads", "Heads.", "8", tonumber)
parser:option("--kind", "The kind of data, as in vea.generate.", "normal")
parser:option("--threads", "Threads to compare with one.", "2", tonumber)
parser:option("--repeats", "Each time is the best of so many.", "3", tonumber)
parser:option("--path", "The vector path; by default the best."):choices(vea.cpu().paths)
local args = parser:parse()

local HERE = paths.experiments() .. "/../benchmarks"
local best_times = dofile(HERE .. "/timer.lua")

--- How far the process's peak memory rises while `action` runs, in bytes.
---@param action fun(): any
---@return number
local function memory_growth(action)
    local function peak()
        return 1024 * files.read("/proc/self/status"):match("VmHWM:%s*(%d+)")
    end
    collectgarbage()
    local reset = assert(io.open("/proc/self/clear_refs", "w"))
    reset:write("5")
    reset:close()
    local before = peak()
    action()
    return peak() - before
end

--- NumPy's times with that many threads, and its output.
---@param problem vea.Problem
---@param threads integer
---@return table times, vea.Tensor out
local function time_numpy(problem, threads)
    local env = { OMP_NUM_THREADS = tostring(threads), GOTO_NUM_THREADS = false }
    for name in process.output({ "env" }):gmatch("%f[%w_]OPENBLAS_[%w_]+") do
        env[name] = false
    end
    return unpack(files.with_temporary_folder(function(folder)
        local script, stored, out =
            HERE .. "/yardsticks/numpy_attention.py", folder .. "/qkv.npz", folder .. "/out.npy"
        vea.save(stored, { q = problem.q, k = problem.k, v = problem.v })
        local report = process.output(
            { "python3", script, stored, out, tostring(args.repeats) },
            { env = env }
        )
        return { json.decode(report), vea.load(out):clone() }
    end))
end

--- What is timed: each has a name, a function that gives the output, and a bound on that output's error.
---@param key_count integer
---@return vea.Problem problem, table[] jobs
local function prepare(key_count)
    local problem =
        vea.generate { kind = args.kind, heads = args.heads, q_len = args.length, kv_len = key_count }
    local jobs = {}
    for _, variant in ipairs(vea.variants()) do
        if variant ~= "reference" then -- it shares pipelined's model
            local inputs = problem:quantize(variant)
            local function run()
                return vea.run(variant, inputs, { device = "cpu" }).out
            end
            table.insert(jobs, { name = variant, run = run, bounds = { cosine = 0.99 } })
        end
    end
    local function exact()
        return problem:exact({ device = "cpu" }).out
    end
    table.insert(jobs, { name = "exact", run = exact, bounds = { max_abs = 1e-11 } })
    return problem, jobs
end

local problem, jobs = prepare(args.length)
local scores = args.heads * args.length ^ 2
local path = vea.cpu({ path = args.path }).path
print(
    ("%s data, %d heads, length %d, head size 128, path %s"):format(args.kind, args.heads, args.length, path)
)

local rows, alone = {}, {}
for _, threads in ipairs { 1, args.threads } do
    vea.cpu { threads = threads }
    local numpy, truth = time_numpy(problem, threads)
    local function add_row(name, times)
        alone[name] = alone[name] or times.wall
        local per_score = times.cpu / scores * 1e9
        rows[#rows + 1] =
            { name, threads, times.wall, per_score, times.wall / numpy.wall, alone[name] / times.wall }
    end
    add_row(numpy.name, numpy)
    for _, job in ipairs(jobs) do
        vea.expect(job.run(), truth, job.bounds)
        add_row(job.name, best_times(job.run, args.repeats))
    end
end
print(
    text.table(
        rows,
        { header = { "", "threads", "seconds", "CPU ns a score", "of NumPy's time", "speed-up" } }
    )
)

print("\nWith ten times the keys; memory is the peak beyond the inputs, with the output in it")
rows = {}
for index, job in ipairs(select(2, prepare(10 * args.length))) do
    local short = jobs[index].run
    local before, after = best_times(short, args.repeats), best_times(job.run, args.repeats)
    local memory_before, memory = text.bytes(memory_growth(short)), text.bytes(memory_growth(job.run))
    rows[index] = { job.name, after.wall / before.wall, after.cpu / before.cpu, memory_before, memory }
end
print(text.table(rows, { header = { "", "time grows", "CPU time grows", "memory before", "memory" } }))

if process.find("luajit") then
    local function start_up(program)
        return best_times(function()
            process.output { "sh", "-c", 'for i in $(seq 50); do "$0" -e ""; done', program }
        end, args.repeats).wall / 50 * 1e3
    end
    local ours, theirs = start_up(paths.program()), start_up("luajit")
    print(("\nStart-up: vea %.2f ms, luajit %.2f ms, ratio %.2f"):format(ours, theirs, ours / theirs))
end
