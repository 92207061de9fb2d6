// SPDX-License-Identifier: Apache-2.0
/*
 * One connection to the attach socket, over a socket pair, against a model of include/protocol.h.
 * Each message is a byte that says how to send it, a request, and an ACQUIRE's items. A secret
 * cannot be guessed, so a small first byte stands for a fresh ticket. A LEASE's secret is
 * what the client claims in the lease's record.
 */
#include <errno.h>
#include <sys/socket.h>

#include "fs/attach/connection.h"
#include "include/protocol.h"
#include "tests/fuzz/daemon.h"

#define MAX_MESSAGES 32
#define MAX_ITEMS 8
#define FILES 5
#define PING 0xffff /* an unknown op, which is answered at once */

/* The first byte */
#define AS_IT_IS 0x80 /* neither the version nor the length is put right */
#define SHORT 0x40 /* with that: by how many bytes is in the low bits */
#define MEND 0x01 /* bring the numbers into range */

/* The last two do not fit on their device together, so asking for both waits. */
#define SMALL_LIMIT (3 * DAEMON_GRANULE)
static const size_t sizes[FILES] = { 0, 1000, 2 * DAEMON_GRANULE + 1, DAEMON_GRANULE + 1,
				     DAEMON_GRANULE + 2 };

enum slot_state {
	UNKNOWN,
	IS_RELEASED,
	IS_ACQUIRED,
	UNSURE /* an ACQUIRE that had to wait has named it */
};

struct message {
	struct gm_wire_request request;
	struct gm_wire_wish items[MAX_ITEMS];
};

struct session {
	int fd;
	int subscribed[2]; /* the descriptors from SUBSCRIBE, or -1 */
	struct gm_file *files[FILES];
	struct model_slot {
		enum slot_state state;
		size_t file;
		bool leased, was_leased;
		uint32_t serial;
	} slots[MAX_MESSAGES + 1]; /* by number; the first is for all that are unknown */
	uint64_t last_id;
	unsigned int waiting; /* ACQUIREs that have no reply yet */
};

static struct model_slot *slot_of(struct session *session, uint64_t id)
{
	return &session->slots[id <= session->last_id ? id : 0];
}

/* @kept: NULL, or two descriptors to exchange for those of the message. */
static unsigned int close_descriptors(struct msghdr *message, int *kept)
{
	struct cmsghdr *header = CMSG_FIRSTHDR(message);
	unsigned int count = header ? (header->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;

	for (unsigned int i = 0; i < count; i++) {
		int fd;

		memcpy(&fd, CMSG_DATA(header) + i * sizeof(int), sizeof(fd));
		REQUIRE(!kept || count == 2);
		REQUIRE(kept ? kept[i] < 0 || !close(kept[i]) : !close(fd));
		if (kept)
			kept[i] = fd;
	}
	return count;
}

/* Return: false once the daemon has hung up. */
static bool receive(struct session *session, struct gm_wire_reply *reply)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(GM_WIRE_MAX_FDS * sizeof(int))];
	struct iovec part = { reply, sizeof(*reply) };
	struct msghdr message = { .msg_iov = &part,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };
	ssize_t size = TEMP_FAILURE_RETRY(recvmsg(session->fd, &message, 0));

	if (!size)
		return false;
	REQUIRE(size == sizeof(*reply) && !message.msg_flags);
	REQUIRE(reply->wire_version == GM_WIRE_VERSION && reply->instance == daemon_fs()->instance);
	REQUIRE(reply->error <= 0 && (!reply->error || !reply->count));
	REQUIRE(close_descriptors(&message, reply->op == GM_WIRE_SUBSCRIBE ? session->subscribed :
									     NULL) == reply->count);
	return true;
}

static void transmit(const struct session *session, const void *data, size_t size)
{
	REQUIRE(TEMP_FAILURE_RETRY(send(session->fd, data, size, MSG_NOSIGNAL)) == (ssize_t)size);
}

/* The replies to ACQUIREs that have waited may come in between. */
static void await(struct session *session, const struct gm_wire_request *request,
		  struct gm_wire_reply *reply)
{
	for (;; session->waiting--) {
		REQUIRE(receive(session, reply));
		if (reply->op == request->op)
			break;
		REQUIRE(reply->op == GM_WIRE_ACQUIRE && session->waiting);
	}
	REQUIRE(reply->tag == request->tag);
}

static void let_it_wait(struct session *session, const struct message *message)
{
	const struct gm_wire_request ping = { .version = GM_WIRE_VERSION, .op = PING };
	struct gm_wire_reply reply;

	for (uint32_t i = 0; i < message->request.count; i++)
		if (slot_of(session, message->items[i].id)->state != UNKNOWN)
			slot_of(session, message->items[i].id)->state = UNSURE;
	session->waiting++;
	transmit(session, &ping, sizeof(ping));
	await(session, &ping, &reply);
	REQUIRE(reply.error == -EOPNOTSUPP);
}

static void check_acquire(struct session *session, const struct message *message,
			  const struct gm_wire_reply *reply)
{
	bool leases = false, plain = false, outer = false;
	int err = reply->error;

	/* No other request is under way, so no offer stands. */
	if (message->request.flags & GM_WIRE_TAKE)
		REQUIRE(err == -EAGAIN || err == -EINVAL || err == -EBADF || err == -ESTALE);
	else
		REQUIRE(!err || err == -EINVAL || err == -EBADF || err == -ESTALE ||
			err == -ENOSPC);
	REQUIRE(reply->failed == GM_WIRE_NOBODY || (err && reply->failed < message->request.count));
	for (uint32_t i = 0; !err && i < message->request.count; i++) {
		const struct gm_wire_wish *item = &message->items[i];
		struct model_slot *slot = slot_of(session, item->id);
		struct gm_alloc_stat stat = daemon_stat(session->files[slot->file]->node);

		REQUIRE(!item->reserved);
		outer |= item->flags == GM_WIRE_OUTER;
		if (item->flags == GM_WIRE_OUTER)
			continue;
		REQUIRE(stat.state == GM_RESIDENT);
		if (slot->leased) {
			REQUIRE(stat.leases_mapped && !item->flags && !item->generation);
			slot->serial++;
			leases = true;
		} else {
			REQUIRE(slot->state == IS_RELEASED || slot->state == UNSURE);
			REQUIRE(stat.attaches && !(item->flags & ~GM_WIRE_UNCHANGED));
			REQUIRE(!item->generation || item->generation == stat.generation);
			plain = true;
		}
		if (!slot->leased || slot->state != UNSURE)
			slot->state = IS_ACQUIRED;
	}
	REQUIRE(leases ? !plain : !outer);
}

static void check_export(const struct session *session, const struct model_slot *slot,
			 const struct gm_wire_request *request, const struct gm_wire_reply *reply)
{
	uint64_t span = 0;

	if (reply->error) {
		REQUIRE(reply->error == -EINVAL &&
			(request->first || request->count > GM_WIRE_MAX_FDS));
		return;
	}
	REQUIRE(reply->handle == daemon_stat(session->files[slot->file]->node).handle);
	REQUIRE(reply->size == sizes[slot->file] && reply->start + reply->size <= reply->span);
	REQUIRE(reply->count <= request->count && request->first + reply->count <= reply->extents);
	for (uint32_t i = 0; i < reply->count; i++)
		span += reply->sizes[i];
	REQUIRE(reply->count == reply->extents ? span == reply->span : span < reply->span);
}

static void check_use(struct session *session, const struct gm_wire_request *request,
		      const struct gm_wire_reply *reply)
{
	struct model_slot *slot = slot_of(session, request->id);
	bool allowed =
		request->op == GM_WIRE_FORGET ? slot->state != UNKNOWN : slot->state == IS_ACQUIRED;

	if (slot->state == UNSURE ? reply->error == -EBADF : !allowed) {
		REQUIRE(reply->error == -EBADF);
	} else if (request->op == GM_WIRE_EXPORT) {
		check_export(session, slot, request, reply);
	} else if (request->op == GM_WIRE_RELEASE && slot->leased && slot->state == UNSURE) {
		REQUIRE(!reply->error || reply->error == -EAGAIN);
	} else if (request->op == GM_WIRE_RELEASE && slot->leased &&
		   request->first != slot->serial) {
		REQUIRE(reply->error == -EAGAIN);
	} else {
		REQUIRE(!reply->error);
		slot->state = request->op == GM_WIRE_FORGET ? UNKNOWN : IS_RELEASED;
		slot->leased &= request->op != GM_WIRE_FORGET;
	}
}

static void check_lease(struct session *session, const struct gm_wire_request *request,
			const struct gm_wire_reply *reply)
{
	struct model_slot *slot = slot_of(session, request->id);
	const bool moves = request->flags & GM_WIRE_START;

	if (slot->state == UNKNOWN || slot->leased ||
	    (slot->state == UNSURE && reply->error == -EBADF)) {
		REQUIRE(reply->error == -EBADF);
	} else if (session->subscribed[0] < 0 || request->first >= GM_WIRE_MAX_LEASES ||
		   (moves && request->count >= DAEMON_GRANULE)) {
		REQUIRE(reply->error == -EINVAL);
	} else if (reply->error) {
		REQUIRE(moves && reply->error == -EBUSY);
	} else {
		REQUIRE(reply->size == sizes[slot->file] && !reply->extents && !reply->count);
		REQUIRE(!reply->size || reply->start + reply->size <= reply->span);
		REQUIRE(!reply->size || !moves || reply->start == request->count);
		REQUIRE(pwrite(session->subscribed[1], request->secret, sizeof(request->secret),
			       request->first * sizeof(struct gm_wire_record)) > 0);
		slot->leased = slot->was_leased = true;
		slot->serial = slot->state == IS_ACQUIRED;
	}
}

static void check_unlease(struct model_slot *slot, const struct gm_wire_reply *reply)
{
	REQUIRE(reply->error == (slot->leased ? 0 : -EBADF) ||
		(slot->state == UNSURE && reply->error == -EBADF));
	slot->leased &= !!reply->error;
}

/* @in_the_way: only one that a request may have to wait for the recall of. */
static bool has_lease(const struct session *session, bool in_the_way)
{
	for (const struct model_slot *slot = session->slots;
	     slot <= &session->slots[session->last_id]; slot++)
		if (slot->leased && (!in_the_way || (slot->file > 2 && slot->state != IS_RELEASED)))
			return true;
	return false;
}

static void acknowledge_recalls(struct session *session)
{
	const int fd = session->subscribed[0];
	struct gm_wire_recall recall;
	ssize_t size;

	while ((size = recv(fd, &recall, sizeof(recall), MSG_DONTWAIT | MSG_TRUNC)) > 0) {
		REQUIRE(size == sizeof(recall) && !recall.reserved);
		REQUIRE(slot_of(session, recall.id)->was_leased);
		REQUIRE(send(fd, &recall, sizeof(recall), MSG_NOSIGNAL) == size);
	}
}

static uint32_t flags_of(uint16_t op)
{
	if (op == GM_WIRE_ACQUIRE)
		return GM_WIRE_TIMEOUT | GM_WIRE_OFFERS | GM_WIRE_TAKE;
	return (op == GM_WIRE_LEASE) * GM_WIRE_START;
}

/* @file: that of a REDEEM's ticket, or FILES if it has none. */
static void check_reply(struct session *session, const struct message *message, size_t file)
{
	const struct gm_wire_request *request = &message->request;
	struct gm_wire_reply reply;

	await(session, request, &reply);
	if (request->flags & ~flags_of(request->op)) {
		REQUIRE(reply.error == -EINVAL);
		return;
	}
	switch (request->op) {
	case GM_WIRE_REDEEM:
		REQUIRE(reply.error == (file < FILES ? 0 : -EACCES));
		if (!reply.error) {
			REQUIRE(reply.id == ++session->last_id);
			session->slots[reply.id] =
				(struct model_slot){ .state = IS_RELEASED, .file = file };
		}
		break;
	case GM_WIRE_ACQUIRE:
		check_acquire(session, message, &reply);
		break;
	case GM_WIRE_EXPORT:
	case GM_WIRE_RELEASE:
	case GM_WIRE_FORGET:
		check_use(session, request, &reply);
		break;
	case GM_WIRE_SUBSCRIBE:
		REQUIRE(has_lease(session, false) ? reply.error == -EBUSY : reply.count == 2);
		break;
	case GM_WIRE_LEASE:
		check_lease(session, request, &reply);
		break;
	case GM_WIRE_UNLEASE:
		check_unlease(slot_of(session, request->id), &reply);
		break;
	default:
		REQUIRE(reply.error == -EOPNOTSUPP);
	}
}

static size_t issue_ticket(const struct session *session, struct gm_wire_request *request)
{
	size_t file = request->secret[0] / 2;
	struct gm_right right = { .writable = request->secret[0] % 2 };

	if (request->op != GM_WIRE_REDEEM || file >= FILES)
		return FILES;
	right.handle = daemon_stat(session->files[file]->node).handle;
	REQUIRE(!gm_ticket_issue(&daemon_fs()->tickets, DAEMON_OWNER, right, request->secret));
	return file;
}

/* Return: the length that the request claims to have. */
static uint64_t read_message(struct fuzz_input *input, uint8_t how, struct message *message)
{
	struct gm_wire_request *request = &message->request;
	uint32_t items;

	fuzz_take(input, request, sizeof(*request));
	if (how & MEND) {
		request->op %= GM_WIRE_UNLEASE + 1;
		request->flags &= flags_of(request->op);
		request->id %= 8;
	}
	if (!(how & AS_IT_IS))
		request->version = GM_WIRE_VERSION;
	if (!(how & AS_IT_IS) && request->op == GM_WIRE_ACQUIRE)
		request->count %= MAX_ITEMS + 1;
	items = request->op == GM_WIRE_ACQUIRE ? request->count : 0;
	for (uint32_t i = 0; i < items && i < MAX_ITEMS; i++)
		fuzz_take(input, &message->items[i], sizeof(*message->items));
	return sizeof(*request) + items * sizeof(*message->items);
}

/* Return: whether the connection is still up. */
static bool run_next(struct session *session, struct fuzz_input *input)
{
	struct message message = { 0 };
	const struct gm_wire_request *request = &message.request;
	uint8_t how = fuzz_byte(input);
	uint64_t claimed = read_message(input, how, &message), size = claimed;
	size_t file = issue_ticket(session, &message.request);
	struct gm_wire_reply reply;

	if (how & AS_IT_IS)
		size = how & SHORT ? size - (how & 0x1f) : size + (how & 0x1f);
	size = size < sizeof(message) ? size : sizeof(message);
	transmit(session, &message, size);
	if (size != claimed || request->version != GM_WIRE_VERSION) {
		while (receive(session, &reply))
			REQUIRE(reply.op == GM_WIRE_ACQUIRE && session->waiting--);
		return false;
	}
	if (request->op == GM_WIRE_ACQUIRE &&
	    (session->waiting || has_lease(session, true) ||
	     (request->flags & GM_WIRE_TIMEOUT && request->timeout_ms > 1)))
		let_it_wait(session, &message);
	else if (request->op != GM_WIRE_CANCEL)
		check_reply(session, &message, file);
	acknowledge_recalls(session);
	return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct gm_connections connections = { daemon_fs(), .receipts.fs = daemon_fs(),
					      .lock = GM_MUTEX_INITIALIZER(GM_RANK_CONNECTIONS) };
	struct fuzz_input input = { data, size };
	struct session session = { .subscribed = { -1, -1 } };
	struct gm_wire_reply greeting;
	int ends[2];

	gm_device_set_limit(&(struct gm_op){ 0 }, daemon_fs()->devices[1].core, SMALL_LIMIT);
	for (size_t i = 0; i < FILES; i++)
		session.files[i] = daemon_file(i > 2, (char[]){ (char)('a' + i), '\0' }, sizes[i]);
	REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
	session.fd = ends[0];
	gm_connections_add(&connections, ends[1]);
	REQUIRE(receive(&session, &greeting) && greeting.op == GM_WIRE_GREETING && !greeting.error);

	for (int i = 0; input.size && i < MAX_MESSAGES && run_next(&session, &input); i++)
		continue;

	/* Hanging up forgets everything, and ends what waits. */
	close(session.fd);
	gm_connections_end(&connections);
	close(session.subscribed[0]);
	close(session.subscribed[1]);
	for (size_t i = 0; i < FILES; i++) {
		REQUIRE(!daemon_stat(session.files[i]->node).pins);
		REQUIRE(!daemon_stat(session.files[i]->node).leases);
		daemon_check_file(session.files[i], sizes[i]);
	}
	daemon_reset();
	return 0;
}
