// SPDX-License-Identifier: Apache-2.0
/* The parsers of sizes and of the command line, with no mount. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/daemon/options.h"
#include "common/size.h"
#include "tests/harness.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIB (1ull << 20)

TEST(sizes_as_people_type_them)
{
	static const struct {
		const char *text;
		uint64_t bytes;
	} good[] = {
		{ "0", 0 },
		{ "4096", 4096 },
		{ "010", 10 },
		{ "7B", 7 },
		{ "512M", 512 * MIB },
		{ "512m", 512 * MIB },
		{ "512Mi", 512 * MIB },
		{ "512MiB", 512 * MIB },
		{ "512 MiB", 512 * MIB },
		{ "2GB", 2048 * MIB },
		{ "1.5G", 1536 * MIB },
		{ ".5k", 512 },
		{ "0.1K", 102 },
		{ "1e", 1ull << 60 },
		{ "0.99999999999999999999999999999999K", 1023 },
		{ "9223372036854775807", INT64_MAX },
		{ "80%", 800 },
		{ "12.5%", 125 },
		{ "100.0%", 1000 },
	};
	uint64_t bytes;

	for (size_t i = 0; i < COUNT(good); i++) {
		ASSERT_EQ(0, gm_size_parse(good[i].text, 1000, &bytes)) TH_LOG("%s", good[i].text);
		EXPECT_EQ(good[i].bytes, bytes) TH_LOG("%s", good[i].text);
	}
}

TEST(bad_sizes)
{
	static const char *const malformed[] = { "",	"M",   "-1",   "+1",  " 1",  "1 ",
						 "1.",	".",   "1.5",  "1e3", "1Q",  "1MM",
						 "1iB", "1,5", "0x10", "1%%", "nan", "1 2" };
	static const char *const huge[] = {
		"8E",	  "9223372036854775808", "18446744073709551616", "17179869184G", "101%",
		"100.01%"
	};
	uint64_t bytes = 7;

	for (size_t i = 0; i < COUNT(malformed); i++)
		EXPECT_EQ(-EINVAL, gm_size_parse(malformed[i], 1000, &bytes))
	TH_LOG("'%s'", malformed[i]);
	for (size_t i = 0; i < COUNT(huge); i++)
		EXPECT_EQ(-ERANGE, gm_size_parse(huge[i], 1000, &bytes)) TH_LOG("%s", huge[i]);
	EXPECT_EQ(-EINVAL, gm_size_parse("50%", 0, &bytes));
	EXPECT_EQ(7, bytes);
}

TEST(printed_sizes_read_back)
{
	uint64_t seed = 1, back;

	EXPECT_STREQ("1023 B", th_format("%s", gm_size_format(1023).text));
	EXPECT_STREQ("1 GiB", th_format("%s", gm_size_format(1024 * MIB).text));
	EXPECT_STREQ("1.0 GiB", th_format("%s", gm_size_format(1024 * MIB - 1).text));
	EXPECT_STREQ("16 EiB", th_format("%s", gm_size_format(UINT64_MAX).text));
	for (int i = 0; i < 10000; i++) {
		uint64_t bytes = th_random(&seed) >> (2 + i % 62);

		ASSERT_EQ(0, gm_size_parse(gm_size_format(bytes).text, 0, &back));
		ASSERT_GE(bytes / 19, back > bytes ? back - bytes : bytes - back);
	}
}

TEST(seconds_and_counts)
{
	uint64_t value;

	ASSERT_EQ(0, gm_seconds_parse("0.25", &value));
	EXPECT_EQ(250, value);
	ASSERT_EQ(0, gm_seconds_parse("30s", &value));
	EXPECT_EQ(30000, value);
	EXPECT_EQ(-EINVAL, gm_seconds_parse("5m", &value));
	EXPECT_EQ(-ERANGE, gm_seconds_parse("18446744073709551615", &value));
	ASSERT_EQ(0, gm_count_parse("18446744073709551615", &value));
	EXPECT_EQ(UINT64_MAX, value);
	EXPECT_EQ(-ERANGE, gm_count_parse("18446744073709551616", &value));
	EXPECT_EQ(-EINVAL, gm_count_parse("", &value));
	EXPECT_EQ(-EINVAL, gm_count_parse("1.0", &value));
}

TEST(values_lose_their_terminator)
{
	char text[4];

	ASSERT_EQ(0, gm_value_to_text(text, sizeof(text), "abc\n", 5));
	EXPECT_STREQ("abc", text);
	ASSERT_EQ(0, gm_value_to_text(text, sizeof(text), "a \r\n", 4));
	EXPECT_STREQ("a", text);
	EXPECT_EQ(-EINVAL, gm_value_to_text(text, sizeof(text), "abcd", 4));
	EXPECT_EQ(-EINVAL, gm_value_to_text(text, sizeof(text), "a\0b", 3));
}

FIXTURE(command)
{
	struct gm_options options;
};

FIXTURE_SETUP(command)
{
}

FIXTURE_TEARDOWN(command)
{
	gm_options_free(&self->options);
}

static int parse(struct gm_options *options, const char *const *argv)
{
	int argc = 0;

	while (argv[argc])
		argc++;
	gm_options_free(options);
	return gm_options_parse(options, argc, argv);
}

#define PARSE(...) parse(&self->options, (const char *const[]){ "gpumemfs", __VA_ARGS__, NULL })

TEST_F(command, defaults)
{
	ASSERT_EQ(0, PARSE("/mnt"));
	EXPECT_STREQ("/mnt", self->options.mountpoint);
	EXPECT_STREQ("gpumemfs", self->options.source);
	EXPECT_STREQ("auto", self->options.driver);
	EXPECT_NULL(self->options.size);
	EXPECT_EQ(GM_AUTO_SMS, self->options.min_sms);
	EXPECT_EQ(0, self->options.wait_ms);
	EXPECT_EQ(60000, self->options.linger_ms);
	EXPECT_NULL(self->options.swap_warm);
	EXPECT_EQ(GM_POLICY_ADAPTIVE, self->options.policy);
	EXPECT_FALSE(self->options.foreground || self->options.share_readers);
}

TEST_F(command, options_add_up_and_the_last_wins)
{
	ASSERT_EQ(0,
		  PARSE("-osize=1G,wait=1.5,share=readers", "/mnt", "-f", "-o",
			"size=80%,threads=2,emu_strict,emu_memory=1G,devices=1:GPU-ab,min_sms=0"));
	EXPECT_STREQ("80%", self->options.size);
	EXPECT_STREQ("1:GPU-ab", self->options.devices);
	EXPECT_EQ(1500, self->options.wait_ms);
	EXPECT_EQ(2, self->options.threads);
	EXPECT_EQ(0, self->options.min_sms);
	EXPECT_EQ(1024 * MIB, self->options.emu_memory);
	EXPECT_TRUE(self->options.foreground && self->options.emu_strict &&
		    self->options.share_readers);
}

TEST_F(command, policy)
{
	ASSERT_EQ(0, PARSE("/mnt", "-opolicy=lru"));
	EXPECT_EQ(GM_POLICY_LRU, self->options.policy);
	ASSERT_EQ(0, PARSE("/mnt", "-opolicy=lru,policy=adaptive"));
	EXPECT_EQ(GM_POLICY_ADAPTIVE, self->options.policy);
}

TEST_F(command, as_mount_calls_it)
{
	ASSERT_EQ(0, PARSE("gpus", "/mnt", "-n", "-o",
			   "rw,defaults,nofail,_netdev,x-systemd.after=a,noatime,,relatime"));
	EXPECT_STREQ("gpus", self->options.source);
	EXPECT_STREQ("/mnt", self->options.mountpoint);
	EXPECT_TRUE(self->options.noatime);
	ASSERT_EQ(2, self->options.fuse_count);
	EXPECT_STREQ("rw", self->options.fuse[0]);
	EXPECT_STREQ("noatime", self->options.fuse[1]);
}

TEST_F(command, commas_and_dashes_can_be_text)
{
	ASSERT_EQ(0, PARSE("-o", "swap_dir=/a\\,b,context=\"s0:c1,c2\",swap=0", "--", "-f"));
	EXPECT_STREQ("/a,b", self->options.swap_dir);
	EXPECT_STREQ("context=\"s0:c1,c2\"", self->options.fuse[0]);
	EXPECT_STREQ("0", self->options.swap);
	EXPECT_STREQ("-f", self->options.mountpoint);
}

TEST_F(command, errors_name_the_option_and_what_it_takes)
{
	static const char *const bad[][2] = {
		{ "size=lots", "512M" },
		{ "size", "512M" },
		{ "swap=-1", "512M" },
		{ "headroom=101%", "80%" },
		{ "emu_memory=50%", "4G" },
		{ "emu_memory=0", "4G" },
		{ "driver=nvidia", "auto, cuda, emu" },
		{ "policy=LRU", "adaptive or lru" },
		{ "share=all", "writers or readers" },
		{ "copy_streams=5", "1 to 4" },
		{ "threads=0", "1 to 256" },
		{ "wait=soon", "seconds" },
		{ "devices=0::1", "UUIDs" },
		{ "devices=0/1", "UUIDs" },
		{ "split=1G:", "between GPUs" },
		{ "split=/1G", "between GPUs" },
		{ "swap_dir=", "directory" },
		{ "chardev=../x", "none" },
		{ "sync_copies=1", "no value" },
		{ "siz=1G", "size, headroom" },
	};

	for (size_t i = 0; i < COUNT(bad); i++) {
		EXPECT_EQ(-EINVAL, PARSE("/mnt", "-o", bad[i][0]));
		EXPECT_SUBSTR(bad[i][0], self->options.error);
		EXPECT_SUBSTR(bad[i][1], self->options.error);
	}
}

/* In place of the C library's, to play a machine with large pages. */
static int page_size = 4096;

/* NOLINTBEGIN(bugprone-reserved-identifier) */
int __wrap_getpagesize(void);
int __wrap_getpagesize(void)
{
	return page_size;
}
/* NOLINTEND(bugprone-reserved-identifier) */

TEST_F(command, max_read_is_at_least_a_page)
{
	EXPECT_EQ(-EINVAL, PARSE("/mnt", "-o", "max_read=4095"));
	EXPECT_EQ(0, PARSE("/mnt", "-o", "max_read=4096"));
	page_size = 65536;
	EXPECT_EQ(-EINVAL, PARSE("/mnt", "-o", "max_read=65535"));
	EXPECT_SUBSTR("one page", self->options.error);
	EXPECT_EQ(0, PARSE("/mnt", "-o", "max_read=65536"));
}

TEST_F(command, bad_usage)
{
	EXPECT_EQ(-EINVAL, PARSE("-f"));
	EXPECT_SUBSTR("directory", self->options.error);
	EXPECT_EQ(-EINVAL, PARSE("/mnt", "-o"));
	EXPECT_EQ(-EINVAL, PARSE("/mnt", "-x"));
	EXPECT_EQ(-EINVAL, PARSE("/mnt", "-"));
	EXPECT_EQ(-EINVAL, PARSE("a", "b", "c"));
	EXPECT_EQ(-EINVAL, PARSE("/mnt", "-o", "size=1G,split=1G"));
	EXPECT_SUBSTR("size= and split=", self->options.error);
	EXPECT_EQ(0, PARSE("--help"));
}

TEST_F(command, mount_flags_are_bounded)
{
	const char *flags = "rw";

	for (int i = 1; i < GM_MAX_FUSE_OPTIONS; i++)
		flags = th_format("%s,rw", flags);
	EXPECT_EQ(0, PARSE("/mnt", "-o", flags));
	EXPECT_EQ(-EINVAL, PARSE("/mnt", "-o", flags, "-oro"));
}

TEST_F(command, any_line_is_taken_or_explained)
{
	static const char *const parts[] = { "size", "split", "devices", "wait", "=", ",", ":",
					     "/",    "\\",    "\"",	 "1",	 "G", ".", "%" };
	uint64_t seed = 1;
	int taken = 0;

	for (int i = 0; i < 20000; i++) {
		char list[128] = "", *end = list;
		int err;

		for (uint64_t length = th_random(&seed) % 8; length; length--)
			end = stpcpy(end, parts[th_random(&seed) % COUNT(parts)]);
		err = PARSE("/mnt", "-o", list);
		ASSERT_EQ(self->options.error[0] ? -EINVAL : 0, err) TH_LOG("%s", list);
		taken += !err;
	}
	EXPECT_LT(0, taken);
}

TEST(list_entries)
{
	const char *list = th_format("1G:2G/%064d", 1);
	char field[GM_MAX_FIELD];

	EXPECT_EQ(':', gm_options_field(&list, field));
	EXPECT_STREQ("1G", field);
	EXPECT_EQ('/', gm_options_field(&list, field));
	EXPECT_STREQ("2G", field);
	EXPECT_EQ(0, gm_options_field(&list, field));
	EXPECT_STREQ("", field);
}

TEST_HARNESS_MAIN
