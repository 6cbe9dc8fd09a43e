/* Showing, with no wait, that lengths or offsets on a GPU do not fit. */
#ifndef VEA_DEVICE_BAD_LENGTHS_H
#define VEA_DEVICE_BAD_LENGTHS_H

#include "contract.h"
#include "vea.h"

/* Enqueue it after the attention kernel. It makes NaN of each batch entry that has a bad length or offset,
 * and does nothing for a launch that has neither lengths nor offsets. */
vea_status vea_mark_bad_lengths_on_gpu(const vea_launch *launch, int32_t gpu, void *stream);

#endif
