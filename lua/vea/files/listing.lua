--- What a file holds, as `vea inspect` shows it.

local names = require "vea.files.names"
local options = require "vea.base.options"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"

local M = {}

local LONGEST_CELL = 200

---@param cell string
---@return string
local function shortened(cell)
    return #cell > LONGEST_CELL and ("%s... (%d bytes)"):format(cell:sub(1, LONGEST_CELL), #cell) or cell
end

---@param entry vea.FileEntry
---@return string
local function notes_on(entry)
    local notes = {}
    local function note(applies, words)
        notes[#notes + 1] = applies and words or nil
    end
    note(not entry.dtype, "vea has no dtype for it")
    note(entry.dtype and entry.dtype ~= entry.stored_type, ("loads as %s"):format(entry.dtype))
    note(entry.dtype_assumed, "dtype assumed from its size")
    note(entry.column_major, "Fortran order")
    note(entry.big_endian, "big-endian")
    note(entry.compressed, "deflated")
    return table.concat(notes, ", ")
end

---@param file vea.File
---@return vea.FileEntry[]
local function sorted_entries(file)
    local entries = {}
    for index, entry in ipairs(file.entries) do
        entries[index] = entry
    end
    return names.sort_naturally(entries, function(entry)
        return entry.name
    end)
end

---@param file vea.File
---@param entry vea.FileEntry
---@return { min: number?, max: number?, mean: number?, nonfinite: integer? }
local function statistics_of(file, entry)
    if not entry.dtype then
        return {}
    end
    local tensor = file:read(entry)
    local found = tensor:statistics()
    tensor:free()
    return { min = found.min, max = found.max, mean = found.mean, nonfinite = found.nans + found.infinities }
end

---@param file vea.File
---@param with_statistics boolean
---@return string
local function tensor_table(file, with_statistics)
    local header, rows = { "name", "dtype", "shape", "size" }, {}
    local figures = with_statistics and { "min", "max", "mean", "nonfinite" } or {}
    for index, figure in ipairs(figures) do
        header[4 + index] = figure
    end
    for _, entry in ipairs(sorted_entries(file)) do
        ---@type any[]
        local row = {
            shortened(entry.name),
            entry.stored_type,
            tensors.shape_text(entry.shape),
            text.bytes(entry.bytes),
        }
        local statistics = with_statistics and statistics_of(file, entry) or {}
        for index, figure in ipairs(figures) do
            row[4 + index] = statistics[figure]
        end
        row[#header + 1] = notes_on(entry)
        rows[#rows + 1] = row
    end
    return text.table(rows, { header = header, align = "lllr" .. ("r"):rep(#figures) .. "l", indent = "  " })
end

---@param metadata table<string, string>
---@return string
local function metadata_table(metadata)
    local rows = {}
    for index, key in ipairs(names.sort_naturally(options.names(metadata), tostring)) do
        rows[index] = { shortened(key), shortened(metadata[key]) }
    end
    return text.table(rows, { align = "ll", indent = "  " })
end

--- The listing for a terminal. It reads no elements, unless it is to give statistics.
---@param file vea.File
---@param with_statistics boolean
---@return string
function M.as_text(file, with_statistics)
    local count = text.counted(#file.entries, "tensor")
    local parts = { ("%s: %s, %s, %s"):format(file.path, file.format, count, text.bytes(file.bytes)) }
    if #file.entries > 0 then
        parts[#parts + 1] = tensor_table(file, with_statistics)
    end
    if next(file.metadata) then
        parts[#parts + 1] = "metadata:\n" .. metadata_table(file.metadata)
    end
    return table.concat(parts, "\n")
end

--- The same as plain data, for JSON.
---@param file vea.File
---@param with_statistics boolean
---@return table<string, any>
function M.as_data(file, with_statistics)
    local listed = {}
    for index, entry in ipairs(sorted_entries(file)) do
        listed[index] = options.merge(entry, with_statistics and statistics_of(file, entry) or {})
        listed[index].index = nil
    end
    return {
        path = file.path,
        format = file.format,
        bytes = file.bytes,
        tensors = listed,
        metadata = file.metadata,
    }
end

return M
