// SPDX-License-Identifier: Apache-2.0
/* Figures about allocations and devices. */
#include "core/reclaim/leased.h"

static void leases_describe(const struct gm_leased *file, struct gm_alloc_stat *stat)
{
	struct gm_lease *lease;

	LIST_FOREACH(lease, &file->leases, of_file) {
		if (lease->mapped)
			gm_lease_sample(lease);
		stat->leases++;
		stat->leases_in_use += gm_lease_state(lease) == GM_LEASE_IN_USE;
		stat->leases_waiting += gm_lease_state(lease) == GM_LEASE_WAITING;
	}
	stat->leases_mapped = file->mapped;
	stat->leases_overdue = file->overdue;
}

static void alloc_describe(const struct gm_alloc *alloc, struct gm_alloc_stat *stat)
{
	uint64_t end = alloc->start + alloc->size;
	bool resident = false, swapped = false;
	struct gm_piece *piece;

	*stat = (struct gm_alloc_stat){
		.handle = alloc->handle,
		.generation = alloc->generation,
		.size = alloc->size,
		.version = alloc->version,
		.idle_ms = alloc->holds ? 0 : gm_now_ms() - alloc->touched,
		.start = alloc->start,
		.device = alloc->device->index,
		.pins = alloc->pin + alloc->holds,
		.attaches = alloc->attaches,
		.writers = alloc->writers,
		.uid = alloc->uid,
		.pin = alloc->pin,
		.deleted = alloc->deleted,
		.finalized = alloc->finalized || alloc->discarded,
		.discarded = alloc->discarded,
	};
	gm_for_each_piece(piece, alloc) {
		if (!alloc->size || piece->offset >= end)
			break;
		stat->granted += piece->granted;
		*(gm_piece_resident(piece) ? &resident : &swapped) = true;
		if (gm_piece_resident(piece))
			stat->resident_bytes += MIN(end, piece->offset + piece->size) -
						MAX(piece->offset, alloc->start);
	}
	if (alloc->leased)
		leases_describe(gm_leased_find(alloc), stat);
	if (swapped)
		stat->state = resident ? GM_PARTIAL : GM_SWAPPED;
}

void gm_alloc_stat(struct gm_alloc *alloc, struct gm_alloc_stat *stat)
{
	gm_lock(alloc->device->core);
	alloc_describe(alloc, stat);
	gm_unlock(alloc->device->core);
}

static void device_describe(struct gm_device *device, struct gm_stats *stats)
{
	int64_t over = MAX(0, device->bytes - device->limit);
	/* Memory borrowed past the limit for trimming or compaction counts as headroom. */
	int64_t borrowed = MIN(over, device->scratch_bytes);
	const struct gm_reserve *reserve;

	*stats = device->totals;
	stats->limit_bytes = (uint64_t)device->limit;
	stats->used_bytes = (uint64_t)device->tally.used;
	stats->device_bytes = (uint64_t)MAX(device->bytes - borrowed, device->tally.used);
	stats->spare_bytes = stats->device_bytes - stats->used_bytes;
	stats->excess_bytes = (uint64_t)(over - borrowed);
	stats->pinned_bytes = (uint64_t)gm_device_firm_bytes(device);
	stats->leased_bytes = (uint64_t)device->tally.leased;
	stats->overdue_bytes = (uint64_t)gm_device_overdue_bytes(device);
	stats->swapped_bytes = (uint64_t)device->tally.swapped;
	stats->deleted_bytes = (uint64_t)device->tally.deleted;
	stats->staging_bytes = (uint64_t)device->staging_bytes;
	stats->headroom_bytes = device->headroom;
	LIST_FOREACH(reserve, &device->reserves, link)
		stats->reserved_bytes = MAX(stats->reserved_bytes, reserve->bytes);
	stats->swap_limit_bytes = device->core->config.swap_limit;
	stats->swap_warm_bytes = device->core->config.swap_warm;
	stats->warm_bytes = gm_warm_unused(&device->core->warm, true);
	stats->host_bytes = (uint64_t)device->core->mapped_bytes;
	stats->extents = device->extents;
	stats->regions = device->region_count;
	stats->lost = device->lost;
}

void gm_device_stats(struct gm_device *device, struct gm_stats *stats)
{
	gm_lock(device->core);
	device_describe(device, stats);
	gm_unlock(device->core);
}

static void report_classes(const struct gm_device *device, struct gm_size_class *classes)
{
	const struct gm_region *region;
	const struct gm_extent *extent;

	for (unsigned int i = 0; i < GM_SIZE_CLASSES; i++) {
		classes[i].size = (uint64_t)GM_RANGE_ALIGN << i;
		classes[i].allocated = device->classes[i].allocated;
		classes[i].freed = device->classes[i].freed;
		classes[i].in_use = classes[i].allocated - classes[i].freed;
	}
	TAILQ_FOREACH(extent, &device->spare, link)
		classes[gm_size_class(extent->memory.size)].free++;
	TAILQ_FOREACH(region, &device->regions, link) {
		const struct gm_range *range = region->span.first;

		for (; range && region->span.used < region->span.size; range = range->next)
			classes[gm_size_class(range->size)].free += range->hole;
	}
}

static void report_rank(struct gm_report *report, const struct gm_alloc *alloc)
{
	size_t most = sizeof(report->largest) / sizeof(report->largest[0]), at = most;
	struct gm_alloc_stat stat;

	alloc_describe(alloc, &stat);
	while (at && stat.resident_bytes > report->largest[at - 1].resident_bytes)
		at--;
	if (at == most)
		return;
	memmove(&report->largest[at + 1], &report->largest[at],
		(most - at - 1) * sizeof(report->largest[0]));
	report->largest[at].handle = stat.handle;
	report->largest[at].resident_bytes = stat.resident_bytes;
	report->largest[at].pins = stat.pins;
	report->largest[at].deleted = stat.deleted;
}

void gm_device_report(struct gm_device *device, struct gm_report *report)
{
	struct gm_walk walk = { .device = device };
	struct gm_core *core = device->core;
	const struct gm_alloc *alloc;

	*report = (struct gm_report){ 0 };
	gm_lock(core);
	device_describe(device, &report->stats);
	report->free_bytes = (uint64_t)MAX(0, gm_device_cap(device) - device->bytes);
	report_classes(device, report->classes);
	while ((alloc = gm_walk_next_unlocks(&walk)))
		report_rank(report, alloc);
	gm_unlock(core);
}
