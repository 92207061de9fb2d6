/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A test harness in the manner of the kernel's selftests.
 *
 *	FIXTURE(pool) { struct pool *pool; };
 *	FIXTURE_VARIANT(pool) { bool strict; };			(variants are optional)
 *	FIXTURE_VARIANT_ADD(pool, fast) { .strict = false };
 *	FIXTURE_SETUP(pool) { self->pool = pool_new(variant->strict); }
 *	FIXTURE_TEARDOWN(pool) { pool_free(self->pool); }
 *	TEST_F(pool, starts_empty) { EXPECT_EQ(0, pool_used(self->pool)); }
 *	TEST_HARNESS_MAIN
 *
 * Each case runs in a process group of its own. A supervisor enforces its timeout, kills what it
 * left running, unmounts what it left mounted and prints TAP. Checks work anywhere below a case:
 * in helpers, in threads and in forked children.
 */
#ifndef GM_TESTS_HARNESS_H
#define GM_TESTS_HARNESS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Seconds that a case may take unless it says otherwise, before th_time_scale() is applied. */
#define TH_TIMEOUT 30

#define TH_PRINTF(n) __attribute__((format(printf, n, (n) + 1)))

/** th_scratch() - the case's private directory. It is unmounted and removed after the case. */
const char *th_scratch(void);

/** th_register_mount() - have @path, outside th_scratch(), unmounted however the case ends. */
void th_register_mount(const char *path);

/** th_build_dir() - the top of the build tree, or of the selftest bundle, which mirrors it. */
const char *th_build_dir(void);

/** th_format() - format a string, such as a path, that lasts until the case ends. */
TH_PRINTF(1) char *th_format(const char *format, ...);

/** th_on_gpu() - whether GPUMEM_TEST_DRIVER=cuda asks for the real driver. */
bool th_on_gpu(void);

/** th_time_scale() - what to multiply a deadline by: 1, or more under a sanitizer. */
unsigned int th_time_scale(void);

/** th_random() - the next number of the sequence that began with the seed in @state. */
uint64_t th_random(uint64_t *state);

/** th_skip() - tear down and end the case as skipped. A reason for want of one says "no GPU". */
TH_PRINTF(1) _Noreturn void th_skip(const char *format, ...);

/** th_abort() - tear down and end the case as failed. */
_Noreturn void th_abort(void);

#define TH_LOG(...) th_log(__FILE__, __LINE__, __VA_ARGS__)

/* Mark the case as skipped, then run @statement: SKIP(return, "no GPU"). */
#define SKIP(statement, ...)                  \
	do {                                  \
		th_mark_skipped(__VA_ARGS__); \
		statement;                    \
	} while (0)

/*
 * The expected value comes first. Integers of either sign, floats and pointers compare by value.
 * A failed ASSERT ends the case; a failed EXPECT lets it go on. A statement or block in place of
 * the semicolon runs only on failure: ASSERT_EQ(0, err) TH_LOG("at step %d", step);
 */
#define ASSERT_EQ(expected, seen) TH_ASSERT(TH_COMPARE(expected, ==, seen, #expected, #seen))
#define ASSERT_NE(expected, seen) TH_ASSERT(TH_COMPARE(expected, !=, seen, #expected, #seen))
#define ASSERT_LT(expected, seen) TH_ASSERT(TH_COMPARE(expected, <, seen, #expected, #seen))
#define ASSERT_LE(expected, seen) TH_ASSERT(TH_COMPARE(expected, <=, seen, #expected, #seen))
#define ASSERT_GT(expected, seen) TH_ASSERT(TH_COMPARE(expected, >, seen, #expected, #seen))
#define ASSERT_GE(expected, seen) TH_ASSERT(TH_COMPARE(expected, >=, seen, #expected, #seen))
#define ASSERT_NULL(seen) TH_ASSERT(TH_COMPARE(NULL, ==, seen, "NULL", #seen))
#define ASSERT_TRUE(seen) TH_ASSERT(TH_HOLDS(seen, #seen))
#define ASSERT_FALSE(seen) TH_ASSERT(TH_HOLDS(!(seen), "!(" #seen ")"))
#define ASSERT_STREQ(expected, seen) TH_ASSERT(TH_STRINGS(TH_SAME, expected, seen))
#define ASSERT_STRNE(expected, seen) TH_ASSERT(TH_STRINGS(TH_DIFFERENT, expected, seen))
#define ASSERT_SUBSTR(part, seen) TH_ASSERT(TH_STRINGS(TH_WITHIN, part, seen))
#define ASSERT_MEMEQ(expected, seen, size) TH_ASSERT(TH_BYTES(expected, seen, size))

#define EXPECT_EQ(expected, seen) TH_EXPECT(TH_COMPARE(expected, ==, seen, #expected, #seen))
#define EXPECT_NE(expected, seen) TH_EXPECT(TH_COMPARE(expected, !=, seen, #expected, #seen))
#define EXPECT_LT(expected, seen) TH_EXPECT(TH_COMPARE(expected, <, seen, #expected, #seen))
#define EXPECT_LE(expected, seen) TH_EXPECT(TH_COMPARE(expected, <=, seen, #expected, #seen))
#define EXPECT_GT(expected, seen) TH_EXPECT(TH_COMPARE(expected, >, seen, #expected, #seen))
#define EXPECT_GE(expected, seen) TH_EXPECT(TH_COMPARE(expected, >=, seen, #expected, #seen))
#define EXPECT_NULL(seen) TH_EXPECT(TH_COMPARE(NULL, ==, seen, "NULL", #seen))
#define EXPECT_TRUE(seen) TH_EXPECT(TH_HOLDS(seen, #seen))
#define EXPECT_FALSE(seen) TH_EXPECT(TH_HOLDS(!(seen), "!(" #seen ")"))
#define EXPECT_STREQ(expected, seen) TH_EXPECT(TH_STRINGS(TH_SAME, expected, seen))
#define EXPECT_STRNE(expected, seen) TH_EXPECT(TH_STRINGS(TH_DIFFERENT, expected, seen))
#define EXPECT_SUBSTR(part, seen) TH_EXPECT(TH_STRINGS(TH_WITHIN, part, seen))
#define EXPECT_MEMEQ(expected, seen, size) TH_EXPECT(TH_BYTES(expected, seen, size))

#define TEST(name) TEST_TIMEOUT(name, TH_TIMEOUT)
#define TEST_TIMEOUT(name, seconds)                           \
	static void test_##name(void);                        \
	TH_ADD(case, name, NULL, #name, test_##name, seconds) \
	static void test_##name(void)

/* @self starts zeroed. Teardown runs only if setup ran to its end. */
#define FIXTURE_DATA(fixture) struct th_data_##fixture
#define FIXTURE_VARIANT(fixture) struct th_variant_##fixture
#define FIXTURE(fixture)                                        \
	FIXTURE_DATA(fixture);                                  \
	FIXTURE_VARIANT(fixture);                               \
	static void fixture##_setup(TH_PARAMETERS(fixture));    \
	static void fixture##_teardown(TH_PARAMETERS(fixture)); \
	TH_THUNK(fixture##_setup)                               \
	TH_THUNK(fixture##_teardown)                            \
	FIXTURE_DATA(fixture)
#define FIXTURE_SETUP(fixture)                                                                     \
	static struct th_fixture th_fixture_##fixture = { #fixture, sizeof(FIXTURE_DATA(fixture)), \
							  th_call_##fixture##_setup,               \
							  th_call_##fixture##_teardown, NULL };    \
	static void fixture##_setup(TH_PARAMETERS(fixture))
#define FIXTURE_TEARDOWN(fixture) static void fixture##_teardown(TH_PARAMETERS(fixture))
#define FIXTURE_VARIANT_ADD(fixture, name)                                 \
	static struct th_fixture th_fixture_##fixture;                     \
	static const FIXTURE_VARIANT(fixture) th_value_##fixture##_##name; \
	TH_ADD(variant, fixture##_##name, &th_fixture_##fixture, #name,    \
	       &th_value_##fixture##_##name)                               \
	static const FIXTURE_VARIANT(fixture) th_value_##fixture##_##name =

#define TEST_F(fixture, name) TEST_F_TIMEOUT(fixture, name, TH_TIMEOUT)
#define TEST_F_TIMEOUT(fixture, name, seconds)                       \
	static void test_##fixture##_##name(TH_PARAMETERS(fixture)); \
	TH_THUNK(test_##fixture##_##name)                            \
	TH_ADD(case, fixture##_##name, &th_fixture_##fixture, #name, \
	       th_call_test_##fixture##_##name, seconds)             \
	static void test_##fixture##_##name(TH_PARAMETERS(fixture))

#define TEST_HARNESS_MAIN                   \
	int main(int argc, char **argv)     \
	{                                   \
		return th_main(argc, argv); \
	}

/* The rest is what the macros expand to. */

struct th_variant {
	struct th_fixture *fixture;
	const char *name;
	const void *value;
	struct th_variant *next;
};

struct th_fixture {
	const char *name;
	size_t size;
	void (*setup)(void);
	void (*teardown)(void);
	struct th_variant *variants;
};

struct th_case {
	struct th_fixture *fixture;
	const char *name;
	void (*body)(void);
	unsigned int seconds;
	struct th_case *next;
};

enum th_relation {
	TH_SAME,
	TH_DIFFERENT,
	TH_WITHIN
};

extern void *th_self;
extern const void *th_variant;

void th_add_case(struct th_case *test);
void th_add_variant(struct th_variant *variant);
int th_main(int argc, char **argv);
TH_PRINTF(1) void th_mark_skipped(const char *format, ...);
TH_PRINTF(3) void th_log(const char *file, int line, const char *format, ...);
TH_PRINTF(3) void th_fail(const char *file, int line, const char *format, ...);
bool th_check_strings(const char *file, int line, enum th_relation relation, const char *expected,
		      const char *seen);
bool th_check_bytes(const char *file, int line, const void *expected, const void *seen,
		    size_t size);

#define TH_PARAMETERS(fixture)                                \
	FIXTURE_DATA(fixture) * self __attribute__((unused)), \
		const FIXTURE_VARIANT(fixture) * variant __attribute__((unused))

#define TH_THUNK(function)                     \
	static void th_call_##function(void)   \
	{                                      \
		function(th_self, th_variant); \
	}

#define TH_ADD(kind, id, ...)                                               \
	__attribute__((constructor)) static void th_new_##kind##_##id(void) \
	{                                                                   \
		static struct th_##kind item = { __VA_ARGS__, NULL };       \
		th_add_##kind(&item);                                       \
	}

#define TH_ASSERT(check) for (; !(check); th_abort())
#define TH_EXPECT(check) for (bool th_failed = !(check); th_failed; th_failed = false)

/* A long double holds every 64-bit integer, signed or not, exactly. */
#define TH_IS_POINTER(x) (__builtin_classify_type(x) == __builtin_classify_type((void *)0))
#define TH_NUMBER(x) ((long double)__builtin_choose_expr(TH_IS_POINTER(x), (uintptr_t)(x), (x)))

#define TH_COMPARE(left, op, right, left_text, right_text)                                 \
	({                                                                                 \
		long double th_left = TH_NUMBER(left);                                     \
		long double th_right = TH_NUMBER(right);                                   \
		bool th_ok = th_left op th_right;                                          \
		if (!th_ok)                                                                \
			th_fail(__FILE__, __LINE__, "expected %s (%.20Lg) %s %s (%.20Lg)", \
				left_text, th_left, #op, right_text, th_right);            \
		th_ok;                                                                     \
	})
#define TH_HOLDS(condition, text) \
	((condition) ? true : (th_fail(__FILE__, __LINE__, "expected %s", text), false))
#define TH_STRINGS(...) th_check_strings(__FILE__, __LINE__, __VA_ARGS__)
#define TH_BYTES(...) th_check_bytes(__FILE__, __LINE__, __VA_ARGS__)

#endif
