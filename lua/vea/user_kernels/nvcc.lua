--- Compiling a kernel's three builds with nvcc, unless the cache has them.

local cache = require "vea.user_kernels.cache"
local errors = require "vea.base.errors"
local files = require "vea.base.files"
local json = require "vea.base.json"
local lfs = require "lfs"
local paths = require "vea.base.paths"
local process = require "vea.base.process"
local resources = require "vea.base.resources"

local M = {}

-- What nvcc's errors name when a kernel was written for the headers of vea 0.2.
local OLD_NAMES = { "sight", "sees_a_key", "prototype", "hopper/", "vea_mask", "common/%S+: No such file" }
local UPGRADE_STEP = [[
If it was written for vea 0.2, follow "Upgrading" in CHANGELOG.md: `sight` is now `mask`, and `launch.mask` is
`launch.causal` where it is read as a number. Copy hopper again, with `vea new NAME --like hopper`.]]

---@param log string
---@return string
local function with_upgrade_step(log)
    for _, name in ipairs(OLD_NAMES) do
        if log:find(name) then
            return log .. "\n" .. UPGRADE_STEP
        end
    end
    return log
end

--- In the order of vea_build.
local BUILDS = { "PLAIN", "CLOCKS", "CAPTURE" }

--- Runs a command once for each build, side by side, each in a folder of its own under $0.
local EACH_BUILD = ([[
for build in %s; do
    mkdir "$0/$build"
    "$@" -DVEA_BUILD=$build --keep --keep-dir "$0/$build" -MMD -MF "$0/$build.d" -o "$0/$build.out" \
        >"$0/$build.log" 2>&1 || rm -f "$0/$build.out" &
done
wait]]):format(table.concat(BUILDS, " "))

local AS_CUBIN = { "-cubin" }

--- The three builds define the same names, and must not see each other's.
local AS_LIBRARY =
    { "-shared", "-Xcompiler", "-fPIC,-fno-gnu-unique", "-Xlinker", "-Bsymbolic,--no-undefined" }

--- The compiler: under $CUDA_HOME, on the PATH or in /usr/local/cuda, in the order in which the build looks.
---@return string?
local function find_nvcc()
    local function under(home)
        return home and home ~= "" and paths.exists(home .. "/bin/nvcc") and home .. "/bin/nvcc" or nil
    end
    return under(os.getenv("CUDA_HOME")) or process.find("nvcc") or under("/usr/local/cuda")
end

--- The folder of the headers that this program holds, written out at first use.
---@return string
local function header_folder()
    local names, texts = resources.list("kernels/"), {}
    for index, name in ipairs(names) do
        texts[index] = name .. "\n" .. resources.read(name)
    end
    local entry = "headers-" .. cache.digest(texts)
    if paths.exists(cache.path(entry)) then
        return cache.path(entry)
    end
    return cache.add(function(folder)
        for _, name in ipairs(names) do
            local path = folder .. name:sub(#"kernels" + 1)
            files.make_folder(paths.folder_of(path))
            files.write_atomic(path, resources.read(name) --[[@as string]])
        end
        return entry
    end)
end

--- The files that the builds read, from their make rules, but for the compiler's own and those in `folder`.
---@param folder string
---@param toolkit string
---@return string[]
local function files_read(folder, toolkit)
    local found, seen = {}, {}
    for _, build in ipairs(BUILDS) do
        local rule = files.read(("%s/%s.d"):format(folder, build)):gsub("\\\n", " "):gsub("\\ ", "\1")
        for word in rule:gsub("^.-%s:%s", ""):gmatch("%S+") do
            local path = paths.absolute((word:gsub("\1", " ")))
            if not seen[path] and path:sub(1, #folder) ~= folder and path:sub(1, #toolkit) ~= toolkit then
                seen[path], found[#found + 1] = true, path
            end
        end
    end
    return found
end

--- The name of the entry that a recipe makes from these files, as they are now; nil if one is gone.
---@param recipe string
---@param sources string[]
---@return string?
local function entry_name(recipe, sources)
    local texts = { recipe }
    for _, path in ipairs(sources) do
        if not paths.exists(path) then
            return nil
        end
        texts[#texts + 1] = path .. "\n" .. files.read(path)
    end
    return cache.digest(texts)
end

--- Which files a kernel includes is known only once it is compiled, so each recipe keeps their list.
---@param recipe string
---@return string?
local function cached(recipe)
    local list, sources = cache.path(recipe .. ".sources"), {}
    for path in (paths.exists(list) and files.read(list) or ""):gmatch("[^\n]+") do
        sources[#sources + 1] = path
    end
    local name = sources[1] and entry_name(recipe, sources)
    return name and paths.exists(cache.path(name)) and cache.path(name) or nil
end

--- Raises with the compiler's message if a build failed, and passes on its warnings if none did.
---@param folder string
---@param path string
local function relay_messages(folder, path)
    local function log(build)
        return (files.read(("%s/%s.log"):format(folder, build)):gsub("%s+$", ""))
    end
    for index, build in ipairs(BUILDS) do
        if not paths.exists(("%s/%s.out"):format(folder, build)) then
            local which = index > 1 and (" in its %s build"):format(build:lower()) or ""
            errors.raise("%s does not compile%s:\n%s", path, which, with_upgrade_step(log(build)))
        end
    end
    if log(BUILDS[1]) ~= "" then
        errors.notice("nvcc says:\n%s", log(BUILDS[1]))
    end
end

--- Of what the compiler left, keeps each build's cubin and library, and the kernels' parameters.
---@param folder string
---@param is_library boolean
local function keep_products(folder, is_library)
    local entries = json.object()
    for _, build in ipairs(BUILDS) do
        local stem = folder .. "/" .. build
        os.rename(stem .. ".out", stem .. (is_library and ".so" or ".cubin"))
        for _, name in ipairs(files.list(stem)) do
            if is_library and name:find("%.cubin$") and not name:find("_dlink%.") then
                os.rename(stem .. "/" .. name, stem .. ".cubin")
            elseif name:find("%.ptx$") and build == BUILDS[1] then
                for entry, list in files.read(stem .. "/" .. name):gmatch("%.entry%s+([%w_$]+)%s*(%b())") do
                    entries[entry] = select(2, list:gsub("%.param%s", ""))
                end
            end
        end
        files.remove(stem)
    end
    files.write_atomic(folder .. "/entries.json", json.encode(entries))
end

--- A kernel's builds, in the order of vea_build.
---@class vea.Compiled
---@field images string[] cubins
---@field libraries? string[] of a file with its own launcher
---@field entries table<string, integer> how many parameters each __global__ function has
---@field was_cached boolean

--- Compiles a kernel, or finds it in the cache.
---@param path string
---@param macros string preprocessor lines that come before the file
---@param flags string[]
---@param is_library boolean whether its host code is wanted too
---@return vea.Compiled
function M.compile(path, macros, flags, is_library)
    local nvcc = find_nvcc() or errors.raise("compiling %s needs nvcc, on the PATH or under $CUDA_HOME", path)
    ---@cast nvcc string
    local source, absolute = files.read(path), paths.absolute(path)
    local words = { nvcc, "-x", "cu", "-std=c++17", "-O3", "-lineinfo", "-I", header_folder(), unpack(flags) }
    for _, word in ipairs(is_library and AS_LIBRARY or AS_CUBIN) do
        words[#words + 1] = word
    end
    local recipe = cache.digest {
        process.output { nvcc, "--version" },
        table.concat(words, "\n"),
        flags[2] and lfs.currentdir() or "", -- the user's own flags may name folders from there
        os.getenv("NVCC_PREPEND_FLAGS") or "",
        os.getenv("NVCC_APPEND_FLAGS") or "",
        macros,
        absolute,
        source,
    }
    local function build(folder)
        local started = os.time()
        files.write_atomic(folder .. "/macros.h", macros)
        process.output {
            "sh",
            "-c",
            EACH_BUILD,
            folder,
            nvcc,
            "-include",
            folder .. "/macros.h",
            absolute,
            unpack(words, 2),
        }
        relay_messages(folder, path)
        keep_products(folder, is_library)
        local sources = files_read(folder, paths.folder_of(nvcc) .. "/../")
        local is_stale = files.read(path) ~= source
        for _, included in ipairs(sources) do
            is_stale = is_stale or (lfs.attributes(included, "modification") or math.huge) > started
        end
        files.write_atomic(cache.path(recipe .. ".sources"), table.concat(sources, "\n"))
        -- What was edited under the compiler gets a name that no later call looks for.
        return not is_stale and entry_name(recipe, sources) or cache.digest { recipe, folder }
    end
    local found = cached(recipe)
    local entry, compiled = found or cache.add(build), { images = {}, was_cached = found ~= nil }
    compiled.libraries, compiled.entries =
        is_library and {} or nil, json.decode(files.read(entry .. "/entries.json"))
    for index, name in ipairs(BUILDS) do
        compiled.images[index] = ("%s/%s.cubin"):format(entry, name)
        if is_library then
            compiled.libraries[index] = ("%s/%s.so"):format(entry, name)
        end
    end
    return compiled
end

return M
