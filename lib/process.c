// SPDX-License-Identifier: Apache-2.0
/*
 * The library's one lock, and its descriptors across fork().
 *
 * The daemon learns of a client's death when its descriptors close, and the driver frees memory
 * when the last exported one does. A child that inherited either would hold memory for as long as
 * it lived. So every descriptor is on a list, and a fork waits for any that is being opened or
 * closed.
 */
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"
#include "lib/internal.h"

/* It spins briefly, so that threads which begin uses at the same moment make no system call. */
static pthread_mutex_t lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, gm_fd) descriptors;
static unsigned int in_transit, forks_waiting, epoch, sleepers;
static atomic_uint wakes; /* a futex, since a signal does not interrupt a condition variable */

static void before_fork(void)
{
	pthread_mutex_lock(&lock);
	forks_waiting++;
	while (in_transit)
		gm_process_wait();
}

static void in_parent(void)
{
	forks_waiting--;
	gm_process_wake();
	pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
	struct gm_fd *fd;

	LIST_FOREACH(fd, &descriptors, link) {
		close(fd->number);
		fd->number = -1;
	}
	LIST_INIT(&descriptors);
	epoch++;
	forks_waiting = sleepers = 0;
	/* The threads that waited on it do not exist in the child. */
	changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
	pthread_mutex_unlock(&lock);
}

static void watch_forks(void)
{
	pthread_atfork(before_fork, in_parent, in_child);
}

void gm_process_lock(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, watch_forks);
	pthread_mutex_lock(&lock);
}

void gm_process_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

void gm_process_wait(void)
{
	pthread_cond_wait(&changed, &lock);
}

void gm_process_wake(void)
{
	pthread_cond_broadcast(&changed);
	if (sleepers) {
		wakes++;
		syscall(SYS_futex, &wakes, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
	}
}

int gm_process_sleep(uint64_t until_ns)
{
	const struct timespec until = gm_timespec(until_ns);
	const unsigned int seen = wakes;
	bool interrupted;

	sleepers++;
	pthread_mutex_unlock(&lock);
	/* Because it has a deadline, a signal interrupts it even with SA_RESTART. */
	interrupted = syscall(SYS_futex, &wakes, FUTEX_WAIT_BITSET_PRIVATE, seen, &until, NULL,
			      FUTEX_BITSET_MATCH_ANY) &&
		      errno == EINTR;
	pthread_mutex_lock(&lock);
	sleepers--;
	return interrupted ? -EINTR : 0;
}

unsigned int gm_process_epoch(void)
{
	return epoch;
}

int gm_process_check(unsigned int made_in, const char *name)
{
	if (made_in != epoch)
		return gm_error_say(-EBADF, name,
				    "it belongs to the process that forked this one; a child can "
				    "only free it");
	return 0;
}

int gm_fd_adopt(struct gm_fd *fd, int number)
{
	fd->number = number;
	if (number < 0)
		return gm_errno();
	LIST_INSERT_HEAD(&descriptors, fd, link);
	return 0;
}

void gm_fd_move(struct gm_fd *to, struct gm_fd *from)
{
	gm_fd_adopt(to, from->number);
	LIST_REMOVE(from, link);
	from->number = -1;
}

/* open() and close() wait for the daemon, so they block only fork(), and not other threads. */
static void begin_transit(void)
{
	gm_process_lock();
	while (forks_waiting)
		gm_process_wait();
	in_transit++;
	gm_process_unlock();
}

static void end_transit_and_unlock(void)
{
	if (!--in_transit && forks_waiting)
		gm_process_wake();
	gm_process_unlock();
}

int gm_fd_open(struct gm_fd *fd, const char *path, int flags, mode_t mode)
{
	int number, err;

	begin_transit();
	do {
		number = open(path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, mode);
	} while (number < 0 && errno == EINTR);
	gm_process_lock();
	err = gm_fd_adopt(fd, number);
	end_transit_and_unlock();
	return err;
}

void gm_fd_close(struct gm_fd *fd)
{
	if (fd->number < 0)
		return;
	begin_transit();
	close(fd->number);
	gm_process_lock();
	LIST_REMOVE(fd, link);
	fd->number = -1;
	end_transit_and_unlock();
}

int gm_fd_ioctl(int number, unsigned long request, void *argument)
{
	return ioctl(number, request, argument) < 0 ? gm_errno() : 0;
}

static uint64_t now_ms(void)
{
	return gm_now_ns() / GM_NS_PER_MS;
}

uint64_t gm_deadline(int timeout_ms)
{
	if (timeout_ms < 0)
		return UINT64_MAX;
	/* Round up: part of the current millisecond has passed, and a wait must not end early. */
	return timeout_ms ? now_ms() + timeout_ms + 1 : 0;
}

int gm_deadline_left(uint64_t deadline, int most)
{
	uint64_t now = now_ms(), left = deadline > now ? deadline - now : 0;

	return left < (uint64_t)most ? (int)left : most;
}
