/* SPDX-License-Identifier: Apache-2.0 */
/* The emulator's kernels, which are host functions. A program that has some includes this. */
#ifndef GM_CUDA_EMU_KERNEL_H
#define GM_CUDA_EMU_KERNEL_H

#include <stdbool.h>

#include "cuda/abi_programs.h"

#define GM_EMU_MAX_ARGUMENTS 8

/**
 * struct gm_emu_launch - what a running kernel is given.
 * @read: copies from device memory. Like @write, it returns false if the memory is not mapped with
 *	that access, or was mapped after the launch. That is fatal to the device.
 */
struct gm_emu_launch {
	uint64_t arguments[GM_EMU_MAX_ARGUMENTS];
	bool (*read)(void *to, CUdeviceptr from, size_t size);
	bool (*write)(CUdeviceptr to, const void *from, size_t size);
};

/**
 * struct gm_emu_kernel - what a CUfunction points to.
 * @run: called once for a launch, whatever its grid. It must not call the driver.
 * @arguments: how many it takes. Each has 64 bits.
 */
struct gm_emu_kernel {
	void (*run)(const struct gm_emu_launch *launch);
	unsigned int arguments;
};

/*
 * The emulator exports `void gpumem_emu_touch(CUdeviceptr address, unsigned char value)`. This
 * thread's next call that could queue work on device memory, emulated or not, then ignores its
 * arguments and queues a write of that byte on the legacy stream.
 */
#define GM_EMU_TOUCH "gpumem_emu_touch"

#endif
