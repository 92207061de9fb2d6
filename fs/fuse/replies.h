/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Saved replies, which make a request take effect once even if the daemon dies before it answers.
 *
 * A handler that must not run twice saves its reply under the same hold of the tree's lock as it
 * makes its change, so both are committed together. The next daemon sends every saved reply before
 * it asks for the unanswered requests again. The kernel never reuses a request's number, and so
 * ignores the replies that it has had already.
 *
 * Without a journal, or outside a FUSE worker, nothing is saved.
 */
#ifndef GM_FS_FUSE_REPLIES_H
#define GM_FS_FUSE_REPLIES_H

#include "fs/tree/node.h"

struct fuse_entry_param;
struct fuse_file_info;

/** gm_replies_enter() - this worker is about to handle a raw @request. */
void gm_replies_enter(const void *request);

/** gm_replies_leave() - this worker is about to end. */
void gm_replies_leave(struct gm_journal *journal);

/** gm_replies_from_chardev() - whether this worker's request came through the character device. */
bool gm_replies_from_chardev(void);

/* These need the tree's lock. A later call replaces what an earlier one has saved. */

/** gm_save_reply() - 0 and @size bytes, or a negative errno and none. */
void gm_save_reply(struct gm_tree *tree, int err, const void *data, size_t size);

/** gm_save_listing() - the reply to a READDIRPLUS. */
void gm_save_listing(struct gm_tree *tree, const void *data, size_t size);

/** gm_save_entry() - the reply that describes a node, or an open file, or both. */
void gm_save_entry(struct gm_tree *tree, const struct fuse_entry_param *entry,
		   const struct fuse_file_info *info);

void gm_save_ioctl(struct gm_tree *tree, int result, const void *data, size_t size);

/** struct gm_poll - how to wake those who poll a file. @handle is the kernel's, or 0. */
struct gm_poll {
	uint64_t handle;
	bool chardev;
};

/** gm_replies_poll() - that of the POLL request which this worker has. */
struct gm_poll gm_replies_poll(void);

/** struct gm_channels - the descriptors of the mount and of the character device, or -1. */
struct gm_channels {
	int mount, chardev;
};

void gm_poll_wake(struct gm_poll poll, struct gm_channels channels);

/** struct gm_saved_replies - what a predecessor has saved. */
struct gm_saved_replies {
	struct gm_record *records;
	size_t count;
};

/** gm_replies_load() - Return: 0, or -ENOMEM, which it logs. */
int gm_replies_load(struct gm_journal *journal, struct gm_saved_replies *saved);

/** gm_replies_send() - send and drop them. Return: whether the kernel took any that has nodes. */
bool gm_replies_send(struct gm_journal *journal, struct gm_saved_replies *saved,
		     struct gm_channels channels);

/** gm_kernel_knows() - whether it has the node in its cache, or may have. */
bool gm_kernel_knows(int mount, const struct gm_node *node);

#endif
