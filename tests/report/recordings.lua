--- Small recordings for the report's specs.

local options = require "vea.base.options"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local M = {}

local SIZES = { heads = 4, kv_heads = 2, q_len = 64, kv_len = 96, head_dim = 32 }

function M.layer(given)
    return vea.generate(options.merge(SIZES, given or {}))
end

--- The path of a file with these problems, by name.
function M.save(layers, metadata)
    local path, named = scratch.file("recording.safetensors"), {}
    for name, problem in pairs(layers) do
        named[name .. ".q"], named[name .. ".k"], named[name .. ".v"] = problem.q, problem.k, problem.v
    end
    vea.save(path, named, { metadata = options.merge({ layout = "bhnd" }, metadata or {}) })
    return path
end

--- A layer in which one channel of head 2's Q is so large that INT8 loses the others.
function M.coarse_layer()
    local problem = M.layer { seed = 3 }
    problem.q:select(1, 2):select(2, 0):fill(1000)
    problem.k:select(3, 0):fill(0)
    return problem
end

--- Three layers, of which "layers.10" is that one.
function M.with_coarse_head()
    return M.save {
        ["layers.0"] = M.layer(),
        ["layers.2"] = M.layer { seed = 2 },
        ["layers.10"] = M.coarse_layer(),
    }
end

--- The path of a report's file of this kind.
function M.saved(report, extension)
    local path = scratch.file("report." .. extension)
    report:save(path)
    return path
end

function M.page_of(report)
    return M.saved(report, "html")
end

--- Only without the guard is that layer far off.
M.bare = { guard = false }

return M
