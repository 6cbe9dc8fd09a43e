--- `vea diff A B`

--- A saved run, or else the tensors of any file.
---@param path string
---@return table
local function read(path)
    local named, metadata = require("vea.files.io").load(path)
    if require("vea.tensors.tensor").is(named) then
        return { out = named }
    end
    local is_run = metadata.format == require("vea.runs.format").NAME
    return is_run and require("vea.runs.replay").load_run(path) or named
end

--- What a tolerant comparison says of a dump whose bits differ from a run's; nil if it cannot be made.
---@param a table
---@param b table
---@return string?
local function second_opinion(a, b)
    local is_run = require("vea.compare.sides").is_run
    if is_run(a) == is_run(b) then
        return nil
    end
    local ok, found = pcall(require("vea.compare.divergence").first_divergence, a, b, { tolerant = true })
    if not ok then
        require("vea.base.errors").cause(found) -- any error but a refusal goes on its way
        return nil
    end
    return found and "Rounding does not explain it. With --tolerant, the " .. found.message
        or "The bits differ by no more than an 8-bit kernel's rounding explains: --tolerant finds nothing."
end

---@param parser table
local function configure(parser)
    parser:argument(
        "a",
        "A saved run, a file whose tensors are named as checkpoints or `out`, or `out` as .npy."
    )
    parser:argument("b", "Another.")
    parser:flag("--tolerant", "Name only what rounding cannot explain. One file must be a saved run.")
    parser:option("--bits", "The precision that --tolerant allows for (8)."):convert(tonumber)
    parser:option("--tile-keys", "The keys in a tile of the dump, if its shape does not say."):argname("N")
    parser:option("--units", "Of the dump's logits, maxima and lse (nats)."):choices { "nats", "log2" }
    parser:option("--variant", "For two plain files: the variant whose threads to name.")
    parser:option("--layout", "For two plain files: the layout of `out`."):choices { "bhnd", "bnhd" }
end

---@param args table<string, any>
---@return integer
local function run(args)
    local divergence, a, b = require "vea.compare.divergence", read(args.a), read(args.b)
    local settings = {
        tolerant = args.tolerant,
        bits = args.bits,
        tile_keys = tonumber(args.tile_keys) or args.tile_keys,
        units = args.units,
        variant = args.variant,
        layout = args.layout,
    }
    local found, is_tolerant =
        divergence.first_divergence(a, b, settings), divergence.is_tolerant(a, b, settings)
    local same = is_tolerant and "the arithmetics differ, and the runs agree within what rounding explains"
        or "all that both files hold has the same bits"
    print(found or ("no divergence: " .. same))
    local opinion = found and not is_tolerant and second_opinion(a, b)
    if opinion then
        print(opinion)
    end
    return found and 1 or 0
end

return {
    summary = "show where two saved runs, or files of checkpoints, first differ",
    configure = configure,
    run = run,
}
