--- Recipes as variants: `vea.recipe`, the ready ones, and those of saved runs.

local core = require "vea.base.core"
local definitions = require "vea.recipes.definition"
local engine = require "vea.recipes.engine"
local errors = require "vea.base.errors"
local ffi = require "ffi"
local fields_module = require "vea.recipes.fields"
local json = require "vea.base.json"
local options = require "vea.base.options"
local pattern = require "vea.attention.pattern"
local printable = require "vea.base.printable"
local settings = require "vea.recipes.settings"
local traits = require "vea.recipes.traits"
local variants = require "vea.attention.variants"

---@class vea.RecipeDescription
---@field name string
---@field fields table<string, any>
---@field bits table<string, number>
---@field python? string
---@field looks_ahead? string
local Description = { __name = "recipe description" }

local M = {}

--- Starts the names of the ready ones, so that no user's recipe takes their place.
local READY = "recipes."

local ready = json.decode(ffi.string(core.C.vea_ready_recipes()))

--- The ready recipes' names, by their keys. Each becomes a variant when its name is first used.
---@type table<string, string>
M.recipes = {}
for key in pairs(ready) do
    M.recipes[key] = READY .. key
end

local CHECKPOINTS = { "qk", "m", "rescale", "d", "p", "pv", "ro", "reciprocal" }
local NAME = { type = "string" }
local OWN_FIELDS = { name = NAME, base = NAME }
local LONGEST_NAME, BLOCK_ROWS = 64, 64

--- A name that follows from an arithmetic alone.
---@param arithmetic string
---@return string
local function name_for(arithmetic)
    local hash = 0
    for index = 1, #arithmetic do
        hash = (hash * 257 + arithmetic:byte(index)) % (2 ^ 44 - 17)
    end
    return ("recipe_%011x"):format(hash)
end

---@param fields vea.RecipeFields
---@return string
local function arithmetic_of(fields)
    return "recipe " .. fields_module.as_lua(definitions.of(fields))
end

---@param name string
---@return vea.Variant?
local function registered_as(name)
    for _, known in ipairs(variants.variants()) do
        if known == name then
            return variants.find(name)
        end
    end
end

---@param fields vea.RecipeFields
---@param name? string
---@return string
local function register(fields, name)
    local arithmetic, tile_keys = arithmetic_of(fields), fields_module.describe(fields).tile_keys
    name = name or name_for(arithmetic)
    local earlier = registered_as(name)
    if earlier and earlier.kind ~= "recipe" then
        errors.raise("vea.recipe: the name '%s' is taken by a variant that is no recipe", name)
    elseif earlier and earlier.arithmetic ~= arithmetic and name ~= name_for(earlier.arithmetic) then
        register(definitions.fields(earlier.definition)) -- its runs find it by its arithmetic
    end
    return variants.register {
        name = name,
        kind = "recipe",
        summary = fields_module.as_lua(fields),
        arithmetic = arithmetic,
        definition = definitions.stored(fields),
        features = { "out_dtype", unpack(pattern.feature_names) },
        options = settings.schema(fields),
        checkpoints = CHECKPOINTS,
        traits = traits.of(fields),
        geometry = function()
            return { block_rows = BLOCK_ROWS, tile_keys = tile_keys, pv_dtype = "f64" }
        end,
        gpu_support = function(gpu)
            return engine.gpu_support(fields, gpu)
        end,
        run = function(problem, request)
            local applied = settings.applied(fields, request.options, request.out_dtype)
            local cause = applied.exact and problem.sizes.q_len > 1 and fields_module.looks_ahead(applied)
            if cause then
                errors.notice("the recipe's %s takes in other rows, so one pass differs from decoding", cause)
            end
            return engine.run(applied, problem, request)
        end,
    }
end

--- A new copy of a recipe's fields, and its full name.
---@param name any
---@param label string
---@return vea.RecipeFields, string
local function fields_of(name, label)
    local variant = variants.find(options.value(name, NAME, label))
    if variant.kind ~= "recipe" then
        local hint = ready[name] and ("; vea.recipes.%s imitates it"):format(name) or ""
        errors.raise("%s: '%s' is not a recipe%s", label, name, hint)
    end
    return definitions.fields(variant.definition), variant.name
end

--- Makes a variant from an arithmetic alone, and gives its name. What is left out is exact.
---   q, k, p, v    a rounding, as in `t:fake_quantize`, or a function from a tensor to its rounded values
---   smooth_q, smooth_k, smooth_v, balance, rotate, rotate_v   true to change the tensors before rounding
---   exact         `{ first, recent }`: how many of the first and of the latest keys a row reads unrounded
---   before_rope   `{ theta, dims, interleaved }`: K is rounded as it was before its rotary embedding
---   skip          `{ threshold, rows }`: leaves out the tiles whose weights are all that small
---   tile_keys     the keys in a tile of the online softmax (128)
---   maximum       P is relative to the "running" maximum (the default), or to its "tile"'s
---   exp           "exact", "linear", or a polynomial's coefficients for 2^x on [0, 1), the constant first
---   denominator   sums P before its rounding ("exact", the default), or the "rounded" P
---   accumulate    `{ format, rounding, step, flush }`, for the sums of P times V
---   output        a format; without one, `run.out` is f64
---   name          made from the fields, unless given. An earlier recipe of that name gives way
---   base          a recipe whose fields to start from; false removes one of them
---@param given table<string, any>
---@return string
function M.recipe(given)
    options.value(given, { type = "table" }, "vea.recipe: the fields")
    local own = options.check(options.pick(given, OWN_FIELDS), OWN_FIELDS, "vea.recipe")
    local name, base = own.name, own.base and fields_of(own.base, "vea.recipe: base") or {}
    if name and (name == "" or #name > LONGEST_NAME or name:find("%c") or name:sub(1, #READY) == READY) then
        local rule = 'one line of 1 to %d bytes that does not start with "%s"'
        errors.raise(
            "vea.recipe: name must be " .. rule .. ", not %s",
            LONGEST_NAME,
            READY,
            errors.show(name)
        )
    end
    local merged = options.merge(base, given)
    merged.name, merged.base = nil, nil
    return register(fields_module.check(merged, "vea.recipe"), name)
end

--- What a recipe is made of. Print it, or read its `fields`, its `python` source for `vea_torch`, and the
--- `bits` for each element of `q`, `k`, `p` and `v`, which count the scales, zero points and outliers at
--- `head_dim` (128). `looks_ahead` names a field through which one pass differs from decoding, if any does.
---@param name string
---@param given? { head_dim: integer? }
---@return vea.RecipeDescription
function M.describe_recipe(name, given)
    local schema = { head_dim = { type = "integer", min = 1, max = 2 ^ 30, default = 128 } }
    local head_dim = options.check(given, schema, "vea.describe_recipe").head_dim
    local fields, full_name = fields_of(name, "vea.describe_recipe: the recipe")
    local info, bits = fields_module.describe(fields, head_dim), {}
    for _, operand in ipairs(fields_module.operands) do
        bits[operand] = info[operand].bits > 0 and info[operand].bits or nil
    end
    local description = {
        name = full_name,
        fields = fields,
        bits = bits,
        python = fields_module.as_python(fields),
        looks_ahead = fields_module.looks_ahead(fields),
    }
    return setmetatable(description, Description)
end

---@return string
function Description:__tostring()
    return ("%s: vea.recipe %s"):format(self.name, fields_module.as_lua(self.fields))
end

printable.guard(Description)

--- Registers a ready recipe, by its name or its key, and gives its name; nil if there is none.
---@param key string
---@return string? name, string[] keys of all the ready ones
function M.ready(key)
    key = key:sub(1, #READY) == READY and key:sub(#READY + 1) or key
    return ready[key] and register(fields_module.check(ready[key], key), READY .. key), options.names(ready)
end

--- The recipe whose fields a word of the command line spells out; nil if the word is no table.
---@param word string
---@return string?
function M.of_word(word)
    if not word:find("^%s*{") then
        return nil
    end
    local function unquoted(_, name)
        errors.usage('the recipe: a name needs quotes, as in "%s"', name)
    end
    local chunk, failure =
        load("return " .. word, "=the recipe", "t", setmetatable({}, { __index = unquoted }))
    return M.recipe((chunk or errors.usage("%s", failure))())
end

--- Registers the recipe of a saved run, and points the run to it. It takes the place of no other.
---@param definition any
---@param run vea.Run
function M.restore(definition, run)
    local fields, name = definitions.fields(definition, run.options), run.variant
    local earlier = registered_as(name) or M.ready(name) and variants.find(name)
    run.arithmetic = arithmetic_of(fields)
    run.variant = register(fields, (not earlier or earlier.arithmetic == run.arithmetic) and name or nil)
end

return M
