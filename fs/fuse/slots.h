/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Shared memory that shows which requests a daemon had, at whatever moment it dies.
 *
 * Each worker has a slot, and the kernel puts the beginning of each request straight into it. A
 * slot is not cleared after the reply: the kernel knows which requests it still waits for.
 *
 * A supervisor keeps this memory, so its layout is a stored format; see docs/supervisor.md.
 */
#ifndef GM_FS_FUSE_SLOTS_H
#define GM_FS_FUSE_SLOTS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define GM_SLOTS_VERSION 1
#define GM_SLOTS 8192 /* twice as many as may be parked */
#define GM_SLOT_BYTES 1024

enum gm_slot_state {
	GM_SLOT_FREE,
	GM_SLOT_TAKEN,
	GM_SLOT_PARKED,
	GM_SLOT_BACKLOG, /* a predecessor's request, for a worker to run again */
};

struct gm_slot {
	_Alignas(8) char request[GM_SLOT_BYTES];
};

/**
 * struct gm_slots
 * @suspect: the oldest request that was running when the last @deaths daemons died
 * @init: the session's first request, which is never sent again
 */
struct gm_slots {
	uint32_t version, deaths;
	uint64_t suspect;
	struct gm_slot init;
	_Atomic uint8_t states[GM_SLOTS];
	struct gm_slot slots[GM_SLOTS];
};

/** gm_slot_take() - Return: a free slot, or NULL if there are more workers than there can be. */
struct gm_slot *gm_slot_take(struct gm_slots *slots);

static inline size_t gm_slot_index(const struct gm_slots *slots, const struct gm_slot *slot)
{
	return (size_t)(slot - slots->slots);
}

static inline void gm_slot_set_parked(struct gm_slots *slots, struct gm_slot *slot, bool parked)
{
	slots->states[gm_slot_index(slots, slot)] = parked ? GM_SLOT_PARKED : GM_SLOT_TAKEN;
}

/** gm_slot_receive() - read a request by way of @slot, if any. Return: its size, or an error. */
ssize_t gm_slot_receive(struct gm_slot *slot, int device, char *request, size_t room);

/** gm_slots_refuse() - fail with @err each request that is in a slot and unanswered. */
void gm_slots_refuse(const struct gm_slots *slots, int device, int err);

#endif
