// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/log.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static atomic_bool use_syslog;
static bool use_journal; /* set before any thread starts */
static _Thread_local char *caught;

static void escape(char *out, const char *text, size_t length)
{
	for (size_t i = 0; i < length; i++) {
		unsigned char c = (unsigned char)text[i];

		if (c < ' ' || c > '~' || c == '\\')
			out += snprintf(out, sizeof("\\xNN"), "\\x%02x", c);
		else
			*out++ = (char)c;
	}
	*out = '\0';
}

void gm_vlog(int priority, const char *format, va_list args)
{
	char text[GM_LOG_LINE], line[4 * GM_LOG_LINE];
	size_t length;

	vsnprintf(text, sizeof(text), format, args);
	length = strlen(text);
	/* libfuse ends its own formats with a newline. */
	if (length && text[length - 1] == '\n' && strchr(format, '\n'))
		length--;
	if (caught && priority <= LOG_ERR) {
		size_t used = strlen(caught);

		snprintf(caught + used, GM_LOG_LINE - used, "%s%.*s", used ? "; " : "", (int)length,
			 text);
		return;
	}
	escape(line, text, length);

	if (use_syslog)
		syslog(priority, "%s", line);
	else if (use_journal)
		fprintf(stderr, "<%d>%s\n", priority, line);
	else
		fprintf(stderr, "gpumemfs: %s%s\n", priority == LOG_WARNING ? "warning: " : "",
			line);
}

void gm_log(int priority, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	gm_vlog(priority, format, args);
	va_end(args);
}

/* The variable is inherited by programs whose stderr leads elsewhere; see systemd.exec(5). */
void gm_log_detect_journal(void)
{
	const char *journal = secure_getenv("JOURNAL_STREAM");
	char ours[48];
	struct stat st;

	if (!journal || fstat(STDERR_FILENO, &st))
		return;
	snprintf(ours, sizeof(ours), "%ju:%ju", (uintmax_t)st.st_dev, (uintmax_t)st.st_ino);
	use_journal = !strcmp(journal, ours);
}

void gm_log_catch_errors(char *text)
{
	caught = text;
}

void gm_log_to_syslog(void)
{
	openlog("gpumemfs", LOG_PID, LOG_DAEMON);
	use_syslog = true;
}
