/* Brings a Q tile's Q, and a tile's K and V, into the kernel contract's form. The models do this as they go,
 * so that they need no copy of a whole tensor. */
#include "model/operands.h"

#include <string.h>

#include "cpu/rows.h"
#include "tensor/convert.h"

enum { RUN = 16 }; /* keys, within which packing permutes */

static void copy_bytes(void *to, const uint8_t *from, int64_t stride, int32_t count) {
    if (stride == 1)
        memcpy(to, from, count);
    else
        for (int32_t i = 0; i < count; i++)
            ((uint8_t *)to)[i] = from[i * stride];
}

/* Copies `count` rows of a head, `padded` apart, with zeros in the channels that are left over. */
static void copy_rows(void *to, const vea_q_tile *q_tile, const vea_tensor *tensor, int32_t head,
                      int32_t first, int32_t count, int32_t padded) {
    const int32_t channels = (int32_t)tensor->shape[3];
    for (int32_t row = 0; row < count; row++) {
        uint8_t *target = (uint8_t *)to + row * padded;
        copy_bytes(target, vea_row_at(tensor, VEA_BHND, q_tile->head.sequence.batch, head, first + row),
                   tensor->stride[3], channels);
        memset(target + channels, 0, padded - channels);
    }
}

typedef uint8_t run_bytes __attribute__((vector_size(RUN)));

/* Eight bytes of each, by turns. */
#define PAIRS(a, b, i) \
    (a)[i], (b)[i], (a)[(i) + 1], (b)[(i) + 1], (a)[(i) + 2], (b)[(i) + 2], (a)[(i) + 3], (b)[(i) + 3]
#define INTERLEAVED(a, b, first) ((run_bytes){PAIRS(a, b, first), PAIRS(a, b, (first) + 4)})

/* Four perfect shuffles transpose 16 by 16 bytes. */
static void transpose(run_bytes square[RUN]) {
    for (int32_t round = 0; round < 4; round++) {
        run_bytes shuffled[RUN];
        for (int64_t i = 0; i < RUN / 2; i++) {
            const run_bytes a = square[i], b = square[i + RUN / 2];
            shuffled[2 * i] = INTERLEAVED(a, b, 0);
            shuffled[2 * i + 1] = INTERLEAVED(a, b, RUN / 2);
        }
        memcpy(square, shuffled, sizeof shuffled);
    }
}

static void pack_run(vea_q_tile *q_tile, const vea_tensor *v, int32_t kv_head, int32_t first_key,
                     int32_t run) {
    const int32_t padded = q_tile->launch->padded_v_dim, keys = vea_clamp(q_tile->real_keys - run, 0, RUN);
    uint8_t rows[RUN * VEA_MAX_CHANNELS];
    run_bytes square[RUN];
    copy_rows(rows, q_tile, v, kv_head, first_key + run, keys, padded);
    memset(rows + keys * padded, 0, (RUN - keys) * padded);
    for (int32_t first = 0; first < q_tile->launch->v_dim; first += RUN) {
        for (int32_t key = 0; key < RUN; key++)
            memcpy(&square[vea_packed_position(key)], rows + key * padded + first, RUN);
        transpose(square);
        for (int32_t channel = 0; channel < RUN; channel++)
            memcpy(&q_tile->v[first + channel][run], &square[channel], RUN);
    }
}

static void copy_packed(vea_q_tile *q_tile, const vea_tensor *v, int32_t kv_head, int32_t first_key) {
    const int32_t positions = (q_tile->real_keys + RUN - 1) / RUN * RUN;
    for (int32_t channel = 0; channel < q_tile->launch->v_dim; channel++) {
        const uint8_t *values = vea_row_at(v, VEA_BHND, q_tile->head.sequence.batch, kv_head, channel);
        copy_bytes(q_tile->v[channel], values + first_key * v->stride[3], v->stride[3], positions);
        for (int32_t key = q_tile->real_keys; key < q_tile->tile_keys; key++)
            q_tile->v[channel][vea_packed_position(key)] = 0;
    }
}

/* Only a NaN could tell V at a key that no row sees from the zeros that a kernel is given there. */
static void clear_hidden_values(vea_q_tile *q_tile, int32_t kv_head) {
    const int32_t channels = q_tile->launch->v_dim, first_key = q_tile->key_tile * q_tile->tile_keys;
    uint8_t largest = 0, live[VEA_MAX_TILE_KEYS];
    for (int32_t channel = 0; channel < channels; channel++)
        for (int32_t position = 0; position < q_tile->tile_keys; position++)
            largest = (q_tile->v[channel][position] & 0x7f) > largest ? q_tile->v[channel][position] & 0x7f
                                                                      : largest;
    if (largest < 0x7f)
        return;
    vea_find_live_keys(q_tile->head.mask, &q_tile->head.sequence, kv_head,
                       (vea_span){first_key, first_key + q_tile->tile_keys}, live);
    for (int32_t key = 0; key < q_tile->tile_keys; key++)
        for (int32_t channel = 0; !live[key] && channel < channels; channel++)
            q_tile->v[channel][vea_packed_position(key)] = 0;
}

/* With zeros in the channels that are left over. */
static void widen_row(float *to, int64_t stride, const vea_q_tile *q_tile, const vea_tensor *tensor,
                      int32_t head, int32_t row) {
    vea_convert(VEA_F32, to, stride, tensor->dtype,
                vea_row_at(tensor, VEA_BHND, q_tile->head.sequence.batch, head, row), tensor->stride[3],
                tensor->shape[3]);
    for (int64_t channel = tensor->shape[3]; channel < q_tile->launch->padded_dim; channel++)
        to[channel * stride] = 0;
}

void vea_fetch_queries(const vea_operands *operands, vea_q_tile *q_tile) {
    const int32_t first_row = q_tile->head.sequence.first_row + q_tile->first_row;
    if (!vea_has_wide_qk(q_tile->launch)) {
        copy_rows(q_tile->q, q_tile, &operands->q, q_tile->head.head, first_row, q_tile->rows,
                  q_tile->launch->padded_dim);
        return;
    }
    for (int32_t row = 0; row < q_tile->rows; row++)
        widen_row(&q_tile->wide_q[0][0] + row, VEA_Q_TILE_ROWS, q_tile, &operands->q, q_tile->head.head,
                  first_row + row);
}

void vea_fetch_tile(const vea_operands *operands, vea_q_tile *q_tile) {
    const int32_t kv_head = vea_kv_head(q_tile->launch, q_tile->head.head);
    const int32_t first_key = q_tile->head.sequence.first_key + q_tile->key_tile * q_tile->tile_keys;
    if (vea_has_wide_qk(q_tile->launch))
        for (int32_t key = 0; key < q_tile->real_keys; key++)
            widen_row(q_tile->wide_k[key], 1, q_tile, &operands->k, kv_head, first_key + key);
    else
        copy_rows(q_tile->k, q_tile, &operands->k, kv_head, first_key, q_tile->real_keys,
                  q_tile->launch->padded_dim);
    if (!q_tile->launch->v_scale) {
        for (int32_t key = 0; key < q_tile->real_keys; key++)
            vea_load_f32(
                operands->v.dtype,
                vea_row_at(&operands->v, VEA_BHND, q_tile->head.sequence.batch, kv_head, first_key + key),
                operands->v.stride[3], operands->v.shape[3], q_tile->wide_v[key]);
        return;
    }
    if (operands->v_packed)
        copy_packed(q_tile, &operands->v, kv_head, first_key);
    else
        for (int32_t run = 0; run < q_tile->tile_keys; run += RUN)
            pack_run(q_tile, &operands->v, kv_head, first_key, run);
    clear_hidden_values(q_tile, kv_head);
}
