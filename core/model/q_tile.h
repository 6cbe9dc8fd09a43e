/* What the models share. The driver cuts the work into Q tiles of rows and takes each through its key tiles;
 * an arithmetic says what one tile does to a Q tile. The driver stores the checkpoints and the output. */
#ifndef VEA_MODEL_Q_TILE_H
#define VEA_MODEL_Q_TILE_H

#include <stdalign.h>

#include "mask/mask.h"
#include "model/model.h"
#include "sm90/v_unit.h"

enum { VEA_Q_TILE_ROWS = 128, VEA_MAX_TILE_KEYS = 128, VEA_MAX_CHANNELS = 256, VEA_MAX_D_PARTS = 4 };
enum { VEA_LEAST_BLOCK_ROWS = 64, VEA_CARRIED_VALUES = 2 };

/* Whole blocks of rows of one head of one sequence. Rows are the last axis, so that they lie across vector
 * lanes. */
typedef struct vea_q_tile { // NOLINT(clang-analyzer-optin.performance.Padding): a few bytes among megabytes
    const vea_launch *launch;
    vea_head_mask head;
    int32_t first_row, rows; /* within the sequence */
    int32_t block_rows;
    int32_t probes; /* the guard's, which follow the channels in `v` and `pv` */
    bool is_new;    /* no step has seen its Q yet */

    /* The tile at hand. */
    int32_t key_tile, tile_keys;
    int32_t tiles_in_reach; /* the end of those that its last block could visit */
    int32_t real_keys;      /* those before the sequence's end: the others have no K and no scale */
    vea_tile_kind kinds[VEA_Q_TILE_ROWS / VEA_LEAST_BLOCK_ROWS]; /* of each block */

    /* Rows of INT8 Q and K are padded_dim apart. V is by channel and packed position. */
    alignas(64) union {
        int8_t q[VEA_Q_TILE_ROWS * VEA_MAX_CHANNELS];
        float wide_q[VEA_MAX_CHANNELS][VEA_Q_TILE_ROWS];
    };
    union {
        int8_t k[VEA_MAX_TILE_KEYS * VEA_MAX_CHANNELS];
        float wide_k[VEA_MAX_TILE_KEYS][VEA_MAX_CHANNELS];
    };
    union {
        uint8_t v[VEA_MAX_CHANNELS + VEA_PROBES][VEA_MAX_TILE_KEYS];
        float wide_v[VEA_MAX_TILE_KEYS][VEA_MAX_CHANNELS];
    };
    float q_scale[VEA_Q_TILE_ROWS], lse_offset[VEA_Q_TILE_ROWS];
    float k_scale[VEA_MAX_TILE_KEYS], key_offset[VEA_MAX_TILE_KEYS];
    float bias[VEA_MAX_TILE_KEYS][VEA_Q_TILE_ROWS]; /* -inf at a hidden key */
    int32_t has_key[VEA_Q_TILE_ROWS];               /* all ones if the row sees a key of the tile */

    /* The checkpoints. m, d and ro carry over from tile to tile. */
    float qk[VEA_MAX_TILE_KEYS][VEA_Q_TILE_ROWS];
    float m[VEA_Q_TILE_ROWS];
    float rescale[VEA_Q_TILE_ROWS];
    float d[VEA_MAX_D_PARTS][VEA_Q_TILE_ROWS];
    uint8_t p[VEA_MAX_TILE_KEYS][VEA_Q_TILE_ROWS];
    float pv[VEA_MAX_CHANNELS + VEA_PROBES][VEA_Q_TILE_ROWS]; /* FP16 results too are held as floats */
    float ro[VEA_MAX_CHANNELS][VEA_Q_TILE_ROWS];

    vea_v_unit v_units[VEA_Q_TILE_ROWS];
    float v_unit_change[VEA_Q_TILE_ROWS];
    float carried[VEA_CARRIED_VALUES][VEA_Q_TILE_ROWS]; /* the arithmetic's own, from tile to tile */
    float v_tile_scale;
} vea_q_tile;

typedef struct vea_workspace vea_workspace;

struct vea_arithmetic {
    int32_t block_rows, tile_keys, d_parts;
    vea_dtype pv_dtype;
    bool visits_for_absent_rows; /* a block also visits the tiles that rows past the last would see */
    bool reads_floats;           /* nothing is quantized, so it hides no faint key and needs no check */
    void (*start_row)(vea_q_tile *q_tile, int32_t row); /* sets m, d and what is carried */
    /* One tile's work for the blocks that visit it, on each vea_cpu_path. */
    void (*steps[VEA_CPU_PATH_COUNT])(vea_q_tile *q_tile, vea_workspace *workspace);
};

/* `row` counts from the Q tile's first. */
static inline vea_tile_kind vea_q_tile_kind(const vea_q_tile *q_tile, int32_t row) {
    return q_tile->kinds[row >= q_tile->block_rows];
}

static inline bool vea_q_tile_is_visible(const vea_q_tile *q_tile, int32_t row, int32_t key) {
    return q_tile->bias[key][row] != -__builtin_inff();
}

/* Where the head's channels start in v_scale and v_mean. */
static inline int64_t vea_first_channel(const vea_q_tile *q_tile) {
    const vea_launch *launch = q_tile->launch;
    return ((int64_t)q_tile->head.sequence.index * launch->kv_heads +
            vea_kv_head(launch, q_tile->head.head)) *
           launch->v_dim;
}

/* The larger, or a NaN if either is one. */
static inline float vea_higher(float a, float b) {
    return ((b > a) | (b != b)) ? b : a;
}

/* The exact dot product of a row with one of the tile's real keys. */
static inline int32_t vea_q_tile_score(const vea_q_tile *q_tile, int32_t row, int32_t key) {
    const int64_t dim = q_tile->launch->padded_dim;
    int32_t sum = 0;
    for (int64_t channel = 0; channel < dim; channel++)
        sum += q_tile->q[row * dim + channel] * q_tile->k[key * dim + channel];
    return sum;
}

#endif
