// SPDX-License-Identifier: Apache-2.0
/*
 * What each address is, and placing allocations in files. A large allocation has a file to itself,
 * which a pool may reuse for one of about the same size. Small ones share files, by best fit.
 */
#include <stdlib.h>

#include "preload/heap.h"

/* What cuMemAlloc() gives in practice, and what textures need. */
#define ALIGNMENT 512
#define SHARED_FILE (UINT64_C(2) << 20)
#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

/* Ranges never overlap, so looking up one byte finds the range that holds it. */
static int compare_addresses(const struct gm_range *a, const struct gm_range *b)
{
	if (a->address < b->address)
		return b->address - a->address >= a->size ? -1 : 0;
	return a->address - b->address >= b->size;
}

static int compare_sizes(const struct gm_range *a, const struct gm_range *b)
{
	return ORDER((uintptr_t)a->heap, (uintptr_t)b->heap) ?:
		       ORDER(a->shared, b->shared)	     ?:
		       ORDER(a->size, b->size)		     ?:
							       ORDER(a->address, b->address);
}

static RB_HEAD(addresses, gm_range) ranges;
static RB_HEAD(sizes, gm_range) holes;
static struct gm_heap *heaps;
static uint64_t last_serial;

/* NOLINTBEGIN */
RB_GENERATE_INTERNAL(addresses, gm_range, by_address, compare_addresses,
		     __attribute__((unused)) static)
RB_GENERATE_INTERNAL(sizes, gm_range, by_size, compare_sizes, __attribute__((unused)) static)
/* NOLINTEND */

struct gm_range *gm_range_from(CUdeviceptr address)
{
	struct gm_range key = { .address = address, .size = 1 };

	return gm_run.forked ? NULL : RB_NFIND(addresses, &ranges, &key);
}

struct gm_range *gm_range_at(CUdeviceptr address)
{
	struct gm_range *range = gm_range_from(address);

	return range && range->address <= address ? range : NULL;
}

bool gm_range_first(CUdeviceptr address, uint64_t size, struct gm_range *copy)
{
	const struct gm_range *range;
	bool found;

	gm_real();
	gm_lock();
	range = gm_range_from(address);
	found = range && size && (range->address <= address || range->address - address < size);
	if (found)
		*copy = *range;
	gm_unlock();
	return found;
}

bool gm_range_find(CUdeviceptr address, struct gm_range *copy)
{
	return gm_range_first(address, 1, copy);
}

void gm_range_add(struct gm_range *range)
{
	range->serial = ++last_serial;
	RB_INSERT(addresses, &ranges, range);
}

CUresult gm_range_hold(CUdeviceptr address, uint64_t size, const char *reason)
{
	const CUdeviceptr end = address + MIN(size, UINT64_MAX - address);
	CUresult code = CUDA_SUCCESS;
	struct gm_range range;

	for (; !code && address < end && gm_range_first(address, end - address, &range);
	     address = range.address + range.size)
		if (range.kind != GM_RANGE_FREE)
			code = gm_file_hold(range.file, reason);
	return code;
}

static struct gm_heap *find_heap(CUcontext context, CUmemoryPool pool, int ordinal)
{
	struct gm_heap *heap = heaps;

	while (heap && (heap->context != context || heap->pool != pool ||
			(!pool && heap->ordinal != ordinal)))
		heap = heap->next;
	return heap;
}

struct gm_heap *gm_heap_of_pool(CUmemoryPool pool)
{
	struct gm_heap *heap;

	gm_real();
	gm_lock();
	heap = pool && !gm_run.forked ? find_heap(NULL, pool, -1) : NULL;
	gm_unlock();
	return heap;
}

struct gm_heap *gm_heap_get(CUcontext context, CUmemoryPool pool, int ordinal)
{
	struct gm_heap *heap;

	if (!gm_session_mount())
		return NULL;
	gm_lock();
	heap = find_heap(context, pool, ordinal);
	if (!heap) {
		/* That of a destroyed pool serves again, once its last block has gone. */
		heap = find_heap(NULL, NULL, ordinal);
		if (heap && heap->reserved)
			heap = NULL;
		if (!heap && (heap = calloc(1, sizeof(*heap)))) {
			TAILQ_INIT(&heap->empty);
			heap->next = heaps;
			heaps = heap;
		}
		if (heap) {
			heap->context = context;
			heap->pool = pool;
			heap->ordinal = ordinal;
			heap->peers = heap->used_peak = heap->reserved_peak = heap->most = 0;
		}
	}
	gm_unlock();
	return heap;
}

static bool is_whole(const struct gm_range *range)
{
	return range->size == range->file->size;
}

static void add_hole(struct gm_range *range)
{
	range->kind = GM_RANGE_FREE;
	RB_INSERT(sizes, &holes, range);
	if (is_whole(range))
		TAILQ_INSERT_TAIL(&range->heap->empty, range, link);
}

static void remove_hole(struct gm_range *range)
{
	RB_REMOVE(sizes, &holes, range);
	if (is_whole(range))
		TAILQ_REMOVE(&range->heap->empty, range, link);
}

static bool is_small(uint64_t size)
{
	return size < gm_run.min_size && size <= INT64_MAX;
}

static bool suits(const struct gm_range *range, uint64_t size)
{
	return range->shared == is_small(size) && range->size >= size &&
	       range->size - size <= MAX(size / 8, ALIGNMENT - 1);
}

static void hand_out(struct gm_range *range, uint64_t size)
{
	struct gm_heap *heap = range->heap;

	range->kind = GM_RANGE_BLOCK;
	range->asked = size;
	range->serial = ++last_serial;
	heap->used += size;
	heap->used_peak = MAX(heap->used_peak, heap->used);
}

bool gm_heap_reuse(struct gm_range *range, uint64_t size)
{
	if (!suits(range, size))
		return false;
	hand_out(range, size);
	return true;
}

void gm_heap_retire(struct gm_range *range)
{
	range->kind = GM_RANGE_FREEING;
	if (range->heap)
		range->heap->used -= range->asked;
}

/* Locked. If there is no memory to describe the rest, the allocation keeps it. */
static CUdeviceptr carve(struct gm_range *range, uint64_t size)
{
	const uint64_t taken = roundup(size, ALIGNMENT);
	struct gm_range *rest = range->shared && taken < range->size ? malloc(sizeof(*rest)) : NULL;

	if (rest) {
		*rest = *range;
		rest->address += taken;
		rest->size -= taken;
		range->size = taken;
		RB_INSERT(addresses, &ranges, rest);
		add_hole(rest);
	}
	hand_out(range, size);
	return range->address;
}

static CUdeviceptr take_hole(struct gm_heap *heap, uint64_t size)
{
	struct gm_range key = { .heap = heap, .shared = is_small(size), .size = size }, *hole;
	CUdeviceptr address = 0;

	gm_lock();
	hole = RB_NFIND(sizes, &holes, &key);
	if (hole && hole->heap == heap && (key.shared || (heap->pool && suits(hole, size)))) {
		remove_hole(hole);
		address = carve(hole, size);
	}
	gm_unlock();
	return address;
}

int gm_heap_alloc(struct gm_heap *heap, uint64_t size, const char *allocator, CUdeviceptr *address)
{
	const CUdeviceptr found = take_hole(heap, size);
	const bool shared = is_small(size);
	struct gm_range *range;
	struct gm_file *file;
	uint64_t keep;
	bool full;
	int err;

	if (found) {
		*address = found;
		return 0;
	}
	/* Empty files of sizes that never come again would crowd other programs out. */
	gm_lock();
	keep = 2 * heap->used_peak;
	full = heap->most && size > heap->most - MIN(heap->reserved, heap->most);
	gm_unlock();
	if (full)
		return gm_file_fail(-EDQUOT, "a memory pool has reached its maxSize");
	gm_heap_trim(heap, keep);
	err = gm_file_new(heap->ordinal, shared ? roundup(size, SHARED_FILE) : size,
			  shared ? "shared" : allocator, &heap->peers, &file);
	if (err)
		return err;
	range = malloc(sizeof(*range));
	if (!range) {
		gm_file_free(file);
		return gm_file_fail(-ENOMEM, GM_NO_HOST_MEMORY);
	}
	*range = (struct gm_range){
		.address = gpumem_buffer_pointer(file->buffer),
		.size = file->size,
		.ordinal = heap->ordinal,
		.file = file,
		.heap = heap,
		.shared = shared,
	};
	gm_lock();
	RB_INSERT(addresses, &ranges, range);
	heap->reserved += file->granted;
	heap->reserved_peak = MAX(heap->reserved_peak, heap->reserved);
	*address = carve(range, size);
	gm_unlock();
	return 0;
}

static void absorb(struct gm_range *range, struct gm_range *neighbour)
{
	if (!neighbour || neighbour->file != range->file || neighbour->kind != GM_RANGE_FREE)
		return;
	remove_hole(neighbour);
	RB_REMOVE(addresses, &ranges, neighbour);
	range->address = MIN(range->address, neighbour->address);
	range->size += neighbour->size;
	free(neighbour);
}

/* Locked. */
static void free_with_file(struct gm_range *range)
{
	RB_REMOVE(addresses, &ranges, range);
	if (range->heap)
		range->heap->reserved -= range->file->granted;
	gm_frees.running++;
	gm_unlock();
	gm_file_free(range->file);
	free(range);
	gm_lock();
	gm_frees.done++;
	gm_free_end();
}

void gm_range_release(struct gm_range *range)
{
	gm_lock();
	if (range->heap) {
		absorb(range, RB_PREV(addresses, &ranges, range));
		absorb(range, RB_NEXT(addresses, &ranges, range));
	}
	gm_frees.done++;
	if (!range->heap || (is_whole(range) && !range->heap->pool))
		free_with_file(range);
	else
		add_hole(range);
	gm_unlock();
}

void gm_heap_trim(struct gm_heap *heap, uint64_t keep)
{
	gm_lock();
	while (heap->reserved > keep && !TAILQ_EMPTY(&heap->empty)) {
		struct gm_range *range = TAILQ_FIRST(&heap->empty);

		remove_hole(range);
		free_with_file(range);
	}
	gm_unlock();
}

void gm_heap_trim_all(bool wholly)
{
	gm_lock();
	for (struct gm_heap *heap = gm_run.forked ? NULL : heaps; heap; heap = heap->next) {
		const uint64_t keep = wholly ? 0 : heap->threshold;

		gm_unlock();
		gm_heap_trim(heap, keep);
		gm_lock();
	}
	gm_unlock();
}
