// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/slots.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>

#include "fs/fuse/compat.h"

struct gm_slot *gm_slot_take(struct gm_slots *slots)
{
	for (unsigned int i = 0; i < GM_SLOTS; i++) {
		uint8_t state = GM_SLOT_FREE;

		if (slots->states[i] != state ||
		    !atomic_compare_exchange_strong(&slots->states[i], &state, GM_SLOT_TAKEN))
			continue;
		/* A read that is killed in a page fault fails its request, so fault now. */
		memset(&slots->slots[i], 0, sizeof(slots->slots[i]));
		return &slots->slots[i];
	}
	return NULL;
}

ssize_t gm_slot_receive(struct gm_slot *slot, int device, char *request, size_t room)
{
	const struct iovec parts[] = {
		{ slot ? slot->request : request, GM_SLOT_BYTES },
		{ request + GM_SLOT_BYTES, room - GM_SLOT_BYTES },
	};
	ssize_t size = readv(device, parts, 2);

	if (size > 0 && slot)
		memcpy(request, slot->request, MIN((size_t)size, GM_SLOT_BYTES));
	return size < 0 ? -errno : size;
}

void gm_slots_refuse(const struct gm_slots *slots, int device, int err)
{
	for (unsigned int i = 0; i < GM_SLOTS; i++)
		if (slots->states[i] != GM_SLOT_FREE)
			gm_compat_refuse(device, (const void *)slots->slots[i].request, err);
}
