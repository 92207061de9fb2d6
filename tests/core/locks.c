// SPDX-License-Identifier: Apache-2.0
/* The checks of common/lock.h, which are on here whatever the build. */
#undef GM_DEBUG
#define GM_DEBUG 1

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/lock.h"
#include "tests/harness.h"

static struct gm_mutex first = GM_MUTEX_INITIALIZER(GM_RANK_OPEN);
static struct gm_mutex twin = GM_MUTEX_INITIALIZER(GM_RANK_OPEN);
static struct gm_mutex second = GM_MUTEX_INITIALIZER(GM_RANK_CORE);
static pthread_cond_t cond = PTHREAD_COND_INITIALIZER;

/* Run @statement in a child, which has to abort and say @message. */
#define EXPECT_ABORT(message, statement)                             \
	do {                                                         \
		char said[512] = "";                                 \
		int ends[2], status;                                 \
		pid_t child;                                         \
                                                                     \
		ASSERT_EQ(0, pipe(ends));                            \
		child = fork();                                      \
		if (!child) {                                        \
			prctl(PR_SET_DUMPABLE, 0);                   \
			dup2(ends[1], STDERR_FILENO);                \
			statement;                                   \
			_exit(0);                                    \
		}                                                    \
		close(ends[1]);                                      \
		ASSERT_EQ(child, waitpid(child, &status, 0));        \
		EXPECT_EQ(SIGABRT, WTERMSIG(status));                \
		EXPECT_LT(0, read(ends[0], said, sizeof(said) - 1)); \
		EXPECT_SUBSTR(message, said);                        \
		close(ends[0]);                                      \
	} while (0)

TEST(the_right_order_passes)
{
	gm_mutex_lock(&first);
	gm_mutex_lock(&second);
	EXPECT_FALSE(gm_cond_wait_until(&cond, &second, gm_now_ns()));
	gm_mutex_unlock(&first);
	gm_assert_held(&second);
	gm_assert_not_held(&first);
	gm_mutex_unlock(&second);
	gm_assert_none_from(GM_RANK_UNSET);
}

TEST(a_wrong_order_is_caught)
{
	gm_mutex_lock(&second);
	EXPECT_ABORT("out of order", gm_mutex_lock(&first));
	EXPECT_ABORT("out of order", gm_mutex_lock(&second));
	gm_mutex_unlock(&second);
	gm_mutex_lock(&first);
	EXPECT_ABORT("out of order", gm_mutex_lock(&twin));
	gm_mutex_lock(&second);
	EXPECT_ABORT("out of order", gm_cond_wait(&cond, &first));
	EXPECT_ABORT("out of order", gm_cond_wait_until(&cond, &first, 0));
}

TEST(read_write_locks_keep_the_order_too)
{
	struct gm_rwlock lock;

	gm_rwlock_init(&lock, GM_RANK_CORE);
	gm_rwlock_read(&lock);
	EXPECT_ABORT("out of order", gm_rwlock_read(&lock));
	gm_rwlock_unlock(&lock);
	gm_rwlock_write(&lock);
	EXPECT_ABORT("out of order", gm_mutex_lock(&first));
	gm_rwlock_unlock(&lock);
}

TEST(a_missing_lock_is_caught)
{
	struct gm_mutex zeroed = { 0 };

	gm_mutex_lock(&twin);
	EXPECT_ABORT("is not held", gm_assert_held(&first));
	EXPECT_ABORT("is not held", gm_mutex_unlock(&first));
	EXPECT_ABORT("is not held", gm_cond_wait(&cond, &second));
	EXPECT_ABORT("is held", gm_assert_not_held(&twin));
	EXPECT_ABORT("never initialized", gm_mutex_lock(&zeroed));
}

static void *lacks_the_first(void *unused)
{
	gm_assert_not_held(&first);
	return unused;
}

TEST(a_lock_is_held_by_one_thread)
{
	pthread_t thread;

	gm_mutex_lock(&first);
	ASSERT_EQ(0, pthread_create(&thread, NULL, lacks_the_first, NULL));
	EXPECT_EQ(0, pthread_join(thread, NULL));
}

TEST_HARNESS_MAIN
