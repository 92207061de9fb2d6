// SPDX-License-Identifier: Apache-2.0
/* NVML. It needs no cuInit(), and sees every device. */
#include <string.h>
#include <strings.h>

#include "cuda/emu/emu.h"

static atomic_int users;

nvmlReturn_t nvmlInit_v2(void)
{
	if (emu.forked || !emu_settings_read() || !emu.device_count)
		return NVML_ERROR_DRIVER_NOT_LOADED;
	users++;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void)
{
	int count = users;

	while (count && !atomic_compare_exchange_weak(&users, &count, count - 1))
		;
	return count ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
	char text[EMU_UUID_TEXT];

	if (!users)
		return NVML_ERROR_UNINITIALIZED;
	if (!uuid || !device)
		return NVML_ERROR_INVALID_ARGUMENT;
	for (int i = 0; i < emu.device_count; i++) {
		emu_device_uuid(&emu.devices[i], text);
		if (!strcasecmp(text, uuid)) {
			*device = (nvmlDevice_t)&emu.devices[i];
			return NVML_SUCCESS;
		}
	}
	return NVML_ERROR_NOT_FOUND;
}

static nvmlReturn_t check(nvmlDevice_t device, const void *result)
{
	if (!users || emu.forked)
		return NVML_ERROR_UNINITIALIZED;
	for (int i = 0; result && i < emu.device_count; i++)
		if (device == (nvmlDevice_t)&emu.devices[i])
			return NVML_SUCCESS;
	return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *count)
{
	nvmlReturn_t err = check((nvmlDevice_t)emu.devices, count);

	if (!err)
		*count = emu.device_count;
	return err;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device)
{
	nvmlDevice_t found = index < GM_EMU_MAX_DEVICES ? (nvmlDevice_t)&emu.devices[index] : NULL;
	nvmlReturn_t err = check(found, device);

	if (!err)
		*device = found;
	return err;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned int size)
{
	nvmlReturn_t err = check(device, uuid);

	if (err || size < EMU_UUID_TEXT)
		return err ?: NVML_ERROR_INSUFFICIENT_SIZE;
	emu_device_uuid((struct emu_device *)device, uuid);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
	struct emu_device *found = (struct emu_device *)device;
	nvmlReturn_t err = check(device, memory);

	if (err)
		return err;
	emu_lock();
	memory->total = found->memory;
	memory->free = emu_device_free(found);
	memory->used = memory->total - memory->free;
	emu_unlock();
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
	nvmlMemory_t plain;
	nvmlReturn_t err = check(device, memory) ?: nvmlDeviceGetMemoryInfo(device, &plain);

	if (!err)
		*memory = (nvmlMemory_v2_t){ memory->version, plain.total, 0, plain.free,
					     plain.used };
	return err;
}

static nvmlReturn_t list_programs(nvmlDevice_t device, bool mps, unsigned int *count,
				  nvmlProcessInfo_t *processes)
{
	const struct emu_device *found = (struct emu_device *)device;
	nvmlReturn_t err = check(device, count) ?: (nvmlReturn_t)found->control->nvml_error;
	nvmlProcessInfo_t list[EMU_MAX_PROCESSES + 1];
	unsigned int length;

	if (err)
		return err;
	emu_lock();
	length = mps ? 0 : emu_client_processes(found, list);
	emu_unlock();
	if (found->control->foreign_pid && found->control->foreign_mps == mps)
		list[length++] =
			emu_process(found->control->foreign_pid, found->control->foreign_bytes);
	if (length > *count)
		err = NVML_ERROR_INSUFFICIENT_SIZE;
	else if (length && !processes)
		err = NVML_ERROR_INVALID_ARGUMENT;
	else if (length)
		memcpy(processes, list, length * sizeof(list[0]));
	*count = length;
	return err;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned int *count,
						     nvmlProcessInfo_t *processes)
{
	return list_programs(device, false, count, processes);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v2(nvmlDevice_t device, unsigned int *count,
							nvmlProcessInfo_t *processes)
{
	return list_programs(device, true, count, processes);
}
