--- The `qk` checkpoint in nats. A variant with no inputs captures it so.

local core = require "vea.base.core"
local precision = require "vea.attention.precision"
local subject = require "vea.attention.subject"
local tensors = require "vea.tensors.tensor"
local variants = require "vea.attention.variants"

local M = {}

---@param run vea.Run
---@param batch integer
---@param head integer
---@param qk vea.Tensor [tile, row, key], changed in place
local function convert(run, batch, head, qk)
    local rows = run.captured.rows
    for _, part in
        ipairs(run.inputs and precision.parts(run, { batch = batch, head = head, rows = rows }) or {})
    do
        local place, scores =
            subject.new(run, part), qk:slice(1, part.rows[1] - rows[1], part.rows[2] - rows[1])
        if not precision.view(run, part).inputs then
            place.variant = variants.find(assert(subject.variant_for(run))).handle -- for its tiles
        end
        core.call("vea_qk_to_logits", place, run.captured.tiles[1], tensors.struct(scores))
    end
end

---@param run vea.Run
---@param tensor vea.Tensor
---@param batch integer
---@param head integer
---@return vea.Tensor
local function head_of(run, tensor, batch, head)
    return tensor:select(0, batch - run.captured.batch[1]):select(0, head - run.captured.head[1])
end

--- One head's logits, [tile, row, key], on the CPU.
---@param run vea.Run
---@param batch integer
---@param head integer
---@return vea.Tensor
function M.of_head(run, batch, head)
    local logits = head_of(run, run.checkpoints.qk, batch, head):to("cpu"):clone()
    convert(run, batch, head, logits)
    return logits
end

--- All that was captured, on the CPU.
---@param run vea.Run
---@return vea.Tensor
function M.of_run(run)
    local logits = run.checkpoints.qk:to("cpu"):clone()
    for batch, head in subject.heads(run.captured) do
        convert(run, batch, head, head_of(run, logits, batch, head))
    end
    return logits
end

return M
