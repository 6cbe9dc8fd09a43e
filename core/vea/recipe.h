/* Part of vea.h: recipes, which are FP64 attention with chosen roundings. docs/recipes.md has the meaning of
 * every field. */

typedef enum vea_field_kind {
    VEA_FIELD_BOOLEAN,
    VEA_FIELD_NUMBER,
    VEA_FIELD_TEXT,
    VEA_FIELD_LIST,
    VEA_FIELD_TABLE,
    VEA_FIELD_FUNCTION, /* a stage that the caller rounds: see vea_recipe_options */
    VEA_FIELD_OTHER     /* anything else, which `text` describes for the message that refuses it */
} vea_field_kind;

/* A recipe or a rounding as its user wrote it, in any language. The core does all the checking. */
typedef struct vea_field {
    const char *name; /* of an item of a table */
    vea_field_kind kind;
    int32_t count; /* of the items */
    double number; /* 0 or 1 for a boolean */
    const char *text;
    const struct vea_field *items;
} vea_field;

typedef struct vea_rounding_info {
    int32_t element_bits; /* 64 where nothing is rounded, and 0 for a function */
    double bits;          /* the same with an element's share of the scales, zero points and outliers */
    double range;         /* what a block's largest magnitude becomes; 0 where that cannot be chosen */
    bool has_zero;
    vea_dtype dtype; /* the format's own if it has one and no scale; else f32, or f64 if need be */
} vea_rounding_info;

/* Checks a rounding, and describes it for rows of so many columns. */
vea_status vea_rounding_describe(const vea_field *rounding, int32_t columns, vea_rounding_info *info);

/* Fills `target`, a contiguous f32 or f64 tensor of the same shape, with the rounded values. Both are on the
 * CPU. A NaN stays, an infinity saturates, and neither counts for a scale. */
vea_status vea_tensor_fake_quantize(const vea_field *rounding, const vea_tensor *target,
                                    const vea_tensor *source);

typedef struct vea_recipe_info {
    vea_rounding_info q, k, p, v;
    int32_t tile_keys;
    /* NULL if one causal pass gives what decoding token by token gives. Otherwise it names the field through
     * which a row depends on other rows, or on later keys. Functions are taken not to. */
    const char *looks_ahead;
} vea_recipe_info;

/* Checks a recipe, and describes it at a head size. */
vea_status vea_recipe_describe(const vea_field *recipe, int32_t head_dim, vea_recipe_info *info);

/* The ready recipes, as a JSON object from their names to their fields. */
const char *vea_ready_recipes(void);

/* Succeeds if this GPU runs the recipe. */
vea_status vea_recipe_supports(const vea_field *recipe, int32_t gpu);

/* Makes Q, K and V as their roundings get them: turned back, smoothed, balanced and rotated, with zeros in
 * padded rows and in keys that no row sees. They are f64 [batch, head, row, channel], on the CPU. */
vea_status vea_recipe_operands(const vea_field *recipe, const vea_problem *problem, bool allows_nonfinite,
                               vea_tensor *q, vea_tensor *k, vea_tensor *v);

/* Rounds, in place, a tile of P: f64 [rows, keys], on the CPU. False stops the run. */
typedef bool (*vea_p_function)(void *context, const vea_tensor *p);

typedef enum vea_recipe_stage {
    VEA_RECIPE_Q = 1,
    VEA_RECIPE_K = 2,
    VEA_RECIPE_SKIP = 4,
    VEA_RECIPE_P = 8, /* with the exponential */
    VEA_RECIPE_V = 16,
    VEA_RECIPE_ACCUMULATE = 32,
    VEA_RECIPE_OUTPUT = 64
} vea_recipe_stage;

typedef struct vea_recipe_options {
    vea_device device; /* the problem is copied there if need be */
    uint32_t capture;  /* these three as in vea_run_options */
    vea_selection capture_selection, only;
    bool allows_nonfinite; /* a NaN or infinity is then no error, and makes NaN of the rows near it */
    uint32_t left_exact;   /* the stages to switch off, for an error budget */
    double *skipped;       /* optional: gets the share of the visible tiles that `skip` left out */
    /* For the stages that are functions: what those made of vea_recipe_operands, contiguous f64 on the
     * device. The one for P is called on the caller's thread, and needs the CPU. */
    vea_tensor q, k, v;
    vea_p_function p_function;
    void *p_context;
} vea_recipe_options;

/* Runs a recipe, and waits for it. The results are on the device that ran, and f64 but for an `out` that has
 * a format. Among the checkpoints, `qk` has the logits, `d` has one part, `pv` is the accumulator, and ro / d
 * is the output so far. A capture holds every tile of a row's sequence. */
vea_status vea_recipe_run(const vea_field *recipe, const vea_problem *problem,
                          const vea_recipe_options *options, vea_run_result *result);
