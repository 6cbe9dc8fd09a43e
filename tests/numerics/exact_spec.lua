local bits = require "tests.support.bits"
local devices = require "tests.support.devices"
local draws = require "tests.support.draws"
local raises = require "tests.support.raises"
local vea = require "vea"

local function by_head(tensor, problem)
    return problem.layout == "bnhd" and tensor:transpose(1, 2) or tensor
end

--- The definition, for one row.
local function textbook_row(query, keys, values, visible, scale)
    local logits, top, total, out = {}, -math.huge, 0, {}
    for j = 1, visible do
        local dot = 0
        for channel, x in ipairs(query) do
            dot = dot + x * keys[j][channel]
        end
        logits[j], top = dot * scale, math.max(top, dot * scale)
    end
    for j = 1, visible do
        total = total + math.exp(logits[j] - top)
    end
    for channel = 1, #query do
        out[channel] = 0
        for j = 1, visible do
            out[channel] = out[channel] + math.exp(logits[j] - top) / total * values[j][channel]
        end
    end
    return out, top + math.log(total)
end

local function textbook(problem)
    local sizes, out, lse = problem.sizes, {}, {}
    local q, k, v = by_head(problem.q, problem), by_head(problem.k, problem), by_head(problem.v, problem)
    q, k, v = q:totable(), k:totable(), v:totable()
    for b = 1, sizes.batch do
        local count = problem.kv_lens and problem.kv_lens:get(b - 1) or sizes.kv_len
        for h = 1, sizes.heads do
            local group = math.ceil(h * sizes.kv_heads / sizes.heads)
            for row = 1, sizes.q_len do
                local limits = { top_left = row, bottom_right = row + count - sizes.q_len }
                local visible = math.min(count, limits[problem.causal] or count)
                out[#out + 1], lse[#lse + 1] =
                    textbook_row(q[b][h][row], k[b][group], v[b][group], visible, problem.scale)
            end
        end
    end
    local shape = { sizes.batch, sizes.heads, sizes.q_len }
    return vea.tensor(out, { dtype = "f64" }):reshape { shape[1], shape[2], shape[3], sizes.head_dim },
        vea.tensor(lse, { dtype = "f64" }):reshape(shape)
end

describe("problem:exact", function()
    devices.on_both(it, "is the definition of attention", nil, function(device)
        local draw = draws.new(1)
        for _ = 1, 25 do
            local problem =
                vea.generate(draws.problem_options(draw, { q_len = 80, kv_len = 150, head_dim = 21 }))
            local exact, out, lse = problem:exact { device = device }, textbook(problem)
            assert.same(
                { "f64", "cpu", problem.q.shape },
                { exact.out.dtype, exact.out.device, exact.out.shape }
            )
            vea.expect(by_head(exact.out, problem), out, { max_abs = 1e-12 })
            vea.expect(exact.lse, lse, { max_abs = 1e-12 })
        end
    end)

    it("holds where logits are far too large to exponentiate", function()
        local problem = vea.generate { q_len = 20, kv_len = 200, head_dim = 8, scale = 1e5 }
        local exact, out, lse = problem:exact { device = "cpu" }, textbook(problem)
        vea.expect(exact.out, out, { max_abs = 1e-9 })
        vea.expect(exact.lse, lse, { rel_l1 = 1e-15 })
    end)

    it("gives a selection the bits that it has in the whole", function()
        local problem = vea.generate {
            batch = 2,
            heads = 6,
            kv_heads = 2,
            q_len = 300,
            kv_len = 333,
            head_dim = 24,
            layout = "bnhd",
            causal = "bottom_right",
            kv_lens = { 333, 301 },
        }
        local whole = problem:exact { device = "cpu" }
        for _, heads in ipairs { { 4, 5 }, { 2, 4 } } do
            local part = problem:exact { device = "cpu", batch = 1, head = heads, rows = { 7, 290 } }
            bits.expect_same(
                part.out,
                whole.out:slice(0, 1, 2):slice(2, unpack(heads)):slice(1, 7, 290),
                "out"
            )
            bits.expect_same(
                part.lse,
                whole.lse:slice(0, 1, 2):slice(1, unpack(heads)):slice(2, 7, 290),
                "lse"
            )
        end
    end)

    it("never reads a batch entry's padding", function()
        local problem = vea.generate { kv_len = 100, kv_lens = { 70 } }
        local clean = problem:exact { device = "cpu" }
        problem.k:slice(2, 70, 100):fill(0 / 0)
        problem.v:slice(2, 70, 100):fill(0 / 0)
        vea.expect(problem:exact({ device = "cpu" }).out, clean.out)
    end)

    it("does not hide a NaN", function()
        local problem = vea.generate {}
        problem.k:set(0, 0, 100, 3, 0 / 0)
        local exact = problem:exact { device = "cpu" }
        assert.equal(exact.out:numel(), exact.out:statistics().nans)
        assert.equal(exact.lse:numel(), exact.lse:statistics().nans)
    end)

    devices.on_vector_paths(it, "gives the plain path's bits, with any number of threads", function(path)
        local draw = draws.new(2)
        for _ = 1, 12 do
            local problem =
                vea.generate(draws.problem_options(draw, { q_len = 300, kv_len = 200, head_dim = 70 }))
            local function exact()
                return problem:exact { device = "cpu" }
            end
            local plain = devices.with_cpu({ path = "plain", threads = 1 }, exact)
            local fast = devices.with_cpu({ path = path, threads = draw(1, 5) }, exact)
            bits.expect_same(fast.out, plain.out, "out")
            bits.expect_same(fast.lse, plain.lse, "lse")
        end
    end)

    it("refuses a selection that is empty, outside or misspelt", function()
        local problem = vea.generate { heads = 2 }
        raises("selects nothing", problem.exact, problem, { rows = { 0, 0 } })
        raises("129", problem.exact, problem, { rows = { 100, 129 } })
        raises("head", problem.exact, problem, { head = 2 })
        raises("rows's end must be an integer", problem.exact, problem, { rows = { 1, 2.5 } })
        raises("has the key 3", problem.exact, problem, { rows = { 1, 2, 3 } })
        raises('did you mean "head"', problem.exact, problem, { heads = 0 })
    end)
end)
