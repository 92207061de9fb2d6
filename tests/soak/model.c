// SPDX-License-Identifier: Apache-2.0
/* What each file should hold, and which errors are in order. */
#include "tests/soak/soak.h"

#define FAIL(actor, format, ...)                                                                 \
	do {                                                                                     \
		th_fail(__FILE__, __LINE__, "%s, in %s: " format, (actor)->name, (actor)->doing, \
			__VA_ARGS__);                                                            \
		th_abort();                                                                      \
	} while (0)

struct image no_file;

size_t any_size(struct actor *actor, size_t most)
{
	static const size_t scales[] = { 600, KIB(20), GRANULE, 3 * GRANULE, MAX_SIZE };
	size_t size = 1 + below(actor, scales[below(actor, ARRAY_SIZE(scales))]);

	if (!below(actor, 8))
		size = roundup(size, GRANULE) + below(actor, 3) - 1;
	return MIN(size, most);
}

struct slot *any_file(struct actor *actor)
{
	size_t first = below(actor, SLOTS);

	for (size_t i = first; i < first + SLOTS; i++)
		if (slot_now(&actor->slots[i % SLOTS])->exists)
			return &actor->slots[i % SLOTS];
	return NULL;
}

struct slot *any_vacancy(struct actor *actor, unsigned int device, const struct slot *keep)
{
	size_t first = below(actor, SLOTS / DEVICES) * DEVICES + device;
	struct slot *slot = NULL;

	for (size_t i = first; i < first + SLOTS; i += DEVICES) {
		if (&actor->slots[i % SLOTS] == keep)
			continue;
		slot = &actor->slots[i % SLOTS];
		if (!slot_now(slot)->exists)
			return slot;
	}
	ASSERT_TRUE(slot);
	slot_remove(actor, slot);
	return slot;
}

/* Whether a spell, during which the count is odd, has overlapped the time since it was @then. */
static bool met_spell(uint64_t then, uint64_t now)
{
	return then & 1 || then != now;
}

bool in_storm(const struct actor *actor)
{
	return met_spell(actor->weather, world->weather);
}

bool worked(struct actor *actor, int err)
{
	if (err && !((err == EIO || err == ENOMEM) && in_storm(actor)))
		FAIL(actor, "%s (the library's last word: %s)", strerror(err), gpumem_error());
	return !err;
}

bool fitted(struct actor *actor, int err)
{
	return err != ENOSPC && err != EDQUOT && err != EFBIG && worked(actor, err);
}

bool stored(struct actor *actor, int err)
{
	if (err != EIO || in_storm(actor) || !met_spell(actor->crashes, world->crashes))
		return fitted(actor, err);
	world->lost_writes++;
	return false;
}

void image_resize(struct image *image, size_t size)
{
	if (size > image->size)
		memset(image->data + image->size, 0, size - image->size);
	image->size = size;
	image->exists = true;
}

void image_scribble(struct actor *actor, struct image *image, size_t offset, size_t size)
{
	image_resize(image, MAX(image->size, offset + size));
	pattern_fill(image->data + offset, size, (off_t)offset, 1 + below(actor, 1u << 30));
}

static struct image *slot_next(struct slot *slot)
{
	return &slot->images[~slot->state & 1];
}

/* One store, so that a client can die at any moment. */
static void slot_commit(struct slot *slot)
{
	slot->state = ~slot->state & 1;
}

struct image *slot_draft(struct slot *slot, const struct image *like)
{
	struct image *next = slot_next(slot);

	like = like ?: slot_now(slot);
	memcpy(next->data, like->data, like->size);
	next->size = like->size;
	next->exists = like->exists;
	return next;
}

void slot_begin(struct slot *slot, enum doubt doubt)
{
	slot->crashes = world->crashes;
	slot->state = 2 * doubt + (slot->state & 1);
}

bool slot_end(struct actor *actor, struct slot *slot, bool done)
{
	if (done)
		slot_commit(slot);
	slot_check(actor, slot);
	return done;
}

void slot_remove(struct actor *actor, struct slot *slot)
{
	slot_draft(slot, &no_file);
	slot_begin(slot, WHOLE);
	ASSERT_OK(unlink(slot->path));
	slot_end(actor, slot, true);
}

void expect_bytes(struct actor *actor, const char *what, const char *expected, const char *seen,
		  size_t size)
{
	if (!th_check_bytes(__FILE__, __LINE__, expected, seen, size))
		FAIL(actor, "%s has the wrong contents", what);
	world->checked_bytes += size;
}

const struct image *read_all(struct actor *actor, int fd)
{
	static struct image seen;
	size_t step = KIB(16) + any_size(actor, MIB(2));
	struct actor reader = *actor;
	struct stat st;
	ssize_t got;

	seen.exists = true;
	seen.size = 0;
	do {
		reader.weather = world->weather;
		got = pread(fd, seen.data + seen.size, MIN(step, MAX_SIZE - seen.size),
			    (off_t)seen.size);
		if (worked(&reader, ERRNO_OF(got)))
			seen.size += (size_t)got;
	} while (got);
	ASSERT_OK(fstat(fd, &st));
	if (st.st_size != (off_t)seen.size)
		FAIL(actor, "a file of %jd bytes reads as %zu", (intmax_t)st.st_size, seen.size);
	return &seen;
}

static void expect_image(struct actor *actor, const char *what, const struct image *expected,
			 const struct image *seen)
{
	if (seen->size != expected->size)
		FAIL(actor, "%s has %zu bytes, not %zu", what, seen->size, expected->size);
	expect_bytes(actor, what, expected->data, seen->data, seen->size);
}

void expect_open_file(struct actor *actor, const char *what, int fd, const struct image *image)
{
	expect_image(actor, what, image, read_all(actor, fd));
}

static bool is_same(const struct image *a, const struct image *b)
{
	return a->exists && a->size == b->size && !memcmp(a->data, b->data, a->size);
}

/* Left uninstrumented, as pattern_fill() is. Return: where @seen is neither, or its size. */
__attribute__((no_sanitize("address", "thread", "undefined"))) static size_t
first_stranger(const struct image *old, const struct image *new, const struct image *seen,
	       bool zeros)
{
	size_t at = 0;

	while (at < seen->size &&
	       ((at < new->size && seen->data[at] == new->data[at]) ||
		(at < old->size ? seen->data[at] == old->data[at] : zeros && !seen->data[at])))
		at++;
	return at;
}

/* Make the draft say what the file holds. It still passes this check if we die halfway. */
static void settle(struct actor *actor, struct slot *slot, const struct image *seen)
{
	struct image *old = slot_now(slot), *new = slot_next(slot);
	enum doubt doubt = slot->state / 2;
	size_t at;

	if (is_same(old, seen)) {
		slot->state &= 1;
		return;
	}
	if (doubt != WHOLE) {
		if (seen->size < MIN(old->size, new->size) ||
		    seen->size > MAX(old->size, new->size))
			FAIL(actor, "%s has %zu bytes, on its way from %zu to %zu", slot->path,
			     seen->size, old->size, new->size);
		/* As on a disk, a crash may keep a file's new size but lose its unsynced bytes. */
		at = first_stranger(old, new, seen,
				    doubt == OR_ZEROS || met_spell(slot->crashes, world->crashes));
		if (at < seen->size)
			FAIL(actor, "byte %zu of %s is neither the old one nor the new", at,
			     slot->path);
		memcpy(new->data, seen->data, seen->size);
		new->size = seen->size;
	}
	slot_commit(slot);
}

void slot_check(struct actor *actor, struct slot *slot)
{
	int fd = open(slot->path, O_RDONLY | O_CLOEXEC);
	bool doubtful = slot->state / 2 != CERTAIN;
	const struct image *seen = NULL;

	if (fd >= 0) {
		seen = read_all(actor, fd);
		close(fd);
	} else if (errno != ENOENT) {
		FAIL(actor, "cannot open %s", slot->path);
	}
	if (doubtful && seen)
		settle(actor, slot, seen);
	else if (doubtful && !slot_now(slot)->exists)
		slot->state &= 1;
	else if (doubtful)
		slot_commit(slot);

	if (slot_now(slot)->exists != !!seen)
		FAIL(actor, "%s %s", slot->path, seen ? "should not exist" : "has gone");
	if (seen)
		expect_image(actor, slot->path, slot_now(slot), seen);
}

void shared_path(struct actor *actor, char path[PATH_SIZE])
{
	unsigned int number = below(actor, SHARED_FILES);

	snprintf(path, PATH_SIZE, "dev%u/shared/%u", number % DEVICES, number);
}

const struct image *shared_image(size_t size)
{
	static struct image image;

	ASSERT_GE(MAX_SIZE, size);
	pattern_fill(image.data, size, 0, (unsigned int)size);
	image.size = size;
	return &image;
}
