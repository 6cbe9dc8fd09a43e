/* From a caller's vea_pattern to a vea_mask. */
#ifndef VEA_MASK_PATTERN_H
#define VEA_MASK_PATTERN_H

#include "contract.h"
#include "vea.h"

enum { VEA_PATTERN_TENSORS = 8 };

/* A pattern's tensors by number, so that no code but this lists them. */
const vea_tensor *vea_pattern_tensor(const vea_pattern *pattern, int32_t index);

/* vea_check_apart, for each of its tensors. */
vea_status vea_pattern_check_apart(const char *name, const vea_tensor *output, const vea_pattern *pattern);

/* The vea_feature bits that a checked pattern and its sizes need. */
uint32_t vea_pattern_features(const vea_pattern *pattern, const vea_sizes *sizes);

/* A checked pattern, whose tensors vea_pattern_to would leave as they are. The mask borrows them. */
vea_mask vea_mask_of(const vea_pattern *pattern, const vea_sizes *sizes);

/* Fails unless a kernel on this device can read the pattern's tensors where they are. */
vea_status vea_pattern_check_readable(const vea_pattern *pattern, vea_device device);

/* The pattern on a device, with its vectors contiguous and a bias of at least 16 bits. Tensors that are so
 * already are shared, and no axis of size 1 or stride 0 is expanded. Release `copy` even after a failure. */
vea_status vea_pattern_to(const vea_pattern *pattern, vea_device device, vea_pattern *copy);

/* The same for the variants, which take an f64 bias as f32. */
vea_status vea_pattern_for_kernels(const vea_pattern *pattern, vea_device device, vea_pattern *copy);

void vea_pattern_release(vea_pattern *pattern);

/* A view of the pattern for some batch entries and heads. */
vea_pattern vea_pattern_part(const vea_pattern *pattern, vea_range batch, vea_range heads);

#endif
