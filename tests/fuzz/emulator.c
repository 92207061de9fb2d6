// SPDX-License-Identifier: Apache-2.0
/*
 * The emulator's settings. The first line is CUDA_VISIBLE_DEVICES, and the rest are presets. The
 * whole input is also read as a file of costs.
 */
#include "cuda/emu/emu.h"
#include "tests/fuzz/fuzz.h"

static void check_machine(void)
{
	REQUIRE(emu.granularity >= emu.page && !(emu.granularity & (emu.granularity - 1)));
	REQUIRE(emu.visible_count <= emu.device_count && emu.device_count <= GM_EMU_MAX_DEVICES);
	REQUIRE(emu.slowdown >= 0 && emu.slowdown <= EMU_MAX_SLOWDOWN);
	REQUIRE(emu.strict || emu.visible_count == emu.device_count);
	for (int i = 0; i < emu.visible_count; i++) {
		const struct emu_device *device = emu.visible[i];

		REQUIRE(device->ordinal == i && device == &emu.devices[device->index]);
		REQUIRE(device->memory > 0 && device->context_memory >= 0 && device->sms > 0);
		REQUIRE(device->pci_bus >= 0 && device->pci_bus <= 0xff);
	}
}

static void check_costs(const uint8_t *data, size_t size)
{
	int fd = memfd_create("costs", 0);
	int64_t costs[EMU_COSTS];
	char path[32], error[512] = "";

	REQUIRE(fd >= 0 && write(fd, data, size) == (ssize_t)size);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	gpumem_emu_catch_errors(error, sizeof(error));
	if (emu_cost_table_read(path, costs)) {
		for (int i = 0; i < EMU_COSTS; i++)
			REQUIRE(costs[i] >= 0 && costs[i] <= EMU_MAX_COST);
	} else {
		REQUIRE(!strncmp(error, path, strlen(path)));
		REQUIRE(!strpbrk(error, "\033\r\n"));
	}
	gpumem_emu_catch_errors(NULL, 0);
	close(fd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = fuzz_string(data, size), *presets = text, *variable;

	check_costs(data, size);

	/* setenv() would keep every value that there has ever been. */
	REQUIRE(asprintf(&variable, "CUDA_VISIBLE_DEVICES=%s", strsep(&presets, "\n")) > 0);
	REQUIRE(!putenv(variable));
	gpumem_emu_preset(presets ?: "");

	/* A process reads them only once. */
	emu.control = NULL;
	emu.visible_count = 0;
	if (emu_settings_read())
		check_machine();
	else
		REQUIRE(!emu.control && !emu.visible_count);

	unsetenv("CUDA_VISIBLE_DEVICES");
	free(variable);
	free(text);
	return 0;
}
