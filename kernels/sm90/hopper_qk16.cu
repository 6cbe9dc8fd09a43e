// `hopper_qk16`: 16-bit Q and K, for each pair of padded head sizes.
#include "sm90/kernel.cuh"

HOPPER_BUILDS(vea_hopper_qk16_64, 64, 64, true)
HOPPER_BUILDS(vea_hopper_qk16_128, 128, 128, true)
HOPPER_BUILDS(vea_hopper_qk16_192, 192, 128, true)
HOPPER_BUILDS(vea_hopper_qk16_256, 256, 256, true)
