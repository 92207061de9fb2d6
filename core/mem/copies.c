// SPDX-License-Identifier: Apache-2.0
/*
 * Copies to, from and within device memory, and the order among them.
 *
 * Each copy gets a number before the lock is dropped to submit it. The device's frontier is the
 * number up to which all copies have ended. Memory is reused or released only once the frontier has
 * passed the last copy that used it. So freeing never waits, and a reader need not hold its piece.
 * Only a move (move.c) has no number: its piece cannot be freed until it ends, and the frontier
 * would otherwise make everyone who needs freed memory wait for a long swap.
 *
 * The back end does not order copies. Instead each piece lists its unfinished writes, and a request
 * waits for those that overlap its bytes. An upload that fails after its write() has returned stays
 * on that list with its buffer, and the next request that needs those bytes tries it again.
 *
 * No thread watches for completions: whoever waits for a copy asks the driver.
 */
#include "core/mem/mem.h"

uint64_t gm_frontier(const struct gm_device *device)
{
	const struct gm_copy *oldest = TAILQ_FIRST(&device->copies);

	return oldest ? oldest->number - 1 : device->issued;
}

static bool copy_is_swap(const struct gm_copy *copy)
{
	return copy->transfer.kind == GM_SWAP_IN || copy->transfer.kind == GM_SWAP_OUT;
}

static void copy_issue(struct gm_copy *copy, struct gm_piece *piece)
{
	gm_assert_locked(copy->device->core);
	copy->number = piece->last_use = ++copy->device->issued;
	copy->state = GM_COPY_OWNED;
	copy->error = 0;
	copy->refs++;
	TAILQ_INSERT_TAIL(&copy->device->copies, copy, order);
}

/* A copy for a move, with no number. The caller submits it or ends it, and puts it. */
struct gm_copy *gm_copy_new_move(struct gm_device *device)
{
	struct gm_copy *copy = calloc(1, sizeof(*copy));

	if (!copy)
		return NULL;
	copy->device = device;
	copy->refs = 1;
	return copy;
}

/* The same for any other use of @piece. */
struct gm_copy *gm_copy_new(struct gm_piece *piece)
{
	struct gm_copy *copy = gm_copy_new_move(piece->alloc->device);

	if (copy)
		copy_issue(copy, piece);
	return copy;
}

/* The same for a write, which must overlap no other. Once it succeeds, [0, @to) is valid. */
struct gm_copy *gm_copy_new_write(struct gm_piece *piece, uint32_t from, uint32_t to)
{
	struct gm_copy *copy = gm_copy_new(piece);

	if (!copy)
		return NULL;
	copy->piece = piece;
	copy->from = from;
	copy->to = to;
	copy->valid_before = piece->valid;
	copy->refs++;
	LIST_INSERT_HEAD(&piece->writes, copy, pending);
	copy->device->uploads++;
	if (gm_piece_resident(piece))
		copy->transfer.address = gm_place_address(&piece->place) + from;
	copy->transfer.size = to - from;
	return copy;
}

void gm_copy_set_buffer(struct gm_copy *copy, struct gm_buffer *buffer, const char *data)
{
	copy->buffer = gm_buffer_get(buffer);
	copy->transfer.host = &buffer->host;
	copy->transfer.data = (char *)data;
}

void gm_copy_put(struct gm_copy *copy)
{
	if (!copy || --copy->refs)
		return;
	gm_buffer_put(copy->buffer);
	free(copy);
}

static void write_unlist(struct gm_copy *write)
{
	LIST_REMOVE(write, pending);
	write->piece = NULL;
	gm_copy_put(write);
}

static void write_end(struct gm_copy *write)
{
	struct gm_piece *piece = write->piece;

	gm_piece_changed(piece);
	if (write->error && write->acknowledged) {
		piece->alloc->errors++;
		gm_alloc_changed(piece->alloc);
		return;
	}
	if (!write->error && !write->acknowledged && write->transfer.kind != GM_ZERO)
		piece->valid = MAX(piece->valid, write->to);
	LIST_REMOVE(write, pending);
	write->piece = NULL;
	write->refs--;
}

/* The caller has a reference. */
void gm_copy_end(struct gm_copy *copy, int err)
{
	struct gm_device *device = copy->device;

	gm_assert_locked(copy->device->core);
	copy->error = gm_device_check(device, err);
	copy->state = GM_COPY_DONE;
	device->totals.copy_failures += !!err;
	device->uploads -= !!copy->to;
	if (copy->piece)
		write_end(copy);
	if (copy->number) {
		TAILQ_REMOVE(&device->copies, copy, order);
		copy->refs--;
	}
	pthread_cond_broadcast(&device->core->changed);
}

/* On an error the copy has ended. */
int gm_copy_submit_unlocks(struct gm_copy *copy)
{
	struct gm_device *device = copy->device;
	int err = -EIO;

	if (!device->lost) {
		gm_unlock(device->core);
		err = gm_backend(device->core)->submit(device->gpu, &copy->transfer, &copy->fence);
		gm_lock(device->core);
	}
	if (err) {
		/* The driver lacked memory for its own needs, which is no reason to evict. */
		gm_copy_end(copy, err == -ENOSPC ? -ENOMEM : err);
		return copy->error;
	}
	copy->state = GM_COPY_RUNNING;
	pthread_cond_broadcast(&device->core->changed);
	return 0;
}

/* Submit a write and put it. Its bytes count as written at once, before the copy ends. */
int gm_copy_submit_async_unlocks(struct gm_copy *copy)
{
	int err = gm_copy_submit_unlocks(copy);

	if (!err) {
		copy->acknowledged = true;
		copy->piece->valid = MAX(copy->piece->valid, copy->to);
		gm_piece_changed(copy->piece);
	}
	gm_copy_put(copy);
	return err;
}

static void copy_ask_unlocks(struct gm_copy *copy, bool wait)
{
	struct gm_device *device = copy->device;
	int err;

	copy->state = GM_COPY_OWNED;
	gm_unlock(device->core);
	err = gm_backend(device->core)->finish(device->gpu, copy->fence, wait);
	gm_lock(device->core);
	if (err == -EAGAIN) {
		copy->state = GM_COPY_RUNNING;
		pthread_cond_broadcast(&device->core->changed);
	} else {
		gm_copy_end(copy, err == -ENOSPC ? -ENOMEM : err);
	}
}

/* Return whether it has ended. The caller has a reference. */
bool gm_copy_poll_unlocks(struct gm_copy *copy)
{
	if (copy->state == GM_COPY_RUNNING)
		copy_ask_unlocks(copy, false);
	return copy->state == GM_COPY_DONE;
}

/* The caller has a reference. */
int gm_copy_wait(struct gm_op *op, struct gm_copy *copy)
{
	struct gm_core *core = copy->device->core;

	if (copy->state != GM_COPY_DONE && (copy_is_swap(copy) || copy->transfer.size > GM_IO_MAX))
		gm_op_park(op, core);
	while (copy->state != GM_COPY_DONE) {
		if (copy->state == GM_COPY_RUNNING)
			copy_ask_unlocks(copy, true);
		else
			gm_cond_wait(&core->changed, &core->lock);
	}
	return copy->error;
}

/* Wait for a copy, if there is one, and put it. */
int gm_copy_finish(struct gm_op *op, struct gm_copy *copy)
{
	int err = copy ? gm_copy_wait(op, copy) : 0;

	gm_copy_put(copy);
	return err;
}

/* A step that moves the frontier towards @number. */
int gm_frontier_step(struct gm_op *op, struct gm_device *device, uint64_t number)
{
	struct gm_copy *oldest = TAILQ_FIRST(&device->copies);

	if (!oldest || oldest->number > number)
		return 0;
	oldest->refs++;
	gm_copy_finish(op, oldest);
	return 1;
}

/* End the writes that have finished, and wait until at most @uploads are in flight. */
void gm_copies_reap(struct gm_op *op, struct gm_device *device, unsigned int uploads)
{
	bool ended = true;

	while (ended && device->uploads) {
		struct gm_copy *copy = TAILQ_FIRST(&device->copies);

		while (!copy->to)
			copy = TAILQ_NEXT(copy, order);
		copy->refs++;
		if (device->uploads > uploads)
			gm_copy_wait(op, copy);
		ended = gm_copy_poll_unlocks(copy);
		gm_copy_put(copy);
	}
}

/* An unfinished or failed write that overlaps [@from, @to), or NULL. */
struct gm_copy *gm_writes_find(const struct gm_piece *piece, uint32_t from, uint32_t to)
{
	struct gm_copy *write;

	LIST_FOREACH(write, &piece->writes, pending)
		if (write->from < to && from < write->to)
			return write;
	return NULL;
}

/* A step that waits for @write, if there is one, or tries it again if it has failed. */
int gm_writes_step(struct gm_op *op, struct gm_copy *write)
{
	bool again;
	int err;

	if (!write)
		return 0;
	/* Of those that have ended, only the failed still belong to a piece. */
	again = write->state == GM_COPY_DONE && write->piece;
	if (again && write->device->lost)
		return -EIO;
	write->refs++;
	if (again) {
		copy_issue(write, write->piece);
		write->device->uploads++;
		gm_copy_submit_unlocks(write);
	}
	err = gm_copy_finish(op, write);
	return again && err ? err : 1;
}

/* Wait for all of a piece's writes. The caller keeps it from being freed or written. */
int gm_writes_settle(struct gm_op *op, struct gm_piece *piece)
{
	int step;

	do
		step = gm_writes_step(op, LIST_FIRST(&piece->writes));
	while (step > 0);
	return step;
}

/* The piece is going away: nobody needs the outcome of its writes. */
void gm_writes_forget(struct gm_piece *piece)
{
	struct gm_copy *write, *next;

	for (write = LIST_FIRST(&piece->writes); write; write = next) {
		next = LIST_NEXT(write, pending);
		write_unlist(write);
	}
}
