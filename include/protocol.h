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
 * for another's ACQUIRE. After a SUBSCRIBE they may overtake any ACQUIRE or LEASE. A client that
 * does not read its replies stalls only itself. Closing the connection forgets everything, and a
 * message of the wrong length or version closes it.
 *
 * An attachment that is not acquired does not keep its file alive, so keep the file open until the
 * first ACQUIRE is answered. Later ones need no descriptor and no path.
 *
 * Leases are attachments that the daemon may ask the client to release; see "DOC: Leases" below.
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
	/*
	 * The reply has @count 2 and two descriptors: a SOCK_SEQPACKET socket for recalls, and a
	 * sparse memfd, sealed in size, of GM_WIRE_MAX_LEASES struct gm_wire_record. Asking again
	 * replaces both, and is -EBUSY if the connection has a lease. The socket counts as one
	 * more connection of the user: -EUSERS or -ENFILE.
	 */
	GM_WIRE_SUBSCRIBE,
	/*
	 * Makes @id a lease, acquired or not, with the record number @first. It needs no room. The
	 * reply describes the file as for EXPORT, but with no extents, and @span is the most that
	 * it can ever map. With GM_WIRE_START, the file's start first becomes @count, which is less
	 * than a granule; its bytes move if need be, and its generation stays.
	 *
	 * -EBADF if @id is unknown, being acquired or a lease already; -EINVAL before SUBSCRIBE, or
	 * if the record is out of range; -ESTALE if the file is gone; -EBUSY if the start has to
	 * change while anyone has the file attached or leased.
	 */
	GM_WIRE_LEASE,
	/*
	 * Makes the lease @id a plain attachment again: a firm hold if it is acquired, and released
	 * if not. A recall of it is void. The reply has @version. -EBADF unless it is a lease that
	 * no waiting ACQUIRE names; -EDQUOT, with no change, past user_hold=.
	 */
	GM_WIRE_UNLEASE,
};

#define GM_WIRE_TIMEOUT 1u /* ACQUIRE: wait for memory for @timeout_ms, not the mount's wait= */
#define GM_WIRE_START 2u /* LEASE */
#define GM_WIRE_OFFERS 4u /* ACQUIRE of leases: offer each one as its file arrives */
#define GM_WIRE_TAKE 8u /* ACQUIRE of one lease: accept its offer */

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
#define GM_WIRE_OUTER 2u /* not asked for: the caller is inside a use of it */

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

/**
 * DOC: Leases
 *
 * Acquired or not, a lease keeps its file alive and fixes its size. FORGET ends it in any state,
 * unless a waiting ACQUIRE names it. A lease has a "serial": LEASE sets it to 1 if the attachment
 * is acquired and to 0 if not, and each successful ACQUIRE that asks for the lease adds 1. Both
 * ends count it, which settles every race between the two sockets.
 *
 * ACQUIRE. The items that it asks for are all leases or all plain attachments, else -EINVAL. A
 * lease may be asked for in any state: released, acquired, recalled, or named by other waiting
 * ACQUIREs. While the request waits, the leases that it asks for can be recalled and RELEASEd as
 * usual. On success all are acquired, and the client has begun a use of them. Items with
 * GM_WIRE_OUTER are attachments of either kind that stay mapped until the reply. Those that are
 * acquired count towards whether the request could ever fit, and make it a nested one if any is a
 * lease. No attachment is listed twice, and no item has a generation or GM_WIRE_UNCHANGED. A
 * timeout of UINT32_MAX or more has no limit. The errors are:
 *
 *   -ENOSPC   at once if it could never fit, or else at the timeout
 *   -EDEADLK  only the outer leases of other waiting requests are in the way
 *   -ESTALE   a file was deleted; @failed says which
 *   -EAGAIN   it would have to wait, and too many requests wait already; the client asks again
 *
 * After an error, the bytes of the reply's @sizes may hold "cause; remedy", ended by a NUL: the
 * sizes that do not fit, or what is in the way.
 *
 * Recalls. The daemon sends a struct gm_wire_recall for an acquired lease, and the client sends the
 * same message back at once, to show that it is alive. It does so even for a lease that it has
 * released since. The recall then stands, through any further ACQUIRE, until the lease is released.
 *
 * Offers let a client map some files while the rest are being swapped in. Once an ACQUIRE with
 * GM_WIRE_OFFERS is sure of its room, the daemon may send a struct gm_wire_recall with the serial 0
 * for a lease whose file has arrived. The client sends that back too. It may then ACQUIRE that
 * lease alone with GM_WIRE_TAKE, which never waits for room, and fails with -EAGAIN if the offer
 * has lapsed. The lease is then acquired like any other, even if the first request goes on to fail.
 *
 * RELEASE of a lease has the low 32 bits of the client's serial in @first. If the daemon's serial
 * differs, the reply to an ACQUIRE has crossed the request. It then fails with -EAGAIN, the lease
 * stays acquired, and the client releases it after that use. A RELEASE needs no recall.
 */

#define GM_WIRE_MAX_LEASES 65536u /* records per connection */

/**
 * struct gm_wire_recall - the only message on the recall socket, in both directions.
 * @id: the lease
 * @serial: its serial when the daemon sent this, or 0 for an offer
 * @patience_ms: the mount's recall= option
 */
struct gm_wire_recall {
	uint64_t id, serial;
	uint32_t patience_ms, reserved;
};

#define GM_WIRE_DELETED 1u /* the file has been deleted (not replaced), so no new use begins */

/**
 * struct gm_wire_record - what a client publishes about one lease. Each field is read and written
 * atomically. The client resets the record before LEASE. The daemon trusts none of it.
 * @uses: how many are under way
 * @flags: written by the daemon, before the unlink returns
 * @ended: how many uses have ended
 * @last_ns: when the last one ended, on the client's CLOCK_MONOTONIC, or 0
 */
struct gm_wire_record {
	uint32_t uses, flags;
	uint64_t ended, last_ns;
	uint64_t reserved[5];
};

#endif
