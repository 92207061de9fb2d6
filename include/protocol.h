/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The attach socket: AF_UNIX, SOCK_SEQPACKET, in the host's byte order.
 *
 *   connect                                 <- the greeting
 *   REDEEM a ticket (GPUMEM_IOC_TICKET)     <- the number of an attachment, which holds nothing yet
 *   ACQUIRE some attachments, all or none   <- they are resident, and stay where they are
 *   EXPORT one, a batch at a time           <- its extents' descriptors, to map side by side
 *   RELEASE one                             <- it holds nothing again, and may be acquired anew
 *   FORGET one                              <- it is released if need be, and its number is void
 *
 * Each request but CANCEL gets one reply, with the same op and tag. Replies come in order, except
 * that later requests overtake an ACQUIRE that has to wait, so one thread's RELEASE can free memory
 * for another's ACQUIRE. A client that does not read its replies stalls only itself. Closing the
 * connection forgets everything, and a message of the wrong length or version closes it.
 *
 * An attachment that is not acquired does not keep its file alive, so keep the file open until the
 * first ACQUIRE is answered. Later ones need no descriptor and no path.
 *
 * GPUMEM_IOC_INFO names the socket. The default name depends only on the mount point, and its
 * folder is never removed, so both outlast a restart. A client that sees the folder elsewhere looks
 * for the same name in it.
 */
#ifndef GM_INCLUDE_PROTOCOL_H
#define GM_INCLUDE_PROTOCOL_H

#include <stdint.h>

#define GM_WIRE_VERSION 1
#define GM_WIRE_MAX_ACQUIRE 4096u /* attachments in one request */
#define GM_WIRE_MAX_FDS 64u /* in one reply */
#define GM_WIRE_MAX_WAITING 16u /* waiting ACQUIREs per connection; further ones do not wait */
/* Per user; fewer if the daemon is short of descriptors. */
#define GM_WIRE_MAX_CONNECTIONS 1024u
#define GM_WIRE_NOBODY UINT32_MAX

/* Any request may fail with -EINVAL (flags, counts), -ENOMEM, or -EOPNOTSUPP (an unknown op). */
enum gm_wire_op {
	/* -EUSERS past the user's limit, or -ENFILE; the connection is then closed. */
	GM_WIRE_GREETING,
	/* @secret. -EACCES if it is unknown, used or expired; -EDQUOT past GPUMEM_IOC_MAX_HOLDS. */
	GM_WIRE_REDEEM,
	/*
	 * Followed by @count struct gm_wire_wish. -ESTALE if a file is gone, or its generation or
	 * version is not the expected one; -EBADF for an attachment that is unknown, listed twice
	 * or not released; -ENOSPC; -EINTR; -EIO.
	 */
	GM_WIRE_ACQUIRE,
	/* @id, and up to @count extents from @first on. -EBADF unless it is acquired. */
	GM_WIRE_EXPORT,
	/*
	 * @id. -EBADF unless it is acquired. The client must unmap it first. When the reply
	 * arrives, mmap()s of the file show what the GPU wrote.
	 */
	GM_WIRE_RELEASE,
	/* @id. -EBADF if it is unknown or being acquired. */
	GM_WIRE_FORGET,
	/* Makes the waiting ACQUIRE with the same @tag fail with -EINTR, if it is still waiting. */
	GM_WIRE_CANCEL,
};

#define GM_WIRE_TIMEOUT 1u /* ACQUIRE: wait for memory for @timeout_ms, not the mount's wait= */

/** struct gm_wire_request - unused fields are zero. @tag: any value; the reply repeats it. */
struct gm_wire_request {
	uint16_t version, op;
	uint32_t flags;
	uint64_t tag;
	uint64_t id;
	uint32_t first, count;
	uint64_t timeout_ms;
	uint8_t secret[16];
};

#define GM_WIRE_UNCHANGED 1u /* the contents must still be at @version, with no writer attached */

/** struct gm_wire_wish - one attachment in an ACQUIRE. @generation: the expected one, or 0. */
struct gm_wire_wish {
	uint64_t id;
	uint64_t generation, version;
	uint32_t flags, reserved;
};

/**
 * struct gm_wire_reply - every message from the daemon.
 * @error: 0 or a negative errno
 * @instance: the daemon's, as in the ticket
 * @failed: for ACQUIRE: the index of the attachment that failed, or GM_WIRE_NOBODY
 * @id: for REDEEM: the attachment's number; never 0, and never used twice on a connection
 * @handle: for EXPORT, as are all the fields below
 * @version: also for RELEASE and FORGET: the version of the contents after the attachment ends
 * @start: where the file's first byte lies in the first extent
 * @extents: how many there are in all: 0 for an empty file. They cover @start + @size, and their
 *	number and sizes may differ from one ACQUIRE to the next.
 * @span: the sum of their sizes
 * @count: the descriptors that come with this message, in order, and the @sizes that are set
 */
struct gm_wire_reply {
	uint16_t wire_version, op;
	int32_t error;
	uint64_t tag;
	uint64_t instance;
	uint64_t id;
	uint64_t handle, generation, version, size, span;
	uint32_t start, extents;
	uint32_t failed, count;
	uint64_t sizes[GM_WIRE_MAX_FDS];
};

#endif
