// SPDX-License-Identifier: Apache-2.0
/*
 * Use more files than fit on the GPU, each at an address that never changes. Any number of these
 * programs can run at once.
 *
 *	cc swappable.c $(pkg-config --cflags --libs gpumem) -o swappable
 *	./swappable /gpumem/dev0/a /gpumem/dev0/b /gpumem/dev0/c
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>

#include <gpumem.h>

static int check(int result)
{
	if (result < 0)
		errx(1, "%s", gpumem_error());
	return result;
}

int main(int argc, char **argv)
{
	struct gpumem_buffer **buffers;
	struct gpumem *mount;

	if (argc < 2)
		errx(2, "usage: swappable FILE...");
	buffers = calloc(argc, sizeof(struct gpumem_buffer *));
	if (!buffers)
		err(1, "calloc");
	check(gpumem_open(argv[1], &mount));

	/* This only reserves addresses, so it needs no room. */
	for (int i = 1; i < argc; i++)
		check(gpumem_attach(mount, argv[i], GPUMEM_SWAPPABLE, &buffers[i]));

	for (int i = 1; i < argc; i++) {
		/* This brings the file in, and takes the room from idle ones if it has to. */
		int use = check(gpumem_use_begin(&buffers[i], 1, 0, GPUMEM_FOREVER));
		unsigned char first;

		/* A CUDA program would launch kernels on gpumem_buffer_pointer(buffers[i]) here. */
		check(gpumem_read(buffers[i], 0, &first, 1));
		printf("%s begins with %#04x\n", argv[i], first);

		/* The kernels need not have finished. */
		check(gpumem_use_end(use));
	}

	for (int i = 1; i < argc; i++)
		check(gpumem_detach(buffers[i]));
	free(buffers);
	gpumem_close(mount);
	return 0;
}
