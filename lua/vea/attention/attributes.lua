--- What a variant's compiled kernel uses of the GPU.

local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local options = require "vea.base.options"
local printable = require "vea.base.printable"
local text = require "vea.base.text"
local variants = require "vea.attention.variants"

local C = core.C

local M = {}

--- The fields of `vea.attributes`, in the order in which they are shown.
---@type string[]
M.names = {
    "registers",
    "local_bytes",
    "threads",
    "shared",
    "static_shared",
    "max_dynamic_shared",
    "max_threads",
    "active_blocks",
    "binary_version",
    "ptx_version",
}

local HEAD_DIM = { type = "integer", min = 1, max = 2 ^ 30 }
local SCHEMA = {
    capture = { one_of = { false, true, "clocks" }, default = false },
    head_dim = HEAD_DIM,
    v_dim = HEAD_DIM,
    device = { type = "string", default = "cuda" },
}

local Attributes = { __name = "attributes" }

---@param self table<string, any>
---@return string
function Attributes.__tostring(self)
    local rows = {}
    for index, name in ipairs(M.names) do
        rows[index] = { name, self[name] }
    end
    local title = ("attributes of %s, head size %d, capture %s\n"):format(
        self.variant,
        self.head_dim,
        self.capture
    )
    return title .. text.table(rows, { indent = "  " })
end

printable.guard(Attributes)

--- What the GPU's compiled kernel uses: `registers`, `local_bytes` (spills), `static_shared`, `max_threads`,
--- `max_dynamic_shared`, `binary_version`, `ptx_version`, `active_blocks` on one SM, and the launch's
--- `threads` and `shared` memory. It needs a GPU.
--- `capture`: false (the default), true or "clocks", which are three builds of the kernel.
--- `head_dim`: 128 by default. `v_dim`: V's, if it differs. `device`: "cuda" or "cuda:N".
---@param variant string
---@param given? table<string, any>
---@return table<string, any>
function M.attributes(variant, given)
    local found = variants.find(variant)
    if not found.handle then
        errors.raise("vea.attributes: '%s' is a %s, and vea did not compile it", variant, found.kind)
    end
    local checked = options.check(given, SCHEMA, "vea.attributes")
    local head_dim = checked.head_dim or math.min(128, found.max_head_dim)
    local builds = { [false] = C.VEA_BUILD_PLAIN, clocks = C.VEA_BUILD_CLOCKS, [true] = C.VEA_BUILD_CAPTURE }
    local struct = ffi.new("vea_attributes") --[[@as any]]
    local gpu = variants.gpu_ordinal(checked.device, "vea.attributes")
    local v_dim, build = checked.v_dim or head_dim, builds[checked.capture]
    core.call("vea_variant_attributes", found.handle, head_dim, v_dim, build, gpu, struct)
    local attributes = { variant = variant, head_dim = head_dim, capture = checked.capture }
    for _, name in ipairs(M.names) do
        attributes[name] = struct[name]
    end
    return setmetatable(attributes, Attributes)
end

return M
