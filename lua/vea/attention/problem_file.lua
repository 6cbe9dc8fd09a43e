--- Finding the attention problems in a user's file: what `--input` does.

local errors = require "vea.base.errors"
local files = require "vea.files.file"
local layouts = require "vea.files.layout"
local lfs = require "lfs"
local metadata = require "vea.files.metadata"
local names = require "vea.files.names"
local options = require "vea.base.options"
local paths = require "vea.base.paths"
local pattern = require "vea.attention.pattern"
local problems = require "vea.attention.problem"
local stored_pattern = require "vea.attention.stored_pattern"
local tensors = require "vea.tensors.tensor"
local text = require "vea.base.text"

--- A file, or a folder of .npy files.
---@class vea.TensorSource
---@field path string
---@field places table<string, any> has each tensor's name as a key
---@field metadata table<string, string>
---@field read fun(name: string, dtype: string?): vea.Tensor
---@field scalars table<string, string> the small tensors that hold settings, as text
---@field kept table<string, vea.Tensor> what has been read and may be shared

local M = {}

local OPTIONS = {
    causal = { type = "boolean", one_of = { "top_left", "bottom_right" } },
    layout = { one_of = { "bhnd", "bnhd" } },
    scale = { type = "number", min = 0 },
    names = { type = "string|table" },
    only = { type = "string|table" },
    dtype = { one_of = tensors.dtype_names },
}

--- An option that is a list, or one string with commas.
---@param value string|table|nil
---@param label string
---@return string[]?
local function list_of(value, label)
    if not value then
        return nil
    end
    local list = {}
    if type(value) == "string" then
        for item in value:gmatch("[^,]+") do
            list[#list + 1] = item
        end
        return list
    end
    for index, item in ipairs(value.q and { value.q, value.k, value.v } or value) do
        list[index] = options.value(item, { type = "string" }, "vea.load_problems: each of " .. label)
    end
    return list
end

---@param source vea.TensorSource
---@param group vea.NameGroup
---@param chosen table<string, any>
---@return table<string, any> fields for vea.problem
local function read_fields(source, group, chosen)
    local fields = stored_pattern.read(source, group.name, chosen)
    fields.layout = chosen.layout or metadata.setting(source.path, source.metadata, group.name, "layout")
    for _, role in ipairs { "q", "k", "v" } do
        fields[role] = source.read(group[role], chosen.dtype)
        local shape = fields[role].shape
        if #shape < 2 or #shape > 4 then
            errors.raise(
                "%s: %s has the shape %s, but %s needs rows and channels, and at most heads and a batch too",
                source.path,
                errors.show(group[role]),
                tensors.shape_text(shape),
                role
            )
        end
    end
    fields.layout = fields.layout or layouts.guess(source.path, fields.q, fields.k)
    for _, role in ipairs { "q", "k", "v" } do
        fields[role] = layouts.complete(fields[role], fields.layout)
    end
    return fields
end

---@param source vea.TensorSource
---@param group vea.NameGroup
---@param chosen table<string, any>
---@return vea.Problem
local function make_problem(source, group, chosen)
    local ok, problem = pcall(problems.problem, read_fields(source, group, chosen))
    if not ok then
        local cause = errors.cause(problem):gsub("^vea%.problem: ", "")
        local hint = cause:find("bottom_right", 1, true) and " (--causal takes either)" or ""
        errors.raise("%s: with %s: %s%s", source.path, names.some { group.q, group.k, group.v }, cause, hint)
    end
    return problem
end

---@param source vea.TensorSource
---@param chosen table<string, any>
---@return vea.NameGroup[]
local function select_groups(source, chosen)
    local given = list_of(chosen.names, "names")
    if given and #given ~= 3 then
        errors.raise("--names takes three names, as in Q,K,V, not %d", #given)
    end
    local groups = names.find_groups(source.path, options.names(source.places), given)
    local only = list_of(chosen.only, "only")
    if not only then
        return groups
    end
    local by_name, selected = {}, {}
    for _, group in ipairs(groups) do
        by_name[group.name] = group
    end
    for index, name in ipairs(only) do
        if not by_name[name] then
            local all = names.some(options.names(by_name))
            errors.raise("%s has no problem %s: it holds %s", source.path, errors.show(name), all)
        end
        selected[index] = by_name[name]
    end
    return selected
end

---@param source vea.TensorSource
---@param chosen table<string, any>
---@return { name: string, problem: vea.Problem }[]
---@return { name: string, reason: string }[]
local function find_problems(source, chosen)
    metadata.check_version(source.path, source.metadata, pattern.feature_names)
    local file_name = paths.base_name((source.path:gsub("/+$", ""))):gsub("(.)%.[^.]*$", "%1")
    local found, flagged = {}, {}
    for _, group in ipairs(select_groups(source, chosen)) do
        local name = text.printable(group.name == "" and file_name or group.name)
        local reason = metadata.unsupported(source.metadata, group.name)
        if reason then
            flagged[#flagged + 1] = { name = name, reason = text.printable(reason) }
        else
            found[#found + 1] = { name = name, problem = make_problem(source, group, chosen) }
        end
    end
    for _, call in ipairs(flagged) do
        local say = #found == 0 and errors.raise or errors.notice
        say("%s: %s is flagged as unsupported, and cannot be run: %s", source.path, call.name, call.reason)
    end
    return found, flagged
end

--- Adds to the metadata the settings that are saved as tensors, as numpy.savez(causal=True) does.
---@param source table<string, any> a vea.TensorSource but for `scalars` and `kept`
---@param shape_of fun(name: string): integer[]? nil where vea has no dtype
---@return vea.TensorSource
local function with_settings(source, shape_of)
    source.scalars, source.kept = {}, {}
    for name in pairs(source.places) do
        local shape = metadata.is_setting(name) and shape_of(name)
        local count = shape and 1
        for _, size in ipairs(shape or {}) do
            count = count * size
        end
        local is_mask = ("." .. name):sub(-#".mask") == ".mask"
        if shape and (is_mask and #shape == 0 or not is_mask and (count == 1 or count == 2)) then
            local values = source.read(name):reshape({ count }):totable()
            source.scalars[name] = text.exact(values[1]) .. (values[2] and "," .. text.exact(values[2]) or "")
        elseif shape and not is_mask and not name:find("%f[%a][qkv][._]") then
            errors.notice("%s: %s is not applied: it has %d elements", source.path, errors.show(name), count)
        end
    end
    source.metadata = options.merge(source.scalars, source.metadata)
    return source
end

---@param folder string
---@return vea.TensorSource
local function folder_source(folder)
    local places, shard = {}, nil
    for name in lfs.dir(folder) do
        if paths.extension(name) == "npy" then
            places[name:sub(1, -#".npy" - 1)] = folder .. "/" .. name
        end
        shard = paths.extension(name) == "safetensors" and name or shard
    end
    if shard and not next(places) then
        local message = "%s is a folder of safetensors files, such as a model's shards: name one, such as %s"
        errors.raise(message, folder, errors.show(shard))
    end
    local function read(name, dtype)
        return (files.with(places[name], function(file)
            return file:read(file.entries[1], dtype)
        end))
    end
    return with_settings({ path = folder, places = places, metadata = {}, read = read }, function(name)
        return (files.with(places[name], function(file)
            return file.entries[1].dtype and file.entries[1].shape
        end))
    end)
end

--- Finds the attention problems in a safetensors or .npz file, or in a folder of .npy files: tensors named
--- q, k, v or query, key, value, alone or by layer, in any letter case, with or without batch and head axes.
--- Gives a list of { name, problem }, and a list of { name, reason } for recorded calls that vea cannot run.
--- Options:
---   layout, causal, scale  as in vea.problem; each overrides the file's metadata
---   names  the names of q, k and v, or their endings in each layer: a list, or "Q,K,V"
---   only   a list of the problems to take, such as { "layers.3" }
---   dtype  as in vea.load
--- The names may also be queries, xq and their like, or a word of a longer name, such as Q7. The metadata's
--- keys are these. A layer's own, such as layers.3.scale, goes first, and a small tensor of that name counts:
---   layout                           bhnd or bnhd, or else bhsd, bshd, HND or NHD
---   mask, causal, is_causal          none, false, true, top_left or bottom_right
---   scale, sm_scale, softmax_scale   a number
---   window, window_size, softcap     as in vea.problem
---   sliding_window                   under a causal mask, n is the window { n - 1, 0 }
--- With no layout, it takes the one whose keys are at least twice its heads. A tensor `cu_seqlens` serves for
--- both offsets. Names that vea knows and cannot apply, such as attn_mask and alibi_slopes, get a notice.
---@param path string
---@param given? table<string, any>
---@return { name: string, problem: vea.Problem }[] problems
---@return { name: string, reason: string }[] flagged
function M.load_problems(path, given)
    options.value(path, { type = "string" }, "vea.load_problems: the path")
    local chosen = options.check(given, OPTIONS, "vea.load_problems")
    if lfs.attributes(path, "mode") == "directory" then
        return find_problems(folder_source(path), chosen)
    end
    return files.with(path, function(file)
        if file.format == "npy" then
            errors.raise("%s holds one tensor: give the folder that holds q.npy, k.npy and v.npy", path)
        end
        local function read(name, dtype)
            return file:read(file.by_name[name], dtype)
        end
        local source = { path = path, places = file.by_name, metadata = file.metadata, read = read }
        source = with_settings(source, function(name)
            return file.by_name[name].dtype and file.by_name[name].shape or nil
        end)
        return find_problems(source, chosen)
    end)
end

return M
