--- Running one head again with other settings, so that advice is measured and not guessed.

local arithmetics = require "vea.explain.arithmetics"
local compare = require("vea.compare.metrics").compare
local errors = require "vea.base.errors"
local interrupt = require "vea.base.interrupt"
local launch = require "vea.attention.launch"
local options = require "vea.base.options"
local pretty = require "vea.base.pretty"
local printable = require "vea.base.printable"
local stretches = require "vea.compare.stretches"
local subject = require "vea.attention.subject"
local variants = require "vea.attention.variants"

---@class vea.Remedy
---@field changes table<string, any> options for `vea.attention`
---@field rel_l1 number of the head, with them
---@field score number the lowest bound that the head and all its runs of rows then meet
---@field cost number about how long a call then takes, where `hopper` takes 1
---@field restores boolean whether it only puts settings back at their defaults
local Remedy = { __name = "remedy" }

local M = {}

--- Another variant brings its own choice of these, and keeps the other settings.
local OF_THE_VARIANT =
    { "v_range", "granularity", "balance", "one_pass", "q_granularity", "rotate", "smooth_q" }

--- Changes as Lua source, such as "balance = true, rotate = true".
---@param changes table<string, any>
---@return string
function M.show(changes)
    local parts = {}
    for index, name in ipairs(options.names(changes)) do
        local show = type(changes[name]) == "table" and pretty.show or errors.show -- which quotes a string
        parts[index] = ("%s = %s"):format(name, show(changes[name]))
    end
    return table.concat(parts, ", ")
end

---@return string
function Remedy:__tostring()
    return ("rel_l1 %.3g with %s"):format(self.rel_l1, M.show(self.changes))
end

printable.guard(Remedy)

--- The variant and device on which a run can be repeated here: its own, or else its model.
---@param run vea.Run
---@param variant? string in place of the run's
---@return string variant, string device
local function stand_in(run, variant)
    variant = variant or subject.variant_for(run) or run.variant
    local on_gpu = run.gpu and not run.saved and variants.gpu_support(variant, run.gpu.index)
    return variant, on_gpu and run.device or "cpu"
end

--- Some rows of one head again, with their checkpoints.
---@param run vea.Run
---@param place vea.HeadRows
---@param capture table<string, any>
---@return vea.Run
function M.recapture(run, place, capture)
    local variant, device = stand_in(run)
    return launch.again(run, { device = device, only = subject.part(place), capture = capture }, variant)
end

---@param run vea.Run
---@param changes table<string, any>
---@return table<string, any>
local function settings_with(run, changes)
    local settings = options.merge(run.options or {}, { out_dtype = run.out_dtype, splits = run.splits })
    for _, name in ipairs(changes.variant and { "splits", unpack(OF_THE_VARIANT) } or {}) do
        settings[name] = nil
    end
    return options.merge(settings, changes)
end

--- One head of the run's problem, run with some settings changed; and its place in that run.
---@param run vea.Run
---@param place vea.HeadRows
---@param changes table<string, any>
---@return vea.Run, vea.HeadRows
function M.run_with(run, place, changes)
    local variant, device = stand_in(run, changes.variant)
    local problem, head = subject.group(run, place.batch, place.head)
    local own = { batch = 0, head = head, rows = place.rows }
    local settings = options.merge(settings_with(run, changes), { device = device, only = own })
    return launch.attend(variant, problem, settings, "vea.attention"), own
end

--- The output of that run, [1, 1, row, channel], on the CPU.
---@param run vea.Run
---@param place vea.HeadRows
---@param changes table<string, any>
---@return vea.Tensor
function M.output_with(run, place, changes)
    return M.run_with(run, place, changes).out:to("cpu")
end

--- The changes to try: each switch flipped, each other setting back at its default, and the arithmetic's
--- alternatives.
---@param run vea.Run
---@param variant vea.Variant
---@return table<string, any>[]
local function candidates(run, variant)
    local settings, list, defaults = run.options or {}, {}, {}
    for _, name in ipairs(options.names(variant.options)) do
        if variant.options[name].type == "boolean" then
            list[#list + 1] = not (name == "guard" and settings.guard) and { [name] = not settings[name] }
                or nil
        elseif variant.defaults[name] ~= nil and settings[name] ~= variant.defaults[name] then
            list[#list + 1], defaults[name] = { [name] = variant.defaults[name] }, variant.defaults[name]
        end
    end
    list[#list + 1] = #options.names(defaults) > 1 and defaults or nil
    local lacks_rows = variant.features.q_granularity and variant.handle and settings.q_granularity ~= "row"
    list[#list + 1] = lacks_rows and { q_granularity = "row" } or nil
    for _, combination in ipairs(arithmetics.combinations) do
        local missing, is_offered = {}, true
        for name, value in pairs(combination) do
            missing[name], is_offered =
                not settings[name] and value or nil, is_offered and variant.options[name] ~= nil
        end
        list[#list + 1] = is_offered and #options.names(missing) > 1 and missing or nil
    end
    local traits = arithmetics.of(run)
    for _, changes in ipairs(traits.changes and traits.changes(settings) or {}) do
        list[#list + 1] = changes
    end
    for _, name in ipairs(traits.alternatives or {}) do
        list[#list + 1] = { variant = name }
    end
    list[#list + 1] = run.out_dtype == "f16" and { out_dtype = "f32" } or nil
    local allowed, untried = {}, arithmetics.of(run).untried or {}
    for _, changes in ipairs(list) do
        local is_allowed = true
        for name in pairs(untried) do
            is_allowed = is_allowed and not changes[name]
        end
        allowed[#allowed + 1] = is_allowed and changes or nil
    end
    return allowed
end

--- The rows to look at in a head's output, counted as in the tensors: all of them, unless only some are far
--- off. The second result is the lowest bound that the head and all its stretches meet.
---@param out vea.Tensor [1, 1, row, channel]
---@param truth vea.Tensor likewise
---@param first_row integer
---@param as_one_call? boolean whether few rows may be further off, as in one of a layer's many calls
---@return vea.Stretch, number score
function M.worst_stretch(out, truth, first_row, as_one_call)
    local sums = stretches.sums(out, truth)[1][1]
    local whole = stretches.whole(sums)
    if not as_one_call then
        whole.allowance = out:numel() < stretches.row_channels and 2 or 1
    end
    local worst, bound = stretches.worst(sums, whole), stretches.bound
    local shown = stretches.score(whole) <= bound and stretches.score(worst) > bound and worst or whole
    shown.rows = { first_row + shown.rows[1], first_row + shown.rows[2] }
    return shown, stretches.score(worst)
end

---@param variant vea.Variant
---@param changes table<string, any>
---@return boolean
local function restores(variant, changes)
    for name, value in pairs(changes) do
        if value ~= (variant.defaults[name] or false) then
            return false
        end
    end
    return true
end

--- Tries each change on one head, and gives those that the variant takes, with the least error first.
---@param run vea.Run
---@param place vea.HeadRows
---@param truth vea.Tensor
---@param focus? integer[] the rows whose error to give, if not all
---@return vea.Remedy[]
function M.remedies(run, place, truth, focus)
    local variant, remedies = variants.of_run(run), {}
    local from, to = unpack(focus or place.rows)
    local function focused(tensor)
        return tensor:slice(2, from - place.rows[1], to - place.rows[1])
    end
    for _, changes in ipairs(variant and run.problem and candidates(run, variant) or {}) do
        local ok, tried = pcall(M.run_with, run, place, changes)
        if ok then
            local out = tried.out:to("cpu")
            local remedy = {
                changes = changes,
                rel_l1 = compare(focused(out), focused(truth)).rel_l1,
                score = select(2, M.worst_stretch(out, truth, 0)),
                cost = arithmetics.cost(tried.variant, tried.options or {}, tried.precision),
                restores = restores(assert(variant), changes),
            }
            local at = #remedies + 1
            while
                at > 1 and stretches.severity(remedy.rel_l1) < stretches.severity(remedies[at - 1].rel_l1)
            do
                at = at - 1
            end
            table.insert(remedies, at, setmetatable(remedy, Remedy))
        elseif interrupt.pressed() or not errors.kind(tried) then
            error(tried, 0)
        end
    end
    return remedies
end

return M
