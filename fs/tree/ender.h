/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Ending the holders of deleted files: SIGTERM, and SIGKILL after a grace period. Whether a holder
 * may be ended is decided in delete.c; this keeps the time, signals and logs.
 */
#ifndef GM_FS_TREE_ENDER_H
#define GM_FS_TREE_ENDER_H

#include "fs/daemon/peer.h"

/**
 * struct gm_ending - the ending of one process, for one file. It has a reference to @peer.
 * @remover: with @remover_uid and @remover_thread, who deleted it
 * @allowed: the remover was found to have the right
 * @record: the file's figures, for the event
 * @unless_answered: a lessee, which is spared if it acknowledges the recall in time
 * @walk_ends_ns: if not 0, SIGTERM waits until then for the remover to exit. It needs the tree's
 *	lock, and a restart forgets it.
 */
struct gm_ending {
	struct gm_ending *next;
	struct gm_peer *peer;
	uint64_t ino, due_ns, grace_ns, walk_ends_ns;
	pid_t remover, remover_thread;
	gm_slot slot;
	uid_t remover_uid;
	struct gm_event_record record;
	bool unless_answered, allowed;
	int signal; /* the last that was sent, or 0 */
	char path[];
};

/** gm_ending_save() - put it in the journal. It needs the tree's lock. Return: 0 or an error. */
int gm_ending_save(struct gm_fs *fs, struct gm_ending *ending);

/** gm_ending_free() - of one that was never added. It needs the tree's lock. */
void gm_ending_free(struct gm_fs *fs, struct gm_ending *ending);

/**
 * gm_ender_add() - take over @ending, which is from malloc(), and begin it if the remover has the
 * right. Call it without the tree's lock, while the remover waits for its reply.
 */
void gm_ender_add(struct gm_fs *fs, struct gm_ending *ending);

/** gm_ender_restore() - read the endings back. It fails as gm_records_each(). */
int gm_ender_restore(struct gm_fs *fs);

/** gm_ender_resume() - go on with them, before the saved replies are sent. */
void gm_ender_resume(struct gm_fs *fs);

int gm_ender_start(struct gm_fs *fs);

/** gm_ender_stop() - forget the endings that are under way. */
void gm_ender_stop(struct gm_fs *fs);

#endif
