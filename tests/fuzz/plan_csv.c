// SPDX-License-Identifier: Apache-2.0
/* The planner's lifetimes, in CSV. */
#include "tests/fuzz/planner.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (!planner_is_json(data, size))
		planner_check(data, size, false);
	return 0;
}
