--- A case's shape is plain data, so that it can go to a child process and be shrunk. This makes its problem.

local create = require "vea.tensors.create"
local generate = require("vea.attention.generate").generate
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"

--- The options of `vea.generate`, but that tensors are named by their form.
---@class vea.Shape
---@field batch integer
---@field heads integer
---@field kv_heads integer
---@field q_len integer
---@field kv_len integer
---@field head_dim integer
---@field v_dim? integer
---@field seed? integer
---@field layout string
---@field causal? string
---@field scale? number
---@field window? integer[]
---@field softcap? number
---@field kv_lens? integer[]
---@field q_lens? integer[]
---@field packed? integer[][] the queries and the keys of each sequence
---@field mask? string the axes along which it varies, of "bhqk"; or "left" for padding on the left
---@field bias? string likewise; with "-" at the end, some of it is -inf
---@field block_mask? string likewise
---@field block_size? integer[]
---@field sinks? boolean
---@field strides? string how Q, K and V lie in memory, if not as the layout says
---@field values? string what they hold, if not N(0, 1)
---@field needle? string|integer what every row of "lookups" looks for
---@field page_size? integer of a paged kernel. It and the fields below are the options of its run
---@field shuffled? boolean
---@field first_page? integer
---@field stale? string
---@field bad_entries? boolean
---@field pool? string
---@field descales? boolean
---@field spare? boolean each row of the page table has an entry more than the longest sequence needs
---@field shared? boolean the sequences start with the same pages

local M = {}

--- The fields that a plain problem does without.
M.optional = {
    "kv_lens",
    "q_lens",
    "packed",
    "mask",
    "bias",
    "block_mask",
    "window",
    "softcap",
    "sinks",
    "v_dim",
    "causal",
    "scale",
    "strides",
    "values",
    "stale",
    "first_page",
    "bad_entries",
    "pool",
    "shared",
    "spare",
    "shuffled",
    "descales",
}

local AXES = { b = "batch", h = "head", q = "row", k = "key" }
local GENERATED = "batch heads kv_heads q_len kv_len head_dim v_dim seed layout causal scale window softcap "
    .. "kv_lens q_lens block_size"
local WORDS = {
    strides = "%s strides",
    values = "%s values",
    stale = "%s stale slots",
    first_page = "from page %d",
    bad_entries = "unused entries of -1 and 2^30",
    pool = "%s pool",
    shared = "shared pages",
    spare = "a spare page",
}

---@param form string
---@return string
local function axes_in_words(form)
    if form == "left" then
        return "that pads on the left"
    end
    return "by "
        .. form:gsub("%a", function(letter)
            return AXES[letter] .. " "
        end)
            :gsub(" %-", " with -inf ")
            :gsub(" $", "")
end

--- One of the optional fields in words.
---@param shape vea.Shape
---@param name string
---@return string
local function describe_field(shape, name)
    local value = shape[name]
    if name == "packed" then
        local sizes = {}
        for index, sequence in ipairs(value) do
            sizes[index] = table.concat(sequence, "x")
        end
        return "packed " .. table.concat(sizes, " ")
    elseif name == "mask" or name == "bias" or name == "block_mask" then
        local size = name == "block_mask" and shape.block_size
        return ("%s %s"):format(name, axes_in_words(value))
            .. (size and " in " .. table.concat(size, "x") or "")
    elseif value == "lookups" then
        local form = type(shape.needle) == "string" and " of the %s key" or " of key %d"
        return value .. (shape.needle and form:format(shape.needle) or "")
    elseif WORDS[name] then
        return WORDS[name]:format(value)
    end
    return name == "causal" and value
        or value == true and name
        or ("%s %s"):format(name, type(value) == "table" and table.concat(value, " ") or value)
end

--- A shape in words.
---@param shape vea.Shape
---@return string
function M.describe(shape)
    local words = { ("%d x %d, head size %d"):format(shape.q_len, shape.kv_len, shape.head_dim) }
    words[#words + 1] = shape.batch > 1 and "batch " .. shape.batch or nil
    words[#words + 1] = shape.heads > 1 and ("%d heads on %d"):format(shape.heads, shape.kv_heads) or nil
    words[#words + 1] = shape.page_size and "pages of " .. shape.page_size
    words[#words + 1] = shape.causal
    for _, name in ipairs(M.optional) do
        words[#words + 1] = name ~= "causal" and shape[name] and describe_field(shape, name) or nil
    end
    words[#words + 1] = shape.layout ~= "bhnd" and shape.layout or nil
    return table.concat(words, ", ")
end

--- The shape with some changes, in which false removes a field, and with its lengths made to fit.
---@param shape table<string, any>
---@param changes table<string, any>
---@return vea.Shape
function M.changed(shape, changes)
    local new = options.merge(shape, changes)
    for _, name in ipairs(M.optional) do
        new[name] = new[name] or nil
    end
    new.needle = new.values == "lookups" and new.needle or nil
    new.block_size = new.block_mask and new.block_size or nil
    new.v_dim = new.v_dim ~= new.head_dim and new.v_dim or nil
    if new.packed then
        new.batch, new.q_len, new.kv_len = 1, 0, 0
        for _, sequence in ipairs(new.packed) do
            new.q_len, new.kv_len = new.q_len + sequence[1], new.kv_len + sequence[2]
        end
    end
    for name, most in pairs { kv_lens = new.kv_len, q_lens = new.q_len } do
        local counts = {}
        for entry = 1, new[name] and new.batch or 0 do
            counts[entry] = math.min(new[name][entry] or most, most)
        end
        new[name] = counts[1] and counts
    end
    return new
end

---@param shape vea.Shape
---@param form string
---@param lengths integer[] of the last two axes
---@param stream integer
---@return vea.Tensor
local function random(shape, form, lengths, stream)
    local sizes = { shape.batch, shape.heads, unpack(lengths) }
    for dim, letter in ipairs { "b", "h", "q", "k" } do
        sizes[dim] = form:find(letter) and sizes[dim] or 1
    end
    return create.randn(sizes, { seed = shape.seed or 0, stream = stream })
end

--- 1 in about two thirds of the places, and else 0.
---@param normal vea.Tensor
---@return vea.Tensor
local function flags(normal)
    return (((normal + 0.4) * 1e9):to("u8") / 255):to("u8")
end

--- With a third of the tiles hidden whole and a third seen whole, so that a kernel meets each kind.
---@param shape vea.Shape
---@return vea.Tensor
local function mask_of(shape)
    if shape.mask == "left" then
        local mask = create.zeros({ shape.batch, 1, 1, shape.kv_len }, { dtype = "u8" })
        for batch = 0, shape.batch - 1 do
            mask:select(0, batch):slice(2, math.floor(shape.kv_len * (0.55 - 0.2 * (batch % 3)))):fill(1)
        end
        return mask
    end
    local mask = flags(random(shape, shape.mask, { shape.q_len, shape.kv_len }, 4))
    for row = 0, shape.mask:find("qk") and shape.q_len - 1 or -1, 64 do
        for key = 0, shape.kv_len - 1, 128 do
            local turn = (row / 64 + key / 128) % 3
            if turn > 0 then
                local rows = mask:slice(2, row, math.min(row + 64, shape.q_len))
                rows:slice(3, key, math.min(key + 128, shape.kv_len)):fill(turn - 1)
            end
        end
    end
    return mask
end

--- The problem of a shape, on N(0, 1) values whatever `values` and `strides` say.
---@param shape vea.Shape
---@param dtype? string
---@return vea.Problem
function M.problem(shape, dtype)
    local given = { dtype = dtype } ---@type table<string, any>
    local lengths = { shape.q_len, shape.kv_len }
    for name in GENERATED:gmatch("%S+") do
        given[name] = shape[name]
    end
    if shape.page_size then -- the padding fills the stale slots
        given.kv_lens = M.changed(shape, { kv_lens = shape.kv_lens or {} }).kv_lens
        given.kv_len = (math.ceil(shape.kv_len / shape.page_size) + (shape.spare and 1 or 0))
            * shape.page_size
    end
    for index, name in ipairs(shape.packed and { "cu_seqlens_q", "cu_seqlens_k" } or {}) do
        given[name] = { 0 }
        for at, sequence in ipairs(shape.packed) do
            given[name][at + 1] = given[name][at] + sequence[index]
        end
    end
    given.mask = shape.mask and mask_of(shape)
    if shape.bias then
        local bias = random(shape, shape.bias, lengths, 5)
        bias = shape.bias:find("%-$") and bias + flags(random(shape, shape.bias, lengths, 6)):log() or bias
        given.bias = bias:to(dtype or "f32")
    end
    if shape.block_mask then
        local size = shape.block_size or pattern.default_block_size
        local blocks = { math.ceil(shape.q_len / size[1]), math.ceil(shape.kv_len / size[2]) }
        given.block_mask = flags(random(shape, shape.block_mask, blocks, 7))
    end
    if shape.sinks then -- about as heavy as all the keys together
        given.sinks = create.randn({ shape.heads }, { seed = shape.seed or 0, stream = 8 })
            + math.floor(math.log(shape.kv_len))
    end
    return generate(given)
end

--- The factor of Q that gives the logits their usual spread, whatever the scale.
---@param shape vea.Shape
---@return number
function M.q_factor(shape)
    return shape.scale and 1 / (shape.scale * math.sqrt(shape.head_dim)) or 1
end

return M
