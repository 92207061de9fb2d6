// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/peer.h"

#include <fcntl.h>
#include <linux/nsfs.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "fs/daemon/process.h"
#include "fs/supervise/keeper.h"

bool gm_peer_is_alive(const struct gm_peer *peer)
{
	return !poll(&(struct pollfd){ peer->pidfd, POLLIN, 0 }, 1, 0);
}

static void unlist(struct gm_fs *fs, struct gm_peer *peer)
{
	if (peer->listed)
		HASH_DEL(fs->peers, peer);
	peer->listed = false;
}

struct gm_peer *gm_peer_find(struct gm_fs *fs, pid_t pid)
{
	struct gm_peer *peer;

	gm_assert_held(&fs->tree.lock);
	HASH_FIND(hh, fs->peers, &pid, sizeof(pid), peer);
	if (!peer || gm_peer_is_alive(peer))
		return peer;
	unlist(fs, peer);
	return NULL;
}

/* This takes @pidfd. */
static int add(struct gm_fs *fs, pid_t pid, int pidfd, uid_t uid, struct gm_peer **out)
{
	struct gm_peer *peer = malloc(sizeof(*peer));
	int err = peer ? gm_quota_take(&fs->quotas, uid, GM_QUOTA_PEERS, 1) : -ENOMEM;

	if (err) {
		free(peer);
		close(pidfd);
		return err;
	}
	*peer = (struct gm_peer){ pid, pidfd, uid, .refs = 1 };
	peer->listed = GM_HASH_ADD(fs->peers, pid, peer);
	if (!peer->listed) {
		gm_peer_put(fs, peer);
		return -ENOMEM;
	}
	*out = peer;
	return 0;
}

int gm_peer_get(struct gm_fs *fs, pid_t pid, uid_t uid, struct gm_peer **peer)
{
	int pidfd;

	*peer = gm_peer_find(fs, pid);
	if (*peer) {
		(*peer)->refs++;
		return 0;
	}
	pidfd = (int)syscall(SYS_pidfd_open, pid, 0);
	return pidfd < 0 ? 0 : add(fs, pid, pidfd, uid, peer);
}

int gm_peer_keep(struct gm_fs *fs, const struct gm_peer *peer, gm_slot slot)
{
	return peer ? gm_keeper_keep(fs->supervision.keeper, GM_KEPT_PROCESS, slot, peer->pidfd) :
		      0;
}

void gm_peer_drop(struct gm_fs *fs, gm_slot slot)
{
	gm_keeper_drop(fs->supervision.keeper, GM_KEPT_PROCESS, slot);
}

/* Return: its number in our PID namespace, or at most 0 if it has none or has ended. */
static pid_t pid_of(int pidfd)
{
	char path[48], line[128];
	pid_t pid = 0;
	FILE *info;

	snprintf(path, sizeof(path), "/proc/self/fdinfo/%d", pidfd);
	info = fopen(path, "re");
	while (info && fgets(line, sizeof(line), info))
		if (!strncmp(line, "Pid:", strlen("Pid:")))
			pid = (pid_t)strtol(line + strlen("Pid:"), NULL, 10);
	if (info)
		fclose(info);
	return pid;
}

int gm_peer_restore(struct gm_fs *fs, gm_slot slot, uid_t uid, struct gm_peer **peer)
{
	int pidfd = gm_keeper_take(fs->supervision.keeper, GM_KEPT_PROCESS, slot);
	pid_t pid = pidfd < 0 ? 0 : pid_of(pidfd);

	*peer = pid > 0 ? gm_peer_find(fs, pid) : NULL;
	if (pid > 0 && !*peer)
		return add(fs, pid, pidfd, uid, peer);
	if (*peer)
		(*peer)->refs++;
	if (pidfd >= 0)
		close(pidfd);
	if (pidfd >= 0 && !*peer)
		gm_peer_drop(fs, slot);
	return 0;
}

void gm_peer_put(struct gm_fs *fs, struct gm_peer *peer)
{
	gm_assert_held(&fs->tree.lock);
	if (!peer || --peer->refs)
		return;
	unlist(fs, peer);
	close(peer->pidfd);
	gm_quota_give(&fs->quotas, peer->payer, GM_QUOTA_PEERS, 1);
	free(peer);
}

int gm_peer_signal(const struct gm_peer *peer, int number)
{
	return syscall(SYS_pidfd_send_signal, peer->pidfd, number, NULL, 0) ? -errno : 0;
}

/* Permission. These are the rules of kill(2), applied to what /proc shows. */

/** struct descent - where one namespace lies below another. @owner: of the step below the upper. */
struct descent {
	bool within;
	uid_t owner;
};

/* @kind is "pid" or "user". */
static struct descent descend(const char *kind, pid_t upper, pid_t lower)
{
	struct descent found = { .owner = (uid_t)-1 };
	struct stat wanted, at;
	char path[64];
	int fd;

	snprintf(path, sizeof(path), "/proc/%d/ns/%s", upper, kind);
	if (stat(path, &wanted))
		return found;
	snprintf(path, sizeof(path), "/proc/%d/ns/%s", lower, kind);
	for (fd = open(path, O_RDONLY | O_CLOEXEC); fd >= 0;) {
		int below = fd;

		found.within =
			!fstat(fd, &at) && at.st_dev == wanted.st_dev && at.st_ino == wanted.st_ino;
		if (!found.within)
			ioctl(fd, NS_GET_OWNER_UID, &found.owner);
		fd = found.within ? -1 : ioctl(fd, NS_GET_PARENT);
		close(below);
	}
	return found;
}

static bool may_signal(const struct gm_caller *caller, pid_t pid)
{
	struct gm_credentials from, to;
	struct descent users;

	if (!gm_process_credentials(caller->thread, &from) || !gm_process_credentials(pid, &to))
		return false;
	/* A file server that acts for a user, by setfsuid(), has only that user's rights here. */
	if (caller->uid != from.effective)
		from = (struct gm_credentials){ .real = caller->uid, .effective = caller->uid };
	if (from.real == to.real || from.real == to.saved || from.effective == to.real ||
	    from.effective == to.saved)
		return true;
	users = descend("user", caller->thread, pid);
	return users.within && (from.has_cap_kill || users.owner == from.effective);
}

bool gm_peer_may_end(const struct gm_peer *peer, const struct gm_caller *caller)
{
	/* If it is still alive afterwards, what /proc said was about this process. */
	return caller->thread && descend("pid", caller->thread, peer->pid).within &&
	       may_signal(caller, peer->pid) && gm_peer_is_alive(peer) && !gm_peer_signal(peer, 0);
}
