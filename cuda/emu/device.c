// SPDX-License-Identifier: Apache-2.0
/* Devices: their attributes, their memory usage, and their fatal errors. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cuda/emu/emu.h"

CUresult emu_device_find(CUdevice ordinal, struct emu_device **device)
{
	if (ordinal < 0 || ordinal >= emu.visible_count)
		return emu_refuse(CUDA_ERROR_INVALID_DEVICE, "there is no such device");
	*device = emu.visible[ordinal];
	return CUDA_SUCCESS;
}

CUresult emu_device_lost(struct emu_device *device)
{
	if (!device->sticky)
		device->sticky = (CUresult)device->control->sticky;
	return device->sticky;
}

CUresult emu_device_check(struct emu_device *device)
{
	/* Wait for running copies, because a caller that sees the error may free its buffers. */
	while (emu_device_lost(device) && device->copying)
		pthread_cond_wait(&emu.quiet, &emu.lock);
	return device->sticky;
}

bool emu_device_reaches(const struct emu_device *device, const struct emu_device *other)
{
	return device == other || (device->peer_group && device->peer_group == other->peer_group);
}

/* A UUID is the same in every process. Its first byte differs by device, so short prefixes work. */
static CUuuid uuid_of(const struct emu_device *device)
{
	CUuuid uuid;

	memcpy(uuid.bytes, "\0gpumem-emulator", sizeof(uuid.bytes));
	uuid.bytes[0] = (char)(0xa0 + device->index);
	return uuid;
}

void emu_device_uuid(const struct emu_device *device, char text[EMU_UUID_TEXT])
{
	CUuuid uuid = uuid_of(device);

	text = stpcpy(text, device->mig ? "MIG" : "GPU");
	for (size_t i = 0; i < sizeof(uuid.bytes); i++) {
		if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10)
			*text++ = '-';
		text += snprintf(text, 3, "%02x", (unsigned char)uuid.bytes[i]);
	}
}

static uint64_t less(uint64_t amount, uint64_t taken)
{
	return amount > taken ? amount - taken : 0;
}

uint64_t emu_device_room(const struct emu_device *device)
{
	return less(less(less(device->memory, device->used), emu_usage_total(device)),
		    device->control->foreign_bytes);
}

bool emu_device_fits(const struct emu_device *device, uint64_t bytes)
{
	return bytes <= less(emu_device_room(device), device->control->hidden_bytes);
}

uint64_t emu_device_free(struct emu_device *device)
{
	uint64_t own, shared;

	emu_memory_reap();
	own = emu_device_room(device);
	shared = emu_client_room(device);
	/* The page cache is reported as used, although allocations can take it. */
	return less(MIN(own, shared), device->integrated ? device->page_cache : 0);
}

bool emu_device_charge(struct emu_charge *charge)
{
	struct gm_emu_device *control = charge->device->control;
	uint64_t total, peak = control->peak_bytes;

	if (!emu_device_fits(charge->device, charge->bytes) || !emu_client_charge(charge))
		return false;
	charge->device->used += charge->bytes;
	total = atomic_fetch_add(&control->bytes, charge->bytes) + charge->bytes;
	while (peak < total && !atomic_compare_exchange_weak(&control->peak_bytes, &peak, total))
		;
	return true;
}

void emu_device_refund(struct emu_charge *charge)
{
	emu_client_refund(charge);
	charge->device->used -= charge->bytes;
	charge->device->control->bytes -= charge->bytes;
}

/* The checks that every device query begins with. */
static CUresult ask(const void *answer, CUdevice ordinal, struct emu_device **device)
{
	return answer ? emu_device_find(ordinal, device) : emu_invalid("a result pointer is NULL");
}

CUresult cuDeviceGetCount(int *count)
{
	EMU_ENTER(cuDeviceGetCount);

	if (!count)
		return emu_invalid("a result pointer is NULL");
	*count = emu.visible_count;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	EMU_ENTER(cuDeviceGet);
	struct emu_device *found;
	CUresult err = ask(device, ordinal, &found);

	if (!err)
		*device = ordinal;
	return err;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
	EMU_ENTER(cuDeviceGetName);
	struct emu_device *found;
	CUresult err = ask(size > 0 ? name : NULL, device, &found);

	if (!err && emu.slowdown)
		snprintf(name, size, "Emulated GPU, modelled, slowed %d times", (int)emu.slowdown);
	else if (!err)
		snprintf(name, size, "Emulated GPU");
	return err;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
	EMU_ENTER(cuDeviceGetUuid_v2);
	struct emu_device *found;
	CUresult err = ask(uuid, device, &found);

	if (!err)
		*uuid = uuid_of(found);
	return err;
}

/* For a MIG instance, this older call returns the UUID of the whole GPU. */
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
	EMU_ENTER(cuDeviceGetUuid);
	struct emu_device *found;
	CUresult err = ask(uuid, device, &found);

	if (err)
		return err;
	*uuid = uuid_of(found);
	if (found->mig)
		uuid->bytes[1] = 'G';
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device)
{
	EMU_ENTER(cuDeviceGetPCIBusId);
	struct emu_device *found;
	CUresult err = ask(size > 0 ? id : NULL, device, &found);

	/* The driver uses upper case here, unlike sysfs. */
	if (!err)
		snprintf(id, size, "%04X:%02X:00.0", (unsigned int)found->pci_domain,
			 (unsigned int)found->pci_bus);
	return err;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
	EMU_ENTER(cuDeviceTotalMem_v2);
	struct emu_device *found;
	CUresult err = ask(bytes, device, &found);

	if (!err)
		*bytes = found->memory;
	return err;
}

static CUresult describe(const struct emu_device *device, CUdevice_attribute attribute, int *value)
{
	const struct {
		CUdevice_attribute attribute;
		int64_t value;
	} facts[] = {
		{ CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device->sms },
		{ CU_DEVICE_ATTRIBUTE_INTEGRATED, device->integrated },
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device->compute_mode },
		{ CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, device->pci_domain },
		{ CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device->pci_bus },
		{ CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 0 },
		{ CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT, 2 },
		{ CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1 },
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8 },
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0 },
		{ CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 1 },
		{ CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device->vmm },
		{ CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
		  device->exports },
		{ CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device->rdma != 0 },
		{ CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device->numa_node },
	};

	for (size_t i = 0; i < EMU_COUNT(facts); i++) {
		if (facts[i].attribute == attribute) {
			*value = (int)facts[i].value;
			return CUDA_SUCCESS;
		}
	}
	/* Programs probe for attributes, so an unknown one is not a violation. */
	return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
	EMU_ENTER(cuDeviceGetAttribute);
	struct emu_device *found;
	CUresult err = ask(value, device, &found);

	return err ? err : describe(found, attribute, value);
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
	EMU_ENTER(cuDeviceCanAccessPeer);
	struct emu_device *a, *b;
	CUresult err = ask(can, device, &a);

	if (!err)
		err = emu_device_find(peer, &b);
	if (!err)
		*can = a != b && emu_device_reaches(a, b);
	return err;
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice device,
				 CUdevice peer)
{
	EMU_ENTER(cuDeviceGetP2PAttribute);
	struct emu_device *a, *b;
	CUresult err = ask(value, device, &a);

	if (!err)
		err = emu_device_find(peer, &b);
	if (err)
		return err;
	if (a == b)
		return emu_refuse(CUDA_ERROR_INVALID_DEVICE, "a device is not its own peer");
	if (attribute == CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK)
		*value = abs(a->index - b->index) - 1;
	else if (attribute == CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED)
		*value = emu_device_reaches(a, b);
	else
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}
