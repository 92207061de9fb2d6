// SPDX-License-Identifier: Apache-2.0
/* sys/events, a line at a time. */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/internal.h"

struct gpumem_events {
	struct gm_fd fd;
	unsigned int epoch;
	size_t next, end; /* the part of @text that is read but not yet returned */
	struct gm_name path;
	char text[128 << 10]; /* fits the longest event, with its whole path escaped */
};

int gpumem_events_open(struct gpumem *mount, struct gpumem_events **result)
{
	struct gpumem_events *events = calloc(1, sizeof(*events));
	int err;

	if (!events)
		return gm_error(-ENOMEM, mount->root);
	events->epoch = gm_process_epoch();
	snprintf(events->path.text, sizeof(events->path.text), "%s/sys/events", mount->root);
	err = gm_file_open(&events->fd, events->path.text, O_RDONLY);
	if (err)
		free(events);
	else
		*result = events;
	return err;
}

int gpumem_events_fd(const struct gpumem_events *events)
{
	return events->fd.number;
}

/* Return: 0 if there is more text, or if the caller should try again. */
static int refill(struct gpumem_events *events, uint64_t deadline)
{
	struct pollfd ready = { .fd = events->fd.number, .events = POLLIN };
	ssize_t got;
	int left;

	events->end -= events->next;
	memmove(events->text, events->text + events->next, events->end);
	events->next = 0;
	if (events->end == sizeof(events->text))
		return -EPROTO;
	got = read(ready.fd, events->text + events->end, sizeof(events->text) - events->end);
	if (got > 0) {
		events->end += got;
		return 0;
	}
	if (got && errno != EAGAIN)
		return gm_errno();
	left = gm_deadline_left(deadline, INT_MAX);
	if (!left)
		return -ETIMEDOUT;
	return poll(&ready, 1, left) < 0 ? -errno : 0;
}

int gpumem_events_next(struct gpumem_events *events, int timeout_ms, const char **json)
{
	const uint64_t deadline = gm_deadline(timeout_ms);
	int err = gm_process_check(events->epoch, events->path.text);

	while (!err) {
		char *line = events->text + events->next;
		char *newline = memchr(line, '\n', events->end - events->next);

		if (newline) {
			*newline = '\0';
			events->next = newline + 1 - events->text;
			*json = line;
			break;
		}
		err = gm_error(refill(events, deadline), events->path.text);
	}
	return err;
}

void gpumem_events_close(struct gpumem_events *events)
{
	if (!events)
		return;
	gm_fd_close(&events->fd);
	free(events);
}
