// SPDX-License-Identifier: Apache-2.0
/* Which driver and GPU the library takes, and how it behaves beside the program and on failure. */
#include <dlfcn.h>

#include "tests/lib/client.h"

TEST(the_gpu_is_found_by_uuid)
{
	struct gpumem_buffer *buffer;

	client_start("emu_devices=3");
	setenv("CUDA_VISIBLE_DEVICES", "2,1", 1);
	buffer = attach_new("dev2/a", 100, 1, 0);
	EXPECT_EQ(2, gpumem_buffer_device(buffer));
	EXPECT_EQ(0, gpumem_buffer_ordinal(buffer));
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_EQ(2, gpumem_device_of_ordinal(client, 0));
	EXPECT_EQ(1, gpumem_device_ordinal(client, 1));
	EXPECT_FAILS(ENODEV, "CUDA_VISIBLE_DEVICES", gpumem_device_of_ordinal(client, 2));
	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	EXPECT_FAILS(ENODEV, th_format("add %s to CUDA_VISIBLE_DEVICES", mount_info(0, "uuid")),
		     gpumem_attach(client, "dev0/a", 0, &buffer));
	EXPECT_EQ(0, stat_of("dev0/a").pins);
	client_stop();
}

static void use_everything(void)
{
	struct gpumem_buffer *buffer = temporary(100);
	struct gpumem_stage *stage;

	buffer_fill(buffer, 1);
	ASSERT_DONE(gpumem_stage_new(client, 0, 100, &stage));
	EXPECT_DONE(gpumem_stage_upload(stage, buffer, 0, 100));
	EXPECT_DONE(gpumem_stage_wait(stage));
	gpumem_stage_free(stage);
	EXPECT_DONE(gpumem_release(&buffer, 1));
	EXPECT_DONE(gpumem_acquire(&buffer, 1, 0, 0));
	EXPECT_DONE(gpumem_free_async(buffer, NULL));
	EXPECT_DONE(gpumem_detach(temporary(1)));
}

CLIENT_TEST(the_context_is_left_as_it_was, "emu_devices=2")
{
	CUcontext ours, current;

	use_everything();
	ASSERT_EQ(0, client_driver()->cuCtxGetCurrent(&current));
	EXPECT_NULL(current);
	ours = client_enter(1);
	use_everything();
	ASSERT_EQ(0, client_driver()->cuCtxGetCurrent(&current));
	EXPECT_EQ(ours, current);
	client_leave(1);
}

TEST(the_fast_emulator_gives_host_pointers)
{
	struct gpumem_buffer *buffer;

	server.fast = true;
	client_start("emu_devices=1");
	ASSERT_DONE(gpumem_create(client, "dev0/a", 5, 3, 0600, &buffer));
	EXPECT_EQ(GPUMEM_BUFFER_HOST | GPUMEM_BUFFER_WRITABLE, gpumem_buffer_flags(buffer));
	memcpy(gpumem_buffer_host(buffer), "hello", 5);
	EXPECT_STREQ("hello", text_read("dev0/a"));
	EXPECT_DONE(gpumem_detach(buffer));
	client_stop();
}

CLIENT_TEST(the_environment_overrides_the_driver, "emu_devices=2")
{
	char path[PATH_MAX], text[4096];

	EXPECT_EQ(1, gpumem_driver_path(client, path, sizeof(path)));
	EXPECT_SUBSTR("/libcuda.so.1", path);
	EXPECT_FAILS(ERANGE, "too long", gpumem_driver_path(client, text, 4));
	EXPECT_DONE(gpumem_driver_settings(client, text, sizeof(text)));
	EXPECT_SUBSTR("GPUMEM_EMU_DEVICES=2", text);
	EXPECT_NULL(strstr(text, "CONTROL"));

	setenv("GPUMEM_DRIVER", "cuda", 1);
	EXPECT_EQ(0, gpumem_driver_path(client, text, sizeof(text)));
	EXPECT_STREQ("libcuda.so.1", text);
	setenv("GPUMEM_DRIVER", "/nowhere/libcuda.so.1", 1);
	EXPECT_FAILS(ELIBACC, "/nowhere/libcuda.so.1", gpumem_device_ordinal(client, 0));
	setenv("GPUMEM_DRIVER", "libm.so.6", 1);
	EXPECT_FAILS(ELIBACC, "has no cuInit", gpumem_device_ordinal(client, 0));
	setenv("GPUMEM_DRIVER", path, 1);
	EXPECT_EQ(1, gpumem_device_ordinal(client, 1));
}

static void *find_nothing(void *data, const char *name)
{
	(void)data;
	(void)name;
	return NULL;
}

CLIENT_TEST(a_program_can_supply_the_driver, "")
{
	char path[PATH_MAX];
	void *library;

	ASSERT_OK(gpumem_driver_path(client, path, sizeof(path)));
	ASSERT_TRUE(library = dlopen(path, RTLD_NOW));
	setenv("GPUMEM_DRIVER", "/nowhere", 1);
	EXPECT_FAILS(ELIBACC, "has no cuInit", gpumem_use_driver(client, find_nothing, NULL));
	ASSERT_DONE(gpumem_use_driver(client, dlsym, library));
	EXPECT_FAILS(EBUSY, "already", gpumem_use_driver(client, dlsym, library));
	use_everything();
}

/* The emulator has only primary contexts, so a made-up one is put between it and the library. */
static struct {
	struct gm_driver real;
	CUcontext primary, source;
	unsigned int pushes;
} own;

#define OWN_CONTEXT ((CUcontext)&own)

static CUresult own_attributes(unsigned int count, CUpointer_attribute *attributes, void **values,
			       CUdeviceptr address)
{
	CUresult code = own.real.cuPointerGetAttributes(count, attributes, values, address);

	for (unsigned int i = 0; i < count; i++)
		if (attributes[i] == CU_POINTER_ATTRIBUTE_CONTEXT)
			*(CUcontext *)values[i] = OWN_CONTEXT;
	return code;
}

static CUresult own_push(CUcontext context)
{
	own.pushes += context == OWN_CONTEXT;
	return own.real.cuCtxPushCurrent_v2(context == OWN_CONTEXT ? own.primary : context);
}

static CUresult own_copy(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
			 CUcontext from_context, size_t size, CUstream stream)
{
	own.source = from_context;
	return own.real.cuMemcpyPeerAsync(to, to_context, from, own.primary, size, stream);
}

static void *find_own(void *library, const char *name)
{
	if (!strcmp(name, "cuPointerGetAttributes"))
		return own_attributes;
	if (!strcmp(name, "cuCtxPushCurrent_v2"))
		return own_push;
	return strcmp(name, "cuMemcpyPeerAsync") != 0 ? dlsym(library, name) : own_copy;
}

CLIENT_TEST(a_source_is_used_in_the_context_that_owns_it, "emu_devices=2")
{
	char path[PATH_MAX], why[256];
	struct gpumem_buffer *buffer;
	CUdeviceptr source;

	client_emulator();
	ASSERT_OK(gpumem_driver_path(client, path, sizeof(path)));
	ASSERT_EQ(0, gm_driver_open(&own.real, path, why, sizeof(why)));
	ASSERT_DONE(gpumem_use_driver(client, find_own, own.real.library));
	own.primary = client_enter(1);
	ASSERT_EQ(0, own.real.cuMemAlloc_v2(&source, 4));
	ASSERT_EQ(0, own.real.cuMemsetD8Async(source, 'a', 4, NULL));

	buffer = temporary(4);
	EXPECT_DONE(gpumem_copy(buffer, 0, source, 4));
	EXPECT_STREQ("aaaa", text_read(buffer_path(buffer)));
	EXPECT_EQ(OWN_CONTEXT, own.source);
	EXPECT_LT(0, own.pushes);
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_EQ(0, own.real.cuMemFree_v2(source));
	client_leave(1);
	gm_driver_close(&own.real);
}

CLIENT_TEST(it_works_again_after_a_reset, "")
{
	use_everything();
	gpumem_flush(client);
	ASSERT_EQ(0, client_driver()->cuDevicePrimaryCtxReset_v2(0));
	use_everything();
}

TEST(a_mig_instance_goes_by_the_name_that_nvidia_smi_gives)
{
	struct gpumem_buffer *buffer;
	const char *uuid;

	setenv("GPUMEM_EMU_MIG", "0,1", 1);
	client_start("emu_devices=2,devices=0:MIG-a1");
	client_emulator();
	uuid = mount_info(1, "uuid");
	EXPECT_SUBSTR("MIG-a1", uuid);
	EXPECT_EQ(1, gpumem_device_of_uuid(client, uuid));
	EXPECT_EQ(1, gpumem_device_of_uuid(client, uuid + strlen("MIG-")));
	setenv("CUDA_VISIBLE_DEVICES", uuid, 1);
	buffer = attach_new("dev1/a", 100, 1, 0);
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_DONE(gpumem_detach(buffer));
	client_stop();
}

CLIENT_TEST(a_prohibited_gpu_is_not_called_broken, "")
{
	struct gpumem_buffer *buffer;

	client_emulator();
	setenv("GPUMEM_EMU_COMPUTE_MODE", "2", 1);
	EXPECT_FAILS(EIO, "nvidia-smi -c DEFAULT", gpumem_alloc(client, 0, 1, 0, &buffer));
}

static int attach_a(void)
{
	struct gpumem_buffer *buffer;
	int err = gpumem_attach(client, "dev0/a", 0, &buffer);

	return err ?: gpumem_detach(buffer);
}

static int allocate(void)
{
	struct gpumem_buffer *buffer;
	int err = gpumem_alloc(client, 0, MIB(6), 0, &buffer);

	return err ?: gpumem_detach(buffer);
}

static int make_stage(void)
{
	struct gpumem_stage *stage;
	int err = gpumem_stage_new(client, 0, 1, &stage);

	if (!err)
		gpumem_stage_free(stage);
	return err;
}

/* Return: how many of the calls that @attempt makes to @kind were failed, one at a time. */
static int fail_each(enum gm_emu_call kind, int (*attempt)(void))
{
	struct gm_emu_control *emu = client_emulator();

	for (int nth = 1;; nth++) {
		uint64_t before = emu->injected;
		int err;

		gm_emu_fail(emu, kind, nth, CUDA_ERROR_OUT_OF_MEMORY);
		err = attempt();
		gm_emu_heal(emu);
		EXPECT_EQ(emu->injected > before ? -ENOMEM : 0, err);
		if (!err)
			return nth - 1;
		EXPECT_SUBSTR("CUDA_ERROR_OUT_OF_MEMORY", gpumem_error());
		EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
		EXPECT_TRUE(EVENTUALLY(mount_stat(0, "files") == 1));
	}
}

CLIENT_TEST(a_failure_of_the_driver_leaves_nothing, "size=32M")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(6), 1));
	EXPECT_EQ(1, fail_each(GM_EMU_cuDevicePrimaryCtxRetain, attach_a));
	EXPECT_EQ(1, fail_each(GM_EMU_cuMemAddressReserve, attach_a));
	EXPECT_EQ(3, fail_each(GM_EMU_cuMemImportFromShareableHandle, attach_a));
	EXPECT_EQ(3, fail_each(GM_EMU_cuMemMap, attach_a));
	EXPECT_EQ(1, fail_each(GM_EMU_cuMemSetAccess, attach_a));
	EXPECT_EQ(1, fail_each(GM_EMU_cuMemSetAccess, allocate));
	EXPECT_EQ(1, fail_each(GM_EMU_cuMemHostAlloc, make_stage));
	EXPECT_EQ(1, fail_each(GM_EMU_cuStreamCreate, make_stage));
	EXPECT_EQ(1, fail_each(GM_EMU_cuEventCreate, make_stage));

	gm_emu_fail_many(mount_emulator(&server), GM_EMU_cuMemExportToShareableHandle, 2, 2,
			 CUDA_ERROR_OPERATING_SYSTEM);
	EXPECT_FAILS(EIO, "dev0/a", attach_a());
	EXPECT_EQ(0, stat_of("dev0/a").pins);
	EXPECT_DONE(attach_a());
}

static void lose_the_gpu(CUresult code)
{
	struct gpumem_buffer *buffer;
	struct gm_emu_control *emu;

	client_start("");
	emu = client_emulator();
	buffer = attach_new("dev0/a", 1, 1, 0);
	emu->devices[0].sticky = code;
	EXPECT_FAILS(EIO, "restart the program", gpumem_detach(buffer));
	EXPECT_EQ(0, stat_of("dev0/a").pins);
	gpumem_close(client);
	mount_stop(&server);
}

TEST(a_lost_gpu_is_reported_and_its_holds_dropped)
{
	lose_the_gpu(CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST(a_failed_assertion_loses_the_gpu)
{
	lose_the_gpu(CUDA_ERROR_ASSERT);
}

TEST_HARNESS_MAIN
