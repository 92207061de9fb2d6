/* SPDX-License-Identifier: Apache-2.0 */
/* gpumem events --csv: turning events into the lifetimes that gpumem plan reads. */
#ifndef GM_TOOLS_CMD_LIFETIMES_H
#define GM_TOOLS_CMD_LIFETIMES_H

#include <stdbool.h>
#include <stdint.h>

#define GM_LIFETIMES_HEADER "id,lower,upper,size"

/** struct gm_event_line - a line of sys/events. */
struct gm_event_line {
	const char *kind, *path; /* @path is NULL if it concerns a whole device */
	uint64_t seq, device, handle, size, bytes, pid, count;
	double time;
};

/** struct gm_lifetimes - starts zeroed. */
struct gm_lifetimes {
	struct gm_life *lives;
	uint64_t first_seq, last_seq;
};

/**
 * gm_lifetimes_note() - take the next event, and print the row of a buffer that it frees.
 * @wanted: whether to begin following its file. One that is followed stays so if it moves.
 */
void gm_lifetimes_note(struct gm_lifetimes *record, const struct gm_event_line *event, bool wanted);

/** gm_lifetimes_end() - print the rows of those that are still alive. */
void gm_lifetimes_end(struct gm_lifetimes *record);

#endif
