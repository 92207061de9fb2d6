/* SPDX-License-Identifier: Apache-2.0 */
/* What gpumem/_use.py calls besides libgpumem. */
#ifndef GM_PYTHON_USE_H
#define GM_PYTHON_USE_H

#include <stdbool.h>

#include "include/gpumem.h"

/**
 * gm_py_use_type() - make the base class of uses. Call it with the GIL.
 * @header: the size of a plain Python object
 * @open: a dict, which gets a key for each use under way
 * @unsettled: a set. Unless it is empty, every use begins in Python.
 *
 * Return: a new Python type, or NULL with an exception set.
 */
void *gm_py_use_type(size_t header, void *open, void *unsettled);

/** gm_py_use_begin() - gpumem_use_begin() for a @use that is being entered. It needs no GIL. */
int gm_py_use_begin(void *use, struct gpumem_buffer *const *buffers, size_t count,
		    unsigned int flags, int timeout_ms);

#endif
