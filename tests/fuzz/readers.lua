--- The readers that are written in Lua, as fuzz targets. Each has `seeds()`, a list of sound inputs, and
--- `exercise(text)`, which says whether the input was taken, and raises only if vea broke a promise.
---
--- An input is JSON. For the readers of tensor files it describes the file, whose bytes have targets of their
--- own: `{ metadata = { key = value }, tensors = { name = { dtype, shape, fill or values } } }`.

local bits = require "tests.support.bits"
local errors = require "vea.base.errors"
local files = require "vea.base.files"
local json = require "vea.base.json"
local options = require "vea.base.options"
local scratch = require "tests.support.scratch"
local shapes = require "vea.tensors.shapes"
local vea = require "vea"

local MOST_ELEMENTS = 2 ^ 16
local folder = scratch.folder()

local function check_shown(value)
    local shown = tostring(value)
    if shown:find("[%z\1-\8\11-\31\127]") or shown:find("\194[\128-\159]") then
        error("this could drive a terminal: " .. json.encode(shown), 0)
    end
end

local CHECKED_STREAM = {
    write = function(_, ...)
        check_shown(table.concat { ... })
    end,
}

--- Gives the call's result, or nil if vea refused it in its own words.
local function attempt(call, ...)
    local stderr = io.stderr
    rawset(io, "stderr", CHECKED_STREAM)
    local ok, result = xpcall(call, function(message)
        return errors.kind(message) and message or debug.traceback(message)
    end, ...)
    rawset(io, "stderr", stderr)
    if not ok and not errors.kind(result) then
        error(result, 0)
    end
    check_shown(result)
    return ok and result or nil
end

local function save_anew(path, named, given)
    os.remove(path) -- it may be of another kind
    vea.save(path, named, given)
end

local function describe_file(path)
    local named, metadata = vea.load(path)
    local tensors = {}
    for name, tensor in pairs(named) do
        local fill = name:find("_lens") and tensor:max() or name:find("scale") and 0.01 or nil
        tensors[name] = { dtype = tensor.dtype, shape = tensor.shape, fill = fill }
        tensors[name].values = name:find("cu_seqlens") and tensor:totable() or nil
    end
    metadata.run = metadata.run and json.decode(metadata.run)
    return json.encode { metadata = metadata, tensors = tensors }
end

local function write_described(path, text)
    local described, named, metadata = json.decode(text), {}, {}
    for name, form in pairs(described.tensors) do
        assert(shapes.count(form.shape) <= MOST_ELEMENTS)
        named[name] = vea.zeros(form.shape, { dtype = form.dtype }):fill(tonumber(form.fill) or 1)
        if form.values then
            named[name]:copy(vea.tensor(form.values))
        end
    end
    for key, value in pairs(described.metadata) do
        metadata[key] = type(value) == "string" and value or json.encode(value)
    end
    save_anew(path, named, { metadata = metadata })
end

local latest

--- Whether an input means something else than the one before it: most changes of a file's notes do not.
local function is_new(meaning, text)
    local before = latest
    latest = meaning .. json.encode(json.decode(text).tensors)
    return latest ~= before
end

local function small_problem(layout)
    local sizes = { batch = 2, heads = 2, kv_heads = 1, q_len = 3, kv_len = 5, head_dim = 4 }
    sizes.layout, sizes.causal, sizes.kv_lens = layout, "top_left", layout == "bnhd" and { 4, 4 } or nil
    return vea.generate(sizes)
end

--- It has every field that can stand with the others and that one value can fill.
local function masked_problem()
    local flags = vea.zeros({ 2, 1, 3, 5 }, { dtype = "u8" }):fill(1)
    return small_problem("bhnd"):with {
        v = vea.zeros { 2, 1, 5, 3 },
        window = { 2, -1 },
        mask = flags,
        bias = vea.zeros { 1, 2, 1, 5 },
        block_mask = flags,
        block_size = { 1, 1 },
        q_lens = { 2, 2 },
        softcap = 5,
        sinks = { 1, 1 },
    }
end

local function packed_problem()
    local offsets = { cu_seqlens_q = { 0, 1, 1, 3 }, cu_seqlens_k = { 0, 2, 3, 5 } }
    return vea.generate(options.merge(offsets, { heads = 2, q_len = 3, kv_len = 5, head_dim = 4 }))
end

--- A seed as it would be if a variant that Lua registered had made it.
local function without_inputs(seed)
    local described = json.decode(seed)
    local record = described.metadata.run
    record.registered, record.quantized, record.arithmetic =
        { kind = "toy", options = { gain = 2 } }, nil, nil
    record.geometry.tile_keys = 128
    for _, name in ipairs(bits.input_tensors) do
        described.tensors[name] = nil
    end
    return json.encode(described)
end

--- It has every field of a recipe and of a rounding.
local full_recipe = vea.recipe {
    base = vea.recipes.sage3,
    q = { format = "int4", block = { 2, 0 }, interleave = { 2, 1 }, range = 6 },
    v = { format = "e5m2", scale = "e8m0", rounding = "stochastic", seed = 1 },
    accumulate = { format = "f16", rounding = "zero", step = 2, flush = 4 },
    output = "bf16",
    smooth_v = true,
    balance = true,
    rotate = true,
    tile_keys = 4,
    exp = { 1, 0.7, 0.3 },
    denominator = "rounded",
}

local run = {}

local sound_run = vea.attention(small_problem("bhnd"), { device = "cpu", capture = true })

function run.seeds()
    local path, seeds = folder .. "/seed.safetensors", {}
    for index, variant in ipairs { "hopper", "pipelined" } do
        local problem = small_problem(index == 1 and "bhnd" or "bnhd")
        vea.attention(problem, { variant = variant, device = "cpu", capture = true, smooth_v = index == 2 })
            :save(path)
        seeds[index] = describe_file(path)
    end
    seeds[3] = describe_file("tests/fixtures/runs/reference-clocks.safetensors")
    vea.attention(
        masked_problem(),
        { variant = "hopper", device = "cpu", capture = true, q_granularity = "row" }
    )
        :save(path)
    table.insert(seeds, 1, describe_file(path))
    for _, settings in ipairs {
        { variant = "hopper_qk16", splits = 2, out_dtype = "f16" },
        { variant = "hopper", balance = true, rotate = true, smooth_q = true },
    } do
        vea.attention(packed_problem(), options.merge(settings, { device = "cpu", capture = true }))
            :save(path)
        table.insert(seeds, describe_file(path))
    end
    for index, variant in ipairs { full_recipe, vea.recipes.fa3 } do
        local problem = index == 1 and masked_problem() or packed_problem()
        vea.attention(problem, { variant = variant, device = "cpu", capture = true }):save(path)
        table.insert(seeds, describe_file(path))
    end
    table.insert(seeds, without_inputs(seeds[1]))
    return seeds
end

function run.exercise(text)
    local path = folder .. "/run.safetensors"
    local loaded = pcall(write_described, path, text) and attempt(vea.load_run, path)
    if not loaded then
        return false
    end
    attempt(loaded.timeline, loaded)
    attempt(vea.first_divergence, loaded, sound_run)
    local _, saved = vea.load(loaded:save(path) and path)
    -- The rest computes, which for the seed with clocks is slow.
    if loaded.out:numel() < 400 and is_new(saved.run, text) then
        attempt(vea.replay, path, { device = "cpu" })
        for _, method in ipairs { "logits", "fragments", "error_budget", "diagnose", "trace" } do
            attempt(loaded[method], loaded)
        end
    end
    vea.load_run(path)
    return true
end

local recording = {}

function recording.seeds()
    local path, problem = folder .. "/recording-seed.safetensors", small_problem("bnhd")
    local q, k, v = problem.q, problem.k, problem.v
    local metadata = { format = "vea-recording", version = 1, layout = "bnhd", mask = "top_left" }
    metadata["a.scale"], metadata["b.unsupported"] = 0.5, "a sliding window"
    local named = { ["a.q"] = q, ["a.k"] = k, ["a.v"] = v, ["a.kv_lens"] = problem.kv_lens }
    named["b.q"], named["b.k"], named["b.v"] = q, k, v
    save_anew(path, named, { metadata = metadata })
    local recorded = describe_file(path)
    save_anew(path, { query = k, key = k, value = v, is_causal = vea.zeros {}, attn_mask = vea.zeros { 5 } })
    local loose, masked = describe_file(path), masked_problem()
    local packed = options.pick(packed_problem(), { q = 1, k = 1, v = 1, cu_seqlens_q = 1, cu_seqlens_k = 1 })
    save_anew(path, packed, { metadata = { layout = "bhnd", causal = "top_left", sliding_window = 2 } })
    packed = describe_file(path)
    metadata.version, metadata.requires, metadata.layout = 2, "mask,window,shared", "bhnd"
    metadata["a.window"], metadata["a.block_size"], metadata["a.softcap"] = "2,-1", "1,1", 5
    metadata["a.block_mask_from"] = "a.mask"
    for name in ("q k v mask bias q_lens sinks"):gmatch("%S+") do
        named["a." .. name] = masked[name]
    end
    save_anew(path, named, { metadata = metadata })
    return { describe_file(path), recorded, loose, packed }
end

function recording.exercise(text)
    local path = folder .. "/recording.safetensors"
    local calls = pcall(write_described, path, text) and attempt(vea.load_problems, path)
    local is_small, meaning = calls, ""
    for _, call in ipairs(calls or {}) do
        meaning = meaning .. call.name .. tostring(call.problem)
        check_shown(meaning)
        is_small = is_small and call.problem.q:numel() + call.problem.k:numel() < 300
    end
    local report = is_small
        and is_new(meaning, text)
        and attempt(vea.report, path, { device = "cpu", worst_heads = 1 })
    if report then
        attempt(report.save, report, folder .. "/report.json")
    end
    return not not calls
end

local sweep = {}

local function run_sweep(results)
    return vea.sweep {
        axes = { { kind = { "a", true } }, { x = { 1, 2 } } },
        run = function(point)
            return point.kind == "a" and { failure = "no" } or { error = 1 / (point.x - 1), worst = { 1, 2 } }
        end,
        columns = { "error" },
        settings = { seed = 1 },
        results = results,
        shard = false,
    }
end

function sweep.seeds()
    local results, seeds = attempt(run_sweep, false), {}
    for index, name in ipairs { "/seed.json", "/seed.jsonl" } do
        results:save(folder .. name)
        seeds[index] = files.read(folder .. name)
    end
    return seeds
end

function sweep.exercise(text)
    local path, copy = folder .. "/sweep.jsonl", folder .. "/copy.json"
    files.write_atomic(path, text)
    local results = attempt(vea.load_results, path)
    if results then
        assert(vea.load_results(results:save(copy) and copy):text() == results:text(), "a copy differs")
        attempt(results.save, results, folder .. "/copy.csv")
        attempt(results.sort, results, results.columns)
        attempt(results.plot, results)
        attempt(results.pivot, results, { rows = "kind", columns = "x", value = "error" })
    end
    attempt(function()
        local merged, gaps = require("vea.sweeps.merge").merge { path, results and copy }
        return table.concat { tostring(merged), unpack(gaps.missing) } .. table.concat(gaps.failed)
    end)
    attempt(run_sweep, path)
    return results ~= nil
end

return { run = run, recording = recording, sweep = sweep }
