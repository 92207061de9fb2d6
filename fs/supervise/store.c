// SPDX-License-Identifier: Apache-2.0
#include "fs/supervise/store.h"

#include <errno.h>
#include <unistd.h>

struct gm_stored *gm_store_find(const struct gm_store *store, struct gm_sv_name name)
{
	struct gm_stored *stored;

	HASH_FIND(hh, store->all, &name, sizeof(name), stored);
	return stored;
}

static struct gm_stored *add(struct gm_store *store, struct gm_sv_name name)
{
	struct gm_stored *stored = malloc(sizeof(*stored));

	if (!stored)
		return NULL;
	*stored = (struct gm_stored){ name, .fd = -1 };
	if (GM_HASH_ADD(store->all, name, stored))
		return stored;
	free(stored);
	return NULL;
}

struct gm_stored *gm_store_put(struct gm_store *store, struct gm_sv_name name, int fd)
{
	struct gm_stored *stored = gm_store_find(store, name) ?: add(store, name);
	int unwanted = stored ? stored->fd : fd;

	if (unwanted >= 0)
		close(unwanted);
	if (stored)
		stored->fd = fd;
	return stored;
}

void gm_store_remove(struct gm_store *store, struct gm_sv_name name)
{
	struct gm_stored *stored = gm_store_find(store, name);

	if (!stored)
		return;
	if (stored->fd >= 0)
		close(stored->fd);
	HASH_DEL(store->all, stored);
	free(stored);
}

void gm_store_clear(struct gm_store *store)
{
	while (store->all)
		gm_store_remove(store, store->all->name);
}

int gm_store_apply(struct gm_store *store, const struct gm_message *message)
{
	int err = 0;

	for (size_t i = 0; i < message->count; i++) {
		if (message->header.type == GM_SV_DROP)
			gm_store_remove(store, message->names[i]);
		else if (!gm_store_put(store, message->names[i], message->fds[i]))
			err = -ENOMEM;
	}
	return err;
}

int gm_store_send(const struct gm_store *store, int socket, uint64_t kind, bool others)
{
	struct gm_sv_name names[GM_SV_NAMES_MAX];
	int fds[GM_SV_NAMES_MAX], err = 0;
	size_t count = 0;

	for (const struct gm_stored *at = store->all; at && !err; at = at->hh.next) {
		if ((at->name.kind != kind) == others) {
			names[count] = at->name;
			fds[count++] = at->fd;
		}
		if (count == GM_SV_NAMES_MAX || (count && !at->hh.next)) {
			err = gm_message_send_kept(socket, GM_SV_KEEP, names, fds, count);
			count = 0;
		}
	}
	return err;
}
