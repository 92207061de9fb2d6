/* SPDX-License-Identifier: Apache-2.0 */
/* libfuse, and all that differs between its versions. Include this in place of its headers. */
#ifndef GM_FS_FUSE_COMPAT_H
#define GM_FS_FUSE_COMPAT_H

#define FUSE_USE_VERSION 314

#include <fuse_lowlevel.h>
#include <stdbool.h>

/** gm_compat_write_header() - the bytes of a WRITE request that come before its data. */
size_t gm_compat_write_header(void);

/** struct gm_request_head - how every raw request begins. */
struct gm_request_head {
	uint32_t size, opcode;
	uint64_t number;
};

/** gm_compat_refuse() - fail a raw request with a negative errno. Return: whether it was waiting.
 */
bool gm_compat_refuse(int device, const struct gm_request_head *request, int err);

enum gm_request_kind {
	GM_REQUEST_DATA, /* a read or a write */
	GM_REQUEST_WRITE_BACK, /* a write of dirty pages */
	GM_REQUEST_RELEASE, /* or a forget: quick, and no caller waits for it */
	GM_REQUEST_BRIEF, /* it takes microseconds, unless it calls gm_worker_begin() */
	GM_REQUEST_OTHER,
};

/** gm_compat_kind() - what a raw request is. */
enum gm_request_kind gm_compat_kind(const void *request);

/** gm_compat_mounted() - call it after the mount and before the first request. */
int gm_compat_mounted(struct fuse_session *session);

/** gm_compat_adopt() - in place of a mount and gm_compat_mounted(): the session takes @fd. */
int gm_compat_adopt(struct fuse_session *session, int fd);

/** gm_compat_resend() - have all unanswered requests come again. Return: false before Linux 6.9. */
bool gm_compat_resend(int device);

/** gm_compat_is_waiting() - whether a request is unanswered. An interrupt for it comes again. */
bool gm_compat_is_waiting(int device, const struct gm_request_head *request);

/** gm_compat_hide_caller() - make a raw request name no thread. */
void gm_compat_hide_caller(void *request);

/** gm_compat_process() - handle one request that was read from the kernel. */
void gm_compat_process(struct fuse_session *session, void *request, size_t size);

/** gm_compat_want() - in init: ask for a FUSE_CAP_ if the kernel has it, or do without it. */
void gm_compat_want(struct fuse_conn_info *conn, unsigned int capability, bool want);

/** gm_compat_no_io_uring() - in init: handlers need our workers' threads and buffers. */
void gm_compat_no_io_uring(struct fuse_conn_info *conn);

/** gm_compat_want_direct_mmap() - in init. Return: whether direct I/O allows MAP_SHARED. */
bool gm_compat_want_direct_mmap(struct fuse_conn_info *conn);

/** gm_compat_want_parallel_dirops() - in init: let lookups in one directory run together. */
void gm_compat_want_parallel_dirops(struct fuse_conn_info *conn);

/** gm_compat_parallel_writes() - just before replying to an open: let overwrites run together. */
void gm_compat_parallel_writes(struct fuse_file_info *info);

/** gm_compat_write_drops_setid() - given a write's data: whether the writer is unprivileged. */
bool gm_compat_write_drops_setid(const char *data);

/**
 * gm_compat_extend() - make the kernel take file @id to be at least @size bytes long.
 *
 * That takes effect at once. The call then waits until it can lock the page of the last byte.
 */
void gm_compat_extend(struct fuse_session *session, uint64_t id, uint64_t size);

#endif
