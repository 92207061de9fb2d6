/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Attachments that are leases, as "DOC: Leases" in include/protocol.h describes them. The core
 * decides about their memory. This ties each to its file, its client and the kernel's page cache.
 *
 * Unless it says otherwise, a function here has the rules of attach.h.
 */
#ifndef GM_FS_ATTACH_LEASE_H
#define GM_FS_ATTACH_LEASE_H

#include "core/lease.h"
#include "fs/attach/attach.h"

/**
 * struct gm_subscriber - all that one connection has for its leases. Zero it; set @fs, @demote.
 * @key: the connection's, under which its descriptors are kept
 * @recalls: NULL until it subscribes
 * @leases: by id, under the tree's lock
 * @demote: gm_subscriber_demote()
 */
struct gm_subscriber {
	struct gm_fs *fs;
	uint64_t key;
	struct gm_lessee *lessee;
	struct gm_recalls *recalls;
	struct gm_leased *leases;
	void (*demote)(struct gm_subscriber *subscriber);
};

/** gm_subscriber_open() - serve SUBSCRIBE, while the connection has no lease. */
int gm_subscriber_open(struct gm_subscriber *subscriber, uid_t uid, pid_t pid, int fds[2]);

/** gm_subscriber_restore() - subscribe again, if it had. Return: 0 or a negative errno. */
int gm_subscriber_restore(struct gm_subscriber *subscriber, uid_t uid, pid_t pid,
			  const struct gm_connection_record *saved);

/** gm_leased_restore() - make a lease as @attachment's record says. Return: 0 or a negative errno.
 */
int gm_leased_restore(struct gm_subscriber *subscriber, struct gm_attachment *attachment);

/** gm_subscriber_revive() - once the client may hear from us. Return: 0, or why no thread started.
 */
int gm_subscriber_revive(struct gm_subscriber *subscriber);

/** gm_subscriber_close() - once it has no lease. It may never have been opened. */
void gm_subscriber_close(struct gm_subscriber *subscriber);

/** gm_leased_make() - serve LEASE of an @attachment that is @acquired or not. */
int gm_leased_make(struct gm_op *op, struct gm_subscriber *subscriber,
		   struct gm_attachment *attachment, bool acquired,
		   const struct gm_wire_request *request, struct gm_wire_reply *reply);

/**
 * gm_leased_end() - make it a plain attachment.
 * @op: if not NULL, a mapped lease is charged to it and stays acquired; otherwise it is released
 * @version: receives that of the contents
 *
 * Return: whether it is acquired; or with no change -EBADF while it is asked for, or -EDQUOT.
 */
int gm_leased_end(struct gm_op *op, struct gm_attachment *attachment, uint64_t *version);

struct gm_leased_request;

/**
 * gm_leased_ask() - check an ACQUIRE's items, and keep its leases from being ended.
 * @set: for each item, its attachment; NULL for an outer one that is neither acquired nor a lease
 * @flags: the ACQUIRE's
 * @request: receives what to pass to gm_leased_acquire(), which must follow
 */
int gm_leased_ask(struct gm_fs *fs, struct gm_attachment *const *set,
		  const struct gm_wire_wish *items, uint32_t count, uint32_t flags,
		  struct gm_leased_request **request, uint32_t *failed);

/**
 * gm_leased_acquire() - bring them in, and free @request. Other requests may run meanwhile.
 * @granted: called under the tree's lock, as their records are written
 */
int gm_leased_acquire(struct gm_op *op, struct gm_fs *fs, struct gm_leased_request *request,
		      void (*granted)(struct gm_op *op), uint32_t *failed);

/** gm_leased_release() - serve RELEASE. Return: 0, -EBADF or -EAGAIN. */
int gm_leased_release(struct gm_attachment *attachment, uint32_t serial, uint64_t *version);

/** gm_leased_is_mapped() - if it is, gm_attach_export() works until it is released. */
bool gm_leased_is_mapped(struct gm_attachment *attachment);

/* These two need the tree's lock, and never wait. */

/** gm_holder_lease() - the core's lease of a holder, or NULL if it is of another kind. */
struct gm_lease *gm_holder_lease(const struct gm_holder *holder);

/**
 * gm_leased_revoke() - take a deleted file from its lessees. Each loses its holder as soon as it is
 * not mapped, so the caller must keep @node open, or must not use it again.
 */
void gm_leased_revoke(struct gm_fs *fs, struct gm_node *node);

/** gm_leased_expel() - likewise under the tree's lock: gm_lease_expel() for each of its lessees. */
void gm_leased_expel(struct gm_fs *fs, const struct gm_node *node);

#endif
