--- The file of a saved run; docs/runs.md has the format. What is read may come from a stranger, so all of it
--- is checked, and nothing in it is run.

local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local inputs_module = require "vea.attention.inputs"
local io_module = require "vea.files.io"
local json = require "vea.base.json"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local problem_module = require "vea.attention.problem"
local selection = require "vea.attention.selection"
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"
local variants = require "vea.attention.variants"
local version = require "vea.base.version"

local M = {}

local FORMAT, VERSION = "vea-run", 1

local INPUTS = { "q", "k", "v", "q_scale", "k_scale", "v_scale", "v_mean", "lse_offset", "kv_lens" }
local PROBLEM = { "q", "k", "v" }

local WORDS = { type = "string", required = true }
local TABLE = { type = "table", required = true }
local SIZE = { type = "integer", min = 1, max = 2 ^ 16, required = true }
local COUNT = { type = "integer", min = 0, required = true }

local RUN_SCHEMA = {
    variant = WORDS,
    arithmetic = WORDS,
    device = WORDS,
    gpu = { type = "table" },
    inputs = TABLE,
    quantized = { type = "table" },
    computed = TABLE,
    captured = TABLE,
    geometry = TABLE,
    clock_overhead = { type = "number" },
}
local GPU_SCHEMA = { name = WORDS, architecture = COUNT, driver_version = COUNT, clock_khz = COUNT }
local GEOMETRY_SCHEMA = { block_rows = SIZE, clock_roles = TABLE }
local QUANTIZED_SCHEMA = { variant = WORDS, options = TABLE }
local CLOCK_SLOTS = { type = "integer", max = checkpoints.most_clock_slots }

--- The fields of `inputs` that are not tensors.
local SETTINGS_SCHEMA = options.merge(inputs_module.schema)
for _, name in ipairs(INPUTS) do
    SETTINGS_SCHEMA[name] = nil
end

--- Whether a file's metadata marks it as a saved run.
---@param metadata table<string, string>
---@return boolean
function M.is_run(metadata)
    return metadata.format == FORMAT
end

---@return string
local function compiler()
    local cuda = core.C.vea_cuda_version()
    return cuda == 0 and "no nvcc" or ("nvcc %d.%d"):format(cuda / 1000, cuda % 1000 / 10)
end

---@param run vea.Run
---@param path string
function M.write(run, path)
    if paths.extension(options.value(path, { type = "string" }, "run:save: the path")) ~= "safetensors" then
        errors.raise("run:save: the path must end in .safetensors, not %s", errors.show(path))
    end
    local inputs, named = run.inputs, options.merge(run.checkpoints, { out = run.out, lse = run.lse })
    for _, name in ipairs(INPUTS) do
        named[name] = inputs[name]
    end
    for _, name in ipairs(run.problem and PROBLEM or {}) do
        named["problem." .. name] = run.problem[name]
    end
    local record = options.merge(options.pick(run, RUN_SCHEMA), {
        gpu = run.gpu and options.pick(run.gpu, GPU_SCHEMA),
        inputs = options.pick(inputs, SETTINGS_SCHEMA),
        quantized = inputs.options and options.pick(inputs, QUANTIZED_SCHEMA),
        geometry = options.pick(run.geometry, GEOMETRY_SCHEMA),
    })
    local made_by = run.saved
        or { compiler = compiler(), vea = ("%s (%s)"):format(version.version, version.commit) }
    io_module.save(path, named, {
        metadata = {
            format = FORMAT,
            version = VERSION,
            run = json.encode(record),
            variant = run.variant,
            gpu = run.gpu and run.gpu.name or "none (the CPU model)",
            compiler = made_by.compiler,
            vea = made_by.vea,
            layout = inputs.layout,
            causal = inputs.causal,
            scale = inputs.scale,
        },
    })
end

--- Keeps what a schema names, so that a later vea may add fields without a new version.
---@param given table
---@param schema table<string, vea.Rule>
---@param label string
---@return table<string, any>
local function known(given, schema, label)
    return options.check(options.pick(given, schema), schema, label)
end

---@param named table<string, vea.Tensor>
---@param record table<string, any>
---@return vea.Inputs
local function read_inputs(named, record)
    -- vea.inputs refuses a scale that is not finite, which may be the very thing that a file reports.
    local fields = known(record.inputs, SETTINGS_SCHEMA, "inputs")
    for _, name in ipairs(INPUTS) do
        local tensor = rawget(named, name)
        fields[name] = tensor and tensor.dtype == "f32" and create.zeros(tensor.shape) or tensor
    end
    local inputs = inputs_module.inputs(fields)
    for _, name in ipairs(INPUTS) do
        inputs[name] = rawget(named, name)
    end
    if record.quantized then
        local quantized = known(record.quantized, QUANTIZED_SCHEMA, "quantized")
        inputs.variant, inputs.options = text.printable(quantized.variant), {}
        for name, rule in pairs(problem_module.quantize_schema) do
            inputs.options[name] = options.value(quantized.options[name], rule, "the option " .. name)
        end
    end
    if rawget(named, "problem.q") then
        local floats =
            { layout = inputs.layout, causal = inputs.causal, scale = inputs.scale, kv_lens = inputs.kv_lens }
        for _, name in ipairs(PROBLEM) do
            floats[name] = rawget(named, "problem." .. name)
        end
        inputs.problem = problem_module.problem(floats)
        if json.encode(inputs.problem.sizes) ~= json.encode(inputs.sizes) then
            errors.raise("its problem and its inputs have different sizes")
        end
    end
    return inputs
end

--- The arithmetic gives most of the geometry; the rest is the kernel's own, which may not be here.
---@param run vea.Run
---@param stored table<string, any>
---@return table<string, any>
local function read_geometry(run, stored)
    local variant = subject.variant_for(run)
    if not variant then
        errors.raise("no variant here has its arithmetic, %s: get a newer vea", errors.show(run.arithmetic))
    end
    ---@cast variant string
    local own, roles = known(stored, GEOMETRY_SCHEMA, "geometry"), {}
    options.value(#own.clock_roles, CLOCK_SLOTS, "the number of clock roles")
    for index, role in ipairs(own.clock_roles) do
        roles[index] = options.value(role, WORDS, "a clock role")
    end
    local geometry = variants.geometry(variant, run.inputs.sizes.head_dim)
    return options.merge(geometry, own, { clock_roles = roles, clock_slots = #roles })
end

---@param run vea.Run
---@param stored table
---@param limits table<string, integer[]>
---@param label string
---@return table<string, integer[]>
local function read_selection(run, stored, limits, label)
    local part = selection.table(selection.struct(known(stored, selection.tile_schema, label), label))
    for axis, range in pairs(part) do
        local limit = axis == "tiles" and checkpoints.whole(run).tiles or limits[axis]
        if range[1] >= range[2] or range[1] < limit[1] or range[2] > limit[2] then
            errors.raise("%s: %s must lie from %d to %d", label, axis, limit[1], limit[2])
        end
    end
    return part
end

---@param run vea.Run
---@param name string
---@param tensor? vea.Tensor
---@param part table<string, integer[]>
---@return vea.Tensor
local function checked_result(run, name, tensor, part)
    local dtype, shape = checkpoints.form(run, name, part)
    local wanted = ("%s %s"):format(dtype, tensors.shape_text(shape))
    local found = tensor and ("%s %s"):format(tensor.dtype, tensors.shape_text(tensor.shape)) or "missing"
    if found ~= wanted then
        errors.raise("%s is %s, and must be %s", name, found, wanted)
    end
    return tensor --[[@as vea.Tensor]]
end

---@param named table<string, vea.Tensor>
---@param metadata table<string, string>
---@return vea.Run
local function read_run(named, metadata)
    local decoded, problem = json.decode(metadata.run or "")
    if type(decoded) ~= "table" then
        errors.raise("its metadata's `run` is not a JSON object%s", problem and ": " .. problem or "")
    end
    local record = known(decoded, RUN_SCHEMA, "run")
    local inputs = read_inputs(named, record)
    local run = { ---@type any
        variant = text.printable(record.variant),
        arithmetic = record.arithmetic,
        device = tensors.device_name(tensors.device(record.device)),
        inputs = inputs,
        problem = inputs.problem,
        clock_overhead = record.clock_overhead,
    }
    if run.device ~= "cpu" then
        run.gpu = known(options.value(record.gpu, TABLE, "the GPU"), GPU_SCHEMA, "gpu")
        run.gpu.name = text.printable(run.gpu.name)
    end
    run.geometry = read_geometry(run, record.geometry)
    local handle = variants.find(subject.variant_for(run) or run.variant).handle
    core.call("vea_inputs_granularity", handle, inputs_module.struct(inputs), ffi.new("vea_granularity[1]"))
    run.computed = read_selection(run, record.computed, checkpoints.whole(run), "computed")
    run.captured = read_selection(run, record.captured, run.computed, "captured")
    run.out = checked_result(run, "out", rawget(named, "out"), run.computed)
    run.lse = checked_result(run, "lse", rawget(named, "lse"), run.computed)
    local captured = {}
    for _, name in ipairs(checkpoints.names) do
        captured[name] = rawget(named, name) and checked_result(run, name, named[name], run.captured)
    end
    run.checkpoints = checkpoints.guarded(captured)
    return run
end

--- The fields of the run in a file that `vea.load` has read.
---@param path string
---@param named table<string, vea.Tensor>
---@param metadata table<string, string>
---@return vea.Run
function M.read(path, named, metadata)
    if not M.is_run(metadata) then
        errors.raise("%s is not a saved run: run:save writes those", path)
    elseif metadata.version ~= tostring(VERSION) then
        local message =
            "%s is a saved run of format version %s, and this vea reads version %d: get a newer vea"
        errors.raise(message, path, errors.show(metadata.version), VERSION)
    end
    local ok, run = pcall(read_run, named, metadata)
    if not ok then
        errors.raise("cannot load the run in %s: %s", path, errors.cause(run))
    end
    run.saved = {
        path = path,
        compiler = text.printable(metadata.compiler or ""),
        vea = text.printable(metadata.vea or ""),
    }
    return run
end

return M
