--- A small serving engine on the C call. It owns the pool, the table and the lengths, and has no ledger.
--- Whatever the cache may not read holds NaN or garbage, and each block of memory lies between guard bytes.

local core = require "vea.base.core"
local ffi = require "ffi"
local options = require "vea.base.options"
local pages_module = require "vea.cache.pages"
local tensors = require "vea.tensors.tensor"
local vea = require "vea"

local Engine = {}
Engine.__index = Engine

local M = {}

local PAGE = pages_module.PAGE
local GUARD_BYTES, ALL_ONES = 2 ^ 16, 255 -- all ones are a NaN in each dtype
local GARBAGE = { -1, 2 ^ 31 - 1, -2 ^ 31, 0, 1 }

local function garbage()
    return GARBAGE[math.random(#GARBAGE)]
end

function M.shuffled(count)
    local list = {}
    for index = 1, count do
        table.insert(list, math.random(index), index - 1)
    end
    return list
end

--- A block of memory with guards, as bytes.
function Engine:block(name, bytes)
    local whole = vea.zeros({ bytes + 2 * GUARD_BYTES }, { dtype = "u8", device = self.format.device })
    self.blocks[name] = whole:fill(ALL_ONES)
    self.struct[name] = tensors.struct(whole:slice(0, GUARD_BYTES)).data
end

--- A block of int32, with guards.
function Engine:integers(name, count)
    local margin = GUARD_BYTES / 4
    local whole = vea.zeros({ count + 2 * margin }, { dtype = "i32", device = self.format.device })
    self.blocks[name], self[name] = whole:fill(-1), whole:slice(0, margin, margin + count)
    self.struct[name] = tensors.struct(self[name]).data
end

--- `free` lists the pages to hand out, the last first. `pool(bytes)` gives the address of a pool, if given.
function M.new(format, free, pool)
    local self = setmetatable({ format = format, free = free, blocks = {}, rows = {} }, Engine)
    local page_count, sizes = math.max(unpack(free)) + 1, core.struct("vea_kv_sizes")
    self.width = math.ceil(format.max_tokens / PAGE)
    self.struct = core.struct("vea_kv_cache", {
        device = tensors.device(format.device),
        dtype = tensors.dtype_code(format.dtype),
        batch = format.batch,
        kv_heads = format.kv_heads,
        head_dim = format.head_dim,
        v_dim = format.v_dim,
        k_bits = format.bits[1],
        v_bits = format.bits[2],
        max_tokens = format.max_tokens,
        pages = page_count,
        copies = 2 * format.batch,
    })
    core.call("vea_kv_sizes_of", self.struct, sizes)
    for _, side in ipairs { "k", "v" } do
        local bytes = page_count * tonumber(sizes[side .. "_page"])
        if pool then
            self.struct[side .. "_pool"] = pool(bytes)
        else
            self:block(side .. "_pool", bytes)
        end
        self:block(side .. "_copies", 2 * format.batch * tonumber(sizes[side .. "_copy"]))
    end
    self:integers("table", format.batch * self.width)
    self:integers("lengths", format.batch)
    self:integers("copy_of", page_count)
    self:integers("fault", 1)
    self.fault:fill(0)
    for index, home in ipairs(M.shuffled(format.batch)) do
        self.rows[index] = { length = 0, pages = {}, home = home }
    end
    return self
end

--- Gives each sequence the pages that so many more tokens reach, and writes the tables.
function Engine:list(lens)
    local entries, lengths = {}, {}
    self.copy_of:fill(garbage())
    for index, row in ipairs(self.rows) do
        while #row.pages * PAGE < row.length + lens[index] do
            row.pages[#row.pages + 1] = assert(table.remove(self.free), "the pool is empty")
        end
        for place = 1, self.width do
            table.insert(entries, row.pages[place] or garbage())
        end
        for place = math.max(math.ceil(row.length / PAGE) - 1, 1), #row.pages do
            self.copy_of:set(row.pages[place], 2 * row.home + place % 2)
        end
        lengths[index] = row.length
    end
    self.table:copy(vea.tensor(entries, { dtype = "i32" }))
    self.lengths:copy(vea.tensor(lengths, { dtype = "i32" }))
    return self
end

--- Runs a step on the tables as they are. Gives `out`, `lse` and the `refusal` that the device has noted.
function Engine:run(step)
    step = options.merge({ scale = 1 / math.sqrt(self.format.head_dim) }, step)
    local struct, borrowed = pages_module.on(self.struct, self.format):describe(step)
    struct.all_or_nothing = false
    borrowed.workspace:fill(ALL_ONES)
    core.call("vea_kv_run_step", self.struct, struct)
    local is_fine = core.C.vea_kv_check(self.struct, nil, nil) == core.C.VEA_OK
    local refusal = not is_fine and ffi.string(core.C.vea_last_error()) or nil
    for index, length in ipairs(self.lengths:totable()) do
        self.rows[index].length = length
    end
    return { out = borrowed.out, lse = borrowed.lse, refusal = refusal }
end

--- Sequence i takes the row of indices[i], counted from 0.
function Engine:reorder(indices)
    local old = self.rows
    self.rows = {}
    for index, source in ipairs(indices) do
        self.rows[index] = old[source + 1]
    end
end

--- The bytes of each block, with its guards.
function Engine:snapshot()
    local bytes = {}
    for name, block in pairs(self.blocks) do
        bytes[name] = block:to("cpu"):bytes()
    end
    return bytes
end

--- The names of the blocks whose guards were written to.
function Engine:overrun()
    local names, guard = {}, string.char(ALL_ONES):rep(GUARD_BYTES)
    for name, bytes in pairs(self:snapshot()) do
        local is_intact = bytes:sub(1, GUARD_BYTES) == guard and bytes:sub(-GUARD_BYTES) == guard
        names[#names + 1] = not is_intact and name or nil
    end
    return names
end

return M
