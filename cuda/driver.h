/* SPDX-License-Identifier: Apache-2.0 */
/* A CUDA driver library, opened at run time. It needs only libc, never prints and has no state. */
#ifndef GM_CUDA_DRIVER_H
#define GM_CUDA_DRIVER_H

#include <stdbool.h>

#include "cuda/abi.h"

#define GM_DRIVER_NAME "libcuda.so.1"

/** struct gm_driver - the entry points, each under its symbol's name. */
struct gm_driver {
	void *library;
	int (*emu_host_pointers)(void); /* NULL in any library but the emulator */
	void (*emu_preset)(const char *settings); /* likewise */
	const char *(*emu_share)(void); /* likewise */
	void (*emu_catch_errors)(char *text, size_t size); /* likewise */
#define GM_DRIVER_POINTER(name, parameters) CUresult(*name) parameters;
	GM_CUDA_FUNCTIONS(GM_DRIVER_POINTER)
#undef GM_DRIVER_POINTER
};

/**
 * gm_driver_open() - load @file, a path or a name for the dynamic linker. It does not call cuInit.
 *
 * Return: 0, -ENOENT if there is no such library, or -ELIBBAD if it does not load or lacks a
 * function. @why then has the cause.
 */
int gm_driver_open(struct gm_driver *driver, const char *file, char *why, size_t why_size);

/**
 * gm_driver_bind() - fill in the entry points from @lookup, which is like dlsym().
 *
 * Return: NULL, or the name of one that is missing.
 */
const char *gm_driver_bind(struct gm_driver *driver, void *(*lookup)(void *data, const char *name),
			   void *data);

/** gm_driver_close() - the code stays mapped, for a driver's threads may still run in it. */
void gm_driver_close(struct gm_driver *driver);

/** gm_driver_path() - the file that was loaded. */
const char *gm_driver_path(const struct gm_driver *driver);

/** gm_driver_explain() - write "@call: CUDA_ERROR_NAME (number)" to @text. */
void gm_driver_explain(const struct gm_driver *driver, const char *call, CUresult code, char *text,
		       size_t size);

/** gm_driver_uuid() - write a device's UUID as nvidia-smi does, GPU- or MIG-, in 41 bytes. */
CUresult gm_driver_uuid(const struct gm_driver *driver, CUdevice device, char *text);

/** gm_driver_sticky() - whether @code means that the context is useless until the process ends. */
bool gm_driver_sticky(CUresult code);

#endif
