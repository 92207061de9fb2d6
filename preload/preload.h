/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The library that `gpumem run` preloads. It stands between a program and its CUDA driver. From the
 * bottom up:
 *
 *   session.c  the settings, the driver, the mount and the lock
 *   wait.c     waiting for the GPU without spoiling a graph capture
 *   use.c      the program's one use of all its leases
 *   gate.c     which calls may go on, and the thread that ends the use
 *   stop.c     Ctrl-Z
 *   room.c     what the program can get, and room for the driver's own allocations
 *   file.c     making, holding and freeing files
 *   heap.c     what each address is, and placing allocations in files
 *   free.c     freeing once the GPU has finished
 *
 * The hooks are in alloc.c, capture.c, context.c, foreign.c, generic.c, info.c, pointer.c, pools.c,
 * share.c and virtual.c. lookup.c hands them out, and imports.c finds the calls that go around
 * them.
 *
 * One lock guards all state. It is never held across a driver call or a request to the daemon. A
 * function marked "locked" is called with it held, and may drop it to wait.
 */
#ifndef GM_PRELOAD_PRELOAD_H
#define GM_PRELOAD_PRELOAD_H

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "common/clock.h"
#include "include/gpumem_ioctl.h"
#include "include/gpumem.h"
#include "include/program.h"
#include "preload/driver.h"

#pragma GCC visibility push(hidden)

#define GM_ALL_GPUS UINT64_MAX

/** gm_gpu_bit() - a GPU's bit in a mask. */
static inline uint64_t gm_gpu_bit(int ordinal)
{
	return UINT64_C(1) << (ordinal & 63);
}

/* session.c */

/**
 * struct gm_run - the options of `gpumem run`.
 * @forked: this is the child of a process that had started CUDA, so all calls go to the driver
 */
struct gm_run {
	uint64_t min_size, limit, group;
	int64_t priority;
	bool keep, all, swappable, recall_always, forked;
};

extern struct gm_run gm_run;

/** gm_run_read() - fill in gm_run, the first time. */
void gm_run_read(void);

/** gm_session_open() - the mount, or NULL after printing a warning. It does not start CUDA. */
struct gpumem *gm_session_open(void);

/** gm_session_mount() - the same, and ready to map files. Call it only after cuInit(). */
struct gpumem *gm_session_mount(void);

void gm_warn_once(atomic_flag *said, const char *cause, const char *effect);

void gm_lock(void);
void gm_unlock(void);
void gm_wake(void);

/** gm_sleep() - locked: wait for gm_wake(), or a monotonic time. Return: false after that time. */
bool gm_sleep(uint64_t until_ns);

#define GM_NEVER UINT64_MAX
/* How long an allocation waits for another thread, which may in turn be waiting for it. */
#define GM_OTHER_THREAD_WAIT_NS (5 * GM_NS_PER_SECOND)

/** gm_background_start() - start a thread that calls the driver, and lasts until the exit. */
int gm_background_start(void *(*run)(void *unused));

/** gm_background_begin() - locked: it is about to call the driver. During exit, never returns. */
void gm_background_begin(void);
void gm_background_end(void);

/* wait.c */

#define GM_WAIT_BARRED CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

/**
 * gm_wait() - wait for the work queued in every context of some @gpus.
 *
 * Return: GM_WAIT_BARRED if it may not wait now, or the driver's result.
 */
CUresult gm_wait(uint64_t gpus);

/** gm_wait_is_done() - whether no work is left after gm_wait() gave @code. */
bool gm_wait_is_done(CUresult code);

/** gm_wait_bar() - locked: begin no wait until gm_wait_unbar(), and see off those under way. */
void gm_wait_bar(uint64_t until_ns);
void gm_wait_unbar(void);
bool gm_wait_is_barred(void);

/** gm_wait_add() - make gm_wait() cover a context that the program has created. */
bool gm_wait_add(CUcontext context, CUdevice device);
bool gm_wait_has(CUcontext context);

/** gm_wait_remove() - the reverse. Call it while waits are barred, and none is under way. */
void gm_wait_remove(CUcontext context);

/** gm_primary_context() - the primary context of a GPU if it is active, or NULL. */
CUcontext gm_primary_context(CUdevice device);

/** gm_context_device() - the GPU of a context that need not be current. */
CUresult gm_context_device(CUcontext context, CUdevice *device);

/* use.c */

/**
 * struct gm_file - a file that the program has, a mapping of a file, or both.
 * @buffer: for memory from cuMemCreate(), a lease that is never used but keeps the file alive
 * @granted: what it counts for; 0 unless the program made the file, and must delete it
 * @peers: NULL, or the mask of further GPUs that have access to it
 * @use: a use of it alone that is part of the program's use, or 0
 * @placed: it is mapped at addresses that the program reserved
 * @address: for memory from cuMemCreate(), the one that its label gives
 */
struct gm_file {
	struct gpumem_buffer *buffer;
	uint64_t handle, generation, size, granted, address;
	const _Atomic uint64_t *peers;
	int use;
	bool firm, placed, explained;
	LIST_ENTRY(gm_file) link;
};

/**
 * struct gm_program - the program's memory as a whole.
 * @files: changing the list, or what is a lease, needs both the lock and gm_change_begin()
 * @in_use: all leases are mapped, and stay so until gm_use_end()
 * @held: the use will never end
 * @changing: some thread is between gm_change_begin() and gm_change_end()
 * @captures: the graph captures under way
 */
struct gm_program {
	LIST_HEAD(, gm_file) files;
	bool in_use, held, changing;
	unsigned int captures;
};

extern struct gm_program gm_program;

#define gm_for_each_file(file) LIST_FOREACH(file, &gm_program.files, link)

/** gm_file_is_lease() - whether @file is part of the program's use. */
static inline bool gm_file_is_lease(const struct gm_file *file)
{
	return !file->firm && (file->peers || file->placed);
}

/** gm_change_begin() - locked: wait for the sole right to change the files, or to wait for room. */
void gm_change_begin(void);
void gm_change_end(void);

/** gm_change_seize() - locked: gm_change_begin(), before any other, or false at @until_ns. */
bool gm_change_seize(void (*interrupt)(pthread_t changer), uint64_t until_ns);

/**
 * gm_use_begin() - locked and changing: have all leases mapped and in use.
 * @fresh: NULL, or one more that is not listed yet
 */
int gm_use_begin(struct gm_file *fresh, int timeout_ms);

/** gm_use_end() - locked: end the use. No call may be under way, and no work queued. */
void gm_use_end(void);

/** gm_use_recall() - locked: have all leases unmapped. Return: whether any is still mapped. */
bool gm_use_recall(void);

/* gate.c */

/** gm_gate_enter() - keep all memory mapped until gm_gate_leave(), and the work queued by then. */
CUresult gm_gate_enter(void);
void gm_gate_leave(void);

/** gm_gate_update() - locked: take note that gm_program.in_use or .held has changed. */
void gm_gate_update(void);

/** gm_gate_start() - start the thread that ends the use, before the first lease is made. */
int gm_gate_start(void);

/** gm_gate_begin_capture() - gm_gate_enter(), and count a capture. */
CUresult gm_gate_begin_capture(void);
void gm_gate_end_capture(void);

/* Call the driver's function through the gate. */
#define GM_REAL_GATED(name, ...)                               \
	({                                                     \
		CUresult gated = (gm_real(), gm_gate_enter()); \
		if (!gated) {                                  \
			gated = GM_REAL(name, __VA_ARGS__);    \
			gm_gate_leave();                       \
		}                                              \
		gated;                                         \
	})

/* stop.c */

/** gm_stop_watch() - handle SIGTSTP from now on, unless the program does. */
void gm_stop_watch(void);

/* room.c */

/**
 * struct gm_budget - a device, as this program may use it. All in bytes.
 * @free: the most that one allocation could get, once other files have been swapped out
 * @capacity: what the program could have if the device held nothing else
 * @own: what this process has
 * @allowed: what --limit leaves, or UINT64_MAX
 */
struct gm_budget {
	uint64_t free, capacity, own, allowed, granule;
};

/** gm_budget_read() - for a device. It does not start CUDA. */
int gm_budget_read(unsigned int device, struct gm_budget *budget);

/** gm_budget_of_gpu() - the same for the device on a GPU. Return: that device, or an error. */
int gm_budget_of_gpu(int ordinal, struct gm_budget *budget);

/** gm_room_announce() - tell the daemon the options, and learn what is @used. */
int gm_room_announce(unsigned int device, uint64_t *used);

/**
 * gm_room_make() - have the daemon give memory back to the driver, which has just refused some.
 * @size: what was asked for, or 0 if that is not known
 * @tries: how many times this has been called for the request
 *
 * Return: whether to ask the driver again.
 */
bool gm_room_make(int ordinal, uint64_t size, unsigned int tries);

/* Evaluate @call, which takes the driver's memory, until it succeeds or no room can be made. */
#define GM_WITH_ROOM(ordinal, size, call)                     \
	({                                                    \
		unsigned int tries = 0;                       \
		CUresult outcome;                             \
		do                                            \
			outcome = (call);                     \
		while (outcome == CUDA_ERROR_OUT_OF_MEMORY && \
		       gm_room_make(ordinal, size, tries++)); \
		outcome;                                      \
	})

/** gm_current_gpu() - the ordinal of the current context's GPU, or -1. */
int gm_current_gpu(void);

/* file.c */

#define GM_NO_HOST_MEMORY "the process is out of memory"

/** gm_file_fail() - note the cause of a failure for gm_file_refuses(). Return: @err. */
__attribute__((format(printf, 2, 3))) int gm_file_fail(int err, const char *format, ...);

/**
 * gm_file_new() - make a file, and map it at addresses of its own.
 * @allocator: for user.gpumem.allocator
 * @peers: as in struct gm_file; NULL to leave it unmapped, as cuMemCreate() does
 */
int gm_file_new(int ordinal, uint64_t size, const char *allocator, const _Atomic uint64_t *peers,
		struct gm_file **file);

/**
 * gm_file_map() - map a file that exists.
 * @fd: the file, or -1 for @handle
 * @address: where, or 0 for addresses of its own
 * @foreign: it is another process's, so it is held firmly
 */
int gm_file_map(uint64_t handle, int fd, CUdeviceptr address, bool foreign, struct gm_file **file);

/** gm_file_relabel() - show memory from cuMemCreate() as mapped at @address, or no longer. */
void gm_file_relabel(struct gm_file *file, CUdeviceptr address, bool mapped);

/** gm_file_free() - unmap it and delete it, as far as it is ours. The GPU has finished with it. */
void gm_file_free(struct gm_file *file);

/** gm_file_hold() - keep @file mapped from now on. A failure is explained on standard error. */
CUresult gm_file_hold(struct gm_file *file, const char *reason);

/** gm_file_hold_all() - the same for all files, now and later, if the program is swappable. */
CUresult gm_file_hold_all(const char *reason);

/** gm_file_grant() - add a GPU to the mask @peers, and to the files that have that mask. */
CUresult gm_file_grant(_Atomic uint64_t *peers, int ordinal);

/**
 * gm_file_refuses() - explain the @err of an allocation on standard error, once for each kind.
 *
 * Return: true if the program must be told out of memory, false if the driver may allocate instead.
 */
bool gm_file_refuses(int err);

/** gm_file_report() - the same for a call that fails in any case. Return: the program's result. */
CUresult gm_file_report(int err, const char *effect);

/* imports.c */

/** gm_imports_check() - hold all memory if a loaded object links to a function that has no class.
 */
void gm_imports_check(void);

/* The first check has been made, which is when a swappable program first allocates. */
extern atomic_bool gm_has_memory;

/* capture.c */

/** gm_capture_begun() - follow gm_gate_begin_capture() with the driver's @code, and return it. */
CUresult gm_capture_begun(CUresult code, CUstream stream);

/** gm_capture_is_own() - locked: whether a capture that this thread began is under way. */
bool gm_capture_is_own(void);

/** gm_capture_doom() - before destroying @context. gm_capture_settle() then ends its captures. */
void gm_capture_doom(CUcontext context);
void gm_capture_settle(bool destroyed);

/* generic.c */

/** gm_generic_wrap() - a hook for a @function that has no class, or NULL if none is left. */
void *gm_generic_wrap(void *function, const char *name, bool firm);

/* lookup.c */

void *gm_real_dlsym(void *library, const char *name);

/** gm_lookup_is_unclassed() - whether @name looks like the driver's, and classes.h lacks it. */
bool gm_lookup_is_unclassed(const char *name);

/** gm_lookup_beside() - the function @name of the library that has @function, or NULL. */
void *gm_lookup_beside(const void *function, const char *name);

/** gm_lookup_foreign() - the function of NVML, NCCL or libibverbs that a hook stands in for. */
void *gm_lookup_foreign(const char *name, const void *caller);

#pragma GCC visibility pop

#endif
