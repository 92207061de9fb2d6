/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Child processes that hold a file, and the gpumem command that looks at them. The case itself must
 * be in the root of a mount, and must not start the driver.
 */
#ifndef GM_TESTS_LIB_HOLDER_H
#define GM_TESTS_LIB_HOLDER_H

#include "tests/lib/client.h"

#define HELD_SIZE MIB(4)
#define HELD_SEED 7

/* What a holder can be told to do. */
enum order {
	ATTACH,
	LEASE,
	ALLOCATE, /* a swappable temporary, as a swappable program has */
	OPEN,
	BEGIN,
	END,
	CHECK, /* that the bytes are those of HELD_SEED, in a use of its own; else EBADMSG */
	RELEASE,
	ACQUIRE,
	UNLINK,
	IGNORE_SIGTERM,
	QUIT,
};

struct holder {
	pid_t pid;
	int orders, results;
};

/** holder_start() - a child that runs as @uid, and has carried out @order on @path. */
struct holder holder_start(uid_t uid, enum order order, const char *path);

/** holder_new() - the same for this user, after making @path with HELD_SIZE bytes of HELD_SEED. */
struct holder holder_new(enum order order, const char *path);

void holder_tell(struct holder holder, enum order order);

/** holder_result() - Return: 0 or a positive errno; EPIPE if it has died. */
int holder_result(struct holder holder);
int holder_do(struct holder holder, enum order order);

/** holder_stop() - stop it with SIGSTOP, and wait until all its threads have. */
void holder_stop(struct holder holder);

/** holder_quit() - it must still be alive, and end cleanly. */
void holder_quit(struct holder holder);

/** holder_dir() - the directory of its temporaries. */
const char *holder_dir(struct holder holder);

/** command() - run gpumem with @words, which must exit with @status. Return: both its outputs. */
const char *command(int status, const char *words);

#endif
