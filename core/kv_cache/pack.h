/* The CPU's side of what kernels/decode/tokens.h leaves open. */
#ifndef VEA_KV_CACHE_PACK_H
#define VEA_KV_CACHE_PACK_H

#include <math.h>

#include "tensor/scalar.h"

#include "decode/tokens.h"

VEA_TEAM float vea_kv_widen(int32_t type, uint16_t bits) {
    return type == VEA_FLOATS_F16 ? vea_f16_to_f32(bits) : vea_bf16_to_f32(bits);
}

/* A decoded value may lie just past the largest f16, but an infinity stays one. */
VEA_TEAM uint16_t vea_kv_narrow(int32_t type, float value) {
    if (type == VEA_FLOATS_BF16)
        return vea_f32_to_bf16(value);
    return vea_f32_to_f16(isfinite(value) && fabsf(value) > 65504 ? copysignf(65504, value) : value);
}

void vea_kv_model_pack(const vea_kv_source *source, const vea_kv_side *side, char *page);

VEA_TEAM void vea_kv_pack(const vea_kv_source *source, const vea_kv_side *side, char *page) {
    vea_kv_model_pack(source, side, page);
}

#endif
