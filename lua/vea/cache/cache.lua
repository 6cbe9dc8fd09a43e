--- `vea.cache`: what a user sees of the paged KV cache.

local arity = require "vea.base.arity"
local errors = require "vea.base.errors"
local history = require "vea.cache.history"
local launch = require "vea.attention.launch"
local options = require "vea.base.options"
local pages = require "vea.cache.pages"
local pattern = require "vea.attention.pattern"
local printable = require "vea.base.printable"
local step_run = require "vea.cache.step_run"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"

---@class vea.PageCodes
---@field codes vea.Tensor [token, channel]: i32, or the 16-bit floats themselves
---@field steps? vea.Tensor f32 [1, channel] of K, and [token, 1] of V
---@field centres? vea.Tensor i32, likewise

--- The public fields are copies for the user to read.
---@class vea.Cache: vea.CacheFormat
---@field lengths vea.Tensor i32 [batch], on the cache's device
---@field nbytes integer of its pages, exact copies and tables
---@field _pages vea.Pages
---@field _histories vea.History[]
local Cache = { __name = "cache" }
Cache.__index = Cache

local M = {}

local LARGEST = 2 ^ 31 - 1
local COUNT = { type = "integer", min = 1, max = LARGEST }
local NEEDED = options.merge(COUNT, { required = true })
local PLACE = { type = "integer", min = 0, max = LARGEST, default = 0 }
local NUMBERS = { type = "integer|table|tensor" }

local SCHEMA = {
    batch = NEEDED,
    kv_heads = NEEDED,
    head_dim = NEEDED,
    v_dim = COUNT,
    bits = options.merge(pages.bits_rule, { required = true }),
    max_tokens = options.merge(COUNT, { default = 32768 }),
    total_tokens = { type = "integer", min = 1, max = 2 ^ 37 },
    dtype = { one_of = pages.dtypes, default = "bf16" },
    window = { type = "integer", min = 0, max = LARGEST },
    device = { type = "string", default = "auto" },
}
local APPEND_SCHEMA = { lens = NUMBERS }
local ATTENTION_SCHEMA = options.merge(
    APPEND_SCHEMA,
    launch.result_schema,
    options.pick(pattern.schema, { scale = true, softcap = true, sinks = true })
)

---@param histories vea.History[]
---@return integer[] lengths, integer longest
local function lengths_of(histories)
    local lengths, longest = {}, 0
    for index, each in ipairs(histories) do
        lengths[index], longest = each.length, math.max(longest, each.length)
    end
    return lengths, longest
end

--- Takes note of a change that the core has made.
---@param cache vea.Cache
---@param histories vea.History[]
---@return vea.Cache
local function changed(cache, histories)
    cache._histories, cache.lengths = histories, cache._pages:integers((lengths_of(histories)))
    return cache
end

--- A paged cache for the keys and values of `batch` sequences, with `kv_heads` heads of `head_dim` channels.
--- Its fields `lengths` and `nbytes` say what it holds.
---   bits          4, 8 or 16, or a pair for K and V, such as { 8, 4 }. It has no default
---   max_tokens    the most in one sequence: 32768
---   total_tokens  the size of the pool that all share; by default, enough for all
---   dtype         of the tokens and the queries: "bf16" (the default), "f16" or "f32"
---   v_dim         V's head size, if it has its own
---   window        a query sees so many earlier keys, and older pages go back to the pool
---   device        "cuda", "cpu" (the model), or "auto", the default
---@param given table<string, any>
---@return vea.Cache
function M.cache(given)
    local format = options.check(given, SCHEMA, "vea.cache")
    format.bits, format.v_dim = pages.widths(format.bits, "vea.cache: bits"), format.v_dim or format.head_dim
    format.device = pages.choose_device(format.device, "cpu", "vea.cache")
    local cache, histories = options.merge(format, { _pages = pages.new(format) }), {}
    cache.bits, cache.nbytes = { unpack(format.bits) }, cache._pages.memory:numel()
    for index = 1, format.batch do
        histories[index] = history.empty
    end
    return changed(setmetatable(cache, Cache), histories)
end

--- A whole number from 0 to `most` for each sequence, from an array, a tensor, or one number for all.
---@param cache vea.Cache
---@param given any
---@param most integer
---@param label string
---@return integer[]
local function per_sequence(cache, given, most, label)
    local batch, numbers = cache._pages.format.batch, {}
    options.value(given, NUMBERS, label)
    given = tensors.is(given) and given:totable() or given
    if type(given) == "table" and #given ~= batch then
        errors.raise("%s must have a number for each of the %d sequences, not %d", label, batch, #given)
    end
    for index = 1, batch do
        numbers[index] = options.value(
            type(given) == "table" and given[index] or given,
            { type = "integer", min = 0, max = most },
            ("%s of sequence %d"):format(label, index - 1)
        )
    end
    return numbers
end

--- Checks q, k and v, and gives copies of them on the host, with `lens` as an array.
---@param cache vea.Cache
---@param names string[] of the tensors that the call needs
---@param given table<string, any>
---@param caller string
---@return table<string, any>
local function new_rows(cache, names, given, caller)
    local format, rows, count = cache._pages.format, {}, nil
    for _, name in ipairs(names) do
        local tensor = options.value(given[name], { type = "tensor" }, caller .. ": " .. name)
        count = count or tensor.shape[3]
        local heads = name == "q" and (tensor.shape[2] or "heads") or format.kv_heads
        local channels = name == "v" and format.v_dim or format.head_dim
        local shape = { format.batch, heads, count or "tokens", channels }
        local found = ("%s [%s]"):format(tensor.dtype, table.concat(tensor.shape, ", "))
        local wanted = ("%s [%s]"):format(format.dtype, table.concat(shape, ", "))
        if found ~= wanted then
            errors.raise("%s: %s is %s, and this cache takes %s", caller, name, found, wanted)
        end
        rows[name] = tensor:to("cpu"):clone()
    end
    rows.lens = per_sequence(cache, given.lens or count, count, caller .. ": lens")
    return rows
end

--- The histories after a step.
---@param cache vea.Cache
---@param step table<string, any>
---@return vea.History[]
local function grown(cache, step)
    local histories = {}
    for index, old in ipairs(cache._histories) do
        local count = step.k and step.lens[index] or 0
        local function own(tokens)
            return tokens[index - 1]:slice(1, 0, count)
        end
        histories[index] = count > 0 and history.appended(old, own(step.k), own(step.v)) or old
    end
    return histories
end

--- A call's options, for which `lens` alone may stand, as in PyTorch.
---@param given any
---@return any
local function options_or_lens(given)
    if type(given) == "number" or tensors.is(given) then
        return { lens = given }
    end
    for key in pairs(type(given) == "table" and given or {}) do
        if type(key) ~= "number" then
            return given
        end
    end
    return type(given) == "table" and given[1] and { lens = given } or given
end

--- Appends k and v, [batch, KV head, token, channel], and returns the cache. With `lens`, alone or as an
--- option, each sequence takes only so many of its first tokens. What does not fit is an error, and changes
--- nothing.
---@param k vea.Tensor
---@param v vea.Tensor
---@param given? integer|integer[]|vea.Tensor|{ lens: integer|integer[]|vea.Tensor|nil }
---@return vea.Cache
function Cache:append(k, v, given)
    options.receiver(self, "cache", "cache:append")
    local lens = options.check(options_or_lens(given), APPEND_SCHEMA, "cache:append").lens
    local step = new_rows(self, { "k", "v" }, { k = k, v = v, lens = lens }, "cache:append")
    if k.shape[3] > 0 then
        self._pages:step(step)
    end
    return changed(self, grown(self, step))
end

--- Causal attention for each sequence's last tokens, whose queries are q, [batch, head, row, channel].
--- With k and v, those are appended first, and this call reads them unrounded. It gives a run of the variant
--- "decode", whose problem has the tokens as they were appended. Options, which may come right after q:
---   lens    only so many of each sequence's rows count. It may also stand alone after v
---   scale, softcap, sinks  as in `vea.problem`
---   splits  into how many parts the keys are cut: "auto" by default
---   out_dtype  by default, the cache's
---@param q vea.Tensor
---@param k? vea.Tensor|table<string, any>
---@param v? vea.Tensor
---@param given? table<string, any>|integer|integer[]|vea.Tensor
---@return vea.Run
function Cache:attention(q, k, v, given)
    options.receiver(self, "cache", "cache:attention")
    if v == nil and given == nil and type(k) == "table" and not tensors.is(k) then
        k, given = nil, k
    end
    local settings = options.check(options_or_lens(given), ATTENTION_SCHEMA, "cache:attention")
    local names = k == nil and v == nil and { "q" } or { "q", "k", "v" }
    local rows = new_rows(self, names, { q = q, k = k, v = v, lens = settings.lens }, "cache:attention")
    local step = options.merge({ splits = "auto" }, settings, rows)
    local histories = grown(self, step)
    local run = step_run.run(self._pages, step, histories, (lengths_of(self._histories)))
    changed(self, histories)
    return run
end

--- Keeps each sequence's first tokens, and returns the cache. Taking back up to 64 leaves no trace of them.
---@param lengths integer|integer[]|vea.Tensor one for each sequence, or one for all; 0 frees a sequence
---@return vea.Cache
function Cache:crop(lengths)
    options.receiver(self, "cache", "cache:crop")
    local numbers = per_sequence(self, lengths, LARGEST, "cache:crop: the length")
    self._pages:change("crop", numbers)
    local histories, deep = {}, {}
    for index, old in ipairs(self._histories) do
        histories[index] = history.cropped(old, numbers[index])
        deep[#deep + 1] = history.is_deep(old, numbers[index]) and index or nil
    end
    local k, v = self._pages:values(deep[1] and select(2, lengths_of(histories)) or 0)
    for _, index in ipairs(deep) do
        histories[index] =
            history.with_kept_values(histories[index], k[index - 1], v[index - 1], self._pages.format)
    end
    return changed(self, histories)
end

--- Each sequence becomes the one that its index names, counted from 0. Copies share their coded pages.
--- Returns the cache.
---@param indices integer|integer[]|vea.Tensor
---@return vea.Cache
function Cache:reorder(indices)
    options.receiver(self, "cache", "cache:reorder")
    local numbers = per_sequence(self, indices, #self._histories - 1, "cache:reorder: the index")
    local histories = {}
    self._pages:change("reorder", numbers)
    for index, source in ipairs(numbers) do
        histories[index] = self._histories[source + 1]
    end
    return changed(self, histories)
end

--- K and V as the kernel reads them: f32 [batch, KV head, longest, channel], with zeros past each length.
---@return vea.Tensor k, vea.Tensor v
function Cache:values()
    options.receiver(self, "cache", "cache:values")
    return self._pages:values(select(2, lengths_of(self._histories)))
end

--- A full page as it is stored: `{ k, v }`, each with `codes`, `steps` and `centres` on the CPU. Its values
--- are (codes + centres) * steps. A page of 16-bit floats has those as its `codes`, and nothing else.
--- Options: `batch`, `kv_head` and `page`, each the first unless given.
---@param given? table<string, integer>
---@return { k: vea.PageCodes, v: vea.PageCodes }
function Cache:page(given)
    options.receiver(self, "cache", "cache:page")
    local place = options.check(given, { batch = PLACE, kv_head = PLACE, page = PLACE }, "cache:page")
    return { k = self._pages:codes(place, false), v = self._pages:codes(place, true) }
end

---@return string
function Cache:__tostring()
    local format, _, longest = self._pages.format, lengths_of(self._histories)
    local words = "cache: batch %d, %s, head size %d, %s, K in %d bits and V in %d, %d of %d tokens, %s on %s"
    return words:format(
        format.batch,
        text.counted(format.kv_heads, "KV head"),
        format.head_dim,
        format.dtype,
        format.bits[1],
        format.bits[2],
        longest,
        format.max_tokens,
        text.bytes(self._pages.memory:numel()),
        format.device
    )
end

printable.guard(Cache)

arity.guard(Cache, "cache:")

return M
