local files = require "vea.base.files"
local needs = require "tests.support.needs"
local paths = require "vea.base.paths"
local process = require "vea.base.process"
local program = require "tests.support.program"
local scratch = require "tests.support.scratch"

local C_CALLER = [[
#include <stdio.h>
#include <vea.h>
int main(void) {
    vea_tensor tensor;
    vea_status status = vea_tensor_new(VEA_BF16, (vea_device){VEA_CPU, 0}, 1, (int64_t[]){-1}, &tensor);
    printf("%d %s\n", status == VEA_INVALID, vea_last_error());
}
]]

describe("an install", function()
    local prefix

    local function shell(line)
        local env = { P = prefix, PKG_CONFIG_PATH = prefix .. "/lib/pkgconfig" }
        return process.output({ "bash", "-ec", line }, { folder = scratch.folder(), env = env })
    end

    setup(function()
        local first = scratch.folder() .. "/first place"
        process.output { program.path, "install", first }
        prefix = scratch.folder() .. "/moved"
        assert(os.rename(first, prefix))
    end)

    it("names its version and commit, and finds its own experiments", function()
        assert.matches("^vea %d+%.%d+%.%d+ %(commit %w[%w-]*%)\n$", shell("$P/bin/vea --version"))
        assert.equal(prefix .. "/share/vea/experiments\n",
            shell([[ln -s $P/bin/vea link; ./link -e 'print(require("vea.base.paths").experiments())']]))
    end)

    it("finds its benchmarks from any folder", function()
        assert.matches("Times the CPU models", shell("$P/bin/vea benchmarks/cpu.lua --help"))
    end)

    it("finds its samples from any folder", function()
        assert.matches("layers%.8%.q", shell("$P/bin/vea inspect experiments/data/pythia-160m.safetensors"))
    end)

    it("runs the sweep from any folder", function()
        needs.plain_build()
        local printed = shell("$P/bin/vea experiments/sweep_scales.lua --device cpu")
        assert.matches("layers%.0.*Within bounds", printed)
    end)

    it("compiles a user's kernel", function()
        needs.plain_build()
        needs.program("nvcc")
        -- The template takes ten times as long, and compile_spec.lua compiles it with a copy of the program.
        local line = [[$P/bin/vea new mine >&2; grep '^#include' mine.cu >small.cu
            echo 'extern "C" __global__ void k(const __grid_constant__ vea_launch launch) {}' >>small.cu
            VEA_CACHE=cache $P/bin/vea -e 'print(vea.kernel "small.cu")']]
        assert.equal("small\n", shell(line))
    end)

    it("holds every header that a user's kernel includes", function()
        needs.program("nvcc")
        local line = [[echo '#include "user.cuh"' >k.cu; nvcc -std=c++17 -M -I $P/include/vea/kernels k.cu]]
        assert.matches("common/epilogue.cuh", shell(line), 1, true)
    end)

    it("needs no library but the C library's", function()
        needs.plain_build()
        needs.program("readelf")
        for name in shell("readelf -d $P/bin/vea"):gmatch("Shared library: %[([%a_]+)") do
            assert.is_truthy((" libc libm libdl librt libpthread ld "):find(" " .. name .. " "), name)
        end
    end)

    it("lets C call libvea.so through pkg-config", function()
        needs.plain_build()
        needs.program("pkg-config")
        local source = scratch.file("caller.c", C_CALLER)
        assert.equal("1 a tensor has a negative size: [-1]\n", shell("gcc -std=c11 -Wall -Wpedantic -Werror "
            .. source .. " $(pkg-config --cflags --libs vea); ./a.out"))
        assert.equal(files.read("kernels/contract.h"),
            shell("cat $(pkg-config --variable=kerneldir vea)/contract.h"))
    end)

    it("has a man page that covers the commands", function()
        needs.program("groff")
        local page = shell("groff -man -ww -Tascii -P-cbou $P/share/man/man1/vea.1 2>&1")
        assert.matches("vea package\n +Usage: vea package", page)
        assert.is_nil(page:find("warning"))
    end)

    it("completes commands, flags and files in bash", function()
        local function complete(words)
            return shell("touch packed.lua; . $P/share/bash-completion/completions/vea; COMP_WORDS=(vea "
                .. words .. '); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _vea || true; echo "${COMPREPLY[@]}"')
        end
        assert.equal("package packed.lua\n", complete("pack"))
        assert.equal("--tags\n", complete("test --ta"))
    end)

    it("says what needs a checkout, and where it cannot write", function()
        assert.matches("needs a checkout", shell("$P/bin/vea install again 2>&1 || test $? = 1"))
        local refused = program.run { "install", scratch.file("a file", "") }
        assert.equal(1, refused.status)
        assert.matches("a file.*Not a directory", refused.stderr)
    end)
end)

describe("the program", function()
    it("holds every Lua module that it needs", function()
        local env = { LUA_PATH = "/nowhere/?.lua", LUA_CPATH = "/nowhere/?.so" }
        local result = program.run({ "test", "tests/base/options_spec.lua" }, { env = env })
        assert.matches("%d+ passed, 0 failed", result.stdout .. result.stderr)
        result = program.lua([[for _, name in ipairs(require("vea.base.resources").modules("vea.")) do
            require(name) end]], { env = env })
        assert.same({ 0, "" }, { result.status, result.stderr })
    end)
end)

describe("vea package", function()
    it("builds a .deb and a tarball with the same working tree", function()
        needs.plain_build()
        needs.program("dpkg-deb")
        local folder = scratch.folder()
        local deb, tarball = process.output({ program.path, "package", folder }):match("(.-)\n(.-)\n")
        process.output { "dpkg-deb", "--extract", deb, folder .. "/deb" }
        process.output { "tar", "-xf", tarball, "-C", folder }
        process.output { "diff", "-r", folder .. "/deb/usr", (tarball:gsub("%.tar%.gz$", "")) }
        local unpacked = folder .. "/deb/usr/bin/vea"
        assert.equal("6\n", process.output { unpacked, "-e", "print(vea.tensor(6):get())" })
        assert.is_true(paths.exists(folder .. "/deb/usr/share/vea/experiments/data/smollm2-135m.safetensors"))
        assert.equal(require("vea").version .. "\n", process.output { "dpkg-deb", "--field", deb, "Version" })
        local function glibc_minor(words)
            return tonumber(process.output(words):match(" 2%.(%d+)"))
        end
        -- A later glibc's headers rename common functions, so there the builder's version is the need.
        local builder = glibc_minor { "getconf", "GNU_LIBC_VERSION" }
        local needed = glibc_minor { "dpkg-deb", "--field", deb, "Depends" }
        assert.is_true(needed <= (builder <= 37 and 34 or builder), needed)
    end)
end)
