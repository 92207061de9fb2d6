/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Reading the daemon's JSON Lines in place. A line is one object whose values are scalars, or
 * arrays of numbers.
 *
 * This is not Jansson because gpumem ls of 100,000 files should take under a second. It takes 0.7 s
 * of CPU time with this parser, and 1.5 s with json_loads() for each line (medians of five runs).
 */
#ifndef GM_TOOLS_CMD_RECORD_H
#define GM_TOOLS_CMD_RECORD_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/**
 * gm_record_next() - take the next member of the object that *@cursor is in, or at the start of.
 * @key: receives its name
 * @value: receives a string's bytes, what lies between an array's brackets, or a scalar's text
 *
 * A "path_hex" comes as a second "path", with the exact bytes.
 *
 * Return: false at the end of the object, or if it is malformed.
 */
bool gm_record_next(char **cursor, const char **key, char **value);

/** gm_record_number() - a value as a count; true is 1. */
uint64_t gm_record_number(const char *value);

/** GM_RECORD_NUMBER() - if @key is the name of @member, store @value there. */
#define GM_RECORD_NUMBER(object, member, key, value)           \
	((void)(*(key) == *#member && !strcmp(key, #member) && \
		((object)->member = gm_record_number(value), true)))

#endif
