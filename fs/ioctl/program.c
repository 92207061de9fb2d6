// SPDX-License-Identifier: Apache-2.0
/*
 * Programs under `gpumem run`, and the limit that one shares with its children. A program says when
 * it has freed memory, since deleting or renaming its file does not take the memory from it. It
 * could lie, but it could also not ask for a limit; user_size= is the one that binds.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/param.h>

#include "fs/ioctl/ioctl.h"
#include "fs/tree/priority.h"

static uint64_t group_used(const struct gm_fs *fs, const struct gm_program *own,
			   unsigned int device)
{
	const struct gm_program *program;
	uint64_t used = 0;

	if (!own->group)
		return own->used[device];
	LIST_FOREACH(program, &fs->programs, link)
		if (program->group == own->group && program->uid == own->uid)
			used += program->used[device];
	return used;
}

int gm_ioctl_program(struct gm_ioctl_call *call)
{
	struct gpumem_ioc_program *request = call->program;
	struct gm_fs *fs = call->fs;
	struct gm_program *program;

	if (request->priority > GM_PRIORITY_MOST || request->priority < -GM_PRIORITY_MOST)
		return -EINVAL;
	if (request->priority > 0 && !gm_fs_is_admin(fs, call->caller.uid))
		return -EPERM;
	gm_tree_lock(&fs->tree);
	program = call->client->program;
	if (!program) {
		program = calloc(1, sizeof(*program) + fs->device_count * sizeof(*program->used));
		if (program)
			LIST_INSERT_HEAD(&fs->programs, program, link);
		call->client->program = program;
	}
	if (program) {
		program->uid = call->caller.uid;
		program->priority = (int)request->priority;
		program->group = request->group;
		program->limit = request->limit;
		program->used[request->device] -=
			MIN(request->freed, program->used[request->device]);
		request->used = group_used(fs, program, request->device);
	}
	gm_tree_unlock(&fs->tree);
	return program ? 0 : -ENOMEM;
}

int gm_program_charge(const struct gm_ioctl_call *call, unsigned int device, uint64_t bytes)
{
	struct gm_program *program;
	int err = 0;

	gm_tree_lock(&call->fs->tree);
	program = call->client->program;
	if (program && program->limit &&
	    bytes > program->limit - MIN(group_used(call->fs, program, device), program->limit))
		err = -EDQUOT;
	else if (program)
		program->used[device] += bytes;
	gm_tree_unlock(&call->fs->tree);
	return err;
}

void gm_program_refund(const struct gm_ioctl_call *call, unsigned int device, uint64_t bytes)
{
	struct gm_program *program;

	gm_tree_lock(&call->fs->tree);
	program = call->client->program;
	if (program)
		program->used[device] -= MIN(bytes, program->used[device]);
	gm_tree_unlock(&call->fs->tree);
}

void gm_program_adopt(const struct gm_ioctl_call *call, struct gm_node *root)
{
	gm_tree_lock(&call->fs->tree);
	if (call->client->program && call->client->program->priority)
		root->priority = (int16_t)call->client->program->priority;
	gm_tree_unlock(&call->fs->tree);
}

void gm_program_free(struct gm_program *program)
{
	if (program)
		LIST_REMOVE(program, link);
	free(program);
}
