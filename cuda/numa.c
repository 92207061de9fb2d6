// SPDX-License-Identifier: Apache-2.0
/*
 * Keeping threads and staging on the GPU's side of a machine with several NUMA nodes. All of it
 * is advice: where sysfs or the kernel will not cooperate, copies are only slower.
 */
#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cuda/internal.h"

#define MAX_NODES 1024

static bool read_pci_file(const char *address, const char *name, char *text, int size)
{
	char path[128];
	FILE *file;
	bool ok;

	snprintf(path, sizeof(path), "/sys/bus/pci/devices/%s/%s", address, name);
	file = fopen(path, "re");
	if (!file)
		return false;
	ok = fgets(text, size, file);
	fclose(file);
	return ok;
}

/* @list is like "0-15,32-47". */
static void parse_cpus(char *list, cpu_set_t *cpus)
{
	do {
		unsigned long first, last;
		char *end;

		first = strtoul(list, &end, 10);
		if (end == list)
			return;
		last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
		for (; first <= last && first < CPU_SETSIZE; first++)
			CPU_SET(first, cpus);
		list = end;
	} while (*list++ == ',');
}

void gm_numa_discover(struct gm_gpu *gpu)
{
	cpu_set_t allowed;
	char text[4096];
	long node = -1;

	if (read_pci_file(gpu->info.pci, "numa_node", text, sizeof(text)))
		node = strtol(text, NULL, 10);
	gpu->info.numa_node = node >= 0 && node < MAX_NODES ? (int)node : -1;

	/* Stay within the CPUs that the daemon was started on. */
	if (gpu->info.numa_node < 0 || sched_getaffinity(0, sizeof(allowed), &allowed) ||
	    !read_pci_file(gpu->info.pci, "local_cpulist", text, sizeof(text)))
		return;
	parse_cpus(text, &gpu->cpus);
	CPU_AND(&gpu->cpus, &gpu->cpus, &allowed);
}

void gm_numa_bind_thread(struct gm_gpu *gpu)
{
	if (CPU_COUNT(&gpu->cpus))
		sched_setaffinity(0, sizeof(gpu->cpus), &gpu->cpus);
}

void gm_numa_place(struct gm_gpu *gpu, void *base, size_t size)
{
	unsigned long nodes[MAX_NODES / LONG_WIDTH] = { 0 };
	int node = gpu->info.numa_node;

	if (node < 0)
		return;
	nodes[node / LONG_WIDTH] = 1ul << node % LONG_WIDTH;
	/* Preferred, not bound: a full node must not fail a swap. The kernel counts one bit less.
	 */
	syscall(SYS_mbind, base, size, MPOL_PREFERRED, nodes, MAX_NODES + 1, 0);
}
