// SPDX-License-Identifier: Apache-2.0
/* The requests that make a file a device: ioctl and poll. */
#include <errno.h>
#include <poll.h>
#include <string.h>

#include "fs/fuse/ops.h"
#include "fs/ioctl/ioctl.h"
#include "fs/sys/sys.h"

/* These may visit many thousands of files without once waiting in the core. */
static bool may_take_long(unsigned int command)
{
	return command == GPUMEM_IOC_RELEASE_ALL || command == GPUMEM_IOC_SWEEP ||
	       command == GPUMEM_IOC_PIN_SET || command == GPUMEM_IOC_UNPIN_SET;
}

/* The kernel copies as many bytes as the command says, in and out, and follows no pointer. */
static void op_ioctl(fuse_req_t req, fuse_ino_t id, unsigned int command, void *address,
		     struct fuse_file_info *info, unsigned int flags, const void *in,
		     size_t in_size, size_t out_size)
{
	uint64_t arg[GM_IOCTL_MAX / sizeof(uint64_t) + 1];
	struct gm_ioctl_call call = { .fs = gm_req_fs(req),
				      .caller = gm_req_caller(req),
				      .arg = arg };
	int err;

	if (!in_size || in_size != _IOC_SIZE(command) || out_size != in_size) {
		gm_reply_status(req, -ENOTTY);
		return;
	}
	if (!(flags & FUSE_IOCTL_DIR)) {
		call.file = gm_req_file(info);
		call.client = call.file->sys ? call.file->sys->client : NULL;
		call.caller.uid = call.file->uid;
	}
	memcpy(arg, in, in_size);
	if (may_take_long(command))
		gm_worker_park(call.caller.uid);
	call.op = gm_worker_begin(req);
	err = gm_ioctl(&call, command);
	gm_worker_end();
	fuse_reply_ioctl(req, err, arg, out_size);
}

static void op_poll(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info,
		    struct fuse_pollhandle *waiter)
{
	struct gm_file *file = gm_req_file(info);
	unsigned int ready = POLLIN | POLLRDNORM;

	if (file->sys && file->node->sys->has_events) {
		fuse_reply_poll(req, gm_sys_poll(gm_req_fs(req), file, waiter) ? ready : 0);
		return;
	}
	if (waiter)
		fuse_pollhandle_destroy(waiter);
	fuse_reply_poll(req, ready | POLLOUT | POLLWRNORM);
}

void gm_ops_init_ioctl(struct fuse_lowlevel_ops *ops)
{
	ops->ioctl = op_ioctl;
	ops->poll = op_poll;
}
