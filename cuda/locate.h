/* SPDX-License-Identifier: Apache-2.0 */
/* Finding the libraries of our own that are loaded by path. This needs nothing but libc. */
#ifndef GM_CUDA_LOCATE_H
#define GM_CUDA_LOCATE_H

#include <stddef.h>

struct gm_library {
	const char *variable; /* of the environment, which overrides the search; or NULL */
	const char *built; /* from the top of a build tree */
	const char *installed; /* from the package's library folder */
};

/** gm_locate() - the copy that belongs with this program; it may not exist. */
void gm_locate(const struct gm_library *library, char *path, size_t size);

#endif
