/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What libgpumem does for the library that `gpumem run` preloads, and for nothing else. This header
 * is not installed, and the two libraries must be of the same release.
 */
#ifndef GM_INCLUDE_PROGRAM_H
#define GM_INCLUDE_PROGRAM_H

#include <stdbool.h>

#include "include/gpumem.h"

/** gpumem_private_control() - an ioctl on @mount's control descriptor, about @device. */
int gpumem_private_control(struct gpumem *mount, unsigned int device, unsigned long request,
			   void *argument);

/** gpumem_private_attach() - gpumem_attach_handle() for a temporary, which is known by its path. */
int gpumem_private_attach(struct gpumem *mount, uint64_t handle, unsigned int flags,
			  struct gpumem_buffer **buffer);

/**
 * gpumem_private_place() - move a swappable buffer that was never used to addresses that the caller
 * has reserved. No GPU has access to it there, until gpumem_private_access().
 */
int gpumem_private_place(struct gpumem_buffer *buffer, uint64_t address);

/** gpumem_private_access() - give the GPU @ordinal these CUmemAccess_flags in later mappings. */
int gpumem_private_access(struct gpumem_buffer *buffer, int ordinal, unsigned int flags);

/** gpumem_private_drop() - gpumem_detach() with no wait. @placed: its addresses stay reserved. */
void gpumem_private_drop(struct gpumem_buffer *buffer, bool placed);

/** gpumem_private_export() - Return: the descriptor of a firm buffer's only extent, or -E2BIG. */
int gpumem_private_export(struct gpumem_buffer *buffer);

/** gpumem_private_disown() - make @use the whole process's, so that no thread is inside it. */
void gpumem_private_disown(int use);

/**
 * gpumem_private_await_recall() - wait until a buffer of @mount that is in use has been recalled
 *
 * Return: the recall's patience in milliseconds, or 0 at the timeout.
 */
int gpumem_private_await_recall(struct gpumem *mount, int timeout_ms);

/** gpumem_private_recall() - act as if the daemon had recalled @buffer, if it is a mapped lease. */
void gpumem_private_recall(struct gpumem_buffer *buffer, int patience_ms);

/**
 * gpumem_private_cancel_if() - from now on a signal cancels this thread's requests for room only
 * while *@wanted is set, so that they keep their place in the queue. NULL lets every signal cancel.
 */
void gpumem_private_cancel_if(const _Atomic bool *wanted);

#endif
