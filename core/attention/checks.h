/* The shapes of problems and of their inputs. */
#ifndef VEA_ATTENTION_CHECKS_H
#define VEA_ATTENTION_CHECKS_H

#include "quantize/plan.h"

enum { VEA_PACKED_KEY_UNIT = 64 }; /* a caller's packed V is padded to a multiple of this */

/* The inputs' tensors by number, below VEA_INPUT_PARTS, so that no code but this lists them. */
const vea_tensor *vea_input_part(const vea_inputs *inputs, vea_part part);
const char *vea_input_name(vea_part part);

/* The shape of q or out, in a layout. */
void vea_rows_shape(vea_layout layout, int64_t batch, int64_t heads, int64_t rows, int64_t head_dim,
                    int64_t shape[4]);

#endif
