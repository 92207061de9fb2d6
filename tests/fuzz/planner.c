// SPDX-License-Identifier: Apache-2.0
#include "tests/fuzz/planner.h"

#include <iconv.h>
#include <setjmp.h>

#include "tools/cmd/commands.h"
#include "tools/plan/plan.h"

#define MAX_BLOCKS 65536
#define MAX_COMPARED 256 /* rows, each with every other */

/* The command leaves its memory to exit(), so under a sanitizer that is freed here instead. */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
					      void (*)(const volatile void *))
	__attribute__((weak));
_Noreturn void __real_exit(int status);
_Noreturn void __wrap_exit(int status);
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static __thread bool in_command;
static jmp_buf on_exit_call;
static const volatile void *blocks[MAX_BLOCKS];
static size_t block_count;

static void note_malloc(const volatile void *block, size_t size)
{
	(void)size;
	if (in_command && block_count < MAX_BLOCKS)
		blocks[block_count++] = block;
}

static void note_free(const volatile void *block)
{
	for (size_t i = in_command ? block_count : 0; i--;) {
		if (blocks[i] == block) {
			blocks[i] = blocks[--block_count];
			return;
		}
	}
}

void __wrap_exit(int status)
{
	if (!in_command)
		__real_exit(status);
	in_command = false;
	while (block_count)
		free((void *)blocks[--block_count]);
	longjmp(on_exit_call, 1 + status);
}

__attribute__((constructor)) static void prepare(void)
{
	static volatile iconv_t loaded; /* what the C library keeps for this is not the command's */

	loaded = iconv_open("UTF-8", "UTF-16");
	REQUIRE((intptr_t)loaded != -1);
	if (__sanitizer_install_malloc_and_free_hooks)
		REQUIRE(__sanitizer_install_malloc_and_free_hooks(note_malloc, note_free));
}

/* Running it */

struct outcome {
	int status;
	char *output, *errors;
};

static FILE *capture(char **text)
{
	static size_t size;
	FILE *stream = open_memstream(text, &size);

	REQUIRE(stream);
	return stream;
}

static ssize_t forward(void *target, const char *data, size_t size)
{
	bool was = in_command;

	in_command = false;
	size = fwrite(data, 1, size, target);
	in_command = was;
	return (ssize_t)size;
}

/* A stream that takes no memory on the command's behalf. */
static FILE *front(FILE *target)
{
	FILE *stream = fopencookie(target, "w", (cookie_io_functions_t){ .write = forward });

	REQUIRE(stream && !setvbuf(stream, NULL, _IONBF, 0));
	return stream;
}

static FILE *feed(const void *data, size_t size)
{
	static char buffer[BUFSIZ];
	FILE *stream = fmemopen((void *)data, size, "r");

	REQUIRE(stream && !setvbuf(stream, buffer, _IOFBF, sizeof(buffer)));
	return stream;
}

static int call(int argc, char **argv)
{
	int status;

	switch (setjmp(on_exit_call)) {
	case 0:
		break;
	case 1 + EXIT_FAILURE:
		return EXIT_FAILURE;
	default:
		REQUIRE(!"that it exits only for a failure");
	}
	optind = 0;
	block_count = 0;
	in_command = true;
	status = gm_command_plan(argc, argv);
	in_command = false;
	memset((void *)blocks, 0, block_count * sizeof(*blocks)); /* or they would hide a leak */
	return status;
}

/* @options: they end with NULL. */
static struct outcome run(const void *data, size_t size, const char *const *options)
{
	char *argv[16] = { "plan", "--timeout=2ms" };
	FILE *streams[] = { stdin, stdout, stderr }, *output, *errors;
	struct outcome outcome;
	int argc = 2;

	while (*options)
		argv[argc++] = (char *)*options++;
	stdin = feed(data, size);
	stdout = front(output = capture(&outcome.output));
	stderr = front(errors = capture(&outcome.errors));
	outcome.status = call(argc, argv);
	REQUIRE(!fclose(stdin) && !fclose(stdout) && !fclose(stderr));
	REQUIRE(!fclose(output) && !fclose(errors));
	stdin = streams[0];
	stdout = streams[1];
	stderr = streams[2];
	fputs(outcome.errors, stderr);
	return outcome;
}

static void outcome_free(struct outcome *outcome)
{
	free(outcome->output);
	free(outcome->errors);
}

/* Checking it */

static void check_refusal(const struct outcome *outcome)
{
	const char *c = outcome->errors;

	REQUIRE(!*outcome->output);
	REQUIRE(!strncmp(c, "gpumem: standard input", strlen("gpumem: standard input")));
	REQUIRE(!strstr(c, ": a bug in the planner") || strchr(c, '\'') < strstr(c, ": a bug in"));
	while (*c >= ' ' && *c <= '~')
		c++;
	REQUIRE(!strcmp(c, "\n"));
}

/* Which of its bytes a row needs at @time. */
static void needs(const struct plan_table *table, const struct plan_row *row, int64_t time,
		  uint64_t *from, uint64_t *to)
{
	int64_t lower, upper;

	for (int n = 0; !gpumem_plan_get_gap(table->plan, row->buffer, n, &lower, &upper, from, to);
	     n++)
		if (lower <= time && time < upper)
			return;
	*from = 0;
	*to = row->lower <= time && time < row->upper ? row->size : 0;
}

static void check_apart_at(const struct plan_table *table, const struct plan_row *row, int64_t time)
{
	uint64_t from, to, other_from, other_to;

	needs(table, row, time, &from, &to);
	for (size_t i = 0; from < to && i < table->count && i < MAX_COMPARED; i++) {
		const struct plan_row *other = &table->rows[i];

		needs(table, other, time, &other_from, &other_to);
		if (other->buffer != row->buffer && other_from < other_to)
			REQUIRE(row->offset + to <= other->offset + other_from ||
				other->offset + other_to <= row->offset + from);
	}
}

/* Two rows can first collide only when the needs of one of them change. */
static void check_apart(const struct plan_table *table, const struct plan_row *row)
{
	int64_t lower, upper;
	uint64_t from, to;

	check_apart_at(table, row, row->lower);
	for (int n = 0;
	     !gpumem_plan_get_gap(table->plan, row->buffer, n, &lower, &upper, &from, &to); n++) {
		check_apart_at(table, row, lower);
		check_apart_at(table, row, upper);
	}
}

static char *after(char *text, const char *prefix)
{
	REQUIRE(!strncmp(text, prefix, strlen(prefix)));
	return text + strlen(prefix);
}

/* Give each row its offset from the output. Return: where the plan ends in that. */
static char *take_offsets(struct plan_table *table, char *output)
{
	output = after(after(output, table->header), "offset\n");
	for (struct plan_row *row = table->rows; table->count && row < table->rows + table->count;
	     row++) {
		uint64_t offset = strtoull(after(output, row->cells), &output, 10);

		REQUIRE(row->offset == GPUMEM_PLAN_NONE || row->offset == offset);
		REQUIRE(row->shares < 0 || table->rows[row->shares].offset == offset);
		REQUIRE(row->lower <= row->upper && offset <= INT64_MAX - row->size);
		row->offset = offset;
		output = after(output, "\n");
	}
	return output;
}

/* A plan in CSV is an input too, in which every offset is fixed. */
static void check_round_trip(const char *plan, size_t size)
{
	struct outcome again = run(plan, size, (const char *[]){ NULL });

	/* Fixed offsets count towards the limit of 2^63, so a plan of exbibytes may now pass it. */
	if (again.status && strstr(again.errors, "offsets add up to more than 2^63")) {
		outcome_free(&again);
		return;
	}
	REQUIRE(!again.status && strlen(again.output) == size && !memcmp(again.output, plan, size));
	outcome_free(&again);
	again = run(plan, size, (const char *[]){ "--validate", NULL });
	REQUIRE(!again.status);
	outcome_free(&again);
}

static void check_plan(const uint8_t *data, size_t size, bool constants, char *output)
{
	struct plan_table table = { .plan = gpumem_plan_new() };
	FILE *real = stdin;
	char *text, *end;

	stdin = feed(data, size);
	text = plan_load(&table, NULL);
	fclose(stdin);
	stdin = real;
	obstack_init(&table.strings);
	plan_read(&table, text, &(struct plan_selection){ .constants = constants });

	end = take_offsets(&table, output);
	for (size_t i = 0; i < table.count && i < MAX_COMPARED; i++)
		check_apart(&table, &table.rows[i]);
	after(end, "time,event,");
	REQUIRE(!strcmp(strchr(end, '\0') - strlen("</svg>\n"), "</svg>\n"));
	if (!planner_is_json((uint8_t *)text, strlen(text)))
		check_round_trip(output, (size_t)(end - output));

	obstack_free(&table.strings, NULL);
	free(table.rows);
	gpumem_plan_free(table.plan);
	free(text);
}

bool planner_is_json(const uint8_t *data, size_t size)
{
	char *text = fuzz_string(data, size), *start = text;
	bool is_json;

	while (!strncmp(start, "\xef\xbb\xbf", 3))
		start += 3;
	start += strspn(start, " \t\r\n");
	is_json = *start == '{' || *start == '[';
	free(text);
	return is_json;
}

void planner_check(const uint8_t *data, size_t size, bool constants)
{
	const char *options[] = { "--trace=-", "--svg=-", constants ? "--constants" : NULL, NULL };
	struct outcome outcome = run(data, size, options);

	if (outcome.status)
		check_refusal(&outcome);
	else
		check_plan(data, size, constants, outcome.output);
	outcome_free(&outcome);
}
