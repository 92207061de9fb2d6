// SPDX-License-Identifier: Apache-2.0
/* SIGKILL ends the daemon, even while the kernel keeps an invalidation waiting for a lock. */
#include <dirent.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/wait.h>

#include "tests/ipc/rig.h"

/* Whether a thread of the daemon is in a wait that no signal ends. */
static bool is_stuck(const struct mount *mount)
{
	DIR *threads = opendir(th_format("/proc/%d/task", mount->pid));
	bool stuck = false;

	ASSERT_TRUE(threads);
	for (struct dirent *entry; !stuck && (entry = readdir(threads));) {
		char path[300], text[128] = "";
		int fd;

		snprintf(path, sizeof(path), "%s/stat", entry->d_name);
		fd = openat(dirfd(threads), path, O_RDONLY);
		if (fd < 0)
			continue;
		stuck = *entry->d_name != '.' && read(fd, text, sizeof(text) - 1) > 0 &&
			strstr(text, ") D ");
		close(fd);
	}
	closedir(threads);
	return stuck;
}

static void kill_and_remount(struct mount *mount)
{
	ASSERT_OK(kill(mount->pid, SIGKILL));
	ASSERT_TRUE(EVENTUALLY(waitpid(mount->pid, NULL, WNOHANG) == mount->pid))
	umount2(mount->root, MNT_FORCE);
	mount_start(mount, "size=8M");
}

/* An unlink holds its directory's lock while it waits for a file, which a waiting write has locked.
 */
MOUNT_TEST(while_a_directory_is_locked, "size=2M,swap=0,wait=3600")
{
	int ctl = file_open("sys/ctl", O_RDWR);
	uint64_t busy = temp_new(ctl, 0), idle = temp_new(ctl, 0);
	const char *path = temp_path(ctl, busy);
	pid_t writer, remover;

	ASSERT_TRUE(exists(temp_path(ctl, idle)));
	ASSERT_EQ(0, file_make("dev0/hoard", MIB(2), 1));
	writer = IN_CHILD(file_make(path, 100, 2));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters")));
	remover = IN_CHILD(ERRNO_OF(unlink(path)));
	ASSERT_TRUE(EVENTUALLY(strstr(text_read(th_format("/proc/%d/stat", remover)), ") D ")));
	ASSERT_EQ(0, CALL(ctl, RELEASE, file, .handle = idle));
	ASSERT_TRUE(EVENTUALLY(is_stuck(mount)));

	kill_and_remount(mount);
	EXPECT_NE(0, child_result(writer));
	EXPECT_NE(0, child_result(remover));
}

/* An attach writes dirty pages back, and a write-back waits for an earlier write to the page. */
MOUNT_TEST(while_a_page_is_written_back, "size=4M,swap=0,wait=3600")
{
	int fd, wire = wire_open();
	pid_t writer;
	uint64_t id;
	char *page;

	ASSERT_EQ(0, file_make("dev0/a", MIB(2) - 1, 1));
	ASSERT_EQ(0, file_make("dev0/hoard", MIB(2), 1));
	id = wire_claim(wire, "dev0/a", false);
	fd = file_open("dev0/a", O_RDWR | O_DIRECT);
	page = mmap(NULL, MIB(2), PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, page);
	writer = IN_CHILD(ERRNO_OF(pwrite(fd, "abc", 3, MIB(2) - 2)));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters")));
	page[MIB(2) - 10] = 'M';
	wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_ACQUIRE, .count = 1 },
		  &(struct gm_wire_wish){ .id = id });
	ASSERT_TRUE(EVENTUALLY(is_stuck(mount)));

	kill_and_remount(mount);
	EXPECT_NE(0, child_result(writer));
}

/* Or a search for the daemon would kill both. */
MOUNT_TEST(the_guard_has_its_own_name_and_ends_with_the_daemon, "size=8M")
{
	const char *children = th_format("/proc/%d/task/%d/children", mount->pid, mount->pid);
	const char *guard;

	if (!exists(children))
		th_skip("the kernel does not list children");
	guard = th_format("/proc/%ld", strtol(text_read(children), NULL, 10));
	EXPECT_TRUE(EVENTUALLY(!strcmp("gpumem-guard\n", text_read(th_format("%s/comm", guard)))));
	EXPECT_STREQ("gpumem-guard", text_read(th_format("%s/cmdline", guard)));
	mount_stop(mount);
	EXPECT_FALSE(exists(guard));
}

static int churn(int ctl, const char *dir)
{
	struct gpumem_ioc_alloc made = { 0 };
	char path[PATH_MAX];
	struct stat st;

	for (; !ioctl(ctl, GPUMEM_IOC_ALLOC, &made); made = (struct gpumem_ioc_alloc){ 0 }) {
		snprintf(path, sizeof(path), "%s/%016llx", dir, (unsigned long long)made.handle);
		stat(path, &st);
		CALL(ctl, RELEASE, file, .handle = made.handle);
		stat(path, &st);
	}
	return 0;
}

MOUNT_TEST(under_churning_temporaries, "size=8M")
{
	for (int round = 0; round < 4; round++) {
		int ctl = file_open("sys/ctl", O_RDWR);
		const char *dir = (temp_new(ctl, 0), temp_dir(ctl));
		pid_t churners[3];

		for (size_t i = 0; i < ARRAY_SIZE(churners); i++)
			churners[i] = IN_CHILD(churn(ctl, dir));
		usleep(50000 + 1000 * round);
		kill_and_remount(mount);
		for (size_t i = 0; i < ARRAY_SIZE(churners); i++)
			EXPECT_EQ(0, child_result(churners[i]));
		close(ctl);
	}
}

TEST_HARNESS_MAIN
