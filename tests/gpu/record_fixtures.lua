-- Records the runs that hold the CPU models to a GPU where there is none. Run it after any change to a
-- kernel's arithmetic:  ./vea tests/gpu/record_fixtures.lua [FOLDER]

local folder = arg[1] or "tests/fixtures/runs"

for name, run_on in pairs(dofile "tests/support/gpu_fixtures.lua") do
    run_on("cuda"):save(folder .. "/" .. name)
end

require("tests.cache.cases").record(folder)
