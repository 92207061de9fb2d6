// SPDX-License-Identifier: Apache-2.0
/*
 * Host buffers for file I/O. The back end pins each at its first copy, which is slow, so they are
 * pooled; and the pool is a stack, so that the one in use is likely to be in the CPU's cache.
 *
 * FUSE looks up and pins a buffer's pages one by one on every request, which is much quicker
 * within a huge page. That doubles the buffer's memory, so only large transfers ask for one.
 */
#include <string.h>
#include <sys/mman.h>

#include "common/huge.h"
#include "core/mem/mem.h"

#define BULK_BYTES (256u << 10) /* from here on a huge page is worth its memory */

static char *map_pages(bool huge)
{
	size_t size = huge ? GM_HUGE_PAGE : GM_BUFFER_SIZE;
	int flags = MAP_PRIVATE | MAP_ANONYMOUS;
	char *base = huge ? gm_map_aligned(size, flags, -1) :
			    mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);

	if (base == MAP_FAILED)
		return NULL;
	/* After a fork, copy-on-write would leave the GPU with pages that we no longer see. */
	madvise(base, size, MADV_DONTFORK);
	if (huge)
		madvise(base, size, MADV_HUGEPAGE);
	return base;
}

static struct gm_buffer *buffer_map(struct gm_core *core, bool huge)
{
	struct gm_buffer *buffer = calloc(1, sizeof(*buffer));

	if (!buffer)
		return NULL;
	buffer->host.base = map_pages(huge);
	if (!buffer->host.base) {
		free(buffer);
		return NULL;
	}
	/* FUSE fails a request if its reader is killed in a page fault, so no successor gets it. */
	if (core->lasting.journal)
		memset(buffer->host.base, 0, GM_BUFFER_SIZE);
	buffer->host.size = GM_BUFFER_SIZE;
	buffer->huge = huge;
	buffer->core = core;
	core->buffers++;
	return buffer;
}

static struct gm_buffer *take_idle(struct gm_core *core, bool huge)
{
	struct gm_buffer *buffer;

	gm_mutex_lock(&core->buffer_lock);
	TAILQ_FOREACH(buffer, &core->idle_buffers, link)
		if (buffer->huge || !huge)
			break;
	if (buffer)
		TAILQ_REMOVE(&core->idle_buffers, buffer, link);
	gm_mutex_unlock(&core->buffer_lock);
	return buffer;
}

struct gm_buffer *gm_buffer_new(struct gm_core *core, size_t likely_size)
{
	bool huge = likely_size >= BULK_BYTES;
	struct gm_buffer *buffer = take_idle(core, huge) ?: buffer_map(core, huge);

	return buffer ? gm_buffer_get(buffer) : NULL;
}

/* The same under the core's lock, which it drops to map: mmap() waits for any registration. */
struct gm_buffer *gm_buffer_take_unlocks(struct gm_core *core, size_t likely_size)
{
	struct gm_buffer *buffer = take_idle(core, likely_size >= BULK_BYTES);

	if (buffer)
		return gm_buffer_get(buffer);
	gm_unlock(core);
	buffer = gm_buffer_new(core, likely_size);
	gm_lock(core);
	return buffer;
}

char *gm_buffer_data(struct gm_buffer *buffer)
{
	return buffer->host.base;
}

bool gm_buffer_busy(struct gm_buffer *buffer)
{
	return buffer->refs > 1;
}

struct gm_buffer *gm_buffer_get(struct gm_buffer *buffer)
{
	buffer->refs++;
	return buffer;
}

void gm_buffer_put(struct gm_buffer *buffer)
{
	if (!buffer || --buffer->refs)
		return;
	gm_mutex_lock(&buffer->core->buffer_lock);
	buffer->freed_at = gm_now_ms();
	TAILQ_INSERT_HEAD(&buffer->core->idle_buffers, buffer, link);
	gm_mutex_unlock(&buffer->core->buffer_lock);
}

static struct gm_buffer *take_oldest(struct gm_core *core, uint64_t freed_by)
{
	struct gm_buffer *buffer;

	gm_mutex_lock(&core->buffer_lock);
	buffer = TAILQ_LAST(&core->idle_buffers, gm_buffer_list);
	if (buffer && buffer->freed_at <= freed_by)
		TAILQ_REMOVE(&core->idle_buffers, buffer, link);
	else
		buffer = NULL;
	gm_mutex_unlock(&core->buffer_lock);
	return buffer;
}

/* Unmap the buffers that have been idle since @freed_by. */
void gm_buffers_release(struct gm_core *core, uint64_t freed_by)
{
	struct gm_buffer *buffer;

	while ((buffer = take_oldest(core, freed_by))) {
		gm_backend(core)->host_forget(core->devices[0].gpu, &buffer->host);
		munmap(buffer->host.base, buffer->huge ? GM_HUGE_PAGE : GM_BUFFER_SIZE);
		free(buffer);
		core->buffers--;
	}
}
