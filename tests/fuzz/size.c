// SPDX-License-Identifier: Apache-2.0
/* Sizes, times and counts, against a second reading by regular expression and strtold(). */
#include <errno.h>
#include <inttypes.h>
#include <regex.h>

#include "common/size.h"
#include "tests/fuzz/fuzz.h"

#define NUMBER "^([0-9]+|[0-9]*\\.[0-9]+)"
#define UNTOUCHED 0x5555555555555555u

static regex_t a_size, a_share, a_time, a_count;

__attribute__((constructor)) static void compile_grammar(void)
{
	const int flags = REG_EXTENDED | REG_NOSUB;

	REQUIRE(!regcomp(&a_size, NUMBER "( ?(B|[KMGTPE]i?B?))?$", flags | REG_ICASE));
	REQUIRE(!regcomp(&a_share, NUMBER " ?%$", flags));
	REQUIRE(!regcomp(&a_time, NUMBER "s?$", flags));
	REQUIRE(!regcomp(&a_count, "^[0-9]+$", flags));
}

static bool is(const regex_t *grammar, const char *text)
{
	return !regexec(grammar, text, 0, NULL, 0);
}

static long double number_in(const char *text)
{
	char *digits = fuzz_string(text, strspn(text, "0123456789."));
	long double number = strtold(digits, NULL);

	free(digits);
	return number;
}

static long double unit_in(const char *text)
{
	static const char letters[] = "KkMmGgTtPpEe";
	const char *letter = strpbrk(text, letters);

	return letter ? (long double)(1024ull << 10 * ((strchr(letters, *letter) - letters) / 2)) :
			1;
}

/* Fractions are dropped, as are digits past the 18th place, and a double may round. */
static void check_value(int err, uint64_t value, long double exact, long double most)
{
	const long double slack = 1e-15L;

	if (err) {
		REQUIRE(err == -ERANGE);
		REQUIRE(exact >= most * (1 - slack));
	} else {
		REQUIRE(value <= most && value <= exact * (1 + slack));
		REQUIRE(value + 1.0L + most * 1e-18L >= exact * (1 - slack));
	}
}

static void check_format(uint64_t bytes)
{
	uint64_t again = 0;
	int err = gm_size_parse(gm_size_format(bytes).text, 0, &again);

	REQUIRE(!err || (err == -ERANGE && bytes >= INT64_MAX - INT64_MAX / 20));
	REQUIRE(err || (again > bytes ? again - bytes : bytes - again) <= bytes / 20);
}

static void check_size(const char *text, uint64_t whole)
{
	uint64_t bytes = UNTOUCHED;
	int err = gm_size_parse(text, whole, &bytes);

	if (whole && is(&a_share, text))
		check_value(err, bytes, number_in(text) * whole / 100, whole);
	else if (!is(&a_size, text))
		REQUIRE(err == -EINVAL || err == -ERANGE);
	else if (err == -EINVAL) /* a fraction of a byte */
		REQUIRE(unit_in(text) == 1 && strchr(text, '.') &&
			strpbrk(strchr(text, '.'), "123456789"));
	else
		check_value(err, bytes, number_in(text) * unit_in(text), INT64_MAX);

	if (err)
		REQUIRE(bytes == UNTOUCHED);
	else
		check_format(bytes);
}

static void check_time(const char *text)
{
	uint64_t milliseconds = 0;
	int err = gm_seconds_parse(text, &milliseconds);

	if (is(&a_time, text))
		check_value(err, milliseconds, number_in(text) * 1000, 366.0L * 24 * 3600 * 1000);
	else
		REQUIRE(err == -EINVAL || err == -ERANGE);
}

static void check_count(const char *text)
{
	uint64_t count = 0, expected;
	int err = gm_count_parse(text, &count);

	if (!is(&a_count, text)) {
		REQUIRE(err == -EINVAL);
		return;
	}
	errno = 0;
	expected = strtoumax(text, NULL, 10);
	REQUIRE(err == -errno);
	REQUIRE(err || count == expected);
}

static void check_value_to_text(const char *value, size_t size)
{
	char text[32];
	const char *rest;

	if (gm_value_to_text(text, sizeof(text), value, size)) {
		REQUIRE(size >= sizeof(text) || memchr(value, '\0', size - 1));
		return;
	}
	REQUIRE(strlen(text) <= size && !memcmp(text, value, strlen(text)));
	rest = value + strlen(text);
	/* Only white space and a final NUL are dropped. */
	for (; rest < value + size; rest++)
		REQUIRE(*rest ? strchr(" \t\r\n", *rest) != NULL : rest == value + size - 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const uint64_t wholes[] = { 0, 1, 80ull << 30, INT64_MAX };
	char *text = fuzz_string(data, size);
	uint64_t any = 0;

	for (size_t i = 0; i < COUNT(wholes); i++)
		check_size(text, wholes[i]);
	check_time(text);
	check_count(text);
	check_value_to_text((const char *)data, size);
	memcpy(&any, data, size < sizeof(any) ? size : sizeof(any));
	check_format(any);
	free(text);
	return 0;
}
