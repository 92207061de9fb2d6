/* SPDX-License-Identifier: Apache-2.0 */
/* What the emulator's tests share: the library, loaded afresh in each case, and shorthands. */
#ifndef GM_TESTS_EMU_RIG_H
#define GM_TESTS_EMU_RIG_H

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "cuda/emu/control.h"
#include "tests/harness.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GRANULE (2 * MIB)
#define RIG_MEMORY (64 * MIB) /* of each of the two devices, unless the case sets its own */
#define POSIX_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define READ_ONLY CU_MEM_ACCESS_FLAGS_PROT_READ
#define READ_WRITE CU_MEM_ACCESS_FLAGS_PROT_READWRITE

#define OK(call) ASSERT_EQ(0, call)

/* The call fails with @code, and counts as one broken rule. */
#define REFUSED(code, call)                             \
	do {                                            \
		uint64_t before = ctl->violations;      \
		EXPECT_EQ(code, call);                  \
		EXPECT_EQ(before + 1, ctl->violations); \
		ctl->violations = before;               \
	} while (0)
#define INVALID(call) REFUSED(CUDA_ERROR_INVALID_VALUE, call)

/* Cases of this fixture run in both modes, and break no rule but through REFUSED(). */
#define BOTH_MODES(name)                                     \
	FIXTURE(name){};                                     \
	FIXTURE_VARIANT(name)                                \
	{                                                    \
		bool strict;                                 \
	};                                                   \
	FIXTURE_VARIANT_ADD(name, fast){ .strict = false };  \
	FIXTURE_VARIANT_ADD(name, strict){ .strict = true }; \
	FIXTURE_SETUP(name)                                  \
	{                                                    \
		rig_load(variant->strict);                   \
	}                                                    \
	FIXTURE_TEARDOWN(name)                               \
	{                                                    \
		EXPECT_EQ(0, ctl->violations);               \
	}

/* clang-format off */
#define RIG_CUDA(name, parameters) extern CUresult (*name) parameters;
#define RIG_NVML(name, parameters) extern nvmlReturn_t (*name) parameters;
GM_CUDA_FUNCTIONS(RIG_CUDA)
GM_CUDA_PROGRAM_FUNCTIONS(RIG_CUDA)
GM_CUDA_LOOKUP_FUNCTIONS(RIG_CUDA)
GM_CUDA_COMPUTE_FUNCTIONS(RIG_CUDA)
GM_CUDA_PER_THREAD_FUNCTIONS(RIG_CUDA)
GM_NVML_FUNCTIONS(RIG_NVML)
GM_NVML_PROGRAM_FUNCTIONS(RIG_NVML)
/* clang-format on */
extern int (*host_pointers)(void);
extern struct gm_emu_control *ctl;

/** rig_load() - load the library and map its control file. Settings can still change. */
void rig_load(bool strict);
void rig_set(const char *setting, const char *value);
/** rig_start() - cuInit(), and make device 0's context current. */
CUcontext rig_start(void);
CUcontext rig_enter(CUdevice device);

CUmemAllocationProp rig_properties(CUdevice device);
CUmemGenericAllocationHandle rig_create(CUdevice device, size_t size);
CUdeviceptr rig_reserve(size_t size);
CUresult rig_grant(CUdeviceptr address, size_t size, CUdevice device, CUmemAccess_flags flags);
/** rig_map() - map @handle for device 0 to read and write, and release it. */
CUdeviceptr rig_map(CUmemGenericAllocationHandle handle, size_t size);
/** rig_memory() - create memory on device 0 and rig_map() it. */
CUdeviceptr rig_memory(size_t size);
/** rig_pages() - pageable memory filled with @value; rig_pinned() is the same, registered. */
unsigned char *rig_pages(size_t size, int value);
unsigned char *rig_pinned(size_t size, int value);
CUstream rig_stream(void);
/** rig_record() - a new event, recorded on @stream. */
CUevent rig_record(CUstream stream);
/** rig_hold() - stall @stream until the result is posted. */
sem_t *rig_hold(CUstream stream);
/** rig_peek() - one byte of the device, through the legacy stream. */
int rig_peek(CUdeviceptr address);
size_t rig_free_bytes(void);

/** rig_in_child() - run @body in a forked child. Return: its wait status. */
int rig_in_child(void (*body)(void));
/** rig_stderr_of() - what @body prints, run in a child that then exits. */
const char *rig_stderr_of(void (*body)(void));

static inline unsigned char *rig_pointer(CUdeviceptr address)
{
	return (unsigned char *)(uintptr_t)address;
}

#endif
