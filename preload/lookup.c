// SPDX-License-Identifier: Apache-2.0
/*
 * The ways to find a driver function other than linking to it: dlsym(), and cuGetProcAddress(),
 * which is how the CUDA runtime does it. Both wrappers call the real function first, so that a
 * symbol that the driver lacks is still not found.
 */
#include <dlfcn.h>
#include <string.h>

#include "preload/preload.h"

/*
 * RTLD_NEXT and RTLD_DEFAULT depend on who calls dlsym(), and the real dlsym() finds that out from
 * its return address. Our wrapper must therefore end in a tail call, whatever CFLAGS say.
 */
#ifdef __clang__
#define OPTIMIZED
#define JUMP __attribute__((musttail))
#else
#define OPTIMIZED \
	__attribute__((optimize("O2", "optimize-sibling-calls"), no_profile_instrument_function))
#define JUMP
#endif

static const struct hook {
	const char *name, *plain;
	int since;
	cuuint64_t flags;
	void *function;
} hooks[] = {
#define HOOK(name, plain, since, flags) { #name, #plain, since, flags, (void *)(name) },
	GM_HOOKS(HOOK){ 0 }
#undef HOOK
};

typedef void *(*dlsym_function)(void *library, const char *name);

/*
 * Looked up on first use, because other libraries' constructors may call dlsym() before ours run.
 */
static dlsym_function next_dlsym(void)
{
	static const char *const versions[] = { "GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5" };
	static dlsym_function _Atomic next;

	for (size_t i = 0; !next && i < sizeof(versions) / sizeof(versions[0]); i++)
		next = (dlsym_function)dlvsym(RTLD_NEXT, "dlsym", versions[i]);
	return next;
}

void *gm_real_dlsym(void *library, const char *name)
{
	return next_dlsym()(library, name);
}

static void *hook_named(const char *name)
{
	for (const struct hook *hook = hooks; name[0] == 'c' && hook->name; hook++)
		if (!strcmp(hook->name, name))
			return hook->function;
	return NULL;
}

/* A caller that passes RTLD_NEXT is another interposer, and must not get our wrapper back. */
GM_EXPORT OPTIMIZED void *dlsym(void *restrict library, const char *restrict name)
{
	void *hook = library == RTLD_NEXT ? NULL : hook_named(name);

	if (hook)
		return gm_real_dlsym(library, name) ? hook : NULL;
	JUMP return next_dlsym()(library, name);
}

static CUresult substitute(CUresult err, const char *symbol, void **function, int version,
			   cuuint64_t flags)
{
	for (const struct hook *hook = hooks; !err && *function && hook->name; hook++) {
		if (version >= hook->since && (flags & hook->flags) == hook->flags &&
		    !strcmp(hook->plain, symbol)) {
			*function = hook->function;
			break;
		}
	}
	return err;
}

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags)
{
	CUresult err = GM_REAL(cuGetProcAddress, symbol, function, version, flags);

	return substitute(err, symbol, function, version, flags);
}

CUresult cuGetProcAddress_v2(const char *symbol, void **function, int version, cuuint64_t flags,
			     CUdriverProcAddressQueryResult *status)
{
	CUresult err = GM_REAL(cuGetProcAddress_v2, symbol, function, version, flags, status);

	return substitute(err, symbol, function, version, flags);
}
