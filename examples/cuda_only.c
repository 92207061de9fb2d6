// SPDX-License-Identifier: Apache-2.0
/*
 * A program that knows nothing of gpumemfs, to try under "gpumem run --swappable". It fills 40 MiB
 * of GPU memory, rests, and checks it, three times over. It loads the driver itself, as the CUDA
 * runtime does, so that it builds without the toolkit.
 */
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SIZE ((size_t)40 << 20)

#define CALL(name, parameters, ...)                                                \
	do {                                                                       \
		int result = ((int(*) parameters)dlsym(cuda, #name))(__VA_ARGS__); \
		if (result)                                                        \
			errx(1, "%s failed with error %d", #name, result);         \
	} while (0)

typedef unsigned long long address;

int main(int argc, char **argv)
{
	static unsigned char host[SIZE];
	void *context, *cuda = dlopen("libcuda.so.1", RTLD_NOW);
	address memory;

	if (argc != 2)
		errx(2, "usage: cuda_only NAME");
	if (!cuda)
		errx(1, "%s", dlerror());
	CALL(cuInit, (unsigned int), 0);
	CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
	CALL(cuCtxSetCurrent, (void *), context);
	CALL(cuMemAlloc_v2, (address *, size_t), &memory, SIZE);
	for (int round = 1; round <= 3; round++) {
		unsigned char value = (unsigned char)(argv[1][0] + round);

		CALL(cuMemsetD8_v2, (address, unsigned char, size_t), memory, value, SIZE);
		usleep(500000);
		CALL(cuMemcpyDtoH_v2, (void *, address, size_t), host, memory, SIZE);
		for (size_t i = 0; i < SIZE; i++)
			if (host[i] != value)
				errx(1, "byte %zu is wrong", i);
		printf("%s: round %d is right\n", argv[1], round);
		fflush(stdout);
	}
	CALL(cuMemFree_v2, (address), memory);
	return 0;
}
