// SPDX-License-Identifier: Apache-2.0
/* The calls of include/program.h. */
#include <fcntl.h>
#include <stdlib.h>

#include "include/program.h"
#include "lib/lease.h"

int gpumem_private_control(struct gpumem *mount, unsigned int device, unsigned long request,
			   void *argument)
{
	return gm_control(mount, gm_name_device(mount, device).text, request, argument, NULL);
}

int gpumem_private_attach(struct gpumem *mount, uint64_t handle, unsigned int flags,
			  struct gpumem_buffer **buffer)
{
	struct gm_name path;

	return gpumem_temp_path(mount, handle, path.text, sizeof(path.text)) ?:
		       gm_attach_own(mount, path.text, handle, flags, buffer);
}

int gpumem_private_place(struct gpumem_buffer *buffer, uint64_t address)
{
	int err = GM_CUDA(buffer->card->driver, buffer->name, cuMemAddressFree,
			  buffer->base - buffer->front, buffer->front + buffer->reserved);

	if (err)
		return err;
	gm_process_lock();
	buffer->base = address;
	buffer->front = 0;
	buffer->reserved = buffer->size;
	buffer->grants[0].flags = CU_MEM_ACCESS_FLAGS_PROT_NONE;
	gm_process_unlock();
	return 0;
}

static CUmemAccessDesc *find_grant(struct gpumem_buffer *buffer, int ordinal)
{
	CUmemAccessDesc *grants;

	for (size_t i = 0; i < buffer->grant_count; i++)
		if (buffer->grants[i].location.id == ordinal)
			return &buffer->grants[i];
	grants = reallocarray(buffer->grants, buffer->grant_count + 1, sizeof(*grants));
	if (!grants)
		return NULL;
	buffer->grants = grants;
	return &grants[buffer->grant_count++];
}

int gpumem_private_access(struct gpumem_buffer *buffer, int ordinal, unsigned int flags)
{
	struct gpumem_buffer *claimed;
	CUmemAccessDesc *grant;
	int err = gm_attachment_claim(&buffer, 1, &claimed);

	if (err)
		return err;
	grant = find_grant(buffer, ordinal);
	if (grant)
		*grant = (CUmemAccessDesc){ { CU_MEM_LOCATION_TYPE_DEVICE, ordinal }, flags };
	gm_attachment_unclaim(claimed);
	return grant ? 0 : gm_error(-ENOMEM, buffer->name);
}

void gpumem_private_drop(struct gpumem_buffer *buffer, bool placed)
{
	gm_process_lock();
	gm_lease_withdraw(buffer);
	gm_process_unlock();
	if (placed) {
		gm_mapping_clear(buffer);
		buffer->reserved = 0;
	}
	gm_attachment_end(buffer, 0);
}

int gpumem_private_export(struct gpumem_buffer *buffer)
{
	struct gm_fd fd = GM_FD_CLOSED;
	struct gm_call call = {
		.request = { .op = GM_WIRE_EXPORT, .id = buffer->id, .count = 1 },
		.fds = &fd,
	};
	int result = gm_wire_call(buffer->session, &call);

	if (!result && (call.reply.extents != 1 || call.reply.span != buffer->size))
		result = -E2BIG;
	if (!result)
		result = fcntl(fd.number, F_DUPFD_CLOEXEC, 0);
	if (result == -1)
		result = gm_errno();
	gm_fd_close(&fd);
	return gm_error(result, buffer->name);
}

void gpumem_private_disown(int number)
{
	struct gm_use *use;

	gm_process_lock();
	gm_for_each_use(use) {
		if (use->number == number) {
			use->thread = UINT64_MAX;
			break;
		}
	}
	gm_process_unlock();
}

static uint64_t patience_of(const struct gpumem *mount)
{
	for (struct gm_lease *lease = gm_gate_next(NULL); lease; lease = gm_gate_next(lease))
		if (lease->buffer->mount == mount && lease->buffer->uses &&
		    lease->serial >= lease->recall)
			return lease->patience_ns;
	return 0;
}

int gpumem_private_await_recall(struct gpumem *mount, int timeout_ms)
{
	const uint64_t until = gm_now_ns() + (uint64_t)timeout_ms * GM_NS_PER_MS;
	uint64_t patience;

	gm_process_lock();
	while (!(patience = patience_of(mount)) && gm_now_ns() < until)
		gm_process_sleep(until);
	gm_process_unlock();
	return patience / GM_NS_PER_MS < INT_MAX ? (int)(patience / GM_NS_PER_MS) : INT_MAX;
}

void gpumem_private_recall(struct gpumem_buffer *buffer, int patience_ms)
{
	struct gm_lease *lease;

	gm_process_lock();
	lease = buffer->lease;
	if (lease && lease->listed && !lease->recall && lease->serial > lease->released) {
		lease->patience_ns = (uint64_t)patience_ms * GM_NS_PER_MS;
		gm_gate_recall(lease, lease->serial);
	}
	gm_process_unlock();
}
