local check = require "tests.check.on_gpu"
local files = require "vea.base.files"
local needs = require "tests.support.needs"
local scratch = require "tests.support.scratch"

describe("vea check of Triton kernels #gpu", function()
    it("passes the Triton template, and places a wrong stride of its scales", function()
        needs.python("torch", "triton")
        local result = check("kernels/templates/kernel.py")
        assert(result.ok and result.device ~= "cpu", result.text)
        local source = files.read("kernels/templates/kernel.py")
        source = source:gsub("KScale %+ kv_head %* tiles", "KScale + kv_head * (keys // TILE)")
        result = check(scratch.file("stride.py", source), { groups = { "heads" } })
        assert.matches(
            "from the second KV head on, when the keys are not a multiple of 64",
            result.text,
            1,
            true
        )
    end)

    it("passes a paged Triton kernel, and names the bug of a copy", function()
        needs.python("torch", "triton")
        local path = "experiments/kernels/paged_decode.py"
        local result = check(path, { page_sizes = { 16 }, groups = { "lengths", "pages", "empty", "hard" } })
        assert(result.counts.passed == #result.cases and result.device ~= "cpu", result.text)
        local source = files.read(path):gsub("own %- left, 0", "own - left - 1, 0")
        result = check(scratch.file("wide.py", source), { page_sizes = { 16 }, groups = { "windows" } })
        assert.matches("likely cause: the window", result.text, 1, true)
    end)
end)
