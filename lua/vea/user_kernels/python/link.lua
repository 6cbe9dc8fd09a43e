--- A channel to a Python process that holds one user's function. host.py is the other side.

local channels = require "vea.user_kernels.channel"
local core = require "vea.base.core"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local process = require "vea.base.process"
local resources = require "vea.base.resources"

local M = {}

--- The channel to the server.
---@type integer?
local server

--- Whether the server is the program that started this one, and has a function of its own.
M.is_borrowed = false

--- Takes an inherited channel for the server's, as `vea_torch.check` does for a function that is in no file.
---@param channel integer
function M.borrow(channel)
    server, M.is_borrowed = channel, true
end

--- The server's source.
---@return string
function M.host_source()
    return resources.read("lua/vea/user_kernels/python/host.py") --[[@as string]]
end

--- The program that runs Python kernels.
---@return string
function M.python()
    local named = os.getenv("VEA_PYTHON") or ""
    return named ~= "" and named or "python3"
end

---@return integer
local function start_server()
    local python = M.python()
    local found = python:find("/") and require("lfs").attributes(python)
    if not (found and found.mode == "file" and found.permissions:find("x") or process.find(python)) then
        errors.raise("cannot find the program %s: set VEA_PYTHON to a Python that has PyTorch", python)
    end
    return (channels.start { python, "-c", M.host_source() })
end

--- A channel to a new process, which ends when that is closed.
---@return vea.Channel
function M.open()
    server = server or start_server()
    local descriptor = ffi.new("int32_t[1]")
    core.call("vea_channel_open", server, descriptor)
    return channels.new(descriptor[0])
end

--- The reply to a request. One with a `verdict` is a failure; a "fault" or a "hang" closes the channel.
---@param channel vea.Channel
---@param request table<string, any>
---@param timeout number seconds
---@return table<string, any>
function M.ask(channel, request, timeout)
    local reply = channel:ask(request, timeout)
        or channel.is_late and channels.hang(timeout)
        or { verdict = "fault", message = ("%s ended without an answer"):format(M.python()) }
    if reply.verdict == "fault" or reply.verdict == "hang" then
        channel:close()
    end
    return reply
end

return M
