// SPDX-License-Identifier: Apache-2.0
/* Swappable buffers and their uses. The device has room for two files of SIZE, but not three. */
#include "tests/lib/client.h"

#define SIZE MIB(4)
#define ROOM "size=8M,turn=0.05"
#define IMPATIENT ROOM ",recall=0.05"
#define SWAPPABLE (GPUMEM_SWAPPABLE | GPUMEM_WRITE)

static struct gpumem_buffer *a, *b, *c;

#define LEASE_TEST(name, options)                           \
	static void with_three_##name(void);                \
	CLIENT_TEST(name, options)                          \
	{                                                   \
		ASSERT_EQ(0, file_make("dev0/a", SIZE, 1)); \
		ASSERT_EQ(0, file_make("dev0/b", SIZE, 2)); \
		ASSERT_EQ(0, file_make("dev0/c", SIZE, 3)); \
		a = attach("dev0/a", SWAPPABLE);            \
		b = attach("dev0/b", SWAPPABLE);            \
		c = attach("dev0/c", SWAPPABLE);            \
		with_three_##name();                        \
		EXPECT_DONE(gpumem_detach(a));              \
		EXPECT_DONE(gpumem_detach(b));              \
		EXPECT_DONE(gpumem_detach(c));              \
	}                                                   \
	static void with_three_##name(void)

#define LIST(...) (struct gpumem_buffer *[]){ __VA_ARGS__ }, ARRAY_SIZE(((void *[]){ __VA_ARGS__ }))

static int use_all(struct gpumem_buffer *const *buffers, size_t count)
{
	int use = gpumem_use_begin(buffers, count, 0, GPUMEM_FOREVER);

	return use < 0 ? use : gpumem_use_end(use);
}

/* A call on another thread. */
struct job {
	int (*run)(void);
	pthread_t thread;
	int result;
	char error[1024];
	_Atomic bool done;
};

static void *run_job(void *data)
{
	struct job *job = data;

	job->result = job->run();
	snprintf(job->error, sizeof(job->error), "%s", job->result < 0 ? gpumem_error() : "");
	job->done = true;
	return NULL;
}

static void job_start(struct job *job, int (*run)(void))
{
	*job = (struct job){ .run = run };
	ASSERT_EQ(0, pthread_create(&job->thread, NULL, run_job, job));
}

static int job_finish(struct job *job)
{
	ASSERT_EQ(0, pthread_join(job->thread, NULL));
	return job->result;
}

static int on_thread(int (*run)(void))
{
	struct job job;

	job_start(&job, run);
	return job_finish(&job);
}

static bool is_still_waiting(const struct job *job)
{
	usleep(300000);
	return !job->done;
}

static int use_a(void)
{
	return use_all(LIST(a));
}

static int use_c(void)
{
	return use_all(LIST(c));
}

static int use_b_and_c(void)
{
	return use_all(LIST(b, c));
}

/* Whether a recall, or a release, is waiting for a use. @buffer is mapped. */
static bool is_awaited(struct gpumem_buffer *buffer)
{
	int use = gpumem_use_begin(&buffer, 1, GPUMEM_TRY, 0);

	return use < 0 || gpumem_use_end(use);
}

LEASE_TEST(more_than_fits_is_used_in_turn, ROOM)
{
	struct gpumem_buffer *all[] = { a, b, c };
	const uint64_t address = gpumem_buffer_pointer(a);

	EXPECT_EQ(GPUMEM_BUFFER_WRITABLE | GPUMEM_BUFFER_SWAPPABLE | GPUMEM_BUFFER_UNMAPPED,
		  gpumem_buffer_flags(a));
	EXPECT_EQ(SIZE, gpumem_buffer_size(a));
	for (unsigned int i = 0; i < 9; i++) {
		int use = use_begin(all[i % 3]);

		EXPECT_TRUE(buffer_is_mapped(all[i % 3]));
		EXPECT_TRUE(buffer_holds(all[i % 3], i + 1));
		buffer_fill(all[i % 3], i + 4);
		EXPECT_DONE(gpumem_use_end(use));
	}
	EXPECT_EQ(2, buffer_is_mapped(a) + buffer_is_mapped(b) + buffer_is_mapped(c));
	EXPECT_EQ(address, gpumem_buffer_pointer(a));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 10));
}

LEASE_TEST(an_unmapped_buffer_is_still_an_attach, ROOM)
{
	int fd = file_open("dev0/a", O_RDWR);

	EXPECT_ERRNO(EBUSY, ftruncate(fd, 1));
	ASSERT_EQ(0, close_after(fd, pattern_write(fd, 0, SIZE, 9)));
	ASSERT_EQ(0, file_make("dev0/new", 100, 5));
	ASSERT_OK(rename("dev0/new", "dev0/a"));
	EXPECT_TRUE(buffer_holds(a, 9));
}

LEASE_TEST(a_deleted_file_is_freed_and_stale, ROOM)
{
	int use = use_begin(a);

	ASSERT_OK(unlink("dev0/a"));
	ASSERT_OK(unlink("dev0/b"));
	EXPECT_EQ(-ESTALE, on_thread(use_b_and_c));
	EXPECT_TRUE(buffer_holds(a, 1));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_FAILS(ESTALE, "dev0/a: it was deleted", use_a());
	EXPECT_TRUE(EVENTUALLY(!buffer_is_mapped(a)));
	ASSERT_OK(unlink("dev0/c"));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "used_bytes")));
}

LEASE_TEST(what_can_never_fit_fails_at_once, ROOM)
{
	int use;

	EXPECT_FAILS(ENOSPC, "12", use_all(LIST(a, b, c)));
	EXPECT_SUBSTR("8", gpumem_error());
	EXPECT_FALSE(buffer_is_mapped(a) || buffer_is_mapped(b) || buffer_is_mapped(c));
	use = use_begin(a);
	EXPECT_FAILS(ENOSPC, "12", use_b_and_c());
	EXPECT_DONE(use_all(LIST(a, b, b, a)));
	EXPECT_DONE(gpumem_use_end(use));
	ASSERT_DONE(gpumem_make_firm(&a, 1, 0));
	EXPECT_FAILS(ENOSPC, "12", use_all(LIST(a, b, c)));
}

LEASE_TEST(a_use_that_outlasts_recall_makes_others_wait, IMPATIENT)
{
	int use = gpumem_use_begin(LIST(a, b), 0, 0);
	struct job job;

	job_start(&job, use_c);
	EXPECT_TRUE(EVENTUALLY(is_awaited(a)));
	EXPECT_TRUE(is_still_waiting(&job));
	EXPECT_TRUE(buffer_holds(a, 1) && buffer_holds(b, 2));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_EQ(0, job_finish(&job)) TH_LOG("%s", job.error);
}

static int use_c_briefly(void)
{
	return gpumem_use_begin(&c, 1, 0, 100);
}

LEASE_TEST(a_timeout_or_a_signal_ends_the_wait, IMPATIENT)
{
	int use = gpumem_use_begin(LIST(a, b), 0, 0);
	struct job first, second;

	EXPECT_EQ(-ENOSPC, on_thread(use_c_briefly));
	/* The second shares the request of the first. */
	job_start(&first, use_c);
	EXPECT_TRUE(is_still_waiting(&first));
	job_start(&second, use_c);
	interrupt_until(second.thread, &second.done);
	EXPECT_EQ(-EINTR, job_finish(&second));
	interrupt_until(first.thread, &first.done);
	EXPECT_EQ(-EINTR, job_finish(&first));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_TRUE(buffer_holds(c, 3));
}

static int use_c_with_a_timeout(void)
{
	int use = gpumem_use_begin(&c, 1, 0, 600000);

	return use < 0 ? use : gpumem_use_end(use);
}

LEASE_TEST(more_threads_may_wait_than_the_daemon_queues, ROOM)
{
	int use = gpumem_use_begin(LIST(a, b), 0, 0);
	struct job jobs[24];

	for (size_t i = 0; i < ARRAY_SIZE(jobs); i++)
		job_start(&jobs[i], use_c_with_a_timeout);
	EXPECT_TRUE(is_still_waiting(&jobs[23]));
	EXPECT_DONE(gpumem_use_end(use));
	for (size_t i = 0; i < ARRAY_SIZE(jobs); i++)
		EXPECT_EQ(0, job_finish(&jobs[i])) TH_LOG("%s", jobs[i].error);
}

static int use_a_as_a_helper(void)
{
	int use = gpumem_use_begin(&a, 1, GPUMEM_NESTED, GPUMEM_FOREVER);

	return use < 0 ? use : gpumem_use_end(use);
}

static int try_a(void)
{
	return gpumem_use_begin(&a, 1, 0, 0);
}

LEASE_TEST(a_recall_holds_back_new_uses_but_not_nested_ones, ROOM ",recall=600")
{
	int use = use_begin(a);
	struct job wanting, late;

	job_start(&wanting, use_b_and_c);
	ASSERT_TRUE(EVENTUALLY(is_awaited(a)));
	EXPECT_DONE(use_a());
	EXPECT_EQ(0, on_thread(use_a_as_a_helper));
	EXPECT_EQ(-ENOSPC, on_thread(try_a));
	job_start(&late, use_a);
	interrupt_until(late.thread, &late.done);
	EXPECT_EQ(-EINTR, job_finish(&late));
	job_start(&late, use_a);
	EXPECT_TRUE(is_still_waiting(&late));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_EQ(0, job_finish(&wanting));
	EXPECT_EQ(0, job_finish(&late));
}

LEASE_TEST(a_blocked_recall_reopens_the_gate, IMPATIENT)
{
	int use = use_begin(a);
	struct job wanting;

	job_start(&wanting, use_b_and_c);
	ASSERT_TRUE(EVENTUALLY(is_awaited(a)));
	EXPECT_EQ(0, on_thread(use_a));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_EQ(0, job_finish(&wanting));
}

LEASE_TEST(a_use_can_take_the_room_of_its_own_idle_buffer, ROOM ",recall=600")
{
	struct gpumem_buffer *firm;
	int use;

	EXPECT_DONE(use_all(LIST(a, b)));
	use = use_begin(a);
	EXPECT_TRUE(buffer_holds(c, 3));
	EXPECT_FALSE(buffer_is_mapped(b));
	firm = attach("dev0/b", 0);
	EXPECT_FALSE(buffer_is_mapped(c));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_DONE(gpumem_detach(firm));
}

static pthread_barrier_t both_inside;

static int nest(struct gpumem_buffer *outer)
{
	int result, use = use_begin(outer);

	pthread_barrier_wait(&both_inside);
	result = use_c();
	gpumem_use_end(use);
	return result;
}

static int nest_in_a(void)
{
	return nest(a);
}

static int nest_in_b(void)
{
	return nest(b);
}

LEASE_TEST(crossed_nested_uses_fail_the_younger, ROOM)
{
	struct job one, two;

	pthread_barrier_init(&both_inside, NULL, 2);
	job_start(&one, nest_in_a);
	job_start(&two, nest_in_b);
	EXPECT_EQ(-EDEADLK, job_finish(&one) + job_finish(&two));
	EXPECT_SUBSTR("at once", one.result ? one.error : two.error);
}

LEASE_TEST(a_recall_waits_for_queued_work, ROOM)
{
	int use = use_begin(a);
	CUstream stream;

	client_emulator()->devices[0].bandwidth[GM_EMU_FILL] = 2 * SIZE;
	client_enter(0);
	stream = stream_new();
	queue_fill(a, 0, stream);
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_DONE(use_b_and_c());
	EXPECT_FALSE(buffer_is_mapped(a));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, ZEROS));
	EXPECT_EQ(0, client_driver()->cuStreamDestroy_v2(stream));
	client_leave(0);
}

LEASE_TEST(a_recall_of_another_buffer_leaves_a_capture_whole, IMPATIENT)
{
	CUstream stream;
	struct job job;
	int use;

	EXPECT_DONE(use_all(LIST(a, b)));
	use = use_begin(b);
	client_enter(0);
	stream = capture_begin();
	job_start(&job, use_c);
	ASSERT_TRUE(EVENTUALLY(is_awaited(b)));
	EXPECT_TRUE(is_still_waiting(&job));
	queue_fill(b, 0, stream);
	EXPECT_EQ(0, capture_end(stream));
	client_leave(0);
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_EQ(0, job_finish(&job));
}

LEASE_TEST(a_recall_waits_for_a_peer_and_the_grant_lasts, ROOM ",emu_devices=2")
{
	CUstream stream;
	int use;

	EXPECT_DONE(gpumem_grant(a, 1));
	client_emulator()->devices[1].bandwidth[GM_EMU_FILL] = 2 * SIZE;
	client_enter(1);
	stream = stream_new();
	for (int i = 0; i < 2; i++) {
		buffer_fill(a, 1);
		use = use_begin(a);
		queue_fill(a, 0, stream);
		EXPECT_DONE(gpumem_use_end(use));
		EXPECT_DONE(use_b_and_c());
		EXPECT_TRUE(file_holds("dev0/a", SIZE, ZEROS));
	}
	EXPECT_EQ(0, client_driver()->cuStreamDestroy_v2(stream));
	client_leave(1);
}

LEASE_TEST(a_failure_of_the_driver_is_tried_again, IMPATIENT)
{
	EXPECT_DONE(use_a());
	gm_emu_fail(client_emulator(), GM_EMU_cuCtxSynchronize, 1, CUDA_ERROR_INVALID_VALUE);
	gm_emu_fail(client_emulator(), GM_EMU_cuMemUnmap, 1, CUDA_ERROR_INVALID_VALUE);
	EXPECT_DONE(use_b_and_c());
	EXPECT_EQ(2, client_emulator()->injected);
	gm_emu_fail(client_emulator(), GM_EMU_cuMemMap, 1, CUDA_ERROR_OUT_OF_MEMORY);
	EXPECT_FAILS(ENOMEM, "cuMemMap", use_a());
	EXPECT_DONE(use_b_and_c());
	EXPECT_TRUE(buffer_holds(a, 1));
}

static int release_a(void)
{
	return gpumem_release(&a, 1);
}

LEASE_TEST(release_waits_for_uses_and_keeps_its_meaning, ROOM)
{
	int use = use_begin(a), fd;
	struct job job;

	EXPECT_FAILS(EDEADLK, "inside a use", release_a());
	job_start(&job, release_a);
	interrupt_until(job.thread, &job.done);
	EXPECT_EQ(-EINTR, job_finish(&job));
	job_start(&job, release_a);
	EXPECT_TRUE(is_still_waiting(&job));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_EQ(0, job_finish(&job));
	EXPECT_FAILS(ENXIO, "acquire it first", use_a());

	EXPECT_DONE(gpumem_release(&b, 1));
	fd = file_open("dev0/b", O_RDWR);
	ASSERT_EQ(0, close_after(fd, pattern_write(fd, 0, SIZE, 9)));
	EXPECT_FAILS(ESTALE, "written", gpumem_acquire(&b, 1, 0, 0));
	EXPECT_DONE(gpumem_acquire(&b, 1, GPUMEM_ACCEPT_WRITES, 0));
	EXPECT_DONE(gpumem_acquire(&a, 1, 0, 0));
	EXPECT_TRUE(buffer_holds(c, 3) && buffer_holds(b, 9) && buffer_holds(a, 1));
}

LEASE_TEST(a_buffer_is_made_firm_and_swappable_again, ROOM)
{
	EXPECT_DONE(gpumem_make_firm(LIST(a, b), 0));
	EXPECT_EQ(GPUMEM_BUFFER_WRITABLE, gpumem_buffer_flags(a));
	EXPECT_EQ(-ENOSPC, gpumem_make_firm(&c, 1, 0));
	EXPECT_EQ(-EBUSY, gpumem_evict("dev0/a"));
	EXPECT_DONE(gpumem_make_swappable(LIST(a, c, a)));
	EXPECT_EQ(GPUMEM_BUFFER_WRITABLE | GPUMEM_BUFFER_SWAPPABLE, gpumem_buffer_flags(a));
	EXPECT_DONE(use_b_and_c());
	EXPECT_FALSE(buffer_is_mapped(a));
	EXPECT_TRUE(buffer_holds(a, 1));
}

LEASE_TEST(the_other_calls_work_mapped_or_not, ROOM)
{
	struct gpumem_buffer *fresh = temporary(SIZE);
	struct gpumem_stage *stage;

	ASSERT_DONE(gpumem_make_swappable(&fresh, 1));
	EXPECT_DONE(gpumem_copy(fresh, 0, gpumem_buffer_pointer(a), SIZE));
	EXPECT_DONE(use_b_and_c());
	EXPECT_DONE(gpumem_publish(fresh, "dev0/fresh", 0644, 0));
	EXPECT_TRUE(file_holds("dev0/fresh", SIZE, 1));

	ASSERT_DONE(gpumem_stage_new(client, 0, SIZE, &stage));
	pattern_fill(gpumem_stage_data(stage), SIZE, 0, 7);
	EXPECT_DONE(gpumem_stage_upload(stage, a, 0, SIZE));
	EXPECT_DONE(use_b_and_c());
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 7));
	gpumem_stage_free(stage);

	EXPECT_DONE(gpumem_free_async(fresh, NULL));
	EXPECT_DONE(gpumem_free_async(b, NULL));
	b = attach("dev0/fresh", SWAPPABLE);
	EXPECT_DONE(use_all(LIST(a, b)));
}

static int ending;

static int end_use(void)
{
	return gpumem_use_end(ending);
}

LEASE_TEST(a_use_ends_once_anywhere_and_after_a_detach, ROOM)
{
	int other;

	ending = use_begin(a);
	EXPECT_EQ(0, on_thread(end_use));
	other = use_begin(b);
	EXPECT_FAILS(EBADF, "no such use", end_use());
	EXPECT_FAILS(EBADF, "no such use", gpumem_use_end(0));
	EXPECT_FAILS(EBADF, "no such use", gpumem_use_end(-1));
	EXPECT_DONE(gpumem_release(&a, 1));
	EXPECT_DONE(gpumem_detach(b));
	b = NULL;
	EXPECT_DONE(use_c());
	EXPECT_DONE(gpumem_use_end(other));
}

LEASE_TEST(bad_arguments_are_refused, ROOM)
{
	static struct gpumem_buffer *many[4097];
	struct gpumem_buffer *foreign;
	struct gpumem *second;

	EXPECT_DONE(use_all(NULL, 0));
	EXPECT_FAILS(EINVAL, "flags", gpumem_use_begin(&a, 1, GPUMEM_WRITE, 0));
	EXPECT_EQ(-EAGAIN, gpumem_use_begin(&a, 1, GPUMEM_TRY, 0));
	for (size_t i = 0; i < ARRAY_SIZE(many); i++)
		many[i] = a;
	EXPECT_FAILS(E2BIG, "4096", use_all(many, 4097));
	EXPECT_DONE(use_all(many, 4096));
	ASSERT_DONE(gpumem_open(".", &second));
	ASSERT_DONE(gpumem_attach(second, "dev0/b", SWAPPABLE, &foreign));
	EXPECT_FAILS(EXDEV, "another struct gpumem", use_all(LIST(a, foreign)));
	EXPECT_DONE(gpumem_detach(foreign));
	gpumem_close(second);
}

CLIENT_TEST(empty_and_small_files_are_swappable, "size=2M")
{
	a = attach_new("dev0/empty", 0, 0, SWAPPABLE);
	b = attach_new("dev0/b", 100, 2, SWAPPABLE);
	c = attach_new("dev0/c", 100, 3, SWAPPABLE);
	EXPECT_EQ(0, gpumem_buffer_pointer(a));
	EXPECT_DONE(use_all(LIST(a, b)));
	EXPECT_TRUE(buffer_holds(c, 3) && buffer_holds(b, 2));
	EXPECT_DONE(gpumem_detach(a) ?: gpumem_detach(b) ?: gpumem_detach(c));
}

static int in_forked_child(int use)
{
	char *maps = text_read("/proc/self/maps");

	EXPECT_EQ(NULL, strstr(maps, "gpumem-leases"));
	EXPECT_FAILS(EBADF, "forked", use_a());
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_DONE(gpumem_detach(a) ?: gpumem_detach(b) ?: gpumem_detach(c));
	gpumem_close(client);
	return 0;
}

LEASE_TEST(a_child_inherits_no_use_and_no_records, ROOM)
{
	int use = use_begin(a);
	struct job job;

	job_start(&job, use_b_and_c);
	ASSERT_TRUE(EVENTUALLY(is_awaited(a)));
	EXPECT_SUBSTR("gpumem-leases", text_read("/proc/self/maps"));
	EXPECT_EQ(0, child_result(IN_CHILD(in_forked_child(use))));
	EXPECT_TRUE(is_still_waiting(&job));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_EQ(0, job_finish(&job));
}

LEASE_TEST(mapped_buffers_outlive_the_daemon, ROOM)
{
	int use = gpumem_use_begin(LIST(a, b), 0, 0);
	struct gpumem_buffer *fresh;
	struct job job;

	job_start(&job, use_c);
	ASSERT_TRUE(EVENTUALLY(is_awaited(a)));
	server_crash();
	EXPECT_EQ(-ESTALE, job_finish(&job));
	EXPECT_SUBSTR("lost with its daemon", job.error);
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_TRUE(EVENTUALLY(!is_awaited(a)));
	EXPECT_TRUE(buffer_holds(a, 1) && buffer_holds(b, 2));
	EXPECT_EQ(-ENOTCONN, release_a());

	mount_start(&server, ROOM);
	fresh = attach_new("dev0/a", SIZE, 9, SWAPPABLE);
	EXPECT_FAILS(ESTALE, "dev0/c: it was lost", use_all(LIST(fresh, c)));
	EXPECT_DONE(gpumem_copy(fresh, 0, gpumem_buffer_pointer(a), SIZE));
	EXPECT_DONE(use_all(LIST(a, fresh)));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 1));
	EXPECT_DONE(gpumem_detach(fresh));
}

TEST_HARNESS_MAIN
