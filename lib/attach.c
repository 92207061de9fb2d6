// SPDX-License-Identifier: Apache-2.0
/*
 * From a file to a buffer: an ioctl gives a ticket, the socket trades it for an attachment, and
 * the attachment is made resident and mapped. The file stays open until then, which keeps it alive.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/lease.h"

/* Flags beside the caller's. */
#define MARGIN 0x40000000u /* reserve spare addresses for gpumem_rebind() */
#define BARE 0x80000000u /* only redeem the ticket */

#define CALLERS_FLAGS (GPUMEM_WRITE | GPUMEM_SWAPPABLE)

static struct gpumem_buffer *new_buffer(struct gpumem *mount, struct gm_session *session,
					const char *name)
{
	size_t length = strlen(name);
	struct gpumem_buffer *buffer = calloc(1, sizeof(*buffer) + length + 1);

	if (!buffer)
		return NULL;
	memcpy(buffer->name, name, length);
	buffer->mount = mount;
	buffer->session = session;
	gm_process_lock();
	mount->refs++;
	session->refs++;
	gm_process_unlock();
	return buffer;
}

static int redeem(struct gpumem_buffer *buffer, const struct gpumem_ioc_ticket *ticket)
{
	struct gm_call call = { .request.op = GM_WIRE_REDEEM };
	int err = gm_wire_connect(buffer->mount, buffer->session);

	if (err)
		return err;
	memcpy(call.request.secret, ticket->secret, sizeof(ticket->secret));
	err = gm_wire_call(buffer->session, &call);
	if (err == -EACCES)
		return gm_error_say(-ETIMEDOUT, buffer->name,
				    "the ticket to attach it expired; try again");
	if (!err)
		buffer->id = call.reply.id;
	return gm_error(err, buffer->name);
}

static int hold(struct gpumem_buffer *buffer)
{
	const struct gm_wire_wish item = { .id = buffer->id };
	struct gm_call call = { .request = { .op = GM_WIRE_ACQUIRE, .count = 1 }, .items = &item };

	return gm_error(gm_wire_call(buffer->session, &call), buffer->name);
}

static int lease(struct gpumem_buffer *buffer)
{
	struct gm_call call = { 0 };
	int err = gm_lease_make(buffer, false, &call) ?: gm_card_enter(buffer->card, buffer->name);

	if (err)
		return err;
	buffer->flags |= GPUMEM_BUFFER_SWAPPABLE;
	err = gm_mapping_reserve(buffer, &call.reply);
	gm_card_leave(buffer->card);
	return err;
}

/* Redeem the ticket first, because starting a GPU can take so long that the ticket expires. */
static int fill(struct gpumem_buffer *buffer, const struct gpumem_ioc_ticket *ticket,
		unsigned int flags)
{
	int err = redeem(buffer, ticket);

	if (!err)
		err = gm_card_of_device(buffer->mount, buffer->session,
					gpumem_buffer_device(buffer), &buffer->card);
	if (err || flags & BARE)
		return err;
	if (buffer->card->host_pointers)
		buffer->flags |= GPUMEM_BUFFER_HOST;
	err = gm_card_retain(buffer->card, buffer->name);
	if (!err)
		err = gm_mapping_add_grant(buffer, buffer->card->ordinal);
	if (err)
		return err;
	return flags & GPUMEM_SWAPPABLE ? lease(buffer) : hold(buffer) ?: gm_mapping_make(buffer);
}

static int attach_ticket(struct gpumem *mount, struct gm_session *session, const char *name,
			 const struct gpumem_ioc_ticket *ticket, unsigned int flags,
			 struct gpumem_buffer **result)
{
	struct gpumem_buffer *buffer = new_buffer(mount, session, name);
	int err;

	if (!buffer)
		return gm_error(-ENOMEM, name);
	buffer->handle = ticket->handle;
	if (ticket->flags & GPUMEM_IOC_WRITABLE)
		buffer->flags = GPUMEM_BUFFER_WRITABLE;
	buffer->margin = flags & MARGIN;
	err = fill(buffer, ticket, flags);
	if (err) {
		gm_attachment_end(buffer, 0);
		return err;
	}
	if (!(flags & BARE))
		gm_attachment_list(buffer);
	*result = buffer;
	return 0;
}

static struct gpumem_ioc_ticket blank_ticket(uint64_t handle, unsigned int flags)
{
	return (struct gpumem_ioc_ticket){
		.flags = flags & GPUMEM_WRITE ? GPUMEM_IOC_WRITABLE : 0,
		.handle = handle,
	};
}

/* A ticket from a different daemon means that ours restarted, or the file is in another mount. */
static int session_of(struct gpumem *mount, const char *name, uint64_t instance,
		      struct gm_session **session)
{
	for (int verify = 0; verify <= 1; verify++) {
		int err = gm_session_get(mount, verify, session);

		if (err || (*session)->info.instance == instance)
			return err;
		gm_session_put(*session);
	}
	return gm_error_say(-EXDEV, name, "not in the mount at %s; open the mount that holds it",
			    mount->root);
}

static int attach_file(struct gpumem *mount, int fd, const char *name, unsigned int flags,
		       struct gpumem_buffer **buffer)
{
	struct gpumem_ioc_ticket ticket = blank_ticket(0, flags);
	struct gm_session *session;
	int err = gm_file_ioctl(fd, name, GPUMEM_IOC_TICKET, &ticket);

	if (!err)
		err = session_of(mount, name, ticket.instance, &session);
	if (err)
		return err;
	err = attach_ticket(mount, session, name, &ticket, flags | MARGIN, buffer);
	gm_session_put(session);
	return err;
}

int gpumem_attach(struct gpumem *mount, const char *path, unsigned int flags,
		  struct gpumem_buffer **buffer)
{
	struct gm_fd fd;
	int err = gm_file_open(&fd, path, flags & GPUMEM_WRITE ? O_RDWR : O_RDONLY);

	if (err)
		return err;
	err = gm_error_flags(flags, CALLERS_FLAGS, path) ?:
		      attach_file(mount, fd.number, path, flags, buffer);
	gm_fd_close(&fd);
	return err;
}

static struct gm_name name_of_fd(int fd)
{
	struct gm_name name = { "" };
	char link[32];

	snprintf(link, sizeof(link), GM_FD_PATH, fd);
	if (readlink(link, name.text, PATH_MAX - 1) <= 0)
		snprintf(name.text, sizeof(name.text), "%s", link);
	return name;
}

int gpumem_attach_fd(struct gpumem *mount, int fd, unsigned int flags,
		     struct gpumem_buffer **buffer)
{
	const struct gm_name name = name_of_fd(fd);

	return gm_error_flags(flags, CALLERS_FLAGS, name.text) ?:
		       attach_file(mount, fd, name.text, flags, buffer);
}

int gm_attach_bare(const struct gpumem_buffer *like, int fd, struct gpumem_buffer **buffer)
{
	return attach_file(like->mount, fd, name_of_fd(fd).text,
			   BARE | (like->flags & GPUMEM_BUFFER_WRITABLE ? GPUMEM_WRITE : 0),
			   buffer);
}

int gm_attach_own(struct gpumem *mount, const char *name, uint64_t handle, unsigned int flags,
		  struct gpumem_buffer **buffer)
{
	struct gpumem_ioc_ticket ticket = blank_ticket(handle, flags);
	struct gm_session *session;
	int err = gm_error_flags(flags, CALLERS_FLAGS, name);

	if (!err)
		err = gm_control(mount, name, GPUMEM_IOC_TICKET, &ticket, &session);
	if (err)
		return err;
	err = attach_ticket(mount, session, name, &ticket, flags, buffer);
	gm_session_put(session);
	return err;
}

int gpumem_attach_handle(struct gpumem *mount, uint64_t handle, unsigned int flags,
			 struct gpumem_buffer **buffer)
{
	return gm_attach_own(mount, gm_name_handle(mount, handle).text, handle, flags, buffer);
}

static int shape(int fd, const char *path, uint64_t size, uint32_t start)
{
	int err = 0;

	if (start)
		err = gm_file_ioctl(fd, path, GPUMEM_IOC_SET_START,
				    &(struct gpumem_ioc_file){ .value = start });
	if (!err && size > INT64_MAX)
		return gm_error(-EFBIG, path);
	if (!err && ftruncate(fd, (off_t)size))
		return gm_error(gm_errno(), path);
	return err;
}

int gpumem_create(struct gpumem *mount, const char *path, uint64_t size, uint32_t start,
		  unsigned int mode, struct gpumem_buffer **buffer)
{
	int err, device = gpumem_device_of_path(mount, path);
	struct gm_fd fd;

	/* If only a subfolder of the mount is bind-mounted, the path does not show the device. */
	if (device < 0 && device != -ENODEV)
		return device;
	err = gm_fd_open(&fd, path, O_RDWR | O_CREAT | O_EXCL, mode);
	if (err)
		return err == -EPERM && device < 0 ? device : gm_error_making(err, path);
	gm_use_pause();
	err = shape(fd.number, path, size, start);
	gm_use_resume();
	if (!err && buffer)
		err = attach_file(mount, fd.number, path, GPUMEM_WRITE, buffer);
	if (err)
		unlink(path);
	gm_fd_close(&fd);
	return err;
}
