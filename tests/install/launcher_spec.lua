local files = require "vea.base.files"
local needs = require "tests.support.needs"
local program = require "tests.support.program"
local scratch = require "tests.support.scratch"

--- Stand-ins for the tools, so that the launcher's decisions show in a log and take no time.
local TOOLS = {
    ["dpkg-query"] = 'for word; do :; done; [ "$word" = "${MISSING:-}" ] || echo installed',
    ["apt-get"] = 'echo "apt-get $*" >>"$LOG"',
    id = 'echo "${USER_ID:-0}"',
    nvcc = 'echo "Cuda compilation tools, release ${NVCC_VERSION:-13.0}, V13.0.88"',
    ["nvidia-smi"] = '[ -n "${PRESENT:-}" ] || { echo No devices; exit 6; }; printf "%s\\n" $PRESENT',
    premake4 = 'echo "premake4 $*" >>"$LOG"',
    sudo = 'echo sudo >>"$LOG"; exec "$@"',
    make = [[echo "make${LUA_CPATH:-}${CC:-}${LDFLAGS:-}" >>"$LOG"; echo noise; sleep "${MAKE_SECONDS:-0}"
        [ -z "${MAKE_FAILS:-}" ] || exit 2
        cp /bin/echo build/vea.new; mv build/vea.new build/vea; touch build/libvea.so]],
}

describe("the launcher", function()
    local root

    --- Gives the result, and the tools that ran.
    local function launch(line, env)
        env = require("vea.base.options").merge({
            PATH = root .. "/bin:" .. os.getenv("PATH"),
            LOG = root .. "/log",
            CC = false,
            CUDA_HOME = false,
            LDFLAGS = false,
            VEA_CUDA = false,
            VEA_GPUS = false,
            VEA_NO_BUILD = false,
            VEA_PREMAKE = false,
            VEA_SANITIZE = false,
        }, env or {})
        files.write_atomic(env.LOG, "")
        local result = program.shell(line, { folder = root, env = env })
        return result, files.read(env.LOG)
    end

    before_each(function()
        root = scratch.folder() .. "/a checkout"
        for _, folder in ipairs { "bin", "core", "kernels", "lua" } do
            files.make_folder(root .. "/" .. folder)
        end
        for name, script in pairs(TOOLS) do
            files.write_atomic(root .. "/bin/" .. name, "#!/bin/sh\n" .. script .. "\n")
        end
        files.write_atomic(root .. "/vea", files.read("vea"))
        assert.equal(0, launch("chmod +x vea bin/*; touch premake5.lua core/a.c").status)
    end)

    it("builds only what is stale, and keeps stdout for the program", function()
        local first, tools = launch("ln -s ../vea lua/link; cd /; \"${LOG%/log}/lua/link\" 'a  b'")
        assert.equal("a  b\n", first.stdout)
        assert.equal("premake4 --file=premake5.lua gmake\nmake\n", tools)
        local second, no_tools = launch("./vea")
        assert.same({ "\n", "", "" }, { second.stdout, second.stderr, no_tools })
        assert.equal("make\n", select(2, launch("sleep 0.02; touch core/a.c; ./vea")))
        assert.matches("^premake4.*make\n$", (select(2, launch("sleep 0.02; mv core/a.c core/b.c; ./vea"))))
    end)

    --- The GPUs that a launch configures the build for; nil if it leaves the build as it is.
    local function configured(line, env)
        local result, tools = launch(line, env)
        assert.equal(0, result.status, result.stderr)
        return tools:match("%-%-gpus=(.-) gmake") or tools:find("premake4") and "none" or nil
    end

    it("adds the kernels of each GPU that it meets, and keeps them", function()
        assert.equal("none", configured("./vea"))
        assert.equal("90a", configured("./vea", { PRESENT = "9.0 9.0 7.5" }))
        assert.is_nil(configured("./vea", { PRESENT = "9.0" }))
        local elsewhere = "sed -i 1s/^/other/ build/present; ./vea"
        assert.is_nil(configured(elsewhere))
        assert.equal("80 90a 100 120", configured(elsewhere, { PRESENT = "12.1 8.6 10.3" }))
    end)

    it("builds the kernels that VEA_GPUS names, and all for an install or a package", function()
        assert.equal("89 90a", configured("./vea", { VEA_GPUS = "sm_90,89", PRESENT = "12.0" }))
        assert.equal("80 89 90a 100 120", configured("./vea", { VEA_GPUS = "all" }))
        assert.equal("none", configured("./vea", { VEA_GPUS = "none", PRESENT = "9.0" }))
        assert.equal("80 89 90a 100 120", configured("./vea install"))
        assert.equal("none", configured("./vea install", { VEA_CUDA = "0" }))
        assert.equal("80 89 90a 100 120", configured("./vea package"))
    end)

    it("refuses a VEA_GPUS that it cannot build", function()
        local result, tools = launch("./vea", { VEA_GPUS = "90a,hopper" })
        assert.same({ 1, "" }, { result.status, tools })
        assert.matches("VEA_GPUS has 'hopper', and must be all, none, or a list from 80", result.stderr)
        result, tools = launch("./vea", { VEA_GPUS = "90a", NVCC_VERSION = "12.4" })
        assert.same({ 1, "" }, { result.status, tools })
        assert.matches("older than 12.8: cannot build the kernels of VEA_GPUS=90a", result.stderr)
    end)

    it("builds the CPU models only with an old nvcc, and says so", function()
        local result, tools = launch("./vea", { NVCC_VERSION = "12.4", PRESENT = "9.0" })
        assert.matches("nvcc 12.4 is older than 12.8: building with the CPU models only", result.stderr)
        assert.equal("premake4 --file=premake5.lua gmake\nmake\n", tools)
    end)

    it("installs missing packages as root, and otherwise prints the command", function()
        local result, tools = launch("./vea", { MISSING = "libedit-dev", USER_ID = "1000" })
        assert.same({ 1, "" }, { result.status, tools })
        assert.matches("sudo apt-get install libedit-dev\n", result.stderr, 1, true)
        result, tools = launch("./vea", { MISSING = "libedit-dev" })
        assert.equal(0, result.status)
        assert.matches("install [^\n]* libedit%-dev\npremake4", tools)
    end)

    it("asks another user on a terminal, and installs only after a yes", function()
        needs.program("script")
        local function answer(word)
            local line = ("echo %s | script -qec ./vea /dev/null"):format(word)
            return launch(line, { MISSING = "libedit-dev", USER_ID = "1000" })
        end
        local result, tools = answer("")
        assert.matches("the build needs libedit%-dev.*%[y/N%]", result.stdout)
        assert.same({ 1, "" }, { result.status, tools })
        result, tools = answer("y")
        assert.equal(0, result.status)
        assert.matches("sudo\napt%-get [^\n]*install [^\n]* libedit%-dev\npremake4", tools)
    end)

    it("builds without the user's Lua paths", function()
        assert.matches("\nmake\n$", (select(2, launch("./vea", { LUA_CPATH = "/elsewhere/?.so" }))))
    end)

    it("builds with the user's compiler, unless that is conda's", function()
        local function tools_with(compiler)
            return select(2, launch("rm -f build/built; ./vea", { CC = compiler, LDFLAGS = " -L/own" }))
        end
        assert.matches("makeclang -L/own\n", tools_with("clang"), 1, true)
        assert.equal("make/usr/bin/gcc\n", tools_with("/env/bin/x86_64-conda-linux-gnu-cc"))
    end)

    it("never runs an old program after a failed build, but under VEA_NO_BUILD", function()
        launch("./vea; sleep 0.02; touch lua/a.lua")
        for _ = 1, 2 do
            local result = launch("./vea old", { MAKE_FAILS = "1" })
            assert.same({ 1, "" }, { result.status, result.stdout })
        end
        local result, tools = launch("./vea old", { VEA_NO_BUILD = "1" })
        assert.same({ "old\n", "" }, { result.stdout, tools })
    end)

    it("builds once for calls that come together", function()
        local result, tools = launch("./vea x & ./vea x & ./vea x; wait", { MAKE_SECONDS = "0.2" })
        assert.equal("x\nx\nx\n", result.stdout)
        assert.equal(1, select(2, tools:gsub("\nmake\n", "")))
    end)
end)

describe("premake5.lua", function()
    it("takes the toolkit's folders from nvcc", function()
        needs.program("premake4")
        local root = scratch.folder()
        files.make_folder(root .. "/bin")
        files.make_folder(root .. "/core/device/cuda")
        files.write_atomic(root .. "/core/device/cuda/a.c", "")
        files.write_atomic(root .. "/premake5.lua", files.read("premake5.lua"))
        files.write_atomic(root .. "/bin/nvcc", [[#!/bin/sh
            echo '#$ INCLUDES="-I/a b/include"'; echo '#$ LIBRARIES= "-L/c/stubs" "-L/c"']])
        local line = 'chmod +x bin/nvcc; premake4 --file=premake5.lua --cuda="$PWD" --gpus=90a gmake'
        local rules = program.shell(line .. "; cat build/*.make", { folder = root }).stdout
        assert.matches('-isystem"/a b/include"', rules, 1, true)
        assert.matches('-L"/c/stubs" -L"/c" -lcudart_static', rules, 1, true)
    end)
end)

describe("kernels/rules.mk", function()
    it("compiles a kernel for those of the GPUs that run it, and again if its command changes", function()
        needs.program("make")
        local root = scratch.folder()
        local setup = [[mkdir -p bin build kernels/sm90 kernels/decode; cp "$RULES" kernels; chmod +x bin/nvcc
            touch kernels/sm90/new.cu kernels/decode/any.cu; mkdir newer; cp -rp bin newer]]
        files.make_folder(root .. "/bin")
        files.write_atomic(root .. "/bin/nvcc", [[#!/bin/sh
            echo $(echo "$*" | grep -oE '(sm_[0-9]+a?|[a-z]+\.cu)') >>../log
            while [ "$1" != -o ]; do shift; done; touch "$2"]])
        program.shell(setup,
            { folder = root, env = { RULES = require("vea.base.paths").absolute("kernels/rules.mk") } })
        local function compiled(gpus, toolkit, kernels)
            local line = [[: >log; make -s -C build -f ../kernels/rules.mk fatbins ROOT=.. CUDA=%s GPUS="%s" \
                KERNELS="%s" VEA_NVCC_LAUNCHER= && cat log]]
            line = line:format(toolkit or "..", gpus, kernels or "kernels/sm90/new.cu kernels/decode/any.cu")
            return program.shell(line, { folder = root }).stdout
        end
        assert.equal("sm_80 any.cu\n", compiled("89"))
        assert.is_nil(files.read(root .. "/build/kernels/new.c"):find("VEA_EMBED"))
        assert.equal("sm_90a new.cu\nsm_80 sm_90a any.cu\n", compiled("89 90a"))
        assert.equal("", compiled("89 90a 120"))
        assert.equal("sm_90a any.cu\n", compiled("90a"))
        assert.equal("sm_90a new.cu\nsm_90a any.cu\n", compiled("90a", "../newer"))
        for _, name in ipairs { "other.cu", "reference.cu", "pipelined.cu", "copy.cu" } do
            files.write_atomic(root .. "/kernels/" .. name, "")
            local code = name == "copy.cu" and "sm_80 sm_90a " or "sm_89 sm_90a sm_100 sm_120 "
            assert.equal(code .. name .. "\n", compiled("80 89 90a 100 120", "..", "kernels/" .. name))
        end
    end)
end)
