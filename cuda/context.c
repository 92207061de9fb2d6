// SPDX-License-Identifier: Apache-2.0
/*
 * A GPU's context, streams and health.
 *
 * A context takes hundreds of megabytes from other programs, so it exists only between the first
 * open and the last close. Each thread remembers which context it made current, by a number rather
 * than by its handle: the driver may give a new context the handle of one that is gone.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/clock.h"
#include "cuda/internal.h"

static _Atomic uint64_t last_epoch;
static _Thread_local uint64_t current_epoch;

static void note_failure(struct gm_gpu *gpu, const char *call, CUresult code, bool fatal)
{
	gm_mutex_lock(&gpu->error_lock);
	if (!gpu->lost) {
		gm_driver_explain(gpu->driver, call, code, gpu->error, sizeof(gpu->error));
		gpu->lost = fatal;
	}
	gm_mutex_unlock(&gpu->error_lock);
}

int gm_gpu_fail(struct gm_gpu *gpu, const char *call, CUresult code)
{
	note_failure(gpu, call, code, gm_driver_sticky(code));
	if (gpu->lost)
		return -ENODEV;
	return code == CUDA_ERROR_OUT_OF_MEMORY ? -ENOMEM : -EIO;
}

void gm_gpu_lose(struct gm_gpu *gpu, const char *call, CUresult code)
{
	note_failure(gpu, call, code, true);
}

bool gm_gpu_last_error(struct gm_gpu *gpu, char *text, size_t size)
{
	bool failed;

	gm_mutex_lock(&gpu->error_lock);
	failed = gpu->error[0];
	snprintf(text, size, "%s", gpu->error);
	gm_mutex_unlock(&gpu->error_lock);
	return failed;
}

static int make_current(struct gm_gpu *gpu)
{
	int ret;

	if (current_epoch == gpu->epoch)
		return 0;
	ret = gm_call(gpu, cuCtxSetCurrent, gpu->context);
	current_epoch = ret ? 0 : gpu->epoch;
	return ret;
}

int gm_gpu_enter(struct gm_gpu *gpu)
{
	return gpu->lost ? -ENODEV : make_current(gpu);
}

void gm_gpu_enter_to_undo(struct gm_gpu *gpu)
{
	if (make_current(gpu))
		make_current(gpu);
}

/* The caller has made the context current. */
static int ask_free_bytes(struct gm_gpu *gpu)
{
	size_t available, total;
	int ret = gm_call(gpu, cuMemGetInfo_v2, &available, &total);

	gm_assert_held(&gpu->lock);
	if (!ret)
		gpu->last_free = available;
	return ret;
}

static int start_engine(struct gm_gpu *gpu)
{
	unsigned int streams = GM_STREAM_IO + GM_DIRECTIONS * gpu->cuda->copy_streams;
	int ret = 0;

	gm_assert_held(&gpu->lock);
	for (unsigned int i = 0; i < streams && !ret; i++) {
		CUstream stream;

		ret = gm_on_device(gm_call(gpu, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
		if (!ret)
			gpu->streams[i] =
				(struct gm_stream){ stream, GM_ADAPTIVE_MUTEX(GM_RANK_STREAM) };
	}
	for (int direction = 0; direction < GM_DIRECTIONS && !ret; direction++)
		ret = gm_pump_start(gpu, direction, &gpu->pumps[direction]);
	gpu->ready = !ret;
	return ret;
}

/* It undoes as much as start_engine() did. */
static void stop_engine(struct gm_gpu *gpu)
{
	gm_assert_held(&gpu->lock);
	for (int direction = 0; direction < GM_DIRECTIONS; direction++) {
		gm_pump_stop(gpu->pumps[direction]);
		gpu->pumps[direction] = NULL;
	}
	gm_host_withdraw(gpu);
	gm_copy_free_pool(gpu);
	for (int i = 0; i < GM_MAX_STREAMS && gpu->streams[i].handle; i++) {
		gm_undo(gpu, cuStreamDestroy_v2, gpu->streams[i].handle);
		gpu->streams[i].handle = NULL;
	}
	gpu->granted = 0;
}

static void release_context(struct gm_gpu *gpu)
{
	gm_undo(gpu, cuCtxSetCurrent, NULL);
	current_epoch = 0;
	gm_undo(gpu, cuDevicePrimaryCtxRelease_v2, gpu->device);
	gpu->context = NULL;
}

static int retain_context(struct gm_gpu *gpu)
{
	const char *call = "cuDevicePrimaryCtxRetain";
	uint64_t began = gm_now_ns();
	CUresult code = gpu->driver->cuDevicePrimaryCtxRetain(&gpu->context, gpu->device);

	if (code == CUDA_SUCCESS)
		gpu->context_us = (gm_now_ns() - began) / 1000;
	if (code != CUDA_ERROR_UNKNOWN)
		return gm_on_device(gm_gpu_check(gpu, call, code));
	/* From this call it means the prohibited compute mode, which is not permanent. */
	note_failure(gpu, call, code, false);
	return -EIO;
}

static int start(struct gm_gpu *gpu)
{
	int ret = retain_context(gpu);

	if (ret)
		return ret;
	gpu->epoch = ++last_epoch;

	ret = make_current(gpu);
	if (ret)
		goto release;
	ret = start_engine(gpu);
	if (ret)
		goto stop;
	return 0;

stop:
	stop_engine(gpu);
release:
	release_context(gpu);
	return ret;
}

static void stop(struct gm_gpu *gpu)
{
	gm_gpu_enter_to_undo(gpu);
	stop_engine(gpu);
	/* With no NVML, this figure stands until the next open. */
	ask_free_bytes(gpu);
	release_context(gpu);
}

int gm_gpu_open(struct gm_gpu *gpu)
{
	int ret = 0;

	gm_mutex_lock(&gpu->lock);
	if (gpu->lost)
		ret = -ENODEV;
	else if (!gpu->opens)
		ret = start(gpu);
	if (!ret)
		gpu->opens++;
	gm_mutex_unlock(&gpu->lock);
	return ret;
}

void gm_gpu_close(struct gm_gpu *gpu)
{
	gm_mutex_lock(&gpu->lock);
	if (!--gpu->opens)
		stop(gpu);
	gm_mutex_unlock(&gpu->lock);
}

bool gm_gpu_has_context(struct gm_gpu *gpu)
{
	return gpu->ready;
}

uint64_t gm_gpu_context_us(struct gm_gpu *gpu)
{
	return gpu->context_us;
}

/* For an integrated GPU the driver gives MemFree, in which the page cache counts as used. */
static int ask_host_available(struct gm_gpu *gpu)
{
	static const char key[] = "MemAvailable:";
	FILE *file = fopen("/proc/meminfo", "re");
	bool found = false;
	char line[128];

	if (!file)
		return -EIO;
	while (!found && fgets(line, sizeof(line), file))
		found = !strncmp(line, key, strlen(key));
	fclose(file);
	if (!found)
		return -EIO;
	gpu->last_free = MIN(strtoull(line + strlen(key), NULL, 10), gpu->info.memory >> 10) << 10;
	return 0;
}

/* Return: 0, -ESTALE if @bytes is only the last known figure, or another error. */
static int read_free_bytes(struct gm_gpu *gpu, uint64_t *bytes)
{
	int ret = 0;

	gm_mutex_lock(&gpu->lock);
	if (gpu->lost)
		ret = -ENODEV;
	else if (gpu->info.integrated)
		ret = ask_host_available(gpu);
	else if (gpu->opens)
		ret = gm_gpu_enter(gpu) ?: ask_free_bytes(gpu);
	else if (!gm_nvml_free_bytes(gpu->cuda->nvml, gpu->info.uuid, &gpu->last_free))
		ret = -ESTALE;
	*bytes = gpu->last_free;
	gm_mutex_unlock(&gpu->lock);
	return ret;
}

int gm_gpu_free_bytes(struct gm_gpu *gpu, uint64_t *bytes)
{
	int ret = read_free_bytes(gpu, bytes);

	return ret == -ESTALE ? 0 : ret;
}

int gm_gpu_probe(struct gm_gpu *gpu, uint64_t *free_bytes)
{
	int ret = read_free_bytes(gpu, free_bytes);

	if (ret != -ESTALE)
		return ret;

	ret = gm_gpu_open(gpu);
	if (ret == -ENOSPC) {
		/* It is too full even for a context. */
		*free_bytes = 0;
		return 0;
	}
	if (ret)
		return ret;
	ret = read_free_bytes(gpu, free_bytes);
	gm_gpu_close(gpu);
	return ret;
}
