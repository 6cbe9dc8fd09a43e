/* What the models share. The driver cuts the work into strips of rows and walks each through its key tiles;
 * an arithmetic says what one tile does to a strip. The driver stores the checkpoints and the output. */
#ifndef VEA_MODEL_STRIP_H
#define VEA_MODEL_STRIP_H

#include <stdalign.h>

#include "mask/mask.h"
#include "model/model.h"
#include "sm90/v_unit.h"

enum { VEA_STRIP_ROWS = 128, VEA_MAX_TILE_KEYS = 128, VEA_MAX_CHANNELS = 256, VEA_MAX_D_PARTS = 4 };
enum { VEA_LEAST_BLOCK_ROWS = 64, VEA_CARRIED_VALUES = 2 };

/* Whole blocks of rows of one head of one sequence. Rows are the last axis, so that they lie across vector
 * lanes. */
typedef struct vea_strip { // NOLINT(clang-analyzer-optin.performance.Padding): a few bytes among megabytes
    const vea_launch *launch;
    vea_head_mask head;
    int32_t first_row, rows; /* within the sequence */
    int32_t block_rows;
    bool is_new; /* no step has seen its Q yet */

    /* The tile at hand. */
    int32_t tile, tile_keys;
    int32_t tiles_in_reach; /* the end of those that its last block could visit */
    int32_t real_keys;      /* those before the sequence's end: the others have no K and no scale */
    vea_tile_kind kinds[VEA_STRIP_ROWS / VEA_LEAST_BLOCK_ROWS]; /* of each block */

    /* Rows of INT8 Q and K are padded_dim apart. V is by channel and packed position. */
    alignas(64) union {
        int8_t q[VEA_STRIP_ROWS * VEA_MAX_CHANNELS];
        float wide_q[VEA_MAX_CHANNELS][VEA_STRIP_ROWS];
    };
    union {
        int8_t k[VEA_MAX_TILE_KEYS * VEA_MAX_CHANNELS];
        float wide_k[VEA_MAX_TILE_KEYS][VEA_MAX_CHANNELS];
    };
    uint8_t v[VEA_MAX_CHANNELS][VEA_MAX_TILE_KEYS];
    float q_scale[VEA_STRIP_ROWS], lse_offset[VEA_STRIP_ROWS];
    float k_scale[VEA_MAX_TILE_KEYS], key_offset[VEA_MAX_TILE_KEYS];
    float bias[VEA_MAX_TILE_KEYS][VEA_STRIP_ROWS]; /* -inf at a hidden key */
    int32_t has_key[VEA_STRIP_ROWS];               /* all ones if the row sees a key of the tile */

    /* The checkpoints. m, d and ro carry over from tile to tile. */
    float qk[VEA_MAX_TILE_KEYS][VEA_STRIP_ROWS];
    float m[VEA_STRIP_ROWS];
    float rescale[VEA_STRIP_ROWS];
    float d[VEA_MAX_D_PARTS][VEA_STRIP_ROWS];
    uint8_t p[VEA_MAX_TILE_KEYS][VEA_STRIP_ROWS];
    float pv[VEA_MAX_CHANNELS][VEA_STRIP_ROWS]; /* FP16 results too are held as floats */
    float ro[VEA_MAX_CHANNELS][VEA_STRIP_ROWS];

    vea_v_unit v_units[VEA_STRIP_ROWS];
    float v_unit_change[VEA_STRIP_ROWS];
    float carried[VEA_CARRIED_VALUES][VEA_STRIP_ROWS]; /* the arithmetic's own, from tile to tile */
    float v_tile_scale;
} vea_strip;

typedef struct vea_workspace vea_workspace;

struct vea_arithmetic {
    int32_t block_rows, tile_keys, d_parts;
    vea_dtype pv_dtype;
    bool visits_for_absent_rows; /* a block also visits the tiles that rows past the last would see */
    void (*start_row)(vea_strip *strip, int32_t row); /* sets m, d and what is carried */
    /* One tile's work for the blocks that visit it, on each vea_cpu_path. */
    void (*steps[VEA_CPU_PATH_COUNT])(vea_strip *strip, vea_workspace *workspace);
};

/* `row` counts from the strip's first. */
static inline vea_tile_kind vea_strip_kind(const vea_strip *strip, int32_t row) {
    return strip->kinds[row >= strip->block_rows];
}

static inline bool vea_strip_is_visible(const vea_strip *strip, int32_t row, int32_t key) {
    return strip->bias[key][row] != -__builtin_inff();
}

/* The exact dot product of a row with one of the tile's real keys. */
static inline int32_t vea_strip_score(const vea_strip *strip, int32_t row, int32_t key) {
    const int64_t dim = strip->launch->padded_dim;
    int32_t sum = 0;
    for (int64_t channel = 0; channel < dim; channel++)
        sum += strip->q[row * dim + channel] * strip->k[key * dim + channel];
    return sum;
}

#endif
