/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What tests do to files, each in one line. A function that returns an int gives 0 or a positive
 * errno, for the caller to check; the others end the case if they cannot do their job.
 */
#ifndef GM_TESTS_FS_FILES_H
#define GM_TESTS_FS_FILES_H

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/clock.h"
#include "tests/harness.h"

#define KIB(n) ((int64_t)(n) << 10)
#define MIB(n) ((int64_t)(n) << 20)
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

/* The seed whose pattern is all zeros. */
#define ZEROS 0

/* For calls that return a negative number and set errno. */
#define ERRNO_OF(call) ((call) < 0 ? errno : 0)
#define ASSERT_OK(call) ASSERT_LE(0, call)
#define EXPECT_OK(call) EXPECT_LE(0, call)
#define EXPECT_ERRNO(expected, call) EXPECT_EQ(expected, ERRNO_OF(call))

/* Whether @condition comes true within ten seconds or so. */
#define EVENTUALLY(condition)                                         \
	({                                                            \
		double ev_end = gm_now() + 10 * th_time_scale();      \
		bool ev_true;                                         \
		while (!(ev_true = (condition)) && gm_now() < ev_end) \
			usleep(2000);                                 \
		ev_true;                                              \
	})

/* The pid of a child that exits with the value of @expression. */
#define IN_CHILD(expression)                  \
	({                                    \
		pid_t ic_pid = child_start(); \
		if (!ic_pid)                  \
			_exit(expression);    \
		ic_pid;                       \
	})

/* The value of @expression for another user, whose one group has the same number. Needs root. */
#define AS_USER(uid, expression) child_result(IN_CHILD((become_user(uid), (expression))))

/** child_start() - fork(). */
pid_t child_start(void);

/** child_result() - wait for a child. Return: its exit status, or 128 and its signal. */
int child_result(pid_t pid);

/** need_root() - skip the case for anyone else. */
void need_root(void);
void become_user(uid_t uid);

/** pattern_fill() - the bytes at @offset of an endless pattern, which differs for each seed. */
void pattern_fill(void *data, size_t size, off_t offset, unsigned int seed);

/** pattern_write() - write the pattern at its own offsets, in requests of at most 1 MiB. */
int pattern_write(int fd, off_t offset, size_t size, unsigned int seed);

/** pattern_matches() - whether the file has the pattern there. If not, it logs why. */
bool pattern_matches(int fd, off_t offset, size_t size, unsigned int seed);

/** file_open() - open(), with O_CLOEXEC and mode 0644. */
int file_open(const char *path, int flags);

/** file_make() - create or replace a file with @size bytes of a pattern, and close it. */
int file_make(const char *path, size_t size, unsigned int seed);

/** file_holds() - whether the file is exactly what file_make() would make. */
bool file_holds(const char *path, size_t size, unsigned int seed);

/** file_copy() - copy a whole file with copy_file_range(), and wait until the copy is done. */
int file_copy(const char *from, const char *to);

/** file_stat() - lstat(). */
struct stat file_stat(const char *path);
struct statvfs file_statvfs(const char *path);

/** close_after() - close @fd. Return: @err, or else the errno of the close. */
int close_after(int fd, int err);

/** dir_count() - the entries of a directory, apart from "." and "..". */
size_t dir_count(const char *path);

/** text_read() - the contents of a text file, as a string that lasts until the case ends. */
char *text_read(const char *path);

/** text_write() - do as `printf %s TEXT > PATH` does. */
int text_write(const char *path, const char *text);

/** attr_get() - the value of user.gpumem.@name, or NULL with errno set. */
const char *attr_get(const char *path, const char *name);

/** attr_number() - the value of user.gpumem.@name, which must be a decimal number. */
uint64_t attr_number(const char *path, const char *name);

/** attr_set() - set user.gpumem.@name. */
int attr_set(const char *path, const char *name, const char *value);

#endif
