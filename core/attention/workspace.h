/* The staged parts of a call on a stream, laid out in the caller's memory. */
#ifndef VEA_ATTENTION_WORKSPACE_H
#define VEA_ATTENTION_WORKSPACE_H

#include "attention/staged.h"

/* Settles which parts the call needs, for a `staged` that is started. The others are absent. */
void vea_choose_parts(vea_staged *staged, const vea_problem *problem, bool wants_lse);

/* For a model: the caller's own tensors; and the chosen parts, with the caller's for those that are absent.
 */
vea_operands vea_problem_operands(const vea_problem *problem);
vea_operands vea_call_operands(const vea_staged *staged, const vea_problem *problem);

/* The parts that vea_keep_kv fills, or the others. */
typedef enum vea_share { VEA_KV_SHARE = 1, VEA_CALL_SHARE = 2, VEA_BOTH_SHARES = 3 } vea_share;

size_t vea_share_bytes(const vea_staged *staged, vea_share share);

vea_status vea_check_buffer(vea_device device, const char *name, vea_buffer buffer, size_t needed);

/* Gives memory to those parts, and returns its end. */
void *vea_lay_out(vea_staged *staged, vea_share share, void *memory);

#endif
