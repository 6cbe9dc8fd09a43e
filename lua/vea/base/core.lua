--- The C core, through the FFI: core/vea.h and every core/**/*.ffi.h.

local errors = require "vea.base.errors"
local ffi = require "ffi"

ffi.cdef(assert(require("vea.base.resources").read("declarations")))

local C = ffi.C

local M = { C = C }

--- Raises the core's message unless `status` is VEA_OK.
---@param status ffi.cdata*|integer
function M.check(status)
    if status ~= C.VEA_OK then
        errors.raise(ffi.string(C.vea_last_error()))
    end
end

--- Calls a function that returns a status, and checks it. If memory ran out it tries once more after a
--- collection, since dead tensors may hold what is needed.
---@param name string
---@param ... any
function M.call(name, ...)
    local status = C[name](...)
    if status == C.VEA_OUT_OF_MEMORY then
        collectgarbage()
        status = C[name](...)
    end
    M.check(status)
end

--- A new struct, zero but for `fields`.
---@param type_name string
---@param fields? table<string, any>
---@return any
function M.struct(type_name, fields)
    return ffi.new(type_name, fields or {})
end

return M
