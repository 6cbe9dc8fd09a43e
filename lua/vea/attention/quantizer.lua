--- The options of the core's quantizer, between Lua and C.

local core = require "vea.base.core"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"

local M = {}

local FACTOR = { type = "number" } -- the core checks its range
local SWITCH = { type = "boolean" }

---@type table<string, vea.Rule>
M.schema = {
    v_range = FACTOR,
    q_clip = FACTOR,
    k_clip = FACTOR,
    smooth_k = SWITCH,
    smooth_v = SWITCH,
    granularity = { one_of = fields.granularities },
    q_granularity = { one_of = fields.q_granularities },
    smooth_q = SWITCH,
    balance = SWITCH,
    rotate = SWITCH,
    one_pass = SWITCH,
    guard = SWITCH,
}

--- The options that only some variants take. Settings list them only where they are on, or were.
M.features = { "balance", "guard", "one_pass", "q_granularity", "rotate", "smooth_q" }

--- Settings as a file stores them: with every switch, so that no later default can change their meaning.
--- It also reads a file's settings. Releases left out only the switches that were off or did not exist.
---@param settings table<string, any>
---@return table<string, any>
function M.in_full(settings)
    local full = options.merge(settings)
    for name, rule in pairs(M.schema) do
        if rule.type == "boolean" then
            full[name] = full[name] or false
        end
    end
    return full
end

--- A variant's defaults with checked options over them, as a vea_quantize_options and as a table.
---@param handle any a vea_variant
---@param changes table<string, any>
---@return any struct, table<string, any> settings
function M.settle(handle, changes)
    local struct = core.struct("vea_quantize_options")
    core.call("vea_variant_defaults", handle, struct)
    local defaults = options.pick(struct, M.schema)
    for name, value in pairs(changes) do
        struct[name] = M.schema[name].one_of and fields.granularity_code(value) or value
    end
    local settings = options.pick(struct, M.schema)
    settings.granularity = fields.granularity_name(struct.granularity)
    settings.q_granularity = fields.granularity_name(struct.q_granularity)
    for _, name in ipairs(M.features) do
        if not settings[name] and defaults[name] ~= true then
            settings[name] = nil
        end
    end
    return struct, settings
end

return M
