/* The model of coding a page. */
#include "kv_cache/pack.h"

enum { MOST_OUTER = 256 };

/* The values that share one range: a channel of K, or a token of V. */
typedef struct group {
    float values[MOST_OUTER];
    int32_t from, to; /* the others are padding, or the sequence's first token */
} group;

static void read_group(const vea_kv_source *source, int32_t inner, group *own) {
    const vea_kv_side *side = source->side;
    const bool is_empty = side->by_channel ? inner >= side->dim : inner == 0 && source->starts_sequence;
    own->from = side->by_channel && source->starts_sequence;
    own->to = is_empty ? 0 : side->by_channel ? VEA_PAGE : side->dim;
    for (int32_t outer = own->from; outer < own->to; outer++)
        own->values[outer] =
            side->by_channel ? vea_kv_value(source, outer, inner) : vea_kv_value(source, inner, outer);
}

static vea_kv_range range_of(const group *own, int32_t bits) {
    float low = own->from < own->to ? own->values[own->from] : 0, high = low;
    for (int32_t i = own->from; i < own->to; i++) {
        if (!isfinite(own->values[i]))
            return (vea_kv_range){0, vea_f32_to_bf16(NAN)};
        low = own->values[i] < low ? own->values[i] : low;
        high = own->values[i] > high ? own->values[i] : high;
    }
    const float even = (high / 2 - low / 2) / ((float)((1 << bits) - 1) / 2);
    const float least = fmaxf(fmaxf(fabsf(low), fabsf(high)) / 32000, 0x1p-120F);
    const uint16_t step = (uint16_t)((vea_f32_bits(fmaxf(even, least)) + 0xffff) >> 16);
    return (vea_kv_range){(int16_t)rintf((low / 2 + high / 2) / vea_bf16_to_f32(step) + 0.5F), step};
}

static int32_t code_of(float value, vea_kv_range range, int32_t bits) {
    const float step = vea_bf16_to_f32(range.step);
    const int32_t half = 1 << (bits - 1);
    return isnan(step) ? 0 : vea_min(vea_max((int32_t)rintf(value / step) - range.centre, -half), half - 1);
}

void vea_kv_model_pack(const vea_kv_source *source, const vea_kv_side *side, char *page) {
    const int32_t channels = side->blocks * VEA_BLOCK, bits = side->bits;
    const int32_t inners = side->by_channel ? channels : VEA_PAGE,
                  outers = side->by_channel ? VEA_PAGE : channels;
    for (int32_t first = 0; first < inners; first += VEA_RUN) {
        uint32_t runs[MOST_OUTER][4] = {0};
        for (int32_t inner = first; inner < first + VEA_RUN; inner++) {
            group own;
            read_group(source, inner, &own);
            const vea_kv_range range = range_of(&own, bits);
            if (!side->is_plain)
                ((vea_kv_range *)page)[inner] = range;
            const int32_t bit = vea_kv_bit_in_run(bits, inner);
            for (int32_t outer = own.from; outer < own.to; outer++) {
                const int32_t code = side->is_plain ? vea_kv_narrow(source->type, own.values[outer])
                                                    : code_of(own.values[outer], range, bits);
                runs[outer][bit / 32] |= ((uint32_t)code & ((1U << bits) - 1)) << bit % 32;
            }
        }
        for (int32_t outer = 0; outer < outers; outer++)
            memcpy(page + vea_kv_run_at(side, first, outer), runs[outer], (size_t)bits);
    }
    for (int32_t channel = 0; source->starts_sequence && channel < side->dim; channel++)
        vea_kv_store(source->type, page + side->first_at, channel, vea_kv_value(source, 0, channel));
}
