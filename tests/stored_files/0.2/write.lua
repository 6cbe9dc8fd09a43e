-- Writes the other files, with the release's own program: see ../README.md.
local files = require "vea.base.files"
local json = require "vea.base.json"
local options = require "vea.base.options"
local vea = require "vea"

assert(vea.version == "0.2.0", "this is not the release")

local function problem(fields)
    local sizes = { heads = 2, kv_heads = 1, q_len = 5, kv_len = 132, head_dim = 16, dtype = "bf16" }
    return vea.generate(options.merge(sizes, fields or {}))
end

local plain, small = problem(), problem { heads = 1, q_len = 3, kv_len = 40 }
local patterned = plain:with {
    window = { 100, 3 },
    softcap = 20,
    sinks = vea.tensor({ 0.5, -1 }, { dtype = "f32" }),
    bias = vea.randn({ 1, 1, 5, 132 }, { seed = 2 }),
    mask = vea.zeros({ 1, 1, 1, 132 }, { dtype = "u8" }):fill(1):set(0, 0, 0, 2, 0),
}
local packed =
    plain:with { cu_seqlens_q = { 0, 2, 5 }, cu_seqlens_k = { 0, 50, 132 }, causal = "bottom_right" }
local own_recipe = vea.recipe {
    name = "unsigned",
    q = { format = "int4", block = { 1, 0 } },
    v = { format = "uint4", block = { 0, 1 } },
    p = "uint8",
    tile_keys = 16,
}

local runs = {
    hopper = { plain, { variant = "hopper", capture = true } },
    hopper_one_pass = { plain, { variant = "hopper", one_pass = true, splits = 2, out_dtype = "f32" } },
    hopper_options = {
        plain,
        { variant = "hopper", balance = true, rotate = true, smooth_q = true, q_granularity = "row" },
    },
    hopper_large_logits = { plain:with { q = plain.q * 64, k = plain.k * 64 }, { variant = "hopper" } },
    hopper_patterned = { patterned, { variant = "hopper" } },
    hopper_packed = { packed, { variant = "hopper" } },
    hopper_qk16 = { plain, { variant = "hopper_qk16" } },
    hopper_qk16_two_passes = { plain, { variant = "hopper_qk16", one_pass = false, splits = 1 } },
    reference = { small, { variant = "reference", smooth_k = false } },
    recipe_sage3 = { small, { variant = "sage3" } },
    recipe_fa3 = { small, { variant = "fa3", smooth_k = true } },
    recipe_unsigned = { small, { variant = own_recipe } },
}
local made_with = {}
for name, case in pairs(runs) do
    local run = vea.attention(case[1], options.merge(case[2], { device = "cpu" }))
    run:save(name .. "-run.safetensors")
    made_with[name] = json.object(run.options)
end
files.write_atomic("options.json", json.encode(made_with) .. "\n")

os.remove("sweep.jsonl")
vea.sweep({
    axes = { { kind = { "normal", "sink" } }, { v_range = { 1, 2.25 } } },
    settings = { seed = 3 },
    results = "sweep.jsonl",
    run = function(point)
        assert(point.kind ~= "sink" or point.v_range ~= 1, "a failure")
        return { half = point.v_range / 2, limit = math.huge, where = { 1, 2 } }
    end,
}):save("sweep.json")

local report = vea.report("recording.safetensors", { device = "cpu", worst_heads = 1 })
report:save("report.json"):save_plan("plan.json")
