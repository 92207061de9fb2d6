// SPDX-License-Identifier: Apache-2.0
/*
 * Ctrl-Z. A stopped program cannot answer a recall, so it gives up its memory first.
 *
 * The handler passes the signal on to a thread that blocks it. There it stays pending while the
 * memory is swapped out, so a SIGCONT in that time cancels the stop as it would any other.
 */
#include <semaphore.h>
#include <signal.h>

#include "common/thread.h"
#include "preload/preload.h"

/* A program whose GPU work takes longer than this stops with its memory. */
#define PATIENCE_NS (10 * GM_NS_PER_SECOND)
#define POLL_NS (2 * GM_NS_PER_MS)

static pthread_t stopper;
static sem_t requests;

static void on_stop(int number, siginfo_t *info, void *unused)
{
	const int saved = errno;

	(void)unused;
	if (info && info->si_code == SI_QUEUE && info->si_value.sival_ptr == &requests)
		return;
	pthread_kill(stopper, number);
	sem_post(&requests);
	errno = saved;
}

/* Or the daemon would give the room that the thread waits for to a stopped process. */
static void interrupt(pthread_t waiter)
{
	pthread_sigqueue(waiter, SIGTSTP, (union sigval){ .sival_ptr = &requests });
}

static bool is_pending(void)
{
	sigset_t pending;

	return !sigpending(&pending) && sigismember(&pending, SIGTSTP);
}

/* Locked and changing. */
static void give_up(uint64_t until_ns)
{
	const struct gm_file *file;

	while (!gm_program.held && gm_use_recall() && is_pending() && gm_now_ns() < until_ns)
		gm_sleep(gm_now_ns() + POLL_NS);
	gm_for_each_file(file)
	{
		struct gpumem_ioc_file request = { .handle = file->handle,
						   .generation = file->generation };

		if (!file->granted || file->firm || !is_pending() ||
		    !(gpumem_buffer_flags(file->buffer) & GPUMEM_BUFFER_UNMAPPED))
			continue;
		gm_unlock();
		gpumem_private_control(gm_session_mount(), GPUMEM_IOC_HANDLE_DEVICE(file->handle),
				       GPUMEM_IOC_EVICT, &request);
		gm_lock();
	}
}

static void stop(void)
{
	struct sigaction handler;
	sigset_t only;

	sigemptyset(&only);
	sigaddset(&only, SIGTSTP);
	sigaction(SIGTSTP, &(struct sigaction){ .sa_handler = SIG_DFL }, &handler);
	pthread_sigmask(SIG_UNBLOCK, &only, NULL);
	pthread_sigmask(SIG_BLOCK, &only, NULL);
	sigaction(SIGTSTP, &handler, NULL);
}

static void *serve(void *unused)
{
	pthread_setname_np(pthread_self(), "gpumem-stop");
	for (;;) {
		uint64_t until_ns;
		bool seized;

		if (sem_wait(&requests) || !is_pending())
			continue;
		until_ns = gm_now_ns() + PATIENCE_NS;
		gm_lock();
		seized = gm_change_seize(interrupt, until_ns);
		if (seized)
			give_up(until_ns);
		gm_unlock();
		stop();
		gm_lock();
		if (seized)
			gm_change_end();
		gm_unlock();
	}
	return unused;
}

static void in_child(void)
{
	struct sigaction now;

	if (!sigaction(SIGTSTP, NULL, &now) && now.sa_sigaction == on_stop)
		sigaction(SIGTSTP, &(struct sigaction){ .sa_handler = SIG_DFL }, NULL);
}

void gm_stop_watch(void)
{
	const struct sigaction ours = { .sa_sigaction = on_stop,
					.sa_flags = SA_SIGINFO | SA_RESTART };
	struct sigaction old;

	if (sigaction(SIGTSTP, NULL, &old) || old.sa_handler != SIG_DFL ||
	    sem_init(&requests, 0, 0) || gm_thread_start(&stopper, serve, NULL))
		return;
	pthread_atfork(NULL, NULL, in_child);
	sigaction(SIGTSTP, &ours, NULL);
}
