/* SPDX-License-Identifier: Apache-2.0 */
/* The daemon's log: stderr at first, and syslog once it is in the background. */
#ifndef GM_FS_DAEMON_LOG_H
#define GM_FS_DAEMON_LOG_H

#include <stdarg.h>
#include <syslog.h>

#define GM_LOG_LINE 2048

/**
 * gm_log() - log one line. Every byte outside printable ASCII is written as \xNN, so a name that a
 * user chose can neither forge a line nor drive a terminal.
 * @priority: LOG_ERR, LOG_WARNING, LOG_INFO or another of syslog's
 */
__attribute__((format(printf, 2, 3))) void gm_log(int priority, const char *format, ...);
__attribute__((format(printf, 2, 0))) void gm_vlog(int priority, const char *format, va_list args);

/** gm_fail() - log an error. Return: @err. */
#define gm_fail(err, ...) (gm_log(LOG_ERR, __VA_ARGS__), (err))

/** gm_log_detect_journal() - if stderr is systemd's journal, give each line its priority. */
void gm_log_detect_journal(void);

/** gm_log_catch_errors() - add this thread's errors to @text and not to the log, until NULL. */
void gm_log_catch_errors(char *text);

void gm_log_to_syslog(void);

#endif
