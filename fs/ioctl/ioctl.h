/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The ioctls of include/gpumem_ioctl.h. One table serves sys/ctl, the character device and ordinary
 * files: it checks what the calls have in common, and a handler does the rest.
 */
#ifndef GM_FS_IOCTL_IOCTL_H
#define GM_FS_IOCTL_IOCTL_H

#include "fs/tree/file.h"
#include "include/gpumem_ioctl.h"

#define GM_IOCTL_MAX _IOC_SIZEMASK

/**
 * struct gm_ioctl_call - one ioctl.
 * @caller: its uid is that of whoever opened the descriptor
 * @file: NULL for a directory
 * @client: NULL unless it is a control descriptor
 * @node: the file that the call is about, kept open; the table finds it
 * @arg: the call's struct of @size bytes, in and out
 */
struct gm_ioctl_call {
	struct gm_op *op;
	struct gm_fs *fs;
	struct gm_caller caller;
	const struct gm_file *file;
	struct gm_client *client;
	struct gm_node *node;
	size_t size;
	union {
		void *arg;
		struct gpumem_ioc_info *info;
		struct gpumem_ioc_explain *explain;
		struct gpumem_ioc_device *device;
		struct gpumem_ioc_scope *scope;
		struct gpumem_ioc_room *room;
		struct gpumem_ioc_stat *stat;
		struct gpumem_ioc_file *request;
		struct gpumem_ioc_ticket *ticket;
		struct gpumem_ioc_alloc *alloc;
		struct gpumem_ioc_directory *directory;
		struct gpumem_ioc_set *set;
		struct gpumem_ioc_unset *unset;
		struct gpumem_ioc_program *program;
		struct gpumem_ioc_label *label;
		struct gpumem_ioc_pause *pause;
	};
};

/** gm_ioctl() - Return: 0 or a negative errno. Either way @call->arg goes back to the caller. */
int gm_ioctl(struct gm_ioctl_call *call, unsigned int command);

/** gm_ioctl_done() - under the tree's lock: save the reply of a call that must not run twice. */
static inline void gm_ioctl_done(const struct gm_ioctl_call *call, int err)
{
	gm_save_ioctl(&call->fs->tree, err, call->arg, call->size);
}

/**
 * gm_ioctl_find() - under the tree's lock: the caller's file with this handle and generation.
 *
 * Return: 0, -ENOENT, -EACCES or -ESTALE.
 */
int gm_ioctl_find(const struct gm_ioctl_call *call, uint64_t handle, uint64_t generation,
		  struct gm_node **node);

/** struct gm_client - what a control descriptor owns. */
struct gm_client {
	const struct gm_file *file;
	struct gm_mutex lock; /* guards the rest */
	gm_slot slot; /* 0 while it has nothing to record */
	struct gm_set *sets; /* by number */
	uint64_t last_set;
	struct gm_peer *remover; /* who has used DELETE_KILLS; under the tree's lock */
	struct gm_program_record program; /* likewise; its @file is 0 until it has used PROGRAM */
	gm_slot program_slot;
	bool keep;
	atomic_bool has_reserves; /* it has used MAKE_ROOM; this needs no lock */
	struct gm_node *roots[]; /* by device; see fs/tree/temp.h */
};

struct gm_client *gm_client_new(const struct gm_fs *fs, const struct gm_file *file);

/** gm_clients_restore() - give control descriptors what they owned. It fails as gm_records_each().
 */
int gm_clients_restore(struct gm_fs *fs);

/** gm_client_find() - while restoring: the control descriptor that has this number, or NULL. */
static inline struct gm_client *gm_client_find(const struct gm_fs *fs, uint32_t number)
{
	const struct gm_file *file = gm_file_get(fs, number);

	return file ? file->client : NULL;
}

/** gm_sets_restore() - the working sets' part of gm_clients_restore(). */
int gm_sets_restore(struct gm_fs *fs);

/** gm_client_prepare() - under its lock, before it changes: reserve its slot. Return: 0 or -ENOSPC.
 */
static inline int gm_client_prepare(struct gm_fs *fs, struct gm_client *client)
{
	size_t size = sizeof(struct gm_client_record) + fs->device_count * sizeof(uint64_t);

	return client->slot ? 0 : gm_journal_reserve(fs->supervision.journal, size, &client->slot);
}

/** gm_client_save() - after it has changed. It needs its lock and the tree's. */
void gm_client_save(struct gm_fs *fs, const struct gm_client *client);

/** gm_client_stop_killing() - take back its GPUMEM_IOC_DELETE_KILLS, if any. */
void gm_client_stop_killing(struct gm_fs *fs, struct gm_client *client);

/** gm_client_free() - end its working sets and delete its temporaries. */
void gm_client_free(struct gm_fs *fs, struct gm_client *client);

void gm_client_end_sets(struct gm_fs *fs, struct gm_client *client);

/** gm_programs_restore() - the part of gm_clients_restore() for GPUMEM_IOC_PROGRAM. */
int gm_programs_restore(struct gm_fs *fs);

/**
 * gm_program_charge() - if the descriptor is a program's, label its new file @node, which is in
 * @root, and count it as @bytes against the limit. Return: 0, -EDQUOT, -ENOSPC or -ENOMEM.
 */
int gm_program_charge(const struct gm_ioctl_call *call, const struct gm_node *root,
		      struct gm_node *node, uint64_t bytes);

/** gm_program_refund() - under the tree's lock: the program has freed @call->node. */
void gm_program_refund(const struct gm_ioctl_call *call);

/** gm_program_is_paused() - whether the process whose directory is @root is paused. */
bool gm_program_is_paused(struct gm_fs *fs, const struct gm_node *root);

/* The handlers, in mount.c, file.c, temp.c, set.c, program.c and pause.c */
typedef int gm_handler(struct gm_ioctl_call *call);
gm_handler gm_ioctl_explain;
gm_handler gm_ioctl_info, gm_ioctl_device, gm_ioctl_evict_device, gm_ioctl_compact,
	gm_ioctl_make_room, gm_ioctl_end_holds, gm_ioctl_delete_kills;
gm_handler gm_ioctl_stat, gm_ioctl_pin, gm_ioctl_unpin, gm_ioctl_prefetch, gm_ioctl_evict,
	gm_ioctl_set_start, gm_ioctl_share, gm_ioctl_ticket;
gm_handler gm_ioctl_alloc, gm_ioctl_release, gm_ioctl_release_all, gm_ioctl_directory,
	gm_ioctl_finalize, gm_ioctl_is_finalized, gm_ioctl_sweep;
gm_handler gm_ioctl_pin_set, gm_ioctl_unpin_set;
gm_handler gm_ioctl_program, gm_ioctl_label;
gm_handler gm_ioctl_pause, gm_ioctl_resume;

#endif
