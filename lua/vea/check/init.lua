--- `vea.check`: the conformance suite.

local callables = require "vea.user_kernels.python.callable"
local cases = require "vea.check.cases"
local children = require "vea.check.children"
local compile = require "vea.user_kernels.compile"
local errors = require "vea.base.errors"
local load = require "vea.user_kernels.load"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local printable = require "vea.base.printable"
local summary = require "vea.check.summary"
local tensors = require "vea.tensors.tensor"
local tolerant_cases = require "vea.check.blackbox.cases"
local trials = require "vea.check.exact.trials"
local variants = require "vea.attention.variants"

---@class vea.Check
---@field variant string
---@field device string
---@field place string the GPU's name, "the CPU model" or "the CPU"
---@field ok boolean some cases passed, and none failed
---@field cases vea.CheckResult[]
---@field counts table<string, integer> by verdict
---@field failure? vea.CheckResult the first failure, shrunk
---@field notes string[] what was not checked
local Check = { __name = "check", __tostring = summary.text }
printable.guard(Check)

local M = {}

local CALLER, MODEL = "vea.check", "the CPU model"

--- In seconds. A Python function may compile its kernel in any call.
local TIMEOUT, PYTHON_TIMEOUTS = 5, { cpu = 30, cuda = 120 }

--- The groups that a variant of the core takes from the judge, where no model holds its bits.
local JUDGED = { precision = true, logits = true, crossed = true, relations = true }

local SCHEMA = {
    model = { type = "string", one_of = { false } },
    device = { type = "string", default = "auto" },
    groups = { type = "table", default = cases.groups },
    timeout = { type = "integer", min = 1, max = 3600 },
    bits = { one_of = callables.schema.bits.one_of },
    seed = { type = "integer", min = 0, max = 2 ^ 20, default = 0 },
    save = { type = "string", one_of = { false } },
}

---@param groups any[]
---@return table<string, boolean>
local function chosen_groups(groups)
    local chosen = {}
    for _, group in pairs(groups) do
        chosen[options.value(group, { one_of = cases.groups }, CALLER .. ": each of groups")] = true
    end
    if not next(chosen) then
        errors.raise("%s: groups is empty", CALLER)
    end
    return chosen
end

--- The device, its name for the report, and if "auto" found no GPU, why.
---@param variant string
---@param wanted string
---@return string device, string place, string? reason
local function choose_device(variant, wanted)
    local device = tensors.device(wanted == "auto" and "cuda" or wanted, CALLER .. ": device") --[[@as any]]
    if wanted == "cpu" then
        return wanted, MODEL
    end
    local supported, reason = variants.gpu_support(variant, device.index)
    if not supported and wanted ~= "auto" then
        errors.raise("%s: %s", CALLER, reason)
    end
    if not supported then
        return "cpu", MODEL, reason
    end
    return tensors.device_name(device), variants.gpus()[device.index + 1].name
end

---@param job vea.CheckJob
---@param results vea.CheckResult[]
---@param reason? string
---@return string[]
local function notes_on(job, results, reason)
    local notes, unrecorded = {}, table.concat(trials.unrecorded(results), ", ")
    if job.device == "cpu" then
        notes[1] = ("The kernel itself did not run (%s)."):format(reason or "the device is the CPU")
        notes[2] = results[1] and "Checked: its CPU model, on the groups above."
            or "Checked: that it compiles, in all three builds."
        notes[3] = "Not checked: its bits, its stores, its repeatability, and whether it faults or hangs."
    elseif not job.model then
        notes[1] = "Its bits were not held to a model."
    elseif unrecorded ~= "" then
        notes[1] = ("It does not record %s, so an error there shows only later."):format(unrecorded)
    end
    if job.model and variants.find(job.model).arithmetic ~= variants.find(job.variant).arithmetic then
        notes[#notes + 1] = ("'%s' has another arithmetic, so values were compared, not bits."):format(
            job.model
        )
    end
    local lacking = table.concat(cases.lacking(job.variant), ", ")
    notes[#notes + 1] = lacking ~= "" and ("It does not take %s."):format(lacking) or nil
    return notes
end

--- The suite for a variant of the core, in workers.
---@param job vea.CheckJob
---@param settings table<string, any>
---@return table<string, any>
local function check_core(job, settings)
    local variant, device, place, reason =
        variants.find(job.variant), choose_device(job.variant, settings.device)
    job.device = device
    job.timeout, job.kernel = settings.timeout or TIMEOUT, compile.registered[job.variant]
    job.model = settings.model == nil and variant.arithmetic and job.variant or settings.model or false
    if job.model ~= job.variant and compile.registered[job.model] then
        job.model = compile.registered[job.model].like
    end
    if job.model and settings.bits then
        errors.raise("%s: bits is for a kernel with no model, and '%s' has one", CALLER, job.variant)
    end
    local all, chosen =
        cases.list(job.variant, job.model and variants.quantizing(job.model, CALLER).name, job.seed), {}
    local takes = options.merge(variant.features, require("vea.check.crossing").always)
    for _, case in
        ipairs(
            job.model and {}
                or tolerant_cases.list(takes, require("vea.check.worker").judged_head_dim, job.seed)
        )
    do
        all[#all + 1] = JUDGED[case.group] and case or nil
    end
    -- Another variant's model says nothing of a user's kernel, so it stands in only when asked to.
    for _, case in ipairs(job.kernel and reason and {} or all) do
        chosen[#chosen + 1] = job.groups[case.group] and case or nil
    end
    local check = { place = place, cases = children.try_all(job, chosen) }
    local failure = summary.failures(check.cases)[1]
    check.failure = failure and children.shrink(job, failure, job.save)
    check.notes = notes_on(job, check.cases, reason)
    return check
end

--- The suite for a Python function or a recipe.
---@param job vea.CheckJob
---@param settings table<string, any>
---@return table<string, any>
local function check_black_box(job, settings)
    local variant, callable, check = variants.find(job.variant), callables.registered[job.variant], {}
    if settings.model then
        errors.raise("%s: a %s has no bits to hold to a model; see vea.kernel's `like`", CALLER, variant.kind)
    end
    job.device, job.like = settings.device == "auto" and "cpu" or settings.device, variant.like
    if callable then
        job.device, check.place = callable:device(settings.device)
    elseif job.device ~= "cpu" then
        job.device, check.place = choose_device(job.variant, job.device)
    end
    job.timeout = settings.timeout or PYTHON_TIMEOUTS[job.device:match("^%a+")]
    check.place = check.place or "the CPU"
    check.cases, check.failure, check.notes = require("vea.check.blackbox.suite").run(job)
    return check
end

--- Runs the conformance suite on a variant, FILE.cu or FILE.py[:NAME], in child processes, so that a kernel
--- that faults or hangs is only reported. Print the result, or read `ok`, `cases`, `counts`, and `failure`:
--- one of them, shrunk, with its `shape`, `message`, `when` it happens, its first wrong `checkpoint`, and the
--- `path` of its saved run.
---   model    the variant whose CPU model gives the right bits: by default its own; false for FP64 alone
---   bits     the precision that a kernel with no model is held to: 4, 8 or 16
---   device   "auto" (the default), "cuda", "cuda:N", or "cpu", where a CUDA kernel's CPU model stands in
---   groups   some of those that the report lists, such as "masks" and "hard"
---   seed     of the values, and of the crossed cases: 0 by default
---   timeout  seconds for a case, and more for a large one: 5 by default; for Python 30, or 120 on a GPU
---   save     the .safetensors file for a failure: NAME-failure.safetensors by default; false for none
---@param variant string
---@param given? table<string, any>
---@return vea.Check
function M.check(variant, given)
    options.value(variant, { type = "string" }, CALLER .. ": the variant")
    local settings = options.check(given, SCHEMA, CALLER)
    local groups = chosen_groups(settings.groups)
    if settings.save and paths.extension(settings.save) ~= "safetensors" then
        errors.raise("%s: save must end in .safetensors, not %s", CALLER, errors.show(settings.save))
    elseif settings.save then
        require("vea.base.core").call("vea_output_check", settings.save, "run")
    end
    local job =
        { variant = load.variant(variant), groups = groups, seed = settings.seed, bits = settings.bits }
    job.save = settings.save == nil
            and job.variant:gsub("[^%w_.=-]+", "-"):gsub("%-$", "") .. "-failure.safetensors"
        or settings.save
    local check = (variants.find(job.variant).handle and check_core or check_black_box)(job, settings)
    check.variant, check.device, check.counts = job.variant, job.device, summary.counts(check.cases)
    check.ok = check.counts.passed + check.counts.limit + check.counts.weakness > 0 and not check.failure
    return setmetatable(check, Check)
end

return M
