// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/mount.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <mntent.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/daemon/log.h"
#include "fs/fuse/guard.h"
#include "fs/fuse/ops.h"
#include "include/supervisor.h"

#define SUBTYPE "gpumemfs"

/* A dead mount may refuse even to be looked at, so then resolve only its parent. */
static int resolve(const char *dir, char resolved[PATH_MAX])
{
	char for_parent[PATH_MAX], for_name[PATH_MAX], parent[PATH_MAX];

	if (realpath(dir, resolved))
		return 0;
	if (errno != ENOTCONN)
		return -errno;
	snprintf(for_parent, sizeof(for_parent), "%s", dir);
	snprintf(for_name, sizeof(for_name), "%s", dir);
	if (!realpath(dirname(for_parent), parent))
		return -errno;
	if (snprintf(resolved, PATH_MAX, "%s/%s", parent[1] ? parent : "", basename(for_name)) >=
	    PATH_MAX)
		return -ENAMETOOLONG;
	return 0;
}

/* Whether the topmost mount on @path is a gpumemfs. */
static bool is_ours(const char *path)
{
	FILE *mounts = setmntent("/proc/self/mounts", "re");
	char line[4 * PATH_MAX];
	struct mntent entry;
	bool ours = false;

	if (!mounts)
		return false;
	while (getmntent_r(mounts, &entry, line, sizeof(line)))
		if (!strcmp(entry.mnt_dir, path))
			ours = !strcmp(entry.mnt_type, "fuse." SUBTYPE);
	endmntent(mounts);
	return ours;
}

static bool detach(const char *path)
{
	char *argv[] = { "fusermount3", "-u", "-z", "--", (char *)path, NULL };
	int status;
	pid_t pid;

	if (!umount2(path, MNT_DETACH | UMOUNT_NOFOLLOW))
		return true;
	return !posix_spawnp(&pid, argv[0], NULL, NULL, argv, environ) &&
	       waitpid(pid, &status, 0) == pid && !status;
}

/* Return: 0, an error, or 1 for a live mount that is to be taken over. */
static int clear_dead(const char *path, bool takeover)
{
	struct statvfs st;

	/* statfs always reaches the daemon, whereas stat may be answered from the cache. */
	while (is_ours(path)) {
		if (!statvfs(path, &st) || (errno != ENOTCONN && errno != ECONNABORTED))
			return takeover ? 1 :
					  gm_fail(-EBUSY, "%s: gpumemfs is already mounted there",
						  path);
		if (!detach(path))
			return gm_fail(-EPERM, "%s: cannot remove a dead mount; try umount as root",
				       path);
		gm_log(LOG_NOTICE, "%s: removed the mount of a daemon that has died", path);
	}
	return 0;
}

static const char *remedy(int err, const char *dir)
{
	if (err == -ENOTDIR)
		return "; name a directory";
	if (err != -ENOENT)
		return "";
	return strchr(dir, '=') ? "; options go after -o" : "; make it first with mkdir";
}

int gm_mount_prepare(const char *dir, char mountpoint[PATH_MAX], bool takeover)
{
	struct stat st;
	int err;

	/* mount.fuse3 -o drop_privileges has mounted already, and names the descriptor. */
	if (!fnmatch("/dev/fd/[0-9]*", dir, FNM_PATHNAME)) {
		snprintf(mountpoint, PATH_MAX, "%s", dir);
		return 0;
	}

	err = resolve(dir, mountpoint);
	if (!err) {
		err = clear_dead(mountpoint, takeover);
		if (err)
			return err;
		if (stat(mountpoint, &st))
			err = -errno;
		else if (!S_ISDIR(st.st_mode))
			err = -ENOTDIR;
	}
	return err ? gm_fail(err, "cannot mount on %s: %s%s", dir, strerror(-err),
			     remedy(err, dir)) :
		     0;
}

__attribute__((format(printf, 2, 3))) static int add_option(char **list, const char *format, ...)
{
	va_list args;
	char *option;
	int err;

	va_start(args, format);
	err = vasprintf(&option, format, args) < 0;
	va_end(args);
	if (err)
		return -ENOMEM;
	err = fuse_opt_add_opt_escaped(list, option);
	free(option);
	return err ? -ENOMEM : 0;
}

static int list_options(const struct gm_fs *fs, char **list)
{
	const struct gm_options *options = fs->options;
	int err = add_option(list, "fsname=%s", options->source);

	if (!err && fuse_opt_add_opt(list, "subtype=" SUBTYPE ",default_permissions"))
		err = -ENOMEM;
	if (!err && (options->allow_root || fs->uid == 0))
		err = add_option(list, "allow_%s", options->allow_root ? "root" : "other");
	if (!err && options->max_read)
		err = add_option(list, "max_read=%u", options->max_read);
	for (unsigned int i = 0; !err && i < options->fuse_count; i++)
		err = add_option(list, "%s", options->fuse[i]);
	return err;
}

static void op_init(void *context, struct fuse_conn_info *conn)
{
	struct gm_fs *fs = context;

	conn->max_write = GM_IO_MAX;
	conn->max_read = fs->options->max_read;
	/* Releases count as background requests, and must not queue behind parked ones. */
	conn->max_background = 2 * GM_MAX_PARKED;
	fs->direct_io = gm_compat_want_direct_mmap(conn);

	gm_compat_want(conn, FUSE_CAP_CACHE_SYMLINKS, true);
	gm_compat_want(conn, FUSE_CAP_AUTO_INVAL_DATA, !fs->direct_io);
	gm_compat_want(conn, FUSE_CAP_READDIRPLUS_AUTO, false);
	/* Only the kernel knows the caller's capabilities, so it decides when set-ID bits go. */
	gm_compat_want(conn, FUSE_CAP_HANDLE_KILLPRIV, false);
	gm_compat_want(conn, FUSE_CAP_ATOMIC_O_TRUNC, false);
	gm_compat_want_parallel_dirops(conn);
	gm_compat_no_io_uring(conn);
}

static void op_statfs(fuse_req_t req, fuse_ino_t id)
{
	const struct gm_node *node = gm_req_node(req, id ?: FUSE_ROOT_ID); /* 0 is "undefined" */
	struct statvfs st;

	gm_fs_statvfs(gm_worker_begin(req), gm_req_fs(req), node->device, &st);
	gm_worker_end();
	fuse_reply_statfs(req, &st);
}

/* There are no handlers for file locks, so the kernel keeps those itself. */
static struct fuse_session *new_session(struct gm_fs *fs)
{
	char *argv[] = { SUBTYPE, "-o", NULL, NULL };
	struct fuse_args args = FUSE_ARGS_INIT(3, argv);
	struct fuse_session *session = NULL;
	struct fuse_lowlevel_ops ops = { .init = op_init, .statfs = op_statfs };

	gm_ops_init_names(&ops);
	gm_ops_init_attrs(&ops);
	gm_ops_init_files(&ops);
	if (!list_options(fs, &argv[2]))
		session = fuse_session_new(&args, &ops, sizeof(ops), fs);
	fuse_opt_free_args(&args);
	free(argv[2]);
	return session;
}

__attribute__((format(printf, 2, 0))) static void log_fuse(enum fuse_log_level level,
							   const char *format, va_list args)
{
	gm_vlog((int)level, format, args); /* its levels are syslog's */
}

dev_t gm_mount_device(const char *path)
{
	struct statx st;

	if (statx(AT_FDCWD, path, AT_STATX_DONT_SYNC | AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT, 0,
		  &st))
		return 0;
	return makedev(st.stx_dev_major, st.stx_dev_minor);
}

void gm_mount_remove(const char *mountpoint, dev_t device)
{
	if (device && device == gm_mount_device(mountpoint) && !detach(mountpoint))
		gm_log(LOG_ERR, "%s: cannot unmount it; try umount as root", mountpoint);
}

static int open_door(struct gm_fs *fs)
{
	struct gm_keeper *keeper = fs->supervision.keeper;
	struct gm_door *door = &fs->door;
	int err = gm_door_open(door, fs->session, keeper);

	if (!err)
		err = gm_guard_start(door->device, door->slots, keeper ? GM_SV_CHANNEL : -1,
				     &door->guard);
	if (!err && keeper)
		err = gm_door_greet(door, fs->session) ?: gm_door_keep(door, keeper, GM_KEY_FUSE);
	if (!err)
		return 0;
	gm_unmount(fs);
	return gm_fail(err, "cannot start to serve the mount: %s", strerror(-err));
}

int gm_mount_adopt(struct gm_fs *fs)
{
	fuse_set_log_func(log_fuse);
	fs->session = fs->caches.session = new_session(fs);
	return gm_door_replay(&fs->door, fs->session);
}

int gm_mount(struct gm_fs *fs, const char *mountpoint)
{
	/* Loading a driver takes seconds, in which another daemon may have mounted. */
	int err = clear_dead(mountpoint, false);

	if (err)
		return err;
	fuse_set_log_func(log_fuse);
	fs->session = new_session(fs);
	if (!fs->session)
		return gm_fail(-EINVAL, "cannot start a FUSE session");
	if (!fuse_session_mount(fs->session, mountpoint)) {
		fs->mount_device = gm_mount_device(mountpoint);
		fs->caches.session = fs->session;
		if (!gm_compat_mounted(fs->session))
			return open_door(fs);
	}
	gm_unmount(fs);
	return gm_fail(-EIO,
		       "cannot mount on %s; that needs /dev/fuse, and either root or fusermount3 "
		       "and a directory that you can write",
		       mountpoint);
}

/*
 * libfuse unmounts whatever is at the path, unless its descriptor polls as broken. So replace the
 * descriptor with a pipe that has no reader, which also ends the connection.
 */
static void hang_up(struct fuse_session *session)
{
	int ends[2];

	if (pipe2(ends, O_CLOEXEC))
		return;
	dup3(ends[1], fuse_session_fd(session), O_CLOEXEC);
	close(ends[0]);
	close(ends[1]);
}

void gm_unmount(struct gm_fs *fs)
{
	gm_door_close(&fs->door);
	/* After umount -l, the path may be another daemon's, whose files would be lost. */
	if (fs->mount_device && fs->mount_device != gm_mount_device(fs->mountpoint))
		hang_up(fs->session);
	if (!fs->restored) /* or else it is the supervisor's to do */
		fuse_session_unmount(fs->session);
	fuse_session_destroy(fs->session);
	fs->session = fs->caches.session = NULL;
}
