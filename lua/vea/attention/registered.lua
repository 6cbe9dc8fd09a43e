--- The variants that Lua adds. Such a one is a function from a problem to its result, with a statement of
--- what it can do; it has no quantizer, so its runs have no inputs.

local checkpoints = require "vea.attention.checkpoints"
local errors = require "vea.base.errors"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"

local M = {}

local CALLER = "variants.register"
local WORDS, FUNCTION, TABLE = { type = "string" }, { type = "function" }, { type = "table" }
local SIZE = { type = "integer", min = 1, max = 2 ^ 30 }

local SCHEMA = {
    name = { type = "string", required = true },
    summary = { type = "string", default = "" },
    kind = { type = "string", default = "function" },
    arithmetic = WORDS,
    max_head_dim = options.merge(SIZE, { default = SIZE.max }),
    features = { type = "table", one_of = { "all" }, default = {} },
    options = { type = "table", default = {} },
    checkpoints = { type = "table", default = {} },
    geometry = FUNCTION,
    run = { type = "function", required = true },
    bench = FUNCTION,
    obstacle = FUNCTION,
    gpu_support = FUNCTION,
    definition = TABLE,
    analysis = TABLE,
    traits = TABLE,
    like = WORDS,
}

--- What a problem or a run may ask of such a variant.
M.features = { "out_dtype", "splits", unpack(pattern.feature_names) }

--- Rules for what such a variant says of its geometry.
---@type table<string, vea.Rule>
M.geometry_schema = {
    block_rows = options.merge(SIZE, { required = true }),
    tile_keys = options.merge(SIZE, { required = true }),
    warp_rows = SIZE,
    d_parts = options.merge(SIZE, { default = 1 }),
    padded_dim = SIZE,
    pv_dtype = { type = "string", default = "f32" },
    clock_roles = { type = "table", default = {} },
}

--- In the order of their first registration.
---@type vea.Variant[]
M.list = {}

--- Checks a description, and lists it as a variant, in place of an earlier one of that name.
---@param given table<string, any>
function M.add(given)
    local variant = options.check(given, SCHEMA, CALLER)
    local features = variant.features == "all" and M.features or variant.features
    variant.features, variant.defaults = {}, {}
    for _, name in pairs(features) do
        variant.features[options.value(name, { one_of = M.features }, CALLER .. ": a feature")] = true
    end
    for name, rule in pairs(variant.options) do
        variant.defaults[name] = rule.default
    end
    for _, name in pairs(variant.checkpoints) do
        checkpoints.code(name, CALLER)
    end
    if variant.checkpoints[1] and not variant.geometry then
        errors.raise("%s: a variant with checkpoints needs a geometry", CALLER)
    end
    local place = 1
    while M.list[place] and M.list[place].name ~= variant.name do
        place = place + 1
    end
    M.list[place] = variant
end

--- A stated geometry, with the defaults for what it leaves out.
---@param stated table<string, any>
---@param label string
---@return table<string, any>
function M.geometry(stated, label)
    local geometry = options.check(stated, M.geometry_schema, label)
    geometry.warp_rows, geometry.clock_slots =
        geometry.warp_rows or geometry.block_rows, #geometry.clock_roles
    return geometry
end

return M
