--- Flags for commands and experiments, on lua-argparse, with the groups that many of them share.

local argparse = require "argparse"
local errors = require "vea.base.errors"
local files = require "vea.base.files"
local invocation = require "vea.base.invocation"
local options = require "vea.base.options"
local paths = require "vea.base.paths"

local M = {}

local SAMPLE = "/data/smollm2-135m.safetensors"

---@param text string
---@return table? mask in an array, since argparse takes false for a failure
---@return string? problem
local function read_causal(text)
    local masks = { ["true"] = true, ["false"] = false, top_left = "top_left", bottom_right = "bottom_right" }
    if masks[text] == nil then
        return nil, ("--causal takes nothing, top_left, bottom_right or false, not '%s'"):format(text)
    end
    return { masks[text] }
end

---@type table<string, fun(parser: table)>
local groups = {}

function groups.input(parser)
    parser
        :option("--input", "Take q, k and v from this safetensors or .npz file, or folder of .npy files.")
        :argname("FILE")
    parser
        :option("--causal", "Mask --input; MASK is top_left, bottom_right or false. Default: as it says.")
        :args("?")
        :argname("MASK")
        :convert(read_causal)
        :action(function(args, _, given)
            args.causal = not given[1] or given[1][1]
        end)
    parser:option("--layout", "The order of the axes of --input."):choices { "bhnd", "bnhd" }
    parser:option("--names", "What q, k and v are called in --input."):argname("Q,K,V")
    parser:option("--only", "Take only these layers of the file, such as layers.0."):args("+"):argname("NAME")
end

function groups.device(parser)
    parser
        :option("--device", "Where to run; cpu is the bit-exact model.", "auto")
        :choices { "auto", "cpu", "cuda" }
end

function groups.sweep(parser)
    parser:option("--csv", "Write the rows as CSV."):argname("FILE")
    parser
        :option("--json", "Write the rows as JSON, or as JSON Lines if FILE ends in .jsonl.")
        :argname("FILE")
    parser:option("--plot", "Draw the result, as .png or .svg."):argname("FILE"):convert(function(path)
        local extension = paths.extension(path)
        if extension ~= "png" and extension ~= "svg" then
            return nil, ("--plot takes a .png or .svg file, not '%s'"):format(path)
        end
        return path
    end)
    parser
        :option("--results", "Add each row to this JSON Lines file as it comes, and resume from it.")
        :argname("FILE")
    parser:flag("--keep-rows", "Resume even though the code has changed: the finished rows are still right.")
    parser
        :option("--shard", "Run only part I of N, counting from 0. Default: as a Slurm job array says.")
        :argname("I/N")
end

--- Declares the files that the shared flags name, so that a clash is found before the work.
---@param args table<string, any>
---@param has table<string, boolean> the parser's groups
local function declare_files(args, has)
    if has.input and args.input then
        files.declare_input(args.input)
    end
    local picture = has.sweep and args.plot and paths.extension(args.plot)
    local kinds = has.sweep and { csv = "csv", json = "sweep", results = "sweep", plot = picture } or {}
    for _, name in ipairs(options.names(kinds)) do
        if args[name] then
            files.declare_output(args[name], kinds[name], "--" .. name)
        end
    end
end

--- An argparse parser whose errors exit with status 2. `common` names groups of flags to add:
--- "input" (--input, --causal, --layout, --names, --only; see `problems`), "device" (--device), and
--- "sweep" (--csv, --json, --plot, see `save`; --results, --keep-rows and --shard, which vea.sweep reads).
---@param description string
---@param common? string[]
---@param name? string what follows `vea` in the usage line; by default the script
---@return table
function M.parser(description, common, name)
    name = "vea " .. (name or _G.arg and _G.arg[0] or "SCRIPT")
    local parser = argparse(name, description):usage_max_width(100):help_max_width(100)
    function parser.error(_, message)
        errors.usage("%s (see %s --help)", message:gsub("\nDid", "; did"), name)
    end
    local has = {}
    for _, group in ipairs(common or {}) do
        groups[options.value(group, { one_of = options.names(groups) }, "a group of flags")](parser)
        has[group] = true
    end
    local parse = parser.parse
    function parser.parse(self, words)
        local args = parse(self, words)
        declare_files(args, has)
        invocation.flags = options.merge(args)
        return args
    end
    return parser
end

--- Beside the script if it is there, since the program may have been copied away from its experiments.
---@return string
local function sample_path()
    local beside_script = paths.folder_of(_G.arg and _G.arg[0] or "") .. SAMPLE
    return paths.exists(beside_script) and beside_script or paths.experiments() .. SAMPLE
end

--- Converts the word of `--bits` for a cache: one width, or those of K and V with a comma between them.
---@param word string
---@return integer|integer[]|nil bits, string? failure
function M.cache_bits(word)
    local k, v = word:match("^(%d+),(%d+)$")
    local bits = k and { tonumber(k), tonumber(v) } or tonumber(word:match("^%d+$"))
    return bits, ("--bits must be 4, 8 or 16, or a pair such as 8,4, not '%s'"):format(word)
end

--- The problems that the "input" flags ask for, as `vea.load_problems` gives them. Without --input, those
--- of the sample: three layers of a small language model.
---@param args table<string, any>
---@param sample? string the file to take in its place
---@return { name: string, problem: table }[]
function M.problems(args, sample)
    local reading = { causal = args.causal, layout = args.layout, names = args.names }
    if not args.input and next(reading) then
        errors.usage("--%s describes the file of --input, and there is none", (next(reading)))
    end
    reading.only = args.only
    local path = args.input or sample or sample_path()
    files.declare_input(path)
    return (require("vea.attention.problem_file").load_problems(path, reading))
end

--- The same by file: that of --input, or else each real model's sample.
---@param args table<string, any>
---@return { name: string, problems: { name: string, problem: table }[] }[]
function M.samples(args)
    if args.input then
        return { { name = paths.base_name(args.input), problems = M.problems(args) } }
    end
    local folder, samples = paths.folder_of(sample_path()), {}
    for _, file in ipairs(files.list(folder)) do
        local name = file:match("^(.*)%.safetensors$")
        samples[#samples + 1] = name and { name = name, problems = M.problems(args, folder .. "/" .. file) }
    end
    return samples
end

--- The variant that a word means: a name, a kernel's file, or a recipe's fields such as '{ q = "int4" }'.
---@param word string
---@return string
function M.variant(word)
    return require("vea.user_kernels.load").variant(word)
end

--- Writes what --csv, --json and --plot ask for.
---@param args table<string, any>
---@param results vea.Results
---@param plot? table|fun(): vea.Picture the options of `results:plot`, or a function that draws
function M.save(args, results, plot)
    if args.csv then
        results:save(args.csv, { format = "csv" })
    end
    if args.json then
        results:save(args.json, { format = paths.extension(args.json) == "jsonl" and "jsonl" or "json" })
    end
    if args.plot then
        local picture = type(plot) == "function" and plot() or results:plot(plot --[[@as table?]])
        picture:save(args.plot)
    end
end

return M
