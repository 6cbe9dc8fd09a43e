--- For specs of Python functions as variants.

local callable = require "vea.user_kernels.python.callable"
local needs = require "tests.support.needs"
local options = require "vea.base.options"
local registered = require "vea.attention.registered"
local vea = require "vea"

local M = {}

--- A check on the CPU that saves nothing.
function M.check(word, groups, more)
    return vea.check(word, options.merge({ groups = groups, save = false, device = "cpu" }, more or {}))
end

--- Later specs run every variant.
function M.forget()
    for name, each in pairs(callable.registered) do
        each:forget()
        callable.registered[name] = nil
    end
    for index = #registered.list, 1, -1 do
        if registered.list[index].kind == "callable" then
            table.remove(registered.list, index)
        end
    end
end

--- `it`, for specs that need PyTorch and perhaps more. A `before_each` cannot skip.
function M.needing(it, more)
    return function(name, spec)
        it(name, function()
            needs.python("torch")
            if more then
                more()
            end
            spec()
        end)
    end
end

return M
