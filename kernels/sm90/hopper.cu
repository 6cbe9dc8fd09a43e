// `hopper`: INT8 Q and K, for each pair of padded head sizes.
#include "sm90/kernel.cuh"

HOPPER_BUILDS(vea_hopper_64, 64, 64, false)
HOPPER_BUILDS(vea_hopper_128, 128, 128, false)
HOPPER_BUILDS(vea_hopper_192, 192, 128, false)
HOPPER_BUILDS(vea_hopper_256, 256, 256, false)
