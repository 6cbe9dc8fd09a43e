--- `vea.check`: the conformance suite.

local arithmetics = require "vea.explain.arithmetics"
local blackbox = require "vea.check.blackbox"
local blackbox_cases = require "vea.check.blackbox.cases"
local callables = require "vea.user_kernels.python.callable"
local cases = require "vea.check.cases"
local compile = require "vea.user_kernels.compile"
local driver = require "vea.check.driver"
local errors = require "vea.base.errors"
local exact_cases = require "vea.check.exact.cases"
local load = require "vea.user_kernels.load"
local notes = require "vea.check.notes"
local options = require "vea.base.options"
local paged = require "vea.user_kernels.python.paged"
local paths = require "vea.base.paths"
local printable = require "vea.base.printable"
local summary = require "vea.check.summary"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"
local verdicts = require "vea.check.verdicts"
local worker = require "vea.check.worker"

---@class vea.Check
---@field variant string
---@field device string
---@field place string the GPU's name, "the CPU model" or "the CPU"
---@field verdict "passed"|"failed"|"inconclusive"
---@field reason? string why it is inconclusive
---@field ok boolean the verdict is "passed"
---@field cases vea.CheckResult[]
---@field counts table<string, integer> by verdict
---@field failure? vea.CheckResult the clearest failure, shrunk
---@field notes string[] what was not checked
local Check = { __name = "check", __tostring = summary.text }
printable.guard(Check)

local M = {}

local CALLER, MODEL = "vea.check", "the CPU model"

--- In seconds. A Python function may compile its kernel in any call.
local TIMEOUT, PYTHON_TIMEOUTS = 5, { cpu = 30, cuda = 120 }

local PAGE_SIZES = { 1, 16, 64, 256 }

--- Where a variant of the core has no model, these groups are left of its exact cases. They need none.
local NEED_NO_MODEL =
    { padding = true, scales = true, options = true, guards = true, ["repeat"] = true, hard = true }

local SCHEMA = {
    model = { type = "string", one_of = { false } },
    device = { type = "string", default = "auto" },
    groups = { type = "table", default = cases.groups },
    timeout = { type = "integer", min = 1, max = 3600 },
    bits = { one_of = callables.schema.bits.one_of },
    page_sizes = { type = "table" },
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

---@param given? any[]
---@return integer[]
local function chosen_page_sizes(given)
    local sizes, is_listed = {}, {}
    for _, size in pairs(given or PAGE_SIZES) do
        options.value(size, paged.schema.page_size, CALLER .. ": each of page_sizes")
        sizes[#sizes + 1], is_listed[size] = not is_listed[size] and size or nil, true
    end
    return sizes[1] and sizes or errors.raise("%s: page_sizes is empty", CALLER)
end

--- The suite for a variant of the core, in a child process.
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
    if job.model then
        variants.quantizing(job.model, CALLER)
    end
    job.fit = exact_cases.fit(job)
    local list = job.model and {} or blackbox_cases.list(job)
    for _, case in ipairs(exact_cases.list(job)) do
        list[#list + 1] = (job.model or NEED_NO_MODEL[case.group]) and case or nil
    end
    local check = worker.with(job, function(trial)
        -- Another variant's model says nothing of a user's kernel, so it stands in only when asked to.
        return driver.run(job, trial, job.kernel and reason and {} or list)
    end)
    return options.merge(check, { place = place, notes = notes.of_core(job, check.cases, reason) })
end

--- The suite for a Python function or a recipe.
---@param job vea.CheckJob
---@param settings table<string, any>
---@return table<string, any>
local function check_black_box(job, settings)
    local variant, callable, place = variants.find(job.variant), callables.registered[job.variant], nil
    if settings.model then
        errors.raise("%s: a %s has no bits to hold to a model; see vea.kernel's `like`", CALLER, variant.kind)
    end
    job.device, job.like = settings.device == "auto" and "cpu" or settings.device, variant.like
    if callable then
        job.device, place = callable:device(settings.device)
    elseif job.device ~= "cpu" then
        job.device, place = choose_device(job.variant, job.device)
    end
    job.timeout = settings.timeout or PYTHON_TIMEOUTS[job.device:match("^%a+")]
    local trial, list = blackbox.prepare(job)
    local check = driver.run(job, trial, list)
    return options.merge(
        check,
        { place = place or "the CPU", notes = notes.of_black_box(job, trial, check.cases) }
    )
end

--- Runs the conformance suite on a variant, FILE.cu or FILE.py[:NAME], in child processes, so that a kernel
--- that faults or hangs is only reported. Print the result, or read `ok`, `verdict` ("passed", "failed" or
--- "inconclusive"), `cases`, `counts`, and `failure`: one of them, shrunk, with its `shape`, `message`,
--- `when` it happens, its likely `cause`, its first wrong `checkpoint`, and the `path` of its saved run.
--- `notes` says what was not checked.
---   model    the variant whose CPU model gives the right bits: by default its own; false for FP64 alone
---   bits     the precision that a kernel with no model is held to: 2, 3, 4, 8 or 16
---   page_sizes  those to try on a paged kernel: { 1, 16, 64, 256 } by default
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
    local job = { variant = load.variant(variant), groups = groups, seed = settings.seed }
    job.bits = settings.bits or arithmetics.of_variant(job.variant).bits or 8
    if (callables.registered[job.variant] or {}).page_table then
        job.page_sizes = chosen_page_sizes(settings.page_sizes)
    elseif settings.page_sizes then
        errors.raise(
            "%s: page sizes are for a function with a `page_table`, and '%s' is none",
            CALLER,
            job.variant
        )
    end
    job.save = settings.save == nil
            and job.variant:gsub("[^%w_.=-]+", "-"):gsub("%-$", "") .. "-failure.safetensors"
        or settings.save
    local check = (variants.find(job.variant).handle and check_core or check_black_box)(job, settings)
    check.variant, check.device, check.counts = job.variant, job.device, verdicts.counts(check.cases)
    check.verdict, check.reason = verdicts.of_check(check.cases, job.fit)
    check.ok = check.verdict == "passed"
    return setmetatable(check, Check)
end

return M
