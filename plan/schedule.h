/* SPDX-License-Identifier: Apache-2.0 */
/* Lifetimes from a program: operations in order, each reading and defining named values. */
#ifndef GM_PLAN_SCHEDULE_H
#define GM_PLAN_SCHEDULE_H

#include "plan/plan.h"

#define GM_PLAN_NO_INDEX UINT32_MAX
#define GM_PLAN_MAX_DEPTH 100 /* of bodies within bodies */
#define GM_PLAN_MAX_STEPS 16000000 /* operations and their operands, with bodies expanded */

struct gm_plan_value {
	char *name;
	uint64_t size, alignment;
	uint32_t alias_of; /* the value whose storage it names, or GM_PLAN_NO_INDEX */
	bool parameter; /* exists from start to end, with no operation to define it */
	bool output; /* lasts to the end */
	bool excluded; /* gets no space in the plan */
};

enum gm_plan_role {
	GM_PLAN_READS,
	GM_PLAN_MAY_REUSE, /* reads it, and may write a result over it */
	GM_PLAN_DEFINES,
	GM_PLAN_RUNS_ONCE, /* a call, or one arm of a branch */
	GM_PLAN_REPEATS,
};

struct gm_plan_operand {
	enum gm_plan_role role;
	uint32_t index; /* of a value, or of a body for the roles that run one */
};

struct gm_plan_operation {
	char *name;
	struct gm_plan_operand *operands;
	uint32_t operand_count;
};

struct gm_plan_body {
	char *name;
	struct gm_plan_operation *operations;
	uint32_t operation_count;
};

/* Body 0 is the program. */
struct gm_plan_schedule {
	struct gm_plan_value *values;
	struct gm_plan_body *bodies;
	uint32_t value_count, body_count;
};

/* One definition of a value. A body that runs in two places defines its values twice. */
struct gm_plan_instance {
	uint32_t value;
	uint32_t shares; /* the instance that it is an alias of or reuses, or GM_PLAN_NO_INDEX */
	uint32_t buffer; /* where it is in the problem, or GM_PLAN_NO_INDEX if excluded */
	int64_t lower, upper; /* one that is reused ends where its successor begins */
};

/**
 * gm_plan_schedule_derive() - work out lifetimes, and add a buffer for each group that shares
 * @schedule: the program
 * @problem: receives the buffers
 * @instances: receives an array in order of definition, which the caller frees
 * @error: receives the cause of a failure
 *
 * Return: the number of instances, or -EINVAL, -ELOOP, -E2BIG, -EOVERFLOW or -ENOMEM.
 */
int gm_plan_schedule_derive(const struct gm_plan_schedule *schedule,
			    struct gm_plan_problem *problem, struct gm_plan_instance **instances,
			    struct gm_plan_error *error);

#endif
