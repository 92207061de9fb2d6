/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The daemon in the fuzzer's process, with no mount: two small devices of the strict emulator. It
 * is started once, and emptied after each input.
 */
#ifndef GM_TESTS_FUZZ_DAEMON_H
#define GM_TESTS_FUZZ_DAEMON_H

#include "fs/tree/file.h"
#include "tests/fuzz/fuzz.h"

#define DAEMON_DEVICES 2
#define DAEMON_GRANULE ((uint64_t)64 << 10)
#define DAEMON_LIMIT (16 * DAEMON_GRANULE)

/* Nobody real has these, so neither is the mounting user. */
#define DAEMON_OWNER ((uid_t)4000000001)
#define DAEMON_STRANGER ((uid_t)4000000002)

struct gm_fs *daemon_fs(void);

/** daemon_create() - a node of DAEMON_OWNER's in a devN, which lasts until daemon_reset(). */
struct gm_node *daemon_create(unsigned int device, const char *name, mode_t mode);

/** daemon_open() - the file stays open until daemon_reset(). */
struct gm_file *daemon_open(struct gm_node *node, uid_t uid, int flags);

/** daemon_file() - create and open a file of @size bytes, which daemon_check_file() knows. */
struct gm_file *daemon_file(unsigned int device, const char *name, size_t size);
void daemon_check_file(struct gm_file *file, size_t size);

/** daemon_check_bytes() - require that @file hold these bytes and no others. */
void daemon_check_bytes(struct gm_file *file, const void *bytes, size_t size);

struct gm_alloc_stat daemon_stat(const struct gm_node *node);

/** daemon_reset() - audit, close and remove everything, and require that nothing is left. */
void daemon_reset(void);

#endif
