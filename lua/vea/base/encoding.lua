--- The encodings in which editors save a user's text.

local errors = require "vea.base.errors"

local M = { BOM = "\239\187\191" }

--- The text without its byte order mark. UTF-16, which Windows PowerShell's `>` writes, is refused.
---@param text string
---@param path string for the message
---@return string
function M.unmarked(text, path)
    if text:find("^\255\254") or text:find("^\254\255") then
        errors.raise("%s is UTF-16 text: save it as UTF-8", path)
    end
    return text:sub(1, #M.BOM) == M.BOM and text:sub(#M.BOM + 1) or text
end

return M
