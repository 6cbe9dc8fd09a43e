--- Rows as CSV that a spreadsheet opens safely.

local grids = require "vea.sweeps.grid"

local M = {}

---@param value any
---@return string
local function field(value)
    if value == nil then
        return ""
    end
    local text = type(value) == "string" and value or grids.spell(value)
    if type(value) == "string" and (text:find("^%s*[=+@-]") or text:find("^[\t\r]")) then
        text = "'" .. text -- or a spreadsheet would run it as a formula
    end
    return text:find('[",\r\n]') and '"' .. text:gsub('"', '""') .. '"' or text
end

--- A line of column names, then a line for each row.
---@param columns string[]
---@param rows vea.Row[]
---@return string
function M.encode(columns, rows)
    local lines = {}
    for number = 0, #rows do
        local fields = {}
        for index, name in ipairs(columns) do
            fields[index] = field(number == 0 and name or rows[number][name])
        end
        lines[number + 1] = table.concat(fields, ",") .. "\n"
    end
    return table.concat(lines)
end

return M
