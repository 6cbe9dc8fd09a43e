--- What problems and quantized inputs have in common: q, k and v, a layout and a pattern.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"

--- Describes problems or inputs to the functions here.
---@class vea.Kind
---@field name string "problem" or "inputs"
---@field schema table<string, vea.Rule>

local C = core.C

local M = {}

local LAYOUTS = { bhnd = C.VEA_BHND, bnhd = C.VEA_BNHD }
local TENSOR = { type = "tensor", required = true }

--- The names of the granularities, in the order of vea_granularity from 1.
M.granularities = {}
for code = 1, C.VEA_GRANULARITY_COUNT - 1 do
    M.granularities[code] = ffi.string(C.vea_granularity_name(code))
end

--- Those that Q may have of its own.
M.q_granularities = { "row", unpack(M.granularities) }

--- Rules for q, k and v.
---@type table<string, vea.Rule>
M.operand_schema = { q = TENSOR, k = TENSOR, v = TENSOR }

--- Rules for the other fields of a problem, which pass on to its inputs and runs.
---@type table<string, vea.Rule>
M.setting_schema =
    options.merge(pattern.schema, { layout = { one_of = options.names(LAYOUTS), default = "bhnd" } })

---@type table<string, vea.Rule>
M.schema = options.merge(M.operand_schema, M.setting_schema)

---@type vea.Kind
M.problem_kind = { name = "problem", schema = M.schema }

--- What inputs take over from their problem, and a run from either.
---@param source vea.Patterned
---@return table<string, any>
function M.inherited(source)
    return options.merge(options.pick(source, M.setting_schema), { sizes = source.sizes })
end

--- The view of a tensor in that layout as [batch, head, row, channel], or the other way.
---@param tensor vea.Tensor
---@param layout string
---@return vea.Tensor
function M.by_head(tensor, layout)
    return layout == "bnhd" and tensor:transpose(1, 2) or tensor
end

--- The vea_granularity of a name; of nil, the one that leaves the choice to the variant.
---@param name string?
---@return any
function M.granularity_code(name)
    return name and C["VEA_PER_" .. name:upper()] or C.VEA_GRANULARITY_AUTO
end

--- The name of a vea_granularity; nil for the one that leaves the choice to the variant.
---@param code any
---@return string?
function M.granularity_name(code)
    return code ~= C.VEA_GRANULARITY_AUTO and ffi.string(C.vea_granularity_name(code)) or nil
end

--- `v_dim` is a field only where it differs, so that scripts which compare or list sizes need not know it.
local Sizes = {
    __index = function(sizes, name)
        return name == "v_dim" and sizes.head_dim or nil
    end,
}

--- Has the core check the shapes in a struct, and gives them.
---@param kind vea.Kind
---@param struct ffi.cdata*
---@return vea.Sizes
local function sizes_of(kind, struct)
    local sizes = core.struct("vea_sizes")
    core.call("vea_" .. kind.name .. "_sizes", struct, sizes)
    return setmetatable({
        batch = sizes.batch,
        heads = sizes.heads,
        kv_heads = sizes.kv_heads,
        q_len = sizes.q_len,
        kv_len = sizes.kv_len,
        head_dim = sizes.head_dim,
        v_dim = sizes.v_dim ~= sizes.head_dim and sizes.v_dim or nil,
    }, Sizes)
end

--- A checked copy of an array of numbers.
---@param array table
---@param rule vea.PatternRule
---@param label string
---@return number[]
local function numbers_of(array, rule, label)
    local count, numbers = 0, {}
    for _ in pairs(array) do
        count = count + 1
    end
    if rule.pair and (count ~= 2 or #array ~= 2) then
        errors.raise("%s must be an array of two integers, { %s }", label, table.concat(rule.pair, ", "))
    end
    local entry = rule.axes and (rule.axes[1] == "batch" and "batch entry" or rule.axes[1])
    for index = 1, count do
        local place = rule.pair and "'s " .. rule.pair[index]
            or (entry and " of " .. entry or "'s offset") .. " " .. index - 1
        numbers[index] = options.value(array[index], rule.each, label .. place)
    end
    return numbers
end

--- Turns the pattern's arrays into tensors or checked copies, and gives `block_size` its default.
---@param checked table<string, any>
---@param caller string
local function settle_arrays(checked, caller)
    checked.block_size = checked.block_size or checked.block_mask and pattern.default_block_size
    for name, rule in pairs(pattern.schema) do
        if rule.each and checked[name] and not tensors.is(checked[name]) then
            local numbers = numbers_of(checked[name], rule, caller .. ": " .. name)
            checked[name] = rule.dtype
                    and create.tensor(numbers, { dtype = rule.dtype, device = checked.q.device })
                or numbers
        end
    end
end

--- Libraries differ on what `causal = true` means when there are not as many queries as keys.
---@param holder vea.Patterned
---@param caller string
local function refuse_ambiguous_mask(holder, caller)
    for batch = 0, holder.sizes.batch - 1 do
        for _, sequence in ipairs(pattern.sequences(holder, batch, { 0, holder.sizes.q_len })) do
            local rows, keys = sequence.rows[2] - sequence.rows[1], sequence.keys[2] - sequence.keys[1]
            if keys ~= rows then
                errors.raise(
                    '%s: causal = true is ambiguous with %d queries and %d keys; say "top_left" (row i sees'
                        .. ' the keys up to i, as in PyTorch) or "bottom_right" (the last row sees every key,'
                        .. " as in FlashAttention and in decoding)",
                    caller,
                    rows,
                    keys
                )
            end
        end
    end
end

--- Keeps each struct's vea_pattern alive for as long as the struct is.
local patterns = setmetatable({}, { __mode = "k" })

--- Checks the fields, settles their defaults, arrays and `sizes` among them, and gives their struct. The
--- struct borrows the tensors.
---@param kind vea.Kind
---@param fields table<string, any>
---@param is_new? boolean also check the values in the pattern's tensors, which reads all of a bias
---@return any
function M.settle(kind, fields, is_new)
    local caller = "vea." .. kind.name
    local checked = options.check(options.pick(fields, kind.schema), kind.schema, caller)
    local struct = core.struct("vea_" .. kind.name, { layout = LAYOUTS[checked.layout] })
    for name, value in pairs(checked) do
        if tensors.is(value) and not pattern.schema[name] then
            struct[name] = tensors.struct(value, caller .. ": " .. name)
        elseif kind.schema[name].type == "boolean" then
            struct[name] = value
        end
    end
    settle_arrays(checked, caller)
    patterns[struct] = pattern.fill(checked, caller)
    struct.pattern = patterns[struct]
    checked.sizes = sizes_of(kind, struct)
    checked.scale = checked.scale or (1 / math.sqrt(checked.sizes.head_dim))
    patterns[struct].scale = checked.scale
    if is_new then
        core.call("vea_pattern_check_values", pattern.struct(checked))
    end
    if checked.causal == true then
        refuse_ambiguous_mask(checked, caller)
        checked.causal = "top_left"
    end
    for name, value in pairs(M.inherited(checked)) do
        fields[name] = value
    end
    return struct
end

--- The fields with some changed. False removes a field, or gives it its default.
---@param kind vea.Kind
---@param fields table<string, any>
---@param changes any
---@return table<string, any>
function M.changed(kind, fields, changes)
    options.value(changes, { type = "table" }, kind.name .. ":with: the changes")
    local changed = options.merge(options.pick(fields, kind.schema), changes)
    for name in pairs(kind.schema) do
        changed[name] = changed[name] or nil
    end
    if not changed.block_mask and not changes.block_size then
        changed.block_size = nil
    end
    return changed
end

--- A copy of the fields with every tensor on `device`.
---@param kind vea.Kind
---@param fields table<string, any>
---@param device string
---@return table<string, any>
function M.moved(kind, fields, device)
    tensors.device(device)
    local moved = options.pick(fields, kind.schema)
    for name, value in pairs(moved) do
        moved[name] = tensors.is(value) and value:to(device) or value
    end
    return moved
end

--- The pattern in a few words.
---@param fields table<string, any>
---@return string
local function describe_pattern(fields)
    local words = { fields.causal and "causal " .. fields.causal or nil }
    words[#words + 1] = fields.cu_seqlens_q
        and text.counted(fields.cu_seqlens_q.shape[1] - 1, "packed sequence")
    for _, name in ipairs { "window", "mask", "block_mask", "block_size", "bias", "softcap", "sinks" } do
        local value = fields[name]
        words[#words + 1] = tensors.is(value) and name .. " " .. tensors.shape_text(value.shape)
            or type(value) == "table" and ("%s { %s }"):format(name, table.concat(value, ", "))
            or value and ("%s %g"):format(name, value)
    end
    return words[1] and table.concat(words, ", ") or "no mask"
end

--- One line on the sizes, the pattern and the place.
---@param fields table<string, any>
---@return string
function M.describe(fields)
    local sizes = fields.sizes
    return ("batch %d, %s%s, %d queries%s, %d keys%s, head size %d%s, %s, scale %.6g, %s on %s"):format(
        sizes.batch,
        text.counted(sizes.heads, "head"),
        sizes.kv_heads ~= sizes.heads and (" on %d KV"):format(sizes.kv_heads) or "",
        sizes.q_len,
        fields.q_lens and " with padding" or "",
        sizes.kv_len,
        fields.kv_lens and " with padding" or "",
        sizes.head_dim,
        sizes.v_dim ~= sizes.head_dim and (" (V's %d)"):format(sizes.v_dim) or "",
        describe_pattern(fields),
        fields.scale,
        fields.layout,
        fields.q.device
    )
end

return M
