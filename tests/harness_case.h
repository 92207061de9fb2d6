/* SPDX-License-Identifier: Apache-2.0 */
/* What a running case and its supervisor share. */
#ifndef GM_TESTS_HARNESS_CASE_H
#define GM_TESTS_HARNESS_CASE_H

#include <limits.h>
#include <stdatomic.h>

#include "tests/harness.h"

#define TH_MAX_MOUNTS 16

/* In shared memory, so that it survives the case and hears from the case's children. */
struct th_report {
	atomic_bool failed;
	atomic_bool finished;
	char skipped[256]; /* the reason, or empty */
	char scratch[PATH_MAX];
	atomic_uint nr_mounts;
	char mounts[TH_MAX_MOUNTS][PATH_MAX];
};

/** th_run_case() - become @test: set up, run, tear down and exit. */
_Noreturn void th_run_case(const struct th_case *test, const void *variant,
			   struct th_report *shared);

#endif
