// SPDX-License-Identifier: Apache-2.0
/* sys/metrics, in Prometheus's text format. Labels name devices and never files, which are many. */
#include <inttypes.h>
#include <stddef.h>
#include <string.h>

#include "common/clock.h"
#include "fs/sys/sys.h"

/** struct figure - a member of struct gm_stats. Those whose name ends in _total are counters. */
struct figure {
	const char *name;
	size_t offset;
	const char *help;
};

/* clang-format off */
#define GAUGE(key, help) { #key, offsetof(struct gm_stats, key), help }
#define COUNTER(key, help) { #key "_total", offsetof(struct gm_stats, key), help }
/* clang-format on */

static const struct figure figures[] = {
	GAUGE(limit_bytes, "The most that files may take of the device."),
	GAUGE(device_bytes, "Memory held from the driver, spare memory included."),
	GAUGE(used_bytes, "Device memory given to files."),
	GAUGE(spare_bytes, "Memory held from the driver that no file has."),
	GAUGE(requested_bytes, "The sizes of all files, wherever their bytes are."),
	GAUGE(pinned_bytes, "Memory of pinned and attached files."),
	GAUGE(leased_bytes, "Memory that only swappable buffers have mapped."),
	GAUGE(overdue_bytes, "Leased memory that was recalled and not given back in time."),
	GAUGE(swapped_bytes, "Data that is only on the host."),
	GAUGE(staging_bytes, "Data on the host, clean copies included."),
	GAUGE(deleted_bytes, "Memory of deleted files that are still held."),
	GAUGE(excess_bytes, "Memory held above a lowered limit."),
	GAUGE(headroom_bytes, "Memory always left free for other programs."),
	GAUGE(reserved_bytes, "Memory left to other programs by gpumem evict --hold."),
	GAUGE(swap_limit_bytes, "The staging limit, which all devices share."),
	GAUGE(swap_warm_bytes, "Staging to keep registered ahead, which all devices share."),
	GAUGE(warm_bytes, "Staging that is registered and unused, which all devices share."),
	GAUGE(host_bytes, "Host memory or disk taken for staging, which all devices share."),
	GAUGE(files, "Files, deleted ones that are still held included."),
	GAUGE(extents, "Driver handles."),
	GAUGE(regions, "Driver handles that small files share."),
	GAUGE(waiters, "Requests that wait for room."),
	COUNTER(swap_in_bytes, "Data copied from staging to the device."),
	COUNTER(swap_out_bytes, "Data copied from the device to staging."),
	COUNTER(compactions, "Compactions of regions."),
	COUNTER(compacted_bytes, "Data moved by compaction."),
	COUNTER(recalls, "Recalls of leases."),
	COUNTER(overdue_recalls, "Recalls that were not answered in time."),
	COUNTER(alloc_failures, "Requests that failed for want of room."),
	COUNTER(copy_failures, "Copies that the driver failed."),
};

static const struct {
	const char *name, *help;
} latencies[GM_LATENCIES] = {
	[GM_LATENCY_ALLOCATE] = { "allocation_duration_seconds",
				  "Time to find memory for a growing file, eviction included." },
	[GM_LATENCY_SWAP_IN] = { "swap_in_duration_seconds",
				 "Time to swap in an extent or block." },
	[GM_LATENCY_SWAP_OUT] = { "swap_out_duration_seconds",
				  "Time to copy an extent or block to staging." },
	[GM_LATENCY_ATTACH] = { "attach_duration_seconds",
				"Time to ready a file for mapping, swap-in included." },
	[GM_LATENCY_RECALL] = { "recall_duration_seconds",
				"Time from recalling a lease until it was unmapped." },
	[GM_LATENCY_WAIT] = { "wait_duration_seconds", "Time that a request waited for room." },
};

static void show_family(const char *name, const char *type, const char *help, FILE *out)
{
	fprintf(out, "# HELP gpumem_%s %s\n# TYPE gpumem_%s %s\n", name, help, name, type);
}

/* Print a sample's name and labels, without the closing brace, so that more labels can follow. */
static void begin_sample(const struct gm_fs *fs, unsigned int device, const char *name,
			 const char *suffix, FILE *out)
{
	fprintf(out, "gpumem_%s%s{device=\"dev%u\",uuid=\"%s\"", name, suffix, device,
		fs->devices[device].gpu->uuid);
}

static void show_sample(const struct gm_fs *fs, unsigned int device, const char *name,
			uint64_t value, FILE *out)
{
	begin_sample(fs, device, name, "", out);
	fprintf(out, "} %" PRIu64 "\n", value);
}

static void show_figure(const struct gm_fs *fs, const struct figure *figure, FILE *out)
{
	show_family(figure->name, strstr(figure->name, "_total") ? "counter" : "gauge",
		    figure->help, out);
	for (unsigned int i = 0; i < fs->device_count; i++) {
		struct gm_stats stats;
		uint64_t value;

		gm_device_stats(fs->devices[i].core, &stats);
		memcpy(&value, (const char *)&stats + figure->offset, sizeof(value));
		show_sample(fs, i, figure->name, value, out);
	}
}

static void show_gpus(const struct gm_fs *fs, FILE *out)
{
	struct gm_gpu_memory memory;
	struct gm_stats stats;

	show_family("lost", "gauge", "1 once the GPU has failed for good.", out);
	for (unsigned int i = 0; i < fs->device_count; i++) {
		gm_device_stats(fs->devices[i].core, &stats);
		show_sample(fs, i, "lost", stats.lost, out);
	}
	show_family("gpu_memory_bytes", "gauge", "The memory of the whole GPU.", out);
	for (unsigned int i = 0; i < fs->device_count; i++)
		show_sample(fs, i, "gpu_memory_bytes", fs->devices[i].gpu->memory, out);
	show_family("gpu_free_bytes", "gauge", "What the driver has free on the whole GPU.", out);
	for (unsigned int i = 0; i < fs->device_count; i++)
		if (!gm_device_gpu_memory(fs->devices[i].core, &memory))
			show_sample(fs, i, "gpu_free_bytes", memory.free_bytes, out);
}

static void show_histogram(const struct gm_fs *fs, unsigned int device, enum gm_latency kind,
			   FILE *out)
{
	const char *name = latencies[kind].name;
	struct gm_histogram histogram;
	uint64_t count = 0;

	gm_device_latency(fs->devices[device].core, kind, &histogram);
	for (unsigned int i = 0; i <= GM_BUCKETS; i++) {
		count += histogram.counts[i];
		begin_sample(fs, device, name, "_bucket", out);
		if (i < GM_BUCKETS)
			fprintf(out, ",le=\"%g\"", (double)gm_bucket_ns[i] / GM_NS_PER_SECOND);
		else
			fputs(",le=\"+Inf\"", out);
		fprintf(out, "} %" PRIu64 "\n", count);
	}
	begin_sample(fs, device, name, "_sum", out);
	fprintf(out, "} %" PRIu64 ".%09" PRIu64 "\n", histogram.sum_ns / GM_NS_PER_SECOND,
		histogram.sum_ns % GM_NS_PER_SECOND);
	begin_sample(fs, device, name, "_count", out);
	fprintf(out, "} %" PRIu64 "\n", count);
}

static void show_metrics(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	for (size_t i = 0; i < sizeof(figures) / sizeof(figures[0]); i++)
		show_figure(fs, &figures[i], out);
	show_gpus(fs, out);
	for (enum gm_latency kind = 0; kind < GM_LATENCIES; kind++) {
		show_family(latencies[kind].name, "histogram", latencies[kind].help, out);
		for (unsigned int i = 0; i < fs->device_count; i++)
			show_histogram(fs, i, kind, out);
	}
}

const struct gm_sys_file gm_sys_metrics = { "metrics", .show = show_metrics };
