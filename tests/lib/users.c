// SPDX-License-Identifier: Apache-2.0
/* What another user may attach and see, and whose mount is believed. */
#include <dlfcn.h>
#include <sys/mount.h>

#include "tests/lib/client.h"

#define GUEST 60001
#define STRANGER 60002

/* The build tree may be closed to other users, so the driver is loaded, but not started, first. */
static void prepare_for_guests(void)
{
	char path[PATH_MAX];

	need_root();
	ASSERT_OK(gpumem_driver_path(client, path, sizeof(path)));
	ASSERT_TRUE(dlopen(path, RTLD_NOW));
}

static void make(const char *path, uid_t owner, mode_t mode)
{
	ASSERT_EQ(0, file_make(path, 1000, 1));
	ASSERT_OK(chown(path, owner, owner));
	ASSERT_OK(chmod(path, mode));
}

static void expect_attaches(const char *path)
{
	struct gpumem_buffer *buffer = attach(path, 0);

	EXPECT_DONE(gpumem_release(&buffer, 1));
	ASSERT_DONE(gpumem_acquire(&buffer, 1, 0, 0));
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_DONE(gpumem_detach(buffer));
}

static int guest(uint64_t handle)
{
	struct gpumem_buffer *buffer;
	struct gpumem_set *set;

	EXPECT_FAILS(EACCES, "user.gpumem.share", gpumem_attach(client, "dev0/read", 0, &buffer));
	EXPECT_SUBSTR("share=readers", gpumem_error());
	EXPECT_FAILS(EACCES, "mode", gpumem_attach(client, "dev0/private", 0, &buffer));
	EXPECT_FAILS(EACCES, "mode", gpumem_attach(client, "dev0/shared", GPUMEM_WRITE, &buffer));
	EXPECT_FAILS(EACCES, "another user's", gpumem_attach_handle(client, handle, 0, &buffer));
	EXPECT_FAILS(EACCES, "another user's", gpumem_set_pin(client, &handle, NULL, 1, 0, &set));
	EXPECT_FAILS(EACCES, "write", gpumem_pin("dev0/read"));
	EXPECT_FAILS(EPERM, "owner", gpumem_share("dev0/write", 1));
	EXPECT_FAILS(EPERM, "only root", gpumem_device_evict(client, 0));
	expect_attaches("dev0/shared");
	expect_attaches("dev0/write");
	expect_attaches("dev0/own");
	EXPECT_DONE(gpumem_pin("dev0/write"));
	EXPECT_DONE(gpumem_pin("dev0/own"));
	client_close();
	return 0;
}

CLIENT_TEST(attaching_needs_write_access_or_a_share, "")
{
	uint64_t handle;

	prepare_for_guests();
	make("dev0/private", 0, 0600);
	make("dev0/read", 0, 0644);
	make("dev0/write", 0, 0666);
	make("dev0/shared", 0, 0644);
	make("dev0/own", GUEST, 0400);
	ASSERT_DONE(gpumem_share("dev0/shared", 1));
	handle = stat_of("dev0/private").handle;
	EXPECT_EQ(0, AS_USER(GUEST, guest(handle)));
}

/* Return: whether all that the mapping holds beyond the file's own bytes is zeros. */
static bool sees_only_its_own(void)
{
	struct gpumem_buffer *buffer = attach("dev0/own", 0);
	const size_t rest = stat_of("dev0/own").granted - 1000;
	char *seen = calloc(2, rest);
	bool clean;

	ASSERT_TRUE(seen);
	client_enter(0);
	ASSERT_EQ(0, client_driver()->cuMemcpyDtoH_v2(seen, gpumem_buffer_pointer(buffer) + 1000,
						      rest));
	client_leave(0);
	clean = rest > MIB(1) && !memcmp(seen, seen + rest, rest);
	free(seen);
	EXPECT_DONE(gpumem_detach(buffer));
	client_close();
	return clean;
}

CLIENT_TEST(a_mapping_shows_no_neighbour, "")
{
	prepare_for_guests();
	ASSERT_EQ(0, file_make("dev0/gone", MIB(2), 2));
	make("dev0/before", STRANGER, 0600);
	make("dev0/own", GUEST, 0600);
	make("dev0/after", STRANGER, 0600);
	ASSERT_OK(unlink("dev0/gone"));
	EXPECT_EQ(true, AS_USER(GUEST, sees_only_its_own()));
}

/* Return: whether the library would load the emulator that the daemon names. */
static bool believes(const char *named)
{
	char path[PATH_MAX] = "";
	int result = gpumem_driver_path(client, path, sizeof(path));

	if (result < 0)
		EXPECT_FAILS(EPERM, "GPUMEM_DRIVER", result);
	return !strcmp(path, named);
}

static void copy_built(const char *name, const char *to)
{
	const char *from = th_format("%s/%s", th_build_dir(), name);

	ASSERT_EQ(0, child_result(IN_CHILD(execlp("install", "install", from, to, NULL))));
}

/* Root mounts for the stranger, as mount.fuse3 does with drop_privileges. */
TEST(only_the_mounts_of_root_and_oneself_may_name_a_library)
{
	const char *root = th_format("%s/mount", th_scratch());
	const char *library = th_format("%s/libcuda.so.1", th_scratch());
	const char *options = th_format("driver=%s,chardev=none,socket=%s.socket", library, root);
	char found[PATH_MAX];
	pid_t daemon;
	int fuse;

	need_root();
	mount_emulator(&server);
	copy_built("cuda/emu/.libs/libcuda.so.1", library);
	ASSERT_OK(mkdir(root, 0755));
	ASSERT_OK(fuse = open("/dev/fuse", O_RDWR));
	ASSERT_OK(mount("gpumemfs", root, "fuse.gpumemfs", 0,
			th_format("fd=%d,rootmode=40000,user_id=%d,group_id=0,allow_other", fuse,
				  STRANGER)));
	daemon = IN_CHILD((mount_excuse_libfuse(), dup2(open("/dev/null", O_WRONLY), STDERR_FILENO),
			   execl(th_format("%s/fs/gpumemfs", th_build_dir()), "gpumemfs",
				 th_format("/dev/fd/%d", fuse), "-f", "-o", options, NULL)));
	close(fuse);
	ASSERT_DONE(gpumem_find(root, found, sizeof(found)));
	ASSERT_DONE(gpumem_open(root, &client));
	EXPECT_FALSE(believes(library));
	EXPECT_EQ(false, AS_USER(GUEST, believes(library)));
	EXPECT_EQ(true, AS_USER(STRANGER, believes(library)));
	gpumem_close(client);
	EXPECT_TRUE(EVENTUALLY(!umount(root)));
	EXPECT_EQ(0, child_result(daemon));
}

TEST_HARNESS_MAIN
