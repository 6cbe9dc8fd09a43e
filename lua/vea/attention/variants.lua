--- The variants, the GPUs, and which runs on which. A variant is the core's, or one that Lua registered.

local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local quantizer = require "vea.attention.quantizer"
local registered = require "vea.attention.registered"
local tensors = require "vea.tensors.tensor"

local C = core.C

---@class vea.Variant
---@field name string
---@field kind string "built-in", "kernel", or what a registered variant calls itself
---@field summary string
---@field arithmetic? string equal names mean equal bits
---@field max_head_dim integer
---@field features table<string, boolean> what it takes beyond causal masks, kv_lens and grouped heads
---@field options table<string, vea.Rule> its own options, which for the core's are the quantizer's
---@field defaults table<string, any> of those
---@field checkpoints string[] those that it can capture
---@field default_splits? integer|string
---@field handle? any its vea_variant, if it is the core's. The fields below are for the others
---@field run? fun(problem: vea.Problem, request: table): table
---@field bench? fun(problem: vea.Problem, request: table): table
---@field geometry? fun(head_dim: integer, v_dim: integer): table
---@field obstacle? fun(subject: vea.Patterned): string? what else it does not take, as words after its name
---@field gpu_support? fun(index: integer): boolean, string?
---@field definition? table data that a saved run keeps, from which the variant can be made again
---@field analysis? table hooks for the analyses
---@field traits? table
---@field like? string

---@class vea.Gpu
---@field index integer
---@field name string
---@field architecture integer 90 for sm_90
---@field multiprocessors integer
---@field clock_khz integer
---@field driver_version integer
---@field memory_bytes integer
---@field l2_bytes integer

local M = {}

--- The module that registers a ready recipe when its name is first asked for.
local READY_MADE = "vea.recipes.recipe"

--- Modules that register a variant as they load, by its name and its arithmetic. Such a one is not listed
--- until it is asked for, since scripts that go through the list expect quantized inputs.
local ON_DEMAND = { decode = "vea.cache.decode" }

local GPU_FIELDS = {
    "architecture",
    "multiprocessors",
    "clock_khz",
    "driver_version",
    "memory_bytes",
    "l2_bytes",
}
local GEOMETRY_FIELDS = {
    "padded_dim",
    "block_rows",
    "warp_rows",
    "tile_keys",
    "d_parts",
    "dequantized_tiles",
    "clock_slots",
}

local HEAD_DIM = { type = "integer", min = 1, max = 2 ^ 30 }

---@param struct any
---@param names string[]
---@return table<string, any>
local function numbers_of(struct, names)
    local numbers = {}
    for _, name in ipairs(names) do
        numbers[name] = tonumber(struct[name])
    end
    return numbers
end

--- The vea_feature of each name.
---@type table<string, integer>
M.feature_bits = {}
for place = 0, 30 do
    local flag = bit.lshift(1, place)
    if C.vea_feature_name(flag) ~= nil then
        M.feature_bits[ffi.string(C.vea_feature_name(flag))] = flag
    end
end

--- The core has only its own variants until `vea.kernel`, which needs this module, adds one.
local BUILT_IN = C.vea_variant_count()

---@param index integer from 0
---@return string
local function name_at(index)
    return ffi.string(C.vea_variant_describe(C.vea_variant_at(index)).name)
end

--- The core's variants never change, and each call looks one up.
---@type table<integer, vea.Variant>
local described = {}

---@param index integer from 0
---@return vea.Variant
local function of_core(index)
    if described[index] then
        return described[index]
    end
    local handle = C.vea_variant_at(index)
    local info = C.vea_variant_describe(handle)
    local features = {}
    for name, flag in pairs(M.feature_bits) do
        features[name] = bit.band(info.features, flag) ~= 0 or nil
    end
    described[index] = {
        name = name_at(index),
        kind = index < BUILT_IN and "built-in" or "kernel",
        handle = handle,
        summary = ffi.string(info.summary),
        arithmetic = info.arithmetic ~= nil and ffi.string(info.arithmetic) or nil,
        max_head_dim = info.max_head_dim,
        features = features,
        default_splits = info.default_splits == C.VEA_SPLITS_AUTO and "auto" or info.default_splits,
        options = quantizer.schema,
        defaults = select(2, quantizer.settle(handle, {})),
        checkpoints = checkpoints.names,
    }
    return described[index]
end

--- The names of the variants: the built-in ones, then those that `vea.kernel` and `vea.recipe` added. Each
--- runs here, on a GPU that suits it or else on the CPU. Given a problem, only those that take it.
---@param problem? vea.Problem
---@return string[]
function M.variants(problem)
    local names = {}
    for index = 1, C.vea_variant_count() do
        names[index] = name_at(index - 1)
    end
    for _, variant in ipairs(registered.list) do
        names[#names + 1] = variant.name
    end
    for index = problem ~= nil and #names or 0, 1, -1 do
        if
            M.lacks(names[index], options.value(problem, { type = "problem" }, "vea.variants: the problem"))
        then
            table.remove(names, index)
        end
    end
    return names
end

--- The one record of a variant, which stays in this file.
---@param name string
---@return vea.Variant
local function look_up(name)
    options.value(name, { type = "string" }, "the variant")
    local names, count = M.variants(), C.vea_variant_count()
    for index, known in ipairs(names) do
        if known == name then
            return index <= count and of_core(index - 1) or registered.list[index - count]
        end
    end
    if ON_DEMAND[name] then
        return look_up(require(ON_DEMAND[name]).name)
    end
    local ready, keys = require(READY_MADE).ready(name)
    if ready then
        return look_up(ready)
    end
    local nearest = options.nearest(name, names)
        or options.nearest(name, keys)
        or options.nearest(name, options.names(ON_DEMAND))
    local all = table.concat(names, ", ")
    local hint = nearest and ("did you mean '%s'? "):format(nearest) or ""
    ---@diagnostic disable-next-line: return-type-mismatch
    return errors.raise("unknown variant %s (%sthe variants are %s)", errors.show(name), hint, all)
end

---@param variant vea.Variant
---@return vea.Variant
local function copy_of(variant)
    local copy = options.merge(variant)
    for _, field in ipairs { "features", "options", "defaults", "checkpoints" } do
        copy[field] = options.merge(variant[field])
    end
    return copy
end

--- The description of a variant, as a copy that the caller may change.
---@param name string
---@return vea.Variant
function M.find(name)
    return copy_of(look_up(name))
end

--- A variant of the core: only those have a quantizer, and run on inputs.
---@param name string
---@param caller string
---@return vea.Variant
function M.quantizing(name, caller)
    local variant = M.find(name)
    if not variant.handle then
        local message = "%s: '%s' is a %s, which has no quantized inputs: give vea.attention the problem"
        errors.raise(message, caller, name, variant.kind)
    end
    return variant
end

--- Adds a variant that is a Lua function, and gives its name. The fields are those of vea.Variant.
---@param description table<string, any>
---@return string
function M.register(description)
    for index = 0, C.vea_variant_count() - 1 do
        if name_at(index) == description.name then
            errors.raise("the name '%s' is taken by a kernel", description.name)
        end
    end
    registered.add(description)
    return description.name
end

--- The variant here that made a run, or else one with its arithmetic: a run may come from someone's file.
---@param run table a run, or its `variant`, `arithmetic` and `inputs`
---@return vea.Variant?
function M.of_run(run)
    if ON_DEMAND[run.arithmetic] then
        require(ON_DEMAND[run.arithmetic])
    end
    local twin
    for index = 1, run.inputs and C.vea_variant_count() or #registered.list do
        local variant = run.inputs and of_core(index - 1) or registered.list[index]
        if variant.arithmetic == run.arithmetic then
            twin = (variant.name == run.variant or run.arithmetic and not twin) and variant or twin
        end
    end
    return twin and copy_of(twin)
end

--- Why a variant does not take a problem or inputs; nil if it does.
---@param name string
---@param subject vea.Patterned
---@return string?
function M.lacks(name, subject)
    local variant, missing = look_up(name), {}
    for _, feature in ipairs(pattern.features(subject)) do
        missing[#missing + 1] = not variant.features[feature] and feature or nil
    end
    local head_dim = math.max(subject.sizes.head_dim, subject.sizes.v_dim)
    if missing[1] then
        return ("'%s' does not take %s"):format(name, table.concat(missing, ", "))
    elseif head_dim > variant.max_head_dim then
        return ("'%s' takes head sizes up to %d, not %d"):format(name, variant.max_head_dim, head_dim)
    end
    local obstacle = variant.obstacle and variant.obstacle(subject)
    return obstacle and ("'%s' %s"):format(name, obstacle)
end

---@param name string
---@param subject vea.Patterned
---@param caller string
function M.require_features(name, subject, caller)
    local reason = M.lacks(name, subject)
    if reason then
        errors.raise("%s: %s", caller, reason)
    end
end

--- Refuses `out_dtype` and `splits` where the variant has no such choice.
---@param variant vea.Variant
---@param settings table<string, any>
---@param caller string
function M.require_options(variant, settings, caller)
    for name, usual in pairs { out_dtype = variant.handle and "bf16" or false, splits = 1 } do
        if settings[name] and settings[name] ~= usual and not variant.features[name] then
            errors.raise("%s: '%s' does not take %s", caller, variant.name, name)
        end
    end
end

--- How a variant cuts up a problem of those head sizes: the numbers of vea_geometry, `pv_dtype`,
--- `clock_roles` as an array, and for the core's the `struct` itself. A registered variant may state none.
---@param name string
---@param head_dim integer
---@param v_dim? integer
---@return table<string, any>
function M.geometry(name, head_dim, v_dim)
    local variant = look_up(name)
    head_dim = options.value(head_dim, HEAD_DIM, "head_dim")
    v_dim = options.value(v_dim or head_dim, HEAD_DIM, "v_dim")
    if not variant.handle then
        local stated = variant.geometry and variant.geometry(head_dim, v_dim)
        return stated and registered.geometry(stated, ("the geometry of '%s'"):format(name)) --[[@as any]]
    end
    local struct = ffi.new("vea_geometry") --[[@as any]]
    core.call("vea_variant_geometry", variant.handle, head_dim, v_dim, struct)
    local geometry = numbers_of(struct, GEOMETRY_FIELDS)
    geometry.struct, geometry.pv_dtype, geometry.clock_roles = struct, tensors.dtype_name(struct.pv_dtype), {}
    for role in ffi.string(struct.clock_roles):gmatch("[^,]+") do
        table.insert(geometry.clock_roles, role)
    end
    return geometry
end

---@type any[] the vea_gpu_info of each GPU that has been asked about
local queried = {}

--- The GPUs, each `{ index, name, architecture, multiprocessors, memory_bytes, driver_version, ... }`. Where
--- there is none, the array is empty and the second result says why.
---@return vea.Gpu[] gpus, string? reason
function M.gpus()
    local count, gpus = ffi.new("int32_t[1]"), {}
    if C.vea_gpu_count(count) ~= C.VEA_OK then
        return gpus, ffi.string(C.vea_last_error())
    end
    for index = 0, count[0] - 1 do
        local info = queried[index] or ffi.new("vea_gpu_info")
        if not queried[index] and C.vea_gpu_query(index, info) ~= C.VEA_OK then
            return {}, ffi.string(C.vea_last_error())
        end
        queried[index] = info
        gpus[index + 1] =
            options.merge(numbers_of(info, GPU_FIELDS), { index = index, name = ffi.string(info.name) })
    end
    return gpus
end

--- Whether a GPU (by default the first) runs the variant. If so, the third result says whether the CPU model
--- has been held to GPUs of its architecture.
---@param name string
---@param gpu? integer
---@return boolean ok, string? reason, boolean? bits_checked
function M.gpu_support(name, gpu)
    local variant, checked = look_up(name), ffi.new("bool[1]")
    if variant.gpu_support then
        return variant.gpu_support(gpu or 0)
    elseif not variant.handle then
        return false, ("'%s' runs on the CPU only"):format(name)
    elseif C.vea_variant_supports(variant.handle, gpu or 0, checked) ~= C.VEA_OK then
        return false, ffi.string(C.vea_last_error())
    end
    return true, nil, checked[0]
end

--- The variant that `vea.attention` takes when none is named.
---@return string
function M.default()
    return ffi.string(C.vea_variant_describe(C.vea_variant_default()).name)
end

--- The ordinal of "cuda" or "cuda:N", for a call that has no CPU model to fall back on.
---@param device string
---@param caller string
---@return integer
function M.gpu_ordinal(device, caller)
    local struct = tensors.device(device) --[[@as any]]
    local gpus, reason = M.gpus()
    if struct.kind ~= C.VEA_CUDA or #gpus == 0 then
        errors.raise(
            "%s needs a GPU: %s",
            caller,
            reason and reason:gsub("^no GPU: ", "") or "device must be 'cuda'"
        )
    end
    return struct.index
end

return M
