// SPDX-License-Identifier: Apache-2.0
/* What the commands share in reading a command line. */
#include <stdarg.h>
#include <string.h>

#include "tools/cmd/commands.h"
#include "tools/ui/table.h"
#include "tools/ui/text.h"

static const char *command = "COMMAND";

void gm_usage_error(const char *format, ...)
{
	char message[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	gm_warn("%s; see 'gpumem %s --help'", message, command);
	exit(GM_EXIT_USAGE);
}

static _Noreturn void show_help(const struct gm_syntax *syntax)
{
	fputs(syntax->help, stdout);
	if (syntax->table)
		gm_table_help(syntax->table);
	exit(gm_exit_status(!fflush(stdout)));
}

int gm_next_option(int argc, char **argv, const struct gm_syntax *syntax)
{
	char letters[64];
	int option;

	command = argv[0];
	snprintf(letters, sizeof(letters), "%s:h%s", syntax->in_order ? "+" : "", syntax->letters);
	option = (syntax->one_dash ? getopt_long_only : getopt_long)(argc, argv, letters,
								     syntax->options, NULL);
	if (option == 'h')
		show_help(syntax);
	if (option == ':')
		gm_usage_error("%s needs a value", argv[optind - 1]);
	if (option == '?' && optopt && strncmp(argv[optind - 1], "--", 2) != 0)
		gm_usage_error("unknown option '-%c'", optopt);
	if (option == '?')
		gm_usage_error("unknown option '%s'", argv[optind - 1]);
	return option < 0 ? 0 : option;
}

const char *gm_duration_parse(const char *text, double *seconds)
{
	static const struct unit {
		const char *name;
		double seconds;
	} units[] = { { "ns", 1e-9 }, { "us", 1e-6 }, { "ms", 1e-3 }, { "sec", 1 }, { "s", 1 },
		      { "min", 60 },  { "m", 60 },    { "h", 3600 },  { "", 1 } };

	*seconds = 0;
	do {
		const struct unit *unit = units;
		char *end;
		double count = strtod(text, &end);

		if (end == text || !(count >= 0))
			return "expected a time such as 10s, 500ms, 1m30s or inf";
		end += strspn(end, " ");
		while (strncasecmp(end, unit->name, strlen(unit->name)) != 0)
			unit++;
		if (!*unit->name && *end)
			return "the units are ns, us, ms, s, m and h";
		*seconds += count * unit->seconds;
		text = end + strlen(unit->name);
	} while (*text);
	return NULL;
}
