// SPDX-License-Identifier: Apache-2.0
/* What the daemon, or its supervisor if it has one, holds once every file has gone. */
#include <glob.h>
#include <inttypes.h>
#include <limits.h>

#include "tests/soak/soak.h"

/* What glibc keeps: threads' caches, free parts of the arenas, and stacks of ended threads. */
#define HEAP_SLACK MIB(2)
#define EVENT_RING MIB(1)
#define WORKER_BUFFER MIB(2)

static bool is_empty(const struct gm_emu_control *emu)
{
	bool empty = !emu->handles && !emu->mappings && !emu->reservations;

	for (unsigned int i = 0; i < DEVICES; i++)
		empty &= !emu->devices[i].bytes && !emu->devices[i].contexts;
	return empty;
}

/* Buffers and staging are the mappings that a fork would leave out. */
static void measure_memory(pid_t daemon, struct footprint *footprint)
{
	FILE *smaps = fopen(th_format("/proc/%d/smaps", daemon), "re");
	uint64_t anonymous = 0, size = 0;
	char line[512];

	ASSERT_TRUE(smaps);
	while (fgets(line, sizeof(line), smaps)) {
		if (!strncmp(line, "Size:", strlen("Size:")))
			size = KIB(strtoull(line + strlen("Size:"), NULL, 10));
		else if (!strncmp(line, "Anonymous:", strlen("Anonymous:")))
			anonymous = KIB(strtoull(line + strlen("Anonymous:"), NULL, 10));
		else if (!strncmp(line, "VmFlags:", strlen("VmFlags:")) && strstr(line, " dc "))
			footprint->buffers += size;
		else if (!strncmp(line, "VmFlags:", strlen("VmFlags:")))
			footprint->heap += anonymous;
	}
	fclose(smaps);
}

static struct footprint measure(const struct mount *mount)
{
	struct footprint footprint = {
		.descriptors = dir_count(th_format("/proc/%d/fd", mount->pid)),
		.threads = mount_daemon_status(mount, "Threads:"),
		.free_names = file_statvfs(".").f_ffree,
	};

	measure_memory(mount->pid, &footprint);
	return footprint;
}

/* With no file left, check that the daemon lets go of all, and measure. */
static struct footprint at_rest(struct mount *mount)
{
	static const char *const keys[] = { "files",	     "device_bytes",   "requested_bytes",
					    "staging_bytes", "pinned_bytes",   "deleted_bytes",
					    "waiters",	     "reserved_bytes", "regions" };

	for (unsigned int i = 0; i < DEVICES; i++)
		for (size_t k = 0; k < ARRAY_SIZE(keys); k++)
			ASSERT_TRUE(EVENTUALLY(!mount_stat(i, keys[k])))
	TH_LOG("dev%u has %s %" PRIu64, i, keys[k], mount_stat(i, keys[k]));
	ASSERT_TRUE(world->supervised || EVENTUALLY(is_empty(mount->emu)))
	TH_LOG("the driver has %" PRIu64 " handles, %" PRIu64 " mappings, %" PRIu64 " reservations",
	       (uint64_t)mount->emu->handles, (uint64_t)mount->emu->mappings,
	       (uint64_t)mount->emu->reservations);
	ASSERT_TRUE(EVENTUALLY(measure(mount).buffers <= (uint64_t)WORKERS * WORKER_BUFFER))
	footprint_print("still", measure(mount));
	return measure(mount);
}

struct footprint footprint_at_start(struct mount *mount)
{
	const char *names[] = { th_format("dev0/%0250d", 0), th_format("dev0/%0250d", 1) };
	const int renames = EVENT_RING / 250;

	/* The ring is there from the start, but counts as memory only once it has been written. */
	ASSERT_EQ(0, file_make(names[0], 0, 1));
	for (int i = 0; i < renames; i++)
		ASSERT_OK(rename(names[i % 2], names[1 - i % 2]));
	ASSERT_OK(unlink(names[renames % 2]));
	ASSERT_TRUE(EVENTUALLY(file_statvfs(".").f_ffree == file_statvfs(".").f_files));
	return at_rest(mount);
}

void footprint_print(const char *when, struct footprint footprint)
{
	printf("# daemon, %-14s heap %" PRIu64 " KiB, buffers %" PRIu64 " KiB, %" PRIu64
	       " descriptors, %" PRIu64 " threads, %" PRIu64 " free names\n",
	       when, footprint.heap >> 10, footprint.buffers >> 10, footprint.descriptors,
	       footprint.threads, footprint.free_names);
}

static void print_descriptors(pid_t daemon)
{
	glob_t found;

	ASSERT_EQ(0, glob(th_format("/proc/%d/fd/*", daemon), 0, NULL, &found));
	for (size_t i = 0; i < found.gl_pathc; i++) {
		char target[PATH_MAX] = "";

		if (readlink(found.gl_pathv[i], target, sizeof(target) - 1) > 0)
			printf("# %s is %s\n", found.gl_pathv[i], target);
	}
	globfree(&found);
}

void footprint_expect(struct mount *mount, struct footprint before)
{
	at_rest(mount);
	EXPECT_TRUE(EVENTUALLY(measure(mount).descriptors == before.descriptors))
	print_descriptors(mount->pid);
	EXPECT_TRUE(EVENTUALLY(measure(mount).free_names == before.free_names));
	/* Sanitizers keep what is freed, and look for leaks themselves. */
	EXPECT_TRUE(*SANITIZER || EVENTUALLY(measure(mount).heap <= before.heap + HEAP_SLACK));
	footprint_print("at the end:", measure(mount));
}
