local bits = require "tests.support.bits"
local cases = require "tests.cache.cases"
local needs = require "tests.support.needs"

describe("a cache on the GPU has its model's bits #gpu:", function()
    for _, case in ipairs(cases.list) do
        it(case.name, function()
            needs.gpu("decode")
            if not cases.is_modelled_gpu() then
                needs.skip("needs a GPU with 132 multiprocessors")
            end
            local got, cache = cases.run(case, "cuda")
            local want, model = cases.run(case, "cpu")
            assert.is_not_nil(next(want))
            for name, tensor in pairs(want) do
                bits.expect_same(got[name], tensor, name)
            end
            local values = { cache:values() }
            for side, tensor in ipairs { model:values() } do
                bits.expect_same(values[side], tensor, side == 1 and "k" or "v")
            end
        end)
    end
end)
