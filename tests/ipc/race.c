// SPDX-License-Identifier: Apache-2.0
/* Every way to make, hold, move and free a temporary, at once. The audit at exit is the judge. */
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "tests/ipc/rig.h"

#define THREADS 4
#define STEPS 400
#define SLOTS 6

struct arena {
	int ctl;
	_Atomic uint64_t handles[SLOTS], seeds;
};

static void expect_lost_race_at_worst(int err)
{
	EXPECT_TRUE(!err || err == ENOENT || err == EPERM || err == ESTALE || err == ENOSPC)
	TH_LOG("%s", strerror(err));
}

static int allocate(struct arena *arena, size_t slot, uint64_t size)
{
	struct gpumem_ioc_alloc alloc = { .count = 1, .size = size };
	int err = ERRNO_OF(ioctl(arena->ctl, GPUMEM_IOC_ALLOC, &alloc));

	if (!err)
		arena->handles[slot] = alloc.handle;
	return err;
}

static int attach_briefly(int ctl, uint64_t handle)
{
	struct gpumem_ioc_ticket ticket = { .flags = GPUMEM_IOC_WRITABLE, .handle = handle };
	int err = ERRNO_OF(ioctl(ctl, GPUMEM_IOC_TICKET, &ticket)), wire;

	if (err)
		return err;
	wire = wire_open();
	err = wire_acquire(wire, (struct gm_wire_wish){ .id = wire_redeem(wire, ticket).id });
	close(wire);
	return err;
}

/* Whatever was published has its bytes, however a sweep and the rename fell. */
static int publish(int ctl, uint64_t handle)
{
	struct gpumem_ioc_directory directory = ASK(ctl, DIRECTORY, directory);
	char from[128], to[32];

	snprintf(from, sizeof(from), "dev0/%s/%016" PRIx64, directory.name, handle);
	snprintf(to, sizeof(to), "dev0/%d", gettid());
	if (rename(from, to))
		return errno;
	EXPECT_EQ(0, CALL(ctl, SWEEP, scope));
	EXPECT_LT(0, file_stat(to).st_size);
	return ERRNO_OF(unlink(to));
}

static int watch(int ctl)
{
	int listing = file_open("sys/dev0/allocations", O_RDONLY);
	char text[4096];

	EXPECT_OK(poll(&(struct pollfd){ ctl, POLLIN, 0 }, 1, 1));
	EXPECT_OK(read(ctl, text, sizeof(text)));
	EXPECT_OK(read(listing, text, sizeof(text)));
	return ERRNO_OF(close(listing));
}

static int step(struct arena *arena, uint64_t r)
{
	uint64_t handle = arena->handles[(r >> 8) % SLOTS],
		 other = arena->handles[(r >> 16) % SLOTS];
	int ctl = arena->ctl;

	switch (r % 13) {
	case 0:
		return CALL(ctl, RELEASE, file, .handle = handle);
	case 1:
		return CALL(ctl, FINALIZE, file, .handle = handle);
	case 2:
		return r >> 60 ? CALL(ctl, SWEEP, scope) : CALL(ctl, RELEASE_ALL, scope);
	case 3:
		return CALL(ctl, PIN_SET, set, .count = 2,
			    .members = { { handle, 0 }, { other, 0 } });
	case 4:
		return CALL(ctl, UNPIN_SET, unset);
	case 5:
	case 6:
		return attach_briefly(ctl, handle);
	case 7:
		return publish(ctl, handle);
	case 8:
		return watch(ctl);
	default:
		return allocate(arena, (r >> 8) % SLOTS, 1 + (r >> 24) % MIB(3));
	}
}

static void *run(void *context)
{
	struct arena *arena = context;
	uint64_t seed = ++arena->seeds;

	for (int i = 0; i < STEPS; i++)
		expect_lost_race_at_worst(step(arena, th_random(&seed)));
	return NULL;
}

DOOR_TEST(threads_share_one_descriptor, "size=24M")
{
	struct arena arena = { .ctl = ctl };
	pthread_t threads[THREADS];

	for (size_t i = 0; i < THREADS; i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, run, &arena));
	for (size_t i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	close(ctl);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "files") && !dir_count("dev0")));
}

TEST_HARNESS_MAIN
