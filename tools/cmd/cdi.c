// SPDX-License-Identifier: Apache-2.0
/* gpumem cdi: the mount as a device of the Container Device Interface. */
#include <dirent.h>
#include <jansson.h>
#include <libgen.h>
#include <string.h>

#include "common/path.h"
#include "include/gpumem_ioctl.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/target.h"
#include "tools/ui/text.h"

static const char help[] =
	"Usage: gpumem cdi [DIR]\n"
	"Print a Container Device Interface file, with which one flag gives a container the mount\n"
	"at DIR, its socket and their variables.\n"
	"\n"
	"  gpumem cdi > /etc/cdi/gpumem.json\n"
	"  podman run --device gpumem.io/mount=all IMAGE gpumem df\n";

/* Whether a container that is given @folder gets only sockets, and the paths @one and @other. */
static bool holds_only(const char *folder, const char *one, const char *other)
{
	DIR *dir = opendir(folder);
	bool only = dir;

	for (struct dirent *entry; only && (entry = readdir(dir));) {
		char *path = gm_format("%s/%s", folder, entry->d_name);

		only = !strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..") ||
		       entry->d_type == DT_SOCK || !strcmp(path, one) || !strcmp(path, other);
		free(path);
	}
	if (dir)
		closedir(dir);
	return only;
}

static json_t *bind_of(const char *path)
{
	return json_pack("{s:s, s:s, s:[s,s,s,s]}", "hostPath", path, "containerPath", path,
			 "options", "rbind", "rslave", "nosuid", "nodev");
}

static bool print(const char *root, const char *bound, const char *sockets)
{
	json_t *binds = json_pack("[o]", bind_of(bound)), *file;
	bool good = true;

	if (!gm_path_within(sockets, bound))
		good = !json_array_append_new(binds, bind_of(sockets));
	file = json_pack("{s:s, s:s, s:[{s:s, s:{s:[s+,s+], s:o}}]}", "cdiVersion", "0.3.0", "kind",
			 "gpumem.io/mount", "devices", "name", "all", "containerEdits", "env",
			 "GPUMEM_ROOT=", root, "GPUMEM_SOCKET=", sockets, "mounts", binds);
	if (good && file && !json_dumpf(file, stdout, JSON_INDENT(2)))
		putchar('\n');
	else
		good = gm_warn("%s: its path or its socket's is not UTF-8, which JSON needs", root);
	json_decref(file);
	return good;
}

static bool describe(struct gm_target *target, void *unused)
{
	const char *root = gpumem_root(target->mount), *parent, *sockets;
	struct gpumem_ioc_info info = { 0 };
	char copy[PATH_MAX];
	int err = gm_target_ioctl(target, GPUMEM_IOC_INFO, &info);

	(void)unused;
	if (err)
		return gm_warn("%s: %s", root, strerror(-err));
	if (strcmp(target->path, root) != 0)
		return gm_warn("%s: cdi takes a mount point, such as %s", target->path, root);
	snprintf(copy, sizeof(copy), "%s", root);
	parent = dirname(copy);
	sockets = dirname(info.socket);
	if (!holds_only(sockets, root, ""))
		return gm_warn("%s: the socket's folder cannot be read, or holds other files that "
			       "containers would get; mount with socket= in a folder of its own",
			       sockets);
	if (holds_only(parent, root, sockets))
		return print(root, parent, sockets);
	gm_warn("%s: its parent folder holds other files, so containers get the mount alone; they "
		"keep it across supervised restarts, but not if it is mounted anew",
		root);
	return print(root, root, sockets);
}

int gm_command_cdi(int argc, char **argv)
{
	static const struct option options[] = { GM_LAST_OPTIONS };

	gm_next_option(argc, argv,
		       &(struct gm_syntax){ .letters = "", .options = options, .help = help });
	if (argc - optind > 1)
		gm_usage_error("one file describes one mount");
	return gm_exit_status(gm_targets_visit(argv + optind, describe, NULL));
}
