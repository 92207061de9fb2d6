// SPDX-License-Identifier: Apache-2.0
/* The emulated machine, as the environment describes it. docs/emulator.md lists the variables. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/emu/emu.h"

#define MAX_BYTES ((int64_t)1 << 60)
#define FIELD(name) offsetof(struct emu_device, name)

struct setting {
	const char *name;
	int64_t preset, min, max;
	size_t field; /* its offset in struct emu_device, for a per-device setting */
};

enum {
	DEVICES,
	STRICT,
	GRANULARITY,
	INLINE,
	BANDWIDTH,
	MACHINE_SETTINGS
};

static const struct setting machine_settings[MACHINE_SETTINGS] = {
	[DEVICES] = { "GPUMEM_EMU_DEVICES", 1, 0, GM_EMU_MAX_DEVICES, 0 },
	[STRICT] = { "GPUMEM_EMU_STRICT", 0, 0, 1, 0 },
	[GRANULARITY] = { "GPUMEM_EMU_GRANULARITY", 2 << 20, 64 << 10, 1 << 30, 0 },
	[INLINE] = { "GPUMEM_EMU_INLINE", 128 << 10, 0, MAX_BYTES, 0 },
	[BANDWIDTH] = { "GPUMEM_EMU_BANDWIDTH", 0, 0, MAX_BYTES, 0 },
};

static const struct setting device_settings[] = {
	{ "GPUMEM_EMU_MEMORY", (int64_t)4 << 30, 1, MAX_BYTES, FIELD(memory) },
	{ "GPUMEM_EMU_CONTEXT_MEMORY", 0, 0, MAX_BYTES, FIELD(context_memory) },
	{ "GPUMEM_EMU_SMS", 108, 1, 65535, FIELD(sms) },
	{ "GPUMEM_EMU_COMPUTE_MODE", 0, 0, CU_COMPUTEMODE_EXCLUSIVE_PROCESS, FIELD(compute_mode) },
	{ "GPUMEM_EMU_VMM", 1, 0, 1, FIELD(vmm) },
	{ "GPUMEM_EMU_EXPORT", 1, 0, 1, FIELD(exports) },
	{ "GPUMEM_EMU_OUTLIVES", 1, 0, 1, FIELD(outlives) },
	{ "GPUMEM_EMU_RDMA", 1, 0, EMU_RDMA_BROKEN, FIELD(rdma) },
	{ "GPUMEM_EMU_INTEGRATED", 0, 0, 1, FIELD(integrated) },
	{ "GPUMEM_EMU_PAGE_CACHE", MAX_BYTES, 0, MAX_BYTES, FIELD(page_cache) },
	{ "GPUMEM_EMU_MIG", 0, 0, 1, FIELD(mig) },
	{ "GPUMEM_EMU_PEERS", 1, 0, GM_EMU_MAX_DEVICES, FIELD(peer_group) },
	{ "GPUMEM_EMU_NUMA", -1, -1, 1023, FIELD(numa_node) },
	/* A domain that no real device is likely to have, so that sysfs says nothing about ours. */
	{ "GPUMEM_EMU_PCI_DOMAIN", 0xee00, 0, 0xffff, FIELD(pci_domain) },
	{ "GPUMEM_EMU_PCI_BUS", -1, 0, 0xff, FIELD(pci_bus) },
};

/* A server passes these settings to its clients, so they can change after cuInit(). */
static const struct setting machine = { "GPUMEM_EMU_MACHINE", 0, 0, INT64_MAX, 0 };
static const struct setting slowdown = { "GPUMEM_EMU_SLOWDOWN", 0, 1, EMU_MAX_SLOWDOWN, 0 };
static const struct setting cost_list = { "GPUMEM_EMU_COST_LIST", -1, 0, EMU_MAX_COST, 0 };

/* NAME=VALUE strings, one after another, and then an empty one. */
static char presets[4096];
static __thread char *caught;
static __thread size_t caught_size;

bool emu_complain(const char *format, ...)
{
	char complaint[512];
	va_list args;

	va_start(args, format);
	vsnprintf(complaint, sizeof(complaint), format, args);
	va_end(args);
	for (char *c = complaint; *c; c++)
		if ((unsigned char)*c < ' ' || *c == 0x7f)
			*c = '?';
	if (caught)
		snprintf(caught, caught_size, "%s", complaint);
	else
		dprintf(STDERR_FILENO, "gpumem-emu: %s\n", complaint);
	return false;
}

void gpumem_emu_catch_errors(char *text, size_t size)
{
	caught = text;
	caught_size = size;
}

static const char *value_of(const char *name)
{
	const char *text = getenv(name);
	size_t length = strlen(name);

	for (const char *word = presets; *word && !(text && *text); word += strlen(word) + 1)
		if (!strncmp(word, name, length) && word[length] == '=')
			text = word + length + 1;
	return text;
}

/* Fill @values from a list of numbers, whose last one repeats. */
static bool parse(const struct setting *setting, int64_t *values, int count)
{
	const char *text = value_of(setting->name);
	int64_t value = setting->preset;
	bool more = text && *text, good = true;

	for (int i = 0; i < count; i++) {
		if (more) {
			char *end;

			value = strtoll(text, &end, 10);
			more = *end == ',';
			good &= end != text && (more || !*end);
			good &= value >= setting->min && value <= setting->max;
			text = end + more;
		}
		values[i] = value;
	}
	if (good && !more)
		return true;
	return emu_complain("%s takes a number from %" PRId64 " to %" PRId64 "%s", setting->name,
			    setting->min, setting->max,
			    count > 1 ? ", or a list with commas between" : "");
}

static bool read_devices(void)
{
	int64_t values[GM_EMU_MAX_DEVICES];

	for (size_t s = 0; s < EMU_COUNT(device_settings); s++) {
		if (!parse(&device_settings[s], values, GM_EMU_MAX_DEVICES))
			return false;
		for (int i = 0; i < GM_EMU_MAX_DEVICES; i++)
			memcpy((char *)&emu.devices[i] + device_settings[s].field, &values[i],
			       sizeof(values[i]));
	}
	return true;
}

/* A file is named only by the process's own environment, never by a preset. */
static bool read_costs(void)
{
	static int64_t measured;
	const char *source = secure_getenv("GPUMEM_EMU_COSTS");
	int64_t costs[EMU_COSTS], factor;
	bool modelled;

	if (!parse(&slowdown, &factor, 1) ||
	    !(source && *source ? emu_cost_table_read(source, costs) :
				  parse(&cost_list, costs, EMU_COSTS)))
		return false;
	modelled = costs[0] >= 0;
	if (modelled && !factor) {
		measured = measured ?: emu_cost_measure_slowdown(costs);
		factor = measured;
		if (!factor)
			return emu_complain("no memory to time a copy; set %s", slowdown.name);
	}
	for (int i = 0; i < EMU_COSTS; i++)
		emu.costs[i] = modelled ? costs[i] : 0;
	emu.slowdown = modelled ? factor : 0;
	return true;
}

static bool read_shared(void)
{
	int64_t number;

	if (!parse(&machine, &number, 1) || !read_costs())
		return false;
	emu_client_join(number);
	return true;
}

void gpumem_emu_preset(const char *settings)
{
	/* A forked child may have inherited the lock while it was held. */
	if (emu.forked)
		return;
	emu_lock();
	memset(presets, 0, sizeof(presets));
	for (size_t i = 0; settings[i] && i < sizeof(presets) - 2; i++)
		presets[i] = settings[i] == ' ' ? '\0' : settings[i];
	if (emu.control && !emu.serving)
		read_shared();
	emu_unlock();
}

static bool open_control(void)
{
	static struct gm_emu_control private_control;
	const char *path = secure_getenv("GPUMEM_EMU_CONTROL");

	emu.control = path && *path ? gm_emu_control_open(path) : &private_control;
	if (!emu.control)
		emu_complain("cannot map GPUMEM_EMU_CONTROL: %s",
			     errno == EINVAL ? "it is not a control file" : strerror(errno));
	return emu.control != NULL;
}

/* An index, or the start of exactly one UUID. */
static struct emu_device *named_device(const char *name, size_t length)
{
	struct emu_device *found = NULL;
	char text[EMU_UUID_TEXT], *end;
	long index = strtol(name, &end, 10);

	if (length && end == name + length)
		return index >= 0 && index < emu.device_count ? &emu.devices[index] : NULL;
	for (int i = 0; i < emu.device_count && length > strlen("GPU-"); i++) {
		emu_device_uuid(&emu.devices[i], text);
		if (strncmp(text, name, length) != 0)
			continue;
		if (found)
			return NULL;
		found = &emu.devices[i];
	}
	return found;
}

static void show(struct emu_device *device)
{
	device->ordinal = emu.visible_count;
	emu.visible[emu.visible_count++] = device;
}

/* As in the driver, the list ends at the first entry that names no further device. */
static void show_listed(const char *list)
{
	for (;;) {
		size_t length = strcspn(list, ",");
		struct emu_device *device = named_device(list, length);

		if (!device || device->ordinal >= 0)
			return;
		show(device);
		list += length + (list[length] == ',');
	}
}

static void place_devices(void)
{
	/* Fast mode ignores the variable: a user who set it for real GPUs would see no device. */
	const char *list = emu.strict ? getenv("CUDA_VISIBLE_DEVICES") : NULL;

	for (int i = 0; i < emu.device_count; i++) {
		struct emu_device *device = &emu.devices[i];

		device->index = i;
		device->ordinal = -1;
		device->control = &emu.control->devices[i];
		if (device->pci_bus < 0)
			device->pci_bus = i + 1;
		if (!list)
			show(device);
	}
	if (list)
		show_listed(list);
}

static bool read_all(void)
{
	int64_t values[MACHINE_SETTINGS];

	for (int s = 0; s < MACHINE_SETTINGS; s++)
		if (!parse(&machine_settings[s], &values[s], 1))
			return false;
	if (values[GRANULARITY] & (values[GRANULARITY] - 1))
		return emu_complain("GPUMEM_EMU_GRANULARITY takes a power of two");
	emu.strict = values[STRICT];
	emu.page = sysconf(_SC_PAGESIZE);
	if (!read_devices() || !read_shared() || !open_control())
		return false;
	emu.device_count = (int)values[DEVICES];
	emu.granularity = values[GRANULARITY];
	emu.inline_bytes = values[INLINE];
	if (values[BANDWIDTH])
		gm_emu_set_link(emu.control, values[BANDWIDTH]);
	place_devices();
	return true;
}

bool emu_settings_read(void)
{
	bool good;

	emu_lock();
	good = emu.control || read_all();
	emu_unlock();
	return good;
}
