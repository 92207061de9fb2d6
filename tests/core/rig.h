/* SPDX-License-Identifier: Apache-2.0 */
/* A core on the real back end over the strict emulator, and files that know their own bytes. */
#ifndef GM_TESTS_CORE_RIG_H
#define GM_TESTS_CORE_RIG_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core/core.h"
#include "cuda/emu/control.h"
#include "cuda/gpus.h"
#include "tests/core/keeper.h"
#include "tests/harness.h"

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define OP (&(struct gm_op){ 0 })

/**
 * struct rig_config - zeros mean one GPU of 1 GiB with the driver's usual 2 MiB granule.
 * @any_driver: use the real driver if th_on_gpu(); the emulator's counters then stay at zero
 * @keeper: restore the core from it, and keep it there. Follow rig_start() with rig_resume().
 */
struct rig_config {
	uint64_t limit, swap, headroom, wait_ms, recall_ms, swap_warm, linger_ms;
	const struct gm_backend *backend; /* to wrap the real one */
	uint64_t granule, context_memory;
	unsigned int devices;
	bool sync_copies, no_peers, no_nvml, swap_dir, any_driver;
	bool split; /* the devices share one GPU */
	struct keeper *keeper;
	bool memory_dies, lossless;
};

struct rig {
	struct rig_config config;
	struct gm_lasting lasting;
	struct gm_cuda *cuda;
	struct gm_core *core;
	struct gm_device *device; /* the first */
	struct gm_emu_control *emu;
	int swap_dir;
	_Atomic uint64_t events[GM_EVENT_LOST + 1];
};

void rig_start(struct rig *rig, struct rig_config config);

/** rig_new_core() - make a core from rig->config, in place of one that has gone. */
int rig_new_core(struct rig *rig);
void rig_resume(struct rig *rig);

/** rig_abandon() - end the core, and leave its journal and its memory to the keeper. */
void rig_abandon(struct rig *rig);

/** rig_stop() - free the core, and check that nothing leaked and no driver rule was broken. */
void rig_stop(struct rig *rig);

struct gm_stats rig_stats(struct rig *rig);

/** rig_host_bound() - the most that staging may map between exchanges, as the manual has it. */
static inline uint64_t rig_host_bound(uint64_t swap, uint64_t granule)
{
	return swap + swap / 10 + 16 * granule;
}

#define ASSERT_AUDIT(rig)                                          \
	do {                                                       \
		const char *problem = gm_core_audit((rig)->core);  \
		ASSERT_NULL(problem) TH_LOG("audit: %s", problem); \
	} while (0)

/* For idle work, which is done in its own time. */
#define ASSERT_SOON(condition)                                                           \
	do {                                                                             \
		for (unsigned int i_ = 1000 * th_time_scale(); i_ && !(condition); i_--) \
			usleep(10000);                                                   \
		ASSERT_TRUE(condition);                                                  \
	} while (0)

/** struct file - an allocation, and the plain memory that it must always equal. */
struct file {
	struct gm_alloc *alloc;
	struct gm_cursor cursor;
	char *bytes;
	uint64_t size;
	uint64_t seed;
};

/** file_new() - a file of @size random bytes, written in pieces of GM_IO_MAX. */
struct file *file_new(struct gm_device *device, uint64_t size);
void file_free(struct file *file);

/* These change the reference by as much as the core acknowledged, and return what it did. */
ssize_t file_write(struct file *file, uint64_t offset, size_t size);
int file_fill(struct file *file, uint64_t size);
int file_resize(struct file *file, uint64_t size);
ssize_t file_copy(struct file *target, uint64_t to, struct file *source, uint64_t from,
		  size_t size);

/** file_attach() - attach it as the daemon does. Return: its extents, or the error. */
int file_attach(struct file *file, uint64_t generation, bool writable);

/** file_compare() - read a range. Return: 0 or the error. Wrong bytes end the case. */
int file_compare(struct file *file, uint64_t offset, uint64_t size, size_t step);

#define ASSERT_INTACT(file) ASSERT_EQ(0, file_compare(file, 0, UINT64_MAX / 2, GM_IO_MAX))

struct gm_alloc_stat file_stat(const struct file *file);

/** struct job - a request on a thread of its own: to grow @set[0] to @size, or else to hold @set.
 */
struct job {
	struct gm_op op;
	struct gm_alloc *set[2];
	uint64_t size;
	pthread_t thread;
	int result;
	atomic_bool done;
};

void job_start(struct job *job);

/** job_join() - Return: its result. */
int job_join(struct job *job);

#endif
