// SPDX-License-Identifier: Apache-2.0
/*
 * Physical memory and its handles. Each is a sealed memfd, so that it crosses to another process
 * as the driver's descriptors do. The file is a few bytes longer than the memory: they are never
 * touched, and their number tells an importer which device it is on.
 *
 * Each export opens the file anew and takes a shared lock, which the kernel keeps for as long as
 * any descriptor or mapping made from that export exists, anywhere. The creator's device stays
 * charged until it can take an exclusive lock. A client (machine.h) leaves that to its server. A
 * server that imports memory takes the charge on, as a daemon does from the one that it replaces.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>

#include "cuda/emu/emu.h"

static SLIST_HEAD(, emu_memory) lingering;

/* The driver's handles cost no descriptor, so programs do not expect to run out. */
static void raise_descriptor_limit(void)
{
	struct rlimit limit;

	if (!getrlimit(RLIMIT_NOFILE, &limit)) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_NOFILE, &limit);
	}
}

int emu_memory_file(off_t size)
{
	int fd = memfd_create("gpumem-emu", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	if (fd < 0)
		return -1;
	if (ftruncate(fd, size) || fcntl(fd, F_ADD_SEALS, EMU_SEALS)) {
		close(fd);
		return -1;
	}
	return fd;
}

static char *map_view(int fd, size_t size)
{
	char *view = emu_pages_reserve(size, EMU_HUGE_PAGE, 0);

	if (!view)
		return NULL;
	if (mmap(view, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
		munmap(view, size);
		return NULL;
	}
	madvise(view, size, MADV_DONTFORK);
	return view;
}

/* Takes ownership of @fd, even on failure. */
static struct emu_memory *wrap(struct emu_device *device, size_t size, int fd)
{
	struct emu_memory *memory;

	if (fd < 0)
		return NULL;
	memory = calloc(1, sizeof(*memory) + size / EMU_HUGE_PAGE + 1);
	if (!memory)
		goto close_file;
	if (emu.strict) {
		memory->view = map_view(fd, size);
		if (!memory->view)
			goto free_memory;
	}
	memory->device = device;
	memory->size = size;
	memory->fd = fd;
	memory->refs = 1;
	pthread_mutex_init(&memory->warming, NULL);
	return memory;

free_memory:
	free(memory);
close_file:
	close(fd);
	return NULL;
}

static void destroy(struct emu_memory *memory)
{
	memory->charge.fd = NULL;
	emu_unlock();
	if (memory->view)
		munmap(memory->view, memory->size);
	if (memory->fd >= 0)
		close(memory->fd);
	emu_lock();
	if (memory->charge.device)
		emu_device_refund(&memory->charge);
	if (memory->inherited)
		memory->device->used -= memory->size;
	pthread_mutex_destroy(&memory->warming);
	free(memory);
}

static bool held_elsewhere(const struct emu_memory *memory)
{
	return memory->exported && flock(memory->fd, LOCK_EX | LOCK_NB);
}

static void retire(struct emu_memory *memory)
{
	if (!emu_client_follows_file(&memory->charge) && held_elsewhere(memory))
		SLIST_INSERT_HEAD(&lingering, memory, link);
	else
		destroy(memory);
}

void emu_memory_reap(void)
{
	struct emu_memory *memory = SLIST_FIRST(&lingering), *next;

	SLIST_INIT(&lingering);
	for (; memory; memory = next) {
		next = SLIST_NEXT(memory, link);
		retire(memory);
	}
}

CUresult emu_memory_create(struct emu_device *device, size_t size, bool exportable,
			   struct emu_memory **memory)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct emu_memory *made;

	pthread_once(&once, raise_descriptor_limit);
	emu_memory_reap();
	if (!emu_device_fits(device, size))
		return CUDA_ERROR_OUT_OF_MEMORY;
	emu_unlock();
	made = wrap(device, size, emu_memory_file((off_t)size + 1 + device->index));
	emu_lock();
	if (!made)
		return CUDA_ERROR_OUT_OF_MEMORY;
	made->exportable = exportable;
	made->charge = (struct emu_charge){ .device = device,
					    .bytes = size,
					    .fd = exportable ? &made->fd : NULL };
	if (!emu_device_charge(&made->charge)) {
		made->charge.device = NULL;
		destroy(made);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	emu_cost_add(EMU_COST_CREATE);
	*memory = made;
	return CUDA_SUCCESS;
}

void emu_memory_put(struct emu_memory *memory)
{
	if (!--memory->refs)
		retire(memory);
}

struct emu_memory *emu_memory_adopt(struct emu_device *device, size_t size, int fd)
{
	struct emu_memory *memory = wrap(device, size, fd);

	if (memory)
		memory->imported = true;
	return memory;
}

static void release(struct emu_memory *memory)
{
	if (memory->refs > 1 && !memory->exportable && memory->fd >= 0) {
		close(memory->fd);
		memory->fd = -1;
	}
	emu_memory_put(memory);
}

CUresult emu_memory_find(CUmemGenericAllocationHandle handle, struct emu_memory **memory)
{
	*memory = emu_id_find(EMU_ID_MEMORY, handle);
	return *memory ? emu_device_check((*memory)->device) : emu_invalid("no such memory handle");
}

static CUresult publish(struct emu_memory *memory, CUmemGenericAllocationHandle *handle)
{
	uint64_t id = emu_id_add(EMU_ID_MEMORY, memory);

	if (!id) {
		emu_memory_put(memory);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	*handle = memory->id = id;
	memory->retains = 1;
	emu.handles++;
	emu.control->handles++;
	return CUDA_SUCCESS;
}

static CUresult check_properties(const CUmemAllocationProp *prop, struct emu_device **device)
{
	CUresult err;

	if (!prop || prop->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
	    prop->location.type != CU_MEM_LOCATION_TYPE_DEVICE || prop->win32HandleMetaData)
		return emu_invalid("the properties do not describe pinned device memory");
	err = emu_device_find(prop->location.id, device);
	if (err)
		return err;
	if (!(*device)->vmm)
		return CUDA_ERROR_NOT_SUPPORTED;
	if (prop->requestedHandleTypes > (*device)->exports)
		return CUDA_ERROR_NOT_SUPPORTED;
	if (prop->allocFlags.gpuDirectRDMACapable && !(*device)->rdma)
		return emu_refuse(CUDA_ERROR_INVALID_DEVICE, "the device cannot do RDMA");
	return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
				       CUmemAllocationGranularity_flags option)
{
	EMU_ENTER(cuMemGetAllocationGranularity);
	struct emu_device *device;
	CUresult err = check_properties(prop, &device);

	if (err)
		return err;
	if (!granularity || option > CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)
		return emu_invalid("cuMemGetAllocationGranularity has a bad argument");
	*granularity = emu.granularity;
	return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
		     const CUmemAllocationProp *prop, unsigned long long flags)
{
	EMU_ENTER(cuMemCreate);
	struct emu_device *device;
	struct emu_memory *memory;
	CUresult err = check_properties(prop, &device);

	if (err)
		return err;
	if (!handle || flags || !size || size % emu.granularity)
		return emu_invalid("cuMemCreate needs whole granules, and no flags");
	err = emu_device_check(device);
	if (!err)
		err = emu_memory_create(device, size, prop->requestedHandleTypes, &memory);
	if (err)
		return err;
	memory->refuses_access =
		prop->allocFlags.gpuDirectRDMACapable && device->rdma == EMU_RDMA_BROKEN;
	return publish(memory, handle);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	EMU_ENTER(cuMemRelease);
	struct emu_memory *memory;
	CUresult err = emu_memory_find(handle, &memory);

	if (err || --memory->retains)
		return err;
	emu_id_remove(handle);
	emu.handles--;
	emu.control->handles--;
	emu_cost_add(EMU_COST_RELEASE);
	release(memory);
	return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
	EMU_ENTER(cuMemRetainAllocationHandle);
	const struct emu_mapping *mapping = emu_mapping_find((uintptr_t)address);

	/* Programs use this call to tell the two kinds of memory apart, so it is no violation. */
	if (!handle || !mapping || mapping->reservation->owner)
		return CUDA_ERROR_INVALID_VALUE;
	if (!mapping->memory->retains) {
		mapping->memory->refs++;
		return publish(mapping->memory, handle);
	}
	mapping->memory->retains++;
	*handle = mapping->memory->id;
	return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
						CUmemGenericAllocationHandle handle)
{
	EMU_ENTER(cuMemGetAllocationPropertiesFromHandle);
	struct emu_memory *memory;
	CUresult err =
		prop ? emu_memory_find(handle, &memory) : emu_invalid("a result pointer is NULL");

	if (!err)
		*prop = (CUmemAllocationProp){
			.type = CU_MEM_ALLOCATION_TYPE_PINNED,
			.requestedHandleTypes = memory->exportable || memory->imported,
			.location = { CU_MEM_LOCATION_TYPE_DEVICE, memory->device->ordinal },
		};
	return err;
}

/* The driver does not promise close-on-exec, so strict mode leaves it off. */
static int reopen(int fd, int lock)
{
	char path[32];
	int copy;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	copy = open(path, O_RDWR | (emu.strict ? 0 : O_CLOEXEC));
	if (copy < 0)
		/* Without /proc, sharing works, but the memory counts as free too early. */
		return fcntl(fd, emu.strict ? F_DUPFD : F_DUPFD_CLOEXEC, 0);
	flock(copy, lock | LOCK_NB);
	return copy;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
				      CUmemAllocationHandleType type, unsigned long long flags)
{
	EMU_ENTER(cuMemExportToShareableHandle);
	struct emu_memory *memory;
	CUresult err = emu_memory_find(handle, &memory);
	int copy;

	if (err)
		return err;
	if (!fd || flags || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !memory->exportable)
		return emu_invalid("the memory was not created for export as a descriptor");
	memory->exported = true;
	memory->refs++;
	emu_unlock();
	/* Fill untouched pages with garbage now, because an importer cannot tell which they are. */
	if (emu.strict)
		emu_pages_warm(&(struct emu_place){ memory, memory->view, 0 }, memory->size);
	copy = reopen(memory->fd, LOCK_SH);
	/* This lock, of another kind, ends with the exporter. */
	if (!memory->device->outlives)
		fcntl(memory->fd, F_OFD_SETLK, &(struct flock){ .l_type = F_RDLCK });
	emu_lock();
	emu_memory_put(memory);
	if (copy < 0)
		return CUDA_ERROR_OPERATING_SYSTEM;
	emu_cost_add(EMU_COST_EXPORT);
	*(int *)fd = copy;
	return CUDA_SUCCESS;
}

static CUresult identify(intptr_t fd, struct emu_device **device, size_t *size)
{
	int seals = fd == (int)fd ? fcntl((int)fd, F_GET_SEALS) : -1;
	struct stat st;
	size_t index;

	if (seals < 0 || (seals & EMU_SEALS) != EMU_SEALS || fstat((int)fd, &st) ||
	    (size_t)st.st_size <= emu.granularity)
		return emu_invalid("the value is not an exported descriptor");
	index = (st.st_size - 1) % emu.granularity;
	if (index >= (size_t)emu.device_count || emu.devices[index].ordinal < 0)
		return CUDA_ERROR_INVALID_DEVICE;
	*device = &emu.devices[index];
	*size = st.st_size - 1 - index;
	return emu_device_check(*device);
}

static bool exporter_lives(int fd)
{
	struct flock lock = { .l_type = F_WRLCK };

	return !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

/* Count imported memory as a creator would: with a file of its own, until no export is left. */
static struct emu_memory *inherit(struct emu_device *device, size_t size, int fd)
{
	struct emu_memory *memory = emu_memory_adopt(device, size, reopen(fd, LOCK_UN));

	if (!memory)
		return NULL;
	fcntl(memory->fd, F_SETFD, FD_CLOEXEC);
	memory->inherited = memory->exported = true;
	device->used += size;
	return memory;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
					CUmemAllocationHandleType type)
{
	EMU_ENTER(cuMemImportFromShareableHandle);
	struct emu_device *device;
	struct emu_memory *memory;
	size_t size;
	CUresult err;

	if (!handle || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
		return emu_invalid("only descriptors can be imported");
	err = identify((intptr_t)fd, &device, &size);
	if (err)
		return err;
	if (!device->outlives && !exporter_lives((int)(intptr_t)fd))
		return CUDA_ERROR_INVALID_VALUE;
	if (emu.serving)
		memory = inherit(device, size, (int)(intptr_t)fd);
	else
		memory = emu_memory_adopt(device, size,
					  fcntl((int)(intptr_t)fd, F_DUPFD_CLOEXEC, 0));
	if (!memory)
		return CUDA_ERROR_OUT_OF_MEMORY;
	emu_cost_add(EMU_COST_IMPORT);
	return publish(memory, handle);
}
