// SPDX-License-Identifier: Apache-2.0
/* What it costs to begin and end a use of mapped swappable buffers. No driver call is involved. */
#include <err.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "include/gpumem.h"
#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define BUFFERS 8
#define RUNS 101
#define PAIRS 10000

static struct gpumem_buffer *buffers[BUFFERS];
static volatile sig_atomic_t system_calls;

static int check(int result)
{
	if (result < 0)
		errx(EXIT_FAILURE, "%s", gpumem_error());
	return result;
}

static void use_often(size_t count)
{
	for (int i = 0; i < PAIRS; i++)
		check(gpumem_use_end(check(gpumem_use_begin(buffers, count, 0, GPUMEM_FOREVER))));
}

static double pair_ns(size_t count)
{
	double samples[RUNS];

	for (int run = 0; run < RUNS; run++) {
		double start = bench_now();

		use_often(count);
		samples[run] = (bench_now() - start) * 1e9 / PAIRS;
	}
	return bench_median(samples, RUNS);
}

static void count_call(int number)
{
	(void)number;
	system_calls++;
}

/* A seccomp filter turns this thread's system calls into signals, but for the two that it needs. */
static void *use_without_system_calls(void *unused)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigreturn, 2, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	const struct sock_fprog program = { sizeof(rules) / sizeof(*rules), rules };

	signal(SIGSYS, count_call);
	use_often(BUFFERS);
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
		err(EXIT_FAILURE, "seccomp");
	/* One call on purpose shows that they are counted. */
	syscall(SYS_getpid);
	use_often(BUFFERS);
	syscall(SYS_exit, 0);
	return unused;
}

int main(void)
{
	static struct bench_mount fs;
	struct gpumem *mount;
	pthread_t thread;
	bool met;

	bench_mount_gpumemfs(&fs, "");
	check(gpumem_open(fs.top, &mount));
	for (int i = 0; i < BUFFERS; i++)
		check(gpumem_alloc(mount, 0, 1, 0, &buffers[i]));
	check(gpumem_make_swappable(buffers, BUFFERS));

	met = bench_verdict("begin and end a use of a mapped lease: ns", pair_ns(1), BENCH_AT_MOST,
			    100);
	printf("begin and end a use of %d: %.0f ns\n", BUFFERS, pair_ns(BUFFERS));
	if (pthread_create(&thread, NULL, use_without_system_calls, NULL) ||
	    pthread_join(thread, NULL) || !system_calls)
		errx(EXIT_FAILURE, "cannot count system calls");
	met &= bench_verdict("system calls in 10,000 uses", system_calls - 1, BENCH_AT_MOST, 0);

	for (int i = 0; i < BUFFERS; i++)
		check(gpumem_detach(buffers[i]));
	gpumem_close(mount);
	return !met;
}
