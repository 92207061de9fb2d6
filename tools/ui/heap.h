/* SPDX-License-Identifier: Apache-2.0 */
/* Allocation helpers that exit when memory runs out. */
#ifndef GM_TOOLS_UI_HEAP_H
#define GM_TOOLS_UI_HEAP_H

#include <stdarg.h>
#include <stddef.h>

/** gm_need() - Return: @pointer. If that is NULL, exit for want of memory. */
void *gm_need(void *pointer) __attribute__((returns_nonnull));

/** gm_format() - as asprintf(). The caller frees the result. */
char *gm_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
char *gm_vformat(const char *format, va_list args)
	__attribute__((format(printf, 1, 0), returns_nonnull));

/** gm_grow() - Return: @array, of @count members of @size bytes, with room for one more. */
void *gm_grow(void *array, size_t count, size_t size) __attribute__((returns_nonnull));

#endif
