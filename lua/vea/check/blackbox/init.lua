--- The trial and the cases for a Python function or a recipe, after finding out what it takes.

local blackbox_cases = require "vea.check.blackbox.cases"
local boxes = require "vea.check.blackbox.boxes"
local cases = require "vea.check.cases"
local errors = require "vea.base.errors"
local options = require "vea.base.options"
local paged_cases = require "vea.check.blackbox.paged_cases"
local samples = require "vea.check.samples"
local trial = require "vea.check.blackbox.trial"
local variants = require "vea.attention.variants"

local M = {}

local HEAD_SIZES, USUAL_PAGE = { 64, 128, 32, 256, 16, 96, 80 }, 16

--- A kernel that refuses many queries may be one for decoding.
local LIMITS = {
    {},
    { causal = "bottom_right" },
    { most_queries = 16 },
    { most_queries = 8 },
    { most_queries = 4 },
    { most_queries = 2 },
    { most_queries = 1 },
}

--- Whether the kernel tries a shape at all. Raises if what it returns is no result.
---@param job vea.CheckJob
---@param box vea.BlackBox
---@param shape vea.Shape
---@return boolean
local function takes(job, box, shape)
    local result = box.attend(box.fed(samples.of(shape, box.dtype).problem, shape), shape)
    if result.verdict == "malformed" then
        errors.raise("'%s' gives no result that can be checked: %s", job.variant, result.message)
    end
    return result.verdict ~= "unsupported"
end

--- The first limit under which the kernel takes a plain shape; nil if there is none.
---@param job vea.CheckJob
---@param box vea.BlackBox
---@param fit vea.Fit
---@return vea.Fit?
local function limited(job, box, fit)
    for _, limit in ipairs(LIMITS) do
        local candidate = options.merge(fit, limit)
        if
            takes(job, box, cases.fitted(candidate, { heads = 3, kv_heads = 3, q_len = 128, kv_len = 256 }))
        then
            return candidate
        end
    end
end

--- The page sizes that the kernel takes; nil if there is none. The usual one is the least from 16 on.
---@param job vea.CheckJob
---@param box vea.BlackBox
---@param fit vea.Fit
---@return vea.Fit?
local function with_page_sizes(job, box, fit)
    local taken = {}
    for _, size in ipairs(job.page_sizes) do
        local shape = paged_cases.plain_shape({ size }, 3)
        taken[#taken + 1] = takes(job, box, cases.fitted(fit, options.merge(shape, { batch = 1 }))) and size
            or nil
    end
    table.sort(taken, function(a, b)
        return math.min(a, b) >= USUAL_PAGE and a < b or math.min(a, b) < USUAL_PAGE and a > b
    end)
    return taken[1] and options.merge(fit, { page_sizes = taken })
end

---@param job vea.CheckJob
---@param box vea.BlackBox
---@return vea.Fit
local function fit_of(job, box)
    local fit = { takes = box.takes, head_dim = HEAD_SIZES[1], most_head_dim = math.huge }
    for _, head_dim in ipairs(HEAD_SIZES) do
        local found = (box.is_paged and with_page_sizes or limited)(
            job,
            box,
            options.merge(fit, { head_dim = head_dim })
        )
        if found then
            return found
        end
    end
    return options.merge(fit, { page_sizes = job.page_sizes })
end

--- Sets the job's `fit`, and gives its trial and its cases.
---@param job vea.CheckJob
---@return vea.BlackBoxTrial, vea.CheckCase[]
function M.prepare(job)
    local box, like = boxes.of(job.variant, job.device, job.timeout, job.bits), job.like
    local like_box = like and boxes.of(like, variants.find(like).handle and "cpu" or "auto", job.timeout)
    job.fit = fit_of(job, box)
    local list = box.is_paged and paged_cases.list(job) or cases.with_hard_cases(blackbox_cases.list(job))
    return trial.new(job, box, like_box), list
end

return M
