// SPDX-License-Identifier: Apache-2.0
#include "tools/cmd/top.h"

#include <curses.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "common/clock.h"
#include "tools/cmd/commands.h"
#include "tools/ui/text.h"

#define DEFAULT_DELAY_MS 2000

static const char help[] =
	"Usage: gpumem top [OPTION]... [PATH]\n"
	"Show the devices and their files full screen, and pin, evict or delete files.\n"
	"\n"
	"  gpumem top -s idle dev0\n"
	"\n"
	"  -d, --delay DURATION  the time between updates, from 0.1s to 1h (default: 2s)\n"
	"  -s, --sort COLUMN     any column of gpumem ls (default: SIZE)\n"
	"\n"
	"Keys:\n"
	"  arrows, j, k, PgUp, PgDn, Home, End   choose a file\n"
	"  s, >, <   sort by the next or the previous column      r   reverse the order\n"
	"  p   pin or unpin     e   evict     f   prefetch     d   delete (asks first)\n"
	"  space   update now   q   quit\n";

static volatile sig_atomic_t stopping;

static void on_signal(int number)
{
	stopping = number;
}

static uint64_t now_ms(void)
{
	return (uint64_t)(gm_now() * 1000);
}

static const struct gm_file_row *chosen(const struct gm_top *top)
{
	return top->files.count ? top->rows[top->selected] : NULL;
}

/* Break ties by generation, since comparing names would double the cost of an update. */
static int by_age(const void *left, const void *right)
{
	const struct gm_file_row *a = left, *b = right;

	return (a->generation > b->generation) - (a->generation < b->generation);
}

/* The selection stays on its file. */
static void sort_rows(struct gm_top *top, const struct gm_file_row *selected)
{
	size_t count = top->files.count;

	free(top->rows);
	top->rows = gm_need(calloc(count + 1, sizeof(*top->rows)));
	for (size_t i = 0; i < count; i++)
		top->rows[i] = &top->files.rows[i];
	qsort_r(top->rows, count, sizeof(*top->rows), gm_listing_compare, &top->listing);
	top->selected = MIN(top->selected, count - !!count);
	for (size_t i = 0; selected && i < count; i++)
		if (top->rows[i] == selected)
			top->selected = i;
}

static uint64_t rate(uint64_t before, uint64_t after, uint64_t ms)
{
	return after > before ? (after - before) * 1000 / MAX(ms, 1) : 0;
}

static bool update_devices(struct gm_top *top)
{
	uint64_t now = now_ms(), elapsed = now - top->read_at_ms;

	for (unsigned int i = top->target->first; i < top->target->end; i++) {
		struct gm_top_device *device = &top->devices[i - top->target->first];
		struct gm_usage old = device->usage;

		if (!gm_usage_read(top->target, i, &device->usage))
			return false;
		if (!top->read_at_ms)
			continue;
		device->in_rate = rate(old.swap_in_bytes, device->usage.swap_in_bytes, elapsed);
		device->out_rate = rate(old.swap_out_bytes, device->usage.swap_out_bytes, elapsed);
	}
	top->read_at_ms = now;
	return true;
}

static bool update(struct gm_top *top)
{
	const struct gm_file_row *selected = chosen(top);
	struct gm_files files = { 0 };

	if (!update_devices(top) || !gm_files_read(top->target, &files)) {
		gm_files_free(&files);
		return false;
	}
	selected = selected ? gm_files_find(&files, selected->handle) : NULL;
	gm_files_free(&top->files);
	top->files = files;
	sort_rows(top, selected);
	return true;
}

static void say(struct gm_top *top, char *message)
{
	free(top->message);
	top->message = message;
}

static bool confirm(struct gm_top *top, const struct gm_file_row *file)
{
	int key;

	say(top, gm_format("Delete %s? (y/n)", file->name));
	timeout(-1);
	do
		gm_top_draw(top);
	while ((key = getch()) == KEY_RESIZE);
	say(top, NULL);
	return key == 'y' || key == 'Y';
}

/* Return: NULL, or why the row's path cannot be used. It may have come to name another file. */
static char *check_path(const struct gm_file_row *file)
{
	struct gpumem_stat stat;

	if (file->deleted)
		return gm_format("%s is deleted, and goes when its holders let go", file->name);
	if (gpumem_stat(file->path, &stat))
		return gm_format("%s", gpumem_error());
	if (stat.handle != strtoull(file->handle, NULL, 16))
		return gm_format("%s is another file by now", file->name);
	return NULL;
}

static void act(struct gm_top *top, const char *done, int (*call)(const char *path))
{
	const struct gm_file_row *file = chosen(top);
	char *outcome;

	if (!file || (call == unlink && !file->deleted && !confirm(top, file)))
		return;
	say(top, gm_format("Working on %s", file->name));
	gm_top_draw(top);
	outcome = check_path(file);
	if (!outcome && call(file->path))
		outcome = call == unlink ? gm_format("%s: %s", file->name, strerror(errno)) :
					   gm_format("%s", gpumem_error());
	say(top, outcome ?: gm_format("%s %s", done, file->name));
}

/* Return: whether the key was one of those that change a file, or that ask for an update. */
static bool take_action(struct gm_top *top, int key)
{
	bool pinned = chosen(top) && chosen(top)->pin;

	if (key == 'p')
		act(top, pinned ? "Unpinned" : "Pinned", pinned ? gpumem_unpin : gpumem_pin);
	else if (key == 'e')
		act(top, "Evicted", gpumem_evict);
	else if (key == 'f')
		act(top, "Fetched", gpumem_prefetch);
	else if (key == 'd' || key == KEY_DC)
		act(top, "Deleted", unlink);
	else
		return key == ' ';
	return true;
}

static void take_motion(struct gm_top *top, int key)
{
	size_t last = top->files.count - !!top->files.count;

	if (key == KEY_UP || key == 'k')
		top->selected -= !!top->selected;
	else if (key == KEY_DOWN || key == 'j')
		top->selected++;
	else if (key == KEY_PPAGE)
		top->selected -= MIN(top->selected, top->page);
	else if (key == KEY_NPAGE)
		top->selected += top->page;
	else if (key == KEY_HOME || key == 'g')
		top->selected = 0;
	else if (key == KEY_END || key == 'G')
		top->selected = last;
	top->selected = MIN(top->selected, last);
}

/* A new order is shown from its top. */
static void take_order(struct gm_top *top, int key)
{
	if (key == 's' || key == '>' || key == KEY_RIGHT)
		gm_top_sort_next(top, 1);
	else if (key == '<' || key == KEY_LEFT)
		gm_top_sort_next(top, -1);
	else if (key == 'r')
		top->listing.reverse = !top->listing.reverse;
	else
		return;
	top->selected = 0;
	sort_rows(top, NULL);
}

static bool interact(struct gm_top *top)
{
	while (!stopping) {
		uint64_t due = top->read_at_ms + top->delay_ms;
		int key;

		gm_top_draw(top);
		timeout((int)(due - MIN(due, now_ms())));
		key = getch();
		/* Once the terminal has hung up, every getch() returns ERR at once. */
		if (key == 'q' || (key == ERR && !isatty(STDIN_FILENO)))
			break;
		if (key != ERR)
			say(top, NULL);
		take_motion(top, key);
		take_order(top, key);
		if ((take_action(top, key) || now_ms() >= due) && !update(top))
			return false;
	}
	return true;
}

static void leave_screen(void)
{
	if (!isendwin())
		endwin();
}

static bool show(struct gm_top *top)
{
	struct sigaction action = { .sa_handler = on_signal };
	SCREEN *screen;
	bool good;

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	screen = newterm(NULL, stdout, stdin);
	if (!screen)
		return gm_warn("unknown kind of terminal; set TERM, or use 'gpumem ls'");
	cbreak();
	noecho();
	keypad(stdscr, true);
	curs_set(0);
	gm_top_colours();
	gm_before_warning = leave_screen;
	good = interact(top);
	gm_before_warning = NULL;
	leave_screen();
	delscreen(screen);
	return good;
}

static bool watch(struct gm_target *target, void *context)
{
	struct gm_top *top = context;
	bool good;

	if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
		return gm_warn("top needs a terminal; 'gpumem df' and 'gpumem ls' print the same");
	top->target = target;
	top->devices = gm_need(calloc(target->end - target->first, sizeof(*top->devices)));
	good = update(top) && show(top);
	gm_files_free(&top->files);
	free(top->devices);
	free(top->rows);
	free(top->message);
	return good;
}

static uint64_t parse_delay(const char *text)
{
	double seconds;

	if (gm_duration_parse(text, &seconds) || seconds < 0.1 || seconds > 3600)
		gm_usage_error("--delay '%s': expected a time from 0.1s to 1h", text);
	return (uint64_t)(seconds * 1000);
}

int gm_command_top(int argc, char **argv)
{
	static const struct option options[] = { { "delay", required_argument, NULL, 'd' },
						 { "sort", required_argument, NULL, 's' },
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = "d:s:", .options = options, .help = help };
	struct gm_top top = {
		.listing = { &gm_file_table, .tie = by_age,
			     .sort = &gm_file_table.columns[GM_FILE_SIZE] },
		.delay_ms = DEFAULT_DELAY_MS,
	};

	for (int option; (option = gm_next_option(argc, argv, &syntax));) {
		if (option == 'd')
			top.delay_ms = parse_delay(optarg);
		gm_listing_option(&top.listing, option);
	}
	if (argc - optind > 1)
		gm_usage_error("name one path at most");
	return gm_exit_status(gm_targets_visit(argv + optind, watch, &top));
}
