// SPDX-License-Identifier: Apache-2.0
/*
 * gpumem load: moving one file's bytes. A large file is attached, and threads copy it in
 * chunks. Each has two pinned buffers, and reads into one while the other is being uploaded.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "common/safetensors.h"
#include "tools/load/load.h"
#include "tools/ui/text.h"

#define CHUNK (2u << 20)
/* Bytes for each thread. With fewer, pinning its buffers costs more time than the thread saves. */
#define THREAD_SHARE (32u << 20)
#define FUSE_CHUNK (1u << 20)
#define LFS_POINTER "version https://git-lfs"

struct transfer {
	struct gm_load *load;
	const struct gm_load_item *item;
	int fd, copy; /* the source, and its copy once that is open */
	uint64_t size;
	struct gpumem_buffer *buffer;
	_Atomic uint64_t next; /* the first offset that no thread has taken */
};

static bool check(const struct transfer *transfer, int err)
{
	return gm_load_check(err, transfer->item->source);
}

static bool has_changed(const struct transfer *transfer)
{
	return gm_load_fail(transfer->item->source, "changed while it was read; load it again");
}

static bool read_fully(struct transfer *transfer, char *data, size_t size, uint64_t offset)
{
	for (size_t done = 0; done < size;) {
		ssize_t got = pread(transfer->fd, data + done, size - done, (off_t)(offset + done));

		if (gm_load_signal)
			return false;
		if (got < 0)
			return gm_load_fail(transfer->item->source, "%m");
		if (!got)
			return has_changed(transfer);
		done += (size_t)got;
	}
	return true;
}

static bool send_chunk(struct transfer *transfer, struct gpumem_stage **stage, uint64_t offset)
{
	struct gm_load *load = transfer->load;
	size_t size = MIN(CHUNK, transfer->size - offset);
	int err = *stage ? gpumem_stage_wait(*stage) :
			   gpumem_stage_new(load->mount, load->device, CHUNK, stage);

	if (!check(transfer, err) || !read_fully(transfer, gpumem_stage_data(*stage), size, offset))
		return false;
	load->done_bytes += size;
	return check(transfer, gpumem_stage_upload(*stage, transfer->buffer, offset, size));
}

static void send_chunks(void *context, unsigned int thread)
{
	struct transfer *transfer = context;
	struct gpumem_stage **stages = transfer->load->stages[thread];

	for (unsigned int turn = 0; !gm_load_failed; turn ^= 1) {
		uint64_t offset = atomic_fetch_add(&transfer->next, CHUNK);

		if (offset >= transfer->size || !send_chunk(transfer, &stages[turn], offset))
			break;
		if (!thread)
			gm_load_progress(transfer->load);
	}
	for (int i = 0; i < 2; i++)
		if (stages[i])
			check(transfer, gpumem_stage_wait(stages[i]));
}

static bool upload_direct(struct transfer *transfer, const char *path)
{
	unsigned int jobs =
		(unsigned int)MIN(transfer->load->jobs, transfer->size / THREAD_SHARE + 1);
	bool ok;

	if (!check(transfer,
		   gpumem_attach(transfer->load->mount, path, GPUMEM_WRITE, &transfer->buffer)))
		return false;
	ok = gm_load_run_workers(jobs, send_chunks, transfer);
	return check(transfer, gpumem_detach(transfer->buffer)) && ok;
}

static bool write_failed(const struct transfer *transfer)
{
	bool full = errno == ENOSPC || errno == EFBIG;

	return gm_load_fail(transfer->item->source, "cannot store it: %m%s",
			    full ? "; 'gpumem df' shows what holds the memory" : "");
}

static bool write_through(struct transfer *transfer, char *data, unsigned int thread)
{
	for (uint64_t offset = 0; offset < transfer->size;) {
		size_t size = MIN(FUSE_CHUNK, transfer->size - offset);
		ssize_t written;

		if (!read_fully(transfer, data, size, offset))
			return false;
		written = write(transfer->copy, data, size);
		if (written < 0)
			return write_failed(transfer);
		offset += (uint64_t)written;
		transfer->load->done_bytes += (uint64_t)written;
		if (!thread)
			gm_load_progress(transfer->load);
	}
	return true;
}

static bool pin_if_asked(struct transfer *transfer, const char *path)
{
	return !transfer->load->pin || check(transfer, gpumem_pin(path));
}

static bool open_copy(struct transfer *transfer, const struct gm_load_copy *copy, int flags)
{
	transfer->copy = openat(copy->folder, basename(copy->path), flags | O_CLOEXEC, copy->mode);
	return transfer->copy >= 0 || write_failed(transfer);
}

static bool upload_small(struct transfer *transfer, const struct gm_load_copy *copy)
{
	char *data = gm_need(malloc(MIN(FUSE_CHUNK, transfer->size + 1)));
	bool ok = open_copy(transfer, copy, O_WRONLY | O_CREAT | O_EXCL) &&
		  write_through(transfer, data, copy->thread) && pin_if_asked(transfer, copy->path);

	free(data);
	return ok;
}

static bool upload_large(struct transfer *transfer, const struct gm_load_copy *copy, uint32_t start)
{
	int err = gpumem_create(copy->load->mount, copy->path, transfer->size, start, copy->mode,
				NULL);

	return check(transfer, err) && pin_if_asked(transfer, copy->path) &&
	       upload_direct(transfer, copy->path) && open_copy(transfer, copy, O_RDONLY);
}

static bool is_lfs_pointer(const char *source, const char *head)
{
	const char *suffix = strrchr(source, '.');

	/* Pointers in place of other formats are allowed: a clone may skip those on purpose. */
	return suffix && !strcmp(suffix, ".safetensors") && !strcmp(head, LFS_POINTER);
}

static bool is_as_listed(struct transfer *transfer)
{
	const struct stat *listed = &transfer->item->stat;
	struct stat now;

	return (!fstat(transfer->fd, &now) && now.st_size == listed->st_size &&
		!memcmp(&now.st_mtim, &listed->st_mtim, sizeof(now.st_mtim))) ||
	       has_changed(transfer);
}

static bool upload(struct transfer *transfer, const struct gm_load_copy *copy)
{
	char head[sizeof(LFS_POINTER)] = "";
	size_t size = MIN(sizeof(head) - 1, transfer->size);

	if (!read_fully(transfer, head, size, 0))
		return false;
	if (is_lfs_pointer(transfer->item->source, head))
		return gm_load_fail(transfer->item->source,
				    "is a Git LFS pointer, not the weights; run 'git lfs pull'");
	if (transfer->size < GM_LOAD_SMALL_FILE)
		return upload_small(transfer, copy);
	posix_fadvise(transfer->fd, 0, 0, POSIX_FADV_SEQUENTIAL);
	return upload_large(transfer, copy, gm_safetensors_start(head, size));
}

int gm_load_upload(const struct gm_load_copy *copy)
{
	const struct gm_load_item *item = copy->item;
	struct transfer transfer = {
		.load = copy->load,
		.item = item,
		.fd = open(item->source, O_RDONLY | O_NONBLOCK | O_CLOEXEC),
		.copy = -1,
		.size = (uint64_t)item->stat.st_size,
	};
	bool ok;

	if (transfer.fd < 0) {
		gm_load_fail(item->source, "%m");
		return -1;
	}
	ok = upload(&transfer, copy) && is_as_listed(&transfer);
	close(transfer.fd);
	if (!ok && transfer.copy >= 0)
		close(transfer.copy);
	return ok ? transfer.copy : -1;
}

void gm_load_upload_end(struct gm_load *load)
{
	for (unsigned int i = 0; i < load->jobs; i++) {
		gpumem_stage_free(load->stages[i][0]);
		gpumem_stage_free(load->stages[i][1]);
	}
}
