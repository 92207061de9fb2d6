/* SPDX-License-Identifier: Apache-2.0 */
/* The program's addresses: heap.c, and the freeing of them in free.c. */
#ifndef GM_PRELOAD_HEAP_H
#define GM_PRELOAD_HEAP_H

#include <bsd/sys/tree.h>

#include "preload/preload.h"

#pragma GCC visibility push(hidden)

/* Reasons for firm holds. */
#define GM_MULTICAST "bound to a multicast object or an endpoint"
#define GM_RDMA "registered for RDMA"

enum gm_range_kind {
	GM_RANGE_BLOCK, /* an allocation */
	GM_RANGE_FREEING, /* freed by the program, but the GPU may still use it */
	GM_RANGE_FREE,
	GM_RANGE_VIEW, /* from cuMemMap() */
	GM_RANGE_IMPORT, /* from cuIpcOpenMemHandle() */
};

/**
 * struct gm_range - some addresses in a file.
 * @asked: the size that the program knows
 * @serial: different for each allocation
 * @heap: NULL for a view or an import
 * @shared: its file is for small allocations
 * @owner: for a view, the struct behind its handle
 * @context: the one that an import was opened in, or that @event is of
 * @opens: of an import
 * @event: recorded on @stream when it was freed in stream order
 */
struct gm_range {
	CUdeviceptr address;
	uint64_t size, asked, serial;
	enum gm_range_kind kind;
	int ordinal;
	struct gm_file *file;
	struct gm_heap *heap;
	bool shared;
	void *owner;
	CUcontext context;
	unsigned int opens;
	CUevent event;
	CUstream stream;
	RB_ENTRY(gm_range) by_address, by_size;
	TAILQ_ENTRY(gm_range) link; /* in a list of free.c, or among its heap's empty files */
};

TAILQ_HEAD(gm_ranges, gm_range);

/**
 * struct gm_heap - the memory of one @context's cuMemAlloc() calls, or of one @pool. Never freed.
 * @threshold: empty files are kept while @reserved is no more than this
 * @most: the pool's own limit on @reserved, or 0
 */
struct gm_heap {
	CUcontext context;
	CUmemoryPool pool;
	int ordinal;
	_Atomic uint64_t peers;
	uint64_t used, reserved, used_peak, reserved_peak, threshold, most;
	struct gm_ranges empty;
	struct gm_heap *next;
};

/* heap.c */

/** gm_range_from() - locked: the range that holds @address, or else the next one, or NULL. */
struct gm_range *gm_range_from(CUdeviceptr address);

/** gm_range_at() - locked: the range that holds @address, or NULL. */
struct gm_range *gm_range_at(CUdeviceptr address);

/** gm_range_find() - copy the range that holds @address. Return: whether there is one. */
bool gm_range_find(CUdeviceptr address, struct gm_range *copy);

/** gm_range_first() - copy the first range that overlaps these addresses, if there is one. */
bool gm_range_first(CUdeviceptr address, uint64_t size, struct gm_range *copy);

/** gm_range_add() - locked: list a view or an import. */
void gm_range_add(struct gm_range *range);

/** gm_range_release() - give up a range that the GPU has finished with, and perhaps its file. */
void gm_range_release(struct gm_range *range);

/** gm_range_hold() - gm_file_hold() for each file at these addresses. */
CUresult gm_range_hold(CUdeviceptr address, uint64_t size, const char *reason);

/** gm_heap_get() - the heap of a @context or a @pool, which is made if need be; or NULL. */
struct gm_heap *gm_heap_get(CUcontext context, CUmemoryPool pool, int ordinal);

/** gm_heap_of_pool() - the heap of @pool, if it has been made. */
struct gm_heap *gm_heap_of_pool(CUmemoryPool pool);

/** gm_heap_alloc() - place an allocation. It fails as gm_file_new() does. */
int gm_heap_alloc(struct gm_heap *heap, uint64_t size, const char *allocator, CUdeviceptr *address);

/** gm_heap_reuse() - locked: make a range that is being freed an allocation of @size, if it suits.
 */
bool gm_heap_reuse(struct gm_range *range, uint64_t size);

/** gm_heap_retire() - locked: note that the program has freed a block or an import. */
void gm_heap_retire(struct gm_range *range);

/** gm_heap_trim() - free empty files until @heap has at most @keep bytes. */
void gm_heap_trim(struct gm_heap *heap, uint64_t keep);

/** gm_heap_trim_all() - trim each heap to its threshold, or @wholly. */
void gm_heap_trim_all(bool wholly);

/* free.c */

/** struct gm_frees - how many threads are @running a free, and how many frees are @done. Locked. */
extern struct gm_frees {
	unsigned int running;
	_Atomic uint64_t done;
} gm_frees;

/** struct gm_retry - an allocation's tries. @done is gm_frees.done from before the latest. */
struct gm_retry {
	uint64_t done, until_ns;
	unsigned int count;
};

/** gm_free_end() - locked: take this thread out of gm_frees.running. */
void gm_free_end(void);

/** gm_free_now() - wait for the GPU and free the range of @kind at @address, or do so later. */
CUresult gm_free_now(CUdeviceptr address, enum gm_range_kind kind);

/** gm_free_in_order() - free the block at @address once @stream, of @context, has reached here. */
CUresult gm_free_in_order(CUdeviceptr address, CUstream stream, CUcontext context);

/** gm_free_reuse() - take a block of @heap that is being freed on @stream. Return: it, or 0. */
CUdeviceptr gm_free_reuse(const struct gm_heap *heap, uint64_t size, CUstream stream);

/** gm_free_collect() - finish the frees in stream order that are due, or @all. */
void gm_free_collect(bool all);

/**
 * gm_free_flush() - if @err is a lack of room, give up all memory that the program no longer has.
 *
 * Return: whether to try again, since some has gone.
 */
bool gm_free_flush(int err, struct gm_retry *retry);

/** gm_free_postponed() - do the frees that were put off, unless waiting is still barred. */
void gm_free_postponed(void);

/** gm_free_context() - free all that goes with @context, which has no work left. */
void gm_free_context(CUcontext context);

/* alloc.c */

/**
 * gm_alloc() - gm_heap_alloc(), after gm_free_flush() if need be.
 *
 * Return: false if the driver should allocate instead. Otherwise @code is the program's result.
 */
bool gm_alloc(struct gm_heap *heap, uint64_t size, const char *allocator, CUdeviceptr *address,
	      CUresult *code);

/* virtual.c */

/** gm_virtual_handle_types() - what cuMemCreate() was asked for, for the memory of a @view. */
CUmemAllocationHandleType gm_virtual_handle_types(const struct gm_range *view);

#pragma GCC visibility pop

#endif
