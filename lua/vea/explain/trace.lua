--- The history of one output element.

local checkpoints = require "vea.attention.checkpoints"
local compare = require "vea.compare.metrics"
local core = require "vea.base.core"
local ffi = require "ffi"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local precision = require "vea.attention.precision"
local printable = require "vea.base.printable"
local search = require "vea.compare.search"
local stages = require "vea.explain.stages"
local subject = require "vea.attention.subject"
local text = require "vea.base.text"
local trials = require "vea.explain.trials"
local variants = require "vea.attention.variants"
local visits = require "vea.attention.visits"

--- A row's state after a tile, in the kernel's units, and the output that it would give there.
---@class vea.TraceState
---@field m number
---@field rescale number
---@field d number the denominator's parts, added
---@field pv number
---@field ro number
---@field out number

--- It has no state of its own if the variant has no checkpoints.
---@class vea.TraceTile: vea.TraceState
---@field tile integer
---@field keys? integer[] from the first that the row sees in this tile to past the last
---@field part? integer of a split, which starts from nothing
---@field exact vea.TraceState

---@class vea.Trace
---@field batch integer
---@field head integer
---@field row integer
---@field channel integer
---@field tiles vea.TraceTile[]
---@field out number
---@field exact number
---@field sink? number its logit
---@field precision? string what the guard gave its row
---@field source string where the checkpoints came from
---@field against string
local Trace = { __name = "trace" }

local M = {}

local INDEX = { type = "integer", min = 0 }
local NAMES = { "m", "rescale", "d", "pv", "ro" }
local COLUMNS = { "m", "rescale", "d", "pv", "ro", "out" }

---@param run vea.Run
---@param given any
---@return table<string, integer>
local function choose_element(run, given)
    local channel = { type = "integer", min = 0, max = run.sizes.v_dim - 1 }
    local asked =
        options.check(given, { batch = INDEX, head = INDEX, row = INDEX, channel = channel }, "run:trace")
    local part =
        subject.select(run, { batch = asked.batch, head = asked.head, rows = asked.row }, "run:trace")
    local at = next(asked) and { 0, 0, 0, asked.channel or 0 }
        or compare.compare(subject.out(run, part), stages.truth(run, part)).worst
    return {
        batch = part.batch[1] + at[1],
        head = part.head[1] + at[2],
        row = part.rows[1] + at[3],
        channel = at[4],
    }
end

--- Whether a run's own capture holds the element's whole history.
---@param run vea.Run
---@param place table<string, integer>
---@param tiles integer
---@return boolean
local function has_captured(run, place, tiles)
    local holds = next(run.checkpoints) ~= nil
        and run.captured.tiles[1] == 0
        and run.captured.tiles[2] >= tiles
    for axis, index in pairs { batch = place.batch, head = place.head, rows = place.row } do
        holds = holds and index >= run.captured[axis][1] and index < run.captured[axis][2]
    end
    for _, name in ipairs(NAMES) do
        holds = holds and checkpoints.find(run, name) ~= nil
    end
    return holds
end

--- For each checkpoint, the element's value in each tile.
---@param run vea.Run
---@param place table<string, integer>
---@return table<string, number[]>
local function read_history(run, place)
    local history, part = {}, run.captured
    for _, name in ipairs(NAMES) do
        local tensor =
            run.checkpoints[name]:select(0, place.batch - part.batch[1]):select(0, place.head - part.head[1])
        tensor = tensor:select(1, place.row - part.rows[1]):to("cpu"):to("f64")
        history[name] = (name == "d" and tensor:sum(1) or #tensor.shape == 2 and tensor:select(
            1,
            place.channel
        ) or tensor):totable()
    end
    return history
end

--- The run that holds the element's history: this one, or the row run again; nil if the variant has none.
---@param run vea.Run
---@param place table<string, integer>
---@param one_row vea.HeadRows
---@param tiles integer
---@return vea.Run?
local function find_source(run, place, one_row, tiles)
    if has_captured(run, place, tiles) then
        return run
    end
    local offered = table.concat((variants.of_run(run) or {}).checkpoints or {}, " ") .. " "
    for _, name in ipairs(NAMES) do
        if not (" " .. offered):find(" " .. name .. " ", 1, true) then
            return nil
        end
    end
    return trials.recapture(run, one_row, { names = NAMES })
end

--- For each tile in which the row sees a key: the range of those, as in the tensors.
---@param run vea.Run
---@param place table<string, integer>
---@param first_key integer of the row's sequence
---@return table<integer, integer[]>, integer[] tiles from the first such to past the last
local function keys_by_tile(run, place, first_key)
    local size, by_tile, tiles = subject.tile_keys(run), {}, { math.huge, 0 }
    for _, keys in ipairs(visits.seen_keys(run, place.batch, place.head, place.row)) do
        for tile = math.floor(keys[1] / size), math.ceil(keys[2] / size) - 1 do
            local from = by_tile[tile] and by_tile[tile][1] or first_key + math.max(keys[1], tile * size)
            by_tile[tile] = { from, first_key + math.min(keys[2], (tile + 1) * size) }
            tiles = { math.min(tiles[1], tile), tile + 1 }
        end
    end
    return by_tile, tiles
end

--- The tiles of one part of a split run.
---@param run vea.Run
---@param sequence { index: integer }
---@param part integer
---@return integer[]
local function tiles_of_part(run, sequence, part)
    local range = ffi.new("vea_range") --[[@as any]]
    local struct, sizes = pattern.struct(run)
    core.call(
        "vea_split_tiles",
        assert(variants.of_run(run)).handle,
        struct,
        sizes,
        sequence.index,
        run.splits,
        part,
        range
    )
    return { range.from, range.to }
end

--- The entries of the tiles in a range, in which the row starts from nothing.
---@param run vea.Run
---@param place table<string, any> the element, with its `sequence` and its `keys` by tile
---@param history? table<string, number[]>
---@param range integer[]
---@return vea.TraceTile[]
local function follow(run, place, history, range)
    local one_row, channel =
        { batch = place.batch, head = place.head, rows = { place.row, place.row + 1 } }, place.channel
    local function v_factor(name, absent)
        local factors = subject.v_factors(run, name, place.sequence, place.head)
        return factors and factors:get(channel) or absent
    end
    local v_scale, v_mean, offsets =
        v_factor("v_scale", 1), v_factor("v_mean", 0), subject.lse_offset(run, one_row)
    local offset = offsets and offsets:get(0, 0) or 0
    local outs, lses, maxima = stages.attend(run, one_row, {}, range)
    local tiles, before = {}, { m = -math.huge, ro = 0 }
    for tile = range[1], range[2] - 1 do
        local step, m = tile - range[1], maxima:get(tile - range[1], 0)
        local is_visited = history and place.visited:get(0, 0, 0, tile) > 0
            or not history and place.keys[tile]
        if is_visited and m > -math.huge then
            local out = outs:get(step, 0, channel)
            local exact =
                { m = m - offset / math.log(2), d = 2 ^ (lses:get(step, 0) / math.log(2) - m), out = out }
            exact.rescale, exact.ro = 2 ^ (before.m - exact.m), (out - v_mean) / v_scale * exact.d
            exact.pv, before = exact.ro - before.ro * exact.rescale, exact
            local entry = { tile = tile, keys = place.keys[tile], exact = exact }
            for _, name in ipairs(history and NAMES or {}) do
                entry[name] = assert(history)[name][tile + 1]
            end
            entry.out = history and entry.ro / entry.d * v_scale + v_mean
            tiles[#tiles + 1] = entry
        end
    end
    return tiles
end

---@param run vea.Run
---@param given? table<string, integer>
---@return vea.Trace
function M.of_run(run, given)
    local place = choose_element(run, given)
    local one_row = { batch = place.batch, head = place.head, rows = { place.row, place.row + 1 } }
    local sequence, tiles = pattern.sequence_of(run, place.batch, place.row), {}
    local keys, seen = keys_by_tile(run, place, sequence and sequence.keys[1] or 0)
    local source = find_source(run, place, one_row, seen[2])
    local history = source and read_history(source, place)
    local visited = source and visits.tiles(source, subject.part(one_row))
    local element = options.merge(place, { sequence = sequence, keys = keys, visited = visited })
    local view = precision.view(run, one_row)
    local parts = sequence and view.inputs and view.splits ~= 1 and view.splits or nil
    for part = 0, (parts or 1) - 1 do
        local range = parts and tiles_of_part(run, assert(sequence), part) or seen
        range = { math.max(range[1], seen[1]), math.min(range[2], seen[2]) }
        for _, entry in ipairs(range[1] < range[2] and follow(view, element, history, range) or {}) do
            tiles[#tiles + 1], entry.part = entry, parts and part
        end
    end

    local guarded = precision.parts(run, one_row)[1]
    local promoted = guarded.reason and ", in " .. precision.labels[guarded.precision] or ""
    local how = not source and ", which has no checkpoints"
        or source ~= run and ", run again for this row"
        or ""
    return setmetatable(
        options.merge(place, {
            tiles = tiles,
            out = subject.out(run, subject.part(one_row)):get(0, 0, 0, place.channel),
            exact = stages.attend(run, one_row, {}):get(0, 0, place.channel),
            sink = sequence and run.sinks and run.sinks:get(place.head),
            precision = guarded.precision,
            source = subject.origin(source or run) .. promoted .. how,
            against = run.problem and "problem" or "dequantized inputs",
        }),
        Trace
    )
end

---@return string
function Trace:__tostring()
    local rows = {}
    for _, entry in ipairs(self.tiles) do
        local keys = entry.keys and ("%d-%d"):format(entry.keys[1], entry.keys[2] - 1) or "none"
        local place = { entry.part and ("%d, part %d"):format(entry.tile, entry.part) or entry.tile, keys }
        for _, side in ipairs { { "kernel", entry }, { "FP64", entry.exact } } do
            if side[2].out then
                rows[#rows + 1], place = { place[1], place[2], side[1] }, { "", "" }
                for _, name in ipairs(COLUMNS) do
                    table.insert(rows[#rows], ("%.6g"):format(side[2][name]))
                end
            end
        end
    end
    local sink = self.sink
        and ("After the last tile, a sink of %.6g joins the denominator.\n"):format(self.sink)
    local header = {
        "tile",
        "keys",
        "",
        "maximum m",
        "rescale",
        "denominator",
        "tile's pv",
        "partial sum",
        "out so far",
    }
    return table.concat({
        text.printable(("trace of out at %s (%s)"):format(search.describe(self), self.source)),
        #rows > 0 and text.table(rows, { header = header, align = "rrlrrrrrr", indent = "  " })
            or "  This row sees no key.",
        (sink or "") .. ("out = %.6g; FP64 of the %s = %.6g; error %.3g"):format(
            self.out,
            self.against,
            self.exact,
            self.out - self.exact
        ),
    }, "\n")
end

printable.guard(Trace)

return M
