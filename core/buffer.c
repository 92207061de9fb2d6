// SPDX-License-Identifier: Apache-2.0
/*
 * Host buffers for file I/O. The back end pins each at its first copy, which is slow, so they are
 * pooled; and the pool is a stack, so that the one in use is likely to be in the CPU's cache.
 */
#include <sys/mman.h>

#include "core/internal.h"

static struct gm_buffer *buffer_map(struct gm_core *core)
{
	struct gm_buffer *buffer = calloc(1, sizeof(*buffer));

	if (!buffer)
		return NULL;
	buffer->host.base = mmap(NULL, GM_BUFFER_SIZE, PROT_READ | PROT_WRITE,
				 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (buffer->host.base == MAP_FAILED) {
		free(buffer);
		return NULL;
	}
	/* Copy-on-write after a fork would part the daemon from the pages that the GPU uses. */
	madvise(buffer->host.base, GM_BUFFER_SIZE, MADV_DONTFORK);
	buffer->host.size = GM_BUFFER_SIZE;
	buffer->core = core;
	core->buffers++;
	return buffer;
}

struct gm_buffer *gm_buffer_new(struct gm_core *core)
{
	struct gm_buffer *buffer;

	pthread_mutex_lock(&core->buffer_lock);
	buffer = TAILQ_FIRST(&core->idle_buffers);
	if (buffer)
		TAILQ_REMOVE(&core->idle_buffers, buffer, link);
	pthread_mutex_unlock(&core->buffer_lock);
	if (!buffer)
		buffer = buffer_map(core);
	return buffer ? gm_buffer_get(buffer) : NULL;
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
	pthread_mutex_lock(&buffer->core->buffer_lock);
	buffer->freed_at = gm_now_ms();
	TAILQ_INSERT_HEAD(&buffer->core->idle_buffers, buffer, link);
	pthread_mutex_unlock(&buffer->core->buffer_lock);
}

static struct gm_buffer *take_oldest(struct gm_core *core, uint64_t freed_by)
{
	struct gm_buffer *buffer;

	pthread_mutex_lock(&core->buffer_lock);
	buffer = TAILQ_LAST(&core->idle_buffers, gm_buffer_list);
	if (buffer && buffer->freed_at <= freed_by)
		TAILQ_REMOVE(&core->idle_buffers, buffer, link);
	else
		buffer = NULL;
	pthread_mutex_unlock(&core->buffer_lock);
	return buffer;
}

/* Unmap the buffers that have been idle since @freed_by. */
void gm_buffers_release(struct gm_core *core, uint64_t freed_by)
{
	struct gm_buffer *buffer;

	while ((buffer = take_oldest(core, freed_by))) {
		core->config.backend->host_forget(core->devices[0].gpu, &buffer->host);
		munmap(buffer->host.base, buffer->host.size);
		free(buffer);
		core->buffers--;
	}
}
