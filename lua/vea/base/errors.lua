--- Errors that are meant for the user: one plain message, placed at the user's own line.

local text = require "vea.base.text"

local M = {}

---@type string?, string?, "error"|"usage"|nil
local latest_message, latest_cause, latest_kind

--- The innermost line that is not vea's own, as "script.lua:12: ".
---@return string
local function user_position()
    for level = 3, math.huge do
        local frame = debug.getinfo(level, "Sl")
        if not frame then
            break
        elseif frame.currentline > 0 and not frame.source:find("^@lua/vea/") and frame.source ~= "=vea" then
            return ("%s:%d: "):format(frame.short_src, frame.currentline)
        end
    end
    return ""
end

--- Any part of a message may come from a stranger's file.
---@param format string
---@param ... any
---@return string
local function message_of(format, ...)
    return ((select("#", ...) > 0 and format:format(...) or format):gsub("[^\n\t]+", text.printable))
end

---@param kind "error"|"usage"
---@param position string
---@param format string
local function throw(kind, position, format, ...)
    latest_cause = message_of(format, ...)
    latest_message, latest_kind = position .. latest_cause, kind
    error(latest_message, 0)
end

--- Raises a string error. The message is formatted only if there are arguments.
---@param format string
---@param ... any
function M.raise(format, ...)
    throw("error", user_position(), format, ...)
end

--- Raises an error in the command line, for which the program exits with status 2.
---@param format string
---@param ... any
function M.usage(format, ...)
    throw("usage", "", format, ...)
end

--- Which of the calls above raised a caught error: nil if neither, in which case a traceback will help.
---@param caught any
---@return "error"|"usage"|nil
function M.kind(caught)
    return caught == latest_message and latest_kind or nil
end

--- A caught error's message without the user's line, to quote in another. Any error that is not one of
--- vea's own goes on its way.
---@param caught any
---@return string
function M.cause(caught)
    return M.kind(caught) and latest_cause or error(caught, 0)
end

--- The same for any error, where one that is not vea's must be reported too.
---@param caught any
---@return string
function M.text(caught)
    return M.kind(caught) and latest_cause or tostring(caught)
end

--- A value as a message shows it: short, and with strings in quotes.
---@param value any
---@return string
function M.show(value)
    local kind = type(value)
    if kind == "string" then
        return '"' .. text.brief((value:gsub("%c", "?"))) .. '"'
    elseif kind == "number" or kind == "boolean" or kind == "nil" then
        return tostring(value)
    end
    local metatable = getmetatable(value)
    local name = type(metatable) == "table" and rawget(metatable, "__name") or kind
    return (name:find("^[aeio]") and "an " or "a ") .. name
end

---@type table<string, boolean>
local already_said = {}

--- Writes "vea: MESSAGE" on stderr, once in a process for each message.
---@param format string
---@param ... any
function M.notice(format, ...)
    local message = message_of(format, ...)
    if not already_said[message] then
        already_said[message] = true
        io.stderr:write("vea: ", message, "\n")
    end
end

return M
