--- The likely causes of failures, and the words for the traits of a shape that point to them.

local M = {}

--- By field of a shape, the most telling first. Any other is named, and taken for the cause.
M.fields = {
    {
        "stale",
        "when the stale slots hold large values",
        "slots past a sequence's length enter a scale, a maximum or a sum",
    },
    { "first_page", "with large page numbers", "page numbers are cut to a narrow integer" },
    { "shared", "when sequences share pages", "it takes each page to have one owner" },
    {
        "spare",
        "when the table lists a spare page after the last",
        "it reads the spare page, or takes the length from the table",
    },
    {
        "shuffled",
        "when the pages are out of order",
        "it ignores the page table, or takes a sequence's pages to be in order",
    },
    { "descales", "with descales", "`k_descale` or `v_descale` is ignored, swapped, or another head's" },
    { "softcap", "with `softcap`", "the cap is ignored, or is not cap * tanh(scale * q.k / cap)" },
    { "scale", "when `scale` is given", "the given softmax scale is ignored or misapplied" },
    { "window", "with `window`", "the window is ignored, or one of its edges is misplaced" },
    { "mask" },
    { "bias" },
    { "block_mask" },
    { "sinks" },
    { "v_dim", "when V has a head size of its own", "Q's head size is used for V" },
    { "packed", "with packed sequences", "the offsets of packed sequences" },
    { "q_lens" },
    { "causal", "under a causal mask", "the causal mask is ignored, misaligned or off by one" },
    { "strides", "when the tensors are not contiguous", "it ignores strides" },
    {
        "kv_lens",
        "when the sequences have lengths of their own",
        "it does not keep to each sequence's own length",
    },
}

local OVERFLOW =
    "the running maximum: it is missing, starts from 0, or does not rescale the sums when it rises"

--- By kind of values.
M.values = {
    uneven = { "when magnitudes differ between heads and tiles" },
    offset = { "when Q, K and V have means" },
    rising = { "when the logits rise along the keys", OVERFLOW },
    high = { "when the logits are large", OVERFLOW },
    low = {
        "when the logits are very negative",
        "hidden slots get a logit of 0 and not -inf, or the running maximum starts from 0",
    },
    steep = { "when the logits rise steeply along the keys", OVERFLOW },
}

M.grouped = "query heads are mapped to the wrong KV head: head h reads KV head h // (heads / kv_heads)"
M.heads = "a head gets the offset or the scale of another"
M.batch = "a sequence gets the pages, the offset or the scale of another"
M.queries = "the rows of several queries are mixed up, or masked without `causal`"
M.head_dim = "the last channels of such a head size, or a scale from its padded size"
M.page_size = "it assumes another page size"
M.misplaced = "keys or values are read from the wrong place"
M.gain = "a gain: the output is scaled, or the softmax's denominator has a term too many or too few"
M.temperature = "a wrong scale of the logits"
M.coarse = "rounding that is too coarse; if it is meant, check with fewer `bits`"
M.empty = "an empty sequence does not give zeros"
M.state = "it keeps state from call to call, such as scales or a plan, or is not repeatable"
M.channels = "a few channels are misplaced, left unwritten, or given a wrong scale"
M.last_gain = "the last page or tile has a wrong scale"

return M
