// SPDX-License-Identifier: Apache-2.0
#include "tools/ui/heap.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>

void *gm_need(void *pointer)
{
	if (!pointer)
		errx(EXIT_FAILURE, "out of memory");
	return pointer;
}

char *gm_vformat(const char *format, va_list args)
{
	char *text;

	return gm_need(vasprintf(&text, format, args) < 0 ? NULL : text);
}

char *gm_format(const char *format, ...)
{
	va_list args;
	char *text;

	va_start(args, format);
	text = gm_vformat(format, args);
	va_end(args);
	return text;
}

/* The capacity is implied: it doubles at each power of two. */
void *gm_grow(void *array, size_t count, size_t size)
{
	return gm_need(count & (count - 1) ? array : reallocarray(array, 2 * count ?: 1, size));
}
