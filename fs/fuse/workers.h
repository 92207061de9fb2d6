/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The threads that serve one FUSE session.
 *
 * A fixed number of workers (threads=) are active: they read and handle requests. A worker whose
 * request is about to sleep in the core parks: it activates a spare thread to replace it, finishes
 * the request, and then becomes a spare itself. So waiting requests never use up the workers. A
 * spare that is not needed within a second ends.
 */
#ifndef GM_FS_FUSE_WORKERS_H
#define GM_FS_FUSE_WORKERS_H

#include "fs/daemon/fs.h"
#include "fs/fuse/compat.h"

struct gm_workers;

/** gm_workers_start() - serve a mounted session, with as many active workers as threads= says. */
int gm_workers_start(struct fuse_session *session, struct gm_door *door, struct gm_fs *fs,
		     struct gm_workers **workers);

/** gm_workers_pause() - read no more, and wait for the requests that are not parked; or read on. */
void gm_workers_pause(struct gm_workers *workers, bool paused);

/** gm_workers_ended_fd() - a descriptor that becomes readable once the session is over. */
int gm_workers_ended_fd(const struct gm_workers *workers);

/**
 * gm_workers_stop() - wait for the requests under way and free it all. Call gm_core_stop() first.
 *
 * Return: 0, or the error that ended the session. An unmount is not an error.
 */
int gm_workers_stop(struct gm_workers *workers);

/* For handlers, which run on a worker */

/** gm_worker_buffer() - the buffer that the request lies in. */
struct gm_buffer *gm_worker_buffer(void);

/**
 * gm_worker_park() - park before slow work for @uid outside the core.
 *
 * Return: 0, -EDQUOT if too many of that user's requests are parked, or why no thread could start.
 */
int gm_worker_park(uid_t uid);

/**
 * gm_worker_is_caught_up() - whether every write-back that the kernel has queued so far has reached
 * gm_worker_begin(). False if that cannot be told at once, or if the caller is not a worker.
 */
bool gm_worker_is_caught_up(void);

/** gm_worker_begin() - an op for the request's core calls, which parks and can be interrupted. */
struct gm_op *gm_worker_begin(fuse_req_t req);

/** gm_worker_begin_brief() - the same without re-arming epoll, for calls that skip the driver. */
struct gm_op *gm_worker_begin_brief(fuse_req_t req);

/** gm_worker_op() - the request's op, for its refusal, which is empty if it began none. */
const struct gm_op *gm_worker_op(void);

/** gm_worker_end() - call it after those calls, and before the reply. */
void gm_worker_end(void);

#endif
