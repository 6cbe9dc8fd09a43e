/* Quantizing into new inputs. */
#ifndef VEA_ATTENTION_QUANTIZE_H
#define VEA_ATTENTION_QUANTIZE_H

#include "vea.h"

/* vea_quantize. Without `scales_v_tiles` it makes no v_tile_scale, for callers who have no place for one.
 */
vea_status vea_quantize_inputs(const vea_variant *variant, const vea_problem *problem,
                               const vea_quantize_options *options, bool scales_v_tiles, vea_inputs *inputs);

#endif
