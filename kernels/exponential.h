/* The FP64 exponential. Both C and CUDA read this file. */
#ifndef VEA_KERNELS_EXPONENTIAL_H
#define VEA_KERNELS_EXPONENTIAL_H

#include "doubles.h"

/* e^x is 2^n times a series in what is left of x. The steps are apart for loops that interleave them. */
enum { VEA_EXP_DEGREE = 13 };
#define VEA_EXP_ROUNDER 0x1.8p52

/* Has n in its low bits. */
VEA_SHARED double vea_exp_shifted(double x) {
    return fma(x, M_LOG2E, VEA_EXP_ROUNDER);
}

VEA_SHARED double vea_exp_rest(double x, double shifted) {
    const double whole = shifted - VEA_EXP_ROUNDER;
    const double ln2_high = 0x1.62e42fefa39efp-1, ln2_low = 0x1.abc9e3b39803fp-56;
    return fma(whole, -ln2_low, fma(whole, -ln2_high, x));
}

VEA_SHARED double vea_exp_coefficient(int power) {
    static const double factorials[] = {1,    1,     2,      6,       24,       120,       720,
                                        5040, 40320, 362880, 3628800, 39916800, 479001600, 6227020800};
    return 1 / factorials[power];
}

VEA_SHARED double vea_exp_result(double x, double shifted, double series) {
    const double result = series * vea_f64_from_bits((vea_f64_bits(shifted) + 1023) << 52);
    return x < -708 ? 0 : result;
}

/* e^x within 2 units in the last place, for x up to 709; 0 below -708. Unlike libm's it vectorises, and is
 * the same on every machine. */
VEA_SHARED double vea_exact_exp(double x) {
    const double shifted = vea_exp_shifted(x), rest = vea_exp_rest(x, shifted);
    double series = vea_exp_coefficient(VEA_EXP_DEGREE);
    VEA_UNROLLED
    for (int power = VEA_EXP_DEGREE - 1; power >= 0; power--)
        series = fma(series, rest, vea_exp_coefficient(power));
    return vea_exp_result(x, shifted, series);
}

#endif
