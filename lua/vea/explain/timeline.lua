--- Where one block's time went, from its clocks.

local bench = require "vea.attention.bench"
local checkpoints = require "vea.attention.checkpoints"
local errors = require "vea.base.errors"
local files = require "vea.base.files"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local printable = require "vea.base.printable"
local views = require "vea.explain.timeline_views"

--- One warp's work on one tile, in cycles from the block's first clock.
---@class vea.Span
---@field tile integer
---@field start number
---@field finish number

---@class vea.Track
---@field role string
---@field name string
---@field spans vea.Span[]

--- A role's cycles, as means over its warps. It waits whenever it is not busy.
---@class vea.RoleTimes
---@field name string
---@field warps integer
---@field busy number
---@field waiting number
---@field tiles table<integer, { busy: number, waiting: number }> by tile; `waiting` is the time before it

---@class vea.Timeline
---@field variant string
---@field gpu? table
---@field batch integer
---@field head integer
---@field block integer
---@field tiles integer[] the range that has clocks
---@field cycles number from the first clock to the last
---@field tracks vea.Track[]
---@field roles vea.RoleTimes[]
---@field limiting string the role that is busy longest
---@field overlap? number the share of the other computing roles' work that ran beside the busiest one's
---@field hidden_loads? number the share of the loading that ran beside computation
---@field overhead? number how much slower the kernel is when it captures clocks: 0.03 is 3%
---@field is_distorted boolean whether the run captured more than clocks
local Timeline = { __name = "timeline" }
Timeline.__index = Timeline

local M = {}

local INDEX = { type = "integer", min = 0 }
local SCHEMA =
    { batch = INDEX, head = INDEX, block = INDEX, measure_overhead = { type = "boolean", default = true } }

--- The asked-for block, or else the last captured one that did any work: under a causal mask, the longest.
---@param run vea.Run
---@param settings table<string, any>
---@return integer batch, integer head, integer block, vea.Tensor clocks [tile, slot, 2]
local function choose_block(run, settings)
    local clocks, ranges = run.checkpoints.clocks, { batch = run.captured.batch, head = run.captured.head }
    ranges.block = checkpoints.clock_blocks(run, run.captured.rows)
    for axis, range in pairs(ranges) do
        local rule = { type = "integer", min = range[1], max = range[2] - 1, default = range[1] }
        options.value(settings[axis], rule, ("run:timeline: %s, to lie in the capture,"):format(axis))
    end
    local batch, head = settings.batch or ranges.batch[1], settings.head or ranges.head[1]
    local block, first = settings.block or ranges.block[2] - 1, ranges.block[1]
    clocks = clocks:select(0, batch - ranges.batch[1]):select(0, head - ranges.head[1])
    while not settings.block and block > first and clocks:select(0, block - first):max() < 0 do
        block = block - 1
    end
    return batch, head, block, clocks:select(0, block - first)
end

--- The slots that were used, with their clocks counted from the earliest.
---@param clocks vea.Tensor [tile, slot, 2]
---@param roles string[]
---@param first_tile integer
---@return vea.Track[] tracks, number cycles
local function read_tracks(clocks, roles, first_tile)
    local values, tracks, seen = clocks:totable(), {}, {}
    local origin, last = math.huge, -math.huge
    for slot, role in ipairs(roles) do
        local spans = {}
        for index, slots in ipairs(values) do
            local start, finish = unpack(slots[slot])
            if start >= 0 and finish >= start then
                spans[#spans + 1] = { tile = first_tile + index - 1, start = start, finish = finish }
                origin, last = math.min(origin, start), math.max(last, finish)
            end
        end
        seen[role] = (seen[role] or -1) + 1
        tracks[#tracks + 1] = spans[1]
            and { role = role, name = ("%s %d"):format(role, seen[role]), spans = spans }
    end
    for _, track in ipairs(tracks) do
        track.name = seen[track.role] == 0 and track.role or track.name
        for _, span in ipairs(track.spans) do
            span.start, span.finish = span.start - origin, span.finish - origin
        end
    end
    return tracks, last - origin
end

---@param tracks vea.Track[]
---@param cycles number
---@return vea.RoleTimes[]
local function time_roles(tracks, cycles)
    local roles, by_name = {}, {}
    for _, track in ipairs(tracks) do
        if not by_name[track.role] then
            by_name[track.role] = { name = track.role, warps = 0, busy = 0, tiles = {} }
            roles[#roles + 1] = by_name[track.role]
        end
        by_name[track.role].warps = by_name[track.role].warps + 1
    end
    for _, track in ipairs(tracks) do
        local role, free_since = by_name[track.role], 0
        for _, span in ipairs(track.spans) do
            local tile = role.tiles[span.tile] or { busy = 0, waiting = 0 }
            local busy = (span.finish - span.start) / role.warps
            tile.busy = tile.busy + busy
            tile.waiting = tile.waiting + math.max(span.start - free_since, 0) / role.warps
            -- A loader may have several tiles under way; such time counts once.
            role.busy = role.busy + math.max(span.finish - math.max(span.start, free_since), 0) / role.warps
            role.tiles[span.tile], free_since = tile, math.max(span.finish, free_since)
        end
        role.waiting = cycles - role.busy
    end
    return roles
end

--- Calls `visit(duration, shares)` for each stretch of time, with the busy share of each role's warps.
---@param timeline vea.Timeline
---@param visit fun(duration: number, shares: table<string, number>)
local function sweep(timeline, visit)
    local events, warps, shares, open = {}, {}, {}, {}
    for _, role in ipairs(timeline.roles) do
        warps[role.name], shares[role.name] = role.warps, 0
    end
    for _, track in ipairs(timeline.tracks) do
        for _, span in ipairs(track.spans) do
            events[#events + 1], events[#events + 2] = { span.start, 1, track }, { span.finish, -1, track }
        end
    end
    table.sort(events, function(a, b)
        return a[1] < b[1]
    end)
    local now = 0
    for _, event in ipairs(events) do
        local time, change, track = unpack(event)
        visit(time - now, shares)
        local before = open[track] or 0
        now, open[track] = time, before + change
        shares[track.role] = shares[track.role]
            + (math.min(open[track], 1) - math.min(before, 1)) / warps[track.role]
    end
end

---@param timeline vea.Timeline
local function measure_overlap(timeline)
    local beside, loading, hidden = 0, 0, 0
    sweep(timeline, function(duration, shares)
        local sum, most, load = 0, 0, 0
        for role, share in pairs(shares) do
            if role:find("^load") then
                load = load + share
            else
                sum, most = sum + share, math.max(most, share)
            end
        end
        beside, loading = beside + duration * (sum - most), loading + duration * load
        hidden = hidden + duration * load * math.min(sum, 1)
    end)
    local sum, most, busiest = 0, 0, timeline.roles[1]
    for _, role in ipairs(timeline.roles) do
        busiest = role.busy > busiest.busy and role or busiest
        if not role.name:find("^load") then
            sum, most = sum + role.busy, math.max(most, role.busy)
        end
    end
    timeline.limiting = busiest.name
    timeline.overlap = sum > most and beside / (sum - most) or nil
    timeline.hidden_loads = loading > 0 and hidden / loading or nil
end

--- Only a run that was made here can be timed again; a saved one keeps the figure that it had.
---@param run vea.Run
local function measure_overhead(run)
    if run.gpu and not run.saved and not run.clock_overhead then
        local how = { device = run.device, splits = run.splits, out_dtype = run.out_dtype }
        local plain = bench.bench(run.variant, run.inputs, how)
        local clocked =
            bench.bench(run.variant, run.inputs, options.merge(how, { capture = { names = { "clocks" } } }))
        run.clock_overhead = clocked.median_us / plain.median_us - 1
    end
end

---@param run vea.Run
---@param given? table<string, any>
---@return vea.Timeline
function M.of_run(run, given)
    local settings = options.check(given, SCHEMA, "run:timeline")
    local part = run.captured
    local batch, head, block, clocks = choose_block(run, settings)
    local tracks, cycles = read_tracks(clocks, run.geometry.clock_roles, part.tiles[1])
    if cycles <= 0 then
        errors.raise("run:timeline: block %d recorded no time in the captured tiles", block)
    elseif settings.measure_overhead then
        measure_overhead(run)
    end
    local last_tile, captured = 0, options.names(run.checkpoints)
    for _, track in ipairs(tracks) do
        last_tile = math.max(last_tile, track.spans[#track.spans].tile)
    end
    local timeline = setmetatable({
        variant = run.variant,
        gpu = run.gpu,
        batch = batch,
        head = head,
        block = block,
        tiles = { part.tiles[1], last_tile + 1 },
        cycles = cycles,
        tracks = tracks,
        roles = time_roles(tracks, cycles),
        overhead = run.clock_overhead,
        is_distorted = #captured > 1,
    }, Timeline)
    measure_overlap(timeline)
    return timeline
end

--- The timeline as a picture, with a bar for each warp and tile. Options: `title`, `width` and `height`.
---@param given? table<string, any>
---@return vea.Picture
function Timeline:picture(given)
    return views.picture(options.receiver(self, "timeline", "timeline:picture"), given)
end

--- The timeline as JSON in Chrome's trace format, which Perfetto opens.
---@return string
function Timeline:chrome_trace()
    return views.chrome_trace(options.receiver(self, "timeline", "timeline:chrome_trace"))
end

--- Writes the timeline as a picture (.png or .svg) or as a Chrome trace (.json), and returns it.
---@param path string
---@return vea.Timeline
function Timeline:save(path)
    options.receiver(self, "timeline", "timeline:save")
    local extension = paths.extension(options.value(path, { type = "string" }, "timeline:save: the path"))
    if extension == "json" then
        files.write_atomic(path, self:chrome_trace(), "trace")
    elseif extension == "png" or extension == "svg" then
        self:picture():save(path)
    else
        errors.raise("timeline:save: the path must end in .png, .svg or .json, not %s", errors.show(path))
    end
    return self
end

Timeline.__tostring = views.text
printable.guard(Timeline)

return M
