// SPDX-License-Identifier: Apache-2.0
/*
 * The copy engines. Addresses are looked up when a copy runs, not when it is queued, so memory
 * that went away in between is a fault even if something else is there now.
 *
 * A slowed link is not modelled by sleeping during the copy. Each copy books a time slot in its
 * direction, first come first served, and counts as finished once its bytes have moved and its slot
 * has ended. A thread that is scheduled late therefore does not slow the link, as long as work is
 * queued.
 */
#include <sys/param.h>

#include "cuda/emu/emu.h"

/* The source or the destination of one part of a copy. */
struct side {
	struct emu_place place;
	unsigned int *users; /* of the mapping or registration, if any */
};

static bool find_host(struct side *side, const struct emu_work *work, uint64_t address)
{
	struct emu_registration *registration;

	side->place.base = emu_pointer(address);
	if (!work->copy.pinned)
		return true;
	registration = emu_host_find(address, 1);
	if (!registration || registration->born > work->born)
		return false;
	side->users = &registration->users;
	return true;
}

/* Also reduces @size so that the range ends within the mapping. */
static bool find_device(struct side *side, const struct emu_work *work, uint64_t address,
			const struct emu_device *device, bool write, size_t *size)
{
	struct emu_mapping *mapping = emu_mapping_find(address);

	if (!mapping || mapping->born > work->born || !emu_mapping_allows(mapping, device, write))
		return false;
	side->place.memory = mapping->memory;
	side->place.base = emu.strict ? mapping->memory->view : emu_pointer(mapping->span.start);
	side->place.offset = address - mapping->span.start;
	side->users = &mapping->users;
	*size = MIN(*size, mapping->span.size - side->place.offset);
	return true;
}

static bool find_sides(struct side *to, struct side *from, const struct emu_device *device,
		       const struct emu_work *work, size_t done, size_t *size)
{
	const struct emu_copy *copy = &work->copy;

	if (copy->direction == GM_EMU_DOWNLOAD ?
		    !find_host(to, work, copy->to + done) :
		    !find_device(to, work, copy->to + done, device, true, size))
		return false;
	if (copy->direction == GM_EMU_UPLOAD)
		return find_host(from, work, copy->from + done);
	return copy->direction == GM_EMU_FILL ||
	       find_device(from, work, copy->from + done, device, false, size);
}

static void count_users(struct emu_device *device, const struct side *to, const struct side *from,
			int change)
{
	device->copying += change;
	if (to->users)
		*to->users += change;
	if (from->users)
		*from->users += change;
}

static CUresult check_source(const struct side *from)
{
	return from->place.memory ? emu_device_lost(from->place.memory->device) : CUDA_SUCCESS;
}

void emu_engine_run(struct emu_device *device, const struct emu_work *work)
{
	const struct emu_copy *copy = &work->copy;

	if (!emu_device_lost(device))
		device->sticky = copy->fault;
	for (size_t done = 0, size; done < copy->size && !emu_device_lost(device); done += size) {
		struct side to = { 0 }, from = { 0 };

		size = copy->size - done;
		if (!find_sides(&to, &from, device, work, done, &size))
			device->sticky =
				emu_refuse(CUDA_ERROR_ILLEGAL_ADDRESS,
					   work->kind == EMU_WORK_COPY ?
						   "memory went away under a queued copy" :
						   "a kernel touched memory that it cannot reach");
		else
			device->sticky = check_source(&from);
		if (device->sticky)
			return;
		count_users(device, &to, &from, 1);
		emu_unlock();
		if (copy->direction == GM_EMU_FILL)
			emu_pages_fill(&to.place, copy->value, size);
		else
			emu_pages_copy(&to.place, &from.place, size);
		if (work->kind == EMU_WORK_COPY)
			device->control->copied[copy->direction] += size;
		emu_lock();
		count_users(device, &to, &from, -1);
		pthread_cond_broadcast(&emu.quiet);
	}
}

void emu_engine_book(struct emu_stream *stream, const struct emu_copy *copy)
{
	uint64_t knob = stream->device->control->bandwidth[copy->direction];
	double bandwidth = knob ? (double)knob : emu_cost_bandwidth(copy->direction);
	uint64_t *link_free = &stream->device->link_free[copy->direction];
	uint64_t start;

	if (bandwidth == 0)
		return;
	start = emu_now();
	start = MAX(start, emu_cost_due());
	start = MAX(start, MAX(*link_free, stream->deadline));
	*link_free = start + (uint64_t)((double)copy->size * EMU_NS_PER_SECOND / bandwidth);
	stream->deadline = *link_free;
}

static bool overlap(uint64_t a, size_t a_size, uint64_t b, size_t b_size)
{
	return a < b + b_size && b < a + a_size;
}

static bool writes_source(const struct emu_copy *writer, const struct emu_copy *reader)
{
	return reader->direction != GM_EMU_FILL &&
	       overlap(writer->to, writer->size, reader->from, reader->size);
}

bool emu_engine_conflict(const struct emu_copy *a, const struct emu_copy *b)
{
	return overlap(a->to, a->size, b->to, b->size) || writes_source(a, b) ||
	       writes_source(b, a);
}
