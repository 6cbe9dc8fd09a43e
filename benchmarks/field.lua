-- The table of the field: every kernel under the same check, and by its error and its speed.
local files = require "vea.base.files"
local flags = require "vea.shell.flags"
local json = require "vea.base.json"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local pattern = require "vea.attention.pattern"
local process = require "vea.base.process"
local variants = require "vea.attention.variants"
local vea = require "vea"

local PEERS = { "sdpa_flash", "sdpa_efficient", "sdpa_cudnn", "flash3", "flash3_fp8", "sage", "cudnn_fp8" }
local TEMPLATE, TIMEOUT = "Triton template", 120

local parser = flags.parser(
    "Check and time PyTorch's back ends, other libraries, the Triton template and vea's variants."
)
parser:argument("kernel", "Variants, files, or functions of peers.py. Default: all."):args("*")
parser:option("--groups", "Check only these groups of cases."):args("+")
parser:option("--jobs", "How many kernels to check at once.", "4"):convert(tonumber)
parser:flag("--row", "Print one kernel's row as JSON, without its speed.")
local args = parser:parse()

---@param word string
---@param folder string for the template's file
---@return string
local function variant_of(word, folder)
    local is_peer = word == "sdpa_math"
        or ("," .. table.concat(PEERS, ",") .. ","):find("," .. word .. ",", 1, true)
    if word == TEMPLATE then
        word = folder .. "/template.py"
        files.write_atomic(word, require("vea.user_kernels.templates").files(word, "reference")[word])
    end
    return require("vea.user_kernels.load").variant(
        is_peer and paths.experiments() .. "/../benchmarks/peers.py:" .. word or word
    )
end

--- The worst head's rel-L1, against FP64 of the same bf16 values; nil if the kernel does not take a head.
---@param variant string
---@param problems { problem: vea.Problem }[]
---@return number?
local function worst_error(variant, problems)
    local worst = 0
    for _, entry in ipairs(problems) do
        local problem, sizes = entry.problem, entry.problem.sizes
        for head = 0, sizes.heads - 1 do
            local fields, kv_head =
                pattern.of_head(problem, 0, head), math.floor(head * sizes.kv_heads / sizes.heads)
            for name, index in pairs { q = head, k = kv_head, v = kv_head } do
                fields[name] = problem[name]:slice(0, 0, 1):slice(1, index, index + 1):to("bf16"):contiguous()
            end
            local one = vea.problem(fields)
            local ok, run = pcall(vea.attention, one, { variant = variant })
            if not ok then
                return nil
            end
            local size = vea.compare(run.out, one:exact().out).rel_l1
            worst = size <= worst and worst or size
        end
    end
    return worst
end

--- vea's own variants get the black-box check too, so that the rows can be compared.
---@param variant string
---@return table<string, any>
local function judged(variant)
    local job = { variant = variant, timeout = TIMEOUT, seed = 0, groups = {} }
    job.bits = require("vea.explain.arithmetics").of_variant(variant).bits or 8
    job.device = variants.gpu_support(variant) and "cuda" or "cpu"
    for _, group in ipairs(args.groups or require("vea.check.cases").groups) do
        job.groups[group] = true
    end
    local check = require("vea.check.driver").run(job, require("vea.check.blackbox").prepare(job))
    local results, failure = check.cases, check.failure
    local row = { edge = { 0, 0, 0 }, hard = { 0, 0, 0 } }
    for _, result in ipairs(results) do
        local counts = result.group == "hard" and row.hard or row.edge
        local column = result.verdict == "passed" and 1 or result.verdict == "unsupported" and 3 or 2
        counts[column], row.reason = counts[column] + 1, row.reason or result.message
    end
    row.failure = failure and ("%s: %s"):format(failure.name, failure.message:match("^[^\n]*"))
    row.normal = worst_error(variant, { { problem = vea.generate { q_len = 512, kv_len = 1024 } } })
    row.real = worst_error(variant, flags.problems {})
    return row
end

--- The TOPS of whole calls, without a mask and with a causal one, as cells of the table.
---@param variant string
---@param problem vea.Problem
---@return string
local function speeds(variant, problem)
    local cells = {}
    for index, timed in
        ipairs(variants.gpu_support(variant) and { problem, problem:with { causal = true } } or {})
    do
        cells[index] = ("%.0f"):format(vea.bench(variant, timed, { seconds = 0.2 }).tops)
    end
    return (cells[1] or "") .. " | " .. (cells[2] or "")
end

---@param folder string
local function print_table(folder)
    local words = args.kernel[1] and args.kernel or { unpack(PEERS) }
    for _, word in ipairs(args.kernel[1] and {} or { TEMPLATE, unpack(vea.variants()) }) do
        words[#words + 1] = word
    end
    local command = { "xargs", "-0", "-n", "1", "-P", tostring(args.jobs), paths.program(), arg[0] }
    for _, word in ipairs(args.groups and { "--groups", unpack(args.groups) } or {}) do
        command[#command + 1] = word
    end
    command[#command + 1] = "--row"
    local rows, notes = {}, {}
    for line in process.output(command, { input = table.concat(words, "\0") }):gmatch("[^\n]+") do
        local row = json.decode(line)
        rows[row.word] = row
    end
    local gpu = vea.gpus()[1]
    local timed = gpu and vea.generate { batch = 4, heads = 32, q_len = 4096, kv_len = 4096, dtype = "bf16" }
    print("| Kernel | Edge cases | Hard cases | Error, N(0,1) | Error, SmolLM2 | TOPS | TOPS, causal |")
    print("|---|---|---|---:|---:|---:|---:|")
    for _, word in ipairs(words) do
        local row = rows[word]
        if row.edge[1] + row.edge[2] + row.hard[1] + row.hard[2] == 0 then
            notes[#notes + 1] = ("%s did not run: %s"):format(word, row.reason)
        else
            local cells = { word, table.concat(row.edge, " / "), table.concat(row.hard, " / ") }
            for _, name in ipairs { "normal", "real" } do
                cells[#cells + 1] = type(row[name]) == "number" and ("%.3f"):format(row[name])
                    or row[name] and "NaN"
                    or ""
            end
            cells[#cells + 1] = timed and speeds(variant_of(word, folder), timed) or " | "
            print(("| %s |"):format(table.concat(cells, " | ")))
            notes[#notes + 1] = row.failure and ("%s fails at %s"):format(word, row.failure)
        end
    end
    print(
        ("\nCases are right / wrong / not taken. On %s.\n%s"):format(
            gpu and gpu.name or "the CPU",
            table.concat(notes, "\n")
        )
    )
end

files.with_temporary_folder(function(folder)
    if args.row then
        print(
            json.encode(options.merge(judged(variant_of(args.kernel[1], folder)), { word = args.kernel[1] }))
        )
    else
        print_table(folder)
    end
end)
