--- What a report saw of a model, and what it did not.

local recordings = require "vea.report.recording"
local text = require "vea.base.text"
local words = require "vea.report.words"

local M = {}

--- A sentence that lists the recorded modules, by model; nil if the recording does not name them.
---@param report vea.Report
---@return string?
function M.seen(report)
    local recording, models, by_model = report._recording, {}, {}
    for _, layer in ipairs(report.plan.layers) do
        if layer.module then
            local model = layer.model and text.printable(layer.model) .. ": " or ""
            models[#models + 1], by_model[model] = not by_model[model] and model or nil, by_model[model] or {}
            table.insert(by_model[model], recordings.label(recording, layer.name))
        end
    end
    for index, model in ipairs(models) do
        models[index] = model .. words.some(by_model[model])
    end
    return models[1] and "Modules seen: " .. table.concat(models, "; ")
end

--- What the verdict does not cover, in sentences.
---@param report vea.Report
---@return string[]
function M.not_seen(report)
    local recording, list, longest = report._recording, {}, 0
    local function add(applies, sentence, ...)
        list[#list + 1] = applies and sentence:format(...) or nil
    end
    for _, layer in ipairs(recording.layers) do
        for _, call in ipairs(layer.calls) do
            longest = math.max(longest, call.problem.sizes.kv_len)
        end
    end
    add(
        recording.unseen[1],
        "any attention in %s, which ran and never called scaled_dot_product_attention",
        words.some(recording.unseen)
    )
    add(
        recording.calls_left_out > 0,
        "%s that the recorder left out",
        text.counted(recording.calls_left_out, "call")
    )
    add(recording.metadata.interrupted, "what the model did after the recording was interrupted")
    add(report._reading.only, "the calls that `only` leaves out")
    add(report.last_rows, "all but the last %s of each call", text.counted(report.last_rows or 0, "row"))
    add(true, "other inputs, and contexts of more than %s", text.counted(longest, "key"))
    return list
end

return M
