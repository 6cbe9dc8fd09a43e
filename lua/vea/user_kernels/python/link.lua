--- A channel to a Python process that holds one user's function. host.py is the other side.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local json = require "vea.base.json"
local options = require "vea.base.options"
local process = require "vea.base.process"
local resources = require "vea.base.resources"
local tensors = require "vea.tensors.tensor"

local C = core.C

---@class vea.PythonLink
---@field channel? integer nil once it is closed
---@field is_busy? boolean an interrupt has left it in the middle of a message
local Link = {}
Link.__index = Link

local M = {}

local LONGEST_HEADER = 2 ^ 24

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
    local words = { python, "-c", M.host_source() }
    local fields = { words = ffi.new("const char *[4]", words), settings = ffi.new("const char *[1]") }
    fields.words[#words] = nil
    local channel = ffi.new("int32_t[1]")
    core.call("vea_start_server", ffi.new("vea_child", fields), channel)
    return channel[0]
end

--- A link to a new process.
---@return vea.PythonLink
function M.open()
    server = server or start_server()
    local channel = ffi.new("int32_t[1]")
    core.call("vea_channel_open", server, channel)
    return setmetatable({ channel = channel[0] }, Link)
end

--- Ends the process.
function Link:close()
    if self.channel then
        C.vea_channel_close(self.channel)
        self.channel = nil
    end
end

---@param tensor vea.Tensor contiguous, on the CPU
---@return any data, integer bytes
local function memory_of(tensor)
    local struct = tensors.struct(tensor)
    return struct.data, tensor:numel() * C.vea_dtype_size(struct.dtype)
end

---@param move fun(sends: boolean, data: any, bytes: integer): boolean
---@param request table<string, any>
local function send(move, request)
    local entries, payload = {}, {}
    for index, entry in ipairs(request.tensors or {}) do
        payload[index] = entry.values:to("cpu"):contiguous()
        entries[index] = options.merge(entry, { dtype = entry.values.dtype, shape = entry.values.shape })
        entries[index].values = nil
    end
    local header = json.encode(options.merge(request, { tensors = entries }))
    local ok = move(true, ffi.new("uint64_t[1]", #header), 8)
        and move(true, ffi.cast("char *", header), #header)
    for _, values in ipairs(payload) do
        ok = ok and move(true, memory_of(values))
    end
end

---@param move fun(sends: boolean, data: any, bytes: integer): boolean
---@return table<string, any>?
local function receive(move)
    local size = ffi.new("uint64_t[1]")
    local bytes = move(false, size, 8) and size[0] <= LONGEST_HEADER and tonumber(size[0]) --[[@as integer]]
    local header = bytes and ffi.new("char[?]", bytes)
    local reply = header and move(false, header, bytes) and json.decode(ffi.string(header, bytes))
    for _, entry in ipairs(reply and reply.tensors or {}) do
        reply[entry.name] = create.zeros(entry.shape, { dtype = entry.dtype })
        if not move(false, memory_of(reply[entry.name])) then
            return nil
        end
    end
    return reply or nil
end

--- Sends a request, whose `tensors` each have a `name` and `values`, and gives the reply, with its tensors by
--- name. A reply with a `verdict` is a failure; after a "fault" or a "hang" the link is closed.
---@param request table<string, any>
---@param timeout? number seconds
---@return table<string, any>
function Link:ask(request, timeout)
    local transfer, is_late = ffi.new("vea_transfer[1]"), false
    local function move(sends, data, bytes)
        core.call("vea_channel_move", self.channel, sends, data, bytes, timeout or 0, transfer)
        is_late = is_late or transfer[0] == C.VEA_TIMED_OUT
        return transfer[0] == C.VEA_MOVED
    end
    self.is_busy = true
    send(move, request) -- if that fails, the reply says why
    local reply = not is_late and receive(move)
    self.is_busy = false
    reply = reply
        or is_late and {
            verdict = "hang",
            message = ("it did not finish within the timeout of %d s"):format(timeout),
        }
        or { verdict = "fault", message = ("%s ended without an answer"):format(M.python()) }
    if reply.verdict == "fault" or reply.verdict == "hang" then
        self:close()
    end
    return reply
end

return M
