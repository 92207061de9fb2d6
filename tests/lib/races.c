// SPDX-License-Identifier: Apache-2.0
/*
 * Recalls racing uses, captures, forks and exits. Each use queues a copy and ends without waiting
 * for it. The strict emulator counts a violation if such a copy meets unmapped memory, and
 * invalidates a capture if its context is waited for.
 */
#include "tests/lib/client.h"

#define FILES 7
#define SIZE KIB(128)
#define OPTIONS "size=384K,turn=0.005,recall=0.1"
#define THREADS 4
#define ROUNDS 60

struct worker {
	pthread_t thread;
	uint64_t random;
	unsigned int lane, rounds;
};

static struct gpumem_buffer *buffers[FILES];
static _Atomic unsigned int finished;

static const char *path_of(unsigned int file)
{
	return th_format("dev0/%u", file);
}

/* Each worker adds to its own word of a file, by a copy down and a queued copy up. */
static void count_in(struct gpumem_buffer *buffer, const struct worker *worker, CUstream stream,
		     uint64_t *host, uint64_t *expected)
{
	const struct gm_driver *driver = client_driver();
	const CUdeviceptr word = gpumem_buffer_pointer(buffer) + worker->lane * sizeof(*host);

	ASSERT_EQ(0, driver->cuMemcpyDtoHAsync_v2(host, word, sizeof(*host), stream));
	ASSERT_EQ(0, driver->cuStreamSynchronize(stream));
	ASSERT_EQ(*expected, *host);
	*host = ++*expected;
	ASSERT_EQ(0, driver->cuMemcpyHtoDAsync_v2(word, host, sizeof(*host), stream));
}

static void capture_in(struct gpumem_buffer *buffer)
{
	CUstream stream = stream_new();

	ASSERT_EQ(0, client_driver()->cuStreamBeginCapture_v2(stream,
							      CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
	queue_fill(buffer, 1, stream);
	usleep(500);
	EXPECT_EQ(0, capture_end(stream));
}

static int free_in_child(int use)
{
	return gpumem_use_end(use) ?: gpumem_detach(buffers[0]);
}

static void *work(void *data)
{
	struct worker *worker = data;
	uint64_t expected[FILES] = { 0 }, *host;
	CUstream stream;

	client_enter(0);
	stream = stream_new();
	ASSERT_EQ(0, client_driver()->cuMemHostAlloc((void **)&host, sizeof(*host), 0));
	for (unsigned int round = 0; round < worker->rounds; round++) {
		const unsigned int one = th_random(&worker->random) % FILES,
				   two = th_random(&worker->random) % FILES,
				   kind = th_random(&worker->random) % 16;
		struct gpumem_buffer *pair[] = { buffers[one], buffers[two] };
		int use = gpumem_use_begin(pair, 1 + (kind < 4), 0, GPUMEM_FOREVER), inner = 0;

		ASSERT_LT(0, use) TH_LOG("%s", gpumem_error());
		count_in(pair[0], worker, stream, host, &expected[one]);
		if (kind < 6)
			inner = gpumem_use_begin(&pair[1], 1, 0, GPUMEM_FOREVER);
		else if (kind < 10)
			capture_in(pair[0]);
		else if (kind == 10)
			EXPECT_EQ(0, child_result(IN_CHILD(free_in_child(use))));
		if (inner > 0) {
			count_in(pair[1], worker, stream, host, &expected[two]);
			EXPECT_DONE(gpumem_use_end(inner));
		} else if (inner) {
			EXPECT_EQ(-EDEADLK, inner) TH_LOG("%s", gpumem_error());
		}
		EXPECT_DONE(gpumem_use_end(use));
		finished++;
	}
	EXPECT_EQ(0, client_driver()->cuStreamSynchronize(stream));
	EXPECT_EQ(0, client_driver()->cuStreamDestroy_v2(stream));
	client_leave(0);
	return host;
}

static void start_workers(struct worker *workers, unsigned int process, unsigned int rounds)
{
	for (unsigned int i = 0; i < FILES; i++)
		buffers[i] = attach(path_of(i), GPUMEM_SWAPPABLE | GPUMEM_WRITE);
	client_driver();
	for (unsigned int i = 0; i < THREADS; i++) {
		const unsigned int lane = process * THREADS + i;

		workers[i] = (struct worker){ .random = lane + 1, .lane = lane, .rounds = rounds };
		ASSERT_EQ(0, pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	}
}

static void join_workers(struct worker *workers, void **memory)
{
	for (unsigned int i = 0; i < THREADS; i++)
		pthread_join(workers[i].thread, &memory[i]);
}

static int serve(unsigned int process)
{
	struct worker workers[THREADS];
	void *memory[THREADS];

	start_workers(workers, process, ROUNDS);
	join_workers(workers, memory);
	client_enter(0);
	for (unsigned int i = 0; i < THREADS; i++)
		EXPECT_EQ(0, client_driver()->cuMemFreeHost(memory[i]));
	client_leave(0);
	for (unsigned int i = 0; i < FILES; i++)
		EXPECT_DONE(gpumem_detach(buffers[i]));
	return 0;
}

/* It exits with its leases mapped, copies queued and recalls under way. */
static int serve_and_exit(unsigned int process)
{
	struct worker workers[THREADS];
	void *memory[THREADS];

	start_workers(workers, process, 4);
	join_workers(workers, memory);
	client_enter(0);
	for (unsigned int i = 0; i < 3; i++) {
		int use = use_begin(buffers[i]);

		ASSERT_EQ(0, client_driver()->cuMemsetD8Async(
				     gpumem_buffer_pointer(buffers[i]) + SIZE / 2, 1, 1, NULL));
		if (i < 2 || process % 2)
			EXPECT_DONE(gpumem_use_end(use));
	}
	exit(0);
}

static int keep_exiting(void)
{
	for (unsigned int process = 2; process < 6; process++)
		EXPECT_EQ(0, child_result(IN_CHILD(serve_and_exit(process))));
	return 0;
}

TEST_TIMEOUT(no_queued_copy_meets_unmapped_memory, 120)
{
	struct gm_emu_control *emulator;
	pid_t others[2];

	mount_emulator(&server);
	ASSERT_OK(setenv("GPUMEM_EMU_GRANULARITY", "65536", 1));
	client_start(OPTIONS);
	emulator = client_emulator();
	for (unsigned int i = 0; i < FILES; i++)
		ASSERT_EQ(0, file_make(path_of(i), SIZE, ZEROS));
	others[0] = IN_CHILD(serve(1));
	others[1] = IN_CHILD(keep_exiting());
	serve(0);
	EXPECT_EQ(0, child_result(others[0]));
	EXPECT_EQ(0, child_result(others[1]));
	EXPECT_EQ(THREADS * ROUNDS, finished);
	EXPECT_EQ(0, emulator->violations);
	/* Detaching alone would unmap 14 times at most. */
	EXPECT_LT(ROUNDS, emulator->calls[GM_EMU_cuMemUnmap].count);
	client_close();
	mount_stop(&server);
}

TEST_HARNESS_MAIN
