// SPDX-License-Identifier: Apache-2.0
#include "tests/lib/client.h"

#include <dlfcn.h>

struct mount server;
struct gpumem *client;

static struct gm_emu_control *control;
static struct gm_driver driver;

void client_start(const char *options)
{
	const char *path = th_format("%s/client.control", th_scratch());

	mount_start(&server, options);
	ASSERT_TRUE(control = gm_emu_control_open(path));
	ASSERT_OK(chmod(path, 0666));
	ASSERT_OK(setenv("GPUMEM_EMU_CONTROL", path, 1));
	ASSERT_DONE(gpumem_open(".", &client));
}

/* The library keeps one reference for the process. With that released, the context must end. */
static void release_kept_context(void)
{
	void *library = dlopen(GM_DRIVER_NAME, RTLD_NOW | RTLD_NOLOAD);
	struct gm_driver loaded = { 0 };
	unsigned int flags;
	int active;

	if (!library)
		return;
	ASSERT_EQ(NULL, gm_driver_bind(&loaded, dlsym, library));
	if (!loaded.cuDevicePrimaryCtxGetState(0, &flags, &active) && active) {
		EXPECT_EQ(0, loaded.cuDevicePrimaryCtxRelease_v2(0));
		EXPECT_EQ(0, loaded.cuDevicePrimaryCtxGetState(0, &flags, &active));
		EXPECT_FALSE(active);
	}
	dlclose(library);
}

void client_close(void)
{
	gpumem_close(client);
	release_kept_context();
}

void client_stop(void)
{
	client_close();
	gm_driver_close(&driver);
	EXPECT_EQ(0, control->violations);
	EXPECT_EQ(0, control->handles);
	EXPECT_EQ(0, control->mappings);
	EXPECT_EQ(0, control->reservations);
	EXPECT_EQ(0, control->registrations);
	EXPECT_EQ(0, control->streams);
	EXPECT_EQ(0, control->events);
	EXPECT_EQ(0, control->devices[0].contexts);
	mount_stop(&server);
}

struct gm_emu_control *client_emulator(void)
{
	mount_emulator(&server);
	return control;
}

const struct gm_driver *client_driver(void)
{
	char path[PATH_MAX], why[256];

	if (!driver.library) {
		ASSERT_OK(gpumem_device_ordinal(client, 0)) TH_LOG("%s", gpumem_error());
		ASSERT_OK(gpumem_driver_path(client, path, sizeof(path)));
		ASSERT_EQ(0, gm_driver_open(&driver, path, why, sizeof(why))) TH_LOG("%s", why);
	}
	return &driver;
}

CUcontext client_enter(int ordinal)
{
	CUcontext context;

	ASSERT_EQ(0, client_driver()->cuDevicePrimaryCtxRetain(&context, ordinal));
	ASSERT_EQ(0, driver.cuCtxPushCurrent_v2(context));
	return context;
}

void client_leave(int ordinal)
{
	CUcontext context;

	ASSERT_EQ(0, driver.cuCtxPopCurrent_v2(&context));
	ASSERT_EQ(0, driver.cuDevicePrimaryCtxRelease_v2(ordinal));
}

void server_crash(void)
{
	ASSERT_OK(kill(server.pid, SIGKILL));
	ASSERT_EQ(128 + SIGKILL, child_result(server.pid));
	server.pid = 0;
}

struct gpumem_buffer *attach(const char *path, unsigned int flags)
{
	struct gpumem_buffer *buffer;

	ASSERT_DONE(gpumem_attach(client, path, flags, &buffer));
	return buffer;
}

struct gpumem_buffer *attach_new(const char *path, size_t size, unsigned int seed,
				 unsigned int flags)
{
	ASSERT_EQ(0, file_make(path, size, seed));
	return attach(path, flags);
}

struct gpumem_buffer *temporary(size_t size)
{
	struct gpumem_buffer *buffer;

	ASSERT_DONE(gpumem_alloc(client, 0, size, 0, &buffer));
	return buffer;
}

void buffer_fill(struct gpumem_buffer *buffer, unsigned int seed)
{
	size_t size = gpumem_buffer_size(buffer);
	char *data = malloc(size + 1);

	ASSERT_TRUE(data);
	pattern_fill(data, size, 0, seed);
	EXPECT_DONE(gpumem_write(buffer, 0, data, size));
	free(data);
}

void queue_fill(struct gpumem_buffer *buffer, char byte, CUstream stream)
{
	ASSERT_EQ(0, client_driver()->cuMemsetD8Async(gpumem_buffer_pointer(buffer), byte,
						      gpumem_buffer_size(buffer), stream));
}

bool buffer_holds(struct gpumem_buffer *buffer, unsigned int seed)
{
	size_t size = gpumem_buffer_size(buffer);
	char *data = malloc(2 * size + 1);
	bool same;

	ASSERT_TRUE(data);
	pattern_fill(data, size, 0, seed);
	ASSERT_DONE(gpumem_read(buffer, 0, data + size, size));
	same = !memcmp(data, data + size, size);
	free(data);
	return same;
}

const char *buffer_path(const struct gpumem_buffer *buffer)
{
	char path[PATH_MAX];

	ASSERT_DONE(gpumem_buffer_path(buffer, path, sizeof(path)));
	return th_format("%s", path);
}

int use_begin(struct gpumem_buffer *buffer)
{
	int use = gpumem_use_begin(&buffer, 1, 0, GPUMEM_FOREVER);

	ASSERT_LT(0, use) TH_LOG("%s", gpumem_error());
	return use;
}

bool buffer_is_mapped(const struct gpumem_buffer *buffer)
{
	return !(gpumem_buffer_flags(buffer) & (GPUMEM_BUFFER_UNMAPPED | GPUMEM_BUFFER_RELEASED));
}

CUstream stream_new(void)
{
	CUstream stream;

	ASSERT_EQ(0, client_driver()->cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
	return stream;
}

CUstream capture_begin(void)
{
	CUstream stream = stream_new();

	ASSERT_EQ(0,
		  client_driver()->cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
	return stream;
}

CUresult capture_end(CUstream stream)
{
	CUresult (*destroy)(CUgraph graph) = dlsym(client_driver()->library, "cuGraphDestroy");
	CUgraph graph = NULL;
	CUresult code = client_driver()->cuStreamEndCapture(stream, &graph);

	if (graph)
		EXPECT_EQ(0, destroy(graph));
	EXPECT_EQ(0, client_driver()->cuStreamDestroy_v2(stream));
	return code;
}

struct gpumem_stat stat_of(const char *path)
{
	struct gpumem_stat stat;

	ASSERT_DONE(gpumem_stat(path, &stat));
	return stat;
}

struct baton baton_new(void)
{
	struct baton baton;

	ASSERT_OK(pipe2(baton.fds, O_CLOEXEC));
	return baton;
}

void baton_pass(struct baton baton)
{
	ASSERT_EQ(1, write(baton.fds[1], "", 1));
}

void baton_await(struct baton baton)
{
	char byte;

	ASSERT_EQ(1, read(baton.fds[0], &byte, 1));
}

static void do_nothing(int number)
{
	(void)number;
}

void interrupt_until(pthread_t thread, const _Atomic bool *done)
{
	const struct sigaction action = { .sa_handler = do_nothing, .sa_flags = SA_RESTART };

	ASSERT_OK(sigaction(SIGUSR1, &action, NULL));
	ASSERT_TRUE(EVENTUALLY(*done || (pthread_kill(thread, SIGUSR1), false)));
}
