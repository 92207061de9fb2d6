// SPDX-License-Identifier: Apache-2.0
/* gpumem compact. */
#include <sys/param.h>

#include "tools/cmd/commands.h"
#include "tools/ui/progress.h"
#include "tools/ui/text.h"

static const char help[] =
	"Usage: gpumem compact [DEVICE]...\n"
	"Pack small files together, and give all spare memory back to the driver. A GPU with no\n"
	"file in its memory also closes its CUDA context.\n"
	"\n"
	"  gpumem compact dev0\n";

static bool compact_device(const struct gm_target *target, unsigned int device)
{
	struct gm_usage before, after;
	int err;

	if (!gm_usage_read(target, device, &before))
		return false;
	gm_progress_say("compacting %s", before.device);
	gm_progress_start(target);
	err = gpumem_device_compact(target->mount, device);
	gm_progress_stop();
	if (err)
		return gm_warn("%s", gpumem_error());
	if (!gm_usage_read(target, device, &after))
		return false;
	printf("%s: gave %s back to the driver; %s is still spare\n", after.device,
	       gm_brief_size(before.device_bytes - MIN(before.device_bytes, after.device_bytes))
		       .text,
	       gm_brief_size(after.spare_bytes).text);
	return true;
}

static bool compact(struct gm_target *target, void *unused)
{
	bool good = true;

	(void)unused;
	if (*target->within)
		return gm_warn("%s: compact takes a device, such as dev0", target->path);
	for (unsigned int device = target->first; device < target->end; device++)
		good &= compact_device(target, device);
	return good;
}

int gm_command_compact(int argc, char **argv)
{
	static const struct option options[] = { GM_LAST_OPTIONS };

	gm_next_option(argc, argv,
		       &(struct gm_syntax){ .letters = "", .options = options, .help = help });
	return gm_exit_status(gm_targets_visit(argv + optind, compact, NULL));
}
