// SPDX-License-Identifier: Apache-2.0
/* What staging takes of the host, exchanges when it is full, and what goes back to the driver. */
#include <stdio.h>
#include <sys/param.h>

#include "tests/core/rig.h"

#define G (64 * KIB)
#define LIMIT (64 * G) /* so an extent is at most 4 */
#define SWAP (256 * G)
#define FILES 8192

static struct rig rig;
static struct file *files[FILES];
static int count;

static void start(struct rig_config config)
{
	config.limit = config.limit ?: LIMIT;
	config.granule = G;
	rig_start(&rig, config);
}

static struct file *add(uint64_t size)
{
	ASSERT_GT(FILES, count);
	return files[count++] = file_new(rig.device, size);
}

static void drop(int at)
{
	file_free(files[at]);
	files[at] = files[--count];
}

static void finish(void)
{
	ASSERT_AUDIT(&rig);
	while (count) {
		ASSERT_INTACT(files[count - 1]);
		drop(count - 1);
	}
	rig_stop(&rig);
}

/* By the kernel's account. Nothing else is left out of both forks and core dumps. */
static uint64_t really_mapped(void)
{
	FILE *maps = fopen("/proc/self/smaps", "re");
	uint64_t total = 0, size = 0;
	char line[4096];

	ASSERT_NE(NULL, maps);
	while (fgets(line, sizeof(line), maps)) {
		if (!strncmp(line, "Size:", 5))
			size = strtoull(line + 5, NULL, 10) * KIB;
		if (!strncmp(line, "VmFlags:", 8) && strstr(line, " dc") && strstr(line, " dd"))
			total += size;
	}
	fclose(maps);
	return total;
}

/* Add files of @size until one does not fit. That one stays, as far as it was written. */
static void fill(uint64_t size, uint64_t swap)
{
	int err;

	do {
		err = file_fill(add(0), size);
		ASSERT_GE(rig_host_bound(swap, G), rig_stats(&rig).host_bytes);
	} while (!err);
	ASSERT_EQ(-ENOSPC, err);
}

static void fill_and_thin(struct rig_config config)
{
	static const uint64_t sizes[] = { 5 * KIB, 20 * KIB, G - 3 * KIB, 4 * G, 3 * KIB };

	config.swap = SWAP;
	start(config);
	if (config.swap_warm)
		ASSERT_SOON(rig_stats(&rig).warm_bytes == config.swap_warm);
	for (size_t i = 0; i < sizeof(sizes) / sizeof(sizes[0]); i++) {
		int first = count;

		fill(sizes[i], SWAP);
		EXPECT_LT(SWAP - 4 * G, rig_stats(&rig).staging_bytes);
		EXPECT_GE(rig_host_bound(SWAP, G), really_mapped());
		EXPECT_LE(SWAP - 4 * G, really_mapped());
		for (int at = count - 1; at >= first; at--)
			if (at % 5)
				drop(at);
		ASSERT_AUDIT(&rig);
	}
	finish();
}

TEST(thinned_files_leave_no_gaps_beyond_the_bound)
{
	fill_and_thin((struct rig_config){ 0 });
}

TEST(nor_in_warm_staging)
{
	fill_and_thin((struct rig_config){ .swap_warm = SWAP });
}

TEST(nor_in_a_swap_dir)
{
	fill_and_thin((struct rig_config){ .swap_dir = true });
}

TEST(nor_do_truncated_pieces)
{
	start((struct rig_config){ .limit = 1024 * G, .swap = SWAP });
	for (int i = 0; i < 6; i++) {
		struct file *file = add(0);

		ASSERT_EQ(0, file_resize(file, 64 * G));
		ASSERT_EQ(MIB, file_write(file, 30 * G, MIB));
		ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
		EXPECT_GE(rig_host_bound(SWAP, G), really_mapped());
		ASSERT_EQ(0, file_resize(file, 33 * G));
	}
	/* What was cut is registered again. */
	for (int i = 0; i < count; i++) {
		ASSERT_EQ(0, gm_alloc_prefetch(OP, files[i]->alloc));
		ASSERT_EQ(1, file_write(files[i], 0, 1));
	}
	EXPECT_EQ(0, rig.emu->calls[GM_EMU_cuMemHostAlloc].count);
	finish();
}

TEST(gaps_go_back_when_idle_with_no_pressure)
{
	start((struct rig_config){ .swap = 100 * SWAP });
	while (count < 1024)
		ASSERT_EQ(0, gm_alloc_evict(OP, add(G / 4)->alloc));
	for (int at = count - 1; at >= 0; at--)
		if (at % 16)
			drop(at);
	ASSERT_SOON(rig_stats(&rig).host_bytes <= 16 * G * 5 / 4 + 8 * G);
	finish();
}

/* Changing the limits */

TEST(a_lower_limit_drops_clean_copies_and_keeps_data)
{
	struct file *clean, *swapped, *other;

	start((struct rig_config){ .swap = SWAP });
	clean = add(32 * G);
	swapped = add(32 * G);
	ASSERT_EQ(0, gm_device_evict(OP, rig.device));
	ASSERT_EQ(0, gm_alloc_prefetch(OP, clean->alloc));
	other = add(32 * G);
	ASSERT_EQ(0, gm_core_set_swap(OP, rig.core, 8 * G, 0));
	EXPECT_EQ(8 * G, rig_stats(&rig).swap_limit_bytes);
	EXPECT_EQ(32 * G, rig_stats(&rig).staging_bytes);
	EXPECT_GE(rig_host_bound(32 * G, G), really_mapped());
	EXPECT_EQ(-ENOSPC, gm_alloc_evict(OP, other->alloc));
	EXPECT_EQ(-ENOSPC, file_fill(add(0), 1));
	ASSERT_AUDIT(&rig);

	/* What is staged can still be exchanged, and what comes free is not staged again. */
	ASSERT_EQ(0, gm_alloc_prefetch(OP, swapped->alloc));
	EXPECT_EQ(32 * G, rig_stats(&rig).staging_bytes);
	ASSERT_EQ(0, file_resize(swapped, 0));
	ASSERT_EQ(0, gm_alloc_prefetch(OP, clean->alloc));
	ASSERT_EQ(0, gm_alloc_prefetch(OP, other->alloc));
	EXPECT_GE(8 * G, rig_stats(&rig).staging_bytes);
	EXPECT_EQ(-ENOSPC, gm_alloc_evict(OP, other->alloc));
	ASSERT_EQ(0, gm_core_set_swap(OP, rig.core, 32 * G, 0));
	EXPECT_EQ(0, gm_alloc_evict(OP, other->alloc));
	finish();
}

TEST(warm_staging_starts_and_ends_with_its_setting)
{
	start((struct rig_config){ .swap = SWAP });
	EXPECT_EQ(-EINVAL, gm_core_set_swap(OP, rig.core, 8 * G, 16 * G));
	EXPECT_EQ(SWAP, rig_stats(&rig).swap_limit_bytes);
	ASSERT_EQ(0, gm_core_set_swap(OP, rig.core, SWAP, 64 * G));
	ASSERT_SOON(rig_stats(&rig).warm_bytes == 64 * G);
	ASSERT_EQ(0, gm_core_set_swap(OP, rig.core, SWAP, 16 * G));
	ASSERT_SOON(rig_stats(&rig).warm_bytes == 16 * G);
	ASSERT_EQ(0, gm_core_set_swap(OP, rig.core, SWAP, 0));
	ASSERT_SOON(!rig_stats(&rig).host_bytes && !rig.emu->devices[0].contexts);
	finish();
}

TEST(a_swap_dir_cannot_be_made_warm)
{
	start((struct rig_config){ .swap = SWAP, .swap_dir = true });
	EXPECT_EQ(-EINVAL, gm_core_set_swap(OP, rig.core, SWAP, G));
	finish();
}

/* Exchanges */

TEST(two_files_change_places_with_no_staging_to_spare)
{
	start((struct rig_config){ .swap = LIMIT });
	add(LIMIT);
	add(LIMIT);
	for (int i = 0; i < 4; i++) {
		ASSERT_LT(0, file_attach(files[i % 2], 0, true));
		EXPECT_EQ(LIMIT, rig_stats(&rig).staging_bytes);
		gm_alloc_detach(files[i % 2]->alloc, true);
	}
	finish();
}

TEST(a_victim_that_is_too_large_comes_back_in_part)
{
	struct file *small, *large;

	start((struct rig_config){ .limit = 16 * LIMIT, .swap = 3 * G });
	small = add(0);
	ASSERT_EQ(0, file_resize(small, 3 * G));
	ASSERT_EQ(0, gm_alloc_evict(OP, small->alloc));
	large = add(0);
	ASSERT_EQ(0, file_resize(large, 16 * LIMIT));
	for (uint64_t offset = 0; offset < LIMIT; offset += MIB)
		ASSERT_EQ(MIB - 1, file_write(large, offset, MIB - 1));

	ASSERT_EQ(0, gm_alloc_pin(OP, small->alloc));
	EXPECT_EQ(3 * G, rig_stats(&rig).staging_bytes);
	EXPECT_EQ(16 * LIMIT - 3 * G, file_stat(large).resident_bytes);
	EXPECT_GE(rig_host_bound(3 * G, G), really_mapped());
	gm_alloc_unpin(small->alloc);
	EXPECT_EQ(0, gm_alloc_pin(OP, large->alloc));
	finish();
}

TEST(pins_still_refuse_an_exchange_before_it_evicts)
{
	start((struct rig_config){ .swap = 32 * G });
	add(32 * G);
	add(24 * G);
	ASSERT_EQ(0, gm_alloc_pin(OP, add(40 * G)->alloc));
	EXPECT_EQ(-ENOSPC, gm_alloc_prefetch(OP, files[0]->alloc));
	EXPECT_EQ(32 * G, rig_stats(&rig).swap_out_bytes);
	finish();
}

TEST(a_small_file_is_attached_though_that_takes_more)
{
	start((struct rig_config){ .swap = LIMIT });
	fill(G / 4, LIMIT);
	for (int i = 0; i < 4; i++) {
		ASSERT_EQ(1, file_attach(files[i], 0, false));
		gm_alloc_detach(files[i]->alloc, false);
	}
	EXPECT_GE(rig_host_bound(LIMIT, G), really_mapped());
	finish();
}

static uint64_t any_size(uint64_t *seed, int mix)
{
	static const uint64_t scales[] = { G / 4, G, 3 * G, LIMIT / 3 };

	return G / 16 + th_random(seed) % scales[mix < 4 ? mix : (int)(th_random(seed) % 4)];
}

/* Whatever room an exchange leaves is taken at once, so none of them has any to begin with. */
TEST(any_file_comes_in_however_full_everything_is_kept)
{
	uint64_t seed = 1;

	for (int mix = 0; mix < 8; mix++) {
		uint64_t swap = LIMIT / 4 << mix % 3;

		start((struct rig_config){ .swap = swap, .swap_dir = mix == 7 });
		for (int round = 0; round < 60; round++) {
			int at;

			while (!file_fill(add(0), any_size(&seed, mix)))
				;
			do
				at = (int)(th_random(&seed) % (uint64_t)count);
			while (file_stat(files[at]).state == GM_RESIDENT);
			ASSERT_EQ(0, gm_alloc_pin(OP, files[at]->alloc))
			TH_LOG("mix %d, round %d", mix, round);
			gm_alloc_unpin(files[at]->alloc);
			ASSERT_GE(swap + 4 * G, rig_stats(&rig).staging_bytes)
			TH_LOG("mix %d, round %d", mix, round);
			ASSERT_GE(rig_host_bound(swap, G), rig_stats(&rig).host_bytes);
			ASSERT_AUDIT(&rig);
			if (round % 8 == 7)
				drop(at);
		}
		finish();
	}
}

/* What the driver has back */

static uint64_t driver_bytes(void)
{
	return rig.emu->devices[0].bytes;
}

TEST(an_eviction_returns_after_the_release)
{
	start((struct rig_config){ .swap = SWAP });
	add(21 * G);
	add(8 * G);
	rig.emu->calls[GM_EMU_cuMemRelease].latency_ns = 5000000;
	ASSERT_EQ(0, gm_alloc_evict(OP, files[0]->alloc));
	EXPECT_EQ(8 * G, driver_bytes());
	ASSERT_EQ(0, gm_device_evict(OP, rig.device));
	EXPECT_EQ(0, driver_bytes());
	finish();
}

TEST(evicted_small_files_free_each_granule_that_they_can)
{
	start((struct rig_config){ .swap = SWAP });
	while (count < 128)
		add(G / 4);
	for (int i = 0; i < count; i += 2) {
		ASSERT_EQ(0, gm_alloc_evict(OP, files[i]->alloc));
		ASSERT_EQ(roundup(rig_stats(&rig).used_bytes, G), driver_bytes());
	}
	finish();
}

TEST(a_release_that_fails_fails_the_eviction)
{
	start((struct rig_config){ .swap = SWAP });
	add(G);
	gm_emu_fail(rig.emu, GM_EMU_cuMemRelease, 1, CUDA_ERROR_INVALID_VALUE);
	EXPECT_EQ(-EIO, gm_alloc_evict(OP, files[0]->alloc));
	EXPECT_EQ(0, gm_alloc_evict(OP, files[0]->alloc));
	EXPECT_EQ(0, driver_bytes());
	finish();
}

TEST(a_failed_swap_in_gives_back_what_it_took_and_no_more)
{
	struct file *file;
	uint64_t before;

	start((struct rig_config){ .swap = SWAP });
	file = add(32 * G);
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	ASSERT_EQ(0, file_fill(file, 36 * G));
	before = driver_bytes();
	ASSERT_EQ(4 * G, before);

	gm_emu_fail(rig.emu, GM_EMU_cuMemCreate, 5, CUDA_ERROR_INVALID_VALUE);
	EXPECT_EQ(-EIO, gm_alloc_prefetch(OP, file->alloc));
	EXPECT_EQ(before, driver_bytes());
	ASSERT_EQ(0, gm_alloc_sync(OP, file->alloc, &file->cursor));
	gm_emu_fail(rig.emu, GM_EMU_COPY, 3, CUDA_ERROR_INVALID_VALUE);
	EXPECT_EQ(-EIO, file_attach(file, 0, false));
	EXPECT_EQ(before, driver_bytes());
	rig.emu->devices[0].hidden_bytes = 1024 * MIB - 20 * G;
	EXPECT_EQ(-ENOSPC, gm_alloc_pin(OP, file->alloc));
	EXPECT_EQ(before, driver_bytes());
	EXPECT_EQ(4 * G, file_stat(file).resident_bytes);
	finish();
}

TEST(a_set_that_fails_on_one_device_leaves_the_other_as_it_was)
{
	struct gm_alloc *pair[2];

	start((struct rig_config){ .swap = SWAP, .devices = 2 });
	pair[0] = add(8 * G)->alloc;
	files[count++] = file_new(gm_core_device(rig.core, 1), 8 * G);
	pair[1] = files[1]->alloc;
	ASSERT_EQ(0, gm_alloc_evict(OP, pair[0]));
	ASSERT_EQ(0, gm_alloc_evict(OP, pair[1]));
	rig.emu->devices[1].foreign_bytes = 1024 * MIB;
	EXPECT_EQ(-ENOSPC, gm_alloc_hold(OP, pair, NULL, 2));
	EXPECT_EQ(0, driver_bytes());
	finish();
}

TEST_HARNESS_MAIN
