--- Comparing runs of different arithmetic, on what they have in common and within what rounding explains.

local checkpoints = require "vea.attention.checkpoints"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local logits = require "vea.attention.logits"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local precision = require "vea.attention.precision"
local search = require "vea.compare.search"
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"
local tolerances = require "vea.compare.tolerances"
local visits = require "vea.attention.visits"

--- Some rows of one head of the two runs. A step is the fewest keys that make whole tiles for both.
---@class vea.HeadPair: vea.HeadRows
---@field runs vea.Run[]
---@field step_keys integer
---@field steps integer[]
---@field tolerances vea.Tolerances
---@field outside vea.Outside

local M = {}

local PARTIAL = { "m", "d", "ro" }
local MOST_STEP_KEYS = 2 ^ 16

---@param a integer[]
---@param b integer[]
---@return integer[]
local function intersect(a, b)
    return { math.max(a[1], b[1]), math.min(a[2], b[2]) }
end

---@param tensor vea.Tensor
---@param dim integer
---@param range integer[]
---@param origin integer
---@return vea.Tensor
local function within(tensor, dim, range, origin)
    return tensor:slice(dim, range[1] - origin, range[2] - origin)
end

--- The keys for which both runs captured all of these checkpoints in the pair's rows; nil if there are none.
---@param pair vea.HeadPair
---@param names string[]
---@return integer[]?
local function captured_by_both(pair, names)
    local keys, wanted = { 0, pair.runs[1].sizes.kv_len }, subject.part(pair)
    for _, run in ipairs(pair.runs) do
        for _, name in ipairs(names) do
            if not checkpoints.find(run, name) then
                return nil
            end
        end
        for axis, range in pairs(wanted) do
            if range[1] < run.captured[axis][1] or range[2] > run.captured[axis][2] then
                return nil
            end
        end
        local tiles, size = run.captured.tiles, run.geometry.tile_keys
        keys = intersect(keys, { tiles[1] * size, tiles[2] * size })
    end
    return keys[1] < keys[2] and keys or nil
end

--- Which of its captured tiles a run visits, [row, tile].
---@param run vea.Run
---@param place vea.HeadRows
---@return vea.Tensor
local function visited_by(run, place)
    local part = options.merge(subject.part(place), { tiles = run.captured.tiles })
    return visits.tiles(run, part):select(0, 0):select(0, 0)
end

---@param pair vea.HeadPair
---@param keys integer[]
local function compare_logits(pair, keys)
    local function of_steps(tensor)
        return within(tensor, 1, keys, pair.steps[1] * pair.step_keys)
    end
    local sides, where = {}, of_steps(pair.tolerances.firm)
    for index, run in ipairs(pair.runs) do
        local by_row = within(
            logits.of_head(run, pair.batch, pair.head):transpose(0, 1),
            0,
            pair.rows,
            run.captured.rows[1]
        )
        local function of_keys(tensor)
            local flat = tensor:reshape { by_row.shape[1], -1 }
            return within(flat, 1, keys, run.captured.tiles[1] * run.geometry.tile_keys)
        end
        sides[index] = of_keys(by_row):to("f64") + (subject.lse_offset(run, pair) or 0)
        where = where
            * of_keys(visited_by(run, pair):reshape({ by_row.shape[1], -1, 1 }):expand(by_row.shape))
    end
    local corner = { batch = pair.batch, head = pair.head, row = pair.rows[1], key = keys[1] }
    corner.tile_keys = pair.runs[1].geometry.tile_keys
    pair.outside:check("logits", sides, of_steps(pair.tolerances.logits), corner, where)
end

--- A checkpoint of some rows in one tile, [row, column].
---@param run vea.Run
---@param name string
---@param place vea.HeadRows
---@param tile integer
---@return vea.Tensor
local function in_tile(run, name, place, tile)
    local part = run.captured
    local tensor =
        run.checkpoints[name]:select(0, place.batch - part.batch[1]):select(0, place.head - part.head[1])
    tensor = within(tensor:select(0, tile - part.tiles[1]), 0, place.rows, part.rows[1])
    return tensor:to("cpu"):to("f64"):reshape { place.rows[2] - place.rows[1], -1 }
end

--- A run's normalised output and lse after each tile that ends a step for some of a sequence's rows, with
--- `where` marking those rows.
---@param run vea.Run
---@param place vea.HeadRows|{ index: integer }
---@param tiles integer[] of the step
---@param visited vea.Tensor
---@return { tile: integer, where: vea.Tensor, out: vea.Tensor, lse: vea.Tensor }[]
local function partial_results(run, place, tiles, visited)
    run = precision.view(run, place)
    local results, first = {}, run.captured.tiles[1]
    ---@type any 1, and then a tensor that marks the rows with no result yet
    local open = 1
    for tile = tiles[2] <= run.captured.tiles[2] and tiles[2] - 1 or -1, math.max(tiles[1], first), -1 do
        local where = visited:slice(1, tile - first, tile - first + 1):gt(0) * open
        if where:max() > 0 then
            local total = in_tile(run, "d", place, tile):sum(1, { keep = true })
            local out = in_tile(run, "ro", place, tile)
                / total
                * (subject.v_factors(run, "v_scale", place, place.head) or 1)
            local lse = total:log() + in_tile(run, "m", place, tile) * math.log(2)
            results[#results + 1] = {
                tile = tile,
                where = where,
                out = out + (subject.v_factors(run, "v_mean", place, place.head) or 0),
                lse = lse + (subject.lse_offset(run, place) or 0),
            }
        end
        open = open - where
    end
    return results
end

---@param pair vea.HeadPair
---@param sequence { index: integer, rows: integer[], keys: integer[] }
local function compare_partial_results(pair, sequence)
    local place = { batch = pair.batch, head = pair.head, index = sequence.index }
    local key_count, visited = sequence.keys[2] - sequence.keys[1], {}
    place.rows = intersect(sequence.rows, pair.rows)
    for index, run in ipairs(pair.runs) do
        visited[index] = visited_by(run, place)
    end
    for step = pair.steps[1], math.min(pair.steps[2], math.ceil(key_count / pair.step_keys)) - 1 do
        local keys, results = math.min((step + 1) * pair.step_keys, key_count), {}
        for index, run in ipairs(pair.runs) do
            local size = run.geometry.tile_keys
            results[index] = partial_results(
                run,
                place,
                { step * pair.step_keys / size, math.ceil(keys / size) },
                visited[index]
            )
        end
        local function tolerance(name)
            return within(pair.tolerances[name]:select(0, step - pair.steps[1]), 0, place.rows, pair.rows[1])
        end
        for _, mine in ipairs(results[1]) do
            for _, theirs in ipairs(results[2]) do
                local corner = {
                    batch = pair.batch,
                    head = pair.head,
                    row = place.rows[1],
                    tile = mine.tile,
                    keys = keys,
                }
                local where = mine.where * theirs.where * tolerance("lse")
                pair.outside:check("running_lse", { mine.lse, theirs.lse }, tolerance("lse"), corner, where)
                corner.column = 0
                pair.outside:check("partial_out", { mine.out, theirs.out }, tolerance("out"), corner, where)
            end
        end
    end
end

--- Of runs that choose `m` by one rule, on the same tiles.
---@param pair vea.HeadPair
local function compare_maxima(pair)
    local a, b = unpack(pair.runs)
    local visited = visited_by(a, pair)
    for tile = pair.steps[1], pair.steps[2] - 1 do
        local step, column = tile - pair.steps[1], tile - a.captured.tiles[1]
        local where = visited:slice(1, column, column + 1) * pair.tolerances.lse:select(0, step)
        local tolerance = (pair.tolerances.maxima + pair.tolerances.lse):select(0, step) / math.log(2)
        local keys = math.min((tile + 1) * pair.step_keys, a.sizes.kv_len)
        local corner = { batch = pair.batch, head = pair.head, row = pair.rows[1], tile = tile, keys = keys }
        pair.outside:check(
            "m",
            { in_tile(a, "m", pair, tile), in_tile(b, "m", pair, tile) },
            tolerance,
            corner,
            where
        )
    end
end

---@param pair vea.HeadPair
local function compare_results(pair)
    local outs, lses, last = {}, {}, pair.steps[2] - pair.steps[1]
    for index, run in ipairs(pair.runs) do
        local computed = run.computed
        local lse = run.lse
            and run.lse:select(0, pair.batch - computed.batch[1]):select(0, pair.head - computed.head[1])
        outs[index] = subject.out(run, subject.part(pair)):select(0, 0):select(0, 0)
        lses[index] = lse and within(lse, 0, pair.rows, computed.rows[1]):reshape { -1, 1 }
    end
    local corner = { batch = pair.batch, head = pair.head, row = pair.rows[1] }
    if lses[1] and lses[2] then
        pair.outside:check("lse", lses, pair.tolerances.lse:select(0, last), corner)
    end
    corner.column = 0
    pair.outside:check("out", outs, pair.tolerances.out:select(0, last), corner)
end

--- Whether the runs quantized the same floats without clipping, so that their Q and K may rightly differ.
---@param a vea.Run
---@param b vea.Run
---@return boolean
local function share_a_problem(a, b)
    for _, run in ipairs { a, b } do
        local settings = run.options or {}
        local clips = math.min(settings.q_clip or 1, settings.k_clip or 1) < 1
        if not run.problem or run.inputs and (clips or not run.options) then
            return false
        end
    end
    for _, name in ipairs(a.problem == b.problem and {} or { "q", "k" }) do
        local mine, theirs = a.problem[name], b.problem[name]
        local alike = tensors.shape_text(mine.shape) == tensors.shape_text(theirs.shape)
        if not alike or search.differences(mine, theirs, create.zeros({ 1 }):expand(mine.shape)) > 0 then
            return false
        end
    end
    return a.scale == b.scale
end

---@param pair vea.HeadPair
---@param other vea.Run whose Q and K are allowed for, beside the first run's
---@param bits integer
local function compare_head(pair, other, bits)
    local a, b = precision.view(pair.runs[1], pair), precision.view(pair.runs[2], pair)
    -- The parts of a split each start from nothing.
    local is_whole = (a.splits or 1) == 1 and (b.splits or 1) == 1 and pair.step_keys < MOST_STEP_KEYS
    local of_logits, of_partials =
        captured_by_both(pair, { "qk" }), is_whole and captured_by_both(pair, PARTIAL)
    local has_one_rule = a.arithmetic and a.arithmetic == b.arithmetic
    local of_maxima = has_one_rule
        and a.geometry.tile_keys == b.geometry.tile_keys
        and is_whole
        and captured_by_both(pair, { "m" })
    local keys = of_logits or of_partials or of_maxima
    pair.steps = keys and { math.floor(keys[1] / pair.step_keys), math.ceil(keys[2] / pair.step_keys) }
        or { 0, 0 }
    pair.tolerances = tolerances.find(a, precision.view(other, pair), pair, {
        bits = bits,
        knows_qk = a.inputs ~= nil and b.inputs ~= nil,
        step_keys = pair.step_keys,
        steps = pair.steps,
        with_logits = of_logits ~= nil,
    })
    if of_logits then
        compare_logits(pair, of_logits)
    end
    if of_maxima then
        compare_maxima(pair)
    end
    for _, sequence in ipairs(of_partials and pattern.sequences(a, pair.batch, pair.rows) or {}) do
        compare_partial_results(pair, sequence)
    end
    compare_results(pair)
end

--- The rows, cut where a capture starts or ends: only captured rows need a tolerance at each step.
---@param a vea.Run
---@param b vea.Run
---@param rows integer[]
---@return integer[][]
local function row_ranges(a, b, rows)
    local captured = intersect(rows, intersect(a.captured.rows, b.captured.rows))
    if captured[1] >= captured[2] then
        return { rows }
    end
    local ranges = { captured }
    ranges[#ranges + 1] = rows[1] < captured[1] and { rows[1], captured[1] } or nil
    ranges[#ranges + 1] = captured[2] < rows[2] and { captured[2], rows[2] } or nil
    return ranges
end

---@param a vea.Run
---@param b vea.Run
---@return table<string, integer[]>
local function computed_by_both(a, b)
    local part = {}
    for _, axis in ipairs { "batch", "head", "rows" } do
        part[axis] = intersect(a.computed[axis], b.computed[axis])
        if part[axis][1] >= part[axis][2] then
            errors.raise(
                "vea.first_divergence: the runs have nothing in common to compare: their %s differ",
                axis
            )
        end
    end
    local field = pattern.difference(a, b, { causal = true, cu_seqlens_q = true, cu_seqlens_k = true })
    for batch = part.batch[1], field and -1 or part.batch[2] - 1 do
        for name, size in pairs { kv_lens = "kv_len", q_lens = "q_len" } do
            local function length(run)
                return run[name] and run[name]:get(batch) or run.sizes[size]
            end
            field = length(a) ~= length(b) and name or field
        end
    end
    if field then
        errors.raise(
            "vea.first_divergence: the runs have different arithmetic, and also different masks (%s)",
            field
        )
    end
    return part
end

--- The fewest keys that make whole tiles for both runs, or else the most that a step may have.
---@param a vea.Run
---@param b vea.Run
---@return integer
local function common_step(a, b)
    local own, other = subject.tile_keys(a), subject.tile_keys(b)
    local step = own
    while step % other ~= 0 and step < MOST_STEP_KEYS do
        step = step + own
    end
    return math.min(step, MOST_STEP_KEYS)
end

--- Holds all that both runs have to its tolerance.
---@param a vea.Run
---@param b vea.Run
---@param bits integer the precision of the coarser
---@param outside vea.Outside
function M.compare(a, b, bits, outside)
    local part, other = computed_by_both(a, b), share_a_problem(a, b) and b or a
    local pair = { runs = { a, b }, step_keys = common_step(a, b), outside = outside } ---@type any
    for batch, head in subject.heads(part) do
        for _, rows in ipairs(row_ranges(a, b, part.rows)) do
            for _, of_a in ipairs(precision.parts(a, { batch = batch, head = head, rows = rows })) do
                for _, of_both in ipairs(precision.parts(b, of_a)) do
                    pair.batch, pair.head, pair.rows = batch, head, of_both.rows
                    compare_head(pair, other, bits)
                end
            end
        end
    end
end

return M
