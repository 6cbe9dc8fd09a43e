--- The bits that `vea_torch.Cache` would choose for each recorded layer, with their error and memory.

local core = require "vea.base.core"
local decoder = require "vea.cache.decoder"
local fields = require "vea.attention.fields"
local pages = require "vea.cache.pages"
local schedule = require "vea.cache.schedule"
local stretches = require "vea.compare.stretches"
local text = require "vea.base.text"
local words = require "vea.report.words"

---@class vea.CacheChoice
---@field name string of the layer
---@field bits integer[] of K and of V
---@field rel_l1 number of the worst head, against a cache of 16 bits
---@field token_bytes number of one token in a full page
---@field of_bf16 number that memory as a share of bf16's

local M = {}

local RULE = core.C.vea_kv_auto()

--- A cache rounds nothing of fewer tokens, or too little to judge by.
local LEAST_TOKENS = 2 * pages.PAGE

M.bound, M.header = RULE.bound, { "cache", "K bits", "V bits", "worst head", "a token", "of bf16" }

--- The batch entries that are long enough, each with its last queries. None if a cache cannot run the call.
---@param problem vea.Problem
---@return table<string, integer[]>[]
local function parts_of(problem)
    local sizes, parts = problem.sizes, {}
    local has_own_mask = problem.mask or problem.bias or problem.block_mask or problem.cu_seqlens_q
    local is_too_wide = math.max(sizes.head_dim, sizes.v_dim) > pages.MOST_DIM
    if has_own_mask or is_too_wide or schedule.obstacle(problem) then
        return parts
    end
    for batch = 0, sizes.batch - 1 do
        local course = schedule.course(problem, batch, RULE.queries)
        local last = course.first_row + course.rows
        if course.rows >= RULE.queries and course.prompt + course.rows >= LEAST_TOKENS then
            local rows = { last - RULE.queries, last }
            parts[#parts + 1] = { batch = { batch, batch + 1 }, head = { 0, sizes.heads }, rows = rows }
        end
    end
    return parts
end

---@param problem vea.Problem
---@param parts table<string, integer[]>[]
---@param device string
---@return integer[] bits, number rel_l1
local function choose(problem, parts, device)
    local function result(part, bits)
        local request = { computed = part, device = device, options = { bits = bits, chunk = RULE.queries } }
        return fields.by_head(decoder.run(problem, request).out, problem.layout):to("cpu")
    end
    local wanted, bits, worst = {}, {}, 0
    for width = 0, core.C.VEA_KV_WIDTHS - 1 do
        bits, worst = { RULE.widths[width][0], RULE.widths[width][1] }, 0
        for index, part in ipairs(parts) do
            wanted[index] = wanted[index] or result(part, 16)
            for _, sums in ipairs(stretches.sums(result(part, bits), wanted[index])[1]) do
                worst = math.max(worst, stretches.severity(stretches.whole(sums).rel_l1))
            end
        end
        if worst <= RULE.bound then
            break
        end
    end
    return bits, worst
end

---@param name string
---@param problem vea.Problem
---@param device string
---@return vea.CacheChoice?
local function choice_for(name, problem, device)
    local parts, sizes = parts_of(problem), problem.sizes
    if not parts[1] then
        return nil
    end
    local bits, rel_l1 = choose(problem, parts, device)
    local one_head = decoder.new_pages(problem, bits, { batch = 1, kv_heads = 1, device = "cpu" })
    local bytes = core.struct("vea_kv_sizes")
    core.call("vea_kv_sizes_of", one_head.struct, bytes)
    local head_bytes = tonumber(bytes.k_page + bytes.v_page) / pages.PAGE
    return {
        name = name,
        bits = bits,
        rel_l1 = rel_l1,
        token_bytes = head_bytes * sizes.kv_heads,
        of_bf16 = head_bytes / (2 * (sizes.head_dim + sizes.v_dim)),
    }
end

--- A choice for each layer that has a causal prompt to measure on. Its first such call decides.
---@param recording vea.Recording
---@param device string
---@return vea.CacheChoice[]
function M.measure(recording, device)
    local choices = {}
    for _, layer in ipairs(recording.layers) do
        local choice
        for _, call in ipairs(layer.calls) do
            choice = choice or choice_for(layer.name, call.problem, device)
        end
        choices[#choices + 1] = choice
    end
    return choices
end

--- The cells under `M.header`, for the terminal and for the page.
---@param choices vea.CacheChoice[]
---@return string[][]
function M.rows(choices)
    local rows = {}
    for index, choice in ipairs(choices) do
        rows[index] = {
            choice.name,
            tostring(choice.bits[1]),
            tostring(choice.bits[2]),
            words.percent(choice.rel_l1),
            text.bytes(choice.token_bytes),
            words.percent(choice.of_bf16),
        }
    end
    return rows
end

return M
