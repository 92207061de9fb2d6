/* SPDX-License-Identifier: Apache-2.0 */
/* Sizes, times and counts as people type and read them. This needs nothing but libc. */
#ifndef GM_COMMON_SIZE_H
#define GM_COMMON_SIZE_H

#include <stddef.h>
#include <stdint.h>

/**
 * gm_size_parse() - read 4096, 512M, 512m, 512MiB, 1.5G, 2GB or 80%. Units are powers of 1024,
 * and a fraction of a byte is dropped.
 * @whole: what 100% stands for, or 0 to refuse percentages
 *
 * Return: 0, -EINVAL, or -ERANGE above 100% or from 8 EiB on.
 */
int gm_size_parse(const char *text, uint64_t whole, uint64_t *bytes);

/** gm_seconds_parse() - read 30, 0.25 or 2s, up to a year. Return: 0, -EINVAL or -ERANGE. */
int gm_seconds_parse(const char *text, uint64_t *milliseconds);

/** gm_count_parse() - read decimal digits and nothing else. Return: 0, -EINVAL or -ERANGE. */
int gm_count_parse(const char *text, uint64_t *count);

/**
 * gm_value_to_text() - make a string of the bytes written to an attribute or a control file, less
 * a final NUL and the white space at their end.
 *
 * Return: 0, or -EINVAL if they do not fit or hold another NUL.
 */
int gm_value_to_text(char *text, size_t text_size, const char *value, size_t size);

struct gm_size_text {
	char text[16];
};

/** gm_size_format() - "512 B", "1.5 GiB". The result lasts to the end of the expression. */
struct gm_size_text gm_size_format(uint64_t bytes);

#endif
