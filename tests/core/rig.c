// SPDX-License-Identifier: Apache-2.0
#include <sys/param.h>

#include "core/mem/mem.h"
#include "cuda/internal.h"
#include "tests/core/rig.h"

#define RIG_DEVICES_MOST 2

static void count_event(void *context, const struct gm_event *event)
{
	((struct rig *)context)->events[event->kind]++;
}

static void load_driver(struct rig *rig, const struct rig_config *config)
{
	const char *control = th_format("%s/control", th_scratch());
	struct gm_cuda_config driver = {
		.driver = config->any_driver && th_on_gpu() ? "cuda" : "emu",
		.copy_streams = 2,
		.sync_copies = config->sync_copies,
		.emu_devices = config->devices,
		.emu_memory = 1024 * MIB,
		.emu_strict = true,
		.emu_share = config->keeper, /* as a daemon does, so that imports count */
	};
	char why[256];

	rig->emu = gm_emu_control_open(control);
	ASSERT_NE(NULL, rig->emu);
	setenv("GPUMEM_EMU_CONTROL", control, 1);
	setenv("GPUMEM_EMU_CONTEXT_MEMORY", th_format("%ju", (uintmax_t)config->context_memory), 1);
	if (config->granule)
		setenv("GPUMEM_EMU_GRANULARITY", th_format("%ju", (uintmax_t)config->granule), 1);
	if (config->no_peers)
		setenv("GPUMEM_EMU_PEERS", "0", 1);
	ASSERT_EQ(0, gm_cuda_load(&driver, &rig->cuda, why, sizeof(why))) TH_LOG("%s", why);
	if (config->no_nvml) {
		gm_nvml_close(rig->cuda->nvml);
		rig->cuda->nvml = NULL;
	}
}

int rig_new_core(struct rig *rig)
{
	const struct rig_config config = rig->config;
	struct gm_device_config devices[RIG_DEVICES_MOST];
	struct gm_config core = {
		.backend = config.backend ?: &gm_cuda_backend,
		.devices = devices,
		.swap_limit = config.swap,
		.swap_warm = config.swap_warm,
		.linger_ms = config.linger_ms,
		.wait_ms = config.wait_ms,
		.recall_ms = config.recall_ms,
		.notify = count_event,
		.context = rig,
		.device_count = config.devices,
		.swap_dir = rig->swap_dir,
	};
	int err;

	if (config.keeper) {
		rig->lasting = keeper_lend(config.keeper);
		rig->lasting.memory_dies = config.memory_dies;
		rig->lasting.lossless = config.lossless;
		core.lasting = &rig->lasting;
	}
	for (unsigned int i = 0; i < config.devices; i++) {
		struct gm_gpu *gpu = gm_cuda_gpu(rig->cuda, config.split ? 0 : i);

		devices[i] = (struct gm_device_config){ gpu, gm_gpu_describe(gpu)->granularity,
							config.limit, config.headroom };
	}
	err = gm_core_new(&core, &rig->core);
	if (err)
		gm_journal_close(rig->lasting.journal);
	else
		rig->device = gm_core_device(rig->core, 0);
	return err;
}

void rig_start(struct rig *rig, struct rig_config config)
{
	config.devices = MAX(config.devices, 1);
	rig->config = config;
	rig->lasting = (struct gm_lasting){ 0 };
	load_driver(rig, &config);
	rig->swap_dir = config.swap_dir ? open(th_scratch(), O_PATH) : -1;
	ASSERT_EQ(0, rig_new_core(rig)) TH_LOG("%s", rig->lasting.why ?: "");
}

void rig_resume(struct rig *rig)
{
	gm_journal_start(rig->lasting.journal);
	gm_core_resume(rig->core);
}

void rig_abandon(struct rig *rig)
{
	rig->core->on_trial = true; /* so that freeing it leaves all that lasts */
	gm_core_free(rig->core);
	gm_journal_close(rig->lasting.journal);
	rig->core = NULL;
}

void rig_stop(struct rig *rig)
{
	const char *problem;

	if (!rig->core)
		return;
	gm_emu_heal(rig->emu);
	problem = gm_core_free(rig->core);
	EXPECT_NULL(problem) TH_LOG("%s", problem);
	gm_journal_close(rig->lasting.journal);
	gm_cuda_unload(rig->cuda);
	EXPECT_EQ(0, rig->emu->violations);
	if (!rig->events[GM_EVENT_LOST])
		EXPECT_EQ(0, rig->emu->handles + rig->emu->mappings + rig->emu->registrations);
	gm_emu_control_close(rig->emu);
	if (rig->swap_dir >= 0)
		close(rig->swap_dir);
	rig->core = NULL;
}

struct gm_stats rig_stats(struct rig *rig)
{
	struct gm_stats stats;

	gm_device_stats(rig->device, &stats);
	return stats;
}

/* The sweep of host allocations wraps malloc(), calloc() and realloc(), but not this. */
static void *reference_realloc(void *old, size_t size)
{
	void *memory = reallocarray(old, 1, size + 1);

	ASSERT_NE(NULL, memory);
	return memory;
}

struct file *file_new(struct gm_device *device, uint64_t size)
{
	static _Atomic uint64_t seeds;
	struct file *file = reference_realloc(NULL, sizeof(*file));

	*file = (struct file){ .seed = ++seeds << 32, .bytes = reference_realloc(NULL, 0) };
	ASSERT_EQ(0, gm_alloc_new(device, file, 0, &file->alloc));
	gm_cursor_init(&file->cursor, file->alloc);
	ASSERT_EQ(0, file_fill(file, size));
	return file;
}

void file_free(struct file *file)
{
	if (!file)
		return;
	gm_alloc_put(file->alloc);
	free(file->bytes);
	free(file);
}

static void reference_resize(struct file *file, uint64_t size)
{
	file->bytes = reference_realloc(file->bytes, size);
	if (size > file->size)
		memset(file->bytes + file->size, 0, size - file->size);
	file->size = size;
}

static void reference_write(struct file *file, uint64_t offset, const char *data, ssize_t size)
{
	if (size <= 0)
		return;
	if (offset + (size_t)size > file->size)
		reference_resize(file, offset + (size_t)size);
	memcpy(file->bytes + offset, data, (size_t)size);
}

/* Repeating an odd number of random bytes is quick, and still shows a copy that is out of place. */
static void make_noise(struct file *file, char *data, size_t size)
{
	size_t done = MIN(size, 251);

	for (size_t i = 0; i < done; i++)
		data[i] = (char)(th_random(&file->seed) | 1);
	for (; done < size; done *= 2)
		memcpy(data + done, data, MIN(done, size - done));
}

ssize_t file_write(struct file *file, uint64_t offset, size_t size)
{
	char *data = reference_realloc(NULL, size);
	ssize_t got;

	make_noise(file, data, size);
	got = gm_alloc_write(OP, file->alloc, &file->cursor, offset, data, size, NULL);
	reference_write(file, offset, data, got);
	free(data);
	return got;
}

int file_fill(struct file *file, uint64_t size)
{
	while (file->size < size) {
		ssize_t got = file_write(file, file->size, MIN(size - file->size, GM_IO_MAX));

		if (got < 0)
			return (int)got;
	}
	return 0;
}

int file_resize(struct file *file, uint64_t size)
{
	int err = gm_alloc_resize(OP, file->alloc, size, false);

	if (!err)
		reference_resize(file, size);
	return err;
}

ssize_t file_copy(struct file *target, uint64_t to, struct file *source, uint64_t from, size_t size)
{
	ssize_t got = gm_alloc_copy(OP, target->alloc, to, source->alloc, from, size);

	reference_write(target, to, source->bytes + MIN(from, source->size), got);
	return got;
}

int file_attach(struct file *file, uint64_t generation, bool writable)
{
	int extents = gm_alloc_attach(OP, file->alloc, generation);
	int err = extents >= 0 && writable ? gm_alloc_add_writer(OP, file->alloc) : 0;

	if (err)
		gm_alloc_detach(file->alloc, false);
	return err ? err : extents;
}

int file_compare(struct file *file, uint64_t offset, uint64_t size, size_t step)
{
	uint64_t end = MIN(offset + size, file->size);

	ASSERT_EQ(file->size, gm_alloc_size(file->alloc));
	while (offset < end) {
		size_t wanted = MIN(step, file->size - offset);
		struct gm_view view;
		ssize_t got = gm_alloc_read(OP, file->alloc, &file->cursor, offset, step, &view);

		if (got < 0)
			return (int)got;
		ASSERT_EQ(wanted, got);
		for (int i = 0; i < view.count; i++) {
			ASSERT_MEMEQ(file->bytes + offset, view.iov[i].iov_base,
				     view.iov[i].iov_len)
			TH_LOG("at %ju of %ju", (uintmax_t)offset, (uintmax_t)file->size);
			offset += view.iov[i].iov_len;
		}
		gm_view_release(&view);
	}
	return 0;
}

struct gm_alloc_stat file_stat(const struct file *file)
{
	struct gm_alloc_stat stat;

	gm_alloc_stat(file->alloc, &stat);
	return stat;
}

static void *job_main(void *argument)
{
	struct job *job = argument;

	if (job->size)
		job->result = gm_alloc_resize(&job->op, job->set[0], job->size, false);
	else
		job->result = gm_alloc_hold(&job->op, job->set, NULL, job->set[1] ? 2 : 1);
	job->done = true;
	return NULL;
}

void job_start(struct job *job)
{
	ASSERT_EQ(0, pthread_create(&job->thread, NULL, job_main, job));
}

int job_join(struct job *job)
{
	pthread_join(job->thread, NULL);
	return job->result;
}
