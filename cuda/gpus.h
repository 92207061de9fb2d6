/* SPDX-License-Identifier: Apache-2.0 */
/* Loading a CUDA driver, and the GPUs that it finds. Call it after any fork. */
#ifndef GM_CUDA_GPUS_H
#define GM_CUDA_GPUS_H

#include "core/backend.h"

struct gm_cuda;

struct gm_cuda_config {
	const char *driver; /* "auto", "cuda", "emu" or a library's path */
	unsigned int copy_streams; /* for each direction of file I/O, 1 to 4 */
	bool sync_copies; /* finish each copy before submit() returns */
	unsigned int emu_devices; /* 0 leaves the emulator's own setting; so do the next two */
	uint64_t emu_memory;
	bool emu_strict;
	const char *emu_costs; /* "h100" or a file's path; NULL leaves the emulator's own setting */
	bool emu_share; /* let other processes share the emulated GPUs' memory */
};

struct gm_cuda_info {
	const char *kind; /* "cuda" or "emu" */
	const char *path; /* of the library that was loaded */
	const char *fallback; /* why "auto" took the emulator, or NULL */
	const char *emu_shared; /* the settings by which others share the emulator, or NULL */
	int version; /* 13000 is 13.0 */
	unsigned int gpu_count;
	bool host_pointers; /* the CPU can use device pointers */
};

struct gm_gpu_info {
	unsigned int ordinal;
	char name[128];
	char uuid[41]; /* as nvidia-smi prints it: GPU-xxxxxxxx-... */
	char pci[16];
	int numa_node; /* -1 if unknown */
	int major, minor; /* the compute capability */
	unsigned int sms;
	uint64_t memory, granularity;
	bool exclusive; /* a context of ours would lock others out */
	bool integrated; /* its memory is the host's */
	const char *unusable; /* the feature that it lacks, as a phrase, or NULL */
	const unsigned int *peers; /* the ordinals that it reaches, closest first */
	unsigned int peer_count;
};

extern const struct gm_backend gm_cuda_backend;

/** gm_cuda_load() - load the driver and list its GPUs. On an error @why names cause and remedy. */
int gm_cuda_load(const struct gm_cuda_config *config, struct gm_cuda **cuda, char *why,
		 size_t why_size);

/** gm_cuda_unload() - once every GPU is closed. NULL is fine. */
void gm_cuda_unload(struct gm_cuda *cuda);

const struct gm_cuda_info *gm_cuda_describe(const struct gm_cuda *cuda);
struct gm_gpu *gm_cuda_gpu(struct gm_cuda *cuda, unsigned int ordinal);
const struct gm_gpu_info *gm_gpu_describe(const struct gm_gpu *gpu);

/** gm_gpu_probe() - the free memory now, through a brief context if there is no other way. */
int gm_gpu_probe(struct gm_gpu *gpu, uint64_t *free_bytes);

/**
 * gm_cuda_trial_export() - the first half of the trial of whether exported memory outlives its
 * exporter: export some that holds a known pattern. Nothing is freed, so kill the process next.
 *
 * Return: a descriptor, or a negative errno.
 */
int gm_cuda_trial_export(struct gm_cuda *cuda);

/** gm_cuda_trial_check() - the second half, in another process: whether @fd still has the pattern.
 */
bool gm_cuda_trial_check(struct gm_cuda *cuda, int fd);

/** gm_gpu_has_context() - whether the GPU is open. */
bool gm_gpu_has_context(struct gm_gpu *gpu);

/** gm_gpu_context_us() - the microseconds that its latest context took to make, or 0. */
uint64_t gm_gpu_context_us(struct gm_gpu *gpu);

/** gm_gpu_uses_rdma() - whether new memory gets the RDMA flag. The first may turn that off. */
bool gm_gpu_uses_rdma(struct gm_gpu *gpu);

/**
 * gm_gpu_last_error() - the call and code that lost the GPU, or else the latest that failed.
 *
 * Return: false, and an empty @text, if none has.
 */
bool gm_gpu_last_error(struct gm_gpu *gpu, char *text, size_t size);

#endif
