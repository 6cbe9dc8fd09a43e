--- A picture: prints itself in a terminal, and saves itself as PNG or SVG.

local arity = require "vea.base.arity"
local errors = require "vea.base.errors"
local files = require "vea.base.files"
local labels = require "vea.pictures.labels"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local png = require "vea.pictures.png"
local printable = require "vea.base.printable"
local svg = require "vea.pictures.svg"
local terminal = require "vea.base.terminal"

---@class vea.Picture
---@field title? string
---@field tiles? table<string, integer> of the picture of a mask: how many there are of each kind
---@field _draw fun(): vea.Drawing
---@field _write fun(columns: integer, color: boolean): string
local Picture = { __name = "picture" }
Picture.__index = Picture

local M = {}

--- The options that every kind of picture takes.
M.schema = {
    title = { type = "string" },
    x_label = { type = "string" },
    y_label = { type = "string" },
    width = { type = "integer", min = 300, max = 4000, default = 720 },
    height = { type = "integer", min = 200, max = 4000, default = 420 },
}

--- A picture from its two forms, each made when it is asked for.
---@param title string? printed above the text form; `draw` places it itself
---@param draw fun(): vea.Drawing
---@param write fun(columns: integer, color: boolean): string
---@return vea.Picture
function M.new(title, draw, write)
    return setmetatable({ title = title, _draw = draw, _write = write }, Picture)
end

--- The picture as text, as `print` shows it. Options: `columns` (the terminal's, up to 100) and `color`
--- (true on a terminal, unless NO_COLOR is set).
---@param given? { columns: integer?, color: boolean? }
---@return string
function Picture:text(given)
    local columns = math.min(math.max(terminal.columns("stdout") or 80, 40), 100)
    local settings = options.check(given, {
        columns = { type = "integer", min = 40, max = 1000, default = columns },
        color = { type = "boolean", default = terminal.has_color("stdout") },
    }, "picture:text")
    options.receiver(self, "picture", "picture:text")
    local body = self._write(settings.columns, settings.color):gsub(" +\n", "\n"):gsub("%s+$", "")
    return self.title and labels.clean(self.title) .. "\n" .. body or body
end

Picture.__tostring = Picture.text
printable.guard(Picture)

--- The picture as an SVG element, which can also go inside HTML.
---@return string
function Picture:svg()
    return svg.encode(options.receiver(self, "picture", "picture:svg")._draw())
end

--- The bytes of the picture as a PNG file, at two pixels to each unit of its width and height.
---@return string
function Picture:png()
    return png.encode(options.receiver(self, "picture", "picture:png")._draw(), 2)
end

--- Writes the picture to a .png or .svg file, and returns the picture.
---@param path string
---@return vea.Picture
function Picture:save(path)
    options.receiver(self, "picture", "picture:save")
    local extension = paths.extension(options.value(path, { type = "string" }, "picture:save: the path"))
    if extension ~= "png" and extension ~= "svg" then
        errors.raise("picture:save: the path must end in .png or .svg, not %s", errors.show(path))
    end
    files.write_atomic(path, self[extension](self), extension)
    return self
end

arity.guard(Picture, "picture:")

return M
