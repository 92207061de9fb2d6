// SPDX-License-Identifier: Apache-2.0
#include <errno.h>
#include <string.h>

#include "core/mem/range.h"
#include "tests/harness.h"

#define UNIT ((uint64_t)GM_RANGE_ALIGN)
#define SPANS 3
#define SPAN_UNITS 4096
#define SLOTS 300

FIXTURE(range)
{
	struct gm_ranges *ranges;
	struct gm_span spans[SPANS];
};

FIXTURE_SETUP(range)
{
	self->ranges = gm_ranges_new();
	ASSERT_TRUE(self->ranges);
}

FIXTURE_TEARDOWN(range)
{
	EXPECT_STREQ(NULL, gm_ranges_audit(self->ranges));
	for (struct gm_span *span = self->spans; span < self->spans + SPANS; span++) {
		if (!span->first)
			continue;
		while (span->used)
			gm_range_free(self->ranges,
				      span->first->hole ? span->first->next : span->first);
		EXPECT_EQ(span->size, span->first->size);
		gm_span_remove(self->ranges, span);
	}
	EXPECT_FALSE(gm_range_fits(self->ranges, 1));
	gm_ranges_free(self->ranges);
}

static struct gm_span *add(FIXTURE_DATA(range) * self, int index, uint64_t size)
{
	ASSERT_EQ(0, gm_span_add(self->ranges, &self->spans[index], size));
	return &self->spans[index];
}

static struct gm_range *alloc(FIXTURE_DATA(range) * self, uint64_t size)
{
	struct gm_range *block;

	ASSERT_EQ(0, gm_range_alloc(self->ranges, size, &block));
	return block;
}

TEST_F(range, rounds_up_and_packs_from_the_low_end)
{
	struct gm_span *span = add(self, 0, 8 * UNIT);
	struct gm_range *a = alloc(self, 1), *b = alloc(self, UNIT + 1);

	EXPECT_EQ(0, a->offset);
	EXPECT_EQ(UNIT, b->offset);
	EXPECT_EQ(2 * UNIT, b->size);
	EXPECT_NULL(b->owner);
	EXPECT_EQ(3 * UNIT, span->used);
}

TEST_F(range, refuses_impossible_sizes)
{
	static const uint64_t sizes[] = { 0, 9 * UNIT, INT64_MAX, UINT64_MAX - UNIT, UINT64_MAX };
	struct gm_span *span = add(self, 0, 8 * UNIT);
	struct gm_range *block = alloc(self, UNIT), *none;

	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
		EXPECT_FALSE(gm_range_fits(self->ranges, sizes[i]));
		EXPECT_EQ(-ENOSPC, gm_range_alloc(self->ranges, sizes[i], &none));
		EXPECT_EQ(-ENOSPC, gm_range_alloc_last(self->ranges, span, sizes[i], &none));
		EXPECT_EQ(-ENOSPC, gm_range_resize(self->ranges, block, sizes[i]));
	}
}

TEST_F(range, fills_a_span_of_any_size)
{
	for (int bits = 9; bits <= 63; bits++) {
		uint64_t size = (UINT64_C(1) << bits) - UNIT;
		struct gm_span *span = add(self, 0, size);

		EXPECT_FALSE(gm_range_fits(self->ranges, size + 1));
		gm_range_free(self->ranges, alloc(self, size));
		gm_span_remove(self->ranges, span);
	}
}

TEST_F(range, finds_an_exact_hole_behind_smaller_ones)
{
	struct gm_span *exact = add(self, 0, 4099 * UNIT);

	add(self, 1, 4097 * UNIT);
	add(self, 2, 4098 * UNIT);
	EXPECT_EQ(exact, alloc(self, 4099 * UNIT)->span);
}

TEST_F(range, prefers_the_tighter_hole)
{
	struct gm_span *tight = add(self, 0, 1001 * UNIT);

	add(self, 1, 2000 * UNIT);
	EXPECT_EQ(tight, alloc(self, 1001 * UNIT)->span);
}

TEST_F(range, closed_span_gives_only_its_end)
{
	struct gm_span *span = add(self, 0, 4 * UNIT);
	struct gm_range *a = alloc(self, UNIT), *b = alloc(self, UNIT), *c;

	gm_span_set_closed(self->ranges, span, true);
	gm_range_free(self->ranges, a);
	EXPECT_FALSE(gm_range_fits(self->ranges, 1));
	EXPECT_EQ(-ENOSPC, gm_range_resize(self->ranges, b, 2 * UNIT));
	ASSERT_EQ(0, gm_range_alloc_last(self->ranges, span, 2 * UNIT, &c));
	EXPECT_EQ(2 * UNIT, c->offset);
	EXPECT_EQ(-ENOSPC, gm_range_alloc_last(self->ranges, span, 1, &c));
	gm_span_set_closed(self->ranges, span, false);
	EXPECT_EQ(0, alloc(self, 1)->offset);
}

TEST_F(range, audit_notices_damage)
{
	struct gm_span *span = add(self, 0, 4 * UNIT);
	struct gm_range *block = alloc(self, UNIT);

	span->used++;
	EXPECT_SUBSTR("miscounted", gm_ranges_audit(self->ranges));
	span->used--;
	block->hole = true;
	EXPECT_SUBSTR("touch", gm_ranges_audit(self->ranges));
	block->hole = false;
	span->closed = true;
	EXPECT_SUBSTR("not an open hole", gm_ranges_audit(self->ranges));
	span->closed = false;
}

/* The reference: a byte for each unit, set while a block covers it. */
struct model {
	FIXTURE_DATA(range) * self;
	char taken[SPANS][SPAN_UNITS];
	struct gm_range *blocks[SLOTS];
};

static char *units_of(struct model *model, const struct gm_range *block)
{
	return model->taken[block->span - model->self->spans] + block->offset / UNIT;
}

static void mark(struct model *model, const struct gm_range *block, bool taken)
{
	ASSERT_GE(SPAN_UNITS * UNIT, block->offset + block->size);
	ASSERT_NULL(memchr(units_of(model, block), taken, block->size / UNIT));
	memset(units_of(model, block), taken, block->size / UNIT);
}

static uint64_t longest_open_run(const struct model *model)
{
	uint64_t longest = 0;

	for (int span = 0; span < SPANS; span++) {
		for (uint64_t i = 0, run = 0; i < SPAN_UNITS; i++) {
			run = model->self->spans[span].closed || model->taken[span][i] ? 0 :
											 run + 1;
			longest = run > longest ? run : longest;
		}
	}
	return longest;
}

static void step_alloc(struct model *model, struct gm_range **block, uint64_t units)
{
	bool fits = gm_range_fits(model->self->ranges, units * UNIT);

	ASSERT_EQ(fits ? 0 : -ENOSPC, gm_range_alloc(model->self->ranges, units * UNIT, block));
	if (!fits) {
		ASSERT_GT(units, longest_open_run(model));
		return;
	}
	ASSERT_FALSE((*block)->span->closed);
	ASSERT_EQ(units * UNIT, (*block)->size);
	mark(model, *block, true);
}

static void step_alloc_last(struct model *model, int span, struct gm_range **block, uint64_t units)
{
	bool fits = !memchr(model->taken[span] + SPAN_UNITS - units, true, units);

	ASSERT_EQ(fits ? 0 : -ENOSPC,
		  gm_range_alloc_last(model->self->ranges, &model->self->spans[span], units * UNIT,
				      block));
	if (fits)
		mark(model, *block, true);
}

static void step_resize(struct model *model, struct gm_range *block, uint64_t units)
{
	uint64_t offset = block->offset, old_size = block->size, size = units * UNIT;
	bool fits;

	mark(model, block, false);
	fits = size <= old_size || (!block->span->closed && offset + size <= block->span->size &&
				    !memchr(units_of(model, block), true, units));
	ASSERT_EQ(fits ? 0 : -ENOSPC, gm_range_resize(model->self->ranges, block, size));
	ASSERT_EQ(offset, block->offset);
	ASSERT_EQ(fits ? size : old_size, block->size);
	mark(model, block, true);
}

TEST_F(range, agrees_with_a_bitmap)
{
	struct model model = { .self = self };
	uint64_t seed = 1;

	for (int i = 0; i < SPANS; i++)
		add(self, i, SPAN_UNITS * UNIT);
	for (int step = 0; step < 20000; step++) {
		struct gm_range **block = &model.blocks[th_random(&seed) % SLOTS];
		uint64_t limit = 2u << th_random(&seed) % 10, units = 1 + th_random(&seed) % limit;
		int span = th_random(&seed) % SPANS, dice = th_random(&seed) % 100;

		if (dice < 3) {
			gm_span_set_closed(self->ranges, &self->spans[span], !dice);
		} else if (!*block && dice < 10) {
			step_alloc_last(&model, span, block, units);
		} else if (!*block) {
			step_alloc(&model, block, units);
		} else if (dice < 40) {
			step_resize(&model, *block, units);
		} else {
			mark(&model, *block, false);
			gm_range_free(self->ranges, *block);
			*block = NULL;
		}
		ASSERT_STREQ(NULL, gm_ranges_audit(self->ranges)) TH_LOG("at step %d", step);
	}
}

TEST_HARNESS_MAIN
