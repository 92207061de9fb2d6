// SPDX-License-Identifier: Apache-2.0
/*
 * gpumem load: moving one file's bytes. Threads copy a large file in chunks. If it is attached,
 * each has two pinned buffers, and reads into one while the other is being uploaded.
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
/* Some CPUs copy at half the speed to a buffer that starts just inside a page. */
#define BUFFER_ALIGN 4096u
/* A context that takes less than this to make is not worth avoiding. */
#define QUICK_CONTEXT_US 50000
/* write() moves about 3 GB/s, and starting the driver takes about as long again as the context. */
#define BYTES_PER_CONTEXT_US 6000
#define LFS_POINTER "version https://git-lfs"

struct transfer {
	struct gm_load *load;
	const struct gm_load_item *item;
	const char *path; /* of the copy */
	int fd, copy; /* the source, and its copy once that is open */
	uint64_t size;
	struct gpumem_buffer *buffer;
	bool shows_progress; /* only one of the files that are written at once may */
	_Atomic uint64_t next; /* the first offset that no thread has taken */
};

static bool check(const struct transfer *transfer, int err)
{
	return gm_load_check(err, transfer->item->source);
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
			return gm_load_changed(transfer->item->source);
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

static unsigned int threads_for(const struct transfer *transfer)
{
	return (unsigned int)MIN(transfer->load->jobs, transfer->size / THREAD_SHARE + 1);
}

static bool upload_attached(struct transfer *transfer)
{
	bool ok = gm_load_run_workers(threads_for(transfer), send_chunks, transfer);

	return check(transfer, gpumem_detach(transfer->buffer)) && ok;
}

static bool write_failed(const struct transfer *transfer)
{
	int cause = errno;

	if (cause != ENOSPC && cause != EDQUOT && cause != EFBIG && cause != EIO)
		return gm_load_fail(transfer->item->source, "cannot store it: %m");
	gpumem_explain(-cause, transfer->path);
	return gm_load_fail(transfer->item->source, "cannot store it: %s: %s", strerror(cause),
			    gpumem_error() + strlen(transfer->path) + strlen(": "));
}

static bool write_chunk(struct transfer *transfer, char *data, uint64_t offset)
{
	size_t size = MIN(FUSE_CHUNK, transfer->size - offset);

	if (!read_fully(transfer, data, size, offset))
		return false;
	for (size_t done = 0; done < size;) {
		ssize_t written =
			pwrite(transfer->copy, data + done, size - done, (off_t)(offset + done));

		if (written < 0)
			return write_failed(transfer);
		done += (size_t)written;
	}
	transfer->load->done_bytes += size;
	return true;
}

static void write_chunks(void *context, unsigned int thread)
{
	struct transfer *transfer = context;
	const size_t room = roundup(MIN(FUSE_CHUNK, transfer->size + 1), BUFFER_ALIGN);
	char *data = gm_need(aligned_alloc(BUFFER_ALIGN, room));

	while (!gm_load_failed) {
		uint64_t offset = atomic_fetch_add(&transfer->next, FUSE_CHUNK);

		if (offset >= transfer->size || !write_chunk(transfer, data, offset))
			break;
		if (!thread && transfer->shows_progress)
			gm_load_progress(transfer->load);
	}
	free(data);
}

static bool pin_if_asked(struct transfer *transfer, const char *path)
{
	return !transfer->load->pin || check(transfer, gpumem_pin(path));
}

static bool open_copy(struct transfer *transfer, const struct gm_load_copy *copy, int flags)
{
	transfer->path = copy->path;
	transfer->copy = openat(copy->folder, basename(copy->path), flags | O_CLOEXEC, copy->mode);
	return transfer->copy >= 0 || write_failed(transfer);
}

static bool upload_by_write(struct transfer *transfer, const struct gm_load_copy *copy, int flags)
{
	transfer->shows_progress = !copy->thread;
	return open_copy(transfer, copy, O_WRONLY | flags) &&
	       gm_load_run_workers(threads_for(transfer), write_chunks, transfer) &&
	       pin_if_asked(transfer, copy->path);
}

static bool create(struct transfer *transfer, const struct gm_load_copy *copy, uint32_t start)
{
	return check(transfer, gpumem_create(copy->load->mount, copy->path, transfer->size, start,
					     copy->mode, NULL));
}

/* Attaching needs a context of our own. The daemon has made one by now, and knows its cost. */
static bool attaching_pays(const struct gm_load *load)
{
	struct gpumem_device *device;
	uint64_t us = 0;

	if (load->stages[0][0] || gpumem_device_read(load->mount, load->device, &device))
		return true;
	gpumem_device_number(device, "context_us", &us);
	gpumem_device_free(device);
	return us < QUICK_CONTEXT_US || load->total_bytes > us * BYTES_PER_CONTEXT_US;
}

static bool upload_large(struct transfer *transfer, const struct gm_load_copy *copy, uint32_t start)
{
	int err;

	if (!create(transfer, copy, start) || !pin_if_asked(transfer, copy->path))
		return false;
	if (!attaching_pays(copy->load))
		return upload_by_write(transfer, copy, 0);
	err = gpumem_attach(copy->load->mount, copy->path, GPUMEM_WRITE, &transfer->buffer);
	/* The old version may be pinned on the device. A write() can go to host memory instead. */
	if (err == -ENOSPC)
		return upload_by_write(transfer, copy, 0);
	return check(transfer, err) && upload_attached(transfer) &&
	       open_copy(transfer, copy, O_RDONLY);
}

static bool is_lfs_pointer(const char *source, const char *head)
{
	const char *suffix = strrchr(source, '.');

	/* Pointers in place of other formats are allowed: a clone may skip those on purpose. */
	return suffix && !strcmp(suffix, ".safetensors") && !strcmp(head, LFS_POINTER);
}

static bool upload(struct transfer *transfer, const struct gm_load_copy *copy)
{
	char head[sizeof(LFS_POINTER)] = "";
	size_t size = MIN(sizeof(head) - 1, transfer->size);
	uint32_t start, guess; /* ours, and the daemon's if the file is written with write() */

	if (!read_fully(transfer, head, size, 0))
		return false;
	if (is_lfs_pointer(transfer->item->source, head))
		return gm_load_fail(transfer->item->source,
				    "is a Git LFS pointer, not the weights; run 'git lfs pull'");
	guess = gm_safetensors_start(head, size);
	start = gm_load_start_offset(transfer->fd, transfer->size);
	if (!start && guess) /* the daemon takes 0 for no choice at all */
		start = GM_DATA_ALIGN;
	if (transfer->size < GM_LOAD_SMALL_FILE)
		return start == guess ?
			       upload_by_write(transfer, copy, O_CREAT | O_EXCL) :
			       create(transfer, copy, start) && upload_by_write(transfer, copy, 0);
	posix_fadvise(transfer->fd, 0, 0, POSIX_FADV_SEQUENTIAL);
	return upload_large(transfer, copy, start);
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
	ok = upload(&transfer, copy) && gm_load_check_file(item, transfer.fd);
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
