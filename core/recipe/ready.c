/* The ready recipes. Each states its source, and where it departs from that. They are written as JSON, which
 * the preprocessor turns into one string without the comments. */
#include "vea.h"

#undef true /* which would become 1 */
#define QUOTED(...) #__VA_ARGS__
#define JSON(...) QUOTED(__VA_ARGS__)

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): JSON has none */

/* The accumulator of the FP8 tensor cores on Ada and Hopper: 13 fraction bits, cut toward zero. */
#define FP22 {"format": "e8m13", "rounding": "zero", "step": 32}
#define V_BY_CHANNEL {"format": "e4m3", "block": [0, 1]}

/* A thread holds every eighth row of its warp's, and the scores of two adjacent keys in every eight. */
#define ROWS_BY_THREAD(name, rows) {"format": name, "block": [rows, 0], "interleave": [8, 1]}
#define KEYS_BY_THREAD(name, keys) {"format": name, "block": [keys, 0], "interleave": [4, 2]}

#define ALL_FOUR(name) "q": name, "k": name, "p": name, "v": name

#define SAGE2(name) \
    "q": ROWS_BY_THREAD(name, 32), "k": KEYS_BY_THREAD(name, 64), "p": "e4m3", "v": V_BY_CHANNEL, \
    "smooth_k": true, "tile_keys": 64, "accumulate": FP22

/* SageAttention quantizes anew in each call, so it does have the unrounded keys. */
#define SAGE_SMOOTH_Q "smooth_q": 128, "smooth_q_keys": "unrounded"

#define FA3_BLOCKS \
    "q": {"format": "e4m3", "block": [128, 0]}, "k": {"format": "e4m3", "block": [224, 0]}, \
    "p": "e4m3", "v": {"format": "e4m3", "block": [224, 0]}, "tile_keys": 224

#define HOPPER_PV \
    "p": "e4m3", "v": V_BY_CHANNEL, "smooth_k": true, "maximum": "tile", "exp": "linear", \
    "denominator": "rounded", "accumulate": FP22, "output": "bf16"
#define F16_IN_RANGE {"format": "f16", "block": [1, 0], "scale": "e8m0"}

#define KIVI(name) \
    "k": {"format": name, "block": [32, 1], "scale": "f16"}, \
    "v": {"format": name, "block": [1, 32], "scale": "f16"}, \
    "exact": {"recent": 32}

/* The 16 levels with the least squared error for N(0, 1), found by Lloyd's iteration. */
#define LLOYD_MAX_BY_TOKEN { \
    "format": [-2.7326, -2.069, -1.618, -1.2562, -0.9423, -0.6568, -0.388, -0.1284, \
               0.1284, 0.388, 0.6568, 0.9423, 1.2562, 1.618, 2.069, 2.7326], \
    "block": [1, 0], "measure": "rms", "scale": "f16"}

static const char ready[] = JSON({
    /* SageAttention (Zhang et al., arXiv:2410.02367), as its Triton kernel has it. */
    "sage1": {
        "q": {"format": "int8", "block": [128, 0]}, "k": {"format": "int8", "block": [64, 0]},
        "p": "f16", "v": "f16", "smooth_k": true, "tile_keys": 64, "accumulate": {"format": "f16", "step": 16}
    },

    /* SageAttention2 (Zhang et al., arXiv:2411.10958), with the groups of its per-thread quantizers. */
    "sage2_int8": {SAGE2("int8")},
    "sage2_int4": {SAGE2("int4"), SAGE_SMOOTH_Q},

    /* SageAttention3 (Zhang et al., arXiv:2505.11594, Algorithm 1). Only P has NVFP4's second level. */
    "sage3": {
        "q": {"format": "e2m1", "block": [1, 16], "scale": "e4m3"},
        "k": {"format": "e2m1", "block": [1, 16], "scale": "e4m3"},
        "p": {"format": "e2m1", "block": [1, 16], "scale": "e4m3", "outer": [1, 0]},
        "v": {"format": "e2m1", "block": [16, 1], "scale": "e4m3"},
        "smooth_k": true, SAGE_SMOOTH_Q
    },

    /* FlashAttention-3's FP8 (Shah et al., arXiv:2407.08608, section 3.3), and its ablations of table 3. The
     * blocks are its kernel's tiles at head size 128 (hopper/tile_size.h). */
    "fa3": {FA3_BLOCKS, "rotate": true},
    "fa3_blocks": {FA3_BLOCKS},
    "fa3_rotated": {ALL_FOUR("e4m3"), "tile_keys": 224, "rotate": true},
    "fa3_plain": {ALL_FOUR("e4m3"), "tile_keys": 224},

    /* FlashAttention-4's cubic for 2^x (flash_attn/cute/utils.py). That kernel uses it for only some keys. */
    "fa4": {
        ALL_FOUR("bf16"),
        "exp": [1, 0.695146143436431884765625, 0.227564394474029541015625, 0.077119089663028717041015625]
    },

    /* Each standard with nothing else: OCP's Microscaling formats, and NVIDIA's NVFP4. */
    "mxfp8": {ALL_FOUR("mxfp8")},
    "mxfp4": {ALL_FOUR("mxfp4")},
    "nvfp4": {ALL_FOUR("nvfp4")},

    /* The bare arithmetic of vea's own variants, as docs/numerics.md states it. */
    "pipelined": {
        "q": {"format": "int8", "block": [32, 0]}, "k": {"format": "int8", "block": [64, 0]},
        "p": "e4m3", "v": {"format": "e4m3", "block": [0, 1], "range": 2.25},
        "smooth_k": true, "tile_keys": 64, "accumulate": "f16", "output": "bf16"
    },
    "hopper": {"q": ROWS_BY_THREAD("int8", 16), "k": KEYS_BY_THREAD("int8", 128), HOPPER_PV},
    "hopper_qk16": {"q": F16_IN_RANGE, "k": F16_IN_RANGE, HOPPER_PV},

    /* KIVI (Liu et al., arXiv:2402.02750), after models/llama_kivi.py in its repository, with a group and a
     * residual of 32. KIVI rounds a block of K as soon as it is full, and V a token at a time once 32 more
     * follow. Here K and V both wait until 32 tokens follow the block, so 32 to 63 are exact. */
    "kivi2": {KIVI("uint2")},
    "kivi4": {KIVI("uint4")},

    /* KVQuant (Hooper et al., arXiv:2401.18079), after the NormalFloat quantizer in its repository, with 1%
     * of outliers and an exact first token. KVQuant calibrates K's ranges and its levels beforehand, takes
     * outliers from both tails, and lets V's blocks span the heads. Here K's ranges are those of each 128
     * tokens, which stay exact until that block is full, and the levels are NF4's. */
    "kvquant": {
        "k": {"format": "nf4", "block": [128, 1], "scale": "f16", "zero": true, "outliers": 0.01},
        "v": {"format": "nf4", "block": [1, 0], "scale": "f16", "zero": true, "outliers": 0.01},
        "before_rope": true, "exact": {"first": 1}
    },

    /* TurboQuant (Zandieh et al., arXiv:2504.19874) at 4 bits, after the description in vLLM: a rotation, a
     * norm for each token, and Lloyd-Max levels. The rotation is a signed Hadamard matrix, the levels are
     * those for a Gaussian, and there is no 1-bit correction of the residual. vLLM rounds V uniformly. */
    "turboquant": {"k": LLOYD_MAX_BY_TOKEN, "v": LLOYD_MAX_BY_TOKEN, "rotate": true, "rotate_v": true},

    /* llama.cpp's cache types, with the values of the gguf package's quantizer. Blocks stay within a head,
     * and nothing is rotated. */
    "q4_0": {"k": "q4_0", "v": "q4_0"},
    "q8_0": {"k": "q8_0", "v": "q8_0"},

    /* The FP8 cache of serving engines with no calibration, as vLLM's manual has it: e4m3, with a scale of 1.
     * Some of their kernels round Q too. */
    "fp8_cache": {"k": {"format": "e4m3", "scale": "none"}, "v": {"format": "e4m3", "scale": "none"}},

    /* vea's own cache, at 4 and at 8 bits, as a step of one token reads it. */
    "vea_cache4": {"k": "page4", "v": "page4", "exact": {"first": 1, "recent": 64}},
    "vea_cache8": {"k": "page8", "v": "page8", "exact": {"first": 1, "recent": 64}}
});

/* NOLINTEND(bugprone-macro-parentheses) */
/* clang-format on */

const char *vea_ready_recipes(void) {
    return ready;
}
