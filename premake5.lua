-- The build, for premake4 and premake5 alike. `./vea` runs it; by hand:
--     premake4 --file=premake5.lua [--cuda=/usr/local/cuda --gpus=90a] gmake && make -C build

newoption { trigger = "cuda", value = "FOLDER", description = "Compile the kernels with this CUDA toolkit" }
newoption { trigger = "gpus", value = "LIST", description = "For these GPUs, out of: 80 89 90a 100 120" }
newoption { trigger = "sanitize", description = "Build under ASan and UBSan, in build/sanitize" }

local root = os.getcwd()
local cuda, gpus = _OPTIONS.cuda, _OPTIONS.gpus
assert(not cuda == not gpus, "--cuda and --gpus go together")
local build = _OPTIONS.sanitize and "build/sanitize" or "build"
local root_from_build = _OPTIONS.sanitize and "../.." or ".."

--- The folders that nvcc itself gives as `-I` or `-L`, each behind `flag`. Toolkits differ in their layout.
local function toolkit_folders(variable, flag)
    local nvcc = io.popen(('"%s/bin/nvcc" --dryrun -x cu -E /dev/null 2>&1'):format(cuda))
    local printed = nvcc:read("*a")
    nvcc:close()
    local line = printed:match("#%$ " .. variable .. "=([^\n]*)")
    assert(line or printed:find("#%$ "), "nvcc does not tell its paths: " .. printed)
    return ((" " .. (line or "")):gsub('(%s)("?)%-[IL]', "%1" .. flag .. "%2"))
end

local new_workspace = workspace or solution
new_workspace "vea"
configurations { "release" }
location(build)
language "C"
if symbols then
    symbols "On"
else
    flags { "Symbols" }
end
includedirs { "core", "kernels" }
defines { "_GNU_SOURCE" }
buildoptions {
    "-std=gnu11 -O3 -fopenmp -fPIC -fno-semantic-interposition",
    "-g1", -- lines for backtraces and profiles, without the time that it takes to track variables
    "-ffp-contract=off -fno-math-errno -fno-trapping-math", -- the models state every rounding themselves
    "-Wall -Wextra -Wshadow -Wno-psabi -Werror=implicit-function-declaration",
    "-ffile-prefix-map=" .. root_from_build .. "/=",
}
if _OPTIONS.sanitize then
    local sanitizers = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    buildoptions { sanitizers, "-O2 -fno-omit-frame-pointer" }
    linkoptions { sanitizers }
end

local function new_project(name, project_kind, sources)
    project(name)
    kind(project_kind)
    objdir(build .. "/objects/" .. name)
    targetdir(project_kind == "StaticLib" and build .. "/archives" or build)
    files(sources)
end

-- One archive a folder, because premake4 cannot tell equal base names apart within a project.
local archives = {}
local left_out = { ["core/program"] = true, [cuda and "core/device/none" or "core/device/cuda"] = true }
local library_archives = {} -- no file formats, whose libraries GPU machines often lack
local sources = os.matchfiles("core/**.c")
table.sort(sources)
for _, source in ipairs(sources) do
    local folder = path.getdirectory(source)
    local name = folder:gsub("/", "_")
    if not left_out[folder] and not table.contains(archives, name) then
        new_project(name, "StaticLib", { folder .. "/*.c" })
        if folder == "core/device/cuda" then
            buildoptions { toolkit_folders("INCLUDES", "-isystem"), ([[-DVEA_GPUS='"%s"']]):format(gpus) }
        end
        table.insert(archives, name)
        if not folder:find("^core/files") then
            table.insert(library_archives, name)
        end
    end
end

local kernels, fatbin_sources = {}, {}
for _, source in ipairs(cuda and os.matchfiles("kernels/**.cu") or {}) do
    if not source:find("^kernels/templates/") then
        table.insert(kernels, source)
        table.insert(fatbin_sources, build .. "/kernels/" .. path.getbasename(source) .. ".c")
    end
end
if #kernels > 0 then
    new_project("fatbins", "StaticLib", fatbin_sources)
    table.insert(archives, "fatbins")
    table.insert(library_archives, "fatbins")
end

-- The FFI and C callers look functions up by name, so unreferenced members must stay.
local function link_whole(names)
    links(names)
    local whole = "archives/lib" .. table.concat(names, ".a archives/lib") .. ".a"
    linkoptions { "-Wl,--whole-archive " .. whole .. " -Wl,--no-whole-archive" }
    if cuda then
        linkoptions { toolkit_folders("LIBRARIES", "-L"), "-lcudart_static" }
    end
end

new_project("program", "ConsoleApp", { "core/program/*.c", build .. "/embedded/resources.c" })
targetname "vea"
buildoptions { "-isystem /usr/include/luajit-2.1" }
link_whole(archives)
linkoptions {
    -- LuaJIT stands first, since lua-system's archive has its own copies of some of its functions.
    "-Wl,-E -static-libgcc -Wl,-Bstatic -Wl,--start-group -lluajit-5.1",
    "-llua5.1-filesystem -llua5.1-system -llua5.1-term -Wl,--end-group",
    "-ledit -ltinfo -lbsd -lmd -ljansson -lminizip -lpng16 -lz -lgomp",
    "-Wl,-Bdynamic -lm -ldl -lrt -pthread",
}

if _OPTIONS.sanitize then
    -- Or each of the specs' thousands of processes relocates UBSan's tables, and scans two runtimes.
    linkoptions { "-no-pie -static-libasan -static-libubsan" }
end

new_project("library", "SharedLib", {})
targetname "vea"
link_whole(library_archives)
linkoptions {
    "-Wl,--version-script=exports.map -Wl,-soname,libvea.so.1",
    "-Wl,--no-undefined -Wl,--as-needed -fopenmp -lm -ldl -lrt -pthread",
}

-- make prefers this name to Premake's Makefile, which lets us add the rules that premake4 cannot state.
if _ACTION == "gmake" then
    os.mkdir(root .. "/" .. build)
    local makefile = assert(io.open(root .. "/" .. build .. "/GNUmakefile", "w"))
    makefile:write(table.concat({
        "ROOT := " .. root_from_build,
        "CUDA := " .. (cuda or ""),
        "GPUS := " .. (gpus or ""),
        "KERNELS := " .. table.concat(kernels, " "),
        "include Makefile $(ROOT)/core/program/rules.mk $(ROOT)/kernels/rules.mk\n",
    }, "\n"))
    makefile:close()
end
