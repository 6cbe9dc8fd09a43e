--- What an install holds, and where under its prefix. No file names the prefix, so the tree can be moved.

local completions = require "vea.install.completions"
local errors = require "vea.base.errors"
local files = require "vea.base.files"
local lfs = require "lfs"
local manual = require "vea.install.manual"
local paths = require "vea.base.paths"
local process = require "vea.base.process"
local usage = require "vea.install.usage"
local version = require "vea.base.version"

local M = {}

local SONAME = "libvea.so.1"

--- Under the prefix, and in the checkout.
local COPIES = {
    ["include/vea.h"] = "core/vea.h",
    ["include/vea"] = "core/vea",
    ["share/vea/experiments"] = "experiments",
    ["share/vea/benchmarks"] = "benchmarks",
    ["share/doc/vea/CHANGELOG.md"] = "CHANGELOG.md",
    ["share/doc/vea/docs"] = "docs",
    ["share/doc/vea/README.md"] = "README.md",
    ["share/doc/vea/LICENSE"] = "LICENSE",
    ["share/doc/vea/NOTICE"] = "NOTICE",
}

--- The Debian packages whose code is linked into the program, and whose licences must go with it.
local LINKED_PACKAGES = {
    "fonts-dejavu-core", "libbsd0", "libedit2", "libgomp1", "libjansson-dev", "libluajit-5.1-dev", "libmd0",
    "libminizip-dev", "libpng-dev", "libstb-dev", "libtinfo6", "lua-argparse", "lua-busted", "lua-cliargs",
    "lua-dkjson", "lua-filesystem", "lua-luassert", "lua-mediator", "lua-penlight", "lua-say", "lua-system",
    "lua-term", "zlib1g",
}

local PKG_CONFIG = [[
prefix=${pcfiledir}/../..
kerneldir=${prefix}/include/vea/kernels

Name: vea
Description: Low-bit attention kernels and their bit-exact CPU models
Version: %s
Cflags: -I${prefix}/include
Libs: -L${prefix}/lib -Wl,-rpath,${prefix}/lib -lvea
]]

--- Copies with install(1), which can replace a running program, and sets modes whatever the umask.
---@param source string
---@param target string
---@param flags? string[]
local function place(source, target, flags)
    local mode = (lfs.attributes(source, "permissions") or ""):find("x") and "755" or "644"
    process.output { "install", "-D", "-T", "-m", mode, source, target, unpack(flags or {}) }
end

---@param name string
---@return boolean
local function is_leftover(name)
    return name == "build" or name == "__pycache__" or name:sub(1, 1) == "." or name:sub(-9) == ".egg-info"
end

---@param source string
---@param target string
---@param extensions? table<string, boolean> of the files to take; all by default
local function place_all(source, target, extensions)
    if lfs.attributes(source, "mode") ~= "directory" then
        if not extensions or extensions[paths.extension(source)] then
            place(source, target)
        end
        return
    end
    for _, name in ipairs(files.list(source)) do
        if not is_leftover(name) then
            place_all(source .. "/" .. name, target .. "/" .. name, extensions)
        end
    end
end

--- The files that are written rather than copied, by their place under the prefix.
---@return table<string, string>
local function generated_files()
    local pages = usage.collect()
    return {
        ["lib/pkgconfig/vea.pc"] = PKG_CONFIG:format(version.version),
        ["share/man/man1/vea.1"] = manual.page(pages),
        ["share/bash-completion/completions/vea"] = completions.bash(pages),
        ["share/zsh/site-functions/_vea"] = completions.zsh(pages),
        ["share/fish/vendor_completions.d/vea.fish"] = completions.fish(pages),
    }
end

--- Installs the running program and its checkout's files under `prefix`.
---@param prefix string
function M.install(prefix)
    local root = paths.checkout() or errors.raise("installing needs a checkout: run ./vea in one")
    prefix = paths.absolute(prefix)
    local build = paths.folder_of(paths.program())
    local stripping = { process.find("strip") and "--strip" }
    place(build .. "/vea", prefix .. "/bin/vea", stripping)
    place(build .. "/libvea.so", prefix .. "/lib/" .. SONAME, stripping)
    os.remove(prefix .. "/lib/libvea.so")
    process.output { "ln", "-s", SONAME, prefix .. "/lib/libvea.so" }
    for target, source in pairs(COPIES) do
        place_all(root .. "/" .. source, prefix .. "/" .. target)
    end
    place_all(root .. "/kernels", prefix .. "/include/vea/kernels", { h = true, cuh = true })
    for _, package in ipairs(LINKED_PACKAGES) do
        local licence = "/usr/share/doc/" .. package .. "/copyright"
        if paths.exists(licence) then
            place(licence, prefix .. "/share/doc/vea/third-party/" .. package)
        end
    end
    files.with_temporary_folder(function(folder)
        for target, text in pairs(generated_files()) do
            files.write_atomic(folder .. "/file", text)
            place(folder .. "/file", prefix .. "/" .. target)
        end
    end)
end

return M
