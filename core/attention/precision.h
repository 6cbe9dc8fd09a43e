/* What the guard decided, for the caller of a run. */
#ifndef VEA_ATTENTION_PRECISION_H
#define VEA_ATTENTION_PRECISION_H

#include "attention/guard.h"

/* Fills `result->precision`, and with the guard makes `result->reasons`. The run is done. */
vea_status vea_read_precision(const vea_staged *first, const vea_guard_plan *guard, vea_run_result *result);

#endif
