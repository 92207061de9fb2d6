// SPDX-License-Identifier: Apache-2.0
/* gpumem pin, unpin, prefetch and evict. */
#include <errno.h>
#include <fts.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "common/size.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/files.h"
#include "tools/cmd/overdue.h"
#include "tools/cmd/room.h"
#include "tools/ui/progress.h"
#include "tools/ui/table.h"
#include "tools/ui/text.h"

#define HOLD_MOST_SECONDS (365 * 86400.0)

#define FILE_OPTIONS_HELP                                                                \
	"  -r, --recursive       act on every file under a directory, following links\n" \
	"  -v, --verbose         name each file\n"

static const char pin_help[] = "Usage: gpumem pin [OPTION]... PATH...\n"
			       "Swap files in, and keep them on the GPU.\n"
			       "\n"
			       "  gpumem pin -r /gpumem/dev0/gpt2\n"
			       "\n" FILE_OPTIONS_HELP;

static const char unpin_help[] = "Usage: gpumem unpin [OPTION]... PATH...\n"
				 "Let files be swapped out again.\n"
				 "\n"
				 "  gpumem unpin -r dev0\n"
				 "\n" FILE_OPTIONS_HELP;

static const char prefetch_help[] =
	"Usage: gpumem prefetch [OPTION]... PATH...\n"
	"Swap files in now. They can be swapped out again when memory is needed.\n"
	"\n"
	"  gpumem prefetch -r dev0/next-model\n"
	"\n" FILE_OPTIONS_HELP;

static const char evict_help[] =
	"Usage: gpumem evict [OPTION]... PATH...\n"
	"       gpumem evict --free SIZE [OPTION]... [DEVICE]...\n"
	"Swap files out to the host, recalling their leases. For a device, swap out all that is\n"
	"not pinned or firmly attached. A program's directory needs no -r.\n"
	"\n"
	"  gpumem evict -r dev0/old-model\n"
	"  gpumem evict --free 16G --hold 2m dev0 && python train.py\n"
	"\n" FILE_OPTIONS_HELP
	"      --free SIZE       swap data out until the driver reports SIZE free\n"
	"      --hold DURATION   then keep files from using that memory for DURATION. The\n"
	"                        command does not wait. By itself, --hold 0 cancels this.\n"
	"      --unpin           unpin files too, if that is needed\n"
	"  -n, --dry-run         say what would be done\n";

enum {
	OPTION_FREE = GM_OPTION_OWN,
	OPTION_HOLD,
	OPTION_UNPIN
};

/** struct job - @target: the current one. @overdue: what it was like when an eviction was busy. */
struct job {
	int (*call)(const char *path);
	const char *doing, *done;
	bool recursive;
	struct gm_evict_request request;
	const struct gm_target *target;
	struct gm_overdue overdue;
};

struct paths {
	char **list;
	size_t count;
	void *seen; /* inode numbers, for tsearch() */
};

static void say(const char *verb, const char *path)
{
	gm_text_status(NULL);
	printf("%s ", verb);
	gm_text_put(path, stdout);
	putchar('\n');
}

/* @handle: of the file, or 0 for a whole device. */
static void report_eviction(struct job *job, int err, uint64_t handle)
{
	char *message = gm_format("%s", gpumem_error());

	if (err == -EBUSY)
		gm_overdue_read(&job->overdue, job->target);
	if (err != -EBUSY || !gm_overdue_name(&job->overdue, handle))
		gm_warn("%s", message);
	free(message);
}

/*
 * Check first, so that a busy file is not unpinned in vain and a device's pinned files are skipped.
 */
static bool evict_file(struct job *job, const char *path, bool of_device, int *err)
{
	struct gpumem_stat stat;
	bool blocked;

	*err = gpumem_stat(path, &stat);
	if (*err)
		return true;
	blocked = stat.pins > (job->request.unpin ? stat.pin : 0);
	if (blocked && !of_device)
		return gm_warn("%s: cannot evict it: %s", path,
			       stat.pins > stat.pin ?
				       "it is busy in a process, which 'gpumem who' names" :
				       "it is pinned, so busy; add --unpin");
	if (blocked || (!stat.resident_bytes && !stat.pin))
		return true;
	if (job->request.dry_run) {
		say(stat.pin ? "would unpin and evict" : "would evict", path);
		return true;
	}
	/* Waiting for a stopped process again with each of its files could take hours. */
	if (gm_overdue_name(&job->overdue, stat.handle))
		return false;
	*err = (stat.pin ? gpumem_unpin(path) : 0) ?: gpumem_evict(path);
	if (*err == -EBUSY || (*err && stat.pin)) {
		report_eviction(job, *err, stat.handle);
		*err = stat.pin ? gpumem_pin(path) : 0;
		return false;
	}
	if (!*err && job->request.verbose)
		say(job->done, path);
	return true;
}

/* A file that was @found by a walk may have gone since. */
static bool treat_file(struct job *job, const char *path, bool found)
{
	bool good = true;
	int err;

	if (job->call == gpumem_evict) {
		good = evict_file(job, path, !job->recursive && found && !*job->target->within,
				  &err);
	} else {
		err = job->call(path);
		if (!err && job->request.verbose)
			say(job->done, path);
	}
	if (err && !(found && (err == -ENOENT || err == -ESTALE)))
		return gm_warn("%s", gpumem_error());
	return good;
}

static int by_inode(const void *a, const void *b)
{
	ino_t left = *(const ino_t *)a, right = *(const ino_t *)b;

	return (left > right) - (left < right);
}

/* Several links may lead to one file or folder, or back to a folder that contains them. */
static bool is_first_visit(struct paths *paths, ino_t inode)
{
	ino_t *key = gm_need(malloc(sizeof(*key)));
	ino_t **found;

	*key = inode;
	found = gm_need(tsearch(key, &paths->seen, by_inode));
	if (*found == key)
		return true;
	free(key);
	return false;
}

/* A snapshot in a Hugging Face cache is a folder of links. */
static bool follow(FTS *walk, FTSENT *link)
{
	struct stat target;

	if (stat(link->fts_path, &target))
		return gm_warn("%s: skipped, as this link cannot be followed: %m", link->fts_path);
	if (target.st_dev != link->fts_statp->st_dev)
		return gm_warn("%s: skipped, as this link leads out of the mount", link->fts_path);
	return !fts_set(walk, link, FTS_FOLLOW);
}

static bool find_files(char *top, bool follow_links, struct paths *paths)
{
	FTS *walk = fts_open((char *[]){ top, NULL }, FTS_PHYSICAL | FTS_XDEV | FTS_NOCHDIR, NULL);
	bool good = true;
	FTSENT *entry;

	if (!walk)
		return gm_target_fail(top);
	while ((entry = fts_read(walk))) {
		int info = entry->fts_info;

		errno = entry->fts_errno;
		if ((info == FTS_F || info == FTS_D) &&
		    !is_first_visit(paths, entry->fts_statp->st_ino)) {
			fts_set(walk, entry, FTS_SKIP);
		} else if (info == FTS_SL && follow_links) {
			good &= follow(walk, entry);
		} else if (info == FTS_F) {
			paths->list = gm_grow(paths->list, paths->count, sizeof(*paths->list));
			paths->list[paths->count++] = gm_need(strdup(entry->fts_path));
		} else if ((info == FTS_DNR || info == FTS_NS || info == FTS_ERR) &&
			   errno != ENOENT) {
			good = gm_target_fail(entry->fts_path);
		}
	}
	fts_close(walk);
	return good;
}

static bool treat_tree(struct job *job, const struct gm_target *target)
{
	struct paths paths = { 0 };
	bool good = true;

	for (unsigned int i = target->first; i < target->end; i++) {
		char *top = gm_format("%s/dev%u%s%s", gpumem_root(target->mount), i,
				      *target->within ? "/" : "", target->within);

		/* A whole device means the files that lie on it, wherever its links lead. */
		good &= find_files(top, *target->within, &paths);
		free(top);
	}
	for (size_t i = 0; i < paths.count; i++) {
		gm_progress_say("%s %zu of %zu, %s", job->doing, i + 1, paths.count, paths.list[i]);
		good &= treat_file(job, paths.list[i], true);
		free(paths.list[i]);
	}
	free(paths.list);
	tdestroy(paths.seen, free);
	return good;
}

/* A leased file that staging had room for is on its way back to a program that uses it. */
static bool has_stuck_file(const struct gm_target *target, const struct gm_usage *usage)
{
	struct gm_target device = *target;
	struct gm_files files = { 0 };
	bool stuck = !gm_files_read(&device, &files);

	for (size_t i = 0; i < files.count; i++) {
		const struct gm_file_row *file = &files.rows[i];

		if (file->resident_bytes && !file->pins)
			stuck |= !file->leases || usage->swapped_bytes + file->resident_bytes >
							  usage->swap_limit_bytes;
	}
	gm_files_free(&files);
	return stuck;
}

/* The daemon reaches deleted files too, which a walk cannot. */
static bool evict_device(struct job *job, const struct gm_target *target)
{
	struct gm_usage usage;
	int err;

	if (job->request.dry_run)
		return treat_tree(job, target);
	if ((job->request.unpin || job->request.verbose) && !treat_tree(job, target))
		return false;
	err = gpumem_device_evict(target->mount, target->first);
	if (err) {
		report_eviction(job, err, 0);
		return false;
	}
	if (!gm_usage_read(target, target->first, &usage))
		return false;
	/* What is leased now has been brought back by a program that is using it. */
	usage.held_bytes += usage.leased_bytes;
	if (usage.used_bytes <= usage.held_bytes || !has_stuck_file(target, &usage))
		return true;
	return gm_warn(
		"%s: %s is still resident; it is being written, or staging is full (swap=%s)",
		usage.device, gm_brief_size(usage.used_bytes - usage.held_bytes).text,
		gm_brief_size(usage.swap_limit_bytes).text);
}

static bool treat(struct gm_target *target, void *context)
{
	struct job *job = context;
	struct stat st;
	bool good;

	if (stat(target->path, &st))
		return gm_target_fail(target->path);
	job->target = target;
	gm_progress_say("%s %s", job->doing, target->path);
	gm_progress_start(target);
	if (!S_ISDIR(st.st_mode))
		good = treat_file(job, target->path, false);
	else if (job->recursive || (job->call == gpumem_evict && gm_target_is_program(target)))
		good = treat_tree(job, target);
	else if (job->call == gpumem_evict && gm_target_is_device(target))
		good = evict_device(job, target);
	else
		good = gm_warn("%s: a directory; add -r to take the files in it", target->path);
	gm_progress_stop();
	gm_overdue_free(&job->overdue);
	return good;
}

static int run_job(struct job *job, char **paths)
{
	if (!*paths)
		gm_usage_error("name a file");
	return gm_exit_status(gm_targets_visit(paths, treat, job));
}

static int run_simple(int argc, char **argv, const char *help, struct job job)
{
	static const struct option options[] = { { "recursive", no_argument, NULL, 'r' },
						 { "verbose", no_argument, NULL, 'v' },
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = "rRv", .options = options, .help = help };

	for (int option; (option = gm_next_option(argc, argv, &syntax));)
		*(option == 'v' ? &job.request.verbose : &job.recursive) = true;
	return run_job(&job, argv + optind);
}

int gm_command_pin(int argc, char **argv)
{
	return run_simple(argc, argv, pin_help,
			  (struct job){ gpumem_pin, "pinning", .done = "pinned" });
}

int gm_command_unpin(int argc, char **argv)
{
	return run_simple(argc, argv, unpin_help,
			  (struct job){ gpumem_unpin, "unpinning", .done = "unpinned" });
}

int gm_command_prefetch(int argc, char **argv)
{
	return run_simple(argc, argv, prefetch_help,
			  (struct job){ gpumem_prefetch, "fetching", .done = "fetched" });
}

static uint64_t parse_hold(const char *text)
{
	double seconds;
	const char *why = gm_duration_parse(text, &seconds);

	if (why)
		gm_usage_error("--hold '%s': %s", text, why);
	return (uint64_t)(MIN(seconds, HOLD_MOST_SECONDS) * 1000 + 0.5);
}

int gm_command_evict(int argc, char **argv)
{
	static const struct option options[] = { { "recursive", no_argument, NULL, 'r' },
						 { "verbose", no_argument, NULL, 'v' },
						 { "free", required_argument, NULL, OPTION_FREE },
						 { "hold", required_argument, NULL, OPTION_HOLD },
						 { "unpin", no_argument, NULL, OPTION_UNPIN },
						 { "dry-run", no_argument, NULL, 'n' },
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = "rRvn", .options = options, .help = evict_help };
	struct job job = { gpumem_evict, "evicting", .done = "evicted" };
	struct gm_evict_request *request = &job.request;
	const char *hold = NULL;
	uint64_t bytes;

	for (int option; (option = gm_next_option(argc, argv, &syntax));) {
		job.recursive |= option == 'r' || option == 'R';
		request->verbose |= option == 'v';
		request->dry_run |= option == 'n';
		request->unpin |= option == OPTION_UNPIN;
		request->size = option == OPTION_FREE ? optarg : request->size;
		hold = option == OPTION_HOLD ? optarg : hold;
	}
	request->hold_ms = hold ? parse_hold(hold) : 0;
	if (request->size && gm_size_parse(request->size, 100, &bytes))
		gm_usage_error("--free '%s': expected a size such as 16G, 512M or 80%%",
			       request->size);
	if (request->size)
		return gm_exit_status(gm_targets_visit(argv + optind, gm_room_make, request));
	if (request->hold_ms || (hold && request->dry_run))
		gm_usage_error("--hold needs --free");
	if (hold)
		return gm_exit_status(gm_targets_visit(argv + optind, gm_room_release, NULL));
	return run_job(&job, argv + optind);
}
