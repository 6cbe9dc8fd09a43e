--- Running and timing a problem from a cache.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local pages_module = require "vea.cache.pages"
local schedule = require "vea.cache.schedule"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"

--- A cache that holds the prompts of some of a problem's batch entries and KV heads.
---@class vea.Decoder
---@field pages vea.Pages
---@field courses vea.Course[]
---@field rows table<string, vea.Tensor> q, k and v of that part, [batch, head, row, channel]
---@field settings table<string, any> what all its steps share
---@field chunk integer|"stored"
---@field width integer

local M = {}

local FIGURES = { median_us = true, min_us = true, max_us = true, spread = true, samples = true }

--- An empty cache for a problem. It is f32, unless q, k and v are all bf16 or all f16.
---@param problem vea.Problem
---@param bits integer|integer[]
---@param format table<string, any> the fields that the problem does not give
---@return vea.Pages
function M.new_pages(problem, bits, format)
    local dtype, sizes = problem.q.dtype, problem.sizes
    local is_shared = dtype == problem.k.dtype and dtype == problem.v.dtype
    return pages_module.new(options.merge(format, {
        head_dim = sizes.head_dim,
        v_dim = sizes.v_dim,
        dtype = is_shared and (dtype == "bf16" or dtype == "f16") and dtype or "f32",
        bits = pages_module.widths(bits, "decode: bits"),
        max_tokens = sizes.kv_len + pages_module.RECENT, -- timing appends that many more
    }))
end

---@param problem vea.Problem
---@param request table<string, any>
---@param device string
---@param batch integer[]
---@param kv_heads integer[]
---@return vea.Decoder
local function start(problem, request, device, batch, kv_heads)
    local group, chunk = problem.sizes.heads / problem.sizes.kv_heads, request.options.chunk
    local rows, courses, prompts = {}, {}, {}
    for name, size in pairs { q = group, k = 1, v = 1 } do
        local entries = fields.by_head(problem[name], problem.layout):slice(0, unpack(batch))
        rows[name] = entries:slice(1, size * kv_heads[1], size * kv_heads[2])
    end
    for index = 1, batch[2] - batch[1] do
        courses[index] = schedule.course(problem, batch[1] + index - 1, chunk)
        prompts[index] = courses[index].prompt
    end
    local pages = M.new_pages(problem, request.options.bits, {
        batch = #courses,
        kv_heads = kv_heads[2] - kv_heads[1],
        window = problem.window and problem.window[1] >= 0 and problem.window[1] or nil,
        device = device,
    })
    pages:step { k = rows.k, v = rows.v, lens = prompts }
    local settings = {
        scale = problem.scale,
        softcap = problem.softcap,
        sinks = problem.sinks and problem.sinks:slice(0, group * kv_heads[1], group * kv_heads[2]),
        splits = request.splits or 1,
        out_dtype = request.out_dtype,
    }
    return {
        pages = pages,
        courses = courses,
        rows = rows,
        settings = settings,
        chunk = chunk,
        width = schedule.width(problem, chunk),
    }
end

--- The step that follows `done` rows, and each batch entry's share of it.
---@param decoder vea.Decoder
---@param done integer
---@return vea.CacheStep, vea.CourseStep[]
local function step_after(decoder, done)
    local step, shares = options.merge(decoder.settings, { lens = {} }), {}
    for index, course in ipairs(decoder.courses) do
        shares[index] = schedule.step(course, decoder.chunk, done)
        step.lens[index] = shares[index].rows[2] - shares[index].rows[1]
    end
    for name, axis in pairs { q = "rows", k = "keys", v = "keys" } do
        local all = decoder.rows[name]
        local shape = { all.shape[1], all.shape[2], decoder.width, all.shape[4] }
        step[name] = shares[1][axis] and create.zeros(shape, { dtype = all.dtype, device = all.device })
        for index, share in ipairs(step[name] and shares or {}) do
            local own = all[index - 1]:slice(1, unpack(share[axis]))
            step[name][index - 1]:slice(1, 0, step.lens[index]):copy(own)
        end
    end
    return step, shares
end

--- Results for rows that see no key, [batch, head, row, ...].
---@param decoder vea.Decoder
---@return vea.Tensor out, vea.Tensor lse
local function empty_results(decoder)
    local pages, settings = decoder.pages, decoder.settings
    local batch, heads, rows = unpack(decoder.rows.q.shape)
    local dtype = settings.out_dtype or pages.format.dtype
    local out = pages:zeros({ batch, heads, rows, pages.format.v_dim }, dtype)
    local lse = pages:zeros({ batch, heads, rows }, "f32"):fill(-math.huge)
    for index, course in ipairs(settings.sinks and decoder.courses or {}) do
        lse[index - 1]:slice(1, 0, course.first_row):copy(settings.sinks:reshape { heads, 1 })
    end
    return out, lse
end

--- Runs the steps that have some of the wanted rows. The others only append.
---@param decoder vea.Decoder
---@param wanted integer[]
---@return vea.Tensor out, vea.Tensor lse
local function run_steps(decoder, wanted)
    local out, lse = empty_results(decoder)
    for done = 0, wanted[2] - 1, decoder.width do
        local step, shares = step_after(decoder, done)
        local is_wanted = false
        for _, share in ipairs(shares) do
            is_wanted = is_wanted or math.max(share.rows[1], wanted[1]) < math.min(share.rows[2], wanted[2])
        end
        step.q = (is_wanted or not step.k) and step.q or nil
        local own_out, own_lse = decoder.pages:step(step)
        for index, share in ipairs(is_wanted and shares or {}) do
            for whole, own in pairs { [out] = own_out, [lse] = own_lse } do
                local rows = own[index - 1]:slice(1, 0, step.lens[index])
                whole[index - 1]:slice(1, unpack(share.rows)):copy(rows)
            end
        end
    end
    return out, lse
end

--- The fields that a registered variant's function returns.
---@param problem vea.Problem
---@param request table<string, any>
---@return table<string, any>
function M.run(problem, request)
    local sizes, part = problem.sizes, request.computed
    local device, gpu = pages_module.choose_device(request.device, problem.q.device, "decode")
    local group = sizes.heads / sizes.kv_heads
    local batch, kv_heads = part.batch, { math.floor(part.head[1] / group), math.ceil(part.head[2] / group) }
    if request.splits == "auto" then -- a head's parts then depend on its neighbours
        batch, kv_heads = { 0, sizes.batch }, { 0, sizes.kv_heads }
    end
    local out, lse = run_steps(start(problem, request, device, batch, kv_heads), part.rows)
    local function wanted(tensor)
        return tensor
            :slice(0, part.batch[1] - batch[1], part.batch[2] - batch[1])
            :slice(1, part.head[1] - group * kv_heads[1], part.head[2] - group * kv_heads[1])
            :slice(2, unpack(part.rows))
    end
    out = fields.by_head(wanted(out), problem.layout):contiguous()
    return { out = out, lse = wanted(lse):contiguous(), device = device, gpu = gpu }
end

--- Times the one step that a problem is, with its append.
---@param problem vea.Problem
---@param request table<string, any>
---@return table<string, any>
function M.bench(problem, request)
    local sizes, chunk = problem.sizes, request.options.chunk
    if schedule.width(problem, chunk) < sizes.q_len then
        local message = "vea.bench: 'decode' times one step, of up to %d queries (its option chunk), not %d"
        errors.raise(message, chunk, sizes.q_len)
    end
    local gpu = variants.gpu_ordinal(request.device, "vea.bench")
    local device = pages_module.choose_device(request.device, "cpu", "vea.bench")
    local decoder = start(problem, request, device, { 0, sizes.batch }, { 0, sizes.kv_heads })
    local struct, borrowed = decoder.pages:describe((step_after(decoder, 0)))
    local prompts, timing = {}, core.struct("vea_timing")
    for index, course in ipairs(decoder.courses) do
        prompts[index] = course.prompt
    end
    borrowed.prompts = decoder.pages:integers(prompts)
    local settings = core.struct(
        "vea_bench_options",
        { gpu = gpu, cold_l2 = request.l2 == "cold", samples = request.samples, seconds = request.seconds }
    )
    local lengths = tensors.struct(borrowed.prompts)
    core.call("vea_kv_bench", decoder.pages.struct, struct, lengths, settings, timing)
    decoder.pages:wait()
    borrowed.workspace:free()
    return options.merge(options.pick(timing, FIGURES), { gpu = variants.gpus()[gpu + 1].name })
end

return M
