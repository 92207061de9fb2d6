// SPDX-License-Identifier: Apache-2.0
/* Legacy IPC. A handle names the exporter's descriptor, which the importer opens through /proc. */
#include <stdio.h>
#include <string.h>
#include <sys/file.h>

#include "cuda/emu/emu.h"

struct address {
	uint64_t inode, requested;
	int pid, fd;
};

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
	EMU_ENTER(cuIpcGetMemHandle);
	const struct emu_mapping *mapping = emu_mapping_find(address);
	struct stat st;

	if (!handle || !mapping || !emu_alloc_is_plain(mapping->reservation))
		return emu_invalid("legacy IPC takes only memory from cuMemAlloc");
	if (fstat(mapping->memory->fd, &st))
		return CUDA_ERROR_OPERATING_SYSTEM;
	mapping->memory->exported = true;
	memset(handle, 0, sizeof(*handle));
	memcpy(handle,
	       &(struct address){ st.st_ino, mapping->reservation->requested, getpid(),
				  mapping->memory->fd },
	       sizeof(struct address));
	/* As for any export, an importer cannot tell which pages are still untouched. */
	if (emu.strict)
		emu_pages_warm(&(struct emu_place){ mapping->memory, mapping->memory->view, 0 },
			       mapping->memory->size);
	return CUDA_SUCCESS;
}

static int open_exported(const struct address *where)
{
	char path[48];
	struct stat st;

	snprintf(path, sizeof(path), "/proc/%d/fd/%d", where->pid, where->fd);
	if (where->pid == getpid() || stat(path, &st) || st.st_ino != where->inode)
		return -1;
	return open(path, O_RDWR | O_CLOEXEC);
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags)
{
	EMU_ENTER(cuIpcOpenMemHandle_v2);
	struct emu_device *device;
	struct emu_memory *memory;
	struct address where;
	CUresult err = emu_context_current(&device);
	int fd;

	if (err || !address || flags > 1)
		return err ?: emu_invalid("cuIpcOpenMemHandle has a bad argument");
	memcpy(&where, &handle, sizeof(where));
	fd = open_exported(&where);
	if (fd < 0)
		return emu_refuse(CUDA_ERROR_INVALID_HANDLE, "no other process has that memory");
	flock(fd, LOCK_SH | LOCK_NB);
	memory = emu_memory_adopt(device, emu_round_up(where.requested, emu.page), fd);
	return memory ? emu_alloc_map(memory, where.requested, address) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
	EMU_ENTER(cuIpcCloseMemHandle);
	const struct emu_mapping *mapping = emu_mapping_find(address);

	if (!mapping || !mapping->reservation->owner || !mapping->memory->imported)
		return emu_invalid("the address is not from cuIpcOpenMemHandle");
	return emu_alloc_drain_and_free(address);
}
