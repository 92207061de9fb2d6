/* SPDX-License-Identifier: Apache-2.0 */
/* A client of the core's leases that does only what a test tells it to. */
#ifndef GM_TESTS_CORE_LESSEE_H
#define GM_TESTS_CORE_LESSEE_H

#include "core/lease.h"
#include "tests/core/rig.h"

/** struct loan - one lease. @recalls: how many it has had; @uses and @ended are what it reports. */
struct loan {
	struct gm_lease *lease;
	struct file *file;
	atomic_uint recalls, uses, ended;
	bool writable;
};

static inline void loan_recall(void *cookie, uint64_t serial, uint32_t patience_ms)
{
	(void)serial, (void)patience_ms;
	((struct loan *)cookie)->recalls++;
}

static inline void loan_usage(void *cookie, struct gm_usage *usage)
{
	struct loan *loan = cookie;

	*usage = (struct gm_usage){ loan->uses, loan->ended, UINT64_MAX };
}

static const struct gm_lessee_ops loan_ops = { .recall = loan_recall, .usage = loan_usage };

static inline void loan_open(struct loan *loan, struct gm_lessee *lessee, struct file *file,
			     bool writable)
{
	struct gm_lease_terms terms = { .cookie = loan, .writable = writable };

	*loan = (struct loan){ .file = file, .writable = writable };
	ASSERT_EQ(0, gm_lease_new(OP, lessee, file->alloc, &terms, &loan->lease));
}

static inline struct gm_lease_stat loan_stat(const struct loan *loan)
{
	struct gm_lease_stat stat;

	gm_lease_stat(loan->lease, &stat);
	return stat;
}

static inline int loan_acquire(struct gm_op *op, struct loan *loan)
{
	return gm_lease_acquire(op,
				&(struct gm_lease_request){ .leases = &loan->lease, .count = 1 });
}

static inline void loan_release(struct loan *loan)
{
	loan->uses = 0;
	ASSERT_EQ(0, gm_lease_release(loan->lease, (uint32_t)loan_stat(loan).serial, NULL));
}

#endif
