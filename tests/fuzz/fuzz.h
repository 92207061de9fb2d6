/* SPDX-License-Identifier: Apache-2.0 */
/* What the fuzz targets share. Each is linked with libFuzzer, or with replay.c. */
#ifndef GM_TESTS_FUZZ_FUZZ_H
#define GM_TESTS_FUZZ_FUZZ_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))

static inline _Noreturn void fuzz_fail(const char *file, int line, const char *condition)
{
	/* Standard error has the product's own complaints, which libFuzzer throws away. */
	dprintf(STDOUT_FILENO, "%s:%d: expected %s\n", file, line, condition);
	abort();
}

/** fuzz_string() - a copy of @data that ends in NUL, for the caller to free. */
static inline char *fuzz_string(const void *data, size_t size)
{
	char *text = malloc(size + 1);

	REQUIRE(text);
	memcpy(text, data, size);
	text[size] = '\0';
	return text;
}

/** struct fuzz_input - what is left of an input that is read in pieces. */
struct fuzz_input {
	const uint8_t *data;
	size_t size;
};

/** fuzz_take() - the next @size bytes, padded with zeros. Return: how many were there. */
static inline size_t fuzz_take(struct fuzz_input *input, void *out, size_t size)
{
	size_t got = size < input->size ? size : input->size;

	memset(mempcpy(out, input->data, got), 0, size - got);
	input->data += got;
	input->size -= got;
	return got;
}

static inline uint8_t fuzz_byte(struct fuzz_input *input)
{
	uint8_t byte;

	fuzz_take(input, &byte, 1);
	return byte;
}

#endif
