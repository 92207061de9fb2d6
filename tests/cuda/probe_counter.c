// SPDX-License-Identifier: Apache-2.0
/*
 * Preloaded by probe_libraries.py. It counts the launches, copies and fills that a process queues
 * through the driver's public entry points, found by dlsym() or cuGetProcAddress().
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/abi.h"

_Atomic long probe_calls;

/* All of these calls take integers and pointers, and cuLaunchKernel takes the most. */
#define PARAMETERS \
	long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k

#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) \
	EIGHT(X, n##0)   \
	EIGHT(X, n##1)   \
	EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define EACH_SLOT(X) SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01) SIXTY_FOUR(X, 02) SIXTY_FOUR(X, 03)
#define SLOTS 256

static CUresult (*targets[SLOTS])(PARAMETERS);

#define DEFINE(slot)                             \
	static CUresult count_##slot(PARAMETERS) \
	{                                        \
		probe_calls++;                   \
		return targets[slot](ARGUMENTS); \
	}
EACH_SLOT(DEFINE)

#define ENTRY(slot) count_##slot,
static void *const counters[SLOTS] = { EACH_SLOT(ENTRY) };

static void *counter_for(void *function)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	int slot = 0;

	pthread_mutex_lock(&lock);
	while (targets[slot] && targets[slot] != function)
		if (++slot == SLOTS)
			abort();
	targets[slot] = function;
	pthread_mutex_unlock(&lock);
	return counters[slot];
}

static void *substitute(const char *name, void *function);

static CUresult (*real_lookup)(const char *, void **, int, cuuint64_t, void *);

static CUresult lookup(const char *name, void **function, int version, cuuint64_t flags,
		       void *status)
{
	CUresult code = real_lookup(name, function, version, flags, status);

	if (code || !*function)
		return code;
	/* The runtime asks for this very function first, and need not get the exported symbol. */
	if (!strcmp(name, "cuGetProcAddress") && version >= 12000)
		*function = lookup;
	else
		*function = substitute(name, *function);
	return code;
}

static void *substitute(const char *name, void *function)
{
	static const char *const counted[] = { "cuLaunchKernel", "cuLaunchCooperativeKernel",
					       "cuMemcpy", "cuMemset" };

	if (function && !strcmp(name, "cuGetProcAddress_v2")) {
		real_lookup = function;
		return lookup;
	}
	for (size_t i = 0; function && i < sizeof(counted) / sizeof(*counted); i++)
		if (!strncmp(name, counted[i], strlen(counted[i])))
			return counter_for(function);
	return function;
}

void *dlsym(void *restrict library, const char *restrict name)
{
	void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");

	return substitute(name, real(library, name));
}
