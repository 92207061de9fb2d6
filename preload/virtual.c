// SPDX-License-Identifier: Apache-2.0
/*
 * cuMemCreate(), and the program's own mappings. The program's handle stands for a file, and each
 * cuMemMap() attaches that file at the program's addresses. The driver sees only the extents, so
 * no handle of ours may reach it, and none of an extent may reach the program.
 */
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <search.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "preload/heap.h"

/**
 * struct memory - what a handle stands for. The handle is its address.
 * @file: NULL if it was imported, and then @fd is the file
 * @handles: the program's references
 * @views: its mappings, and the calls that are using it
 */
struct memory {
	CUmemAllocationProp prop;
	uint64_t size;
	struct gm_file *file;
	int fd;
	unsigned int handles, views;
};

static void *memories;

static int compare(const void *a, const void *b)
{
	return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

/* Return: NULL if @handle is the driver's. Otherwise the caller must put() it. */
static struct memory *get(CUmemGenericAllocationHandle handle)
{
	struct memory **found;
	struct memory *memory;

	gm_real();
	gm_lock();
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	found = gm_run.forked ? NULL : tfind((void *)(uintptr_t)handle, &memories, compare);
	memory = found ? *found : NULL;
	if (memory)
		memory->views++;
	gm_unlock();
	return memory;
}

static void destroy(struct memory *memory)
{
	if (memory->file)
		gm_file_free(memory->file);
	else
		close(memory->fd);
	free(memory);
}

static void put(struct memory *memory)
{
	bool last;

	gm_lock();
	last = !--memory->views && !memory->handles;
	if (last)
		tdelete(memory, &memories, compare);
	gm_unlock();
	if (last)
		destroy(memory);
}

/* Takes over the file of @model. */
static CUresult new_handle(CUmemGenericAllocationHandle *handle, const struct memory *model)
{
	struct memory *memory = malloc(sizeof(*memory));
	bool listed;

	if (memory) {
		*memory = *model;
		memory->handles = 1;
	}
	gm_lock();
	listed = memory && tsearch(memory, &memories, compare);
	gm_unlock();
	if (listed) {
		*handle = (uintptr_t)memory;
		return CUDA_SUCCESS;
	}
	free(memory);
	if (model->file)
		gm_file_free(model->file);
	else
		close(model->fd);
	return CUDA_ERROR_OUT_OF_MEMORY;
}

static int gpu_of(const CUmemAllocationProp *prop)
{
	return prop && prop->location.type == CU_MEM_LOCATION_TYPE_DEVICE ? prop->location.id : -1;
}

/* Fabric handles, compression and the memory of sparse arrays are the driver's. */
static bool can_be_file(const CUmemAllocationProp *prop, size_t size)
{
	size_t granule;

	return gpu_of(prop) >= 0 && prop->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
	       !(prop->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) &&
	       !prop->win32HandleMetaData && !prop->allocFlags.compressionType &&
	       !prop->allocFlags.usage &&
	       !GM_REAL(cuMemGetAllocationGranularity, &granule, prop,
			CU_MEM_ALLOC_GRANULARITY_MINIMUM) &&
	       size && !(size % granule) && gm_session_mount();
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
		     const CUmemAllocationProp *prop, unsigned long long flags)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;
	struct gm_retry retry = { .done = gm_frees.done };
	struct gm_file *file;
	int err;

	gm_real();
	if (!gm_run.all) {
		gm_warn_once(&said,
			     "the program calls cuMemCreate, as PyTorch's expandable segments do",
			     "without --all, that memory will not be files");
	} else if (handle && !flags && can_be_file(prop, size)) {
		do
			err = gm_file_new(gpu_of(prop), size, "cuMemCreate", NULL, &file);
		while (gm_free_flush(err, &retry));
		if (!err)
			return new_handle(
				handle,
				&(struct memory){ .prop = *prop, .size = size, .file = file });
		if (gm_file_refuses(err))
			return CUDA_ERROR_OUT_OF_MEMORY;
	}
	return GM_WITH_ROOM(gpu_of(prop), size, GM_REAL(cuMemCreate, handle, size, prop, flags));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	struct memory *memory = get(handle);
	bool had;

	if (!memory)
		return GM_REAL(cuMemRelease, handle);
	gm_lock();
	had = memory->handles;
	memory->handles -= had;
	gm_unlock();
	put(memory);
	return had ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult map(struct memory *memory, CUdeviceptr address)
{
	struct gm_range *view = malloc(sizeof(*view));
	struct gm_file *file;
	int err;

	if (!view)
		return CUDA_ERROR_OUT_OF_MEMORY;
	err = memory->file ? gm_file_map(memory->file->handle, -1, address, false, &file) :
			     gm_file_map(0, memory->fd, address, true, &file);
	if (err) {
		free(view);
		/* EIO is the driver's refusal of the addresses. */
		if (err == -EIO)
			return CUDA_ERROR_INVALID_VALUE;
		return gm_file_report(err, "cuMemMap fails");
	}
	*view = (struct gm_range){
		.address = address,
		.size = memory->size,
		.asked = memory->size,
		.kind = GM_RANGE_VIEW,
		.ordinal = memory->prop.location.id,
		.file = file,
		.owner = memory,
	};
	gm_lock();
	gm_range_add(view);
	memory->views++;
	gm_unlock();
	if (memory->file)
		gm_file_relabel(memory->file, address, true);
	return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
		  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
	struct memory *memory;
	struct gm_range other;
	CUresult code;

	/* The driver cannot see a mapping that is swapped out. */
	if (gm_range_first(address, size, &other))
		return CUDA_ERROR_INVALID_VALUE;
	memory = get(handle);
	if (!memory)
		return GM_REAL(cuMemMap, address, size, offset, handle, flags);
	if (!address || flags || size > memory->size)
		code = CUDA_ERROR_INVALID_VALUE;
	else
		code = offset || size < memory->size ? CUDA_ERROR_NOT_SUPPORTED :
						       map(memory, address);
	put(memory);
	return code;
}

/* Return: whether every range of ours at these addresses is a view that lies wholly in them. */
static bool has_only_whole_views(CUdeviceptr address, CUdeviceptr end)
{
	struct gm_range view;

	for (; address < end && gm_range_first(address, end - address, &view);
	     address = view.address + view.size)
		if (view.kind != GM_RANGE_VIEW || view.address < address ||
		    view.size > end - view.address)
			return false;
	return address <= end;
}

static void unmap(CUdeviceptr address)
{
	struct memory *memory = NULL;
	struct gm_range *view;

	gm_lock();
	view = gm_range_at(address);
	if (view && view->kind == GM_RANGE_VIEW) {
		memory = view->owner;
		view->kind = GM_RANGE_FREEING;
	}
	gm_unlock();
	if (!memory)
		return;
	gm_range_release(view);
	if (memory->file)
		gm_file_relabel(memory->file, address, false);
	put(memory);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
	const CUdeviceptr end = address + size;
	CUresult code = CUDA_SUCCESS;
	struct gm_range view;

	if (!gm_range_first(address, size, &view))
		return GM_REAL(cuMemUnmap, address, size);
	if (!has_only_whole_views(address, end))
		return CUDA_ERROR_INVALID_VALUE;
	for (; !code && gm_range_first(address, end - address, &view);
	     address = view.address + view.size) {
		if (view.address > address)
			code = GM_REAL(cuMemUnmap, address, view.address - address);
		if (!code)
			unmap(view.address);
	}
	return code || address == end ? code : GM_REAL(cuMemUnmap, address, end - address);
}

static CUresult remember(const struct gm_range *view, const CUmemAccessDesc *grants, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (grants[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
		    gpumem_private_access(view->file->buffer, grants[i].location.id,
					  grants[i].flags))
			return CUDA_ERROR_OUT_OF_MEMORY;
	return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *grants,
			size_t count)
{
	const CUdeviceptr end = address + size;
	struct gm_range view;
	CUresult code;

	if (!gm_range_first(address, size, &view))
		return GM_REAL(cuMemSetAccess, address, size, grants, count);
	if (!has_only_whole_views(address, end))
		return CUDA_ERROR_INVALID_VALUE;
	code = gm_gate_enter();
	if (code)
		return code;
	code = GM_REAL(cuMemSetAccess, address, size, grants, count);
	for (; !code && gm_range_first(address, end - address, &view);
	     address = view.address + view.size)
		code = remember(&view, grants, count);
	gm_gate_leave();
	return code;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
	struct gm_range range;

	return gm_range_first(address, size, &range) ? CUDA_ERROR_INVALID_VALUE :
						       GM_REAL(cuMemAddressFree, address, size);
}

/* As with the driver, only memory from cuMemCreate() has a handle. */
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
	const struct gm_range *range;
	struct memory *memory = NULL;

	gm_real();
	gm_lock();
	range = gm_range_at((uintptr_t)address);
	if (range && range->kind == GM_RANGE_VIEW && handle) {
		memory = range->owner;
		memory->handles++;
		*handle = (uintptr_t)memory;
	}
	gm_unlock();
	if (!range)
		return GM_REAL(cuMemRetainAllocationHandle, handle, address);
	return memory ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
						CUmemGenericAllocationHandle handle)
{
	struct memory *memory = get(handle);

	if (!memory)
		return GM_REAL(cuMemGetAllocationPropertiesFromHandle, prop, handle);
	if (prop)
		*prop = memory->prop;
	put(memory);
	return prop ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUmemAllocationHandleType gm_virtual_handle_types(const struct gm_range *view)
{
	return ((const struct memory *)view->owner)->prop.requestedHandleTypes;
}

/* Sharing */

/* Somebody may have put another file under its name. Return: -1 unless it is still there. */
static int open_by_name(const struct gm_file *file)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;
	struct gpumem_ioc_stat stat = { .handle = file->handle };
	char path[PATH_MAX];
	int fd;

	if (gpumem_temp_path(gm_session_mount(), file->handle, path, sizeof(path)))
		return -1;
	fd = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
	if (fd >= 0 && !ioctl(fd, GPUMEM_IOC_STAT, &stat))
		return fd;
	if (fd >= 0 || errno == ENOENT)
		gm_warn_once(&said, "the file of that memory has been moved or deleted",
			     "it cannot be exported");
	if (fd >= 0)
		close(fd);
	return -1;
}

/* A file of several extents has no descriptor of the driver's, so the file itself is handed out. */
static int descriptor_of(const struct memory *memory)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;
	int fd;

	if (!memory->file)
		return fcntl(memory->fd, F_DUPFD_CLOEXEC, 0);
	fd = gpumem_private_export(memory->file->buffer);
	if (fd != -E2BIG)
		return fd;
	gm_warn_once(&said, "the program exports memory that lies in several extents",
		     "only programs under gpumem run can import it");
	return open_by_name(memory->file);
}

static CUresult export(struct memory *memory, int *result)
{
	CUresult code = memory->file ? gm_file_hold(memory->file,
						    "exported by cuMemExportToShareableHandle") :
				       CUDA_SUCCESS;
	const int fd = code ? -1 : descriptor_of(memory);

	if (fd < 0)
		return code ?: CUDA_ERROR_OPERATING_SYSTEM;
	*result = fd;
	return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
				      CUmemAllocationHandleType type, unsigned long long flags)
{
	struct memory *memory = get(handle);
	CUresult code = CUDA_ERROR_INVALID_VALUE;

	if (!memory)
		return GM_REAL(cuMemExportToShareableHandle, fd, handle, type, flags);
	if (fd && !flags && type && type == memory->prop.requestedHandleTypes)
		code = export(memory, fd);
	put(memory);
	return code;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
					CUmemAllocationHandleType type)
{
	struct memory model = {
		.prop = { .type = CU_MEM_ALLOCATION_TYPE_PINNED,
			  .requestedHandleTypes = type,
			  .location.type = CU_MEM_LOCATION_TYPE_DEVICE },
	};
	const int fd = (int)(intptr_t)shared;
	struct gpumem_ioc_stat file = { 0 };
	struct statfs system;
	int count;

	if (!handle || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstatfs(fd, &system) ||
	    system.f_type != FUSE_SUPER_MAGIC || ioctl(fd, GPUMEM_IOC_STAT, &file) ||
	    GM_REAL(cuDeviceGetCount, &count) || !gm_session_mount())
		return GM_REAL(cuMemImportFromShareableHandle, handle, shared, type);
	model.size = file.size;
	model.prop.location.id = gpumem_device_ordinal(gm_session_mount(), file.device);
	if (model.prop.location.id < 0)
		return CUDA_ERROR_INVALID_DEVICE;
	model.fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	return model.fd < 0 ? CUDA_ERROR_OPERATING_SYSTEM : new_handle(handle, &model);
}

/*
 * Return: false if @handle is the driver's. Otherwise the memory is held firmly, and its part from
 * @offset on is at @address, where it can be bound in place of the handle.
 */
static bool locate(CUmemGenericAllocationHandle handle, size_t offset, size_t size,
		   CUdeviceptr *address, CUresult *code)
{
	struct memory *memory = get(handle);

	if (!memory)
		return false;
	if (!memory->file)
		*code = CUDA_ERROR_NOT_SUPPORTED;
	else if (offset > memory->size || size > memory->size - offset)
		*code = CUDA_ERROR_INVALID_VALUE;
	else
		*code = gm_file_hold(memory->file, GM_MULTICAST);
	if (!*code)
		*address = gpumem_buffer_pointer(memory->file->buffer) + offset;
	put(memory);
	return true;
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle group, size_t at,
			    CUmemGenericAllocationHandle handle, size_t offset, size_t size,
			    unsigned long long flags)
{
	CUdeviceptr address;
	CUresult code;

	if (!locate(handle, offset, size, &address, &code))
		return GM_REAL(cuMulticastBindMem, group, at, handle, offset, size, flags);
	return code ?: GM_REAL(cuMulticastBindAddr, group, at, address, size, flags);
}

CUresult cuMulticastBindMem_v2(CUmemGenericAllocationHandle group, CUdevice device, size_t at,
			       CUmemGenericAllocationHandle handle, size_t offset, size_t size,
			       unsigned long long flags)
{
	CUdeviceptr address;
	CUresult code;

	if (!locate(handle, offset, size, &address, &code))
		return GM_REAL(cuMulticastBindMem_v2, group, device, at, handle, offset, size,
			       flags);
	return code ?: GM_REAL(cuMulticastBindAddr_v2, group, device, at, address, size, flags);
}

CUresult cuLogicalEndpointBindMem(CUlogicalEndpointId endpoint, CUdevice device, cuuint64_t at,
				  CUmemGenericAllocationHandle handle, cuuint64_t offset,
				  cuuint64_t size, unsigned long long flags)
{
	CUdeviceptr address;
	CUresult code;

	if (!locate(handle, offset, size, &address, &code))
		return GM_REAL(cuLogicalEndpointBindMem, endpoint, device, at, handle, offset, size,
			       flags);
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	return code  ?:
		       GM_REAL(cuLogicalEndpointBindAddr, endpoint, device, at,
			       (void *)(uintptr_t)address, size, flags);
}
