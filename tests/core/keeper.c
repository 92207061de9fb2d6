// SPDX-License-Identifier: Apache-2.0
#include "tests/core/keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/descriptor.h"
#include "tests/harness.h"

/* A request to keep is followed by the descriptor. Each gets one byte in answer. */
struct request {
	uint64_t key, keep;
};

void keeper_init(struct keeper *keeper, uint64_t journal_limit)
{
	*keeper = (struct keeper){ .journal = gm_journal_create(journal_limit),
				   .parent = -1,
				   .lock = PTHREAD_MUTEX_INITIALIZER,
				   .room = KEEPER_ROOM };
	ASSERT_LE(0, keeper->journal);
}

void keeper_end(struct keeper *keeper)
{
	close(keeper->journal);
	while (keeper->count)
		close(keeper->kept[--keeper->count].fd);
}

static size_t find(const struct keeper *keeper, uint64_t key)
{
	size_t at = 0;

	while (at < keeper->count && keeper->kept[at].key != key)
		at++;
	return at;
}

static void tell_parent(const struct keeper *keeper, uint64_t key, int fd)
{
	struct request request = { key, fd >= 0 };

	if (keeper->parent < 0)
		return;
	ASSERT_EQ(sizeof(request), write(keeper->parent, &request, sizeof(request)));
	ASSERT_TRUE(fd < 0 || pass_descriptor(keeper->parent, &fd));
	ASSERT_EQ(1, read(keeper->parent, &(char){ 0 }, 1));
}

int keeper_keep(void *context, uint64_t key, int fd)
{
	struct keeper *keeper = context;
	int err = -EMFILE;

	pthread_mutex_lock(&keeper->lock);
	ASSERT_EQ(keeper->count, find(keeper, key)) TH_LOG("a key is in use");
	if (keeper->count < keeper->room) {
		tell_parent(keeper, key, fd);
		keeper->kept[keeper->count++] = (struct gm_kept){ key, dup(fd) };
		err = 0;
	}
	pthread_mutex_unlock(&keeper->lock);
	return err;
}

static void drop(void *context, uint64_t key)
{
	struct keeper *keeper = context;
	size_t at;

	pthread_mutex_lock(&keeper->lock);
	at = find(keeper, key);
	ASSERT_LT(at, keeper->count) TH_LOG("nothing is kept under that key");
	tell_parent(keeper, key, -1);
	close(keeper->kept[at].fd);
	keeper->kept[at] = keeper->kept[--keeper->count];
	pthread_mutex_unlock(&keeper->lock);
}

struct gm_lasting keeper_lend(struct keeper *keeper)
{
	struct gm_lasting lasting = {
		.keep = keeper_keep,
		.drop = drop,
		.context = keeper,
		.kept = keeper->lent,
		.kept_count = keeper->count,
	};
	const char *why = "";

	ASSERT_EQ(0, gm_journal_open(keeper->journal, &lasting.journal, &why)) TH_LOG("%s", why);
	for (size_t i = 0; i < keeper->count; i++)
		keeper->lent[i] = (struct gm_kept){ keeper->kept[i].key, dup(keeper->kept[i].fd) };
	return lasting;
}

static void serve(struct keeper *keeper, int child)
{
	struct request request;

	while (read(child, &request, sizeof(request)) == sizeof(request)) {
		int fd = -1;

		if (!request.keep)
			drop(keeper, request.key);
		else if (pass_descriptor(child, &fd))
			ASSERT_EQ(0, keeper_keep(keeper, request.key, fd) ?: close(fd));
		send(child, "", 1, MSG_NOSIGNAL);
	}
}

bool keeper_run(struct keeper *keeper, void (*life)(void *context), void *context)
{
	int ends[2], status;
	pid_t child;

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
	child = fork();
	ASSERT_LE(0, child);
	close(ends[!child]);
	if (!child) {
		keeper->parent = ends[0];
		life(context);
		_exit(0);
	}
	serve(keeper, ends[1]);
	close(ends[1]);
	ASSERT_EQ(child, waitpid(child, &status, 0));
	ASSERT_TRUE(!status || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
	return status;
}
