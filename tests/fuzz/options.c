// SPDX-License-Identifier: Apache-2.0
/* The daemon's command line, an argument on each line, and the devices that it then chooses. */
#include <errno.h>

#include "fs/daemon/devices.h"
#include "common/size.h"
#include "tests/fuzz/fuzz.h"

#define MAX_ARGUMENTS 16

/* Always the emulator: no path that the input names is opened. */
static struct gm_cuda *driver(void)
{
	static const struct gm_cuda_config config = { "emu", 1, .emu_devices = 3 };
	static struct gm_cuda *cuda;
	char why[256];

	REQUIRE(cuda || !gm_cuda_load(&config, &cuda, why, sizeof(why)));
	return cuda;
}

static void check_devices(const struct gm_options *options)
{
	struct gm_fs fs = { .options = options, .cuda = driver() };
	uint64_t claimed[3] = { 0 };

	if (!gm_devices_choose(&fs)) {
		REQUIRE(fs.device_count >= 1 && fs.device_count <= GM_MAX_DEVICES);
		for (unsigned int i = 0; i < fs.device_count; i++) {
			const struct gm_device_config *config = &fs.devices[i].config;
			const struct gm_gpu_info *gpu = fs.devices[i].gpu;

			REQUIRE(!claimed[gpu->ordinal] || fs.devices[i].is_virtual);
			claimed[gpu->ordinal] += config->limit;
			REQUIRE(config->limit >= gpu->granularity && config->limit <= gpu->memory);
			REQUIRE(claimed[gpu->ordinal] <= gpu->memory);
			REQUIRE(config->headroom <= gpu->memory - gpu->granularity);
		}
	}
	free(fs.devices);
}

static bool is_size(const char *text)
{
	uint64_t bytes;

	return !text || !gm_size_parse(text, 80ull << 30, &bytes);
}

static bool is_limit(const char *text)
{
	return is_size(text) || !strcmp(text, "none");
}

static void check_accepted(const struct gm_options *options)
{
	REQUIRE(*options->mountpoint && *options->source && *options->driver);
	REQUIRE(is_size(options->size) && is_size(options->headroom) && is_size(options->swap));
	REQUIRE(is_size(options->swap_warm));
	REQUIRE(is_limit(options->user_size) && is_limit(options->user_hold));
	REQUIRE(!options->size || !options->split);
	REQUIRE(options->copy_streams >= 1 && options->copy_streams <= 4);
	REQUIRE(options->nr_inodes && options->max_open && options->threads <= 256);
	REQUIRE(!options->chardev || (!strchr(options->chardev, '/') && *options->chardev != '.'));
	REQUIRE(options->fuse_count <= GM_MAX_FUSE_OPTIONS);
	for (unsigned int i = 0; i < options->fuse_count; i++)
		REQUIRE(*options->fuse[i]);
	check_devices(options);
}

static void check_command_line(char *text)
{
	const char *argv[MAX_ARGUMENTS + 1] = { "gpumemfs" };
	struct gm_options options;
	int argc = 1, err;

	while (text && *text && argc < MAX_ARGUMENTS)
		argv[argc++] = strsep(&text, "\n");
	err = gm_options_parse(&options, argc, argv);
	REQUIRE(!err || err == -EINVAL);
	REQUIRE(!err == !*options.error);
	REQUIRE(strlen(options.error) < sizeof(options.error) - 1); /* it was not cut short */
	if (!err && !options.help && !options.version)
		check_accepted(&options);
	gm_options_free(&options);
}

/* Any text can be a value, and none spills into the next option. */
static void check_escaping(const char *text)
{
	char *list = malloc(2 * strlen(text) + sizeof("swap_dir=/,threads=7"));
	char *end = stpcpy(list, "swap_dir=/");
	const char *argv[] = { "gpumemfs", "dir", "-o", list };
	struct gm_options options;

	for (const char *c = text; *c; *end++ = *c++)
		if (strchr(",\"\\", *c))
			*end++ = '\\';
	stpcpy(end, ",threads=7");
	REQUIRE(!gm_options_parse(&options, COUNT(argv), argv));
	REQUIRE(!strcmp(options.swap_dir + 1, text) && options.threads == 7 && !options.fuse_count);
	gm_options_free(&options);
	free(list);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = fuzz_string(data, size);

	check_escaping(text);
	check_command_line(text);
	free(text);
	return 0;
}
