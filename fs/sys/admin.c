// SPDX-License-Identifier: Apache-2.0
/* sys/options, sys/daemon and sys/devN/users. Scripts read their keys, so never change one. */
#include <inttypes.h>

#include "fs/daemon/settings.h"
#include "fs/sys/sys.h"

static void show_options(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	gm_settings_print(fs, out);
}

static int store_options(struct gm_op *op, struct gm_fs *fs, const struct gm_file *file,
			 const char *text)
{
	return gm_fs_is_admin(fs, file->uid) ? gm_settings_change(op, fs, text) : -EPERM;
}

const struct gm_sys_file gm_sys_options = {
	"options",
	.show = show_options,
	.store = store_options,
	.max_store = GM_MAX_STORE,
};

const char *gm_sys_survives(const struct gm_fs *fs)
{
	if (!fs->supervision.keeper)
		return "nothing";
	return fs->supervision.memory_dies ? "swapped" : "all";
}

static void show_daemon(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	const struct gm_supervision *supervision = &fs->supervision;

	fprintf(out, "pid %d\n", getpid());
	fprintf(out, "version %s\n", PACKAGE_VERSION);
	fprintf(out, "restarts %" PRIu64 "\n", supervision->restarts);
	fprintf(out, "survives %s\n", gm_sys_survives(fs));
	if (!supervision->keeper)
		return;
	fprintf(out, "supervisor %d\n", getppid());
	fprintf(out, "private_socket %s\n", supervision->private_socket);
	fprintf(out, "journal_bytes %" PRIu64 "\n", gm_journal_bytes(supervision->journal));
}

const struct gm_sys_file gm_sys_daemon = { "daemon", .show = show_daemon };

static void show_limit(const char *key, uint64_t bytes, FILE *out)
{
	if (bytes == GM_LIMIT_NONE)
		fprintf(out, ",\"%s\":null", key);
	else
		fprintf(out, ",\"%s\":%" PRIu64, key, bytes);
}

static void show_user(const struct gm_user_stats *user, FILE *out)
{
	fprintf(out,
		"{\"uid\":%u,\"files\":%" PRIu64 ",\"resident_bytes\":%" PRIu64
		",\"swapped_bytes\":%" PRIu64 ",\"held_bytes\":%" PRIu64,
		user->uid, user->files, user->resident_bytes, user->swapped_bytes,
		user->charged[GM_USER_HOLD]);
	show_limit("size_limit_bytes", user->limits[GM_USER_SIZE], out);
	show_limit("hold_limit_bytes", user->limits[GM_USER_HOLD], out);
	fputs("}\n", out);
}

static void show_users(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	struct gm_device *device = fs->devices[file->node->device].core;
	struct gm_user_stats user;

	if (!gm_fs_is_admin(fs, file->uid)) {
		gm_device_user(device, file->uid, &user);
		show_user(&user, out);
		return;
	}
	for (uint64_t from = 0; gm_device_next_user(device, from, &user);
	     from = (uint64_t)user.uid + 1)
		if (user.files || !gm_fs_is_admin(fs, user.uid)) /* whose holds count for owners */
			show_user(&user, out);
}

const struct gm_sys_file gm_sys_users = { "users", .per_device = true, .show = show_users };
