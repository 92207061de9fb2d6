// SPDX-License-Identifier: Apache-2.0
/* The ioctls about one file. Unlike the xattrs, they hold no lock of the kernel's as they wait. */
#include <errno.h>

#include "fs/fuse/invalidate.h"
#include "fs/ioctl/ioctl.h"
#include "fs/tree/control.h"
#include "fs/tree/label.h"
#include "fs/tree/temp.h"
#include "fs/tree/priority.h"

_Static_assert(GM_RESIDENT == GPUMEM_IOC_RESIDENT && GM_PARTIAL == GPUMEM_IOC_PARTIAL &&
		       GM_SWAPPED == GPUMEM_IOC_SWAPPED,
	       "the states are passed on as they are");

/* Deleting a program's file leaves it the memory, which it may still map, label and release. */
static bool is_findable(const struct gm_ioctl_call *call, struct gm_node *node)
{
	return node->nlink || (call->client && call->client->program.file &&
			       gm_label_get(node, &(struct gm_label){ 0 }));
}

int gm_ioctl_find(const struct gm_ioctl_call *call, uint64_t handle, uint64_t generation,
		  struct gm_node **out)
{
	struct gm_node *node = gm_node_find(&call->fs->tree, handle);
	struct gm_alloc_stat stat;

	if (!node || !is_findable(call, node))
		return -ENOENT;
	if (!gm_fs_owns(call->fs, call->caller.uid, node))
		return -EACCES;
	gm_alloc_stat(node->alloc, &stat);
	*out = node;
	if (stat.discarded)
		return -ENOENT;
	return generation && generation != stat.generation ? -ESTALE : 0;
}

static uint32_t status_of(const struct gm_node *node, const struct gm_alloc_stat *stat)
{
	return (stat->pin ? GPUMEM_IOC_STATUS_PIN : 0) |
	       (stat->deleted ? GPUMEM_IOC_STATUS_DELETED : 0) |
	       (gm_temp_root(node) ? GPUMEM_IOC_STATUS_TEMPORARY : 0) |
	       (stat->finalized ? GPUMEM_IOC_STATUS_FINALIZED : 0) |
	       (node->share_readers ? GPUMEM_IOC_STATUS_SHARED : 0);
}

int gm_ioctl_stat(struct gm_ioctl_call *call)
{
	struct gm_alloc_stat stat;

	gm_tree_lock(&call->fs->tree);
	gm_alloc_stat(call->node->alloc, &stat);
	*call->stat = (struct gpumem_ioc_stat){
		.device = stat.device,
		.handle = stat.handle,
		.generation = stat.generation,
		.size = stat.size,
		.granted = stat.granted,
		.resident_bytes = stat.resident_bytes,
		.version = stat.version,
		.idle_ms = stat.idle_ms,
		.start = stat.start,
		.state = stat.state,
		.status = status_of(call->node, &stat),
		.uid = stat.uid,
		.pins = stat.pins,
		.attaches = stat.attaches,
		.writers = stat.writers,
	};
	gm_tree_unlock(&call->fs->tree);
	return 0;
}

int gm_ioctl_pin(struct gm_ioctl_call *call)
{
	call->op->priority = gm_node_priority(call->node);
	return gm_alloc_pin(call->op, call->node->alloc);
}

int gm_ioctl_unpin(struct gm_ioctl_call *call)
{
	gm_alloc_unpin(call->node->alloc);
	return 0;
}

int gm_ioctl_prefetch(struct gm_ioctl_call *call)
{
	call->op->priority = gm_node_priority(call->node);
	return gm_alloc_prefetch(call->op, call->node->alloc);
}

int gm_ioctl_evict(struct gm_ioctl_call *call)
{
	return gm_alloc_evict(call->op, call->node->alloc);
}

int gm_ioctl_set_start(struct gm_ioctl_call *call)
{
	if (call->request->value > UINT32_MAX)
		return -EINVAL;
	return gm_alloc_set_start(call->op, call->node->alloc, (uint32_t)call->request->value);
}

int gm_ioctl_share(struct gm_ioctl_call *call)
{
	int err;

	if (call->request->value > 1)
		return -EINVAL;
	err = gm_control_share(call->fs, call->node, call->caller.uid, call->request->value);
	if (!err)
		gm_fs_invalidate(call->fs, call->node);
	return err;
}

/* The driver cannot export memory read-only, so even a read-only attach lets its holder write. */
static int check_attach(const struct gm_ioctl_call *call, bool writable)
{
	bool allowed;

	if (call->client || gm_file_is_writable(call->file))
		return 0;
	gm_tree_lock(&call->fs->tree);
	allowed = call->node->share_readers || gm_fs_owns(call->fs, call->caller.uid, call->node);
	gm_tree_unlock(&call->fs->tree);
	if (!allowed)
		return -EACCES;
	return writable ? -EBADF : 0;
}

int gm_ioctl_ticket(struct gm_ioctl_call *call)
{
	struct gpumem_ioc_ticket *ticket = call->ticket;
	bool writable = ticket->flags & GPUMEM_IOC_WRITABLE;
	struct gm_alloc_stat stat;
	int err = check_attach(call, writable);

	if (err)
		return err;
	gm_alloc_stat(call->node->alloc, &stat);
	ticket->handle = stat.handle;
	ticket->instance = call->fs->instance;
	return gm_ticket_issue(&call->fs->tickets, call->caller.uid,
			       (struct gm_right){ stat.handle, writable }, ticket->secret);
}
