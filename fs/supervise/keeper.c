// SPDX-License-Identifier: Apache-2.0
#include "fs/supervise/keeper.h"

#include <errno.h>

int gm_keeper_keep(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key, int fd)
{
	return keeper ? -ENOSYS : 0;
}

void gm_keeper_drop(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key)
{
}

void gm_keeper_sync(struct gm_keeper *keeper)
{
}

int gm_keeper_take(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key)
{
	return -ENOENT;
}

int gm_keeper_take_next(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t *key)
{
	return -ENOENT;
}
