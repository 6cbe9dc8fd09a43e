/* The order of the CPU quantizer's passes, and their tasks.
 *
 * Inputs are first converted to FP32. A key is live if some row of its sequence and KV head sees it. Other
 * keys, and padded queries, quantize to 0. Before rounding, Q becomes H((Q - q_mean) * (r * balance)), and
 * K becomes H((K - its mean) * (r / balance)). H is a Hadamard matrix on one block of channels for each
 * set bit of the head size, and r is a fixed sign over the root of the block's size (rotation.h).
 *
 * For a group of rows of Q or K, a = max(clip * the largest magnitude, 1e-30). The scale is a / 127, and x
 * becomes x * (127 / a), rounded to the nearest even integer and clamped to 127 on either side. For a
 * channel of V, a = max(the largest magnitude, 1e-30). With R = v_range, the scale is a / R, and x becomes
 * e4m3(x * (R / a)).
 *
 * With one_pass, a channel of V instead gets the scale in [1, 2) at which its first live key is a power of
 * two. Each tile's factors then gain the largest power of two, from 2^-126 to 2^100, that keeps the tile
 * within R, and v_tile_scale is the inverse. Without one_pass, hopper_qk16 takes the least such scale from
 * a / R up.
 *
 * hopper_qk16 rounds Q and K to f16, unless both are f16 or both bf16. Their scale is the power of two
 * that brings a group's largest magnitude to 2^14 or just above. Its smooth_k subtracts the median of the
 * first three live keys, or with fewer the first.
 *
 * lse_offset is scale * (q . K's mean), and key_offset is scale * (q_mean . the centred K). In both, each
 * run of 8 channels is summed in order by fma from 0, and the 32 runs are added as a balanced tree.
 *
 * A NaN or infinity in Q makes its group's scale NaN. One in K or V makes NaN of its KV head's v_scale, or
 * with one_pass of its tile's scale. The values under a scale of Q or a v_scale that is NaN are 0. */
#include "quantize/cpu.h"

#include <stdlib.h>

#include "fail.h"
#include "mask/pattern.h"
#include "mask/survey.h"
#include "quantize/cpu_pass.h"
#include "system/memory.h"
#include "tensor/borrowed.h"

enum { WHOLE_HEAD = 0, ROWS_A_TASK = 64 };

typedef struct quantize_pass {
    const vea_cpu_quantizer *quantizer;
    bool wanted;
    vea_piece_work *work;
    vea_part operand;
    int32_t piece_rows;
} quantize_pass;

static int32_t heads_of(const quantize_pass *pass) {
    const vea_mask *mask = &pass->quantizer->mask;
    return pass->operand == VEA_PART_Q ? mask->heads : mask->kv_heads;
}

static int32_t pieces_of(const quantize_pass *pass) {
    const vea_mask *mask = &pass->quantizer->mask;
    return vea_piece_count(mask, pass->operand == VEA_PART_Q ? mask->q_len : mask->kv_len, pass->piece_rows);
}

/* Padding has pieces too, with no rows; the spare pieces between packed sequences get no work. */
static void run_piece(const quantize_pass *pass, int64_t index) {
    const vea_mask *mask = &pass->quantizer->mask;
    const int64_t flat_head = index / pieces_of(pass);
    const int32_t number = (int32_t)(index % pieces_of(pass)), size = pass->piece_rows;
    const int32_t sequence =
        vea_sequence_of_piece(mask, pass->operand == VEA_PART_Q ? mask->cu_seqlens_q : mask->cu_seqlens_k,
                              (int32_t)(flat_head / heads_of(pass)), number, size);
    vea_piece piece =
        vea_whole_head(pass->quantizer, pass->operand, sequence, (int32_t)(flat_head % heads_of(pass)));
    piece.index = index;
    piece.from = (number - vea_first_piece(mask, sequence, piece.first, size)) * size;
    piece.to = vea_min(piece.from + size, piece.length);
    if (!mask->cu_seqlens_q || (piece.from >= 0 && piece.from < piece.to))
        pass->work(&piece);
}

static int64_t pieces_a_task(const quantize_pass *pass) {
    return vea_pieces(ROWS_A_TASK, pass->piece_rows);
}

static int64_t piece_count(const quantize_pass *pass) {
    return (int64_t)pass->quantizer->mask.batch * heads_of(pass) * pieces_of(pass);
}

static void run_pieces(const void *context, int64_t task, void *scratch) {
    (void)scratch;
    const quantize_pass *pass = context;
    const int64_t each = pieces_a_task(pass), count = piece_count(pass);
    for (int64_t index = task * each; index < (task + 1) * each && index < count; index++)
        run_piece(pass, index);
}

static void run_head(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const quantize_pass *pass = context;
    const vea_piece piece = vea_whole_head(pass->quantizer, pass->operand, (int32_t)(index / heads_of(pass)),
                                           (int32_t)(index % heads_of(pass)));
    pass->work(&piece);
}

static vea_status run_passes(const vea_cpu_quantizer *quantizer) {
    const vea_quantize_plan *plan = quantizer->plan;
    const vea_tensor *parts = quantizer->parts;
    const bool has_kv = !plan->kv_is_kept, surveys = has_kv && !plan->options.one_pass;
    const quantize_pass passes[] = {
        {quantizer, plan->options.balance || plan->options.smooth_q, vea_profile_head, VEA_PART_K,
         WHOLE_HEAD},
        {quantizer, surveys && !plan->keeps_qk, vea_survey_chunk, VEA_PART_K, CHUNK_KEYS},
        {quantizer, surveys, vea_survey_chunk, VEA_PART_V, CHUNK_KEYS},
        {quantizer, has_kv, vea_summarise_head, VEA_PART_K, WHOLE_HEAD},
        {quantizer, has_kv && vea_given(&parts[VEA_PART_K]), vea_code_span, VEA_PART_K, plan->k_groups.span},
        {quantizer, has_kv && vea_given(&parts[VEA_PART_V]), vea_code_values, VEA_PART_V,
         plan->k_groups.span},
        {quantizer, vea_given(&parts[VEA_PART_Q]), vea_code_span, VEA_PART_Q, plan->q_groups.span},
        {quantizer, plan->options.smooth_q, vea_find_key_offsets, VEA_PART_K, CHUNK_KEYS},
    };
    for (const quantize_pass *pass = passes; pass < passes + sizeof passes / sizeof passes[0]; pass++) {
        if (pass->wanted && pass->piece_rows == WHOLE_HEAD)
            VEA_TRY(vea_run_tasks(run_head, pass, (int64_t)plan->sizes.sequences * heads_of(pass), 0));
        else if (pass->wanted)
            VEA_TRY(vea_run_tasks(run_pieces, pass, vea_pieces(piece_count(pass), pieces_a_task(pass)), 0));
    }
    return VEA_OK;
}

vea_status vea_quantize_on_cpu(const vea_problem *problem, const vea_quantize_plan *plan,
                               const vea_tensor parts[VEA_PART_COUNT]) {
    const vea_sizes *sizes = &plan->sizes;
    if (sizes->head_dim > MAX_CHANNELS || sizes->v_dim > MAX_CHANNELS)
        return vea_fail(VEA_UNSUPPORTED, "the quantizers take head sizes up to %d", MAX_CHANNELS);
    vea_cpu_quantizer quantizer = {
        .problem = problem, .plan = plan, .parts = parts, .mask = vea_mask_of(problem->pattern, sizes)};
    const size_t heads = (size_t)sizes->sequences * sizes->kv_heads;
    const size_t chunks =
        (size_t)sizes->batch * sizes->kv_heads * vea_piece_count(&quantizer.mask, sizes->kv_len, CHUNK_KEYS);
    vea_tensor live = {0};
    vea_status status =
        vea_host_alloc(heads * sizeof(vea_kv_summary) + 2 * chunks * sizeof(vea_chunk_statistics),
                       "the quantizer's sums", &quantizer.summaries);
    if (status == VEA_OK && !plan->kv_is_kept)
        status = vea_mask_live_keys(&quantizer.mask, &live);
    if (status == VEA_OK) {
        quantizer.live = live.data;
        quantizer.chunks[0] = (vea_chunk_statistics *)(quantizer.summaries + heads);
        quantizer.chunks[1] = quantizer.chunks[0] + chunks;
        status = run_passes(&quantizer);
    }
    vea_tensor_release(&live);
    free(quantizer.summaries);
    return status;
}
