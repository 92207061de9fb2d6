/* SPDX-License-Identifier: Apache-2.0 */
/* FNV-1a. The attach socket's name comes from it, so it must stay as it is. */
#ifndef GM_COMMON_FNV_H
#define GM_COMMON_FNV_H

#include <stdint.h>

/** gm_fnv_append() - the hash of a text whose hash is @sum, followed by @text. */
static inline uint64_t gm_fnv_append(uint64_t sum, const char *text)
{
	while (*text)
		sum = (sum ^ (unsigned char)*text++) * 0x100000001b3;
	return sum;
}

static inline uint64_t gm_fnv(const char *text)
{
	return gm_fnv_append(0xcbf29ce484222325, text);
}

#endif
