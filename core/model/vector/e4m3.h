/* Decoding vectors of e4m3 codes. */
#ifndef VEA_MODEL_VECTOR_E4M3_H
#define VEA_MODEL_VECTOR_E4M3_H

#include <math.h>

/* Magnitudes in units of 2^-9. NaN comes out above the largest. */
VECTOR_INLINE ints e4m3_units(ints codes) {
    const ints magnitude = codes & 0x7f, zero = {0};
    const ints shift = max_ints(plus(magnitude >> 3, -1), zero);
    return (ints)(((words)magnitude - ((words)shift << 3)) << shift);
}

VECTOR_INLINE floats e4m3_values(ints codes) {
    const floats magnitude = __builtin_convertvector(e4m3_units(codes), floats) * 0x1p-9F;
    const floats value = (floats)((words)magnitude | (words)(codes & 0x80) << 24);
    return choose_floats(magnitude > 448.0F, all_floats(NAN), value);
}

#endif
