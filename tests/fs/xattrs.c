// SPDX-License-Identifier: Apache-2.0
/* The syntax of user.gpumem.*, and the attributes that are only stored. */
#include <sys/xattr.h>

#include "tests/fs/mount.h"

/* The listed names, each between two spaces. */
static const char *listed(const char *path)
{
	char names[1024];
	ssize_t size = listxattr(path, names, sizeof(names));

	ASSERT_OK(size);
	EXPECT_EQ(size, listxattr(path, NULL, 0));
	for (ssize_t i = 0; i < size; i++)
		if (!names[i])
			names[i] = ' ';
	return th_format(" %.*s", (int)size, names);
}

MOUNT_TEST(new_file, "size=8M")
{
	const char *names[] = { "pin", "state", "generation", "handle" };
	size_t length = 1;

	ASSERT_EQ(0, file_make("dev0/a", 0, 1));
	EXPECT_STREQ("0", attr_get("dev0/a", "pin"));
	EXPECT_STREQ("0", attr_get("dev0/a", "pins"));
	EXPECT_STREQ("resident", attr_get("dev0/a", "state"));
	EXPECT_STREQ("writers", attr_get("dev0/a", "share"));
	EXPECT_LT(0, attr_number("dev0/a", "generation"));
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const char *name = th_format(" user.gpumem.%s ", names[i]);

		EXPECT_SUBSTR(name, listed("dev0/a"));
		length += strlen(name) - 1;
	}
	EXPECT_EQ(length, strlen(listed("dev0/a")));
}

MOUNT_TEST(short_buffers, "size=8M")
{
	char value[16];

	ASSERT_EQ(0, file_make("dev0/a", 0, 1));
	EXPECT_EQ(16, getxattr("dev0/a", "user.gpumem.handle", NULL, 0));
	EXPECT_EQ(16, getxattr("dev0/a", "user.gpumem.handle", value, 16));
	EXPECT_ERRNO(ERANGE, getxattr("dev0/a", "user.gpumem.handle", value, 15));
	EXPECT_ERRNO(ERANGE, listxattr("dev0/a", value, sizeof(value)));
}

MOUNT_TEST(handle_names_the_device_and_lasts, "split=8M:8M")
{
	const char *handle;

	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	ASSERT_EQ(0, file_make("dev1/a", 1, 1));
	ASSERT_TRUE(handle = attr_get("dev1/a", "handle"));
	EXPECT_EQ(16, strspn(handle, "0123456789abcdef"));
	EXPECT_MEMEQ("001", handle, 3);
	EXPECT_MEMEQ("000", attr_get("dev0/a", "handle"), 3);
	EXPECT_STRNE(handle + 3, attr_get("dev0/a", "handle") + 3);
	ASSERT_EQ(0, file_make("dev1/a", MIB(3), 1));
	ASSERT_EQ(0, attr_set("dev1/a", "state", "swapped"));
	EXPECT_STREQ(handle, attr_get("dev1/a", "handle"));
}

MOUNT_TEST(a_line_ending_or_a_nul_is_accepted, "size=8M")
{
	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	EXPECT_EQ(0, attr_set("dev0/a", "pin", "1\n"));
	EXPECT_STREQ("1", attr_get("dev0/a", "pin"));
	EXPECT_OK(setxattr("dev0/a", "user.gpumem.pin", "0", 2, 0));
	EXPECT_STREQ("0", attr_get("dev0/a", "pin"));
	EXPECT_EQ(0, attr_set("dev0/a", "share", "readers\r\n"));
	EXPECT_STREQ("readers", attr_get("dev0/a", "share"));
	EXPECT_ERRNO(EINVAL, setxattr("dev0/a", "user.gpumem.pin", "1\0x", 3, 0));
}

MOUNT_TEST(malformed_values_and_unknown_names, "size=8M")
{
	const char *bad[][2] = {
		{ "pin", "" },
		{ "pin", "2" },
		{ "pin", "yes" },
		{ "pin", " 1" },
		{ "pin", "10" },
		{ "pin", th_format("1%5000s", "") },
		{ "state", "" },
		{ "state", "swap" },
		{ "state", "Resident" },
		{ "generation", "" },
		{ "generation", "-1" },
		{ "generation", "1x" },
		{ "generation", "18446744073709551616" },
		{ "handle", "123" },
		{ "handle", "0123456789abcdeg" },
		{ "handle", "0123456789abcdef0" },
		{ "share", "all" },
		{ "pinned", "1" },
		{ "", "1" },
	};

	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		EXPECT_EQ(EINVAL, attr_set("dev0/a", bad[i][0], bad[i][1])) TH_LOG("entry %zu", i);
	EXPECT_STREQ("0", attr_get("dev0/a", "pin"));
	EXPECT_STREQ("resident", attr_get("dev0/a", "state"));
}

MOUNT_TEST(what_archivers_write_back_changes_nothing, "size=8M")
{
	const char *names[] = { "pin", "state", "generation", "handle" }, *before[4];

	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		before[i] = attr_get("dev0/a", names[i]);
	EXPECT_EQ(0, attr_set("dev0/a", "state", "partial"));
	EXPECT_EQ(0, attr_set("dev0/a", "generation", "18446744073709551615"));
	EXPECT_EQ(0, attr_set("dev0/a", "handle", "0123456789abcdef"));
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		EXPECT_OK(removexattr("dev0/a", th_format("user.gpumem.%s", names[i])));
		EXPECT_STREQ(before[i], attr_get("dev0/a", names[i]));
	}
}

MOUNT_TEST(directories_hand_down_defaults, "size=8M")
{
	ASSERT_OK(chdir("dev0"));
	ASSERT_OK(mkdir("d", 0700));
	ASSERT_EQ(0, file_make("d/before", 1, 1));
	ASSERT_EQ(0, attr_set("d", "pin", "1"));
	ASSERT_EQ(0, attr_set("d", "share", "readers"));
	EXPECT_EQ(EINVAL, attr_set("d", "pin", "2"));
	EXPECT_STREQ("1", attr_get("d", "pin"));
	EXPECT_STREQ(" ", listed("d"));

	ASSERT_OK(mkdir("d/e", 0700));
	ASSERT_EQ(0, file_make("d/e/after", MIB(3), 1));
	EXPECT_STREQ("0", attr_get("d/before", "pin"));
	EXPECT_STREQ("writers", attr_get("d/before", "share"));
	EXPECT_STREQ("1", attr_get("d/e/after", "pin"));
	EXPECT_STREQ("readers", attr_get("d/e/after", "share"));
	EXPECT_EQ(EBUSY, attr_set("d/e/after", "state", "swapped"));

	ASSERT_EQ(0, attr_set("d", "pin", "0"));
	ASSERT_EQ(0, file_make("d/last", 1, 1));
	EXPECT_STREQ("0", attr_get("d/last", "pin"));
}

MOUNT_TEST(share_defaults_to_the_option, "size=8M,share=readers")
{
	ASSERT_EQ(0, file_make("dev0/a", 0, 1));
	EXPECT_STREQ("readers", attr_get("dev0/a", "share"));
}

MOUNT_TEST(other_attributes_are_stored, "size=8M")
{
	const char *paths[] = { "dev0/a", "dev0/d" };
	char value[8];

	ASSERT_EQ(0, file_make("dev0/a", 0, 1));
	ASSERT_OK(mkdir("dev0/d", 0700));
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++) {
		const char *path = paths[i];

		EXPECT_ERRNO(ENODATA, getxattr(path, "user.gpumemo", value, sizeof(value)));
		EXPECT_ERRNO(ENODATA, setxattr(path, "user.gpumemo", "a", 1, XATTR_REPLACE));
		EXPECT_OK(setxattr(path, "user.gpumemo", "", 0, XATTR_CREATE));
		EXPECT_EQ(0, getxattr(path, "user.gpumemo", value, sizeof(value)));
		EXPECT_ERRNO(EEXIST, setxattr(path, "user.gpumemo", "a", 1, XATTR_CREATE));
		EXPECT_OK(setxattr(path, "user.gpumemo", "a\0b\n", 4, XATTR_REPLACE));
		EXPECT_EQ(4, getxattr(path, "user.gpumemo", value, sizeof(value)));
		EXPECT_MEMEQ("a\0b\n", value, 4);
		EXPECT_SUBSTR(" user.gpumemo ", listed(path));
		EXPECT_OK(removexattr(path, "user.gpumemo"));
		EXPECT_ERRNO(ENODATA, removexattr(path, "user.gpumemo"));
	}
}

MOUNT_TEST(other_namespaces_are_unsupported, "size=8M")
{
	ASSERT_EQ(0, file_make("dev0/a", 0, 1));
	EXPECT_ERRNO(EOPNOTSUPP, getxattr("dev0/a", "security.selinux", NULL, 0));
	EXPECT_ERRNO(EOPNOTSUPP, setxattr("dev0/a", "other.name", "a", 1, 0));
	EXPECT_STREQ("0", attr_get("dev0/a", "pin"));
}

/* However they are filled, the attributes stay bounded and can still be listed. */
MOUNT_TEST(stored_attributes_have_a_limit, "size=8M")
{
	static char bytes[KIB(64)];
	const size_t sizes[] = { 0, 4096 };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		const char *path = th_format("dev0/%zu", i);
		int count = 0, err = 0;

		ASSERT_EQ(0, file_make(path, 0, 1));
		while (!err && count < 1000)
			err = ERRNO_OF(setxattr(path, th_format("user.%0200d", count++), bytes,
						sizes[i], 0));
		EXPECT_EQ(ENOSPC, err);
		EXPECT_OK(listxattr(path, bytes, sizeof(bytes)));
		EXPECT_EQ(0, attr_set(path, "pin", "1"));
		EXPECT_OK(removexattr(path, th_format("user.%0200d", 0)));
		EXPECT_OK(setxattr(path, "user.again", bytes, sizes[i], 0));
	}
}

TEST_HARNESS_MAIN
