--- The cases for a paged kernel. They are small, since Triton's interpreter takes milliseconds for a page.

local blackbox_cases = require "vea.check.blackbox.cases"
local cases = require "vea.check.cases"
local crossing = require "vea.check.crossing"
local options = require "vea.base.options"

--- Adds a case from the length of each sequence, and what else its shape has of its own.
---@alias vea.AddPaged fun(group: string, lengths: integer[], shape?: table, more?: table)

local M = {}

local CROSSED_CASES, MOST_PAGES = 12, 280
local NORMAL, NEEDLES, UNEVEN = { values = false }, { values = "needles" }, { values = "uneven" }
local GROUPED = { heads = 4, kv_heads = 2 }

--- The shape on which a paged kernel's error is measured. Its pages are full and in order, with no descales.
---@param page_sizes integer[] it has the largest of them up to 64, or else the first
---@param keys integer as far as some tens of pages hold them
---@return table<string, any>
function M.plain_shape(page_sizes, keys)
    local page_size = page_sizes[1]
    for _, size in ipairs(page_sizes) do
        page_size = size <= 64 and math.max(page_size, size) or page_size
    end
    local shape = blackbox_cases.plain_shapes(math.min(math.ceil(keys / page_size), 64) * page_size)[2]
    return options.merge(shape, { page_size = page_size })
end

--- What is tried at each page size.
---@param add_paged vea.AddPaged
---@param page integer
local function add_pages(add_paged, page)
    local function add(group, lengths, shape, more)
        add_paged(group, lengths, options.merge({ page_size = page }, shape or {}), more)
    end
    local short = math.max(page - 1, 2)
    add("lengths", { page + 1, page, short, 1 }, { spare = true })
    add("lengths", { 2 * page, 2 * page + 1, page + short }, { spare = true })
    add("lengths", { 2 * page })
    add("lengths", { page + 1, 3 * page, page + short }, NEEDLES)
    add("pages", { 3 * page + 2, page + 3 }, { heads = 4, kv_heads = 4 })
    add("pages", { 2 * page + 1, page + 2 }, { shuffled = false, values = "uneven" })
    add("pages", { 2 * page + 3, page + 1, 2 * page }, { shared = true, values = false, descales = false })
    add("pages", { page + 2, page + 1 }, { shared = true, needle = "first", descales = false })
    if page <= 16 then -- page numbers that do not fit in 8 or 16 bits
        add("pages", { page + 2 }, { first_page = page == 1 and 66000 or 300, heads = 1, kv_heads = 1 })
    end
    add("stale", { page + 3, 2, 2 * page }, { stale = "large", spare = true, values = false })
    add("stale", { page + 3, 2 }, { stale = "large" })
    add("empty", { page + 1, 0, 3, 0 })
    add("queries", { page + 2, 2 * page + 3 }, { q_len = 3, causal = "bottom_right" })
    add("windows", { 2 * page + 7, page + 1 }, { window = { page, 0 } })
end

--- The ends of a kernel's own tiles and splits, which need not be those of pages.
---@param add vea.AddPaged
---@param page_sizes integer[]
local function add_lengths(add, page_sizes)
    local largest, smallest = math.max(unpack(page_sizes)), math.min(unpack(page_sizes))
    for _, tile in ipairs { 16, 32, 64, 128, 256, 512, 1024 } do
        local page = tile < 64 and page_sizes[1] or largest
        if tile <= MOST_PAGES * page then
            add(
                "lengths",
                tile < 256 and { tile, tile + 1, tile - 1 } or { tile, tile + 1 },
                { page_size = page }
            )
        end
    end
    add("lengths", { 7, 3, 2 }, NORMAL)
    add("lengths", { 200, 45 }, UNEVEN)
    local long = { heads = 1, kv_heads = 1, page_size = largest }
    add("lengths", { math.min(4200, MOST_PAGES * largest) }, long)
    add("lengths", { math.min(2100, MOST_PAGES * largest) }, options.merge(long, NEEDLES))
    add("pages", { math.min(2100, MOST_PAGES * smallest) }, options.merge(long, { page_size = smallest }))
end

---@param add vea.AddPaged
---@param page integer
local function add_rows(add, page)
    local lengths, causal = { page + 21, 19 }, "bottom_right"
    for _, heads in ipairs { { 4, 2 }, { 6, 2 }, { 8, 1 }, { 3, 3 }, { 14, 2 }, { 32, 8 } } do
        add("heads", heads[1] > 8 and { 18 } or lengths, { heads = heads[1], kv_heads = heads[2] })
    end
    add("heads", lengths, options.merge(GROUPED, UNEVEN))
    add("heads", { 5, 20, 9, 1, 12, 17, 3, 8, 2 }, UNEVEN)
    for _, head_dim in ipairs { 16, 32, 36, 64, 80, 96, 128, 256 } do
        add("shapes", { page + 5 }, { head_dim = head_dim, batch = 2, values = false })
    end
    add("shapes", { 9, 5 }, { head_dim = 80, heads = 8, kv_heads = 8 })
    add("empty", { 0 })
    add("empty", { 0, page + 4 }, { q_len = 2, causal = causal })
    add("queries", lengths, { causal = causal })
    add("queries", lengths, { q_len = 2 })
    add("queries", { 2, 2 * page + 1 }, { q_len = 2, causal = causal })
    add("queries", lengths, options.merge(GROUPED, { q_len = 4, causal = causal }))
    add("queries", { 8, page + 11 }, { q_len = 8, causal = causal, values = "needles" })
    add("queries", { page + 20 }, { q_len = 17, causal = causal })
    for _, window in ipairs { { 0, 0 }, { 5, 0 }, { 15, -1 }, { 70, 0 } } do
        add("windows", { page + 85, 19 }, { window = window, causal = causal })
    end
    add("windows", lengths, { window = { 9, 0 }, causal = causal, q_len = 4 })
    add("windows", lengths, { window = { 7, 1 }, q_len = 4 })
    add("windows", lengths, { window = { 12, 0 }, values = "needles" })
end

---@param add vea.AddPaged
---@param page integer
---@param bits integer
local function add_calls(add, page, bits)
    local lengths = { page + 21, 19 }
    add("logits", lengths, { scale = 2 })
    add("logits", lengths, { scale = 0.03, values = false })
    add("logits", lengths, { softcap = 20 })
    add("logits", lengths, { softcap = 0.7, values = "needles" })
    add(
        "logits",
        lengths,
        { softcap = 3, scale = 0.5, q_len = 2, causal = "bottom_right", values = "needles" }
    )
    blackbox_cases.add_far_logits(function(group, shape)
        add(group, { page + 130 }, shape)
    end, {}, bits)
    add("repeat", lengths, NORMAL, { after = "larger" })
    add("repeat", { page + 9, 30 }, NORMAL, { after = "smaller" })
    add("repeat", lengths, NORMAL, { relation = "called again" })
    for _, case in ipairs {
        { "NaN in slots that no sequence owns reaches the result", { stale = "NaN", spare = true } },
        { "it reads the table's unused entries", { bad_entries = true, spare = true } },
        { "it takes the caches to be contiguous", { pool = "interleaved" } },
        { "its offsets overflow 32 bits, or ignore the stride of a page", { pool = "huge" } },
    } do
        add("hard", lengths, options.merge(NORMAL, case[2]), { weakness = case[1] })
    end
end

---@param add vea.AddPaged
---@param fit vea.Fit
---@param seed integer
local function add_crossed(add, fit, seed)
    local draw, takes = crossing.drawer(seed), fit.takes
    for _ = 1, CROSSED_CASES do
        local page, lengths = draw(fit.page_sizes), {}
        local shape = { page_size = page, spare = draw(2), q_len = draw { 1, 1, 2, 4 } }
        for index = 1, draw { 2, 3 } do
            lengths[index] = page * draw { 0, 1, 2 } + draw { 4, 5, 9, page + 3, math.max(page, 4) }
        end
        shape.heads, shape.kv_heads = unpack(draw { { 2, 2 }, { 4, 2 }, { 2, 1 } })
        shape.causal = not draw(4) and takes.causal and "bottom_right"
        shape.window = draw(3) and takes.window_size and { draw { 3, page, page + 1 }, 0 }
        shape.scale = draw(3) and takes.softmax_scale and draw { 0.05, 0.3 }
        shape.softcap = draw(4) and takes.softcap and draw { 2, 30 }
        shape.values = shape.softcap and "needles" or draw { "lookups", "needles", "uneven" }
        add("crossed", lengths, shape)
    end
end

--- The cases. A page size that the kernel refused gets one, so that the report lists it.
---@param job vea.CheckJob
---@return vea.CheckCase[]
function M.list(job)
    local fit, page = job.fit, job.fit.page_sizes[1]
    local list, add_case = cases.collector(fit, job.seed)
    local usual = { heads = 2, kv_heads = 2, q_len = 1, values = "lookups" }
    usual.page_size, usual.shuffled, usual.descales = page, true, fit.takes.descales
    local function add(group, lengths, shape, more)
        local sizes = { batch = #lengths, kv_len = math.max(1, unpack(lengths)) }
        sizes.kv_lens = (lengths[2] or lengths[1] == 0) and lengths
        add_case(group, options.merge(usual, sizes, shape or {}), more)
    end
    add_case("precision", M.plain_shape(fit.page_sizes, 512), { is_precision = true })
    add("precision", { 20 }, { batch = 4, heads = 8, kv_heads = 8 })
    local is_taken = {}
    for _, page_size in ipairs(fit.page_sizes) do
        is_taken[page_size] = true
        add_pages(add, page_size)
    end
    for _, page_size in ipairs(job.page_sizes) do
        if not is_taken[page_size] then
            add("pages", { page_size + 1 }, { page_size = page_size })
        end
    end
    add_lengths(add, fit.page_sizes)
    add_rows(add, page)
    add_calls(add, page, job.bits)
    add_crossed(add, fit, job.seed)
    return list
end

return M
