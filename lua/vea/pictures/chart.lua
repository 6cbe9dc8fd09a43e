--- Line charts: checks the data, and places its points. chart_drawing and chart_text show them.

local errors = require "vea.base.errors"
local labels = require "vea.pictures.labels"
local options = require "vea.base.options"
local pictures = require "vea.pictures.picture"
local scales = require "vea.pictures.scales"

---@class vea.ChartPoint
---@field x number a fraction of the way across
---@field y number a fraction of the way up
---@field off? "nonfinite"|"nonpositive" why it stands at the edge, outside its line
---@field tip string

---@class vea.ChartPanel
---@field title? string
---@field axes vea.Axes
---@field lines { style: integer, points: vea.ChartPoint[] }[]
---@field limit? number a fraction of the way up

---@class vea.Chart
---@field panels vea.ChartPanel[]
---@field names string[] of the lines, by style
---@field off table<string, boolean> the kinds of point that stand at an edge
---@field limit? string

local M = {}

local PANEL = {
    series = { type = "table" },
    title = { type = "string" },
    x_label = { type = "string" },
    y_label = { type = "string" },
    log_x = { type = "boolean" },
}
local SERIES = {
    name = { type = "string" },
    x = { type = "table|tensor" },
    y = { type = "table|tensor", required = true },
}
local MOST_PANELS = 64
local MOST_TICKED = 10

--- The options that shape a chart, whatever its data.
M.schema = options.merge(
    pictures.schema,
    { log_x = PANEL.log_x, log_y = { type = "boolean" }, limit = { type = "number" } }
)

---@param values table|vea.Tensor
---@return any[]
local function as_array(values)
    return values.totable and values:reshape({ values:numel() }):totable() or values
end

---@param given any
---@return { name: string?, x: any[], y: number[] }
local function read_series(given)
    local series = options.check(given, SERIES, "vea.chart: a series")
    local x, y = options.merge(as_array(series.x or {})), as_array(series.y)
    if series.x and #x ~= #y then
        errors.raise("vea.chart: a series has %d values of x and %d of y", #x, #y)
    end
    for index = 1, #y do
        x[index] =
            options.value(x[index], { type = "number|string|boolean", default = index - 1 }, "vea.chart: x")
        if type(y[index]) ~= "number" then
            errors.raise("vea.chart: y must hold numbers, not %s", errors.show(y[index]))
        end
    end
    return { name = series.name, x = x, y = y }
end

--- A scale over the values that it can show.
---@param values any[]
---@param log boolean?
---@param tick_each? boolean put the ticks at the values, if they are few
---@return vea.Scale scale
---@return table<any, integer>? places of the values, if they are names
local function fit_scale(values, log, tick_each)
    local low, high, whole, numeric, distinct, seen = math.huge, -math.huge, true, true, {}, {}
    for _, value in ipairs(values) do
        if value == value and not seen[value] then
            distinct[#distinct + 1], seen[value] = value, #distinct
        end
        numeric = numeric and type(value) == "number"
        if numeric and math.abs(value) < math.huge and (value > 0 or not log) then
            low, high, whole = math.min(low, value), math.max(high, value), whole and value % 1 == 0
        end
    end
    if not numeric then
        return scales.categories(distinct), seen
    elseif low > high then
        low, high = 1, 1
    end
    local scale = scales.padded(log and scales.log(low, high) or scales.linear(low, high, whole))
    return tick_each and #distinct <= MOST_TICKED and scales.ticked_at(scale, distinct) or scale
end

---@param series { name: string?, x: any[], y: number[] }
---@param panel table<string, any>
---@param axes vea.Axes
---@return vea.ChartPoint[]
local function place(series, panel, axes)
    local points = {}
    for index, y in ipairs(series.y) do
        local x = series.x[index]
        if panel.log_x and type(x) == "number" and x <= 0 then
            errors.raise("vea.chart: log_x needs every x above 0, not %s", x)
        end
        local tip = ("%s%s: %s"):format(series.name and series.name .. " at " or "", x, labels.number(y))
        local point = { x = axes.x.fraction(panel.places and panel.places[x] or x), tip = tip }
        if y ~= y or math.abs(y) == math.huge then
            point.off, point.y = "nonfinite", y < 0 and 0 or 1
        elseif panel.log_y and y <= 0 then
            point.off, point.y = "nonpositive", 0
        else
            point.y = axes.y.fraction(y)
        end
        points[index] = point
    end
    return points
end

---@param settings table<string, any>
---@return table[] panels each with its options and checked series
---@return number[] heights every y
local function read_panels(settings)
    if not settings.series == not settings.panels or settings.panels and not settings.panels[1] then
        errors.raise("vea.chart: give either series, or panels that each have series")
    elseif settings.panels and #settings.panels > MOST_PANELS then
        errors.raise("vea.chart: %d panels are too many; the limit is %d", #settings.panels, MOST_PANELS)
    end
    local inherited, panels, heights = options.pick(settings, PANEL), {}, { settings.limit }
    inherited.title, inherited.log_y = nil, settings.log_y
    for index, given in ipairs(settings.panels or { {} }) do
        local panel = options.merge(inherited, options.check(given, PANEL, "vea.chart: a panel"))
        if not (panel.series and panel.series[1]) then
            errors.raise("vea.chart: series must be an array such as { { x = {1, 2}, y = {3, 4} } }")
        end
        panel.checked, panel.xs = {}, {}
        for number, series in ipairs(panel.series) do
            series = read_series(series)
            panel.checked[number] = series
            for at, y in ipairs(series.y) do
                heights[#heights + 1], panel.xs[#panel.xs + 1] = y, series.x[at]
            end
        end
        panels[index] = panel
    end
    return panels, heights
end

--- A line chart. Print it, or `:save` it. `series` is an array of `{ name, x, y }`, where x and y are arrays
--- or tensors; x may hold names, and defaults to 0, 1, ... A y that is not finite is marked at the edge.
--- Or give `panels`, an array of `{ series, title, x_label, log_x }` that share the y axis and the legend.
--- Options: `log_x`, `log_y`, `limit` (a y to draw a line at), `title`, `x_label`, `y_label`, `width`
--- and `height`.
---@param given table
---@return vea.Picture
function M.chart(given)
    local schema = options.merge(M.schema, { series = PANEL.series, panels = { type = "table" } })
    local settings = options.check(given, schema, "vea.chart")
    local panels, heights = read_panels(settings)
    local chart, styles = { panels = {}, names = {}, off = {} }, {}
    local limit, y = settings.limit, fit_scale(heights, settings.log_y)
    chart.limit = limit and "limit " .. labels.number(limit)
    for index, panel in ipairs(panels) do
        local x
        x, panel.places = fit_scale(panel.xs, panel.log_x, true)
        local axes = { x = x, y = y, x_label = panel.x_label, y_label = panel.y_label, grid = true }
        local lines = {}
        for number, series in ipairs(panel.checked) do
            local name = series.name or #panel.checked > 1 and "series " .. number or ""
            styles[name] = styles[name] or #chart.names + 1
            chart.names[styles[name]] = name
            lines[number] = { style = styles[name], points = place(series, panel, axes) }
            for _, point in ipairs(lines[number].points) do
                chart.off[point.off or "none"] = true
            end
        end
        local shown = limit and (limit > 0 or not panel.log_y) and y.fraction(limit) or nil
        chart.panels[index] = { title = panel.title, axes = axes, lines = lines, limit = shown }
    end
    return pictures.new(settings.title, function()
        return require("vea.pictures.chart_drawing").draw(chart, settings)
    end, function(width, color)
        return require("vea.pictures.chart_text").write(chart, width, color)
    end)
end

return M
