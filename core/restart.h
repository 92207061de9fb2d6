/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A core that outlives its process.
 *
 * With gm_config.lasting, the core keeps its state in a journal, and has another process keep a
 * descriptor for each extent and each mapping of staging. gm_core_new() then restores whatever the
 * journal holds, and the caller goes on in this order:
 *
 *   1. gm_alloc_claim() for each allocation that it knows, and gm_alloc_restore_hold() for holds
 *   2. gm_journal_start(), once the predecessor has gone for good
 *   3. gm_core_resume(), also for an empty journal
 *
 * Until then nothing moves, nothing is freed, and neither the journal nor the keeper is touched.
 * Calls that take no struct gm_op are allowed meanwhile, and what they change is recorded in
 * step 3.
 *
 * The core restores sizes, contents, handles, generations, versions, owners' uids, pins and who
 * pays for them, the deleted, finalized and discarded marks, the devices' and the users' limits,
 * and reserves. Holds and references are the caller's to restore, and the rest comes from
 * gm_config. Writes that had returned and may have been lost count as a failed upload, so a cursor
 * whose gm_cursor.errors is restored gets its -EIO as usual, even after further restarts.
 */
#ifndef GM_CORE_RESTART_H
#define GM_CORE_RESTART_H

#include "common/journal.h"
#include "core/core.h"

/** struct gm_kept - a descriptor that outlived a daemon. The core's keys are 1 to UINT32_MAX. */
struct gm_kept {
	uint64_t key;
	int fd;
};

/**
 * struct gm_lasting - what outlives the process. gm_core_new() copies it.
 * @keep: have a duplicate of @fd kept under @key, which is not in use. After 0 it must survive the
 *	caller's death. Otherwise it returns a negative errno, such as -EMFILE.
 * @drop: close that duplicate, and return once it is closed: only then is its memory free. Any
 *	thread calls these two, with no core lock held.
 * @kept: what was kept for earlier cores. The core takes over the descriptors, even if it fails.
 * @memory_dies: exported device memory ends with its exporter, so only staging is kept
 * @lossless: fail with -EIO, rather than lose data that cannot be imported. Set it while the
 *	predecessor can still go on.
 * @why: out, if gm_core_new() fails over the journal's contents: what is wrong with them
 */
struct gm_lasting {
	struct gm_journal *journal;
	int (*keep)(void *context, uint64_t key, int fd);
	void (*drop)(void *context, uint64_t key);
	void *context;
	const struct gm_kept *kept;
	size_t kept_count;
	bool memory_dies, lossless;
	const char *why;
};

/** gm_core_had_gpu() - whether the core of @journal had a device on the GPU of this name. */
bool gm_core_had_gpu(const struct gm_journal *journal, const char *name);

/** gm_alloc_claim() - give a restored allocation its @owner. Return: a reference to it, or NULL. */
struct gm_alloc *gm_alloc_claim(struct gm_core *core, uint64_t handle, void *owner);

enum gm_hold_kind {
	GM_HOLD_FOR_SET, /* of gm_alloc_hold(); ended by gm_alloc_unhold() */
	GM_HOLD_READER, /* of gm_alloc_attach(); ended by gm_alloc_detach() */
	GM_HOLD_WRITER, /* the same, after gm_alloc_add_writer() */
};

/** gm_alloc_restore_hold() - add a granted hold again, with its reference. Return: its extents. */
uint32_t gm_alloc_restore_hold(struct gm_alloc *alloc, enum gm_hold_kind kind);

/** gm_alloc_restore_charge() - gm_alloc_charge_hold(), whatever the limit. Return: 0 or -ENOMEM. */
int gm_alloc_restore_charge(struct gm_alloc *alloc, uid_t uid);

/** gm_core_claim_reserves() - give the reserves made with this gm_room.owner_id their @owner. */
void gm_core_claim_reserves(struct gm_core *core, uint64_t owner_id, const void *owner);

/** struct gm_restored - what gm_core_new() found. @lost_bytes, of @lost_files, read as -EIO. */
struct gm_restored {
	uint64_t files, lost_files, lost_bytes;
};

void gm_core_restored(struct gm_core *core, struct gm_restored *restored);

/**
 * gm_core_resume() - begin to work, or go on after gm_core_pause(). Restored allocations that have
 * no reference are freed, and so are reserves with an owner_id that nobody claimed.
 */
void gm_core_resume(struct gm_core *core);

/**
 * gm_core_pause() - get ready for a successor: finish the uploads and stop the background work.
 * With @memory_dies it also recalls every lease and swaps everything out. Requests that would
 * write, resize, swap in or attach sleep until gm_core_resume(). The process may then be stopped or
 * killed, and nothing is lost.
 *
 * Return: 0; or, and it is not paused, -EIO if an upload keeps failing on a GPU that is not lost,
 * or with @memory_dies -EBUSY while anything is firmly attached, -ENOSPC if staging is too small,
 * or -ETIMEDOUT if a lease is overdue.
 */
int gm_core_pause(struct gm_op *op, struct gm_core *core);

#endif
