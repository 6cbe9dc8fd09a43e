#include "mask/mask.h"

#include <string.h>

#include "cpu/tasks.h"
#include "tensor/convert.h"

enum { RUN = 128 }; /* keys of one row that are looked at together */

static int64_t offset_of(const vea_head_mask *head, const int64_t stride[4], int32_t row, int32_t key) {
    return head->sequence.batch * stride[0] + head->head * stride[1] + row * stride[2] + key * stride[3];
}

vea_span vea_keys_in_reach(const vea_head_mask *head, vea_span rows) {
    const int32_t end = vea_min(rows.to, head->sequence.rows);
    return rows.from < end ? vea_band(head->mask, &head->sequence, rows.from, end - 1) : (vea_span){0, 0};
}

/* The biases that the tensors give to a run of one row's keys. */
static void read_tensors(const vea_head_mask *head, int32_t row, int32_t first, int32_t count,
                         double *biases) {
    const vea_mask *mask = head->mask;
    if (mask->bias.data) {
        const vea_dtype dtype = (vea_dtype)mask->bias.type;
        const int64_t offset = offset_of(head, mask->bias.stride, row, first) * vea_dtype_size(dtype);
        vea_load_f64(dtype, (const char *)mask->bias.data + offset, mask->bias.stride[3], count, biases);
        for (int32_t i = 0; head->hides_faint && i < count; i++)
            biases[i] = biases[i] <= VEA_FAINT_BIAS ? -INFINITY : biases[i];
    } else {
        memset(biases, 0, count * sizeof *biases);
    }
    if (mask->dense.data) {
        const uint8_t *flags = mask->dense.data + offset_of(head, mask->dense.stride, row, first);
        for (int32_t i = 0; i < count; i++)
            biases[i] = flags[i * mask->dense.stride[3]] ? biases[i] : -INFINITY;
    }
    for (int32_t i = 0; mask->block_mask.data && i < count;) {
        const int32_t block = (first + i) / mask->block_keys;
        const int32_t end = vea_min(count, i + mask->block_keys - (first + i) % mask->block_keys);
        const bool shown =
            mask->block_mask.data[offset_of(head, mask->block_mask.stride, row / mask->block_rows, block)];
        for (; i < end; i++)
            biases[i] = shown ? biases[i] : -INFINITY;
    }
}

void vea_mask_row(const vea_head_mask *head, int32_t row, vea_span keys, double *biases) {
    const vea_span band = vea_keys_in_reach(head, (vea_span){row, row + 1});
    const int32_t from = vea_clamp(band.from, keys.from, keys.to), to = vea_clamp(band.to, from, keys.to);
    for (int32_t key = keys.from; key < from; key++)
        biases[key - keys.from] = -INFINITY;
    if (from < to)
        read_tensors(head, row, from, to - from, biases + (from - keys.from));
    for (int32_t key = to; key < keys.to; key++)
        biases[key - keys.from] = -INFINITY;
}

static vea_tile_kind kind_in_band(const vea_head_mask *head, vea_span rows, vea_span keys) {
    const vea_span any = vea_keys_in_reach(head, rows);
    if (vea_min(any.to, keys.to) <= vea_max(any.from, keys.from))
        return VEA_TILE_SKIPPED;
    const int32_t end = vea_min(rows.to, head->sequence.rows);
    const vea_span first = vea_keys_in_reach(head, (vea_span){rows.from, rows.from + 1});
    const vea_span last = vea_keys_in_reach(head, (vea_span){end - 1, end});
    return last.from <= keys.from && first.to >= keys.to ? VEA_TILE_FULL : VEA_TILE_PARTIAL;
}

static vea_tile_kind kind_in_tensors(const vea_head_mask *head, vea_span rows, vea_span keys) {
    double run[RUN];
    bool any_visible = false, hides = false, biased = false;
    for (int32_t row = rows.from; row < vea_min(rows.to, head->sequence.rows); row++) {
        for (int32_t first = keys.from; first < keys.to; first += RUN) {
            const int32_t count = vea_min(RUN, keys.to - first);
            vea_mask_row(head, row, (vea_span){first, first + count}, run);
            for (int32_t i = 0; i < count; i++) {
                any_visible |= run[i] != -INFINITY;
                hides |= run[i] == -INFINITY;
                biased |= run[i] != -INFINITY && run[i] != 0;
            }
        }
        if (biased || (any_visible && hides && !head->mask->bias.data))
            break;
    }
    return biased         ? VEA_TILE_BIASED
           : !any_visible ? VEA_TILE_SKIPPED
           : hides        ? VEA_TILE_PARTIAL
                          : VEA_TILE_FULL;
}

vea_tile_kind vea_mask_tile(const vea_head_mask *head, vea_span rows, vea_span keys,
                            const vea_bias_tile *biases) {
    vea_tile_kind kind = kind_in_band(head, rows, keys);
    if (kind != VEA_TILE_SKIPPED && vea_has_mask_tensor(head->mask))
        kind = kind_in_tensors(head, rows, keys);
    double run[RUN];
    for (int32_t row = rows.from; biases && kind >= VEA_TILE_PARTIAL && row < rows.to; row++) {
        for (int32_t first = keys.from; first < keys.to; first += RUN) {
            const int32_t count = vea_min(RUN, keys.to - first);
            double *target = biases->data + (row - rows.from) * biases->row_stride +
                             (first - keys.from) * biases->key_stride;
            vea_mask_row(head, row, (vea_span){first, first + count}, run);
            for (int32_t i = 0; i < count; i++)
                target[i * biases->key_stride] = run[i];
        }
    }
    return kind;
}

/* Marks the keys of a run that this head sees, and gives how many are still unmarked. The last rows come
 * first, since they tend to see the most. */
static int32_t mark_run(const vea_head_mask *head, vea_span keys, int32_t unmarked, uint8_t *live) {
    const vea_mask *mask = head->mask;
    const bool same_rows = !vea_varies_along(mask, 2);
    double run[RUN] = {0};
    for (int32_t row = head->sequence.rows - 1; row >= 0 && unmarked > 0; row--) {
        if (same_rows)
            read_tensors(head, 0, keys.from, keys.to - keys.from, run);
        else if (kind_in_band(head, (vea_span){row, row + 1}, keys) != VEA_TILE_SKIPPED)
            vea_mask_row(head, row, keys, run);
        else
            continue;
        for (int32_t i = 0; i < keys.to - keys.from; i++) {
            const bool is_new = !live[i] && run[i] != -INFINITY;
            live[i] |= is_new;
            unmarked -= is_new;
        }
        if (same_rows)
            break;
    }
    return unmarked;
}

void vea_find_live_keys(const vea_mask *mask, const vea_sequence *sequence, int32_t kv_head, vea_span keys,
                        uint8_t *live) {
    const vea_span band = vea_whole_band(mask, sequence);
    const int32_t from = vea_clamp(band.from, keys.from, keys.to), to = vea_clamp(band.to, from, keys.to);
    memset(live, 0, keys.to - keys.from);
    if (!vea_has_mask_tensor(mask)) {
        memset(live + (from - keys.from), 1, to - from);
        return;
    }
    const int32_t group = mask->heads / mask->kv_heads, heads = vea_varies_along(mask, 1) ? group : 1;
    for (int32_t first = from; first < to; first += RUN) {
        const vea_span run = {first, vea_min(first + RUN, to)};
        for (int32_t head = 0, unmarked = run.to - run.from; head < heads && unmarked > 0; head++)
            unmarked = mark_run(&(vea_head_mask){mask, *sequence, kv_head * group + head, false}, run,
                                unmarked, live + (first - keys.from));
    }
}

double vea_lse_with_sink(const vea_mask *mask, int32_t head, double lse, double *share) {
    *share = 1;
    if (!mask->sinks || mask->sinks[head] == -INFINITY)
        return lse;
    const double sink = mask->sinks[head], top = sink > lse ? sink : lse;
    const double own = exp(lse - top), total = own + exp(sink - top);
    *share = own / total;
    return top + log(total);
}

int32_t vea_row_block_count(const vea_mask *mask, vea_range rows, int32_t block_rows) {
    if (mask->cu_seqlens_q)
        return vea_piece_count(mask, mask->q_len, block_rows);
    return (int32_t)vea_pieces(rows.to, block_rows) - rows.from / block_rows;
}

vea_row_block vea_row_block_at(const vea_mask *mask, int32_t batch, vea_range rows, int32_t block_rows,
                               int32_t index) {
    const int32_t piece = index + (mask->cu_seqlens_q ? 0 : rows.from / block_rows);
    const vea_sequence sequence =
        vea_sequence_at(mask, vea_sequence_of_piece(mask, mask->cu_seqlens_q, batch, piece, block_rows));
    const int32_t first =
        (piece - vea_first_piece(mask, sequence.index, sequence.first_row, block_rows)) * block_rows;
    const int32_t low = vea_clamp(rows.from - sequence.first_row, 0, sequence.rows);
    const int32_t high = vea_clamp(rows.to - sequence.first_row, low, sequence.rows);
    return (vea_row_block){sequence, {vea_clamp(first, low, high), vea_clamp(first + block_rows, low, high)}};
}
