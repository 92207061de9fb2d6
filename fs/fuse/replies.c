// SPDX-License-Identifier: Apache-2.0
/* libfuse can answer only a request that it has read itself, so this speaks the wire format. */
#include "fs/fuse/replies.h"

#include <errno.h>
#include <linux/fuse.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>

#include "fs/daemon/log.h"
#include "fs/fuse/compat.h"

/* Spelled out, since the kernel's headers may be older than the kernel. */
#define OPEN_NOFLUSH (1u << 5)
#define OPEN_PARALLEL_DIRECT_WRITES (1u << 6)
#define LEAST_ROOM 176 /* for the reply to a CREATE */

static __thread const struct fuse_in_header *current;
static __thread struct gm_place place;

void gm_replies_enter(const void *request)
{
	current = request;
}

void gm_replies_leave(struct gm_journal *journal)
{
	if (place.slot)
		gm_journal_unset(journal, place.slot);
}

/* Only the character device's requests name no node. */
bool gm_replies_from_chardev(void)
{
	return !current->nodeid;
}

/* Return: where the body goes, or NULL. With the journal full, a crash makes the request run twice.
 */
static void *save(struct gm_tree *tree, int err, uint32_t flags, size_t size)
{
	struct gm_reply_record record = { .error = err };

	gm_assert_held(&tree->lock);
	if (!tree->batch.journal || !current ||
	    gm_batch_fit(&tree->batch, &place, MAX(sizeof(record) + size, LEAST_ROOM)))
		return NULL;
	record.request = current->unique;
	record.flags = flags | (gm_replies_from_chardev() ? GM_REPLY_CHARDEV : 0);
	return gm_batch_put(&tree->batch, place.slot, GM_RECORD_REPLY, &record, sizeof(record),
			    size);
}

void gm_save_reply(struct gm_tree *tree, int err, const void *data, size_t size)
{
	void *body = save(tree, err, 0, size);

	if (body && size)
		memcpy(body, data, size);
}

void gm_save_listing(struct gm_tree *tree, const void *data, size_t size)
{
	void *body = save(tree, 0, GM_REPLY_HAS_NODES, size);

	if (body)
		memcpy(body, data, size);
}

/* Our timeouts are whole seconds. */
static struct fuse_entry_out entry_out(const struct fuse_entry_param *entry)
{
	const struct stat *st = &entry->attr;

	return (struct fuse_entry_out){
		.nodeid = entry->ino,
		.generation = entry->generation,
		.entry_valid = (uint64_t)entry->entry_timeout,
		.attr_valid = (uint64_t)entry->attr_timeout,
		.attr = { .ino = st->st_ino,
			  .size = (uint64_t)st->st_size,
			  .blocks = (uint64_t)st->st_blocks,
			  .atime = (uint64_t)st->st_atim.tv_sec,
			  .mtime = (uint64_t)st->st_mtim.tv_sec,
			  .ctime = (uint64_t)st->st_ctim.tv_sec,
			  .atimensec = (uint32_t)st->st_atim.tv_nsec,
			  .mtimensec = (uint32_t)st->st_mtim.tv_nsec,
			  .ctimensec = (uint32_t)st->st_ctim.tv_nsec,
			  .mode = st->st_mode,
			  .nlink = (uint32_t)st->st_nlink,
			  .uid = st->st_uid,
			  .gid = st->st_gid,
			  .rdev = (uint32_t)st->st_rdev,
			  .blksize = (uint32_t)st->st_blksize },
	};
}

void gm_save_entry(struct gm_tree *tree, const struct fuse_entry_param *entry,
		   const struct fuse_file_info *info)
{
	size_t size = (entry ? sizeof(struct fuse_entry_out) : 0) +
		      (info ? sizeof(struct fuse_open_out) : 0);
	void *body = save(tree, 0, entry ? GM_REPLY_HAS_NODES : 0, size);

	if (body && entry) {
		const struct fuse_entry_out out = entry_out(entry);

		body = mempcpy(body, &out, sizeof(out));
	}
	if (body && info) {
		struct fuse_open_out out = { .fh = info->fh };

		out.open_flags |=
			info->direct_io ? FOPEN_DIRECT_IO | OPEN_PARALLEL_DIRECT_WRITES : 0;
		out.open_flags |= info->noflush ? OPEN_NOFLUSH : 0;
		memcpy(body, &out, sizeof(out));
	}
}

void gm_save_ioctl(struct gm_tree *tree, int result, const void *data, size_t size)
{
	const struct fuse_ioctl_out out = { .result = result };
	void *body = save(tree, 0, 0, sizeof(out) + size);

	if (body)
		memcpy(mempcpy(body, &out, sizeof(out)), data, size);
}

struct gm_poll gm_replies_poll(void)
{
	const struct fuse_poll_in *poll = (const void *)(current + 1);

	return (struct gm_poll){ poll->kh, gm_replies_from_chardev() };
}

/* A notification has no @request, and its code for an @error. Return: 0 or a negative errno. */
static int tell(int device, uint64_t request, int error, const void *body, size_t size)
{
	struct fuse_out_header header = { (uint32_t)(sizeof(header) + size), error, request };
	const struct iovec parts[] = { { &header, sizeof(header) }, { (void *)body, size } };

	return writev(device, parts, 2) < 0 ? -errno : 0;
}

void gm_poll_wake(struct gm_poll poll, struct gm_channels channels)
{
	const struct fuse_notify_poll_wakeup_out out = { poll.handle };

	if (poll.handle)
		tell(poll.chardev ? channels.chardev : channels.mount, 0, FUSE_NOTIFY_POLL, &out,
		     sizeof(out));
}

/* The records stay where they are until they are dropped. */
int gm_replies_load(struct gm_journal *journal, struct gm_saved_replies *saved)
{
	saved->count = gm_journal_count(journal, GM_RECORD_REPLY);
	saved->records = calloc(saved->count + 1, sizeof(*saved->records));
	if (!saved->records)
		return gm_fail(-ENOMEM, "there is no memory to restore the replies");
	for (size_t i = 0; i < saved->count; i++)
		saved->records[i] = gm_journal_read(journal, GM_RECORD_REPLY, i, NULL, 0);
	return 0;
}

bool gm_replies_send(struct gm_journal *journal, struct gm_saved_replies *saved,
		     struct gm_channels channels)
{
	bool gave_nodes = false;

	for (size_t i = 0; i < saved->count; i++) {
		const struct gm_record record = saved->records[i];
		const struct gm_reply_record reply = GM_RECORD_HEAD(gm_reply_record, record);
		int device = reply.flags & GM_REPLY_CHARDEV ? channels.chardev : channels.mount;
		size_t size;
		const void *body = gm_record_tail(record, sizeof(reply), &size);

		if (reply.request && !tell(device, reply.request, reply.error, body, size))
			gave_nodes |= reply.flags & GM_REPLY_HAS_NODES;
		gm_journal_unset(journal, record.slot);
	}
	free(saved->records);
	*saved = (struct gm_saved_replies){ 0 };
	return gave_nodes;
}

/* This only drops the node's attributes, and so never waits for a worker. */
bool gm_kernel_knows(int mount, const struct gm_node *node)
{
	const struct fuse_notify_inval_inode_out out = { .ino = gm_node_id(node), .off = -1 };

	return tell(mount, 0, FUSE_NOTIFY_INVAL_INODE, &out, sizeof(out)) != -ENOENT ||
	       (S_ISDIR(node->type) && node->dir->alias);
}
