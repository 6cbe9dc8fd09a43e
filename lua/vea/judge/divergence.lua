--- The first place where two runs differ.

local checkpoints = require "vea.attention.checkpoints"
local fragments = require "vea.attention.fragments"
local options = require "vea.base.options"
local search = require "vea.judge.search"
local sides = require "vea.judge.sides"
local text = require "vea.base.text"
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

local M = {}

local SCHEMA = { variant = { type = "string" }, layout = { one_of = { "bhnd", "bnhd" }, default = "bhnd" } }
local WIDTHS = { u8 = 8, u16 = 16, u32 = 32 }

--- `lse` takes a logarithm, whose last bits are not the same on every machine.
local LSE_ABSOLUTE, LSE_RELATIVE = 1e-4, 2 ^ -20

---@param name string
---@param a vea.Tensor
---@param b vea.Tensor
---@return integer, integer[]
local function compare(name, a, b)
    return search.differences(a, b, name == "lse" and a:to("cpu"):abs() * LSE_RELATIVE + LSE_ABSOLUTE or nil)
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
        local geometry = head_dim <= variants.find(name).max_head_dim and variants.geometry(name, head_dim)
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
    for _, name in ipairs { "logits", "partial_out", "running_lse", unpack(checkpoints.values) } do
        parts[#parts + 1] = found.counts[name] and ("%s %.0f"):format(name, found.counts[name]) or nil
        in_all = in_all + (found.counts[name] or 0)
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
    if not sides.is_run(side) then
        return ""
    end
    return ("%s on %s%s"):format(
        side.variant,
        side.gpu and side.gpu.name or "the CPU model",
        side.saved and ", saved" or ""
    )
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
    local geometry = runs[1] and runs[1].geometry or guess_geometry(values, settings.variant)
    local holder = geometry and fragments.holder(hit.name, geometry, hit.at[4], hit.at[5])
    local found, pair = options.merge(search.coordinates(hit), holder), values[hit.name]
    local elements = { search.element(pair[1], hit.at), search.element(pair[2], hit.at) }
    found.counts = hit.counts
    if hit.name == "qk" or hit.name == "p" then
        found.key = found.tile * pair[1].tensor.shape[5] + found.column
    elseif hit.name == "lse" and math.abs(elements[1]:get()) < math.huge then
        found.tolerance = math.abs(elements[1]:get()) * LSE_RELATIVE + LSE_ABSOLUTE
    end
    return found, elements
end

--- The first place, in data-flow order, where two runs differ; nil if there is none. Print it, or read
--- `checkpoint`, `batch`, `head`, `tile`, `row`, `column`, `warp`, `lane`, `register`, `a`, `b` and `ulps`.
--- A side may also be a table from checkpoint name to tensor, by row and column or in fragment layout.
--- It compares the bits of all that both sides hold; any NaN equals any other. Of runs with different
--- arithmetic it compares the logits, the partial results and the output, within what rounding explains.
--- Options, for two tables: the `variant` whose threads to name, and the `layout` of `out`.
---@param a vea.Run|table<string, vea.Tensor>
---@param b vea.Run|table<string, vea.Tensor>
---@param given? { variant: string?, layout: string? }
---@return vea.Divergence?
function M.first_divergence(a, b, given)
    for name, side in pairs { first = a or false, second = b or false } do
        if not sides.is_run(side) and (getmetatable(side) or {}).__name ~= "checkpoints" then
            options.value(
                side or nil,
                { type = "run|table" },
                ("vea.first_divergence: the %s side"):format(name)
            )
        end
    end
    local settings = options.check(given, SCHEMA, "vea.first_divergence")
    local both_are_runs = sides.is_run(a) and sides.is_run(b)
    if both_are_runs then
        sides.check_sizes(a --[[@as vea.Run]], b --[[@as vea.Run]])
    end
    local found, elements
    if both_are_runs and a.arithmetic ~= b.arithmetic then
        found, elements = require("vea.judge.agreement").first_disagreement(a, b)
    else
        found, elements = first_differing_bits(a, b, settings)
    end
    if not found then
        return nil
    end
    found.message = describe(found, { label(a), label(b) }, add_values(found, unpack(elements)))
    return setmetatable(found, Divergence)
end

return M
