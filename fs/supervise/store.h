/* SPDX-License-Identifier: Apache-2.0 */
/* Descriptors by name. The supervisor holds them in a store, and the keeper lists them in one. */
#ifndef GM_FS_SUPERVISE_STORE_H
#define GM_FS_SUPERVISE_STORE_H

#include <stdbool.h>

#include "fs/daemon/hash.h"
#include "fs/supervise/message.h"

/** struct gm_stored - the store owns @fd, which may be -1. @state is the caller's, and 0 at first.
 */
struct gm_stored {
	struct gm_sv_name name;
	int fd, state;
	UT_hash_handle hh; /* in the order of their arrival */
};

struct gm_store {
	struct gm_stored *all;
};

struct gm_stored *gm_store_find(const struct gm_store *store, struct gm_sv_name name);

/** gm_store_put() - add @fd, or replace what has that name. Return: NULL after closing @fd. */
struct gm_stored *gm_store_put(struct gm_store *store, struct gm_sv_name name, int fd);
void gm_store_remove(struct gm_store *store, struct gm_sv_name name);
void gm_store_clear(struct gm_store *store);

/** gm_store_apply() - carry out a GM_SV_KEEP or a GM_SV_DROP. Return: 0 or -ENOMEM. */
int gm_store_apply(struct gm_store *store, const struct gm_message *message);

/** gm_store_send() - send the descriptors of @kind, or with @others all but those. */
int gm_store_send(const struct gm_store *store, int socket, uint64_t kind, bool others);

#endif
