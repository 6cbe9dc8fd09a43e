--- The settings that a report tries, and how each is written.

local arithmetics = require "vea.explain.arithmetics"
local core = require "vea.base.core"
local fields = require "vea.attention.fields"
local json = require "vea.base.json"
local options = require "vea.base.options"
local pretty = require "vea.base.pretty"
local problems = require "vea.attention.problem"
local quantizer = require "vea.attention.quantizer"
local variants = require "vea.attention.variants"

---@class vea.Setting
---@field name string such as "hopper, smooth_v = true"
---@field variant string
---@field options table<string, any> those that differ from the variant's defaults
---@field all_options table<string, any> for a file, whose meaning must outlast a change of those
---@field cost number about how long a call takes, where `hopper` takes 1
---@field word? string what the user called the variant, which may be a file
---@field is_planned? boolean whether a plan may choose it

local M = {}

--- What a plan chooses from: these variants, with their defaults and with the options of `planned_options`.
--- All of them have the guard, since a recording cannot show what other inputs will need.
local PLANNED = { "hopper", "hopper_qk16" }

local SWITCHES = { "smooth_k", "smooth_v", "balance", "rotate", "smooth_q" }

--- Strings and numbers in JSON are also Lua and Python.
---@param given table<string, any>
---@param format string takes a name and a value
---@param booleans? table<boolean, string>
---@return string[]
local function assignments(given, format, booleans)
    local list = {}
    for index, name in ipairs(options.names(given)) do
        local value = given[name]
        local source = type(value) == "table" and pretty.show(value) or json.encode(value)
        list[index] = format:format(name, booleans and booleans[value] or source)
    end
    return list
end

--- Such as "hopper, smooth_v = true".
---@param variant string
---@param given table<string, any>
---@return string
function M.name(variant, given)
    return table.concat({ variant, unpack(assignments(given, "%s = %s")) }, ", ")
end

--- A variant's options, with its defaults where none is given.
---@param variant string
---@param given table<string, any>
---@return table<string, any>
local function resolve(variant, given)
    local found = variants.find(variant)
    if found.handle then
        return (select(2, problems.quantize_options(variant, given, "vea.report")))
    end
    return options.check(given, found.options, "vea.report: " .. variant)
end

---@param variant string
---@param given table<string, any>
---@return vea.Setting
local function new(variant, given)
    local defaults, resolved, changed = resolve(variant, {}), resolve(variant, given), {}
    for name, value in pairs(given) do
        if (resolved[name] or false) ~= (defaults[name] or false) then
            changed[name] = value
        end
    end
    return {
        name = M.name(variant, changed),
        variant = variant,
        options = changed,
        all_options = variants.find(variant).handle and quantizer.in_full(resolved) or resolved,
        cost = arithmetics.cost(variant, resolved),
    }
end

--- The name of a setting of which every option is given, as in a plan.
---@param variant string
---@param all_options table<string, any>
---@return string
function M.short_name(variant, all_options)
    return new(variant, all_options).name
end

--- About how long a call takes with a setting, given what the guard made of it.
---@param setting vea.Setting
---@param shares? vea.Shares
---@return number
function M.cost(setting, shares)
    return arithmetics.cost(setting.variant, resolve(setting.variant, setting.options), shares)
end

--- The options that each differ from `base` in one choice.
---@param variant string
---@param base table<string, any>
---@return table<string, any>[]
local function neighbours(variant, base)
    local found, resolved, list = variants.find(variant), resolve(variant, base), {}
    local function offer(applies, name, value)
        list[#list + 1] = applies and options.merge(base, { [name] = value }) or nil
    end
    for _, name in ipairs(found.handle and SWITCHES or {}) do
        offer(found.defaults[name] ~= nil or found.features[name], name, not resolved[name])
    end
    if found.handle and not arithmetics.of_variant(variant).wide_qk then
        local groups = variants.geometry(variant, found.max_head_dim).struct.q_groups
        for _, granularity in ipairs(fields.granularities) do
            offer(groups[core.C["VEA_PER_" .. granularity:upper()]].span > 0, "granularity", granularity)
        end
        offer(found.features.q_granularity, "q_granularity", "row")
    end
    local own_changes = arithmetics.of_variant(variant).changes
    for _, changes in ipairs(own_changes and own_changes(resolved) or {}) do
        list[#list + 1] = options.merge(base, changes)
    end
    for _, name in ipairs(options.names(base)) do
        list[#list + 1] = options.merge(base)
        list[#list][name] = nil
    end
    return list
end

--- No options; and those that are tried together, each alone and then together, if the variant takes them.
---@param variant string
---@return table<string, any>[]
local function planned_options(variant)
    local list, features = { {} }, variants.find(variant).features
    for _, combination in ipairs(arithmetics.combinations) do
        local is_taken = true
        for _, name in ipairs(options.names(combination)) do
            list[#list + 1], is_taken =
                features[name] and { [name] = true } or nil, is_taken and features[name]
        end
        list[#list + 1] = is_taken and combination or nil
    end
    return list
end

--- The setting to judge and its neighbours; then what a plan chooses from.
---@param variant string
---@param given table<string, any> its options
---@param device string
---@return vea.Setting[]
function M.candidates(variant, given, device)
    local list, by_name = {}, {}
    local function add(name, choice)
        local setting = new(name, choice)
        list[#list + 1] = not by_name[setting.name] and setting or nil
        by_name[setting.name] = by_name[setting.name] or setting
        return by_name[setting.name]
    end
    local function can_run(name)
        return not device:find("^cuda") or variants.gpu_support(name)
    end
    local base = new(variant, given).options
    for _, choice in ipairs { base, {}, unpack(neighbours(variant, base)) } do
        add(variant, choice)
    end
    for _, name in ipairs(PLANNED) do
        for _, choice in ipairs(can_run(name) and planned_options(name) or {}) do
            add(name, choice).is_planned = true
        end
    end
    return list
end

--- Options as Lua source.
---@param given table<string, any>
---@return string
function M.as_lua(given)
    return next(given) and ("{ %s }"):format(table.concat(assignments(given, "%s = %s"), ", ")) or "{}"
end

--- As the call of the PyTorch module that leaves the layers in `skip` alone.
---@param setting vea.Setting
---@param skip string[]
---@return string
function M.as_python(setting, skip)
    local in_pytorch = arithmetics.of_variant(setting.variant).in_pytorch
    if in_pytorch then
        return in_pytorch(setting.all_options)
    end
    local arguments, names =
        { arithmetics.of_variant(setting.variant).python or json.encode(setting.word or setting.variant) }, {}
    for index, name in ipairs(skip) do
        names[index] = json.encode(name)
    end
    arguments[#arguments + 1] = names[1] and ("skip=[%s]"):format(table.concat(names, ", ")) or nil
    local keywords =
        table.concat(assignments(setting.options, "%s=%s", { [true] = "True", [false] = "False" }), ", ")
    local remark = ""
    if keywords ~= "" and variants.find(setting.variant).handle then
        arguments[#arguments + 1] = ("quantizer=vea_torch.Quantizer(%s)"):format(keywords)
    elseif keywords ~= "" then
        remark = ("  # it has no quantizer: write %s into the variant"):format(keywords)
    end
    return ("with vea_torch.swap(%s):%s"):format(table.concat(arguments, ", "), remark)
end

return M
