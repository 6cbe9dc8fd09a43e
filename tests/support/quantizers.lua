--- The shape chooses between the GPU's two quantizers of K and V, and small problems would reach only one.

local ffi = require "ffi"

ffi.cdef "int setenv(const char *name, const char *value, int overwrite);"

local M = {}

--- Calls `work` with VEA_QUANTIZER_SMS set.
function M.on(multiprocessors, work)
    local before = os.getenv "VEA_QUANTIZER_SMS"
    ffi.C.setenv("VEA_QUANTIZER_SMS", tostring(multiprocessors), 1)
    local ok, message = pcall(work)
    ffi.C.setenv("VEA_QUANTIZER_SMS", before or "", 1)
    if not ok then
        error(("with VEA_QUANTIZER_SMS=%s: %s"):format(multiprocessors, message), 0)
    end
end

--- Calls `work` with each quantizer. The seed picks how many SMs the fused one gets.
function M.each(seed, work)
    local counts = { 1, 2, 5, 40, require("vea.attention.variants").gpus()[1].multiprocessors }
    M.on(0, work)
    M.on(counts[seed % #counts + 1], work)
end

return M
