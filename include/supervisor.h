/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The supervisor's protocol, which it speaks with its daemons and on its private socket.
 *
 * A supervisor outlives upgrades, so every later release must speak this version too. The sockets
 * are SOCK_SEQPACKET. A message is a header, then either text with no NUL or one struct gm_sv_name
 * for each descriptor. docs/supervisor.md gives the order of the messages.
 */
#ifndef GM_INCLUDE_SUPERVISOR_H
#define GM_INCLUDE_SUPERVISOR_H

#include <stdint.h>

#define GM_SV_VERSION 1
#define GM_SV_TEXT_MAX 32768
#define GM_SV_NAMES_MAX 250

/* A daemon is run as "gpumemfs --supervised DIR", with its end of a socket pair here. */
#define GM_SV_CHANNEL 3

enum gm_sv_type {
	GM_SV_FAILED = 1, /* in place of any answer; the text says why */

	/* The first message on the private socket */
	GM_SV_RESTART = 2, /* the text has options to change. The answer is GM_SV_SERVING. */
	GM_SV_TAKEOVER = 3, /* the sender is the successor; @value is the mount's device number */

	/* From the supervisor to a successor, and the answers */
	GM_SV_START = 4, /* the text has options to change; @value descriptors can be kept */
	GM_SV_HELLO = 5, /* the options will do, so pause the predecessor */
	GM_SV_RESTORE = 6, /* all that was kept has been sent */
	GM_SV_READY = 7, /* the state can be read; @value is max_crashes= */
	GM_SV_COMMIT = 8, /* the predecessor has gone */
	GM_SV_SERVING = 9, /* the text is the successor's release */

	/* Descriptors. Only GM_SV_KEEP also goes to a successor. */
	GM_SV_KEEP = 10,
	GM_SV_DROP = 11, /* names alone */
	GM_SV_SYNC = 12, /* one descriptor and no name, to be closed */

	/* From the supervisor to the daemon that serves, and back */
	GM_SV_PAUSE = 13, /* the answer repeats @value */
	GM_SV_PAUSED = 14,
	GM_SV_RESUME = 15,
	GM_SV_STOP = 16,
	GM_SV_REPLACE = 17, /* the daemon asks for a planned restart; the text says why */

	/* From the daemon's guard, and back */
	GM_SV_DYING = 18,
	GM_SV_DISMISS = 19, /* leave the requests to a successor */
};

/* Flags of GM_SV_START */
#define GM_SV_SYSLOG 1u /* log there from the start */
#define GM_SV_DETACH 2u /* once serving, leave the terminal and log to syslog */

/* A flag of GM_SV_REPLACE, which then counts as a crash, and of GM_SV_PAUSED */
#define GM_SV_FAULT 1u /* a GPU is lost */

/* A flag of GM_SV_RESTORE */
#define GM_SV_PLANNED 1u /* the predecessor has everything, so fail rather than lose any of it */

/** struct gm_sv_header - @version is the one that this message is written in. */
struct gm_sv_header {
	uint16_t version, type;
	uint32_t flags;
	uint64_t value;
};

/** struct gm_sv_name - what a descriptor is kept under. */
struct gm_sv_name {
	uint64_t kind, key;
};

#endif
