--- What a sweep's rows depend on besides its axes: the script's flags, and the files that it reads.

local checksums = require "vea.sweeps.checksums"
local files = require "vea.base.files"
local invocation = require "vea.base.invocation"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local grids = require "vea.sweeps.grid"

local M = {}

--- These say where the rows go or are computed, and not what they hold.
local NEUTRAL_FLAGS =
    { results = true, keep_rows = true, shard = true, csv = true, json = true, plot = true, device = true }
local OUTPUT_EXTENSIONS = { csv = true, json = true, jsonl = true, png = true, svg = true, html = true }

--- Whether a word of the command line seems to name a file that the script writes. A JSON file that vea did
--- not write is rather the script's configuration.
---@param word any
---@return boolean
local function names_an_output(word)
    return type(word) == "string" and OUTPUT_EXTENSIONS[paths.extension(word)] and files.kind(word) ~= "other"
        or false
end

--- The command line of a script with no parser, as the words of one flag.
---@param ignored table<string, boolean>
---@return string[]
local function plain_arguments(ignored)
    local words, kept, index = invocation.words(), {}, 1
    while words[index] do
        local word = tostring(words[index])
        local flag, has_value = word:match("^%-%-([^=]+)(=?)")
        if flag and (NEUTRAL_FLAGS[flag] or ignored["--" .. flag]) then
            local takes_next = has_value == "" and not tostring(words[index + 1]):find("^%-%-")
            index = index + (takes_next and 1 or 0)
        elseif not ignored[word] and word ~= "--keep-rows" then
            kept[#kept + 1] = word
        end
        index = index + 1
    end
    return kept
end

--- The words or values of each flag that may change a row.
---@param ignored table<string, boolean>
---@return table<string, any[]>
local function values_by_flag(ignored)
    local by_flag = {}
    for name, given in pairs(invocation.flags or { arguments = plain_arguments(ignored) }) do
        if not (NEUTRAL_FLAGS[name] or ignored[name] or ignored["--" .. name:gsub("_", "-")]) then
            local values = {}
            for _, value in ipairs(type(given) == "table" and given or { given }) do
                if not names_an_output(value) then
                    table.insert(values, value)
                end
            end
            by_flag[name] = values[1] ~= nil and values or nil
        end
    end
    return by_flag
end

--- The script's flags, as settings.
---@param ignored table<string, boolean>
---@return table<string, vea.Scalar>
function M.flags(ignored)
    local settings = {}
    for name, values in pairs(values_by_flag(ignored)) do
        local kind = #values == 1 and type(values[1])
        if kind == "string" or kind == "boolean" or kind == "number" and math.abs(values[1]) < math.huge then
            settings[name] = values[1]
        else
            settings[name] = grids.spell(values)
        end
    end
    return settings
end

--- Fills `grid.inputs` with the files that the command line names and that vea has read. Gives a function
--- that adds those read since, and says if there were any.
---@param grid vea.Grid
---@param ignored table<string, boolean>
---@return fun(): boolean
function M.watch(grid, ignored)
    local inputs, known, seen, has_started = {}, {}, 0, false
    local function add(path, absolute)
        if known[absolute] or ignored[path] then
            return false
        end
        known[absolute], inputs[path] = true, checksums.of_file(absolute)
        return inputs[path] ~= nil
    end
    local function catch_up()
        local has_new = false
        for index = seen + 1, #invocation.uses do
            local use = invocation.uses[index]
            if not use.is_write then
                has_new = add(use.path, use.absolute) or has_new
            elseif has_started then
                known[use.absolute] = true -- what a point writes and reads back is no input
            end
        end
        seen = #invocation.uses
        return has_new
    end
    catch_up()
    grid.inputs, grid.read, has_started = inputs, options.merge(inputs), true
    for _, values in pairs(values_by_flag(ignored)) do
        for _, value in ipairs(values) do
            local path = type(value) == "string" and value:gsub("^%-%-[^=]*=", "")
            if path then
                add(path, paths.absolute(path))
            end
        end
    end
    return catch_up
end

--- How the files have changed since the rows in `path` were made; nil if they have not. Then the grid also
--- takes over the inputs that only those rows' points have read.
---@param earlier vea.Grid
---@param grid vea.Grid
---@param path string
---@return string?
function M.change(earlier, grid, path)
    if not earlier.inputs then
        local newer = checksums.newer_file(options.names(grid.read), path)
        return newer and ("its input %s is newer than it"):format(newer)
    end
    local before, now, unread = checksums.set_of(earlier.inputs), checksums.set_of(grid.inputs), {}
    for _, input in ipairs(options.names(earlier.inputs)) do
        local sum = earlier.inputs[input]
        if not now[sum] and checksums.of_file(input) ~= sum then
            return ("its input %s has changed or is gone"):format(input)
        end
        unread[input] = not now[sum] and sum or nil
    end
    local serves_new_points = #grid.points > #earlier.points and not next(unread)
    for _, input in ipairs(options.names(grid.read)) do
        if not before[grid.read[input]] and not serves_new_points then
            return ("it was made without the input %s"):format(input)
        end
    end
    for input, sum in pairs(unread) do
        grid.inputs[input] = sum
    end
end

return M
