/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A daemon of the case's own, and its mount.
 *
 *	MOUNT_TEST(keeps_data, "size=8M")
 *	{
 *		ASSERT_EQ(0, file_make("dev0/a", MIB(1), 7));
 *		EXPECT_TRUE(file_holds("dev0/a", MIB(1), 7));
 *	}
 *
 * The driver is the strict emulator, or the real one if th_on_gpu(). A case with an "emu_" option
 * is skipped there. Link with $(MOUNT_TEST_LIBS).
 */
#ifndef GM_TESTS_FS_MOUNT_H
#define GM_TESTS_FS_MOUNT_H

#include <sys/types.h>

#include "cuda/emu/control.h"
#include "tests/fs/files.h"
#include "tests/harness.h"

/**
 * struct mount - zero it before its first use. It may be started again once it has ended.
 * @root: the mount point
 * @log: the file that takes the daemon's output
 * @control: the file behind @emu, which is what mount_emulator() returns
 * @pid: the daemon, or 0
 * @daemon: set it to run another program of the build than fs/gpumemfs
 * @fast: set it to have the emulator in its fast mode
 */
struct mount {
	const char *root, *log, *control, *daemon;
	struct gm_emu_control *emu;
	pid_t pid;
	bool fast;
};

/* A case that runs in the root of a fresh mount, which it knows as @mount. */
#define MOUNT_TEST(name, options)                    \
	static void on_mount_##name(struct mount *); \
	TEST(name)                                   \
	{                                            \
		static struct mount mount;           \
		mount_start(&mount, options);        \
		on_mount_##name(&mount);             \
		mount_stop(&mount);                  \
	}                                            \
	static void on_mount_##name(struct mount *mount __attribute__((unused)))

/* Two such cases, supervised. In one @replace is mount_crash(), and in the other mount_restart().
 */
#define SUPERVISED_TEST(name, options)                                         \
	static void supervised_##name(void (*)(void));                         \
	MOUNT_TEST(name##_after_a_crash, th_format("supervise,%s", options))   \
	{                                                                      \
		supervised_##name(mount_crash);                                \
	}                                                                      \
	MOUNT_TEST(name##_after_a_restart, th_format("supervise,%s", options)) \
	{                                                                      \
		supervised_##name(mount_restart);                              \
	}                                                                      \
	static void supervised_##name(void (*replace)(void))

/** mount_start() - mount with -f and @options, and make the root the working directory. */
void mount_start(struct mount *mount, const char *options);

/** mount_try() - likewise, but a daemon that exits is no failure. Return: whether it mounted. */
bool mount_try(struct mount *mount, const char *options);

/** mount_stop() - send SIGTERM, whatever is still open, and mount_finish(). */
void mount_stop(struct mount *mount);

/**
 * mount_finish() - wait for a daemon that was told to end. The case fails if its status is not 0,
 * the mount is still there, or a sanitizer or the emulator has complained.
 */
void mount_finish(struct mount *mount);

/** mount_unmount() - leave the mount and unmount it as its user would. Return: success. */
bool mount_unmount(struct mount *mount);

/** mount_present() - whether the kernel lists the mount, served or not. */
bool mount_present(const struct mount *mount);

/** mount_emulator() - its counters and knobs, even before mount_start(). It skips on a GPU. */
struct gm_emu_control *mount_emulator(struct mount *mount);

/** mount_excuse_libfuse() - before a daemon runs on /dev/fd/N, which libfuse 3.18 leaks. */
void mount_excuse_libfuse(void);

/** mount_log() - what the daemon has printed so far. */
const char *mount_log(const struct mount *mount);

/** mount_stat() - a figure from sys/devN/stats, for a case that is in the root of a mount. */
uint64_t mount_stat(unsigned int device, const char *key);

/** mount_info() - a value from sys/devN/info, likewise, or NULL. */
const char *mount_info(unsigned int device, const char *key);

/** mount_daemon_figure() - "pid" or "restarts" from sys/daemon, likewise. */
int64_t mount_daemon_figure(const char *key);

/** mount_crash() - likewise: kill a supervised daemon, and wait until its successor serves. */
void mount_crash(void);

/** mount_restart() - the same for a planned restart, which must not be refused. */
void mount_restart(void);

/** mount_look_up_again() - look a file up as the kernel does when it retries after ESTALE. */
void mount_look_up_again(const char *path);

/** mount_daemon_status() - a figure from the daemon's /proc/PID/status, such as "RssAnon:". */
uint64_t mount_daemon_status(const struct mount *mount, const char *key);

#endif
