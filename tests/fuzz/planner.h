/* SPDX-License-Identifier: Apache-2.0 */
/* "gpumem plan" in the fuzzer's process. Link with --wrap=exit, since it exits on bad input. */
#ifndef GM_TESTS_FUZZ_PLANNER_H
#define GM_TESTS_FUZZ_PLANNER_H

#include "tests/fuzz/fuzz.h"

/**
 * planner_check() - plan this input, and require a valid plan or else one line that says why not.
 * @constants: give --constants
 */
void planner_check(const uint8_t *data, size_t size, bool constants);

/** planner_is_json() - whether the command would take this for a schedule, if it is UTF-8. */
bool planner_is_json(const uint8_t *data, size_t size);

#endif
