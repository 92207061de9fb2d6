// SPDX-License-Identifier: Apache-2.0
#include <assert.h>
#include <err.h>
#include <gpumem.h>

static const char path[] = "/gpumem/dev0/weights";
static struct gpumem_buffer *weights;
static int launches;

static void launch(uint64_t pointer, uint64_t size)
{
	assert(pointer && size == 100);
	assert(!(gpumem_buffer_flags(weights) & GPUMEM_BUFFER_UNMAPPED));
	launches++;
}

int main(void)
{
	struct gpumem *mount;

	assert(!gpumem_open(path, &mount) && !gpumem_create(mount, path, 100, 0, 0600, NULL));
	assert(!gpumem_attach(mount, path, GPUMEM_SWAPPABLE, &weights));
	/* EXAMPLE */
	assert(launches == 1 && !gpumem_release(&weights, 1));
}
