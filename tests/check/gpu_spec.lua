local check = require "tests.check.on_gpu"
local needs = require "tests.support.needs"

local TEMPLATE, PERSISTENT = "kernels/templates/kernel.cu", "experiments/kernels/persistent.cu"

describe("vea check of right kernels #gpu", function()
    local subjects =
        { reference = 10, pipelined = 10, hopper = 0, hopper_qk16 = 0, [TEMPLATE] = 10, [PERSISTENT] = 10 }
    for variant, limits in pairs(subjects) do
        it("passes " .. variant, function()
            needs.gpu(not variant:find("%.cu$") and variant or nil)
            local result = check(variant)
            assert(result.ok and result.device ~= "cpu", result.text)
            assert.equal(limits, result.counts.limit)
            assert.is_nil(table.concat(result.notes):gsub("It does not take[^.]*%.", ""):match("."))
        end)
    end
end)
