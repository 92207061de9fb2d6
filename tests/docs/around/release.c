// SPDX-License-Identifier: Apache-2.0
#include <assert.h>
#include <err.h>
#include <errno.h>
#include <gpumem.h>

static const char path[] = "/gpumem/dev0/weights";

static void wait_for_a_request(void)
{
	assert(!gpumem_evict(path));
}

int main(void)
{
	struct gpumem_buffer *weights[1];
	struct gpumem *mount;
	size_t count = 1;

	assert(!gpumem_open(path, &mount));
	assert(!gpumem_create(mount, path, 4096, 0, 0600, weights));
	/* EXAMPLE */
	assert(gpumem_evict(path) == -EBUSY);
}
