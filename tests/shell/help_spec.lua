local doc_comments = require "vea.shell.doc_comments"
local files = require "vea.base.files"
local help = require "vea.shell.help"
local members = require "vea.shell.members"
local options = require "vea.base.options"
local raises = require "tests.support.raises"
local scratch = require "tests.support.scratch"
local vea = require "vea"

--- Every public function by the name that the docs give it.
local function public_calls()
    local calls = {}
    for _, name in ipairs(members.functions(vea)) do
        calls["vea." .. name] = vea[name]
    end
    for kind, specimen in pairs(help.specimens()) do
        for _, name in ipairs(members.functions(specimen)) do
            calls[kind .. ":" .. name] = specimen[name]
        end
    end
    return calls
end

describe("help", function()
    it("describes every public call", function()
        local calls, undocumented = public_calls(), {}
        for _, name in ipairs { "vea.run", "tensor:slice", "problem:exact", "run:logits", "results:plot" } do
            assert.is_function(calls[name], name)
        end
        for _, name in ipairs(options.names(calls)) do
            local comment = doc_comments.read(calls[name])
            local described = comment and #table.concat(comment.text) >= 10
            if not (described and help.text(name):find(comment.text[1], 1, true)) then
                undocumented[#undocumented + 1] = name
            end
        end
        assert.same({}, undocumented)
    end)

    it("has every public call in the reference's index", function()
        local index, absent = files.read("docs/lua.md"), {}
        for _, name in ipairs(options.names(public_calls())) do
            local owner, call = name:match("^(%a+)[.:](.*)")
            local pattern = owner == "vea" and "`vea%." .. call .. "%f[^%w_]" or ":" .. call .. "%f[^%w_]"
            absent[#absent + 1] = not index:find(pattern) and name or nil
        end
        assert.same({}, absent)
    end)

    it("gives the signature, the text and the parameters", function()
        local text = help.text(vea.heatmap)
        assert.matches("^vea.heatmap%(tensor, options%)\n\n  A heat map of a tensor", text)
        assert.matches("\n  tensor: vea.Tensor\n.*\n  returns vea.Picture$", text)
        assert.equal(text, help.text("heatmap"))
    end)

    it("lists the calls, and an object's fields and methods", function()
        assert.matches("\n  vea.sweep +Runs a function at every point", help.text())
        assert.matches("^a tensor, with device, dtype, shape\n.*\n  :slice +%u", help.text(vea.zeros { 1 }))
    end)

    it("reads the user's own comments", function()
        local source = "--- Doubles.\nlocal function twice(x) end\nreturn twice"
        for _, saved in ipairs { source, "\239\187\191" .. source:gsub("\n", "\r\n") } do
            assert.equal("twice(x)\n\n  Doubles.", help.text(dofile(scratch.file("mine.lua", saved))))
        end
        assert.matches("no documentation", help.text(string.rep))
    end)

    it("suggests the nearest name", function()
        raises('no help on "quantise"; did you mean "quantize"?', help.text, "quantise")
    end)
end)
