// SPDX-License-Identifier: Apache-2.0
/*
 * The driver and the mount, each found at its first use. Every child of the command has this
 * library loaded, and most never touch a GPU.
 */
#include <ctype.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cuda/driver.h"
#include "preload/preload.h"
#include "preload/settings.h"

static struct gm_real real;
static struct gpumem *mount;

static void find_driver(void)
{
	/* Opening it by soname finds the copy that the program has loaded, from any path. */
	real.library = dlopen(GM_DRIVER_NAME, RTLD_NOW | RTLD_LOCAL);
	if (!real.library)
		return;
#define FIND(name, parameters) real.name = (typeof(real.name))gm_real_dlsym(real.library, #name);
	GM_REAL_FUNCTIONS(FIND)
#undef FIND
}

const struct gm_real *gm_real(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, find_driver);
	return &real;
}

void gm_warn_once(atomic_flag *said, const char *cause, const char *effect)
{
	char text[512];

	if (atomic_flag_test_and_set(said))
		return;
	snprintf(text, sizeof(text), "%s", cause);
	/* The text may contain a path, and so control characters. */
	for (char *c = text; *c; c++)
		if (!isascii(*c) || iscntrl(*c))
			*c = '?';
	fprintf(stderr, "gpumem run: %s; %s\n", text, effect);
}

static void find_mount(void)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;

	if (!gpumem_open(NULL, &mount) &&
	    !gpumem_use_driver(mount, gm_real_dlsym, gm_real()->library) &&
	    !gpumem_pool_use(mount, GPUMEM_ANY_DEVICE, getenv(GM_RUN_KEEP) ? GPUMEM_KEEP : 0)) {
		/* cuMemFreeAsync() must not block: its stream may be waiting for the caller. */
		gpumem_set_free_limit(mount, UINT64_MAX);
		return;
	}
	gm_warn_once(&said, gpumem_error(), "this process's allocations will not be files");
	gpumem_close(mount);
	mount = NULL;
}

struct gpumem *gm_session_mount(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, find_mount);
	return mount;
}

static uint64_t min_size = GM_RUN_MIN_SIZE_DEFAULT;

/* Read at load time, before the program has threads that might change the environment. */
__attribute__((constructor)) static void read_min_size(void)
{
	const char *text = getenv(GM_RUN_MIN_SIZE);

	if (text)
		min_size = strtoull(text, NULL, 10);
}

uint64_t gm_session_min_size(void)
{
	return min_size;
}
