// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/door.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/core.h"
#include "fs/daemon/log.h"
#include "fs/fuse/compat.h"
#include "fs/fuse/guard.h"

#define SPILL_START ((off_t)16 << 20) /* in the memfd, past the slots */
#define SPILL_BYTES ((off_t)2 << 20) /* for each slot */
#define MAX_DEATHS 10 /* that one request may be present at */
#define RESENT_BIT (UINT64_C(1) << 63)

_Static_assert(sizeof(struct gm_slots) <= SPILL_START && GM_BUFFER_SIZE <= SPILL_BYTES, "they fit");

static const struct gm_request_head *head_of(const struct gm_slot *slot)
{
	return (const void *)slot->request;
}

static int map(struct gm_door *door, int device, int memory)
{
	struct gm_slots *slots = mmap(NULL, sizeof(*slots), PROT_READ | PROT_WRITE,
				      MAP_SHARED | (memory < 0 ? MAP_ANONYMOUS : 0), memory, 0);

	if (slots == MAP_FAILED)
		return -errno;
	*door = (struct gm_door){ device, memory, .slots = slots };
	return 0;
}

int gm_door_open(struct gm_door *door, struct fuse_session *session, struct gm_keeper *keeper)
{
	int memory = keeper ? memfd_create("gpumemfs-requests", MFD_CLOEXEC) : -1, err;

	if (keeper && (memory < 0 || ftruncate(memory, sizeof(*door->slots))))
		err = -errno;
	else
		err = map(door, fuse_session_fd(session), memory);
	if (!err)
		door->slots->version = GM_SLOTS_VERSION;
	else if (memory >= 0)
		close(memory);
	return err;
}

int gm_door_greet(struct gm_door *door, struct fuse_session *session)
{
	char *request = malloc(GM_BUFFER_SIZE);
	ssize_t size = -ENOMEM;

	if (request)
		size = gm_slot_receive(&door->slots->init, door->device, request, GM_BUFFER_SIZE);
	if (size > 0)
		gm_compat_process(session, request, (size_t)size);
	free(request);
	return size < 0 ? (int)size : 0;
}

int gm_door_keep(struct gm_door *door, struct gm_keeper *keeper, enum gm_mount_key key)
{
	return gm_keeper_keep(keeper, GM_KEPT_MOUNT, key + 1, door->memory) ?:
		       gm_keeper_keep(keeper, GM_KEPT_MOUNT, key, door->device);
}

int gm_door_take(struct gm_door *door, struct gm_keeper *keeper, enum gm_mount_key key)
{
	int device = gm_keeper_take(keeper, GM_KEPT_MOUNT, key);
	int memory = gm_keeper_take(keeper, GM_KEPT_MOUNT, key + 1), err;
	struct stat st;

	if (device < 0)
		return device;
	if (fstat(memory, &st) || st.st_size < (off_t)sizeof(*door->slots))
		return gm_fail(-EUCLEAN, "the table of requests is missing");
	err = map(door, device, memory);
	if (err)
		return gm_fail(err, "cannot map the table of requests: %s", strerror(-err));
	if (door->slots->version != GM_SLOTS_VERSION ||
	    head_of(&door->slots->init)->size > GM_SLOT_BYTES)
		return gm_fail(-EUCLEAN, "the table of requests is damaged, or a later release's");
	return 0;
}

/* The reply goes to /dev/null, whose descriptor then becomes the device. */
int gm_door_replay(struct gm_door *door, struct fuse_session *session)
{
	int fd = open("/dev/null", O_RDWR | O_CLOEXEC);
	struct gm_slot init = door->slots->init;

	if (!session || fd < 0 || gm_compat_adopt(session, fd))
		return gm_fail(-EIO, "cannot start a FUSE session");
	gm_compat_process(session, init.request, head_of(&init)->size);
	if (fuse_session_exited(session) || dup3(door->device, fd, O_CLOEXEC) < 0)
		return gm_fail(-EIO, "this libfuse cannot go on with the kernel's session");
	close(door->device);
	door->device = fd;
	return 0;
}

/* A request that kills each daemon slowly enough would otherwise be sent again for ever. */
static void refuse_suspect(struct gm_door *door)
{
	struct gm_slots *slots = door->slots;
	const struct gm_request_head *oldest = NULL;
	uint64_t number = UINT64_MAX;

	for (unsigned int i = 0; i < GM_SLOTS; i++) {
		const struct gm_request_head *head = head_of(&slots->slots[i]);

		if (slots->states[i] == GM_SLOT_TAKEN && (head->number & ~RESENT_BIT) < number &&
		    gm_compat_is_waiting(door->device, head)) {
			oldest = head;
			number = head->number & ~RESENT_BIT;
		}
	}
	slots->deaths = number == slots->suspect ? slots->deaths + 1 : 1;
	slots->suspect = number;
	if (oldest && slots->deaths >= MAX_DEATHS && gm_compat_refuse(door->device, oldest, -EIO))
		gm_log(LOG_ERR, "failed a request of opcode %u, during which %d daemons have died",
		       oldest->opcode, MAX_DEATHS);
}

static off_t spill_of(const struct gm_door *door, const struct gm_slot *slot)
{
	return SPILL_START + (off_t)gm_slot_index(door->slots, slot) * SPILL_BYTES;
}

/* The head is saved last, so if it is the slot's then all of the request is there. */
static bool is_whole(const struct gm_door *door, const struct gm_slot *slot)
{
	struct gm_request_head saved;

	return head_of(slot)->size <= GM_SLOT_BYTES ||
	       (pread(door->memory, &saved, sizeof(saved), spill_of(door, slot)) == sizeof(saved) &&
		saved.number == head_of(slot)->number);
}

void gm_door_recover(struct gm_door *door)
{
	struct gm_slots *slots = door->slots;

	refuse_suspect(door);
	door->spills = !gm_compat_resend(door->device);
	for (unsigned int i = 0; i < GM_SLOTS; i++) {
		const struct gm_request_head *head = head_of(&slots->slots[i]);

		if (slots->states[i] == GM_SLOT_FREE)
			continue;
		if (door->spills && gm_compat_is_waiting(door->device, head)) {
			if (is_whole(door, &slots->slots[i])) {
				slots->states[i] = GM_SLOT_BACKLOG;
				door->backlog++;
				continue;
			}
			gm_compat_refuse(door->device, head, -EIO);
		}
		gm_door_give_slot(door, &slots->slots[i]);
	}
}

void gm_door_close(struct gm_door *door)
{
	if (!door->slots)
		return;
	if (door->guard)
		gm_guard_stop(door->guard);
	munmap(door->slots, sizeof(*door->slots));
	if (door->memory >= 0)
		close(door->memory);
	*door = (struct gm_door){ 0 };
}

static struct gm_slot *claim_backlog(struct gm_door *door)
{
	for (unsigned int i = 0; i < GM_SLOTS; i++) {
		uint8_t state = GM_SLOT_BACKLOG;

		if (atomic_compare_exchange_strong(&door->slots->states[i], &state,
						   GM_SLOT_TAKEN)) {
			door->backlog--;
			return &door->slots->slots[i];
		}
	}
	return NULL;
}

ssize_t gm_door_take_backlog(struct gm_door *door, struct gm_slot **slot, char *request,
			     size_t room)
{
	struct gm_slot *claimed = claim_backlog(door);
	size_t size;

	if (!claimed)
		return 0;
	if (*slot)
		gm_door_give_slot(door, *slot);
	*slot = claimed;
	size = head_of(claimed)->size;
	if (size <= GM_SLOT_BYTES) {
		memcpy(request, claimed->request, size);
	} else if (size > room ||
		   pread(door->memory, request, size, spill_of(door, claimed)) != (ssize_t)size) {
		gm_compat_refuse(door->device, head_of(claimed), -EIO);
		return 0;
	}
	return (ssize_t)size;
}

void gm_door_park(struct gm_door *door, struct gm_slot *slot, const char *request)
{
	const size_t head = sizeof(struct gm_request_head), size = head_of(slot)->size;
	off_t at = spill_of(door, slot);

	gm_slot_set_parked(door->slots, slot, true);
	if (door->spills && size > GM_SLOT_BYTES &&
	    pwrite(door->memory, request + head, size - head, at + (off_t)head) ==
		    (ssize_t)(size - head))
		(void)!pwrite(door->memory, request, head, at);
}

void gm_door_give_slot(struct gm_door *door, struct gm_slot *slot)
{
	if (door->spills)
		fallocate(door->memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
			  spill_of(door, slot), SPILL_BYTES);
	door->slots->states[gm_slot_index(door->slots, slot)] = GM_SLOT_FREE;
}
