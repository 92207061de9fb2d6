// SPDX-License-Identifier: Apache-2.0
/* Handing a core over within one process: what lasts, what is refused, and what is lost. */
#include <sys/param.h>

#include "core/mem/mem.h"
#include "tests/core/rig.h"

#define GRANULE (64 * KIB)
#define LIMIT (32 * GRANULE)
#define USER 1000

FIXTURE(restart)
{
	struct rig rig;
	struct keeper keeper;
	struct file *files[4];
	uint64_t handles[4];
	unsigned int count;
};

static void start(FIXTURE_DATA(restart) * self, struct rig_config config)
{
	config.limit = LIMIT;
	config.granule = GRANULE;
	config.swap = config.swap ?: LIMIT;
	config.keeper = &self->keeper;
	rig_start(&self->rig, config);
	rig_resume(&self->rig);
}

static struct file *add(FIXTURE_DATA(restart) * self, uint64_t size)
{
	struct file *file = self->files[self->count] = file_new(self->rig.device, size);

	self->handles[self->count++] = file_stat(file).handle;
	ASSERT_EQ(0, gm_alloc_sync(OP, file->alloc, &file->cursor));
	return file;
}

static void take_over(FIXTURE_DATA(restart) * self)
{
	if (self->rig.core)
		rig_abandon(&self->rig);
	ASSERT_EQ(0, rig_new_core(&self->rig)) TH_LOG("%s", self->rig.lasting.why);
	for (unsigned int i = 0; i < self->count; i++) {
		self->files[i]->alloc =
			gm_alloc_claim(self->rig.core, self->handles[i], self->files[i]);
		ASSERT_NE(NULL, self->files[i]->alloc);
	}
}

static void restart(FIXTURE_DATA(restart) * self)
{
	take_over(self);
	rig_resume(&self->rig);
	ASSERT_AUDIT(&self->rig);
}

static void expect_intact(FIXTURE_DATA(restart) * self)
{
	for (unsigned int i = 0; i < self->count; i++)
		ASSERT_INTACT(self->files[i]);
}

static void break_imports(struct rig *rig)
{
	gm_emu_fail_many(rig->emu, GM_EMU_cuMemImportFromShareableHandle, 1, GM_EMU_FOREVER,
			 CUDA_ERROR_OUT_OF_MEMORY);
}

FIXTURE_SETUP(restart)
{
	keeper_init(&self->keeper, 60 * KIB);
}

FIXTURE_TEARDOWN(restart)
{
	for (unsigned int i = 0; i < self->count && self->rig.core; i++)
		file_free(self->files[i]);
	rig_stop(&self->rig);
	EXPECT_EQ(0, self->keeper.count);
	keeper_end(&self->keeper);
}

TEST_F(restart, keeps_what_is_known_of_a_file)
{
	struct gm_alloc_stat before[4], after;
	struct gm_user_stats user;

	start(self, (struct rig_config){ 0 });
	ASSERT_EQ(0, gm_alloc_set_start(OP, add(self, 0)->alloc, 24));
	ASSERT_EQ(0, file_fill(self->files[0], GRANULE));
	ASSERT_EQ(0, gm_alloc_pin(&(struct gm_op){ .uid = USER }, self->files[0]->alloc));
	ASSERT_EQ(0, gm_alloc_set_owner(add(self, 100)->alloc, NULL, USER + 1));
	ASSERT_EQ(0, gm_alloc_finalize(add(self, 100)->alloc, 0, true));
	ASSERT_EQ(1, gm_device_sweep(self->rig.device));
	ASSERT_EQ(0, gm_alloc_finalize(add(self, 100)->alloc, 0, true));
	gm_alloc_set_deleted(self->files[3]->alloc, true);
	ASSERT_EQ(0, gm_core_pause(OP, self->rig.core));
	for (int i = 0; i < 4; i++)
		gm_alloc_stat(self->files[i]->alloc, &before[i]);

	restart(self);
	for (int i = 0; i < 4; i++) {
		gm_alloc_stat(self->files[i]->alloc, &after);
		after.idle_ms = before[i].idle_ms;
		EXPECT_MEMEQ(&before[i], &after, offsetof(struct gm_alloc_stat, discarded) + 1);
		EXPECT_EQ(self->files[i], gm_alloc_owner(self->files[i]->alloc));
	}
	ASSERT_INTACT(self->files[0]);
	gm_device_user(self->rig.device, USER, &user);
	EXPECT_EQ(2 * GRANULE, user.charged[GM_USER_HOLD]);
	EXPECT_EQ(1, gm_device_sweep(self->rig.device));
}

TEST_F(restart, keeps_limits_unless_it_is_given_new_ones)
{
	struct gm_user_stats user;

	start(self, (struct rig_config){ 0 });
	add(self, GRANULE);
	gm_device_set_limit(OP, self->rig.device, LIMIT / 2);
	gm_device_set_headroom(OP, self->rig.device, MIB);
	ASSERT_EQ(0, gm_device_set_user_limit(self->rig.device, USER, GM_USER_HOLD, 5));
	ASSERT_EQ(0, gm_device_set_user_limit(self->rig.device, GM_EVERY_USER, GM_USER_SIZE, 7));
	take_over(self);
	EXPECT_EQ(0, gm_alloc_restore_charge(self->files[0]->alloc, USER));
	ASSERT_EQ(0, gm_device_set_user_limit(self->rig.device, USER + 1, GM_USER_SIZE, 9));
	rig_resume(&self->rig);
	EXPECT_EQ(LIMIT / 2, rig_stats(&self->rig).limit_bytes);
	gm_device_user(self->rig.device, USER, &user);
	EXPECT_EQ(7, user.limits[GM_USER_SIZE]);
	EXPECT_EQ(5, user.limits[GM_USER_HOLD]);
	EXPECT_EQ(GRANULE, user.charged[GM_USER_HOLD]);

	self->rig.config.limit = 2 * LIMIT;
	restart(self);
	EXPECT_EQ(2 * LIMIT, rig_stats(&self->rig).limit_bytes);
	EXPECT_EQ(MIB, rig_stats(&self->rig).headroom_bytes);
	gm_device_user(self->rig.device, USER + 1, &user);
	EXPECT_EQ(9, user.limits[GM_USER_SIZE]);
}

TEST_F(restart, keeps_the_reserves_whose_owners_are_still_there)
{
	static struct gm_room room;

	start(self, (struct rig_config){ 0 });
	for (uint64_t id = 0; id < 3; id++) {
		room = (struct gm_room){ .bytes = (id + 1) * MIB,
					 .hold_ms = 600000,
					 .owner_id = id };
		ASSERT_EQ(0, gm_device_make_room(OP, self->rig.device, &room));
	}
	take_over(self);
	gm_core_claim_reserves(self->rig.core, 1, self);
	rig_resume(&self->rig);
	EXPECT_EQ(2 * MIB, rig_stats(&self->rig).reserved_bytes);
	gm_device_end_reserves(self->rig.device, self);
	restart(self);
	EXPECT_EQ(MIB, rig_stats(&self->rig).reserved_bytes);
}

TEST_F(restart, frees_what_nobody_claims_and_tells_nobody)
{
	start(self, (struct rig_config){ 0 });
	add(self, GRANULE);
	add(self, 3 * GRANULE);
	ASSERT_EQ(0, gm_alloc_evict(OP, add(self, GRANULE)->alloc));
	ASSERT_EQ(0, keeper_keep(&self->keeper, 77777, STDERR_FILENO));
	for (; self->count > 1; free(self->files[self->count]))
		free(self->files[--self->count]->bytes);
	restart(self);
	EXPECT_EQ(0, self->rig.events[GM_EVENT_FREE]);
	EXPECT_EQ(1, rig_stats(&self->rig).files);
	ASSERT_EQ(0, gm_device_compact(OP, self->rig.device));
	ASSERT_SOON(!rig_stats(&self->rig).host_bytes && !gm_core_audit(self->rig.core));
	EXPECT_EQ(1, self->keeper.count);
	expect_intact(self);
}

TEST_F(restart, moves_nothing_until_the_holds_are_back)
{
	uint64_t size;
	int fd;

	start(self, (struct rig_config){ 0 });
	ASSERT_EQ(1, file_attach(add(self, GRANULE), 0, false));
	add(self, GRANULE);
	self->rig.config.limit = GRANULE;
	take_over(self);
	gm_device_set_limit(OP, self->rig.device, GRANULE);
	usleep(250000);
	EXPECT_EQ(2 * GRANULE, rig_stats(&self->rig).used_bytes);
	gm_alloc_restore_hold(self->files[0]->alloc, GM_HOLD_READER);
	rig_resume(&self->rig);
	ASSERT_SOON(file_stat(self->files[1]).state == GM_SWAPPED);
	EXPECT_EQ(GM_RESIDENT, file_stat(self->files[0]).state);
	ASSERT_EQ(0, gm_alloc_export(self->files[0]->alloc, 0, &fd, &size));
	EXPECT_EQ(FD_CLOEXEC, fcntl(fd, F_GETFD));
	close(fd);
	gm_alloc_detach(self->files[0]->alloc, false);
}

TEST_F(restart, gives_no_file_the_memory_that_a_client_has_seen)
{
	uint64_t creates;

	start(self, (struct rig_config){ 0 });
	ASSERT_EQ(1, file_attach(add(self, GRANULE), 0, false));
	restart(self);
	creates = self->rig.emu->calls[GM_EMU_cuMemCreate].count;
	ASSERT_EQ(0, file_resize(self->files[0], 0));
	add(self, GRANULE);
	EXPECT_EQ(creates + 1, self->rig.emu->calls[GM_EMU_cuMemCreate].count);
}

TEST_F(restart, hides_what_a_departed_writer_left_past_the_end)
{
	uint64_t version, size;
	int fd;

	start(self, (struct rig_config){ 0 });
	ASSERT_EQ(1, file_attach(add(self, 100), 0, true));
	ASSERT_EQ(0, gm_alloc_export(self->files[0]->alloc, 0, &fd, &size));
	ASSERT_EQ(5, pwrite(fd, "stray", 5, 200)); /* the emulator's memory is a file */
	close(fd);
	version = file_stat(self->files[0]).version;
	restart(self);
	EXPECT_LT(version, file_stat(self->files[0]).version);
	ASSERT_EQ(0, file_resize(self->files[0], 1000));
	expect_intact(self);
}

TEST_F(restart, a_successor_that_fails_leaves_the_old_core_working)
{
	struct rig next;

	start(self, (struct rig_config){ .lossless = true });
	add(self, GRANULE);
	ASSERT_EQ(0, gm_alloc_evict(OP, add(self, 500)->alloc));
	ASSERT_EQ(0, gm_core_pause(OP, self->rig.core));
	memcpy(&next, &self->rig, sizeof(next));
	ASSERT_EQ(0, rig_new_core(&next));
	EXPECT_NULL(gm_core_free(next.core));
	gm_journal_close(next.lasting.journal);

	break_imports(&next);
	EXPECT_EQ(-EIO, rig_new_core(&next));
	EXPECT_STREQ("the driver cannot import its GPU memory", next.lasting.why);
	gm_emu_heal(next.emu);
	next.config.devices = 2;
	next.config.split = true;
	EXPECT_EQ(-EINVAL, rig_new_core(&next));
	EXPECT_STREQ("it has another number of devices", next.lasting.why);

	gm_core_resume(self->rig.core);
	ASSERT_EQ(0, file_fill(self->files[1], GRANULE));
	ASSERT_EQ(0, gm_core_pause(OP, self->rig.core));
	restart(self);
	expect_intact(self);
}

TEST_F(restart, refuses_other_gpus)
{
	start(self, (struct rig_config){ .devices = 2 });
	rig_abandon(&self->rig);
	self->rig.config.split = true;
	EXPECT_EQ(-EINVAL, rig_new_core(&self->rig));
	EXPECT_STREQ("one of its devices is on another GPU", self->rig.lasting.why);
	self->rig.config.split = false;
	restart(self);
}

TEST_F(restart, a_pause_holds_requests_back_and_fails_none)
{
	struct job job = { .size = GRANULE };

	start(self, (struct rig_config){ 0 });
	job.set[0] = add(self, 0)->alloc;
	ASSERT_EQ(0, gm_core_pause(OP, self->rig.core));
	job_start(&job);
	usleep(50000);
	EXPECT_EQ(0, gm_alloc_size(job.set[0]));
	gm_core_resume(self->rig.core);
	EXPECT_EQ(0, job_join(&job));
	EXPECT_EQ(GRANULE, gm_alloc_size(job.set[0]));
}

TEST_F(restart, a_pause_tries_a_failed_upload_again)
{
	start(self, (struct rig_config){ 0 });
	add(self, 100);
	gm_emu_fail_many(self->rig.emu, GM_EMU_COPY, 1, GM_EMU_FOREVER, CUDA_ERROR_INVALID_VALUE);
	ASSERT_EQ(50, file_write(self->files[0], 0, 50));
	EXPECT_EQ(-EIO, gm_core_pause(OP, self->rig.core));
	add(self, 0);
	gm_emu_heal(self->rig.emu);
	ASSERT_EQ(0, gm_core_pause(OP, self->rig.core));
	restart(self);
	EXPECT_FALSE(self->files[0]->alloc->lost_writes);
	expect_intact(self);
}

TEST_F(restart, what_cannot_be_imported_reads_as_eio)
{
	struct gm_restored restored;
	struct file *large, *small;

	start(self, (struct rig_config){ 0 });
	large = add(self, 3 * GRANULE);
	small = add(self, 100);
	ASSERT_EQ(0, gm_alloc_pin(OP, large->alloc));
	ASSERT_EQ(0, gm_alloc_evict(OP, add(self, GRANULE)->alloc));
	ASSERT_EQ(0, gm_alloc_evict(OP, add(self, GRANULE)->alloc));
	ASSERT_EQ(0, gm_alloc_pin(OP, self->files[3]->alloc));
	ASSERT_EQ(1, file_attach(small, 0, false));
	break_imports(&self->rig);
	take_over(self);
	gm_alloc_restore_hold(small->alloc, GM_HOLD_READER);
	rig_resume(&self->rig);
	ASSERT_AUDIT(&self->rig);
	EXPECT_EQ(-EIO, gm_alloc_export(small->alloc, 0, &(int){ 0 }, &(uint64_t){ 0 }));
	EXPECT_EQ(-EIO, gm_alloc_add_writer(OP, small->alloc));
	gm_alloc_detach(small->alloc, false);
	gm_emu_heal(self->rig.emu);

	restart(self);
	gm_core_restored(self->rig.core, &restored);
	EXPECT_EQ(4, restored.files);
	EXPECT_EQ(2, restored.lost_files);
	EXPECT_EQ(3 * GRANULE + 100, restored.lost_bytes);
	for (int i = 0; i < 2; i++) {
		struct file *file = self->files[i];

		EXPECT_FALSE(file_stat(file).pin);
		EXPECT_EQ(-EIO, file_compare(file, file->size - 1, 1, 1));
		EXPECT_EQ(-EIO, file_write(file, 0, 1));
		EXPECT_EQ(-EIO, file_resize(file, 4 * GRANULE));
		EXPECT_EQ(-EIO, gm_alloc_prefetch(OP, file->alloc));
		EXPECT_EQ(-EIO, file_attach(file, 0, false));
		EXPECT_EQ(-EIO, file_copy(self->files[2], 0, file, 0, 10));
		EXPECT_EQ(0, file_resize(file, 50));
		EXPECT_EQ(-EIO, file_compare(file, 0, 1, 1));
		ASSERT_AUDIT(&self->rig);
		EXPECT_EQ(0, file_resize(file, 0) ?: file_fill(file, GRANULE));
	}
	EXPECT_TRUE(file_stat(self->files[3]).pin);
	EXPECT_EQ(GM_RESIDENT, file_stat(self->files[3]).state);
	expect_intact(self);
}

TEST_F(restart, where_memory_dies_it_goes_through_staging)
{
	start(self,
	      (struct rig_config){ .memory_dies = true, .lossless = true, .swap = 5 * GRANULE });
	ASSERT_EQ(0, gm_alloc_pin(OP, add(self, 3 * GRANULE)->alloc));
	ASSERT_EQ(1, file_attach(add(self, 100), 0, false));
	EXPECT_EQ(0, self->keeper.count);
	EXPECT_EQ(-EBUSY, gm_core_pause(OP, self->rig.core));
	gm_alloc_detach(self->files[1]->alloc, false);
	add(self, 2 * GRANULE);
	EXPECT_EQ(-ENOSPC, gm_core_pause(OP, self->rig.core));
	EXPECT_EQ(0, rig_stats(&self->rig).swapped_bytes);
	ASSERT_EQ(0, file_resize(self->files[2], 100));

	for (int succeeds = 0; succeeds < 2; succeeds++) {
		ASSERT_EQ(0, gm_core_pause(OP, self->rig.core));
		EXPECT_EQ(0, rig_stats(&self->rig).used_bytes);
		if (succeeds)
			restart(self);
		else
			gm_core_resume(self->rig.core);
		ASSERT_AUDIT(&self->rig);
		EXPECT_EQ(3 * GRANULE, rig_stats(&self->rig).pinned_bytes);
		expect_intact(self);
	}
	EXPECT_EQ(0, self->rig.emu->calls[GM_EMU_cuMemImportFromShareableHandle].count);
}

TEST_F(restart, less_staging_keeps_what_is_swapped)
{
	start(self, (struct rig_config){ 0 });
	ASSERT_EQ(0, gm_alloc_evict(OP, add(self, 4 * GRANULE)->alloc));
	self->rig.config.swap = GRANULE;
	restart(self);
	expect_intact(self);
	EXPECT_EQ(-ENOSPC, gm_alloc_evict(OP, add(self, 100)->alloc));
}

TEST_F(restart, a_full_keeper_fails_the_request_and_loses_nothing)
{
	start(self, (struct rig_config){ 0 });
	add(self, GRANULE);
	self->keeper.room = self->keeper.count;
	EXPECT_EQ(-ENOMEM, file_resize(self->files[0], 4 * GRANULE));
	EXPECT_EQ(-ENOMEM, gm_alloc_evict(OP, self->files[0]->alloc));
	ASSERT_AUDIT(&self->rig);
	restart(self);
	expect_intact(self);
}

TEST_F(restart, a_full_journal_refuses_new_files_and_goes_on_with_the_others)
{
	static struct gm_alloc *allocs[1000];
	size_t count = 0;

	start(self, (struct rig_config){ 0 });
	add(self, 1000);
	while (!gm_alloc_new(self->rig.device, NULL, 0, &allocs[count]))
		ASSERT_GT(1000, ++count);
	EXPECT_EQ(-ENOMEM, gm_alloc_resize(OP, allocs[0], 10, false));
	EXPECT_EQ(100, file_write(self->files[0], 0, 100));
	ASSERT_AUDIT(&self->rig);
	gm_alloc_put(allocs[0]);
	EXPECT_EQ(0, gm_alloc_resize(OP, allocs[1], 10, false));
	ASSERT_EQ(0, gm_core_pause(OP, self->rig.core));
	restart(self);
	expect_intact(self);
}

/* A fatal error lasts as long as its process, and so does memory on some drivers. */

static void first_life(void *context)
{
	FIXTURE_DATA(restart) *self = context;

	start(self, self->rig.config);
	add(self, GRANULE);
	ASSERT_EQ(0, gm_alloc_evict(OP, add(self, 100)->alloc));
	ASSERT_EQ(0, gm_alloc_prefetch(OP, self->files[1]->alloc));
	self->rig.emu->devices[0].sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
	ASSERT_EQ(-EIO, file_compare(self->files[0], 0, 1, 1));
	/* That turns its block into an extent, which is larger than its clean copy. */
	ASSERT_EQ(-EIO, file_attach(self->files[1], 0, false));
	ASSERT_EQ(0, gm_core_pause(OP, self->rig.core));
	self->rig.emu->devices[0].sticky = 0;
}

static void second_life(void *context)
{
	FIXTURE_DATA(restart) *self = context;
	bool dies = getenv("GPUMEM_EMU_OUTLIVES");
	struct gm_gpu_memory memory;
	struct gm_alloc_stat small;
	struct file *twin, *file;
	struct gm_alloc *alloc;

	rig_start(
		&self->rig,
		(struct rig_config){ .limit = LIMIT, .granule = GRANULE, .keeper = &self->keeper });
	alloc = gm_alloc_next(self->rig.device, 0);
	if (gm_alloc_size(alloc) != GRANULE) {
		gm_alloc_stat(alloc, &small);
		gm_alloc_put(alloc);
		alloc = gm_alloc_next(self->rig.device, small.handle);
	}
	rig_resume(&self->rig);
	ASSERT_EQ(0, gm_device_compact(OP, self->rig.device));
	ASSERT_EQ(0, gm_device_gpu_memory(self->rig.device, &memory));
	EXPECT_EQ(1024 * MIB - (dies ? 0 : GRANULE), memory.free_bytes);
	/* The first file of each process has the same bytes. */
	twin = file_new(self->rig.device, GRANULE);
	file = &(struct file){ .alloc = alloc, .bytes = twin->bytes, .size = GRANULE };
	EXPECT_EQ(dies ? -EIO : 0, file_compare(file, 0, GRANULE, GRANULE));
	gm_alloc_put(alloc);
	file_free(twin);
	EXPECT_NULL(gm_core_free(self->rig.core));
}

TEST_F(restart, a_new_process_reads_what_a_lost_gpu_held)
{
	ASSERT_FALSE(keeper_run(&self->keeper, first_life, self));
	ASSERT_FALSE(keeper_run(&self->keeper, second_life, self));
}

TEST_F(restart, memory_that_died_with_its_process_reads_as_eio)
{
	setenv("GPUMEM_EMU_OUTLIVES", "0", 1);
	ASSERT_FALSE(keeper_run(&self->keeper, first_life, self));
	ASSERT_FALSE(keeper_run(&self->keeper, second_life, self));
}

TEST_HARNESS_MAIN
