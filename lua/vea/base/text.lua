--- Numbers and tables as text.

local M = {}

local LONGEST_NAME = 80
local WIDEST_COLUMN = 200 -- a longer cell juts out, so that it cannot widen every line of a table

--- The shortest decimal that reads back as the same number; "nan", "inf" or "-inf" where there is none.
---@param value number
---@return string
function M.exact(value)
    for digits = 15, 16 do
        local decimal = ("%." .. digits .. "g"):format(value)
        if tonumber(decimal) == value then
            return decimal
        end
    end
    return ("%.17g"):format(value)
end

--- A number for the eye: an integer in full, anything else to a few significant digits.
---@param value number
---@param digits? integer 4 unless given
---@return string
function M.number(value, digits)
    local is_integer = value == math.floor(value) and math.abs(value) < 1e12
    return (is_integer and "%.0f" or "%." .. (digits or 4) .. "g"):format(value)
end

--- Such as "1 layer" or "3 layers".
---@param count integer
---@param noun string
---@return string
function M.counted(count, noun)
    return ("%.0f %s%s"):format(count, noun, count == 1 and "" or "s")
end

--- A size such as "512 B" or "1.5 GiB".
---@param count number
---@return string
function M.bytes(count)
    local units, index = { "B", "KiB", "MiB", "GiB", "TiB", "PiB" }, 1
    while count >= 1024 and index < #units do
        count, index = count / 1024, index + 1
    end
    return (index == 1 and "%.0f %s" or "%.1f %s"):format(count, units[index])
end

local UTF8_SEQUENCES = {
    "^[\194-\223][\128-\191]",
    "^\224[\160-\191][\128-\191]",
    "^[\225-\236\238\239][\128-\191][\128-\191]",
    "^\237[\128-\159][\128-\191]",
    "^\240[\144-\191][\128-\191][\128-\191]",
    "^[\241-\243][\128-\191][\128-\191][\128-\191]",
    "^\244[\128-\143][\128-\191][\128-\191]",
}
local REPLACEMENT = "\239\191\189"

--- The string with U+FFFD in place of whatever is not UTF-8.
---@param value string
---@return string
function M.valid_utf8(value)
    return (value:gsub("[\128-\255][\128-\191]*", function(run)
        for _, pattern in ipairs(UTF8_SEQUENCES) do
            local character = run:match(pattern)
            if character then
                return #character == #run and run or character .. REPLACEMENT
            end
        end
        return REPLACEMENT
    end))
end

--- A string from a stranger's file, with the control characters that could drive a terminal spelled out.
---@param value string
---@return string
function M.printable(value)
    if not value:find("[^ -~]") then
        return value
    end
    local function spell(character)
        return ("\\x%02x"):format(character:byte(-1))
    end
    return (M.valid_utf8(value):gsub("%c", spell):gsub("\194[\128-\159]", spell))
end

--- The same, cut short if it is longer than any name should be.
---@param value string
---@return string
function M.brief(value)
    return M.printable(#value > LONGEST_NAME and value:sub(1, LONGEST_NAME - 3) .. "..." or value)
end

--- How many characters a UTF-8 string has.
---@param value string
---@return integer
function M.width(value)
    return select(2, value:gsub("[^\128-\191]", ""))
end

--- Lines of aligned columns, with no newline at the end. Cells are strings, numbers, booleans or nil. A
--- column of numbers stands to the right, unless `align`, a letter a column such as "llr", says otherwise.
---@param rows any[][]
---@param settings? { header?: string[], align?: string, indent?: string }
---@return string
function M.table(rows, settings)
    settings = settings or {}
    local all, widths, has_words = { settings.header }, {}, {}
    for _, row in ipairs(rows) do
        all[#all + 1] = row
    end
    for index, row in ipairs(all) do
        all[index] = {}
        for column = 1, table.maxn(row) do
            local value = row[column]
            local cell = type(value) == "number" and M.number(value)
                or M.printable(value == nil and "" or tostring(value))
            local is_word = row ~= settings.header and not tonumber(cell:match("^[^ %%x]*")) and #cell > 1
            all[index][column], has_words[column] = cell, has_words[column] or is_word
            widths[column] = math.max(widths[column] or 0, math.min(M.width(cell), WIDEST_COLUMN))
        end
    end
    local lines = {}
    for index, cells in ipairs(all) do
        for column, cell in ipairs(cells) do
            local side = (settings.align or ""):sub(column, column)
            local padding = (" "):rep(widths[column] - M.width(cell))
            cells[column] = (side == "l" or side == "" and has_words[column]) and cell .. padding
                or padding .. cell
        end
        lines[index] = (settings.indent or "") .. (table.concat(cells, "  "):match("^.*%S") or "")
    end
    return table.concat(lines, "\n")
end

return M
