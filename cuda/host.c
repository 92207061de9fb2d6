// SPDX-License-Identifier: Apache-2.0
/*
 * Pinning host mappings.
 *
 * A mapping is registered by the first GPU that copies with it, and every GPU then uses that
 * registration. But it ends with the context that made it. So a GPU that closes first stops new
 * copies, waits for the other GPUs' and unregisters; the next copy registers the mapping again.
 *
 * Registering takes longer than copying, so new staging is registered in parts: each is copied
 * while the next is registered.
 */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "common/clock.h"
#include "common/huge.h"
#include "cuda/internal.h"

/* Registering is slow even when it fails, so after a failure wait this long to try again. */
#define RETRY_NS (10 * GM_NS_PER_SECOND)
#define PART_SIZE ((size_t)16 << 20)

struct gm_pin {
	void *base;
	struct gm_gpu *_Atomic owner; /* whose context holds the registration, or NULL */
	LIST_ENTRY(gm_pin) link; /* owner->pins_lock */
	struct gm_mutex lock; /* held while registering */
	uint64_t retry_at; /* lock */
};

static size_t part_size(const struct gm_host *host)
{
	return host->in_parts ? PART_SIZE : host->size;
}

static size_t part_count(const struct gm_host *host)
{
	return howmany(host->size, part_size(host));
}

size_t gm_host_part_left(const struct gm_host *host, const char *data)
{
	size_t offset = (size_t)(data - host->base);

	return MIN(part_size(host) - offset % part_size(host), host->size - offset);
}

/* The mapping's array of pins, one for each part, made at first use; or NULL. */
static struct gm_pin *pins_of(struct gm_host *host)
{
	void *first = __atomic_load_n(&host->pin, __ATOMIC_ACQUIRE);
	struct gm_pin *pins;

	if (first)
		return first;
	pins = calloc(part_count(host), sizeof(*pins));
	if (!pins)
		return NULL;
	for (size_t i = 0; i < part_count(host); i++)
		pins[i] = (struct gm_pin){ .base = host->base + i * part_size(host),
					   .lock = GM_MUTEX_INITIALIZER(GM_RANK_PIN) };
	if (__atomic_compare_exchange_n(&host->pin, &first, pins, false, __ATOMIC_ACQ_REL,
					__ATOMIC_ACQUIRE))
		return pins;
	free(pins);
	return first;
}

static void register_pin(struct gm_gpu *gpu, struct gm_pin *pin, size_t size)
{
	gm_assert_held(&pin->lock);
	if (gm_call(gpu, cuMemHostRegister_v2, pin->base, size, CU_MEMHOSTREGISTER_PORTABLE)) {
		pin->retry_at = gm_now_ns() + RETRY_NS;
		return;
	}
	gm_mutex_lock(&gpu->pins_lock);
	LIST_INSERT_HEAD(&gpu->pins, pin, link);
	gm_mutex_unlock(&gpu->pins_lock);
	pin->owner = gpu;
}

static void unregister_pin(struct gm_gpu *owner, struct gm_pin *pin)
{
	gm_assert_held(&owner->cuda->pin_lock);
	gm_gpu_enter_to_undo(owner);
	gm_undo(owner, cuMemHostUnregister, pin->base);
	gm_mutex_lock(&owner->pins_lock);
	LIST_REMOVE(pin, link);
	gm_mutex_unlock(&owner->pins_lock);
	pin->owner = NULL;
}

bool gm_host_enter(struct gm_gpu *gpu, struct gm_host *host, const char *data)
{
	struct gm_pin *pin = host->file_backed ? NULL : pins_of(host);

	gm_rwlock_read(&gpu->cuda->pin_lock);
	if (!pin)
		return false;
	pin += (size_t)(data - host->base) / part_size(host);
	if (pin->owner)
		return true;

	gm_mutex_lock(&pin->lock);
	if (!pin->owner && gm_now_ns() >= pin->retry_at) {
		if (host->shared && !host->populate)
			gm_make_huge(pin->base, gm_host_part_left(host, pin->base));
		register_pin(gpu, pin, gm_host_part_left(host, pin->base));
	}
	gm_mutex_unlock(&pin->lock);
	return pin->owner;
}

void gm_host_leave(struct gm_gpu *gpu)
{
	gm_rwlock_unlock(&gpu->cuda->pin_lock);
}

bool gm_host_prepare(struct gm_gpu *gpu, struct gm_host *host)
{
	bool pinned;

	if (host->file_backed || gm_gpu_enter(gpu))
		return false;
	gm_numa_place(gpu, host->base, host->size);
	/* The driver would fault the pages in too, but inside a call that may block others. */
	if (host->populate && host->shared)
		gm_make_huge(host->base, host->size);
	if (host->populate)
		madvise(host->base, host->size, MADV_POPULATE_WRITE);
	pinned = gm_host_enter(gpu, host, host->base);
	gm_host_leave(gpu);
	return pinned;
}

void gm_host_forget(struct gm_gpu *any, struct gm_host *host)
{
	struct gm_pin *pins = host->pin;

	if (!pins)
		return;
	gm_rwlock_read(&any->cuda->pin_lock);
	for (size_t i = 0; i < part_count(host); i++)
		if (pins[i].owner)
			unregister_pin(pins[i].owner, &pins[i]);
	gm_rwlock_unlock(&any->cuda->pin_lock);
	free(pins);
	host->pin = NULL;
}

static void drain_open_gpus(struct gm_cuda *cuda)
{
	for (unsigned int i = 0; i < cuda->info.gpu_count; i++) {
		struct gm_gpu *gpu = &cuda->gpus[i];

		if (!gpu->ready)
			continue;
		for (int s = GM_STREAM_SWAP; s < GM_MAX_STREAMS && gpu->streams[s].handle; s++)
			gm_stream_drain(gpu, &gpu->streams[s]);
	}
}

void gm_host_withdraw(struct gm_gpu *gpu)
{
	gm_rwlock_write(&gpu->cuda->pin_lock);
	if (!LIST_EMPTY(&gpu->pins))
		drain_open_gpus(gpu->cuda);
	while (!LIST_EMPTY(&gpu->pins))
		unregister_pin(gpu, LIST_FIRST(&gpu->pins));
	gpu->ready = false;
	gm_rwlock_unlock(&gpu->cuda->pin_lock);
}
