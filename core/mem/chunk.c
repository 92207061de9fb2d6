// SPDX-License-Identifier: Apache-2.0
/*
 * Chunks: the host mappings that stages are cut from. Each is anonymous memory, a memfd if it has
 * to outlive the process, or an unlinked file in swap_dir. gm_core.mapped_bytes counts a chunk from
 * before it is mapped until it is unmapped.
 *
 * A chunk that becomes empty is kept for a moment as idle, since faulting in and registering a new
 * one takes longer than the copy into it.
 */
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/huge.h"
#include "core/mem/mem.h"

/* On a copy-on-write filesystem, reserved blocks would not cover a second write to a page. */
static void forbid_copy_on_write(int fd)
{
	int flags;

	if (ioctl(fd, FS_IOC_GETFLAGS, &flags))
		return;
	flags |= FS_NOCOW_FL;
	ioctl(fd, FS_IOC_SETFLAGS, &flags);
}

/* Return a descriptor for @size bytes in @directory, or with -1 in memory; or a negative errno. */
static int make_file(int directory, size_t size)
{
	int fd, err;

	if (directory < 0)
		fd = memfd_create("gpumemfs-staging", MFD_CLOEXEC);
	else
		fd = openat(directory, ".", O_TMPFILE | O_RDWR | O_CLOEXEC | O_EXCL, 0600);
	if (fd < 0)
		return -errno;
	if (directory < 0) {
		err = fchmod(fd, 0600) || ftruncate(fd, (off_t)size) ? -ENOMEM : 0;
	} else {
		forbid_copy_on_write(fd);
		/* With its blocks reserved, a full disk is an error here and not SIGBUS later. */
		err = -posix_fallocate(fd, 0, (off_t)size);
	}
	if (err)
		close(fd);
	return err ?: fd;
}

/* Map @fd, or with -1 private memory, which unlike shared gets huge pages by default. */
static int map_host(int fd, struct gm_host *host)
{
	int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
	size_t size = host->size;

	host->shared = fd >= 0 && !host->file_backed;
	if (host->shared)
		host->base = gm_map_aligned(size, flags, fd);
	else
		host->base = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);
	if (host->base == MAP_FAILED)
		return -errno;
	if (!host->file_backed)
		madvise(host->base, size, MADV_HUGEPAGE);
	madvise(host->base, size, MADV_DONTFORK);
	madvise(host->base, size, MADV_DONTDUMP);
	return 0;
}

/* Have the keeper hold it under @key, unless that is 0. */
static int map_new_file(struct gm_core *core, int directory, gm_slot key, struct gm_host *host)
{
	int fd = make_file(directory, host->size), err;

	if (fd < 0)
		return fd;
	err = map_host(fd, host);
	if (!err && key) {
		err = gm_save_keep(core, key, fd);
		if (err)
			munmap(host->base, host->size);
	}
	close(fd);
	return err;
}

static int chunk_map(struct gm_core *core, int directory, gm_slot key, struct gm_host *host)
{
	int err = directory >= 0 || key ? map_new_file(core, directory, key, host) :
					  map_host(-1, host);

	if (err == -ENOSPC || err == -EDQUOT || err == -EFBIG)
		return -ENOSPC;
	return !err || err == -ENOMEM ? err : -EIO;
}

static void count_mapped(struct gm_core *core, const struct gm_host *host, int64_t bytes)
{
	core->mapped_bytes += bytes;
	if (core->config.swap_dir >= 0 && !host->file_backed)
		core->off_disk_bytes += bytes;
	if (bytes < 0)
		pthread_cond_broadcast(&core->changed);
}

static struct gm_chunk *chunk_new(struct gm_core *core, size_t size, bool file_backed)
{
	struct gm_chunk *chunk = calloc(1, sizeof(*chunk));

	if (!chunk || gm_save_enter(core, &chunk->saved, GM_RECORD_CHUNK)) {
		free(chunk);
		return NULL;
	}
	chunk->host.size = size;
	chunk->host.file_backed = file_backed;
	count_mapped(core, &chunk->host, (int64_t)size);
	core->unlisted_chunks++;
	return chunk;
}

static void chunk_delete(struct gm_core *core, struct gm_chunk *chunk)
{
	count_mapped(core, &chunk->host, -(int64_t)chunk->host.size);
	core->unlisted_chunks--;
	gm_save_leave(core, &chunk->saved);
	free(chunk);
}

/*
 * Map a chunk, @in_memory even if there is a swap_dir. Follow with gm_chunk_open() or
 * gm_chunk_destroy_unlocks(). Return: 0, -ENOSPC if the disk is full, -ENOMEM or -EIO.
 */
int gm_chunk_create_unlocks(struct gm_core *core, size_t size, bool in_memory,
			    struct gm_chunk **result)
{
	int directory = in_memory ? -1 : core->config.swap_dir, err;
	struct gm_chunk *chunk = chunk_new(core, size, directory >= 0);

	if (!chunk)
		return -ENOMEM;
	gm_unlock(core);
	err = chunk_map(core, directory, chunk->saved.slot, &chunk->host);
	gm_lock(core);
	if (err)
		chunk_delete(core, chunk);
	else
		*result = chunk;
	return err;
}

/* Map and open an earlier daemon's chunk, for @device or with NULL as warm. @fd stays open. */
int gm_chunk_restore(struct gm_core *core, struct gm_device *device,
		     const struct gm_record_chunk *record, gm_slot slot, int fd,
		     struct gm_chunk **result)
{
	struct gm_chunk *chunk;
	struct stat status;
	int err;

	if (fstat(fd, &status) || status.st_size < record->size)
		return -EUCLEAN;
	chunk = chunk_new(core, record->size, record->on_disk);
	if (!chunk)
		return -ENOMEM;
	chunk->saved.slot = slot;
	chunk->device = device;
	chunk->host.in_parts = device;
	err = map_host(fd, &chunk->host);
	if (!err) {
		err = gm_chunk_open(core, chunk);
		if (err)
			munmap(chunk->host.base, chunk->host.size);
	}
	if (err)
		chunk_delete(core, chunk);
	else
		*result = chunk;
	return err;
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

/* The chunk is on no list. */
void gm_chunk_destroy_unlocks(struct gm_core *core, struct gm_chunk *chunk)
{
	gm_unlock(core);
	gm_backend(core)->host_forget(core->devices[0].gpu, &chunk->host);
	gm_save_drop(core, chunk->saved.slot);
	munmap(chunk->host.base, chunk->host.size);
	gm_lock(core);
	chunk_delete(core, chunk);
}

/* Unmap the unused pages at the end of a closed chunk. No swap may be using any part of it. */
void gm_chunk_cut_unlocks(struct gm_core *core, struct gm_chunk *chunk)
{
	const struct gm_range *last = chunk->span.last;
	size_t keep = gm_round_up(last->offset, core->page_size), size = chunk->host.size;

	if (!last->hole || !keep || keep >= size)
		return;
	gm_span_cut(gm_chunk_ranges(core, chunk), &chunk->span, keep);
	gm_changed(core, &chunk->saved, GM_RECORD_CHUNK);
	chunk->registered = false;
	gm_unlock(core);
	/* A registration cannot shrink. The next swap makes a new one. */
	gm_backend(core)->host_forget(core->devices[0].gpu, &chunk->host);
	if (chunk->host.file_backed || chunk->host.shared)
		madvise(chunk->host.base + keep, size - keep, MADV_REMOVE);
	munmap(chunk->host.base + keep, size - keep);
	gm_lock(core);
	chunk->host.size = keep;
	count_mapped(core, &chunk->host, -(int64_t)(size - keep));
}

static struct gm_chunk_list *list_of(struct gm_core *core, const struct gm_chunk *chunk)
{
	return chunk->device ? &core->chunks : &core->warm.chunks;
}

/* Offer the room of a chunk that is on no list. After an error, it still is on none. */
int gm_chunk_open(struct gm_core *core, struct gm_chunk *chunk)
{
	int err = gm_span_add(gm_chunk_ranges(core, chunk), &chunk->span, chunk->host.size);

	if (err)
		return err;
	gm_changed(core, &chunk->saved, GM_RECORD_CHUNK);
	TAILQ_INSERT_HEAD(list_of(core, chunk), chunk, link);
	core->unlisted_chunks--;
	pthread_cond_broadcast(&core->changed);
	return 0;
}

/* Take an empty chunk off its list. */
void gm_chunk_close(struct gm_core *core, struct gm_chunk *chunk)
{
	gm_span_remove(gm_chunk_ranges(core, chunk), &chunk->span);
	TAILQ_REMOVE(list_of(core, chunk), chunk, link);
	core->unlisted_chunks++;
	if (core->filling == chunk)
		core->filling = NULL;
}

/* A warm chunk stays open when it is empty, and the packer unmaps its own. */
void gm_chunk_idle_if_empty(struct gm_core *core, struct gm_chunk *chunk)
{
	if (chunk->span.used || !chunk->device || chunk == core->packing)
		return;
	gm_chunk_close(core, chunk);
	chunk->freed_at = gm_now_ms();
	TAILQ_INSERT_TAIL(&chunk->device->idle_chunks, chunk, link);
	core->unlisted_chunks--;
}

static struct gm_chunk *leave_idle(struct gm_chunk *chunk)
{
	TAILQ_REMOVE(&chunk->device->idle_chunks, chunk, link);
	chunk->device->core->unlisted_chunks++;
	return chunk;
}

/* An idle chunk of exactly @size, now on no list; or NULL. */
struct gm_chunk *gm_chunk_reuse(struct gm_device *device, size_t size)
{
	struct gm_chunk *chunk;

	TAILQ_FOREACH(chunk, &device->idle_chunks, link)
		if (chunk->host.size == size && !gm_chunk_off_disk(device->core, chunk))
			return leave_idle(chunk);
	return NULL;
}

/* A step that unmaps the oldest idle chunk, if it has been idle since @freed_by. */
int gm_chunks_step_unlocks(struct gm_device *device, uint64_t freed_by)
{
	struct gm_chunk *chunk = TAILQ_FIRST(&device->idle_chunks);

	if (!chunk || chunk->freed_at > freed_by)
		return 0;
	gm_chunk_destroy_unlocks(device->core, leave_idle(chunk));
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
		if (!chunk->span.used && chunk != warm->registering && chunk != core->packing &&
		    chunk->freed_at <= freed_by && unused - chunk->span.size >= keep)
			break;
	if (!chunk)
		return 0;
	gm_chunk_close(core, chunk);
	gm_chunk_destroy_unlocks(core, chunk);
	return 1;
}

/* A step that unmaps any empty chunk. */
int gm_chunks_drop_step_unlocks(struct gm_core *core)
{
	for (unsigned int i = 0; i < core->config.device_count; i++)
		if (gm_chunks_step_unlocks(&core->devices[i], UINT64_MAX))
			return 1;
	return gm_warm_release_step_unlocks(core, 0, UINT64_MAX);
}

/* Add @bytes, which may be negative, to what the stages in @chunk hold. */
void gm_chunk_count(struct gm_chunk *chunk, int64_t bytes)
{
	chunk->staged += bytes;
	if (bytes < 0)
		chunk->freed_at = gm_now_ms();
}

/* Make @range the stage's memory. What it had before is the caller's to free. */
void gm_stage_set_range(struct gm_stage *stage, struct gm_range *range)
{
	if (stage->range && stage->owned)
		gm_chunk_count(gm_stage_chunk(stage), -(int64_t)stage->size);
	stage->range = range;
	range->owner = stage;
	if (stage->owned)
		gm_chunk_count(gm_stage_chunk(stage), stage->size);
}

void gm_stage_release_if_unused(struct gm_stage *stage)
{
	struct gm_core *core = stage->device->core;
	struct gm_chunk *chunk = gm_stage_chunk(stage);

	if (stage->owned || stage->users || stage == core->packing_stage)
		return;
	gm_range_free(gm_chunk_ranges(core, chunk), stage->range);
	gm_chunk_idle_if_empty(core, chunk);
	free(stage);
}

/* End a use that gm_stage_get() began. */
void gm_stage_put(struct gm_stage *stage)
{
	gm_assert_locked(stage->device->core);
	/* A write may be waiting to be the only user, or the packer for the last to leave. */
	if (--stage->users <= 1)
		pthread_cond_broadcast(&stage->device->core->changed);
	gm_stage_release_if_unused(stage);
}
