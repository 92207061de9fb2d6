/* SPDX-License-Identifier: Apache-2.0 */
/* One mounted file system: its driver, core, devices and namespace. */
#ifndef GM_FS_DAEMON_FS_H
#define GM_FS_DAEMON_FS_H

#include <errno.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <sys/statvfs.h>
#include <sys/un.h>
#include <unistd.h>

#include "cuda/gpus.h"
#include "fs/attach/ticket.h"
#include "fs/daemon/options.h"
#include "fs/fuse/caches.h"
#include "fs/fuse/door.h"
#include "fs/fuse/replies.h"
#include "fs/tree/dir.h"

#define GM_RETRY_SLOTS 256
#define GM_REFUSALS 256

/** struct gm_caller - who has made a request. */
struct gm_caller {
	uid_t uid;
	gid_t gid;
	pid_t thread;
};

/** struct gm_refusals - the latest requests that were refused, in a ring. See refusal.c. */
struct gm_refusals {
	struct gm_mutex lock;
	unsigned int next;
	struct gm_refused {
		struct gm_caller caller;
		bool whole_process; /* the caller's thread is not known, only its process */
		int err; /* 0 once it has been explained */
		uint64_t time_ns;
		struct gm_refusal figures;
		enum gm_quota quota; /* or GM_QUOTAS */
		bool no_descriptors;
	} ring[GM_REFUSALS];
};

/** struct gm_fs_device - one devN. */
struct gm_fs_device {
	struct gm_device_config config;
	const struct gm_gpu_info *gpu;
	struct gm_device *core;
	struct gm_node *dir;
	bool is_virtual; /* made by split= */
};

/**
 * struct gm_supervision - what a supervised daemon starts with. Without supervision it is all zero.
 * @journal: open, and not yet started
 * @restarts: how many daemons have served this mount before
 * @memory_dies: the trial found that exported device memory ends with its exporter
 */
struct gm_supervision {
	struct gm_keeper *keeper;
	struct gm_journal *journal;
	uint64_t instance, restarts;
	bool memory_dies;
	bool planned; /* the predecessor is only paused, and goes on if this daemon fails */
	bool direct_io; /* what the first daemon agreed with the kernel */
	bool foreign_pids; /* the kernel numbers callers in the PID namespace of another */
	char *live_changes; /* of this restart, as for sys/options; or NULL */
	char private_socket[sizeof(((struct sockaddr_un *)0)->sun_path)];
	struct gm_door door; /* a successor has the mount's from the start */
	int lost; /* an eventfd, written when a GPU is lost */
};

/** struct gm_fs - once requests are served, only the members from @tree on change. */
struct gm_fs {
	const struct gm_options *options; /* as mounted; gm_settings_get() has the changes since */
	struct gm_supervision supervision;
	uid_t uid; /* of the mounting user */
	gid_t gid;
	struct gm_cuda *cuda;
	struct gm_core *core;
	struct gm_fs_device *devices;
	unsigned int device_count, threads;
	uint64_t swap_limit, swap_warm; /* as mounted */
	int swap_dir;
	struct gm_reporter *reporter;
	struct gm_events *events;
	struct gm_reaper *reaper;
	uint64_t instance; /* random, so that clients notice a new mount */
	const char *mountpoint, *chardev; /* @chardev may be NULL */
	char socket[sizeof(((struct sockaddr_un *)0)->sun_path)];
	struct gm_node *ctl;
	struct fuse_session *session;
	struct gm_door door;
	dev_t mount_device; /* tells our mount from a later one at the same path */
	bool direct_io; /* the kernel can map files that bypass its cache */

	struct gm_tree tree;
	struct gm_quotas quotas;
	struct gm_tickets tickets;
	struct gm_caches caches;
	struct gm_refusals refusals;
	struct gm_options settings;
	struct gm_changes *changes; /* to the options, for the journal */
	struct gm_saved_replies saved_replies;
	bool restored; /* from the journal of a predecessor */
	struct gm_mutex settings_lock, changing_lock; /* see settings.c */
	LIST_HEAD(, gm_file) files; /* the open ones, under the tree's lock */
	struct gm_table file_numbers; /* likewise */
	struct gm_peer *peers; /* by pid, likewise */
	struct gm_ending *endings; /* likewise */
	struct gm_task ender;
	atomic_uint retrying[GM_RETRY_SLOTS]; /* threads that got ESTALE; see gm_reply_status() */
};

/**
 * gm_fs_start() - load the driver, choose the devices and build the tree. It logs what it chose,
 * or why it failed.
 * @mountpoint: resolved; nothing is mounted there yet, unless this daemon succeeds another
 * @supervision: or NULL
 */
int gm_fs_start(struct gm_fs *fs, const struct gm_options *options, const char *mountpoint,
		const struct gm_supervision *supervision);

/** gm_fs_driver() - the driver that @options ask for. */
struct gm_cuda_config gm_fs_driver(const struct gm_options *options);

/** gm_fs_stop() - free everything, once no request runs. Return: false after logging a leak. */
bool gm_fs_stop(struct gm_fs *fs);

/** gm_fs_open() - open a user's file or one in sys/. It fails as gm_file_open() or gm_sys_open().
 */
int gm_fs_open(struct gm_fs *fs, struct gm_node *node, const struct gm_caller *caller, int flags,
	       struct gm_file **file);
void gm_fs_close(struct gm_fs *fs, struct gm_file *file);

/** gm_fs_statvfs() - describe one device, or all together for GM_NO_DEVICE. */
void gm_fs_statvfs(struct gm_op *op, struct gm_fs *fs, unsigned int device, struct statvfs *st);

/** gm_fs_serves() - whether the kernel lets this user into the mount. */
bool gm_fs_serves(const struct gm_fs *fs, uid_t uid);

/* getrandom() cannot fail for 8 bytes on any supported kernel. */
static inline uint64_t gm_random(void)
{
	uint64_t bits = 0;

	TEMP_FAILURE_RETRY(getrandom(&bits, sizeof(bits), 0));
	return bits;
}

static inline bool gm_fs_is_admin(const struct gm_fs *fs, uid_t uid)
{
	return uid == 0 || uid == fs->uid;
}

/** gm_fs_owns() - whether @uid has an owner's rights over @node. It needs the tree's lock. */
static inline bool gm_fs_owns(const struct gm_fs *fs, uid_t uid, const struct gm_node *node)
{
	gm_assert_held(&fs->tree.lock);
	return uid == node->uid || gm_fs_is_admin(fs, uid);
}

#endif
