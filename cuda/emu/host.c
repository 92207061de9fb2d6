// SPDX-License-Identifier: Apache-2.0
/* Pinned host memory. Nothing is really locked: a registration is a record that copies consult. */
#include <stdlib.h>

#include "cuda/emu/emu.h"

static void *registrations;

struct emu_registration *emu_host_find(uint64_t address, size_t size)
{
	return emu_span_find(&registrations, address, size);
}

static CUresult remember(struct emu_device *device, void *host, size_t size, bool portable,
			 bool allocated)
{
	struct emu_registration *registration;

	if (emu_host_find((uintptr_t)host, size))
		return emu_refuse(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
				  "the range overlaps a registration");
	registration = malloc(sizeof(*registration));
	if (!registration)
		return CUDA_ERROR_OUT_OF_MEMORY;
	*registration = (struct emu_registration){
		.span = { (uintptr_t)host, size },
		.owner = device,
		.born = ++emu.clock,
		.portable = portable,
		.allocated = allocated,
	};
	if (!emu_span_add(&registrations, &registration->span)) {
		free(registration);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	LIST_INSERT_HEAD(&device->registrations, registration, link);
	emu.registrations++;
	emu.control->registrations++;
	emu_cost_add_bytes(EMU_COST_REGISTER, size);
	return CUDA_SUCCESS;
}

void emu_host_forget(struct emu_registration *registration)
{
	emu_span_remove(&registrations, &registration->span);
	LIST_REMOVE(registration, link);
	emu.registrations--;
	emu.control->registrations--;
	emu_cost_add_bytes(EMU_COST_UNREGISTER, registration->span.size);
	while (registration->users)
		pthread_cond_wait(&emu.quiet, &emu.lock);
	if (registration->allocated)
		munmap(emu_pointer(registration->span.start), registration->span.size);
	free(registration);
}

/* Real pinning faults the pages in. If costs are modelled, do so too, or later copies would pay. */
static CUresult pin(struct emu_device *device, void *host, size_t size, bool portable,
		    bool allocated)
{
	CUresult err = remember(device, host, size, portable, allocated);
	size_t head = (uintptr_t)host % emu.page;

	if (!err && emu.costs[EMU_COST_REGISTER]) {
		emu_unlock();
		madvise((char *)host - head, size + head, MADV_POPULATE_WRITE);
		emu_lock();
	}
	return err;
}

static struct emu_registration *find_base(const void *host, bool allocated)
{
	struct emu_registration *found = emu_host_find((uintptr_t)host, 1);

	if (!found || found->span.start != (uintptr_t)host || found->allocated != allocated)
		return NULL;
	return found;
}

CUresult cuMemHostRegister_v2(void *host, size_t size, unsigned int flags)
{
	EMU_ENTER(cuMemHostRegister_v2);
	const char *obstacle = NULL;
	struct emu_device *device;
	CUresult err;

	if (emu.strict) {
		emu_unlock();
		obstacle = emu_pinnable_check((uintptr_t)host, size);
		emu_lock();
	}
	err = emu_context_current(&device);
	if (err)
		return err;
	if (!host || !size || size > UINTPTR_MAX - (uintptr_t)host || flags > 0xf)
		return emu_invalid("cuMemHostRegister has a bad range or bad flags");
	if (obstacle)
		return emu_invalid(obstacle);
	return pin(device, host, size, flags & CU_MEMHOSTREGISTER_PORTABLE, false);
}

static bool is_mapped(const struct emu_span *span)
{
	size_t head = span->start % emu.page;

	return !msync(emu_pointer(span->start - head), span->size + head, MS_ASYNC);
}

CUresult cuMemHostUnregister(void *host)
{
	EMU_ENTER(cuMemHostUnregister);
	struct emu_registration *registration = find_base(host, false);
	struct emu_device *device;
	CUresult err = emu_context_current(&device);

	if (err)
		return err;
	if (!registration)
		return emu_refuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
				  "the address is not the base of a registration");
	if (emu.strict && !is_mapped(&registration->span))
		err = emu_invalid("memory was unmapped while it was registered");
	emu_host_forget(registration);
	return err;
}

CUresult cuMemHostAlloc(void **host, size_t size, unsigned int flags)
{
	EMU_ENTER(cuMemHostAlloc);
	struct emu_device *device;
	CUresult err = emu_context_current(&device);
	void *start;

	if (err)
		return err;
	if (!host || !size || flags > 0x7)
		return emu_invalid("cuMemHostAlloc has a bad size or bad flags");
	start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (start == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	madvise(start, size, MADV_HUGEPAGE);
	err = pin(device, start, size, flags & CU_MEMHOSTALLOC_PORTABLE, true);
	if (err)
		munmap(start, size);
	else
		*host = start;
	return err;
}

CUresult cuMemFreeHost(void *host)
{
	EMU_ENTER(cuMemFreeHost);
	struct emu_registration *registration;
	struct emu_device *device;
	CUresult err = emu_context_current(&device);

	if (err || !host)
		return err;
	emu_queue_drain(device, NULL);
	registration = find_base(host, true);
	if (!registration)
		return emu_invalid("the address is not from cuMemHostAlloc");
	emu_host_forget(registration);
	return CUDA_SUCCESS;
}
