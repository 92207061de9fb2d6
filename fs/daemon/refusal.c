// SPDX-License-Identifier: Apache-2.0
/*
 * A reply carries only an errno, and one errno has many causes. So the daemon keeps the figures of
 * its latest refusals, and the library asks for the cause right after a call has failed. The text
 * is built only then, which keeps a refusal cheap.
 *
 * A user learns only of their own refusals, and the text names only files that they own.
 */
#include "fs/daemon/refusal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "common/clock.h"
#include "common/size.h"
#include "common/utf8.h"
#include "fs/daemon/process.h"
#include "fs/tree/holder.h"

#define KEPT_NS (10 * GM_NS_PER_SECOND)
#define DESCRIPTORS_NEEDED 8 /* one driver call may open several */
#define PIDS_SHOWN 4
#define SIZE(bytes) gm_size_format(bytes).text

/* The driver reports a lack of descriptors as a failure of its own, or as a lack of memory. */
static bool is_out_of_descriptors(void)
{
	int fds[DESCRIPTORS_NEEDED], count = 0;
	bool out;

	while (count < DESCRIPTORS_NEEDED &&
	       (fds[count] = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)) >= 0)
		count++;
	out = count < DESCRIPTORS_NEEDED && errno == EMFILE;
	while (count)
		close(fds[--count]);
	return out;
}

void gm_refusal_record(struct gm_fs *fs, struct gm_caller caller, bool whole_process, int err,
		       const struct gm_op *op)
{
	bool maybe_driver = err == -ENOSPC || err == -EIO || err == -ENOMEM;
	enum gm_quota quota = gm_quota_last_refused();
	struct gm_refusals *refusals = &fs->refusals;
	struct gm_refused refused;

	if (!maybe_driver && op->refusal.cause != GM_CAUSE_LEASE && err != -EDQUOT &&
	    err != -EFBIG && err != -ENFILE)
		return;
	refused = (struct gm_refused){
		.caller = caller,
		.whole_process = whole_process,
		.err = err,
		.time_ns = gm_now_ns(),
		.figures = op->refusal,
		.quota = quota,
		.no_descriptors = maybe_driver && is_out_of_descriptors(),
	};
	gm_mutex_lock(&refusals->lock);
	refusals->ring[refusals->next++ % GM_REFUSALS] = refused;
	gm_mutex_unlock(&refusals->lock);
}

/* Take the caller's newest refusal with @err. One that is not found has an error of 0. */
static struct gm_refused take(struct gm_refusals *refusals, const struct gm_caller *caller, int err)
{
	pid_t process = gm_process_of(caller->thread);
	struct gm_refused found = { .quota = GM_QUOTAS };
	uint64_t now = gm_now_ns();

	gm_mutex_lock(&refusals->lock);
	for (unsigned int age = 1; !found.err && age <= GM_REFUSALS; age++) {
		struct gm_refused *at = &refusals->ring[(refusals->next - age) % GM_REFUSALS];
		bool same = at->whole_process ? !process || at->caller.thread == process :
						at->caller.thread == caller->thread;

		if (same && at->err == err && at->caller.uid == caller->uid &&
		    at->time_ns + KEPT_NS > now) {
			found = *at;
			at->err = 0;
		}
	}
	gm_mutex_unlock(&refusals->lock);
	return found;
}

/* No room */

/* An admin's program may print the text as it is, and the name may be anyone's. */
static void print_name(const char *name, FILE *out)
{
	for (size_t length; *name; name += length) {
		uint32_t code;

		length = gm_utf8_decode(name, &code);
		if (gm_utf8_is_unsafe(code))
			fputc('?', out);
		else
			fwrite(name, 1, length, out);
	}
}

static void print_file(struct gm_fs *fs, uid_t asker, struct gm_node *node, FILE *out)
{
	char path[NAME_MAX];

	if (gm_fs_owns(fs, asker, node)) {
		fprintf(out, "dev%u/", node->device);
		print_name(gm_node_path(node, path, sizeof(path)), out);
	} else {
		fprintf(out, "a file of user %u", node->uid);
	}
}

static void print_held_file(struct gm_fs *fs, uid_t asker, struct gm_node *node, FILE *out)
{
	pid_t pids[PIDS_SHOWN + 1];
	size_t count = gm_holder_list(&fs->tree, node, pids, PIDS_SHOWN + 1);
	struct gm_alloc_stat stat;

	gm_alloc_stat(node->alloc, &stat);
	print_file(fs, asker, node, out);
	fprintf(out, " (%s%s, %s", SIZE(stat.granted), stat.deleted ? ", deleted" : "",
		stat.pin ? "pinned" : "");
	if (stat.pins > stat.pin) {
		fprintf(out, "%s%s", stat.pin ? " and " : "", stat.attaches ? "attached" : "held");
		for (size_t i = 0; i < MIN(count, PIDS_SHOWN); i++)
			fprintf(out, "%s%d", i ? ", " : " by process ", pids[i]);
		fputs(count > PIDS_SHOWN ? " and more" : "", out);
	}
	fputc(')', out);
}

static void print_held(struct gm_fs *fs, uid_t asker, const struct gm_refusal *figures, FILE *out)
{
	uint64_t handles[GM_LARGEST_HELD];
	size_t count = gm_device_largest_held(fs->devices[figures->device].core, handles);
	const char *before = ", including ";

	fprintf(out, "; %s is held", SIZE(figures->held));
	gm_tree_lock(&fs->tree);
	for (size_t i = 0; i < count; i++) {
		struct gm_node *node = gm_node_find(&fs->tree, handles[i]);

		if (!node)
			continue;
		fputs(before, out);
		print_held_file(fs, asker, node, out);
		before = ", ";
	}
	gm_tree_unlock(&fs->tree);
	fputs(": see gpumem df and gpumem who, or gpumem unpin", out);
}

static void print_lease(struct gm_fs *fs, uid_t asker, const struct gm_refusal *figures, FILE *out)
{
	struct gm_node *node;

	fprintf(out, "process %d %s ", figures->lease.pid,
		!figures->lease.overdue	    ? "is using" :
		figures->lease.acknowledged ? "has not given up" :
					      "has not answered the recall of");
	gm_tree_lock(&fs->tree);
	node = gm_node_find(&fs->tree, figures->lease.handle);
	if (node)
		print_file(fs, asker, node, out);
	else
		fputs("a file", out);
	gm_tree_unlock(&fs->tree);
	if (figures->lease.overdue)
		fprintf(out, ", which is overdue after %.1f s: see gpumem who, or gpumem rm --kill",
			(double)figures->lease.recalled_ms / 1000);
	else
		fputs(": wait longer, or see gpumem who", out);
}

static void print_staging(const struct gm_fs *fs, const struct gm_refusal *figures, FILE *out)
{
	struct statvfs disk;

	if (figures->disk_full) {
		fputs("; the disk of swap_dir is full", out);
		if (!fstatvfs(fs->swap_dir, &disk))
			fprintf(out, ", with %s free", SIZE(disk.f_bavail * disk.f_frsize));
		fputs(": make room on it, or delete files", out);
	} else if (!figures->swap_limit) {
		fputs("; swap is off (swap=0): delete files, or raise swap=", out);
	} else {
		fprintf(out, "; staging has only %s left of swap=%s: delete files, or raise swap=",
			SIZE(figures->staging_room), SIZE(figures->swap_limit));
	}
}

/* Name each thing that is in the way, and nothing that is not. */
static void explain_room(struct gm_fs *fs, uid_t asker, const struct gm_refusal *figures, FILE *out)
{
	uint64_t cap = MIN(figures->limit, MIN(figures->reserve_cap, figures->ceiling));
	uint64_t needs = figures->asked + figures->own, after = figures->used + figures->asked;
	bool within_limit = figures->held + needs <= figures->limit;
	bool others = within_limit && figures->ceiling < MIN(figures->limit, after);
	bool reserve = within_limit && figures->reserve_cap < MIN(figures->limit, after);
	bool held = figures->held && figures->held + needs > cap && needs <= figures->limit;
	bool leased = figures->lease.handle && figures->held + needs <= cap &&
		      figures->held + figures->leased + needs > cap;
	bool unexplained =
		within_limit && !held && !leased && !figures->paused && !others && !reserve;
	bool eviction_helps = figures->held + (figures->grows ? figures->asked : needs) <= cap;
	bool staging = figures->disk_full || (unexplained && figures->staging_tight) ||
		       (eviction_helps && after > cap + figures->staging_room);

	fprintf(out, "no room for %s on dev%u, whose limit is %s", SIZE(figures->asked),
		figures->device, SIZE(figures->limit));
	if (needs > figures->limit && !figures->disk_full)
		fprintf(out,
			"; it needs %s in all: use another device, or raise size=", SIZE(needs));
	if (held)
		print_held(fs, asker, figures, out);
	if (figures->paused)
		fputs("; this program is paused: see gpumem resume", out);
	if (leased) {
		fprintf(out, "; %s is leased, and ", SIZE(figures->leased));
		print_lease(fs, asker, figures, out);
	}
	if (others)
		fprintf(out,
			"; other programs on the GPU and the headroom leave it only %s: see gpumem who",
			SIZE(figures->ceiling));
	if (reserve)
		fprintf(out, "; gpumem evict --hold keeps it under %s for now: --hold 0 ends that",
			SIZE(figures->reserve_cap));
	if (staging)
		print_staging(fs, figures, out);
	if (unexplained && !staging)
		fprintf(out,
			"; %s is in use, and other requests have claimed the rest or the driver refused it: try again",
			SIZE(figures->used));
	if (figures->could_not_wait)
		fputs("; it could not wait, since too many requests already do", out);
}

/* Limits */

static void explain_user(const struct gm_refusal *figures, FILE *out)
{
	bool hold = figures->cause == GM_CAUSE_USER_HOLD;

	fprintf(out, "this user is at a limit: %s=%s lets user %u %s no more on dev%u",
		hold ? "user_hold" : "user_size", SIZE(figures->limit), figures->uid,
		hold ? "pin or attach" : "store", figures->device);
	fprintf(out, "; %s is %s and this needs %s more: %s, or ask an admin to raise it",
		SIZE(figures->used), hold ? "held" : "stored", SIZE(figures->asked),
		hold ? "unpin or detach files" : "delete files");
}

static void explain_quota(const struct gm_fs *fs, enum gm_quota quota, FILE *out)
{
	static const char *const things[GM_QUOTAS] = {
		[GM_QUOTA_NAMES] = "files, folders and links (a quarter of nr_inodes=)",
		[GM_QUOTA_TEXT] = "bytes of extended attributes and symbolic links",
		[GM_QUOTA_FILES] = "open files (max_open=)",
		[GM_QUOTA_CONNECTIONS] = "connections",
		[GM_QUOTA_PEERS] = "connected processes",
		[GM_QUOTA_PARKED] = "waiting requests",
		[GM_QUOTA_WAITS] = "waiting calls",
		[GM_QUOTA_STREAMS] = "open listings, event streams and control descriptors",
		[GM_QUOTA_SNAPSHOTS] = "4 KiB pages of snapshots of open files in sys/",
		[GM_QUOTA_MAPPED] = "bytes of mapped pages of files that a GPU may write",
		[GM_QUOTA_TICKETS] = "attach tickets that are not used yet",
		[GM_QUOTA_HOLDS] = "attachments, working sets and their members",
	};
	const struct gm_limit *limit = &fs->quotas.limits[quota];

	fprintf(out, "this user is at a limit: %" PRIu64 " %s", limit->each,
		things[quota] ?: "of one of the daemon's resources");
	if (limit->all_users != UINT64_MAX)
		fprintf(out, " for one user, or %" PRIu64 " for all together", limit->all_users);
	fputs("; give some up, or see LIMITS in gpumemfs(8)", out);
}

static bool explain_names(struct gm_fs *fs, FILE *out)
{
	bool full;

	gm_tree_lock(&fs->tree);
	full = fs->tree.entries >= fs->tree.max_entries;
	gm_tree_unlock(&fs->tree);
	if (full)
		fprintf(out, "no room for another name: the mount has nr_inodes=%u; delete files",
			fs->options->nr_inodes);
	return full;
}

static void explain_descriptors(FILE *out)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_NOFILE, &limit);
	fprintf(out,
		"the daemon is out of file descriptors: its limit is %ju; end some clients, or raise it with prlimit --nofile --pid %d",
		(uintmax_t)limit.rlim_cur, getpid());
}

static bool explain(struct gm_fs *fs, const struct gm_caller *caller, int err,
		    struct gm_refused refused, FILE *out)
{
	const struct gm_refusal *figures = &refused.figures;
	enum gm_cause cause = figures->cause;

	if (err == -EDQUOT && (cause == GM_CAUSE_USER_SIZE || cause == GM_CAUSE_USER_HOLD)) {
		explain_user(figures, out);
	} else if ((err == -EDQUOT || err == -ENFILE) && refused.quota != GM_QUOTAS) {
		explain_quota(fs, refused.quota, out);
	} else if (refused.no_descriptors || (err == -ENFILE && is_out_of_descriptors())) {
		explain_descriptors(out);
	} else if (err == -ENOSPC && cause == GM_CAUSE_ROOM) {
		explain_room(fs, caller->uid, figures, out);
	} else if (err == -ENOSPC && cause == GM_CAUSE_STAGING) {
		fprintf(out, "no room to swap out %s", SIZE(figures->asked));
		print_staging(fs, figures, out);
	} else if (cause == GM_CAUSE_LEASE && figures->lease.handle) {
		fputs("cannot swap it out: ", out);
		print_lease(fs, caller->uid, figures, out);
	} else if (cause == GM_CAUSE_DEADLOCK) {
		fprintf(out,
			"this use needs %s on dev%u, which other nested uses hold while they wait for this one's outer buffers; ask for both at once, in one use",
			SIZE(figures->asked), figures->device);
	} else if (err == -EFBIG && cause == GM_CAUSE_FILE_SIZE) {
		fprintf(out,
			"larger than the device's limit: it needs %s of %s; use another device, or raise size=",
			SIZE(figures->asked), SIZE(figures->limit));
	} else {
		return err == -ENOSPC && explain_names(fs, out);
	}
	return true;
}

bool gm_refusal_explain(struct gm_fs *fs, const struct gm_caller *caller, int err, FILE *out)
{
	return explain(fs, caller, err, take(&fs->refusals, caller, err), out);
}

void gm_refusal_describe(struct gm_fs *fs, uid_t asker, int err, const struct gm_op *op, FILE *out)
{
	const struct gm_refused refused = { .figures = op->refusal, .quota = GM_QUOTAS };

	if (op->refusal.cause)
		explain(fs, &(struct gm_caller){ .uid = asker }, err, refused, out);
}
