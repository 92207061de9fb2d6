// SPDX-License-Identifier: Apache-2.0
/* Pinned host memory with a stream of its own, for uploads that overlap the caller's other work. */
#include <stdlib.h>

#include "lib/internal.h"

struct gpumem_stage {
	struct gpumem *mount;
	struct gm_card *card;
	unsigned int epoch;
	void *data;
	size_t size;
	CUstream stream;
	CUevent event; /* waited for instead of the stream, which would spin */
	struct gm_name name;
};

static int equip(struct gpumem_stage *stage)
{
	const struct gm_driver *driver = stage->card->driver;
	const char *name = stage->name.text;
	int err = gm_card_enter(stage->card, name);

	if (err)
		return err;
	err = GM_CUDA(driver, name, cuMemHostAlloc, &stage->data, stage->size,
		      CU_MEMHOSTALLOC_PORTABLE);
	if (!err)
		err = GM_CUDA(driver, name, cuStreamCreate, &stage->stream, CU_STREAM_NON_BLOCKING);
	if (!err)
		err = GM_CUDA(driver, name, cuEventCreate, &stage->event,
			      CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
	gm_card_leave(stage->card);
	return err;
}

int gpumem_stage_new(struct gpumem *mount, unsigned int device, size_t size,
		     struct gpumem_stage **result)
{
	const struct gm_name name = gm_name_device(mount, device);
	struct gpumem_stage *stage;
	struct gm_card *card;
	int err;

	if (!size)
		return gm_error_say(-EINVAL, name.text, "a stage needs at least one byte");
	err = gm_card_find(mount, device, &card) ?: gm_card_retain(card, name.text);
	if (err)
		return err;
	stage = malloc(sizeof(*stage));
	if (!stage)
		return gm_error(-ENOMEM, name.text);
	gm_mount_get(mount);
	*stage = (struct gpumem_stage){
		.mount = mount,
		.card = card,
		.epoch = gm_process_epoch(),
		.size = size,
		.name = name,
	};
	err = equip(stage);
	if (err)
		gpumem_stage_free(stage);
	else
		*result = stage;
	return err;
}

void *gpumem_stage_data(const struct gpumem_stage *stage)
{
	return stage->data;
}

static int submit(struct gpumem_stage *stage, const char *name, CUdeviceptr to, size_t size)
{
	int err = gm_card_enter(stage->card, name);

	if (err)
		return err;
	err = GM_CUDA(stage->card->driver, name, cuMemcpyHtoDAsync_v2, to, stage->data, size,
		      stage->stream);
	gm_card_leave(stage->card);
	return err;
}

int gpumem_stage_upload(struct gpumem_stage *stage, struct gpumem_buffer *buffer, uint64_t offset,
			size_t size)
{
	int use, err = 0;

	if (size > stage->size)
		return gm_error_say(-ERANGE, buffer->name, "%zu bytes exceed the stage's %zu", size,
				    stage->size);
	if (buffer->card != stage->card)
		return gm_error_say(
			-EXDEV, buffer->name,
			"the stage is for another GPU or struct gpumem; make one for this");
	use = gm_copy_begin(buffer, offset, size, true, NULL);
	if (use < 0)
		return use;
	if (size)
		err = submit(stage, buffer->name, gpumem_buffer_pointer(buffer) + offset, size);
	gpumem_use_end(use);
	return err;
}

int gpumem_stage_wait(struct gpumem_stage *stage)
{
	const struct gm_driver *driver = stage->card->driver;
	const char *name = stage->name.text;
	int err = gm_process_check(stage->epoch, name) ?: gm_card_enter(stage->card, name);

	if (err)
		return err;
	err = GM_CUDA(driver, name, cuEventRecord, stage->event, stage->stream);
	if (!err)
		err = GM_CUDA(driver, name, cuEventSynchronize, stage->event);
	gm_card_leave(stage->card);
	return err;
}

static void unequip(struct gpumem_stage *stage)
{
	const struct gm_driver *driver = stage->card->driver;

	if (gm_card_push(stage->card))
		return;
	if (stage->stream) {
		driver->cuStreamSynchronize(stage->stream);
		driver->cuStreamDestroy_v2(stage->stream);
	}
	if (stage->event)
		driver->cuEventDestroy_v2(stage->event);
	if (stage->data)
		driver->cuMemFreeHost(stage->data);
	gm_card_leave(stage->card);
}

void gpumem_stage_free(struct gpumem_stage *stage)
{
	if (!stage)
		return;
	if (stage->epoch == gm_process_epoch())
		unequip(stage);
	gm_mount_put(stage->mount);
	free(stage);
}
