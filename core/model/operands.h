/* Reading Q, K and V into a Q tile. */
#ifndef VEA_MODEL_OPERANDS_H
#define VEA_MODEL_OPERANDS_H

#include "model/q_tile.h"

void vea_fetch_queries(const vea_operands *operands, vea_q_tile *q_tile);

/* V is zero past the tile's real keys, and finite at those that no row sees, whatever the caller's holds.
 * Without v_scale it is floats, and goes to wide_v as it is. */
void vea_fetch_tile(const vea_operands *operands, vea_q_tile *q_tile);

#endif
