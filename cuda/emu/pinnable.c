// SPDX-License-Identifier: Apache-2.0
/* Whether the kernel would let a driver page-lock a range long term, judging by /proc. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/emu/emu.h"

/* @device is "major:minor" in hexadecimal. Shared anonymous memory and memfds have no mount. */
static bool is_on_disk(const char *device)
{
	char *end, *line = NULL, field[32];
	unsigned long major = strtoul(device, &end, 16), minor = strtoul(end + 1, NULL, 16);
	bool on_disk = false;
	size_t room = 0;
	FILE *mounts;

	if (major)
		return true;
	mounts = fopen("/proc/self/mountinfo", "re");
	if (!mounts)
		return false;
	snprintf(field, sizeof(field), " 0:%lu /", minor);
	while (!on_disk && getline(&line, &room, mounts) > 0)
		on_disk = strstr(line, field) && !strstr(line, "tmpfs ") &&
			  !strstr(line, " - hugetlbfs ");
	free(line);
	fclose(mounts);
	return on_disk;
}

/* @rest is a line of the map from its permissions on: "rw-s OFFSET DEVICE ...". */
static const char *check_area(const char *rest)
{
	if (strncmp(rest, "rw", 2) != 0)
		return "memory that is not writable cannot be registered";
	if (rest[3] == 's' && is_on_disk(strchr(rest + strlen("rw-s "), ' ') + 1))
		return "a shared mapping of a file on a disk cannot be registered";
	return NULL;
}

const char *emu_pinnable_check(uint64_t start, size_t size)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	const uint64_t end = start + size;
	const char *obstacle = NULL;
	char *line = NULL, *rest;
	size_t room = 0;

	if (!maps)
		return NULL;
	while (start < end && !obstacle && getline(&line, &room, maps) > 0) {
		uint64_t low = strtoull(line, &rest, 16), high = strtoull(rest + 1, &rest, 16);

		if (low > start)
			break;
		if (high > start) {
			obstacle = check_area(rest + 1);
			start = high;
		}
	}
	free(line);
	fclose(maps);
	return obstacle || start >= end ? obstacle : "the range to register is not all mapped";
}
