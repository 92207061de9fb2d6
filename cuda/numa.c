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

static bool read_line(const char *path, char *text, int size)
{
	FILE *file = fopen(path, "re");
	bool ok;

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

/* A container may hide the PCI tree, and an old driver refuses the attribute. */
static long find_node(struct gm_gpu *gpu)
{
	char path[64], text[16];
	int node;

	snprintf(path, sizeof(path), "/sys/bus/pci/devices/%s/numa_node", gpu->info.pci);
	if (read_line(path, text, sizeof(text)))
		return strtol(text, NULL, 10);
	if (gpu->driver->cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, gpu->device))
		return -1;
	return node;
}

void gm_numa_discover(struct gm_gpu *gpu)
{
	long node = find_node(gpu);
	char path[64], text[4096];
	cpu_set_t allowed;

	gpu->info.numa_node = node >= 0 && node < MAX_NODES ? (int)node : -1;
	snprintf(path, sizeof(path), "/sys/devices/system/node/node%ld/cpulist", node);
	if (!read_line(path, text, sizeof(text)) || sched_getaffinity(0, sizeof(allowed), &allowed))
		return;
	parse_cpus(text, &gpu->cpus);
	/* Stay within the CPUs that the daemon was started on. */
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
	/*
	 * Preferred, not bound: a full node must not fail a swap. The kernel counts one bit less.
	 */
	syscall(SYS_mbind, base, size, MPOL_PREFERRED, nodes, MAX_NODES + 1, 0);
}
