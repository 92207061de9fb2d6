// SPDX-License-Identifier: Apache-2.0
#include <assert.h>
#include <fcntl.h>
#include <gpumem.h>
#include <stdlib.h>
#include <unistd.h>

#define PIECE 65536

int main(void)
{
	struct gpumem_stage *stages[2];
	struct gpumem_buffer *buffer;
	size_t size = 1000000, got;
	struct gpumem *mount;
	int fd;

	assert(!system("head -c 1000000 /dev/urandom >original"));
	fd = open("original", O_RDONLY);
	assert(!gpumem_open(NULL, &mount));
	assert(!gpumem_create(mount, "/gpumem/dev0/copy", size, 0, 0600, &buffer));
	for (int i = 0; i < 2; i++)
		assert(!gpumem_stage_new(mount, 0, PIECE, &stages[i]));
	/* EXAMPLE */
	assert(!system("cmp original /gpumem/dev0/copy"));
}
