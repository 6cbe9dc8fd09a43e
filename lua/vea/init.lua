--- The `vea` module. Each name loads its module at first use, so that the program starts at once.

--- Public name to the module that has a field of that name.
---@type table<string, string>
local homes = {
    tensor = "vea.tensors.create",
    zeros = "vea.tensors.create",
    randn = "vea.tensors.create",
    rand = "vea.tensors.create",
    arange = "vea.tensors.create",
    where = "vea.tensors.combining",
    cat = "vea.tensors.combining",
    compare = "vea.compare.metrics",
    expect = "vea.compare.metrics",
    first_divergence = "vea.compare.divergence",
    load = "vea.files.io",
    load_raw = "vea.files.io",
    save = "vea.files.io",
    load_problems = "vea.attention.problem_file",
    problem = "vea.attention.problem",
    generate = "vea.attention.generate",
    inputs = "vea.attention.inputs",
    run = "vea.runs.run",
    attention = "vea.runs.run",
    cache = "vea.cache.cache",
    recipe = "vea.recipes.recipe",
    describe_recipe = "vea.recipes.recipe",
    recipes = "vea.recipes.recipe",
    replay = "vea.runs.replay",
    load_run = "vea.runs.replay",
    variants = "vea.attention.variants",
    attributes = "vea.attention.attributes",
    gpus = "vea.attention.variants",
    bench = "vea.attention.bench",
    kernel = "vea.user_kernels.load",
    error_budget = "vea.explain.inputs_budget",
    check = "vea.check",
    heatmap = "vea.pictures.heatmap",
    histogram = "vea.pictures.histogram",
    chart = "vea.pictures.chart",
    mask_picture = "vea.pictures.mask",
    sweep = "vea.sweeps.sweep",
    load_results = "vea.sweeps.results",
    report = "vea.report.report",
    help = "vea.shell.help",
    cpu = "vea.attention.cpu",
    version = "vea.base.version",
}

return setmetatable({}, {
    homes = homes, -- for completion and help
    __index = function(vea, name)
        local home = homes[name]
        if home then
            local loaded = { [name] = require(home)[name] }
            require("vea.base.arity").guard(loaded, "vea.")
            vea[name] = loaded[name]
            return rawget(vea, name)
        end
    end,
})
