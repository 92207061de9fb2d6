/* SPDX-License-Identifier: Apache-2.0 */
/* Facts about a client's process. A pid of 0 is one that our PID namespace cannot see. */
#ifndef GM_FS_DAEMON_PROCESS_H
#define GM_FS_DAEMON_PROCESS_H

#include <stdbool.h>
#include <sys/types.h>

#define GM_COMM_SIZE 16

/** gm_process_of() - the process that a thread belongs to, or 0. FUSE names only the thread. */
pid_t gm_process_of(pid_t thread);

bool gm_process_exists(pid_t pid);

/** gm_process_name() - its command's name, with what is unsafe in a file's name replaced by '_'. */
void gm_process_name(pid_t pid, char name[GM_COMM_SIZE]);

/** gm_process_in_group() - whether @gid is among the thread's supplementary groups. */
bool gm_process_in_group(pid_t thread, gid_t gid);

/** struct gm_credentials - @has_cap_kill: in its own user namespace. The IDs are of ours. */
struct gm_credentials {
	uid_t real, effective, saved;
	bool has_cap_kill;
};

/** gm_process_credentials() - Return: false if the thread cannot be seen. */
bool gm_process_credentials(pid_t thread, struct gm_credentials *credentials);

/**
 * gm_process_is_signalled() - whether the thread has a signal to handle or to die of, as opposed to
 * none or one that only stops it. True also if the thread cannot be seen.
 */
bool gm_process_is_signalled(pid_t thread);

#endif
