// SPDX-License-Identifier: Apache-2.0
/*
 * The server's record of what its clients have allocated.
 *
 * Clients never report a free. Each charge is an inotify watch on a memfd. The watch does not keep
 * the file alive, and the kernel ends it when the file's last descriptor or mapping is gone, in any
 * process and even after a crash.
 */
#include <stdlib.h>
#include <sys/inotify.h>
#include <sys/param.h>

#include "cuda/emu/machine.h"

/* Each entry produces one inotify event, and the kernel queues this many by default. */
#define MAX_ENTRIES 16384

struct entry {
	struct emu_span watch;
	struct emu_device *device;
	uint64_t bytes;
	pid_t pid;
	bool context;
	LIST_ENTRY(entry) link;
};

static int watcher = -1;
static void *by_watch;
static LIST_HEAD(, entry) entries;
static unsigned int entry_count;
static uint64_t totals[GM_EMU_MAX_DEVICES];

bool emu_usage_open(void)
{
	if (watcher < 0)
		watcher = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
	return watcher >= 0;
}

static void settle(void)
{
	struct inotify_event event;

	while (entry_count && read(watcher, &event, sizeof(event)) == sizeof(event)) {
		struct entry *entry =
			event.mask & IN_IGNORED ? emu_span_find(&by_watch, event.wd, 1) : NULL;

		if (!entry)
			continue;
		totals[entry->device->index] -= entry->bytes;
		emu_span_remove(&by_watch, &entry->watch);
		LIST_REMOVE(entry, link);
		entry_count--;
		free(entry);
	}
}

uint64_t emu_usage_total(const struct emu_device *device)
{
	settle();
	return totals[device->index];
}

/* Return: a new watch, or -1. The seals prove it is a memfd, so no other file system is touched. */
static int watch_file(int fd)
{
	int seals = fcntl(fd, F_GET_SEALS), watch;
	char path[32];

	if (seals < 0 || (seals & EMU_SEALS) != EMU_SEALS || entry_count == MAX_ENTRIES)
		return -1;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	/* A watch must ask for some event. Ask for a move, which never happens to a memfd. */
	watch = inotify_add_watch(watcher, path, IN_MOVE_SELF);
	return watch < 0 || emu_span_find(&by_watch, watch, 1) ? -1 : watch;
}

static enum emu_verdict charge(struct emu_device *device, const struct emu_question *question,
			       pid_t pid, int fd)
{
	struct entry *entry;
	int watch;

	if (!emu_device_fits(device, question->bytes) && !question->taken)
		return EMU_REFUSED;
	watch = watch_file(fd);
	entry = watch < 0 ? NULL : malloc(sizeof(*entry));
	if (!entry)
		return EMU_UNCOUNTED;
	*entry = (struct entry){
		.watch = { watch, 1 },
		.device = device,
		.bytes = MIN(question->bytes, (uint64_t)device->memory),
		.pid = pid,
		.context = question->context,
	};
	if (!emu_span_add(&by_watch, &entry->watch)) {
		free(entry);
		return EMU_UNCOUNTED;
	}
	LIST_INSERT_HEAD(&entries, entry, link);
	entry_count++;
	totals[device->index] += entry->bytes;
	return EMU_COUNTED;
}

unsigned int emu_usage_processes(const struct emu_device *device,
				 nvmlProcessInfo_t list[EMU_MAX_PROCESSES])
{
	const struct entry *entry;
	unsigned int count = 0, first_client;

	settle();
	if (device->active)
		list[count++] = emu_process(getpid(), device->used);
	first_client = count;
	LIST_FOREACH(entry, &entries, link)
		if (entry->device == device && entry->context && count < EMU_MAX_PROCESSES)
			list[count++] = emu_process(entry->pid, 0);
	LIST_FOREACH(entry, &entries, link)
		for (unsigned int i = first_client; i < count && entry->device == device; i++)
			if (list[i].pid == (unsigned int)entry->pid)
				list[i].usedGpuMemory += entry->bytes;
	return count;
}

void emu_usage_answer(const struct emu_question *question, pid_t pid, int fd,
		      struct emu_answer *answer)
{
	struct emu_device *device;

	if (question->device >= emu.device_count)
		return;
	device = &emu.devices[question->device];
	emu_memory_reap();
	answer->verdict = EMU_COUNTED;
	if (question->topic == EMU_ASK_CHARGE)
		answer->verdict = charge(device, question, pid, fd);
	else if (question->topic == EMU_ASK_PROCESSES)
		answer->count = emu_usage_processes(device, answer->processes);
	else
		answer->room = emu_device_room(device);
}
