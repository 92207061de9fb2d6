// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/fs.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <unistd.h>

#include "fs/daemon/devices.h"
#include "fs/daemon/lasting.h"
#include "fs/daemon/log.h"
#include "fs/daemon/report.h"
#include "fs/daemon/restore.h"
#include "fs/daemon/settings.h"
#include "fs/daemon/swap.h"
#include "fs/sys/sys.h"
#include "fs/tree/file.h"
#include "fs/tree/derived.h"
#include "fs/tree/ender.h"
#include "fs/tree/reaper.h"
#include "fs/fuse/cache.h"

struct gm_cuda_config gm_fs_driver(const struct gm_options *options)
{
	return (struct gm_cuda_config){
		.driver = options->driver,
		.copy_streams = options->copy_streams,
		.sync_copies = options->sync_copies,
		.emu_devices = options->emu_devices,
		.emu_memory = options->emu_memory,
		.emu_strict = options->emu_strict,
		.emu_costs = options->emu_costs,
		.emu_share = true,
	};
}

static int load_driver(struct gm_fs *fs)
{
	const struct gm_options *options = fs->options;
	const struct gm_cuda_config config = gm_fs_driver(options);
	const char *fallback;
	char why[1024];
	int err = gm_cuda_load(&config, &fs->cuda, why, sizeof(why));

	if (err)
		return gm_fail(err, "driver=%s: %s", options->driver, why);
	fallback = gm_cuda_describe(fs->cuda)->fallback;
	if (fallback)
		gm_log(LOG_NOTICE, "using the emulator, which keeps files in host memory: %s",
		       fallback);
	return 0;
}

static void record_event(struct gm_fs *fs, const struct gm_event *event)
{
	static const uint8_t acts[] = {
		[GM_EVENT_RESIZE] = GM_ACT_RESIZE,	   [GM_EVENT_PIN] = GM_ACT_PIN,
		[GM_EVENT_UNPIN] = GM_ACT_UNPIN,	   [GM_EVENT_SWAP_IN] = GM_ACT_SWAP_IN,
		[GM_EVENT_SWAP_OUT] = GM_ACT_SWAP_OUT,	   [GM_EVENT_COMPACT] = GM_ACT_COMPACT,
		[GM_EVENT_NO_ROOM] = GM_ACT_OUT_OF_MEMORY, [GM_EVENT_LOST] = GM_ACT_LOST,
		[GM_EVENT_RECALL] = GM_ACT_RECALL,	   [GM_EVENT_OVERDUE] = GM_ACT_OVERDUE,
	};
	struct gm_event_record record = {
		.handle = event->handle,
		.generation = event->generation,
		.size = event->size,
		.bytes = event->bytes,
		.uid = event->uid,
		.pid = event->pid,
		.device = (uint16_t)event->device,
		.act = acts[event->kind],
	};
	char buffer[PATH_MAX];
	const char *path = "";

	/* The tree records these two itself, while it still knows the path. */
	if (event->kind == GM_EVENT_DISCARD || event->kind == GM_EVENT_FREE)
		return;
	if (event->owner) {
		gm_mutex_lock(&fs->tree.paths);
		path = gm_node_path(event->owner, buffer, sizeof(buffer));
		gm_mutex_unlock(&fs->tree.paths);
	}
	gm_events_push(fs->events, &record, path);
}

/* The core calls this with its lock held. */
static void notify(void *context, const struct gm_event *event)
{
	struct gm_fs *fs = context;

	gm_reporter_note(fs->reporter, event);
	gm_reaper_note(fs->reaper, event);
	record_event(fs, event);
	if (event->kind == GM_EVENT_LOST && fs->supervision.keeper)
		eventfd_write(fs->supervision.lost, 1);
}

static int start_core(struct gm_fs *fs, const char **why)
{
	struct gm_device_config *devices = calloc(fs->device_count, sizeof(*devices));
	const struct gm_config config = {
		.backend = &gm_cuda_backend,
		.devices = devices,
		.device_count = fs->device_count,
		.swap_limit = fs->swap_limit,
		.swap_warm = fs->swap_warm,
		.swap_dir = fs->swap_dir,
		.wait_ms = fs->options->wait_ms,
		.linger_ms = fs->options->linger_ms,
		.admin = fs->uid,
		.notify = notify,
		.context = fs,
	};
	int err;

	if (!devices)
		return -ENOMEM;
	for (unsigned int i = 0; i < fs->device_count; i++)
		devices[i] = fs->devices[i].config;
	err = fs->supervision.journal ? gm_lasting_core_new(fs, config, why) :
					gm_core_new(&config, &fs->core);
	free(devices);
	for (unsigned int i = 0; !err && i < fs->device_count; i++)
		fs->devices[i].core = gm_core_device(fs->core, i);
	return err;
}

static int build_tree(struct gm_fs *fs)
{
	int err;

	gm_journal_start(fs->supervision.journal);
	gm_events_keep(fs->events, fs->supervision.journal);
	err = gm_tree_make_root(&fs->tree, fs->uid, fs->gid) ?: gm_sys_populate(fs, false);
	fs->tree.max_entries = fs->tree.entries + fs->options->nr_inodes;
	return err ?: gm_derived_start(fs) ?: gm_ender_start(fs);
}

static int start_parts(struct gm_fs *fs)
{
	const char *why = NULL;
	int err = gm_reporter_new(fs, &fs->reporter);

	if (!err)
		err = gm_events_new(&fs->events);
	if (!err && fs->restored)
		err = gm_events_restore(fs->events, fs->supervision.journal);
	if (!err)
		err = gm_reaper_new(fs, &fs->reaper);
	if (!err)
		err = start_core(fs, &why);
	if (err && why)
		return gm_fail(err, "cannot take over the journal: %s", why);
	if (!err)
		gm_tree_init(&fs->tree, fs->core, fs->events, &fs->quotas, fs->supervision.journal);
	if (!err && fs->restored)
		return gm_fs_restore(fs);
	if (!err)
		err = build_tree(fs);
	return err ? gm_fail(err, "cannot start: %s", strerror(-err)) : 0;
}

int gm_fs_start(struct gm_fs *fs, const struct gm_options *options, const char *mountpoint,
		const struct gm_supervision *supervision)
{
	int err;

	*fs = (struct gm_fs){
		.options = options,
		.uid = getuid(),
		.gid = getgid(),
		.swap_dir = -1,
		.instance = gm_random(),
		.mountpoint = mountpoint,
		.threads = gm_options_threads(options),
		.ender = GM_TASK_INITIALIZER,
		.refusals.lock = GM_MUTEX_INITIALIZER(GM_RANK_REFUSALS),
		.tickets = { .quotas = &fs->quotas, .lock = GM_MUTEX_INITIALIZER(GM_RANK_TICKETS) },
	};
	if (supervision) {
		fs->supervision = *supervision;
		fs->instance = supervision->instance;
		fs->direct_io = supervision->direct_io;
		fs->door = supervision->door;
	}
	gm_quotas_init(&fs->quotas, options, fs->uid);
	gm_caches_init(&fs->caches, &fs->quotas, fs->supervision.journal);
	fs->tickets.journal = fs->supervision.journal;
	fs->restored = gm_journal_count(fs->supervision.journal, GM_RECORD_TREE);
	fs->quotas.restoring = fs->restored;
	err = gm_settings_restore(fs) ?: load_driver(fs);
	if (!err)
		err = gm_devices_choose(fs);
	if (!err)
		err = gm_swap_configure(fs, mountpoint);
	if (!err)
		err = start_parts(fs);
	if (!err)
		err = gm_settings_start(fs);
	if (err) {
		if (!fs->restored) /* which would delete the files */
			gm_fs_stop(fs);
		return err;
	}
	gm_devices_announce(fs);
	gm_swap_announce(fs);
	return 0;
}

int gm_fs_open(struct gm_fs *fs, struct gm_node *node, const struct gm_caller *caller, int flags,
	       struct gm_file **file)
{
	int err = gm_file_open(fs, node, caller, flags, file);

	if (err || gm_node_is_file(node))
		return err;
	err = gm_sys_open(fs, *file);
	if (err)
		gm_fs_close(fs, *file);
	return err;
}

void gm_fs_close(struct gm_fs *fs, struct gm_file *file)
{
	if (file->sys)
		gm_sys_close(fs, file);
	gm_file_close(fs, file);
}

/* This also undoes a start that got only part of the way. */
bool gm_fs_stop(struct gm_fs *fs)
{
	const char *leak = NULL;

	if (fs->reporter)
		gm_reporter_stop(fs->reporter);
	if (fs->reaper)
		gm_reaper_stop(fs->reaper);
	if (fs->tree.root) {
		gm_task_stop(&fs->tree.watches.remover);
		gm_ender_stop(fs);
	}
	if (fs->events)
		gm_events_stop(fs->events);
	gm_tickets_clear(&fs->tickets);
	while (!LIST_EMPTY(&fs->files)) /* the kernel sends no release once it has lost us */
		gm_fs_close(fs, LIST_FIRST(&fs->files));
	gm_table_destroy(&fs->file_numbers);
	if (fs->tree.root)
		gm_tree_destroy(&fs->tree);
	free(fs->caches.pool.batch.writes);
	if (fs->core)
		leak = gm_core_free(fs->core);
	if (leak)
		gm_log(LOG_ERR, "the audit at exit found a leak: %s", leak);
	free(fs->reporter);
	gm_reaper_free(fs->reaper);
	free(fs->events);
	free(fs->devices);
	gm_cuda_unload(fs->cuda);
	if (fs->swap_dir >= 0)
		close(fs->swap_dir);
	free(fs->changes);
	return !leak;
}

bool gm_fs_serves(const struct gm_fs *fs, uid_t uid)
{
	for (unsigned int i = 0; i < fs->options->fuse_count; i++)
		if (!strcmp(fs->options->fuse[i], "allow_other"))
			return true;
	return gm_fs_is_admin(fs, uid) || (!fs->uid && !fs->options->allow_root);
}

static void add_device(struct gm_op *op, struct gm_device *device, struct statvfs *st)
{
	uint64_t available = gm_device_available(op, device), unused = 0;
	struct gm_stats stats;

	gm_device_stats(device, &stats);
	if (stats.used_bytes < stats.limit_bytes)
		unused = stats.limit_bytes - stats.used_bytes;
	st->f_blocks += stats.limit_bytes / st->f_frsize;
	st->f_bfree += unused / st->f_frsize;
	st->f_bavail += (available < unused ? available : unused) / st->f_frsize;
}

void gm_fs_statvfs(struct gm_op *op, struct gm_fs *fs, unsigned int device, struct statvfs *st)
{
	/* In units of the smallest block, df's figures are exact. */
	*st = (struct statvfs){
		.f_bsize = GM_DATA_ALIGN,
		.f_frsize = GM_DATA_ALIGN,
		.f_files = fs->options->nr_inodes,
		.f_namemax = NAME_MAX,
	};
	for (unsigned int i = 0; i < fs->device_count; i++)
		if (device == i || device == GM_NO_DEVICE)
			add_device(op, fs->devices[i].core, st);

	gm_tree_lock(&fs->tree);
	st->f_ffree = fs->tree.max_entries - MIN(fs->tree.entries, fs->tree.max_entries);
	gm_tree_unlock(&fs->tree);
}
