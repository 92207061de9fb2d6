// SPDX-License-Identifier: Apache-2.0
/*
 * Runs a workload with one allocation for each tensor, recording their lifetimes; plans an arena
 * from the record; and runs the workload again inside it.
 *
 *	cc plan_arena.c $(pkg-config --cflags --libs gpumem) -o plan_arena
 *	./plan_arena /gpumem/dev0/arena
 *
 * The workload only copies bytes, in the pattern of training a network, so it needs no kernels.
 */
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <gpumem.h>
#include <gpumem_plan.h>

#define LAYERS 12
#define MAX_TENSORS (4 * LAYERS)
#define KIB ((size_t)1024)
#define ALIGNMENT 256

struct tensor {
	struct gpumem_buffer *buffer;
	uint64_t offset, size;
	int64_t born, died;
};

/* Tensors are numbered in the order that they are made, which is the same in every run. */
struct run {
	struct gpumem *mount;
	unsigned int device;
	struct gpumem_plan *plan;
	struct gpumem_buffer *arena; /* NULL while recording */
	struct tensor tensors[MAX_TENSORS];
	int count;
	int64_t clock;
};

static int check(int ret)
{
	if (ret < 0)
		errx(EXIT_FAILURE, "%s", gpumem_error());
	return ret;
}

static struct tensor *new_tensor(struct run *run, uint64_t size)
{
	struct tensor *tensor = &run->tensors[run->count];

	*tensor = (struct tensor){ .buffer = run->arena, .size = size, .born = run->clock++ };
	if (run->arena)
		tensor->offset = gpumem_plan_offset(run->plan, run->count);
	else
		check(gpumem_alloc(run->mount, run->device, size, 0, &tensor->buffer));
	run->count++;
	return tensor;
}

static void free_tensor(struct run *run, struct tensor *tensor)
{
	tensor->died = run->clock++;
	if (!run->arena)
		check(gpumem_detach(tensor->buffer));
}

/* A new tensor, filled with slices of @a and @b in turn. */
static struct tensor *mix(struct run *run, const struct tensor *a, const struct tensor *b,
			  uint64_t size)
{
	struct tensor *result = new_tensor(run, size);
	const uint64_t slice = 64 * KIB;

	for (uint64_t at = 0; at < size; at += slice) {
		const struct tensor *from = at / slice % 2 ? a : b;
		uint64_t start = (at + size + (uint64_t)run->count) % (from->size - slice);

		check(gpumem_copy(result->buffer, result->offset + at,
				  gpumem_buffer_pointer(from->buffer) + from->offset + start,
				  slice));
	}
	return result;
}

/* Return: a checksum of the result. */
static uint64_t train(struct run *run)
{
	static unsigned char bytes[512 * KIB];
	struct tensor *saved[LAYERS], *gradient;
	uint64_t sum = 0;

	run->count = 0;
	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = (unsigned char)(i * i % 251);
	saved[0] = new_tensor(run, sizeof(bytes));
	check(gpumem_write(saved[0]->buffer, saved[0]->offset, bytes, sizeof(bytes)));
	for (int i = 1; i < LAYERS; i++) {
		struct tensor *scratch = mix(run, saved[i - 1], saved[0], KIB * 768 * (1 + i % 4));

		saved[i] = mix(run, scratch, saved[i - 1], KIB * 256 * (1 + i % 5));
		free_tensor(run, scratch);
	}
	gradient = saved[LAYERS - 1];
	for (int i = LAYERS - 2; i >= 0; i--) {
		struct tensor *next = mix(run, gradient, saved[i], saved[i]->size);

		free_tensor(run, gradient);
		free_tensor(run, saved[i]);
		gradient = next;
	}
	check(gpumem_read(gradient->buffer, gradient->offset, bytes, sizeof(bytes)));
	free_tensor(run, gradient);
	for (size_t i = 0; i < sizeof(bytes); i++)
		sum = sum * 31 + bytes[i];
	return sum;
}

/* Return: the bytes that the recorded run allocated in all. */
static uint64_t make_plan(struct run *run)
{
	struct gpumem_plan *plan = run->plan = gpumem_plan_new();
	uint64_t total = 0;

	if (!plan)
		errx(EXIT_FAILURE, "out of memory");
	for (int i = 0; i < run->count; i++) {
		const struct tensor *tensor = &run->tensors[i];

		if (gpumem_plan_add_buffer(plan, tensor->born, tensor->died, tensor->size) < 0 ||
		    gpumem_plan_align_buffer(plan, i, ALIGNMENT))
			errx(EXIT_FAILURE, "%s", gpumem_plan_error(plan));
		total += tensor->size;
	}
	if (gpumem_plan_solve(plan) < 0)
		errx(EXIT_FAILURE, "%s", gpumem_plan_error(plan));
	return total;
}

int main(int argc, char **argv)
{
	static struct run run;
	uint64_t first, second, total, size;

	if (argc != 2)
		errx(2, "usage: %s /gpumem/dev0/NEW-NAME", argv[0]);
	check(gpumem_open(argv[1], &run.mount));
	run.device = check(gpumem_device_of_path(run.mount, argv[1]));

	first = train(&run);
	total = make_plan(&run);
	printf("recorded: %d allocations, %" PRIu64 " bytes in all, checksum %016" PRIx64 "\n",
	       run.count, total, first);

	size = gpumem_plan_heap_size(run.plan);
	check(gpumem_create(run.mount, argv[1], size, 0, 0600, &run.arena));
	second = train(&run);
	printf("planned:  1 allocation, %" PRIu64 " bytes (%s), checksum %016" PRIx64 "\n", size,
	       gpumem_plan_is_optimal(run.plan) ? "optimal" : "the best found", second);

	check(gpumem_detach(run.arena));
	unlink(argv[1]);
	gpumem_plan_free(run.plan);
	gpumem_close(run.mount);
	return first == second ? EXIT_SUCCESS : EXIT_FAILURE;
}
