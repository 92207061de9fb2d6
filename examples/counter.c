// SPDX-License-Identifier: Apache-2.0
/*
 * A counter in GPU memory that outlives the program.
 *
 *	cc counter.c $(pkg-config --cflags --libs gpumem) -o counter
 *	./counter /gpumem/dev0/count		prints 1, then 2, ...
 *	od -An -tu8 /gpumem/dev0/count
 */
#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#include <gpumem.h>

static void check(int result)
{
	if (result < 0)
		errx(1, "%s", gpumem_error());
}

int main(int argc, char **argv)
{
	struct gpumem_buffer *buffer;
	struct gpumem *mount;
	uint64_t count;
	int result;

	if (argc != 2)
		errx(2, "usage: counter FILE");
	check(gpumem_open(argv[1], &mount));

	result = gpumem_attach(mount, argv[1], GPUMEM_WRITE, &buffer);
	if (result == -ENOENT)
		result = gpumem_create(mount, argv[1], sizeof(count), 0, 0644, &buffer);
	check(result);

	/* A CUDA program would hand gpumem_buffer_pointer(buffer) to a kernel here. */
	check(gpumem_read(buffer, 0, &count, sizeof(count)));
	count++;
	check(gpumem_write(buffer, 0, &count, sizeof(count)));
	printf("%" PRIu64 "\n", count);

	check(gpumem_detach(buffer));
	gpumem_close(mount);
	return 0;
}
