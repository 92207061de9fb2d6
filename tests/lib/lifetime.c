// SPDX-License-Identifier: Apache-2.0
/* Deaths, forks, restarts and namespaces. */
#include <malloc.h>
#include <sched.h>
#include <sys/mount.h>

#include "tests/lib/client.h"

#define SIZE MIB(3)

static int client_to_kill(struct baton ready)
{
	uint64_t handle = stat_of("dev0/a").handle;
	struct gpumem_set *set;

	unsetenv("GPUMEM_EMU_CONTROL"); /* it will not clean up */
	attach("dev0/a", GPUMEM_WRITE);
	buffer_fill(temporary(SIZE), 2);
	ASSERT_DONE(gpumem_set_pin(client, &handle, NULL, 1, 0, &set));
	IN_CHILD((baton_pass(ready), pause()));
	return pause();
}

CLIENT_TEST(a_killed_client_leaves_nothing_though_its_worker_lives, "")
{
	struct baton ready = baton_new();
	pid_t victim;

	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	victim = IN_CHILD(client_to_kill(ready));
	baton_await(ready);
	EXPECT_EQ(2, stat_of("dev0/a").pins);
	EXPECT_EQ(2, dir_count("dev0"));
	ASSERT_OK(kill(victim, SIGKILL));
	EXPECT_EQ(128 + SIGKILL, child_result(victim));
	EXPECT_TRUE(EVENTUALLY(!stat_of("dev0/a").pins && mount_stat(0, "files") == 1));
	EXPECT_TRUE(EVENTUALLY(dir_count("dev0") == 1));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 1));
}

static int inheritor(struct gpumem_buffer *buffer)
{
	struct gpumem_buffer *own;
	uint64_t handle;
	char byte;

	EXPECT_FAILS(EBADF, "forked", gpumem_read(buffer, 0, &byte, 1));
	EXPECT_FAILS(EBADF, "forked", gpumem_release(&buffer, 1));
	EXPECT_FAILS(EBADF, "forked", gpumem_free_async(buffer, NULL));
	EXPECT_FAILS(EIO, "exec or spawn", gpumem_alloc(client, 0, 1, 0, &own));
	EXPECT_DONE(gpumem_temp_new(client, 0, 1, 1, 0, &handle));
	EXPECT_EQ(2, dir_count("dev0"));
	EXPECT_DONE(gpumem_detach(buffer));
	gpumem_close(client);
	return 0;
}

CLIENT_TEST(a_child_cannot_disturb_its_parent, "")
{
	struct gpumem_buffer *buffer = temporary(SIZE);

	buffer_fill(buffer, 1);
	EXPECT_EQ(0, child_result(IN_CHILD(inheritor(buffer))));
	EXPECT_TRUE(EVENTUALLY(dir_count("dev0") == 1));
	EXPECT_EQ(1, stat_of(buffer_path(buffer)).attaches);
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_DONE(gpumem_detach(buffer));
}

CLIENT_TEST(clients_outlive_the_daemon_and_find_the_next, "")
{
	struct gpumem_buffer *kept = temporary(SIZE), *gone = temporary(1), *fresh;
	const char *path = th_format("%s/dev0/a", server.root);
	struct gpumem *second;

	ASSERT_DONE(gpumem_release(&gone, 1));
	server_crash();
	buffer_fill(kept, 1);
	EXPECT_FAILS(ENOTCONN, "only copy", gpumem_release(&kept, 1));
	EXPECT_FAILS(ESTALE, "lost with its daemon", gpumem_acquire(&gone, 1, 0, 0));
	EXPECT_FAILS(ENOTCONN, "run gpumemfs", gpumem_attach(client, path, 0, &fresh));
	EXPECT_FAILS(ENOTCONN, "run gpumemfs", gpumem_alloc(client, 0, 1, 0, &fresh));
	EXPECT_FAILS(ENOTCONN, "run gpumemfs", gpumem_open(path, &second));

	mount_start(&server, "");
	fresh = temporary(SIZE);
	EXPECT_DONE(gpumem_copy(fresh, 0, gpumem_buffer_pointer(kept), SIZE));
	EXPECT_DONE(gpumem_publish(fresh, path, 0600, 0));
	EXPECT_DONE(gpumem_detach(kept));
	EXPECT_DONE(gpumem_detach(gone));
	EXPECT_EQ(1, stat_of(path).attaches);
	EXPECT_DONE(gpumem_detach(fresh));
	EXPECT_TRUE(file_holds(path, SIZE, 1));

	/* This time no call has failed, so the client does not know. */
	mount_stop(&server);
	mount_start(&server, "");
	EXPECT_DONE(gpumem_detach(attach_new(path, 1, 1, 0)));
	mount_stop(&server);
	mount_start(&server, "");
	EXPECT_DONE(gpumem_detach(temporary(1)));
}

CLIENT_TEST(an_attachment_does_not_keep_the_mount_busy, "")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", SIZE, 1, 0);

	ASSERT_TRUE(EVENTUALLY(mount_unmount(&server)));
	mount_finish(&server);
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_FAILS(ENOTCONN, "run gpumemfs", gpumem_device_count(client));
	EXPECT_DONE(gpumem_detach(buffer));
}

static size_t descriptors_of(pid_t pid)
{
	return dir_count(th_format("/proc/%d/fd", pid));
}

static int run_with_at_most(size_t descriptors)
{
	char *command = th_format("set -- /proc/self/fd/*; test $# -le %zu", descriptors);

	if (descriptors_of(getpid()) > descriptors)
		return 1;
	return execl("/bin/sh", "sh", "-c", command, NULL);
}

static void attach_many(int count, size_t inherited)
{
	for (int i = 0; i < count; i++) {
		struct gpumem_buffer *buffer = attach("dev0/a", i % 2 ? GPUMEM_WRITE : 0);

		if (i % 50 == 0)
			ASSERT_EQ(0, child_result(IN_CHILD(run_with_at_most(inherited))));
		ASSERT_DONE(gpumem_detach(buffer));
	}
}

static bool has_context(void)
{
	unsigned int flags;
	int active;

	ASSERT_EQ(0, client_driver()->cuDevicePrimaryCtxGetState(0, &flags, &active));
	return active;
}

static void attach_as_new_client(void)
{
	struct gpumem_buffer *buffer;
	struct gpumem *brief;

	ASSERT_DONE(gpumem_open(".", &brief));
	ASSERT_DONE(gpumem_attach(brief, "dev0/a", 0, &buffer));
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_DONE(gpumem_detach(buffer));
	gpumem_close(brief);
}

CLIENT_TEST(the_context_outlives_its_clients_and_a_reset_still_ends_it, "")
{
	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	for (int round = 0; round < 2; round++) {
		if (round)
			ASSERT_EQ(0, client_driver()->cuDevicePrimaryCtxReset_v2(0));
		EXPECT_FALSE(has_context());
		for (int i = 0; i < 5; i++) {
			attach_as_new_client();
			EXPECT_TRUE(has_context());
		}
	}
}

CLIENT_TEST(a_thousand_attaches_leak_nothing, "emu_devices=1")
{
	size_t before = descriptors_of(getpid()), daemons, heap;

	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	attach_many(20, before);
	daemons = descriptors_of(server.pid);
	heap = mallinfo2().uordblks;
	attach_many(1000, before);
	/* The harness keeps the strings that it formats, and a sanitizer does its own counting. */
	EXPECT_GE(heap + KIB(8), mallinfo2().uordblks);
	EXPECT_EQ(before + 1, descriptors_of(getpid()));
	EXPECT_TRUE(EVENTUALLY(descriptors_of(server.pid) <= daemons));
}

static _Atomic bool enough;

static void *use_descriptors(void *data)
{
	struct gpumem_stat stat;

	while (!enough)
		EXPECT_DONE(gpumem_stat("dev0/a", &stat));
	return data;
}

static int count_open(void)
{
	int count = 0;

	for (int fd = 0; fd < 64; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

CLIENT_TEST(a_fork_in_mid_call_inherits_no_descriptor, "")
{
	pthread_t threads[2];
	int before = count_open();

	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, use_descriptors, NULL));
	for (int i = 0; i < 50; i++)
		EXPECT_EQ(before, child_result(IN_CHILD(count_open())));
	enough = true;
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
}

static const char *folder(const char *name)
{
	const char *path = th_format("%s/%s", th_scratch(), name);

	ASSERT_TRUE(!mkdir(path, 0755) || errno == EEXIST);
	return path;
}

/* The two folders appear under other names, and their usual ones are hidden. */
static void enter_container(void)
{
	ASSERT_OK(unshare(CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET));
	ASSERT_OK(mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL));
	ASSERT_OK(mount(folder("parent"), folder("data"), NULL, MS_BIND | MS_REC, NULL));
	ASSERT_OK(mount(folder("run"), folder("sockets"), NULL, MS_BIND, NULL));
	ASSERT_OK(mount("tmpfs", folder("parent"), "tmpfs", 0, NULL));
	ASSERT_OK(mount("tmpfs", folder("run"), "tmpfs", 0, NULL));
	ASSERT_OK(chdir(folder("data")));
}

static int contained_client(struct baton done, struct baton restarted)
{
	struct gpumem_buffer *buffer;

	ASSERT_EQ(1, getpid());
	ASSERT_DONE(gpumem_open("gpumem", &client));
	EXPECT_FAILS(ECONNREFUSED, "GPUMEM_SOCKET", gpumem_alloc(client, 0, 1, 0, &buffer));
	setenv("GPUMEM_SOCKET", folder("sockets"), 1);
	for (unsigned int seed = 1; seed <= 2; seed++) {
		buffer = temporary(SIZE);
		buffer_fill(buffer, seed);
		ASSERT_DONE(gpumem_publish(buffer, "gpumem/dev0/a", 0600, 0));
		ASSERT_DONE(gpumem_detach(buffer));
		ASSERT_DONE(gpumem_detach(attach("gpumem/dev0/a", 0)));
		baton_pass(done);
		baton_await(restarted);
	}
	return 0;
}

static int run_container(struct baton done, struct baton restarted)
{
	enter_container();
	return child_result(IN_CHILD(contained_client(done, restarted)));
}

TEST(a_container_needs_only_two_folders)
{
	const char *options = th_format("socket=%s/attach", folder("run"));
	struct baton done = baton_new(), restarted = baton_new();
	pid_t container;

	mount_emulator(&server);
	if (unshare(CLONE_NEWNS))
		SKIP(return, "no namespaces: %m");
	ASSERT_OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	ASSERT_OK(mount(folder("parent"), folder("parent"), NULL, MS_BIND, NULL));
	ASSERT_OK(mount(NULL, folder("parent"), NULL, MS_SHARED, NULL));
	server.root = folder("parent/gpumem");
	mount_start(&server, options);
	container = IN_CHILD(run_container(done, restarted));
	close(done.fds[1]);
	for (unsigned int seed = 1; seed <= 2; seed++) {
		baton_await(done);
		EXPECT_TRUE(file_holds("dev0/a", SIZE, seed));
		server_crash();
		mount_start(&server, options);
		baton_pass(restarted);
	}
	EXPECT_EQ(0, child_result(container));
	mount_stop(&server);
}

TEST(one_bound_folder_is_enough_to_attach)
{
	struct gpumem_buffer *buffer;
	struct gpumem *part;

	if (unshare(CLONE_NEWNS))
		SKIP(return, "no namespaces: %m");
	ASSERT_OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	client_start("");
	ASSERT_OK(mount("dev0", folder("part"), NULL, MS_BIND, NULL));
	ASSERT_DONE(gpumem_open("../part", &part));
	EXPECT_FAILS(ENOTCONN, "whole mount", gpumem_alloc(part, 0, 1, 0, &buffer));
	ASSERT_DONE(gpumem_create(part, "../part/a", 10, 0, 0600, &buffer));
	buffer_fill(buffer, 1);
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_TRUE(file_holds("dev0/a", 10, 1));
	gpumem_close(part);
	client_stop();
}

TEST_HARNESS_MAIN
