// SPDX-License-Identifier: Apache-2.0
/*
 * Reading and writing device memory. A page takes host memory only once it is used, but page faults
 * on a memfd are slow. So each 2 MiB has a "heat" that counts its use: one large access, or several
 * small ones, turn it into a huge page. In strict mode the first access does that, and also fills
 * it with garbage.
 */
#include <string.h>
#include <sys/param.h>

#include "cuda/emu/emu.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

#define HOT 16
#define LARGE_ACCESS ((size_t)64 << 10)
#define GARBAGE 0xdb

/*
 * Device memory is not made of C objects, and copies may race on it as DMA does. ThreadSanitizer,
 * where the process has it, is shown only the host's side of a copy.
 */
#pragma GCC visibility push(default)
void AnnotateIgnoreWritesBegin(const char *file, int line) __attribute__((weak));
void AnnotateIgnoreWritesEnd(const char *file, int line) __attribute__((weak));
void tsan_read(void *start, size_t size) __asm__("__tsan_read_range") __attribute__((weak));
void tsan_write(void *start, size_t size) __asm__("__tsan_write_range") __attribute__((weak));
#pragma GCC visibility pop

static void begin_dma(void)
{
	if (tsan_write)
		AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
}

static void end_dma(void)
{
	if (tsan_write)
		AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
}

char *emu_pages_reserve(size_t size, size_t alignment, uint64_t hint)
{
	size_t slack = alignment - emu.page, head;
	char *start;

	if (size > SIZE_MAX - slack)
		return NULL;
	start = mmap(emu_pointer(hint), size + (hint ? 0 : slack), PROT_NONE,
		     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (start == MAP_FAILED)
		return NULL;
	head = -(uintptr_t)start % alignment;
	if (hint && !head)
		return start;
	if (hint) {
		munmap(start, size);
		return emu_pages_reserve(size, alignment, 0);
	}
	if (head)
		munmap(start, head);
	if (head < slack)
		munmap(start + head + size, slack - head);
	return start + head;
}

static atomic_uchar *heat_at(const struct emu_place *place)
{
	return &place->memory->heat[place->offset / EMU_HUGE_PAGE];
}

/* How much of @size bytes lies in the same huge page as the first. */
static size_t first_piece(const struct emu_place *place, size_t size)
{
	return MIN(size, EMU_HUGE_PAGE - place->offset % EMU_HUGE_PAGE);
}

static void make_huge(const struct emu_place *place)
{
	size_t offset = place->offset - place->offset % EMU_HUGE_PAGE;
	size_t size = MIN(EMU_HUGE_PAGE, place->memory->size - offset);
	char *start = place->base + offset;

	begin_dma();
	/* MADV_COLLAPSE needs one page to be present. Fault it in by reading, to keep its data. */
	(void)*(volatile char *)start;
	if (madvise(start, size, MADV_COLLAPSE))
		madvise(start, size, MADV_POPULATE_WRITE);
	if (emu.strict && !place->memory->imported)
		memset(start, GARBAGE, size);
	end_dma();
}

static void warm_piece(const struct emu_place *place, bool large)
{
	atomic_uchar *heat = heat_at(place);

	if (*heat == HOT)
		return;
	pthread_mutex_lock(&place->memory->warming);
	if (*heat < HOT - 1 && !large && !emu.strict) {
		++*heat;
	} else if (*heat < HOT) {
		make_huge(place);
		*heat = HOT;
	}
	pthread_mutex_unlock(&place->memory->warming);
}

void emu_pages_warm(const struct emu_place *place, size_t size)
{
	struct emu_place at = *place;

	for (size_t left = at.memory ? size : 0, piece; left; left -= piece, at.offset += piece) {
		piece = first_piece(&at, left);
		warm_piece(&at, size >= LARGE_ACCESS);
	}
}

void emu_pages_copy(const struct emu_place *to, const struct emu_place *from, size_t size)
{
	char *target = to->base + to->offset, *source = from->base + from->offset;

	emu_pages_warm(to, size);
	emu_pages_warm(from, size);
	if (tsan_write && !to->memory)
		tsan_write(target, size);
	if (tsan_write && !from->memory)
		tsan_read(source, size);
	begin_dma();
	memcpy(target, source, size);
	end_dma();
}

static void set_bytes(char *start, unsigned char value, size_t size)
{
	begin_dma();
	memset(start, value, size);
	end_dma();
}

/* Zero part of a 2 MiB range that is not yet a huge page, without allocating it if possible. */
static bool zero_cold(const struct emu_place *place, size_t size)
{
	char *start = place->base + place->offset;
	size_t head = -(uintptr_t)start % emu.page, body;
	bool cold;

	if (size < (emu.strict ? EMU_HUGE_PAGE : LARGE_ACCESS + head))
		return false;
	body = (size - head) / emu.page * emu.page;
	pthread_mutex_lock(&place->memory->warming);
	cold = *heat_at(place) < HOT && !madvise(start + head, body, MADV_REMOVE);
	if (cold && emu.strict)
		*heat_at(place) = HOT;
	pthread_mutex_unlock(&place->memory->warming);
	if (cold) {
		set_bytes(start, 0, head);
		set_bytes(start + head + body, 0, size - head - body);
	}
	return cold;
}

void emu_pages_fill(const struct emu_place *to, unsigned char value, size_t size)
{
	struct emu_place at = *to;

	for (size_t piece; size; size -= piece, at.offset += piece) {
		piece = first_piece(&at, size);
		if (!value && zero_cold(&at, piece))
			continue;
		emu_pages_warm(&at, piece);
		set_bytes(at.base + at.offset, value, piece);
	}
}
