// SPDX-License-Identifier: Apache-2.0
/* What each error code is called, what it means, and whether a device survives it. */
#include "cuda/emu/emu.h"

/* clang-format off */
#define PASSING(code, text) { #code, text, code, false }
#define STICKY(code, text) { #code, text, code, true }
/* clang-format on */

static const struct error {
	const char *name, *text;
	CUresult code;
	bool sticky;
} errors[] = {
	PASSING(CUDA_SUCCESS, "no error"),
	PASSING(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
	PASSING(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
	PASSING(CUDA_ERROR_NOT_INITIALIZED, "the driver is not initialized"),
	PASSING(CUDA_ERROR_DEINITIALIZED, "the driver is shutting down"),
	PASSING(CUDA_ERROR_STUB_LIBRARY, "the driver is a stub"),
	PASSING(CUDA_ERROR_DEVICE_UNAVAILABLE, "the device is busy or unavailable"),
	PASSING(CUDA_ERROR_NO_DEVICE, "there is no device"),
	PASSING(CUDA_ERROR_INVALID_DEVICE, "invalid device"),
	PASSING(CUDA_ERROR_INVALID_CONTEXT, "invalid context"),
	STICKY(CUDA_ERROR_ECC_UNCORRECTABLE, "uncorrectable memory error"),
	PASSING(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "the devices are not peers"),
	STICKY(CUDA_ERROR_NVLINK_UNCORRECTABLE, "uncorrectable NVLink error"),
	STICKY(CUDA_ERROR_CONTAINED, "the device contained a fault"),
	PASSING(CUDA_ERROR_OPERATING_SYSTEM, "a system call failed"),
	PASSING(CUDA_ERROR_INVALID_HANDLE, "invalid handle"),
	PASSING(CUDA_ERROR_ILLEGAL_STATE, "not in a state for that"),
	PASSING(CUDA_ERROR_NOT_FOUND, "not found"),
	PASSING(CUDA_ERROR_NOT_READY, "not ready"),
	STICKY(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal memory access"),
	STICKY(CUDA_ERROR_LAUNCH_TIMEOUT, "a launch timed out"),
	PASSING(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
	PASSING(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context is destroyed"),
	STICKY(CUDA_ERROR_ASSERT, "an assertion failed on the device"),
	PASSING(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "the memory is already registered"),
	PASSING(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "the memory is not registered"),
	STICKY(CUDA_ERROR_HARDWARE_STACK_ERROR, "stack error on the device"),
	STICKY(CUDA_ERROR_ILLEGAL_INSTRUCTION, "illegal instruction"),
	STICKY(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"),
	STICKY(CUDA_ERROR_INVALID_ADDRESS_SPACE, "wrong address space"),
	STICKY(CUDA_ERROR_INVALID_PC, "invalid program counter"),
	STICKY(CUDA_ERROR_LAUNCH_FAILED, "a launch failed"),
	STICKY(CUDA_ERROR_TENSOR_MEMORY_LEAK, "a kernel kept tensor memory"),
	PASSING(CUDA_ERROR_NOT_PERMITTED, "not permitted"),
	PASSING(CUDA_ERROR_NOT_SUPPORTED, "not supported"),
	PASSING(CUDA_ERROR_SYSTEM_NOT_READY, "the system is not ready"),
	PASSING(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "the library and the kernel module differ"),
	PASSING(CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE, "no forward compatibility here"),
	STICKY(CUDA_ERROR_MPS_CLIENT_TERMINATED, "the MPS server ended this client"),
	PASSING(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not permitted during a capture"),
	PASSING(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error spoiled the capture"),
	PASSING(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for a capture"),
	PASSING(CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture"),
	PASSING(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture"),
	STICKY(CUDA_ERROR_EXTERNAL_DEVICE, "an external device failed"),
	STICKY(CUDA_ERROR_UNKNOWN, "unknown error"),
};

static const struct error *find(CUresult code)
{
	static const struct error none;

	for (size_t i = 0; i < EMU_COUNT(errors); i++)
		if (errors[i].code == code)
			return &errors[i];
	return &none;
}

static CUresult answer(const char **out, const char *text)
{
	if (out)
		*out = text;
	return out && text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

bool emu_error_is_sticky(CUresult code)
{
	return find(code)->sticky;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
	return answer(name, find(error)->name);
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
	return answer(text, find(error)->text);
}
