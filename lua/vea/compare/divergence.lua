--- The first place where two runs differ.

local checkpoints = require "vea.attention.checkpoints"
local errors = require "vea.base.errors"
local fragments = require "vea.attention.fragments"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local precision = require "vea.attention.precision"
local printable = require "vea.base.printable"
local search = require "vea.compare.search"
local sides = require "vea.compare.sides"
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"
local tolerances = require "vea.compare.tolerances"
local variants = require "vea.attention.variants"

---@class vea.Divergence
---@field checkpoint string
---@field batch integer
---@field head integer
---@field tile? integer
---@field row integer
---@field column? integer
---@field key? integer of `qk`, `p` and the logits: the column, counted from the problem's first key
---@field keys? integer of a partial result: how many keys it covers
---@field block? integer
---@field role? string
---@field warp? integer
---@field lane? integer
---@field register? integer
---@field part? integer
---@field a number
---@field b number
---@field a_bits? integer
---@field b_bits? integer
---@field ulps? number
---@field tolerance? number where bits were not compared
---@field more integer how many more values differ
---@field counts table<string, integer> the differing values of each checkpoint
---@field message string
local Divergence = { __name = "divergence" }

---@return string
function Divergence:__tostring()
    return self.message
end

printable.guard(Divergence)

local M = {}

local CALLER = "vea.first_divergence"
local TOLERANT_SCHEMA = {
    bits = { one_of = tolerances.bits },
    tile_keys = { type = "integer", min = 1, max = 2 ^ 16 },
    units = { one_of = { "nats", "log2" } },
}
local SCHEMA = options.merge(TOLERANT_SCHEMA, {
    variant = { type = "string" },
    layout = { one_of = { "bhnd", "bnhd" }, default = "bhnd" },
    tolerant = { type = "boolean" },
})
local WIDTHS = { u8 = 8, u16 = 16, u32 = 32 }

--- `lse` takes a logarithm, whose last bits are not the same on every machine.
local LSE_ABSOLUTE, LSE_RELATIVE = 1e-4, 2 ^ -20

---@param name string
---@param where? vea.Tensor
---@param a vea.Tensor
---@param b vea.Tensor
---@return integer, integer[]
local function compare(name, where, a, b)
    local tolerance = name == "lse" and a:to("cpu"):abs() * LSE_RELATIVE + LSE_ABSOLUTE or nil
    return search.differences(a, b, tolerance, where)
end

--- The geometry of the first variant that could have made these tensors.
---@param values table<string, vea.Placed[]>
---@param variant? string
---@return table?
local function guess_geometry(values, variant)
    local function first(...)
        for _, name in ipairs { ... } do
            if values[name] then
                return values[name][1].tensor
            end
        end
    end
    local keys, pv, channels = first("qk", "p"), first("pv"), first("pv", "ro", "out")
    local head_dim = channels and channels.shape[5] or 128
    for _, name in ipairs(variant and { variant } or variants.variants()) do
        local found = variants.find(name)
        local geometry = found.handle and head_dim <= found.max_head_dim and variants.geometry(name, head_dim)
        if
            geometry
            and (not keys or keys.shape[5] == geometry.tile_keys)
            and (not pv or pv.dtype == geometry.pv_dtype)
        then
            return geometry
        end
    end
end

--- Adds both values with their bits, and the steps of their dtype between them.
---@param found table
---@param a vea.Tensor
---@param b vea.Tensor
---@return integer? width in bits
local function add_values(found, a, b)
    found.a, found.b = a:get(), b:get()
    local width = a.dtype == b.dtype and WIDTHS[a:bits().dtype] or nil
    if width then
        local sign = 2 ^ (width - 1)
        local function ordinal(bits)
            return bits >= sign and sign - bits or bits
        end
        found.a_bits, found.b_bits = a:bits():get(), b:bits():get()
        local has_nan = found.a ~= found.a or found.b ~= found.b
        found.ulps = not has_nan and math.abs(ordinal(found.a_bits) - ordinal(found.b_bits)) or nil
    end
    return width
end

---@param found vea.Divergence
---@return string
local function describe_counts(found)
    local parts, in_all = {}, 0
    for _, names in ipairs { tolerances.names, checkpoints.values } do
        for _, name in ipairs(names) do
            parts[#parts + 1] = found.counts[name] and ("%s %.0f"):format(name, found.counts[name]) or nil
            in_all = in_all + (found.counts[name] or 0)
        end
    end
    found.more = in_all - 1
    return found.more == 0 and "no other value differs"
        or ("%.0f more differ%s (in all: %s)"):format(
            found.more,
            found.more == 1 and "s" or "",
            table.concat(parts, ", ")
        )
end

---@param found vea.Divergence
---@param labels string[]
---@param width? integer
---@return string
local function describe(found, labels, width)
    local extent = found.key and (" (key %d)"):format(found.key)
        or found.keys and (" (after %d keys)"):format(found.keys)
    local lines =
        { ("first divergence in %s at %s%s"):format(found.checkpoint, search.describe(found), extent or "") }
    if found.lane then
        local part = found.part
                and (", %s %d"):format(found.checkpoint == "p" and "byte" or "half", found.part)
            or ""
        local holder = "held by block %d, %s warp %d, lane %d, register %d%s"
        lines[2] =
            holder:format(found.block, found.role:upper(), found.warp, found.lane, found.register, part)
    end
    for index, side in ipairs { "a", "b" } do
        local bits = width and ("0x%0" .. width / 4 .. "x  "):format(found[side .. "_bits"]) or ""
        lines[#lines + 1] = ("%s = %-16.9g %s%s")
            :format(side, found[side], bits, labels[index])
            :gsub("%s+$", "")
    end
    local distance = found.tolerance
            and ("%.3g apart, where %.3g is allowed"):format(math.abs(found.a - found.b), found.tolerance)
        or found.ulps and text.counted(found.ulps, "ULP") .. " apart"
        or width and "one is NaN"
        or ("%.3g apart"):format(math.abs(found.a - found.b))
    lines[#lines + 1] = distance .. "; " .. describe_counts(found)
    return table.concat(lines, "\n  ")
end

---@param side table
---@return string
local function label(side)
    return sides.is_run(side) and subject.origin(side) .. (side.saved and ", saved" or "") or ""
end

---@param a table
---@param b table
---@param settings table<string, any>
---@return table? found, vea.Tensor[] elements
local function first_differing_bits(a, b, settings)
    local values, runs = sides.line_up(a, b, settings.layout), {}
    for _, side in ipairs { a, b } do
        runs[#runs + 1] = sides.is_run(side) and side or nil
    end
    local hit = search.first(values, runs, true, compare)
    if not hit then
        return nil, {}
    end
    local run = runs[1]
    local geometry = run and run.inputs and run.geometry
        or not run and guess_geometry(values, settings.variant)
    local sequence = run and pattern.sequence_of(run, hit.at[1], hit.at[4]) or { keys = { 0 } }
    local holder = geometry
            and fragments.holder(
                hit.name,
                geometry,
                run and checkpoints.slot(run, hit.at[4]) or hit.at[4],
                hit.at[5]
            )
        or nil
    local found, pair = options.merge(search.coordinates(hit), holder), values[hit.name]
    local elements = { search.element(pair[1], hit.at), search.element(pair[2], hit.at) }
    found.counts = hit.counts
    if hit.name == "qk" or hit.name == "p" then
        found.key = sequence.keys[1] + found.tile * pair[1].tensor.shape[5] + found.column
    elseif hit.name == "lse" and math.abs(elements[1]:get()) < math.huge then
        found.tolerance = math.abs(elements[1]:get()) * LSE_RELATIVE + LSE_ABSOLUTE
    end
    return found, elements
end

--- Whether a dump holds a value that a run has no bits for.
---@param dump table
---@param run vea.Run
---@return boolean
local function is_foreign(dump, run)
    for _, name in ipairs(tolerances.names) do
        if rawget(dump, name) then
            return true
        end
    end
    local out = rawget(dump, "out")
    return tensors.is(out) and out.dtype ~= run.out.dtype and out.dtype:find("^[fbe]") ~= nil
end

--- Whether two sides cannot be expected to share their bits.
---@param a table
---@param b table
---@return boolean
local function differ_in_arithmetic(a, b)
    if not (sides.is_run(a) and sides.is_run(b)) then
        return sides.is_run(a) and is_foreign(b, a) or sides.is_run(b) and is_foreign(a, b)
    elseif not (a.inputs or b.inputs) and next(a.checkpoints) and next(b.checkpoints) then
        -- Two recipes share their checkpoints up to the first stage in which they differ.
        return a.geometry.tile_keys ~= b.geometry.tile_keys
    end
    local is_same = a.arithmetic == b.arithmetic and (a.arithmetic or a.variant == b.variant)
    if (a.reasons == nil) ~= (b.reasons == nil) then
        is_same = is_same and not precision.is_mixed(a) and not precision.is_mixed(b)
    end
    return not is_same or a.splits ~= b.splits or a.out_dtype ~= b.out_dtype
end

--- Whether `vea.first_divergence` compares these sides within tolerances, and not bit by bit.
---@param a table
---@param b table
---@param settings table<string, any>
---@return boolean
function M.is_tolerant(a, b, settings)
    local asked = next(options.pick(settings, TOLERANT_SCHEMA))
    if settings.tolerant == false and asked then
        errors.raise("%s: %s is for a tolerant comparison", CALLER, asked)
    end
    return settings.tolerant or settings.tolerant == nil and (asked ~= nil or differ_in_arithmetic(a, b))
end

---@param a table
---@param b table
---@param settings table<string, any>
---@return table? found, vea.Tensor[] elements
local function first_outside_tolerance(a, b, settings)
    local run, bits = sides.is_run(a) and a or b, settings.bits
    if not sides.is_run(run) then
        errors.raise("%s: a tolerant comparison needs a run on one side, to know the problem", CALLER)
    end
    local outside = tolerances.first_outside(run)
    if not (sides.is_run(a) and sides.is_run(b)) then
        local dumps = require "vea.compare.dumps"
        dumps.compare(
            run == a and b or a,
            run,
            run == a and 2 or 1,
            options.merge({ bits = 8 }, settings),
            outside
        )
        return outside.found, outside.elements
    elseif settings.tile_keys or settings.units then
        errors.raise("%s: tile_keys and units describe a dump, and both sides are runs", CALLER)
    end
    local function bits_of(side)
        return ((variants.of_run(side) or {}).traits or {}).bits or 8
    end
    require("vea.compare.agreement").compare(a, b, bits or math.min(bits_of(a), bits_of(b)), outside)
    return outside.found, outside.elements
end

--- The first place, in data-flow order, where two runs differ; nil if there is none. Print it, or read
--- `checkpoint`, `batch`, `head`, `tile`, `row`, `column`, `warp`, `lane`, `register`, `a`, `b` and `ulps`.
--- A side may also be a dump: a table from name to tensor, by row and column or in fragment layout.
--- It compares the bits of all that both sides hold; any NaN equals any other. Runs of different arithmetic
--- are compared within what rounding explains, on the logits, the partial results and the output. Options:
---   tolerant   true compares a dump in that way too; it may hold logits, maxima, partial_out and running_lse
---   bits       the precision that such a comparison allows for: 2, 3, 4, 8 (the default) or 16
---   tile_keys  of the dump, if its count of tiles does not say
---   units      of the dump's logarithms: "nats" (the default) or "log2"
---   variant, layout  for two dumps: whose threads to name, and the layout of `out`
--- The result also has `key`, `block`, `role`, `part` (the byte or half in the register), `a_bits`, `b_bits`,
--- `more` (how many others differ), `counts` (by checkpoint), and `tolerance` if bits were not compared. Ties
--- go to the lowest batch entry, head, row and column. `lse` may differ by 1e-4 + 2^-20 of its size.
--- A tolerant comparison holds a dump to FP64 attention, in this order. Its shapes follow [batch, head]:
---   logits       [row, key]. Between two runs, this needs `qk`
---   maxima       [tile, row], the largest logit so far
---   partial_out  [tile, row, channel], normalised. Between runs, this needs `m`, `d`, `ro` and no splits
---   running_lse  [tile, row], likewise
---   out, lse     as a run's
--- The dump may be of a smoothed K, and may also hold `qk`, `m`, `d` and `ro` in the run's units.
--- A tolerance is six standard deviations of the noise of rounding to `bits`. At 8 bits an output may be off
--- by 0.32 * sqrt(sum((w * v)^2)) over the softmax weights w, plus an eighth of its value, and `lse` by
--- 0.125. To that comes the noise of Q and K, or their actual difference if two runs quantized the same
--- floats without clipping.
---@param a vea.Run|table<string, vea.Tensor>
---@param b vea.Run|table<string, vea.Tensor>
---@param given? table<string, any>
---@return vea.Divergence?
function M.first_divergence(a, b, given)
    for name, side in pairs { first = a or false, second = b or false } do
        if not sides.is_run(side) and (getmetatable(side) or {}).__name ~= "checkpoints" then
            options.value(side or nil, { type = "run|table" }, ("%s: the %s side"):format(CALLER, name))
        end
    end
    local settings = options.check(given, SCHEMA, CALLER)
    if sides.is_run(a) and sides.is_run(b) then
        sides.check_sizes(a --[[@as vea.Run]], b --[[@as vea.Run]])
    end
    local is_tolerant = M.is_tolerant(a, b, settings)
    local found, elements = (is_tolerant and first_outside_tolerance or first_differing_bits)(a, b, settings)
    if not found then
        return nil
    end
    local labels = { label(a), label(b) }
    for index, other in ipairs { b, a } do
        local is_truth = is_tolerant
            and not sides.is_run(other)
            and rawget(other, found.checkpoint)
            and found.checkpoint ~= "m"
        labels[index] = is_truth and "FP64" or labels[index]
    end
    found.message = describe(found, labels, add_values(found, unpack(elements)))
    return setmetatable(found, Divergence)
end

return M
