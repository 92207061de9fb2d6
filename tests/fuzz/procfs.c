// SPDX-License-Identifier: Apache-2.0
/*
 * What the daemon reads from /proc and /sys, where users choose some of the text. Link with
 * --wrap=fopen: the input is cut at each NUL, and the pieces stand in for the files in turn.
 */
#include "fs/daemon/process.h"
#include "fs/daemon/swap.h"
#include "tests/fuzz/fuzz.h"

/* NOLINTBEGIN(bugprone-reserved-identifier) */
FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode);
/* NOLINTEND(bugprone-reserved-identifier) */

static struct fuzz_input files;
static bool standing_in;

FILE *__wrap_fopen(const char *path, const char *mode)
{
	size_t size;
	FILE *file;

	if (!standing_in || (strncmp(path, "/proc/", 6) != 0 && strncmp(path, "/sys/", 5) != 0))
		return __real_fopen(path, mode);
	size = strnlen((const char *)files.data, files.size);
	file = size ? fmemopen((void *)files.data, size, mode) : NULL;
	size += size < files.size;
	files.data += size;
	files.size -= size;
	return file;
}

static void check_name(void)
{
	char name[GM_COMM_SIZE];

	gm_process_name(1, name);
	REQUIRE(*name && !strchr(".-", *name));
	for (const char *c = name; *c; c++)
		REQUIRE(*c > ' ' && *c <= '~' && *c != '/');
}

static void check_groups(void)
{
	bool named = memmem(files.data, files.size, "100 ", 4) &&
		     memmem(files.data, files.size, "Groups:", 7);

	REQUIRE(!gm_process_in_group(1, 100) || named);
}

static void check_credentials(void)
{
	bool named = memmem(files.data, files.size, "Uid:", 4) &&
		     memmem(files.data, files.size, "CapEff:", 7);
	struct gm_credentials credentials;

	REQUIRE(!gm_process_credentials(1, &credentials) || named);
}

static void check_cgroups(void)
{
	struct gm_fs fs = { .options = &(struct gm_options){ .swap = "100%" } };

	REQUIRE(!gm_swap_configure(&fs, "/not-mounted"));
	REQUIRE(fs.swap_limit &&
		fs.swap_limit <= (uint64_t)sysconf(_SC_PHYS_PAGES) * getpagesize());
}

static void check_numa(void)
{
	const struct gm_cuda_config config = { "emu", .copy_streams = 1 };
	struct gm_cuda *cuda;
	char why[256];
	int node;

	REQUIRE(!gm_cuda_load(&config, &cuda, why, sizeof(why)));
	node = gm_gpu_describe(gm_cuda_gpu(cuda, 0))->numa_node;
	REQUIRE(node >= -1 && node < 1024);
	gm_cuda_unload(cuda);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static void (*const checks[])(void) = { check_name, check_groups, check_credentials,
						check_cgroups, check_numa };

	standing_in = true;
	for (size_t i = 0; i < COUNT(checks); i++) {
		files = (struct fuzz_input){ data, size };
		checks[i]();
	}
	standing_in = false;
	return 0;
}
