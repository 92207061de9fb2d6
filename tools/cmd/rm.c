// SPDX-License-Identifier: Apache-2.0
/*
 * gpumem rm. It unlinks as rm(1) does, and then follows the deleted files in the daemon's listing,
 * where each stays for as long as somebody holds it.
 */
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "common/clock.h"
#include "include/gpumem_ioctl.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/files.h"
#include "tools/ui/text.h"

#define SETTLE_NS (500 * GM_NS_PER_MS) /* the daemon hears of a close or an exit a little late */
#define SWAP_OUT_NS (10 * GM_NS_PER_SECOND)
#define FIRST_PAUSE_US 2000u
#define LONGEST_PAUSE_US 100000u

static const char help[] =
	"Usage: gpumem rm [OPTION]... PATH...\n"
	"Delete files, and return once their memory is free, or else name who still has it.\n"
	"\n"
	"  gpumem rm -r dev0/old-model\n"
	"  gpumem rm -r --kill --dry-run dev0/python-4242\n"
	"\n"
	"  -r, --recursive       delete directories, and all that is in them\n"
	"      --kill            end the processes that have the files attached, if you may\n"
	"                        signal them\n"
	"  -n, --dry-run         say what would be done\n";

struct request {
	bool recursive, kill, dry_run;
};

/** struct victim - a name that a dry run would delete. @file: its row, if this is its last name. */
struct victim {
	char *path;
	const struct gm_file_row *file;
};

/**
 * struct removal - the work on one device, which is @target.
 * @kills: --kill, or the mount has delete=kill
 * @foreign: the daemon's process IDs are of another PID namespace
 * @control: see ask_to_kill(), or -1
 * @before: the device's listing, before anything was deleted
 * @deleted: for each row of that, how many of its names were removed; NULL if nothing can be done
 */
struct removal {
	struct removal *next;
	struct request request;
	struct gm_target target;
	bool kills, foreign;
	int control;
	struct gm_files before;
	nlink_t *deleted;
	struct victim *victims;
	size_t victim_count;
};

static bool refuse_kill(const struct gm_target *target)
{
	if (errno == ESRCH)
		return gm_warn("%s: cannot use --kill from outside the daemon's PID namespace",
			       target->path);
	if (errno == ENOTTY)
		return gm_warn("%s: this mount's daemon is too old for --kill", target->path);
	return gm_target_fail(target->path);
}

/* While *@control is open, the daemon treats our unlinks as under delete=kill. */
static bool ask_to_kill(const struct gm_target *target, int *control)
{
	char *path = gm_format("%s/sys/ctl", gpumem_root(target->mount));
	struct gpumem_ioc_mode mode = { 0 };

	*control = open(path, O_RDWR | O_CLOEXEC);
	free(path);
	return (*control >= 0 && !ioctl(*control, GPUMEM_IOC_DELETE_KILLS, &mode)) ||
	       refuse_kill(target);
}

static void take_option(char *line, void *context)
{
	*(bool *)context |= !strcmp(line, "delete kill\n");
}

/* The dry run */

/* From another PID namespace the numbers are not ours to test. */
static const char *ending_of(const struct removal *removal, pid_t pid)
{
	if (removal->foreign)
		return "would be ended if it is in this PID namespace, and you may signal it";
	return kill(pid, 0) ? "would keep it, as you may not signal it" : "would be ended";
}

static const char *fate(const struct removal *removal, const struct gm_file_row *file,
			const struct gm_hold *hold)
{
	switch (hold->state) {
	case GM_HELD_SLEEPING:
		return "could not acquire it again";
	case GM_HELD_OPEN:
	case GM_HELD_SET:
		return "would keep it";
	case GM_HELD_ATTACHED:
		return removal->kills ? ending_of(removal, hold->pid) : "would keep it";
	default:
		if (file->swappable)
			return removal->kills ? ending_of(removal, hold->pid) :
						"would go on, swapped out and behind all others";
		return removal->kills ? "would lose it, and be ended only if it does not answer" :
					"would lose it";
	}
}

/* Unless it does, unlinking a derived file leaves its holders alone. */
static bool loses_a_source(const struct removal *removals, const struct gm_file_row *file)
{
	for (const struct removal *each = removals; each; each = each->next)
		for (size_t i = 0; i < each->victim_count; i++)
			if (each->victims[i].file &&
			    strstr(file->sources, each->victims[i].file->handle))
				return true;
	return false;
}

static void foretell_file(const struct removal *removals, const struct removal *removal,
			  const char *path, const struct gm_file_row *file)
{
	const struct gm_holds *holds = file ? file->holds : NULL;
	const bool spared = holds && file->sources && !loses_a_source(removals, file);

	fputs("would delete ", stdout);
	gm_text_put(path, stdout);
	puts(file && file->deleted ? GM_DELETED_MARK : "");
	for (size_t i = 0; holds && i < holds->count; i++) {
		const struct gm_hold *hold = &holds->list[i];

		printf("  process %d (%s) %s\n", hold->pid, gm_hold_name(hold->state),
		       spared && hold->state != GM_HELD_SLEEPING ?
			       "would keep it, as its sources stay" :
			       fate(removal, file, hold));
	}
}

/* A derived file that was unlinked earlier goes with its source. */
static void foretell(const struct removal *removals, const struct removal *removal)
{
	for (size_t i = 0; i < removal->victim_count; i++)
		foretell_file(removals, removal, removal->victims[i].path,
			      removal->victims[i].file);
	for (size_t i = 0; i < removal->before.count; i++) {
		const struct gm_file_row *file = &removal->before.rows[i];

		if (file->deleted && file->sources && loses_a_source(removals, file))
			foretell_file(removals, removal, file->path, file);
	}
}

/* Deleting */

/* An attribute needs read permission, but only the file's owner and admins have it listed. */
static const struct gm_file_row *find_listed(const struct removal *removal, const char *path)
{
	char handle[17] = "";

	if (lgetxattr(path, "user.gpumem.handle", handle, sizeof(handle) - 1) > 0)
		return gm_files_find(&removal->before, handle);
	for (size_t i = 0; i < removal->before.count; i++)
		if (!removal->before.rows[i].deleted && !strcmp(removal->before.rows[i].path, path))
			return &removal->before.rows[i];
	return NULL;
}

static bool remove_entry(struct removal *removal, const FTSENT *entry)
{
	const struct gm_file_row *file = NULL;
	const char *path = entry->fts_path;
	struct gpumem_stat unlisted = { 0 };

	if (entry->fts_info == FTS_F) {
		file = find_listed(removal, path);
		if (!file && entry->fts_statp->st_nlink == 1)
			gpumem_stat(path, &unlisted);
	}
	/* A program that we have ended takes the rest of its directory with it. */
	if (!removal->request.dry_run && remove(path) &&
	    (errno != ENOENT || (!entry->fts_level && entry->fts_info != FTS_DP)))
		return gm_target_fail(path);
	if (file && ++removal->deleted[file - removal->before.rows] != entry->fts_statp->st_nlink)
		file = NULL;
	if (removal->request.dry_run) {
		removal->victims =
			gm_grow(removal->victims, removal->victim_count, sizeof(struct victim));
		removal->victims[removal->victim_count++] =
			(struct victim){ gm_format("%s", path), file };
		return true;
	}
	return !unlisted.attaches ||
	       gm_warn("%s: deleted, but it was attached, and only its owner can see who has it",
		       path);
}

static bool remove_tree(struct removal *removal, char *top)
{
	FTS *walk = fts_open((char *[]){ top, NULL }, FTS_PHYSICAL | FTS_XDEV | FTS_NOCHDIR, NULL);
	bool good = true;
	FTSENT *entry;

	if (!walk)
		return gm_target_fail(top);
	while ((entry = fts_read(walk))) {
		int info = entry->fts_info;

		errno = entry->fts_errno;
		if (info == FTS_D && !removal->request.recursive) {
			good = gm_warn("%s: a directory; add -r to delete it", top);
			break;
		}
		if (info == FTS_DNR || info == FTS_NS || info == FTS_ERR)
			good &= (errno == ENOENT && entry->fts_level) ||
				gm_target_fail(entry->fts_path);
		else if (info != FTS_D)
			good &= remove_entry(removal, entry);
	}
	fts_close(walk);
	return good;
}

/* Waiting */

/* Whether the daemon is still at work on one of its holders. */
static bool is_being_taken(const struct gm_file_row *file)
{
	for (size_t i = 0; file->holds && i < file->holds->count; i++) {
		const struct gm_hold *hold = &file->holds->list[i];

		if (hold->state != GM_HELD_SLEEPING &&
		    (hold->ending || (hold->recalled && hold->state != GM_HELD_OVERDUE)))
			return true;
	}
	return false;
}

/* Whether all that holds it is a program that goes on, and has given it up for now. */
static bool is_given_up(const struct gm_file_row *file)
{
	return file->swappable && file->holds &&
	       (!strcmp(file->holds->states, "swapped") || !strcmp(file->holds->states, "paused"));
}

/* Read the files that we have deleted and that still exist. */
static bool read_left(struct removal *removal, struct gm_files *left)
{
	bool good = gm_files_read(&removal->target, left);
	size_t kept = 0;

	for (size_t i = 0; i < left->count; i++) {
		struct gm_file_row *row = &left->rows[i];
		const struct gm_file_row *old = gm_files_find(&removal->before, row->handle);

		if (row->deleted && old && removal->deleted[old - removal->before.rows])
			left->rows[kept++] = *row;
		else
			gm_file_row_free(row);
	}
	left->count = kept;
	return good;
}

/* Return: how long it may yet take to come free, if nothing more is seen to happen. */
static uint64_t patience_ns(const struct gm_files *left, bool *busy)
{
	uint64_t most = 0;

	*busy = false;
	for (size_t i = 0; i < left->count; i++) {
		const struct gm_file_row *file = &left->rows[i];

		*busy |= is_being_taken(file);
		if (!is_given_up(file))
			most = MAX(most, SETTLE_NS);
		else if (file->resident_bytes)
			most = SWAP_OUT_NS;
	}
	return most;
}

static const char *remedy(const struct removal *removal, const struct gm_file_row *file)
{
	if (file->sources)
		return "; a derived file is taken from its holders only when a source is deleted too";
	if (!file->attaches && !file->swappable)
		return "";
	return removal->kills ? "; only a process that you may signal is ended" :
				"; ending that frees it, as --kill would have";
}

/* Return: whether the GPU's memory is free, and nobody is left whom we were to end. */
static bool report(const struct removal *removal, const struct gm_file_row *file)
{
	char *holders = gm_holds_sentence(file->holds);
	bool good = is_given_up(file) && !file->resident_bytes && !removal->kills;

	if (good)
		gm_warn("%s: deleted and swapped out; %s goes on", file->path, holders);
	else
		gm_warn("%s: deleted, but its %s is still held by %s%s", file->path,
			GM_SIZE(file->size), holders, remedy(removal, file));
	free(holders);
	return good;
}

static bool await(struct removal *removal)
{
	uint64_t quiet_since = gm_now_ns();
	struct gm_files left = { 0 };
	bool good, busy;

	for (useconds_t pause = FIRST_PAUSE_US;; pause = MIN(2 * pause, LONGEST_PAUSE_US)) {
		uint64_t patience;

		good = read_left(removal, &left);
		patience = patience_ns(&left, &busy);
		if (busy)
			quiet_since = gm_now_ns();
		if (!good || (!busy && gm_now_ns() - quiet_since >= patience))
			break;
		gm_files_free(&left);
		usleep(pause);
	}
	for (size_t i = 0; i < left.count; i++)
		good &= report(removal, &left.rows[i]);
	gm_files_free(&left);
	return good;
}

/* Arguments */

static struct removal *removal_new(struct request request, const char *device)
{
	struct removal *removal = gm_need(malloc(sizeof(*removal)));
	struct gm_target *target = &removal->target;
	struct gpumem_ioc_info info = { 0 };

	*removal = (struct removal){ .request = request, .kills = request.kill, .control = -1 };
	if (!gm_target_open(target, device)) {
		free(removal);
		return NULL;
	}
	gm_target_ioctl(target, GPUMEM_IOC_INFO, &info);
	removal->foreign = gm_is_foreign_namespace(info.pid_namespace);
	if (gm_target_read(target, target->first, "../options", take_option, &removal->kills) &&
	    (!request.kill || ask_to_kill(target, &removal->control)) &&
	    gm_files_read(target, &removal->before))
		removal->deleted = gm_need(calloc(removal->before.count + 1, sizeof(nlink_t)));
	return removal;
}

static void removal_free(struct removal *removal)
{
	if (removal->control >= 0)
		close(removal->control);
	gm_files_free(&removal->before);
	gm_target_close(&removal->target);
	for (size_t i = 0; i < removal->victim_count; i++)
		free(removal->victims[i].path);
	free(removal->victims);
	free(removal->deleted);
	free(removal);
}

/* Find or add the removal for @folder's device. Return: NULL after reporting why there is none. */
static struct removal *removal_for(struct removal **link, struct request request,
				   const struct gm_target *folder)
{
	char *device = gm_format("%s/dev%u", gpumem_root(folder->mount), folder->first);

	while (*link && strcmp((*link)->target.path, device) != 0)
		link = &(*link)->next;
	if (!*link)
		*link = removal_new(request, device);
	free(device);
	return *link && (*link)->deleted ? *link : NULL;
}

/* Only the folder is resolved, so that a link is deleted and not followed. */
static bool remove_in(struct removal **removals, struct request request, const char *folder,
		      const char *name)
{
	struct removal *removal = NULL;
	struct gm_target parent;
	char *path;
	bool good;

	if (!*name || !strcmp(name, ".") || !strcmp(name, ".."))
		return gm_warn("%s%s: name a file or a directory by its own name", folder, name);
	if (!gm_target_open(&parent, folder))
		return false;
	path = gm_format("%s/%s", parent.path, name);
	if (*parent.within || gm_target_is_device(&parent))
		removal = removal_for(removals, request, &parent);
	else
		gm_warn("%s: only what is in a device's directory can be deleted", path);
	good = removal && remove_tree(removal, path);
	free(path);
	gm_target_close(&parent);
	return good;
}

static bool remove_argument(struct removal **removals, struct request request, const char *argument)
{
	char *path = gm_target_expand(argument), *end = path + strlen(path), *slash, *folder;
	bool good;

	while (end > path + 1 && end[-1] == '/')
		*--end = '\0';
	slash = strrchr(path, '/');
	folder = slash ? gm_format("%.*s/", (int)(slash - path), path) : gm_format("./");
	good = remove_in(removals, request, folder, slash ? slash + 1 : path);
	free(folder);
	free(path);
	return good;
}

int gm_command_rm(int argc, char **argv)
{
	static const struct option options[] = { { "recursive", no_argument, NULL, 'r' },
						 { "kill", no_argument, NULL, GM_OPTION_OWN },
						 { "dry-run", no_argument, NULL, 'n' },
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = "rRn", .options = options, .help = help };
	struct removal *removals = NULL;
	struct request request = { 0 };
	bool good = true;

	for (int option; (option = gm_next_option(argc, argv, &syntax));) {
		request.recursive |= option == 'r' || option == 'R';
		request.kill |= option == GM_OPTION_OWN;
		request.dry_run |= option == 'n';
	}
	if (optind == argc)
		gm_usage_error("name a file");
	for (int i = optind; i < argc; i++)
		good &= remove_argument(&removals, request, argv[i]);
	for (struct removal *removal = removals; request.dry_run && removal;
	     removal = removal->next)
		foretell(removals, removal);
	for (struct removal *removal = removals, *next; removal; removal = next) {
		next = removal->next;
		if (removal->deleted && !request.dry_run)
			good &= await(removal);
		removal_free(removal);
	}
	return gm_exit_status(good);
}
