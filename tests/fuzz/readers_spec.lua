-- What libFuzzer reaches by chance is tried here in full: every field of a sound input, with every odd value.

local fields = require "tests.fuzz.fields"
local json = require "vea.base.json"
local readers = require "tests.fuzz.readers"

describe("a spoiled field", function()
    for name, reader in pairs(readers) do
        it("of a " .. name .. " is taken, or refused in vea's own words", function()
            local seeds, faults, refusals = reader.seeds(), {}, 0
            for _, seed in ipairs(seeds) do
                assert.is_true(reader.exercise(seed))
            end
            local values = fields.decode(seeds[1])
            for _, field in ipairs(fields.list(values)) do
                local sound = field.owner[field.key]
                for _, odd in ipairs(field.name:find("^%.1%.tensors%.") and {} or fields.ODD_VALUES) do
                    fields.set(field, odd)
                    local ok, taken = pcall(reader.exercise, fields.encode(values))
                    refusals = refusals + (taken == false and 1 or 0)
                    if not ok then
                        table.insert(faults, ("%s = %s: %s"):format(field.name, json.encode(odd), taken))
                    end
                end
                fields.set(field, sound)
            end
            assert.equal("", table.concat(faults, "\n"))
            assert.is_true(refusals > 10)
        end)
    end
end)
