// SPDX-License-Identifier: Apache-2.0
/*
 * The daemon's side of handover.c. It takes the file system apart only when the mount is ending. In
 * any other trouble it just exits, and leaves everything to its predecessor or to a successor.
 */
#include "fs/supervise/supervised.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include "common/path.h"
#include "common/size.h"
#include "core/restart.h"
#include "fs/daemon/daemon.h"
#include "fs/daemon/listener.h"
#include "fs/daemon/log.h"
#include "fs/daemon/restore.h"
#include "fs/daemon/serve.h"
#include "fs/daemon/settings.h"
#include "fs/fuse/guard.h"
#include "fs/supervise/changes.h"
#include "fs/supervise/message.h"
#include "fs/supervise/setup.h"
#include "fs/supervise/trial.h"

#define MAX_CRASHES 20

static struct {
	struct gm_daemon process;
	struct gm_supervision supervision;
	struct gm_setup setup;
	struct gm_merged merged;
	struct gm_fs fs;
	struct gm_server server;
	struct gm_message message;
	bool is_first, detaches, paused;
	char why[GM_LOG_LINE]; /* the errors of the start, which the supervisor reports */
} self;

static _Noreturn void give_up(void)
{
	gm_message_say(GM_SV_CHANNEL, GM_SV_FAILED, self.why);
	_exit(EXIT_FAILURE);
}

/* Say @question, if any, and receive descriptors until @answer. */
static void converse(struct gm_sv_header question, int answer)
{
	int type;

	if (question.type)
		gm_message_send(GM_SV_CHANNEL, question, NULL);
	type = gm_keeper_inherit(self.supervision.keeper, &self.message);
	if (type == answer)
		return;
	gm_log(LOG_ERR, "cannot read from the supervisor: %s", strerror(type < 0 ? -type : EPROTO));
	give_up();
}

/* Before the predecessor pauses */

static uint64_t pid_namespace(void)
{
	struct stat st;

	return stat("/proc/self/ns/pid", &st) ? 0 : st.st_ino;
}

static int read_setup(const char *mountpoint)
{
	struct gm_supervision *supervision = &self.supervision;
	int fd = gm_keeper_take(supervision->keeper, GM_KEPT_MOUNT, GM_KEY_PRIVATE_SOCKET);
	struct gm_setup *setup = &self.setup;
	char *before = NULL;
	int err = gm_setup_take(supervision->keeper, setup, &before);

	memcpy(supervision->private_socket, gm_listener_address(fd).sun_path,
	       sizeof(supervision->private_socket));
	close(fd);
	self.is_first = err == -ENOENT;
	if (self.is_first)
		*setup = (struct gm_setup){ GM_SETUP_VERSION, 0, gm_random(), 0, pid_namespace() };
	else if (err)
		return err;
	else
		setup->restarts++;
	err = gm_changes_merge(&self.merged, before, self.message.text, mountpoint);
	free(before);
	supervision->instance = setup->instance;
	supervision->restarts = setup->restarts;
	supervision->memory_dies = setup->flags & GM_SETUP_MEMORY_DIES;
	supervision->direct_io = setup->flags & GM_SETUP_DIRECT_IO;
	supervision->foreign_pids = setup->pid_namespace != pid_namespace();
	supervision->live_changes = self.merged.live;
	return err;
}

/* On trial */

/* The guard is forked now, while it has little memory to copy. */
static int take_mount(void)
{
	struct gm_door *door = &self.supervision.door;
	int err = gm_door_take(door, self.supervision.keeper, GM_KEY_FUSE);

	if (err)
		return err == -ENOENT ? gm_fail(err, "the supervisor holds no mount") : err;
	err = gm_guard_start(door->device, door->slots, GM_SV_CHANNEL, &door->guard);
	return err ? gm_fail(err, "cannot start the guard process: %s", strerror(-err)) : 0;
}

static int open_journal(void)
{
	struct gm_keeper *keeper = self.supervision.keeper;
	int fd = self.is_first ? gm_journal_create(GM_JOURNAL_LIMIT) :
				 gm_keeper_take(keeper, GM_KEPT_MOUNT, GM_KEY_JOURNAL);
	const char *why = NULL;
	int err = fd < 0 ? fd : gm_journal_open(fd, &self.supervision.journal, &why);

	if (!err && self.is_first)
		err = gm_keeper_keep(keeper, GM_KEPT_MOUNT, GM_KEY_JOURNAL, fd);
	if (fd >= 0)
		close(fd);
	if (!err && !self.is_first && !gm_journal_count(self.supervision.journal, GM_RECORD_TREE))
		return gm_fail(-EUCLEAN, "cannot use the journal: it has no tree");
	return err ? gm_fail(err, "cannot use the journal: %s", why ?: strerror(-err)) : 0;
}

static int keep_setup(void)
{
	struct gm_keeper *keeper = self.supervision.keeper;
	int program = open("/proc/self/exe", O_PATH | O_CLOEXEC), err;

	self.setup.flags |= (self.supervision.memory_dies ? GM_SETUP_MEMORY_DIES : 0) |
			    (self.fs.direct_io ? GM_SETUP_DIRECT_IO : 0);
	err = gm_setup_keep(keeper, &self.setup, self.merged.list);
	if (program >= 0) {
		err = err ?: gm_keeper_keep(keeper, GM_KEPT_MOUNT, GM_KEY_PROGRAM, program);
		close(program);
	}
	return err ? gm_fail(err, "cannot keep the mount's setup: %s", strerror(-err)) : 0;
}

static int check_privacy(const struct gm_fs *fs)
{
	char shared[sizeof(fs->socket)];

	memcpy(shared, fs->socket, sizeof(shared));
	if (!fs->options->private_socket ||
	    !gm_path_within(fs->supervision.private_socket, dirname(shared)))
		return 0;
	return gm_fail(-EINVAL,
		       "private_socket=%s: containers are given the attach socket's folder; "
		       "choose a place outside it",
		       fs->options->private_socket);
}

static int prepare(const char *mountpoint)
{
	const struct gm_options *options = &self.merged.options;
	const struct gm_cuda_config driver = gm_fs_driver(options);
	struct gm_supervision *supervision = &self.supervision;
	struct gm_fs *fs = &self.fs;
	int err;

	if (self.is_first)
		supervision->memory_dies = !gm_trial_run(&driver, supervision->keeper);
	else if (take_mount())
		return -EIO;
	supervision->lost = eventfd(0, EFD_CLOEXEC);
	if (supervision->lost < 0)
		return gm_fail(-EIO, "cannot start: %s", strerror(errno));
	err = open_journal() ?: gm_fs_start(fs, options, mountpoint, supervision);
	if (!err)
		err = gm_server_open(&self.server, fs);
	if (err)
		return err;
	err = self.is_first ? check_privacy(fs) ?: keep_setup() : keep_setup();
	if (err && self.is_first)
		gm_server_close(&self.server);
	return err;
}

/* After the commit */

static void report_start(struct gm_fs *fs)
{
	struct gm_restored restored;

	gm_core_restored(fs->core, &restored);
	if (restored.lost_files)
		gm_log(LOG_ERR, "%s in %" PRIu64 " files did not survive, and will read as EIO",
		       gm_size_format(restored.lost_bytes).text, restored.lost_files);
	if (self.is_first && fs->supervision.memory_dies)
		gm_log(LOG_WARNING, "exported memory did not outlive its exporter in a trial, so "
				    "only swapped data would survive a crash");
}

/* Lowering a limit swaps files out, so this waits until requests are served. */
static void apply_changes(struct gm_fs *fs)
{
	struct gm_op op = { .uid = fs->uid };

	for (unsigned int i = 0; self.merged.resizes && i < fs->device_count; i++)
		gm_device_set_limit(&op, fs->devices[i].core, fs->devices[i].config.limit);
	if (self.merged.live)
		gm_settings_change(&op, fs, self.merged.live);
}

static int take_charge(void)
{
	struct gm_door *chardev = gm_chardev_door(self.server.chardev);
	struct gm_fs *fs = &self.fs;
	int err = gm_keeper_commit(fs->supervision.keeper);

	if (err)
		return gm_fail(err, "cannot reach the supervisor: %s", strerror(-err));
	gm_guard_arm(fs->door.guard);
	gm_journal_start(fs->supervision.journal);
	gm_core_resume(fs->core);
	err = gm_fs_answer_saved(fs, fs->door.device, chardev ? chardev->device : -1);
	if (err)
		return err;
	gm_door_recover(&fs->door);
	if (chardev)
		gm_door_recover(chardev);
	return gm_server_start(&self.server);
}

/* Serving */

static bool has_lost_a_gpu(const struct gm_fs *fs)
{
	struct gm_stats stats = { 0 };

	for (unsigned int i = 0; !stats.lost && i < fs->device_count; i++)
		gm_device_stats(fs->devices[i].core, &stats);
	return stats.lost;
}

static const char *why_not_paused(int err)
{
	if (err == -EBUSY)
		return "GPU memory does not outlive the daemon with this driver, and files are "
		       "attached; 'gpumem who' says by whom";
	if (err == -ENOSPC)
		return "GPU memory does not outlive the daemon with this driver, and staging is too "
		       "small for all files; raise swap= in sys/options";
	if (err == -ETIMEDOUT)
		return "GPU memory does not outlive the daemon with this driver, and a lease was not "
		       "given back within recall=; 'gpumem who' says whose";
	return "written data cannot be copied to or from the GPU, and would be lost";
}

static void resume(void)
{
	if (self.paused)
		gm_core_resume(self.fs.core);
	self.paused = false;
	gm_server_pause(&self.server, false);
}

/* With a lost GPU there is no better moment to wait for. */
static void pause_for_successor(uint64_t serial)
{
	struct gm_sv_header answer = { .type = GM_SV_PAUSED, .value = serial };
	struct gm_op op = { .uid = self.fs.uid };
	int err;

	gm_server_pause(&self.server, true);
	err = gm_core_pause(&op, self.fs.core);
	self.paused = !err;
	if (has_lost_a_gpu(&self.fs)) {
		answer.flags = GM_SV_FAULT;
	} else if (err) {
		answer.type = GM_SV_FAILED;
		resume();
	}
	gm_message_send(GM_SV_CHANNEL, answer, err ? why_not_paused(err) : NULL);
}

/* Return: false if the mount is to end. */
static bool obey(void)
{
	int type = gm_message_receive(GM_SV_CHANNEL, &self.message, 0);

	if (type == -EPIPE)
		_exit(EXIT_FAILURE);
	if (type == GM_SV_PAUSE)
		pause_for_successor(self.message.header.value);
	if (type == GM_SV_RESUME)
		resume();
	return type != GM_SV_STOP;
}

/* It reads the signalfd or the eventfd that @fd is. */
static void ask_for_successor(int fd, uint32_t flags, const char *why)
{
	struct signalfd_siginfo room;

	if (read(fd, &room, sizeof(room)) > 0)
		gm_message_send(GM_SV_CHANNEL,
				(struct gm_sv_header){ .type = GM_SV_REPLACE, .flags = flags },
				why);
}

static void serve(void)
{
	const int fds[] = { GM_SV_CHANNEL, self.process.signals, self.supervision.lost };
	int fd;

	while ((fd = gm_server_wait(&self.server, fds, GM_SERVER_WAITS)) >= 0) {
		if (fd == self.process.signals)
			ask_for_successor(fd, 0, "it was sent a signal");
		else if (fd == self.supervision.lost)
			ask_for_successor(fd, GM_SV_FAULT, "a GPU needs a new context");
		else if (!obey())
			return;
	}
	if (!poll(&(struct pollfd){ .fd = self.fs.door.device }, 1, 0))
		_exit(gm_fail(EXIT_FAILURE, "cannot read the kernel's requests"));
}

int gm_supervised_main(const char *mountpoint)
{
	const struct gm_sv_header *last = &self.message.header;
	bool good;

	if (getsockopt(GM_SV_CHANNEL, SOL_SOCKET, SO_TYPE, &(int){ 0 },
		       &(socklen_t){ sizeof(int) }))
		return gm_fail(EXIT_FAILURE, "--supervised is for a supervisor; use -o supervise");
	fcntl(GM_SV_CHANNEL, F_SETFD, FD_CLOEXEC);
	prctl(PR_SET_NAME, PACKAGE); /* older kernels name it after a descriptor */
	gm_log_catch_errors(self.why);
	self.supervision.keeper = gm_keeper_new(GM_SV_CHANNEL);
	if (!self.supervision.keeper || gm_daemon_start(&self.process, true))
		give_up();

	converse((struct gm_sv_header){ 0 }, GM_SV_START);
	self.detaches = last->flags & GM_SV_DETACH;
	if (last->flags & GM_SV_SYSLOG)
		gm_log_to_syslog();
	if (read_setup(mountpoint))
		give_up();
	converse((struct gm_sv_header){ .type = GM_SV_HELLO }, GM_SV_RESTORE);
	self.supervision.planned = last->flags & GM_SV_PLANNED;
	if (prepare(mountpoint))
		give_up();
	converse((struct gm_sv_header){ .type = GM_SV_READY,
					.value = self.merged.options.max_crashes ?: MAX_CRASHES },
		 GM_SV_COMMIT);
	if (take_charge())
		give_up();

	gm_log_catch_errors(NULL);
	if (*self.why)
		gm_log(LOG_ERR, "%s", self.why);
	report_start(&self.fs);
	apply_changes(&self.fs);
	if (self.detaches)
		gm_daemon_detach();
	gm_message_say(GM_SV_CHANNEL, GM_SV_SERVING, PACKAGE_VERSION);
	serve();

	resume();
	good = !gm_server_close(&self.server);
	good &= gm_fs_stop(&self.fs);
	gm_journal_close(self.supervision.journal);
	gm_keeper_free(self.supervision.keeper);
	gm_changes_free(&self.merged);
	return good ? EXIT_SUCCESS : EXIT_FAILURE;
}
