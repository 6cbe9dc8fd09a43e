/* The FP64 exponential. Both C and CUDA read this file. */
#ifndef VEA_KERNELS_EXPONENTIAL_H
#define VEA_KERNELS_EXPONENTIAL_H

#include "doubles.h"

/* e^x within 2 units in the last place, for x up to 709; 0 below -708. Unlike libm's it vectorises, and is
 * the same on every machine. It is 2^n times a series in what is left of x. */
VEA_SHARED double vea_exact_exp(double x) {
    enum { DEGREE = 13 };
    static const double factorials[] = {1,    1,     2,      6,       24,       120,       720,
                                        5040, 40320, 362880, 3628800, 39916800, 479001600, 6227020800};
    const double rounder = 0x1.8p52, ln2_high = 0x1.62e42fefa39efp-1, ln2_low = 0x1.abc9e3b39803fp-56;
    const double shifted = fma(x, M_LOG2E, rounder), n = shifted - rounder; /* n is in its low bits */
    const double rest = fma(n, -ln2_low, fma(n, -ln2_high, x));
    double series = 1 / factorials[DEGREE];
    VEA_UNROLLED
    for (int power = DEGREE - 1; power >= 0; power--)
        series = fma(series, rest, 1 / factorials[power]);
    const double result = series * vea_f64_from_bits((vea_f64_bits(shifted) + 1023) << 52);
    return x < -708 ? 0 : result;
}

#endif
