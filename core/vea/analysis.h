/* Part of vea.h: where two runs differ, and where a run's error comes from. */

/* ---- Searching tensors on the CPU ---- */

typedef struct vea_matches {
    int64_t count;
    int64_t first[VEA_MAX_RANK]; /* the coordinate of the first, in row-major order */
} vea_matches;

/* The elements whose bits differ. With `tolerance`, the elements that lie further apart than it says; the
 * dtypes may then differ. Any NaN equals any other, and nothing else. With `where`, only the elements at
 * which that is not 0 count. All tensors have one shape. */
vea_status vea_find_differences(const vea_tensor *a, const vea_tensor *b, const vea_tensor *tolerance,
                                const vea_tensor *where, vea_matches *matches);

vea_status vea_find_nonfinite(const vea_tensor *tensor, bool allow_minus_infinity, const vea_tensor *where,
                              vea_matches *matches);

/* ---- Analysing one head ---- */

/* The calls below stream over the keys, on the CPU's threads. They fetch this head alone from a GPU. Rows
 * count as in the tensors, and may cover several packed sequences; a row's keys, tiles and steps count from
 * the first key of its sequence. Keys that no row sees and padded queries are never read. */
typedef struct vea_subject {
    const vea_variant *variant; /* optional without inputs */
    const vea_inputs *inputs;   /* if NULL, nothing was rounded */
    const vea_problem *problem; /* the floats that were quantized; if NULL, the dequantized inputs */
    int32_t batch, head;
    vea_range rows;
    vea_range tiles; /* a history leaves out the steps outside it, as one part of a split does */
} vea_subject;

/* Turns the subject's part of `qk`, a CPU view [tile, row, tile_keys] that starts at `first_tile`, into
 * logits in nats, in place. They include lse_offset only under a cap. */
vea_status vea_qk_to_logits(const vea_subject *subject, int32_t first_tile, const vea_tensor *qk);

/* How an arithmetic rounds P: it takes e4m3(2^(logit * log2(e) - m)), where m + offset is the largest of the
 * tile's logits, or the largest so far less `window` if that is more. All are in log2 units. */
typedef struct vea_p_rounding {
    double offset, window;
    bool from_logit;     /* in place of that rounding, the code is 126 + 8 * (logit * log2(e) - m - offset) */
    bool in_denominator; /* the denominator sums the rounded values */
} vea_p_rounding;

/* The state of each row after the steps of `step_keys` keys that `steps` names ({0, 0}: none), and then after
 * the last key. The call makes the tensors, which are f64. */
typedef struct vea_history {
    int32_t step_keys;
    vea_range steps;
    vea_tensor out; /* [step, row, head size], normalised */
    vea_tensor lse; /* [step, row] */
} vea_history;

typedef enum vea_error_stage {
    VEA_STAGE_Q = 1,
    VEA_STAGE_K = 2,
    VEA_STAGE_P = 4,
    VEA_STAGE_V = 8,
    VEA_STAGE_ANY_EXPONENT = 16 /* P and V keep e4m3's three fraction bits, but never underflow or clip */
} vea_error_stage;

/* FP64 attention in which only the roundings in `stages` happen. A step is a tile, and a sink joins after the
 * last. `m` (optional) is made as history->lse is, and holds each step's m, without smoothing. */
vea_status vea_attend_with_stages(const vea_subject *subject, uint32_t stages, const vea_p_rounding *rounding,
                                  vea_history *history, vea_tensor *m);

/* What the variant's sums of P times V add to each output element: the model's result less the FP64 sum of
 * the same products. Makes `error`, f64 [row, V's head size]. */
vea_status vea_accumulation_error(const vea_subject *subject, vea_tensor *error);

/* How far two healthy runs may lie apart. The call makes the tensors, which are f64. */
typedef struct vea_agreement {
    /* Roundings that the subjects do not show, as standard deviations: of an element of Q or K, relative to
     * itself and to its head's largest, and of a term of P times V, relative to itself. */
    double qk_noise, qk_floor, pv_noise;
    double pv_error; /* the relative error that equal terms can all share, on one side */
    bool with_logits;
    vea_history tolerances;
    vea_tensor top_tolerances; /* of the largest logit so far, shaped as tolerances.lse */
    /* If asked for, [row, key] for the keys of the steps: the first subject's, with lse_offset. */
    vea_tensor logits, logit_tolerances;
    vea_tensor firm; /* likewise: 0 where the bias is so low that a kernel may hide the key, and else 1 */
} vea_agreement;

/* The subjects' own difference in Q and K is allowed for. */
vea_status vea_agreement_tolerances(const vea_subject *a, const vea_subject *b, vea_agreement *agreement);

/* The rows or channels that pass a limit: how many, the worst, and its size. */
typedef struct vea_hazard {
    int32_t count, worst;
    double size;
} vea_hazard;

typedef struct vea_row_survey {
    vea_hazard lost;        /* the share of the softmax mass that P rounds to zero */
    vea_hazard under_floor; /* the largest logit, as the kernel has it */
    /* What quantizing Q and K does to the softmax: sqrt(8) times the Hellinger distance, which for small
     * changes is the weighted deviation of the logits in nats, and the relative error of the output. */
    double softmax_shift; /* the root mean square over the rows */
    int32_t most_shifted_row;
    double logit_noise; /* the standard deviation of a row's logit errors, averaged over the rows */
    double largest_top; /* the largest magnitude of a row's largest logit */
    int32_t largest_top_row;
} vea_row_survey;

/* With no problem, the surveys take each value to have lain at a random place in its quantization step. */
vea_status vea_survey_rows(const vea_subject *subject, const vea_p_rounding *rounding, double lost_limit,
                           double logit_floor, vea_row_survey *survey);

/* Of the sequences that the subject's rows lie in. Keys count as in the tensors. */
typedef struct vea_channel_survey {
    double k_mean_share; /* how much of a key's largest magnitude is K's mean, on average */
    int32_t k_channel;   /* the channel with the largest mean */
    double k_mean;
    int32_t k_outlier;    /* the key that lies furthest from the others, */
    double k_ratio;       /* and that distance over the median's */
    vea_hazard v_error;   /* rel-L1 of a channel of V, with its outliers left out */
    int32_t v_outlier;    /* in the worst channel: the key with the largest magnitude, */
    double v_ratio;       /* that magnitude over the mean of the rest, */
    double v_flushed;     /* and the share of the keys that became zero */
    vea_hazard v_clipped; /* the rel-L1 that clipping gives a channel, which v_error leaves out */
} vea_channel_survey;

vea_status vea_survey_channels(const vea_subject *subject, double v_error_limit, vea_channel_survey *survey);
