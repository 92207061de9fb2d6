// SPDX-License-Identifier: Apache-2.0
/* Writes the plan and its trace, and puts any output in its file. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/plan/plan.h"

struct event {
	int64_t time;
	/* Frees come first, but a buffer that is never live is freed after it is allocated. */
	enum {
		FREE,
		START,
		LATE_FREE
	} phase;
	int row;
};

void plan_write_csv(FILE *out, const struct plan_table *table)
{
	fprintf(out, "%soffset\n", table->header);
	for (size_t i = 0; i < table->count; i++)
		fprintf(out, "%s%" PRIu64 "\n", table->rows[i].cells, table->rows[i].offset);
}

static int compare_events(const void *left, const void *right)
{
	const struct event *a = left, *b = right;

	if (a->time != b->time)
		return a->time < b->time ? -1 : 1;
	return a->phase != b->phase ? (int)a->phase - (int)b->phase : a->row - b->row;
}

/* The row that allocates a buffer frees it too, when the last row that shares it dies. */
static size_t list_events(const struct plan_table *table, struct event *events)
{
	size_t count = 0;

	for (int i = 0; i < (int)table->count; i++) {
		const struct plan_row *row = &table->rows[i];
		int64_t lower, upper;
		uint64_t size;

		events[count++] = (struct event){ row->lower, START, i };
		if (row->shares >= 0)
			continue;
		gpumem_plan_get_buffer(table->plan, row->buffer, &lower, &upper, &size);
		events[count++] = (struct event){ upper, lower == upper ? LATE_FREE : FREE, i };
	}
	qsort(events, count, sizeof(*events), compare_events);
	return count;
}

void plan_write_trace(FILE *out, const struct plan_table *table)
{
	struct event *events = gm_need(calloc(2 * table->count + 1, sizeof(*events)));
	size_t count = list_events(table, events);
	struct obstack line;

	obstack_init(&line);
	fputs("time,event,id,size,shares,offset\n", out);
	for (size_t i = 0; i < count; i++) {
		const struct plan_row *row = &table->rows[events[i].row];
		const char *start = row->shares < 0 ? "allocate" : "share", *cells;

		plan_add_number(&line, events[i].time);
		plan_add_cell(&line, events[i].phase == START ? start : "free");
		plan_add_cell(&line, row->id);
		plan_add_number(&line, (int64_t)row->size);
		plan_add_cell(&line, row->shares < 0 ? "" : table->rows[row->shares].id);
		cells = plan_finish_cells(&line);
		fprintf(out, "%s%" PRIu64 "\n", cells, row->offset);
		obstack_free(&line, (void *)cells);
	}
	obstack_free(&line, NULL);
	free(events);
}

/* Closes @out, which may be NULL. Return: success, or else errno is set. */
static bool fill(FILE *out, plan_writer *writer, const struct plan_table *table)
{
	bool failed;

	if (!out)
		return false;
	writer(out, table);
	failed = ferror(out);
	return !fclose(out) && !failed;
}

/* The output may be the input, so the old file stays until the new one is whole. */
static bool replace(const char *path, mode_t mode, plan_writer *writer,
		    const struct plan_table *table)
{
	char *temporary;
	bool done;
	int fd;

	if (asprintf(&temporary, "%s.XXXXXX", path) < 0)
		return false;
	fd = mkstemp(temporary);
	if (fd < 0) {
		free(temporary);
		return fill(fopen(path, "we"), writer, table);
	}
	fchmod(fd, mode);
	done = fill(fdopen(fd, "w"), writer, table) && !rename(temporary, path);
	if (!done) {
		int cause = errno;

		unlink(temporary);
		errno = cause;
	}
	free(temporary);
	return done;
}

void plan_write(const char *path, plan_writer *writer, const struct plan_table *table)
{
	struct stat old;
	bool done;

	if (!strcmp(path, "-")) {
		writer(stdout, table);
		path = "standard output";
		done = !fflush(stdout) && !ferror(stdout);
	} else if (!lstat(path, &old) && S_ISREG(old.st_mode)) {
		done = !access(path, W_OK) &&
		       replace(path, old.st_mode & ACCESSPERMS, writer, table);
	} else {
		done = fill(fopen(path, "we"), writer, table);
	}
	if (!done)
		plan_die(path, 0, "cannot write it: %s", strerror(errno));
}
