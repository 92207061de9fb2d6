// SPDX-License-Identifier: Apache-2.0
/*
 * The driver and the mount, each found at its first use. Every child of the command has this
 * library loaded, and most never touch a GPU.
 */
#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/thread.h"
#include "cuda/driver.h"
#include "preload/preload.h"
#include "preload/settings.h"

#define EXIT_WAIT_NS GM_NS_PER_SECOND

struct gm_run gm_run;

static struct gm_real real;
static struct gpumem *opened, *started;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static unsigned int working; /* background threads that may be in the driver */
static bool exiting;

static uint64_t setting(const char *name, uint64_t otherwise)
{
	const char *text = getenv(name);

	return text ? strtoull(text, NULL, 10) : otherwise;
}

static void read_settings(void)
{
	gm_run = (struct gm_run){
		.min_size = setting(GM_RUN_MIN_SIZE, GM_RUN_MIN_SIZE_DEFAULT),
		.limit = setting(GM_RUN_LIMIT, 0),
		.group = setting(GM_RUN_GROUP, 0),
		.priority = (int64_t)setting(GM_RUN_PRIORITY, 0),
		.keep = getenv(GM_RUN_KEEP),
		.all = setting(GM_RUN_ALL, 0),
		.swappable = setting(GM_RUN_SWAPPABLE, 0),
		.recall_always = setting(GM_RUN_RECALL_ALWAYS, 0),
	};
}

/*
 * At load time, before the program has threads that might change the environment; or sooner, if
 * another library's constructor calls CUDA.
 */
__attribute__((constructor)) void gm_run_read(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, read_settings);
}

static void find_driver(void)
{
	gm_run_read();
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

static void warn_of_no_mount(void)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;

	gm_warn_once(&said, gpumem_error(), "this process's allocations will not be files");
}

static void open_mount(void)
{
	gm_run_read();
	if (gpumem_open(NULL, &opened)) {
		opened = NULL;
		warn_of_no_mount();
	}
}

struct gpumem *gm_session_open(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_mount);
	return opened;
}

/* CUDA does not work here, and the state may be half changed, so the hooks keep away from it. */
static void in_child(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
	gm_run.forked = true;
	gm_run.swappable = false;
	working = 0;
}

static void start_mount(void)
{
	pthread_atfork(NULL, NULL, in_child);
	if (!gm_session_open())
		return;
	if (gpumem_use_driver(opened, gm_real_dlsym, gm_real()->library))
		warn_of_no_mount();
	else
		started = opened;
}

struct gpumem *gm_session_mount(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (gm_run.forked)
		return NULL;
	pthread_once(&once, start_mount);
	return started;
}

void gm_lock(void)
{
	pthread_mutex_lock(&lock);
}

void gm_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

void gm_wake(void)
{
	pthread_cond_broadcast(&changed);
}

bool gm_sleep(uint64_t until_ns)
{
	const struct timespec until = gm_timespec(until_ns);

	if (until_ns == GM_NEVER)
		return !pthread_cond_wait(&changed, &lock);
	pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &until);
	return gm_now_ns() < until_ns;
}

/* The driver's own exit handlers run after this one, and must not find a thread of ours in it. */
static void at_exit(void)
{
	const uint64_t deadline = gm_now_ns() + EXIT_WAIT_NS;

	gm_lock();
	exiting = true;
	while (working && gm_sleep(deadline))
		;
	gm_unlock();
}

int gm_background_start(void *(*run)(void *unused))
{
	pthread_t thread;
	int err = gm_thread_start(&thread, run, NULL);

	if (err)
		return -ENOMEM;
	pthread_detach(thread);
	atexit(at_exit);
	return 0;
}

void gm_background_begin(void)
{
	while (exiting)
		gm_sleep(GM_NEVER);
	working++;
}

void gm_background_end(void)
{
	if (!--working && exiting)
		gm_wake();
}
