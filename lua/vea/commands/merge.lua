--- `vea merge`: joins the shards of a sweep.

local M = { summary = "join the shards of a sweep, and name missing or conflicting points" }

local POINTS_NAMED = 20

---@param parser table
function M.configure(parser)
    parser:argument("parts", "The files that the shards wrote with --results or --json."):args("+")
    parser
        :option("-o --output", "Write the rows to this .jsonl, .json or .csv file, and do not print them.")
        :argname("FILE")
    parser:flag("--all", ("Name every point at fault, not only the first %d of a kind."):format(POINTS_NAMED))
    parser:epilog("Exits with 1 if a point is missing, conflicting or failed. The others are still kept.")
end

---@param args table<string, any>
---@return integer
function M.run(args)
    local files, merge = require "vea.base.files", require "vea.sweeps.merge"
    for _, part in ipairs(args.parts) do
        files.declare_input(part)
    end
    if args.output then
        local is_csv = require("vea.base.paths").extension(args.output) == "csv"
        files.declare_output(args.output, is_csv and "csv" or "sweep", "--output")
    end
    local results, gaps = merge.merge(args.parts)
    if args.output then
        merge.check_keeps_rows(results, args.output)
        results:save(args.output)
        print(("wrote %d rows to %s"):format(#results, args.output))
    else
        print(results:text())
    end
    local status = 0
    for _, kind in ipairs { "missing", "conflicting", "failed" } do
        local points = gaps[kind]
        if points[1] then
            local named = args.all and #points or math.min(#points, POINTS_NAMED)
            local rest = named < #points and ("\n  and %d more (--all names them)"):format(#points - named)
                or ""
            local heading = require("vea.base.text").counted(#points, kind .. " point") .. ":\n  "
            require("vea.shell.failure").report(heading .. table.concat(points, "\n  ", 1, named) .. rest)
            status = 1
        end
    end
    return status
end

return M
