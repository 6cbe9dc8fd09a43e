--- `vea check VARIANT|FILE.cu|FILE.py[:NAME]`

local M = {
    summary = "run the conformance suite on variants, .cu files or Python functions",
    common_flags = { "device" },
}

--- Declares the command's arguments.
---@param parser any
function M.configure(parser)
    parser:argument("variant", "Variants, FILE.cu or FILE.py[:NAME]."):args("+")
    parser:option("--model", "The variant whose CPU model gives the right bits, or `none`. Default: its own.")
    parser
        :option("--bits", "What a kernel with no model is held to, or the bits of `decode`. Default: 8.")
        :choices { "2", "3", "4", "8", "16" }
    parser
        :option("--dtype", "What a Python function is fed; e4m3 is for a paged cache. Default: bf16.")
        :choices { "bf16", "f16", "f32", "f64", "e4m3" }
    parser
        :option("--like", "The variant, recipe or file whose error a Python function should have.")
        :argname("VARIANT")
    parser:option("--page-size", "Those to try on a paged kernel. Default: 1,16,64,256."):argname("A,B")
    parser:option("--groups", "Some of those that the report lists, such as masks,hard."):argname("A,B")
    parser
        :option("--seed", "Of the values, and of the crossed cases. Default: 0.")
        :argname("N")
        :convert(tonumber)
    parser
        :option(
            "--timeout",
            "The seconds after which a case has hung. Default: 5; for Python 30, or 120 on a GPU."
        )
        :convert(tonumber)
    parser
        :option("--save", "Where a failure goes, or `false`. Default: NAME-failure.safetensors.")
        :argname("FILE")
    parser:option("-D --define", "A macro for the .cu files."):argname("NAME[=VALUE]"):count("*")
end

--- A file for each kernel's failure: FILE for the first, then FILE.2.safetensors and so on.
---@param path string
---@param words string[]
---@return (string|false)[]
local function declare_saves(path, words)
    local files, paths, saves = require "vea.base.files", require "vea.base.paths", {}
    for _, word in ipairs(words) do
        files.declare_input((word:gsub("%.py:[^/]*$", ".py")))
    end
    for index in ipairs(words) do
        saves[index] = path ~= "false" and (index == 1 and path or paths.labelled(path, index))
        if saves[index] then
            files.declare_output(saves[index], "run", "--save " .. saves[index])
        end
    end
    return saves
end

--- The items of a flag such as a,b. Those that are numbers become numbers.
---@param text? string
---@return any[]?
local function items(text)
    local list = text and {}
    for item in (text or ""):gmatch("[^,%s]+") do
        list[#list + 1] = tonumber(item) or item
    end
    return list
end

--- Runs the command.
---@param args table<string, any>
---@return integer
function M.run(args)
    local load = require "vea.user_kernels.load"
    local settings = { device = args.device, timeout = args.timeout, seed = args.seed }
    settings.model = args.model ~= "none" and args.model
    settings.bits, settings.groups = tonumber(args.bits), items(args.groups)
    settings.page_sizes = items(args.page_size)
    local defines, languages, status = {}, {}, 0
    for _, definition in ipairs(args.define) do
        defines[definition:match("^[^=]*")] = definition:match("=(.*)") or 1
    end
    for _, word in ipairs(args.variant) do
        languages[load.language(word) or "none"] = true
    end
    if (args.dtype or args.like) and not languages.python then
        require("vea.base.errors").usage("--dtype and --like are for a Python function, and none is named")
    elseif args.define[1] and not languages.cuda then
        require("vea.base.errors").notice("-D is for a .cu file, and none is named")
    end
    local of_files = {
        cuda = { defines = defines, like = settings.model or nil },
        python = { dtype = args.dtype, like = args.like },
    }
    local saves = args.save and declare_saves(args.save, args.variant) or {}
    for index, word in ipairs(args.variant) do
        local language = load.language(word)
        settings.save = saves[index]
        local check =
            require("vea.check").check(language and load.kernel(word, of_files[language]) or word, settings)
        print((index > 1 and "\n" or "") .. tostring(check))
        status = check.ok and status or 1
    end
    return status
end

return M
