/* The launch shape of full.cu, for it and for the core. */
#ifndef VEA_KERNELS_GUARD_FULL_SHAPE_H
#define VEA_KERNELS_GUARD_FULL_SHAPE_H

enum { VEA_FULL_THREADS = 256, VEA_FULL_BLOCKS_AN_SM = 2, VEA_FULL_SHARED_BYTES = 84 * 1024 };

#endif
