--- `help(x)`: the documentation of calls and objects.

local doc_comments = require "vea.shell.doc_comments"
local errors = require "vea.base.errors"
local members = require "vea.shell.members"
local options = require "vea.base.options"

local M = {}

local LINE_WIDTH = 100

local GUIDE = [[
help(vea.run) or help("run") describes a call, and help(x) lists the fields and methods of any object.
To begin:
  problem = vea.generate { kind = "outliers" }
  run = vea.attention(problem, { capture = true })
  vea.compare(run.out, problem:exact().out)]]

---@param subject function
---@param prefix string what stands before its name, such as "vea."
---@return string
local function describe_function(subject, prefix)
    local comment = doc_comments.read(subject)
    if not comment then
        return "a function with no documentation here; Lua's own are in the Lua 5.1 Reference Manual"
    end
    local parts = { prefix .. comment.signature }
    for _, lines in ipairs { comment.text, comment.tags } do
        parts[#parts + 1] = lines[1] and "  " .. table.concat(lines, "\n  ")
    end
    return (table.concat(parts, "\n\n"):gsub(" +\n", "\n"))
end

--- One line for each function of an object: its name and the first sentence of its comment.
---@param object any
---@param prefix string
---@return string[]
local function list_functions(object, prefix)
    local names, width, lines = members.functions(object), 0, {}
    for _, name in ipairs(names) do
        width = math.max(width, #name)
    end
    for index, name in ipairs(names) do
        local comment = doc_comments.read(object[name])
        local summary = (comment and table.concat(comment.text, " ") or ""):gsub("([^.])%.%s.*", "%1.")
        local room = LINE_WIDTH - #prefix - width - 4
        summary = #summary > room and summary:sub(1, room - 3):gsub("%s+%S*$", "") .. " ..." or summary
        lines[index] = ("  %s%s%s  %s")
            :format(prefix, name, (" "):rep(width - #name), summary)
            :gsub("%s+$", "")
    end
    return lines
end

---@param object any
---@return string
local function describe_object(object)
    local fields = {}
    for _, name in ipairs(members.names(object)) do
        local field = members.get(object, name)
        fields[#fields + 1] = type(field) ~= "nil" and type(field) ~= "function" and name or nil
    end
    local lines = list_functions(object, getmetatable(object) and ":" or ".")
    table.insert(
        lines,
        1,
        errors.show(object) .. (fields[1] and ", with " .. table.concat(fields, ", ") or "")
    )
    return table.concat(lines, "\n")
end

--- A small object of each kind that vea makes, by the name that the docs give it.
---@return table<string, table>
function M.specimens()
    local vea = require "vea"
    local problem = vea.generate { q_len = 1, kv_len = 1, head_dim = 8 }
    local inputs = problem:quantize("reference")
    return {
        tensor = problem.q,
        problem = problem,
        inputs = inputs,
        run = vea.run("reference", inputs, { device = "cpu" }),
        cache = vea.cache { batch = 1, kv_heads = 1, head_dim = 8, max_tokens = 1, bits = 4, device = "cpu" },
        picture = vea.histogram(problem.q),
        results = require("vea.sweeps.results").new({ axes = {}, points = {} }, {}),
    }
end

---@param name string
---@return string
local function describe_name(name)
    local vea = require "vea"
    local word = name:match("([%w_]*)[()%s]*$")
    local is_method = name:find(":")
    if not is_method and type(members.get(vea, word)) == "function" then
        return describe_function(vea[word], "vea.")
    end
    local specimens, found, known = M.specimens(), {}, members.names(vea)
    for _, kind in ipairs(options.names(specimens)) do
        local wanted = not specimens[name:match("^[%w_]*")] or name:find("^" .. kind)
        for _, method in ipairs(members.functions(specimens[kind])) do
            known[#known + 1] = method
            if wanted and method == word then
                found[#found + 1] = describe_function(specimens[kind][method], kind .. ":")
            end
        end
    end
    if not found[1] then
        local nearest = options.nearest(word, known)
        local hint = nearest and ('did you mean "%s"?'):format(nearest) or "help() lists the calls"
        errors.raise("no help on %s; %s", errors.show(name), hint)
    end
    return table.concat(found, "\n\n")
end

--- The text that `help` prints.
---@param subject any
---@return string
function M.text(subject)
    local vea = require "vea"
    if rawequal(subject, nil) or rawequal(subject, vea) or subject == "vea" then
        return table.concat(list_functions(vea, "vea."), "\n") .. "\n\n" .. GUIDE
    elseif type(subject) == "string" then
        return describe_name(subject)
    elseif type(subject) ~= "function" then
        return describe_object(subject)
    end
    for _, value in next, vea do
        if rawequal(value, subject) then
            return describe_function(subject, "vea.")
        end
    end
    return describe_function(subject, "")
end

--- Prints the documentation of a function, or of a name such as "run" or "tensor:slice".
--- Given an object it lists the fields and methods, and given nothing, all of vea's calls.
---@param subject? any
function M.help(subject)
    print(M.text(subject))
end

return M
