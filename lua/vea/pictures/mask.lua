--- The picture of a problem's mask: which keys each row sees, and what that makes of a kernel's tiles.

local colors = require "vea.pictures.colors"
local figure = require "vea.pictures.figure"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local pictures = require "vea.pictures.picture"
local scales = require "vea.pictures.scales"
local text_figure = require "vea.pictures.text_figure"
local variants = require "vea.attention.variants"

local M = {}

local CALLER = "vea.mask_picture"
local INDEX, SIZE = { type = "integer", min = 0, default = 0 }, { type = "integer", min = 1, max = 2 ^ 30 }
local SCHEMA = options.merge(pictures.schema, {
    batch = INDEX,
    head = INDEX,
    variant = { type = "string", default = variants.default() },
    block_rows = SIZE,
    tile_keys = SIZE,
})
local TERMINAL_ROWS, LEAST_RULED_TILE, KINDS_AT_ONCE = 20, 6, 2 ^ 18

--- By vea_tile_kind. A hidden key in a visited tile costs work all the same, so it has its own look.
local KINDS = {
    [0] = { name = "skipped", color = 0xf6f8fa, letter = "·" },
    { name = "full", color = 0x0072b2, letter = "█" },
    { name = "partial", color = 0xe69f00, letter = "▓" },
    { name = "biased", color = 0x009e73, letter = "▒" },
}
local HIDDEN = { name = "hidden keys of a visited tile", color = 0xfbe9c2, letter = "░" }

--- One head of a problem, and how it is cut into tiles.
---@class vea.Tiling
---@field holder vea.Patterned
---@field batch integer
---@field head integer
---@field block_rows integer
---@field tile_keys integer
---@field axes vea.Axes
---@field legend vea.LegendEntry[]

--- For each of the rows, the vea_tile_kind of each tile of its block, as bytes.
---@param tiling vea.Tiling
---@param rows integer|integer[]
---@param block_rows integer
---@param tile_keys integer
---@return string
local function kinds_at(tiling, rows, block_rows, tile_keys)
    local part = { batch = tiling.batch, head = tiling.head, rows = rows }
    return pattern.tiles(tiling.holder, block_rows, tile_keys, part):bytes()
end

--- How many tiles there are of each kind. Those that the dense problem has and this one does not visit are
--- skipped, whatever blocks its packed sequences make.
---@param tiling vea.Tiling
---@return table<string, integer>
local function count_tiles(tiling)
    local sizes, counts = tiling.holder.sizes, { full = 0, partial = 0, biased = 0 }
    local skipped = math.ceil(sizes.q_len / tiling.block_rows) * math.ceil(sizes.kv_len / tiling.tile_keys)
    local chunk, first, tiles = "", 0, math.ceil(sizes.kv_len / tiling.tile_keys)
    for _, sequence in ipairs(pattern.sequences(tiling.holder, tiling.batch)) do
        for row = sequence.rows[1], sequence.rows[2] - 1, tiling.block_rows do
            if (row - first) * tiles >= #chunk then
                local rows = { row, math.min(row + math.ceil(KINDS_AT_ONCE / tiles), sizes.q_len) }
                chunk, first = kinds_at(tiling, rows, tiling.block_rows, tiling.tile_keys), row
            end
            for kind in chunk:sub((row - first) * tiles + 1, (row - first + 1) * tiles):gmatch("%Z") do
                local name = KINDS[kind:byte()].name
                counts[name], skipped = counts[name] + 1, skipped - 1
            end
        end
    end
    counts.skipped = math.max(skipped, 0)
    return counts
end

--- The looks of a grid of cells, row by row. Each cell shows the score at its middle.
---@param tiling vea.Tiling
---@param rows integer
---@param columns integer
---@return table[]
local function sample(tiling, rows, columns)
    local sizes, looks = tiling.holder.sizes, {}
    for down = 1, rows do
        local row = math.floor((down - 0.5) * sizes.q_len / rows)
        local sequence = pattern.sequence_of(tiling.holder, tiling.batch, row)
        local keys = sequence and sequence.keys or { 0, 0 }
        local tiles, seen =
            kinds_at(tiling, row, tiling.block_rows, tiling.tile_keys), kinds_at(tiling, row, 1, 1)
        for across = 1, columns do
            local key = math.floor((across - 0.5) * sizes.kv_len / columns) - keys[1]
            local is_inside = key >= 0 and key < keys[2] - keys[1]
            local kind = is_inside and tiles:byte(math.floor(key / tiling.tile_keys) + 1) or 0
            looks[#looks + 1] = kind ~= 0 and seen:byte(key + 1) == 0 and HIDDEN or KINDS[kind]
        end
    end
    return looks
end

--- Lines between the tiles of each sequence.
---@param drawing vea.Drawing
---@param tiling vea.Tiling
---@param plot vea.Plot
local function rule_tiles(drawing, tiling, plot)
    local sizes = tiling.holder.sizes
    local down, across = plot.height / sizes.q_len, plot.width / sizes.kv_len
    if math.min(down * tiling.block_rows, across * tiling.tile_keys) < LEAST_RULED_TILE then
        return
    end
    for _, sequence in ipairs(pattern.sequences(tiling.holder, tiling.batch)) do
        local top, bottom = plot.y + sequence.rows[1] * down, plot.y + sequence.rows[2] * down
        local left, right = plot.x + sequence.keys[1] * across, plot.x + sequence.keys[2] * across
        for y = top + tiling.block_rows * down, bottom - 0.5, tiling.block_rows * down do
            drawing:line({ left, y, right, y }, colors.paper)
        end
        for x = left + tiling.tile_keys * across, right - 0.5, tiling.tile_keys * across do
            drawing:line({ x, top, x, bottom }, colors.paper)
        end
    end
end

---@param tiling vea.Tiling
---@param settings table<string, any>
---@return vea.Drawing
local function draw(tiling, settings)
    local drawing, box = figure.new(settings.width, settings.height, settings.title)
    local plot, sizes = figure.axes(drawing, box, tiling.axes), tiling.holder.sizes
    local columns, painted = math.min(sizes.kv_len, math.floor(plot.width)), {}
    for index, look in ipairs(sample(tiling, math.min(sizes.q_len, math.floor(plot.height)), columns)) do
        painted[index] = look.color
    end
    drawing:grid(plot, columns, painted)
    rule_tiles(drawing, tiling, plot)
    drawing:outline(plot, colors.faint)
    figure.legend(drawing, tiling.legend)
    return drawing
end

---@param tiling vea.Tiling
---@param width integer
---@param color boolean
---@return string
local function write(tiling, width, color)
    local function character(look)
        return color and colors.paint(look.letter, look.color) or look.letter
    end
    local sizes, room = tiling.holder.sizes, width - text_figure.GUTTER - 3
    local columns, lines, legend = math.min(3 * sizes.kv_len, room), {}, {}
    for index, look in ipairs(sample(tiling, math.min(sizes.q_len, TERMINAL_ROWS), columns)) do
        local line = math.ceil(index / columns)
        lines[line] = (lines[line] or "") .. character(look)
    end
    for index, entry in ipairs(tiling.legend) do
        legend[index] = character(entry) .. " " .. entry.name
    end
    lines = text_figure.frame(lines, columns, tiling.axes)
    return table.concat(lines, "\n") .. "\n" .. text_figure.legend(legend, room)
end

--- A picture of which keys each row of one head sees, coloured by what a kernel does with their tile: it is
--- skipped, full, partial (masked key by key) or biased. `picture.tiles` has the count of each.
--- Options: `batch` and `head` (0); `variant` ("hopper"), whose tiles these are, or `block_rows` and
--- `tile_keys`; `title`, `x_label`, `y_label`, `width` and `height`.
---@param holder vea.Problem|vea.Inputs|vea.Run
---@param given? table<string, any>
---@return vea.Picture
function M.mask_picture(holder, given)
    local sizes = options.value(holder, { type = "problem|inputs|run" }, CALLER .. ": the problem").sizes
    local settings = options.check(given, SCHEMA, CALLER)
    local geometry = variants.geometry(settings.variant, 1) or variants.geometry(variants.default(), 1)
    local tiling = {
        holder = holder,
        batch = options.value(
            settings.batch,
            { type = "integer", max = sizes.batch - 1 },
            CALLER .. ": batch"
        ),
        head = options.value(settings.head, { type = "integer", max = sizes.heads - 1 }, CALLER .. ": head"),
        block_rows = settings.block_rows or geometry.block_rows,
        tile_keys = settings.tile_keys or geometry.tile_keys,
        legend = {},
        axes = {
            x = scales.indices(sizes.kv_len),
            y = scales.reversed(scales.indices(sizes.q_len)),
            x_label = settings.x_label or "key",
            y_label = settings.y_label or "query",
        },
    }
    local counts = count_tiles(tiling)
    for kind = 0, counts.biased > 0 and 3 or 2 do
        local name = ("%d %s"):format(counts[KINDS[kind].name], KINDS[kind].name)
        tiling.legend[kind + 1] = options.merge(KINDS[kind], { name = name })
    end
    table.insert(tiling.legend, HIDDEN)
    settings.title = settings.title
        or ("Tiles of %d rows × %d keys"):format(tiling.block_rows, tiling.tile_keys)
    local picture = pictures.new(settings.title, function()
        return draw(tiling, settings)
    end, function(width, color)
        return write(tiling, width, color)
    end)
    picture.tiles = counts
    return picture
end

return M
