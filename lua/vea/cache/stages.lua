--- The stages of a cache's error: FP64 attention over the K or the V that each step read, and the rest.

local create = require "vea.tensors.create"
local decoder = require "vea.cache.decoder"
local launch = require "vea.attention.launch"
local pages_module = require "vea.cache.pages"
local schedule = require "vea.cache.schedule"
local subject = require "vea.attention.subject"

local M = {}

M.names = { "k", "v", "kernel" }

--- Of each run, its result in f32. One serves all its heads.
local unrounded = setmetatable({}, { __mode = "k" })

--- K and V with every full page as codes, and K and V in the cache's dtype.
---@param problem vea.Problem of one batch entry and one KV head
---@param bits integer|integer[]
---@return table<string, vea.Tensor> coded, table<string, vea.Tensor> exact
local function both_forms(problem, bits)
    local pages = decoder.new_pages(problem, bits, { batch = 1, kv_heads = 1, device = "cpu" })
    local format = pages.format
    pages:step { k = problem.k, v = problem.v }
    pages:step {
        k = pages:zeros({ 1, 1, pages_module.RECENT, format.head_dim }, format.dtype),
        v = pages:zeros({ 1, 1, pages_module.RECENT, format.v_dim }, format.dtype),
    }
    local k, v = pages:values(problem.sizes.kv_len)
    return { k = k, v = v }, { k = problem.k:to(format.dtype), v = problem.v:to(format.dtype) }
end

--- Some rows of one head in FP64, [1, 1, row, channel], with K, V or both as the cache's steps read them.
---@param run vea.Run
---@param place vea.HeadRows
---@param rounded string[]
---@return vea.Tensor
local function attend(run, place, rounded)
    local group, head = subject.group(run, place.batch, place.head)
    local chunk, coded, exact = run.options.chunk, both_forms(group, run.options.bits)
    local read = { q = group.q:to("f64"), k = group.k:to("f64"):clone(), v = group.v:to("f64"):clone() }
    local problem, course = group:with(read), schedule.course(group, 0, chunk)
    local out = create.zeros({ 1, 1, place.rows[2] - place.rows[1], run.sizes.v_dim }, { dtype = "f64" })
    local copied = 0
    for _, name in ipairs(rounded) do
        read[name]:copy(exact[name])
    end
    for done = 0, course.rows - 1, schedule.width(group, chunk) do
        local step = schedule.step(course, chunk, done)
        for _, name in ipairs(rounded) do
            read[name]:slice(2, copied, step.coded):copy(coded[name]:slice(2, copied, step.coded))
        end
        copied = step.coded
        local from, to = math.max(step.rows[1], place.rows[1]), math.min(step.rows[2], place.rows[2])
        if from < to then
            local rows = problem:exact({ head = head, rows = { from, to } }).out
            out:slice(2, from - place.rows[1], to - place.rows[1]):copy(rows)
        end
    end
    return out
end

--- One head's output with one stage on. The kernel's is what it adds to FP64 attention over what it read.
---@param run vea.Run
---@param place vea.HeadRows
---@param stage string
---@param truth vea.Tensor of that place
---@return vea.Tensor
function M.staged(run, place, stage, truth)
    if stage ~= "kernel" then
        return attend(run, place, { stage })
    end
    local part = { batch = run.computed.batch, head = run.computed.head, rows = run.computed.rows }
    unrounded[run] = unrounded[run] or launch.again(run, { device = "cpu", only = part, out_dtype = "f32" })
    local out = subject.out(unrounded[run], subject.part(place))
    return truth + (out:to("f64") - attend(run, place, { "k", "v" }))
end

return M
