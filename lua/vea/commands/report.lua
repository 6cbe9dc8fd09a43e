--- `vea report FILE -o report.html`

local files = require "vea.base.files"
local options = require "vea.base.options"

---@param parser table
local function configure(parser)
    parser:argument("file", "A recording, or any file that --input takes."):args("?")
    parser
        :option("-o --output", "Write the page (.html), or the figures (.json, .csv). May be repeated.")
        :argname("FILE")
        :count("*")
    parser:option("--plan", "Write each layer's cheapest safe setting, for vea_torch.swap."):argname("FILE")
    parser:option("--bound", "The rel-L1 error that each head may have (0.1)."):argname("X")
    parser:flag("--check", "Exit with 1 unless every layer is within the bound.")
    parser:option("--variant", "The variant, recipe or kernel's file to judge (hopper)."):argname("NAME")
    parser
        :option("--bits", "Judge `decode` with these bits: 4, 8 or 16, or K's and V's.")
        :argname("N[,N]")
        :convert(require("vea.shell.flags").cache_bits)
    parser:flag("--smooth-v", "Judge it with V's mean taken out.")
    parser:flag("--smooth-q", "Judge it with Q's mean taken out.")
    parser:flag("--balance", "Judge it with the channels of Q and K evened out.")
    parser:flag("--rotate", "Judge it with Q and K rotated.")
    parser:flag("--no-smooth-k", "Judge it with K's mean left in."):target("smooth_k"):action("store_false")
    parser:flag("--one-pass", "Judge it with K and V quantized in one pass.")
    parser
        :flag("--no-one-pass", "Judge it with a survey before that.")
        :target("one_pass")
        :action("store_false")
    parser:flag("--no-guard", "Judge the bare arithmetic."):target("guard"):action("store_false")
    parser:option("--granularity", "Judge it with these groups."):choices { "block", "warp", "thread" }
    parser
        :option("--q-granularity", "Judge it with these groups for Q.")
        :choices { "block", "warp", "thread", "row" }
    for _, name in ipairs { "v_range", "q_clip", "k_clip" } do
        local help = ("Judge it with this %s."):format(name)
        parser:option("--" .. name:gsub("_", "-"), help):argname("X")
    end
    parser:option("--last-rows", "Measure only the last N query rows of a call."):argname("N")
    parser:option("--worst-heads", "How many heads get an error budget (6)."):argname("N")
end

---@param args table<string, any>
---@param parser table
---@return integer
local function run(args, parser)
    local reports = require "vea.report.report"
    if (args.file ~= nil) == (args.input ~= nil) then
        parser:error("give one recording, as in: vea report recording.safetensors -o report.html")
    end
    local given = options.pick(args, reports.schema)
    for name, value in pairs(given) do
        local rule = reports.schema[name]
        given[name] = (rule.type == "number" or rule.type == "integer") and tonumber(value) or value
        local ok, problem = pcall(options.value, given[name], rule, "--" .. name:gsub("_", "-"))
        if not ok then
            parser:error(problem)
        end
    end
    files.declare_input(args.file or args.input)
    for _, path in ipairs(args.output) do
        files.declare_output(path, (reports.writer_for(path)), "-o " .. path)
    end
    if args.plan then
        reports.check_plan_path(args.plan)
        files.declare_output(args.plan, "plan", "--plan")
    end
    local report = reports.report(args.file or args.input, given)
    if args.plan then
        report:save_plan(args.plan)
    end
    print(report)
    for _, path in ipairs(args.output) do
        report:save(path)
    end
    local written = options.merge(args.output, { [#args.output + 1] = args.plan })
    print(written[1] and "\nWrote " .. table.concat(written, ", ") or "\n-o report.html writes the page.")
    return args.check and not report.safe and 1 or 0
end

return {
    summary = "say whether low-bit attention is safe for a recorded model, on a page and in the terminal",
    common_flags = { "input", "device" },
    configure = configure,
    run = run,
}
