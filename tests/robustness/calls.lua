--- Every public function and method, each with a way to make sound arguments. Those not named here are
--- found all the same, and start from no arguments but their object.

local members = require "vea.shell.members"
local options = require "vea.base.options"
local sound = require("tests.robustness.values").sound
local vea = require "vea"

local function fields_of(object, names)
    local fields = {}
    for name in names:gmatch("%S+") do
        fields[name] = object[name]
    end
    return fields
end

local function output()
    return vea.zeros(sound.problem().q.shape, { dtype = "bf16" })
end

local function tokens()
    return sound.problem().k:slice(2, 0, 5)
end

local SERIES = { { name = "a", x = { 1, 2 }, y = { 3, 4 } } }

--- A table at the end takes further options, which are found by asking the call for a wrong one.
local ARGUMENTS = {
    tensor = function() return { { { 1, 2 }, { 3, 4 } }, {} } end,
    zeros = function() return { { 2, 3 }, {} } end,
    randn = function() return { { 2, 3 }, {} } end,
    rand = function() return { { 2, 3 }, {} } end,
    arange = function() return { 5, {} } end,
    where = function() return { sound.tensor():gt(0), sound.tensor(), 1 } end,
    cat = function() return { { sound.tensor(), sound.tensor() }, 1 } end,
    recipe = function() return { { q = { format = "nvfp4", outer = { 2, 0 } }, exp = { 1, 1 } } } end,
    describe_recipe = function() return { "sage3", {} } end,
    compare = function() return { sound.tensor(), sound.tensor() } end,
    expect = function() return { sound.tensor(), sound.tensor(), { rmse = 1 } } end,
    first_divergence = function() return { sound.run(), fields_of(sound.run().checkpoints, "qk p"), {} } end,
    load = function() return { "qkv.safetensors", {} } end,
    load_raw = function() return { "tensor.bin", { dtype = "f32", shape = { 2, 12 } } } end,
    load_problems = function() return { "qkv.safetensors", {} } end,
    save = function() return { "new.npz", { x = sound.tensor() }, { metadata = { a = "b" } } } end,
    problem = function() return { fields_of(sound.problem(), "q k v") } end,
    generate = function() return { { q_len = 3, kv_len = 5, head_dim = 8 } } end,
    inputs = function() return { fields_of(sound.inputs(), "q k v q_scale k_scale v_scale lse_offset") } end,
    run = function() return { "pipelined", sound.inputs(), { device = "cpu", into = output() } } end,
    attention = function() return { sound.problem(), { device = "cpu", capture = { rows = { 1, 3 } } } } end,
    cache = function() return { { batch = 1, kv_heads = 1, head_dim = 8, max_tokens = 9, bits = 4 } } end,
    replay = function() return { "run.safetensors", {} } end,
    load_run = function() return { "run.safetensors" } end,
    variants = function() return { sound.problem() } end,
    attributes = function() return { "reference", {} } end,
    bench = function() return { "reference", sound.inputs(), { samples = 1 } } end,
    kernel = function() return { "missing.cu", {} } end,
    check = function() return { "missing.cu", { groups = { "heads" }, save = false } } end,
    report = function() return { "qkv.safetensors", {} } end,
    heatmap = function() return { sound.tensor(), { range = { -1, 1 } } } end,
    histogram = function() return { sound.tensor(), { range = { -1, 1 } } } end,
    mask_picture = function() return { sound.problem():with { window = { 9, 0 } }, {} } end,
    chart = function() return { require("luassert.util").deepcopy { series = SERIES } } end,
    sweep = function() return { { axes = { { size = { 1, 2 } } }, run = sound.point } } end,
    load_results = function() return { "rows.jsonl" } end,
    help = function() return { "run" } end,
    ["tensor:get"] = function() return { 1, 2, 3 } end,
    ["tensor:set"] = function() return { 1, 2, 3, 4 } end,
    ["tensor:fill"] = function() return { 1 } end,
    ["tensor:copy"] = function() return { sound.tensor() } end,
    ["tensor:slice"] = function() return { 1, 1, 2 } end,
    ["tensor:select"] = function() return { 1, 1 } end,
    ["tensor:transpose"] = function() return { 0, 2 } end,
    ["tensor:permute"] = function() return { { 2, 0, 1 } } end,
    ["tensor:reshape"] = function() return { { 4, -1 } } end,
    ["tensor:expand"] = function() return { { 2, 2, 3, 4 } } end,
    ["tensor:view"] = function() return { "u32" } end,
    ["tensor:to"] = function() return { "bf16" } end,
    ["tensor:matmul"] = function() return { sound.tensor():transpose(1, 2) } end,
    ["tensor:clamp"] = function() return { -1, 1 } end,
    ["tensor:fake_quantize"] = function() return { { format = "nvfp4", outer = { 2, 0 } } } end,
    ["tensor:coordinates"] = function() return { 5 } end,
    ["problem:quantize"] = function() return { "reference", {} } end,
    ["problem:to"] = function() return { "cpu" } end,
    ["inputs:to"] = function() return { "cpu" } end,
    ["run:save"] = function() return { "new.safetensors" } end,
    ["cache:append"] = function() return { sound.problem().k, sound.problem().v, { lens = { 3 } } } end,
    ["cache:attention"] = function() return { sound.problem().q, tokens(), tokens(), { lens = { 3 } } } end,
    ["cache:crop"] = function() return { { 7 } } end,
    ["cache:reorder"] = function() return { { 0 } } end,
    ["picture:save"] = function() return { "new.svg" } end,
    ["results:save"] = function() return { "new.json", {} } end,
    ["results:filter"] = function() return { { kind = "a" } } end,
    ["results:sort"] = function() return { "size", {} } end,
    ["results:select"] = function() return { { "size" } } end,
    ["results:column"] = function() return { "size" } end,
    ["results:pivot"] = function() return { { rows = "kind", columns = "size", value = "error" } } end,
}
for name in ("sum mean min max argmin argmax"):gmatch("%S+") do
    ARGUMENTS["tensor:" .. name] = function() return { 1, {} } end
end

for name in ("maximum minimum lt le gt ge eq ne"):gmatch("%S+") do
    ARGUMENTS["tensor:" .. name] = function() return { sound.tensor() } end
end

local calls = {}

local function add(name, action, make_object)
    calls[#calls + 1] = {
        name = name,
        action = action,
        arguments = function()
            local arguments = ARGUMENTS[name] and ARGUMENTS[name]() or { {} }
            return make_object and { make_object(), unpack(arguments) } or arguments
        end,
    }
end

for _, name in ipairs(members.functions(vea)) do
    add(name, vea[name])
end
for _, kind in ipairs { "tensor", "problem", "inputs", "run", "results", "picture", "cache" } do
    local object = sound[kind]()
    for _, name in ipairs(members.functions(object)) do
        add(kind .. ":" .. name, object[name], sound[kind])
    end
end

--- The fields go all the way to a kernel's model, since a wrong shape may only show there.
local function attend(given)
    local problem = vea.problem(given)
    return problem:exact(), vea.attention(problem, { variant = "hopper", device = "cpu", capture = true })
end
ARGUMENTS["a masked run"] = function() return { sound.masked_fields() } end
ARGUMENTS["a packed run"] = function()
    local offsets = { cu_seqlens_q = vea.tensor({ 0, 2, 5 }, { dtype = "i32" }), cu_seqlens_k = { 0, 9, 70 } }
    return { options.merge(fields_of(sound.problem(), "q k v"), offsets) }
end
add("a masked run", attend)
add("a packed run", attend)

local OPERATORS = {
    ["+"] = function(a, b) return sound.tensor() + a + (b or 0) end,
    ["-"] = function(a, b) return 2 - sound.tensor() - a - (b or 0) end,
    ["*"] = function(a, b) return sound.tensor():to("i64") * a * (b or 1) end,
    ["/"] = function(a, b) return sound.tensor() / a / (b or 1) end,
}
for _, name in ipairs(options.names(OPERATORS)) do
    ARGUMENTS[name] = function() return { sound.tensor(), 2 } end
    add(name, OPERATORS[name])
end

return calls
