// SPDX-License-Identifier: Apache-2.0
/* Uses of many buffers, which the library maps one by one while the rest are being swapped in. */
#include <sys/mman.h>

#include "tests/lib/client.h"

#define FILES 20
#define TOTAL MIB(3)
#define PROGRAMS 3
#define ROUNDS 6

static struct gpumem_buffer *buffers[FILES];
static struct gm_emu_control *emulator;

static struct {
	pthread_t thread;
	_Atomic bool done;
	int result;
} asker;

static const char *path_of(unsigned int program, unsigned int file)
{
	return th_format("dev0/%u.%u", program, file);
}

/* One program's files fill the device. Every third ends short of its last granule. */
static void start(const char *options, unsigned int programs)
{
	emulator = mount_emulator(&server);
	ASSERT_OK(setenv("GPUMEM_EMU_GRANULARITY", "65536", 1));
	client_start(th_format("size=3M,swap=32M,%s", options));
	for (unsigned int i = 0; i < programs * FILES; i++) {
		const char *path = path_of(i / FILES, i % FILES);

		ASSERT_EQ(0, file_make(path, (i % 5 ? KIB(64) : KIB(512)) - (i % 3 ? 0 : 100),
				       i % FILES + 1));
		ASSERT_DONE(gpumem_evict(path));
	}
}

static void attach_all(unsigned int program)
{
	for (unsigned int i = 0; i < FILES; i++)
		buffers[i] = attach(path_of(program, i), GPUMEM_SWAPPABLE | GPUMEM_WRITE);
}

static void detach_all(void)
{
	for (unsigned int i = 0; i < FILES; i++)
		EXPECT_DONE(gpumem_detach(buffers[i]));
}

static unsigned int mapped(void)
{
	unsigned int count = 0;

	for (unsigned int i = 0; i < FILES; i++)
		count += buffer_is_mapped(buffers[i]);
	return count;
}

/* Check that the buffers hold what @round - 1 left, and leave something else. */
static int use_all(unsigned int round)
{
	int use = gpumem_use_begin(buffers, FILES, 0, GPUMEM_FOREVER);

	if (use < 0)
		return use;
	for (unsigned int i = 0; i < FILES; i++) {
		EXPECT_TRUE(buffer_holds(buffers[i], round * FILES + i + 1)) TH_LOG("file %u", i);
		buffer_fill(buffers[i], (round + 1) * FILES + i + 1);
	}
	return gpumem_use_end(use);
}

static void *ask(void *unused)
{
	asker.result = use_all(0);
	asker.done = true;
	return unused;
}

/* The rest take seconds to arrive, until finish_asking() speeds up the link. */
static void ask_until_one_is_mapped(void)
{
	attach_all(0);
	gm_emu_set_link(emulator, MIB(1) / th_time_scale());
	ASSERT_EQ(0, pthread_create(&asker.thread, NULL, ask, NULL));
	ASSERT_TRUE(EVENTUALLY(mapped() > 0));
	EXPECT_GT(TOTAL, mount_stat(0, "swap_in_bytes"));
}

static int finish_asking(void)
{
	gm_emu_set_link(emulator, 0);
	pthread_join(asker.thread, NULL);
	return asker.result;
}

static void evict_and_check(unsigned int round)
{
	for (unsigned int i = 0; i < FILES; i++)
		if (buffer_is_mapped(buffers[i]))
			EXPECT_DONE(gpumem_evict(path_of(0, i)));
	EXPECT_EQ(0, mapped());
	EXPECT_DONE(use_all(round));
	detach_all();
	client_stop();
}

TEST(a_buffer_is_mapped_and_usable_while_the_rest_arrive)
{
	unsigned int first = 0;
	int use;

	start("turn=0", 1);
	ask_until_one_is_mapped();
	while (!buffer_is_mapped(buffers[first]))
		first++;
	use = use_begin(buffers[first]);
	EXPECT_TRUE(buffer_holds(buffers[first], first + 1));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_FALSE(asker.done);
	EXPECT_EQ(0, finish_asking());
	evict_and_check(1);
}

TEST(a_request_that_fails_keeps_only_what_was_mapped)
{
	start("turn=0", 1);
	ask_until_one_is_mapped();
	ASSERT_OK(unlink(path_of(0, 0)));
	EXPECT_EQ(-ESTALE, finish_asking());
	for (unsigned int i = 1; i < FILES; i++)
		EXPECT_STREQ(buffer_is_mapped(buffers[i]) ? "resident" : "swapped",
			     attr_get(path_of(0, i), "state"));
	for (unsigned int i = 1; i < FILES; i++) {
		EXPECT_DONE(gpumem_evict(path_of(0, i)));
		EXPECT_TRUE(buffer_holds(buffers[i], i + 1));
	}
	detach_all();
	client_stop();
}

TEST(a_crash_between_offers_loses_nothing)
{
	start("supervise", 1);
	ask_until_one_is_mapped();
	mount_crash();
	EXPECT_EQ(0, finish_asking());
	evict_and_check(1);
}

static int compete(unsigned int program, _Atomic unsigned int *finished)
{
	attach_all(program);
	for (unsigned int round = 0; round < ROUNDS; round++) {
		EXPECT_DONE(use_all(round));
		/* Make sure that the next round is a swap-in too. */
		if (mapped() == FILES && round + 1 < ROUNDS)
			for (unsigned int i = 0; i < FILES; i += 2)
				EXPECT_DONE(gpumem_evict(path_of(program, i)));
	}
	detach_all();
	client_close();
	++*finished;
	return 0;
}

TEST_TIMEOUT(programs_take_turns_while_the_daemon_is_replaced, 120)
{
	_Atomic unsigned int *finished = mmap(NULL, sizeof(*finished), PROT_READ | PROT_WRITE,
					      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t pids[PROGRAMS];

	start("supervise,turn=0", PROGRAMS);
	gm_emu_set_link(emulator, MIB(64));
	for (unsigned int i = 0; i < PROGRAMS; i++)
		pids[i] = IN_CHILD(compete(i, finished));
	for (int i = 0; i < 3 && !*finished; i++) {
		ASSERT_TRUE(
			EVENTUALLY(*finished || mount_stat(0, "swap_in_bytes") > TOTAL * 3 / 2));
		(i == 1 ? mount_restart : mount_crash)();
	}
	for (unsigned int i = 0; i < PROGRAMS; i++)
		EXPECT_EQ(0, child_result(pids[i]));
	client_stop();
}

TEST_HARNESS_MAIN
