/* SPDX-License-Identifier: Apache-2.0 */
/* The fixed part of the tree, and the generated files in sys/. No function needs a lock. */
#ifndef GM_FS_SYS_SYS_H
#define GM_FS_SYS_SYS_H

#include <stdio.h>

#include "fs/daemon/events.h"
#include "fs/tree/file.h"

#define GM_MAX_STORE 4096

/**
 * struct gm_sys_file - a kind of file in sys/; populate.c lists them all.
 * @per_device: there is one in each sys/devN, and @file->node->device tells which
 * @show: write the whole text. It is called for each read at offset 0, and later reads continue
 *	in that snapshot, so that a reader sees consistent figures.
 * @estimate: if that text may be long and slow to make, about how many bytes it will be
 * @store: take the text of one write, less its newline; NULL if the file is read-only
 * @max_store: the longest such text with its NUL, if not GM_MAX_FIELD; at most GM_MAX_STORE
 * @next: in place of @show, for a file too long for a snapshot: write one more line, or return
 *false
 * @rewind: make @next begin again; without it, the file ignores offsets
 * @has_events: it can be polled, and reads end on a newline where possible
 */
struct gm_sys_file {
	const char *name;
	bool per_device;
	void (*show)(struct gm_fs *fs, const struct gm_file *file, FILE *out);
	size_t (*estimate)(struct gm_fs *fs, const struct gm_file *file);
	int (*store)(struct gm_op *op, struct gm_fs *fs, const struct gm_file *file,
		     const char *text);
	size_t max_store;
	bool (*next)(struct gm_fs *fs, const struct gm_file *file, FILE *out);
	void (*rewind)(struct gm_fs *fs, const struct gm_file *file);
	bool has_events;
};

/** struct gm_sys_handle - an open file in sys/. @text: its @size bytes from offset @base on. */
struct gm_sys_handle {
	struct gm_event_reader reader;
	struct gm_mutex lock; /* guards the rest */
	char *text;
	size_t size;
	unsigned int pages; /* of GM_QUOTA_SNAPSHOTS */
	uint64_t base, position; /* @position is where the last read ended */
	uint64_t last_handle; /* the last that sys/devN/allocations listed */
	struct gm_poll poll;
	gm_slot slot;
	struct gm_place *parts; /* of @text, in the journal */
	size_t part_count;
	bool text_is_new; /* to the journal */
};

extern const struct gm_sys_file gm_sys_info, gm_sys_stats, gm_sys_limit;
extern const struct gm_sys_file gm_sys_allocations, gm_sys_events, gm_sys_ctl;
extern const struct gm_sys_file gm_sys_memory, gm_sys_map, gm_sys_metrics;
extern const struct gm_sys_file gm_sys_options, gm_sys_users, gm_sys_daemon;

/** gm_sys_survives() - what would outlive a crash of the daemon: all, swapped or nothing. */
const char *gm_sys_survives(const struct gm_fs *fs);

/**
 * gm_sys_populate() - make each devN, and sys/ with all that is in it, or find them in a restored
 * tree. With @only_find it leaves out the files that an earlier release lacked.
 */
int gm_sys_populate(struct gm_fs *fs, bool only_find);

/** gm_sys_open() - set @file->sys. Return: 0, -EACCES if it is read-only, -ENFILE or -ENOMEM. */
int gm_sys_open(struct gm_fs *fs, struct gm_file *file);
void gm_sys_close(struct gm_fs *fs, struct gm_file *file);

/** gm_sys_save() - record where the reader is. It needs the tree's lock, and the handle's too. */
void gm_sys_save(struct gm_fs *fs, const struct gm_file *file);

/** gm_sys_restore() - put the restored files' readers back. It fails as gm_records_each(). */
int gm_sys_restore(struct gm_fs *fs);

/** gm_sys_read() - Return: the bytes put in @data, -EDQUOT or -ENOMEM. */
ssize_t gm_sys_read(struct gm_fs *fs, struct gm_file *file, uint64_t offset, char *data,
		    size_t size);

/** gm_sys_poll() - as gm_events_poll(), for a file that has events. */
bool gm_sys_poll(struct gm_fs *fs, struct gm_file *file, struct fuse_pollhandle *waiter);

/** gm_sys_write() - Return: @size, or an error. */
ssize_t gm_sys_write(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, const char *data,
		     size_t size);

#endif
