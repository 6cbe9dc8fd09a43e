--- Heat maps of tensors.

local statistics = require "vea.pictures.statistics"
local colors = require "vea.pictures.colors"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local figure = require "vea.pictures.figure"
local labels = require "vea.pictures.labels"
local options = require "vea.base.options"
local pictures = require "vea.pictures.picture"
local scales = require "vea.pictures.scales"
local tensors = require "vea.tensors.tensor"
local text_figure = require "vea.pictures.text_figure"

local M = {}

local SCHEMA = options.merge(pictures.schema, statistics.schema, {
    log = { type = "boolean", default = false },
    row_names = { type = "table" },
})
local SHADES = { "·", "░", "▒", "▓", "█" }
local TERMINAL_ROWS = 20
local MOST_RINGS = 40
local LOG_DECADES = 8

---@class vea.HeatMap
---@field stats vea.ValueStatistics
---@field rows integer
---@field columns integer
---@field axes vea.Axes
---@field scale vea.Scale of the colours
---@field ramp integer[]
---@field center number the least remarkable value
---@field log boolean

---@param stats vea.ValueStatistics
---@param settings table<string, any>
---@return vea.Scale scale
---@return integer[] ramp
---@return number center
local function choose_colors(stats, settings)
    local low, high = unpack(settings.range or { stats.low, stats.high })
    local largest = math.max(-low, high)
    if settings.log then
        largest = largest > 0 and largest or 1
        local least = math.min(math.max(stats.least_size, largest / 10 ^ LOG_DECADES), largest)
        least = settings.range
                and options.value(low, { type = "number", above = 0 }, "vea.heatmap: a log range")
            or least
        return scales.log(least, largest), colors.ramps.sequential, 0
    elseif low < 0 and high > 0 then
        return scales.linear(settings.range and low or -largest, settings.range and high or largest),
            colors.ramps.diverging,
            0
    end
    local center = math.min(math.max(0, stats.low), stats.high)
    return scales.linear(low, largest == 0 and 1 or high), colors.ramps.sequential, center
end

--- Where a finite value lies on the ramp, from 0 to 1.
---@param map vea.HeatMap
---@param value number
---@return number
local function shade(map, value)
    return math.min(math.max(map.scale.fraction(map.log and math.abs(value) or value), 0), 1)
end

---@param map vea.HeatMap
---@param value number
---@return integer
local function color_of(map, value)
    local mark = colors.mark_of(value)
    return mark and mark.color or colors.along(map.ramp, shade(map, value))
end

--- The tensor shrunk to at most the given size, and a note that says so.
---@param map vea.HeatMap
---@param most_rows number
---@param most_columns number
---@return { values: ffi.cdata*, rows: integer, columns: integer, note: string? }
local function shrink(map, most_rows, most_columns)
    local rows = math.min(map.rows, math.floor(most_rows))
    local columns = math.min(map.columns, math.floor(most_columns))
    local values = ffi.new("double[?]", rows * columns)
    core.call("vea_picture_cells", tensors.struct(map.stats.tensor), map.center, rows, columns, values)
    local down, across = math.ceil(map.rows / rows), math.ceil(map.columns / columns)
    local note = down * across > 1 and ("a cell is the most extreme of up to %d × %d"):format(down, across)
    return { values = values, rows = rows, columns = columns, note = note or nil }
end

---@param drawing vea.Drawing
---@param map vea.HeatMap
---@param plot vea.Plot
local function draw_color_scale(drawing, map, plot)
    local bar, steps = { x = plot.x + plot.width + 14, y = plot.y, width = 14, height = plot.height }, {}
    for step = 1, 128 do
        steps[step] = colors.along(map.ramp, 1 - (step - 0.5) / 128)
    end
    drawing:grid(bar, 1, steps)
    drawing:outline(bar, colors.faint)
    for _, tick in ipairs(map.scale.ticks(math.floor(bar.height / 36))) do
        local x, y = bar.x + bar.width, bar.y + (1 - map.scale.fraction(tick.value)) * bar.height
        drawing:line({ x, y, x + 4, y }, colors.faint)
        drawing:text(x + 7, y, tick.label, { color = colors.faint })
    end
end

---@param map vea.HeatMap
---@param width integer
---@param height integer
---@return vea.Drawing
local function draw(map, width, height)
    local drawing, box = figure.new(width, height, map.stats.title)
    box.width = box.width - 76
    local plot = figure.axes(drawing, box, map.axes)
    local cells, painted, marked = shrink(map, plot.height, plot.width), {}, {}
    for index = 0, cells.rows * cells.columns - 1 do
        painted[index + 1] = color_of(map, cells.values[index])
        marked[#marked + 1] = colors.mark_of(cells.values[index]) and index or nil
    end
    drawing:grid(plot, cells.columns, painted)
    drawing:outline(plot, colors.faint)
    local cell_width, cell_height = plot.width / cells.columns, plot.height / cells.rows
    local easily_missed = #marked <= MOST_RINGS and math.min(cell_width, cell_height) < 8
    for _, index in ipairs(easily_missed and marked or {}) do
        local x = plot.x + index % cells.columns * cell_width
        local y = plot.y + math.floor(index / cells.columns) * cell_height
        local ring = { x = x - 4, y = y - 4, width = cell_width + 8, height = cell_height + 8 }
        drawing:outline(ring, painted[index + 1], 1.5)
    end
    draw_color_scale(drawing, map, plot)
    local legend = { unpack(map.stats.marks) }
    legend[#legend + 1] = cells.note and { name = cells.note, color = colors.paper }
    figure.legend(drawing, legend)
    return drawing
end

--- One character for two cells above each other, or without colour for one.
---@param map vea.HeatMap
---@param upper number
---@param lower number?
---@return string
local function character(map, upper, lower)
    local mark = colors.mark_of(upper)
    if not lower then
        return mark and mark.letter or SHADES[text_figure.cell(shade(map, upper), #SHADES)]
    end
    mark = colors.mark_of(math.max(upper, lower)) or mark or colors.mark_of(lower)
    mark = (upper ~= upper or lower ~= lower) and colors.nonfinite[1] or mark
    return mark and colors.paint(mark.letter, 0, mark.color)
        or colors.paint("▀", color_of(map, upper), color_of(map, lower))
end

---@param map vea.HeatMap
---@param width integer
---@param color boolean
---@return string
local function write(map, width, color)
    local stacked = color and map.rows > TERMINAL_ROWS and 2 or 1
    local most_rows = stacked == 2 and math.min(map.rows - map.rows % 2, 2 * TERMINAL_ROWS) or TERMINAL_ROWS
    local room = width - text_figure.GUTTER - 3
    local cells, rows = shrink(map, most_rows, room), {}
    local repeats = math.min(math.floor(room / cells.columns), 6)
    for row = 0, cells.rows - 1, stacked do
        local line = {}
        for index = row * cells.columns, (row + 1) * cells.columns - 1 do
            local lower = color and cells.values[index + (stacked - 1) * cells.columns] or nil
            line[#line + 1] = character(map, cells.values[index], lower):rep(repeats)
        end
        rows[#rows + 1] = table.concat(line)
    end

    local bar = {}
    for step = 1, color and 20 or #SHADES do
        bar[step] = color and colors.paint("█", colors.along(map.ramp, (step - 0.5) / 20)) or SHADES[step]
    end
    local ends = { labels.number(map.scale.low), labels.number(map.scale.high) }
    local legend =
        { table.concat(ends, " " .. table.concat(bar) .. " ") .. (map.log and " (log of size)" or "") }
    for _, mark in ipairs(map.stats.marks) do
        legend[#legend + 1] = (color and colors.paint(mark.letter, 0, mark.color) or mark.letter)
            .. " "
            .. mark.name
    end
    legend[#legend + 1] = cells.note
    local lines = text_figure.frame(rows, cells.columns * repeats, map.axes)
    return table.concat(lines, "\n") .. "\n" .. text_figure.legend(legend, room)
end

--- A heat map of a tensor, with its last dimension across and all others down. Print it, or `:save` it.
--- Where it must shrink, a cell shows its most extreme element; NaN and infinities are marked.
--- Options: `minus` (a tensor to subtract first), `log` (colour by the logarithm of the magnitude), `range`
--- (`{low, high}` of the colour scale), `row_names`, `title`, `x_label`, `y_label`, `width` and `height`.
--- NaN is magenta (N in a terminal), +inf green (+) and -inf grey (-). `log` spans at most 8 decades.
---@param tensor vea.Tensor
---@param given? table
---@return vea.Picture
function M.heatmap(tensor, given)
    local settings = options.check(given, SCHEMA, "vea.heatmap")
    local stats = statistics.of(tensor, settings, "vea.heatmap")
    local shape = tensor.shape
    local columns = stats.tensor.shape[#stats.tensor.shape]
    if #shape == 2 and shape[2] == 1 then -- a column stays one
        stats.tensor, columns = stats.tensor:reshape(shape), 1
    end
    local rows = stats.tensor:numel() / columns
    local names = settings.row_names
    if names and #names ~= rows then
        errors.raise("vea.heatmap: row_names has %d names, for %d rows", #names, rows)
    end
    local map = { stats = stats, rows = rows, columns = columns, log = settings.log }
    map.scale, map.ramp, map.center = choose_colors(stats, settings)
    map.axes = {
        x = scales.indices(columns),
        y = scales.reversed(names and scales.categories(names) or scales.indices(rows)),
        x_label = settings.x_label or "column",
        y_label = settings.y_label or not names and "row" or nil,
    }
    return pictures.new(stats.title, function()
        return draw(map, settings.width, settings.height)
    end, function(width, color)
        return write(map, width, color)
    end)
end

return M
