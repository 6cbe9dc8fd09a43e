/* The rounding of P, applied to an iterator's FP64 weights. */
#ifndef VEA_ANALYSIS_ROUNDING_H
#define VEA_ANALYSIS_ROUNDING_H

#include "analysis/iterator.h"

/* The logit that P is measured from in this tile. */
double vea_p_reference(const vea_iterator_subtile *subtile, int32_t lane, const vea_p_rounding *rounding);

/* The weight from which down P becomes zero in this tile. */
double vea_largest_lost_weight(const vea_iterator_subtile *subtile, int32_t lane,
                               const vea_p_rounding *rounding);

void vea_round_weights(vea_iterator *iterator, const vea_p_rounding *rounding, bool any_exponent);

/* The nearest number with three fraction bits. */
double vea_round_fraction(double value);

#endif
