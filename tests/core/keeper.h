/* SPDX-License-Identifier: Apache-2.0 */
/* A supervisor for a bare core: it holds the journal and the descriptors, in this process or a
 * parent. */
#ifndef GM_TESTS_CORE_KEEPER_H
#define GM_TESTS_CORE_KEEPER_H

#include <pthread.h>

#include "core/restart.h"

#define KEEPER_ROOM 512

/** struct keeper - @room may be lowered. @parent leads to the real keeper in a child, or is -1. */
struct keeper {
	int journal, parent;
	pthread_mutex_t lock;
	size_t count, room;
	struct gm_kept kept[KEEPER_ROOM];
	struct gm_kept lent[KEEPER_ROOM];
};

void keeper_init(struct keeper *keeper, uint64_t journal_limit);
void keeper_end(struct keeper *keeper);
int keeper_keep(void *keeper, uint64_t key, int fd);

/** keeper_lend() - open the journal, and duplicate the descriptors, for one gm_core_new(). */
struct gm_lasting keeper_lend(struct keeper *keeper);

/** keeper_run() - call @life in a child, and keep for it. Return: whether it was killed. */
bool keeper_run(struct keeper *keeper, void (*life)(void *context), void *context);

#endif
