--- `vea replay FILE`

return {
    summary = "run a saved run again, and show where it first differs from what was saved",
    common_flags = { "device" },
    configure = function(parser)
        parser:argument("file", "A file that run:save wrote.")
        parser
            :option("--kernel", "Load this FILE.cu or FILE.py[:NAME] first, for a run of it.")
            :argname("FILE")
    end,
    run = function(args)
        local replay = require "vea.runs.replay"
        if args.kernel then
            require("vea.user_kernels.load").kernel(args.kernel)
        end
        local saved = replay.load_run(args.file)
        print(saved)
        print(("  saved by vea %s, %s"):format(saved.saved.vea, saved.saved.compiler))
        local run = replay.run_again(saved, args.device or "auto")
        print("replayed as a " .. tostring(run):match("^[^\n]*"):gsub("^run:", "run of"))
        print(run.divergence or "no divergence: the output and every saved checkpoint have the same bits")
        return run.divergence and 1 or 0
    end,
}
