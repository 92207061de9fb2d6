/* SPDX-License-Identifier: Apache-2.0 */
/* What gpumem/_native.py calls besides libgpumem. */
#ifndef GM_PYTHON_DLPACK_H
#define GM_PYTHON_DLPACK_H

#include <stdbool.h>
#include <stdint.h>

#include "include/gpumem.h"

/** struct gm_py_view - a row-major tensor, which the caller has checked to lie in its buffer. */
struct gm_py_view {
	uint64_t address;
	uint8_t code, bits; /* DLPack's */
	uint8_t ndim;
	bool versioned; /* whether the consumer knows DLPack 1 */
	int64_t shape[];
};

/** gm_py_mapping_new() - take over @buffer. Return: one reference, or NULL with it detached. */
struct gm_py_mapping *gm_py_mapping_new(struct gpumem_buffer *buffer);

/** gm_py_mapping_find() - a new reference to the mapping that has @address, or NULL. */
struct gm_py_mapping *gm_py_mapping_find(uint64_t address, struct gpumem_buffer **buffer);

/** gm_py_mapping_put() - drop a reference. The last one detaches the buffer. */
void gm_py_mapping_put(struct gm_py_mapping *mapping);

/**
 * gm_py_capsule_new() - make a DLPack capsule that holds a reference. Call it with the GIL.
 *
 * Return: a new Python object, or NULL with an exception set.
 */
void *gm_py_capsule_new(struct gm_py_mapping *mapping, const struct gm_py_view *view);

#endif
