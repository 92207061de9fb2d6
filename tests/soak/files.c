// SPDX-License-Identifier: Apache-2.0
/* What clients do with system calls. */
#include <ftw.h>
#include <sys/mman.h>
#include <sys/xattr.h>

#include "tests/soak/soak.h"

/* Store that part of the draft, in writes of some size. */
static bool store(struct actor *actor, struct slot *slot, const struct image *image, size_t offset,
		  size_t size, int flags)
{
	size_t step = size / 16 + any_size(actor, MAX_SIZE), end = offset + size;
	int fd, err = 0;

	slot_begin(slot, offset > slot_now(slot)->size ? OR_ZEROS : BYTES);
	fd = file_open(slot->path, O_WRONLY | flags);
	while (!err && offset < end) {
		ssize_t done =
			pwrite(fd, image->data + offset, MIN(step, end - offset), (off_t)offset);

		err = ERRNO_OF(done);
		offset += (size_t)MAX(done, 0);
	}
	return slot_end(actor, slot, stored(actor, close_after(fd, err)));
}

static bool create(struct actor *actor)
{
	struct slot *slot = any_vacancy(actor, below(actor, DEVICES), NULL);
	struct image *image = slot_draft(slot, NULL);

	image_scribble(actor, image, 0, any_size(actor, MAX_SIZE));
	return store(actor, slot, image, 0, image->size, O_CREAT | O_EXCL);
}

/* It may begin past the end, and leave a gap. */
static bool overwrite(struct actor *actor)
{
	struct slot *slot = any_file(actor);
	struct image *image;
	size_t offset, size;

	if (!slot)
		return false;
	image = slot_draft(slot, NULL);
	offset = below(actor, MIN(image->size * 5 / 4 + 1, MAX_SIZE));
	size = any_size(actor, MAX_SIZE - offset);
	image_scribble(actor, image, offset, size);
	return store(actor, slot, image, offset, size, 0);
}

static bool append(struct actor *actor)
{
	struct slot *slot = any_file(actor);
	struct image *image;
	size_t offset;

	if (!slot || slot_now(slot)->size == MAX_SIZE)
		return false;
	image = slot_draft(slot, NULL);
	offset = image->size;
	image_scribble(actor, image, offset, any_size(actor, MAX_SIZE - offset));
	return store(actor, slot, image, offset, image->size - offset, O_APPEND);
}

static bool resize(struct actor *actor)
{
	struct slot *slot = any_file(actor);
	size_t size = any_size(actor, MAX_SIZE) - 1;

	if (!slot)
		return false;
	image_resize(slot_draft(slot, NULL), size);
	slot_begin(slot, WHOLE);
	return slot_end(actor, slot, fitted(actor, ERRNO_OF(truncate(slot->path, (off_t)size))));
}

static bool zero_range(struct actor *actor)
{
	struct slot *slot = any_file(actor);
	struct image *image;
	size_t offset, size;
	int fd, err;

	if (!slot || !slot_now(slot)->size)
		return false;
	image = slot_draft(slot, NULL);
	offset = below(actor, image->size);
	size = any_size(actor, MAX_SIZE - offset);
	image_resize(image, MAX(image->size, offset + size));
	memset(image->data + offset, 0, size);
	slot_begin(slot, BYTES);
	fd = file_open(slot->path, O_WRONLY);
	err = ERRNO_OF(fallocate(fd, FALLOC_FL_ZERO_RANGE, (off_t)offset, (off_t)size));
	return slot_end(actor, slot, stored(actor, close_after(fd, err)));
}

/* The kernel stores into the mapping for us, so that a failed fault is no SIGBUS. */
static bool write_mapped(struct actor *actor)
{
	struct slot *slot = any_file(actor);
	int fd, source, err;
	size_t offset, size;
	struct image *image;
	char *map;

	if (!slot || !slot_now(slot)->size)
		return false;
	image = slot_draft(slot, NULL);
	offset = below(actor, image->size);
	size = any_size(actor, MIN(image->size - offset, GRANULE));
	image_scribble(actor, image, offset, size);
	ASSERT_OK(source = memfd_create("bytes", MFD_CLOEXEC));
	ASSERT_EQ(size, write(source, image->data + offset, size));

	slot_begin(slot, BYTES);
	fd = file_open(slot->path, O_RDWR);
	map = mmap(NULL, image->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, map);
	err = pread(source, map + offset, size, 0) == (ssize_t)size ? 0 : EIO;
	if (msync(map, image->size, MS_SYNC))
		err = errno;
	munmap(map, image->size);
	close(source);
	err = close_after(fd, err);
	return slot_end(actor, slot, err == EIO ? stored(actor, err) : worked(actor, err));
}

static bool copy_range(struct actor *actor)
{
	struct slot *from = any_file(actor), *to = any_file(actor);
	int source, fd, err = 0;
	struct image *image;
	off_t in, out, end;

	if (from == to || !slot_now(from)->size)
		return false;
	image = slot_draft(to, NULL);
	in = (off_t)below(actor, slot_now(from)->size);
	out = (off_t)below(actor, MIN(image->size + 1, MAX_SIZE));
	end = out + (off_t)any_size(actor, MIN(slot_now(from)->size - in, MAX_SIZE - out));
	image_resize(image, MAX(image->size, (size_t)end));
	memcpy(image->data + out, slot_now(from)->data + in, end - out);

	slot_begin(to, BYTES);
	source = file_open(from->path, O_RDONLY);
	fd = file_open(to->path, O_WRONLY);
	while (!err && out < end)
		err = ERRNO_OF(copy_file_range(source, &in, fd, &out, end - out, 0));
	close(source);
	return slot_end(actor, to, stored(actor, close_after(fd, err)));
}

/* Any slot on the same device, which may have a file to replace. */
static bool rename_over(struct actor *actor)
{
	struct slot *from = any_file(actor), *to;
	bool exchange = below(actor, 2);

	if (!from)
		return false;
	to = &actor->slots[below(actor, SLOTS / DEVICES) * DEVICES + slot_device(actor, from)];
	if (to == from)
		return false;
	exchange &= slot_now(to)->exists;
	slot_draft(to, slot_now(from));
	slot_draft(from, exchange ? slot_now(to) : &no_file);
	slot_begin(from, WHOLE);
	slot_begin(to, WHOLE);
	ASSERT_OK(renameat2(AT_FDCWD, from->path, AT_FDCWD, to->path,
			    exchange ? RENAME_EXCHANGE : 0));
	slot_end(actor, from, true);
	return slot_end(actor, to, true);
}

static bool read_deleted(struct actor *actor)
{
	static struct image was;
	struct slot *slot = any_file(actor);
	int fd;

	if (!slot)
		return false;
	was.size = slot_now(slot)->size;
	memcpy(was.data, slot_now(slot)->data, was.size);
	fd = file_open(slot->path, O_RDONLY);
	slot_remove(actor, slot);
	create(actor);
	expect_open_file(actor, "a deleted file", fd, &was);
	close(fd);
	return true;
}

static int remove_one(const char *path, const struct stat *st __attribute__((unused)),
		      int type __attribute__((unused)), struct FTW *at __attribute__((unused)))
{
	return remove(path);
}

/* The folder is left for the next time, or for a successor, to remove. */
static bool make_names(struct actor *actor)
{
	struct slot *slot = any_file(actor);
	char dir[PATH_SIZE], value[300], seen[sizeof(value)];
	size_t size = below(actor, sizeof(value));
	int at, fd;

	if (!slot)
		return false;
	snprintf(dir, sizeof(dir), "%s/names", actor->dirs[slot_device(actor, slot)]);
	ASSERT_TRUE(!nftw(dir, remove_one, 4, FTW_DEPTH | FTW_PHYS) || errno == ENOENT);
	ASSERT_OK(mkdir(dir, 0755));
	at = file_open(dir, O_DIRECTORY);
	ASSERT_OK(mkdirat(at, "below", 0755));
	ASSERT_OK(linkat(AT_FDCWD, slot->path, at, "below/hard", 0));
	ASSERT_OK(symlinkat("below/hard", at, "soft"));
	ASSERT_OK(fd = openat(at, "soft", O_RDONLY | O_CLOEXEC));
	pattern_fill(value, size, 0, (unsigned int)size);
	ASSERT_OK(fsetxattr(fd, "user.note", value, size, 0));
	ASSERT_EQ(size, getxattr(slot->path, "user.note", seen, sizeof(seen)));
	expect_bytes(actor, "an attribute", value, seen, size);
	expect_open_file(actor, "a link", fd, slot_now(slot));
	ASSERT_OK(unlinkat(at, "below/hard", 0));
	close(fd);
	close(at);
	return true;
}

static bool set_control(struct actor *actor, struct slot *slot, const char *name, const char *value)
{
	int err = ERRNO_OF(setxattr(slot->path, name, value, strlen(value), 0));

	slot_check(actor, slot);
	return fitted(actor, err);
}

/* Most pins go again at once, or they would soon fill both devices. */
static bool pin(struct actor *actor)
{
	struct slot *slot = any_file(actor);

	if (!slot || !set_control(actor, slot, "user.gpumem.pin", "1"))
		return false;
	return !below(actor, 4) || set_control(actor, slot, "user.gpumem.pin", "0");
}

static bool evict(struct actor *actor)
{
	struct slot *slot = any_file(actor);

	return slot && set_control(actor, slot, "user.gpumem.pin", "0") &&
	       set_control(actor, slot, "user.gpumem.state", "swapped");
}

static bool prefetch(struct actor *actor)
{
	struct slot *slot = any_file(actor);

	return slot && set_control(actor, slot, "user.gpumem.state", "resident");
}

static bool read_shared(struct actor *actor)
{
	char path[PATH_SIZE];
	struct stat st;
	int fd;

	shared_path(actor, path);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0) {
		ASSERT_EQ(ENOENT, errno);
		return false;
	}
	ASSERT_OK(fstat(fd, &st));
	expect_open_file(actor, path, fd, shared_image((size_t)st.st_size));
	close(fd);
	return true;
}

static bool read_sys(struct actor *actor)
{
	static const char *const names[] = { "sys/dev0/allocations", "sys/dev1/allocations",
					     "sys/dev0/map",	     "sys/dev1/map",
					     "sys/dev0/stats",	     "sys/dev1/memory",
					     "sys/metrics",	     "sys/events" };
	int fd = file_open(names[below(actor, ARRAY_SIZE(names))], O_RDONLY);
	char text[KIB(16)];
	ssize_t got = 1;

	for (int i = 0; i < 8 && got; i++)
		ASSERT_OK(got = read(fd, text, sizeof(text)));
	close(fd);
	return true;
}

const struct action file_actions[] = {
	{ "create", create, 10 },
	{ "overwrite", overwrite, 8 },
	{ "append", append, 6 },
	{ "truncate", resize, 6 },
	{ "fallocate", zero_range, 3 },
	{ "mmap", write_mapped, 3 },
	{ "copy_file_range", copy_range, 5 },
	{ "rename", rename_over, 3 },
	{ "read deleted", read_deleted, 3 },
	{ "links and xattrs", make_names, 2 },
	{ "pin", pin, 4 },
	{ "evict", evict, 4 },
	{ "prefetch", prefetch, 4 },
	{ "read shared", read_shared, 4 },
	{ "read sys/", read_sys, 3 },
	{ NULL },
};
