// SPDX-License-Identifier: Apache-2.0
/*
 * Kill a core, restore it in a new process, and compare it with a model: at every journal write and
 * driver call of each kind of request, and then at random points of random requests.
 *
 * The model lies in shared memory. Before a request, it notes what the file will be afterwards, so
 * that the next process knows both of the states that it may find.
 */
#include "core/mem/mem.h"
#include "tests/core/rig.h"
#include "tests/crash.h"

#define GRANULE (64 * KIB)
#define LIMIT (32 * GRANULE) /* so an extent has at most two granules */
#define FILE_MOST (6 * GRANULE)
#define FILES 12

struct image {
	uint64_t size;
	bool pin;
	char bytes[FILE_MOST]; /* zeros past @size */
};

struct known {
	uint64_t handle, generation; /* 0 if there is no file */
	struct image before, after;
	enum {
		SETTLED, /* it is @after */
		CALLED, /* the request has not returned */
		UNSYNCED, /* a write has returned */
	} state;
	uint32_t errors;
	bool attached;
	ino_t mapped; /* the emulator's file for the first extent that was attached */
};

struct model {
	struct known files[FILES];
	uint64_t seed, generation;
	unsigned int lost_writes, steps;
};

enum action {
	END,
	WRITE, /* @a bytes at @b */
	SYNC,
	RESIZE,
	COPY, /* all of file @a */
	EVICT,
	PREFETCH,
	PIN,
	ATTACH,
	FREE,
	COMPACT,
	PACK,
	ACTIONS,
};

struct step {
	enum action action;
	unsigned int file;
	uint64_t a, b;
};

struct world {
	struct model *model;
	struct keeper keeper;
	struct rig_config config;
	struct rig rig;
	struct gm_alloc *allocs[FILES];
	const struct step *script; /* the request after its first END is the one to interrupt */
	void (*arm)(struct gm_emu_control *control, uint64_t nth);
	uint64_t nth;
};

static void read_all(struct gm_alloc *alloc, struct image *image)
{
	struct gm_view view;
	char *to = image->bytes;

	image->size = gm_alloc_size(alloc);
	ASSERT_EQ(image->size, gm_alloc_read(OP, alloc, NULL, 0, FILE_MOST, &view));
	for (int i = 0; i < view.count; i++)
		to = mempcpy(to, view.iov[i].iov_base, view.iov[i].iov_len);
	memset(to, 0, FILE_MOST - image->size);
	gm_view_release(&view);
}

static ino_t first_extent(struct gm_alloc *alloc)
{
	struct stat status;
	uint64_t size;
	int fd;

	ASSERT_EQ(0, gm_alloc_export(alloc, 0, &fd, &size));
	ASSERT_EQ(0, fstat(fd, &status));
	close(fd);
	return status.st_ino;
}

/* Each byte is the old or the new one. Another file's would be neither. */
static void expect_mixture(const struct known *known, const struct image *found)
{
	for (uint64_t i = 0; i < found->size; i++)
		if (found->bytes[i] != known->before.bytes[i])
			ASSERT_EQ(known->after.bytes[i], found->bytes[i])
	TH_LOG("at %ju", (uintmax_t)i);
}

static void compare(struct model *model, struct known *known, struct gm_alloc *alloc)
{
	struct gm_cursor cursor = { .errors = known->errors };
	bool lost = gm_alloc_sync(OP, alloc, &cursor) == -EIO;
	static struct image found;
	struct gm_alloc_stat stat;

	gm_alloc_stat(alloc, &stat);
	read_all(alloc, &found);
	found.pin = stat.pin;
	if (known->state == CALLED) {
		ASSERT_TRUE(found.size == known->after.size || found.size == known->before.size);
		ASSERT_TRUE(found.pin == known->after.pin || found.pin == known->before.pin);
		ASSERT_LE(known->generation, stat.generation);
	} else {
		ASSERT_EQ(known->after.size, found.size);
		ASSERT_EQ(known->after.pin, found.pin);
		ASSERT_EQ(known->generation, stat.generation);
	}
	ASSERT_FALSE(lost && known->state == SETTLED);
	if (lost || known->state == CALLED)
		expect_mixture(known, &found);
	else
		ASSERT_MEMEQ(known->after.bytes, found.bytes, found.size);
	ASSERT_TRUE(lost || !alloc->lost_writes);
	if (known->attached)
		ASSERT_EQ(known->mapped, first_extent(alloc));
	model->lost_writes += lost;
	model->generation = MAX(model->generation, stat.generation);
	known->errors = cursor.errors;
	known->generation = stat.generation;
	known->after = found;
	known->state = SETTLED;
}

static uint64_t bytes_copied(const struct rig *rig)
{
	uint64_t bytes = 0;

	for (int i = 0; i < GM_EMU_DIRECTIONS; i++)
		bytes += rig->emu->devices[0].copied[i];
	return bytes;
}

static void restore(struct world *world)
{
	struct rig *rig = &world->rig;
	uint64_t files = 0, copied = bytes_copied(rig);

	rig_start(rig, world->config);
	for (unsigned int i = 0; i < FILES; i++) {
		const struct known *known = &world->model->files[i];

		if (!known->handle)
			continue;
		world->allocs[i] = gm_alloc_claim(rig->core, known->handle, NULL);
		ASSERT_NE(NULL, world->allocs[i]);
		if (known->attached)
			gm_alloc_restore_hold(world->allocs[i], GM_HOLD_WRITER);
		files++;
	}
	ASSERT_EQ(copied, bytes_copied(rig));
	rig_resume(rig);
	gm_emu_heal(rig->emu);
	ASSERT_AUDIT(rig);
	ASSERT_EQ(files, rig_stats(rig).files);
	for (unsigned int i = 0; i < FILES; i++)
		if (world->allocs[i])
			compare(world->model, &world->model->files[i], world->allocs[i]);
}

static void create(struct world *world, unsigned int file)
{
	struct known *known = &world->model->files[file];
	struct gm_alloc_stat stat;

	ASSERT_EQ(0, gm_alloc_new(world->rig.device, NULL, 0, &world->allocs[file]));
	gm_alloc_stat(world->allocs[file], &stat);
	ASSERT_LT(world->model->generation, stat.generation);
	memset(known, 0, sizeof(*known));
	known->generation = stat.generation;
	atomic_signal_fence(memory_order_seq_cst);
	known->handle = stat.handle;
}

static void destroy(struct world *world, unsigned int file)
{
	struct known *known = &world->model->files[file];

	known->handle = 0;
	if (known->attached)
		gm_alloc_detach(world->allocs[file], true);
	gm_alloc_put(world->allocs[file]);
	world->allocs[file] = NULL;
}

static int toggle_attach(struct known *known, struct gm_alloc *alloc)
{
	int extents;

	if (known->attached) {
		known->attached = false;
		gm_alloc_detach(alloc, true);
		return 0;
	}
	extents = known->after.size ? gm_alloc_attach(OP, alloc, 0) : 0;
	if (extents <= 0)
		return extents;
	ASSERT_EQ(0, gm_alloc_add_writer(OP, alloc));
	known->mapped = first_extent(alloc);
	known->attached = true;
	return 0;
}

static void foresee(struct model *model, struct step step, struct image *after)
{
	const struct image *source = &model->files[step.a % FILES].after;

	if (step.action == WRITE) {
		for (uint64_t i = 0; i < step.a; i++)
			after->bytes[step.b + i] =
				(char)(i < 251 ? th_random(&model->seed) | 1 :
						 (uint64_t)after->bytes[step.b + i - 251]);
		after->size = MAX(after->size, step.b + step.a);
	} else if (step.action == RESIZE) {
		memset(after->bytes + step.a, 0, FILE_MOST - step.a);
		after->size = step.a;
	} else if (step.action == COPY) {
		memcpy(after->bytes, source->bytes, source->size);
		after->size = MAX(after->size, source->size);
	}
	after->pin ^= step.action == PIN;
}

static int pack(struct gm_core *core)
{
	int step;

	gm_lock(core);
	while ((step = gm_pack_step(OP, core)) > 0)
		;
	gm_unlock(core);
	return step;
}

static ssize_t call(struct world *world, struct step step)
{
	struct known *known = &world->model->files[step.file];
	struct gm_alloc *alloc = world->allocs[step.file];

	switch (step.action) {
	case WRITE:
		return gm_alloc_write(OP, alloc, NULL, step.b, known->after.bytes + step.b, step.a,
				      NULL);
	case RESIZE:
		return gm_alloc_resize(OP, alloc, step.a, false);
	case COPY:
		return gm_alloc_copy(OP, alloc, 0, world->allocs[step.a], 0, FILE_MOST);
	case EVICT:
		return gm_alloc_evict(OP, alloc);
	case PREFETCH:
		return gm_alloc_prefetch(OP, alloc);
	case PIN:
		if (known->after.pin)
			return gm_alloc_pin(OP, alloc);
		gm_alloc_unpin(alloc);
		return 0;
	case ATTACH:
		return toggle_attach(known, alloc);
	case COMPACT:
		return gm_device_compact(OP, world->rig.device);
	case PACK:
		return pack(world->rig.core);
	default:
		return 0;
	}
}

static void sync_file(struct world *world, unsigned int file)
{
	ASSERT_EQ(0, gm_alloc_sync(OP, world->allocs[file], NULL));
	world->model->files[file].state = SETTLED;
}

static ssize_t take_step(struct world *world, struct step step)
{
	struct known *known = &world->model->files[step.file];
	struct gm_alloc_stat stat;
	ssize_t result;

	if (!world->allocs[step.file])
		create(world, step.file);
	if (step.action == FREE) {
		destroy(world, step.file);
		return 0;
	}
	sync_file(world, step.file);
	if (step.action == COPY)
		sync_file(world, (unsigned int)step.a);
	known->before = known->after;
	atomic_signal_fence(memory_order_seq_cst);
	known->state = CALLED;
	foresee(world->model, step, &known->after);
	result = call(world, step);
	if (result < 0)
		known->after = known->before;
	gm_alloc_stat(world->allocs[step.file], &stat);
	known->generation = stat.generation;
	known->state = step.action == WRITE || step.action == COPY ? UNSYNCED : SETTLED;
	return result;
}

/* With no file left, the keeper holds nothing and the driver has everything back. */
static void empty(struct world *world)
{
	for (unsigned int i = 0; i < FILES; i++)
		if (world->allocs[i])
			destroy(world, i);
	ASSERT_EQ(0, gm_device_compact(OP, world->rig.device));
	ASSERT_EQ(0, rig_stats(&world->rig).device_bytes + rig_stats(&world->rig).staging_bytes);
	if (!world->config.swap_warm)
		ASSERT_SOON(!rig_stats(&world->rig).host_bytes && !world->keeper.count);
}

/* Check what the last life left, and then play the script until the next point. */
static void scripted_life(void *context)
{
	struct world *world = context;
	const struct step *step = world->script;

	restore(world);
	empty(world);
	for (; step->action; step++)
		ASSERT_LE(0, take_step(world, *step));
	world->arm(world->rig.emu, world->nth);
	while ((++step)->action)
		ASSERT_LE(0, take_step(world, *step));
}

static void last_life(void *context)
{
	struct world *world = context;

	restore(world);
	empty(world);
	ASSERT_NULL(gm_core_free(world->rig.core));
	ASSERT_EQ(0, world->keeper.count);
}

static void world_init(struct world *world, struct rig_config config)
{
	const char *seed = getenv("GPUMEM_TEST_SEED");

	world->model = mmap(NULL, sizeof(*world->model), PROT_READ | PROT_WRITE,
			    MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	ASSERT_NE(MAP_FAILED, world->model);
	world->model->seed = seed ? strtoull(seed, NULL, 0) : 1;
	keeper_init(&world->keeper, MIB);
	world->config = config;
	world->config.limit = LIMIT;
	world->config.granule = GRANULE;
	world->config.keeper = &world->keeper;
	world->rig.emu = gm_emu_control_open(th_format("%s/control", th_scratch()));
	ASSERT_NE(NULL, world->rig.emu);
}

static void world_end(struct world *world)
{
	gm_emu_heal(world->rig.emu);
	EXPECT_FALSE(keeper_run(&world->keeper, last_life, world));
	EXPECT_EQ(0, world->rig.emu->violations);
	keeper_end(&world->keeper);
}

FIXTURE(every_point)
{
	struct world world;
};

FIXTURE_VARIANT(every_point)
{
	struct step script[24];
	struct rig_config config;
	bool loses_writes;
};

/* clang-format off */
/* A deleted file leaves its bytes in the memory that the next one gets. */
#define STALE(size) { WRITE, 9, size, 0 }, { SYNC, 9, 0, 0 }, { FREE, 9, 0, 0 }
#define HAS(file, size) { WRITE, file, size, 0 }
#define DO(action, file) { action, file, 0, 0 }
#define STAGED(file, size) HAS(file, size), DO(EVICT, file)
#define THEN DO(END, 0)
#define SCRIPT(name, loses, ...) \
	FIXTURE_VARIANT_ADD(every_point, name){ { __VA_ARGS__ }, { .swap = LIMIT }, loses }

SCRIPT(create, true, HAS(1, 500), STALE(5000), THEN, HAS(0, 4000), DO(SYNC, 0));
SCRIPT(write, true, HAS(0, 3000), STALE(GRANULE), THEN, { WRITE, 0, GRANULE, 9000 }, DO(SYNC, 0));
SCRIPT(overwrite_clean, true, STAGED(0, GRANULE), DO(PREFETCH, 0), THEN, { WRITE, 0, 900, 50 }, DO(SYNC, 0));
SCRIPT(write_swapped, false, STAGED(0, 3000), { RESIZE, 0, 100, 0 }, THEN, { WRITE, 0, 50, 150 });
SCRIPT(truncate, false, HAS(0, 3 * GRANULE), DO(SYNC, 0), THEN, { RESIZE, 0, 700, 0 }, { RESIZE, 0, 2000, 0 });
SCRIPT(copy, false, HAS(1, GRANULE), STALE(GRANULE), THEN, { COPY, 0, 1, 0 });
SCRIPT(swap_out, false, HAS(0, 3 * GRANULE), DO(SYNC, 0), THEN, DO(EVICT, 0));
SCRIPT(swap_in, false, STAGED(0, 3 * GRANULE), THEN, DO(PIN, 0));
SCRIPT(attach, false, HAS(0, 3000), DO(SYNC, 0), STALE(GRANULE), THEN, DO(ATTACH, 0), DO(ATTACH, 0));
SCRIPT(compact, false, HAS(0, 30000), HAS(1, 30000), HAS(2, 30000), HAS(3, 30000), DO(FREE, 0),
       DO(FREE, 2), DO(SYNC, 1), DO(SYNC, 3), THEN, DO(COMPACT, 1));
SCRIPT(free, false, STAGED(0, 2 * GRANULE), DO(PREFETCH, 0), HAS(1, 10), DO(SYNC, 1), THEN, DO(FREE, 0),
       DO(COMPACT, 1));
SCRIPT(pack_in_place, false, STAGED(0, 9000), STAGED(1, 20000), STAGED(2, 3000), STAGED(3, 60000),
       DO(FREE, 0), DO(FREE, 2), THEN, DO(PACK, 1));
SCRIPT(pack_elsewhere, false, STAGED(0, 60000), STAGED(1, 60000), STAGED(2, 60000), STAGED(3, 60000),
       STAGED(4, 60000), DO(FREE, 0), DO(FREE, 1), DO(FREE, 3), THEN, DO(PACK, 2));
/* clang-format on */

FIXTURE_SETUP(every_point)
{
	world_init(&self->world, variant->config);
	self->world.script = variant->script;
}

FIXTURE_TEARDOWN(every_point)
{
	world_end(&self->world);
}

static uint64_t crash_everywhere(struct world *world,
				 void (*arm)(struct gm_emu_control *, uint64_t))
{
	world->arm = arm;
	for (world->nth = 1; keeper_run(&world->keeper, scripted_life, world); world->nth++)
		gm_emu_heal(world->rig.emu);
	gm_emu_heal(world->rig.emu);
	return world->nth - 1;
}

TEST_F(every_point, loses_nothing)
{
	uint64_t writes = crash_everywhere(&self->world, th_crash_at_write);
	uint64_t calls = crash_everywhere(&self->world, th_crash_at_call);

	TH_LOG("killed at %ju points of the journal and %ju calls", (uintmax_t)writes,
	       (uintmax_t)calls);
	EXPECT_LE(2, writes);
	EXPECT_EQ(variant->loses_writes, self->world.model->lost_writes > 0);
}

static uint64_t pick(struct model *model, uint64_t below)
{
	return th_random(&model->seed) % below;
}

static struct step random_step(struct world *world)
{
	static const enum action more[] = { WRITE, WRITE, WRITE, WRITE, EVICT, EVICT };
	static const uint64_t scales[] = { 3000, GRANULE, FILE_MOST / 2, FILE_MOST / 2 };
	struct model *model = world->model;
	uint64_t choice = WRITE + pick(model, ACTIONS - WRITE + 6), scale = scales[pick(model, 4)];
	struct step step = { choice < ACTIONS ? (enum action)choice : more[choice - ACTIONS],
			     (unsigned int)pick(model, FILES), 1 + pick(model, scale),
			     pick(model, scale) };

	if (step.action == COPY) {
		step.a %= FILES;
		/* A copy goes an extent at a time, so only a short one is all or nothing. */
		if (step.a == step.file || !world->allocs[step.a] ||
		    model->files[step.a].after.size > 2 * GRANULE)
			step.action = SYNC;
	}
	return step;
}

/* Some lives end while they restore, before they have checked anything. */
static void random_life(void *context)
{
	struct world *world = context;
	struct model *model = world->model;

	if (!pick(model, 4))
		world->arm(world->rig.emu,
			   1 + pick(model, world->arm == th_crash_at_write ? 6 : 60));
	restore(world);
	world->arm(world->rig.emu, 1 + pick(model, 300));
	for (;; model->steps++) {
		ssize_t result = take_step(world, random_step(world));

		ASSERT_TRUE(result >= 0 || result == -ENOSPC || result == -EBUSY)
		TH_LOG("%zd", result);
	}
}

FIXTURE(at_random)
{
	struct world world;
};

FIXTURE_VARIANT(at_random)
{
	struct rig_config config;
};

FIXTURE_VARIANT_ADD(at_random, ample_swap){ { .swap = 4 * LIMIT } };
FIXTURE_VARIANT_ADD(at_random, scarce_swap){ { .swap = LIMIT / 4 } };
FIXTURE_VARIANT_ADD(at_random, swap_dir){ { .swap = LIMIT, .swap_dir = true } };
FIXTURE_VARIANT_ADD(at_random, warm){ { .swap = LIMIT, .swap_warm = LIMIT / 2 } };

FIXTURE_SETUP(at_random)
{
	world_init(&self->world, variant->config);
}

FIXTURE_TEARDOWN(at_random)
{
	world_end(&self->world);
}

TEST_F_TIMEOUT(at_random, loses_nothing, 120)
{
	const char *lives = getenv("GPUMEM_TEST_CRASHES");
	struct world *world = &self->world;

	for (unsigned long life = 0; life < (lives ? strtoul(lives, NULL, 0) : 60); life++) {
		world->arm = life % 2 ? th_crash_at_call : th_crash_at_write;
		ASSERT_TRUE(keeper_run(&world->keeper, random_life, world));
		gm_emu_heal(world->rig.emu);
	}
	EXPECT_LT(100, world->model->steps);
}

TEST_HARNESS_MAIN
