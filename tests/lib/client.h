/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A mount, and the case as its client. The driver starts only when the case first needs it, so
 * children forked before that can be clients too. On the emulator the case fails if any client
 * breaks a rule of the driver's, or if it leaves anything of the driver's behind.
 */
#ifndef GM_TESTS_LIB_CLIENT_H
#define GM_TESTS_LIB_CLIENT_H

#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

#include "cuda/driver.h"
#include "include/gpumem.h"
#include "tests/fs/mount.h"

extern struct mount server;
extern struct gpumem *client;

#define CLIENT_TEST(name, options)          \
	static void as_client_##name(void); \
	TEST(name)                          \
	{                                   \
		client_start(options);      \
		as_client_##name();         \
		client_stop();              \
	}                                   \
	static void as_client_##name(void)

#define ASSERT_DONE(call) ASSERT_EQ(0, call) TH_LOG("%s", gpumem_error())
#define EXPECT_DONE(call) EXPECT_EQ(0, call) TH_LOG("%s", gpumem_error())

/* @call fails with @error, and the message has @words in it. */
#define EXPECT_FAILS(error, words, call)              \
	do {                                          \
		EXPECT_EQ(-(error), call);            \
		EXPECT_SUBSTR(words, gpumem_error()); \
	} while (0)

void client_start(const char *options);
void client_stop(void);

/** client_close() - for a child that has used the GPU: close the client and end its context. */
void client_close(void);

/** client_emulator() - the counters and knobs of the clients' driver. It skips on a GPU. */
struct gm_emu_control *client_emulator(void);

/** client_driver() - the library's driver, for the case's own calls, after cuInit(). */
const struct gm_driver *client_driver(void);

/** client_enter() - make the primary context of GPU @ordinal current until client_leave(). */
CUcontext client_enter(int ordinal);
void client_leave(int ordinal);

/** server_crash() - kill -9 the daemon. mount_start() then mounts a new one in its place. */
void server_crash(void);

struct gpumem_buffer *attach(const char *path, unsigned int flags);

/** attach_new() - file_make(), then attach(). */
struct gpumem_buffer *attach_new(const char *path, size_t size, unsigned int seed,
				 unsigned int flags);

/** temporary() - a buffer from gpumem_alloc() on dev0. */
struct gpumem_buffer *temporary(size_t size);

/** buffer_fill() - write, through the GPU, what file_make() would. */
void buffer_fill(struct gpumem_buffer *buffer, unsigned int seed);
bool buffer_holds(struct gpumem_buffer *buffer, unsigned int seed);
const char *buffer_path(const struct gpumem_buffer *buffer);

/** queue_fill() - have @stream set every byte, and do not wait. */
void queue_fill(struct gpumem_buffer *buffer, char byte, CUstream stream);

/** use_begin() - begin a use of one buffer, with no timeout. */
int use_begin(struct gpumem_buffer *buffer);
bool buffer_is_mapped(const struct gpumem_buffer *buffer);

/** stream_new() - a non-blocking stream in the current context. */
CUstream stream_new(void);

/** capture_begin() - a new stream that captures a graph until capture_end() destroys it. */
CUstream capture_begin(void);
CUresult capture_end(CUstream stream);

struct gpumem_stat stat_of(const char *path);

/** struct baton - lets two processes take turns. Make it before the fork. */
struct baton {
	int fds[2];
};

struct baton baton_new(void);
void baton_pass(struct baton baton);
void baton_await(struct baton baton);

/** interrupt_until() - signal @thread, whose handler has SA_RESTART, until it sets @done. */
void interrupt_until(pthread_t thread, const _Atomic bool *done);

#endif
