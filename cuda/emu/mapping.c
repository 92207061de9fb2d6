// SPDX-License-Identifier: Apache-2.0
/*
 * Device addresses. A reservation is inaccessible address space of the process. In fast mode a
 * mapping puts the memory there, with the widest access that any device was granted. In strict
 * mode it is only a record, so the CPU faults on it.
 */
#include <stdlib.h>

#include "cuda/emu/emu.h"

static void *reservations, *mappings;

struct emu_reservation *emu_reservation_create(size_t size, size_t alignment, uint64_t hint)
{
	struct emu_reservation *reservation = calloc(1, sizeof(*reservation));
	char *start;

	if (!reservation)
		return NULL;
	emu_unlock();
	start = emu_pages_reserve(size, alignment, hint);
	emu_lock();
	if (!start)
		goto free_reservation;
	reservation->span = (struct emu_span){ (uintptr_t)start, size };
	if (!emu_span_add(&reservations, &reservation->span))
		goto unmap;
	emu.control->reservations++;
	return reservation;

unmap:
	munmap(start, size);
free_reservation:
	free(reservation);
	return NULL;
}

void emu_reservation_destroy(struct emu_reservation *reservation)
{
	emu_span_remove(&reservations, &reservation->span);
	emu.control->reservations--;
	emu_unlock();
	munmap(emu_pointer(reservation->span.start), reservation->span.size);
	emu_lock();
	free(reservation);
}

/* Map @fd over the span, or with -1 make it inaccessible, in one mmap() so no other can take it. */
static bool overlay(const struct emu_span *span, int fd)
{
	int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;

	return emu.strict || mmap(emu_pointer(span->start), span->size, PROT_NONE,
				  flags | MAP_FIXED, fd, 0) != MAP_FAILED;
}

CUresult emu_mapping_create(struct emu_reservation *reservation, uint64_t address,
			    struct emu_memory *memory, struct emu_mapping **result)
{
	struct emu_mapping *mapping = malloc(sizeof(*mapping));

	if (!mapping)
		return CUDA_ERROR_OUT_OF_MEMORY;
	*mapping = (struct emu_mapping){
		.span = { address, memory->size },
		.reservation = reservation,
		.memory = memory,
		.born = ++emu.clock,
	};
	if (!emu_span_add(&mappings, &mapping->span))
		goto free_mapping;
	if (!overlay(&mapping->span, memory->fd))
		goto remove;
	memory->refs++;
	emu.mappings++;
	emu.control->mappings++;
	emu_cost_add(EMU_COST_MAP);
	*result = mapping;
	return CUDA_SUCCESS;

remove:
	emu_span_remove(&mappings, &mapping->span);
free_mapping:
	free(mapping);
	return CUDA_ERROR_OUT_OF_MEMORY;
}

void emu_mapping_destroy(struct emu_mapping *mapping)
{
	/* Do not wait for queued copies. Any that use this mapping fail when they run. */
	emu_span_remove(&mappings, &mapping->span);
	while (mapping->users)
		pthread_cond_wait(&emu.quiet, &emu.lock);
	emu_unlock();
	overlay(&mapping->span, -1);
	emu_lock();
	emu.mappings--;
	emu.control->mappings--;
	emu_cost_add(EMU_COST_UNMAP);
	emu_memory_put(mapping->memory);
	free(mapping);
}

struct emu_mapping *emu_mapping_find(uint64_t address)
{
	return emu_span_find(&mappings, address, 1);
}

static int protection(uint64_t readers, uint64_t writers)
{
	return (readers ? PROT_READ : 0) | (writers ? PROT_WRITE : 0);
}

CUresult emu_mapping_grant(struct emu_mapping *mapping, uint64_t readers, uint64_t writers)
{
	int before = protection(mapping->readers, mapping->writers);
	int after = protection(readers, writers);

	mapping->readers = readers;
	mapping->writers = writers;
	if (emu.strict || before == after)
		return CUDA_SUCCESS;
	while (mapping->users && before > after)
		pthread_cond_wait(&emu.quiet, &emu.lock);
	if (!mprotect(emu_pointer(mapping->span.start), mapping->span.size, after))
		return CUDA_SUCCESS;
	mapping->readers = mapping->writers = 0;
	return CUDA_ERROR_OUT_OF_MEMORY;
}

bool emu_mapping_allows(const struct emu_mapping *mapping, const struct emu_device *device,
			bool write)
{
	return (write ? mapping->writers : mapping->readers) >> device->index & 1;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
			     unsigned long long flags)
{
	EMU_ENTER(cuMemAddressReserve);
	struct emu_reservation *reservation;

	if (!address || flags || !size || (size | hint) % emu.granularity ||
	    (alignment & (alignment - 1)))
		return emu_invalid("a reservation needs whole granules, aligned to a power of two");
	if (alignment < emu.granularity)
		alignment = emu.granularity;
	reservation = emu_reservation_create(size, alignment, hint);
	if (!reservation)
		return CUDA_ERROR_OUT_OF_MEMORY;
	*address = reservation->span.start;
	return CUDA_SUCCESS;
}

/* The reservation from cuMemAddressReserve() that contains the whole range. */
static struct emu_reservation *reservation_around(uint64_t address, size_t size)
{
	struct emu_reservation *found = emu_span_find(&reservations, address, 1);

	if (!found || found->owner || !size || !emu_span_holds(&found->span, address, size))
		return NULL;
	return found;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
	EMU_ENTER(cuMemAddressFree);
	struct emu_reservation *reservation = reservation_around(address, size);
	struct emu_mapping *mapping;

	if (!reservation || reservation->span.size != size)
		return emu_invalid("only a whole reservation can be freed");
	mapping = emu_span_find(&mappings, address, size);
	if (mapping) {
		CUresult err = emu_device_check(mapping->memory->device);

		return err ? err : emu_invalid("the reservation still has a mapping");
	}
	emu_reservation_destroy(reservation);
	return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
		  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
	EMU_ENTER(cuMemMap);
	struct emu_reservation *reservation = reservation_around(address, size);
	struct emu_mapping *mapping;
	struct emu_memory *memory;
	CUresult err = emu_memory_find(handle, &memory);

	if (err)
		return err;
	if (flags || (address | size) % emu.granularity)
		return emu_invalid("a mapping needs whole granules, and no flags");
	if (offset || size != memory->size)
		return emu_refuse(CUDA_ERROR_NOT_SUPPORTED, "only a whole handle can be mapped");
	if (!reservation)
		return emu_invalid("the mapping is not inside one reservation");
	if (emu_span_find(&mappings, address, size))
		return emu_invalid("the address is mapped already");
	return emu_mapping_create(reservation, address, memory, &mapping);
}

/* Check that the range is exactly covered by whole mappings of one reservation, on live devices. */
static CUresult check_tiling(uint64_t address, size_t size)
{
	if (!reservation_around(address, size))
		return emu_invalid("the range is not inside one reservation");
	while (size) {
		struct emu_mapping *mapping = emu_mapping_find(address);
		CUresult err;

		if (!mapping || mapping->span.start != address || mapping->span.size > size)
			return emu_invalid("the range is not made of whole mappings");
		err = emu_device_check(mapping->memory->device);
		if (err)
			return err;
		address += mapping->span.size;
		size -= mapping->span.size;
	}
	return CUDA_SUCCESS;
}

/* Return the mapping at @address and advance @address past it, or return NULL at @end. */
static struct emu_mapping *next_tile(CUdeviceptr *address, uint64_t end)
{
	struct emu_mapping *mapping = *address < end ? emu_mapping_find(*address) : NULL;

	if (mapping)
		*address += mapping->span.size;
	return mapping;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
	EMU_ENTER(cuMemUnmap);
	CUresult err = check_tiling(address, size);
	const uint64_t end = address + size;
	struct emu_mapping *mapping;

	while (!err && (mapping = next_tile(&address, end)))
		emu_mapping_destroy(mapping);
	return err;
}

static CUresult apply_grants(struct emu_mapping *mapping, const CUmemAccessDesc *grants,
			     size_t count)
{
	uint64_t readers = mapping->readers, writers = mapping->writers;

	if (mapping->memory->refuses_access)
		return CUDA_ERROR_UNKNOWN;
	for (const CUmemAccessDesc *grant = grants; grant < grants + count; grant++) {
		bool write = grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
		bool read = write || grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READ;
		struct emu_device *device;
		uint64_t bit;
		CUresult err;

		if (grant->location.type != CU_MEM_LOCATION_TYPE_DEVICE || (grant->flags && !read))
			return emu_invalid("a grant has a bad location or bad flags");
		err = emu_device_find(grant->location.id, &device);
		if (err)
			return err;
		if (!emu_device_reaches(device, mapping->memory->device))
			return emu_refuse(CUDA_ERROR_INVALID_DEVICE, "a grant is not for a peer");
		bit = (uint64_t)1 << device->index;
		readers = read ? readers | bit : readers & ~bit;
		writers = write ? writers | bit : writers & ~bit;
	}
	emu_cost_add(EMU_COST_SET_ACCESS);
	return emu_mapping_grant(mapping, readers, writers);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *grants,
			size_t count)
{
	EMU_ENTER(cuMemSetAccess);
	CUresult err = grants && count ? check_tiling(address, size) : emu_invalid("no grant");
	const uint64_t end = address + size;
	struct emu_mapping *mapping;

	while (!err && (mapping = next_tile(&address, end)))
		err = apply_grants(mapping, grants, count);
	return err;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
			CUdeviceptr address)
{
	EMU_ENTER_WORK(cuMemGetAccess);
	const struct emu_mapping *mapping = emu_mapping_find(address);
	struct emu_device *device;
	CUresult err;

	if (!flags || !location || !mapping)
		return emu_invalid("cuMemGetAccess needs a location and a mapped address");
	err = emu_device_find(location->id, &device);
	if (!err && emu_mapping_allows(mapping, device, true))
		*flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
	else if (!err)
		*flags = emu_mapping_allows(mapping, device, false);
	return err;
}
