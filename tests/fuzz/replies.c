// SPDX-License-Identifier: Apache-2.0
/*
 * The library's end of the attach socket and of the recall socket. A thread plays the daemon: it
 * makes a good reply to each request, and the input says how to spoil it and which recalls to send.
 * A model of the driver checks that, whatever arrives, the library maps only within its own
 * addresses, unmaps nothing that is in use, and leaves nothing behind.
 *
 * Link the library's objects with --wrap=gm_control and --wrap=gm_fd_open.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "lib/lease.h"
#include "tests/fuzz/fuzz.h"

#define BUFFERS 2
#define STEPS 12 /* the input's first bytes: what the program does */
#define GRANULE UINT64_C(65536)
#define EXTENTS 3
#define AREA_BITS 48 /* of each reservation's addresses */

/* One byte for each reply. Each fault takes more bytes after it. */
#define RECALL 0x01 /* a recall goes first */
#define RAW_RECALL 0x02 /* with that: any bytes at all */
#define ERROR 0x04
#define SPOIL 0x08 /* one byte of the reply */
#define DESCRIPTORS 0x10 /* another number of them */
#define LENGTH 0x20
#define UNSEALED 0x40 /* SUBSCRIBE's records */

struct peer {
	struct fuzz_input input;
	int fd, recalls;
	uint64_t last_id;
};

static struct area {
	uint64_t size, mapped_from, mapped;
	bool in_use;
} areas[BUFFERS + 1]; /* under the library's lock; the first is for stray addresses */

/* The driver */

static struct area *area_of(CUdeviceptr address)
{
	return &areas[address >> AREA_BITS <= BUFFERS ? address >> AREA_BITS : 0];
}

static CUresult reserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
			unsigned long long flags)
{
	uint64_t i = 1;

	REQUIRE(size && !alignment && !hint && !flags);
	if (size >> AREA_BITS)
		return CUDA_ERROR_OUT_OF_MEMORY;
	gm_process_lock();
	while (areas[i].size)
		REQUIRE(++i <= BUFFERS);
	areas[i].size = size;
	gm_process_unlock();
	*address = i << AREA_BITS;
	return CUDA_SUCCESS;
}

static CUresult unreserve(CUdeviceptr address, size_t size)
{
	struct area *area = area_of(address);

	gm_process_lock();
	REQUIRE(address == (uint64_t)(area - areas) << AREA_BITS);
	REQUIRE(size == area->size && !area->mapped);
	area->size = 0;
	gm_process_unlock();
	return CUDA_SUCCESS;
}

static CUresult map(CUdeviceptr address, size_t size, size_t offset,
		    CUmemGenericAllocationHandle handle, unsigned long long flags)
{
	const uint64_t at = address & ((UINT64_C(1) << AREA_BITS) - 1);
	struct area *area = area_of(address);

	REQUIRE(handle && !offset && !flags);
	if (!size)
		return CUDA_ERROR_INVALID_VALUE;
	gm_process_lock();
	if (!area->mapped)
		area->mapped_from = address;
	REQUIRE(at <= area->size && size <= area->size - at);
	REQUIRE(address == area->mapped_from + area->mapped);
	area->mapped += size;
	gm_process_unlock();
	return CUDA_SUCCESS;
}

static CUresult unmap(CUdeviceptr address, size_t size)
{
	struct area *area = area_of(address);

	gm_process_lock();
	REQUIRE(address == area->mapped_from && size == area->mapped && !area->in_use);
	area->mapped = 0;
	gm_process_unlock();
	return CUDA_SUCCESS;
}

static CUresult import(CUmemGenericAllocationHandle *handle, void *fd,
		       CUmemAllocationHandleType type)
{
	REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
	REQUIRE(fcntl((int)(intptr_t)fd, F_GETFD) == FD_CLOEXEC);
	*handle = 1;
	return CUDA_SUCCESS;
}

static CUresult get_state(CUdevice device, unsigned int *flags, int *active)
{
	*flags = device;
	*active = 1;
	return CUDA_SUCCESS;
}

/* The other calls have no effect that the library depends on. */
#define SUCCEED(name, parameters)                 \
	static CUresult succeed_##name parameters \
	{                                         \
		return CUDA_SUCCESS;              \
	}
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
GM_CUDA_FUNCTIONS(SUCCEED)
#pragma GCC diagnostic pop

static struct gm_cuda_state *new_cuda(void)
{
	struct gm_cuda_state *cuda = calloc(1, sizeof(*cuda) + sizeof(*cuda->cards));

	REQUIRE(cuda);
#define BIND(name, parameters) cuda->driver.name = succeed_##name;
	GM_CUDA_FUNCTIONS(BIND)
	cuda->driver.cuMemAddressReserve = reserve;
	cuda->driver.cuMemAddressFree = unreserve;
	cuda->driver.cuMemMap = map;
	cuda->driver.cuMemUnmap = unmap;
	cuda->driver.cuMemImportFromShareableHandle = import;
	cuda->driver.cuDevicePrimaryCtxGetState = get_state;
	cuda->count = 1;
	cuda->cards[0] = (struct gm_card){ .driver = &cuda->driver, .context = (CUcontext)areas };
	return cuda;
}

/* The daemon */

/* NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__(gm_control) __wrap_gm_control;
__typeof__(gm_fd_open) __wrap_gm_fd_open;
/* NOLINTEND(bugprone-reserved-identifier) */

int __wrap_gm_control(struct gpumem *mount, const char *name, unsigned long request, void *argument,
		      struct gm_session **used)
{
	REQUIRE(name && request == GPUMEM_IOC_TICKET && argument);
	gm_process_lock();
	*used = mount->session;
	(*used)->refs++;
	gm_process_unlock();
	return 0;
}

/* The library would look for a mount that can explain an error. */
int __wrap_gm_fd_open(struct gm_fd *fd, const char *path, int flags, mode_t mode)
{
	(void)path, (void)flags, (void)mode;
	*fd = GM_FD_CLOSED;
	return -ENOENT;
}

static void send_recall(struct peer *peer, uint8_t how)
{
	struct gm_wire_recall recall[2] = { { .id = fuzz_byte(&peer->input) } };
	size_t size = sizeof(*recall);

	recall->serial = fuzz_byte(&peer->input);
	if (how & RAW_RECALL) {
		size = fuzz_byte(&peer->input) % sizeof(recall);
		fuzz_take(&peer->input, recall, size);
	}
	send(peer->recalls, recall, size, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void subscribe(struct peer *peer, uint8_t how, int *fds)
{
	int ends[2];

	REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
	close(peer->recalls);
	peer->recalls = ends[0];
	fds[0] = ends[1];
	fds[1] = memfd_create("records", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	REQUIRE(!ftruncate(fds[1], GM_WIRE_MAX_LEASES * sizeof(struct gm_wire_record)));
	REQUIRE(how & UNSEALED || !fcntl(fds[1], F_ADD_SEALS, F_SEAL_SHRINK));
}

static struct gm_wire_reply good_reply(struct peer *peer, const struct gm_wire_request *request)
{
	struct gm_wire_reply reply = {
		.wire_version = GM_WIRE_VERSION,
		.op = request->op,
		.tag = request->tag,
		.generation = 1,
		.size = EXTENTS * GRANULE - 1,
		.span = EXTENTS * GRANULE,
		.failed = GM_WIRE_NOBODY,
	};

	if (request->op == GM_WIRE_REDEEM)
		reply.id = ++peer->last_id;
	if (request->op == GM_WIRE_SUBSCRIBE)
		reply.count = 2;
	if (request->op == GM_WIRE_EXPORT) {
		reply.extents = EXTENTS;
		while (reply.count < request->count && request->first + reply.count < EXTENTS)
			reply.sizes[reply.count++] = GRANULE;
	}
	return reply;
}

static void answer(struct peer *peer, const struct gm_wire_request *request)
{
	const uint8_t how = fuzz_byte(&peer->input);
	struct gm_wire_reply reply[2] = { good_reply(peer, request) };
	size_t count = how & DESCRIPTORS ? fuzz_byte(&peer->input) % 8 : reply->count, made = 0;
	struct iovec part = { reply, sizeof(*reply) };
	int fds[8];
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(fds))];
	} control = { .header = { CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };

	if (request->op == GM_WIRE_SUBSCRIBE) {
		subscribe(peer, how, fds);
		made = 2;
	}
	while (made < count)
		fds[made++] = memfd_create("extent", MFD_CLOEXEC);
	memcpy(control.space + CMSG_LEN(0), fds, count * sizeof(int));
	if (how & RECALL)
		send_recall(peer, how);
	if (how & ERROR)
		reply->error = -fuzz_byte(&peer->input);
	if (how & SPOIL) {
		const uint8_t at = fuzz_byte(&peer->input);

		((uint8_t *)reply)[at] = fuzz_byte(&peer->input);
	}
	if (how & LENGTH)
		part.iov_len += (int8_t)fuzz_byte(&peer->input);
	sendmsg(peer->fd,
		&(struct msghdr){ .msg_iov = &part,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0 },
		MSG_NOSIGNAL);
	while (made)
		close(fds[--made]);
}

static void *serve(void *data)
{
	struct gm_wire_request request;
	struct peer *peer = data;

	while (TEMP_FAILURE_RETRY(recv(peer->fd, &request, sizeof(request), 0)) > 0)
		answer(peer, &request);
	close(peer->recalls);
	close(peer->fd);
	return NULL;
}

/* The program */

static struct gpumem *new_client(int fd)
{
	struct gpumem *mount = calloc(1, sizeof(*mount) + 1);
	struct gm_session *session = calloc(1, sizeof(*session));

	REQUIRE(mount && session);
	session->uuids = calloc(1, sizeof(*session->uuids));
	session->granules = malloc(sizeof(*session->granules));
	REQUIRE(session->uuids && session->granules);
	session->granules[0] = GRANULE;
	session->info.devices = session->refs = mount->refs = 1;
	session->control = GM_FD_CLOSED;
	gm_process_lock();
	REQUIRE(!gm_fd_adopt(&session->socket, fd));
	gm_process_unlock();
	mount->session = session;
	mount->cuda = new_cuda();
	return mount;
}

static void set_in_use(const struct gpumem_buffer *buffer, bool in_use)
{
	struct area *area = area_of(gpumem_buffer_pointer(buffer));

	if (!gpumem_buffer_size(buffer))
		return;
	gm_process_lock();
	REQUIRE(gpumem_buffer_pointer(buffer) + gpumem_buffer_size(buffer) <=
		area->mapped_from + area->mapped);
	area->in_use = in_use;
	gm_process_unlock();
}

/* A request during the use gives the daemon its chance to recall the buffer. */
static int use(struct gpumem_buffer *buffer)
{
	int number = gpumem_use_begin(&buffer, 1, 0, 0);

	if (number < 0)
		return number;
	set_in_use(buffer, true);
	gm_wire_call(buffer->session, &(struct gm_call){ .request.op = GM_WIRE_GREETING });
	set_in_use(buffer, false);
	return gpumem_use_end(number);
}

static int step(struct gpumem *mount, struct gpumem_buffer **buffer, unsigned int what)
{
	if (!*buffer)
		return gpumem_attach_handle(mount, 1, what % 2 ? 0 : GPUMEM_SWAPPABLE, buffer);
	switch (what) {
	case 1:
		return gpumem_make_swappable(buffer, 1);
	case 2:
		return gpumem_make_firm(buffer, 1, 0);
	case 3:
		return gpumem_release(buffer, 1);
	case 4:
		return gpumem_acquire(buffer, 1, 0, 0);
	default:
		return use(*buffer);
	}
}

static int lowest_free_descriptors(void)
{
	int fds[16], sum = 0;

	for (size_t i = 0; i < COUNT(fds); i++)
		sum += fds[i] = dup(STDOUT_FILENO);
	for (size_t i = 0; i < COUNT(fds); i++)
		close(fds[i]);
	return sum;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const int descriptors = lowest_free_descriptors();
	struct peer peer = { .input = { data, size }, .recalls = -1 };
	struct gpumem_buffer *buffers[BUFFERS] = { 0 };
	uint8_t steps[STEPS];
	struct gpumem *mount;
	pthread_t thread;
	int ends[2];

	fuzz_take(&peer.input, steps, sizeof(steps));
	REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
	peer.fd = ends[1];
	mount = new_client(ends[0]);
	REQUIRE(!pthread_create(&thread, NULL, serve, &peer));
	for (size_t i = 0; i < STEPS; i++) {
		int err = step(mount, &buffers[steps[i] / 8 % BUFFERS], steps[i] % 8);

		REQUIRE(!err || (err < 0 && *gpumem_error()));
	}
	for (size_t i = 0; i < BUFFERS; i++)
		REQUIRE(!gpumem_detach(buffers[i]));
	gpumem_close(mount);
	pthread_join(thread, NULL);
	for (size_t i = 0; i <= BUFFERS; i++)
		REQUIRE(!areas[i].size && !areas[i].mapped);
	REQUIRE(lowest_free_descriptors() == descriptors);
	return 0;
}
