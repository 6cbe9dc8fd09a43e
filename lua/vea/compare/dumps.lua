--- Comparing another kernel's dump with a run's problem, within what rounding explains.

local agreement = require "vea.compare.agreement"
local checkpoints = require "vea.attention.checkpoints"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local fields = require "vea.attention.fields"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local search = require "vea.compare.search"
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"
local tolerances = require "vea.compare.tolerances"

--- A dump on its way through the heads.
---@class vea.Dump
---@field values table<string, vea.Tensor> by head, on the CPU
---@field run vea.Run
---@field tile_keys integer
---@field tiles integer how many its values have; 0 if none has a tile axis
---@field nats number in one of its units
---@field side integer 1 if it is the first side, and else 2
---@field outside vea.Outside

local M = {}

local CALLER = "vea.first_divergence"

--- The axes after batch and head. These values mean the same in any kernel, and are held to FP64.
local AXES = {
    logits = { "rows", "keys" },
    maxima = { "tiles", "rows" },
    partial_out = { "tiles", "rows", "channels" },
    running_lse = { "tiles", "rows" },
    out = { "rows", "channels" },
    lse = { "rows" },
}

--- These are in the units of the run's own checkpoints, and are held to those.
local IN_RUN_UNITS = { "qk", "m", "d", "ro" }

--- The size of the tiles that a dump has so many of.
---@param run vea.Run
---@param tiles integer
---@param given? integer
---@return integer
local function find_tile_keys(run, tiles, given)
    local keys = run.sizes.kv_len
    local size = given or (2 ^ math.ceil(math.log(keys / tiles, 2) - 1e-9))
    if size < 1 or math.ceil(keys / size) ~= tiles then
        local message = "%s: the dump has %d tiles, and %d keys make no such number%s"
        errors.raise(
            message,
            CALLER,
            tiles,
            keys,
            given and (" in tiles of %d"):format(given) or " in tiles of a power of two: give tile_keys"
        )
    end
    return size
end

---@param given table<string, vea.Tensor>
---@param name string
---@return vea.Tensor?
local function value_of(given, name)
    local tensor = rawget(given, name)
    if tensor ~= nil then
        tensors.layout(tensor, ("%s: %s"):format(CALLER, name))
        if not tensor.dtype:find("^[fbe]") then
            errors.raise("%s: a tolerant comparison needs floats, and %s is %s", CALLER, name, tensor.dtype)
        end
    end
    return tensor and tensor:to("cpu")
end

---@param given table<string, vea.Tensor>
---@param run vea.Run
---@return table<string, vea.Tensor> values, integer tiles
local function read_values(given, run)
    local sizes, values = run.sizes, {}
    local lengths = { rows = sizes.q_len, keys = sizes.kv_len, channels = sizes.v_dim }
    for _, name in ipairs(options.names(AXES)) do
        local tensor, shape = value_of(given, name), { sizes.batch, sizes.heads }
        if tensor then
            tensor = name == "out" and #tensor.shape == 4 and fields.by_head(tensor, run.layout) or tensor
            lengths.tiles = lengths.tiles or AXES[name][1] == "tiles" and (tensor.shape[3] or 1) or nil
            for index, axis in ipairs(AXES[name]) do
                shape[index + 2] = lengths[axis]
            end
            local found, wanted = tensors.shape_text(tensor.shape), tensors.shape_text(shape)
            if found ~= wanted then
                local message = "%s: as [batch, heads, %s], %s has shape %s, and must have %s"
                errors.raise(message, CALLER, table.concat(AXES[name], ", "), name, found, wanted)
            end
            values[name] = tensor
        end
    end
    return values, lengths.tiles or 0
end

--- Holds a value to FP64. A kernel that smooths K has its logits less an offset, so the better fit counts.
---@param dump vea.Dump
---@param name string
---@param got vea.Tensor [row, column]
---@param want vea.Tensor
---@param limits { tolerance: vea.Tensor, where: vea.Tensor?, offset: vea.Tensor? }
---@param corner table<string, integer>
local function check(dump, name, got, want, limits, corner)
    local tolerance, where = limits.tolerance, limits.where
    local smoothed = limits.offset and want - limits.offset
    if
        smoothed
        and search.differences(got, smoothed, tolerance, where)
            < search.differences(got, want, tolerance, where)
    then
        want = smoothed
    end
    dump.outside:check(name, dump.side == 1 and { got, want } or { want, got }, tolerance, corner, where)
end

--- FP64's output, lse and largest logit after each tile, and then at the end.
---@param dump vea.Dump
---@param truth table
---@param place vea.HeadRows
---@param steps integer[]
---@return table<string, vea.Tensor>
local function history_of(dump, truth, place, steps)
    local history, m =
        ffi.new("vea_history", { dump.tile_keys, steps }), --[[@as any]]
        ffi.new("vea_tensor")
    core.call(
        "vea_attend_with_stages",
        subject.new(truth, place),
        0,
        ffi.new("vea_p_rounding"),
        history,
        m
    )
    local out, shape = tensors.adopt(history.out), { steps[2] + 1, -1, 1 }
    return {
        out = out,
        lse = tensors.adopt(history.lse):reshape(shape),
        maxima = tensors.adopt(m):reshape(shape) * math.log(2),
    }
end

---@param dump vea.Dump
---@param place vea.HeadRows
---@param bits integer
local function compare_head(dump, place, bits)
    local run, own = dump.run, {}
    for name, tensor in pairs(dump.values) do
        local is_logarithm = name ~= "out" and name ~= "partial_out"
        own[name] = tensor:select(0, place.batch):select(0, place.head)
        own[name] = is_logarithm and own[name]:to("f64") * dump.nats or own[name]
    end
    local truth = run.problem and { problem = run.problem } or run
    local steps = { 0, own.logits and math.ceil(run.sizes.kv_len / dump.tile_keys) or dump.tiles }
    local request = { bits = bits, knows_qk = not run.problem, step_keys = dump.tile_keys, steps = steps }
    local allowed =
        tolerances.find(truth, truth, place, options.merge(request, { with_logits = own.logits ~= nil }))
    local exact, offset = history_of(dump, truth, place, steps), subject.lse_offset(run, place)
    local function at(more)
        return options.merge({ batch = place.batch, head = place.head, row = 0 }, more)
    end
    if own.logits then
        local function seen(tensor)
            return tensor:slice(1, 0, run.sizes.kv_len)
        end
        local tolerance = seen(allowed.logits)
        local limits = { tolerance = tolerance, where = tolerance * seen(allowed.firm), offset = offset }
        check(
            dump,
            "logits",
            own.logits,
            seen(allowed.true_logits),
            limits,
            at { key = 0, tile_keys = dump.tile_keys }
        )
    end
    local sees = pattern.tiles(run, 1, dump.tile_keys, subject.part(place)):select(0, 0):select(0, 0)
    for tile = 0, math.min(dump.tiles, sees.shape[2]) - 1 do
        for name, kind in pairs { maxima = "maxima", running_lse = "lse", partial_out = "out" } do
            local limits = {
                tolerance = allowed[kind]:select(0, tile),
                where = sees:slice(1, tile, tile + 1),
                offset = kind ~= "out" and offset or nil,
            }
            local keys = math.min((tile + 1) * dump.tile_keys, run.sizes.kv_len)
            if own[name] then
                local got = own[name]:select(0, tile):reshape { run.sizes.q_len, -1 }
                check(
                    dump,
                    name,
                    got,
                    exact[kind]:select(0, tile),
                    limits,
                    at { tile = tile, keys = keys, column = kind == "out" and 0 or nil }
                )
            end
        end
    end
    for _, name in ipairs { "out", "lse" } do
        if own[name] then
            local got, limits =
                own[name]:reshape { run.sizes.q_len, -1 }, { tolerance = allowed[name]:select(0, steps[2]) }
            check(
                dump,
                name,
                got,
                exact[name]:select(0, steps[2]),
                limits,
                at { column = name == "out" and 0 or nil }
            )
        end
    end
end

--- The run, with the dump's checkpoints in place of its own; nil if they have none that can be compared.
---@param given table<string, vea.Tensor>
---@param run vea.Run
---@param tile_keys? integer
---@return vea.Run?
local function as_run(given, run, tile_keys)
    local shared = {}
    for _, name in ipairs(IN_RUN_UNITS) do
        shared[name] = run.inputs and checkpoints.find(run, name) and value_of(given, name) or nil
    end
    local any = shared.qk or shared.m
    if not any then
        return nil
    end
    local is_alike = not tile_keys and any.shape[3] == checkpoints.whole(run).tiles[2]
    local size = is_alike and run.geometry.tile_keys or find_tile_keys(run, any.shape[3] or 1, tile_keys)
    shared.d = shared.d
            and #shared.d.shape == 4
            and shared.d:reshape(options.merge(shared.d.shape, { [5] = 1 }))
        or shared.d
    local geometry =
        options.merge(run.geometry, { tile_keys = size, d_parts = shared.d and shared.d.shape[5] })
    local other = options.merge(run, { checkpoints = shared, geometry = geometry }) --[[@as vea.Run]]
    other.captured = checkpoints.whole(other)
    for name, tensor in pairs(shared) do
        local found, wanted =
            tensors.shape_text(tensor.shape),
            tensors.shape_text(select(2, checkpoints.form(other, name, other.captured)))
        if found ~= wanted then
            errors.raise("%s: %s has shape %s, and must have %s", CALLER, name, found, wanted)
        end
    end
    if size ~= run.geometry.tile_keys and (shared.qk or not (shared.d and shared.ro)) then
        local message =
            "%s: with tiles of another size than the run's, give logits for qk, and maxima for m alone"
        errors.raise(message, CALLER)
    end
    shared.qk = shared.qk and shared.qk:to("f32")
    return other
end

--- Names the checkpoints of a dump that have no tolerance, or nothing in the run to be held to.
---@param given table<string, vea.Tensor>
---@param other? vea.Run as from `as_run`
local function note_left_out(given, other)
    local shared, names = other and other.checkpoints or {}, {}
    local has_sums = shared.m and shared.d and shared.ro
    for _, name in ipairs(checkpoints.values) do
        local is_compared = AXES[name] or shared[name] and (has_sums or name == "qk" or name == "m")
        names[#names + 1] = rawget(given, name) and not is_compared and name or nil
    end
    if names[1] then
        errors.notice("%s: a tolerant comparison leaves out the dump's %s", CALLER, table.concat(names, ", "))
    end
end

--- Holds all that a dump has to its tolerance.
---@param given table<string, vea.Tensor>
---@param run vea.Run
---@param side integer 1 if the dump is the first side, and else 2
---@param settings { bits: integer, tile_keys: integer?, units: string? }
---@param outside vea.Outside
function M.compare(given, run, side, settings, outside)
    local values, tiles = read_values(given, run)
    local other = as_run(given, run, settings.tile_keys)
    if not (next(values) or other) then
        local names = table.concat(options.names(AXES), ", ")
        errors.raise(
            "%s: the dump has nothing to compare: none of %s, nor a qk or m that the run captured",
            CALLER,
            names
        )
    elseif other then
        agreement.compare(side == 1 and other or run, side == 1 and run or other, settings.bits, outside)
    end
    note_left_out(given, other)
    local dump = {
        values = values,
        run = run,
        tiles = tiles,
        tile_keys = tiles > 0 and find_tile_keys(run, tiles, settings.tile_keys)
            or settings.tile_keys
            or subject.usual_tile_keys,
        nats = settings.units == "log2" and math.log(2) or 1,
        side = side,
        outside = outside,
    }
    local whole = checkpoints.whole(run)
    for batch, head in subject.heads(whole) do
        if next(values) then
            compare_head(dump, { batch = batch, head = head, rows = whole.rows }, settings.bits)
        end
    end
end

return M
