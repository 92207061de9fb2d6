// SPDX-License-Identifier: Apache-2.0
#include "tools/cmd/overdue.h"

#include <inttypes.h>
#include <stdlib.h>

#include "tools/ui/text.h"

void gm_overdue_read(struct gm_overdue *overdue, const struct gm_target *target)
{
	struct gm_target whole = *target;

	gm_overdue_free(overdue);
	/* All of its devices, since a link may have led out of it. */
	whole.within = "";
	whole.path = gm_format("%s", gpumem_root(target->mount));
	gm_files_read(&whole, &overdue->files);
	free(whole.path);
	for (size_t i = 0; i < overdue->files.count; i++) {
		const struct gm_holds *holds = overdue->files.rows[i].holds;

		for (size_t j = 0; holds && j < holds->count; j++)
			if (holds->list[j].state == GM_HELD_OVERDUE)
				gm_holds_add(&overdue->processes, holds->list[j]);
	}
}

static bool is_in_the_way(const struct gm_overdue *overdue, const struct gm_hold *hold)
{
	bool mapped = hold->state == GM_HELD_IN_USE || hold->state == GM_HELD_IDLE;

	for (size_t i = 0; mapped && i < overdue->processes->count; i++)
		if (overdue->processes->list[i].pid == hold->pid)
			return true;
	return false;
}

static bool name(const struct gm_overdue *overdue, const struct gm_file_row *file, bool any_mapped)
{
	bool named = false;

	for (size_t i = 0; file && file->holds && i < file->holds->count; i++) {
		const struct gm_hold *hold = &file->holds->list[i];

		if (hold->state != GM_HELD_OVERDUE && !(any_mapped && is_in_the_way(overdue, hold)))
			continue;
		gm_warn("%s: cannot evict it: process %d is overdue with a recall; it is in a long use, or stopped",
			file->label, hold->pid);
		named = true;
	}
	return named;
}

bool gm_overdue_name(const struct gm_overdue *overdue, uint64_t handle)
{
	bool named = false;
	char text[17];

	if (!overdue->processes)
		return false;
	snprintf(text, sizeof(text), "%016" PRIx64, handle);
	if (handle)
		return name(overdue, gm_files_find(&overdue->files, text), true);
	for (size_t i = 0; i < overdue->files.count; i++)
		named |= name(overdue, &overdue->files.rows[i], false);
	return named;
}

void gm_overdue_free(struct gm_overdue *overdue)
{
	gm_files_free(&overdue->files);
	gm_holds_free(overdue->processes);
	overdue->processes = NULL;
}
