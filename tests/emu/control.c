// SPDX-License-Identifier: Apache-2.0
/* Counters and knobs. Times are checked only from below, so a busy machine cannot fail them. */
#include "tests/emu/rig.h"

BOTH_MODES(control)

TEST_F(control, counts)
{
	const struct gm_emu_device *device = &ctl->devices[0];
	CUdeviceptr address;
	unsigned char *host;

	rig_start();
	EXPECT_EQ(3, ctl->calls[GM_EMU_ANY].count);
	OK(cuMemRelease(rig_create(0, 4 * GRANULE)));
	address = rig_memory(GRANULE);
	host = rig_pinned(KIB, 0);
	OK(cuMemcpyHtoD_v2(address, host, 1));
	OK(cuMemcpyDtoD_v2(address + KIB, address, 20));
	OK(cuMemsetD8_v2(address, 0, 300));
	OK(cuMemcpyDtoH_v2(host, address, KIB));
	EXPECT_EQ(2, ctl->calls[GM_EMU_cuMemCreate].count);
	EXPECT_EQ(4, ctl->calls[GM_EMU_COPY].count);
	EXPECT_EQ(1, device->copied[GM_EMU_UPLOAD]);
	EXPECT_EQ(20, device->copied[GM_EMU_LOCAL]);
	EXPECT_EQ(300, device->copied[GM_EMU_FILL]);
	EXPECT_EQ(KIB, device->copied[GM_EMU_DOWNLOAD]);
	EXPECT_EQ(GRANULE, device->bytes);
	EXPECT_EQ(4 * GRANULE, device->peak_bytes);
	EXPECT_EQ(1, device->contexts);
	EXPECT_EQ(0, ctl->handles);
	EXPECT_EQ(1, ctl->mappings);
	EXPECT_EQ(1, ctl->registrations);
}

static CUresult try_create(void)
{
	CUmemAllocationProp prop = rig_properties(0);
	CUmemGenericAllocationHandle handle;

	return cuMemCreate(&handle, GRANULE, &prop, 0);
}

TEST_F(control, fails_the_nth_call)
{
	gm_emu_fail(ctl, GM_EMU_cuInit, 1, CUDA_ERROR_STUB_LIBRARY);
	EXPECT_EQ(CUDA_ERROR_STUB_LIBRARY, cuInit(0));
	rig_start();
	gm_emu_fail(ctl, GM_EMU_cuMemCreate, 2, CUDA_ERROR_OUT_OF_MEMORY);
	OK(try_create());
	OK(cuCtxSynchronize());
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, try_create());
	OK(try_create());
	EXPECT_EQ(2, ctl->handles);

	gm_emu_fail_many(ctl, GM_EMU_ANY, 2, 2, CUDA_ERROR_OPERATING_SYSTEM);
	OK(try_create());
	EXPECT_EQ(CUDA_ERROR_OPERATING_SYSTEM, cuCtxSynchronize());
	EXPECT_EQ(CUDA_ERROR_OPERATING_SYSTEM, try_create());
	OK(try_create());
	EXPECT_EQ(4, ctl->injected);

	gm_emu_fail_many(ctl, GM_EMU_ANY, 1, GM_EMU_FOREVER, CUDA_ERROR_OUT_OF_MEMORY);
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, try_create());
	gm_emu_heal(ctl);
	OK(try_create());
}

static void meet_a_failure(void)
{
	rig_start();
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, try_create());
	OK(try_create());
}

TEST_F(control, steers_another_process)
{
	gm_emu_fail(ctl, GM_EMU_cuMemCreate, 1, CUDA_ERROR_OUT_OF_MEMORY);
	EXPECT_EQ(0, rig_in_child(meet_a_failure));
	EXPECT_EQ(2, ctl->calls[GM_EMU_cuMemCreate].count);
}

TEST(other_files_are_left_alone)
{
	const char *path = th_format("%s/notes", th_scratch());
	int fd = creat(path, 0600);

	ASSERT_EQ(4, write(fd, "mine", 4));
	EXPECT_NULL(gm_emu_control_open(path));
	EXPECT_EQ(EINVAL, errno);
	EXPECT_EQ(4, lseek(fd, 0, SEEK_END));
}

TEST_F(control, fails_a_copy_later)
{
	const CUresult code = CUDA_ERROR_OPERATING_SYSTEM;
	CUdeviceptr address;
	CUevent events[3];
	CUstream stream;

	rig_start();
	address = rig_memory(GRANULE);
	stream = rig_stream();
	gm_emu_fail(ctl, GM_EMU_COPY, 2, code);
	for (int i = 0; i < 3; i++) {
		OK(cuMemsetD8Async(address, i, 3 - i, stream));
		events[i] = rig_record(stream);
	}
	OK(cuEventSynchronize(events[2]));
	OK(cuEventQuery(events[0]));
	EXPECT_EQ(code, cuEventQuery(events[1]));
	EXPECT_EQ(code, cuEventSynchronize(events[1]));
	OK(cuEventRecord(events[1], stream));
	OK(cuEventSynchronize(events[1]));
	EXPECT_EQ(0, rig_peek(address + 1));

	gm_emu_fail_many(ctl, GM_EMU_COPY, 1, 2, code);
	OK(cuMemsetD8Async(address, 0, 1, stream));
	EXPECT_EQ(code, cuStreamSynchronize(stream));
	OK(cuStreamSynchronize(stream));
	OK(cuMemsetD8Async(address, 0, 1, stream));
	EXPECT_EQ(code, cuCtxSynchronize());
	OK(cuCtxSynchronize());
}

static void expect_lost(CUresult code, CUdeviceptr address)
{
	CUcontext context;

	EXPECT_EQ(code, cuCtxSynchronize());
	EXPECT_EQ(code, try_create());
	EXPECT_EQ(code, cuMemsetD8_v2(address, 0, 1));
	EXPECT_EQ(code, cuMemUnmap(address, GRANULE));
	OK(cuDevicePrimaryCtxRelease_v2(0));
	EXPECT_EQ(code, cuDevicePrimaryCtxRetain(&context, 0));
	rig_enter(1);
	OK(cuCtxSynchronize());
}

TEST_F(control, a_copy_loses_the_device)
{
	CUdeviceptr address;
	CUstream stream;
	CUevent event;
	sem_t *gate;

	rig_start();
	address = rig_memory(GRANULE);
	stream = rig_stream();
	gate = rig_hold(stream);
	gm_emu_fail(ctl, GM_EMU_COPY, 2, CUDA_ERROR_LAUNCH_FAILED);
	for (int i = 0; i < 3; i++)
		OK(cuMemsetD8Async(address, 0, 1, stream));
	event = rig_record(stream);
	sem_post(gate);
	EXPECT_EQ(CUDA_ERROR_LAUNCH_FAILED, cuEventSynchronize(event));
	expect_lost(CUDA_ERROR_LAUNCH_FAILED, address);
	EXPECT_EQ(1, ctl->devices[0].copied[GM_EMU_FILL]);
}

TEST_F(control, loses_the_device_now)
{
	CUdeviceptr address;

	rig_start();
	address = rig_memory(GRANULE);
	ctl->devices[0].sticky = CUDA_ERROR_ECC_UNCORRECTABLE;
	EXPECT_EQ(CUDA_ERROR_ECC_UNCORRECTABLE, cuStreamQuery(NULL));
	ctl->devices[0].sticky = 0;
	expect_lost(CUDA_ERROR_ECC_UNCORRECTABLE, address);
}

TEST_F(control, another_program_takes_memory)
{
	struct gm_emu_device *device = &ctl->devices[0];

	rig_start();
	device->foreign_bytes = RIG_MEMORY - GRANULE;
	OK(try_create());
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, try_create());
	device->foreign_bytes = UINT64_MAX;
	EXPECT_EQ(0, rig_free_bytes());
	device->foreign_bytes = 0;
	device->hidden_bytes = RIG_MEMORY;
	EXPECT_EQ(RIG_MEMORY - GRANULE, rig_free_bytes());
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, try_create());
	device->hidden_bytes = 0;
	OK(try_create());
}

TEST_F(control, streams_share_the_link)
{
	CUstream first, second;
	CUdeviceptr address;
	unsigned char *host;
	double start;

	rig_set("BANDWIDTH", "1024000");
	rig_start();
	address = rig_memory(GRANULE);
	host = rig_pinned(20 * KIB, 0);
	first = rig_stream();
	second = rig_stream();
	start = gm_now();
	OK(cuMemcpyHtoDAsync_v2(address, host, 20 * KIB, first));
	OK(cuMemcpyHtoDAsync_v2(address + MIB, host, 20 * KIB, second));
	OK(cuEventSynchronize(rig_record(second)));
	EXPECT_LE(0.0399, gm_now() - start);
	OK(cuMemcpyHtoDAsync_v2(address, host, 20 * KIB, first));
	OK(cuStreamWaitEvent(second, rig_record(first), 0));
	OK(cuStreamSynchronize(second));
	EXPECT_LE(0.0599, gm_now() - start);
}

TEST_F(control, directions_do_not_share_it)
{
	CUdeviceptr address;
	CUstream up, down;

	rig_start();
	address = rig_memory(GRANULE);
	up = rig_stream();
	down = rig_stream();
	gm_emu_set_link(ctl, KIB);
	OK(cuMemcpyHtoDAsync_v2(address, rig_pinned(MIB, 0), MIB, up));
	OK(cuMemcpyDtoHAsync_v2(rig_pinned(1, 0), address + MIB, 1, down));
	OK(cuStreamSynchronize(down));
	for (int poll = 0; poll < 3; poll++)
		EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery(up));
}

TEST_F(control, calls_take_time)
{
	double start;

	rig_start();
	ctl->calls[GM_EMU_ANY].latency_ns = 5000000;
	ctl->calls[GM_EMU_cuMemCreate].latency_ns = 10000000;
	start = gm_now();
	OK(try_create());
	EXPECT_LE(0.015, gm_now() - start);
}

TEST_HARNESS_MAIN
