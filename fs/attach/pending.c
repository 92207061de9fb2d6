// SPDX-License-Identifier: Apache-2.0
#include "fs/attach/pending.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "common/clock.h"
#include "fs/daemon/log.h"
#include "fs/supervise/keeper.h"

#define MAX_RECEIPTS (1u << 19) /* only those in use take memory */
#define RECEIPTS_SIZE (MAX_RECEIPTS * sizeof(struct gm_receipt))

/* Only each msg_len means anything to a successor. It is 0 until the call has been made. */
struct gm_receipt {
	struct mmsghdr received, sent;
};

static int make_receipts(struct gm_keeper *keeper)
{
	int fd = memfd_create("gpumemfs-receipts", MFD_CLOEXEC), err;

	if (fd < 0)
		return -errno;
	err = ftruncate(fd, RECEIPTS_SIZE) ? -errno :
					     gm_keeper_keep(keeper, GM_KEPT_RECEIPTS, 0, fd);
	if (err)
		close(fd);
	return err ?: fd;
}

int gm_receipts_open(struct gm_receipts *receipts, struct gm_fs *fs)
{
	struct gm_keeper *keeper = fs->supervision.keeper;
	void *all = MAP_FAILED;
	int fd, err;

	*receipts = (struct gm_receipts){ .fs = fs };
	if (!fs->supervision.journal)
		return 0;
	fd = gm_keeper_take(keeper, GM_KEPT_RECEIPTS, 0);
	if (fd < 0)
		fd = make_receipts(keeper);
	if (fd >= 0)
		all = mmap(NULL, RECEIPTS_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE,
			   fd, 0);
	err = fd < 0 ? fd : -errno;
	if (fd >= 0)
		close(fd);
	if (all == MAP_FAILED)
		return gm_fail(err, "cannot keep the attach socket's requests: %s", strerror(-err));
	madvise(all, RECEIPTS_SIZE, MADV_DONTDUMP);
	receipts->all = all;
	return 0;
}

void gm_receipts_close(struct gm_receipts *receipts)
{
	if (receipts->all)
		munmap(receipts->all, RECEIPTS_SIZE);
	gm_table_destroy(&receipts->numbers);
}

static struct gm_tree *tree_of(const struct gm_pending *pending)
{
	return &pending->receipts->fs->tree;
}

/* Return: NULL without a journal. */
static struct gm_receipt *receipt_of(const struct gm_pending *pending)
{
	return pending->record.receipt ? &pending->receipts->all[pending->record.receipt] : NULL;
}

/* There is always room for an answer. */
static int fit(struct gm_pending *pending, size_t size)
{
	return gm_batch_fit(&tree_of(pending)->batch, &pending->place,
			    sizeof(pending->record) + MAX(size, sizeof(struct gm_wire_reply)));
}

static void save(const struct gm_pending *pending)
{
	void *tail = gm_batch_put(&tree_of(pending)->batch, pending->place.slot, GM_RECORD_REQUEST,
				  &pending->record, sizeof(pending->record), pending->size);

	if (tail)
		memcpy(tail, pending->bytes, pending->size);
}

int gm_pending_new(struct gm_receipts *receipts, uint64_t connection, struct gm_pending **out)
{
	struct gm_pending *pending = malloc(sizeof(*pending));
	int err = 0;

	if (!pending)
		return -ENOMEM;
	*pending = (struct gm_pending){ .receipts = receipts, .record.connection = connection };
	if (receipts->all) {
		gm_tree_lock(tree_of(pending));
		err = gm_table_add(&receipts->numbers, pending, &pending->record.receipt) ?:
			      fit(pending, 0);
		gm_tree_unlock(tree_of(pending));
	}
	if (err || pending->record.receipt >= MAX_RECEIPTS) {
		gm_pending_free(pending);
		return err ?: -ENOMEM;
	}
	/* The first answer may be a greeting, which nobody asked for. */
	if (receipts->all)
		*receipt_of(pending) = (struct gm_receipt){ .received.msg_len = 1 };
	*out = pending;
	return 0;
}

int gm_pending_restore(struct gm_receipts *receipts, struct gm_record record,
		       struct gm_pending **out)
{
	struct gm_pending *pending = malloc(sizeof(*pending));
	int err = -EUCLEAN;

	if (!pending)
		return -ENOMEM;
	*pending = (struct gm_pending){
		.receipts = receipts,
		.record = GM_RECORD_HEAD(gm_request_record, record),
	};
	pending->bytes = gm_record_tail(record, sizeof(pending->record), &pending->size);
	pending->place = (struct gm_place){
		record.slot,
		(uint32_t)MAX(record.size, sizeof(pending->record) + sizeof(struct gm_wire_reply))
	};
	receipts->last_order = MAX(receipts->last_order, pending->record.order);
	if (pending->record.receipt < MAX_RECEIPTS)
		err = gm_table_set(&receipts->numbers, pending, pending->record.receipt);
	if (err)
		free(pending);
	else
		*out = pending;
	return err;
}

bool gm_pending_is_open(const struct gm_pending *pending)
{
	const struct gm_receipt *receipt = receipt_of(pending);

	return !receipt || (receipt->received.msg_len && !receipt->sent.msg_len);
}

void gm_pending_free(struct gm_pending *pending)
{
	if (pending && pending->record.receipt) {
		gm_tree_lock(tree_of(pending));
		gm_batch_drop(&tree_of(pending)->batch, pending->place.slot);
		gm_table_remove(&pending->receipts->numbers, pending->record.receipt);
		gm_tree_unlock(tree_of(pending));
	}
	free(pending);
}

ssize_t gm_pending_receive(struct gm_pending *pending, int fd, void *data, size_t room)
{
	struct gm_receipt *receipt = receipt_of(pending);
	ssize_t size =
		TEMP_FAILURE_RETRY(recv(fd, data, room, MSG_TRUNC | (receipt ? MSG_PEEK : 0)));

	if (size <= 0)
		return size;
	/* In this order, the record of the previous request never looks open. */
	if (receipt) {
		receipt->received = (struct mmsghdr){ 0 };
		atomic_signal_fence(memory_order_seq_cst);
		receipt->sent.msg_len = 0;
		gm_tree_lock(tree_of(pending));
		pending->record.order = ++pending->receipts->last_order;
	}
	pending->record.flags = 0;
	pending->record.began_ns = gm_now_ns();
	pending->bytes = data;
	pending->size = MIN((size_t)size, room);
	if (!receipt)
		return size;
	if (fit(pending, pending->size)) {
		pending->size = sizeof(struct gm_wire_request);
		pending->record.flags = GM_REQUEST_TRUNCATED;
	}
	save(pending);
	gm_tree_unlock(tree_of(pending));
	return TEMP_FAILURE_RETRY(recvmmsg(fd, &receipt->received, 1, MSG_TRUNC, NULL)) == 1 ?
		       size :
		       -1;
}

void gm_pending_mark(struct gm_pending *pending, uint32_t flags)
{
	if (pending->record.flags & GM_REQUEST_ANSWERED)
		return;
	pending->record.flags |= flags;
	save(pending);
}

void gm_pending_answer(struct gm_pending *pending, const struct gm_wire_reply *reply)
{
	pending->record.flags = GM_REQUEST_ANSWERED;
	pending->bytes = reply;
	pending->size = sizeof(*reply);
	save(pending);
}

bool gm_pending_send(struct gm_pending *pending, int fd, const struct msghdr *message)
{
	struct gm_receipt *receipt = receipt_of(pending);
	struct mmsghdr unkept, *sent = receipt ? &receipt->sent : &unkept;

	if (!message) {
		sent->msg_len = 1;
		return true;
	}
	sent->msg_hdr = *message;
	return TEMP_FAILURE_RETRY(sendmmsg(fd, sent, 1, MSG_NOSIGNAL)) == 1;
}
