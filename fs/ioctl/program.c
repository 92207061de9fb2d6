// SPDX-License-Identifier: Apache-2.0
/*
 * Programs under `gpumem run`: their priority, their files' labels, and the limit that one shares
 * with its children. Deleting or renaming a file does not take the memory from its program, so it
 * counts until the program releases it or it is freed. A program could lie, but it could also not
 * ask for a limit; user_size= is the one that binds.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "fs/ioctl/ioctl.h"
#include "fs/tree/label.h"
#include "fs/tree/priority.h"

static struct gm_group group_of(const struct gm_ioctl_call *call, unsigned int device)
{
	return (struct gm_group){ call->client->program.group, call->caller.uid, device };
}

static bool is_valid(int64_t priority, uint64_t group, uint64_t limit)
{
	return priority >= -GM_PRIORITY_MOST && priority <= GM_PRIORITY_MOST && (group || !limit);
}

/* It needs the client's lock and the tree's. */
static int announce(struct gm_fs *fs, struct gm_client *client,
		    const struct gm_program_record *program)
{
	int err = 0;

	if (!memcmp(program, &client->program, sizeof(*program)))
		return 0;
	if (!client->program_slot)
		err = gm_journal_reserve(fs->supervision.journal, sizeof(*program),
					 &client->program_slot);
	if (err)
		return err;
	for (unsigned int i = 0; i < fs->device_count; i++)
		if (client->roots[i] && program->priority != client->program.priority)
			GM_NODE_SET(&fs->tree, client->roots[i], priority,
				    (int16_t)program->priority);
	client->program = *program;
	gm_batch_put(&fs->tree.batch, client->program_slot, GM_RECORD_PROGRAM, program,
		     sizeof(*program), 0);
	return 0;
}

int gm_ioctl_program(struct gm_ioctl_call *call)
{
	struct gpumem_ioc_program *request = call->program;
	const struct gm_program_record program = {
		.group = request->group,
		.limit = request->limit,
		.file = call->file->number,
		.priority = (int32_t)request->priority,
		.swappable = !!(request->flags & GPUMEM_IOC_SWAPPABLE),
	};
	struct gm_tree *tree = &call->fs->tree;
	struct gm_group group;
	int err;

	if (!is_valid(request->priority, request->group, request->limit))
		return -EINVAL;
	if (request->priority > 0 && !gm_fs_is_admin(call->fs, call->caller.uid))
		return -EPERM;
	gm_mutex_lock(&call->client->lock);
	gm_tree_lock(tree);
	err = announce(call->fs, call->client, &program);
	group = group_of(call, request->device);
	request->used = gm_group_used(tree, &group);
	gm_tree_unlock(tree);
	gm_mutex_unlock(&call->client->lock);
	return err;
}

static int restore(void *context, struct gm_record record)
{
	const struct gm_program_record saved = GM_RECORD_HEAD(gm_program_record, record);
	struct gm_client *client = gm_client_find(context, saved.file);

	if (!client || client->program_slot || !is_valid(saved.priority, saved.group, saved.limit))
		return -EUCLEAN;
	client->program = saved;
	client->program_slot = record.slot;
	return 0;
}

int gm_programs_restore(struct gm_fs *fs)
{
	return gm_records_each(fs->supervision.journal, GM_RECORD_PROGRAM, restore, fs);
}

int gm_program_charge(const struct gm_ioctl_call *call, const struct gm_node *root,
		      struct gm_node *node, uint64_t bytes)
{
	const struct gm_program_record *program = &call->client->program;
	struct gm_tree *tree = &call->fs->tree;
	struct gm_label label;
	uint64_t used;
	int err = 0;

	gm_tree_lock(tree);
	label = (struct gm_label){
		.group = group_of(call, node->device),
		.charged = program->group ? bytes : 0,
		.pid = root->dir->maker,
		.swappable = program->swappable,
	};
	used = gm_group_used(tree, &label.group);
	if (program->limit && (used > program->limit || bytes > program->limit - used))
		err = -EDQUOT;
	else if (program->file)
		err = gm_label_set(tree, node, &label);
	gm_tree_unlock(tree);
	return err;
}

/* If the label cannot be stored, the file counts until it is freed. */
void gm_program_refund(const struct gm_ioctl_call *call)
{
	struct gm_label label;

	if (!gm_label_get(call->node, &label) || !label.charged ||
	    label.group.id != call->client->program.group)
		return;
	label.charged = 0;
	gm_label_set(&call->fs->tree, call->node, &label);
}

int gm_ioctl_label(struct gm_ioctl_call *call)
{
	const struct gpumem_ioc_label *request = call->label;
	struct gm_tree *tree = &call->fs->tree;
	struct gm_label label;
	int err = -EPERM;

	if (!gm_label_is_plain(request->allocator, sizeof(label.allocator)) ||
	    !gm_label_is_plain(request->reason, sizeof(label.reason)))
		return -EINVAL;
	gm_tree_lock(tree);
	if (gm_label_get(call->node, &label)) {
		if (request->address)
			label.address = request->address == UINT64_MAX ? 0 : request->address;
		label.sequence = request->sequence ?: label.sequence;
		if (*request->allocator)
			stpcpy(label.allocator, request->allocator);
		if (*request->reason)
			stpcpy(label.reason, request->reason);
		err = gm_label_set(tree, call->node, &label);
	}
	gm_tree_unlock(tree);
	return err;
}
