--- The arithmetic with no guard and one scale for each channel of V, whose failures the analyses explain.

local options = require "vea.base.options"
local vea = require "vea"

local M = {}

function M.options(given)
    return options.merge({ guard = false, one_pass = (given or {}).variant == "hopper_qk16" }, given or {})
end

function M.attention(problem, given)
    return vea.attention(problem, M.options(given))
end

return M
