// SPDX-License-Identifier: Apache-2.0
/*
 * A client for released.test, built against the released library. It keeps one temporary attached,
 * and attaches a file over and over, until its input ends. Any call that fails ends it.
 */
#include <err.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>

#include <gpumem.h>

static void check(int result)
{
	if (result < 0)
		errx(1, "%s", gpumem_error());
}

static void count_up(struct gpumem_buffer *buffer, uint64_t expected)
{
	uint64_t count;

	check(gpumem_read(buffer, 0, &count, sizeof(count)));
	if (count != expected)
		errx(1, "it holds %" PRIu64 ", not %" PRIu64, count, expected);
	count++;
	check(gpumem_write(buffer, 0, &count, sizeof(count)));
}

int main(int argc, char **argv)
{
	struct gpumem_buffer *kept, *file;
	struct gpumem *mount;
	uint64_t rounds = 0;

	if (argc != 2)
		errx(2, "usage: survivor FILE");
	check(gpumem_open(argv[1], &mount));
	check(gpumem_alloc(mount, 0, sizeof(rounds), 0, &kept));
	do {
		check(gpumem_attach(mount, argv[1], GPUMEM_WRITE, &file));
		count_up(file, rounds);
		count_up(kept, rounds);
		check(gpumem_detach(file));
		printf("%" PRIu64 "\n", ++rounds);
		fflush(stdout);
	} while (!poll(&(struct pollfd){ 0, POLLIN, 0 }, 1, 0));
	check(gpumem_detach(kept));
	gpumem_close(mount);
	return 0;
}
