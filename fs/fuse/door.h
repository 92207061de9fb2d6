/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A door is a connection to the kernel, /dev/fuse or /dev/cuse, with what one daemon needs to go on
 * where another has died.
 *
 * The successor plays the saved INIT to libfuse, and has the kernel send the unanswered requests
 * again. Before Linux 6.9 it runs them from the slots instead. A request that is larger than a slot
 * is saved whole when it parks; one that was running fails with EIO.
 */
#ifndef GM_FS_FUSE_DOOR_H
#define GM_FS_FUSE_DOOR_H

#include "fs/fuse/slots.h"
#include "fs/supervise/keeper.h"

struct fuse_session;

/**
 * struct gm_door - all zero until it is opened or taken.
 * @device: it belongs to the session
 * @memory: the memfd of @slots, if they are kept; otherwise -1
 * @spills: the kernel cannot send requests again, so parked ones are saved in @memory
 * @backlog: how many slots wait for a worker
 */
struct gm_door {
	int device, memory;
	struct gm_slots *slots;
	struct gm_guard *guard; /* the mount has one */
	bool spills;
	atomic_uint backlog;
};

/* For the first daemon */

int gm_door_open(struct gm_door *door, struct fuse_session *session, struct gm_keeper *keeper);

/** gm_door_greet() - read, save and answer the first request. */
int gm_door_greet(struct gm_door *door, struct fuse_session *session);
int gm_door_keep(struct gm_door *door, struct gm_keeper *keeper, enum gm_mount_key key);

/* For a successor. These log why they fail. */

/** gm_door_take() - Return: 0, -ENOENT, with nothing logged, if none was kept, or another error. */
int gm_door_take(struct gm_door *door, struct gm_keeper *keeper, enum gm_mount_key key);

/** gm_door_replay() - set up a new @session, or fail if it is NULL. The kernel sees nothing. */
int gm_door_replay(struct gm_door *door, struct fuse_session *session);

/* For both */

/** gm_door_recover() - after the commit and before the workers: get unanswered requests back. */
void gm_door_recover(struct gm_door *door);

/** gm_door_close() - once the workers have ended. It leaves @device open. */
void gm_door_close(struct gm_door *door);

/* For workers */

/** gm_door_take_backlog() - swap *@slot for one that waits. Return: its request's size, or 0. */
ssize_t gm_door_take_backlog(struct gm_door *door, struct gm_slot **slot, char *request,
			     size_t room);

/** gm_door_park() - the @request that came through @slot is about to wait. */
void gm_door_park(struct gm_door *door, struct gm_slot *slot, const char *request);
void gm_door_give_slot(struct gm_door *door, struct gm_slot *slot);

#endif
