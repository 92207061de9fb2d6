// SPDX-License-Identifier: Apache-2.0
/* Starting the driver, and this process's GPUs and their contexts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/internal.h"

struct kept_context {
	CUcontext context;
	SLIST_ENTRY(kept_context) link;
};

static const char *remedy_for(CUresult code)
{
	if (gm_driver_sticky(code))
		return "earlier work on the GPU has failed for good, so restart the program";
	switch (code) {
	case CUDA_ERROR_OUT_OF_MEMORY:
		return "the GPU or this process is short of memory or descriptors";
	case CUDA_ERROR_NO_DEVICE:
		return "check CUDA_VISIBLE_DEVICES, and that a container was given the GPU";
	case CUDA_ERROR_NOT_INITIALIZED:
		return "CUDA does not work after a fork, so start workers with exec or spawn";
	case CUDA_ERROR_DEVICE_UNAVAILABLE:
		return "take the GPU out of exclusive mode with nvidia-smi -c DEFAULT";
	case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
		return "nothing can wait for a GPU while a stream captures a graph; end the capture "
		       "first, or free with gpumem_free_async()";
	case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
		return "the default stream is out of use while a blocking stream captures a graph";
	case CUDA_ERROR_INVALID_VALUE:
	case CUDA_ERROR_INVALID_HANDLE:
		return "check the addresses and streams that were passed";
	default:
		return "see gpumem doctor";
	}
}

static int errno_for(CUresult code)
{
	switch (code) {
	case CUDA_ERROR_OUT_OF_MEMORY:
		return -ENOMEM;
	case CUDA_ERROR_NO_DEVICE:
		return -ENODEV;
	case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
	case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
		return -EBUSY;
	default:
		return -EIO;
	}
}

int gm_cuda_check(const struct gm_driver *driver, const char *name, const char *call, CUresult code)
{
	char cause[128];

	if (!code)
		return 0;
	gm_driver_explain(driver, call, code, cause, sizeof(cause));
	return gm_error_say(errno_for(code), name, "%s; %s", cause, remedy_for(code));
}

static int identify(struct gm_card *card, const char *name)
{
	const struct gm_driver *driver = card->driver;
	int err = GM_CUDA(driver, name, cuDeviceGet, &card->device, card->ordinal);

	if (!err)
		err = gm_cuda_check(driver, name, "cuDeviceGetUuid",
				    gm_driver_uuid(driver, card->device, card->uuid));
	card->host_pointers = driver->emu_host_pointers && driver->emu_host_pointers();
	return err;
}

static int initialize(struct gpumem *mount, const struct gm_driver *driver, int *count)
{
	char settings[4096];
	int err;

	if (driver->emu_preset) {
		err = gpumem_driver_settings(mount, settings, sizeof(settings));
		if (err)
			return err;
		driver->emu_preset(settings);
	}
	err = GM_CUDA(driver, mount->root, cuInit, 0);
	return err ?: GM_CUDA(driver, mount->root, cuDeviceGetCount, count);
}

/* Takes ownership of @driver. Return: 0, 1 if another thread installed one first, or an error. */
static int install(struct gpumem *mount, struct gm_driver *driver)
{
	struct gm_cuda_state *cuda = NULL;
	int count = 0, result = initialize(mount, driver, &count);

	if (!result)
		cuda = calloc(1, sizeof(*cuda) + count * sizeof(*cuda->cards));
	if (!cuda) {
		gm_driver_close(driver);
		return result ?: gm_error(-ENOMEM, mount->root);
	}
	cuda->driver = *driver;
	cuda->epoch = gm_process_epoch();
	cuda->count = count;
	for (int i = 0; !result && i < count; i++) {
		cuda->cards[i] = (struct gm_card){ .driver = &cuda->driver, .ordinal = i };
		result = identify(&cuda->cards[i], mount->root);
	}
	gm_process_lock();
	if (!result && mount->cuda)
		result = 1;
	if (!result)
		mount->cuda = cuda;
	gm_process_unlock();
	if (result)
		gm_cuda_end(cuda);
	return result;
}

static struct gm_cuda_state *installed(struct gpumem *mount)
{
	struct gm_cuda_state *cuda;

	gm_process_lock();
	cuda = mount->cuda;
	gm_process_unlock();
	return cuda;
}

static int load(struct gpumem *mount)
{
	struct gm_session *session;
	struct gm_driver driver;
	int err = gm_session_get(mount, true, &session);

	if (err)
		return err;
	err = gm_loader_open(mount, session, &driver);
	gm_session_put(session);
	return err ?: install(mount, &driver);
}

static int start(struct gpumem *mount, struct gm_cuda_state **cuda)
{
	int result = installed(mount) ? 0 : load(mount);

	if (result < 0)
		return result;
	*cuda = installed(mount);
	if ((*cuda)->epoch != gm_process_epoch())
		return gm_error_say(-EIO, mount->root, "%s",
				    remedy_for(CUDA_ERROR_NOT_INITIALIZED));
	return 0;
}

/*
 * Creating a context takes hundreds of milliseconds, and a program may open a client for each file.
 * So one reference to each primary context outlives the clients, and is never released: the driver
 * may have shut down by the time that a destructor runs.
 *
 * Return: whether the caller's reference is now that permanent one.
 */
static bool keep_for_process(CUcontext context)
{
	static SLIST_HEAD(, kept_context) all;
	struct kept_context *kept, *fresh = NULL;

	gm_process_lock();
	for (kept = SLIST_FIRST(&all); kept && kept->context != context;)
		kept = SLIST_NEXT(kept, link);
	if (!kept)
		fresh = malloc(sizeof(*fresh));
	if (fresh) {
		fresh->context = context;
		SLIST_INSERT_HEAD(&all, fresh, link);
	}
	gm_process_unlock();
	return fresh;
}

void gm_cuda_end(struct gm_cuda_state *cuda)
{
	if (!cuda)
		return;
	for (int i = 0; i < cuda->count && cuda->epoch == gm_process_epoch(); i++)
		if (cuda->cards[i].context && !keep_for_process(cuda->cards[i].context))
			cuda->driver.cuDevicePrimaryCtxRelease_v2(cuda->cards[i].device);
	gm_driver_close(&cuda->driver);
	free(cuda);
}

int gpumem_use_driver(struct gpumem *mount, void *(*lookup)(void *data, const char *name),
		      void *data)
{
	struct gm_driver driver = { 0 };
	const char *missing = gm_driver_bind(&driver, lookup, data);
	int result;

	if (missing)
		return gm_error_say(-ELIBACC, mount->root,
				    "the driver has no %s; one for CUDA 11.4 or newer is needed",
				    missing);
	result = installed(mount) ? 1 : install(mount, &driver);
	if (result > 0)
		return gm_error_say(
			-EBUSY, mount->root,
			"a driver is in use already; pass one right after gpumem_open()");
	return result;
}

int gm_card_of_device(struct gpumem *mount, const struct gm_session *session, unsigned int device,
		      struct gm_card **card)
{
	struct gm_cuda_state *cuda;
	int err;

	if (device >= session->info.devices)
		return gm_error_say(-ENODEV, gm_name_device(mount, device).text, GM_NO_SUCH_DEVICE);
	err = start(mount, &cuda);
	if (err)
		return err;
	for (*card = cuda->cards; *card < cuda->cards + cuda->count; ++*card)
		if (!strcmp((*card)->uuid, session->uuids[device]))
			return 0;
	return gm_error_say(-ENODEV, gm_name_device(mount, device).text,
			    "this process cannot see its GPU through %s; add %s to "
			    "CUDA_VISIBLE_DEVICES",
			    gm_driver_path(&cuda->driver), session->uuids[device]);
}

int gm_card_find(struct gpumem *mount, unsigned int device, struct gm_card **card)
{
	struct gm_session *session;
	int err = gm_session_get(mount, true, &session);

	if (err)
		return err;
	err = gm_card_of_device(mount, session, device, card);
	gm_session_put(session);
	return err;
}

int gm_card_of_ordinal(struct gpumem *mount, int ordinal, struct gm_card **card)
{
	struct gm_cuda_state *cuda;
	int err = start(mount, &cuda);

	if (err)
		return err;
	if (ordinal < 0 || ordinal >= cuda->count)
		return gm_error_say(-ENODEV, mount->root,
				    "this process has no GPU %d; check CUDA_VISIBLE_DEVICES",
				    ordinal);
	*card = &cuda->cards[ordinal];
	return 0;
}

static int retain(const struct gm_card *card, const char *name, CUcontext *context)
{
	CUresult code = card->driver->cuDevicePrimaryCtxRetain(context, card->device);

	if (code == CUDA_ERROR_UNKNOWN)
		return gm_error_say(
			-EIO, name,
			"cuDevicePrimaryCtxRetain: CUDA_ERROR_UNKNOWN (999); if the GPU's "
			"compute mode is prohibited, run nvidia-smi -c DEFAULT");
	return gm_cuda_check(card->driver, name, "cuDevicePrimaryCtxRetain", code);
}

int gm_card_retain(struct gm_card *card, const char *name)
{
	CUcontext context;
	bool had;
	int err;

	gm_process_lock();
	had = card->context;
	gm_process_unlock();
	if (had)
		return 0;
	err = retain(card, name, &context);
	if (err)
		return err;
	gm_process_lock();
	had = card->context;
	if (!had)
		card->context = context;
	gm_process_unlock();
	if (had)
		card->driver->cuDevicePrimaryCtxRelease_v2(card->device);
	return 0;
}

/* A reset, as by cudaDeviceReset(), ends a primary context even though we retain it. */
static bool was_reset(const struct gm_card *card)
{
	unsigned int flags;
	int active;

	return !card->driver->cuDevicePrimaryCtxGetState(card->device, &flags, &active) && !active;
}

static __thread struct {
	unsigned int depth; /* of nested gm_card_push() calls */
	CUstreamCaptureMode mode; /* the program's mode, to restore if @relaxed */
	bool relaxed;
} thread;

CUresult gm_card_push(const struct gm_card *card)
{
	CUresult code = card->driver->cuCtxPushCurrent_v2(card->context);

	if (!code && !thread.depth++) {
		thread.mode = CU_STREAM_CAPTURE_MODE_RELAXED;
		thread.relaxed = !card->driver->cuThreadExchangeStreamCaptureMode(&thread.mode);
	}
	return code;
}

void gm_card_leave(const struct gm_card *card)
{
	CUcontext ours;

	if (!--thread.depth && thread.relaxed)
		card->driver->cuThreadExchangeStreamCaptureMode(&thread.mode);
	card->driver->cuCtxPopCurrent_v2(&ours);
}

int gm_card_enter(const struct gm_card *card, const char *name)
{
	if (was_reset(card)) {
		CUcontext same;
		int err = retain(card, name, &same);

		if (err)
			return err;
		card->driver->cuDevicePrimaryCtxRelease_v2(card->device);
	}
	return gm_cuda_check(card->driver, name, "cuCtxPushCurrent_v2", gm_card_push(card));
}

CUresult gm_card_wait(const struct gm_card *card)
{
	CUresult code;

	if (was_reset(card))
		return CUDA_SUCCESS;
	code = gm_card_push(card);
	if (code)
		return code;
	code = card->driver->cuCtxSynchronize();
	gm_card_leave(card);
	return code;
}
