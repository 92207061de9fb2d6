// SPDX-License-Identifier: Apache-2.0
/* What the operator does: it takes room away in every manner, and replaces the shared files. */
#include <dirent.h>

#include "tests/ipc/rig.h"
#include "tests/soak/soak.h"

static void linger(struct actor *actor)
{
	usleep(below(actor, 40000));
}

static bool lower_limit(struct actor *actor)
{
	char path[PATH_SIZE], limit[32];

	snprintf(path, sizeof(path), "sys/dev%u/limit", (unsigned int)below(actor, DEVICES));
	snprintf(limit, sizeof(limit), "%u", (unsigned int)below(actor, DEVICE_LIMIT));
	ASSERT_EQ(0, text_write(path, limit));
	linger(actor);
	snprintf(limit, sizeof(limit), "%u", (unsigned int)DEVICE_LIMIT);
	ASSERT_EQ(0, text_write(path, limit));
	return true;
}

/* Of the GPU's memory, which is twice the limit, so much that files must make way. */
static bool take(struct actor *actor, gm_emu_word *knob)
{
	*knob = DEVICE_LIMIT + below(actor, DEVICE_LIMIT);
	linger(actor);
	linger(actor);
	*knob = 0;
	return true;
}

static bool neighbour(struct actor *actor)
{
	return take(actor, &world->emu->devices[below(actor, DEVICES)].foreign_bytes);
}

static bool hidden_neighbour(struct actor *actor)
{
	return take(actor, &world->emu->devices[below(actor, DEVICES)].hidden_bytes);
}

static bool make_room(struct actor *actor)
{
	int ctl = file_open("sys/ctl", O_RDWR);
	int err = CALL(ctl, MAKE_ROOM, room, below(actor, 2) ? GPUMEM_IOC_CLEAR_PINS : 0,
		       below(actor, DEVICES), DEVICE_LIMIT + below(actor, DEVICE_LIMIT),
		       .hold_ms = 1000);

	linger(actor);
	close(ctl);
	return fitted(actor, err);
}

static bool evict_device(struct actor *actor)
{
	return fitted(actor, -gpumem_device_evict(actor->mount, below(actor, DEVICES)));
}

static bool compact(struct actor *actor)
{
	return fitted(actor, -gpumem_device_compact(actor->mount, below(actor, DEVICES)));
}

static bool sweep(struct actor *actor)
{
	int count = gpumem_sweep(actor->mount, below(actor, DEVICES));

	ASSERT_LE(0, count);
	return count;
}

/* Behind the back of a client, which may be changing that very file. */
static bool move_a_file(struct actor *actor)
{
	const char *path = world->slots[below(actor, CLIENTS)][below(actor, SLOTS)].path;
	int err = below(actor, 2) ? -gpumem_evict(path) : -gpumem_prefetch(path);

	return err != ENOENT && err != EBUSY && fitted(actor, err);
}

/* As ls -l does. The kernel then knows of the clients' temporary directories. */
static bool list(struct actor *actor)
{
	DIR *dir = opendir(below(actor, 2) ? "dev0" : "dev1");
	const struct dirent *entry;
	struct stat st;

	ASSERT_TRUE(dir);
	while ((entry = readdir(dir)))
		ASSERT_TRUE(!fstatat(dirfd(dir), entry->d_name, &st, 0) || errno == ENOENT);
	closedir(dir);
	return true;
}

static bool replace_shared(struct actor *actor)
{
	char path[PATH_SIZE], draft[PATH_SIZE + sizeof(".new")];
	size_t size = any_size(actor, MAX_SIZE);

	shared_path(actor, path);
	snprintf(draft, sizeof(draft), "%s.new", path);
	if (!stored(actor, file_make(draft, size, (unsigned int)size))) {
		ASSERT_OK(unlink(draft));
		return false;
	}
	ASSERT_OK(rename(draft, path));
	linger(actor);
	return true;
}

const struct action operator_actions[] = {
	{ "lower limit", lower_limit, 2 },
	{ "neighbour", neighbour, 1 },
	{ "hidden neighbour", hidden_neighbour, 1 },
	{ "make room", make_room, 2 },
	{ "evict device", evict_device, 1 },
	{ "compact", compact, 2 },
	{ "sweep", sweep, 2 },
	{ "move others' file", move_a_file, 8 },
	{ "list", list, 2 },
	{ "replace shared", replace_shared, 6 },
	{ NULL },
};
