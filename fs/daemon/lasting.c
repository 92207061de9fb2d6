// SPDX-License-Identifier: Apache-2.0
/* A supervised daemon's core, whose descriptors the supervisor keeps. */
#include "fs/daemon/lasting.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/restart.h"
#include "fs/daemon/log.h"
#include "fs/supervise/keeper.h"

static int keep(void *keeper, uint64_t key, int fd)
{
	return gm_keeper_keep(keeper, GM_KEPT_CORE, key, fd);
}

static void drop(void *keeper, uint64_t key)
{
	gm_keeper_drop(keeper, GM_KEPT_CORE, key);
	gm_keeper_sync(keeper);
}

static int take_all(struct gm_keeper *keeper, struct gm_kept **kept, size_t *count)
{
	struct gm_kept one;
	size_t room = 0;

	while ((one.fd = gm_keeper_take_next(keeper, GM_KEPT_CORE, &one.key)) >= 0) {
		struct gm_kept *more = *kept;

		if (*count == room) {
			room = 2 * room + 64;
			more = reallocarray(*kept, room, sizeof(*more));
		}
		if (!more) {
			close(one.fd);
			while (*count)
				close((*kept)[--*count].fd);
			return -ENOMEM;
		}
		more[(*count)++] = one;
		*kept = more;
	}
	return 0;
}

int gm_lasting_core_new(struct gm_fs *fs, struct gm_config config, const char **why)
{
	struct gm_lasting lasting = {
		.journal = fs->supervision.journal,
		.keep = keep,
		.drop = drop,
		.context = fs->supervision.keeper,
		.memory_dies = fs->supervision.memory_dies,
		.lossless = fs->supervision.planned,
	};
	struct gm_restored restored;
	struct gm_kept *kept = NULL;
	int err = take_all(fs->supervision.keeper, &kept, &lasting.kept_count);

	lasting.kept = kept;
	config.lasting = &lasting;
	if (!err)
		err = gm_core_new(&config, &fs->core);
	free(kept);
	*why = lasting.why;
	if (err)
		return err;
	gm_core_restored(fs->core, &restored);
	if (restored.lost_files)
		gm_log(LOG_WARNING,
		       "GPU memory did not survive a restart: %" PRIu64 " bytes of %" PRIu64
		       " files read as EIO, until they are truncated or deleted",
		       restored.lost_bytes, restored.lost_files);
	return 0;
}
