// SPDX-License-Identifier: Apache-2.0
/*
 * Staging: host memory for swapped data. One piece's part of it is a stage.
 *
 * A stage is cut from warm staging (warm.c) if that has room. Otherwise an extent's stage gets a
 * mapping of its own, and blocks share mappings. swap_limit counts the stages' sizes, and clean
 * copies are dropped to stay within it. A mapping that becomes empty is kept for a moment, since
 * faulting in and registering a new one takes longer than the copy into it.
 */
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/mem/mem.h"

/* What could be staged now, by dropping every clean copy. */
int64_t gm_staging_room(const struct gm_core *core)
{
	return (int64_t)core->config.swap_limit - core->staging_bytes + core->clean_bytes;
}

/* On a copy-on-write filesystem, reserved blocks would not cover a second write to a page. */
static void forbid_copy_on_write(int fd)
{
	int flags;

	if (ioctl(fd, FS_IOC_GETFLAGS, &flags))
		return;
	flags |= FS_NOCOW_FL;
	ioctl(fd, FS_IOC_SETFLAGS, &flags);
}

static int map_file(int directory, struct gm_host *host)
{
	int fd = openat(directory, ".", O_TMPFILE | O_RDWR | O_CLOEXEC | O_EXCL, 0600);
	int err;

	if (fd < 0)
		return -errno;
	forbid_copy_on_write(fd);
	/* With its blocks reserved, a full disk is an error here and not SIGBUS later. */
	err = -posix_fallocate(fd, 0, (off_t)host->size);
	if (!err) {
		host->base = mmap(NULL, host->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
		err = host->base == MAP_FAILED ? -errno : 0;
	}
	close(fd);
	host->file_backed = true;
	return err;
}

/* Private, since shared anonymous memory gets no huge pages by default. */
static int map_memory(struct gm_host *host)
{
	host->base =
		mmap(NULL, host->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (host->base == MAP_FAILED)
		return -errno;
	madvise(host->base, host->size, MADV_HUGEPAGE);
	return 0;
}

static int chunk_map(const struct gm_config *config, struct gm_host *host)
{
	int err = config->swap_dir >= 0 ? map_file(config->swap_dir, host) : map_memory(host);

	if (err == -ENOSPC || err == -EDQUOT || err == -EFBIG)
		return -ENOSPC;
	if (err)
		return err == -ENOMEM ? err : -EIO;
	madvise(host->base, host->size, MADV_DONTFORK);
	madvise(host->base, host->size, MADV_DONTDUMP);
	return 0;
}

int gm_chunk_create_unlocks(struct gm_core *core, size_t size, struct gm_chunk **result)
{
	struct gm_chunk *chunk = calloc(1, sizeof(*chunk));
	int err;

	if (!chunk)
		return -ENOMEM;
	chunk->host.size = size;
	core->mapped_bytes += (int64_t)size;
	gm_unlock(core);
	err = chunk_map(&core->config, &chunk->host);
	gm_lock(core);
	if (err) {
		core->mapped_bytes -= (int64_t)size;
		free(chunk);
		return err;
	}
	*result = chunk;
	return 0;
}

/* Register it in the device's context. Return: 1, 0 if the driver would not, or an error. */
int gm_chunk_prepare(struct gm_op *op, struct gm_device *device, struct gm_chunk *chunk)
{
	int err = gm_device_use(op, device);
	bool registered;

	if (err)
		return err;
	gm_unlock(device->core);
	registered = gm_backend(device->core)->host_prepare(device->gpu, &chunk->host);
	gm_lock(device->core);
	gm_device_unuse(device);
	return registered;
}

void gm_chunk_destroy_unlocks(struct gm_core *core, struct gm_chunk *chunk)
{
	gm_unlock(core);
	gm_backend(core)->host_forget(core->devices[0].gpu, &chunk->host);
	munmap(chunk->host.base, chunk->host.size);
	gm_lock(core);
	core->mapped_bytes -= (int64_t)chunk->host.size;
	free(chunk);
}

static int chunk_new(struct gm_op *op, struct gm_device *device, size_t size,
		     struct gm_chunk **chunk)
{
	int err;

	gm_op_park(op, device->core);
	err = gm_chunk_create_unlocks(device->core, size, chunk);
	if (err)
		return err;
	(*chunk)->device = device;
	(*chunk)->host.in_parts = true;
	err = gm_chunk_prepare(op, device, *chunk);
	if (err < 0)
		gm_chunk_destroy_unlocks(device->core, *chunk);
	return MIN(err, 0);
}

static void chunk_idle(struct gm_chunk *chunk)
{
	chunk->freed_at = gm_now_ms();
	TAILQ_INSERT_TAIL(&chunk->device->idle_chunks, chunk, link);
}

/* A step that unmaps the oldest idle chunk, if it has been idle since @freed_by. */
int gm_chunks_step_unlocks(struct gm_device *device, uint64_t freed_by)
{
	struct gm_chunk *chunk = TAILQ_FIRST(&device->idle_chunks);

	if (!chunk || chunk->freed_at > freed_by)
		return 0;
	TAILQ_REMOVE(&device->idle_chunks, chunk, link);
	gm_chunk_destroy_unlocks(device->core, chunk);
	return 1;
}

/* The unused bytes of warm staging: in all its mappings, or only in the @registered ones. */
uint64_t gm_warm_unused(const struct gm_warm *warm, bool registered)
{
	const struct gm_chunk *chunk;
	uint64_t bytes = 0;

	TAILQ_FOREACH(chunk, &warm->chunks, link)
		if (chunk->registered || !registered)
			bytes += chunk->span.size - chunk->span.used;
	return bytes;
}

/* A step that unmaps the newest empty warm mapping, if @keep bytes would still be unused. */
int gm_warm_release_step_unlocks(struct gm_core *core, uint64_t keep, uint64_t freed_by)
{
	struct gm_warm *warm = &core->warm;
	uint64_t unused = gm_warm_unused(warm, false);
	struct gm_chunk *chunk;

	TAILQ_FOREACH(chunk, &warm->chunks, link)
		if (!chunk->span.used && chunk != warm->registering &&
		    chunk->freed_at <= freed_by && unused - chunk->span.size >= keep)
			break;
	if (!chunk)
		return 0;
	TAILQ_REMOVE(&warm->chunks, chunk, link);
	gm_span_remove(warm->ranges, &chunk->span);
	gm_chunk_destroy_unlocks(core, chunk);
	return 1;
}

static bool unmap_any_idle_unlocks(struct gm_core *core)
{
	for (unsigned int i = 0; i < core->config.device_count; i++)
		if (gm_chunks_step_unlocks(&core->devices[i], UINT64_MAX))
			return true;
	return gm_warm_release_step_unlocks(core, 0, UINT64_MAX);
}

/* Drop a resident piece's clean copy. No tally counts it, so this needs no gm_piece_begin(). */
void gm_piece_drop_clean(struct gm_piece *piece)
{
	gm_stage_free(piece->stage);
	piece->stage = NULL;
}

/* Drop the newest clean copy: its piece is the least likely to be evicted soon. */
static bool drop_one_clean(struct gm_core *core)
{
	struct gm_stage *stage = TAILQ_LAST(&core->clean, gm_stage_list);

	if (stage)
		gm_piece_drop_clean(stage->clean);
	return stage;
}

static int chunk_get(struct gm_op *op, struct gm_device *device, size_t size,
		     struct gm_chunk **chunk)
{
	struct gm_core *core = device->core;

	for (;;) {
		int err;

		TAILQ_FOREACH(*chunk, &device->idle_chunks, link) {
			if ((*chunk)->host.size == size) {
				TAILQ_REMOVE(&device->idle_chunks, *chunk, link);
				return 0;
			}
		}
		if ((uint64_t)core->mapped_bytes + size > core->config.swap_limit &&
		    unmap_any_idle_unlocks(core))
			continue;
		err = chunk_new(op, device, size, chunk);
		/* A full disk is as good a reason to drop clean copies as the limit. */
		if (err != -ENOSPC || !(unmap_any_idle_unlocks(core) || drop_one_clean(core)))
			return err;
	}
}

static void shared_drop_if_empty(struct gm_chunk *chunk)
{
	if (chunk->span.used)
		return;
	gm_span_remove(chunk->device->stage_ranges, &chunk->span);
	chunk_idle(chunk);
}

static int shared_alloc(struct gm_op *op, struct gm_device *device, struct gm_stage *stage)
{
	uint64_t size = MIN(GM_REGION_MAX, device->core->config.swap_limit);
	struct gm_chunk *chunk;
	int err = gm_range_alloc(device->stage_ranges, stage->size, &stage->range);

	if (err != -ENOSPC)
		return err;
	size = gm_round_up(MAX(size, stage->size), device->granule);
	err = chunk_get(op, device, size, &chunk);
	if (err == -ENOSPC && size > device->granule)
		err = chunk_get(op, device, device->granule, &chunk);
	if (err)
		return err;
	err = gm_span_add(device->stage_ranges, &chunk->span, chunk->host.size);
	if (err) {
		chunk_idle(chunk);
		return err;
	}
	err = gm_range_alloc_last(device->stage_ranges, &chunk->span, stage->size, &stage->range);
	shared_drop_if_empty(chunk);
	return err;
}

static void staging_count(struct gm_device *device, int64_t bytes)
{
	gm_assert_locked(device->core);
	device->staging_bytes += bytes;
	device->core->staging_bytes += bytes;
}

/* Return: 0, -ENOSPC if the limit or the disk is reached, -ENOMEM or -EIO. */
int gm_stage_new(struct gm_op *op, struct gm_device *device, uint32_t size,
		 struct gm_stage **result)
{
	struct gm_core *core = device->core;
	struct gm_stage *stage;
	int err;

	if (size > gm_staging_room(core))
		return -ENOSPC;
	stage = calloc(1, sizeof(*stage));
	if (!stage)
		return -ENOMEM;
	stage->device = device;
	stage->size = size;
	stage->refs = 1;
	staging_count(device, size);
	while ((uint64_t)core->staging_bytes > core->config.swap_limit)
		drop_one_clean(core);

	err = gm_range_alloc(core->warm.ranges, size, &stage->range);
	if (err == -ENOSPC && size < device->granule)
		err = shared_alloc(op, device, stage);
	else if (err == -ENOSPC)
		err = chunk_get(op, device, size, &stage->chunk);
	if (err) {
		staging_count(device, -(int64_t)size);
		free(stage);
		return err;
	}
	if (stage->range)
		stage->chunk = (struct gm_chunk *)stage->range->span;
	stage->data = stage->chunk->host.base + (stage->range ? stage->range->offset : 0);
	*result = stage;
	return 0;
}

/*
 * A swapped piece was truncated, under its allocation's gate. Count only the new size against the
 * limit, and move the stage to a smaller mapping if that frees at least half of the memory.
 */
void gm_stage_shrink(struct gm_op *op, struct gm_piece *piece)
{
	struct gm_device *device = piece->alloc->device;
	struct gm_stage *old = piece->stage, *stage;
	uint32_t valid = piece->valid;

	if (old->size <= piece->size)
		return;
	staging_count(device, (int64_t)piece->size - old->size);
	old->size = piece->size;
	if (old->size > (old->range ? old->range->size : old->chunk->host.size) / 2 ||
	    gm_stage_new(op, device, old->size, &stage))
		return;
	gm_unlock(device->core);
	memcpy(stage->data, old->data, valid);
	gm_lock(device->core);
	piece->stage = stage;
	gm_stage_free(old);
}

/* Drop the owner's reference. It stops counting at once, though a reader may keep it a moment. */
void gm_stage_free(struct gm_stage *stage)
{
	if (!stage)
		return;
	gm_stage_set_clean(stage, NULL);
	staging_count(stage->device, -(int64_t)stage->size);
	gm_stage_put(stage);
}

void gm_stage_put(struct gm_stage *stage)
{
	gm_assert_locked(stage->device->core);
	/* A write may be waiting for the last reader. */
	if (stage->refs == 2)
		pthread_cond_broadcast(&stage->device->core->changed);
	if (--stage->refs)
		return;
	if (!stage->chunk->device) {
		stage->chunk->freed_at = gm_now_ms();
		gm_range_free(stage->device->core->warm.ranges, stage->range);
	} else if (stage->range) {
		gm_range_free(stage->device->stage_ranges, stage->range);
		shared_drop_if_empty(stage->chunk);
	} else {
		chunk_idle(stage->chunk);
	}
	free(stage);
}
