// SPDX-License-Identifier: Apache-2.0
/* gpumem ls and gpumem stat. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/cmd/commands.h"
#include "tools/cmd/files.h"
#include "tools/cmd/summary.h"
#include "tools/ui/text.h"

static const char ls_help[] =
	"Usage: gpumem ls [OPTION]... [PATH]...\n"
	"List the files under each PATH, or in the whole mount. Deleted files are listed for as\n"
	"long as they are open or attached.\n"
	"\n"
	"  gpumem ls --sort size dev0        the largest first\n"
	"  gpumem ls --summary               the models and programs\n"
	"  gpumem ls --tree                  with sums for each directory\n"
	"  gpumem ls -no PATH,IDLE -s idle   the longest unused first\n"
	"  gpumem ls -o +ADDRESS,ALLOCATOR -s sequence dev0/python-1234\n"
	"\n"
	"      --summary         a row for each model or program; --summary --help lists its columns\n"
	"  -t, --tree            show the directories too\n"
	"  -u, --user USER       only the files that this user owns\n";

static const char stat_help[] =
	"Usage: gpumem stat [OPTION]... FILE...\n"
	"       gpumem stat [OPTION]... --address PID:POINTER [PATH]...\n"
	"Show the size, state and users of files.\n"
	"\n"
	"  gpumem stat /gpumem/dev0/model.safetensors\n"
	"  gpumem stat -no STATE dev0/model.safetensors\n"
	"  gpumem stat --address 1234:0x7f3a40200000\n"
	"\n"
	"      --address PID:POINTER\n"
	"                        the file that a program under gpumem run has at this device pointer\n";

#define LS_WITH_HOLDS "SIZE,RES%,STATE,PIN,GENERATION,OWNER,IDLE,HOLDERS,SLEEPERS,HOLD,NAME"
#define STAT_COLUMNS                                                            \
	"PATH,DEVICE,SIZE,RESIDENT,STATE,PIN,PINS,ATTACHES,DELETED,GENERATION," \
	"HANDLE,OWNER,IDLE,HOLDERS,HOLD,SLEEPERS,LEASES"

struct node {
	struct gm_file_row row; /* first, so that a node can be sorted and printed as one */
	struct node *parent;
	const void **children;
	size_t count, visited;
};

static struct node *node_new(struct node *parent, const struct gm_file_row *row, size_t length)
{
	struct node *node = gm_need(calloc(1, sizeof(*node)));
	bool directory = row->path[length];
	size_t root = (size_t)(row->name - row->path);
	const char *slash;

	node->row = directory ? (struct gm_file_row){ .device = row->device,
						      .idle_ms = UINT64_MAX,
						      .directory = true } :
				*row;
	if (directory) {
		node->row.path = gm_need(strndup(row->path, length));
		node->row.name = node->row.label = node->row.path + root;
	}
	slash = strrchr(node->row.label, '/');
	node->row.label = slash ? slash + 1 : node->row.label;
	node->row.depth = parent->parent ? parent->row.depth + 1 : 0;
	node->parent = parent;
	parent->children = gm_grow(parent->children, parent->count, sizeof(*parent->children));
	parent->children[parent->count++] = node;
	return node;
}

static bool lies_in(const struct gm_file_row *row, const struct node *directory)
{
	size_t length = strlen(directory->row.path);

	return !strncmp(row->path, directory->row.path, length) && row->path[length] == '/';
}

/* The files come by name, so those of one directory come together. Return: the file's directory. */
static struct node *tree_add(struct node *at, const struct gm_file_row *row)
{
	const char *slash;

	while (at->parent && !lies_in(row, at))
		at = at->parent;
	slash = at->parent ? row->path + strlen(at->row.path) : row->name;
	while ((slash = strchr(slash + 1, '/')))
		at = node_new(at, row, (size_t)(slash - row->path));
	node_new(at, row, strlen(row->path));
	for (struct node *above = at; above; above = above->parent) {
		above->row.size += row->size;
		above->row.resident_bytes += row->resident_bytes;
		above->row.idle_ms = MIN(above->row.idle_ms, row->idle_ms);
	}
	return at;
}

/* Return: every node below @top, depth first. */
static const void **tree_flatten(struct gm_listing *listing, struct node *top, size_t *count)
{
	const void **rows = NULL;

	*count = 0;
	for (struct node *at = top; at;) {
		if (at->count)
			qsort_r(at->children, at->count, sizeof(*rows), gm_listing_compare,
				listing);
		while (at && at->visited == at->count)
			at = at->parent;
		if (!at)
			break;
		at = (struct node *)at->children[at->visited++];
		rows = gm_grow(rows, *count, sizeof(*rows));
		rows[(*count)++] = at;
	}
	return rows;
}

static unsigned int row_depth(const void *row)
{
	return ((const struct gm_file_row *)row)->depth;
}

static int by_label(const void *left, const void *right)
{
	const struct gm_file_row *a = left, *b = right;

	return strverscmp(a->label, b->label);
}

static void print_tree(struct gm_listing *listing, const struct gm_files *files)
{
	struct node top = { 0 }, *at = &top;
	const void **rows;
	size_t count;

	for (size_t i = 0; i < files->count; i++)
		at = tree_add(at, &files->rows[i]);
	listing->tie = by_label;
	rows = tree_flatten(listing, &top, &count);
	gm_listing_print(listing, rows, count);
	for (size_t i = 0; i < count; i++) {
		at = (struct node *)rows[i];
		if (at->row.directory)
			free(at->row.path);
		free(at->children);
		free(at);
	}
	free(top.children);
	free(rows);
}

static void keep_owner(struct gm_files *files, uid_t owner)
{
	size_t kept = 0;

	for (size_t i = 0; i < files->count; i++)
		if (owner == GM_ANY_USER || files->rows[i].uid == owner)
			files->rows[kept++] = files->rows[i];
		else
			gm_file_row_free(&files->rows[i]);
	files->count = kept;
}

/* A script gets the columns that it was written for, unless there is a lease to tell of. */
static bool shows_holds(const struct gm_files *files)
{
	for (size_t i = 0; i < files->count; i++)
		if (files->rows[i].leases)
			return true;
	return isatty(STDOUT_FILENO);
}

int gm_command_ls(int argc, char **argv)
{
	static const struct option options[] = { { "tree", no_argument, NULL, 't' },
						 { "summary", no_argument, NULL, GM_OPTION_OWN },
						 { "user", required_argument, NULL, 'u' },
						 GM_LISTING_OPTIONS,
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = GM_LISTING_LETTERS "tu:",
				    .options = options,
				    .help = ls_help,
				    .table = &gm_file_table };
	struct gm_table table = gm_file_table;
	struct gm_listing listing = { .table = &table };
	struct gm_files files = { 0 };
	uid_t owner = GM_ANY_USER;
	bool good, summary;

	/* --summary decides which columns there are, so it is looked for first. */
	for (int option; (option = gm_next_option(argc, argv, &syntax));)
		if (option == GM_OPTION_OWN)
			listing.table = syntax.table = &gm_summary_table;
	summary = listing.table == &gm_summary_table;
	optind = 0;
	for (int option; (option = gm_next_option(argc, argv, &syntax));) {
		if (option == 'u')
			owner = gm_user_parse(optarg);
		if (option == 't')
			listing.depth = row_depth;
		gm_listing_option(&listing, option);
	}
	if (summary && listing.depth)
		gm_usage_error("choose --summary or --tree");
	good = gm_targets_visit(argv + optind, gm_files_read, &files);
	keep_owner(&files, owner);
	gm_files_sort(&files);
	if (shows_holds(&files))
		table.defaults = LS_WITH_HOLDS;
	if (summary && (good || files.count))
		gm_summary_print(&listing, &files);
	else if (listing.depth && (good || files.count))
		print_tree(&listing, &files);
	else if (good || files.count)
		gm_listing_print_array(&listing, files.rows, files.count, sizeof(*files.rows));
	gm_files_free(&files);
	return gm_exit_status(good);
}

static bool read_file(struct gm_target *target, void *files)
{
	struct stat st;

	if (!stat(target->path, &st) && S_ISDIR(st.st_mode))
		return gm_warn("%s: a directory; use 'gpumem ls' or 'gpumem df'", target->path);
	return gm_files_read(target, files);
}

static bool read_with_pids(struct gm_target *target, void *files)
{
	return gm_target_shares_pids(target) && gm_files_read(target, files);
}

struct pointer {
	pid_t pid;
	uint64_t address;
};

static struct pointer parse_pointer(const char *text)
{
	const size_t digits = strspn(text, "0123456789");
	const char *hex = strncasecmp(text + digits, ":0x", 3) ? "" : text + digits + 3;
	unsigned long long pid, address;

	errno = 0;
	pid = strtoull(text, NULL, 10);
	address = strtoull(hex, NULL, 16);
	if (errno || !pid || pid > INT_MAX || !*hex || hex[strspn(hex, "0123456789abcdefABCDEF")])
		gm_usage_error(
			"--address '%s': expected a process and a pointer, as in 1234:0x7f3a40200000",
			text);
	return (struct pointer){ (pid_t)pid, address };
}

/* A dead program of the same number may have left files there, which nobody holds. */
static bool is_likelier(const struct gm_file_row *row, const struct gm_file_row *than)
{
	if (!than || !row->holds != !than->holds)
		return !than || row->holds;
	return row->sequence > than->sequence;
}

static bool print_pointer(struct gm_listing *listing, const struct gm_files *files,
			  struct pointer pointer)
{
	const struct gm_file_row *found = NULL;

	for (size_t i = 0; i < files->count; i++) {
		const struct gm_file_row *row = &files->rows[i];

		if (row->program == pointer.pid && row->address &&
		    pointer.address >= row->address && pointer.address - row->address < row->size &&
		    is_likelier(row, found))
			found = row;
	}
	if (!found)
		return gm_warn("process %d has no file at 0x%" PRIx64
			       " that you may see; only memory under 'gpumem run' is found",
			       pointer.pid, pointer.address);
	gm_listing_print(listing, (const void *[]){ found }, 1);
	return true;
}

int gm_command_stat(int argc, char **argv)
{
	static const struct option options[] = { { "address", required_argument, NULL,
						   GM_OPTION_OWN },
						 GM_LISTING_OPTIONS,
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = GM_LISTING_LETTERS,
				    .options = options,
				    .help = stat_help,
				    .table = &gm_file_table };
	struct gm_table table = gm_file_table;
	struct gm_listing listing = { .table = &table, .vertical = true };
	struct pointer pointer = { 0 };
	struct gm_files files = { 0 };
	bool good;

	for (int option; (option = gm_next_option(argc, argv, &syntax));) {
		if (option == GM_OPTION_OWN && pointer.pid)
			gm_usage_error("give one --address");
		if (option == GM_OPTION_OWN)
			pointer = parse_pointer(optarg);
		gm_listing_option(&listing, option);
	}
	if (optind == argc && !pointer.pid)
		gm_usage_error("name a file");
	good = gm_targets_visit(argv + optind, pointer.pid ? read_with_pids : read_file, &files);
	table.defaults = STAT_COLUMNS;
	for (size_t i = 0; i < files.count; i++)
		if (files.rows[i].program)
			table.defaults = STAT_COLUMNS ",ADDRESS,SEQUENCE,ALLOCATOR";
	if (pointer.pid)
		good = good && print_pointer(&listing, &files, pointer);
	else if (files.count)
		gm_listing_print_array(&listing, files.rows, files.count, sizeof(*files.rows));
	gm_files_free(&files);
	return gm_exit_status(good);
}
