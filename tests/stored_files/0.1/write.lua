-- Writes the other files, with the release's own program: see ../README.md.
local vea = require "vea"

assert(vea.version == "0.1.0", "this is not the release")

local padded = vea.generate {
    batch = 2,
    heads = 2,
    kv_heads = 1,
    q_len = 6,
    kv_len = 132,
    head_dim = 8,
    layout = "bnhd",
    causal = "bottom_right",
    kv_lens = { 132, 40 },
    dtype = "bf16",
}
local part = { batch = 0, head = 1, rows = { 2, 6 } }
vea.attention(padded, { variant = "hopper", device = "cpu", smooth_v = true, only = part, capture = true })
    :save("hopper-run.safetensors")
local inputs = vea.generate({ q_len = 9, kv_len = 9, head_dim = 8, causal = true }):quantize("pipelined")
vea.run("pipelined", inputs:with {}, { device = "cpu", capture = true })
    :save("pipelined-run.safetensors")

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

vea.report("recording.safetensors", { device = "cpu" }):save("report.json")
