--- Writing the file of a saved run; docs/runs.md has the format.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local format = require "vea.runs.format"
local inputs_module = require "vea.attention.inputs"
local io_module = require "vea.files.io"
local json = require "vea.base.json"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local pattern = require "vea.attention.pattern"
local quantizer = require "vea.attention.quantizer"
local variants = require "vea.attention.variants"
local version = require "vea.base.version"

local M = {}

---@return string
local function compiler()
    local cuda = core.C.vea_cuda_version()
    return cuda == 0 and "no nvcc" or ("nvcc %d.%d"):format(cuda / 1000, cuda % 1000 / 10)
end

---@param run vea.Run
---@return table<string, vea.Tensor>
local function tensors_of(run)
    local named = options.merge(run.checkpoints, { out = run.out, lse = run.lse, reasons = run.reasons })
    for _, name in ipairs(run.inputs and inputs_module.tensor_names or {}) do
        named[name] = run.inputs[name]
    end
    for _, name in ipairs(pattern.tensor_names) do
        named[name] = run[name]
    end
    for name, stored in pairs(run.problem and format.problem_tensors or {}) do
        named[stored] = run.problem[name]
    end
    return named
end

---@param run vea.Run
---@return table<string, any>
local function record_of(run)
    local record = options.pick(run, format.run_schema)
    record.gpu = run.gpu and options.pick(run.gpu, format.gpu_schema)
    record.inputs = options.pick(run.inputs or run, format.settings_schema)
    record.geometry = run.geometry and options.pick(run.geometry, format.geometry_schema(run))
    if run.inputs then
        record.out_dtype, record.splits = run.out.dtype, run.splits or 1
        record.quantized = run.inputs.options
            and { variant = run.inputs.variant, options = quantizer.in_full(run.options) }
    else
        local variant = variants.of_run(run) or {}
        record.registered = options.merge(
            run.saved and run.saved.registered or { kind = variant.kind, definition = variant.definition },
            { options = json.object(options.merge(run.options or {})) }
        )
    end
    return record
end

---@param run vea.Run
---@param path string
function M.write(run, path)
    if paths.extension(options.value(path, { type = "string" }, "run:save: the path")) ~= "safetensors" then
        errors.raise("run:save: the path must end in .safetensors, not %s", errors.show(path))
    end
    local made_by = run.saved
        or { compiler = compiler(), vea = ("%s (%s)"):format(version.version, version.commit) }
    local needs = format.requirements(run)
    io_module.save(path, tensors_of(run), {
        metadata = {
            format = format.NAME,
            version = needs[1] and 2 or 1,
            requires = needs[1] and table.concat(needs, ","),
            run = json.encode(record_of(run)),
            variant = run.variant,
            gpu = run.gpu and run.gpu.name or "none (the CPU model)",
            compiler = made_by.compiler,
            vea = made_by.vea,
            layout = run.layout,
            causal = run.causal,
            scale = run.scale,
        },
    })
end

return M
