// SPDX-License-Identifier: Apache-2.0
/* What clients do through the library: attaches, leases, temporaries and working sets. */
#include <limits.h>

#include "tests/soak/soak.h"

#define WAIT_MS 20

static void expect_buffer(struct actor *actor, struct gpumem_buffer *buffer,
			  const struct image *image)
{
	static char seen[MAX_SIZE];

	ASSERT_EQ(image->size, gpumem_buffer_size(buffer));
	ASSERT_EQ(0, gpumem_read(buffer, 0, seen, image->size)) TH_LOG("%s", gpumem_error());
	expect_bytes(actor, "a mapping", image->data, seen, image->size);
}

/* Return: the client's file @slot, attached and checked; or NULL. */
static struct gpumem_buffer *attach(struct actor *actor, struct slot *slot, unsigned int flags)
{
	struct gpumem_buffer *buffer;

	if (!slot || !fitted(actor, -gpumem_attach(actor->mount, slot->path, flags, &buffer)))
		return NULL;
	expect_buffer(actor, buffer, slot_now(slot));
	return buffer;
}

static bool detach(struct gpumem_buffer *buffer)
{
	ASSERT_EQ(0, gpumem_detach(buffer)) TH_LOG("%s", gpumem_error());
	return true;
}

static bool attach_to_read(struct actor *actor)
{
	struct slot *slot = any_file(actor);
	struct gpumem_buffer *buffer = attach(actor, slot, 0);

	if (!buffer)
		return false;
	slot_check(actor, slot);
	return detach(buffer);
}

static void scribble_on(struct actor *actor, struct slot *slot, struct gpumem_buffer *buffer)
{
	struct image *image = slot_draft(slot, NULL);
	size_t offset = below(actor, image->size + 1), size = any_size(actor, image->size - offset);

	image_scribble(actor, image, offset, size);
	slot_begin(slot, BYTES);
	ASSERT_EQ(0, gpumem_write(buffer, offset, image->data + offset, size));
	slot_end(actor, slot, true);
}

static bool attach_to_write(struct actor *actor)
{
	struct slot *slot = any_file(actor);
	struct gpumem_buffer *buffer = attach(actor, slot, GPUMEM_WRITE);

	if (!buffer)
		return false;
	scribble_on(actor, slot, buffer);
	detach(buffer);
	slot_check(actor, slot);
	return true;
}

static bool attach_and_delete(struct actor *actor)
{
	static struct image was;
	struct slot *slot = any_file(actor);
	struct gpumem_buffer *buffer = attach(actor, slot, 0);

	if (!buffer)
		return false;
	was.size = slot_now(slot)->size;
	memcpy(was.data, slot_now(slot)->data, was.size);
	slot_remove(actor, slot);
	expect_buffer(actor, buffer, &was);
	return detach(buffer);
}

static bool attach_shared(struct actor *actor)
{
	struct gpumem_buffer *buffer;
	char path[PATH_SIZE];
	int err;

	shared_path(actor, path);
	err = -gpumem_attach(actor->mount, path, 0, &buffer);
	if (err == ENOENT || !fitted(actor, err))
		return false;
	expect_buffer(actor, buffer, shared_image(gpumem_buffer_size(buffer)));
	return detach(buffer);
}

static bool release_and_acquire(struct actor *actor)
{
	struct slot *slot = any_file(actor);
	struct gpumem_buffer *buffer = attach(actor, slot, 0);
	bool back;

	if (!buffer)
		return false;
	ASSERT_EQ(0, gpumem_release(&buffer, 1));
	ASSERT_EQ(0, gpumem_unpin(slot->path));
	fitted(actor, -gpumem_evict(slot->path));
	back = fitted(actor, -gpumem_acquire(&buffer, 1, 0, WAIT_MS));
	if (back)
		expect_buffer(actor, buffer, slot_now(slot));
	return detach(buffer) && back;
}

/* Others want the room between the uses, and may kill the client while a recall is under way. */
static bool use_swappable(struct actor *actor)
{
	struct slot *slots[] = { any_file(actor), any_file(actor) };
	struct gpumem_buffer *buffers[ARRAY_SIZE(slots)] = { 0 };
	bool attached = slots[0], used = false;

	for (size_t i = 0; attached && i < ARRAY_SIZE(slots); i++)
		attached =
			fitted(actor, -gpumem_attach(actor->mount, slots[i]->path,
						     GPUMEM_SWAPPABLE | GPUMEM_WRITE, &buffers[i]));
	for (int round = 0; attached && round < 3; round++) {
		const size_t first = below(actor, 2), count = 1 + below(actor, 2 - first);
		int use = gpumem_use_begin(buffers + first, count, 0, WAIT_MS);

		if (!fitted(actor, -MIN(use, 0)))
			continue;
		used = true;
		for (size_t i = first; i < first + count; i++)
			expect_buffer(actor, buffers[i], slot_now(slots[i]));
		scribble_on(actor, slots[first], buffers[first]);
		ASSERT_EQ(0, gpumem_use_end(use));
		if (below(actor, 2)) {
			ASSERT_EQ(0, gpumem_unpin(slots[first]->path));
			fitted(actor, -gpumem_evict(slots[first]->path));
		}
	}
	return detach(buffers[0]) && detach(buffers[1]) && used;
}

/* Return: a temporary that began as zeros and now holds @image, which is made up here; or NULL. */
static struct gpumem_buffer *fill_temporary(struct actor *actor, unsigned int device,
					    struct image *image)
{
	uint32_t start = below(actor, 2) ? below(actor, GRANULE) : 0;
	struct gpumem_buffer *buffer;

	image->size = 0;
	image_resize(image, any_size(actor, MAX_SIZE));
	if (!fitted(actor, -gpumem_alloc(actor->mount, device, image->size, start, &buffer)))
		return NULL;
	expect_buffer(actor, buffer, image);
	image_scribble(actor, image, 0, image->size);
	ASSERT_EQ(0, gpumem_write(buffer, 0, image->data, image->size));
	return buffer;
}

static bool use_temporary(struct actor *actor)
{
	static struct image image;
	struct gpumem_buffer *buffer = fill_temporary(actor, below(actor, DEVICES), &image);
	char path[PATH_MAX];
	int fd;

	if (!buffer)
		return false;
	ASSERT_EQ(0, gpumem_buffer_path(buffer, path, sizeof(path)));
	fd = file_open(path, O_RDONLY);
	expect_open_file(actor, path, fd, &image);
	close(fd);
	return detach(buffer);
}

static bool publish(struct actor *actor)
{
	struct slot *slot = &actor->slots[below(actor, SLOTS)];
	struct gpumem_buffer *buffer =
		fill_temporary(actor, slot_device(actor, slot), slot_draft(slot, &no_file));

	if (!buffer)
		return false;
	slot_begin(slot, WHOLE);
	ASSERT_EQ(0, gpumem_publish(buffer, slot->path, 0644, 0)) TH_LOG("%s", gpumem_error());
	detach(buffer);
	return slot_end(actor, slot, true);
}

/* Left for a sweep, for pressure, or for the client's end. */
static bool finalize(struct actor *actor)
{
	uint64_t handle;

	if (!fitted(actor, -gpumem_temp_new(actor->mount, below(actor, DEVICES), 1,
					    any_size(actor, MAX_SIZE), 0, &handle)))
		return false;
	ASSERT_EQ(0, gpumem_temp_finalize(actor->mount, handle, 0));
	ASSERT_EQ(1, gpumem_temp_is_finalized(actor->mount, handle, 0));
	return true;
}

static bool free_in_stream_order(struct actor *actor)
{
	static struct image image;
	struct gpumem_buffer *buffer = fill_temporary(actor, below(actor, DEVICES), &image);

	if (!buffer)
		return false;
	ASSERT_EQ(0, gpumem_free_async(buffer, NULL)) TH_LOG("%s", gpumem_error());
	gpumem_flush(actor->mount);
	return true;
}

static bool pin_working_set(struct actor *actor)
{
	struct slot *slots[3];
	uint64_t handles[ARRAY_SIZE(slots)];
	struct gpumem_stat stat;
	struct gpumem_set *set;

	for (size_t i = 0; i < ARRAY_SIZE(slots); i++) {
		slots[i] = any_file(actor);
		if (!slots[i])
			return false;
		ASSERT_EQ(0, gpumem_stat(slots[i]->path, &stat));
		handles[i] = stat.handle;
	}
	if (!fitted(actor, -gpumem_set_pin(actor->mount, handles, NULL, ARRAY_SIZE(handles),
					   WAIT_MS, &set)))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(slots); i++) {
		slot_check(actor, slots[i]);
		ASSERT_EQ(0, gpumem_lookup(actor->mount, handles[i], 0, &stat));
		ASSERT_EQ(GPUMEM_RESIDENT, stat.state);
	}
	gpumem_set_unpin(set);
	return true;
}

const struct action gpu_actions[] = {
	{ "attach to read", attach_to_read, 4 },
	{ "attach to write", attach_to_write, 5 },
	{ "attach and delete", attach_and_delete, 2 },
	{ "attach shared", attach_shared, 3 },
	{ "release and acquire", release_and_acquire, 3 },
	{ "use swappable", use_swappable, 5 },
	{ "temporary", use_temporary, 3 },
	{ "publish", publish, 3 },
	{ "finalize", finalize, 3 },
	{ "free in stream order", free_in_stream_order, 2 },
	{ "working set", pin_working_set, 3 },
	{ NULL },
};
