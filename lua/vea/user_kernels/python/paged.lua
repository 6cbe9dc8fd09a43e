--- A problem as the arguments of a paged kernel, which are those of flash_attn_with_kvcache.
--- The problem's padded keys become the stale slots of each sequence's pages.

local combining = require "vea.tensors.combining"
local create = require "vea.tensors.create"
local fields = require "vea.attention.fields"
local json = require "vea.base.json"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local tensors = require "vea.tensors.tensor"

local M = {}

--- The options of a run, which say how the cache lies in memory.
---   shuffled    the pages are out of order, and equal ones are shared
---   first_page  so many pages that no sequence owns come first
---   stale       what the slots that no sequence owns hold, if not ordinary values
---   bad_entries the unused entries of the table name no page
---   pool        "interleaved" leaves a page's room after each page; "huge" so much that offsets pass 2^31
---   descales    with e4m3, they differ between sequences, heads, K and V; otherwise they are 1
---@type table<string, vea.Rule>
M.schema = {
    page_size = { type = "integer", min = 1, max = 4096, default = 16 },
    shuffled = { type = "boolean", default = true },
    first_page = { type = "integer", min = 0, max = 2 ^ 20, default = 0 },
    stale = { one_of = { "large", "NaN" } },
    bad_entries = { type = "boolean", default = false },
    pool = { one_of = { "interleaved", "huge" } },
    descales = { type = "boolean", default = true },
}

local STALE_FACTORS, BAD_ENTRIES, LARGEST_E4M3 = { large = 160, NaN = 0 / 0 }, { -1, 2 ^ 30 }, 448

--- The keywords that a problem needs. A field that the convention has no keyword for keeps its own name.
---@param problem vea.Problem
---@param named table<string, boolean> the function's parameters
---@return table<string, any>
function M.needed(problem, named)
    local sizes, needed = problem.sizes, {}
    for _, feature in ipairs(pattern.features(problem)) do
        needed[feature] = feature ~= "v_dim" or nil
    end
    needed.window, needed.window_size, needed.softcap = nil, problem.window, problem.softcap
    needed.softmax_scale = math.abs(problem.scale * math.sqrt(sizes.head_dim) - 1) > 1e-12 and problem.scale
        or nil
    if problem.causal == "top_left" and (problem.kv_lens or sizes.q_len ~= sizes.kv_len) then
        needed.is_causal = true
    elseif problem.causal and (named.causal or sizes.q_len > 1 or problem.window) then
        needed.causal = true
    elseif named.causal and sizes.q_len > 1 then
        needed.causal = false -- many decode kernels are causal by default
    end
    return needed
end

--- Powers of two, so that e4m3 times a descale is exact in every dtype: f32 [batch, 1, KV heads, 1].
---@param values vea.Tensor [batch, key, KV heads, channel]
---@param name string "k" or "v"
---@param callable vea.Callable
---@param paging table<string, any>
---@return vea.Tensor
local function descales_of(values, name, callable, paging)
    local batch, heads, list = values.shape[1], values.shape[3], {}
    local is_scaled = paging.descales and callable.keywords[name .. "_descale"]
    local least = math.ceil(math.log(math.max(values:abs():max(), 1e-30) / LARGEST_E4M3, 2))
    for index = 0, batch * heads - 1 do
        local step = (math.floor(index / heads) + index % heads) % 3 + (name == "v" and 2 or 0)
        list[index + 1] = is_scaled and 2 ^ (least + step) or 1
    end
    return create.tensor(list):reshape { batch, 1, heads, 1 }
end

---@param problem vea.Problem
---@param name string
---@return vea.Tensor [batch, row, head, channel]
local function by_row(problem, name)
    return fields.by_head(problem[name]:to("cpu"), problem.layout):transpose(1, 2)
end

--- The problem with the K and V that an e4m3 cache holds.
---@param problem vea.Problem
---@param callable vea.Callable
---@param paging table<string, any>
---@return vea.Problem
function M.in_e4m3(problem, callable, paging)
    local changes = {}
    for _, name in ipairs { "k", "v" } do
        local values = by_row(problem, name)
        local descales = descales_of(values, name, callable, paging)
        local rounded = ((values / descales):to("e4m3") * descales):to(values.dtype)
        changes[name] = fields.by_head(rounded:transpose(1, 2), problem.layout):to(problem.q.device)
    end
    return problem:with(changes)
end

--- Each sequence's pages in order: [batch * pages of a sequence, page size, KV heads, channel].
---@param values vea.Tensor [batch, key, KV heads, channel]
---@param lengths integer[]
---@param paging table<string, any>
---@return vea.Tensor
local function pages_of(values, lengths, paging)
    local batch, keys, heads, channels = unpack(values.shape)
    local slots = math.ceil(keys / paging.page_size) * paging.page_size
    local padded = create.zeros({ batch, slots, heads, channels }, { dtype = values.dtype })
    padded:slice(1, 0, keys):copy(values)
    for sequence, length in ipairs(paging.stale and lengths or {}) do
        local stale = length < slots and padded:select(0, sequence - 1):slice(0, length)
        if stale then
            stale:copy(stale * create.tensor(STALE_FACTORS[paging.stale]))
        end
    end
    return padded:reshape { -1, paging.page_size, heads, channels }
end

--- For each page in order, its place in the pool.
---@param k vea.Tensor
---@param v vea.Tensor
---@param lengths integer[]
---@param paging table<string, any>
---@return integer[] places, integer pool_size
local function places_of(k, v, lengths, paging)
    local count, places = k.shape[1], {}
    -- Shuffled pages lie after as many unowned ones, so that none is where it would be in order.
    local first = paging.first_page + (paging.shuffled and count or 0)
    for page = 1, count do
        places[page] = first + (paging.shuffled and count - page or page - 1)
    end
    local draws, equal = create.rand({ count }, { seed = lengths[1] }):totable(), {}
    for page = 3, paging.shuffled and count or 0 do
        local other = page + math.floor(draws[page] * (count - page + 1))
        places[page], places[other] = places[other], places[page]
    end
    for page = 1, paging.shuffled and count or 0 do
        local contents = k:select(0, page - 1):bytes() .. v:select(0, page - 1):bytes()
        places[page] = equal[contents] or places[page]
        equal[contents] = places[page]
    end
    return places, first + count
end

--- The pool of pages, with garbage in those that no sequence owns.
---@param pages vea.Tensor
---@param places integer[]
---@param size integer
---@param paging table<string, any>
---@return vea.Tensor
local function pool_of(pages, places, size, paging)
    local garbage = create.randn({ 1, unpack(pages.shape, 2) })
        * create.tensor(STALE_FACTORS[paging.stale] or 1)
    local pool = garbage:to(pages.dtype):expand({ size, unpack(pages.shape, 2) }):clone()
    for page, place in ipairs(places) do
        pool:select(0, place):copy(pages:select(0, page - 1))
    end
    return pool
end

--- The tensors of a call, by the names of their parameters.
---@param problem vea.Problem
---@param callable vea.Callable
---@param paging table<string, any>
---@return table<string, vea.Tensor>
function M.tensors(problem, callable, paging)
    local batch = problem.sizes.batch
    local lengths = problem.kv_lens or create.zeros({ batch }, { dtype = "i32" }):fill(problem.sizes.kv_len)
    local named, pages = { q = by_row(problem, "q"):to(callable:q_dtype()), cache_seqlens = lengths }, {}
    for _, name in ipairs { "k", "v" } do
        local values = by_row(problem, name)
        if callable.dtype == "e4m3" then
            local descales, keyword = descales_of(values, name, callable, paging), name .. "_descale"
            values = values / descales
            named[keyword] = callable.keywords[keyword] and descales:reshape { batch, -1 } or nil
        end
        pages[name] = pages_of(values, lengths:totable(), paging):to(callable.dtype)
    end
    local places, size = places_of(pages.k, pages.v, lengths:totable(), paging)
    named.k_cache, named.v_cache =
        pool_of(pages.k, places, size, paging), pool_of(pages.v, places, size, paging)
    local page_table = create.tensor(places, { dtype = "i32" }):reshape { batch, -1 }
    if paging.bad_entries then
        local width = page_table.shape[2]
        local is_used = (create.arange(width) * paging.page_size):lt(lengths:to("cpu"):reshape { batch, 1 })
        local bad = create.tensor(BAD_ENTRIES, { dtype = "i32" }):expand({ width, 2 }):contiguous()
        page_table = combining.where(is_used, page_table, bad:reshape({ -1 }):slice(0, 0, width))
    end
    named[callable.page_table] = page_table
    return named
end

---@param tensor vea.Tensor
---@param pool? string
---@return integer[]
local function strides_of(tensor, pool)
    local strides, step = {}, 1
    for dim = #tensor.shape, 1, -1 do
        strides[dim], step = step, step * tensor.shape[dim]
    end
    if pool then
        local last_page = math.max(tensor.shape[1] - 1, 1)
        strides[1] = strides[1] * (pool == "huge" and math.ceil(1.25 * 2 ^ 31 / last_page / strides[1]) or 2)
    end
    return strides
end

--- The arguments of a call, as a request to host.py.
---@param problem vea.Problem
---@param callable vea.Callable
---@param needed table<string, any>
---@param paging table<string, any>
---@return table<string, any>
function M.request(problem, callable, needed, paging)
    local named, entries, sizes = M.tensors(problem, callable, paging), {}, problem.sizes
    for index, name in ipairs(options.names(named)) do
        local values = named[name]
        local strides = strides_of(values, name:find("_cache$") and paging.pool)
        entries[index] = { name = name, values = values, strides = strides, expanded = values.shape }
    end
    local keywords = json.object()
    for name, value in pairs(needed) do
        if tensors.is(value) then
            entries[#entries + 1] = { name = name, values = value }
        else
            keywords[name] = value
        end
    end
    local out_shape = { sizes.batch, sizes.q_len, sizes.heads, sizes.v_dim }
    return { tensors = entries, keywords = keywords, positional = {}, out_shape = out_shape }
end

return M
