// SPDX-License-Identifier: Apache-2.0
/* Each limit on what a user can make the daemon hold: it binds, spares others, and gives back. */
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/xattr.h>

#include "tests/ipc/rig.h"

#define CROWD 16

/* The case goes on as that user, or as root for 0. */
static void act_as(uid_t uid)
{
	ASSERT_OK(seteuid(0));
	ASSERT_OK(seteuid(uid));
}

#define USERS_TEST(name, options)              \
	static void among_users_##name(void);  \
	TEST_TIMEOUT(name, 120)                \
	{                                      \
		need_root();                   \
		mount_start(&server, options); \
		act_as(ALICE);                 \
		among_users_##name();          \
		act_as(0);                     \
		mount_stop(&server);           \
	}                                      \
	static void among_users_##name(void)

static struct mount server;

static void need_descriptors(rlim_t count)
{
	struct rlimit files;

	ASSERT_OK(getrlimit(RLIMIT_NOFILE, &files));
	if (files.rlim_max < count)
		th_skip("the limit on open files is below %ju", (uintmax_t)count);
	files.rlim_cur = files.rlim_max;
	ASSERT_OK(setrlimit(RLIMIT_NOFILE, &files));
}

/* Names */

USERS_TEST(a_user_has_a_quarter_of_the_names, "size=8M,nr_inodes=16")
{
	int ctl = door_open();

	ASSERT_EQ(0, file_make("dev0/file", 1, 1));
	ASSERT_OK(mkdir("dev0/dir", 0777));
	ASSERT_OK(symlink("file", "dev0/soft"));
	ASSERT_OK(link("dev0/file", "dev0/hard"));
	EXPECT_EQ(EDQUOT, file_make("dev0/more", 0, 1));
	EXPECT_ERRNO(EDQUOT, mkdir("dev0/more", 0777));
	EXPECT_ERRNO(EDQUOT, symlink("file", "dev0/more"));
	EXPECT_ERRNO(EDQUOT, link("dev0/file", "dev0/more"));
	EXPECT_ERRNO(EDQUOT, mkfifo("dev0/more", 0666));
	EXPECT_EQ(EDQUOT, CALL(ctl, ALLOC, alloc, .count = 1));
	EXPECT_OK(rename("dev0/hard", "dev0/dir/hard"));
	ASSERT_OK(unlink("dev0/dir/hard"));
	ASSERT_OK(chmod("dev0/file", 0666));

	/* A link counts against whoever made it, and not the file's owner. */
	act_as(BOB);
	for (int i = 0; i < 4; i++)
		EXPECT_OK(link("dev0/file", th_format("dev0/bob%d", i)));
	EXPECT_ERRNO(EDQUOT, link("dev0/file", "dev0/more"));
	act_as(ALICE);
	EXPECT_OK(mkdir("dev0/more", 0777));
	act_as(0);
	for (int i = 0; i < 8; i++)
		EXPECT_OK(mkdir(th_format("dev0/root%d", i), 0777));
	EXPECT_ERRNO(ENOSPC, mkdir("dev0/last", 0777));
}

/* The kernel would keep each of these names, and so its node, for as long as it had memory. */
DOOR_TEST(temporaries_that_were_looked_up_give_their_names_back, "size=8M")
{
	uint64_t before = file_statvfs(".").f_ffree, handle = temp_new(ctl, 1);

	ASSERT_TRUE(exists(temp_path(ctl, handle)));
	ASSERT_EQ(0, CALL(ctl, RELEASE, file, .handle = handle));
	EXPECT_TRUE(EVENTUALLY(file_statvfs(".").f_ffree == before - 1));

	handle = temp_new(ctl, 1);
	ASSERT_TRUE(exists(temp_path(ctl, handle)));
	ASSERT_EQ(0, CALL(ctl, FINALIZE, file, .handle = handle));
	ASSERT_EQ(0, CALL(ctl, SWEEP, scope));
	EXPECT_TRUE(EVENTUALLY(file_statvfs(".").f_ffree == before - 1));

	ASSERT_OK(mkdir(th_format("%s/dir", temp_dir(ctl)), 0700));
	ASSERT_EQ(0, file_make(th_format("%s/dir/file", temp_dir(ctl)), 1, 1));
	close(ctl);
	EXPECT_TRUE(EVENTUALLY(file_statvfs(".").f_ffree == before));
}

static int descend(int levels)
{
	int made = 0;

	while (made < levels && !mkdir("d", 0777) && !chdir("d"))
		made++;
	return made;
}

USERS_TEST(depth_has_a_limit_that_no_rename_evades, "size=8M")
{
	int top = file_open("dev0", O_DIRECTORY);

	ASSERT_OK(mkdir("dev0/two", 0777));
	ASSERT_OK(mkdir("dev0/two/levels", 0777));
	ASSERT_OK(fchdir(top));
	ASSERT_EQ(4096 - 1, descend(5000)); /* dev0 is one */
	EXPECT_EQ(ENAMETOOLONG, errno);
	EXPECT_EQ(0, file_make("file", 1, 1));
	EXPECT_ERRNO(ENAMETOOLONG, renameat(top, "two", AT_FDCWD, "../two"));
	EXPECT_OK(renameat(top, "two", AT_FDCWD, "../../two"));
}

static int add_links(const char *path, int most)
{
	char name[PATH_MAX];
	int made = 0;

	do
		snprintf(name, sizeof(name), "%s.%d", path, made);
	while (!link(path, name) && ++made < most);
	return made;
}

USERS_TEST(links_have_a_limit, "size=8M")
{
	int ctl = door_open();

	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	EXPECT_EQ(65000 - 1, add_links("dev0/a", 70000));
	EXPECT_EQ(EMLINK, errno);
	EXPECT_EQ(256 - 1, add_links(temp_path(ctl, temp_new(ctl, 1)), 1000));
	EXPECT_EQ(EMLINK, errno);
}

DOOR_TEST(what_was_a_temporary_has_the_usual_limit_on_links, "size=8M")
{
	ASSERT_EQ(0, file_make(th_format("%s/a", temp_dir(ctl)), 1, 1));
	ASSERT_OK(rename(temp_dir(ctl), "dev0/kept"));
	EXPECT_EQ(300, add_links("dev0/kept/a", 300));
}

/* Text */

/* Store attributes of nearly 64 KiB until that fails. Return: the MiB that they come to. */
static int fill_with_attributes(const char *prefix)
{
	static const char value[KIB(64) - 64];
	char name[16];

	for (int count = 0;; count++) {
		const char *path = th_format("%s%d", prefix, count / 4);

		if (count % 4 == 0)
			ASSERT_OK(mkdir(path, 0777));
		snprintf(name, sizeof(name), "user.%d", count % 4);
		if (setxattr(path, name, value, sizeof(value), 0))
			return count / 16;
	}
}

USERS_TEST(a_user_has_a_quarter_of_the_text, "size=8M")
{
	const char *target = th_format("%04000d", 0);
	int links = 0;

	EXPECT_EQ(128, fill_with_attributes("dev0/alice"));
	EXPECT_EQ(EDQUOT, errno);
	while (links < 100 && !symlink(target, th_format("dev0/link%d", links)))
		links++;
	EXPECT_EQ(EDQUOT, errno);
	EXPECT_GT(17, links);

	act_as(BOB);
	EXPECT_OK(symlink(target, "dev0/bob"));
	act_as(0);
	EXPECT_EQ(384, fill_with_attributes("dev0/root"));
	EXPECT_EQ(ENOSPC, errno);
	/* Alice has paid for these, and is the one to be refunded. */
	ASSERT_OK(chown("dev0/alice0", BOB, BOB));
	ASSERT_OK(rmdir("dev0/alice0"));
	act_as(ALICE);
	EXPECT_TRUE(EVENTUALLY(!symlink(target, "dev0/again")));
}

/* Memory */

USERS_TEST(user_size_bounds_each_user_on_each_device, "split=16M:16M,user_size=50%")
{
	int ctl = door_open();

	ASSERT_EQ(0, file_make("dev0/large", MIB(5), 1)); /* three granules */
	ASSERT_EQ(0, attr_set("dev0/large", "state", "swapped"));
	ASSERT_EQ(0, file_make("dev0/small", MIB(1), 2));
	ASSERT_EQ(0, file_make("dev0/rest", MIB(1), 3));
	EXPECT_EQ(EDQUOT, file_make("dev0/more", 1, 1));
	EXPECT_ERRNO(EDQUOT, truncate("dev0/large", MIB(6) + 1));
	EXPECT_EQ(EDQUOT, file_copy("dev0/small", "dev0/more"));
	EXPECT_EQ(EDQUOT, CALL(ctl, ALLOC, alloc, .count = 1, .size = 1));
	EXPECT_TRUE(file_holds("dev0/large", MIB(5), 1));
	EXPECT_OK(truncate("dev0/large", MIB(6)));
	EXPECT_EQ(0, file_make("dev1/large", MIB(8), 1));

	act_as(BOB);
	EXPECT_EQ(0, file_make("dev0/bob", MIB(8), 4));
	act_as(0);
	EXPECT_EQ(0, file_make("dev0/root", MIB(12), 5));
	ASSERT_OK(chown("dev0/rest", BOB, BOB));
	act_as(ALICE);
	EXPECT_EQ(0, file_make("dev0/more", MIB(1), 1));
	act_as(BOB);
	ASSERT_OK(truncate("dev0/bob", MIB(6)));
	EXPECT_ERRNO(EDQUOT, truncate("dev0/bob", MIB(8)));
	EXPECT_EQ(0, file_make("dev0/bob2", MIB(1), 4));
}

USERS_TEST(user_size_counts_attached_and_deleted_files, "size=16M,user_size=5M")
{
	int wire = wire_open(), fd;
	uint64_t first;

	for (int i = 0; i < 3; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), 1, 1));
	first = wire_attach(wire, "dev0/0", false);
	wire_attach(wire, "dev0/1", false);
	EXPECT_EQ(EDQUOT, wire_acquire(wire, (struct gm_wire_wish){
						     .id = wire_claim(wire, "dev0/2", false) }));
	fd = file_open("dev0/0", O_RDONLY);
	ASSERT_EQ(0, WIRE(wire, FORGET, .id = first).error);
	ASSERT_OK(unlink("dev0/0"));
	EXPECT_EQ(EDQUOT, file_make("dev0/more", MIB(2), 1));
	close(fd);
	EXPECT_EQ(0, file_make("dev0/more", MIB(2), 1));
}

USERS_TEST(a_request_that_finds_no_room_is_not_charged, "size=8M,swap=0,user_size=4M")
{
	act_as(0);
	ASSERT_EQ(0, file_make("dev0/root", MIB(8), 1));
	act_as(ALICE);
	ASSERT_EQ(0, file_make("dev0/a", 0, 1));
	EXPECT_ERRNO(ENOSPC, truncate("dev0/a", MIB(4)));
	act_as(0);
	ASSERT_OK(unlink("dev0/root"));
	act_as(ALICE);
	EXPECT_EQ(0, file_make("dev0/b", MIB(4), 1));
}

/* Descriptors and what hangs on them */

USERS_TEST(many_ids_together_have_a_limit_that_spares_root, "size=8M,max_open=2")
{
	for (uid_t uid = 2000; uid < 2000 + CROWD; uid++) {
		act_as(uid);
		file_open("sys/metrics", O_RDONLY);
		file_open("sys/metrics", O_RDONLY);
	}
	act_as(BOB);
	EXPECT_ERRNO(ENFILE, open("sys/metrics", O_RDONLY));
	EXPECT_EQ(ENFILE, file_make("dev0/a", 0, 1));
	act_as(0);
	EXPECT_EQ(0, file_make("dev0/a", 0, 1));
}

TEST(connections_leave_the_daemon_half_of_its_descriptors)
{
	int wire;

	need_root();
	ASSERT_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 128, 128 }));
	mount_start(&server, "size=8M");
	for (uid_t uid = 2000; uid < 2000 + 128 / 2; uid++) {
		act_as(uid);
		wire_open();
	}
	act_as(BOB);
	EXPECT_EQ(EUSERS, wire_try(&wire));
	EXPECT_EQ(0, file_make("dev0/a", MIB(8), 1));
	act_as(0);
	EXPECT_EQ(0, wire_try(&wire));
	mount_stop(&server);
}

static int open_and_read(const char *path, int *fd)
{
	*fd = file_open(path, O_RDONLY);
	return ERRNO_OF(read(*fd, &(char){ 0 }, 1));
}

USERS_TEST(copies_of_sys_files_have_a_limit, "size=8M")
{
	int fd, last = -1;

	need_descriptors(17000);
	for (int i = 0; i < 16384; i++)
		ASSERT_EQ(0, open_and_read("sys/dev0/limit", &last));
	EXPECT_EQ(EDQUOT, open_and_read("sys/dev0/stats", &fd));
	act_as(BOB);
	EXPECT_EQ(0, open_and_read("sys/dev0/stats", &fd));
	act_as(ALICE);
	close(last);
	EXPECT_EQ(0, open_and_read("sys/dev0/stats", &fd));

	/* These have no line in the map, but it is paid for by the files, before it is made. */
	close(fd);
	for (int i = 0; i < 100; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), 0, 1));
	EXPECT_EQ(EDQUOT, open_and_read("sys/dev0/map", &fd));
}

/* Begin working sets until that fails. Return: how many holds they have. */
static int fill_with_holds(int ctl, int *err)
{
	static struct gpumem_ioc_set set;
	int holds = 0;

	for (uint32_t count = GPUMEM_IOC_SET_BATCH;;) {
		set.flags = GPUMEM_IOC_MORE;
		set.set = 0;
		set.count = count;
		*err = ERRNO_OF(ioctl(ctl, GPUMEM_IOC_PIN_SET, &set));
		if (!*err)
			holds += 1 + (int)count;
		else if (count)
			count /= 2;
		else
			return holds;
	}
}

USERS_TEST(holds_have_a_limit, "size=8M")
{
	int ctl = door_open(), wire = wire_open(), fd, err;

	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	fd = file_open("dev0/a", O_RDONLY);
	EXPECT_EQ(GPUMEM_IOC_MAX_HOLDS, fill_with_holds(ctl, &err));
	EXPECT_EQ(EDQUOT, err);
	EXPECT_EQ(-EDQUOT, wire_redeem(wire, ASK(fd, TICKET, ticket)).error);
	act_as(BOB);
	EXPECT_EQ(0, CALL(door_open(), PIN_SET, set));
	act_as(ALICE);
	ASSERT_EQ(0, CALL(ctl, UNPIN_SET, unset));
	EXPECT_EQ(0, wire_redeem(wire, ASK(fd, TICKET, ticket)).error);
}

/* Threads */

static void *grow(void *path)
{
	return truncate(path, 1) ? path : NULL;
}

/* Grow that many files at once. Return: whether any failed. */
static int wait_in_numbers(int count)
{
	pthread_t *threads = calloc(count, sizeof(*threads));
	pthread_attr_t small;
	int failed = 0;

	ASSERT_TRUE(threads);
	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, KIB(256));
	for (int i = 0; i < count; i++)
		ASSERT_EQ(0, pthread_create(&threads[i], &small, grow, th_format("dev0/%d", i)));
	for (int i = 0; i < count; i++) {
		void *result;

		pthread_join(threads[i], &result);
		failed |= !!result;
	}
	free(threads);
	return failed;
}

USERS_TEST(a_user_has_a_quarter_of_the_parked_requests, "size=2M,swap=0,wait=3600")
{
	const int most = 1024;
	pid_t alice, bob;
	int fd;

	ASSERT_EQ(0, file_make("dev0/full", MIB(2), 1));
	for (int i = 0; i < most; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), 0, 1));
	alice = IN_CHILD(wait_in_numbers(most));
	for (int tries = 0; tries < 6 && !EVENTUALLY((int)mount_stat(0, "waiters") == most);
	     tries++)
		continue;
	ASSERT_EQ(most, mount_stat(0, "waiters"));
	EXPECT_EQ(ENOSPC, file_make("dev0/more", 1, 1));
	EXPECT_EQ(EDQUOT, open_and_read("sys/dev0/allocations", &fd));
	EXPECT_EQ(EDQUOT, open_and_read("sys/dev0/map", &fd));

	act_as(BOB);
	bob = IN_CHILD(file_make("dev0/bob", 1, 1));
	EXPECT_TRUE(EVENTUALLY((int)mount_stat(0, "waiters") == most + 1));
	act_as(ALICE);
	ASSERT_OK(unlink("dev0/full"));
	EXPECT_EQ(0, child_result(bob));
	EXPECT_EQ(0, child_result(alice));
	EXPECT_EQ(0, open_and_read("sys/dev0/allocations", &fd));
}

/* Events and the log */

USERS_TEST(a_reader_that_never_reads_has_no_queue, "size=8M")
{
	const char *names[] = { th_format("dev0/%0250d", 0), th_format("dev0/%0250d", 1) };
	const int renames = 8000, kept = MIB(1) / (56 + 250);
	int ctl = door_open(), lines = 0;
	FILE *events = fdopen(ctl, "r");
	char line[1024];

	ASSERT_EQ(0, file_make(names[0], 0, 1));
	for (int i = 0; i < renames; i++)
		ASSERT_OK(rename(names[i % 2], names[1 - i % 2]));
	ASSERT_TRUE(events && fgets(line, sizeof(line), events));
	EXPECT_STREQ(th_format("{\"event\":\"missed\",\"count\":%d}\n", 1 + renames - kept), line);
	while (fgets(line, sizeof(line), events))
		lines++;
	EXPECT_EQ(kept, lines);
	fclose(events);
}

USERS_TEST(failures_do_not_flood_the_log, "size=2M,swap=0")
{
	double began = gm_now();
	int reports = 0, lines = 0;

	ASSERT_EQ(0, file_make("dev0/full", MIB(2), 1));
	for (int i = 0; i < 1000; i++)
		ASSERT_EQ(ENOSPC, file_make("dev0/more", 1, 1));
	act_as(0);
	ASSERT_TRUE(EVENTUALLY(strstr(mount_log(&server), "no room")));
	for (const char *at = mount_log(&server); *at; at++) {
		reports += !strncmp(at, "no room", strlen("no room"));
		lines += *at == '\n';
	}
	EXPECT_GE(2 + (gm_now() - began) / 5, reports);
	EXPECT_GE(40 * reports, lines);
}

/* Access */

DOOR_TEST(a_read_only_control_descriptor_only_looks, "size=8M")
{
	int looker = file_open("sys/ctl", O_RDONLY);
	uint64_t handle = temp_new(ctl, 1);

	EXPECT_EQ(0, CALL(looker, INFO, info));
	EXPECT_EQ(0, CALL(looker, DEVICE, device));
	EXPECT_EQ(0, CALL(looker, STAT, stat, .handle = handle));
	EXPECT_EQ(0, CALL(looker, IS_FINALIZED, file, .handle = handle));
	EXPECT_EQ(EBADF, CALL(looker, ALLOC, alloc, .count = 1, .size = 1));
	EXPECT_EQ(EBADF, CALL(looker, DIRECTORY, directory));
	EXPECT_EQ(EBADF, CALL(looker, PIN, file, .handle = handle));
	EXPECT_EQ(EBADF, CALL(looker, TICKET, ticket, .handle = handle));
	EXPECT_EQ(EBADF, CALL(looker, FINALIZE, file, .handle = handle));
	EXPECT_EQ(EBADF, CALL(looker, EVICT_DEVICE, scope));
	EXPECT_EQ(1, mount_stat(0, "files"));
}

TEST_HARNESS_MAIN
