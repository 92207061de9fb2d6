// SPDX-License-Identifier: Apache-2.0
/* gpumem plan: reads lifetimes, has libgpumem choose offsets, and writes them out. */
#include <err.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/size.h"
#include "tools/cmd/commands.h"
#include "tools/plan/plan.h"

/* Time to save for checking and writing a plan, as a generous multiple of the time to read it. */
#define TIME_KEPT_PER_READ 3

static const char help[] =
	"Usage: gpumem plan [FILE] [OPTION]...\n"
	"Choose offsets in one arena for buffers whose lifetimes are known.\n"
	"FILE is CSV with the columns id,lower,upper,size, or a schedule in JSON.\n"
	"\n"
	"  --input FILE      the same as FILE (default: standard input)\n"
	"  --output FILE     write the rows and their offsets here (default: standard output)\n"
	"  --algorithm NAME  best (default), lazy-best-fit, decreasing-runs or greedy-by-size\n"
	"  --capacity SIZE   stop at the first plan that fits, and fail if none is found\n"
	"  --timeout TIME    search for so long, such as 500ms, 1m30s or inf (default: 10s)\n"
	"  --alignment N     make every offset a multiple of N\n"
	"  --threads N       search on N threads (default: 1)\n"
	"  --validate        check the offsets in FILE; if it has none, plan first\n"
	"  --constants       give a schedule's constants space too\n"
	"  --only A,B,...    plan only these buffers of a schedule\n"
	"  --trace FILE      write the allocate, share and free events as CSV\n"
	"  --svg FILE        draw time against offset\n"
	"  --create PATH     allocate the arena as a new file on a gpumemfs mount\n"
	"\n"
	"Examples:\n"
	"  gpumem plan buffers.csv --capacity 1M --output plan.csv\n"
	"  gpumem plan plan.csv --validate --svg plan.svg\n"
	"  gpumem plan schedule.json --create /gpumem/dev0/arena\n";

struct request {
	const char *input, *output, *trace, *svg, *arena;
	struct plan_selection selection;
	uint64_t capacity, alignment;
	double timeout, start;
	bool validate;
};

static struct gpumem_plan *interruptible;

static _Noreturn void bad_value(const char *option, const char *why)
{
	gm_usage_error("--%s '%s': %s", option, optarg, why);
}

static uint64_t parse_size(const char *option, uint64_t least)
{
	uint64_t size;

	if (gm_size_parse(optarg, 0, &size) || size > INT64_MAX)
		bad_value(option, "expected a size below 2^63, such as 4096, 64K or 1.5G");
	if (size < least)
		bad_value(option, "must be at least 1");
	return size;
}

/* Takes what minimalloc does, such as 1m30s, and plain seconds. */
static double parse_timeout(void)
{
	double seconds;
	const char *why = gm_duration_parse(optarg, &seconds);

	if (why)
		bad_value("timeout", why);
	return seconds;
}

static bool parse_switch(const char *option)
{
	if (!optarg || !strcasecmp(optarg, "true") || !strcmp(optarg, "1"))
		return true;
	if (strcasecmp(optarg, "false") != 0 && strcmp(optarg, "0") != 0)
		bad_value(option, "expected true or false");
	return false;
}

static void set_threads(struct gpumem_plan *plan)
{
	uint64_t count;

	if (gm_count_parse(optarg, &count) || count > UINT_MAX)
		count = 0;
	if (gpumem_plan_set_threads(plan, count))
		bad_value("threads", gpumem_plan_error(plan));
}

static void set_input(struct request *request, const char *path)
{
	if (request->input)
		gm_usage_error("two inputs, '%s' and '%s'; plan one at a time", request->input,
			       path);
	request->input = path;
}

static void apply_option(struct request *request, struct gpumem_plan *plan, int option)
{
	switch (option) {
	case 'i':
		set_input(request, optarg);
		break;
	case 'o':
		request->output = optarg;
		break;
	case 'a':
		if (gpumem_plan_set_algorithm(plan, optarg))
			bad_value("algorithm", gpumem_plan_error(plan));
		break;
	case 'c':
		request->capacity = parse_size("capacity", 0);
		break;
	case 't':
		request->timeout = parse_timeout();
		break;
	case 'A':
		request->alignment = parse_size("alignment", 1);
		break;
	case 'j':
		set_threads(plan);
		break;
	case 'v':
		request->validate = parse_switch("validate");
		break;
	case 'k':
		request->selection.constants = true;
		break;
	case 'O':
		request->selection.only = optarg;
		break;
	case 'T':
		request->trace = optarg;
		break;
	case 's':
		request->svg = optarg;
		break;
	default:
		request->arena = optarg;
	}
}

static void parse_arguments(struct request *request, struct gpumem_plan *plan, int argc,
			    char **argv)
{
	static const struct option options[] = {
		{ "input", required_argument, NULL, 'i' },
		{ "output", required_argument, NULL, 'o' },
		{ "algorithm", required_argument, NULL, 'a' },
		{ "capacity", required_argument, NULL, 'c' },
		{ "timeout", required_argument, NULL, 't' },
		{ "alignment", required_argument, NULL, 'A' },
		{ "threads", required_argument, NULL, 'j' },
		{ "validate", optional_argument, NULL, 'v' },
		{ "constants", no_argument, NULL, 'k' },
		{ "only", required_argument, NULL, 'O' },
		{ "trace", required_argument, NULL, 'T' },
		{ "svg", required_argument, NULL, 's' },
		{ "create", required_argument, NULL, 'C' },
		GM_LAST_OPTIONS,
	};
	/* minimalloc's flags work with one dash too. */
	static const struct gm_syntax syntax = {
		.letters = "o:", .options = options, .help = help, .one_dash = true
	};
	int option;

	while ((option = gm_next_option(argc, argv, &syntax)))
		apply_option(request, plan, option);
	while (optind < argc)
		set_input(request, argv[optind++]);
	if (!request->input && isatty(STDIN_FILENO))
		gm_usage_error("no input; give a file");
	if (request->input && !strcmp(request->input, "-"))
		request->input = NULL;
}

static const struct plan_row *blamed_row(const struct plan_table *table, int n)
{
	int buffer = gpumem_plan_error_buffer(table->plan, n);

	for (size_t i = 0; i < table->count; i++)
		if (table->rows[i].buffer == buffer)
			return &table->rows[i];
	return NULL;
}

static _Noreturn void die_blaming(const struct plan_table *table, const char *what)
{
	const struct plan_row *first = blamed_row(table, 0), *second = blamed_row(table, 1);
	const char *why = gpumem_plan_error(table->plan);

	if (second)
		plan_die(table->source, second->line,
			 "%s: buffers '%.200s' (line %u) and '%.200s': %s", what, first->id,
			 first->line, second->id, why);
	if (first)
		plan_die(table->source, first->line, "%s: buffer '%.200s': %s", what, first->id,
			 why);
	plan_die(table->source, 0, "%s", why);
}

static void constrain(const struct plan_table *table, uint64_t alignment, bool fix_offsets)
{
	for (size_t i = 0; i < table->count; i++) {
		const struct plan_row *row = &table->rows[i];

		if (gpumem_plan_align_buffer(table->plan, row->buffer, alignment) ||
		    (fix_offsets && row->offset != GPUMEM_PLAN_NONE &&
		     gpumem_plan_fix_buffer(table->plan, row->buffer, row->offset)))
			plan_die(table->source, row->line, "buffer '%.200s': %s", row->id,
				 gpumem_plan_error(table->plan));
	}
}

static void summarize(const struct plan_table *table, bool optimal)
{
	uint64_t heap_size = plan_heap_size(table), bound = gpumem_plan_lower_bound(table->plan);

	fprintf(stderr,
		"heap %" PRIu64 " bytes, lower bound %" PRIu64 ", fragmentation %" PRIu64
		" bytes (%.2f%%), %s\n",
		heap_size, bound, heap_size - bound,
		100 * (double)(heap_size - bound) / (double)(bound ?: 1),
		optimal ? "proven optimal" : "optimality not proven");
}

static void show_progress(void *data, uint64_t heap_size, uint64_t lower_bound)
{
	const struct request *request = data;
	char *line = gm_format("%.1f s: heap %" PRIu64 " bytes, lower bound %" PRIu64,
			       gm_now() - request->start, heap_size, lower_bound);

	gm_text_status(line);
	free(line);
}

static void on_signal(int number)
{
	(void)number;
	gpumem_plan_cancel(interruptible);
}

/* Keep catching signals after the first: timeout(1) sends two, and the plan must be written. */
static void catch_signals(struct gpumem_plan *plan)
{
	struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESTART };

	interruptible = plan;
	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
}

static void release_signals(void)
{
	signal(SIGINT, SIG_DFL);
	signal(SIGTERM, SIG_DFL);
}

static int solve(struct plan_table *table, struct request *request)
{
	double left = request->timeout - (1 + TIME_KEPT_PER_READ) * (gm_now() - request->start);
	struct gpumem_plan *plan = table->plan;
	int outcome;

	gpumem_plan_set_capacity(plan, request->capacity);
	gpumem_plan_set_timeout(plan, left > 0 ? left : 0);
	gpumem_plan_set_progress(plan, isatty(STDERR_FILENO) ? show_progress : NULL, request);
	catch_signals(plan);
	outcome = gpumem_plan_solve(plan);
	gm_text_status(NULL);
	if (outcome < 0)
		die_blaming(table, "conflicting fixed offsets");

	gpumem_plan_set_capacity(plan, GPUMEM_PLAN_NONE);
	if (gpumem_plan_validate(plan, NULL))
		die_blaming(table, "a bug in the planner made an invalid plan");
	release_signals();
	for (size_t i = 0; i < table->count; i++)
		table->rows[i].offset = gpumem_plan_offset(plan, table->rows[i].buffer);
	return outcome;
}

/* Only CSV comes with offsets, and there each row is a buffer. */
static void validate(const struct plan_table *table, uint64_t capacity)
{
	uint64_t *offsets = gm_need(calloc(table->count + 1, sizeof(*offsets)));
	int ret;

	for (size_t i = 0; i < table->count; i++)
		offsets[i] = table->rows[i].offset;
	gpumem_plan_set_capacity(table->plan, capacity);
	ret = gpumem_plan_validate(table->plan, offsets);
	free(offsets);
	/* The lower bound is computed by a solve, so run the quickest algorithm. */
	gpumem_plan_set_algorithm(table->plan, "lazy-best-fit");
	if (ret || gpumem_plan_solve(table->plan) < 0)
		die_blaming(table, "invalid plan");
}

static int finish(const struct plan_table *table, const struct request *request, int outcome)
{
	static const char *const reasons[] = {
		[GPUMEM_PLAN_INFEASIBLE] = "it is proven that no plan fits",
		[GPUMEM_PLAN_TIMED_OUT] = "time ran out; a longer --timeout may find a plan",
		[GPUMEM_PLAN_CANCELLED] = "the search was interrupted",
		[GPUMEM_PLAN_MISSED] = "this heuristic does not search; try --algorithm best",
	};

	if (request->trace)
		plan_write(request->trace, plan_write_trace, table);
	if (request->svg)
		plan_write(request->svg, plan_write_svg, table);
	if (outcome != GPUMEM_PLAN_FITS) {
		warnx("the capacity of %" PRIu64 " bytes is not met: %s", request->capacity,
		      reasons[outcome]);
		return EXIT_FAILURE;
	}
	if (request->arena)
		plan_create_arena(request->arena, plan_heap_size(table));
	return EXIT_SUCCESS;
}

static int run(struct plan_table *table, struct request *request)
{
	bool check_only = request->validate && table->has_offsets && !request->output;
	int outcome = GPUMEM_PLAN_FITS;

	constrain(table, request->alignment, !check_only);
	if (check_only) {
		validate(table, request->capacity);
		summarize(table, plan_heap_size(table) == gpumem_plan_lower_bound(table->plan));
	} else {
		outcome = solve(table, request);
		plan_write(request->output ?: "-", plan_write_csv, table);
		summarize(table, gpumem_plan_is_optimal(table->plan));
	}
	if (request->validate && outcome == GPUMEM_PLAN_FITS)
		fputs("PASS: the plan is valid\n", stderr);
	return finish(table, request, outcome);
}

int gm_command_plan(int argc, char **argv)
{
	struct request request = { .capacity = GPUMEM_PLAN_NONE, .alignment = 1, .timeout = 10 };
	struct plan_table table = { .plan = gm_need(gpumem_plan_new()) };
	char *text;
	int status;

	parse_arguments(&request, table.plan, argc, argv);
	if (request.arena)
		plan_check_arena(request.arena);
	obstack_init(&table.strings);
	text = plan_load(&table, request.input);
	/* Start the clock after the input has arrived, so that a slow pipe does not count. */
	request.start = gm_now();
	plan_read(&table, text, &request.selection);
	free(text);
	if (request.validate && table.is_blank)
		plan_die(table.source, 0, "the input is empty, so there is no plan to validate");
	status = run(&table, &request);
	obstack_free(&table.strings, NULL);
	free(table.rows);
	gpumem_plan_free(table.plan);
	return status;
}
