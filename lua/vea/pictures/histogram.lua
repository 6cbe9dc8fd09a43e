--- Histograms of tensors.

local statistics = require "vea.pictures.statistics"
local colors = require "vea.pictures.colors"
local core = require "vea.base.core"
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
    bins = { type = "integer", min = 1, max = 10000, default = 64 },
    log = { type = "boolean", default = false },
})
local EIGHTHS = { [0] = " ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" }
local TERMINAL_ROWS = 12

---@class vea.Histogram
---@field counts integer[]
---@field axes vea.Axes
---@field summary string

---@param stats vea.ValueStatistics
---@param settings table<string, any>
---@param bins integer
---@return vea.Histogram
local function count(stats, settings, bins)
    local low, high = unpack(settings.range or { stats.low, stats.high })
    if not settings.range and stats.tensor.dtype:find("^[iu]") then
        -- Each bin gets as many integers as the next, or the histogram would look like a comb.
        local integers = math.ceil((high - low + 1) / bins)
        bins = math.ceil((high - low + 1) / integers)
        low, high = low - 0.5, low - 0.5 + bins * integers
    end
    local x, tallies = scales.linear(low, high), ffi.new("double[?]", bins)
    core.call("vea_picture_bins", tensors.struct(stats.tensor), x.low, x.high, bins, tallies)
    local counts, most, outside = {}, 1, stats.finite
    for bin = 1, bins do
        counts[bin] = tallies[bin - 1]
        most, outside = math.max(most, counts[bin]), outside - counts[bin]
    end
    local summary = stats.finite == 0 and "no finite value"
        or ("%d values from %s to %s"):format(
            stats.finite,
            labels.number(stats.low),
            labels.number(stats.high)
        )
    return {
        counts = counts,
        summary = summary .. (outside > 0 and (", %d outside the range"):format(outside) or ""),
        axes = {
            x = x,
            y = settings.log and scales.log(0.5, most * 1.05) or scales.linear(0, most * 1.05, true),
            x_label = settings.x_label or "value",
            y_label = settings.y_label or "count",
            grid = true,
        },
    }
end

---@param stats vea.ValueStatistics
---@param histogram vea.Histogram
---@param width integer
---@param height integer
---@return vea.Drawing
local function draw(stats, histogram, width, height)
    local drawing, box = figure.new(width, height, stats.title)
    local plot = figure.axes(drawing, box, histogram.axes)
    local pitch = plot.width / #histogram.counts
    for bin, tally in ipairs(histogram.counts) do
        if tally > 0 then
            local tall = math.max(histogram.axes.y.fraction(tally) * plot.height, 1.5) -- a lone outlier shows
            local bar = { x = plot.x + (bin - 1) * pitch, y = plot.y + plot.height - tall, height = tall }
            bar.width = pitch > 4 and pitch - 1 or pitch
            drawing:rectangle(bar, colors.series(1), ("%d"):format(tally))
        end
    end
    figure.legend(drawing, { { name = histogram.summary, color = colors.series(1) }, unpack(stats.marks) })
    return drawing
end

---@param stats vea.ValueStatistics
---@param histogram vea.Histogram
---@param room integer
---@param color boolean
---@return string
local function write(stats, histogram, room, color)
    local rows, repeats = {}, math.min(math.floor(room / #histogram.counts), 8)
    for row = 1, TERMINAL_ROWS do
        local line = {}
        for bin, tally in ipairs(histogram.counts) do
            local eighths = tally > 0 and math.ceil(histogram.axes.y.fraction(tally) * TERMINAL_ROWS * 8) or 0
            line[bin] = EIGHTHS[math.min(math.max(eighths - (TERMINAL_ROWS - row) * 8, 0), 8)]:rep(repeats)
        end
        rows[row] = color and colors.paint(table.concat(line), colors.series(1)) or table.concat(line)
    end
    local legend = { histogram.summary }
    for _, mark in ipairs(stats.marks) do
        legend[#legend + 1] = color and colors.paint(mark.name, mark.color) or mark.name
    end
    local lines = text_figure.frame(rows, #histogram.counts * repeats, histogram.axes)
    return table.concat(lines, "\n") .. "\n" .. text_figure.legend(legend, room)
end

--- A histogram of a tensor's values, with NaN and infinities counted apart. Print it, or `:save` it.
--- Options: `minus` (a tensor to subtract first), `bins` (64), `log` (a logarithmic count, which shows
--- outliers), `range` (`{low, high}`), `title`, `x_label`, `y_label`, `width` and `height`.
---@param tensor vea.Tensor
---@param given? table
---@return vea.Picture
function M.histogram(tensor, given)
    local settings = options.check(given, SCHEMA, "vea.histogram")
    local stats = statistics.of(tensor, settings, "vea.histogram")
    return pictures.new(stats.title, function()
        return draw(stats, count(stats, settings, settings.bins), settings.width, settings.height)
    end, function(width, color)
        local room = width - text_figure.GUTTER - 3
        return write(stats, count(stats, settings, math.min(settings.bins, room)), room, color)
    end)
end

return M
