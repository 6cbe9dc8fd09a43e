--- `vea new NAME`

local M = { summary = "write a working kernel to start from, in CUDA or Triton" }

--- Declares the command's arguments.
---@param parser any
function M.configure(parser)
    parser:argument("name", "The file to write, with or without .cu or .py.")
    parser:mutex(
        parser:flag("--triton", "Write a Triton kernel."),
        parser
            :option("--like", "hopper or hopper_qk16 gives that kernel's own sources. Default: reference.")
            :argname("VARIANT")
    )
end

--- A word as a shell reads it.
---@param word string
---@return string
local function quoted(word)
    word = word:gsub("^%-", "./-")
    return word:find("[^%w_./+-]") and "'" .. word:gsub("'", [['\'']]) .. "'" or word
end

--- Runs the command.
---@param args table<string, any>
function M.run(args)
    local errors, files, paths = require "vea.base.errors", require "vea.base.files", require "vea.base.paths"
    local options, templates = require "vea.base.options", require "vea.user_kernels.templates"
    local given = paths.extension(args.name)
    local extension = (args.triton or given == "py" and not args.like) and "py" or "cu"
    local path = given == extension and args.name or args.name .. "." .. extension
    if #paths.base_name(path) == #extension + 1 then
        errors.usage("the kernel needs a name, as in `vea new my_kernel`")
    elseif given ~= extension and (given == "py" or given == "cu") then
        errors.usage("this kernel is a .%s file, and cannot be named %s", extension, args.name)
    end
    local like = options.value(args.like or "reference", { one_of = templates.likes }, "--like")
    local texts = templates.files(path, like)
    local names = options.names(texts)
    for _, name in ipairs { path, unpack(names) } do
        if require("lfs").symlinkattributes(name) then
            errors.raise("%s exists already: choose another name", name)
        end
    end
    for _, name in ipairs(names) do
        files.make_folder(paths.folder_of(name))
        files.write_atomic(name, texts[name], "source")
    end
    local more = names[2] and (" and %d headers beside it"):format(#names - 1) or ""
    local rival = extension == "py" and "hopper" or like
    print(
        ("wrote %s%s. Next:\n  vea check %s\n  vea bench %s %s"):format(
            path,
            more,
            quoted(path),
            quoted(path),
            rival
        )
    )
end

return M
