/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The supervisor: a process with one thread, which never loads the driver and never touches the
 * mount. It holds descriptors for its daemon, and hands them to a successor when that dies or is to
 * be replaced. It knows neither what they are, but for a few, nor what is in the journal.
 *
 * supervisor.c and requests.c decide when there is a handover, and handover.c carries it out.
 */
#ifndef GM_FS_SUPERVISE_SUPERVISOR_H
#define GM_FS_SUPERVISE_SUPERVISOR_H

#include <limits.h>

#include "fs/daemon/daemon.h"
#include "fs/daemon/options.h"
#include "fs/supervise/child.h"
#include "fs/supervise/keeper.h"
#include "fs/supervise/store.h"

/**
 * struct gm_supervisor
 * @program: where gpumemfs is installed
 * @device: the mount's number, or 0 until a daemon has served it
 * @children: readable once a child has ended
 * @predecessor: during a takeover, the connection to the supervisor that has the mount; or -1
 * @crashes: the daemons in a row that have died soon after they started
 * @replace: a daemon's GM_SV_REPLACE that is still to be honoured
 * @why: the last handover failed for this reason
 */
struct gm_supervisor {
	struct gm_daemon process;
	char mountpoint[PATH_MAX], program[PATH_MAX];
	dev_t device;
	int children, predecessor;
	struct gm_store store;
	struct gm_child daemon, successor;
	uint64_t serving_since, pauses, crashes, max_crashes;
	uint32_t log_flags;
	struct gm_sv_header replace;
	bool stopping, superseded;
	struct gm_message message; /* the last that was received */
	char why[PATH_MAX + 128];
};

/** gm_supervise() - mount or take over, and supervise until the end. Return: the exit status. */
int gm_supervise(const struct gm_options *options);

/** gm_supervisor_answer() - serve one connection to the private socket, which stays the caller's.
 */
void gm_supervisor_answer(struct gm_supervisor *supervisor, int client);

/* handover.c. A function that fails sets @why. */

/** gm_supervisor_fd() - the descriptor that is kept under @key, or -1. */
int gm_supervisor_fd(const struct gm_supervisor *supervisor, enum gm_mount_key key);

/**
 * gm_supervisor_wait() - for @fd, or for anything else to happen. It serves the daemon's messages,
 * reaps children and notes signals. Return: whether @fd is readable.
 */
bool gm_supervisor_wait(struct gm_supervisor *supervisor, int fd, int timeout_ms);

/** gm_supervisor_receive() - the next message from @socket. Return: its type, or an error. */
int gm_supervisor_receive(struct gm_supervisor *supervisor, int socket, int seconds);

/** gm_supervisor_bury() - end the daemon, and carry out the last of its messages. */
void gm_supervisor_bury(struct gm_supervisor *supervisor);

/** gm_handover_begin() - ask @predecessor for the mount, and receive what is needed to start. */
int gm_handover_begin(struct gm_supervisor *supervisor, dev_t device);

/**
 * gm_handover_to_child() - start a daemon in place of the present one, if there is any.
 * @program: as for gm_child_start()
 * @changes: to the options
 *
 * Return: 0 once it serves, and @message is its GM_SV_SERVING. Otherwise @daemon is the old one,
 * which goes on, unless the failure came after the commit.
 */
int gm_handover_to_child(struct gm_supervisor *supervisor, int program, const char *changes);

/**
 * gm_supervisor_restart() - the same, with the outcome logged.
 * @same: run the last daemon's executable, and not the installed one, which may have been refused
 */
int gm_supervisor_restart(struct gm_supervisor *supervisor, bool same, const char *changes);

/** gm_handover_to_peer() - hand over to another supervisor. After 0 the mount is that one's. */
int gm_handover_to_peer(struct gm_supervisor *supervisor, int socket);

#endif
