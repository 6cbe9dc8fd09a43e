--- Changing JSON by its fields, since changed bytes seldom leave it JSON.

local json = require "vea.base.json"
local options = require "vea.base.options"

local M = { MISSING = {} }

M.ODD_VALUES =
    { M.MISSING, json.null, false, -1, 0, 3, 0.5, 2 ^ 31, 1e300, "", "%s\27", {}, { {} }, { 9, 1 } }

local WORDS = [[f64 f32 f16 bf16 e4m3 e5m2 i8 u8 i32 i64 nan inf -inf true bhnd bnhd bottom_right none cpu
    cuda cuda:9 hopper prototype reference block warp thread failure _nonfinite kv_lens clocks q k v row auto
    window mask bias block_mask q_lens cu_seqlens cu_seqlens_q cu_seqlens_k sinks registered recipe -1,0 1,1
    lua e2m1 e8m0 e9m40 e1m0 int2 uint32 nvfp4 mxfp8 stochastic zero linear tile outer interleave range]]
local ANY_VALUES =
    { true, 1, 2, 64, 65, 256, 2 ^ 16, 2 ^ 53, 1e-300, 3e38, "\194\155", "a\0b", ("a"):rep(300) }
for word in WORDS:gmatch("%S+") do
    ANY_VALUES[#ANY_VALUES + 1] = word
end

--- The values of a text that is JSON or JSON Lines.
function M.decode(text)
    local values = { (json.decode(text)) }
    if values[1] == nil then
        for line in text:gmatch("[^\n]+") do
            values[#values + 1] = json.decode(line) or json.null
        end
    end
    return values
end

function M.encode(values)
    local lines = {}
    for index, value in ipairs(values) do
        lines[index] = json.encode(value) .. "\n"
    end
    return table.concat(lines)
end

--- Every field under a value, at any depth, as `{ owner, key, name }`.
function M.list(value, name, fields)
    fields = fields or {}
    for _, key in ipairs(type(value) == "table" and options.names(value) or {}) do
        fields[#fields + 1] = { owner = value, key = key, name = (name or "") .. "." .. key }
        M.list(value[key], fields[#fields].name, fields)
    end
    return fields
end

function M.set(field, value)
    if value ~= M.MISSING then
        field.owner[field.key] = value
    else
        field.owner[field.key] = nil
    end
end

local function any(list)
    return list[math.random(#list)]
end

--- Replaces a value, as a key and as a value, everywhere: sizes and names must often change together.
local function replace_all(fields, old, new)
    for _, field in ipairs(fields) do
        if field.owner[field.key] == old then
            field.owner[field.key] = new
        end
        if field.key == old and type(old) == "string" and type(new) == "string" then
            field.owner[old], field.owner[new] = nil, field.owner[old]
        end
    end
end

local function change(fields)
    local field, other = any(fields), any(fields)
    local old, way = field.owner[field.key], math.random(8)
    local borrowed = json.decode(json.encode(other.owner[other.key]))
    local new = any { any(M.ODD_VALUES), any(ANY_VALUES), borrowed, other.key }
    new = new == M.MISSING and new or json.decode(json.encode(new))
    if way == 1 and type(old) == "number" then
        M.set(field, old + any { -1, 1, old })
    elseif way == 2 then
        field.owner[type(field.key) == "number" and #field.owner + 1 or tostring(any(ANY_VALUES))] = borrowed
    elseif way <= 4 and new ~= M.MISSING then
        replace_all(fields, way == 3 and field.key or old, new)
    else
        M.set(field, new)
    end
end

--- Another text, or nil to have bytes changed instead.
function M.mutate(text, seed)
    math.randomseed(seed)
    local values = M.decode(text)
    local fields = M.list(values)
    if #fields < 5 or math.random(5) == 1 then
        return nil
    end
    local ok, mutant = pcall(function()
        change(fields)
        return M.encode(values)
    end)
    return ok and mutant or nil -- a nest can grow too deep to write
end

return M
