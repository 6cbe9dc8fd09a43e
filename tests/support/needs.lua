--- Each of these, called in an `it`, skips the test with a reason where something is missing.

local paths = require "vea.base.paths"
local process = require "vea.base.process"

local M = {}

function M.skip(reason)
    require "busted.core"().pending(reason)
end

--- A GPU; one that can run `variant`, if that is given.
function M.gpu(variant)
    local variants = require "vea.attention.variants"
    local gpus, reason = variants.gpus()
    local ok = #gpus > 0
    if ok and variant then
        ok, reason = variants.gpu_support(variant)
    end
    if not ok then
        M.skip("needs a GPU: " .. tostring(reason))
    end
end

--- A program on the PATH; gives its path.
function M.program(name)
    return process.find(name) or M.skip("needs " .. name .. " on the PATH")
end

local importable = {}

--- python3 with these modules.
function M.python(...)
    for _, module in ipairs { ... } do
        if importable[module] == nil then
            local probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
            importable[module] = process.run({ "python3", "-c", probe, module }).status == 0
        end
        if not importable[module] then
            M.skip("needs python3 with " .. module)
        end
    end
end

function M.proc()
    if not paths.exists("/proc/self/status") then
        M.skip("needs /proc")
    end
end

--- For tests of time or memory, which are read from /proc, and which the sanitizers distort. ASan also
--- cannot start under `ulimit -v`. And for slow tests that show it no C which a quicker one does not.
function M.plain_build()
    M.proc()
    if paths.program():find("/sanitize/vea$") then
        M.skip("needs a build without sanitizers")
    end
end

--- The longest hard cases have shorter twins, which serve the sanitizers.
function M.plain_build_if_long(case)
    if tonumber(case.name:match("(%d+) keys") or 0) >= 65536 then
        M.plain_build()
    end
end

return M
