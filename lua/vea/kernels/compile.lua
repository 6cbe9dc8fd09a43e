--- `vea.kernel`: from a user's .cu file to a variant.

local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local files = require "vea.base.files"
local json = require "vea.base.json"
local nvcc = require "vea.kernels.nvcc"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local variants = require "vea.attention.variants"

--- A compiled kernel: all that another process needs to register it.
---@class vea.Kernel
---@field name string
---@field like string
---@field images string[]
---@field entry string
---@field head_dim integer
---@field block_rows integer
---@field warp_rows integer
---@field threads integer
---@field shared_bytes integer
---@field clock_roles string
---@field origin string its file and options, which tell a rebuilt kernel from another of the same name
---@field was_cached boolean

local M = {}

local CALLER, DEFAULT_LIKE, DEFAULT_ARCHITECTURE = "vea.kernel", "reference", 90

--- What a file may also state about itself.
local SHAPE_SCHEMA = {
    like = { type = "string" },
    entry = { type = "string" },
    head_dim = { type = "integer", min = 1, max = 1024 },
    block_rows = { type = "integer", min = 1 },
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
    for line in ("\n" .. files.read(path)):gmatch("\n[ \t]*// *vea:([^\n]*)") do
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
    settings.head_dim = settings.head_dim or 128
    local like, geometry = settings.like, variants.geometry(settings.like, settings.head_dim)
    if geometry.padded_dim ~= settings.head_dim then
        local message = "%s: head_dim must be a size that '%s' computes with, such as %d"
        errors.raise(message, CALLER, like, geometry.padded_dim)
    elseif (settings.block_rows or geometry.block_rows) ~= geometry.block_rows then
        local message = "%s: block_rows must be %d in a kernel like '%s': under a causal mask the block"
            .. " decides which tiles a row visits, and so its bits"
        errors.raise(message, CALLER, geometry.block_rows, like)
    end
    settings.block_rows = geometry.block_rows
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
        "VEA_TILE_KEYS=" .. geometry.tile_keys,
        "VEA_PV_BYTES=" .. (geometry.pv_dtype == "f32" and 4 or 2),
        unpack(defined),
    }
    for index, definition in ipairs(lines) do
        lines[index] = "#define " .. definition:gsub("=", " ", 1) .. "\n"
    end
    return table.concat(lines)
end

---@param settings table<string, any>
---@return string[]
local function compiler_flags(settings)
    local gpu = variants.gpus()[1]
    local number = gpu and gpu.architecture or DEFAULT_ARCHITECTURE
    -- From Hopper on, "a" admits the instructions of that architecture alone, such as wgmma.
    local flags =
        { "-arch=" .. (settings.architecture or ("sm_%d%s"):format(number, number >= 90 and "a" or "")) }
    for _ in pairs(settings.flags or {}) do
        flags[#flags + 1] =
            options.value(settings.flags[#flags], { type = "string" }, CALLER .. ": each of flags")
    end
    return flags
end

---@param path string
---@param image string
---@param wanted? string
---@return string
local function find_entry(path, image, wanted)
    local entries = nvcc.entries(image)
    local names = options.names(entries)
    if #names == 0 then
        errors.raise("%s has no __global__ function", path)
    elseif wanted and not entries[wanted] or not wanted and #names > 1 then
        errors.raise("%s: entry must name one of its kernels: %s", path, table.concat(names, ", "))
    end
    return wanted or names[1]
end

--- The file's name and its defines, and a number if that is some other variant's name.
---@param path string
---@param defined string[]
---@param origin string
---@return string
local function default_name(path, defined, origin)
    local taken = {}
    for _, name in ipairs(variants.variants()) do
        taken[name] = (M.registered[name] or {}).origin ~= origin
    end
    local stem = paths.base_name(path):gsub("(.)%.[^.]*$", "%1")
        .. (defined[1] and "[" .. table.concat(defined, ",") .. "]" or "")
    local name, count = stem, 1
    while taken[name] do
        count = count + 1
        name = stem .. "#" .. count
    end
    return name
end

--- Makes a compiled kernel a variant of this process.
---@param kernel vea.Kernel
function M.register(kernel)
    local plain = { name = 1, entry = 1, block_rows = 1, warp_rows = 1, threads = 1, shared_bytes = 1 }
    local struct = ffi.new("vea_user_kernel", options.pick(kernel, plain)) --[[@as any]]
    struct.like, struct.padded_dim = variants.find(kernel.like).handle, kernel.head_dim
    struct.clock_roles, struct.clock_slots =
        kernel.clock_roles, select(2, kernel.clock_roles:gsub("[^,]+", ""))
    for index, image in ipairs(kernel.images) do
        struct.image_paths[index - 1] = image
    end
    core.call("vea_variant_register", struct, ffi.new("const vea_variant *[1]"))
    M.registered[kernel.name] = kernel
end

--- Compiles a .cu file against the kernel contract, or takes it from the cache, and adds it as a variant.
--- Gives the variant's name, which every call accepts. The file may state the first group of options itself,
--- in comments such as `// vea: like = hopper, threads = 256`.
---   like          the variant whose scales, tiles and CPU model it has: "reference" by default
---   head_dim      the head size that it computes with, and the largest that it takes: 128 by default
---   threads       of a block: by default a warp for each warp's worth of rows
---   shared_bytes  its dynamic shared memory
---   block_rows    the rows of a block, which must be those of `like`
---   warp_rows     the rows that a warp holds, for fragments and divergences: by default those of `like`
---   clock_roles   the role of each clock slot, between commas: by default those of `like`
---   entry         its __global__ function, if the file has several
--- Only here:
---   defines       macros, such as `{ STAGES = 3 }`
---   flags         more words for nvcc
---   architecture  such as "sm_89": by default that of the first GPU, or else "sm_90a"
---   name          by default the file's, followed by the defines
---@param path string
---@param given? table<string, any>
---@return string
function M.kernel(path, given)
    options.value(path, { type = "string" }, CALLER .. ": the path")
    local checked = options.check(given, SCHEMA, CALLER)
    local settings = options.merge(stated_options(path), checked)
    local geometry, defined = settle_shape(settings), definitions(settings.defines or {})
    local flags = compiler_flags(settings)

    local kernel = options.pick(settings, SHAPE_SCHEMA)
    kernel.images, kernel.was_cached = nvcc.compile(path, macros(settings, geometry, defined), flags)
    kernel.entry = find_entry(path, kernel.images[1], settings.entry)
    kernel.origin = json.encode { paths.absolute(path), checked }
    kernel.name = settings.name or default_name(path, defined, kernel.origin)
    M.register(kernel)

    local has_gpu, reason = variants.gpu_support(kernel.name)
    if not has_gpu then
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
