/* SPDX-License-Identifier: Apache-2.0 */
/* Open files. Call everything here without the tree's lock. */
#ifndef GM_FS_TREE_FILE_H
#define GM_FS_TREE_FILE_H

#include <fcntl.h>

#include "fs/daemon/fs.h"
#include "fs/tree/holder.h"

/** struct gm_file - one open file description, of a user's file or of one in sys/. */
struct gm_file {
	struct gm_node *node;
	uint32_t number; /* the kernel's handle for it */
	gm_slot slot;
	uint32_t errors_told; /* as in @cursor, for the journal */
	bool released; /* it is being closed by a request that waits for the reply */
	uid_t uid; /* who opened it */
	int flags; /* as given to open() */
	atomic_bool wrote; /* if so, close() must wait for uploads */
	atomic_bool failed; /* a write has had -EIO, and no fsync or close since */
	struct gm_cursor cursor; /* of a user's file */
	struct gm_cache *cache; /* likewise */
	_Atomic uint64_t unfinished; /* the offset at which a split write() may continue */
	struct gm_sys_handle *sys; /* of one in sys/; NULL otherwise */
	struct gm_client *client; /* of sys/ctl */
	struct gm_holder holder;
	LIST_ENTRY(gm_file) link;
};

static inline bool gm_file_is_writable(const struct gm_file *file)
{
	return (file->flags & O_ACCMODE) == O_WRONLY || (file->flags & O_ACCMODE) == O_RDWR;
}

/** gm_file_open() - Return: 0, -ESTALE if the data has gone, -ENFILE past max_open=, -ENOMEM. */
int gm_file_open(struct gm_fs *fs, struct gm_node *node, const struct gm_caller *caller, int flags,
		 struct gm_file **file);
void gm_file_close(struct gm_fs *fs, struct gm_file *file);

/** gm_file_get() - the open file with this number, or NULL. */
static inline struct gm_file *gm_file_get(const struct gm_fs *fs, uint32_t number)
{
	return gm_table_get(&fs->file_numbers, number);
}

/** gm_file_save() - put it in the journal, before the kernel has it. This needs the tree's lock. */
void gm_file_save(struct gm_fs *fs, const struct gm_file *file);

/** gm_file_save_told() - the same, as its user is told of the failed uploads so far. */
void gm_file_save_told(struct gm_fs *fs, struct gm_file *file);

/** gm_file_restore() - open what @record describes, but for @sys. Return: 0 or a negative errno. */
int gm_file_restore(struct gm_fs *fs, struct gm_record record, struct gm_file **file);

/* The rest are for users' files only. They wrap the core's calls, and update the file's times. */

ssize_t gm_file_read(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, uint64_t offset,
		     size_t size, struct gm_view *view);

/** gm_file_write() - a first write that looks like safetensors also aligns the tensors. */
ssize_t gm_file_write(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, uint64_t offset,
		      const char *data, size_t size, struct gm_buffer *buffer);

/**
 * gm_file_write_back() - write pages that were changed through a mapping: all of them, or -EIO.
 *
 * The kernel drops the pages whatever we reply, and @file is any file that is open for writing. So
 * an earlier upload's failure is not reported here, but at that file's next write, fsync or close.
 */
ssize_t gm_file_write_back(struct gm_op *op, struct gm_fs *fs, struct gm_file *file,
			   uint64_t offset, const char *data, size_t size,
			   struct gm_buffer *buffer);

/**
 * gm_file_sync() - wait for the uploads.
 *
 * Return: 0, or -EIO once after a failed upload. That holds even if a write has had the error: the
 * kernel splits writev() and sendfile(), and hides an error in a later part behind a short count.
 */
int gm_file_sync(struct gm_op *op, struct gm_file *file);

/**
 * gm_file_flush() - as gm_file_sync(), for a close, which does not use the error up. The close may
 * be of a copy of the descriptor, as in a child's exec(), where nobody sees the result.
 */
int gm_file_flush(struct gm_op *op, struct gm_file *file);

/** gm_file_allocate() - as fallocate(). There are no holes, so punching one writes zeros. */
int gm_file_allocate(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, int mode,
		     uint64_t offset, uint64_t length);

ssize_t gm_file_copy(struct gm_op *op, struct gm_fs *fs, struct gm_file *target,
		     uint64_t target_offset, struct gm_file *source, uint64_t source_offset,
		     size_t size);

/** gm_file_truncate() - as truncate(): the node need not be open. */
int gm_file_truncate(struct gm_op *op, struct gm_fs *fs, struct gm_node *node, uint64_t size);

#endif
