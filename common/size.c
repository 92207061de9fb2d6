// SPDX-License-Identifier: Apache-2.0
#include "common/size.h"

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define MAX_SCALE 1000000000000000000u /* digits past the 18th decimal place are dropped */
#define MAX_MILLISECONDS (366ull * 24 * 3600 * 1000)

static const char units[] = "KMGTPE";

/* integer + fraction / scale, kept apart so that no digit is lost to floating point */
struct decimal {
	uint64_t integer, fraction, scale;
};

static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

static int read_digits(const char **text, uint64_t *value)
{
	for (*value = 0; is_digit(**text); ++*text)
		if (__builtin_mul_overflow(*value, 10, value) ||
		    __builtin_add_overflow(*value, **text - '0', value))
			return -ERANGE;
	return 0;
}

static int read_decimal(const char **text, struct decimal *number)
{
	int err;

	*number = (struct decimal){ .scale = 1 };
	if (!is_digit(**text) && **text != '.')
		return -EINVAL;
	err = read_digits(text, &number->integer);
	if (err || **text != '.')
		return err;
	if (!is_digit(*++*text))
		return -EINVAL;
	for (; is_digit(**text); ++*text) {
		if (number->scale == MAX_SCALE)
			continue;
		number->fraction = number->fraction * 10 + (uint64_t)(**text - '0');
		number->scale *= 10;
	}
	return 0;
}

static unsigned __int128 multiply(const struct decimal *number, uint64_t factor)
{
	return (unsigned __int128)number->integer * factor +
	       (unsigned __int128)number->fraction * factor / number->scale;
}

/* Return: the bytes in the unit that @text names, or 0. */
static uint64_t unit_size(const char *text)
{
	if (!*text || !strcasecmp(text, "B"))
		return 1;
	if (text[1] && strcasecmp(text + 1, "B") != 0 && strcasecmp(text + 1, "i") != 0 &&
	    strcasecmp(text + 1, "iB") != 0)
		return 0;
	for (unsigned int i = 0; units[i]; i++)
		if (!strncasecmp(text, &units[i], 1))
			return 1024ull << (10 * i);
	return 0;
}

int gm_size_parse(const char *text, uint64_t whole, uint64_t *bytes)
{
	struct decimal number;
	uint64_t unit;
	int err = read_decimal(&text, &number);

	if (err)
		return err;
	if (text[0] == ' ' && text[1])
		text++;

	if (whole && !strcmp(text, "%")) {
		if (number.integer > 100 || (number.integer == 100 && number.fraction))
			return -ERANGE;
		*bytes = (uint64_t)(multiply(&number, whole) / 100);
		return 0;
	}

	unit = unit_size(text);
	if (!unit || (unit == 1 && number.fraction))
		return -EINVAL;
	if (multiply(&number, unit) > INT64_MAX)
		return -ERANGE;
	*bytes = (uint64_t)multiply(&number, unit);
	return 0;
}

int gm_seconds_parse(const char *text, uint64_t *milliseconds)
{
	struct decimal number;
	int err = read_decimal(&text, &number);

	if (err)
		return err;
	if (*text && strcmp(text, "s") != 0)
		return -EINVAL;
	if (multiply(&number, 1000) > MAX_MILLISECONDS)
		return -ERANGE;
	*milliseconds = (uint64_t)multiply(&number, 1000);
	return 0;
}

int gm_count_parse(const char *text, uint64_t *count)
{
	if (!*text || text[strspn(text, "0123456789")])
		return -EINVAL;
	return read_digits(&text, count);
}

int gm_value_to_text(char *text, size_t text_size, const char *value, size_t size)
{
	if (size && !value[size - 1])
		size--;
	if (size && value[size - 1] == '\n')
		size--;
	if (size >= text_size || memchr(value, '\0', size))
		return -EINVAL;
	while (size && strchr(" \t\r\n", value[size - 1]))
		size--;
	memcpy(text, value, size);
	text[size] = '\0';
	return 0;
}

struct gm_size_text gm_size_format(uint64_t bytes)
{
	struct gm_size_text out;
	double value = (double)bytes / 1024;
	const char *unit = units;

	if (bytes < 1024) {
		snprintf(out.text, sizeof(out.text), "%u B", (unsigned int)bytes);
		return out;
	}
	for (; value >= 1023.95; unit++)
		value /= 1024;
	snprintf(out.text, sizeof(out.text), "%.*f %ciB", value != (unsigned int)value, value,
		 *unit);
	return out;
}
