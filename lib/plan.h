/* SPDX-License-Identifier: Apache-2.0 */
/* What plan.c and plan_schedule.c share. */
#ifndef GM_LIB_PLAN_H
#define GM_LIB_PLAN_H

#include "plan/schedule.h"
#include "include/gpumem_plan.h"

struct gpumem_plan_schedule {
	struct gm_plan_schedule core;
	uint32_t parts;
};

static inline bool below(int index, uint32_t count)
{
	return index >= 0 && (uint32_t)index < count;
}

#endif
