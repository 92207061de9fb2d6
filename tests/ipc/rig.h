/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The ioctls and the attach socket, spoken without libgpumem, by a case that is in the root of a
 * mount. As in files.h, an int is 0 or a positive errno, and the other calls must succeed.
 */
#ifndef GM_TESTS_IPC_RIG_H
#define GM_TESTS_IPC_RIG_H

#include <sys/ioctl.h>

#include "include/gpumem_ioctl.h"
#include "include/protocol.h"
#include "tests/fs/mount.h"

#define ALICE 1001
#define BOB 1002

/* An ioctl whose results are not wanted: CALL(fd, EVICT, file, .handle = handle). */
#define CALL(fd, NAME, type, ...) \
	ERRNO_OF(ioctl(fd, GPUMEM_IOC_##NAME, &(struct gpumem_ioc_##type){ __VA_ARGS__ }))

/* An ioctl that must succeed. Its value is the struct that comes back. */
#define ASK(fd, NAME, type, ...)                                 \
	(*(struct gpumem_ioc_##type *)ask(fd, GPUMEM_IOC_##NAME, \
					  &(struct gpumem_ioc_##type){ __VA_ARGS__ }))

void *ask(int fd, unsigned long command, void *arg);

/* A MOUNT_TEST() with a control descriptor, @ctl, on the door that $GPUMEM_TEST_DOOR names. */
#define DOOR_TEST(name, options)                         \
	static void at_door_##name(struct mount *, int); \
	MOUNT_TEST(name, door_options(options))          \
	{                                                \
		at_door_##name(mount, door_open());      \
	}                                                \
	static void at_door_##name(struct mount *mount __attribute__((unused)), int ctl)

const char *door_options(const char *options);

/** door_open() - /dev/gpumem if $GPUMEM_TEST_DOOR is "cuse", and otherwise sys/ctl. */
int door_open(void);

/** temp_new() - the handle of a new temporary on dev0. */
uint64_t temp_new(int ctl, uint64_t size);
const char *temp_dir(int ctl);
const char *temp_path(int ctl, uint64_t handle);

/** handle_make() - the handle of a file_make(). */
uint64_t handle_make(const char *path, size_t size, unsigned int seed);
struct gpumem_ioc_stat handle_stat(int ctl, uint64_t handle);

bool exists(const char *path);

/** is_in_state() - whether /proc/@pid/stat has @state in it, such as ") D ". */
bool is_in_state(pid_t pid, const char *state);

/** wire_try() - connect to the mount's socket. Return: the greeting's errno. */
int wire_try(int *wire);
int wire_open(void);

/** wire_send() - send a request, with its version filled in, and for ACQUIRE the @items. */
void wire_send(int wire, struct gm_wire_request request, const struct gm_wire_wish *items);

/** wire_reply() - the next reply. Its descriptors go to @fds, or are closed if that is NULL. */
struct gm_wire_reply wire_reply(int wire, int *fds);

#define WIRE(wire, OP, ...)                                                                  \
	(wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_##OP, __VA_ARGS__ }, NULL), \
	 wire_reply(wire, NULL))

struct gm_wire_reply wire_redeem(int wire, struct gpumem_ioc_ticket ticket);

/** wire_claim() - an attachment of @path that holds nothing yet. */
uint64_t wire_claim(int wire, const char *path, bool writable);
int wire_acquire(int wire, struct gm_wire_wish item);

/** wire_attach() - an attachment of @path that is acquired. */
uint64_t wire_attach(int wire, const char *path, bool writable);

#endif
