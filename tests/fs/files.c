// SPDX-License-Identifier: Apache-2.0
#include <dirent.h>
#include <grp.h>
#include <limits.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <sys/xattr.h>

#include "tests/fs/files.h"

#define CHUNK ((size_t)MIB(1))

pid_t child_start(void)
{
	pid_t pid = fork();

	ASSERT_OK(pid);
	return pid;
}

int child_result(pid_t pid)
{
	int status;

	ASSERT_EQ(pid, waitpid(pid, &status, 0));
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void need_root(void)
{
	if (geteuid())
		th_skip("not root");
}

void become_user(uid_t uid)
{
	ASSERT_OK(setgroups(0, NULL));
	ASSERT_OK(setgid(uid));
	ASSERT_OK(setuid(uid));
}

static uint64_t pattern_word(uint64_t index, unsigned int seed)
{
	return seed ? (index + ((uint64_t)seed << 32)) * 0x9e3779b97f4a7c15 * (2 * seed + 1) : 0;
}

/* Left uninstrumented, or a sanitized suite would spend most of its time here. */
__attribute__((no_sanitize("address", "thread", "undefined"))) void
pattern_fill(void *data, size_t size, off_t offset, unsigned int seed)
{
	typedef uint64_t __attribute__((aligned(1), may_alias)) loose_word;
	unsigned char *bytes = data;

	for (size_t done = 0; done < size;) {
		uint64_t at = offset + done, word = pattern_word(at / 8, seed);

		if (at % 8 || size - done < 8) {
			bytes[done++] = ((unsigned char *)&word)[at % 8];
		} else {
			*(loose_word *)(bytes + done) = word;
			done += 8;
		}
	}
}

int pattern_write(int fd, off_t offset, size_t size, unsigned int seed)
{
	char *data = malloc(MIN(size, CHUNK) + 1);
	int err = 0;

	ASSERT_TRUE(data);
	while (size) {
		ssize_t done;

		pattern_fill(data, MIN(size, CHUNK), offset, seed);
		done = pwrite(fd, data, MIN(size, CHUNK), offset);
		if (done <= 0) {
			err = done ? errno : EPROTO;
			break;
		}
		offset += done;
		size -= done;
	}
	free(data);
	return err;
}

bool pattern_matches(int fd, off_t offset, size_t size, unsigned int seed)
{
	size_t room = MIN(size, CHUNK);
	char *expected = malloc(2 * room + 1), *seen = expected + room;
	bool same = true;

	ASSERT_TRUE(expected);
	while (same && size) {
		size_t part = MIN(size, room), at = 0;
		ssize_t done = pread(fd, seen, part, offset);

		pattern_fill(expected, part, offset, seed);
		same = done == (ssize_t)part && !memcmp(expected, seen, part);
		if (done != (ssize_t)part) {
			TH_LOG("reading %zu bytes at %jd gave %zd: %m", part, (intmax_t)offset,
			       done);
		} else if (!same) {
			while (expected[at] == seen[at])
				at++;
			TH_LOG("byte %ju is 0x%02hhx, not 0x%02hhx", (uintmax_t)(offset + at),
			       seen[at], expected[at]);
		}
		offset += (off_t)part;
		size -= part;
	}
	free(expected);
	return same;
}

int file_open(const char *path, int flags)
{
	int fd = open(path, flags | O_CLOEXEC, 0644);

	ASSERT_OK(fd) TH_LOG("opening %s", path);
	return fd;
}

int close_after(int fd, int err)
{
	return close(fd) && !err ? errno : err;
}

int file_make(const char *path, size_t size, unsigned int seed)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);

	return fd < 0 ? errno : close_after(fd, pattern_write(fd, 0, size, seed));
}

bool file_holds(const char *path, size_t size, unsigned int seed)
{
	int fd = file_open(path, O_RDONLY);
	struct stat st;
	bool same;

	ASSERT_OK(fstat(fd, &st));
	same = st.st_size == (off_t)size && pattern_matches(fd, 0, size, seed);
	if (!same)
		TH_LOG("%s, of %jd bytes, is not as it was made", path, (intmax_t)st.st_size);
	close(fd);
	return same;
}

int file_copy(const char *from, const char *to)
{
	int source = file_open(from, O_RDONLY), fd = file_open(to, O_WRONLY | O_CREAT | O_TRUNC);
	ssize_t done;

	do
		done = copy_file_range(source, NULL, fd, NULL, SSIZE_MAX, 0);
	while (done > 0);
	return close_after(source, close_after(fd, done ? errno : ERRNO_OF(fsync(fd))));
}

struct stat file_stat(const char *path)
{
	struct stat st;

	ASSERT_OK(lstat(path, &st)) TH_LOG("for %s", path);
	return st;
}

struct statvfs file_statvfs(const char *path)
{
	struct statvfs st;

	ASSERT_OK(statvfs(path, &st)) TH_LOG("for %s", path);
	return st;
}

size_t dir_count(const char *path)
{
	DIR *dir = opendir(path);
	const struct dirent *entry;
	size_t count = 0;

	ASSERT_TRUE(dir) TH_LOG("opening %s", path);
	while ((entry = readdir(dir)))
		count += strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
	closedir(dir);
	return count;
}

char *text_read(const char *path)
{
	FILE *file = fopen(path, "re");
	char *line = NULL, *text;
	size_t room = 0;

	ASSERT_TRUE(file) TH_LOG("opening %s", path);
	text = th_format("%s", getdelim(&line, &room, '\0', file) < 0 ? "" : line);
	EXPECT_FALSE(ferror(file)) TH_LOG("reading %s", path);
	free(line);
	fclose(file);
	return text;
}

int text_write(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);

	return fd < 0 ? errno : close_after(fd, ERRNO_OF(write(fd, text, strlen(text))));
}

const char *attr_get(const char *path, const char *name)
{
	char value[256];
	ssize_t size = getxattr(path, th_format("user.gpumem.%s", name), value, sizeof(value));

	if (size < 0)
		return NULL;
	EXPECT_NULL(memchr(value, '\0', size));
	return th_format("%.*s", (int)size, value);
}

uint64_t attr_number(const char *path, const char *name)
{
	const char *value = attr_get(path, name);

	ASSERT_TRUE(value && *value && !value[strspn(value, "0123456789")])
	TH_LOG("%s of %s is %s", name, path, value ?: "missing");
	return strtoull(value, NULL, 10);
}

int attr_set(const char *path, const char *name, const char *value)
{
	return ERRNO_OF(setxattr(path, th_format("user.gpumem.%s", name), value, strlen(value), 0));
}
