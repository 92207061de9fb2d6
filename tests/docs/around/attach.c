// SPDX-License-Identifier: Apache-2.0
#include <assert.h>
#include <err.h>
#include <gpumem.h>

static const char path[] = "/gpumem/dev0/model.safetensors";
static int launches;

static void launch(uint64_t pointer, uint64_t size)
{
	struct gpumem_stat file;

	assert(!gpumem_stat(path, &file));
	assert(pointer && size == file.size && file.attaches == 1);
	launches++;
}

int main(void)
{
	/* EXAMPLE */
	assert(launches == 1 && !gpumem_evict(path));
}
