-- How much of each kernel's work runs side by side, from the clocks that its warps record.
-- Fresh clocks need a GPU. Anywhere else, give runs that were saved with their clocks.
local files = require "vea.base.files"
local flags = require "vea.shell.flags"
local vea = require "vea"

local parser = flags.parser("Show the overlap in each kernel's pipeline.")
parser:argument("runs", "Saved runs to read, in place of running on the GPU."):args("*")
parser:option("--keys", "The length of a fresh run.", "2048", tonumber)
parser:option("--save", "Write each run, picture and Chrome trace to this folder."):argname("FOLDER")
local args = parser:parse()

local runs = {}
for index, path in ipairs(args.runs) do
    files.declare_input(path)
    runs[index] = vea.load_run(path)
end
if #runs == 0 then
    local gpus, reason = vea.gpus()
    if #gpus == 0 then
        error(("fresh clocks need a GPU, or give runs that --save wrote on one; %s"):format(reason), 0)
    end
    local problem = vea.generate { q_len = 384, kv_len = args.keys, dtype = "bf16" }
    for _, variant in ipairs(vea.variants()) do
        -- Any other checkpoint would slow the kernel, and bend its timeline.
        local options = { variant = variant, device = "cuda", capture = { names = { "clocks" } } }
        local ok, run = pcall(vea.attention, problem, options)
        runs[#runs + 1] = ok and run or print(("%s is left out: %s\n"):format(variant, run))
    end
end

local stems, counts = {}, {}
for index, run in ipairs(args.save and runs or {}) do
    local name = run.variant:gsub("[^%w_-]", "_")
    counts[name] = (counts[name] or 0) + 1
    stems[index] = ("%s/%s%s"):format(args.save, name, counts[name] > 1 and "." .. counts[name] or "")
    files.make_folder(args.save)
    for extension, kind in pairs { png = "png", json = "trace", safetensors = "run" } do
        local path = stems[index] .. "." .. extension
        files.declare_output(path, kind, "--save " .. path)
    end
end

local rows = {}
for index, run in ipairs(runs) do
    local timeline = run:timeline()
    print(tostring(timeline) .. "\n")
    local keys = (timeline.tiles[2] - timeline.tiles[1]) * run.geometry.tile_keys
    local overlap = timeline.overlap and ("%.0f%%"):format(100 * timeline.overlap) or "-"
    rows[index] = { run.variant, math.floor(64 * timeline.cycles / keys), overlap, timeline.limiting }
    if args.save then
        local stem = stems[index]
        timeline:save(stem .. ".png"):save(stem .. ".json")
        run:save(stem .. ".safetensors")
    end
end
local header = { "variant", "cycles per 64 keys", "overlap", "limited by" }
print(require("vea.base.text").table(rows, { header = header }))
os.exit(rows[1] and 0 or 1)
