// SPDX-License-Identifier: Apache-2.0
/* Working sets: files that are kept resident together. */
#include <stdlib.h>

#include "lib/internal.h"

struct gpumem_set {
	struct gpumem *mount;
	struct gm_session *session; /* NULL for an empty set */
	uint64_t number;
};

struct members {
	const uint64_t *handles, *generations;
	size_t count, sent;
};

static void fill_part(struct gpumem_ioc_set *part, struct members *members, int timeout_ms)
{
	size_t left = members->count - members->sent;

	part->count = left < GPUMEM_IOC_SET_BATCH ? left : GPUMEM_IOC_SET_BATCH;
	for (uint32_t i = 0; i < part->count; i++, members->sent++)
		part->members[i] = (struct gpumem_ioc_member){
			.handle = members->handles[members->sent],
			.generation =
				members->generations ? members->generations[members->sent] : 0,
		};
	if (members->sent < members->count)
		part->flags = GPUMEM_IOC_MORE;
	else if (gm_timeout_is_own(timeout_ms, &part->timeout_ms))
		part->flags = GPUMEM_IOC_TIMEOUT;
}

static int pin(struct gpumem *mount, struct gpumem_set *set, struct members *members,
	       int timeout_ms)
{
	while (members->sent < members->count) {
		struct gpumem_ioc_set part = { .set = set->number, .failed = UINT32_MAX };
		int err;

		fill_part(&part, members, timeout_ms);
		if (set->session)
			err = gm_session_explain(
				gm_session_ioctl(set->session, GPUMEM_IOC_PIN_SET, &part),
				GPUMEM_IOC_PIN_SET, mount->root);
		else
			err = gm_control(mount, mount->root, GPUMEM_IOC_PIN_SET, &part,
					 &set->session);
		if (err && part.failed < members->count)
			gm_session_explain(
				err, GPUMEM_IOC_PIN_SET,
				gm_name_handle(mount, members->handles[part.failed]).text);
		if (err)
			return err;
		set->number = part.set;
	}
	return 0;
}

int gpumem_set_pin(struct gpumem *mount, const uint64_t *handles, const uint64_t *generations,
		   size_t count, int timeout_ms, struct gpumem_set **result)
{
	struct members members = { handles, generations, count, 0 };
	struct gpumem_set *set;
	int err;

	if (count > GPUMEM_IOC_MAX_SET)
		return gm_error_say(-E2BIG, mount->root,
				    "the working set is too large; pin at most %u files in one",
				    GPUMEM_IOC_MAX_SET);
	set = calloc(1, sizeof(*set));
	if (!set)
		return gm_error(-ENOMEM, mount->root);
	gm_mount_get(mount);
	set->mount = mount;
	err = pin(mount, set, &members, timeout_ms);
	if (err)
		gpumem_set_unpin(set);
	else
		*result = set;
	return err;
}

void gpumem_set_unpin(struct gpumem_set *set)
{
	if (!set)
		return;
	if (set->number)
		gm_session_ioctl(set->session, GPUMEM_IOC_UNPIN_SET,
				 &(struct gpumem_ioc_unset){ .set = set->number });
	gm_session_put(set->session);
	gm_mount_put(set->mount);
	free(set);
}
