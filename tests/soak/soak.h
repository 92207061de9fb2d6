/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The soak test. Each actor is a process that picks actions at random: clients on files of their
 * own, an operator who steers the devices, and a gremlin in the driver. The supervisor kills
 * clients in mid-action and starts successors, so all that an actor knows is in shared memory.
 */
#ifndef GM_TESTS_SOAK_SOAK_H
#define GM_TESTS_SOAK_SOAK_H

#include <stdio.h>
#include <sys/param.h>

#include "include/gpumem.h"
#include "tests/fs/mount.h"

#define DEVICES 2
#define WORKERS 4 /* of the daemon */
#define CLIENTS 6
#define SLOTS 8 /* of each client; slot N lies on device N % DEVICES */
#define SHARED_FILES 4 /* which the operator replaces while every user reads them */
/* Small granules bring many extents, regions and evictions for few bytes copied. */
#define GRANULE KIB(256)
#define DEVICE_LIMIT MIB(8)
#define MAX_SIZE ((size_t)MIB(3))
#define PATH_SIZE 64

struct image {
	bool exists;
	size_t size;
	char data[MAX_SIZE];
};

/* How far a change may have got if it fails, or its client dies. */
enum doubt {
	CERTAIN,
	WHOLE, /* it has happened, or not */
	BYTES, /* each byte is old or new, and the size between the two */
	OR_ZEROS, /* the same, but bytes past the old end may still be zeros */
};

/** struct slot - a path, what it holds, and what a change under way would make of it. */
struct slot {
	char path[PATH_SIZE];
	atomic_uint state; /* 2 * the doubt, plus the index of the present image */
	uint64_t crashes; /* the world's, as it was when that change began */
	struct image images[2];
};

struct actor {
	char name[16];
	uid_t uid;
	uint64_t random;
	uint64_t weather, crashes; /* the world's, as they were when the action began */
	const char *doing;
	struct gpumem *mount;
	struct slot *slots; /* a client's */
	char dirs[DEVICES][PATH_SIZE / 2];
};

/** struct action - @run returns whether it did all that it set out to do. */
struct action {
	const char *name;
	bool (*run)(struct actor *actor);
	unsigned int weight;
};

/* Each ends with an entry that has no name. */
extern const struct action file_actions[], tool_actions[], gpu_actions[];
extern const struct action operator_actions[], fault_actions[], crash_actions[];

struct world {
	struct gm_emu_control *emu; /* the daemon's */
	_Atomic uint64_t weather; /* rises as faults begin and end, so it is odd during them */
	_Atomic uint64_t crashes; /* likewise, for the daemon's death and the next one's start */
	_Atomic uint64_t checked_bytes, lost_writes;
	atomic_bool resting;
	bool supervised; /* the daemon is killed, which leaves the counts in @emu too high */
	struct slot slots[CLIENTS][SLOTS];
};

extern struct world *world;

/* Choices */

static inline uint64_t below(struct actor *actor, uint64_t bound)
{
	return th_random(&actor->random) % bound;
}

/** any_size() - from 1 to @most: as often a block's as several extents'. */
size_t any_size(struct actor *actor, size_t most);

/** any_file() - one of the client's files, or NULL if it has none. */
struct slot *any_file(struct actor *actor);

/** any_vacancy() - a slot with no file, on @device; one is removed if need be, but not @keep. */
struct slot *any_vacancy(struct actor *actor, unsigned int device, const struct slot *keep);

static inline unsigned int slot_device(const struct actor *actor, const struct slot *slot)
{
	return (unsigned int)(slot - actor->slots) % DEVICES;
}

/* Outcomes. An error is a positive errno, and one that has no excuse ends the test. */

/** in_storm() - whether the driver may have failed since the action began. */
bool in_storm(const struct actor *actor);

/** worked() - Return: whether @err is 0. A fault excuses an error. */
bool worked(struct actor *actor, int err);

/** fitted() - the same, for what needs room, which there may not be. */
bool fitted(struct actor *actor, int err);

/** stored() - the same, for writes and their close(): a crash of the daemon excuses EIO. */
bool stored(struct actor *actor, int err);

/* The model */

extern struct image no_file; /* not const, which would put its bytes in the program */

static inline struct image *slot_now(struct slot *slot)
{
	return &slot->images[slot->state & 1];
}

/** slot_draft() - a copy of the present image, or of @like, to describe a change in. */
struct image *slot_draft(struct slot *slot, const struct image *like);

/** slot_begin() - the draft is ready, and the file is about to change. */
void slot_begin(struct slot *slot, enum doubt doubt);

/** slot_end() - check the file: against the draft if @done, else as the doubt allows. */
bool slot_end(struct actor *actor, struct slot *slot, bool done);

/** slot_check() - check the file, and settle any doubt. */
void slot_check(struct actor *actor, struct slot *slot);

void slot_remove(struct actor *actor, struct slot *slot);

/** image_resize() - as truncate(), and make it exist. */
void image_resize(struct image *image, size_t size);

/** image_scribble() - put fresh bytes there, growing it if need be. */
void image_scribble(struct actor *actor, struct image *image, size_t offset, size_t size);

/** expect_bytes() - @seen is @size bytes of the file @what, which should be @expected. */
void expect_bytes(struct actor *actor, const char *what, const char *expected, const char *seen,
		  size_t size);

/** read_all() - an open file's contents, until the next call. It outlasts any fault. */
const struct image *read_all(struct actor *actor, int fd);

/** expect_open_file() - @fd holds exactly @image. */
void expect_open_file(struct actor *actor, const char *what, int fd, const struct image *image);

/** shared_path() - any of the shared files. */
void shared_path(struct actor *actor, char path[PATH_SIZE]);

/** shared_image() - what a shared file of this size holds, until the next call. */
const struct image *shared_image(size_t size);

/* What the daemon holds: footprint.c */

struct footprint {
	uint64_t heap; /* anonymous memory, stacks included, apart from... */
	uint64_t buffers; /* ...what is mapped for copies and staging */
	uint64_t descriptors, threads, free_names;
};

struct footprint footprint_at_start(struct mount *mount);
void footprint_print(const char *when, struct footprint footprint);

/** footprint_expect() - the daemon comes back to @before. */
void footprint_expect(struct mount *mount, struct footprint before);

#endif
