// SPDX-License-Identifier: Apache-2.0
/*
 * The ways to find a driver function other than linking to it: dlsym(), and cuGetProcAddress(),
 * which is how the CUDA runtime does it. Both wrappers call the real function first, so that a
 * symbol that the driver lacks is still not found.
 *
 * One name can have several ABIs, so cuGetProcAddress() picks the hook by the pointer that the
 * driver gave. A function that has no class gets a spare hook, which fits any signature.
 */
#include <dlfcn.h>
#include <string.h>

#include "cuda/driver.h"
#include "preload/classes.h"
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

/* A sanitizer calls dlsym() while it starts, and cannot yet run instrumented code. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

#define DECLARE(name, ...) extern const char hook_##name[] __asm__(#name);
GM_OURS(DECLARE)
GM_CAPTURING(DECLARE)
GM_FIRMING(DECLARE)
GM_ROOMY(DECLARE)
GM_GATED(DECLARE)
GM_FOREIGN(DECLARE)

/** struct hook - @since: as in classes.h, or 0 if it is only gated. */
static const struct hook {
	const char *name;
	const void *function;
	int since;
} hooks[] = {
#define VERSIONED(name, since) { #name, hook_##name, since },
#define GATED(name) VERSIONED(name, 0)
	GM_OURS(VERSIONED) GM_CAPTURING(VERSIONED) GM_FIRMING(VERSIONED) GM_ROOMY(VERSIONED)
		GM_GATED(GATED){ 0 }
};

/** struct foreign - @real: the function that the program last looked up or called. */
static struct foreign {
	const char *name, *library;
	const void *function;
	void *_Atomic real;
} foreigners[] = {
#define FOREIGN(name, library) { #name, library, hook_##name, NULL },
	GM_FOREIGN(FOREIGN){ 0 }
};

/* One string, since a table would cost each short-lived child its relocations. */
#define WORD(name) #name " "
static const char harmless[] = " " GM_HARMLESS(WORD);

/* A new function with one of these in its name may do more than queue work. */
static const char *const alarming[] = { "CtxCreate", "Capture", "capture",  "Export",
					"Ipc",	     "Bind",	"HandleFor" };

typedef void *(*dlsym_function)(void *library, const char *name);

/*
 * Looked up on first use, because other libraries' constructors may call dlsym() before ours run.
 */
static EARLY dlsym_function next_dlsym(void)
{
	static const char *const versions[] = { "GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5" };
	static dlsym_function _Atomic next;

	for (size_t i = 0; !next && i < sizeof(versions) / sizeof(versions[0]); i++)
		next = (dlsym_function)dlvsym(RTLD_NEXT, "dlsym", versions[i]);
	return next;
}

/* It is no tail call, so RTLD_NEXT is what comes after this library. */
void *gm_real_dlsym(void *library, const char *name)
{
	void *volatile found = next_dlsym()(library, name);

	return found;
}

static void *in_loaded(const char *file, const char *name)
{
	void *library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
	void *found = library ? gm_real_dlsym(library, name) : NULL;

	/* One that has the function stays open, for we keep the pointer. */
	if (library && !found)
		dlclose(library);
	return found;
}

void *gm_lookup_beside(const void *function, const char *name)
{
	Dl_info object;

	return dladdr(function, &object) ? in_loaded(object.dli_fname, name) : NULL;
}

static bool looks_like_drivers(const char *name)
{
	return name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
}

static const struct hook *hook_named(const char *name)
{
	const struct hook *hook = hooks;

	while (hook->name && strcmp(hook->name, name) != 0)
		hook++;
	return hook->name ? hook : NULL;
}

static struct foreign *foreign_named(const char *name)
{
	for (struct foreign *foreign = foreigners; foreign->name; foreign++)
		if (!strcmp(foreign->name, name))
			return foreign;
	return NULL;
}

/* Return: whether @exact is the first @length bytes of @plain, with or without a suffix. */
static bool is_spelling(const char *exact, const char *plain, size_t length)
{
	return !strncmp(exact, plain, length) && strchr("_ ", exact[length]);
}

static bool is_harmless(const char *name, bool any_spelling)
{
	const size_t length = strlen(name);

	for (const char *at = harmless; (at = strstr(at + 1, name));)
		if (at[-1] == ' ' && (at[length] == ' ' || (any_spelling && at[length] == '_')))
			return true;
	return false;
}

bool gm_lookup_is_unclassed(const char *name)
{
	return looks_like_drivers(name) && !hook_named(name) && !is_harmless(name, false);
}

void *gm_lookup_foreign(const char *name, const void *caller)
{
	struct foreign *foreign = foreign_named(name);
	void *real = foreign->real;

	gm_run_read();
	if (!real)
		real = gm_real_dlsym(RTLD_NEXT, name) ?: in_loaded(foreign->library, name);
	if (!real && caller)
		real = gm_lookup_beside(caller, name);
	if (real == foreign->function)
		real = NULL;
	foreign->real = real;
	return real;
}

/* A new version of a function that we stand in for cannot be made safe by the gate alone. */
static bool needs_firm_hold(const char *name)
{
	const size_t length = strcspn(name, "_");

	for (const struct hook *hook = hooks; hook->name && hook->since; hook++)
		if (is_spelling(hook->name, name, length))
			return true;
	for (size_t i = 0; i < sizeof(alarming) / sizeof(*alarming); i++)
		if (strstr(name, alarming[i]))
			return true;
	return false;
}

static void *wrap(void *function, const char *name)
{
	void *spare;

	if (!gm_run.swappable)
		return function;
	spare = gm_generic_wrap(function, name, needs_firm_hold(name));
	if (!spare)
		gm_file_hold_all("the program looks up too many unknown functions");
	return spare ?: function;
}

/* Return: false to leave the lookup to the real dlsym(). */
static bool find_drivers(void *library, const char *name, void **result)
{
	const struct hook *hook = hook_named(name);
	void *found;

	gm_run_read();
	if (!hook && (!gm_run.swappable || is_harmless(name, false)))
		return false;
	found = gm_real_dlsym(library, name);
	/* Our own symbol must not pass for a function that no library has. */
	if (hook && found == hook->function)
		found = in_loaded(GM_DRIVER_NAME, name) ?: gm_real_dlsym(RTLD_NEXT, name);
	if (hook) {
		*result =
			found && (hook->since || gm_run.swappable) ? (void *)hook->function : found;
		return true;
	}
	if (!found || found != in_loaded(GM_DRIVER_NAME, name))
		return false;
	*result = wrap(found, name);
	return true;
}

static __attribute__((noinline)) bool find(void *library, const char *name, void **result)
{
	struct foreign *foreign;
	void *found;

	if (gm_has_memory)
		gm_imports_check();
	/* A caller that passes RTLD_NEXT is another interposer, and must not get our hook back. */
	if (library == RTLD_NEXT)
		return false;
	if (looks_like_drivers(name))
		return find_drivers(library, name, result);
	foreign = foreign_named(name);
	if (!foreign)
		return false;
	found = gm_real_dlsym(library, name);
	if (found == foreign->function)
		found = gm_lookup_foreign(name, NULL) ?: gm_real_dlsym(RTLD_NEXT, name);
	if (found)
		foreign->real = found;
	*result = found ? (void *)foreign->function : NULL;
	return true;
}

/* All the names that find() knows begin with cu, ib, nc or nv. */
static EARLY bool may_be_hooked(const char *name)
{
	return (name[0] == 'c' && name[1] == 'u') || (name[0] == 'i' && name[1] == 'b') ||
	       (name[0] == 'n' && (name[1] == 'c' || name[1] == 'v'));
}

GM_EXPORT EARLY OPTIMIZED void *dlsym(void *restrict library, const char *restrict name)
{
	/* Not on the stack, where it would rule out the tail call. */
	static __thread void *result __attribute__((tls_model("initial-exec")));

	if ((gm_has_memory || may_be_hooked(name)) && find(library, name, &result))
		return result;
	JUMP return next_dlsym()(library, name);
}

static void *ask_driver(const char *symbol, int version, cuuint64_t flags)
{
	void *function = NULL;

	return GM_REAL(cuGetProcAddress, symbol, &function, version, flags) ? NULL : function;
}

/* A driver need not give out the same pointer that it exports. */
static bool stands_for(const struct hook *hook, const void *function, const char *symbol)
{
	const cuuint64_t flags = strstr(hook->name, "_pt") ?
					 CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM :
					 CU_GET_PROC_ADDRESS_LEGACY_STREAM;

	return function == gm_real_dlsym(gm_real()->library, hook->name) ||
	       (hook->since && function == ask_driver(symbol, hook->since, flags));
}

static void *substitute(const char *symbol, void *function, int version, cuuint64_t flags)
{
	const size_t length = strlen(symbol);
	bool hooked = false;

	for (const struct hook *hook = hooks; hook->name; hook++) {
		if (!is_spelling(hook->name, symbol, length) || !(hook->since || gm_run.swappable))
			continue;
		if (stands_for(hook, function, symbol))
			return (void *)hook->function;
		hooked = true;
	}
	if (!hooked && is_harmless(symbol, true) &&
	    (version <= GM_KNOWN_VERSION ||
	     function == ask_driver(symbol, GM_KNOWN_VERSION, flags)))
		return function;
	return wrap(function, symbol);
}

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags)
{
	CUresult code = GM_REAL(cuGetProcAddress, symbol, function, version, flags);

	if (!code && *function)
		*function = substitute(symbol, *function, version, flags);
	return code;
}

CUresult cuGetProcAddress_v2(const char *symbol, void **function, int version, cuuint64_t flags,
			     CUdriverProcAddressQueryResult *status)
{
	CUresult code = GM_REAL(cuGetProcAddress_v2, symbol, function, version, flags, status);

	if (!code && *function)
		*function = substitute(symbol, *function, version, flags);
	return code;
}
