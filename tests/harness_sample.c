// SPDX-License-Identifier: Apache-2.0
/* Cases that end in every possible way, for harness_test.sh to look at. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/harness.h"

TEST(passes)
{
	const char *text = th_format("%s-%d", "a", 1);

	EXPECT_LT(-1, UINT64_MAX);
	EXPECT_NE(UINT64_MAX - 1, UINT64_MAX);
	EXPECT_GT(0.5, 0.25);
	ASSERT_NE(NULL, text);
	EXPECT_STREQ("a-1", text);
	EXPECT_SUBSTR("-1", text);
	EXPECT_MEMEQ("a-2", text, 2);
	EXPECT_EQ(0, access(th_format("%s/tests", th_build_dir()), F_OK));
}

TEST(expects)
{
	EXPECT_EQ(1, 1 + 1) TH_LOG("handler ran");
	EXPECT_STREQ("a", NULL);
	EXPECT_MEMEQ("abc", "abd", 3);
}

TEST(skips)
{
	SKIP(return, "no %s", "luck");
}

TEST(crashes)
{
	raise(SIGKILL);
}

TEST(exits)
{
	exit(0);
}

TEST(fails_in_child)
{
	if (!fork())
		ASSERT_TRUE(false);
	wait(NULL);
}

TEST_TIMEOUT(hangs, 1)
{
	if (mount("sample", th_scratch(), "tmpfs", 0, NULL))
		TH_LOG("hanging without a mount");
	pause();
}

FIXTURE(box)
{
	int value;
};

FIXTURE_VARIANT(box)
{
	int value;
};

FIXTURE_VARIANT_ADD(box, one){ 1 };
FIXTURE_VARIANT_ADD(box, two){ 2 };

FIXTURE_SETUP(box)
{
	self->value = variant->value;
}

FIXTURE_TEARDOWN(box)
{
	TH_LOG("tore down %d", self->value);
}

TEST_F(box, holds_one)
{
	ASSERT_EQ(1, self->value);
	TH_LOG("went on");
}

TEST_HARNESS_MAIN
