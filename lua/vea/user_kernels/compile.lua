--- From a user's .cu file to a variant.

local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local files = require "vea.base.files"
local json = require "vea.base.json"
local naming = require "vea.user_kernels.naming"
local nvcc = require "vea.user_kernels.nvcc"
local options = require "vea.base.options"
local resources = require "vea.base.resources"
local variants = require "vea.attention.variants"

--- A compiled kernel: all that another process needs to register it.
---@class vea.Kernel
---@field name string
---@field like string
---@field entry string
---@field fields table<string, any> of its vea_user_kernel, with a name for `like`
---@field was_cached boolean

local M = {}

local CALLER, DEFAULT_LIKE, DEFAULT_ARCHITECTURE = "vea.kernel", "reference", 90

local LAUNCHES = { "grid", "own", "like" }

--- What a launch like that of another variant settles by itself.
local OF_THE_LAUNCH =
    { "entry", "head_dim", "block_rows", "tile_keys", "warp_rows", "threads", "shared_bytes", "clock_roles" }

--- What a file may also state about itself.
local SHAPE_SCHEMA = {
    like = { type = "string" },
    features = { type = "string" },
    launch = { one_of = LAUNCHES },
    entry = { type = "string" },
    head_dim = { type = "integer", min = 1, max = 1024 },
    block_rows = { type = "integer", min = 16, max = 1024 },
    tile_keys = { one_of = { 32, 64, 128 } },
    warp_rows = { one_of = { 16, 32, 64 } },
    threads = { type = "integer", min = 1, max = 1024 },
    shared_bytes = { type = "integer", min = 0, max = 2 ^ 20 },
    clock_roles = { type = "string" },
}
local SCHEMA = options.merge(SHAPE_SCHEMA, {
    name = { type = "string" },
    defines = { type = "table" },
    flags = { type = "table" },
    architecture = { type = "string" },
})

--- The kernels of this process, by name.
---@type table<string, vea.Kernel>
M.registered = {}

--- The options in a file's lines `// vea: name = value, ...`.
---@param path string
---@return table<string, any>
local function stated_options(path)
    local stated = {}
    local function take(name, value)
        stated[name] = tonumber(value) or value
        return ""
    end
    local source = files.read_text(path)
    for line in ("\n" .. source):gmatch("\n[ \t]*//[ \t]*vea[ \t]*:([^\n]*)") do
        local rest = line:gsub('([%w_]+)%s*=%s*"([^"]*)"', take):gsub("([%w_]+)%s*=%s*([%w_]+)", take)
        if rest:find("[^%s,]") then
            errors.raise("%s: the line `// vea:%s` must be a list of name = value", path, line)
        end
    end
    return options.check(stated, SHAPE_SCHEMA, path .. ": // vea")
end

--- Fills in the launch shape from the variant that the kernel is like, whose geometry it gives.
---@param settings table<string, any>
---@return table<string, any>
local function settle_shape(settings)
    settings.like = settings.like or DEFAULT_LIKE
    variants.quantizing(settings.like, CALLER .. ": like")
    for _, name in ipairs(settings.launch == "like" and OF_THE_LAUNCH or {}) do
        if settings[name] then
            errors.raise("%s: with launch = like, %s is that of '%s'", CALLER, name, settings.like)
        end
    end
    settings.head_dim = settings.head_dim or 128
    local like, geometry = settings.like, variants.geometry(settings.like, settings.head_dim)
    if geometry.padded_dim ~= settings.head_dim then
        local message = "%s: head_dim must be a size that '%s' computes with, such as %d"
        errors.raise(message, CALLER, like, geometry.padded_dim)
    end
    settings.block_rows = settings.block_rows or geometry.block_rows
    settings.tile_keys = settings.tile_keys or geometry.tile_keys
    settings.warp_rows = settings.warp_rows or geometry.warp_rows
    settings.threads = settings.threads or 32 * settings.block_rows / settings.warp_rows
    settings.shared_bytes = settings.shared_bytes or 0
    settings.clock_roles = (settings.clock_roles or table.concat(geometry.clock_roles, ",")):gsub(
        "%s*,%s*",
        ","
    )
    local others, slots = (settings.clock_roles .. ","):gsub("[%w_ ]+,", "")
    if others ~= "" or slots > checkpoints.most_clock_slots then
        errors.raise(
            '%s: clock_roles must be up to %d words between commas, as in "qk,pv,load"',
            CALLER,
            checkpoints.most_clock_slots
        )
    end
    return geometry
end

--- The user's macros as sorted "NAME=VALUE".
---@param defines table
---@return string[]
local function definitions(defines)
    local list = {}
    for name, value in pairs(defines) do
        if type(name) ~= "string" or not name:find("^[%a_][%w_]*$") or name:find("^VEA_") then
            local message = "%s: the keys of defines are macro names that do not start with VEA_, not %s"
            errors.raise(message, CALLER, errors.show(name))
        end
        options.value(value, { type = "number|string|boolean" }, ("%s: defines.%s"):format(CALLER, name))
        local written = type(value) == "string" and value:gsub("%s+", " ")
            or json.encode(value == true and 1 or value or 0)
        list[#list + 1] = name .. "=" .. written
    end
    table.sort(list)
    return list
end

--- The macros go through a file, since nvcc would cut a -D option at its commas.
---@param settings table<string, any>
---@param geometry table<string, any>
---@param defined string[]
---@return string
local function macros(settings, geometry, defined)
    local lines = {
        "VEA_HEAD_DIM=" .. settings.head_dim,
        "VEA_THREADS=" .. settings.threads,
        "VEA_BLOCK_ROWS=" .. settings.block_rows,
        "VEA_SHARED_BYTES=" .. settings.shared_bytes,
        "VEA_TILE_KEYS=" .. settings.tile_keys,
        "VEA_PV_BYTES=" .. (geometry.pv_dtype == "f32" and 4 or 2),
        unpack(defined),
    }
    for index, definition in ipairs(lines) do
        lines[index] = "#define " .. definition:gsub("=", " ", 1) .. "\n"
    end
    return table.concat(lines) .. (settings.launch == "own" and '#include "own_launch.cuh"\n' or "")
end

---@param settings table<string, any>
---@return string[]
local function compiler_flags(settings)
    local gpu = variants.gpus()[1]
    local number = gpu and gpu.architecture or DEFAULT_ARCHITECTURE
    -- From Hopper on, "a" admits the instructions of that architecture alone, such as wgmma.
    local architecture = settings.architecture or ("sm_%d%s"):format(number, number >= 90 and "a" or "")
    -- A library would otherwise also get portable code, which those instructions do not compile to.
    local exact = settings.launch == "own" and architecture:match("^sm_(%w+)$")
    local flags =
        { exact and ("-gencode=arch=compute_%s,code=sm_%s"):format(exact, exact) or "-arch=" .. architecture }
    for _ in pairs(settings.flags or {}) do
        flags[#flags + 1] =
            options.value(settings.flags[#flags], { type = "string" }, CALLER .. ": each of flags")
    end
    return flags
end

---@param path string
---@param entries table<string, integer>
---@param settings table<string, any>
---@return string
local function find_entry(path, entries, settings)
    local names, wanted, on_grid = options.names(entries), settings.entry, settings.launch == "grid"
    if #names == 0 then
        errors.raise("%s has no __global__ function", path)
    elseif wanted and not entries[wanted] or not wanted and #names > 1 and on_grid then
        errors.raise("%s: entry must name one of its kernels: %s", path, table.concat(names, ", "))
    end
    local entry = wanted or names[1]
    if on_grid and entries[entry] ~= 1 then
        local message = "%s: %s has %d parameters, and vea passes one vea_launch. For others, state"
            .. " `// vea: launch = own` and launch it from a vea_launcher"
        errors.raise(message, path, entry, entries[entry])
    end
    return entry
end

--- The vea_feature bits of names between commas.
---@param names? string
---@return integer
local function feature_bits(names)
    local rule, bits = { one_of = options.names(variants.feature_bits) }, 0
    for name in (names or ""):gmatch("[^%s,]+") do
        bits = bit.bor(bits, variants.feature_bits[options.value(name, rule, CALLER .. ": each of features")])
    end
    return bits
end

--- Makes a compiled kernel a variant of this process.
---@param kernel vea.Kernel
function M.register(kernel)
    local fields = options.merge(kernel.fields, { like = variants.find(kernel.like).handle })
    core.call(
        "vea_variant_register",
        core.struct("vea_user_kernel", fields),
        ffi.new("const vea_variant *[1]")
    )
    M.registered[kernel.name] = kernel
end

--- Compiles a .cu file against the kernel contract, or takes it from the cache, and adds it as a variant.
--- Gives the variant's name.
---@param path string
---@param given? table<string, any>
---@return string
function M.kernel(path, given)
    local checked = options.check(given, SCHEMA, CALLER)
    local settings = options.merge({ launch = LAUNCHES[1] }, stated_options(path), checked)
    local geometry, defined = settle_shape(settings), definitions(settings.defines or {})
    local fields = options.pick(
        settings,
        { block_rows = 1, tile_keys = 1, warp_rows = 1, threads = 1, shared_bytes = 1, clock_roles = 1 }
    )
    fields.like, fields.padded_dim, fields.features =
        settings.like, settings.head_dim, feature_bits(settings.features)
    fields.clock_slots = select(2, settings.clock_roles:gsub("[^,]+", ""))
    fields.launch = tonumber(core.C["VEA_LAUNCH_" .. settings.launch:upper()])
    fields.contract_version =
        tonumber((resources.read("kernels/contract.h") or ""):match("VEA_CONTRACT_VERSION = (%d+)"))

    local compiled = nvcc.compile(
        path,
        macros(settings, geometry, defined),
        compiler_flags(settings),
        settings.launch == "own"
    )
    local suffix = defined[1] and "[" .. table.concat(defined, ",") .. "]" or ""
    fields.image_paths, fields.library_paths = compiled.images, compiled.libraries
    fields.entry, fields.name =
        find_entry(path, compiled.entries, settings), naming.choose(path, suffix, checked, settings.name)
    local kernel = options.merge(
        options.pick(fields, { name = 1, like = 1, entry = 1 }),
        { fields = fields, was_cached = compiled.was_cached }
    )
    M.register(kernel)

    local has_gpu, reason = variants.gpu_support(kernel.name)
    if not has_gpu and not variants.find(kernel.name).arithmetic then
        errors.notice("%s compiles, but has no CPU model, and cannot run here (%s)", path, reason)
    elseif not has_gpu then
        errors.notice(
            "%s compiles, but its runs here take the CPU model of '%s' (%s)",
            path,
            kernel.like,
            reason
        )
    end
    return kernel.name
end

return M
