// SPDX-License-Identifier: Apache-2.0
/* What the driver's calls cost, under the names that emu_costs= reads. */
#include <err.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/cuda/probe.h"

#define ROUNDS 21
#define SMALL (2 * MIB)
#define LARGE (256 * MIB)
#define PER_GIB (1024.0 * MIB / LARGE)

/* The microseconds that a statement takes. */
#define TIME(statement)                        \
	({                                     \
		double began = microseconds(); \
		statement;                     \
		microseconds() - began;        \
	})

enum {
	CREATE,
	MAP,
	SET_ACCESS,
	EXPORT,
	IMPORT,
	UNMAP,
	RELEASE,
	CALLS
};

static const char *const call_names[CALLS] = { "create", "map",	  "set_access", "export",
					       "import", "unmap", "release" };

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

static double median(double *values, size_t count)
{
	qsort(values, count, sizeof(*values), compare);
	return values[count / 2];
}

static void context_costs(void)
{
	double opening[3], closing[3];

	for (int i = 0; i < 3; i++) {
		opening[i] = TIME(enter());
		closing[i] = TIME(leave());
	}
	printf("init_us %.0f\ncontext_us %.0f\ncontext_release_us %.0f\n", init_us,
	       median(opening, 3), median(closing, 3));
}

static void time_handle(size_t size, double medians[CALLS])
{
	CUdeviceptr address = reserve(size);
	double us[CALLS][ROUNDS];

	for (int i = 0; i < ROUNDS; i++) {
		CUmemGenericAllocationHandle handle, imported;
		int fd;

		us[CREATE][i] = TIME(handle = create(size));
		us[MAP][i] = TIME(MUST(cuMemMap, address, size, 0, handle, 0));
		us[SET_ACCESS][i] =
			TIME(must("cuMemSetAccess",
				  grant(address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)));
		us[EXPORT][i] = TIME(fd = export(handle));
		us[IMPORT][i] = TIME(imported = import(fd));
		MUST(cuMemRelease, imported);
		close(fd);
		us[UNMAP][i] = TIME(MUST(cuMemUnmap, address, size));
		us[RELEASE][i] = TIME(MUST(cuMemRelease, handle));
	}
	for (int call = 0; call < CALLS; call++)
		medians[call] = median(us[call], ROUNDS);
}

static void handle_costs(void)
{
	double small[CALLS], large[CALLS];

	time_handle(SMALL, small);
	time_handle(LARGE, large);
	for (int call = 0; call < CALLS; call++) {
		printf("%s_us %.1f\n", call_names[call], small[call]);
		say("  that is for 2 MiB; for 256 MiB it is %.1f", large[call]);
	}
}

/* Of @fd, or private and in huge pages as staging is. */
static void *host_memory(int fd)
{
	void *host = mmap(NULL, LARGE, PROT_READ | PROT_WRITE,
			  fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);

	if (host == MAP_FAILED || (fd >= 0 && ftruncate(fd, LARGE)))
		err(EXIT_FAILURE, "host memory");
	madvise(host, LARGE, MADV_HUGEPAGE);
	return host;
}

static double pin(void *host)
{
	return TIME(MUST(cuMemHostRegister_v2, host, LARGE, CU_MEMHOSTREGISTER_PORTABLE));
}

static void registration_cost(const char *kind, int fd)
{
	void *host = host_memory(fd);

	for (int again = 0; again < 2; again++) {
		double pinning = pin(host) * PER_GIB;
		double unpinning = TIME(MUST(cuMemHostUnregister, host)) * PER_GIB;

		if (fd < 0 && !again)
			printf("register_us_per_gib %.0f\nunregister_us_per_gib %.0f\n", pinning,
			       unpinning);
		say("a GiB of %s %s: register %.0f ms, unregister %.0f ms",
		    again ? "touched" : "untouched", kind, pinning / 1e3, unpinning / 1e3);
		memset(host, PATTERN, LARGE);
	}
	munmap(host, LARGE);
}

struct link {
	CUdeviceptr address;
	CUstream stream;
	char *host;
};

/* Return: MiB a second. It is sent in chunks, with a wait after each, as a swap is. */
static double transfer(const struct link *link, bool upload, size_t chunk)
{
	double began = microseconds();

	for (size_t at = 0; at < LARGE; at += chunk) {
		if (upload)
			MUST(cuMemcpyHtoDAsync_v2, link->address + at, link->host + at, chunk,
			     link->stream);
		else
			MUST(cuMemcpyDtoHAsync_v2, link->host + at, link->address + at, chunk,
			     link->stream);
		MUST(cuStreamSynchronize, link->stream);
	}
	return 1e6 * LARGE / MIB / (microseconds() - began);
}

static double best_rate(const struct link *link, bool upload)
{
	transfer(link, upload, LARGE);
	return transfer(link, upload, LARGE);
}

static void *register_more(void *done)
{
	MUST(cuCtxSetCurrent, context);
	pin(host_memory(-1));
	*(atomic_bool *)done = true;
	return NULL;
}

static void copies_beside_registration(const struct link *link)
{
	double rate, slowest = transfer(link, false, 16 * MIB), alone = slowest;
	atomic_bool done = false;
	pthread_t thread;

	if (pthread_create(&thread, NULL, register_more, &done))
		errx(EXIT_FAILURE, "no thread");
	do {
		rate = transfer(link, false, 16 * MIB);
		slowest = rate < slowest ? rate : slowest;
	} while (!done);
	pthread_join(thread, NULL);
	say("downloads in chunks of 16 MiB: %.0f MiB/s, and at worst %.0f while another thread registers",
	    alone, slowest);
}

static void copy_costs(void)
{
	struct link link = { .address = map(create(LARGE), LARGE), .host = host_memory(-1) };
	double submit[ROUNDS];

	MUST(cuStreamCreate, &link.stream, CU_STREAM_NON_BLOCKING);
	memset(link.host, PATTERN, LARGE);
	say("pageable memory: upload %.0f MiB/s, download %.0f MiB/s", best_rate(&link, true),
	    best_rate(&link, false));
	pin(link.host);
	for (int i = 0; i < ROUNDS; i++) {
		submit[i] = TIME(
			MUST(cuMemcpyHtoDAsync_v2, link.address, link.host, 4096, link.stream));
		MUST(cuStreamSynchronize, link.stream);
	}
	printf("copy_submit_us %.1f\n", median(submit, ROUNDS));
	printf("upload_mib_s %.0f\n", best_rate(&link, true));
	printf("download_mib_s %.0f\n", best_rate(&link, false));
	copies_beside_registration(&link);
}

static void costs(void)
{
	context_costs();
	enter();
	handle_costs();
	registration_cost("private memory", -1);
	registration_cost("memfd", memfd_create("probe", 0));
	copy_costs();
}

int ask_costs(void)
{
	return ask(costs);
}
