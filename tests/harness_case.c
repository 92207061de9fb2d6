// SPDX-License-Identifier: Apache-2.0
/* The half of the harness that runs inside a case. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/harness_case.h"

#define SANITIZER_TIME_SCALE 5

struct kept_string {
	struct kept_string *next;
	char *text;
};

void *th_self;
const void *th_variant;

static struct th_report *report;
static pid_t case_pid;
static void (*pending_teardown)(void);
static struct kept_string *_Atomic kept_strings; /* reachable, so that they are not leaks */

static _Noreturn void end_case(void)
{
	void (*teardown)(void) = pending_teardown;

	/* The fixture belongs to the case's first thread, which may still be using it. */
	if (gettid() != case_pid) {
		if (getpid() == case_pid)
			report->finished = true;
		_exit(report->failed);
	}

	pending_teardown = NULL;
	if (teardown)
		teardown();
	report->finished = true;
	exit(0); /* not _exit(): leak checks and coverage run from here */
}

void th_run_case(const struct th_case *test, const void *variant, struct th_report *shared)
{
	const struct th_fixture *fixture = test->fixture;

	report = shared;
	case_pid = getpid();
	if (fixture) {
		th_variant = variant;
		th_self = calloc(1, fixture->size + 1);
		ASSERT_TRUE(th_self);
		fixture->setup();
		if (*report->skipped)
			end_case();
		pending_teardown = fixture->teardown;
	}
	test->body();
	end_case();
}

void th_abort(void)
{
	report->failed = true;
	end_case();
}

void th_mark_skipped(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(report->skipped, sizeof(report->skipped), format, args);
	va_end(args);
}

void th_skip(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(report->skipped, sizeof(report->skipped), format, args);
	va_end(args);
	end_case();
}

__attribute__((format(printf, 4, 0))) static void
log_line(const char *file, int line, bool with_errno, const char *format, va_list args)
{
	int err = errno;

	flockfile(stderr);
	fprintf(stderr, "# %s:%d: ", basename(file), line);
	errno = err;
	vfprintf(stderr, format, args);
	if (with_errno && err)
		fprintf(stderr, " [last errno: %s]", strerror(err));
	fputc('\n', stderr);
	funlockfile(stderr);
	errno = err;
}

void th_log(const char *file, int line, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	log_line(file, line, false, format, args);
	va_end(args);
}

void th_fail(const char *file, int line, const char *format, ...)
{
	va_list args;

	report->failed = true;
	va_start(args, format);
	log_line(file, line, true, format, args);
	va_end(args);
}

bool th_check_strings(const char *file, int line, enum th_relation relation, const char *expected,
		      const char *seen)
{
	static const char *const words[] = {
		[TH_SAME] = "==", [TH_DIFFERENT] = "!=", [TH_WITHIN] = "within"
	};
	bool same = expected && seen ? !strcmp(expected, seen) : expected == seen;
	bool ok = relation == TH_SAME ? same : !same;

	if (relation == TH_WITHIN)
		ok = expected && seen && strstr(seen, expected);
	if (!ok)
		th_fail(file, line, "expected \"%s\" %s \"%s\"", expected ?: "(null)",
			words[relation], seen ?: "(null)");
	return ok;
}

bool th_check_bytes(const char *file, int line, const void *expected, const void *seen, size_t size)
{
	const unsigned char *want = expected, *got = seen;
	size_t at = 0;

	if (!size || !memcmp(want, got, size))
		return true;
	while (at < size - 1 && want[at] == got[at])
		at++;
	th_fail(file, line, "byte %zu of %zu: expected 0x%02x, saw 0x%02x", at, size, want[at],
		got[at]);
	return false;
}

char *th_format(const char *format, ...)
{
	struct kept_string *kept = malloc(sizeof(*kept));
	va_list args;
	int length;

	ASSERT_TRUE(kept);
	va_start(args, format);
	length = vasprintf(&kept->text, format, args);
	va_end(args);
	ASSERT_LE(0, length);
	kept->next = atomic_exchange(&kept_strings, kept);
	return kept->text;
}

const char *th_scratch(void)
{
	return report->scratch;
}

void th_register_mount(const char *path)
{
	unsigned int slot = report->nr_mounts++;

	ASSERT_GT(TH_MAX_MOUNTS, slot);
	snprintf(report->mounts[slot], sizeof(report->mounts[slot]), "%s", path);
}

const char *th_build_dir(void)
{
	static char dir[PATH_MAX];
	const char *given = getenv("GPUMEM_TEST_BUILDDIR");
	char *slash;

	if (given)
		return given;
	if (*dir)
		return dir;

	/* Run by hand: the program is somewhere below the top of its build tree. */
	ASSERT_TRUE(realpath("/proc/self/exe", dir));
	while ((slash = strrchr(dir, '/'))) {
		*slash = '\0';
		if (!access(th_format("%s/config.status", dir), F_OK))
			return dir;
	}
	TH_LOG("cannot find the build tree: set GPUMEM_TEST_BUILDDIR");
	th_abort();
}

bool th_on_gpu(void)
{
	return !strcmp(getenv("GPUMEM_TEST_DRIVER") ?: "", "cuda");
}

unsigned int th_time_scale(void)
{
	unsigned long given = strtoul(getenv("GPUMEM_TEST_TIME_SCALE") ?: "", NULL, 10);

	if (given)
		return given;
	return *SANITIZER ? SANITIZER_TIME_SCALE : 1;
}

/* SplitMix64 */
uint64_t th_random(uint64_t *state)
{
	uint64_t z = *state += 0x9e3779b97f4a7c15;

	z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
	z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
	return z ^ (z >> 31);
}
