--- Loading a saved run, and running it again.

local divergence = require "vea.compare.divergence"
local errors = require "vea.base.errors"
local io_module = require "vea.files.io"
local launch = require "vea.attention.launch"
local options = require "vea.base.options"
local reader = require "vea.runs.reader"
local runs = require "vea.runs.run"
local variants = require "vea.attention.variants"

local M = {}

local REPLAY_SCHEMA = { device = launch.schema.device }

--- The run that `run:save` wrote, as it was, with its tensors on the CPU. Nothing is computed.
--- `run.device` and `run.gpu` say where it ran, and `run.saved` which vea and compiler made it.
---@param path string
---@return vea.Run
function M.load_run(path)
    options.value(path, { type = "string" }, "vea.load_run: the path")
    return runs.new(reader.read(path, io_module.load(path)))
end

--- Runs a loaded run again, with the same selections, and compares the two.
---@param saved vea.Run
---@param device string
---@return vea.Run
function M.run_again(saved, device)
    local variant = (variants.of_run(saved) or {}).name
    if not variant then
        errors.raise(
            "the variant %s is not here, and a file holds no code: add it first",
            errors.show(saved.variant)
        )
    elseif not saved.arithmetic then
        errors.notice("'%s' does not promise the same bits each time", variant)
    elseif variant ~= saved.variant then
        errors.notice(
            "the kernel %s is not here: using %s, which has its arithmetic",
            errors.show(saved.variant),
            variant
        )
    end
    local geometry = variants.geometry(variant, saved.sizes.head_dim, saved.sizes.v_dim)
    if saved.inputs and saved.causal and geometry.block_rows ~= saved.geometry.block_rows then
        errors.notice(
            "its blocks have another size than %s's, which can change bits under a causal mask",
            variant
        )
    end
    local only = { batch = saved.computed.batch, head = saved.computed.head, rows = saved.computed.rows }
    local capture = options.merge(saved.captured, { names = options.names(saved.checkpoints) })
    local run = runs.new(launch.again(saved, { device = device, only = only, capture = capture }, variant))
    run.divergence = divergence.first_divergence(saved, run)
    return run
end

--- Runs a saved run again, and gives the new run. If that differs from what was saved, it says where on
--- stderr and in `run.divergence`. Option: `device`, as in `vea.run`.
---@param path string
---@param given? { device: string? }
---@return vea.Run
function M.replay(path, given)
    local settings = options.check(given, REPLAY_SCHEMA, "vea.replay")
    local run = M.run_again(
        M.load_run(options.value(path, { type = "string" }, "vea.replay: the path")),
        settings.device
    )
    if run.divergence then
        errors.notice("the replay differs from %s: %s", path, run.divergence.message)
    end
    return run
end

return M
