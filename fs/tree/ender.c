// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/ender.h"

#include <signal.h>
#include <sys/param.h>

#include "common/clock.h"
#include "fs/attach/lease.h"
#include "fs/daemon/log.h"
#include "fs/daemon/process.h"
#include "fs/daemon/settings.h"
#include "fs/tree/holder.h"

#define TICK_NS (50 * GM_NS_PER_MS)
#define LEAST_GRACE_MS 1000u
#define MOST_GRACE_MS 10000u

int gm_ending_save(struct gm_fs *fs, struct gm_ending *ending)
{
	const struct gm_ending_record record = {
		.ino = ending->ino,
		.due_ns = ending->due_ns,
		.grace_ns = ending->grace_ns,
		.remover = (uint32_t)ending->remover,
		.remover_thread = (uint32_t)ending->remover_thread,
		.remover_uid = ending->remover_uid,
		.flags = (ending->allowed ? GM_ENDING_ALLOWED : 0) |
			 (ending->unless_answered ? GM_ENDING_UNLESS_ANSWERED : 0),
		.signal = (uint32_t)ending->signal,
		.payer = ending->peer->payer,
	};
	size_t size = sizeof(ending->record) + strlen(ending->path) + 1;
	char *tail;
	int err = 0;

	if (!ending->slot)
		err = gm_journal_reserve(fs->supervision.journal, sizeof(record) + size, &ending->slot) ?:
			      gm_peer_keep(fs, ending->peer, ending->slot);
	if (err || !ending->slot)
		return err;
	tail = gm_batch_put(&fs->tree.batch, ending->slot, GM_RECORD_ENDING, &record,
			    sizeof(record), size);
	stpcpy(mempcpy(tail, &ending->record, sizeof(ending->record)), ending->path);
	return 0;
}

void gm_ending_free(struct gm_fs *fs, struct gm_ending *ending)
{
	if (ending->slot)
		gm_peer_drop(fs, ending->slot);
	gm_batch_drop(&fs->tree.batch, ending->slot);
	gm_peer_put(fs, ending->peer);
	free(ending);
}

static void finish(struct gm_fs *fs, struct gm_ending *ending)
{
	gm_tree_lock(&fs->tree);
	ending->peer->endings--;
	if (ending->peer->postponed == ending)
		ending->peer->postponed = NULL;
	if (ending->signal)
		ending->peer->terminated = false;
	gm_ending_free(fs, ending);
	gm_tree_unlock(&fs->tree);
}

/* Return: whether the process was still there. */
static bool send_signal(struct gm_fs *fs, struct gm_ending *ending, int number)
{
	const struct gm_peer *peer = ending->peer;
	char name[GM_COMM_SIZE];

	gm_process_name(peer->pid, name);
	ending->signal = number;
	ending->due_ns = gm_now_ns() + ending->grace_ns;
	if (!gm_peer_is_alive(peer) || gm_peer_signal(peer, number))
		return false;
	gm_tree_lock(&fs->tree);
	gm_ending_save(fs, ending);
	gm_tree_unlock(&fs->tree);
	gm_log(LOG_NOTICE,
	       "sent %s to process %d (%s), which held dev%u/%s when process %d of user %u deleted it",
	       number == SIGTERM ? "SIGTERM" : "SIGKILL", peer->pid, name, ending->record.device,
	       ending->path, ending->remover, ending->remover_uid);
	ending->record.act = number == SIGTERM ? GM_ACT_TERMINATE : GM_ACT_KILL;
	ending->record.pid = peer->pid;
	gm_events_push(fs->events, &ending->record, ending->path);
	return true;
}

/* A process that holds many deleted files gets one SIGTERM. Return: whether this sent it. */
static bool terminate(struct gm_fs *fs, struct gm_ending *ending)
{
	bool first;

	gm_tree_lock(&fs->tree);
	first = !ending->peer->terminated;
	ending->peer->terminated = true;
	gm_tree_unlock(&fs->tree);
	return first && send_signal(fs, ending, SIGTERM);
}

static bool has_answered(struct gm_fs *fs, const struct gm_ending *ending)
{
	struct gm_holder *holder;
	bool answered = true;

	gm_tree_lock(&fs->tree);
	holder = gm_holder_first(&fs->tree, ending->ino, ending->peer->pid);
	for (; answered && holder && holder->pid == ending->peer->pid;
	     holder = gm_holder_next(holder)) {
		struct gm_lease *lease = gm_holder_lease(holder);
		struct gm_lease_stat stat = { 0 };

		if (lease)
			gm_lease_stat(lease, &stat);
		answered = !stat.mapped || stat.acknowledged;
	}
	gm_tree_unlock(&fs->tree);
	return answered;
}

static bool awaits_remover(struct gm_fs *fs, const struct gm_ending *ending)
{
	uint64_t until_ns;

	gm_tree_lock(&fs->tree);
	until_ns = ending->walk_ends_ns;
	gm_tree_unlock(&fs->tree);
	return gm_now_ns() < until_ns && gm_process_exists(ending->remover);
}

/* Return: whether there is more to do. After SIGKILL it only shows as ending for a while. */
static bool advance(struct gm_fs *fs, struct gm_ending *ending)
{
	if (!gm_peer_is_alive(ending->peer))
		return false;
	if (!ending->signal && ending->unless_answered && has_answered(fs, ending))
		return false;
	if (gm_now_ns() < ending->due_ns)
		return true;
	if (!ending->signal)
		return awaits_remover(fs, ending) || terminate(fs, ending);
	return ending->signal == SIGTERM && send_signal(fs, ending, SIGKILL);
}

static void advance_or_finish(struct gm_fs *fs, struct gm_ending *ending)
{
	if (!advance(fs, ending)) {
		finish(fs, ending);
		return;
	}
	gm_tree_lock(&fs->tree);
	ending->next = fs->endings;
	fs->endings = ending;
	gm_tree_unlock(&fs->tree);
	gm_task_schedule(&fs->ender);
}

/* Return: whether an earlier ending of the process stands for this one, and now waits longer. */
static bool join_postponed(struct gm_ending *ending)
{
	struct gm_ending *first = ending->peer->postponed;

	if (!ending->walk_ends_ns)
		return false;
	if (!first)
		ending->peer->postponed = ending;
	else if (first->remover == ending->remover)
		first->walk_ends_ns = ending->walk_ends_ns;
	return first && first->remover == ending->remover;
}

void gm_ender_add(struct gm_fs *fs, struct gm_ending *ending)
{
	uint64_t recall_ms = gm_settings_get(fs).recall_ms;
	const struct gm_caller caller = { ending->remover_uid, .thread = ending->remover_thread };
	bool allowed = ending->peer && (ending->allowed || gm_peer_may_end(ending->peer, &caller));

	/* After a restart, a lessee has its whole time again to answer the new recall. */
	ending->grace_ns = MIN(MAX(recall_ms, LEAST_GRACE_MS), MOST_GRACE_MS) * GM_NS_PER_MS;
	if (!ending->signal)
		ending->due_ns =
			ending->unless_answered ? gm_now_ns() + recall_ms * GM_NS_PER_MS : 0;
	ending->allowed = allowed;
	gm_tree_lock(&fs->tree);
	allowed = allowed && !join_postponed(ending);
	if (allowed) {
		ending->peer->endings++;
		gm_ending_save(fs, ending);
	} else {
		gm_ending_free(fs, ending);
	}
	gm_tree_unlock(&fs->tree);
	if (allowed)
		advance_or_finish(fs, ending);
}

static int restore(void *context, struct gm_record record)
{
	const struct gm_ending_record saved = GM_RECORD_HEAD(gm_ending_record, record);
	const char *path = gm_record_text(record, sizeof(saved) + sizeof(struct gm_event_record));
	struct gm_ending *ending = path ? malloc(sizeof(*ending) + strlen(path) + 1) : NULL;
	struct gm_fs *fs = context;
	int err;

	if (!ending)
		return path ? -ENOMEM : -EUCLEAN;
	*ending = (struct gm_ending){
		.next = fs->endings,
		.ino = saved.ino,
		.due_ns = saved.due_ns,
		.grace_ns = saved.grace_ns,
		.remover = (pid_t)saved.remover,
		.remover_thread = (pid_t)saved.remover_thread,
		.slot = record.slot,
		.remover_uid = saved.remover_uid,
		.unless_answered = saved.flags & GM_ENDING_UNLESS_ANSWERED,
		.allowed = saved.flags & GM_ENDING_ALLOWED,
		.signal = (int)saved.signal,
	};
	memcpy(&ending->record, (const char *)record.data + sizeof(saved), sizeof(ending->record));
	stpcpy(ending->path, path);
	fs->endings = ending;
	gm_tree_lock(&fs->tree);
	err = gm_peer_restore(fs, record.slot, saved.payer, &ending->peer);
	if (ending->peer && ending->signal)
		ending->peer->terminated = true;
	gm_tree_unlock(&fs->tree);
	return err;
}

int gm_ender_restore(struct gm_fs *fs)
{
	return gm_records_each(fs->supervision.journal, GM_RECORD_ENDING, restore, fs);
}

static void take_each(struct gm_fs *fs, void (*take)(struct gm_fs *fs, struct gm_ending *ending))
{
	struct gm_ending *ending, *next;

	gm_tree_lock(&fs->tree);
	ending = fs->endings;
	fs->endings = NULL;
	gm_tree_unlock(&fs->tree);
	for (; ending; ending = next) {
		next = ending->next;
		take(fs, ending);
	}
}

void gm_ender_resume(struct gm_fs *fs)
{
	take_each(fs, gm_ender_add);
}

static void tick(void *context)
{
	struct gm_fs *fs = context;

	if (gm_task_sleep(&fs->ender, gm_now_ns() + TICK_NS))
		take_each(fs, advance_or_finish);
}

int gm_ender_start(struct gm_fs *fs)
{
	return gm_task_start(&fs->ender, tick, fs);
}

void gm_ender_stop(struct gm_fs *fs)
{
	gm_task_stop(&fs->ender);
	take_each(fs, finish);
}
