local files = require "vea.base.files"
local json = require "vea.base.json"
local needs = require "tests.support.needs"
local options = require "vea.base.options"
local process = require "vea.base.process"
local program = require "tests.support.program"
local recordings = require "tests.report.recordings"
local scratch = require "tests.support.scratch"
local vea = require "vea"

local SCRIPT, FORMULA = "<script>document.title='run'</script>\"><img src=x>", "=1+1"

-- The page has no script, and allows none, so a second page holds it in a frame and measures it.
local PROBE = [[
<!DOCTYPE html><iframe src="report.html" style="width:%dpx;height:800px"></iframe><pre id="found"></pre>
<script>
onload = () => {
    const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
    const isWide = element => element.getBoundingClientRect().width > 100;
    document.getElementById("found").textContent = encodeURIComponent(JSON.stringify({
        title: page.title,
        verdict: page.getElementById("verdict").innerText,
        code: all(".answer pre").map(element => element.innerText),
        layers: all(".grid .name").map(element => element.innerText),
        cells: all(".cell").length,
        alarms: all(".cell").filter(cell => frames[0].getComputedStyle(cell).color == "rgb(255, 255, 255)")
            .map(cell => cell.title),
        cards: all("article h3").map(element => element.firstChild.textContent),
        pictures: all("svg").filter(isWide).length,
        pictureText: all("svg text").map(element => element.textContent),
        deadLinks: all("a").filter(link => !page.querySelector(link.getAttribute("href"))).length,
        foreign: all("script, img, link, iframe, object").length,
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    }));
};
</script>
]]

local function in_browser(page, width)
    local chromium, folder = needs.program("chromium"), scratch.folder()
    files.write_atomic(folder .. "/report.html", files.read(page))
    files.write_atomic(folder .. "/probe.html", PROBE:format(width))
    local result = process.run({
        chromium,
        "--headless",
        "--no-sandbox", -- it does not start as root with one
        "--disable-gpu",
        "--disable-background-networking",
        "--allow-file-access-from-files",
        "--user-data-dir=" .. folder .. "/profile",
        "--dump-dom",
        "file://" .. folder .. "/probe.html",
    }, { timeout = 120 })
    local encoded = assert(result.stdout:match('<pre id="found">([^<]+)'), result.stderr)
    return json.decode((encoded:gsub("%%(%x%x)", function(digits)
        return string.char(tonumber(digits, 16))
    end)))
end

local function hostile_report()
    local layers = { [SCRIPT] = recordings.coarse_layer(), [FORMULA] = recordings.layer() }
    local metadata = { model = SCRIPT, text = SCRIPT, [FORMULA .. ".module"] = SCRIPT }
    return vea.report(recordings.save(layers, metadata), { device = "cpu", guard = false })
end

describe("a report's page", function()
    it("shows the answer, every head and the pictures in a browser", function()
        local found =
            in_browser(recordings.page_of(vea.report(recordings.with_coarse_head(), recordings.bare)), 1100)
        assert.equal("Not safe in 1 of 3 layers", found.verdict)
        assert.equal('with vea_torch.swap(plan="plan.json"):\n    output = model(tokens)', found.code[1])
        assert.matches('swap("hopper", skip=["layers.10"],', found.code[#found.code], 1, true)
        assert.same({ "layers.0", "layers.2", "layers.10" }, found.layers)
        assert.same({ 12, 1, 7 }, { found.cells, #found.alarms, found.pictures })
        assert.matches("^layers.10, head 2: ", found.alarms[1])
        assert.same({ 6, "layers.10, head 2" }, { #found.cards, found.cards[1] })
        assert.same({ 0, 0, 0 }, { found.deadLinks, found.foreign, found.overflow })
    end)

    it("shows names as text in a browser, and fits a phone", function()
        local found = in_browser(recordings.page_of(hostile_report()), 390)
        assert.same({ SCRIPT, FORMULA }, found.layers)
        assert.equal(SCRIPT .. ": Not safe in 1 of 2 layers", found.title)
        assert.matches(FORMULA, table.concat(found.pictureText), 1, true)
        assert.same({ 0, 0 }, { found.foreign, found.overflow })
    end)

    it("refers to nothing outside itself, and keeps names as text in its CSV too", function()
        local report, table_path = hostile_report(), scratch.file("heads.csv")
        local page = files.read(recordings.page_of(report))
        for target in page:gmatch('href="([^"]*)') do
            assert.is_truthy(target:find("^#") or target:find("^data:image/png"), target)
        end
        for _, foreign in ipairs { "<script", "<img", "<link", "url%(", "@import" } do
            assert.is_nil(page:find(foreign), foreign)
        end
        report:save(table_path)
        assert.matches("\n'=1+1,0,0,", files.read(table_path), 1, true)
    end)

    it("shortens long names to the part in which they differ", function()
        local function labels(...)
            local layers, found = {}, {}
            for index, name in ipairs { ... } do
                layers[index] = { name = name, problem = recordings.layer() }
            end
            local page = files.read(recordings.page_of(vea.report(layers, { worst_heads = 1 })))
            for label in page:gmatch('<th class="name"[^>]*>([^<]*)') do
                found[#found + 1] = label
            end
            return found
        end
        assert.same({ "h.9", "h.10" }, labels("model.h.9.attn", "model.h.10.attn"))
        assert.same({ "h.9.self", "h.9.cross", "first" }, labels("h.9.self", "h.9.cross", "first"))
    end)

    it("has lines for the REPL that give the head's budget", function()
        local layers = { ["layers.0"] = recordings.layer(), ["layers.1"] = recordings.coarse_layer() }
        for _, reading in ipairs {
            {},
            { only = { "layers.1" }, causal = "top_left" },
            { names = { "q", "k", "v" } },
        } do
            local report = vea.report(recordings.save(layers), options.merge(reading, { worst_heads = 1 }))
            local lines = files.read(recordings.page_of(report)):match("</summary><pre>(.-)</pre>")
            local result = program.run({}, { input = lines:gsub("&quot;", '"') .. "\n" })
            local expected = tostring(report.worst_heads[1].budget):match("^[^\n]*")
            assert.equal(expected, result.stdout:match("^[^\n]*"), result.stderr)
        end
    end)
end)
