// SPDX-License-Identifier: Apache-2.0
/* gpumem who. */
#include <glob.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "cuda/driver.h"
#include "cuda/nvml.h"
#include "include/gpumem_ioctl.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/files.h"
#include "tools/ui/text.h"

#define CONTAINER_ID_DIGITS 64
#define CANNOT_LIST "cannot list the programs that use the GPU without gpumemfs"

static const char help[] =
	"Usage: gpumem who [OPTION]... [PATH]...\n"
	"List the processes that have files open, attached, leased or in a working set,\n"
	"including deleted files, and those that have released a file and may want it back. For\n"
	"a device or the whole mount, also list the other programs that use the GPU, as NVML\n"
	"reports them.\n"
	"\n"
	"  gpumem who dev0\n"
	"  kill $(gpumem who --pids /gpumem/dev0/model)\n"
	"\n"
	"  -p, --pids            print only the process IDs, each once, and no sleeping one\n"
	"  -u, --user USER       only the processes that this user runs\n";

/** struct holding - a row: a process and a file that it holds, or a GPU that it uses directly. */
struct holding {
	pid_t pid;
	uid_t uid;
	char *command, *cgroup; /* NULL if the process cannot be seen */
	char *pod; /* or NULL */
	const struct gm_file_row *file;
	enum gm_hold_state state; /* of its hold on @file */
	unsigned int device;
	uint64_t size; /* or UINT64_MAX */
	char label[48]; /* shown if there is no @file */
};

struct holdings {
	struct gm_files files;
	struct holding *rows;
	size_t count;
	uid_t user; /* or GM_ANY_USER */
	bool pids_only;
	bool foreign; /* some of the IDs are of another PID namespace */
};

enum {
	PID,
	USER,
	UID,
	COMMAND,
	CGROUP,
	DEVICE,
	SIZE,
	DELETED,
	NAME,
	PATH,
	HOLD,
	POD,
	REASON,
	COLUMNS
};

static const struct gm_column columns[COLUMNS + 1] = {
	[PID] = { "PID", "pid", GM_CELL_NUMBER, "the process" },
	[USER] = { "USER", "user", GM_CELL_TEXT, "who runs it" },
	[UID] = { "UID", "uid", GM_CELL_NUMBER, "that user's ID" },
	[COMMAND] = { "COMMAND", "command", GM_CELL_TEXT, "its name" },
	[CGROUP] = { "CGROUP", "cgroup", GM_CELL_TEXT, "its service or container" },
	[DEVICE] = { "DEVICE", "device", GM_CELL_NUMBER, "the N of devN" },
	[SIZE] = { "SIZE", "size", GM_CELL_BYTES,
		   "the file's size, or the memory that NVML reports" },
	[DELETED] = { "DELETED", "deleted", GM_CELL_FLAG, "whether the file has been deleted" },
	[NAME] = { "NAME", "name", GM_CELL_TEXT, "the file's path within the mount" },
	[PATH] = { "PATH", "path", GM_CELL_TEXT,
		   "its absolute path; none for a program that uses no file" },
	[HOLD] = { "HOLD", "hold", GM_CELL_TEXT,
		   "how it holds the file: open, attached, in-use, idle, swapped and so on" },
	[POD] = { "POD", "pod", GM_CELL_TEXT, "its Kubernetes pod, as NAMESPACE/NAME" },
	[REASON] = { "REASON", "reason", GM_CELL_TEXT,
		     "why a swappable program holds the file firmly" },
};

static const char *reason_of(const struct holding *row)
{
	return row->file && row->state == GM_HELD_ATTACHED ? row->file->reason : NULL;
}

static struct gm_cell holding_cell(const void *context, unsigned int column)
{
	const struct holding *row = context;
	const struct gm_file_row *file = row->file;
	bool seen = row->uid != (uid_t)-1;
	const struct gm_cell cells[COLUMNS] = {
		[PID] = { .number = (uint64_t)row->pid },
		[USER] = { .text = seen ? gm_user_name(row->uid) : NULL },
		[UID] = { .number = row->uid, .absent = !seen },
		[COMMAND] = { .text = row->command },
		[CGROUP] = { .text = row->cgroup },
		[DEVICE] = { .number = row->device },
		[SIZE] = { .number = row->size, .absent = row->size == UINT64_MAX },
		[DELETED] = { .number = file && file->deleted },
		[NAME] = file ? gm_file_table.cell(file, GM_FILE_NAME) :
				(struct gm_cell){ .text = row->label },
		[PATH] = { .text = file ? file->path : NULL },
		[HOLD] = { .text = file ? gm_hold_name(row->state) : NULL },
		[POD] = { .text = row->pod },
		[REASON] = { .text = reason_of(row) },
	};

	return cells[column];
}

static const struct gm_table table = { "holders", columns, "PID,USER,COMMAND,CGROUP,SIZE,NAME",
				       holding_cell };

/* Return: the text of /proc/@pid/@name less its last newline, for the caller to free; or NULL. */
static char *read_proc(pid_t pid, const char *name)
{
	char *path = gm_format("/proc/%d/%s", pid, name), *text = NULL;
	FILE *file = fopen(path, "re");
	size_t size = 0;
	ssize_t length = file ? getdelim(&text, &size, '\0', file) : -1;

	free(path);
	if (file)
		fclose(file);
	if (length > 0) {
		text[length - 1] = '\0';
		return text;
	}
	free(text);
	return NULL;
}

/* The process's cgroup v2 path, or a v1 path if that one is only "/". */
static char *read_cgroup(pid_t pid)
{
	char *text = read_proc(pid, "cgroup"), *rest = text, *line, *best = NULL;

	while ((line = strsep(&rest, "\n"))) {
		char *path = strstr(line, ":/");

		if (path && (!best || !best[1] || (path[2] && !strncmp(line, "0::", 3))))
			best = path + 1;
	}
	best = best ? gm_need(strdup(best)) : NULL;
	free(text);
	return best;
}

/*
 * A container's cgroup is named after its ID, and the kubelet keeps a link for each container that
 * is named POD_NAMESPACE_CONTAINER-ID.log.
 */
static char *read_pod(const char *cgroup)
{
	char *pattern, *pod = NULL, name[NAME_MAX + 1], namespace[NAME_MAX + 1];
	glob_t links;

	while (cgroup && *cgroup && strspn(cgroup, "0123456789abcdef") < CONTAINER_ID_DIGITS)
		cgroup++;
	if (!cgroup || !*cgroup)
		return NULL;
	pattern = gm_format("/var/log/containers/*-%.*s.log", CONTAINER_ID_DIGITS, cgroup);
	if (!glob(pattern, 0, NULL, &links) &&
	    sscanf(basename(links.gl_pathv[0]), "%255[^_]_%255[^_]", name, namespace) == 2)
		pod = gm_format("%s/%s", namespace, name);
	globfree(&links);
	free(pattern);
	return pod;
}

static uid_t read_uid(pid_t pid)
{
	char *status = read_proc(pid, "status");
	const char *line = status ? strstr(status, "\nUid:") : NULL;
	uid_t uid = line ? (uid_t)strtoul(line + strlen("\nUid:"), NULL, 10) : (uid_t)-1;

	free(status);
	return uid;
}

static void describe_process(struct holding *row)
{
	row->uid = read_uid(row->pid);
	row->command = read_proc(row->pid, "comm");
	row->cgroup = read_cgroup(row->pid);
	row->pod = read_pod(row->cgroup);
}

static void add(struct holdings *holdings, struct holding row)
{
	holdings->rows = gm_grow(holdings->rows, holdings->count, sizeof(row));
	holdings->rows[holdings->count++] = row;
}

static bool holds_a_file(const struct holdings *holdings, pid_t pid)
{
	for (size_t i = 0; i < holdings->files.count; i++) {
		const struct gm_holds *holds = holdings->files.rows[i].holds;

		for (size_t j = 0; holds && j < holds->count; j++)
			if (holds->list[j].pid == pid && holds->list[j].state != GM_HELD_SLEEPING)
				return true;
	}
	return false;
}

static bool is_listed(const struct holdings *holdings, const struct holding *row)
{
	for (size_t i = 0; i < holdings->count; i++)
		if (holdings->rows[i].pid == row->pid && holdings->rows[i].device == row->device)
			return true;
	return false;
}

static void add_programs(struct holdings *holdings, struct gm_nvml *nvml,
			 const struct gm_usage *usage, pid_t daemon)
{
	nvmlProcessInfo_t *programs;
	size_t count;
	const char *why = gm_nvml_programs(nvml, usage->uuid, &programs, &count);

	if (why)
		gm_warn("%s: " CANNOT_LIST ": %s", usage->device, why);
	for (size_t i = 0; i < count; i++) {
		struct holding row = { .pid = (pid_t)programs[i].pid,
				       .device = usage->index,
				       .size = programs[i].usedGpuMemory };

		snprintf(row.label, sizeof(row.label), "%s (holds no listed file)", usage->device);
		if (row.pid != daemon && !holds_a_file(holdings, row.pid) &&
		    !is_listed(holdings, &row))
			add(holdings, row);
	}
	free(programs);
}

static bool open_driver(struct gpumem *mount, struct gm_driver *driver)
{
	char path[PATH_MAX], why[256];

	if (!gm_driver_adopt(mount, path))
		return gm_warn(CANNOT_LIST ": %s", gpumem_error());
	return !gm_driver_open(driver, path, why, sizeof(why)) || gm_warn(CANNOT_LIST ": %s", why);
}

static void add_outsiders(struct holdings *holdings, const struct gm_target *target, pid_t daemon)
{
	struct gm_usage usage, last = { 0 };
	struct gm_driver driver;
	struct gm_nvml *nvml;

	if (!open_driver(target->mount, &driver))
		return;
	nvml = gm_nvml_open(&driver);
	for (unsigned int i = target->first; i < target->end && gm_usage_read(target, i, &usage);
	     i++) {
		/* The devices of one GPU are numbered consecutively: ask once for each GPU. */
		if (strcmp(usage.uuid, last.uuid) != 0)
			add_programs(holdings, nvml, &usage, daemon);
		last = usage;
	}
	gm_nvml_close(nvml);
	gm_driver_close(&driver);
}

static bool read_target(struct gm_target *target, void *context)
{
	struct gpumem_ioc_info info = { 0 };
	struct holdings *holdings = context;
	bool answered = !gm_target_ioctl(target, GPUMEM_IOC_INFO, &info);

	/* In our namespace those PIDs are other processes, which a user might then kill. */
	if (gm_is_foreign_namespace(info.pid_namespace)) {
		gm_warn("%s: its process IDs are of another PID namespace; run this where the daemon runs",
			target->path);
		if (holdings->pids_only || holdings->user != GM_ANY_USER)
			return false;
		holdings->foreign = true;
	}
	if (!gm_files_read(target, &holdings->files))
		return false;
	if (answered && !*target->within && !holdings->pids_only)
		add_outsiders(holdings, target, (pid_t)info.pid);
	return true;
}

static int by_process(const void *left, const void *right)
{
	const struct holding *a = left, *b = right;

	if (a->pid != b->pid)
		return a->pid > b->pid ? 1 : -1;
	return a->file || b->file ? (a->file > b->file) - (a->file < b->file) :
				    (int)(a->device - b->device);
}

static bool is_next_process(const struct holdings *holdings, size_t at)
{
	return !at || holdings->rows[at].pid != holdings->rows[at - 1].pid;
}

static void add_holders(struct holdings *holdings)
{
	gm_files_sort(&holdings->files);
	for (size_t i = 0; i < holdings->files.count; i++) {
		const struct gm_file_row *file = &holdings->files.rows[i];
		struct holding row = { .file = file, .device = file->device, .size = file->size };

		for (size_t j = 0; file->holds && j < file->holds->count; j++) {
			row.pid = file->holds->list[j].pid;
			row.state = file->holds->list[j].state;
			if (!holdings->pids_only || row.state != GM_HELD_SLEEPING)
				add(holdings, row);
		}
	}
	if (holdings->count)
		qsort(holdings->rows, holdings->count, sizeof(*holdings->rows), by_process);
}

static void keep_user(struct holdings *holdings)
{
	bool wanted = false;
	size_t kept = 0;
	pid_t last = 0;

	for (size_t i = 0; i < holdings->count; i++) {
		if (holdings->rows[i].pid != last)
			wanted = read_uid(holdings->rows[i].pid) == holdings->user;
		last = holdings->rows[i].pid;
		if (wanted)
			holdings->rows[kept++] = holdings->rows[i];
	}
	holdings->count = kept;
}

/* A script gets the columns that it was written for, unless a row makes no sense without more. */
static char *choose_columns(const struct holdings *holdings)
{
	bool pod = false, hold = isatty(STDOUT_FILENO), reason = false;

	for (size_t i = 0; i < holdings->count; i++) {
		const struct holding *row = &holdings->rows[i];

		pod |= !!row->pod;
		hold |= row->file && (row->file->leases || row->state == GM_HELD_SLEEPING);
		reason |= !!reason_of(row);
	}
	return gm_format("PID,USER,COMMAND,%s,SIZE,%s%sNAME", pod ? "POD" : "CGROUP",
			 hold || reason ? "HOLD," : "", reason ? "REASON," : "");
}

static void print(struct gm_listing listing, struct holdings *holdings)
{
	struct gm_table chosen = table;
	char *defaults;

	for (size_t i = 0; i < holdings->count; i++) {
		struct holding *row = &holdings->rows[i];

		if (holdings->foreign) {
			row->uid = (uid_t)-1;
		} else if (is_next_process(holdings, i)) {
			describe_process(row);
		} else {
			row->uid = row[-1].uid;
			row->command = row[-1].command;
			row->cgroup = row[-1].cgroup;
			row->pod = row[-1].pod;
		}
	}
	chosen.defaults = defaults = choose_columns(holdings);
	listing.table = &chosen;
	gm_listing_print_array(&listing, holdings->rows, holdings->count, sizeof(*holdings->rows));
	free(defaults);
	for (size_t i = 0; i < holdings->count; i++) {
		if (is_next_process(holdings, i)) {
			free(holdings->rows[i].command);
			free(holdings->rows[i].cgroup);
			free(holdings->rows[i].pod);
		}
	}
}

int gm_command_who(int argc, char **argv)
{
	static const struct option options[] = { { "pids", no_argument, NULL, 'p' },
						 { "user", required_argument, NULL, 'u' },
						 GM_LISTING_OPTIONS,
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = GM_LISTING_LETTERS "pu:",
				    .options = options,
				    .help = help,
				    .table = &table };
	struct gm_listing listing = { .table = &table };
	struct holdings holdings = { .user = GM_ANY_USER };
	bool good;

	for (int option; (option = gm_next_option(argc, argv, &syntax));) {
		holdings.pids_only |= option == 'p';
		if (option == 'u')
			holdings.user = gm_user_parse(optarg);
		gm_listing_option(&listing, option);
	}
	good = gm_targets_visit(argv + optind, read_target, &holdings);
	add_holders(&holdings);
	if (holdings.user != GM_ANY_USER)
		keep_user(&holdings);
	for (size_t i = 0; holdings.pids_only && i < holdings.count; i++)
		if (is_next_process(&holdings, i))
			printf("%d\n", holdings.rows[i].pid);
	if (!holdings.pids_only && (good || holdings.count))
		print(listing, &holdings);
	free(holdings.rows);
	gm_files_free(&holdings.files);
	return gm_exit_status(good);
}
