-- The FP8 errors of FlashAttention-3's table 3 (Shah et al., arXiv:2407.08608), from recipes alone.
local flags = require "vea.shell.flags"
local vea = require "vea"

local parser = flags.parser("Reproduce FlashAttention-3's table of errors.", { "device", "sweep" })
parser:option("--rows", "Queries in a head; the few with outliers make most of the error.", "8192", tonumber)
parser:option("--heads", "Heads.", "2", tonumber)
parser:option("--seed", "The seed of the data.", "1", tonumber)
local args = parser:parse()

local KEYS, HEAD_DIM, ALLOWED = 8192, 128, 0.3
local published = { fa3_plain = 2.4e-2, fa3 = 9.1e-3, fa3_rotated = 9.3e-3, fa3_blocks = 2.4e-2 }

-- N(0,1) + 10 N(0,1) x Bernoulli(0.001)
local stream = 0
local function with_outliers(rows)
    local function draw(kind)
        stream = stream + 1
        return kind({ 1, args.heads, rows, HEAD_DIM }, { seed = args.seed, stream = stream })
    end
    return draw(vea.randn) + 10 * draw(vea.randn) * draw(vea.rand):lt(0.001)
end
local problem = vea.problem { q = with_outliers(args.rows), k = with_outliers(KEYS), v = with_outliers(KEYS) }

local results = vea.sweep {
    axes = { { recipe = { "fa3_plain", "fa3", "fa3_rotated", "fa3_blocks" } } },
    run = function(point, truth)
        local run = vea.attention(problem, { variant = vea.recipes[point.recipe], device = args.device })
        local rmse = vea.compare(run.out, truth(problem).out).rmse
        return { rmse = rmse, published = published[point.recipe], ratio = rmse / published[point.recipe] }
    end,
    columns = { "rmse", "published", "ratio" },
}
print(results)
flags.save(args, results, function()
    local recipes = results:column("recipe")
    local ours, theirs = results:column("rmse"), results:column("published")
    local series =
        { { name = "recipe", x = recipes, y = ours }, { name = "published", x = recipes, y = theirs } }
    return vea.chart { series = series, y_label = "RMSE", log_y = true }
end)

local close = results:filter(function(row)
    return not row.failure and math.abs(row.ratio - 1) <= ALLOWED
end)
print(("\n%d of %d are within %d%% of the paper."):format(#close, #results, 100 * ALLOWED))
os.exit(#close == #results and 0 or 1)
