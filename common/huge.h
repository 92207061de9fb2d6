/* SPDX-License-Identifier: Apache-2.0 */
/* Mappings that lie in huge pages. */
#ifndef GM_COMMON_HUGE_H
#define GM_COMMON_HUGE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

#define GM_HUGE_PAGE ((size_t)2 << 20)

/** gm_map_aligned() - mmap() for reading and writing, at the boundary of a huge page. */
static inline void *gm_map_aligned(size_t size, int flags, int fd)
{
	size_t whole = roundup(size, (size_t)getpagesize()), head;
	char *area =
		mmap(NULL, whole + GM_HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	void *base;

	if (area == MAP_FAILED)
		return area;
	head = -(uintptr_t)area % GM_HUGE_PAGE;
	if (head)
		munmap(area, head);
	munmap(area + head + whole, GM_HUGE_PAGE - head);
	base = mmap(area + head, size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0);
	if (base == MAP_FAILED)
		munmap(area + head, whole);
	return base;
}

/**
 * gm_make_huge() - put an aligned mapping of a memfd into huge pages, as far as the kernel can. By
 * default it gives shared memory none, but it collapses any that has one page present.
 */
static inline void gm_make_huge(char *base, size_t size)
{
	for (size_t at = 0; at + GM_HUGE_PAGE <= size; at += GM_HUGE_PAGE)
		if (madvise(base + at, 1, MADV_POPULATE_READ) ||
		    madvise(base + at, GM_HUGE_PAGE, MADV_COLLAPSE))
			return;
}

#endif
