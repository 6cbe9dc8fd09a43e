--- `vea diff A B`

--- A saved run, or else the tensors of any file.
---@param path string
---@return table
local function read(path)
    local run_file = require "vea.runs.run_file"
    local named, metadata = require("vea.files.io").load(path)
    if require("vea.tensors.tensor").is(named) then
        return { out = named }
    end
    return run_file.is_run(metadata)
            and require("vea.runs.run").new(run_file.read(path, named, metadata))
        or named
end

return {
    summary = "show where two saved runs, or files of checkpoints, first differ",
    configure = function(parser)
        parser:argument(
            "a",
            "A saved run, a file whose tensors are named as checkpoints or `out`, or `out` as .npy."
        )
        parser:argument("b", "Another.")
        parser:option("--variant", "For two plain files: the variant whose threads to name.")
        parser:option("--layout", "For two plain files: the layout of `out`."):choices { "bhnd", "bnhd" }
    end,
    run = function(args)
        local a, b = read(args.a), read(args.b)
        local found = require("vea.judge.divergence").first_divergence(
            a,
            b,
            { variant = args.variant, layout = args.layout }
        )
        local mine, theirs = rawget(a, "arithmetic"), rawget(b, "arithmetic")
        local same = type(mine) == "string"
                and type(theirs) == "string"
                and mine ~= theirs
                and "no divergence: the arithmetics differ, and the runs agree within what rounding explains"
            or "no divergence: all that both files hold has the same bits"
        print(found or same)
        return found and 1 or 0
    end,
}
