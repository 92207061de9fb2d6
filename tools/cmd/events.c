// SPDX-License-Identifier: Apache-2.0
/* gpumem events. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <time.h>

#include "tools/cmd/commands.h"
#include "tools/cmd/lifetimes.h"
#include "tools/cmd/record.h"
#include "tools/cmd/target.h"
#include "tools/ui/table.h"
#include "tools/ui/text.h"

#define RECHECK_MS 250 /* a signal may come just before the wait */

static const char help[] =
	"Usage: gpumem events [OPTION]... [PATH]\n"
	"Print the recent events of a mount, device or directory, and then follow them.\n"
	"\n"
	"  gpumem events dev0\n"
	"  gpumem events --new --csv dev0 > run.csv    until Ctrl-C; then gpumem plan run.csv\n"
	"\n"
	"  -J, --json            print JSON Lines, as in sys/events\n"
	"      --csv             print each buffer's lifetime as id,lower,upper,size\n"
	"  -b, --bytes           print sizes in bytes\n"
	"      --new             leave out what has already happened\n"
	"      --no-follow       stop after what has already happened\n";

enum {
	OPTION_CSV = GM_OPTION_OWN,
	OPTION_NEW,
	OPTION_NO_FOLLOW
};

struct follower {
	bool json, csv, bytes, only_new, once, incomplete;
	struct gm_lifetimes lifetimes;
};

static volatile sig_atomic_t stopping;

static void on_signal(int number)
{
	stopping = number;
}

static struct gm_event_line parse(char *line)
{
	struct gm_event_line event = { .kind = "" };
	const char *key;
	char *value;

	while (gm_record_next(&line, &key, &value)) {
		GM_RECORD_NUMBER(&event, seq, key, value);
		GM_RECORD_NUMBER(&event, device, key, value);
		GM_RECORD_NUMBER(&event, size, key, value);
		GM_RECORD_NUMBER(&event, bytes, key, value);
		GM_RECORD_NUMBER(&event, pid, key, value);
		GM_RECORD_NUMBER(&event, count, key, value);
		if (!strcmp(key, "event"))
			event.kind = value;
		else if (!strcmp(key, "path"))
			event.path = value;
		else if (!strcmp(key, "handle"))
			event.handle = strtoull(value, NULL, 16);
		else if (!strcmp(key, "time"))
			event.time = strtod(value, NULL);
	}
	return event;
}

static void print_event(const struct follower *follower, const struct gm_event_line *event)
{
	uint64_t bytes = event->bytes ?: event->size;
	time_t seconds = (time_t)event->time;
	char clock[16] = "";
	struct tm local;

	if (localtime_r(&seconds, &local))
		strftime(clock, sizeof(clock), "%T", &local);
	printf("%s.%03d %-13s ", clock, (int)((event->time - (double)seconds) * 1000), event->kind);
	if (follower->bytes)
		printf("%12" PRIu64, bytes);
	else
		printf("%5s", gm_brief_size(bytes).text);
	printf(" dev%" PRIu64 "%s", event->device, event->path ? "/" : "");
	gm_text_put(event->path ?: "", stdout);
	if (event->pid)
		printf(" (process %" PRIu64 ")", event->pid);
	putchar('\n');
}

static void take(struct follower *follower, const struct gm_target *target, const char *json)
{
	char *line = gm_need(strdup(json));
	struct gm_event_line event = parse(line);
	bool wanted =
		gm_target_covers(target, (unsigned int)event.device, event.path ?: target->within);

	if (follower->json && (wanted || event.count)) {
		puts(json);
	} else if (event.count) {
		gm_warn("missed %" PRIu64 " events, which came faster than they were read",
			event.count);
		follower->incomplete = follower->csv;
	} else if (follower->csv) {
		gm_lifetimes_note(&follower->lifetimes, &event, wanted);
	} else if (wanted) {
		print_event(follower, &event);
	}
	free(line);
}

/* After a signal, print the events that have already come, so that the record is complete. */
static bool relay(struct follower *follower, const struct gm_target *target,
		  struct gpumem_events *events)
{
	const char *json;
	int timeout_ms = 0;

	while (follower->only_new && !gpumem_events_next(events, 0, &json))
		;
	if (follower->csv)
		puts(GM_LIFETIMES_HEADER);
	while (!ferror(stdout)) {
		bool last = stopping || follower->once;
		int err = gpumem_events_next(events, last ? 0 : timeout_ms, &json);

		if (err && err != -ETIMEDOUT && err != -EINTR)
			return gm_warn("%s", gpumem_error());
		if (err == -ETIMEDOUT && last)
			break;
		if (err)
			fflush(stdout);
		else
			take(follower, target, json);
		timeout_ms = err ? RECHECK_MS : 0;
	}
	return true;
}

static bool follow(struct gm_target *target, void *context)
{
	struct sigaction action = { .sa_handler = on_signal,
				    .sa_flags = SA_RESETHAND | SA_RESTART };
	struct follower *follower = context;
	struct gpumem_events *events;
	bool good;

	if (gpumem_events_open(target->mount, &events))
		return gm_warn("%s", gpumem_error());
	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	good = relay(follower, target, events);
	gpumem_events_close(events);
	gm_lifetimes_end(&follower->lifetimes);
	return good && !follower->incomplete;
}

int gm_command_events(int argc, char **argv)
{
	static const struct option options[] = { { "json", no_argument, NULL, 'J' },
						 { "csv", no_argument, NULL, OPTION_CSV },
						 { "bytes", no_argument, NULL, 'b' },
						 { "new", no_argument, NULL, OPTION_NEW },
						 { "no-follow", no_argument, NULL,
						   OPTION_NO_FOLLOW },
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = "Jb", .options = options, .help = help };
	struct follower follower = { 0 };

	for (int option; (option = gm_next_option(argc, argv, &syntax));) {
		follower.json |= option == 'J';
		follower.bytes |= option == 'b';
		follower.csv |= option == OPTION_CSV;
		follower.only_new |= option == OPTION_NEW;
		follower.once |= option == OPTION_NO_FOLLOW;
	}
	if (follower.json && follower.csv)
		gm_usage_error("choose --json or --csv");
	if (argc - optind > 1)
		gm_usage_error("name one path at most");
	return gm_exit_status(gm_targets_visit(argv + optind, follow, &follower));
}
