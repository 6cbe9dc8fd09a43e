--- The variant "decode", which runs a causal problem from a cache. Loading this module registers it.

local decoder = require "vea.cache.decoder"
local options = require "vea.base.options"
local pages = require "vea.cache.pages"
local schedule = require "vea.cache.schedule"
local stages = require "vea.cache.stages"
local variants = require "vea.attention.variants"

local M = { name = "decode", arithmetic = "decode" }

local DEFAULT_BITS, MOST_BITS = 8, 16

for _, name in ipairs(variants.variants()) do
    M.name = name == "decode" and "vea.decode" or M.name -- a user's decode.py has come first
end

--- The changes to try on a run that is far off: twice the bits for K, for V, and for both.
---@param settings table<string, any>
---@return table<string, any>[]
local function wider(settings)
    local k, v = unpack(pages.widths(settings.bits, "decode: bits"))
    local changes = {}
    for _, pair in ipairs { { 2 * k, v }, { k, 2 * v }, { 2 * k, 2 * v } } do
        local bits = pair[1] == pair[2] and pair[1] or pair
        local is_new = bits ~= DEFAULT_BITS -- the default is tried anyway
        changes[#changes + 1] = is_new and math.max(unpack(pair)) <= MOST_BITS and { bits = bits } or nil
    end
    return changes
end

---@param settings table<string, any>
---@return string
local function in_pytorch(settings)
    local call = "cache = vea_torch.KVCache(batch, kv_heads, head_dim, bits=(%d, %d))"
    return call:format(unpack(pages.widths(settings.bits, "decode: bits")))
end

variants.register {
    name = M.name,
    kind = "cache",
    summary = "a causal problem from the paged KV cache, in 4, 8 or 16 bits",
    arithmetic = M.arithmetic,
    max_head_dim = pages.MOST_DIM,
    features = { "out_dtype", "splits", "q_lens", "sinks", "softcap", "v_dim", "window" },
    obstacle = schedule.obstacle,
    options = {
        bits = options.merge(pages.bits_rule, { default = DEFAULT_BITS }),
        chunk = { type = "integer", min = 1, one_of = { "stored" }, default = pages.RECENT },
    },
    gpu_support = pages.gpu_support,
    run = decoder.run,
    bench = decoder.bench,
    traits = {
        bits = DEFAULT_BITS,
        stages = stages.names,
        staged = stages.staged,
        changes = wider,
        in_pytorch = in_pytorch,
        labels = { k = "K's codes", v = "V's codes", kernel = "The kernel" },
        hints = {
            k = "K's steps are set by the range of a channel in a page, so give K more bits",
            v = "V's steps are set by the range of a token, so give V more bits",
            kernel = "the kernel's products and sums round more than the cache does",
        },
    },
}

return M
