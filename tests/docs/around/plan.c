// SPDX-License-Identifier: Apache-2.0
#include <assert.h>
#include <err.h>
#include <gpumem_plan.h>

static const struct {
	int born, died, size;
} t[] = { { 0, 2, 100 }, { 1, 3, 256 }, { 2, 4, 100 } };

int main(void)
{
	int count = 3;

	/* EXAMPLE */
	assert(gpumem_plan_heap_size(plan) == 356 && gpumem_plan_offset(plan, 2) == 256);
}
