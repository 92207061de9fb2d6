/* SPDX-License-Identifier: Apache-2.0 */
/* Arithmetic, arrays and sorting for the planner. */
#ifndef GM_PLAN_UTIL_H
#define GM_PLAN_UTIL_H

#include <stddef.h>
#include <stdint.h>

static inline uint64_t min64(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t max64(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

/* Alignments need not be powers of two, but nearly always are, and division is slow. */
static inline uint64_t align_up(uint64_t value, uint64_t alignment)
{
	if (!(alignment & (alignment - 1)))
		return (value + alignment - 1) & ~(alignment - 1);
	return (value + alignment - 1) / alignment * alignment;
}

static inline uint64_t gcd64(uint64_t a, uint64_t b)
{
	while (a) {
		uint64_t rest = b % a;

		b = a;
		a = rest;
	}
	return b;
}

/* SplitMix64's finalizer: a hash, and over a counter a random number generator. */
static inline uint64_t mix64(uint64_t x)
{
	x += 0x9e3779b97f4a7c15;
	x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
	x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
	return x ^ (x >> 31);
}

/* A sort key in the order of the signed @time. */
static inline uint64_t time_key(int64_t time)
{
	return (uint64_t)time ^ (UINT64_C(1) << 63);
}

/* Zeroed memory for @count elements behind @pointer. Never NULL merely because @count is 0. */
#define GM_PLAN_ALLOC(pointer, count) ((pointer) = calloc((size_t)(count) + 1, sizeof(*(pointer))))

/**
 * gm_plan_grow() - make room for one more element
 * @array: the address of a pointer that only this function has allocated, or of NULL
 * @count: how many elements it holds
 * @size: the size of one
 *
 * The capacity is not stored: the array doubles whenever @count is a power of two.
 *
 * Return: 0 or -ENOMEM.
 */
int gm_plan_grow(void *array, size_t count, size_t size);

#define GM_PLAN_GROW(array, count) gm_plan_grow(&(array), count, sizeof(*(array)))

struct gm_plan_keyed {
	uint64_t key;
	uint32_t value;
};

/**
 * gm_plan_sort() - sort by rising key, in linear time, keeping equal keys in order
 * @items: the array
 * @count: its length
 *
 * Return: 0 or -ENOMEM.
 */
int gm_plan_sort(struct gm_plan_keyed *items, size_t count);

#endif
