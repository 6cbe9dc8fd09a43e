/* Part of vea.h: recipes, which are FP64 attention with chosen roundings. docs/recipes.md has the meaning of
 * every field. A pointer that is NULL and a number that is 0 stand for the default. */

typedef struct vea_rounding {
    const char *format;   /* such as "e4m3" or "int4", or a standard: "mxfp8", "mxfp4" or "nvfp4" */
    const char *scale;    /* "f32", "e8m0", "none", or a float format such as "e4m3" */
    const char *rounding; /* "nearest", "zero" or "stochastic" */
    bool has_block, has_outer, has_interleave, has_seed;
    int32_t block[2], outer[2]; /* rows and columns; 0 is the whole axis */
    int32_t interleave[2];      /* a block's rows go to [0] scales, in runs of [1] */
    double range;               /* what a block's largest magnitude becomes */
    uint64_t seed;
} vea_rounding;

typedef struct vea_rounding_info {
    int32_t bits, scale_bits; /* of an element, and of a block's scale */
    int32_t block[2];         /* a standard's are given along the last axis */
    double largest;           /* the format's */
    vea_dtype dtype;          /* the format's own if it has one and no scale; else f32, or f64 if need be */
} vea_rounding_info;

/* Checks a rounding. `label` starts the message. */
vea_status vea_rounding_describe(const vea_rounding *rounding, const char *label, vea_rounding_info *info);

/* Fills `target`, a contiguous f32 or f64 tensor of the same shape, with the rounded values. Both are on the
 * CPU. A NaN stays, an infinity saturates, and neither counts for a scale. */
vea_status vea_tensor_fake_quantize(const vea_rounding *rounding, const vea_tensor *target,
                                    const vea_tensor *source);

enum { VEA_MAX_EXP_TERMS = 32, VEA_RECIPE_MAX_TILE_KEYS = 65536, VEA_NEVER_FLUSH = -1 };

typedef struct vea_recipe {
    const vea_rounding *q, *k, *p, *v, *accumulate, *output; /* NULL is exact */
    bool smooth_q, smooth_k, smooth_v, balance, rotate;
    bool tile_maximum, rounded_denominator, linear_exp;
    int32_t q_mean_rows; /* with smooth_q, each block of so many rows has a mean of its own */
    int32_t tile_keys;
    int32_t step, flush; /* of `accumulate` */
    int32_t exp_terms;
    double exp_polynomial[VEA_MAX_EXP_TERMS];
} vea_recipe;

vea_status vea_recipe_check(const vea_recipe *recipe);

/* Succeeds if this GPU runs the recipe. */
vea_status vea_recipe_supports(const vea_recipe *recipe, int32_t gpu);

/* Makes Q, K and V as the products get them: smoothed, balanced, rotated and rounded, with zeros in padded
 * rows and in keys that no row sees. They are f64 [batch, head, row, channel], on the CPU. */
vea_status vea_recipe_operands(const vea_recipe *recipe, const vea_problem *problem, vea_tensor *q,
                               vea_tensor *k, vea_tensor *v);

/* Rounds, in place, a tile of P: f64 [rows, keys], on the CPU. False stops the run. */
typedef bool (*vea_p_function)(void *context, const vea_tensor *p);

typedef struct vea_recipe_options {
    vea_device device; /* the problem is copied there if need be */
    uint32_t capture;  /* these three as in vea_run_options */
    vea_selection capture_selection, only;
    bool allows_nonfinite; /* a NaN or infinity is then no error, and makes NaN of the rows near it */
    /* The rest is optional, for the CPU, and takes the place of the recipe's roundings. */
    vea_tensor q, k, v;        /* shaped as vea_recipe_operands makes them */
    vea_p_function p_function; /* is called on the caller's thread */
    void *p_context;
} vea_recipe_options;

/* Runs a recipe, and waits for it. The results are on the device that ran, and f64 but for an `out` that has
 * a format. Among the checkpoints, `qk` has the logits, `d` has one part, `pv` is the accumulator, and ro / d
 * is the output so far. A capture holds every tile of a row's sequence. */
vea_status vea_recipe_run(const vea_recipe *recipe, const vea_problem *problem,
                          const vea_recipe_options *options, vea_run_result *result);
