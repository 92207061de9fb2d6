// SPDX-License-Identifier: Apache-2.0
/* Stands in for libFuzzer in an ordinary build: runs the target once on each file named. */
#include <err.h>
#include <sys/stat.h>

#include "tests/fuzz/fuzz.h"

static void replay(const char *path)
{
	FILE *file = fopen(path, "re");
	struct stat status;
	uint8_t *data;

	if (!file || fstat(fileno(file), &status))
		err(EXIT_FAILURE, "%s", path);
	data = malloc(status.st_size ?: 1);
	if (!data || fread(data, 1, status.st_size, file) != (size_t)status.st_size)
		err(EXIT_FAILURE, "%s", path);
	fclose(file);
	fprintf(stderr, "Running: %s\n", path);
	LLVMFuzzerTestOneInput(data, status.st_size);
	free(data);
}

int main(int argc, char **argv)
{
	if (argc < 2)
		errx(2, "name the inputs to replay; 'make fuzz' looks for new ones");
	for (int i = 1; i < argc; i++)
		replay(argv[i]);
	return EXIT_SUCCESS;
}
