/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The filesystems that benchmarks run on. An error ends the program, and whatever it has mounted
 * is cleared away when it ends.
 */
#ifndef GM_TESTS_BENCH_MOUNT_H
#define GM_TESTS_BENCH_MOUNT_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct bench_mount {
	const char *name;
	char top[256];
	char dir[272]; /* where files go */
	pid_t daemon; /* or 0 */
	bool mounted;
	struct bench_mount *next;
};

/**
 * bench_mount_gpumemfs() - mount the daemon that was built, and name its driver if that is news.
 * @options: besides the driver, which is $GPUMEM_TEST_DRIVER or else the emulator.
 *
 * Where there is no FUSE, the benchmark ends as skipped.
 */
void bench_mount_gpumemfs(struct bench_mount *fs, const char *options);

/** bench_mount_tmpfs() - a new tmpfs for root, and a folder in /dev/shm for anyone else. */
void bench_mount_tmpfs(struct bench_mount *fs, const char *size);

/** bench_mount_vramfs() - mount the vramfs executable at @program. */
void bench_mount_vramfs(struct bench_mount *fs, const char *program, const char *size);

void bench_unmount(struct bench_mount *fs);

/** bench_read_number() - the number on the line that starts with @key, in the file @dir/@name. */
uint64_t bench_read_number(const char *dir, const char *name, const char *key);

/** bench_slowdown() - the factor of modelled costs, from a GPU's @name; 0 if it has none. */
unsigned int bench_slowdown(const char *name);

/** bench_mount_slowdown() - the same for a mount's first GPU. */
unsigned int bench_mount_slowdown(const struct bench_mount *fs);

/** bench_run() - run a command with its output discarded. Return: whether it succeeded. */
bool bench_run(const char *const argv[]);

#endif
