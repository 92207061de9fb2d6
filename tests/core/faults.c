// SPDX-License-Identifier: Apache-2.0
/*
 * For each operation and each N, fail its Nth driver call, copy or host allocation. It must then
 * succeed or give an errno; all data must be intact and the audit clean; and a retry must succeed.
 */
#include <sys/param.h>

#include "tests/core/rig.h"

#define GRANULE (64 * KIB)
#define LIMIT (32 * GRANULE)
#define FILES 16

/* The linker sends the product's host allocations here. */
static _Atomic long countdown;
static _Atomic uint64_t host_failures;

static bool host_fails(void)
{
	if (countdown <= 0 || --countdown)
		return false;
	host_failures++;
	errno = ENOMEM;
	return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses) */
#define WRAP(name, failure, parameters, arguments)                       \
	void *__real_##name parameters;                                  \
	void *__wrap_##name parameters;                                  \
	void *__wrap_##name parameters                                   \
	{                                                                \
		return host_fails() ? failure : __real_##name arguments; \
	}
WRAP(malloc, NULL, (size_t size), (size))
WRAP(calloc, NULL, (size_t count, size_t size), (count, size))
WRAP(realloc, NULL, (void *old, size_t size), (old, size))
WRAP(mmap, MAP_FAILED, (void *at, size_t size, int prot, int flags, int fd, off_t offset),
     (at, size, prot, flags, fd, offset))
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */

enum fault {
	CALL_FAILS,
	CALL_OUT_OF_MEMORY,
	COPY_FAILS,
	HOST_FAILS,
};

FIXTURE(sweep)
{
	struct rig rig;
	struct file *files[FILES];
};

FIXTURE_VARIANT(sweep)
{
	enum fault fault;
};

FIXTURE_VARIANT_ADD(sweep, call){ CALL_FAILS };
FIXTURE_VARIANT_ADD(sweep, out_of_memory){ CALL_OUT_OF_MEMORY };
FIXTURE_VARIANT_ADD(sweep, copy){ COPY_FAILS };
FIXTURE_VARIANT_ADD(sweep, host){ HOST_FAILS };

FIXTURE_SETUP(sweep)
{
	rig_start(&self->rig,
		  (struct rig_config){
			  .limit = LIMIT, .swap = 4 * LIMIT, .granule = GRANULE, .devices = 2 });
}

FIXTURE_TEARDOWN(sweep)
{
	rig_stop(&self->rig);
}

static void arm(struct rig *rig, enum fault fault, long nth)
{
	if (fault == HOST_FAILS)
		countdown = nth;
	else
		gm_emu_fail(rig->emu, fault == COPY_FAILS ? GM_EMU_COPY : GM_EMU_ANY, (uint64_t)nth,
			    fault == CALL_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY :
							  CUDA_ERROR_INVALID_VALUE);
}

static void check_all(FIXTURE_DATA(sweep) * self)
{
	for (int i = 0; i < FILES; i++) {
		if (!self->files[i])
			continue;
		ASSERT_INTACT(self->files[i]);
		gm_cursor_init(&self->files[i]->cursor, self->files[i]->alloc);
	}
	ASSERT_AUDIT(&self->rig);
}

/* Leave no spare memory, so that every round makes the same calls. */
static void settle(FIXTURE_DATA(sweep) * self)
{
	for (unsigned int i = 0; i < 2; i++)
		ASSERT_EQ(0, gm_device_compact(OP, gm_core_device(self->rig.core, i)));
}

typedef int (*action)(FIXTURE_DATA(sweep) * self);

static void run_sweep(FIXTURE_DATA(sweep) * self, enum fault fault, action prepare, action operate)
{
	struct rig *rig = &self->rig;
	int errors = 0;
	bool hit = true;

	for (long nth = 1; hit; nth++) {
		uint64_t before = rig->emu->injected + host_failures;
		int err;

		ASSERT_EQ(0, prepare(self));
		arm(rig, fault, nth);
		err = operate(self);
		countdown = 0;
		gm_emu_heal(rig->emu);
		hit = rig->emu->injected + host_failures > before;

		errors += !!err;
		ASSERT_TRUE(!err || (hit && (err == -EIO || err == -ENOMEM || err == -ENOSPC)))
		TH_LOG("fault %ld gave %d", nth, err);
		check_all(self);
		ASSERT_EQ(0, operate(self)) TH_LOG("after fault %ld", nth);
		check_all(self);
		for (int i = 0; i < FILES; i++) {
			file_free(self->files[i]);
			self->files[i] = NULL;
		}
		settle(self);
		ASSERT_EQ(0, rig_stats(rig).device_bytes + rig_stats(rig).staging_bytes);
	}
	EXPECT_LT(0, errors);
}

static int sync_file(struct file *file, int64_t result)
{
	return result < 0 ? (int)result : gm_alloc_sync(OP, file->alloc, &file->cursor);
}

static int add_file(FIXTURE_DATA(sweep) * self, int at, unsigned int device, uint64_t size)
{
	self->files[at] = file_new(gm_core_device(self->rig.core, device), size);
	return sync_file(self->files[at], 0);
}

static int one_empty(FIXTURE_DATA(sweep) * self)
{
	return add_file(self, 0, 0, 0);
}

static int create(FIXTURE_DATA(sweep) * self)
{
	struct gm_alloc *alloc;
	int err = gm_alloc_new(self->rig.device, NULL, 0, &alloc);

	if (err)
		return err;
	gm_alloc_put(alloc);
	return sync_file(self->files[0], file_fill(self->files[0], 1000));
}

TEST_F(sweep, create)
{
	run_sweep(self, variant->fault, one_empty, create);
}

static int small_and_neighbour(FIXTURE_DATA(sweep) * self)
{
	return add_file(self, 0, 0, 1000) ?: add_file(self, 1, 0, 1000);
}

/* A larger block, an extent, more extents, and a gap. */
static int grow(FIXTURE_DATA(sweep) * self)
{
	struct file *file = self->files[0];
	int err = file_fill(file, 5000)		       ?:
			  file_fill(file, GRANULE + 1) ?:
							 file_fill(file, 4 * GRANULE);

	return sync_file(file, err ? err : file_write(file, MAX(file->size, 5 * GRANULE), 10));
}

TEST_F(sweep, grow)
{
	run_sweep(self, variant->fault, small_and_neighbour, grow);
}

static int one_full(FIXTURE_DATA(sweep) * self)
{
	return add_file(self, 0, 0, 0) ?: add_file(self, 1, 0, LIMIT);
}

TEST_F(sweep, grow_under_pressure)
{
	run_sweep(self, variant->fault, one_full, grow);
}

static int small_and_large(FIXTURE_DATA(sweep) * self)
{
	return add_file(self, 0, 0, 1000) ?: add_file(self, 1, 0, 5 * GRANULE);
}

static int swap_out(FIXTURE_DATA(sweep) * self)
{
	return gm_alloc_evict(OP, self->files[0]->alloc) ?:
							   gm_alloc_evict(OP, self->files[1]->alloc);
}

TEST_F(sweep, swap_out)
{
	run_sweep(self, variant->fault, small_and_large, swap_out);
}

static int swapped_behind_full(FIXTURE_DATA(sweep) * self)
{
	return small_and_large(self) ?: swap_out(self) ?: add_file(self, 2, 0, LIMIT);
}

static int swap_in(FIXTURE_DATA(sweep) * self)
{
	return gm_alloc_pin(OP, self->files[1]->alloc) ?: gm_alloc_pin(OP, self->files[0]->alloc);
}

TEST_F(sweep, swap_in)
{
	run_sweep(self, variant->fault, swapped_behind_full, swap_in);
}

static int holes_and_tail(FIXTURE_DATA(sweep) * self)
{
	int err = add_file(self, 0, 0, 2 * GRANULE) ?: file_fill(self->files[0], 2 * GRANULE + 1);

	for (int i = 1; i < FILES && !err; i++)
		err = add_file(self, i, 0, GRANULE / 4);
	for (int i = 1; i < FILES; i += 2) {
		file_free(self->files[i]);
		self->files[i] = NULL;
	}
	return sync_file(self->files[0], err);
}

static int compact(FIXTURE_DATA(sweep) * self)
{
	return gm_device_compact(OP, self->rig.device);
}

TEST_F(sweep, compact)
{
	run_sweep(self, variant->fault, holes_and_tail, compact);
	EXPECT_LT(0, rig_stats(&self->rig).compacted_bytes);
}

static int sources_and_targets(FIXTURE_DATA(sweep) * self)
{
	int err = add_file(self, 0, 0, 3 * GRANULE) ?: add_file(self, 1, 0, GRANULE);

	err = err ?: gm_alloc_evict(OP, self->files[1]->alloc);
	return err ?: add_file(self, 2, 0, 0) ?: add_file(self, 3, 1, 0) ?: add_file(self, 4, 0, 0);
}

static int copy_whole(struct file *target, struct file *source)
{
	ssize_t got = 0;

	while (got >= 0 && target->size < source->size)
		got = file_copy(target, target->size, source, target->size, LIMIT);
	return sync_file(target, got);
}

/* On the device, to a peer, and from staging. */
static int copy(FIXTURE_DATA(sweep) * self)
{
	struct file **files = self->files;

	return copy_whole(files[2], files[0])	      ?:
		       copy_whole(files[3], files[0]) ?:
							copy_whole(files[4], files[1]);
}

TEST_F(sweep, copy)
{
	run_sweep(self, variant->fault, sources_and_targets, copy);
}

static int attach(FIXTURE_DATA(sweep) * self)
{
	int extents = file_attach(self->files[0], 0, true);

	if (extents < 0)
		return extents;
	gm_alloc_detach(self->files[0]->alloc, true);
	return 0;
}

TEST_F(sweep, attach)
{
	run_sweep(self, variant->fault, small_and_neighbour, attach);
}

TEST_HARNESS_MAIN
