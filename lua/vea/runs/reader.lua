--- Reading the file of a saved run. It may come from a stranger, so all of it is checked, and nothing in it
--- is run.

local checkpoints = require "vea.attention.checkpoints"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local format = require "vea.runs.format"
local inputs_module = require "vea.attention.inputs"
local json = require "vea.base.json"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local precision = require "vea.attention.precision"
local problem_module = require "vea.attention.problem"
local quantizer = require "vea.attention.quantizer"
local registered = require "vea.attention.registered"
local selection = require "vea.attention.selection"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"
local variants = require "vea.attention.variants"
local versions = require "vea.files.versions"

local M = {}

local OPTION = { type = "number|string|boolean|table" }
local SHARE = { type = "number", min = 0, max = 1, required = true }
local SHARES = { int8 = SHARE, qk16 = SHARE, full = SHARE }
local CLOCK_SLOTS = { type = "integer", max = checkpoints.most_clock_slots }

--- The module that makes a variant of each kind again from its definition, which is data.
local RESTORERS = { recipe = "vea.recipes.recipe" }

--- Keeps what a schema names, so that a later vea may add notes without a new version.
---@param given table
---@param schema table<string, vea.Rule>
---@param label string
---@return table<string, any>
local function known(given, schema, label)
    return options.check(options.pick(given, schema), schema, label)
end

--- For the places where whatever is unknown may change what the run means.
---@param given table
---@param allowed table<string, any>
---@param what string
local function refuse_unknown(given, allowed, what)
    for name in pairs(given) do
        if not allowed[name] then
            errors.raise(
                "it has the %s %s, which this vea does not know: get a newer vea",
                what,
                errors.show(name)
            )
        end
    end
end

local TENSORS = { out = true, lse = true, reasons = true }
for _, names in ipairs {
    inputs_module.tensor_names,
    pattern.tensor_names,
    checkpoints.names,
    format.problem_tensors,
} do
    for _, name in pairs(names) do
        TENSORS[name] = true
    end
end

---@param named table<string, vea.Tensor>
---@param settings table<string, any>
---@return vea.Problem
local function read_problem(named, settings)
    local floats = options.pick(settings, fields.setting_schema)
    for name, stored in pairs(format.problem_tensors) do
        floats[name] = named[stored]
    end
    return problem_module.problem(floats)
end

---@param named table<string, vea.Tensor>
---@param settings table<string, any>
---@param quantized? table<string, any>
---@return vea.Inputs
local function read_inputs(named, settings, quantized)
    -- vea.inputs refuses a scale that is not finite, which may be the very thing that a file reports.
    local stand_ins = options.merge(settings)
    for _, name in ipairs(inputs_module.tensor_names) do
        local tensor = named[name]
        stand_ins[name] = tensor and tensor.dtype == "f32" and create.zeros(tensor.shape) or tensor
    end
    local inputs = inputs_module.inputs(stand_ins)
    for _, name in ipairs(inputs_module.tensor_names) do
        inputs[name] = named[name]
    end
    if quantized then
        quantized = known(quantized, format.quantized_schema, "quantized")
        refuse_unknown(quantized.options, quantizer.schema, "option")
        inputs.variant = text.printable(quantized.variant)
        inputs.options = options.check(quantized.options, quantizer.schema, "the options")
    end
    if named[format.problem_tensors.q] then
        inputs.problem = read_problem(named, inputs)
        if json.encode(inputs.problem.sizes) ~= json.encode(inputs.sizes) then
            errors.raise("its problem and its inputs have different sizes")
        end
    end
    return inputs
end

--- A file's options as a new run lists them. Every release wrote all that are not switches.
---@param stored table<string, any>
---@param variant vea.Variant
---@return table<string, any>
local function options_of(stored, variant)
    local settings = options.merge(variant.defaults, quantizer.in_full(stored))
    settings.q_granularity = stored.q_granularity
    for _, name in ipairs(quantizer.features) do
        if not settings[name] and variant.defaults[name] ~= true then
            settings[name] = nil
        end
    end
    return settings
end

--- Gives a run of the core its inputs and its options.
---@param run vea.Run
---@param inputs vea.Inputs
local function attach_inputs(run, inputs)
    run.inputs, run.problem = inputs, inputs.problem
    local variant = variants.of_run(run)
        or errors.raise(
            "no variant here has its arithmetic, %s: get a newer vea",
            errors.show(run.arithmetic)
        )
    ---@cast variant -nil
    inputs_module.check_scales(inputs, variant.handle)
    if inputs.options then
        run.options = options_of(inputs.options, variant)
        inputs.options = options.merge(run.options)
        inputs.options.guard = nil -- inputs are run as they are
    end
    -- The releases left out one part and bf16, and a new run does too where they are the defaults.
    local splits = run.splits or 1
    run.splits = (splits ~= 1 or variant.default_splits ~= 1) and splits or nil
    run.out_dtype = run.out_dtype ~= "bf16" and run.out_dtype or nil
end

--- Gives a run of a registered variant its options, and makes that variant again if the file defines it.
---@param run vea.Run
---@param stored table<string, any>
local function attach_registered(run, stored)
    run.options = {}
    for name, value in pairs(stored.options) do
        options.value(name, { type = "string" }, "the name of an option")
        run.options[name] = options.value(value, OPTION, "the option " .. text.brief(name))
    end
    if stored.definition and RESTORERS[stored.kind] then
        require(RESTORERS[stored.kind]).restore(stored.definition, run)
    end
end

--- The arithmetic gives most of a kernel's geometry; the rest is its own, and it may not be here.
---@param run vea.Run
---@param stored? table<string, any>
---@return table<string, any>?
local function read_geometry(run, stored)
    if not stored and not run.inputs then
        return nil
    end
    local own, roles = known(stored or {}, format.geometry_schema(run), "geometry"), {}
    options.value(#own.clock_roles, CLOCK_SLOTS, "the number of clock roles")
    for index, role in ipairs(own.clock_roles) do
        roles[index] = options.value(role, { type = "string" }, "a clock role")
    end
    local geometry = run.inputs
            and variants.geometry(variants.of_run(run).name, run.sizes.head_dim, run.sizes.v_dim)
        or registered.geometry(own, "geometry")
    return options.merge(geometry, own, { clock_roles = roles, clock_slots = #roles })
end

---@param run vea.Run
---@param named table<string, vea.Tensor>
---@param record table<string, any>
local function read_results(run, named, record)
    local limits = checkpoints.whole(run)
    for _, name in ipairs { "computed", "captured" } do
        local asked = selection.struct(known(record[name], selection.tile_schema, name), name)
        run[name] = selection.within(asked, limits, name)
        limits = options.merge(run[name], { tiles = limits.tiles })
    end
    run.out = checkpoints.checked(run, "out", named.out, "")
    run.lse = (named.lse or run.inputs) and checkpoints.checked(run, "lse", named.lse, "")
    local captured = {}
    for _, name in ipairs(checkpoints.names) do
        if named[name] and not run.geometry then
            errors.raise("it has the checkpoint %s, and no geometry", name)
        end
        captured[name] = named[name] and checkpoints.checked(run, name, named[name], "")
    end
    run.checkpoints = checkpoints.guarded(captured)
end

---@param run vea.Run
---@param reasons? vea.Tensor
---@param shares? table
local function read_precision(run, reasons, shares)
    if not (run.options and run.options.guard) then
        run.precision = precision.unguarded(run.inputs)
        return reasons and errors.raise("it has the guard's reasons, and no guard")
    elseif not run.problem then
        errors.raise("it has the guard, and not the problem that the guard read")
    end
    run.reasons = checkpoints.checked(run, "reasons", reasons, "")
    run.precision = known(shares or {}, SHARES, "precision")
end

---@param named table<string, vea.Tensor>
---@param metadata table<string, string>
---@return vea.Run
local function read_run(named, metadata)
    local decoded, problem = json.decode(metadata.run or "")
    if type(decoded) ~= "table" then
        errors.raise("its metadata's `run` is not a JSON object%s", problem and ": " .. problem or "")
    end
    local record = known(decoded, format.run_schema, "run")
    refuse_unknown(record.inputs, format.settings_schema, "field")
    for name in pairs(named) do -- these repeat the problem, for a call from Python
        named[name] = not name:find("^arguments%.") and named[name] or nil
    end
    refuse_unknown(named, TENSORS, "tensor")
    local settings = options.merge(record.inputs)
    for _, name in ipairs(pattern.tensor_names) do
        settings[name] = named[name]
    end
    local stored = record.registered and known(record.registered, format.registered_schema, "registered")
    local source = stored and read_problem(named, settings) or read_inputs(named, settings, record.quantized)
    local run = options.merge(fields.inherited(source), { ---@type any
        variant = text.printable(record.variant),
        arithmetic = record.arithmetic,
        device = tensors.device_name(tensors.device(record.device)),
        problem = source,
        out_dtype = record.out_dtype,
        splits = record.splits,
        clock_overhead = record.clock_overhead,
        skipped = record.skipped,
        saved = { registered = stored },
    })
    if run.device ~= "cpu" then
        run.gpu = known(options.value(record.gpu, { type = "table" }, "the GPU"), format.gpu_schema, "gpu")
        run.gpu.name = text.printable(run.gpu.name)
    end
    if stored then
        attach_registered(run, stored)
    else
        attach_inputs(run, source --[[@as vea.Inputs]])
    end
    run.geometry = read_geometry(run, record.geometry)
    read_results(run, named, record)
    if run.inputs then
        read_precision(run, named.reasons, record.precision)
    end
    return run
end

--- The fields of the run in a file that `vea.load` has read.
---@param path string
---@param named table<string, vea.Tensor>
---@param metadata table<string, string>
---@return vea.Run
function M.read(path, named, metadata)
    if metadata.format ~= format.NAME then
        errors.raise("%s is not a saved run: run:save writes those", path)
    end
    versions.check(path .. " is a saved run", metadata, format.known_requirements)
    local ok, run = pcall(read_run, options.merge(named), metadata)
    if not ok then
        errors.raise("cannot load the run in %s: %s", path, errors.cause(run))
    end
    run.saved.path = path
    run.saved.compiler, run.saved.vea =
        text.printable(metadata.compiler or ""), text.printable(metadata.vea or "")
    return run
end

return M
