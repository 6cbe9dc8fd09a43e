--- Messages to and from a child process in which a kernel runs. A message is a JSON object, and then the
--- row-major bytes of each of its `tensors`. Each of those parts is a frame of Python's
--- multiprocessing.connection, which is what reads and writes them in host.py.

local core = require "vea.base.core"
local create = require "vea.tensors.create"
local ffi = require "ffi"
local json = require "vea.base.json"
local options = require "vea.base.options"
local tensors = require "vea.tensors.tensor"

local C = core.C

---@class vea.Channel
---@field descriptor? integer nil once it is closed
---@field timeout? number the seconds that a frame may take
---@field is_late? boolean a frame took longer
---@field is_busy? boolean an interrupt has left it in the middle of a message
local Channel = {}
Channel.__index = Channel

local M = {}

local LONGEST_JSON = 2 ^ 24

--- A frame starts with its length as a big-endian i32, or with this and then an i64.
local LONG_FRAME = -1

--- The channel on an open socket.
---@param descriptor integer
---@return vea.Channel
function M.new(descriptor)
    return setmetatable({ descriptor = descriptor }, Channel)
end

--- Starts a program whose stdin is a socket. Its output goes to this process's stderr, or to a `log`.
---@param words string[]
---@param log? string the path of a file for its stderr alone
---@return integer descriptor of that socket's other end
---@return integer pid
function M.start(words, log)
    local fields = {
        words = ffi.new("const char *[?]", #words + 1, words),
        settings = ffi.new("const char *[1]"),
        output_path = log and "/dev/null",
        error_path = log,
    }
    fields.words[#words] = nil
    local started = ffi.new("int32_t[2]") --[[@as any]]
    core.call("vea_start_server", ffi.new("vea_child", fields), started, started + 1)
    return started[0], started[1]
end

function Channel:close()
    if self.descriptor then
        C.vea_channel_close(self.descriptor)
        self.descriptor = nil
    end
end

---@param sends boolean
---@param data any
---@param bytes integer
---@return boolean
function Channel:move(sends, data, bytes)
    local transfer = ffi.new("vea_transfer[1]")
    core.call("vea_channel_move", self.descriptor, sends, data, bytes, self.timeout or 0, transfer)
    self.is_late = transfer[0] == C.VEA_TIMED_OUT
    return transfer[0] == C.VEA_MOVED
end

---@param data any
---@param bytes integer
---@return boolean
function Channel:send_frame(data, bytes)
    return self:move(true, ffi.new("int32_t[1]", LONG_FRAME), 4)
        and self:move(true, ffi.new("int64_t[1]", bit.bswap(ffi.cast("int64_t", bytes) --[[@as any]])), 8)
        and self:move(true, data, bytes)
end

--- The length of the next frame; nil if none comes.
---@return integer?
function Channel:frame_length()
    local short, long = ffi.new("int32_t[1]"), ffi.new("int64_t[1]")
    if self:move(false, short, 4) and (short[0] ~= LONG_FRAME or self:move(false, long, 8)) then
        return tonumber(bit.bswap(short[0] == LONG_FRAME and long[0] or short[0])) --[[@as integer]]
    end
end

---@param tensor vea.Tensor contiguous, on the CPU
---@return any data, integer bytes
local function memory_of(tensor)
    local struct = tensors.struct(tensor)
    return struct.data, tensor:numel() * C.vea_dtype_size(struct.dtype)
end

--- Sends a message, whose `tensors` each have a `name` and `values`.
---@param message table<string, any>
function Channel:send(message)
    local entries, payload = {}, {}
    for index, entry in ipairs(message.tensors or {}) do
        payload[index] = entry.values:to("cpu"):contiguous()
        entries[index] = options.merge(entry, { dtype = entry.values.dtype, shape = entry.values.shape })
        entries[index].values = nil
    end
    local text = json.encode(options.merge(message, { tensors = entries }))
    local ok = self:send_frame(ffi.cast("char *", text), #text)
    for _, values in ipairs(payload) do
        ok = ok and self:send_frame(memory_of(values))
    end
end

--- The next message, with its tensors by name; nil if the other side has ended, or is late.
---@return table<string, any>?
function Channel:receive()
    local bytes = self:frame_length()
    local text = bytes and bytes <= LONGEST_JSON and ffi.new("char[?]", bytes)
    local message = text
        and self:move(false, text, bytes --[[@as integer]])
        and json.decode(ffi.string(text, bytes))
    for _, entry in ipairs(message and message.tensors or {}) do
        message[entry.name] = create.zeros(entry.shape, { dtype = entry.dtype })
        if not (self:frame_length() and self:move(false, memory_of(message[entry.name]))) then
            return nil
        end
    end
    return message or nil
end

--- Sends a request, and gives the reply as `receive` does.
---@param request table<string, any>
---@param timeout? number seconds
---@return table<string, any>?
function Channel:ask(request, timeout)
    self.timeout, self.is_busy = timeout, true
    self:send(request) -- if that fails, the reply says why
    local reply = not self.is_late and self:receive() or nil
    self.is_busy = false
    return reply
end

--- The outcome of a call that took too long.
---@param timeout number
---@return { verdict: string, message: string }
function M.hang(timeout)
    return { verdict = "hang", message = ("it did not finish within the timeout of %d s"):format(timeout) }
end

return M
