--- The shape chooses who quantizes K and V on the GPU: one of two kernels, or the short attention kernel.
--- Small problems would reach only one.

local ffi = require "ffi"

ffi.cdef "int setenv(const char *name, const char *value, int overwrite);"

local M = {}

local function with_variable(name, value, work)
    local before = os.getenv(name)
    ffi.C.setenv(name, tostring(value), 1)
    local ok, message = pcall(work)
    ffi.C.setenv(name, before or "", 1)
    if not ok then
        error(("with %s=%s: %s"):format(name, value, message), 0)
    end
end

--- Calls `work` with VEA_SHORT_BLOCKS set.
function M.in_attention(blocks, work)
    with_variable("VEA_SHORT_BLOCKS", blocks, work)
end

--- Calls `work` with VEA_QUANTIZER_SMS set, and no short kernel.
function M.on(multiprocessors, work)
    M.in_attention(0, function()
        with_variable("VEA_QUANTIZER_SMS", multiprocessors, work)
    end)
end

--- Calls `work` with each quantizer. The seed picks how many SMs the fused one gets, and the short
--- kernel's jobs.
function M.each(seed, work)
    local counts = { 1, 2, 5, 40, require("vea.attention.variants").gpus()[1].multiprocessors }
    M.on(0, work)
    M.on(counts[seed % #counts + 1], work)
    M.in_attention(seed % 8 + 1, work)
end

return M
