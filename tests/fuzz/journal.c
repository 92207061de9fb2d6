// SPDX-License-Identifier: Apache-2.0
/*
 * Restoring a core from a damaged journal. An input is a list of edits to a good one: to fields of
 * its records, which keep their checksums right, or to its raw bytes.
 */
#include <sys/mman.h>

#include "core/mem/mem.h"
#include "cuda/gpus.h"
#include "tests/fuzz/fuzz.h"

#define GRANULE ((uint64_t)64 << 10)
#define JOURNAL_LIMIT 60000
#define KEPT_MOST 32
#define OP (&(struct gm_op){ 0 })

static struct gm_device_config device = { .granularity = GRANULE, .limit = 32 * GRANULE };
static struct gm_kept kept[KEPT_MOST];
static size_t kept_count;
static char good[16384];

static int keep(void *first, uint64_t key, int fd)
{
	REQUIRE(kept_count < KEPT_MOST);
	if (first)
		kept[kept_count++] = (struct gm_kept){ key, dup(fd) };
	return 0;
}

static void drop(void *first, uint64_t key)
{
	for (size_t i = 0; first && i < kept_count; i++) {
		if (kept[i].key == key) {
			close(kept[i].fd);
			kept[i] = kept[--kept_count];
		}
	}
}

static struct gm_core *new_core(struct gm_journal *journal, void *first)
{
	struct gm_kept lent[KEPT_MOST];
	struct gm_lasting lasting = { journal, keep, drop, first, lent, .kept_count = kept_count };
	struct gm_config config = { .backend = &gm_cuda_backend,
				    .devices = &device,
				    .device_count = 1,
				    .swap_limit = 16 * GRANULE,
				    .swap_dir = -1,
				    .lasting = &lasting };
	struct gm_core *core;

	for (size_t i = 0; i < kept_count; i++)
		lent[i] = (struct gm_kept){ kept[i].key, dup(kept[i].fd) };
	if (!gm_core_new(&config, &core))
		return core;
	REQUIRE(lasting.why);
	return NULL;
}

/* Blocks and extents: resident, swapped, with a clean copy, and pinned. */
static void fill(struct gm_device *target)
{
	static struct gm_room room = { .bytes = 1, .hold_ms = 1000000000 };

	for (uid_t i = 0; i < 8; i++) {
		struct gm_alloc *alloc;

		REQUIRE(!gm_alloc_new(target, NULL, i, &alloc));
		REQUIRE(!gm_alloc_resize(OP, alloc, i % 2 ? 1000 : 3 * GRANULE, false));
		REQUIRE(gm_alloc_write(OP, alloc, NULL, 0, good, 1000, NULL) == 1000);
		REQUIRE(i < 4 || !gm_alloc_evict(OP, alloc));
		REQUIRE(i < 6 || !gm_alloc_pin(OP, alloc));
	}
	REQUIRE(!gm_device_set_user_limit(target, 1, GM_USER_SIZE, GRANULE));
	REQUIRE(!gm_device_make_room(OP, target, &room));
}

static void make_good_journal(void)
{
	struct gm_cuda_config driver = { .driver = "emu", .emu_memory = 64 * GRANULE };
	int fd = gm_journal_create(JOURNAL_LIMIT);
	static struct gm_cuda *cuda;
	struct gm_journal *journal;
	struct gm_core *core;
	char why[256];

	REQUIRE(!setenv("GPUMEM_EMU_GRANULARITY", "65536", true));
	REQUIRE(!gm_cuda_load(&driver, &cuda, why, sizeof(why)));
	device.gpu = gm_cuda_gpu(cuda, 0);
	REQUIRE(!gm_journal_open(fd, &journal, &(const char *){ NULL }));
	core = new_core(journal, kept);
	gm_journal_start(journal);
	gm_core_resume(core);
	fill(gm_core_device(core, 0));
	REQUIRE(!gm_core_pause(OP, core));
	core->on_trial = true; /* so that freeing it leaves all that lasts */
	gm_core_free(core);
	REQUIRE(gm_journal_bytes(journal) < sizeof(good) && pread(fd, good, sizeof(good), 0) > 0);
	gm_journal_close(journal);
	close(fd);
}

/* Change one word of one record, give it another type, or remove it. */
static void edit_record(int fd, struct fuzz_input *input)
{
	unsigned int type =
		GM_RECORDS_CORE + fuzz_byte(input) % (GM_CORE_RECORDS_END - GM_RECORDS_CORE);
	uint8_t index = fuzz_byte(input), at = fuzz_byte(input), how = fuzz_byte(input) % 8;
	struct gm_journal *journal;
	uint32_t words[32], value;
	struct gm_record record;

	fuzz_take(input, &value, sizeof(value));
	if (gm_journal_open(fd, &journal, &(const char *){ NULL }))
		return;
	if (gm_journal_count(journal, type)) {
		record = gm_journal_read(journal, type, index % gm_journal_count(journal, type),
					 words, sizeof(words));
		at %= (record.size + 3) / 4;
		words[at] = how % 2 ? words[at] + value : value;
		gm_journal_start(journal);
		if (how == 7)
			gm_journal_unset(journal, record.slot);
		else
			gm_journal_set(journal, record.slot, how == 6 ? 1 + index % 15u : type,
				       words, record.size);
	}
	gm_journal_close(journal);
}

/* In the header, or among the slots. */
static void edit_byte(int fd, struct fuzz_input *input)
{
	uint16_t at;

	fuzz_take(input, &at, sizeof(at));
	REQUIRE(pwrite(fd, &(uint8_t){ fuzz_byte(input) }, 1,
		       at < 4096 ? at % 64 : 4096 + at % 4096) == 1);
}

static void use(struct gm_core *core, struct gm_journal *journal)
{
	struct gm_alloc *allocs[64];
	struct gm_alloc_stat stat = { 0 };
	const char *problem;
	size_t count = 0;

	while ((allocs[count] = gm_alloc_next(gm_core_device(core, 0), stat.handle)))
		gm_alloc_stat(allocs[count++], &stat);
	gm_journal_start(journal);
	gm_core_resume(core);
	problem = gm_core_audit(core);
	while (count--) {
		struct gm_view view;
		ssize_t got = gm_alloc_read(OP, allocs[count], NULL, 0, GM_IO_MAX, &view);

		REQUIRE(got >= 0 || got == -EIO || got == -ESTALE);
		gm_view_release(&view);
		gm_alloc_put(allocs[count]);
	}
	problem = problem ?: gm_core_free(core);
	if (problem)
		fuzz_fail("core/audit.c", 0, problem);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	int fd = gm_journal_create(JOURNAL_LIMIT);
	struct gm_journal *journal = NULL;
	struct gm_core *core = NULL;
	const char *why = NULL;

	if (!device.gpu)
		make_good_journal();
	REQUIRE(pwrite(fd, good, sizeof(good), 0) == sizeof(good));
	for (int edits = 0; input.size && edits < 16; edits++)
		(fuzz_byte(&input) % 8 == 7 ? edit_byte : edit_record)(fd, &input);
	if (gm_journal_open(fd, &journal, &why))
		REQUIRE(why);
	else
		core = new_core(journal, NULL);
	REQUIRE(core || size);
	if (core)
		use(core, journal);
	gm_journal_close(journal);
	close(fd);
	return 0;
}
