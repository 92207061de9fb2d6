// SPDX-License-Identifier: Apache-2.0
/* user_hold=, each user's figures, and the daemon's explanations of its refusals. */
#include <stdio.h>
#include <sys/resource.h>

#include "tests/ipc/rig.h"

static struct mount server;

static void act_as(uid_t uid)
{
	ASSERT_OK(seteuid(0));
	ASSERT_OK(seteuid(uid));
}

#define USERS_TEST(name, options)              \
	static void among_users_##name(void);  \
	TEST(name)                             \
	{                                      \
		need_root();                   \
		mount_start(&server, options); \
		act_as(ALICE);                 \
		among_users_##name();          \
		act_as(0);                     \
		mount_stop(&server);           \
	}                                      \
	static void among_users_##name(void)

#define EXPECT_HAS(text, part) EXPECT_STREQ(part, strstr(text, part) ? part : text)

static const char *read_text(const char *path)
{
	int fd = file_open(path, O_RDONLY);
	char text[4096];
	ssize_t size = read(fd, text, sizeof(text) - 1);

	ASSERT_OK(size);
	close(fd);
	return th_format("%.*s", (int)size, text);
}

/* The figure of the user whom the case acts as. */
static uint64_t figure(const char *key)
{
	const char *at = strstr(read_text("sys/dev0/users"), key);

	ASSERT_TRUE(at);
	return strtoull(strchr(at, ':') + 1, NULL, 10);
}

static void set_options(const char *text)
{
	uid_t uid = geteuid();
	int fd;

	act_as(0);
	fd = file_open("sys/options", O_WRONLY);
	ASSERT_OK(write(fd, text, strlen(text)));
	close(fd);
	act_as(uid);
}

static const char *why(int err)
{
	struct gpumem_ioc_explain answer = { .error = (uint32_t)err };
	int fd = file_open("dev0", O_RDONLY);

	if (ioctl(fd, GPUMEM_IOC_EXPLAIN, &answer))
		snprintf(answer.text, sizeof(answer.text), "%s", errno == ENOENT ? "" : "failed");
	close(fd);
	return th_format("%s", answer.text);
}

static int attach(int wire, const char *path)
{
	return wire_acquire(wire, (struct gm_wire_wish){ .id = wire_claim(wire, path, false) });
}

static int pin_set(int ctl, uint64_t first, uint64_t second)
{
	return CALL(ctl, PIN_SET, set, .count = 2, .members = { { first, 0 }, { second, 0 } });
}

USERS_TEST(every_kind_of_hold_counts_once, "size=32M,user_hold=8M")
{
	uint64_t a = handle_make("dev0/a", MIB(4), 1), b = handle_make("dev0/b", MIB(4), 2);
	uint64_t c = handle_make("dev0/c", MIB(4), 3);
	int wire = wire_open(), ctl = door_open();

	ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
	ASSERT_EQ(0, attach(wire, "dev0/a"));
	EXPECT_EQ(EDQUOT, pin_set(ctl, b, c));
	EXPECT_EQ(MIB(4), figure("held_bytes"));
	ASSERT_EQ(0, pin_set(ctl, a, b));
	EXPECT_EQ(MIB(8), figure("held_bytes"));

	ASSERT_EQ(0, attr_set("dev0/c", "state", "swapped"));
	EXPECT_EQ(EDQUOT, attr_set("dev0/c", "pin", "1"));
	EXPECT_EQ(EDQUOT, CALL(ctl, PIN, file, .handle = c));
	EXPECT_EQ(EDQUOT, attach(wire, "dev0/c"));
	EXPECT_HAS(why(EDQUOT), "user_hold=8 MiB lets user 1001 pin or attach no more on dev0; "
				"8 MiB is held and this needs 4 MiB more");
	EXPECT_STREQ("swapped", attr_get("dev0/c", "state"));
	EXPECT_EQ(0, CALL(ctl, PREFETCH, file, .handle = c));

	close(ctl);
	close(wire);
	EXPECT_TRUE(EVENTUALLY(figure("held_bytes") == MIB(4)));
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_TRUE(EVENTUALLY(!figure("held_bytes")));
}

USERS_TEST(a_held_file_cannot_grow_past_the_limit, "size=32M,user_hold=5M")
{
	int wire = wire_open();

	ASSERT_OK(mkdir("dev0/d", 0700));
	ASSERT_EQ(0, attr_set("dev0/d", "pin", "1"));
	ASSERT_EQ(0, file_make("dev0/d/a", MIB(4), 1));
	EXPECT_ERRNO(EDQUOT, truncate("dev0/d/a", MIB(4) + 1));
	EXPECT_EQ(EDQUOT, file_make("dev0/d/b", MIB(2), 1));
	ASSERT_OK(unlink("dev0/d/b"));
	ASSERT_EQ(0, file_make("dev0/small", 1, 1));
	EXPECT_EQ(EDQUOT, attach(wire, "dev0/small")); /* it would take a granule */
	EXPECT_EQ(MIB(4), figure("held_bytes"));
	EXPECT_EQ(0, file_make("dev0/parked", MIB(20), 1));
}

USERS_TEST(a_hold_counts_for_who_makes_it, "size=32M,user_hold=4M,share=readers")
{
	int wire;

	ASSERT_EQ(0, file_make("dev0/a", MIB(4), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(6), 2));
	ASSERT_OK(chmod("dev0/a", 0644) || chmod("dev0/b", 0644));
	act_as(BOB);
	wire = wire_open();
	EXPECT_EQ(EDQUOT, attach(wire, "dev0/b"));
	EXPECT_EQ(0, attach(wire, "dev0/a"));
	EXPECT_EQ(MIB(4), figure("held_bytes"));
	EXPECT_EQ(0, figure("resident_bytes"));
	act_as(ALICE);
	EXPECT_EQ(0, figure("held_bytes"));

	act_as(0);
	ASSERT_EQ(0, attr_set("dev0/b", "pin", "1"));
	act_as(ALICE);
	EXPECT_EQ(MIB(6), figure("held_bytes"));
	act_as(0);
	ASSERT_OK(chown("dev0/b", BOB, BOB));
	act_as(ALICE);
	EXPECT_EQ(0, figure("held_bytes"));
	act_as(BOB);
	EXPECT_EQ(MIB(10), figure("held_bytes"));
}

USERS_TEST(limits_change_for_all_or_for_one, "size=32M")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(6), 1));
	ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
	EXPECT_ERRNO(EACCES, open("sys/options", O_WRONLY));
	set_options("user_size=4M,user_hold=2M");
	EXPECT_EQ(EDQUOT, file_make("dev0/b", 1, 1));
	EXPECT_HAS(why(EDQUOT), "user_size=4 MiB lets user 1001 store no more on dev0; 6 MiB is");
	EXPECT_TRUE(file_holds("dev0/a", MIB(6), 1));

	set_options("user_size.1001=none,user_hold.1001=25%");
	ASSERT_EQ(0, file_make("dev0/b", MIB(2), 1));
	EXPECT_EQ(0, attr_set("dev0/b", "pin", "1"));
	act_as(BOB);
	EXPECT_STREQ(
		"{\"uid\":1002,\"files\":0,\"resident_bytes\":0,\"swapped_bytes\":0,"
		"\"held_bytes\":0,\"size_limit_bytes\":4194304,\"hold_limit_bytes\":2097152}\n",
		read_text("sys/dev0/users"));
	act_as(ALICE);
	EXPECT_EQ(MIB(8), figure("hold_limit_bytes"));
	set_options("user_hold.1001=default");
	EXPECT_EQ(MIB(2), figure("hold_limit_bytes"));
}

USERS_TEST(an_explanation_names_no_file_of_another_user, "size=8M")
{
	const char *text;

	ASSERT_EQ(0, file_make("dev0/mine", MIB(4), 1));
	act_as(BOB);
	ASSERT_EQ(0, file_make("dev0/secret", MIB(6), 2));
	wire_attach(wire_open(), "dev0/secret", false);
	act_as(ALICE);
	ASSERT_EQ(ENOSPC, attr_set("dev0/mine", "pin", "1"));
	act_as(BOB);
	EXPECT_STREQ("", why(ENOSPC));
	act_as(ALICE);
	text = why(ENOSPC);
	EXPECT_HAS(text,
		   th_format("a file of user 1002 (6 MiB, attached by process %d)", getpid()));
	EXPECT_FALSE(strstr(text, "secret") || strstr(text, "swap"));
	EXPECT_STREQ("", why(ENOSPC));

	act_as(0);
	ASSERT_EQ(ENOSPC, attach(wire_open(), "dev0/mine"));
	EXPECT_HAS(why(ENOSPC), "dev0/secret (6 MiB");
}

USERS_TEST(limits_on_names_and_descriptors_are_named, "size=8M,nr_inodes=4,max_open=2")
{
	int fd;

	ASSERT_EQ(0, file_make("dev0/a", 0, 1));
	EXPECT_ERRNO(EDQUOT, mkdir("dev0/b", 0700));
	EXPECT_HAS(why(EDQUOT), "1 files, folders and links (a quarter of nr_inodes=)");
	fd = file_open("dev0/a", O_RDONLY);
	file_open("dev0/a", O_RDONLY);
	EXPECT_ERRNO(ENFILE, open("dev0/a", O_RDONLY));
	EXPECT_HAS(why(ENFILE), "2 open files (max_open=)");
	close(fd);

	act_as(0);
	ASSERT_OK(mkdir("dev0/1", 0700) || mkdir("dev0/2", 0700) || mkdir("dev0/3", 0700));
	EXPECT_ERRNO(ENOSPC, mkdir("dev0/4", 0700));
	EXPECT_HAS(why(ENOSPC), "nr_inodes=4");
}

TEST_HARNESS_MAIN
