// SPDX-License-Identifier: Apache-2.0
#include "tests/fuzz/daemon.h"

#include <sys/mman.h>

#include "cuda/emu/control.h"
#include "fs/tree/reaper.h"

#define MAX_NODES 16

static struct gm_fs fs;
static struct gm_emu_control *emulator;
static struct gm_node *nodes[MAX_NODES];
static unsigned int node_count;
static uint64_t fixed_entries, fixed_text;
static uint8_t pattern[DAEMON_LIMIT + 256];

static void stop(void)
{
	REQUIRE(gm_fs_stop(&fs));
}

static void watch_emulator(void)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", memfd_create("control", MFD_CLOEXEC));
	emulator = gm_emu_control_open(path);
	REQUIRE(emulator && !setenv("GPUMEM_EMU_CONTROL", path, true));
}

struct gm_fs *daemon_fs(void)
{
	static const char *const argv[] = { "gpumemfs", "/not-mounted",
					    "-odriver=emu,emu_strict,emu_devices=2,emu_memory=4M",
					    "-osize=1M,headroom=0,swap=2M" };
	static struct gm_options options;

	if (fs.core)
		return &fs;
	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = (uint8_t)(i * 2654435761u >> 13);
	watch_emulator();
	REQUIRE(!setenv("GPUMEM_EMU_GRANULARITY", "65536", true));
	REQUIRE(!gm_options_parse(&options, COUNT(argv), argv));
	REQUIRE(!gm_fs_start(&fs, &options, options.mountpoint, NULL));
	fixed_entries = fs.tree.entries;
	fixed_text = fs.tree.text_bytes;
	/* As when root mounts, whoever we are. */
	for (unsigned int i = 0; i < DAEMON_DEVICES; i++)
		fs.devices[i].dir->permissions = 01777;
	atexit(stop);
	return &fs;
}

struct gm_node *daemon_create(unsigned int device, const char *name, mode_t mode)
{
	const struct gm_node_spec spec = { mode, .uid = DAEMON_OWNER };
	struct gm_node *dir = daemon_fs()->devices[device].dir;

	REQUIRE(node_count < MAX_NODES);
	REQUIRE(!gm_node_create(&(struct gm_op){ 0 }, &fs.tree, dir, name, &spec,
				&nodes[node_count]));
	return nodes[node_count++];
}

struct gm_file *daemon_open(struct gm_node *node, uid_t uid, int flags)
{
	const struct gm_caller caller = { uid, .thread = getpid() };
	struct gm_file *file;

	REQUIRE(!gm_fs_open(&fs, node, &caller, flags, &file));
	return file;
}

/* Files of different sizes differ from the first byte on. */
static const uint8_t *contents(size_t size)
{
	return pattern + size % 251;
}

struct gm_file *daemon_file(unsigned int device, const char *name, size_t size)
{
	struct gm_node *node = daemon_create(device, name, S_IFREG | 0644);
	struct gm_file *file = daemon_open(node, DAEMON_OWNER, O_RDWR);

	REQUIRE(!size || gm_file_write(&(struct gm_op){ 0 }, &fs, file, 0,
				       (const char *)contents(size), size, NULL) == (ssize_t)size);
	return file;
}

void daemon_check_bytes(struct gm_file *file, const void *bytes, size_t size)
{
	struct gm_view view;

	REQUIRE(gm_file_read(&(struct gm_op){ 0 }, &fs, file, 0, GM_IO_MAX, &view) ==
		(ssize_t)size);
	for (int i = 0; i < view.count; i++) {
		REQUIRE(!memcmp(view.iov[i].iov_base, bytes, view.iov[i].iov_len));
		bytes = (const char *)bytes + view.iov[i].iov_len;
	}
	gm_view_release(&view);
}

void daemon_check_file(struct gm_file *file, size_t size)
{
	daemon_check_bytes(file, contents(size), size);
}

struct gm_alloc_stat daemon_stat(const struct gm_node *node)
{
	struct gm_alloc_stat stat;

	gm_alloc_stat(node->alloc, &stat);
	return stat;
}

static void audit(void)
{
	const char *problem = gm_core_audit(fs.core);

	if (problem)
		fuzz_fail("core/audit.c", 0, problem);
	REQUIRE(!emulator->violations);
}

/* NOLINTNEXTLINE(misc-no-recursion): temporaries lie one folder down */
static void empty(struct gm_node *dir)
{
	struct gm_entry *entry;

	while ((entry = gm_dir_seek(dir, UINT64_MAX))) {
		if (S_ISDIR(entry->node->type))
			empty(entry->node);
		REQUIRE(!gm_dir_unlink(&fs.tree, entry));
	}
}

static void remove_everything(void)
{
	while (!LIST_EMPTY(&fs.files))
		gm_fs_close(&fs, LIST_FIRST(&fs.files));
	gm_tickets_clear(&fs.tickets);
	gm_reaper_flush(fs.reaper);
	gm_tree_lock(&fs.tree);
	for (; node_count; node_count--) {
		gm_node_close(&fs.tree, nodes[node_count - 1]);
		gm_node_put(&fs.tree, nodes[node_count - 1], 1);
	}
	for (unsigned int i = 0; i < DAEMON_DEVICES; i++)
		empty(fs.devices[i].dir);
	REQUIRE(fs.tree.entries == fixed_entries && fs.tree.text_bytes == fixed_text);
	REQUIRE(RB_EMPTY(&fs.tree.holders));
	gm_tree_unlock(&fs.tree);
}

void daemon_reset(void)
{
	audit();
	remove_everything();
	for (unsigned int i = 0; i < DAEMON_DEVICES; i++) {
		gm_device_end_reserves(fs.devices[i].core, NULL);
		gm_device_set_limit(&(struct gm_op){ 0 }, fs.devices[i].core, DAEMON_LIMIT);
		/* The next input then finds no spare memory, whatever this one did. */
		REQUIRE(!gm_device_compact(&(struct gm_op){ 0 }, fs.devices[i].core));
	}
	audit();
	for (unsigned int i = 0; i < DAEMON_DEVICES; i++) {
		struct gm_stats stats;

		gm_device_stats(fs.devices[i].core, &stats);
		REQUIRE(!stats.files && !stats.used_bytes && !stats.staging_bytes);
		REQUIRE(!stats.pinned_bytes && !stats.waiters && !stats.lost);
	}
	REQUIRE(!fs.quotas.accounts);
}
