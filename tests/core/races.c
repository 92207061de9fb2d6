// SPDX-License-Identifier: Apache-2.0
/*
 * What a request has checked may change whenever it drops the core's lock. So each case runs its
 * request again and again, and has another thread act at the first drop, then at the second, and so
 * on, until the request ends before its turn comes.
 */
#include <pthread.h>
#include <sys/param.h>

#include "common/clock.h"
#include "core/mem/types.h"
#include "tests/core/rig.h"

#define G (64 * KIB)
#define FILES 24

typedef void action(void);

static struct rig rig;
static struct file *file, *files[FILES];

static __thread struct {
	action *const *actions; /* one for each drop in a row, up to NULL */
	long countdown;
	pthread_t thread;
	bool running, any;
} rival;

static void *act(void *entry)
{
	(*(action *const *)entry)();
	return NULL;
}

/* An action that needs something from the request can only end after it has gone on. */
static void await_rival(bool briefly)
{
	struct timespec until = gm_timespec(gm_clock_ns(CLOCK_REALTIME) + 20 * GM_NS_PER_MS);

	if (rival.running && briefly)
		rival.running = pthread_timedjoin_np(rival.thread, NULL, &until);
	else if (rival.running)
		rival.running = pthread_join(rival.thread, NULL);
}

static void start_action(void)
{
	ASSERT_EQ(0, pthread_create(&rival.thread, NULL, act, (void *)rival.actions++));
	rival.running = true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
int __real_pthread_mutex_unlock(pthread_mutex_t *mutex);
int __wrap_pthread_mutex_unlock(pthread_mutex_t *mutex);
int __wrap_pthread_mutex_unlock(pthread_mutex_t *mutex)
{
	int err = __real_pthread_mutex_unlock(mutex);

	if (!rival.actions || mutex != &rig.core->lock.raw || --rival.countdown > 0)
		return err;
	if (!rival.running && *rival.actions) {
		rival.any = true;
		start_action();
		await_rival(true);
	}
	return err;
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* Every action has run by the time that @check does. */
static void sweep(action *prepare, action *request, action *const *actions, action *check)
{
	long nth = 0;

	do {
		prepare();
		rival.actions = actions;
		rival.countdown = ++nth;
		rival.any = false;
		request();
		for (await_rival(false); *rival.actions; await_rival(false))
			start_action();
		rival.actions = NULL;
		check();
		ASSERT_AUDIT(&rig);
	} while (rival.any);
	EXPECT_LT(3, nth);
	rig_stop(&rig);
}

#define ACTIONS(...) ((action *const[]){ __VA_ARGS__, NULL })

static void synced_file(uint64_t size)
{
	file = file_new(rig.device, size);
	ASSERT_EQ(0, gm_alloc_sync(OP, file->alloc, &file->cursor));
}

static void free_file(void)
{
	file_free(file);
}

/* Read-ahead, and a GPU that begins to write */

static void begin_reading(void)
{
	synced_file(4 * MIB);
	ASSERT_EQ(0, file_compare(file, 0, G, G));
}

static void read_on(void)
{
	ASSERT_EQ(0, file_compare(file, G, G, G));
}

static void attach_writer(void)
{
	ASSERT_LT(0, file_attach(file, 0, true));
}

/* The emulator's descriptors are files, so this is what a kernel's stores look like. */
static void write_as_gpu_and_read(void)
{
	uint64_t offset = 0, size;
	int fd;

	/* The emulator runs a download only once something waits for it. */
	ASSERT_EQ(0, file_compare(file, 2 * G, file->size / 2, G));
	memset(file->bytes, 'g', file->size);
	for (unsigned int i = 0; offset < file->size; i++, offset += size) {
		ASSERT_EQ(0, gm_alloc_export(file->alloc, i, &fd, &size));
		ASSERT_EQ(size, pwrite(fd, file->bytes + offset, size, 0));
		close(fd);
	}
	ASSERT_INTACT(file);
	gm_alloc_detach(file->alloc, true);
	free_file();
}

TEST(read_ahead_stops_for_a_writer_that_attaches_meanwhile)
{
	rig_start(&rig, (struct rig_config){ .limit = 64 * MIB });
	sweep(begin_reading, read_on, ACTIONS(attach_writer), write_as_gpu_and_read);
}

/* A file that is cut and written again never holds a zero, so none may be read from it. */

static void several_pieces(void)
{
	synced_file(8 * G);
}

static void several_swapped_pieces(void)
{
	several_pieces();
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
}

static void cut(void)
{
	ASSERT_EQ(0, file_resize(file, 0));
}

static void refill(void)
{
	ASSERT_EQ(0, file_fill(file, 8 * G));
}

static void expect_no_zeros(struct gm_alloc *alloc)
{
	struct gm_view view;

	ASSERT_LE(0, gm_alloc_read(OP, alloc, NULL, 0, 8 * G, &view));
	for (int i = 0; i < view.count; i++)
		ASSERT_NULL(memchr(view.iov[i].iov_base, 0, view.iov[i].iov_len));
	gm_view_release(&view);
}

static void read_all(void)
{
	expect_no_zeros(file->alloc);
}

static void copy_all(void)
{
	struct gm_alloc *target;

	ASSERT_EQ(0, gm_alloc_new(rig.device, NULL, 0, &target));
	ASSERT_LE(0, gm_alloc_copy(OP, target, 0, file->alloc, 0, 8 * G));
	expect_no_zeros(target);
	gm_alloc_put(target);
}

TEST(a_read_notices_a_truncation_that_is_over_when_it_ends)
{
	rig_start(&rig, (struct rig_config){ .limit = 32 * G, .granule = G });
	sweep(several_pieces, read_all, ACTIONS(cut, refill), free_file);
}

TEST(so_does_a_copy_from_staging)
{
	rig_start(&rig, (struct rig_config){ .limit = 64 * G, .swap = MIB, .granule = G });
	sweep(several_swapped_pieces, copy_all, ACTIONS(cut, refill), free_file);
}

/* Packing staging, and each thing that can happen to a stage meanwhile */

static void thin_staging(void)
{
	ASSERT_EQ(0, gm_core_set_swap(OP, rig.core, 4 * MIB, 0));
	for (int i = 0; i < FILES; i++) {
		files[i] = file_new(rig.device, G - KIB);
		ASSERT_EQ(0, gm_alloc_evict(OP, files[i]->alloc));
	}
	/* Some chunks are left nearly full, and the others nearly empty. */
	for (int i = 0; i < FILES; i++)
		if (i % 4 == 0 || (i >= 8 && i % 4 != 3))
			ASSERT_EQ(0, file_resize(files[i], 0));
}

static void pack(void)
{
	ASSERT_EQ(0, gm_core_set_swap(OP, rig.core, 0, 0));
}

static void use_stages(void)
{
	for (int i = 1; i < FILES; i++) {
		if (!files[i]->size)
			continue;
		ASSERT_INTACT(files[i]);
		ASSERT_EQ(1000, file_write(files[i], 5000, 1000));
		if (i % 3 == 0)
			ASSERT_EQ(0, gm_alloc_prefetch(OP, files[i]->alloc));
		else if (i % 3 == 1)
			ASSERT_EQ(0, file_resize(files[i], i < 8 ? G / 2 : 0));
	}
}

static void check_files(void)
{
	for (int i = 0; i < FILES; i++) {
		ASSERT_INTACT(files[i]);
		file_free(files[i]);
	}
	ASSERT_EQ(0, gm_device_compact(OP, rig.device));
}

TEST(stages_are_used_while_they_are_packed)
{
	rig_start(&rig, (struct rig_config){ .limit = 64 * G, .granule = G });
	sweep(thin_staging, pack, ACTIONS(use_stages), check_files);
}

TEST_HARNESS_MAIN
