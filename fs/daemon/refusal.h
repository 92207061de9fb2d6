/* SPDX-License-Identifier: Apache-2.0 */
/* Why a request was refused, in words and figures, for GPUMEM_IOC_EXPLAIN. */
#ifndef GM_FS_DAEMON_REFUSAL_H
#define GM_FS_DAEMON_REFUSAL_H

#include "fs/daemon/fs.h"

/**
 * gm_refusal_record() - call it with each request's result, on its thread and before the reply.
 * @whole_process: @caller.thread is the caller's process, since its thread is not known
 */
void gm_refusal_record(struct gm_fs *fs, struct gm_caller caller, bool whole_process, int err,
		       const struct gm_op *op);

/** gm_refusal_explain() - say why @caller has just had @err. Return: false if nothing is known. */
bool gm_refusal_explain(struct gm_fs *fs, const struct gm_caller *caller, int err, FILE *out);

/** gm_refusal_describe() - the same for @op, which @asker has just made on this thread. */
void gm_refusal_describe(struct gm_fs *fs, uid_t asker, int err, const struct gm_op *op, FILE *out);

#endif
