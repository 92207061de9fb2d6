// SPDX-License-Identifier: Apache-2.0
#include <stdlib.h>

#include "cuda/emu/control.h"
#include "tests/harness.h"

static const char path[] = "/tmp/control";

static void write_a_large_file(void)
{
	ASSERT_EQ(0, system("mkdir mount && GPUMEM_EMU_CONTROL=/tmp/control gpumemfs mount"));
	ASSERT_EQ(0, system("head -c 32M /dev/zero >mount/dev0/file"));
}

TEST(steers_the_emulator)
{
	/* EXAMPLE */
}

TEST_HARNESS_MAIN
