// SPDX-License-Identifier: Apache-2.0
/* What a supervised mount still has once its daemon was replaced. tests/lib/crash.c varies when. */
#include <dirent.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/xattr.h>

#include "tests/crash.h"
#include "tests/ipc/rig.h"

#define OPTIONS "size=16M"

/* The kernel would answer stat() from its cache. */
static struct statx fresh(int dir, const char *path)
{
	struct statx st = { 0 };

	ASSERT_OK(statx(dir, path, AT_STATX_FORCE_SYNC | AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH,
			STATX_BASIC_STATS, &st))
	TH_LOG("%s", path);
	return st;
}

static uint64_t free_names(void)
{
	return file_statvfs(".").f_ffree;
}

static const char *value_of(const char *path, const char *name)
{
	char value[64] = "";

	return getxattr(path, name, value, sizeof(value) - 1) < 0 ? "" : th_format("%s", value);
}

SUPERVISED_TEST(names_and_attributes, OPTIONS)
{
	static const char *const paths[] = { ".",      "dev0",	      "dev0/d",	   "dev0/d/a",
					     "dev0/b", "dev0/d/link", "dev0/fifo", "sys/options" };
	const struct timespec times[] = { { 1, 2 }, { 3, 4 } };
	struct statx before[ARRAY_SIZE(paths)];
	uint64_t generation, names, highest;
	char target[16] = "";
	const char *handle;

	ASSERT_OK(mkdir("dev0/d", 02750));
	ASSERT_EQ(0, file_make("dev0/d/a", KIB(300), 1));
	ASSERT_OK(link("dev0/d/a", "dev0/b"));
	ASSERT_OK(symlink("../b", "dev0/d/link"));
	ASSERT_OK(mkfifo("dev0/fifo", 0640));
	ASSERT_OK(chmod(".", 0751));
	ASSERT_OK(setxattr("dev0/b", "user.kept", "old", 3, 0));
	ASSERT_OK(setxattr("dev0/b", "user.kept", "new", 3, 0));
	ASSERT_OK(setxattr("dev0/b", "user.gone", "x", 1, 0));
	ASSERT_OK(removexattr("dev0/b", "user.gone"));
	ASSERT_EQ(0, attr_set("dev0/d", "pin", "1"));
	ASSERT_EQ(0, attr_set("dev0/b", "share", "readers"));
	ASSERT_EQ(0, attr_set("dev0/b", "priority", "-7"));
	ASSERT_OK(utimensat(AT_FDCWD, "dev0/b", times, 0));
	ASSERT_EQ(0, file_make("dev0/last", 1, 1));
	highest = file_stat("dev0/last").st_ino;
	ASSERT_OK(unlink("dev0/last"));
	handle = attr_get("dev0/b", "handle");
	generation = attr_number("dev0/b", "generation");
	ASSERT_TRUE(EVENTUALLY(file_statvfs(".").f_files - free_names() == 5));
	names = free_names();
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++)
		before[i] = fresh(AT_FDCWD, paths[i]);

	replace();
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++) {
		struct statx after = fresh(AT_FDCWD, paths[i]);

		EXPECT_EQ(0, memcmp(&before[i], &after, sizeof(after))) TH_LOG("%s", paths[i]);
	}
	EXPECT_EQ(names, free_names());
	EXPECT_EQ(4, readlink("dev0/d/link", target, sizeof(target)));
	EXPECT_STREQ("../b", target);
	EXPECT_STREQ("new", value_of("dev0/d/a", "user.kept"));
	EXPECT_STREQ("", value_of("dev0/d/a", "user.gone"));
	EXPECT_STREQ("readers", attr_get("dev0/b", "share"));
	EXPECT_STREQ("-7", attr_get("dev0/b", "priority"));
	EXPECT_STREQ(handle, attr_get("dev0/b", "handle"));
	EXPECT_EQ(generation, attr_number("dev0/b", "generation"));
	EXPECT_TRUE(file_holds("dev0/b", KIB(300), 1));
	EXPECT_SUBSTR("\"path\":\"b\"", text_read("sys/dev0/allocations"));
	ASSERT_EQ(0, file_make("dev0/d/new", 1, 1));
	EXPECT_STREQ("1", attr_get("dev0/d/new", "pin"));
	EXPECT_LT(highest, file_stat("dev0/d/new").st_ino);
}

SUPERVISED_TEST(a_listing_goes_on, OPTIONS)
{
	enum {
		FILES = 400
	};
	unsigned int seen[FILES] = { 0 }, count = 0;
	struct dirent *entry;
	DIR *dir;

	for (int i = 0; i < FILES; i++)
		ASSERT_OK(mknod(th_format("dev0/%0100d", i), S_IFREG | 0644, 0));
	ASSERT_TRUE(dir = opendir("dev0"));
	while ((entry = readdir(dir))) {
		if (entry->d_name[0] == '.')
			continue;
		ASSERT_EQ('0', entry->d_name[0]);
		seen[strtoul(entry->d_name, NULL, 10)]++;
		if (++count == 1) {
			replace();
			ASSERT_OK(mkdir("dev0/newer", 0755));
		}
	}
	closedir(dir);
	for (int i = 0; i < FILES; i++)
		ASSERT_EQ(1, seen[i]);
}

SUPERVISED_TEST(orphans_stay_until_they_are_let_go, OPTIONS)
{
	uint64_t names = free_names();
	int open_file, known_file, known_dir;

	ASSERT_OK(mkdir("dev0/d", 0755));
	ASSERT_EQ(0, file_make("dev0/d/open", KIB(8), 1));
	ASSERT_EQ(0, file_make("dev0/d/known", KIB(4), 2));
	open_file = file_open("dev0/d/open", O_RDWR);
	known_file = file_open("dev0/d/known", O_PATH);
	known_dir = file_open("dev0/d", O_PATH);
	ASSERT_OK(unlink("dev0/d/open"));
	ASSERT_OK(unlink("dev0/d/known"));
	ASSERT_OK(rmdir("dev0/d"));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "files") == 1));

	replace();
	replace();
	EXPECT_EQ(KIB(4), fresh(known_file, "").stx_size);
	EXPECT_EQ(0, fresh(known_dir, "").stx_nlink);
	EXPECT_EQ(0, pattern_write(open_file, KIB(8), KIB(8), 1));
	EXPECT_TRUE(pattern_matches(open_file, 0, KIB(16), 1));
	EXPECT_SUBSTR("\"path\":\"d/open\"", text_read("sys/dev0/allocations"));
	EXPECT_EQ(KIB(16), mount_stat(0, "deleted_bytes"));
	EXPECT_OK(close(open_file));
	close(known_file);
	close(known_dir);
	EXPECT_TRUE(EVENTUALLY(free_names() == names && !mount_stat(0, "files")));
}

SUPERVISED_TEST(merges_and_derived_files, door_options(OPTIONS))
{
	int ctl = door_open(), old;
	const char *staged = th_format("%s/new", temp_dir(ctl));

	ASSERT_OK(mkdir("dev0/model", 0755));
	ASSERT_EQ(0, file_make("dev0/model/notes", 10, 1));
	old = file_open("dev0/model", O_PATH);
	ASSERT_OK(mkdir(staged, 0755));
	ASSERT_EQ(0, file_make(th_format("%s/weights", staged), 10, 2));
	ASSERT_EQ(0, attr_set(staged, "merge", "keep"));
	ASSERT_EQ(0, file_make("dev0/copy", 10, 3));
	ASSERT_EQ(0, attr_set("dev0/copy", "sources", attr_get("dev0/model/notes", "handle")));

	replace();
	ASSERT_OK(renameat2(AT_FDCWD, staged, AT_FDCWD, "dev0/model", RENAME_EXCHANGE));
	replace();
	EXPECT_EQ(2, dir_count("dev0/model"));
	EXPECT_OK(faccessat(old, "notes", R_OK, 0));
	EXPECT_ERRNO(ESTALE, faccessat(old, "weights", R_OK, 0));
	EXPECT_STREQ("1", attr_get("dev0/copy", "sources"));
	ASSERT_OK(truncate("dev0/model/notes", 5));
	replace();
	EXPECT_TRUE(EVENTUALLY(dir_count("dev0") == 2 && !exists("dev0/copy")));
}

/* Its subdirectories get a new parent, of which the kernel is not told. */
static void merge_into(const char *path)
{
	const char *staged = th_format("%s/new", temp_dir(file_open("sys/ctl", O_RDWR)));

	ASSERT_OK(mkdir(staged, 0755));
	ASSERT_EQ(0, attr_set(staged, "merge", "keep"));
	ASSERT_OK(renameat2(AT_FDCWD, staged, AT_FDCWD, path, RENAME_EXCHANGE));
}

/* This asks the daemon, whatever the kernel has cached. */
static void look_up_dir(const char *path)
{
	ASSERT_EQ(EEXIST, ERRNO_OF(mkdir(path, 0755)));
}

/* The kernel takes a directory that comes back under a new number for another. */
static bool has_kept_its_path(int dir)
{
	char path[PATH_MAX] = "";

	ASSERT_OK(readlink(th_format("/proc/self/fd/%d", dir), path, sizeof(path) - 1));
	return !strstr(path, "(deleted)");
}

SUPERVISED_TEST(directories_below_a_merge_keep_their_numbers, OPTIONS)
{
	int first, renumbered, below, made;

	ASSERT_OK(mkdir("dev0/m", 0755) || mkdir("dev0/m/a", 0755) || mkdir("dev0/m/a/b", 0755));
	first = file_open("dev0/m/a", O_PATH);
	do {
		merge_into("dev0/m");
		look_up_dir("dev0/m/a");
		look_up_dir("dev0/m/a");
	} while (has_kept_its_path(first));
	renumbered = file_open("dev0/m/a", O_PATH);
	below = file_open("dev0/m/a/b", O_PATH);
	ASSERT_OK(mkdir("dev0/m/made", 0755));
	made = file_open("dev0/m/made", O_PATH);

	replace();
	for (int i = 0; i < 2; i++) {
		look_up_dir("dev0/m/a/b");
		look_up_dir("dev0/m/made");
	}
	EXPECT_TRUE(has_kept_its_path(renumbered));
	EXPECT_TRUE(has_kept_its_path(below));
	EXPECT_TRUE(has_kept_its_path(made));
	EXPECT_OK(mkdirat(first, "c", 0755));
	EXPECT_TRUE(exists("dev0/m/a/c"));
}

/* A rename that waits for a write holds the lock that the kernel needs to move a directory. */
TEST(a_merged_directory_is_reached_wherever_the_daemon_dies)
{
	enum {
		DIRS = 8
	};
	static struct mount mount = { .daemon = "tests/fs/gpumemfs-crashing" };
	pid_t writer, renamer;

	mount_start(&mount, "supervise,size=2M,swap=0,wait=3600");
	ASSERT_OK(mkdir("dev0/m", 0755) || mkdir("dev0/from", 0755) || mkdir("dev0/to", 0755));
	for (int i = 1; i <= DIRS; i++) {
		ASSERT_OK(mkdir(th_format("dev0/m/%d", i), 0755));
		file_open(th_format("dev0/m/%d", i), O_PATH); /* so the kernel keeps its entry */
	}
	merge_into("dev0/m");
	ASSERT_EQ(0, file_make("dev0/hoard", MIB(2), 1));
	writer = IN_CHILD(file_make("dev0/from/a", 100, 2));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters")));
	renamer = IN_CHILD(ERRNO_OF(rename("dev0/from/a", "dev0/to/a")));
	ASSERT_TRUE(EVENTUALLY(is_in_state(renamer, ") D ")));

	for (int point = 1; point <= DIRS; point++) {
		th_crash_at_write(mount.emu, (uint64_t)point);
		EXPECT_OK(access(th_format("dev0/m/%d", point), F_OK)) TH_LOG("point %d", point);
		th_crash_at_write(mount.emu, 0);
		ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters")));
	}
	EXPECT_LE(4, mount.emu->injected);
	ASSERT_OK(unlink("dev0/hoard"));
	EXPECT_EQ(0, child_result(writer));
	EXPECT_EQ(0, child_result(renamer));
	mount_stop(&mount);
}

SUPERVISED_TEST(quotas_are_still_taken, OPTIONS ",max_open=3")
{
	int fds[3];

	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	fds[0] = file_open("dev0/a", O_RDONLY);
	fds[1] = file_open("dev0/a", O_RDONLY);
	replace();
	ASSERT_TRUE(EVENTUALLY((fds[2] = open("dev0/a", O_RDONLY)) >= 0));
	EXPECT_ERRNO(ENFILE, open("dev0/a", O_RDONLY));
	close(fds[0]);
	EXPECT_TRUE(EVENTUALLY(open("dev0/a", O_RDONLY) >= 0));
}

static const char *read_rest(int fd)
{
	char text[KIB(16)] = "";

	for (ssize_t got, used = 0; (got = read(fd, text + used, sizeof(text) - 1 - used));
	     used += got)
		ASSERT_OK(got);
	return th_format("%s", text);
}

SUPERVISED_TEST(readers_of_sys_go_on, door_options(OPTIONS))
{
	int ctl = door_open(), stats = file_open("sys/dev0/stats", O_RDONLY), listing;
	const char *snapshot = text_read("sys/dev0/stats"), *events;
	char first;
	pid_t poller;

	ASSERT_EQ(1, read(stats, &first, 1));
	ASSERT_EQ(0, file_make("dev0/a", 10, 1));
	ASSERT_EQ(0, file_make("dev0/b", 10, 1));
	listing = file_open("sys/dev0/allocations", O_RDONLY);
	ASSERT_EQ(1, read(listing, &first, 1));
	events = text_read("sys/events");
	ASSERT_EQ(1, read(ctl, &first, 1));

	replace();
	EXPECT_STREQ(snapshot + 1, read_rest(stats));
	EXPECT_STREQ(events, text_read("sys/events"));
	EXPECT_STREQ(events + 1, read_rest(ctl));
	events = read_rest(listing);
	EXPECT_EQ(events, strstr(events, "\"path\":"));
	EXPECT_TRUE(strstr(events, "\"path\":\"a\"") && strstr(events, "\"path\":\"b\""));

	ASSERT_EQ(0, poll(&(struct pollfd){ ctl, POLLIN, 0 }, 1, 1));
	poller = IN_CHILD(poll(&(struct pollfd){ ctl, POLLIN, 0 }, 1, -1));
	usleep(50000);
	replace();
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(1, child_result(poller));
	EXPECT_SUBSTR("\"seq\":5,", read_rest(ctl));
}

SUPERVISED_TEST(a_control_descriptor_keeps_what_it_owns, door_options(OPTIONS))
{
	int ctl = door_open(), keeper = door_open();
	uint64_t temporary = temp_new(ctl, KIB(4)), file = handle_make("dev0/a", KIB(4), 1);
	uint64_t pinned = ASK(ctl, PIN_SET, set, .count = 1, .members = { { file } }).set;
	uint64_t begun = ASK(ctl, PIN_SET, set, .flags = GPUMEM_IOC_MORE, .count = 1,
			     .members = { { temporary } })
				 .set;
	const char *dir = temp_dir(ctl), *kept = temp_path(keeper, temp_new(keeper, 1));

	ASSERT_EQ(0, CALL(keeper, DIRECTORY, directory, .flags = GPUMEM_IOC_KEEP));
	ASSERT_EQ(0, CALL(ctl, MAKE_ROOM, room, .bytes = MIB(1), .hold_ms = 1000000));

	replace();
	EXPECT_STREQ(dir, temp_dir(ctl));
	EXPECT_TRUE(handle_stat(ctl, temporary).status & GPUMEM_IOC_STATUS_TEMPORARY);
	EXPECT_EQ(EBUSY, CALL(ctl, EVICT, file, .handle = file));
	EXPECT_EQ(0, CALL(ctl, UNPIN_SET, unset, .set = pinned));
	EXPECT_EQ(0, handle_stat(ctl, file).pins);
	EXPECT_EQ(0, CALL(ctl, PIN_SET, set, .set = begun, .count = 1, .members = { { file } }));
	EXPECT_EQ(1, handle_stat(ctl, temporary).pins);
	EXPECT_LT(begun, ASK(ctl, PIN_SET, set, .count = 0).set);
	EXPECT_EQ(MIB(1), mount_stat(0, "reserved_bytes"));

	replace();
	close(keeper);
	close(ctl);
	EXPECT_TRUE(EVENTUALLY(!exists(dir)));
	EXPECT_TRUE(exists(kept));
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	EXPECT_EQ(0, mount_stat(0, "reserved_bytes"));
}

SUPERVISED_TEST(live_options, OPTIONS ",wait=1,user_size.1001=2M,user_hold=4M")
{
	const char *before;

	ASSERT_EQ(0, text_write("sys/options", "wait=2,policy=lru,user_size.1001=3M"));
	ASSERT_EQ(0, text_write("sys/options", "linger=7\nwait=3,swap=32M,headroom=6M"));
	ASSERT_EQ(0, text_write("sys/options", "user_hold=8M,delete=kill,recall=2,turn=3"));
	ASSERT_EQ(EINVAL, text_write("sys/options", "wait=4,policy=none"));
	ASSERT_EQ(0, text_write("sys/dev0/limit", "12M"));
	before = text_read("sys/options");
	EXPECT_SUBSTR("\nwait 3\n", before);
	replace();
	EXPECT_STREQ(before, text_read("sys/options"));
	replace();
	EXPECT_STREQ(before, text_read("sys/options"));
}

SUPERVISED_TEST(a_mapping_undoes_no_write, OPTIONS)
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);
	char *data, seen[3] = "";

	ASSERT_EQ(2, write(fd, "AA", 2));
	ASSERT_OK(fsync(fd));
	data = mmap(NULL, 2, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, data);
	data[0] = 'M';
	replace();
	ASSERT_EQ(1, pwrite(fd, "W", 1, 1));
	data[0] = 'N';
	ASSERT_OK(msync(data, 2, MS_SYNC));
	ASSERT_EQ(2, pread(fd, seen, 2, 0));
	EXPECT_STREQ("NW", seen);
}

SUPERVISED_TEST(tickets_and_attachments, door_options(OPTIONS))
{
	uint64_t a = handle_make("dev0/a", MIB(3), 1), held, idle, version;
	int ctl = door_open(), wire = wire_open(), gone = wire_open();
	struct gpumem_ioc_ticket ticket = ASK(ctl, TICKET, ticket, .handle = a);

	ASSERT_EQ(0, file_make("dev0/b", 10, 2));
	held = wire_attach(wire, "dev0/a", true);
	idle = wire_attach(wire, "dev0/b", false);
	version = WIRE(wire, RELEASE, .id = idle).version;
	wire_attach(gone, "dev0/a", false);

	replace();
	EXPECT_EQ(2, handle_stat(ctl, a).attaches);
	EXPECT_EQ(1, handle_stat(ctl, a).writers);
	EXPECT_ERRNO(EBUSY, truncate("dev0/a", 0));
	EXPECT_EQ(MIB(3), WIRE(wire, EXPORT, .id = held, .count = GM_WIRE_MAX_FDS).size);
	EXPECT_LT(0, WIRE(wire, EXPORT, .id = held, .count = GM_WIRE_MAX_FDS).count);
	EXPECT_EQ(0, wire_acquire(wire, (struct gm_wire_wish){ idle, .version = version,
							       .flags = GM_WIRE_UNCHANGED }));
	EXPECT_LT(idle, wire_redeem(wire, ticket).id);
	close(gone);
	EXPECT_TRUE(EVENTUALLY(handle_stat(ctl, a).attaches == 1));

	replace();
	EXPECT_EQ(-EACCES, wire_redeem(wire, ticket).error);
	EXPECT_EQ(0, WIRE(wire, FORGET, .id = held).error);
	close(wire);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "pinned_bytes")));
}

SUPERVISED_TEST(requests_that_wait_go_on, OPTIONS)
{
	const struct gm_wire_request acquire = {
		.op = GM_WIRE_ACQUIRE, .flags = GM_WIRE_TIMEOUT, .count = 1, .timeout_ms = 1000000
	};
	struct gm_wire_request request = acquire;
	struct gm_wire_reply reply;
	int wire = wire_open();
	uint64_t held;

	for (int i = 0; i < 3; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), MIB(10), 1));
	held = wire_attach(wire, "dev0/0", false);
	for (request.tag = 1; request.tag < 3; request.tag++) {
		const char *path = th_format("dev0/%" PRIu64, request.tag);

		wire_send(wire, request,
			  &(struct gm_wire_wish){ .id = wire_claim(wire, path, false) });
	}
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 2));

	replace();
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 2));
	wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_CANCEL, .tag = 1 }, NULL);
	reply = wire_reply(wire, NULL);
	EXPECT_EQ(1, reply.tag);
	EXPECT_EQ(-EINTR, reply.error);
	replace();
	wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_RELEASE, .id = held }, NULL);
	for (int i = 0; i < 2; i++)
		EXPECT_EQ(0, wire_reply(wire, NULL).error);
	EXPECT_STREQ("1", attr_get("dev0/2", "pins"));
	EXPECT_EQ(0, poll(&(struct pollfd){ wire, POLLIN, 0 }, 1, 0));
}

static struct gm_wire_recall next_recall(int recalls)
{
	struct gm_wire_recall recall;

	ASSERT_EQ(sizeof(recall), recv(recalls, &recall, sizeof(recall), 0));
	return recall;
}

SUPERVISED_TEST(leases_and_their_recalls, door_options(OPTIONS ",recall=1000"))
{
	uint64_t handle = handle_make("dev0/a", MIB(3), 1), id;
	int ctl = door_open(), wire = wire_open(), fds[GM_WIRE_MAX_FDS];

	wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_SUBSCRIBE }, NULL);
	ASSERT_EQ(2, wire_reply(wire, fds).count);
	id = wire_claim(wire, "dev0/a", true);
	ASSERT_EQ(0, WIRE(wire, LEASE, .id = id).error);
	replace();
	EXPECT_ERRNO(EBUSY, truncate("dev0/a", 0));
	ASSERT_EQ(0, wire_acquire(wire, (struct gm_wire_wish){ .id = id }));
	ASSERT_EQ(0, wire_acquire(wire, (struct gm_wire_wish){ .id = id }));
	replace();
	EXPECT_EQ(0, handle_stat(ctl, handle).pins);
	EXPECT_EQ(1, handle_stat(ctl, handle).writers);
	EXPECT_EQ(-EAGAIN, WIRE(wire, RELEASE, .id = id, .first = 1).error);

	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(2, next_recall(fds[0]).serial);
	replace();
	EXPECT_EQ(id, next_recall(fds[0]).id);
	EXPECT_EQ(MIB(3), mount_stat(0, "requested_bytes"));
	EXPECT_EQ(0, WIRE(wire, RELEASE, .id = id, .first = 2).error);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "files")));
	replace();
	EXPECT_EQ(ESTALE, wire_acquire(wire, (struct gm_wire_wish){ .id = id }));
	EXPECT_EQ(0, WIRE(wire, FORGET, .id = id).error);
}

static int hold_for_ever(int ready)
{
	wire_attach(wire_open(), "dev0/a", false);
	ASSERT_OK(write(ready, "", 1));
	return pause();
}

static pid_t start_holder(void)
{
	pid_t holder;
	int ready[2];

	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	ASSERT_OK(pipe(ready));
	holder = IN_CHILD(hold_for_ever(ready[1]));
	close(ready[1]);
	ASSERT_EQ(1, read(ready[0], &(char){ 0 }, 1));
	close(ready[0]);
	return holder;
}

SUPERVISED_TEST(a_holder_that_ignores_sigterm_is_still_killed, OPTIONS ",delete=kill,recall=1")
{
	pid_t holder;

	signal(SIGTERM, SIG_IGN);
	holder = start_holder();
	replace();
	ASSERT_OK(unlink("dev0/a"));
	replace();
	EXPECT_EQ(128 + SIGKILL, child_result(holder));
}

TEST(deleting_ends_the_holder_wherever_the_daemon_dies)
{
	static struct mount mount = { .daemon = "tests/fs/gpumemfs-crashing" };
	uint64_t point = 0;

	mount_start(&mount, OPTIONS ",supervise,delete=kill,max_crashes=1000");
	do {
		pid_t holder = start_holder();

		th_crash_at_write(mount.emu, ++point);
		ASSERT_OK(unlink("dev0/a"));
		ASSERT_EQ(128 + SIGTERM, child_result(holder));
		ASSERT_TRUE(EVENTUALLY(!mount_stat(0, "files")));
		th_crash_at_write(mount.emu, 0);
	} while (mount.emu->injected == point);
	EXPECT_LT(10, point);
	mount_stop(&mount);
}

TEST(a_programs_charge_is_exact_wherever_the_daemon_dies)
{
	static struct mount mount = { .daemon = "tests/fs/gpumemfs-crashing" };
	uint64_t point = 0;

	mount_start(&mount, OPTIONS ",supervise,max_crashes=1000");
	do {
		struct gpumem_ioc_program program = { .group = ++point, .limit = MIB(2) };
		struct gpumem_ioc_alloc alloc = { .count = 1, .size = MIB(2) }, more = alloc;
		int control = file_open("sys/ctl", O_RDWR);

		th_crash_at_write(mount.emu, point);
		ASSERT_OK(ioctl(control, GPUMEM_IOC_PROGRAM, &program));
		ASSERT_OK(ioctl(control, GPUMEM_IOC_ALLOC, &alloc));
		th_crash_at_write(mount.emu, 0);
		EXPECT_ERRNO(EDQUOT, ioctl(control, GPUMEM_IOC_ALLOC, &more));
		ASSERT_OK(ioctl(control, GPUMEM_IOC_PROGRAM, &program));
		EXPECT_EQ(MIB(2), program.used);
		close(control);
		ASSERT_TRUE(EVENTUALLY(!mount_stat(0, "files")));
	} while (mount.emu->injected == point);
	EXPECT_LT(10, point);
	mount_stop(&mount);
}

TEST(a_daemon_that_dies_before_it_says_that_it_serves_loses_nothing)
{
	static struct mount mount = { .daemon = "tests/fs/gpumemfs-crashing" };
	const char *token = th_format("%s/silent", th_scratch());

	setenv("GPUMEM_TEST_SILENT", token, 1);
	close(file_open(token, O_WRONLY | O_CREAT));
	mount_start(&mount, OPTIONS ",supervise");
	/* The mount's first daemon, and then a successor. */
	for (int round = 1; round <= 2; round++) {
		ASSERT_TRUE(EVENTUALLY(!exists(token)));
		ASSERT_EQ(0, file_make(th_format("dev0/%d", round), KIB(300), round));
		if (round == 1)
			close(file_open(token, O_WRONLY | O_CREAT));
		mount_crash();
	}
	EXPECT_TRUE(file_holds("dev0/1", KIB(300), 1));
	EXPECT_TRUE(file_holds("dev0/2", KIB(300), 2));
	mount_stop(&mount);
}

TEST_HARNESS_MAIN
