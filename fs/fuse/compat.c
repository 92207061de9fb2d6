// SPDX-License-Identifier: Apache-2.0
/*
 * Before 3.17, libfuse cannot ask for three things that the kernel has long offered: shared
 * mappings of direct I/O files, parallel direct writes and parallel lookups. There we set the bits
 * ourselves, as the replies go out. Only this file and replies.c know the wire format.
 */
#include "fs/fuse/compat.h"

#include <errno.h>
#include <linux/fuse.h>
#include <stddef.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define WRITE_KILL_SUIDGID (1u << 2)
#define NOTIFY_RESEND 7
#define INTERRUPT_BIT 1u /* in a request's number */

size_t gm_compat_write_header(void)
{
	return sizeof(struct fuse_in_header) + sizeof(struct fuse_write_in);
}

bool gm_compat_refuse(int device, const struct gm_request_head *request, int err)
{
	struct fuse_out_header refusal = { sizeof(refusal), err, request->number };

	return request->number && write(device, &refusal, sizeof(refusal)) > 0;
}

bool gm_compat_resend(int device)
{
	struct fuse_out_header notice = { sizeof(notice), NOTIFY_RESEND, 0 };

	return write(device, &notice, sizeof(notice)) > 0;
}

/* This answers an interrupt for the request with "try again", which needs the request to exist. */
bool gm_compat_is_waiting(int device, const struct gm_request_head *request)
{
	struct fuse_out_header again = { sizeof(again), -EAGAIN, request->number | INTERRUPT_BIT };

	return request->number && request->opcode != FUSE_INTERRUPT &&
	       (write(device, &again, sizeof(again)) > 0 || errno != ENOENT);
}

void gm_compat_hide_caller(void *request)
{
	((struct fuse_in_header *)request)->pid = 0;
}

static ssize_t receive_request(int fd, void *buffer, size_t size, void *context)
{
	return read(fd, buffer, size);
}

enum gm_request_kind gm_compat_kind(const void *request)
{
	const struct fuse_in_header *header = request;
	const struct fuse_write_in *write = (const void *)(header + 1);

	switch (header->opcode) {
	case FUSE_WRITE:
		return write->write_flags & FUSE_WRITE_CACHE ? GM_REQUEST_WRITE_BACK :
							       GM_REQUEST_DATA;
	case FUSE_READ:
		return GM_REQUEST_DATA;
	case FUSE_RELEASE:
	case FUSE_FORGET:
		return GM_REQUEST_RELEASE;
	case FUSE_LOOKUP:
	case FUSE_GETATTR:
	case FUSE_SETATTR:
	case FUSE_SETXATTR:
	case FUSE_CREATE:
	case FUSE_FLUSH:
	case FUSE_UNLINK:
		return GM_REQUEST_BRIEF;
	default:
		return GM_REQUEST_OTHER;
	}
}

/* No libfuse passes this flag on, but the request's header still lies just before @data. */
bool gm_compat_write_drops_setid(const char *data)
{
	struct fuse_write_in header;

	memcpy(&header, data - sizeof(header), sizeof(header));
	return header.write_flags & WRITE_KILL_SUIDGID;
}

/* From 3.18 on, FUSE_URING_ENABLE in the environment is enough to turn it on. */
void gm_compat_no_io_uring(struct fuse_conn_info *conn)
{
#ifdef FUSE_CAP_OVER_IO_URING
	gm_compat_want(conn, FUSE_CAP_OVER_IO_URING, false);
#endif
}

#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 17)

int gm_compat_mounted(struct fuse_session *session)
{
	return 0;
}

static ssize_t send_reply(int fd, struct iovec *iov, int count, void *context)
{
	return writev(fd, iov, count);
}

#define OPCODE_STATX 52

/*
 * A libfuse 3.18 that was built on a C library with no statx() never answers that request, and
 * stat(1) hangs. Once it is refused, the kernel asks for plain attributes instead.
 */
void gm_compat_process(struct fuse_session *session, void *request, size_t size)
{
	const struct gm_request_head *head = request;

	if (head->opcode == OPCODE_STATX &&
	    gm_compat_refuse(fuse_session_fd(session), head, -ENOSYS))
		return;
	fuse_session_process_buf(session, &(struct fuse_buf){ .mem = request, .size = size });
}

void gm_compat_want(struct fuse_conn_info *conn, unsigned int capability, bool want)
{
	if (want)
		fuse_set_feature_flag(conn, capability);
	else
		fuse_unset_feature_flag(conn, capability);
}

bool gm_compat_want_direct_mmap(struct fuse_conn_info *conn)
{
	return fuse_set_feature_flag(conn, FUSE_CAP_DIRECT_IO_ALLOW_MMAP);
}

void gm_compat_want_parallel_dirops(struct fuse_conn_info *conn)
{
	gm_compat_want(conn, FUSE_CAP_PARALLEL_DIROPS, true);
}

void gm_compat_parallel_writes(struct fuse_file_info *info)
{
	info->parallel_direct_writes = 1;
}

#else

/* Spelled out, since the kernel's headers may be older than the kernel. */
#define INIT_EXT (1u << 30) /* in flags: there is a flags2 */
#define INIT2_DIRECT_IO_ALLOW_MMAP (1u << 4)
#define OPEN_PARALLEL_DIRECT_WRITES (1u << 6)
enum {
	IN_FLAGS = 3,
	IN_FLAGS2 = 4,
	OUT_FLAGS = 3,
	OUT_FLAGS2 = 8
}; /* 32-bit words of INIT */

/* A request is handled and answered in the thread that read it. */
static __thread bool direct_mmap_offered;
static __thread uint32_t init_flags, init_flags2; /* to add to the reply */
static __thread enum {
	PATCH_NOTHING,
	PATCH_INIT,
	PATCH_OPEN
} next_reply;

static void patch(const struct iovec *body)
{
	uint32_t *words = body->iov_base;

	if (next_reply == PATCH_OPEN) {
		/* The replies to OPEN and to CREATE both end in this. */
		struct fuse_open_out *end = (void *)((char *)body->iov_base + body->iov_len);

		end[-1].open_flags |= OPEN_PARALLEL_DIRECT_WRITES;
	} else if (next_reply == PATCH_INIT && body->iov_len > OUT_FLAGS2 * sizeof(*words)) {
		words[OUT_FLAGS] |= init_flags;
		words[OUT_FLAGS2] |= init_flags2;
	}
}

static ssize_t send_reply(int fd, struct iovec *iov, int count, void *context)
{
	if (count == 2)
		patch(&iov[1]);
	next_reply = PATCH_NOTHING;
	return writev(fd, iov, count);
}

int gm_compat_mounted(struct fuse_session *session)
{
	return gm_compat_adopt(session, fuse_session_fd(session));
}

void gm_compat_process(struct fuse_session *session, void *request, size_t size)
{
	const struct fuse_in_header *header = request;
	const uint32_t *words = (const void *)(header + 1);

	if (header->opcode == FUSE_INIT)
		direct_mmap_offered = (words[IN_FLAGS] & INIT_EXT) &&
				      (words[IN_FLAGS2] & INIT2_DIRECT_IO_ALLOW_MMAP);
	fuse_session_process_buf(session, &(struct fuse_buf){ .mem = request, .size = size });
}

void gm_compat_want(struct fuse_conn_info *conn, unsigned int capability, bool want)
{
	if (want)
		conn->want |= conn->capable & capability;
	else
		conn->want &= ~capability;
}

bool gm_compat_want_direct_mmap(struct fuse_conn_info *conn)
{
	if (direct_mmap_offered) {
		next_reply = PATCH_INIT;
		init_flags |= INIT_EXT;
		init_flags2 |= INIT2_DIRECT_IO_ALLOW_MMAP;
	}
	return direct_mmap_offered;
}

/* libfuse accepts this capability, but leaves it out of its reply. */
void gm_compat_want_parallel_dirops(struct fuse_conn_info *conn)
{
	if (conn->capable & FUSE_CAP_PARALLEL_DIROPS) {
		next_reply = PATCH_INIT;
		init_flags |= FUSE_PARALLEL_DIROPS;
	}
}

void gm_compat_parallel_writes(struct fuse_file_info *info)
{
	next_reply = PATCH_OPEN;
}

#endif

int gm_compat_adopt(struct fuse_session *session, int fd)
{
	static const struct fuse_custom_io io = { .writev = send_reply, .read = receive_request };

	return fuse_session_custom_io(session, &io, fd);
}

/*
 * Only a store changes the size while a write is under way. This one has no bytes behind it, so it
 * fails with EFAULT after that, and changes no page. libfuse would print that failure.
 */
void gm_compat_extend(struct fuse_session *session, uint64_t id, uint64_t size)
{
	struct {
		struct fuse_out_header header;
		struct fuse_notify_store_out store;
	} message = { { .len = sizeof(message) + 1, .error = FUSE_NOTIFY_STORE },
		      { .nodeid = id, .offset = size - 1, .size = 1 } };
	struct iovec parts[] = { { &message, sizeof(message) }, { NULL, 1 } };

	(void)!writev(fuse_session_fd(session), parts, 2);
}
