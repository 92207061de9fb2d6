// SPDX-License-Identifier: Apache-2.0
/*
 * A message that has been sent reaches the supervisor even if its sender dies, descriptor and all,
 * so nothing waits for an answer. The keeper therefore lists what the supervisor holds, to know
 * beforehand that there is room.
 */
#include "fs/supervise/keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "common/lock.h"
#include "fs/supervise/store.h"

/* After the trial every entry is KEPT, and has no descriptor here. */
enum state {
	INHERITED,
	KEPT,
	TO_KEEP,
	TO_DROP
};

struct gm_keeper {
	int channel;
	uint64_t room;
	struct gm_mutex lock; /* guards the rest, and keeps the messages in order */
	bool on_trial;
	struct gm_store store;
	struct gm_stored *taken; /* the last that gm_keeper_take_next() found */
};

struct gm_keeper *gm_keeper_new(int channel)
{
	struct gm_keeper *keeper = malloc(sizeof(*keeper));

	if (keeper)
		*keeper = (struct gm_keeper){ channel, .lock = GM_MUTEX_INITIALIZER(GM_RANK_KEEPER),
					      .on_trial = true };
	return keeper;
}

void gm_keeper_free(struct gm_keeper *keeper)
{
	gm_store_clear(&keeper->store);
	free(keeper);
}

int gm_keeper_inherit(struct gm_keeper *keeper, struct gm_message *message)
{
	int type;

	while ((type = gm_message_receive(keeper->channel, message, 0)) == GM_SV_KEEP)
		if (gm_store_apply(&keeper->store, message))
			return -ENOMEM;
	if (type == GM_SV_START)
		keeper->room = message->header.value;
	return type;
}

static int keep_later(struct gm_keeper *keeper, struct gm_sv_name name, int fd)
{
	int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	struct gm_stored *stored;

	if (copy < 0)
		return -errno;
	stored = gm_store_put(&keeper->store, name, copy);
	if (!stored)
		return -ENOMEM;
	stored->state = TO_KEEP;
	return 0;
}

static int keep(struct gm_keeper *keeper, struct gm_sv_name name, int fd)
{
	bool is_new = !gm_store_find(&keeper->store, name);
	int err;

	if (is_new && HASH_COUNT(keeper->store.all) >= keeper->room)
		return -EMFILE;
	if (keeper->on_trial)
		return keep_later(keeper, name, fd);
	if (!gm_store_put(&keeper->store, name, -1))
		return -ENOMEM;
	err = gm_message_send_kept(keeper->channel, GM_SV_KEEP, &name, &fd, 1);
	if (err && is_new)
		gm_store_remove(&keeper->store, name);
	return err == -ETOOMANYREFS ? -EMFILE : err;
}

int gm_keeper_keep(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key, int fd)
{
	int err;

	if (!keeper)
		return 0;
	gm_mutex_lock(&keeper->lock);
	err = keep(keeper, (struct gm_sv_name){ kind, key }, fd);
	gm_mutex_unlock(&keeper->lock);
	return err;
}

static void drop(struct gm_keeper *keeper, struct gm_sv_name name)
{
	gm_store_remove(&keeper->store, name);
	gm_message_send_kept(keeper->channel, GM_SV_DROP, &name, NULL, 1);
}

void gm_keeper_drop(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key)
{
	struct gm_stored *stored;

	if (!keeper)
		return;
	gm_mutex_lock(&keeper->lock);
	stored = gm_store_find(&keeper->store, (struct gm_sv_name){ kind, key });
	if (stored && keeper->on_trial)
		stored->state = TO_DROP;
	else if (stored)
		drop(keeper, stored->name);
	gm_mutex_unlock(&keeper->lock);
}

/* The supervisor closes the pipe when it gets that far, or dies. */
void gm_keeper_sync(struct gm_keeper *keeper)
{
	int ends[2];
	char nothing;

	if (!keeper || pipe2(ends, O_CLOEXEC))
		return;
	gm_message_send_kept(keeper->channel, GM_SV_SYNC, NULL, &ends[1], 1);
	close(ends[1]);
	(void)!TEMP_FAILURE_RETRY(read(ends[0], &nothing, 1));
	close(ends[0]);
}

static int take(struct gm_stored *stored)
{
	int fd;

	if (!stored || stored->state != INHERITED || stored->fd < 0)
		return -ENOENT;
	fd = stored->fd;
	stored->fd = -1;
	stored->state = KEPT;
	return fd;
}

int gm_keeper_take(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key)
{
	int fd;

	if (!keeper)
		return -ENOENT;
	gm_mutex_lock(&keeper->lock);
	fd = take(gm_store_find(&keeper->store, (struct gm_sv_name){ kind, key }));
	gm_mutex_unlock(&keeper->lock);
	return fd;
}

int gm_keeper_take_next(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t *key)
{
	struct gm_stored *at;
	int fd;

	if (!keeper)
		return -ENOENT;
	gm_mutex_lock(&keeper->lock);
	at = keeper->taken && keeper->taken->name.kind == kind ? keeper->taken : keeper->store.all;
	while (at && (at->name.kind != kind || at->state != INHERITED))
		at = at->hh.next;
	fd = take(at);
	if (fd >= 0) {
		*key = at->name.key;
		keeper->taken = at;
	}
	gm_mutex_unlock(&keeper->lock);
	return fd;
}

static bool is_unwanted(const struct gm_stored *stored)
{
	return stored->state == TO_DROP ||
	       (stored->state == INHERITED && stored->name.kind != GM_KEPT_MOUNT &&
		stored->name.kind != GM_KEPT_GPU);
}

int gm_keeper_commit(struct gm_keeper *keeper)
{
	struct gm_stored *at, *next;
	int err = 0;

	gm_mutex_lock(&keeper->lock);
	HASH_ITER(hh, keeper->store.all, at, next) {
		if (is_unwanted(at)) {
			drop(keeper, at->name);
			continue;
		}
		if (at->state == TO_KEEP && !err)
			err = gm_message_send_kept(keeper->channel, GM_SV_KEEP, &at->name, &at->fd,
						   1);
		if (at->fd >= 0)
			close(at->fd);
		at->fd = -1;
		at->state = KEPT;
	}
	keeper->on_trial = false;
	keeper->taken = NULL;
	gm_mutex_unlock(&keeper->lock);
	return err;
}
