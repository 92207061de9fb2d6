/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The core's records in the journal. This is a stored format, which docs/journal.md describes:
 * fields are only ever added at the end, and no number changes its meaning.
 */
#ifndef GM_CORE_MEM_RECORDS_H
#define GM_CORE_MEM_RECORDS_H

#include "common/journal.h"

enum gm_core_record {
	GM_RECORD_CORE = GM_RECORDS_CORE,
	GM_RECORD_DEVICE,
	GM_RECORD_USER,
	GM_RECORD_RESERVE,
	GM_RECORD_ALLOC,
	GM_RECORD_PIECE,
	GM_RECORD_EXTENT,
	GM_RECORD_CHUNK,
	GM_RECORD_SLIDE,
	GM_CORE_RECORDS_END,
};

struct gm_record_core {
	uint64_t generation;
};

/* @given_limit and @given_headroom are gm_device_config's, and the others those in force. */
struct gm_record_device {
	uint32_t index, granule;
	uint64_t limit, given_limit, headroom, given_headroom;
	uint64_t user_size, user_hold;
	char gpu[48];
};

struct gm_record_user {
	uint32_t device, uid;
	uint64_t size, hold;
};

struct gm_record_reserve {
	uint32_t device, has_context;
	uint64_t owner_id, bytes, cap, until;
};

#define GM_ALLOC_PIN 1u
#define GM_ALLOC_DELETED 2u
#define GM_ALLOC_FINALIZED 4u
#define GM_ALLOC_DISCARDED 8u
#define GM_ALLOC_EXPORTED 16u
#define GM_ALLOC_WRITABLE 32u /* a client could write it */
#define GM_ALLOC_FLAGS 63u

struct gm_record_alloc {
	uint64_t handle, generation, version, size;
	uint32_t start, uid, pin_uid, errors;
	uint32_t flags, unused;
};

#define GM_PIECE_SMALL 1u
#define GM_PIECE_UNSYNCED 2u /* a write has returned, and its upload has not succeeded yet */
#define GM_PIECE_FLAGS 3u

/* @valid leaves out whatever an unfinished copy is the first to write. */
struct gm_record_piece {
	uint64_t offset;
	gm_slot alloc;
	uint32_t size, valid, flags;
	gm_slot extent; /* or 0 */
	uint32_t extent_offset;
	gm_slot chunk; /* or 0 */
	uint32_t chunk_offset, stage_size, unused;
};

/* The descriptor of an extent or a chunk is kept under the number of its slot. */
struct gm_record_extent {
	uint32_t device, size;
	uint32_t exported, unused;
};

#define GM_CHUNK_WARM UINT32_MAX

struct gm_record_chunk {
	uint32_t device; /* or GM_CHUNK_WARM */
	uint32_t size;
	uint32_t on_disk, unused;
};

/* A stage on its way to the place that its piece's record names already. */
struct gm_record_slide {
	gm_slot from_chunk, to_chunk;
	uint32_t from, to;
	uint32_t size, done;
};

#endif
