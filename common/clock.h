/* SPDX-License-Identifier: Apache-2.0 */
/* Clocks, read as a single number. */
#ifndef GM_COMMON_CLOCK_H
#define GM_COMMON_CLOCK_H

#include <stdint.h>
#include <time.h>

#define GM_NS_PER_MS UINT64_C(1000000)
#define GM_NS_PER_SECOND UINT64_C(1000000000)

static inline uint64_t gm_clock_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return (uint64_t)now.tv_sec * GM_NS_PER_SECOND + (uint64_t)now.tv_nsec;
}

/** gm_now_ns() - the monotonic clock, in nanoseconds. */
static inline uint64_t gm_now_ns(void)
{
	return gm_clock_ns(CLOCK_MONOTONIC);
}

/** gm_now() - the monotonic clock, in seconds. */
static inline double gm_now(void)
{
	return (double)gm_now_ns() / GM_NS_PER_SECOND;
}

/** gm_timespec() - a time in nanoseconds, for a timed wait. */
static inline struct timespec gm_timespec(uint64_t ns)
{
	return (struct timespec){ (time_t)(ns / GM_NS_PER_SECOND), (long)(ns % GM_NS_PER_SECOND) };
}

#endif
