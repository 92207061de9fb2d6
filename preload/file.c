// SPDX-License-Identifier: Apache-2.0
/* The program's files: making and mapping them, holding them firmly, and freeing them. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/size.h"
#include "preload/preload.h"

#define NOT_HELD "memory that must not be swapped cannot be held, so the call fails"

/* Errors that mean a limit of the mount. Falling back to the driver would bypass the limit. */
static const int limits[] = { -ENOSPC, -EDQUOT, -EFBIG, -EOVERFLOW, -ENOMEM, -EDEADLK };

static __thread char cause[512];
static char held_for[sizeof(((struct gpumem_ioc_label *)0)->reason)]; /* set once, while changing */

int gm_file_fail(int err, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(cause, sizeof(cause), format, arguments);
	va_end(arguments);
	return err;
}

/* Keep the library's message, which the cleanup may overwrite. */
static int check(int err)
{
	return err < 0 ? gm_file_fail(err, "%s", gpumem_error()) : err;
}

bool gm_file_refuses(int err)
{
	static atomic_flag said[sizeof(limits) / sizeof(*limits)], said_otherwise;

	for (size_t i = 0; i < sizeof(limits) / sizeof(*limits); i++) {
		if (err == limits[i]) {
			gm_warn_once(&said[i], cause, "the program is told out of memory");
			return true;
		}
	}
	/* A daemon that has died, or a GPU that it does not serve, should not stop the program. */
	gm_warn_once(&said_otherwise, cause, "such allocations go to the driver instead");
	return false;
}

static int control(const struct gm_file *file, unsigned long request, void *argument)
{
	return gpumem_private_control(gm_session_mount(), GPUMEM_IOC_HANDLE_DEVICE(file->handle),
				      request, argument);
}

/* Labels only inform, so a daemon that does not take them is no reason to fail. */
static void label(const struct gm_file *file, struct gpumem_ioc_label *words)
{
	words->handle = file->handle;
	words->generation = file->generation;
	control(file, GPUMEM_IOC_LABEL, words);
}

static void begin_change(void)
{
	gm_lock();
	gm_change_begin();
	gm_unlock();
}

static void end_change(void)
{
	gm_lock();
	gm_change_end();
	gm_unlock();
}

static int attach(struct gm_file *file, unsigned int flags)
{
	struct gpumem_buffer *buffer;
	int err;

	do
		err = gpumem_private_attach(gm_session_mount(), file->handle, GPUMEM_WRITE | flags,
					    &buffer);
	while (err == -EINTR);
	gm_lock();
	if (!err) {
		file->buffer = buffer;
		file->firm = !flags;
	}
	gm_unlock();
	return check(err);
}

/* Changing. The outer use keeps a pending recall from holding this up, which a capture prolongs. */
static int make_firm(struct gm_file *file, int timeout_ms)
{
	int result, outer;

	if (file->firm)
		return 0;
	do
		outer = gpumem_use_begin(&file->buffer, 1, GPUMEM_NESTED, timeout_ms);
	while (outer == -EINTR);
	if (outer < 0)
		return check(outer);
	result = check(gpumem_make_firm(&file->buffer, 1, timeout_ms));
	gpumem_use_end(outer);
	gm_lock();
	file->firm = !result;
	gm_unlock();
	return result;
}

/* Changing. */
static int hold(struct gm_file *file, const char *reason, int timeout_ms)
{
	struct gpumem_ioc_label words = { 0 };
	const int err = make_firm(file, timeout_ms);

	if (err || !*reason || file->explained)
		return err;
	snprintf(words.reason, sizeof(words.reason), "%s", reason);
	label(file, &words);
	file->explained = true;
	return 0;
}

static int grant_peers(const struct gm_file *file)
{
	int err = 0;

	for (uint64_t peers = file->peers ? *file->peers : 0; peers && !err; peers &= peers - 1)
		err = gpumem_grant(file->buffer, __builtin_ctzll(peers));
	return check(err);
}

/* Changing: bring a new file in as the options say, and list it. */
static int admit(struct gm_file *file, bool firm, int timeout_ms)
{
	int err = 0;

	if (firm || !gm_run.swappable || *held_for)
		err = hold(file, held_for, timeout_ms);
	gm_lock();
	if (!err && gm_file_is_lease(file)) {
		err = gm_gate_start() ? gm_file_fail(-ENOMEM, "a thread cannot be started") :
					check(gm_use_begin(file, timeout_ms));
		if (err == -EDEADLK)
			gm_file_fail(err, "this program and another need each other's room, and "
					  "neither can be swapped out during its graph capture");
		gm_gate_update();
	}
	if (!err)
		LIST_INSERT_HEAD(&gm_program.files, file, link);
	gm_unlock();
	if (err)
		return err;
	err = grant_peers(file);
	gm_lock();
	if (err)
		LIST_REMOVE(file, link);
	gm_unlock();
	return err;
}

static void discard(struct gm_file *file)
{
	struct gpumem_ioc_file request = { .handle = file->handle, .generation = file->generation };

	if (file->use)
		gpumem_use_end(file->use);
	if (file->buffer)
		gpumem_private_drop(file->buffer, file->placed);
	if (file->granted)
		control(file, GPUMEM_IOC_RELEASE, &request);
	free(file);
}

/*
 * Other programs' turns end, so they are waited for without limit. Firm holds need not, so if they
 * are in the way the mount's wait= applies. Return: the device, or an error.
 */
static int plan(int ordinal, uint64_t size, bool mapped, int *timeout_ms, uint64_t *granule)
{
	struct gm_budget budget;
	int device;

	*timeout_ms = GPUMEM_MOUNT_WAIT;
	if (!gm_run.all)
		return check(gpumem_device_of_ordinal(gm_session_mount(), ordinal));
	device = check(gm_budget_of_gpu(ordinal, &budget));
	if (device < 0)
		return device;
	*granule = budget.granule;
	if (!mapped && size % budget.granule)
		return gm_file_fail(-EINVAL, "cuMemCreate asks for part of one of dev%d's granules",
				    device);
	if (size > budget.allowed)
		return gm_file_fail(-EDQUOT, "%s was asked for, and --limit %s leaves %s",
				    gm_size_format(size).text, gm_size_format(gm_run.limit).text,
				    gm_size_format(budget.allowed).text);
	if (size > budget.capacity - MIN(budget.own, budget.capacity))
		return gm_file_fail(
			-ENOSPC,
			"no room for %s beside the program's %s: all must be on dev%d at once, "
			"which can hold %s",
			gm_size_format(size).text, gm_size_format(budget.own).text, device,
			gm_size_format(budget.capacity).text);
	if (size > budget.free && !mapped && gm_run.swappable)
		return gm_file_fail(
			-ENOSPC, "no room for %s: dev%d can make %s free; see gpumem who",
			gm_size_format(size).text, device, gm_size_format(budget.free).text);
	if (size <= budget.free && gm_run.swappable)
		*timeout_ms = GPUMEM_FOREVER;
	return device;
}

static int create(struct gm_file *file, unsigned int device, uint64_t granule)
{
	struct gpumem *mount = gm_session_mount();
	struct gpumem_ioc_alloc alloc = {
		/* A lease waits for its room when it is used. */
		.flags = gm_run.swappable ? GPUMEM_IOC_TIMEOUT : 0,
		.device = device,
		.count = 1,
		.size = file->size,
	};
	uint64_t used;
	int err = gm_run.keep ? gpumem_temp_keep(mount, device) : 0;

	/* Each time, since the daemon may be a new one. `gpumem run` has seen that it agrees. */
	gm_room_announce(device, &used);
	while (!err &&
	       (err = gpumem_private_control(mount, device, GPUMEM_IOC_ALLOC, &alloc)) == -EINTR)
		err = 0;
	if (err)
		return check(err);
	file->handle = alloc.handle;
	file->generation = alloc.generation;
	file->granted = roundup(alloc.granted, granule);
	return 0;
}

int gm_file_new(int ordinal, uint64_t size, const char *allocator, const _Atomic uint64_t *peers,
		struct gm_file **result)
{
	static uint64_t sequence;
	struct gm_file *file = calloc(1, sizeof(*file));
	struct gpumem_ioc_label words = { 0 };
	uint64_t granule = 1;
	int err, timeout_ms;

	if (!file)
		return gm_file_fail(-ENOMEM, GM_NO_HOST_MEMORY);
	file->size = size;
	file->peers = peers;
	gm_imports_check();
	begin_change();
	err = plan(ordinal, size, peers, &timeout_ms, &granule);
	if (err >= 0)
		err = create(file, (unsigned int)err, granule);
	err = err ?: attach(file, gm_run.swappable ? GPUMEM_SWAPPABLE : 0);
	err = err ?: admit(file, false, timeout_ms);
	if (err) {
		discard(file);
	} else {
		words.address = peers ? gpumem_buffer_pointer(file->buffer) : 0;
		words.sequence = ++sequence;
		snprintf(words.allocator, sizeof(words.allocator), "%s", allocator);
		label(file, &words);
		*result = file;
	}
	end_change();
	return err;
}

int gm_file_map(uint64_t handle, int fd, CUdeviceptr address, bool foreign, struct gm_file **result)
{
	/* Only a lease has its addresses before it is mapped. */
	const unsigned int flags = GPUMEM_WRITE | (address ? GPUMEM_SWAPPABLE : 0);
	struct gm_file *file = calloc(1, sizeof(*file));
	struct gpumem *mount = gm_session_mount();
	int err;

	if (!file)
		return gm_file_fail(-ENOMEM, GM_NO_HOST_MEMORY);
	file->handle = handle;
	file->firm = !address;
	file->explained = foreign;
	begin_change();
	do
		err = fd >= 0 ? gpumem_attach_fd(mount, fd, flags, &file->buffer) :
		      foreign ? gpumem_attach_handle(mount, handle, flags, &file->buffer) :
				gpumem_private_attach(mount, handle, flags, &file->buffer);
	while (err == -EINTR);
	if (!err && address)
		err = gpumem_private_place(file->buffer, address);
	file->placed = !err && address;
	err = check(err) ?:
		      admit(file, foreign, gm_run.swappable ? GPUMEM_FOREVER : GPUMEM_MOUNT_WAIT);
	if (err)
		discard(file);
	else
		*result = file;
	end_change();
	return err;
}

void gm_file_relabel(struct gm_file *file, CUdeviceptr address, bool mapped)
{
	begin_change();
	if (mapped || file->address == address) {
		file->address = mapped ? address : UINT64_MAX;
		label(file, &(struct gpumem_ioc_label){ .address = file->address });
	}
	end_change();
}

void gm_file_free(struct gm_file *file)
{
	gm_lock();
	gm_change_begin();
	LIST_REMOVE(file, link);
	gm_unlock();
	discard(file);
	end_change();
}

CUresult gm_file_report(int err, const char *effect)
{
	static atomic_flag said[2];
	const bool room = err == -ENOSPC || err == -EDQUOT || err == -ENOMEM || err == -EDEADLK;

	if (!err)
		return CUDA_SUCCESS;
	gm_warn_once(&said[room], cause, effect);
	return room ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_DEVICE_UNAVAILABLE;
}

CUresult gm_file_hold(struct gm_file *file, const char *reason)
{
	int err;

	begin_change();
	err = hold(file, reason, GPUMEM_FOREVER);
	end_change();
	return gm_file_report(err, NOT_HELD);
}

CUresult gm_file_hold_all(const char *reason)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;
	static atomic_bool done;
	struct gm_file *file;
	int err;

	if (!gm_run.swappable || done)
		return CUDA_SUCCESS;
	gm_warn_once(&said, reason, "the program's memory is held firmly, and will not be swapped");
	gm_lock();
	gm_change_begin();
	err = check(gm_use_begin(NULL, GPUMEM_FOREVER));
	gm_program.held |= !err;
	gm_gate_update();
	gm_unlock();
	if (!err && !*held_for)
		snprintf(held_for, sizeof(held_for), "%s", reason);
	gm_for_each_file(file) err = err ?: hold(file, held_for, GPUMEM_FOREVER);
	done = !err;
	end_change();
	return gm_file_report(err, NOT_HELD);
}

CUresult gm_file_grant(_Atomic uint64_t *peers, int ordinal)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;
	const struct gm_file *file;
	int err = 0;

	begin_change();
	gm_for_each_file(file) if (!err && file->peers == peers) err =
		gpumem_grant(file->buffer, ordinal);
	if (!err)
		*peers |= gm_gpu_bit(ordinal);
	end_change();
	if (!err)
		return CUDA_SUCCESS;
	gm_warn_once(&said, gpumem_error(), "peer access is refused as out of memory");
	return CUDA_ERROR_OUT_OF_MEMORY;
}
