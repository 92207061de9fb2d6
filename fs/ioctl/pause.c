// SPDX-License-Identifier: Apache-2.0
/* The ioctls of `gpumem pause` and `gpumem resume`. */
#include "fs/attach/pause.h"

#include <errno.h>
#include <string.h>

#include "fs/ioctl/ioctl.h"
#include "fs/tree/temp.h"

bool gm_program_is_paused(struct gm_fs *fs, const struct gm_node *root)
{
	const struct gm_peer *peer;
	bool paused;

	gm_tree_lock(&fs->tree);
	peer = gm_peer_find(fs, root->dir->maker);
	paused = peer && peer->paused;
	gm_tree_unlock(&fs->tree);
	return paused;
}

static int find_maker(const struct gm_ioctl_call *call)
{
	struct gpumem_ioc_pause *request = call->pause;
	struct gm_entry *entry;
	int err = gm_dir_find(call->fs->devices[request->device].dir, request->directory, &entry);

	if (err)
		return err;
	if (gm_temp_root(entry->node) != entry->node)
		return -ENOTDIR;
	if (!gm_fs_owns(call->fs, call->caller.uid, entry->node))
		return -EPERM;
	request->pid = (uint32_t)entry->node->dir->maker;
	return 0;
}

static int set_paused(const struct gm_ioctl_call *call, bool paused)
{
	struct gm_peer *peer = gm_peer_find(call->fs, (pid_t)call->pause->pid);

	if (!peer)
		return -ESRCH;
	if (peer->payer != call->caller.uid && !gm_fs_is_admin(call->fs, call->caller.uid))
		return -EPERM;
	if (paused && LIST_EMPTY(&peer->subscribers))
		return -EOPNOTSUPP;
	if (!(call->pause->flags & GPUMEM_IOC_DRY_RUN))
		gm_peer_pause(peer, paused);
	return 0;
}

static int steer(const struct gm_ioctl_call *call, bool paused)
{
	const struct gpumem_ioc_pause *request = call->pause;
	int err;

	if (!memchr(request->directory, 0, sizeof(request->directory)) ||
	    !request->pid == !*request->directory)
		return -EINVAL;
	gm_tree_lock(&call->fs->tree);
	err = (request->pid ? 0 : find_maker(call)) ?: set_paused(call, paused);
	gm_tree_unlock(&call->fs->tree);
	return err;
}

int gm_ioctl_pause(struct gm_ioctl_call *call)
{
	return steer(call, true);
}

int gm_ioctl_resume(struct gm_ioctl_call *call)
{
	return steer(call, false);
}
