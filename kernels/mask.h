/* Which keys a row sees, and what its logits are: a vea_pattern in the one form that kernels, models, FP64
 * attention and the analyses read. Both C and CUDA read this file. */
#ifndef VEA_KERNELS_MASK_H
#define VEA_KERNELS_MASK_H

#include <stdint.h>

#include "floats.h"

#ifdef __CUDACC__
#define VEA_INLINE __host__ __device__ __forceinline__
#else
#define VEA_INLINE static inline
#endif

/* u8 [batch, head, row, key]. The stride of an axis that is broadcast is 0, here and in the bias. */
typedef struct vea_flags {
    const uint8_t *data;
    int64_t stride[4];
} vea_flags;

/* Every pointer may be NULL. */
typedef struct vea_mask {
    int32_t batch, heads, kv_heads, q_len, kv_len, sequences;
    /* The *band* is what a causal mask and a window leave: the keys from c - left to c + right, where c is
     * the row, plus keys - rows if from_end. No limit is one that reaches past every key. */
    int32_t left, right, from_end;
    int32_t block_rows, block_keys; /* of block_mask */
    const int32_t *kv_lens, *q_lens, *cu_seqlens_q, *cu_seqlens_k;
    vea_flags dense, block_mask;
    vea_floats bias;
    const float *sinks;
    double scale, softcap;
} vea_mask;

/* A batch entry or a packed sequence, without its padding. */
typedef struct vea_sequence {
    int32_t index, batch;
    int32_t first_row, rows, first_key, keys;
} vea_sequence;

typedef struct vea_span {
    int32_t from, to;
} vea_span;

enum { VEA_SKIPPED_TILE = 0, VEA_FULL_TILE, VEA_PARTIAL_TILE, VEA_BIASED_TILE }; /* as vea_tile_kind */

VEA_INLINE int32_t vea_clamp(int32_t value, int32_t low, int32_t high) {
    return value < low ? low : value > high ? high : value;
}

/* On a stream nobody has seen the lengths and offsets, hence the clamps. */
VEA_INLINE vea_span vea_sequence_span(const int32_t *offsets, const int32_t *counts, int32_t length,
                                      int32_t index) {
    vea_span span = {0, length};
    if (offsets) {
        span.from = vea_clamp(offsets[index], 0, length);
        span.to = vea_clamp(offsets[index + 1], span.from, length);
    } else if (counts) {
        span.to = vea_clamp(counts[index], 0, length);
    }
    return span;
}

VEA_INLINE vea_sequence vea_sequence_at(const vea_mask *mask, int32_t index) {
    const vea_span rows = vea_sequence_span(mask->cu_seqlens_q, mask->q_lens, mask->q_len, index);
    const vea_span keys = vea_sequence_span(mask->cu_seqlens_k, mask->kv_lens, mask->kv_len, index);
    const vea_sequence sequence = {index,     mask->cu_seqlens_q ? 0 : index,
                                   rows.from, rows.to - rows.from,
                                   keys.from, keys.to - keys.from};
    return sequence;
}

/* A head's rows or keys are cut into *pieces*: scale groups, blocks or tiles. Each packed sequence starts a
 * piece of its own, at a place that takes no sum over the earlier ones; some pieces are left empty. */
VEA_INLINE int32_t vea_piece_count(const vea_mask *mask, int32_t length, int32_t piece) {
    return mask->cu_seqlens_q && piece > 1 ? length / piece + mask->sequences : (length + piece - 1) / piece;
}

/* `first` is the sequence's first row or key. */
VEA_INLINE int32_t vea_first_piece(const vea_mask *mask, int32_t sequence, int32_t first, int32_t piece) {
    return mask->cu_seqlens_q && piece > 1 ? first / piece + sequence : first;
}

/* The sequence that a piece of a batch entry falls in. `offsets` are the mask's, of the rows or the keys. */
VEA_INLINE int32_t vea_sequence_of_piece(const vea_mask *mask, const int32_t *offsets, int32_t batch,
                                         int32_t index, int32_t piece) {
    if (!offsets)
        return batch;
    int32_t low = 0, high = mask->sequences - 1;
    while (low < high) {
        const int32_t middle = high - (high - low) / 2;
        if (vea_first_piece(mask, middle, vea_clamp(offsets[middle], 0, 1 << 30), piece) <= index)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* From here on, rows and keys count from their sequence's first. */

/* The keys that the band leaves to some of the rows from `first` to `last`. They are adjacent. */
VEA_INLINE vea_span vea_band(const vea_mask *mask, const vea_sequence *sequence, int32_t first,
                             int32_t last) {
    const int32_t keys = sequence->keys, shift = mask->from_end ? keys - sequence->rows : 0;
    const int32_t end = last + shift + 1, room = keys - mask->right;
    vea_span band;
    band.to = vea_clamp((end < room ? end : room) + mask->right, 0, keys);
    band.from = vea_clamp(first + shift - mask->left, 0, band.to);
    return band;
}

/* The same for all of a sequence's rows. */
VEA_INLINE vea_span vea_whole_band(const vea_mask *mask, const vea_sequence *sequence) {
    const vea_span none = {0, 0};
    return sequence->rows > 0 ? vea_band(mask, sequence, 0, sequence->rows - 1) : none;
}

/* The tiles that meet some keys. */
VEA_INLINE vea_span vea_tiles_of(vea_span keys, int32_t tile_keys) {
    vea_span tiles = {0, 0};
    if (keys.from < keys.to) {
        tiles.from = keys.from / tile_keys;
        tiles.to = (keys.to + tile_keys - 1) / tile_keys;
    }
    return tiles;
}

/* The tiles of one part, when a sequence's keys are split. */
VEA_INLINE vea_span vea_part_tiles(const vea_mask *mask, const vea_sequence *sequence, int32_t tile_keys,
                                   int32_t parts, int32_t part) {
    const vea_span all = vea_tiles_of(vea_whole_band(mask, sequence), tile_keys);
    const int32_t each = (all.to - all.from + parts - 1) / parts;
    const vea_span tiles = {vea_clamp(all.from + part * each, all.from, all.to),
                            vea_clamp(all.from + (part + 1) * each, all.from, all.to)};
    return tiles;
}

/* Whether anything but the band hides keys. */
VEA_INLINE int vea_has_mask_tensor(const vea_mask *mask) {
    return mask->dense.data || mask->block_mask.data || mask->bias.data;
}

/* Whether what is seen, or its bias, changes along an axis of the tensors. */
VEA_INLINE int vea_varies_along(const vea_mask *mask, int32_t axis) {
    return mask->dense.stride[axis] || mask->block_mask.stride[axis] || mask->bias.stride[axis];
}

/* Models often hide a key with a large negative bias instead of -inf. A bias at or under VEA_FAINT_BIAS is
 * *faint*. A block treats its faint keys as hidden if that cannot change a result: if each of its rows that
 * sees a key sees one with a bias of at least VEA_FIRM_BIAS, and vea_faint_keys_vanish. */
enum { VEA_FAINT_BIAS = -4096, VEA_FIRM_BIAS = -256 };

/* The arguments are a head's largest magnitudes in Q and in its live keys, and its largest faint bias. The
 * halves are exact, so it does not matter what a compiler fuses. */
VEA_INLINE int vea_faint_keys_vanish(const vea_mask *mask, int32_t head_dim, float q_reach, float k_reach,
                                     float faint_top) {
    const double reach = (double)q_reach * k_reach * head_dim * mask->scale;
    const double capped = mask->softcap > 0 && mask->softcap < reach ? mask->softcap : reach;
    return capped < -0.5 * faint_top + VEA_FIRM_BIAS;
}

#endif
