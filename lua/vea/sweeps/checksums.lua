--- Checksums, by which a sweep knows its data and its code again. Each is a size and a CRC-32.

local ffi = require "ffi"
local lfs = require "lfs"

ffi.cdef "unsigned long crc32(unsigned long crc, const char *bytes, unsigned int count);" -- zlib's

local M = {}

local CHUNK_BYTES, FORM = 2 ^ 20, "%d:%08x"

---@param text string
---@return string
function M.of_text(text)
    return FORM:format(#text, ffi.C.crc32(0, text, #text))
end

--- Nil if it is no file that can be read.
---@param path string
---@return string?
function M.of_file(path)
    local file = lfs.attributes(path, "mode") == "file" and io.open(path, "rb")
    if not file then
        return nil
    end
    local size, crc = 0, 0ULL
    for chunk in file:lines(CHUNK_BYTES) do
        size, crc = size + #chunk, ffi.C.crc32(crc, chunk, #chunk)
    end
    file:close()
    return FORM:format(size, crc)
end

---@param by_name table<string, string>
---@return table<string, boolean>
function M.set_of(by_name)
    local set = {}
    for _, sum in pairs(by_name) do
        set[sum] = true
    end
    return set
end

--- For results that an earlier vea wrote with no checksums, the files' dates are all there is to go by.
---@param files string[]
---@param results string
---@return string? file the first that is newer than the results
function M.newer_file(files, results)
    for _, file in ipairs(files) do
        if (lfs.attributes(file, "modification") or 0) > lfs.attributes(results, "modification") then
            return file
        end
    end
end

return M
