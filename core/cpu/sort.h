#ifndef VEA_CPU_SORT_H
#define VEA_CPU_SORT_H

#include <stdlib.h>

static inline int vea_compare_doubles(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* From the lowest up. None may be NaN. */
static inline void vea_sort(double *values, size_t count) {
    qsort(values, count, sizeof *values, vea_compare_doubles);
}

#endif
