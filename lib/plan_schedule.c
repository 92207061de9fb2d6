// SPDX-License-Identifier: Apache-2.0
/* Building a schedule, from which a plan derives its buffers. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "plan/util.h"
#include "lib/plan.h"

#define VALUE_FLAGS (GPUMEM_PLAN_PARAMETER | GPUMEM_PLAN_OUTPUT | GPUMEM_PLAN_EXCLUDED)

struct gpumem_plan_schedule *gpumem_plan_schedule_new(void)
{
	struct gpumem_plan_schedule *schedule = calloc(1, sizeof(*schedule));

	if (schedule && gpumem_plan_schedule_add_body(schedule, "the program") < 0) {
		gpumem_plan_schedule_free(schedule);
		return NULL;
	}
	return schedule;
}

static void destroy_body(struct gm_plan_body *body)
{
	for (uint32_t i = 0; i < body->operation_count; i++) {
		free(body->operations[i].name);
		free(body->operations[i].operands);
	}
	free(body->operations);
	free(body->name);
}

void gpumem_plan_schedule_free(struct gpumem_plan_schedule *schedule)
{
	if (!schedule)
		return;
	for (uint32_t i = 0; i < schedule->core.body_count; i++)
		destroy_body(&schedule->core.bodies[i]);
	for (uint32_t i = 0; i < schedule->core.value_count; i++)
		free(schedule->core.values[i].name);
	free(schedule->core.bodies);
	free(schedule->core.values);
	free(schedule);
}

/* Makes room at the end of one of @schedule's arrays, and copies @name if there is one. */
static int prepare_part(struct gpumem_plan_schedule *schedule, void *array, uint32_t count,
			size_t size, char **name)
{
	if (schedule->parts == 2 * GM_PLAN_MAX_STEPS)
		return -E2BIG;
	if (gm_plan_grow(array, count, size))
		return -ENOMEM;
	if (name) {
		*name = strdup(*name);
		if (!*name)
			return -ENOMEM;
	}
	schedule->parts++;
	return 0;
}

/* Appends @part, and yields its index or a negative errno. */
#define APPEND(schedule, array, count, part, name)                          \
	(prepare_part(schedule, &(array), count, sizeof(*(array)), name) ?: \
		 ((array)[count] = (part), (int)(count)++))

int gpumem_plan_schedule_add_value(struct gpumem_plan_schedule *schedule, const char *name,
				   uint64_t size, uint64_t alignment, unsigned int flags)
{
	struct gm_plan_schedule *core = &schedule->core;
	struct gm_plan_value value = {
		.name = (char *)name,
		.size = size,
		.alignment = alignment,
		.alias_of = GM_PLAN_NO_INDEX,
		.parameter = flags & GPUMEM_PLAN_PARAMETER,
		.output = flags & GPUMEM_PLAN_OUTPUT,
		.excluded = flags & GPUMEM_PLAN_EXCLUDED,
	};

	if (!alignment || (flags & ~VALUE_FLAGS))
		return -EINVAL;
	return APPEND(schedule, core->values, core->value_count, value, &value.name);
}

int gpumem_plan_schedule_set_alias(struct gpumem_plan_schedule *schedule, int value, int target)
{
	struct gm_plan_schedule *core = &schedule->core;

	if (!below(value, core->value_count) || !below(target, core->value_count) ||
	    core->values[value].parameter)
		return -EINVAL;
	core->values[value].alias_of = target;
	return 0;
}

int gpumem_plan_schedule_add_body(struct gpumem_plan_schedule *schedule, const char *name)
{
	struct gm_plan_schedule *core = &schedule->core;
	struct gm_plan_body body = { .name = (char *)name };

	return APPEND(schedule, core->bodies, core->body_count, body, &body.name);
}

int gpumem_plan_schedule_add_operation(struct gpumem_plan_schedule *schedule, int body,
				       const char *name)
{
	struct gm_plan_operation operation = { .name = (char *)name };
	struct gm_plan_body *list;
	int ret;

	if (!below(body, schedule->core.body_count))
		return -EINVAL;
	list = &schedule->core.bodies[body];
	ret = APPEND(schedule, list->operations, list->operation_count, operation, &operation.name);
	return ret < 0 ? ret : 0;
}

int gpumem_plan_schedule_add_operand(struct gpumem_plan_schedule *schedule, int body,
				     enum gpumem_plan_role role, int operand)
{
	struct gm_plan_schedule *core = &schedule->core;
	struct gm_plan_operand new = { (enum gm_plan_role)role, operand };
	struct gm_plan_operation *last;
	int ret;

	if (!below(body, core->body_count) || !core->bodies[body].operation_count ||
	    !below(role, GPUMEM_PLAN_REPEATS + 1) ||
	    !below(operand, role > GPUMEM_PLAN_DEFINES ? core->body_count : core->value_count))
		return -EINVAL;
	last = &core->bodies[body].operations[core->bodies[body].operation_count - 1];
	ret = APPEND(schedule, last->operands, last->operand_count, new, NULL);
	return ret < 0 ? ret : 0;
}
