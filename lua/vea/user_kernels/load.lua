--- `vea.kernel`: from a user's file to a variant.

local callables = require "vea.user_kernels.python.callable"
local compile = require "vea.user_kernels.compile"
local invocation = require "vea.base.invocation"
local options = require "vea.base.options"
local paths = require "vea.base.paths"

local M = {}

--- "cuda" for FILE.cu, "python" for FILE.py[:NAME], and nil for a variant's name.
---@param word string
---@return "cuda"|"python"|nil
function M.language(word)
    return callables.parse(word) and "python" or paths.extension(word) == "cu" and "cuda" or nil
end

--- Adds a kernel of your own as a variant, and gives the variant's name, which every call accepts.
---
--- FILE.py[:NAME] is a function f(q, k, v, ...) on PyTorch tensors, by default `attention`. It runs in a
--- child process, with $VEA_PYTHON or else python3. One that has a `page_table` or `block_table` is called as
--- flash_attn_with_kvcache would be, and its runs take the option `page_size`, 16 by default.
---   dtype         what it is fed: "bf16" (the default), "f16", "f32", "f64", or "e4m3" for a paged cache
---   bits          the precision that it is held to: 2, 3, 4, 8 (the default) or 16
---   like          a variant, recipe or file whose error it should have
---   timeout       the seconds after which a call has hung: 600 by default
---
--- Any other file is compiled against the kernel contract, or taken from the cache. It may state the options
--- down to `entry` itself, in comments such as `// vea: like = hopper, threads = 256`.
---   like          the variant whose scales, tiles and CPU model it has: "reference" by default
---   features      those that it takes, between commas, such as "window,sinks": none by default
---   launch        "grid" (the default), "own" for the file's vea_launcher, or "like" for that of `like`
---   head_dim      the head size that it computes with, and the largest that it takes: 128 by default
---   threads       of a block: by default a warp for each warp's worth of rows
---   shared_bytes  its dynamic shared memory
---   block_rows, tile_keys   by default those of `like`. With others, it has no CPU model
---   warp_rows     the rows that a warp holds, for fragments and divergences: by default those of `like`
---   clock_roles   the role of each clock slot, between commas: by default those of `like`
---   entry         its __global__ function, if the file has several
---   defines       macros, such as `{ STAGES = 3 }`
---   flags         more words for nvcc
---   architecture  such as "sm_89": by default that of the first GPU, or else "sm_90a"
---
--- Both take `name`: by default the file's, followed by the function's or by the defines.
--- Builds are kept in $VEA_CACHE until a source, an option or nvcc changes. `threads` is 128 in a kernel like
--- "reference", and `head_dim` may be 64, 128, or 256 like "hopper". `tile_keys` goes up to 128.
---@param path string
---@param given? table<string, any>
---@return string
function M.kernel(path, given)
    options.value(path, { type = "string" }, "vea.kernel: the path")
    invocation.note_read((path:gsub("%.py:[^/]*$", ".py")))
    if M.language(path) ~= "python" then
        return compile.kernel(path, given)
    end
    local settings = options.check(given, callables.schema, "vea.kernel")
    return callables.kernel(
        path,
        options.merge(settings, { like = settings.like and M.variant(settings.like) })
    )
end

--- The variant that a word of a command means: a name, FILE.cu, FILE.py[:NAME] or a recipe's fields.
---@param word string
---@return string
function M.variant(word)
    return M.language(word) and M.kernel(word) or require("vea.recipes.recipe").of_word(word) or word
end

return M
