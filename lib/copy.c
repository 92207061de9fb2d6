// SPDX-License-Identifier: Apache-2.0
/*
 * Synchronous copies. The driver's "blocking" copies do not wait for non-blocking streams, and some
 * return before they finish, so we synchronize the context before and after each.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "lib/internal.h"

#define BOUNCE_SIZE ((size_t)8 << 20)

struct copy {
	const char *name;
	int (*run)(const struct copy *copy); /* called with @card's context current */
	const struct gm_card *card, *source;
	CUdeviceptr address, from;
	void *host;
	size_t size;
};

static int download(const struct copy *copy)
{
	return GM_CUDA(copy->card->driver, copy->name, cuMemcpyDtoH_v2, copy->host, copy->address,
		       copy->size);
}

static int upload(const struct copy *copy)
{
	return GM_CUDA(copy->card->driver, copy->name, cuMemcpyHtoD_v2, copy->address, copy->host,
		       copy->size);
}

static int within_gpu(const struct copy *copy)
{
	return GM_CUDA(copy->card->driver, copy->name, cuMemcpyDtoD_v2, copy->address, copy->from,
		       copy->size);
}

static int from_peer(const struct copy *copy)
{
	return GM_CUDA(copy->card->driver, copy->name, cuMemcpyPeerAsync, copy->address,
		       copy->card->context, copy->from, copy->source->context, copy->size, NULL);
}

static int perform(const struct copy *copy)
{
	const struct gm_driver *driver = copy->card->driver;
	int err = gm_card_enter(copy->card, copy->name);

	if (err)
		return err;
	err = GM_CUDA(driver, copy->name, cuCtxSynchronize) ?: copy->run(copy);
	if (!err)
		err = GM_CUDA(driver, copy->name, cuStreamSynchronize, NULL);
	gm_card_leave(copy->card);
	return err;
}

static int through_host(const struct copy *whole)
{
	struct copy down = { .name = whole->name, .run = download, .card = whole->source };
	struct copy up = { .name = whole->name, .run = upload, .card = whole->card };
	int err = 0;

	down.host = up.host = malloc(BOUNCE_SIZE);
	if (!up.host)
		return gm_error(-ENOMEM, whole->name);
	for (size_t done = 0; !err && done < whole->size; done += up.size) {
		size_t left = whole->size - done;

		down.size = up.size = left < BOUNCE_SIZE ? left : BOUNCE_SIZE;
		down.address = whole->from + done;
		up.address = whole->address + done;
		err = perform(&down) ?: perform(&up);
	}
	free(up.host);
	return err;
}

/* @owner receives the context of memory from cuMemAlloc(), and NULL for a mapping. */
static int find_source(struct gpumem *mount, const struct copy *copy, struct gm_card **card,
		       CUcontext *owner)
{
	CUpointer_attribute wanted[] = { CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
					 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
					 CU_POINTER_ATTRIBUTE_CONTEXT };
	int type = 0, ordinal = -1;
	void *values[] = { &type, &ordinal, owner };
	int err = gm_card_enter(copy->card, copy->name);

	if (err)
		return err;
	err = GM_CUDA(copy->card->driver, copy->name, cuPointerGetAttributes, 3, wanted, values,
		      copy->from);
	gm_card_leave(copy->card);
	if (err)
		return err;
	if (type != CU_MEMORYTYPE_DEVICE)
		return gm_error_say(-EFAULT, copy->name,
				    "the source %#llx is not device memory; use gpumem_write()",
				    copy->from);
	return gm_card_of_ordinal(mount, ordinal, card) ?: gm_card_retain(*card, copy->name);
}

static int from_device(struct gpumem *mount, struct copy copy)
{
	const struct gm_driver *driver = copy.card->driver;
	struct gm_card *card, source;
	CUcontext owner = NULL;
	int reaches, err;

	/* The driver may not detect an overlap, and the result would be undefined. */
	if (copy.from - copy.address < copy.size || copy.address - copy.from < copy.size)
		return gm_error_say(
			-EINVAL, copy.name,
			"the source and the target overlap; copy through another buffer");
	err = find_source(mount, &copy, &card, &owner);
	if (err)
		return err;
	/* The program may have made a context of its own, with work queued in it. */
	source = *card;
	source.context = owner ?: card->context;
	copy.source = &source;
	if (source.context != copy.card->context)
		err = gm_cuda_check(driver, copy.name, "cuCtxSynchronize", gm_card_wait(&source));
	if (err || card == copy.card)
		return err ?: perform(&copy);

	err = GM_CUDA(driver, copy.name, cuDeviceCanAccessPeer, &reaches, copy.card->device,
		      source.device);
	if (err)
		return err;
	/* Memory that is not from cuMemAlloc() may not have been granted to the peer. */
	if (!reaches || !owner)
		return through_host(&copy);
	copy.run = from_peer;
	return perform(&copy);
}

static int check_range(const struct gpumem_buffer *buffer, uint64_t offset, size_t size)
{
	uint64_t whole;

	gm_process_lock();
	whole = buffer->size;
	gm_process_unlock();
	if (offset > whole || size > whole - offset)
		return gm_error_say(-ERANGE, buffer->name,
				    "%zu bytes at %" PRIu64 " lie outside its %" PRIu64, size,
				    offset, whole);
	return 0;
}

int gm_copy_begin(struct gpumem_buffer *buffer, uint64_t offset, size_t size, bool write,
		  struct gpumem_buffer *source)
{
	struct gpumem_buffer *const both[] = { buffer, source };
	int use, err = gm_process_check(buffer->session->epoch, buffer->name);

	if (!err)
		err = check_range(buffer, offset, size);
	if (err)
		return err;
	if (write && !(buffer->flags & GPUMEM_BUFFER_WRITABLE))
		return gm_error_say(-EBADF, buffer->name,
				    "it is attached read-only; attach it writable");
	use = gpumem_use_begin(both, source ? 2 : 1, 0, GPUMEM_FOREVER);
	if (use < 0)
		return use;
	/* It may have been rebound meanwhile. */
	err = check_range(buffer, offset, size);
	if (err)
		gpumem_use_end(use);
	return err ?: use;
}

static int on_buffer(struct gpumem_buffer *buffer, uint64_t offset, struct copy *copy)
{
	struct gpumem_buffer *source =
		copy->from ? gm_attachment_leased_at(buffer->session, copy->from) : NULL;
	int err = 0, use = gm_copy_begin(buffer, offset, copy->size, copy->run != download, source);

	if (use < 0)
		return use;
	copy->name = buffer->name;
	copy->card = buffer->card;
	copy->address = gpumem_buffer_pointer(buffer) + offset;
	if (copy->size)
		err = copy->run == within_gpu ? from_device(buffer->mount, *copy) : perform(copy);
	gpumem_use_end(use);
	return err;
}

int gpumem_read(struct gpumem_buffer *buffer, uint64_t offset, void *to, size_t size)
{
	return on_buffer(buffer, offset,
			 &(struct copy){ .run = download, .host = to, .size = size });
}

int gpumem_write(struct gpumem_buffer *buffer, uint64_t offset, const void *from, size_t size)
{
	return on_buffer(buffer, offset,
			 &(struct copy){ .run = upload, .host = (void *)from, .size = size });
}

int gpumem_copy(struct gpumem_buffer *buffer, uint64_t offset, uint64_t from, size_t size)
{
	return on_buffer(buffer, offset,
			 &(struct copy){ .run = within_gpu, .from = from, .size = size });
}
