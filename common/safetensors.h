/* SPDX-License-Identifier: Apache-2.0 */
/* Aligning the tensors of a safetensors file: a 64-bit length, that much JSON, then the data. */
#ifndef GM_COMMON_SAFETENSORS_H
#define GM_COMMON_SAFETENSORS_H

#include <endian.h>
#include <stdint.h>
#include <string.h>

#include "common/align.h"

#define GM_SAFETENSORS_MAX_HEADER 100000000u /* the format's own limit */

/**
 * gm_safetensors_start() - the start offset for a file whose first @size bytes are @data.
 *
 * The 8-byte length is enough, since a program may write it by itself. A file that is mistaken for
 * safetensors wastes less than GM_DATA_ALIGN bytes.
 *
 * Return: the start offset that aligns the tensors, or 0.
 */
static inline uint32_t gm_safetensors_start(const char *data, size_t size)
{
	uint64_t length;

	if (size < sizeof(length) || (size > sizeof(length) && data[sizeof(length)] != '{'))
		return 0;
	memcpy(&length, data, sizeof(length));
	length = le64toh(length);
	if (length < strlen("{}") || length > GM_SAFETENSORS_MAX_HEADER)
		return 0;
	return (uint32_t)(-(sizeof(length) + length) % GM_DATA_ALIGN);
}

#endif
