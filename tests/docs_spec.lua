local examples = require "tests.support.examples"
local files = require "vea.base.files"
local needs = require "tests.support.needs"
local paths = require "vea.base.paths"
local process = require "vea.base.process"
local raises = require "tests.support.raises"

local function succeeds(...)
    return process.run({ ... }, { timeout = 120 }).status == 0
end

local HAS_MODULES = "import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
local HAS_MODEL = "import huggingface_hub as h;h.hf_hub_download('HuggingFaceTB/SmolLM2-135M', 'config.json')"

local PROBES = {
    gpu = function()
        return #require("vea").gpus() > 0
    end,
    nvcc = function()
        return process.find("nvcc") ~= nil
    end,
    torch = function()
        return succeeds("python3", "-c", HAS_MODULES, "torch", "safetensors", "transformers")
    end,
    triton = function()
        return succeeds("python3", "-c", HAS_MODULES, "triton")
    end,
    model = function()
        return succeeds("python3", "-c", HAS_MODEL)
    end,
    slurm = function()
        return succeeds("timeout", "2", "sinfo")
    end,
}

local probed = {}

--- The first of a block's needs that this machine lacks.
local function lacking(block)
    for need in (block.needs or ""):gmatch("[^, ]+") do
        if probed[need] == nil then
            probed[need] = assert(PROBES[need], "unknown need: " .. need)()
        end
        if not probed[need] then
            return need
        end
    end
end

local pages = { paths.exists("README.md") and "README.md" or nil }
for _, name in ipairs(files.list("docs")) do
    pages[#pages + 1] = paths.extension(name) == "md" and "docs/" .. name or nil
end

local function headings_of(page)
    local anchors = {}
    for heading in ("\n" .. files.read(page)):gmatch("\n#+ ([^\n]+)") do
        anchors[heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-")] = true
    end
    return anchors
end

describe("the manual:", function()
    for _, page in ipairs(pages) do
        local text = files.read(page)
        local parsed, blocks = pcall(examples.parse, text, page)

        if not parsed or text:find("```lua") or text:find("```sh") or text:find("```python") then
            local tag = text:find("<!%-%- needs: gpu[^`\n]*\n") and " #gpu" or ""
            it("the examples of " .. page .. " run" .. tag, function()
                assert(parsed, blocks)
                needs.plain_build()
                local kept, skipping, has_steps = {}, false, false
                for _, block in ipairs(blocks) do
                    if examples.is_step(block) then
                        skipping = lacking(block)
                        has_steps = has_steps or not skipping
                    end
                    kept[#kept + 1] = not skipping and block or nil
                end
                if not has_steps then
                    needs.skip("needs " .. skipping)
                end
                examples.run(kept, page)
            end)
        end

        for _, block in ipairs(parsed and blocks or {}) do
            local named, need = pcall(lacking, block)
            if need then
                it(("the example at %s:%d runs"):format(page, block.line), function()
                    assert(named, need)
                    needs.skip("needs " .. need)
                end)
            end
        end
    end

    it("every link between its pages leads somewhere", function()
        local broken = {}
        for _, page in ipairs(pages) do
            local prose = files.read(page):gsub("```.-```", ""):gsub("`[^`\n]*`", "")
            for file, anchor in prose:gmatch("%]%(([^():#]*)#?([^():]*)%)") do
                local target = file == "" and page or paths.folder_of(page) .. "/" .. file
                local found = paths.exists(target) and (anchor == "" or headings_of(target)[anchor])
                broken[#broken + 1] = not found and ("%s: %s#%s"):format(page, file, anchor) or nil
            end
        end
        assert(#broken == 0, table.concat(broken, "\n"))
    end)
end)

describe("the runner of examples", function()
    local function run(text)
        examples.run(examples.parse(text:gsub("~~~", "```"), "page.md"), "page.md")
    end

    it("keeps the order, and Lua's variables across a shell block", function()
        run [[
<!-- file: a.txt -->
~~~text
20
~~~
~~~lua
local number = io.open("a.txt"):read("*n")
~~~
<!-- exits: 3 -->
~~~sh
./vea -e 'print(22)' > b.txt
exit 3
~~~
~~~lua
print("sum", number + io.open("b.txt"):read("*n"), "done")
~~~
<!-- output -->
~~~text
sum 42 ...
~~~
]]
    end)

    it("names the line of a failure", function()
        raises("page.md:4: wrong", run, "Text.\n~~~lua\nlocal x\nerror('wrong')\n~~~\n")
        raises("page.md:2: the example failed", run, "\n~~~sh\nfalse | cat\ntrue\n~~~\n")
        raises("page.md:1: the example failed", run, "~~~lua\nos.exit(0)\n~~~\n~~~sh\ntrue\n~~~\n")
    end)

    it("fails on output that is not printed, and on a block that it cannot run", function()
        raises("does not print", run, "~~~sh\necho 1 2\n~~~\n<!-- output -->\n~~~text\n2 ... 1\n~~~\n")
        raises("no test can run a 'bash' block", run, "~~~bash\ntrue\n~~~\n")
    end)
end)
