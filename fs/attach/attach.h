/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Attachments: a client's right to map a file, and its hold on it while it does.
 *
 * These calls have the kernel write back and drop its cached pages, and so wait for FUSE's workers:
 * never make them from one, nor with the tree's lock.
 */
#ifndef GM_FS_ATTACH_ATTACH_H
#define GM_FS_ATTACH_ATTACH_H

#include "fs/daemon/fs.h"
#include "fs/tree/holder.h"
#include "include/protocol.h"

/**
 * struct gm_attachment - @holder and @extents are valid while it is acquired.
 * @leased: NULL unless it is a lease; it changes under the tree's lock. See lease.h.
 */
struct gm_attachment {
	struct gm_right right;
	pid_t pid;
	uid_t uid; /* whom it counts for against user_hold= */
	struct gm_holder holder;
	uint32_t extents;
	struct gm_attachment_record saved; /* under the tree's lock */
	gm_slot slot;
	struct gm_leased *leased;
};

/**
 * gm_attach_acquire() - attach them all, each as its item says, or none.
 * @op: has a wait of its own
 * @checked: called once the items have been found true, if a version is then to change
 * @failed: set to the index of the one at fault, if any one is
 */
int gm_attach_acquire(struct gm_op *op, struct gm_fs *fs, struct gm_attachment *const *set,
		      const struct gm_wire_wish *items, uint32_t count,
		      void (*checked)(struct gm_op *op), uint32_t *failed);

/** gm_attach_export() - describe the file in @reply, with up to @count descriptors in @fds. */
int gm_attach_export(const struct gm_attachment *attachment, uint32_t first, uint32_t count,
		     struct gm_wire_reply *reply, int *fds);

/** gm_attach_save() - set and clear flags of its record, and write it. It needs the tree's lock. */
void gm_attach_save(struct gm_fs *fs, struct gm_attachment *attachment, uint32_t set,
		    uint32_t clear);

/** gm_attach_restore() - acquire it as it was before a restart. Return: 0, -ESTALE or -ENOMEM. */
int gm_attach_restore(struct gm_fs *fs, struct gm_attachment *attachment);

/**
 * gm_attach_finish() - for one that a predecessor was releasing: show what its GPU wrote.
 *
 * Return: the version of the contents, or 0 if the file has gone.
 */
uint64_t gm_attach_finish(struct gm_fs *fs, const struct gm_attachment *attachment);

/** gm_attach_release() - Return: the version of the contents that it leaves. */
uint64_t gm_attach_release(struct gm_fs *fs, struct gm_attachment *attachment);

/* Steps that leases take too */

/** gm_attach_find() - add its holder. Return: 0, or -ESTALE if the file is gone. */
int gm_attach_find(struct gm_fs *fs, struct gm_attachment *attachment);
void gm_attach_lose(struct gm_fs *fs, struct gm_attachment *attachment);

/** gm_attach_announce() - change the file's times and mode, and record the event. */
void gm_attach_announce(struct gm_fs *fs, const struct gm_attachment *attachment, enum gm_act act);

/** gm_attach_describe() - fill in what @reply says about the file, but not its extents or span. */
void gm_attach_describe(const struct gm_attachment *attachment, struct gm_wire_reply *reply);

#endif
